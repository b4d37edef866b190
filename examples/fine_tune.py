"""Fine-tune a language model in 4 bits: by columns, by fixed or changing scattered entries, and by QLoRA.

The entries are chosen by their gradient on one batch. Each method runs in a process of its own, so that its peak memory
is its own, and keeps the checkpoint that is best on validation rows. What it saves is then loaded into a fresh copy of
the base model, and the test loss is measured there.
"""

import math
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import bitsandbytes
import common
import language
import peft
import torch
import transformers
from safetensors.torch import load_file

import flatparam as fp
from flatparam.transformers import DeltaCheckpoints

BATCH, HELD_OUT = 4, 32
RANK, COLUMNS = 8, 16  # these train about as many numbers
SHARE = 0.005  # of the projections' entries that train
REPLACED = 0.3  # the share of the selection that each change replaces


def passages(args):
    """Rows to train on, and rows from the end of the text to validate and to test on."""
    rows = [{"input_ids": row, "labels": row} for row in language.rows(args, at_least=3 * BATCH)]
    count = min(HELD_OUT, len(rows) // 6)
    return rows[: -2 * count], rows[-2 * count : -count], rows[-count:]


def base_model(args):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config, use_cache=False)
    # On some CPUs, a layer that runs in evaluation mode repacks its weight, and passes no gradient from then on.
    # fp.split prevents that, but the scores come before it, and QLoRA has no split.
    for layer in projections(model).values():
        layer.support_avx512bf16_for_cpu = False
    return model


def projections(model):
    """The quantised layers, by the name of their weight."""
    layers = model.named_modules()
    return {f"{name}.weight": layer for name, layer in layers if isinstance(layer, bitsandbytes.nn.Linear4bit)}


def watch_gradients(model, use):
    """Have each backward pass call ``use(name, gradient)`` for each projection's weight. Return the hooks' handles.

    No dense gradient is computed for such a weight, so it is made from the layer's input and output, and dropped at
    once.
    """

    def after_forward(name, layer, inputs, output):
        def before_backward(grad_output):
            use(name, (grad_output.flatten(0, -2).T @ inputs[0].detach().flatten(0, -2)).float())

        if output.requires_grad:
            output.register_hook(before_backward)

    return [layer.register_forward_hook(partial(after_forward, name)) for name, layer in projections(model).items()]


def score(model, rows, use):
    """Call ``use(name, gradient)`` for each projection, on one batch."""
    model.requires_grad_(False).enable_input_require_grads()
    handles = watch_gradients(model, use)
    batch = transformers.default_data_collator(rows[:: len(rows) // BATCH][:BATCH])
    model(**{key: value.to(model.device) for key, value in batch.items()}).loss.backward()
    for handle in handles:
        handle.remove()
    model.disable_input_require_grads()


def by_columns(model, rows, args):
    selectors = []

    def choose(name, gradient):
        selectors.append(fp.select(name)[:, gradient.norm(dim=0).topk(min(COLUMNS, gradient.shape[1])).indices])

    score(model, rows, choose)
    fp.split(model, selectors)
    return {"model": model}


def best_positions(model, rows):
    """For each projection, the sorted row-major positions of its entries with the largest gradient."""
    positions = {}

    def choose(name, gradient):
        best = gradient.abs_().flatten().topk(math.ceil(SHARE * gradient.numel()))
        positions[name] = best.indices.sort().values.cpu()

    score(model, rows, choose)
    return positions


def selectors_at(model, positions):
    shapes = {name: (layer.out_features, layer.in_features) for name, layer in projections(model).items()}
    return [fp.select(name)[torch.unravel_index(positions[name], shape)] for name, shape in shapes.items()]


def by_fixed_entries(model, rows, args):
    fp.split(model, selectors_at(model, best_positions(model, rows)))
    return {"model": model}


class DropAndGrow(transformers.TrainerCallback):
    """Every so many steps, drop the entries that have moved least, and grow as many where the gradient is largest."""

    def __init__(self, model, optimizer, positions, every):
        self.model, self.optimizer, self.positions, self.every = model, optimizer, positions, every
        self.initial_values = {name: self.values(name) for name in positions}  # from when each entry joined
        self.handles, self.grown = [], {}

    def values(self, name):
        return self.model.get_parameter(f"{name}_slice0").detach().to("cpu", copy=True)

    def on_step_begin(self, args, state, control, **_):
        step = state.global_step + 1
        if step % self.every == 0 and step < state.max_steps:
            self.handles = watch_gradients(self.model, self.choose_new_entries)

    def choose_new_entries(self, name, gradient):
        scores = gradient.abs_().flatten().index_fill_(0, self.positions[name].to(gradient.device), -1)
        self.grown[name] = scores.topk(math.ceil(REPLACED * len(self.positions[name]))).indices.cpu()

    def on_step_end(self, args, state, control, **_):
        if not self.handles:
            return
        for name, grown in self.grown.items():
            positions, initial = self.positions[name], self.initial_values[name]
            kept = (self.values(name) - initial).abs().topk(len(positions) - len(grown)).indices
            self.positions[name], order = torch.cat([positions[kept], grown]).sort()
            self.initial_values[name] = torch.cat([initial[kept], torch.full(grown.shape, torch.nan)])[order]
        self.optimizer.reselect([selectors_at(self.model, self.positions)])
        for name, initial in self.initial_values.items():
            self.initial_values[name] = torch.where(initial.isnan(), self.values(name), initial)
        while self.handles:
            self.handles.pop().remove()


def by_changing_entries(model, rows, args):
    positions = best_positions(model, rows)
    options = {"lr": args.lr, "weight_decay": 0, "fused": True}  # as Trainer's own AdamW has
    optimizer = fp.MaskedOptimizer(model, torch.optim.AdamW, [selectors_at(model, positions)], **options)
    callback = DropAndGrow(model, optimizer, positions, args.every)
    return {"model": model, "optimizers": (optimizer, None), "callbacks": [callback]}


def by_qlora(model, rows, args):
    names = [name.removesuffix(".weight") for name in projections(model)]
    return {"model": peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=names))}


# Each returns Trainer's arguments for that method.
METHODS = {"columns": by_columns, "fixed": by_fixed_entries, "changing": by_changing_entries, "QLoRA": by_qlora}


class Progress(transformers.ProgressCallback):
    def on_log(self, *args, **kwargs):
        """The table at the end has the figures."""


def fine_tune(method, args, rows, validation):
    """How many numbers trained, the best step, the seconds and peak megabytes that it took, and the file."""
    transformers.set_seed(args.seed)
    options = transformers.TrainingArguments(
        args.out / method,
        max_steps=args.iterations,
        learning_rate=args.lr,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        prediction_loss_only=True,
        eval_strategy="steps",
        eval_steps=2 * args.every,
        save_steps=2 * args.every,
        save_total_limit=1,
        load_best_model_at_end=True,
        dataloader_pin_memory=False,
        seed=args.seed,
    )
    model, start = base_model(args), time.perf_counter()
    kind = transformers.Trainer if method == "QLoRA" else DeltaCheckpoints
    trainer = kind(args=options, train_dataset=rows, eval_dataset=validation, **METHODS[method](model, rows, args))
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.add_callback(Progress)
    trainer.train()
    trainer.save_model()
    count = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
    (path,) = (args.out / method).glob("*.safetensors")
    return count, trainer.state.best_global_step, time.perf_counter() - start, common.peak_megabytes(), path


def restored(method, args, path):
    model = base_model(args)
    if method == "QLoRA":
        return peft.PeftModel.from_pretrained(model, path.parent)
    fp.load_delta(model, load_file(path))
    return model


@torch.no_grad()
def mean_loss(model, rows):
    tokens = [row["input_ids"][None].to(model.device) for row in rows]
    return sum(model.eval()(input_ids=each, labels=each).loss.item() for each in tokens) / len(rows)


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main(argv=None):
    parser = common.options(__doc__, "fine_tune", iterations=60)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="by name or as a folder")
    parser.add_argument("--data", type=Path, help="a text file (default: Python's own reference pages)")
    parser.add_argument("--length", type=common.positive, default=64, help="tokens per row (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=1e-3, help="(default: %(default)s)")
    parser.add_argument("--every", type=common.positive, default=10, help="steps between changes (default: 10)")
    args = parser.parse_args(argv)
    rows, validation, test = passages(args)
    results = {method: in_new_process(fine_tune, method, args, rows, validation) for method in METHODS}

    lines = [f"{'base':8}{0:>10}{mean_loss(base_model(args), test):11.3f}"]
    for method, (count, step, seconds, megabytes, path) in results.items():
        figures = f"{step:11}{seconds:9.0f}{megabytes:9.0f}{path.stat().st_size / 1e6:9.2f}"
        lines.append(f"{method:8}{count:>10,}{mean_loss(restored(method, args, path), test):11.3f}{figures}")
    heads = f"{'trained':>10}{'test loss':>11}{'best step':>11}{'seconds':>9}{'peak MB':>9}{'file MB':>9}"
    print(f"{'':8}{heads}", *lines, sep="\n")


if __name__ == "__main__":
    main()
