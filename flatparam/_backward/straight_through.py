"""The straight-through estimator: one tensor's value with another's gradient."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._errors import describe
from .._torch.trees import is_inexact
from .._torch.types import Context, Gradients


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly ``value``, with the gradient of ``surrogate``.

    The usual ``surrogate + (value - surrogate).detach()`` rounds, so its signs are not exactly 1 and -1.

    >>> w = torch.tensor([-0.3, 2.0], requires_grad=True)
    >>> binary = fp.straight_through(w.sign(), w.clamp(-1, 1))
    >>> binary.tolist(), torch.autograd.grad(binary.sum(), w)
    ([-1.0, 1.0], (tensor([1., 0.]),))
    """
    if not isinstance(value, Tensor) or not isinstance(surrogate, Tensor) or value.shape != surrogate.shape:
        raise ValueError(
            f"value and surrogate must be tensors of one shape, got {describe(value)} and {describe(surrogate)}."
        )
    if not is_inexact(value):
        value = value.to(surrogate.dtype)  # a bool or integer tensor cannot have a gradient
    return with_both_gradients(value.detach(), surrogate.to(value.dtype))


def with_both_gradients(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly ``value``. It and ``surrogate``, of the same dtype, each get the whole gradient."""
    if is_dynamo_compiling():
        # The compiler can differentiate a Function only once. Subtracting an exact zero does not round.
        finite = surrogate.nan_to_num()
        return value - (finite.detach() - finite)
    return _StraightThrough.apply(value, surrogate)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, surrogate: Tensor) -> Tensor:
        # Under vmap, the result must be batched if either input is, which a clone of value would not be.
        return torch.where(value.new_ones((), dtype=torch.bool), value, surrogate)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return grad, grad

    @staticmethod
    def jvp(ctx: Context, value_tangent: Tensor, surrogate_tangent: Tensor) -> Tensor:
        return value_tangent + surrogate_tangent
