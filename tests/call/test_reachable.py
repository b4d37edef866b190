"""A checkpoint's recomputation swaps in the weights that its function can reach, and a miss raises."""

import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import elsewhere, gradient, probe, randn

BLOCKS = 60  # enough for a search to be cheaper than a swap
SHARED = []


class Block(nn.Linear):
    """Uses its own weights, and those of the layer that ``find`` gives."""

    def __init__(self, find=None):
        super().__init__(2, 2, dtype=torch.float64)
        self.find, self.is_checkpointed = find, True

    def run(self, x):
        x = x + super().forward(x).tanh()
        return x if self.find is None else self.find()(x).sin()

    def forward(self, x):
        return checkpoint(self.run, x, use_reentrant=False) if self.is_checkpointed else self.run(x)


def model_with(make_finder):
    torch.manual_seed(0)
    far = nn.Linear(2, 2, dtype=torch.float64)
    SHARED[:] = [far]
    return fp.flatten(nn.Sequential(far, *[Block() for _ in range(BLOCKS)], Block(make_finder(far))))


def first_order(net, w, x):
    return gradient(probe(fp.call(net, w, x)), w)


def unrolled(net, w, x):
    return gradient(probe(fp.unroll(lambda w, x: fp.call(net, w, x).sum(), w, [x], fp.sgd(0.01)).vector), w)


FINDERS = {
    "a closure": lambda far: lambda: far,
    "a weak reference": weakref.ref,
    "a partial": lambda far: partial(dict.get, {0: far}, 0),
    "a global": lambda far: lambda: SHARED[0],
}


@pytest.mark.parametrize("name", FINDERS)
@pytest.mark.parametrize("differentiate", [first_order, unrolled])
def test_a_block_gets_the_weights_of_a_layer_that_is_not_its_own(name, differentiate):
    net, x = model_with(FINDERS[name]), randn(3, 2)
    w = elsewhere(net)
    found = differentiate(net, w, x)
    for block in net.module[1:]:
        block.is_checkpointed = False
    assert_close(found, differentiate(net, w, x))


@pytest.mark.parametrize("differentiate", [first_order, unrolled])
def test_a_layer_that_the_search_cannot_find_raises(differentiate):
    net = model_with(lambda far: lambda: globals()["SHARED"][0])
    with pytest.raises(RuntimeError, match=r"'0\.weight' was read outside.*checkpoint"):
        differentiate(net, elsewhere(net), randn(3, 2))


@pytest.mark.parametrize("differentiate", [first_order, unrolled])
def test_the_swapped_tensors_grow_linearly_with_the_blocks(differentiate, monkeypatch):
    sizes, original = [], torch.func.functional_call
    monkeypatch.setattr(
        torch.func,
        "functional_call",
        lambda module, tensors, *args, **kwargs: (
            sizes.append(len(tensors)) or original(module, tensors, *args, **kwargs)
        ),
    )
    net = model_with(lambda far: None)
    differentiate(net, elsewhere(net), randn(3, 2))
    assert sizes[0] == len(net.layout.shapes)
    assert set(sizes[1:]) == {2}
