"""``DeltaCheckpoints`` in Trainer and in TRL's trainers, on a dense and on a 4-bit base."""

import copy

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import flatparam as fp
from tests.helpers import assert_identical, trainable
from tests.integration.test_fine_tuning import FAST, TOKENS, Reselect, setting, trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("trl")]
DeltaCheckpoints = fp.transformers.DeltaCheckpoints
COLUMNS = fp.select("*.down_proj.weight")[:, :2]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=19, eos_token_id=0, pad_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(19)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0").save_pretrained(folder)
    return folder


def base(folder, is_quantised):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if is_quantised else None
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def in_trl(name, model, pretrained, folder, is_quantised, **extras):
    import datasets
    import trl

    class Trainer(DeltaCheckpoints, getattr(trl, f"{name}Trainer")): ...

    texts = [" " + " ".join(map(str, row.tolist())) for row in TOKENS]
    columns = {"text": texts} if name == "SFT" else {"prompt": texts, "chosen": texts[::-1], "rejected": texts}
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 2, "bf16": True}
    arguments = getattr(trl, f"{name}Config")(str(folder), save_steps=4, **options, **FAST)
    extras |= {"ref_model": base(pretrained, is_quantised)} if name == "DPO" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    data = datasets.Dataset.from_dict(columns)
    return Trainer(model, args=arguments, train_dataset=data, processing_class=tokenizer, **extras)


@pytest.mark.parametrize("is_quantised", [False, True], ids=["bfloat16", "nf4"])
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_trl_resumes_bit_for_bit_and_saves_a_delta(name, is_quantised, pretrained, tmp_path):
    whole, resumed, fresh = (base(pretrained, is_quantised) for _ in range(3))
    for model, checkpoint in ((whole, None), (resumed, str(tmp_path / "checkpoint-4"))):
        start = copy.deepcopy(fp.split(model, COLUMNS, "model.norm"))
        run = in_trl(name, model, pretrained, tmp_path, is_quantised)
        run.train(resume_from_checkpoint=checkpoint)
    assert_identical(trainable(resumed), trainable(whole))
    assert all(
        leaf.dtype == torch.float32 and (leaf != old).all() for leaf, old in zip(trainable(whole), start, strict=True)
    )
    run.save_model(tmp_path / "final")
    assert [path.name for path in (tmp_path / "final").glob("*.safetensors")] == ["delta.safetensors"]
    fp.load_delta(fresh, load_file(tmp_path / "final" / "delta.safetensors"))
    assert_identical(logits(fresh), logits(run.accelerator.unwrap_model(whole, keep_fp32_wrapper=False)))


class Remember(transformers.TrainerCallback):
    def __init__(self):
        self.logits = {}

    def on_save(self, args, state, control, model, **_):
        self.logits[state.global_step] = logits(model)


@pytest.mark.parametrize("is_quantised", [False, True], ids=["bfloat16", "nf4"])
def test_the_best_checkpoint_lacks_what_later_selections_trained(is_quantised, pretrained, tmp_path):
    model, remember = base(pretrained, is_quantised), Remember()
    optimizer = fp.MaskedOptimizer(model, torch.optim.AdamW, [COLUMNS], lr=0.01)
    extras = {"optimizers": (optimizer, None), "callbacks": [Reselect(optimizer), remember]}
    # The loss falls, so the first checkpoint counts as the best.
    options = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    run = trainer(
        model, tmp_path, DeltaCheckpoints, extras, eval_strategy="steps", eval_steps=2, save_steps=2, **options, **FAST
    )
    run.train()
    assert run.state.best_global_step == 2
    assert not torch.equal(remember.logits[2], remember.logits[6])
    assert_identical(logits(model), remember.logits[2])


def test_going_back_to_an_earlier_checkpoint_of_the_same_model(tmp_path):
    model, extras = setting("changing", torch.bfloat16)
    trainer(model, tmp_path, DeltaCheckpoints, extras, save_steps=2, **FAST).train()
    end, leaves = copy.deepcopy(model.state_dict()), copy.deepcopy(trainable(model))
    run = trainer(model, tmp_path / "again", DeltaCheckpoints, extras, **FAST)
    run.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_identical(dict(model.state_dict()), dict(end))
    assert_identical(trainable(model), leaves)


def test_refusals(pretrained, tmp_path):
    with pytest.raises(ValueError, match="not split"):
        trainer(base(pretrained, False), tmp_path, DeltaCheckpoints).train()
    model = base(pretrained, True)
    fp.split(model, COLUMNS)
    with pytest.raises(FileNotFoundError, match=r"no delta\.safetensors"):
        trainer(model, tmp_path, DeltaCheckpoints).train(resume_from_checkpoint=str(tmp_path))
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=r"Save fp\.delta"):
            each.save_pretrained(tmp_path)


def test_slices_train_beside_an_adapter_that_trl_adds(pretrained, tmp_path):
    import peft

    model, config = base(pretrained, False), peft.LoraConfig(target_modules=["down_proj"], task_type="CAUSAL_LM")
    (leaf,) = fp.split(model, COLUMNS)
    start, run = leaf.detach().clone(), in_trl("SFT", model, pretrained, tmp_path, False, peft_config=config)
    run.train()
    assert (leaf != start).all()
    fp.load_delta(fresh := peft.get_peft_model(base(pretrained, False), config), fp.delta(run.model))
    assert_identical(dict(fresh.state_dict()), dict(run.model.state_dict()))
