"""``native`` skips the gradients that autograd does not need, and a rule cannot tell."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import flatparam as fp
from tests.helpers import probe, randn


def test_a_rule_that_passes_them_on_costs_what_backpropagation_does():
    def operations(module):
        loss = probe(module(randn(2, 1, 6)))
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    module = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Linear(4, 3).requires_grad_(False)).double()
    plain = operations(module)
    fp.custom_backward(module, "*", rule=lambda native, grad, x, weight: native(grad.clamp(-1, 1), x, weight))
    assert operations(module) == plain


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t,
        lambda t: t.clamp_(-1, 1),
        lambda t: torch.cat([t, t]),
        lambda t: torch.as_tensor(t, dtype=torch.float32),
        lambda t: torch.from_numpy(t.numpy()),
        lambda t: torch.tensor(t.tolist()),
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: torch.vmap(torch.sin)(t),
        copy.deepcopy,
        Doubles.apply,
    ],
)
def test_a_rule_may_read_them_or_keep_them_past_the_step(read):
    layer, x, kept = nn.Conv1d(2, 2, 3).double(), randn(2, 2, 5), []
    expected = torch.autograd.grad(probe(layer(x.requires_grad_())), [x, layer.weight])

    def rule(native, *args):
        gradients = native(*args)
        kept.extend(map(read, gradients[:2]))
        return gradients

    layer.weight.requires_grad_(False)
    fp.custom_backward(layer, "weight", rule=rule)
    probe(layer(x.detach())).backward()
    layer.weight.zero_()
    assert_close([each + 0 for each in kept], list(map(read, expected)))


def test_reading_one_after_changing_its_argument_raises():
    def rule(native, grad_output, input, weight):
        grad_input, grad_weight, grad_bias = native(grad := grad_output.clone(), input, weight)
        grad.zero_()
        return 2 * grad_input, grad_weight, grad_bias

    fp.custom_backward(layer := nn.Linear(2, 2), "weight", rule=rule)
    with pytest.raises(RuntimeError, match="out of place"):
        layer(torch.ones(2)).sum().backward()
