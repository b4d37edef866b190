"""What a GPU pays for a step of a 12-layer GPT-2: kernel launches, and waits of the host for the device."""

import os
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel

import flatparam as fp
from tests.device.chosen import DEVICE, Cost, cost

from .measure import Row, in_new_process

RATE, EPS_ROOT = 1e-4, 1e-8


def gpt2(layers, checkpoints=False):
    """The counts hardly depend on the width, so it is small."""
    torch.manual_seed(0)
    sizes = {"n_layer": layers, "n_head": 2, "n_embd": 32, "n_positions": 8, "vocab_size": 64}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes, **no_dropout)
    model = GPT2LMHeadModel(config).to(DEVICE)
    if checkpoints:
        for block in model.transformer.h:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model, torch.randint(64, (2, 8)).to(DEVICE)


def losses(logits, tokens):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")


def training(layers, prepare=lambda model: model):
    model, tokens = gpt2(layers)
    model = prepare(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, foreach=True)

    def step():
        optimizer.zero_grad()
        losses(model(tokens).logits, tokens).mean().backward()
        optimizer.step()

    step()
    return cost(step)


def forward(layers, prepare=lambda model: model):
    """One forward pass in the middle of training."""
    model, tokens = gpt2(layers)
    optimizer = torch.optim.SGD([p for p in prepare(model).parameters() if p.requires_grad], RATE)
    model(tokens).logits.sum().backward()
    optimizer.step()
    return cost(partial(model, tokens))


def plain_forward_waits(layers, checkpoints):
    """The waits in one forward pass of the plain model."""
    model, tokens = gpt2(layers, checkpoints)
    return cost(partial(model, tokens)).waits


def adam(net):
    return fp.adam(RATE, eps_root=EPS_ROOT)


def grouped_adam(net):
    return fp.grouped(net, [("*", adam(net))])


def learned_rates(net):
    rates = {name: torch.tensor(RATE).to(DEVICE).requires_grad_() for name in net.layout.shapes}
    return fp.grouped(net, [(name, fp.adam(rate, eps_root=EPS_ROOT)) for name, rate in rates.items()])


def unrolling(layers, make_rule=adam, checkpoints=False, **options):
    """The cost of one more step, in both passes. The waits are those beyond the model's own."""
    model, tokens = gpt2(layers, checkpoints)
    net, waits_per_run = fp.flatten(model), plain_forward_waits(layers, checkpoints)
    rule = make_rule(net)

    def total(steps):
        weights, loss_calls = torch.ones(steps, device=DEVICE, requires_grad=True), []

        def loss(w, weight):
            loss_calls.append(None)
            return weight * losses(fp.call(net, w, tokens).logits, tokens).mean()

        def run():
            fp.unroll(loss, net.flat_param, weights.unbind(), rule, **options).vector.square().sum().backward()

        net.zero_grad()
        return cost(run) - Cost(0, waits_per_run * len(loss_calls))

    total(1)  # so that one-time costs are not counted
    return total(3) - total(2)


def split_columns(model):
    fp.split(model, fp.select("*.mlp.*.weight")[:, :4])
    return model


def counted_rows(layers=12):
    def row(case, found, against, baseline):
        detail = f"{found.launches:,} vs {baseline.launches:,} launches; waits: {found.waits}"
        return Row(case, against, [found.launches / baseline.launches], "the launches", detail)

    plain, own = training(layers), Cost(0, plain_forward_waits(layers, False))
    yield row("Training: flat", training(layers, fp.flatten) - own, "plain training", plain)
    yield row("Training: fp.split of columns", training(layers, split_columns) - own, "plain training", plain)
    yield row("Forward: fp.split of columns", forward(layers, split_columns) - own, "plain", forward(layers))
    full = unrolling(layers)
    yield row("unroll: full", full, "plain training", plain)
    yield row("unroll: full, checkpoints", unrolling(layers, checkpoints=True), "plain training", plain)
    yield row("unroll: recompute", unrolling(layers, mode="recompute"), "plain training", plain)
    found = unrolling(layers, checkpoints=True, mode="recompute")
    yield row("unroll: recompute, checkpoints", found, "plain training", plain)
    found = unrolling(layers, mode="recompute", offload="cpu")
    yield row('unroll: recompute, offload="cpu"', found, "plain training", plain)
    yield row("unroll: grouped Adam", unrolling(layers, grouped_adam), "Adam", full)
    yield row("unroll: a learned rate for each tensor", unrolling(layers, learned_rates), "Adam", full)


def rows():
    """On the simulated device, which needs a process of its own."""
    yield from in_new_process("benchmarks.launches", env=os.environ | {"FLATPARAM_DEVICE": "sim"}).splitlines()


if __name__ == "__main__":
    print(*counted_rows(), sep="\n")
