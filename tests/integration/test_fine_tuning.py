"""A split model in the real training libraries, against the plain model with masked gradients."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.data import DataLoader

import flatparam as fp
from flatparam.transformers import DeltaCheckpoints
from tests.helpers import assert_identical, assert_same_state, trainable

pytestmark = pytest.mark.filterwarnings("ignore")  # these libraries advise on workers, pinning and deprecations
TOKENS = torch.randint(1, 19, (12, 6), generator=torch.Generator().manual_seed(0))
ROWS = [
    {"input_ids": tokens, "labels": tokens.where(torch.arange(6) >= i % 4, -100)} for i, tokens in enumerate(TOKENS)
]
FEW = [1, 5, 5], [7, 0, 2]


def build(kind):
    """The model, and an index for each of some parameters."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 19, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "eos_token_id": 0}
    if kind == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, **sizes))
        slices = {"h.0.attn.c_attn.weight": (..., slice(4)), "h.1.mlp.c_fc.weight": FEW, "h.1.mlp.c_fc.bias": [1, 2]}
        slices |= {"wte.weight": [3, 9], "ln_f.weight": ...}
    else:
        config = transformers.LlamaConfig(intermediate_size=8, tie_word_embeddings=True, **sizes)
        model = transformers.LlamaForCausalLM(config)
        slices = {"layers.0.self_attn.q_proj.weight": slice(4), "layers.1.mlp.up_proj.weight": FEW}
        slices |= {"embed_tokens.weight": (..., slice(2)), "layers.1.input_layernorm.weight": slice(3)}
    return model, {f"{model.base_model_prefix}.{name}": index for name, index in slices.items()}


def split(kind):
    model, slices = build(kind)
    fp.split(model, *(fp.select(name)[index] for name, index in slices.items()))
    return model


def masked(kind):
    model, slices = build(kind)
    model.requires_grad_(False)
    for name, index in slices.items():
        weight = model.get_parameter(name).requires_grad_()
        (mask := torch.zeros_like(weight))[index] = 1
        weight.register_hook(mask.mul)
    return model


def trainer(model, folder, kind=transformers.Trainer, extras=(), **options):
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 2} | options
    arguments = transformers.TrainingArguments(folder, **options)
    return kind(model, arguments, train_dataset=ROWS, eval_dataset=ROWS, **dict(extras))


def assert_same_training(model, twin, kind, **tolerances):
    start = build(kind)[0].state_dict()
    moves = [{name: value - start[name] for name, value in m.state_dict().items()} for m in (model, twin)]
    assert sum(move.any() for move in moves[1].values()) >= 4
    assert_close(*moves, **{"rtol": 2e-3, "atol": 2e-7} | tolerances)


FAST = {"learning_rate": 0.01, "num_train_epochs": 1}


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        FAST | {"gradient_accumulation_steps": 3},
        FAST | {"label_smoothing_factor": 0.2},
        FAST | {"gradient_checkpointing": True},
        FAST | {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=["defaults", "accumulation", "smoothing", "checkpointing", "reentrant"],
)
def test_trainer(kind, options, tmp_path):
    models, losses = [split(kind), masked(kind)], []
    for model in models:
        run = trainer(model, tmp_path, **options)
        losses.append([run.train().training_loss, run.evaluate()["eval_loss"]])
    assert_same_training(*models, kind)
    assert_close(*losses, rtol=1e-6, atol=0)


def test_trainer_decays_what_it_would_decay_in_the_plain_model(tmp_path):
    def decayed(model):
        groups = trainer(model, tmp_path, weight_decay=0.1).create_optimizer().param_groups
        chosen = {p for group in groups if group["weight_decay"] for p in group["params"]}
        return {name.removesuffix("_slice0") for name, p in model.named_parameters() if p in chosen}

    for kind in ("gpt2", "llama"):
        assert decayed(split(kind)) == decayed(masked(kind)) != set()


def test_trainer_resumes_bit_for_bit(tmp_path):
    whole, resumed = split("gpt2"), split("gpt2")
    trainer(whole, tmp_path, save_steps=4, **FAST).train()
    trainer(resumed, tmp_path / "again", **FAST).train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_identical(trainable(resumed), trainable(whole))


class Reselect(transformers.TrainerCallback):
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def on_step_end(self, args, state, control, **_):
        self.optimizer.reselect([fp.select("*.down_proj.weight")[:, state.global_step :][:, :2]])


def setting(name, dtype=None):
    """A model, and what else Trainer gets."""
    import peft

    model, selectors = build("llama")[0].to(dtype), [fp.select("*.down_proj.weight")[:, :2]]
    if name == "beside LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        selectors.append("*.lora_*")
    fp.split(model, selectors, dtype=dtype and torch.float32)
    if name != "changing":
        return model, {}
    optimizer = fp.MaskedOptimizer(model, torch.optim.AdamW, [selectors], lr=0.01)
    return model, {"optimizers": (optimizer, None), "callbacks": [Reselect(optimizer)]}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["fixed", "beside LoRA", "changing"])
def test_checkpoints_of_only_what_trains_resume_bit_for_bit(name, dtype, tmp_path):
    (whole, extras), (resumed, resumed_extras) = setting(name, dtype), setting(name, dtype)
    trainer(whole, tmp_path, DeltaCheckpoints, extras, save_steps=4, **FAST).train()
    again = trainer(resumed, tmp_path / "again", DeltaCheckpoints, resumed_extras, **FAST)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_identical(trainable(resumed), trainable(whole))
    assert_identical(fp.delta(resumed), fp.delta(whole))
    assert [path.name for path in (tmp_path / "checkpoint-4").glob("*.safetensors")] == ["delta.safetensors"]
    fp.load_delta(fresh := setting(name, dtype)[0], fp.delta(resumed))
    assert_identical(dict(fresh.state_dict()), dict(whole.state_dict()))


def test_a_changing_selection_resumes_from_trainers_own_checkpoint(tmp_path):
    (whole, extras), (resumed, resumed_extras) = setting("changing"), setting("changing")
    trainer(whole, tmp_path, extras=extras, save_steps=4, **FAST).train()
    again = trainer(resumed, tmp_path / "again", extras=resumed_extras, **FAST)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_identical(fp.delta(resumed), fp.delta(whole))
    name = "model.layers.0.mlp.down_proj.weight"
    assert (whole.get_parameter(name) != build("llama")[0].get_parameter(name)).any(0).tolist() == [True] * 7 + [False]


def test_resuming_from_an_adapter_without_the_slices_is_refused(tmp_path):
    trainer(setting("beside LoRA")[0], tmp_path, save_steps=4, **FAST).train()
    again = trainer(setting("beside LoRA")[0], tmp_path / "again", **FAST)
    with pytest.raises(RuntimeError, match="adapter alone"):
        again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))


def test_trainer_refuses_a_flat_model(tmp_path):
    with pytest.raises(TypeError, match=r"fp\.split"):
        trainer(fp.flatten(build("gpt2")[0]), tmp_path)


def steps(model, forward=None, context=torch.enable_grad):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(trainable(model), 0.5)
    for batch in DataLoader(ROWS, 4):
        optimizer.zero_grad()
        with context():
            loss = (model if forward is None else forward)(**batch).loss
        loss.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_generate_and_save_pretrained(kind, tmp_path):
    model, twin = steps(split(kind)).eval(), steps(masked(kind)).eval()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(m.generate(TOKENS[:2], **options).logits for m in (model, twin)))
    model.save_pretrained(tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path), twin)


def test_compile():
    torch.compiler.reset()
    model = split("llama")
    steps(model, torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert_same_training(model, steps(masked("llama")), "llama")


def test_autocast():
    models = [steps(make("llama"), context=lambda: torch.autocast("cpu")) for make in (split, masked)]
    assert_same_training(*models, "llama", rtol=0.03, atol=1e-4)


def test_accelerate(tmp_path):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), split("gpt2")
    steps(model, accelerator.prepare(model))
    accelerator.save_state(tmp_path)
    before = copy.deepcopy(trainable(model))
    steps(model)
    accelerator.load_state(tmp_path, strict=False)  # as for the plain model, whose tied head is saved once
    assert_identical(trainable(model), before)
    assert_same_training(model, steps(masked("gpt2")), "gpt2")


def test_lightning(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, weight_decay=0)

    def fit(model, epochs, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        run = lightning.Trainer(accelerator="cpu", max_epochs=epochs, gradient_clip_val=0.1, **quiet)
        run.fit(Module(model), DataLoader(ROWS, 4), **options)
        run.save_checkpoint(tmp_path / "last.ckpt")
        return model

    fit(split("llama"), 1)
    assert_same_training(fit(split("llama"), 2, ckpt_path=tmp_path / "last.ckpt"), fit(masked("llama"), 2), "llama")
