"""Whenever model code runs with a call's weights, it does so inside ``torch.func.functional_call``."""

import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import elsewhere, randn
from tests.parallel.devices import data_parallel, stand_in

X = torch.linspace(-1, 2, 12, dtype=torch.float64).view(4, 3)


class Witness:
    """Notes, each time that a layer reads its weight, whether a running ``functional_call`` has put that there."""

    def __init__(self, monkeypatch):
        self.reads, self._swapped_in, original = [], {}, torch.func.functional_call

        def functional_call(module, tensors, *args, **kwargs):
            key = object(), threading.get_ident()
            self._swapped_in[key] = list(tensors.values())
            try:
                return original(module, tensors, *args, **kwargs)
            finally:
                del self._swapped_in[key]

        monkeypatch.setattr(torch.func, "functional_call", functional_call)

    def see(self, weight):
        self.reads.append(any(weight is t for tensors in list(self._swapped_in.values()) for t in tensors))


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.layer.see(ctx.layer.weight)
        return grad, None


class Layer(nn.Linear):
    def __init__(self, see):
        super().__init__(3, 3, dtype=torch.float64)
        self.see = see

    def forward(self, x, how=None):
        if how == "checkpoint":
            return checkpoint(self.encode, x, use_reentrant=False)
        return ReadsInBackward.apply(self.encode(x), self) if how == "function" else self.encode(x)

    def encode(self, x):
        self.see(self.weight)
        return super().forward(x).sin()


def unrolled(net, how=None, **options):
    def loss(w, x):
        return fp.call(net, w, (x, how)).sum()

    return fp.unroll(loss, elsewhere(net), [X], fp.sgd(0.1), **options).vector


def after(change):
    return lambda net: (change(net), net(X))[1]


# Each with the number of times that the weight is read, in the forward and the backward pass.
RUNS = {
    "own weights": (lambda net: net(X), 1),
    "call": (lambda net: fp.call(net, elsewhere(net), X), 1),
    "method": (lambda net: fp.call(net, elsewhere(net), X, method="encode"), 1),
    "vmap": (lambda net: torch.vmap(lambda w: fp.call(net, w, X))(elsewhere(net).expand(2, -1)), 1),
    "split": (lambda net: (net.split(fp.select("weight")[0]), fp.call(net, elsewhere(net), X))[1], 1),
    "backward rule": (after(fp.feedback_alignment), 1),
    "checkpoint": (lambda net: fp.call(net, elsewhere(net), (X, "checkpoint")), 2),
    "custom backward": (lambda net: fp.call(net, elsewhere(net), (X, "function")), 2),
    "unroll": (unrolled, 1),
    "recompute": (lambda net: unrolled(net, mode="recompute"), 2),
    "checkpoint in unroll": (lambda net: unrolled(net, "checkpoint"), 3),
    "implicit": (lambda net: fp.implicit(lambda w, x: fp.call(net, w, x).sum(), elsewhere(net), X, exact=False) * 0, 1),
    "DataParallel": (lambda net: fp.call(data_parallel(net, 2), elsewhere(net), X), 2),
}


@pytest.mark.parametrize("name", RUNS)
def test_no_run_goes_round_it(name, monkeypatch):
    witness, (run, reads) = Witness(monkeypatch), RUNS[name]
    stand_in(monkeypatch)
    run(fp.flatten(Layer(witness.see))).sum().backward()
    assert witness.reads == [True] * reads


def test_nor_does_reparam_module(monkeypatch):
    witness = Witness(monkeypatch)
    net = fp.compat.ReparamModule(Layer(witness.see))
    net(X, flat_param=elsewhere(net))
    net.forward_with_param(X, elsewhere(net))
    assert witness.reads == [True, True]


def test_the_witness_sees_a_run_that_goes_round_it(monkeypatch):
    witness = Witness(monkeypatch)
    fp.flatten(Layer(witness.see)).module(X)
    assert witness.reads == [False]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_jit_trace_works_although_functional_call_refuses_it():
    net, x = fp.flatten(nn.Linear(3, 2).double().requires_grad_()), randn(4, 3)
    with torch.no_grad():
        traced = torch.jit.trace(lambda w, x: fp.call(net, w, x), (elsewhere(net), X))
        w = elsewhere(net)
        assert_close(traced(w, x), fp.call(net, w, x))
