import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    Tied,
    assert_identical,
    elsewhere,
    gradient,
    join,
    load,
    mlp,
    pair,
    plain_gradient,
    probe,
    randn,
    trainable,
)


class Node(nn.Module):
    def forward(self, x):
        for i, (_, p) in enumerate(self.named_parameters(recurse=False, remove_duplicate=False)):
            x = (x + probe(p) * (i + 1)).sin()
        for i in range(self.width):
            x = getattr(self, f"m{i}")(x) * 1.5
        return x


@st.composite
def trees(draw):
    """Module trees with ties, reused modules, and frozen, empty and 0-d tensors."""
    parameters, modules = [], []

    def build(depth):
        node = Node()
        for i in range(draw(st.integers(0, 3))):
            if not (parameters and draw(st.booleans())):
                shape = draw(st.lists(st.integers(0, 3), max_size=3))
                parameters.append(nn.Parameter(randn(shape), draw(st.integers(0, 4)) > 0))
            node.register_parameter(f"p{i}", draw(st.sampled_from(parameters)))
        node.width = draw(st.integers(0, 2)) if depth else 0
        for i in range(node.width):
            reuse = modules and draw(st.booleans())
            node.add_module(f"m{i}", draw(st.sampled_from(modules)) if reuse else build(depth - 1))
        modules.append(node)
        return node

    root = build(3)
    root.last = nn.Parameter(randn(2))
    return root


@given(trees(), st.lists(st.integers(0, 2), max_size=2))
def test_pack_and_unpack_are_inverses(model, batch):
    net, twin = pair(model)
    assert_identical(net.flat_param, join(trainable(twin)))
    assert_identical(net.layout.pack(twin.state_dict()), net.flat_param)
    vector = randn(*batch, net.layout.numel)
    tensors = net.layout.unpack(vector)
    assert {n: t.shape[len(batch) :] for n, t in tensors.items()} == dict(net.layout.shapes)
    assert_identical(net.layout.pack(tensors), vector)
    assert_identical(net.layout.pack(list(tensors.values())), vector)


@given(trees())
def test_outputs_and_gradients_equal_the_plain_modules(model):
    net, twin = pair(model)
    x, own = randn(3), twin(torch.zeros(3).double())
    vector = elsewhere(net)
    output, expected = fp.call(net, vector, x), load(twin, vector)(x)
    assert_identical(output, expected)
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(expected)))
    assert_identical(net(torch.zeros(3).double()), own)
    assert list(net.state_dict()) == list(twin.state_dict())


def test_unpack_gives_views_and_both_are_differentiable():
    layout = fp.flatten(mlp()).layout
    vector = randn(2, layout.numel).requires_grad_()
    assert layout.unpack(vector)["0.weight"].data_ptr() == vector.data_ptr()
    assert torch.autograd.gradcheck(lambda v: layout.pack({n: t.sin() for n, t in layout.unpack(v).items()}), vector)


def test_pack_accepts_any_name_of_a_tied_weight():
    net = fp.flatten(Tied())
    state = net.state_dict()
    del state["embed.weight"]
    assert_identical(net.layout.pack(state), net.flat_param)


def test_layout_is_an_immutable_value():
    layout = fp.flatten(mlp()).layout
    assert len({layout, pickle.loads(pickle.dumps(layout)), fp.flatten(mlp(3, 4)).layout}) == 2
    with pytest.raises(TypeError):
        layout.shapes["0.bias"] = ()
    with pytest.raises(AttributeError):
        layout.numel = 3


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda layout: layout.unpack(torch.zeros(8)), r"9 entries.*\(8,\)"),
        (lambda layout: layout.unpack([0.0] * 9), "must be a tensor"),
        (lambda layout: layout.pack({"weight": torch.zeros(3, 2)}), "lacks 'bias'"),
        (lambda layout: layout.pack([torch.zeros(2, 3), torch.zeros(3)]), r"'weight' the shape \(3, 2\)"),
        (lambda layout: layout.pack([torch.zeros(4, 3, 2), torch.zeros(3)]), r"'bias' the shape \(4, 3\)"),
        (lambda layout: layout.pack([torch.zeros(3, 2), None]), "'bias', got None"),
        (lambda layout: layout.pack([]), "2 tensors"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use(fp.flatten(nn.Linear(2, 3)).layout)
