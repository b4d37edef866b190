"""The vector's memory: converted, shared, loaded and replaced."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from flatparam._flat import specs
from tests.helpers import (
    assert_identical,
    assert_same_state,
    gradient,
    join,
    load,
    mlp,
    normed,
    pair,
    plain_gradient,
    probe,
    randn,
    train,
)

COLUMNS = fp.select("0.weight")[:, ::2]


@pytest.fixture(params=["as usual", "swap", "overwrite"])
def _future(request):
    if request.param == "as usual":
        yield
        return
    switch = getattr(torch.__future__, f"set_{request.param}_module_params_on_conversion")
    switch(True)
    yield
    switch(False)


@pytest.mark.usefixtures("_future")
@pytest.mark.parametrize("target", [lambda net: net, lambda net: net.module, lambda net: nn.Sequential(net)])
@pytest.mark.parametrize("split", [False, True])
def test_converting_and_loading(target, split):
    net, twin, x = fp.flatten(normed(torch.float32)), normed(), randn(4, 3)
    if split:
        net.split(COLUMNS, fp.select("0.weight")[:, 1], "0.bias", "1", "3")
    names = list(dict(net.named_parameters()))
    target(net).double().to("meta").to_empty(device="cpu")
    net.load_state_dict(twin.state_dict())
    assert list(dict(net.named_parameters())) == names
    assert_close(train(net, x), train(twin, x))


@pytest.mark.parametrize(
    "convert",
    [
        lambda m: m[0].double(),
        lambda m: m[2].bfloat16(),
        lambda m: m[2].half().float(),
        lambda m: setattr(m[0].bias, "data", m[0].bias.data.double()),
    ],
)
def test_converting_one_layer(convert):
    net, twin = pair(mlp(dtype=torch.float32))
    convert(net.module), convert(twin)
    assert_identical(dict(net.state_dict()), dict(twin.state_dict()))
    assert_identical(net.flat_param, join(twin.parameters()))


def test_a_parent_that_also_holds_a_layer():
    model = normed(torch.float32)
    twin = copy.deepcopy(model)
    parent = nn.ModuleList([model[0], fp.flatten(model)]).double()
    assert_same_state(parent[1], twin.double())


@pytest.mark.parametrize("assigned", [False, True])
def test_sharing_memory_frees_nothing_in_use(assigned):
    net, twin = pair(nn.Linear(3000, 3000))
    vector = net.flat_param
    if assigned:
        net.flat_param.data = vector = vector.detach().clone()
    earlier = net.module.weight.detach()
    vector.share_memory_(), net.share_memory()
    assert net.flat_param.is_shared()
    assert torch.equal(earlier, twin.weight)
    assert_same_state(net, twin)


def test_an_assigned_vector_stays_the_models_memory():
    net, twin = pair(mlp())
    net.flat_param.data = vector = randn(32)
    net.state_dict()
    vector.mul_(2)
    assert_same_state(net, load(twin, vector))
    assert net.state_dict()["2.bias"].untyped_storage().nbytes() == 16


def test_a_vector_or_a_leaf_of_another_shape_is_refused():
    net, twin, x = *pair(mlp()), randn(3)
    net.flat_param.data = randn(5)
    with pytest.raises(ValueError, match="earlier weights are back"):
        net(x)
    (leaf,) = net.split("0.bias")
    backup, leaf.data = leaf.data, randn(2)
    with pytest.raises(ValueError, match="must keep its shape"):
        net(x)
    leaf.data = backup
    assert_identical(net(x), twin(x))


def test_a_failed_load_exposes_nothing():
    net = fp.flatten(mlp())
    net.module[0].register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net.load_state_dict(net.state_dict())
    assert list(dict(net.named_parameters())) == ["flat_param"]
    assert_identical(net.layout.pack(net.state_dict()), net.flat_param)


def test_a_column_split_on_the_meta_device():
    net = fp.flatten(mlp()).to("meta")
    (leaf,) = net.split(COLUMNS)
    assert gradient(net(randn(3).to("meta")).sum(), leaf).shape == (5, 2)


def test_half_precision_weights_are_aligned_where_kernels_need_it(monkeypatch):
    monkeypatch.setattr(specs, "needs_alignment", lambda tensor: tensor.dtype.itemsize == 2)
    net, twin = pair(mlp(dtype=torch.bfloat16))
    addresses, x = [], randn(4, 3).bfloat16()
    net.module.register_forward_hook(lambda module, *_: addresses.extend(p.data_ptr() for p in module.parameters()))
    assert_identical(gradient(probe(net(x)), net.flat_param), plain_gradient(twin, probe(twin(x))))
    assert [address % 16 for address in addresses] == [0] * 4
    assert addresses[0] == net.flat_param.data_ptr()


def test_accumulation_adds_in_place_and_hooks_see_what_they_always_see():
    net, twin = pair(mlp())
    xs, seen = randn(3, 4, 3), []
    grads = [plain_gradient(twin, probe(twin(x))) for x in xs]
    net.flat_param.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    probe(net(xs[0])).backward(), probe(net(xs[1])).backward()
    assert_close(gradient(probe(net(xs[2])), net.flat_param), grads[2])
    net.flat_param.register_hook(seen.append)
    probe(net(xs[2])).backward()
    assert_close(seen, [grads[0], grads[0] + grads[1], grads[2], sum(grads)])


UNTOUCHED = """
import torch, torch.utils.checkpoint as c, torch.nn.functional as F, torch.optim.optimizer
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module
import sys
original = F.multi_head_attention_forward
F.multi_head_attention_forward = lambda *args, **kwargs: original(*args, **kwargs)
def state():
    owners = c, c.CheckpointFunction, c._CheckpointFrame, BackwardCFunction, torch.nn.Module, torch.Tensor, F
    registries = vars(module) | vars(sys.modules["torch.optim.optimizer"])
    hooks = [len(value) for key, value in registries.items() if "_global" in key and isinstance(value, dict)]
    return [dict(vars(owner)) for owner in owners], hooks
before = state()
import flatparam
assert state() == before
"""


def test_importing_changes_nothing_in_torch():
    subprocess.run([sys.executable, "-c", UNTOUCHED], check=True)


def test_accumulation_spares_a_gradient_that_the_graph_uses():
    net, twin, x = *pair(mlp()), randn(4, 3)
    probe(net(x)).backward()
    ((net.flat_param * net.flat_param.grad).sum() + probe(net(x))).backward()
    assert_close(net.flat_param.grad, 3 * plain_gradient(twin, probe(twin(x))))
