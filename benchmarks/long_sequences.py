"""A meta-step of a language model on one long sequence, against one plain step with fused attention, on one thread.

A meta-step is one step of ``unroll`` and the backward pass through it.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp

from .measure import Race, Row, peak_tensor_bytes

WIDTH, HEADS, LAYERS = 256, 4, 4


class LanguageModel(nn.Module):
    def __init__(self, words, length):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, LAYERS, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, tokens, chunked=False):
        hidden = self.blocks(self.embed(tokens[None, :-1]), self.mask, is_causal=True)[0]
        if chunked:
            return F.linear_cross_entropy(hidden, self.head.weight, tokens[1:], options=nn.LinearCrossEntropyOptions())
        return F.cross_entropy(self.head(hidden), tokens[1:])


def compare(words, length, chunked):
    model = LanguageModel(words, length)
    net, tokens = fp.flatten(LanguageModel(words, length)), torch.randint(words, (length + 1,))
    upstream = torch.randn(net.layout.numel)

    def loss(w, x):
        return fp.call(net, w, (x, chunked))

    def meta_step(**options):
        vector = fp.unroll(loss, net.flat_param, [tokens], fp.sgd(0.1), **options).vector
        return torch.autograd.grad(vector, net.flat_param, upstream)[0]

    runs = {
        "a meta-step": meta_step,
        "a plain step": lambda: torch.autograd.grad(model(tokens), list(model.parameters())),
        "a recomputed meta-step": partial(meta_step, mode="recompute"),
        "a compiled meta-step": partial(meta_step, mode="recompute", compile=True),
    }
    expected = meta_step()
    assert (runs["a compiled meta-step"]() - expected).norm() < 1e-3 * expected.norm()
    case = f"{length:,} tokens, {words:,} words"
    race = Race(case, runs, rounds=7, calls=1, warmups=1)
    megabytes = {name: peak_tensor_bytes(run) / 1e6 for name, run in runs.items()}
    for ours, theirs in [
        ("a meta-step", "a plain step"),
        ("a compiled meta-step", "a recomputed meta-step"),
        ("a compiled meta-step", "a meta-step"),
    ]:
        yield race.cost(ours, theirs)
        detail = f"{megabytes[ours]:,.0f} vs {megabytes[theirs]:,.0f} MB"
        yield Row(f"{case}: {ours}", theirs, [megabytes[ours] / megabytes[theirs]], "the memory", detail)


def rows():
    torch.set_num_threads(1)
    yield from compare(256, 2048, chunked=False)
    yield from compare(50_000, 1024, chunked=True)
