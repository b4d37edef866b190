"""An ordinary training step: of a small GPT-2, and of a deep, narrow model, where the cost per tensor shows most."""

import copy
import time

import torch
from torch import nn

import flatparam as fp

from .long_runs import TOKENS, gpt2, text_loss
from .measure import Race, Row, peak_tensor_bytes, training_step


def deep(layers):
    return nn.Sequential(*(module for _ in range(layers) for module in (nn.Linear(32, 32), nn.Tanh())))


def flatten_time(layers):
    model = deep(layers)
    start = time.perf_counter()
    fp.flatten(model)
    return time.perf_counter() - start


def small_gpt2(batch, fused):
    """With the default AdamW, the flat model gains more from having one tensor to step than with the fused one."""
    model, tokens = gpt2("small"), torch.randint(256, (batch, TOKENS))

    def step(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=fused)
        return training_step(model, optimizer, lambda m: text_loss(m(tokens).logits, tokens, torch.ones(batch)))

    contenders = {"flat": step(fp.flatten(copy.deepcopy(model))), "plain": step(model)}
    case = f"Step, GPT-2, {batch} x {TOKENS} tokens, {'fused' if fused else 'default'} AdamW"
    return Race(case, contenders, rounds=101, seconds=0.1).cost("flat", "plain")


def rows():
    for batch, fused in ((4, False), (4, True), (16, True)):
        yield small_gpt2(batch, fused)

    model, x = deep(50), torch.randn(8, 32)

    def adam(model, **options):
        return training_step(
            model, torch.optim.Adam(model.parameters(), 1e-5, **options), lambda m: m(x).square().sum()
        )

    contenders = {
        "flat, fused Adam": adam(fp.flatten(copy.deepcopy(model)), fused=True),
        "plain, fused Adam": adam(copy.deepcopy(model), fused=True),
        "plain, default Adam": adam(model),
    }
    race = Race("Step, 50 layers", contenders, rounds=101)
    yield race.faster("flat, fused Adam", "plain, fused Adam")
    yield race.faster("flat, fused Adam", "plain, default Adam")

    def call(layers):
        net = fp.flatten(deep(layers))
        return lambda: torch.autograd.grad(fp.call(net, net.flat_param, x).sum(), net.flat_param)

    torch.set_flush_denormal(True)  # 500 layers' gradients vanish, and denormal arithmetic is not what is measured
    yield Race("Call and backward", {"500 layers": call(500), "50 layers": call(50)}).cost("500 layers", "50 layers")
    torch.set_flush_denormal(False)
    yield Row("Flatten: 500 layers", "50 layers", [flatten_time(500) / flatten_time(50) for _ in range(9)], "the time")

    wide, x = fp.flatten(nn.Linear(2048, 2048)), torch.randn(1, 2048)
    allocated = peak_tensor_bytes(lambda: fp.call(wide, wide.flat_param, x))
    size = wide.flat_param.nbytes
    yield Row(
        "Call, Linear(2048, 2048)", "its weights", [allocated / size], "the memory", f"{allocated:,} vs {size:,} B"
    )
