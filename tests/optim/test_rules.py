from itertools import product

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_derivative, gradient, probe, randn


def grid(rule, optimizer, **options):
    return [(rule, optimizer, dict(zip(options, values, strict=True))) for values in product(*options.values())]


COMMON = {"weight_decay": [0, 0.1], "maximize": [False, True]}
CASES = [
    *grid(fp.sgd, torch.optim.SGD, lr=[0.1], momentum=[0, 0.9], dampening=[0, 0.3], **COMMON),
    *grid(fp.sgd, torch.optim.SGD, lr=[0.1], momentum=[0.9], nesterov=[True], **COMMON),
    *grid(fp.adam, torch.optim.Adam, lr=[0.3], betas=[(0.8, 0.5)], amsgrad=[False, True], eps=[1e-8, 0.1], **COMMON),
    *grid(fp.adam, torch.optim.Adam, weight_decay=[0.1], decoupled_weight_decay=[True]),
    *grid(fp.adamw, torch.optim.AdamW, lr=[0.3], amsgrad=[False, True], **COMMON),
    *grid(fp.rmsprop, torch.optim.RMSprop, alpha=[0.8], momentum=[0, 0.9], centered=[False, True], **COMMON),
    *((r, o, {}) for r, o in [(fp.sgd, torch.optim.SGD), (fp.adam, torch.optim.Adam)]),
    *((r, o, {}) for r, o in [(fp.adamw, torch.optim.AdamW), (fp.rmsprop, torch.optim.RMSprop)]),
]


def loss(w, batch):
    return ((w * batch).sin() + 0.3 * w * w.roll(1)).sum()


@pytest.mark.parametrize(("rule", "optimizer_class", "options"), CASES)
def test_trajectories_equal_torch_optims(rule, optimizer_class, options):
    start, batches = randn(6), randn(8, 6)
    expected = start.clone().requires_grad_()
    optimizer = optimizer_class([expected], **options)
    for batch in batches:
        expected.grad = gradient(loss(expected, batch), expected)
        optimizer.step()
    assert isinstance(rule(**options), fp.Rule)
    half = fp.unroll(loss, start, batches[:3], rule(**options))
    assert_close(fp.unroll(loss, half.vector, batches[3:], rule(**options), state=half.state).vector, expected)


LEARNED = {
    "sgd": lambda h: fp.sgd(h[0], h[1], h[2], h[3]),
    "adam": lambda h: fp.adam(h[0], (h[1], h[2]), h[3], h[4], amsgrad=True),
    "adamw": lambda h: fp.adamw(h[0], (h[1], h[2]), h[3], h[4]),
    "rmsprop": lambda h: fp.rmsprop(h[0], h[1], h[2], h[3], h[4], centered=True),
}


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.parametrize("kind", ["scalar", "per entry", "per step"])
@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_every_hyperparameter_is_learnable(name, kind, mode):
    start, batches = randn(6), randn(3, 6)

    def outer(h):
        rule = [LEARNED[name](row) for row in h] if kind == "per step" else LEARNED[name](h)
        return probe(fp.unroll(loss, start, batches, rule, mode=mode).vector)

    shape = {"scalar": (5,), "per entry": (5, 6), "per step": (3, 5)}[kind]
    assert_derivative(outer, 0.2 + 0.3 * torch.rand(shape, dtype=torch.float64))


@pytest.mark.parametrize("rule", [fp.adam(0.1), fp.adamw(0.1, amsgrad=True), fp.rmsprop(centered=True, momentum=0.5)])
def test_meta_gradients_are_right_at_zero_and_masked_entries(rule):
    batches, mask = randn(3, 4), torch.tensor([True, True, False, True, True, True])
    assert_derivative(
        lambda w: probe(fp.unroll(lambda v, b: loss(v[:4], b), w, batches, rule, mask=mask).vector), randn(6)
    )


def test_a_rule_of_another_kind_starts_its_own_state():
    start, batches = randn(6), randn(2, 6)
    first = fp.unroll(loss, start, batches[:1], fp.sgd(0.1, 0.9)).vector
    expected = fp.unroll(loss, first, batches[1:], fp.adam(0.1)).vector
    assert_close(fp.unroll(loss, start, batches, [fp.sgd(0.1, 0.9), fp.adam(0.1)]).vector, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fp.sgd(-1), "lr must be"),
        (lambda: fp.sgd([0.1, 0.2]), "one rule per step"),
        (lambda: fp.sgd(0.1, nesterov=True), "nesterov needs"),
        (lambda: fp.adam(betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda: fp.adam().init(torch.zeros(1) * 1j), "real vector"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("betas", [0.9, (0.9,), (0.9, 0.99, 0.999), lambda step: (0.9, 0.99)])
def test_betas_must_be_a_pair(betas):
    with pytest.raises(TypeError, match="betas must be a pair"):
        fp.adamw(betas=betas)


@pytest.mark.parametrize("mask", [None, torch.tensor([True, False, True, True])])
@pytest.mark.parametrize("make", [fp.sgd, fp.adam, lambda lr: fp.clip(fp.rmsprop(lambda step: lr), 1.0)])
def test_a_misshapen_rate_is_named(make, mask):
    with pytest.raises(ValueError, match=r"lr must broadcast .*\(4,\).*shape \(3,\)"):
        fp.unroll(lambda w, _: w.sum(), torch.ones(4), [None], make(torch.ones(3)), mask=mask)


def test_weight_decay_gives_masked_entries_no_momentum_within_grouped():
    net, mask = fp.flatten(torch.nn.Linear(2, 1, bias=False)), torch.tensor([True, False])
    rule = fp.grouped(net, [("*", fp.sgd(0.1, momentum=0.9, weight_decay=0.5))])
    state = fp.unroll(lambda w, _: w.sum(), torch.ones(2), [None], rule, mask=mask).state
    assert state["parts"]["weight@0"]["momentum_buffer"].tolist() == [[1.5, 0]]


def test_clip_takes_a_norm_that_half_precision_cannot_hold():
    start = torch.zeros(16, dtype=torch.float16)
    with torch.no_grad():
        vector = fp.unroll(lambda w, _: 2**15 * w.float().sum(), start, [None], fp.clip(fp.sgd(1.0), 4.0)).vector
    assert_close(vector, start - 1)
