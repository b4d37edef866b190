"""The gradient of a held-out loss with respect to each training example's weight, through a run of GPT-2.

Each run has a process of its own, because peak resident memory cannot be reset.
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from math import comb

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

import flatparam as fp

from .measure import Row, in_new_process, peak_resident_megabytes

SIZES = {
    "tiny": {"n_embd": 8, "vocab_size": 16},
    "small": {"n_embd": 128, "vocab_size": 256, "tie_word_embeddings": False},
    "large": {"n_embd": 384, "vocab_size": 8000},
}
BATCH, TOKENS, RATE, EPS_ROOT = 2, 64, 1e-4, 1e-8


def gpt2(size):
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0)
    return GPT2LMHeadModel(GPT2Config(n_layer=4, n_head=4, n_positions=TOKENS, use_cache=False, **still, **SIZES[size]))


def text_loss(logits, tokens, weights):
    losses = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return (losses.view(len(tokens), -1) * weights[:, None]).mean()


def plain(model, texts, query, folder):
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for tokens in texts:
        optimizer.zero_grad()
        text_loss(model(tokens).logits, tokens, torch.ones(BATCH)).backward()
        optimizer.step()
    return {}


def ours(net, texts, query, rule, **options):
    weights, runs = torch.ones(len(texts), BATCH, requires_grad=True), []

    def loss(w, batch):
        runs.append(None)
        return text_loss(fp.call(net, w, batch[0]).logits, *batch)

    batches = list(zip(texts, weights, strict=True))
    vector = fp.unroll(loss, net.flat_param.detach(), batches, rule, mode="recompute", **options).vector
    text_loss(fp.call(net, vector, query).logits, query, torch.ones(BATCH)).backward()
    return {"scores": weights.grad.flatten().tolist(), "runs": len(runs)}


def every_snapshot(net, texts, query, folder):
    return ours(net, texts, query, fp.adamw(RATE), snapshots=len(texts), offload=folder)


def in_a_folder(net, texts, query, folder):
    return ours(net, texts, query, fp.adam(RATE, eps_root=EPS_ROOT), offload=folder)


def ten_snapshots(net, texts, query, folder):
    return ours(net, texts, query, fp.adam(RATE, eps_root=EPS_ROOT), snapshots=10)


def bergson(model, texts, query, folder):
    import torchopt
    from bergson.magic import BackwardState, DataStream, Trainer
    from bergson.utils.math import weighted_causal_lm_ce

    class Rows(list):
        def __getitem__(self, indices):
            return {"input_ids": [list.__getitem__(self, i) for i in indices]}

    model.set_attn_implementation("eager")  # the default has no second derivative
    model.loss_function = weighted_causal_lm_ce
    trainer, state = Trainer.initialize(model, torchopt.adam(RATE, eps_root=EPS_ROOT))
    stream = DataStream(Rows(texts.flatten(0, 1).tolist()), BATCH)
    state = trainer.train(state, stream, save_dir=folder, save_mode="sqrt", inplace=True)
    weights = {name: w.detach().requires_grad_() for name, w in state.params.items()}
    loss = text_loss(torch.func.functional_call(model, weights, query).logits, query, torch.ones(BATCH))
    gradients = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
    moments = [torch.zeros_like(t) for t in torchopt.pytree.tree_leaves(state.opt_state) if t.is_floating_point()]
    start = BackwardState(gradients, moments, torch.zeros_like(stream.weights))
    return {"scores": trainer.backward(folder, stream, start, state, inplace=True).weight_grads.tolist()}


METHODS = {method.__name__: method for method in (plain, every_snapshot, in_a_folder, ten_snapshots, bergson)}


def measure(method, size, steps):
    torch.manual_seed(0)
    model, found = gpt2(size), {}
    vector = sum(p.nbytes for p in model.parameters()) / 1e6
    texts = torch.randint(model.config.vocab_size, (steps + 1, BATCH, TOKENS))
    model = model if method in (plain, bergson) else fp.flatten(model)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        megabytes = peak_resident_megabytes(lambda: found.update(method(model, texts[1:], texts[0], folder)))
        return found | {"seconds": time.perf_counter() - start, "megabytes": megabytes, "vector": vector}


def run(method, size, steps):
    return json.loads(in_new_process("benchmarks.long_runs", method.__name__, size, steps))


def compared(case, against, pairs, key):
    meaning, unit = {"megabytes": ("the memory", "MB"), "seconds": ("the time", "s")}[key]
    pairs = sorted(pairs, key=lambda pair: pair[0][key] / pair[1][key])
    detail = " vs ".join(f"{each[key]:,.1f}" for each in pairs[len(pairs) // 2])
    return Row(case, against, [a[key] / b[key] for a, b in pairs], meaning, f"{detail} {unit}")


def against_plain_training():
    pairs = [(run(every_snapshot, "large", 24), run(plain, "large", 24)) for _ in range(5)]
    for steps, results in ((24, [pair[0] for pair in pairs]), (100, [run(every_snapshot, "large", 100)])):
        against = [(result, {"megabytes": result["vector"]}) for result in results]
        yield compared(f"GPT-2, 10M weights, {steps} steps", "one vector", against, "megabytes")
    yield compared("GPT-2, 10M weights, 24 steps", "plain training", pairs, "seconds")


def against_bergson():
    pairs = [(run(in_a_folder, "small", 49), run(bergson, "small", 49)) for _ in range(5)]
    found, expected = (torch.tensor(result["scores"]) for result in pairs[0])
    assert (found - expected).norm() < 1e-3 * expected.norm()
    case = "GPT-2, 0.86M weights, 49 steps"
    detail = compared(case, "bergson", pairs, "seconds").detail
    yield Row(case, "bergson", [b["seconds"] / a["seconds"] for a, b in pairs], "the speed", detail)
    yield compared(case, "bergson", pairs, "megabytes")


def a_thousand_steps():
    result, case = run(ten_snapshots, "small", 1000), "GPT-2, 0.86M weights, 1,000 steps, 10 snapshots"
    yield compared(case, "250 MB", [(result, {"megabytes": 250})], "megabytes")
    # Ten snapshots reverse 1,001 steps with four repeats. Then each step runs once more for its derivative.
    fewest = 4 * 1001 - comb(14, 11) + 1000
    detail = f"{result['runs']:,} vs {fewest:,}; {result['seconds']:.0f} s"
    yield Row(case, "the binomial schedule", [result["runs"] / fewest], "the steps run", detail)


def rows():
    yield from against_plain_training()
    yield from against_bergson()
    yield from a_thousand_steps()


if __name__ == "__main__":
    with contextlib.redirect_stderr(io.StringIO()):  # bergson's progress bars
        measure(METHODS[sys.argv[1]], "tiny", 2)  # for the imports and the kernels
        result = measure(METHODS[sys.argv[1]], sys.argv[2], int(sys.argv[3]))
    print(json.dumps(result))
