"""``weight=``, and ``accumulate`` by counts, against one batch for each step."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_derivative, gradient, probe, randn

SIZES, COUNTS = [3, 1, 4, 0, 2, 5], [2, 3, 1]
RULE = fp.clip(fp.adam(0.1, eps_root=1e-4), 1.0)


def loss(w, x):
    return (x * w).sum(1).sin().mean()  # which is NaN for the empty batch


@pytest.mark.parametrize("mode", ["full", "recompute", "first_order"])
@pytest.mark.parametrize("weight", [len, lambda x: torch.tensor(len(x))], ids=["number", "tensor"])
def test_equals_the_joined_batches(mode, weight):
    start, data = randn(4).requires_grad_(), randn(15, 4).requires_grad_()
    found = fp.unroll(loss, start, data.split(SIZES), RULE, accumulate=iter(COUNTS), weight=weight, mode=mode)
    expected = fp.unroll(loss, start, data.split([4, 6, 5]), RULE, mode=mode)
    inputs = [start] if mode == "first_order" else [start, data]
    assert_close(*[(r.vector, r.losses, torch.autograd.grad(probe(r.vector), inputs)) for r in (found, expected)])


@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_a_weight_that_requires_grad_gets_one(mode):
    start, data = randn(4), randn(6, 3, 4)

    def outer(weights):
        batches = list(zip(data, weights.exp(), strict=True))
        options = {"accumulate": COUNTS[::-1], "weight": lambda batch: batch[1], "mode": mode}
        return probe(fp.unroll(lambda w, batch: loss(w, batch[0]), start, batches, RULE, **options).vector)

    assert_derivative(outer, randn(6))


def test_each_task_under_vmap_has_its_own_weights():
    start, data, weights = randn(4).requires_grad_(), randn(2, 3, 4), torch.tensor([[1, 3], [2, 1]])

    def adapt(weights):
        batches = list(zip(data, weights, strict=True))
        return fp.unroll(lambda w, b: loss(w, b[0]), start, batches, RULE, accumulate=2, weight=lambda b: b[1]).vector

    results = torch.vmap(adapt)(weights), torch.stack([adapt(each) for each in weights])
    assert_close(*[(each, gradient(probe(each), start)) for each in results])


@pytest.mark.parametrize("counts", [itertools.cycle([2, 3]), [2, 3, 9], torch.tensor([2, 3, 1]), range(2, 5)])
def test_the_last_step_takes_what_is_left(counts):
    result = fp.unroll(lambda w, x: x * w.sum(), torch.ones(1), range(6), [fp.sgd(0)] * 3, accumulate=counts)
    assert result.losses.tolist() == [0.5, 3, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": [1, 1]}, "more batches than the counts"),
        ({"accumulate": iter([1, 0])}, "each count in accumulate must be"),
        ({"accumulate": 1.5}, "or one for each step"),
        ({"weight": [1, 2, 3]}, "weight must be a function"),
        ({"weight": lambda x: x}, r"one number of at least 0, got a .* \(2, 4\)"),
        ({"weight": lambda x: -1}, "at least 0, got -1"),
        ({"weight": lambda x: 0}, "0 for every batch of step 0"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.unroll(loss, randn(4), list(randn(3, 2, 4)), RULE, **options)
