import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flatparam.compat import ReparamModule
from tests.helpers import (
    Tied,
    assert_identical,
    assert_same_state,
    elsewhere,
    gradient,
    join,
    load,
    normed,
    plain_gradient,
    probe,
    randn,
)


@pytest.fixture
def models():
    twin, net = normed(), ReparamModule(normed())
    net.load_state_dict(twin.state_dict())
    return net, twin


def test_the_wrapper_form(models):
    net, twin = models
    vector, x = elsewhere(net), randn(4, 3)
    expected = load(twin, vector)(x)
    output = net(x, flat_param=vector.unsqueeze(0))
    assert_identical(output, expected)
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(expected)))
    assert_identical(list(net.buffers()), list(twin.buffers()))
    buffers, before = [b.clone() for b in net.buffers()], [b.clone() for b in net.buffers()]
    assert_identical(net(x, flat_param=vector, buffers=buffers), twin(x))
    assert_identical(buffers, list(twin.buffers()))
    assert_identical(list(net.buffers()), before)


def test_the_base_class_form(models):
    net, twin = models
    vector, x = elsewhere(net), randn(4, 3)
    assert net.get_param() is net.flat_w is net.flat_param
    copy = net.get_param(clone=True)
    assert copy.requires_grad
    assert copy.data_ptr() != net.flat_w.data_ptr()
    assert_identical(net.forward_with_param(x, vector), load(twin, vector)(x))
    with net.unflatten_weight(vector):
        output = net.module(x)
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(twin(x))))
    with torch.no_grad(), net.unflatten_weight(vector):
        nn.init.zeros_(net.module[3].bias)
    assert not vector[-2:].any()
    assert_identical(net.flat_w, copy)


def test_the_vector_holds_frozen_parameters_too():
    model = normed()
    expected = join(model.parameters())
    model[0].requires_grad_(False)
    net = ReparamModule(model)
    assert net.param_numel == len(expected)
    assert_identical(net.flat_param, expected)
    assert [p.requires_grad for p in net.unflatten().parameters()] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("make", [normed, Tied])
@pytest.mark.parametrize(("key", "prefix"), [("flat_param", "module."), ("flat_w", "")])
def test_old_checkpoints_load(make, key, prefix):
    twin, net = make(), ReparamModule(make())
    old = {key: join(twin.parameters())} | {prefix + name: b.add_(1) for name, b in twin.named_buffers()}
    net.load_state_dict(old)
    assert_same_state(net, twin)
    parent = nn.Sequential(ReparamModule(make()))
    parent.load_state_dict({f"0.{name}": value for name, value in old.items()})
    assert_same_state(parent[0], twin)
    with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
        net.load_state_dict(old | {key: randn(3)})


def test_bad_input(models):
    net, _ = models
    with pytest.raises(ValueError, match="flat_param must have shape"):
        net(randn(4, 3), flat_param=randn(3))
    with pytest.raises(ValueError, match="3 tensors"):
        net(randn(4, 3), buffers=[])
