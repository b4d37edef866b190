"""Oracles that owe nothing to flatparam."""

import copy
import io
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from flatparam._changes import Attributes, temporarily
from flatparam._torch.compiler import compile_with_inductor
from flatparam._unroll.graphed import inductor


def mlp(*sizes, dtype=torch.float64):
    sizes = sizes or (3, 5, 2)
    layers = [nn.Linear(sizes[0], sizes[1])]
    for inputs, outputs in pairwise(sizes[1:]):
        layers += [nn.Tanh(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers).to(dtype)


def normed(dtype=torch.float64):
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2)).to(dtype)


class Tied(nn.Module):
    """An embedding that is also the output layer, and a layer that runs twice."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.mix = nn.Linear(4, 4)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.double()

    def forward(self, tokens, scale=1.0):
        return self.head(self.mix(self.mix(self.embed(tokens)).tanh())) * scale


class Heads(nn.Module):
    """Each call uses one of two heads."""

    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Linear(3, 4), nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)])
        self.double()

    def forward(self, x, head=0):
        return self.heads[head](self.body(x).tanh())


def slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def pair(model):
    """The model flattened, and a plain twin."""
    twin = copy.deepcopy(model)
    return fp.flatten(model), twin


def through_torch_save(objects):
    torch.save(objects, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def join(tensors):
    return torch.cat([t.reshape(-1) for t in tensors])


def load(model, vector):
    with torch.no_grad():
        parameters = trainable(model)
        for p, values in zip(parameters, vector.split([p.numel() for p in parameters]), strict=True):
            p.copy_(values.view(p.shape))
    return model


def elsewhere(net, scale=0.1):
    """A vector that differs from the model's own, because equal weights hide stale ones."""
    vector = net.flat_param.detach()
    return (vector + scale * torch.randn_like(vector)).requires_grad_()


def probe(output):
    """A scalar with a fixed pseudo-random gradient, because a gradient of ones hides transpositions."""
    weights = (torch.arange(1, output.numel() + 1, dtype=torch.float64).square() * 12.9898).sin().view(output.shape)
    return (output * weights.to(output)).sum()


def plain_gradient(model, loss):
    return join(torch.autograd.grad(loss, trainable(model), materialize_grads=True))


def gradient(loss, vector, **options):
    return torch.autograd.grad(loss, vector, **options)[0]


def difference(function, point, direction, step=1e-6):
    """The central finite difference along ``direction``."""
    point = point.detach()
    return (function(point + step * direction).detach() - function(point - step * direction).detach()) / (2 * step)


def assert_derivative(function, point, found=None):
    """Check the gradient of a scalar function against float64 finite differences."""
    point = point.detach().requires_grad_()
    found = gradient(function(point), point) if found is None else found
    for _ in range(2):
        direction = torch.randn_like(point)
        expected = difference(function, point, direction / direction.norm())
        assert expected.abs() > 1e-7, "the function is too flat here for the check to mean anything"
        assert_close((found * direction / direction.norm()).sum(), expected, rtol=1e-5, atol=1e-8)


def assert_same_state(model, other):
    first, second = model.state_dict(), other.state_dict()
    assert list(first) == list(second)
    assert_close(first, second)


def assert_identical(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def train(model, x, optimizer=None):
    """The state after three steps."""
    optimizer = optimizer or torch.optim.SGD(trainable(model), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        probe(model(x).sin()).backward()
        optimizer.step()
    return dict(model.state_dict())


# The compiler hides these warnings of its own from users, but not from a filter that makes warnings errors.
compilers_warnings = pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*should not be instantiated")


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def relative_error(found, expected):
    found, expected = (tensor.detach().cpu().double() for tensor in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def fp32_precision(backend, precision):
    """A context for one of torch's TF32 settings, which ``monkeypatch`` cannot put back."""
    return temporarily([(Attributes(backend), "fp32_precision", precision)])


def assert_compiled_loop_is_exact(net, vector, args, kwargs, monkeypatch, refusal=None, in_place_of_inductor=None):
    """Compare with the eager loop, or expect an error that matches ``refusal``. Inductor is left out, for speed."""
    monkeypatch.setattr("torch._inductor.compile", in_place_of_inductor or (lambda module, *_: module))
    monkeypatch.setattr(inductor, "compile_with_inductor", compile_with_inductor)

    def loss(w, _):
        output = fp.call(net, w, args, kwargs)
        return (output if torch.is_tensor(output) else output[0]).sin().mean()

    def through_the_steps(**options):
        torch.manual_seed(1)
        return gradient(probe(fp.unroll(loss, vector, [None] * 2, fp.sgd(0.01), **options).vector - vector), vector)

    if refusal is None:
        assert relative_error(through_the_steps(compile=True), through_the_steps()) < 1e-5
    else:
        with pytest.raises(RuntimeError, match=refusal):
            through_the_steps(compile=True)
