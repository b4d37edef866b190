"""Fine-tune a pretrained language model in Trainer by attention heads, by scattered entries, and by LoRA.

Each method runs in a process of its own, so that its peak memory is its own. What it saves is then loaded onto a
fresh copy of the base model, and the held-out loss is measured there.
"""

from concurrent.futures import ProcessPoolExecutor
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


def passages(args):
    """Rows to train on, and rows from the end of the text to test on."""
    rows = [{"input_ids": row, "labels": row} for row in language.rows(args, at_least=2 * BATCH)]
    cut = len(rows) - min(HELD_OUT, len(rows) // 4)
    return rows[:cut], rows[cut:]


def projections(model):
    layers = model.base_model.named_modules(prefix=model.base_model_prefix)
    return {name: layer for name, layer in layers if isinstance(layer, nn.Linear | Conv1D)}


def by_heads(model, rows):
    """The first head of every layer: its queries, and its share of the output projection."""
    size = getattr(model.config, "head_dim", None) or model.config.hidden_size // model.config.num_attention_heads
    if model.config.model_type == "gpt2":  # whose weights are transposed
        fp.split(model, fp.select("*.attn.c_attn.weight")[:, :size], fp.select("*.attn.c_proj.weight")[:size])
    else:
        fp.split(model, fp.select("*.q_proj.weight")[:size], fp.select("*.o_proj.weight")[:, :size])
    return model


def by_gradient(model, rows):
    """In each projection, the 0.5% of the entries with the largest gradient on one batch."""
    chosen = {}

    def choose(name):
        def hook(weight):  # each gradient is dropped at once, so they are never all in memory
            largest = weight.grad.abs().flatten().topk(max(1, weight.numel() // 200)).indices.sort().values
            chosen[name], weight.grad = torch.unravel_index(largest, weight.shape), None

        return hook

    weights = {f"{name}.weight": layer.weight for name, layer in projections(model.requires_grad_(False)).items()}
    handles = [w.requires_grad_().register_post_accumulate_grad_hook(choose(name)) for name, w in weights.items()]
    model(**transformers.default_data_collator(rows[:: len(rows) // BATCH][:BATCH])).loss.backward()
    for handle in handles:
        handle.remove()
    fp.split(model, *(fp.select(name)[index] for name, index in chosen.items()))
    return model


def by_lora(model, rows):
    transposed = model.config.model_type == "gpt2"
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=[*projections(model)], fan_in_fan_out=transposed))


METHODS = {"heads": by_heads, "entries": by_gradient, "LoRA": by_lora}


def trainer(model, args, rows):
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
    result = transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows)
    result.remove_callback(transformers.ProgressCallback)
    result.add_callback(Progress)
    return result


class Progress(transformers.ProgressCallback):
    def on_log(self, *args, **kwargs):
        """The table at the end has the figures."""


def fine_tune(method, args, rows):
    """How many weights trained, the seconds and peak megabytes that it took, and the file."""
    transformers.set_seed(args.seed)
    model = METHODS[method](language.model(args), rows)
    seconds = trainer(model, args, rows).train().metrics["train_runtime"]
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
    args = parser.parse_args(argv)
    rows, held_out = passages(args)
    results = {method: in_new_process(fine_tune, method, args, rows) for method in METHODS}

    def loss(model):
        return trainer(model, args, held_out).evaluate()["eval_loss"]

    lines = [f"{'base':8}{0:>10}{loss(language.model(args)):15.3f}"]
    for method, (count, seconds, megabytes, path) in results.items():
        figures = f"{seconds:9.0f}{megabytes:9.0f}{path.stat().st_size / 1e6:9.2f}"
        lines.append(f"{method:8}{count:>10,}{loss(restored(method, args, path)):15.3f}{figures}")
    print(f"{'':8}{'trained':>10}{'held-out loss':>15}{'seconds':>9}{'peak MB':>9}{'file MB':>9}", *lines, sep="\n")


if __name__ == "__main__":
    main()
