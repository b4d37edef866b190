"""``fp.split`` and ``net.split`` alike, where a parameter, its memory or the vector is replaced."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import mlp, probe, randn

SELECTORS = fp.select("0.weight")[:, :2], "2.bias"


@pytest.fixture(params=["fp.split", "net.split"])
def split(request):
    """The model to call, its layers, and a plain twin."""
    torch.manual_seed(0)
    layers = mlp()
    twin = copy.deepcopy(layers)
    if request.param == "fp.split":
        fp.split(layers, *SELECTORS)
        return layers, layers, twin
    net = fp.flatten(layers)
    net.split(*SELECTORS)
    return net, layers, twin


def assert_trains_like(model, layers, twin):
    x = randn(4, 3).to(twin[0].weight)
    for each in (model, twin):
        probe(each(x)).backward()
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(layers[0].weight_slice0.grad, twin[0].weight.grad[:, :2])
    assert_close(layers[2].bias.grad, twin[2].bias.grad)
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2


@pytest.mark.parametrize("assign", [False, True])
def test_to_the_meta_device_and_back(split, assign):
    model, layers, twin = split
    model.to("meta")
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(copy.deepcopy(twin.state_dict()), assign=assign)
    assert_trains_like(model, layers, twin)


def test_a_conversion_that_swaps_tensors(split):
    model, layers, twin = split
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.float(), twin.float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_trains_like(model, layers, twin)


def test_a_gradient_by_the_sliced_weight_is_refused(split):
    model, layers, _ = split
    with pytest.raises(RuntimeError, match=r"'0\.weight' is split.*Pass its leaf"):
        torch.autograd.grad(model(randn(4, 3)).sum(), layers[0].weight, materialize_grads=True)


@pytest.mark.parametrize(("index", "key"), [(0, "weight"), (2, "weight")], ids=["sliced", "whole"])
def test_assigning_data_between_the_passes_is_refused(split, index, key):
    model, layers, _ = split
    if model is layers:
        fp.split(model, SELECTORS[0], "2")
    else:
        model.split(SELECTORS[0], "2")
    x = randn(4, 3).requires_grad_()
    loss = model(x).sum()
    weight = getattr(layers[index], key)
    weight.data = torch.ones_like(weight)
    model(x)
    with pytest.raises(RuntimeError, match=r"in-?place"):
        loss.backward()


def test_calls_with_other_vectors_leave_earlier_graphs_valid():
    net, x = fp.flatten(nn.Sequential(*[nn.Linear(3, 3) for _ in range(3)]).double()), randn(4, 3)
    leaves = net.split("*")
    loss = net(x).sum()
    expected = torch.autograd.grad(net(x).sum(), leaves)
    for _ in range(20):  # so that Python reuses the ids of earlier calls' weights
        fp.call(net, randn(net.layout.numel).requires_grad_(), x).sum().backward()
    assert_close(torch.autograd.grad(loss, leaves), expected)


@pytest.mark.parametrize("kind", ["tensor", "module"])
def test_a_backward_hook_gets_the_weights_of_its_call(kind):
    net, seen = fp.flatten(mlp()), []
    net.split(*SELECTORS)
    layer = net.module[2]

    def note(*_):
        seen.append(layer.weight.detach().clone())

    if kind == "module":
        layer.register_full_backward_hook(note)
    else:
        layer.register_forward_hook(lambda layer, args, output: output.register_hook(note) and None)
    w = randn(net.layout.numel).requires_grad_()
    fp.call(net, w, randn(4, 3)).sum().backward()
    assert_close(seen, [net.layout.unpack(w)["2.weight"].detach()])
