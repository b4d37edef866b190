"""The features in any order, against a plain twin."""

import copy
import gc
import io
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    assert_same_state,
    elsewhere,
    join,
    load,
    mlp,
    normed,
    pair,
    plain_gradient,
    probe,
    randn,
    trainable,
)
from tests.zoo import Checkpointed, First

SELECTORS = st.sampled_from(
    ["*", "3", "*.bias", fp.select("0.weight")[1:3], fp.select("*.weight")[[1, 0]], fp.select("3.weight")[:, ::2]]
)


class Together(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.twin = pair(normed())
        self.optimizer, self.handle = None, None
        self.split_mask = self.optimizer_mask = self.grad_mask = None

    def batch(self):
        return randn(6, 3).to(self.twin[0].weight)

    def twin_output(self, x):
        if self.handle is None:
            return self.twin(x)
        hidden, last = self.twin[:3](x), self.twin[3]
        through_signs = hidden @ last.weight.detach().sign().T
        return last(hidden.detach()) + (through_signs - through_signs.detach())

    @rule()
    def flatten_again(self):
        self.net = fp.flatten(self.net.unflatten())
        self.optimizer = self.handle = self.split_mask = self.grad_mask = None

    @rule(selector=SELECTORS)
    def split(self, selector):
        self.net.split(selector)
        self.split_mask = self.net.mask(selector)

    @rule()
    def merge(self):
        self.net.merge()
        self.split_mask = None

    @precondition(lambda self: self.split_mask is None)
    @rule(selector=SELECTORS)
    def mask_grad(self, selector):
        self.net.mask_grad(selector)
        self.grad_mask = self.net.mask(selector)

    @precondition(lambda self: self.split_mask is None)
    @rule(selector=SELECTORS)
    def reselect(self, selector):
        self.optimizer = self.optimizer or fp.MaskedOptimizer(self.net, torch.optim.SGD, ["*"], lr=0.1)
        self.optimizer.reselect([selector])
        self.optimizer_mask = self.net.mask(selector)

    @rule()
    def toggle_substitute(self):
        self.handle = self.handle.remove() if self.handle else fp.substitute(self.net, "3", backward=torch.sign)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def to(self, dtype):
        self.net.to(dtype), self.twin.to(dtype)

    @rule(duplicate=st.sampled_from([copy.deepcopy, lambda objects: pickle.loads(pickle.dumps(objects))]))
    def copy(self, duplicate):
        original = self.net
        self.net, self.optimizer, self.handle = duplicate((self.net, self.optimizer, self.handle))
        original.flat_param.data.zero_()

    @rule()
    def save_and_load(self):
        file = io.BytesIO()
        torch.save(self.net.state_dict(), file)
        self.net.load_state_dict(normed().state_dict())
        self.net.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    @rule()
    def call(self):
        vector, x = elsewhere(self.net), self.batch()
        assert_close(fp.call(self.net, vector, x), load(copy.deepcopy(self.twin), vector)(x))

    @rule()
    def fail(self):
        with pytest.raises(RuntimeError):
            self.net(randn(2, 9))
        with pytest.raises(ValueError, match="overlap"):
            self.net.split("0", "*")

    @rule()
    def step(self):
        x, masks = self.batch(), [self.split_mask]
        optimizer = torch.optim.SGD(trainable(self.net), lr=0.1)
        if self.split_mask is None:
            masks = [self.grad_mask, self.optimizer_mask if self.optimizer else None]
            optimizer = self.optimizer or optimizer
        optimizer.zero_grad()
        probe(self.net(x)).backward()
        optimizer.step()
        grad = plain_gradient(self.twin, probe(self.twin_output(x)))
        for mask in masks:
            grad = grad if mask is None else grad * mask
        load(self.twin, join(self.twin.parameters()) - 0.1 * grad)
        assert_close(self.net.state_dict(), self.twin.state_dict(), rtol=1e-4, atol=1e-5)
        self.twin.load_state_dict(self.net.state_dict())  # so that rounding does not build up

    @invariant()
    def equals_the_twin(self):
        assert_same_state(self.net, self.twin)
        assert_close(self.net.flat_param, join(self.twin.parameters()))


TestTogether = Together.TestCase
TestTogether.settings = settings(stateful_step_count=25)


def calling(net, x):
    return lambda: torch.autograd.grad(fp.call(net, net.flat_param * 2, x).sum(), trainable(net))


def unrolling(net, x, backward=True, **options):
    def run():
        adapted = fp.unroll(lambda w, x: fp.call(net, w, x).sin().sum(), net.flat_param, [x, x], fp.sgd(), **options)
        return backward and torch.autograd.grad(adapted.vector.sum(), trainable(net))

    return run


def prepared(change):
    net = fp.flatten(mlp())
    change(net)
    return lambda: torch.autograd.grad(net(randn(2, 3)).sum(), trainable(net))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: calling(fp.flatten(normed()), x),
        lambda x: calling(fp.flatten(First(torch.nn.GRU(3, 2).double())), x),
        lambda x: calling(fp.flatten(Checkpointed()), x),
        lambda x: unrolling(fp.flatten(mlp()), x),
        lambda x: unrolling(fp.flatten(mlp()), x, mode="recompute"),
        lambda x: unrolling(fp.flatten(mlp()), x, mode="recompute", backward=False),
        lambda x: prepared(lambda net: net.split(fp.select("*.weight")[[1, 0]])),
        lambda x: prepared(fp.feedback_alignment),
        lambda x: prepared(lambda net: fp.direct_feedback(net, "1")),
    ],
    ids=["call", "rnn", "checkpoint", "unroll", "recompute", "abandoned", "split", "feedback", "direct"],
)
def test_nothing_leaks_with_the_collector_off(make):
    def alive():
        return sum(
            issubclass(type(o), torch.Tensor) or "flatparam" in str(type(o).__module__) for o in gc.get_objects()
        )

    run = make(randn(4, 3))
    run()
    gc.disable()
    try:
        before = alive()
        for _ in range(1000):
            run()
        assert alive() <= before
    finally:
        gc.enable()
