"""Fine-tune a pretrained language model in Trainer by heads, by fixed or changing scattered entries, and by LoRA.

Each method runs in a process of its own, so that its peak memory is its own. What it saves is then loaded onto a
fresh copy of the base model, and the held-out loss is measured there.
"""

import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import common
import language
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import flatparam as fp

BATCH, HELD_OUT = 4, 32
SHARE = 0.005  # of each projection's entries that train
REPLACED = 0.3  # the share of the selection that each change replaces


def passages(args):
    """Rows to train on, and rows from the end of the text to test on."""
    rows = [{"input_ids": row, "labels": row} for row in language.rows(args, at_least=2 * BATCH)]
    cut = len(rows) - min(HELD_OUT, len(rows) // 4)
    return rows[:cut], rows[cut:]


def projections(model):
    layers = model.base_model.named_modules(prefix=model.base_model_prefix)
    return {name: layer for name, layer in layers if isinstance(layer, nn.Linear | Conv1D)}


def by_heads(model, rows, args):
    """The first head of every layer: its queries, and its share of the output projection."""
    size = getattr(model.config, "head_dim", None) or model.config.hidden_size // model.config.num_attention_heads
    if model.config.model_type == "gpt2":  # whose weights are transposed
        fp.split(model, fp.select("*.attn.c_attn.weight")[:, :size], fp.select("*.attn.c_proj.weight")[:size])
    else:
        fp.split(model, fp.select("*.q_proj.weight")[:size], fp.select("*.o_proj.weight")[:, :size])
    return {"model": model}


def watch_gradients(model, use):
    """Have each backward pass call ``use(name, gradient)`` for each projection's weight. Return the hooks' handles.

    A split model computes no dense gradient, so each is made from its layer's input and output. It is dropped at once.
    """

    def after_forward(name, layer, inputs, output):
        def before_backward(grad_output):
            x, grad = inputs[0].flatten(0, -2), grad_output.flatten(0, -2)
            use(name, (x.T @ grad if isinstance(layer, Conv1D) else grad.T @ x).flatten())

        output.register_hook(before_backward)

    layers = projections(model).items()
    return [layer.register_forward_hook(partial(after_forward, f"{name}.weight")) for name, layer in layers]


def first_positions(model, rows):
    """For each projection, the row-major positions of the entries with the largest gradient on one batch."""
    positions = {}

    def choose(name, gradient):
        positions[name] = gradient.abs_().topk(max(1, int(SHARE * len(gradient)))).indices.sort().values.cpu()

    model.requires_grad_(False).enable_input_require_grads()
    handles = watch_gradients(model, choose)
    model(**transformers.default_data_collator(rows[:: len(rows) // BATCH][:BATCH])).loss.backward()
    for handle in handles:
        handle.remove()
    model.disable_input_require_grads()
    return positions


def selectors(model, positions):
    shapes = {name: model.get_parameter(name).shape for name in positions}
    return [fp.select(name)[torch.unravel_index(positions[name], shape)] for name, shape in shapes.items()]


def by_fixed_entries(model, rows, args):
    fp.split(model, selectors(model, first_positions(model, rows)))
    return {"model": model}


class DropAndGrow(transformers.TrainerCallback):
    """Every so many steps, drop the entries that have moved least, and grow as many where the gradient is largest."""

    def __init__(self, model, optimizer, positions, every):
        self.model, self.optimizer, self.positions, self.every = model, optimizer, positions, every
        # Each entry's value when it joined the selection.
        self.initial_values = {name: self.values(name, each) for name, each in positions.items()}
        self.handles, self.grown = [], {}

    def values(self, name, positions):
        return self.model.get_parameter(name).detach().flatten()[positions].cpu()

    def on_step_begin(self, args, state, control, **_):
        step = state.global_step + 1
        if step % self.every == 0 and step < state.max_steps:
            self.handles = watch_gradients(self.model, self.choose_new_entries)

    def choose_new_entries(self, name, gradient):
        scores = gradient.abs_().index_fill_(0, self.positions[name].to(gradient.device), -1)
        self.grown[name] = scores.topk(math.ceil(REPLACED * len(self.positions[name]))).indices.cpu()

    def on_step_end(self, args, state, control, **_):
        if not self.handles:
            return
        for name, grown in self.grown.items():
            positions, initial = self.positions[name], self.initial_values[name]
            kept = (self.values(name, positions) - initial).abs().topk(len(positions) - len(grown)).indices
            self.positions[name], order = torch.cat([positions[kept], grown]).sort()
            self.initial_values[name] = torch.cat([initial[kept], self.values(name, grown)])[order]
        self.optimizer.reselect([selectors(self.model, self.positions)])
        while self.handles:
            self.handles.pop().remove()


def by_changing_entries(model, rows, args):
    positions = first_positions(model, rows)
    options = {"lr": args.lr, "weight_decay": 0, "fused": True}  # as Trainer's own AdamW has
    optimizer = fp.MaskedOptimizer(model, torch.optim.AdamW, [selectors(model, positions)], **options)
    callback = DropAndGrow(model, optimizer, positions, args.every)
    return {"model": model, "optimizers": (optimizer, None), "callbacks": [callback]}


def by_lora(model, rows, args):
    config = peft.LoraConfig(target_modules=[*projections(model)], fan_in_fan_out=model.config.model_type == "gpt2")
    return {"model": peft.get_peft_model(model, config)}


# Each returns Trainer's arguments for that method.
METHODS = {"heads": by_heads, "fixed": by_fixed_entries, "changing": by_changing_entries, "LoRA": by_lora}


def trainer(args, rows, model, **extras):
    options = transformers.TrainingArguments(
        args.out,
        max_steps=args.iterations,
        learning_rate=args.lr,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        prediction_loss_only=True,
        save_strategy="no",
        dataloader_pin_memory=False,
        seed=args.seed,
    )
    result = transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows, **extras)
    result.remove_callback(transformers.ProgressCallback)
    result.add_callback(Progress)
    return result


class Progress(transformers.ProgressCallback):
    def on_log(self, *args, **kwargs):
        """The table at the end has the figures."""


def fine_tune(method, args, rows):
    """How many weights trained, the seconds and peak megabytes that it took, and the file."""
    transformers.set_seed(args.seed)
    run = trainer(args, rows, **METHODS[method](language.model(args), rows, args))
    seconds, model = run.train().metrics["train_runtime"], run.model
    megabytes = common.peak_megabytes()
    if method == "LoRA":
        model.save_pretrained(args.out / "lora", save_embedding_layers=False)
        path = args.out / "lora" / "adapter_model.safetensors"
    else:
        save_file(fp.delta(model), path := args.out / f"{method}.safetensors")
    return sum(p.numel() for p in model.parameters() if p.requires_grad), seconds, megabytes, path


def restored(method, args, path):
    model = language.model(args)
    if method == "LoRA":
        return peft.PeftModel.from_pretrained(model, path.parent)
    fp.load_delta(model, load_file(path))
    return model


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main(argv=None):
    parser = common.options(__doc__, "fine_tune", iterations=60)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 or Llama, by name or as a folder")
    parser.add_argument("--data", type=Path, help="a text file (default: Python's own reference pages)")
    parser.add_argument("--length", type=common.positive, default=64, help="tokens per row (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=1e-3, help="(default: %(default)s)")
    parser.add_argument("--every", type=common.positive, default=10, help="steps between changes (default: 10)")
    args = parser.parse_args(argv)
    rows, held_out = passages(args)
    results = {method: in_new_process(fine_tune, method, args, rows) for method in METHODS}

    def loss(model):
        return trainer(args, held_out, model).evaluate()["eval_loss"]

    lines = [f"{'base':8}{0:>10}{loss(language.model(args)):15.3f}"]
    for method, (count, seconds, megabytes, path) in results.items():
        figures = f"{seconds:9.0f}{megabytes:9.0f}{path.stat().st_size / 1e6:9.2f}"
        lines.append(f"{method:8}{count:>10,}{loss(restored(method, args, path)):15.3f}{figures}")
    print(f"{'':8}{'trained':>10}{'held-out loss':>15}{'seconds':>9}{'peak MB':>9}{'file MB':>9}", *lines, sep="\n")


if __name__ == "__main__":
    main()
