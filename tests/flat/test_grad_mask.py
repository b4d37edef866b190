import copy
import pickle

import pytest
import torch

import flatparam as fp
from tests.helpers import assert_identical, gradient, mlp


def backward(net):
    net.zero_grad()
    (net.flat_param * torch.inf).sum().backward()
    return net.flat_param.grad


@pytest.mark.parametrize(
    "after", [lambda n: n, copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n)), lambda n: n.float()]
)
def test_the_gradient_is_exactly_zero_elsewhere(after):
    net = fp.flatten(mlp())
    net.mask_grad("0")
    net = after(net)
    assert_identical(backward(net), torch.where(net.mask("0"), torch.inf, 0).to(net.flat_param))
    assert gradient(net.flat_param.sum(), net.flat_param).all()


def test_a_later_call_replaces_it():
    net = fp.flatten(mlp())
    backward(net)
    net.mask_grad("0")
    assert_identical(net.flat_param.grad != 0, net.mask("0"))
    net.mask_grad("2")
    assert_identical(backward(net) != 0, net.mask("2"))
    net.mask_grad("*")
    assert backward(net).all()
    net.split("0")
    with pytest.raises(RuntimeError, match="merge"):
        net.mask_grad("0")
