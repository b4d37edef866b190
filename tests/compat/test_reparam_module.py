import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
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
    through_torch_save,
    train,
)
from tests.parallel.devices import data_parallel, stand_in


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
    clone = net.get_param(clone=True)
    assert clone.requires_grad
    assert clone.data_ptr() != net.flat_w.data_ptr()
    assert_identical(net.forward_with_param(x, vector), load(twin, vector)(x))
    with net.unflatten_weight(vector):
        output = net.module(x)
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(twin(x))))
    with torch.no_grad(), net.unflatten_weight(vector):
        nn.init.zeros_(net.module[3].bias)
    assert not vector[-2:].any()
    assert_identical(net.flat_w, clone)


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


def test_the_wrappers_contexts(models):
    net, twin = models
    vector, x, before = elsewhere(net), randn(4, 3), copy.deepcopy(twin)
    buffers = [buffer.clone() for _, _, buffer in net._buffer_infos]
    assert net.trace((x,), check_trace=False) is net
    with net.unflattened_param(vector), net.replaced_buffers(buffers):
        output = net.module(x)
    net.clear_views()
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(load(twin, vector)(x))))
    assert_identical(buffers, list(twin.buffers()))
    assert_same_state(net, before)
    with pytest.raises(RuntimeError, match="shapes"):
        net.trace(randn(4, 9))


def test_clear_views_lets_go_of_a_calls_graph():
    net = ReparamModule(normed())
    net.module.register_forward_hook(lambda module, args, output: setattr(module, "last", output))
    assert net(randn(4, 3), flat_param=elsewhere(net)) is net.module.last
    net.clear_views()
    assert not hasattr(net.module, "last")


def test_a_vector_of_another_dtype_runs_in_that_dtype():
    net, x = ReparamModule(nn.Linear(3, 2)), randn(4, 3)
    assert torch.autograd.gradgradcheck(lambda w: net(x, flat_param=w).sin(), randn(8).requires_grad_())


class Layers:
    def build(self):
        self.conv = nn.Conv1d(1, 2, 2)
        self.add_module("norm", nn.BatchNorm1d(2))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.tensor(0.5))
        self.fc = nn.Linear(self.conv(torch.zeros(1, 1, 3)).numel(), 2)
        self.double()

    def forward(self, x):
        return self.gain * self.fc(self.norm(self.conv(x[:, None])).tanh().flatten(1)) + self.shift


class Plain(Layers, nn.Module):
    def __init__(self):
        super().__init__()
        self.build()


class Net(Layers, ReparamModule):
    def __init__(self, state):
        super().__init__()
        self.build()

    def reset(self, inplace=True):
        flat_w = self.flat_w if inplace else torch.empty_like(self.flat_w)
        with torch.no_grad(), self.unflatten_weight(flat_w):
            self.gain.fill_(2)
            self.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())
        return flat_w

    def penalised(self, x):
        return self.forward(x) + self.flat_w.square().sum()


class Deeper(Net):
    def __init__(self, state):
        super().__init__(state)
        self.extra = nn.Linear(1, 1)


@pytest.fixture
def subclassed():
    twin, net = Plain(), Net(SimpleNamespace(device="cpu"))
    net.load_state_dict(twin.state_dict())
    return net, twin


@pytest.mark.parametrize("duplicate", [lambda net: net, copy.deepcopy, through_torch_save])
def test_a_subclass_is_the_plain_model(subclassed, duplicate):
    net, twin = duplicate(subclassed[0]), subclassed[1]
    assert type(type(net)) is type
    assert [id(p) for p in net.parameters()] == [id(net.flat_w)]
    assert [name for name, _ in net.named_children()] == ["conv", "norm", "fc"]
    x, vector = randn(4, 3), elsewhere(net)
    assert_close(train(net, x), train(twin, x))
    expected = plain_gradient(twin, probe(load(twin, vector)(x)))
    assert_close(gradient(probe(net.forward_with_param(x, vector)), vector), expected)
    assert_close(fp.call(net.eval(), vector, x), twin.eval()(x))
    assert_close(fp.call(net, vector, x, method="penalised"), twin(x) + vector.square().sum())


def test_a_subclasss_own_methods(subclassed):
    net, _ = subclassed
    before = net.flat_w.detach().clone()
    torch.manual_seed(1)
    fresh = net.reset(inplace=False)
    assert_identical(net.flat_w, before)
    torch.manual_seed(1)
    assert_identical(net.reset(), fresh)
    assert net.gain == 2


def test_a_subclass_is_flattened_last_and_on_its_options_device():
    net = Deeper(SimpleNamespace(device=torch.device("meta")))
    assert net.flat_w.is_meta
    assert list(net.layout.shapes)[-2:] == ["extra.weight", "extra.bias"]


def test_a_subclass_under_data_parallel(subclassed, monkeypatch):
    stand_in(monkeypatch)
    net, twin = subclassed
    parallel, plain, x, vector = data_parallel(net, 3), data_parallel(twin, 3), randn(9, 3), elsewhere(net)
    assert_close(train(parallel, x), train(plain, x))
    expected = plain_gradient(load(twin, vector), probe(plain(x)))
    assert_close(gradient(probe(parallel(x, flat_param=vector.expand(3, -1))), vector), expected)
    assert_close(gradient(probe(fp.call(parallel, vector, x)), vector), expected)


def test_a_subclass_that_cannot_work(subclassed):
    class Early(ReparamModule):
        def __init__(self, name):
            super().__init__()
            setattr(self, name, nn.Linear(1, 1))
            self.size = len(self.flat_w)

    with pytest.raises(RuntimeError, match="no vector yet"):
        Early("fc")
    with pytest.raises(ValueError, match="'module' cannot name a layer"):
        Early("module")
    with pytest.raises(RuntimeError, match="no module to hand back"):
        subclassed[0].unflatten()


class Untidy(ReparamModule):
    def __init__(self):
        super().__init__()
        self.fc, self.unflatten = nn.Linear(3, 2, dtype=torch.float64), nn.Unflatten(1, (2, 1))
        self.register_buffer("mask", torch.tensor([1.0, 2.0]))
        self.doubled = self.hidden = None

    def forward(self, x):
        if self.doubled is None:
            self.doubled = 2 * self.fc.bias
        self.hidden = self.fc(x) * self.mask
        return self.unflatten(self.hidden + self.doubled)


def untidy(vector, x):
    return ((x @ vector[:6].view(2, 3).T + vector[6:]) * torch.tensor([1, 2]) + 2 * vector[6:])[..., None]


def test_a_subclasss_attributes_are_treated_as_a_layers(monkeypatch):
    stand_in(monkeypatch)
    net, x = Untidy(), randn(4, 3)
    assert_close(net(x), untidy(net.flat_w, x))
    assert_close(data_parallel(net, 2)(2 * x), untidy(net.flat_w, 2 * x))
    assert_close(net.forward_with_param(x, vector := elsewhere(net)), untidy(vector, x))
    assert net.get_buffer("mask") is net.mask
    assert len(net.split("fc")) == 2


def test_calls_go_through_a_subclasss_overrides():
    class Signed(Untidy):
        def unflatten_weight(self, flat_w):
            return super().unflatten_weight(flat_w.sign())

    class Negated(Untidy):
        def forward_with_param(self, inp, new_w):
            return super().forward_with_param(inp, -new_w)

    for net, change in ((Signed(), torch.sign), (Negated(), torch.neg)):
        x, vector = randn(4, 3), randn(8)
        assert_close(net(x), untidy(change(net.flat_w), x))
        assert_close([net.forward_with_param(x, vector), fp.call(net, vector, x)], [untidy(change(vector), x)] * 2)


def test_data_parallel_within_a_context(monkeypatch):
    stand_in(monkeypatch)
    net, x = ReparamModule(Tied()), torch.tensor([1, 2])
    with net.unflatten_weight(net.flat_w):
        assert_close(data_parallel(net, 2)(x), net(x))


def test_reset():
    net, twin = ReparamModule(normed()), normed()
    torch.manual_seed(1)
    vector = net.reset(SimpleNamespace(init="xavier", init_param=2.0))
    torch.manual_seed(1)
    for layer in (twin[0], twin[3]):
        nn.init.xavier_normal_(layer.weight, 2.0), nn.init.zeros_(layer.bias)
    assert vector is net.flat_w
    assert not torch.equal(net.reset(SimpleNamespace(init="default", init_param=0), inplace=False), vector)
    assert_same_state(net, twin)
    with pytest.raises(ValueError, match=r"state\.init must be"):
        net.reset(SimpleNamespace(init="xaver", init_param=1))


def test_direct_feedback_is_refused_where_the_output_is_not_seen():
    net = ReparamModule(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)))
    fp.direct_feedback(net, "1")
    with pytest.raises(RuntimeError, match=r"direct_feedback.*flat_param=w"), net.unflattened_param(net.flat_param):
        pass
