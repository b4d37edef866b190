"""How far half precision moves a meta-gradient: each example's score after 16 AdamW steps of LoRA on distilgpt2.

Run it with ``python -m benchmarks.half_precision``. It downloads the model, and prints errors and no times.
"""

import warnings
from pydoc_data.topics import topics

import peft
import torch
import torch.nn.functional as F
import transformers

import flatparam as fp

MODEL, STEPS, BATCH, LENGTH = "distilbert/distilgpt2", 16, 2, 32
# unroll refuses an eps_root of 0 in half precision. This one is too small to have any effect.
NO_EPS_ROOT = 1e-30


def scores(rows, precision, eps_root):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bfloat16 base" else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, use_cache=False)
    net = fp.flatten(peft.get_peft_model(base, peft.LoraConfig(r=8, fan_in_fan_out=True)).eval())

    def losses(w, tokens):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            logits = fp.call(net, w, tokens[:, :-1]).logits
        return F.cross_entropy(logits.float().mT, tokens[:, 1:], reduction="none").mean(1)

    weights = torch.ones(STEPS, BATCH, requires_grad=True)
    batches = list(zip(rows[: STEPS * BATCH].split(BATCH), weights, strict=True))
    rule = fp.adamw(1e-3, eps_root=eps_root)
    trained = fp.unroll(lambda w, batch: losses(w, batch[0]) @ batch[1] / BATCH, net.flat_param.detach(), batches, rule)
    return torch.autograd.grad(losses(trained.vector, rows[-4:]).mean(), weights)[0]


def main():
    warnings.filterwarnings("ignore", "the loss runs layers in half precision")
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)[: STEPS * BATCH + 4]
    for eps_root in (NO_EPS_ROOT, 1e-8):
        exact = scores(rows, "float32", eps_root)
        for precision in ("autocast", "bfloat16 base"):
            error = (scores(rows, precision, eps_root) - exact).norm() / exact.norm()
            print(f"eps_root={eps_root}, {precision}: {error:.1%} off float32", flush=True)


if __name__ == "__main__":
    main()
