"""The manual's recipe against ``transformers.Trainer`` itself."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import flatparam as fp
from tests.helpers import join, trainable

pytestmark = pytest.mark.filterwarnings("ignore")  # these libraries advise on workers, pinning and deprecations
RECIPES = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


def padded(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens != 0, "labels": tokens.where(tokens != 0, -100)}


def new_trainer(folder, dropout, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 19, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(intermediate_size=8, attention_dropout=dropout, initializer_range=0.3, **sizes)
    config._attn_implementation = "eager" if dropout else "sdpa"
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=dropout, modules_to_save=["norm"])
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    options |= {"learning_rate": 0.003, "warmup_steps": 2, "weight_decay": 0.1, "max_grad_norm": 0.05} | changes
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], save_strategy="no", **options)
    rows = [{"input_ids": torch.randint(1, 19, (3 + i % 5,))} for i in range(13)]
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    return transformers.Trainer(model, arguments, padded, rows)


@pytest.mark.parametrize(
    ("dropout", "changes", "counts"),
    [
        (0.0, {}, [3, 3, 1] * 2),
        (0.2, {}, [3, 3, 1] * 2),
        (0.0, {"max_steps": 8}, [3, 3, 1, 3, 3, 1, 3, 3]),
        (0.0, {"num_train_epochs": 1.4}, [3, 3, 1, 3, 3]),
        (0.0, {"bf16": True, "gradient_accumulation_steps": 2}, [2, 2, 2, 1] * 2),  # a third would round differently
    ],
)
def test_the_recipe_reaches_trainers_weights(dropout, changes, counts, tmp_path):
    trainer, states, names = new_trainer(tmp_path, dropout, **changes), [], {"torch": torch, "fp": fp}
    trainer.model.register_forward_pre_hook(lambda *_: states.append(torch.get_rng_state()))
    trainer.train()
    expected = join(trainable(trainer.model))

    exec(re.search(r"^def run_of.*?(?=^```)", RECIPES, re.DOTALL | re.MULTILINE)[0], names)
    net, batches, rule, options = names["run_of"](new_trainer(tmp_path, dropout, **changes))

    def loss(w, batch):
        torch.set_rng_state(batch.pop("random"))
        return fp.call(net, w, (), batch).loss

    batches = [batch | {"random": state} for batch, state in zip(batches, states, strict=True)]
    mode = "first_order" if "bf16" in changes else "recompute"  # which would ask for an eps_root
    found = fp.unroll(loss, net.flat_param, batches, rule, mode=mode, **options).vector
    assert options["accumulate"] == counts
    assert (expected - net.flat_param).abs().max() > 5e-3
    assert (found - expected).abs().max() < 1e-6


@pytest.mark.parametrize("unwrap", [lambda wrapper: wrapper, lambda wrapper: wrapper.optimizer])
def test_from_optimizer_takes_over_from_a_trainer_that_has_started(unwrap, tmp_path):
    class StopEarly(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    trainer = new_trainer(tmp_path, 0.0)
    trainer.add_callback(StopEarly())
    trainer.train()
    net, batch = fp.flatten(trainer.model), padded(trainer.train_dataset[:3])
    start = net.flat_param.detach().clone()
    rule, _ = fp.from_optimizer(net, unwrap(trainer.optimizer), trainer.lr_scheduler)
    found = fp.unroll(lambda w, batch: fp.call(net, w, (), batch).loss, start, [batch] * 3, rule).vector
    model = net.unflatten()
    for _ in range(3):
        model.zero_grad()
        model(**batch).loss.backward()
        trainer.optimizer.optimizer.step(), trainer.lr_scheduler.step()
    assert (found - start).abs().max() > 1e-3
    assert (found - join(trainable(model))).abs().max() < 1e-6
