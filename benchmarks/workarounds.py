"""What each workaround costs the models that need it: a forward and a backward pass."""

import copy
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flatparam as fp

from .measure import Race


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def stack(make, kind=nn.Sequential):
    return kind(*(nn.Sequential(make(), nn.Tanh()) for _ in range(8)))


def compare(case, build, x, context=nullcontext):
    plain, net = build(), fp.flatten(build())

    def run(forward, parameters, context):
        with context():
            output = forward(x)
        torch.autograd.grad((output[0] if isinstance(output, tuple) else output).square().sum(), parameters)

    contenders = {
        "call": lambda: run(lambda x: fp.call(net, net.flat_param, x), net.flat_param, context),
        "plain": lambda: run(plain, list(plain.parameters()), nullcontext),
    }
    return Race(case, contenders).cost("call", "plain")


def rows():
    x, sequences = torch.randn(64, 256), torch.randn(64, 16, 128)
    weight_norm = nn.utils.parametrizations.weight_norm
    yield compare("No workaround, 8 x Linear(256)", lambda: stack(lambda: nn.Linear(256, 256)), x)
    yield compare("The same in higher_order", lambda: stack(lambda: nn.Linear(256, 256)), x, fp.higher_order)
    yield compare("With checkpoints", lambda: stack(lambda: nn.Linear(256, 256), Checkpointed), x)
    yield compare("With weight norm", lambda: stack(lambda: weight_norm(nn.Linear(256, 256))), x)
    normed = partial(stack, lambda: nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256)))
    yield compare("With BatchNorm", normed, x)
    yield compare("With BatchNorm, in higher_order", normed, x, fp.higher_order)
    layer = nn.TransformerEncoderLayer(128, 4, 256, 0.0)
    yield compare("Transformer layer in higher_order", lambda: copy.deepcopy(layer), sequences, fp.higher_order)
    yield compare("LSTM(128), 64 steps, in higher_order", lambda: nn.LSTM(128, 128), sequences, fp.higher_order)
