import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    Tied,
    assert_identical,
    assert_same_state,
    elsewhere,
    gradient,
    join,
    load,
    mlp,
    normed,
    pair,
    plain_gradient,
    probe,
    randn,
    through_torch_save,
)


def test_training_follows_the_plain_model_with_its_buffers():
    net, twin = pair(normed())
    assert [name for name, _ in net.named_parameters()] == ["flat_param"]
    for model in (net, twin):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            probe(model(randn(6, 3))).backward()
            optimizer.step()
    assert_same_state(net, twin)
    x = randn(4, 3)
    assert_close(net.eval()(x), twin.eval()(x))


def test_forward_adds_no_argument_of_its_own():
    class Echo(nn.Linear):
        def forward(self, **kwargs):
            return kwargs

    names = dict.fromkeys(["flat_param", "vector", "buffers", "method", "args"], 1)
    assert fp.flatten(Echo(1, 1))(**names) == names


def test_keeps_the_training_mode_and_describes_itself():
    net = fp.flatten(mlp().eval())
    assert not net.training
    assert "numel=32" in repr(net)
    assert "Linear(in_features=3, out_features=5, bias=True)" in repr(net)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n)), through_torch_save])
def test_copies_are_independent_and_whole(duplicate):
    net, twin = pair(Tied())
    tokens = torch.tensor([1, 2])
    fp.call(net, elsewhere(net), tokens)
    other = duplicate(net)
    with torch.no_grad():
        other.flat_param.mul_(2)
    assert_same_state(net, twin)
    assert_same_state(other, load(twin, other.flat_param))
    assert_close(gradient(probe(other(tokens)), other.flat_param), plain_gradient(twin, probe(twin(tokens))))
    assert len(list(other.parameters())) == 1
    assert_same_state(other.unflatten(), twin)


def test_a_pickle_holds_the_weights_once():
    net = fp.flatten(mlp(*[100] * 20))
    assert len(pickle.dumps(net)) < 1.1 * net.flat_param.nbytes


def test_to_moves_the_vector_its_gradient_and_the_views():
    net, twin = pair(normed(torch.float32))
    parameter, x = net.flat_param, randn(4, 3)
    parameter.grad = torch.ones_like(parameter)
    net.double(), twin.double()
    assert net.flat_param is parameter
    assert parameter.grad.dtype == torch.float64
    assert_identical(net(x), twin(x))
    assert_same_state(net, twin)


def test_meta_device_round_trip():
    net, twin = pair(mlp())
    assert net.to("meta")(randn(2, 3).to("meta")).is_meta
    with pytest.raises(RuntimeError, match="to_empty"):
        net.load_state_dict(twin.state_dict(), assign=True)
    net.to_empty(device="cpu").load_state_dict(twin.state_dict())
    assert_identical(net.flat_param, join(twin.parameters()))


def test_each_parameter_keeps_its_nature():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
            self.low = nn.Linear(2, 2).bfloat16()
            self.frozen = nn.Parameter(torch.randn(2), requires_grad=False)
            self.count = nn.Parameter(torch.tensor(2**40 + 1), requires_grad=False)

        def forward(self, x):
            assert self.conv.weight.is_contiguous(memory_format=torch.channels_last)
            return self.low(self.conv(x).to(self.low.weight.dtype)).to(x.dtype) * self.frozen

    net, twin = pair(Mixed())
    x = torch.randn(1, 2, 3, 3)
    assert (net.flat_param.dtype, net.layout.numel) == (torch.float32, 33)
    assert_identical(net(x), twin(x))
    assert_identical(gradient(probe(net(x)), net.flat_param), plain_gradient(twin, probe(twin(x))))
    assert_same_state(net.cpu(), twin)
    with pytest.raises(RuntimeError, match=r"fp\.call"):
        net.module.low(torch.ones(2))
    assert_same_state(copy.deepcopy(net).double(), copy.deepcopy(twin).double())
    plain = net.unflatten()
    assert_identical(plain(x), twin(x))
    assert_same_state(plain, twin)


def test_to_channels_last_reaches_the_layers():
    net = fp.flatten(nn.Conv2d(2, 3, 2)).to(memory_format=torch.channels_last)
    assert net(torch.randn(1, 2, 4, 4)).is_contiguous(memory_format=torch.channels_last)


def test_a_complex_model():
    net, twin = pair(nn.Linear(2, 2, dtype=torch.complex128))
    x = torch.randn(3, 2, dtype=torch.complex128)
    assert_close(gradient(probe(net(x).abs()), net.flat_param), plain_gradient(twin, probe(twin(x).abs())))


def test_the_wrapped_module_is_current_and_refuses_gradients():
    model = mlp()
    net, twin = pair(model)
    x = randn(2, 3)
    with torch.no_grad():
        net.flat_param -= 0.5
    assert net.module is model
    assert_identical(model(x), load(twin, net.flat_param)(x))
    net.flat_param.data = randn(32)
    assert_same_state(net.module, load(twin, net.flat_param))
    with pytest.raises(RuntimeError, match=r"outside net\.flat_param"):
        model(x).sum().backward()
    with pytest.raises(RuntimeError, match="cannot be frozen"):
        model[0].weight.requires_grad = False
    with pytest.raises(AttributeError, match="cannot be replaced"):
        net.flat_param = nn.Parameter(randn(32))


def test_a_parameter_captured_by_a_closure_is_loud():
    model = mlp()
    bias = model[2].bias
    model.register_forward_hook(lambda module, args, output: output * bias)
    with pytest.raises(RuntimeError, match=r"'2\.bias'"):
        fp.flatten(model)(randn(3)).sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.__setitem__(2, nn.Linear(5, 2)),
        lambda m: setattr(m[2], "weight", nn.Parameter(randn(2, 5))),
        lambda m: m.__delitem__(2),
    ],
)
def test_surgery_after_flatten_is_refused(change):
    net = fp.flatten(mlp())
    change(net.module)
    with pytest.raises(RuntimeError, match="replaced after flatten"):
        net(randn(3))


def test_an_exception_leaves_the_model_as_it_was():
    net, twin = pair(normed())
    for run in (lambda x: net(x), lambda x: fp.call(net, elsewhere(net), x)):
        with pytest.raises(RuntimeError, match="shapes"):
            run(randn(4, 9))
    assert_same_state(net, twin)
    assert len(list(net.parameters())) == 1
    x = randn(4, 3)
    assert_identical(net(x), twin(x))


def test_unflatten_gives_an_ordinary_module():
    net, twin = pair(Tied())
    vector = elsewhere(net)
    net.flat_param.data.copy_(vector)
    model, tokens = net.unflatten(), torch.tensor([1, 2])
    assert model.head.weight is model.embed.weight
    assert [n for n, _ in model.named_parameters()] == [n for n, _ in twin.named_parameters()]
    assert_identical(
        plain_gradient(model, probe(model(tokens))), plain_gradient(twin, probe(load(twin, vector)(tokens)))
    )
    assert b"flatparam" not in pickle.dumps(model)
    assert_same_state(net, model)
    with pytest.raises(RuntimeError, match="unflatten"):
        net(tokens)
    assert_identical(fp.flatten(model).flat_param, vector)
