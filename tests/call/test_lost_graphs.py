"""A meta-gradient through a custom Function equals finite differences, or raises."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import assert_derivative, elsewhere, gradient, mlp, probe, randn

NOISE = torch.linspace(0.5, 2, 8, dtype=torch.float64).view(4, 2)


def function(forward, keep, backward, on_ctx=False):
    """A Function with ``kept = keep(x, NOISE)``, ``forward(x, *kept)`` and ``backward(grad, *kept)``."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, constant):
            kept = keep(x, constant)
            setattr(ctx, "kept", kept) if on_ctx else ctx.save_for_backward(*kept)
            return forward(x, *kept)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *(ctx.kept if on_ctx else ctx.saved_tensors)), None

    return lambda x: Custom.apply(x, NOISE)


def sine(keep, backward, **options):
    return function(lambda x, *_: x.sin(), keep, backward, **options)


def filled(x):
    slope = torch.zeros_like(x)
    slope[:2] = x[:2].cos()
    slope[2:].add_(x[2:].cos())
    return slope


def by_autograd(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return gradient(x.sin().sum(), x)


def seeded_noise(x):
    return torch.empty_like(x).uniform_(generator=torch.Generator().manual_seed(0))


class ExtraOutput(torch.autograd.Function):
    forward = staticmethod(lambda x: (x.sin(), x.cos()))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(output[1]))
    backward = staticmethod(lambda ctx, grad, _: grad * ctx.saved_tensors[0])


class BothOutputs(ExtraOutput):
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*output))
    backward = staticmethod(lambda ctx, a, b: a * ctx.saved_tensors[1] - b * ctx.saved_tensors[0])


WRONG = {
    "fused": lambda: sine(lambda x, _: [x.cos()], torch.mul),
    "fused, on ctx": lambda: sine(lambda x, _: [x.cos()], torch.mul, on_ctx=True),
    "filled in parts": lambda: sine(lambda x, _: [filled(x)], torch.mul),
    "by autograd": lambda: sine(lambda x, _: [by_autograd(x)], torch.mul),
    "by torch.func": lambda: sine(lambda x, _: [torch.func.grad(lambda x: x.sin().sum())(x)], torch.mul),
    "a view": lambda: sine(lambda x, _: [x.view(-1)], lambda grad, x: grad * x.view(4, 2).cos()),
    "a detached input": lambda: sine(lambda x, _: [x.detach()], lambda grad, x: grad * x.cos()),
    "a scalar beside the input": lambda: function(
        lambda x, _, norm: x / norm,
        lambda x, _: [x, x.norm()],
        lambda grad, x, norm: grad / norm - x * (grad * x).sum() / norm**3,
    ),
    "a filled tensor": lambda: sine(lambda x, _: [torch.full_like(x, 0).fill_(x.cos().mean())], torch.mul),
    "detach in backward": lambda: sine(lambda x, _: [x], lambda grad, x: grad * x.detach().cos()),
    "no_grad in backward": lambda: sine(lambda x, _: [x], lambda grad, x: grad * torch.no_grad()(torch.cos)(x)),
    "NumPy in forward": lambda: sine(lambda x, _: [torch.from_numpy(np.cos(x.detach().numpy()))], torch.mul),
    "NumPy in backward": lambda: sine(lambda x, _: [x], lambda g, x: g * torch.tensor(np.cos(x.detach().numpy()))),
    "an extra output": lambda: lambda x: ExtraOutput.apply(x)[0],
}
RIGHT = {
    "the input": lambda: sine(lambda x, _: [x], lambda grad, x: grad * x.cos()),
    "a bool mask": lambda: function(torch.mul, lambda x, _: [x > 0], torch.mul),
    "a float mask": lambda: function(torch.mul, lambda x, _: [(x > 0).to(x)], torch.mul),
    "signs": lambda: function(torch.mul, lambda x, _: [x.clone().sign_()], torch.mul),
    "a refilled clone": lambda: function(torch.mul, lambda x, _: [x.clone().fill_(2) * x.sgn()], torch.mul),
    "before NumPy": lambda: lambda x: RIGHT["NumPy in forward alone"]()(RIGHT["a constant input"]()(x)),
    "NumPy in forward alone": lambda: function(
        lambda x, _: torch.from_numpy(np.sin(x.detach().numpy())), lambda x, _: [x], lambda grad, x: grad * x.cos()
    ),
    "noise": lambda: function(torch.mul, lambda x, _: [seeded_noise(x)], torch.mul),
    "a constant input": lambda: function(torch.mul, lambda x, constant: [constant], torch.mul),
    "an intermediate for a mask": lambda: function(
        lambda x, size: x * (size < 0.3), lambda x, _: [x.abs()], lambda grad, size: grad * (size < 0.3)
    ),
    "a Function in backward": lambda: sine(lambda x, _: [x], lambda grad, x: grad * BothOutputs.apply(x)[1]),
    "both outputs": lambda: lambda x: BothOutputs.apply(x)[0],
}


class Model(nn.Module):
    def __init__(self, activation, checkpointed=False):
        super().__init__()
        self.layers, self.activation, self.checkpointed = mlp(), activation, checkpointed

    def forward(self, x):
        hidden = self.layers(x)
        return (
            checkpoint(self.activation, hidden, use_reentrant=False) if self.checkpointed else self.activation(hidden)
        )


def outcome(activation, way="full", criterion=torch.sin):
    net, x = fp.flatten(Model(activation, way == "checkpoint")), randn(4, 3)
    mode = "recompute" if way == "recompute" else "full"

    def trained(w):
        return fp.unroll(lambda w, x: probe(criterion(fp.call(net, w, x))), w, [x] * 2, fp.sgd(0.3), mode=mode).vector

    return lambda w: probe(trained(w)), elsewhere(net)


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("way", ["full", "recompute", "checkpoint"])
@pytest.mark.parametrize("criterion", [torch.sin, torch.clone], ids=["curved", "linear"])
def test_a_gradient_that_lacks_terms_trains_but_cannot_be_differentiated(name, way, criterion):
    function, start = outcome(WRONG[name](), way, criterion)
    value = function(start)
    with pytest.raises(RuntimeError, match=r"(Custom|ExtraOutput)\.backward .* no graph"):
        value.backward()


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("way", ["full", "checkpoint"])
def test_true_constants_are_not_refused(name, way):
    assert_derivative(*outcome(RIGHT[name](), way))


@pytest.mark.parametrize(
    ("make", "context", "is_refused"),
    [
        (WRONG["fused"], nullcontext, True),
        (WRONG["fused"], fp.higher_order, True),
        (RIGHT["the input"], nullcontext, False),
        (RIGHT["noise"], fp.higher_order, False),
    ],
)
def test_a_hand_written_loop(make, context, is_refused):
    net, x = fp.flatten(Model(make())), randn(4, 3)

    def after_a_step(w):
        w = w if w.requires_grad else w.requires_grad_()
        with context():
            loss = probe(fp.call(net, w, x).sin())
        return probe(w - gradient(loss, w, create_graph=True))

    with pytest.raises(RuntimeError, match="no graph") if is_refused else nullcontext():
        assert_derivative(after_a_step, elsewhere(net))


class Transformable(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, kind: (x.sin(), x.cos()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.kind = inputs
        ctx.save_for_backward(x if ctx.kind in ("input", "detached input") else output[1])
        if ctx.kind == "marked output":
            ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        (kept,) = ctx.saved_tensors
        return grad * {"input": kept.cos, "detached input": lambda: kept.detach().cos()}.get(
            ctx.kind, kept.clone
        )(), None


@pytest.mark.parametrize("kind", ["input", "detached input", "output", "marked output"])
def test_under_vmap(kind):
    function, start = outcome(lambda x: Transformable.apply(x, kind)[0])
    with nullcontext() if kind == "input" else pytest.raises(RuntimeError, match=r"Transformable\..* no graph"):
        assert_derivative(lambda w: torch.vmap(function)(w[None])[0], start)
