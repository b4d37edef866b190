"""One tensor's value with another's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._messages import describe


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly ``value``, with the gradient of ``surrogate``.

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
    if not (value.is_floating_point() or value.is_complex()):
        value = value.to(surrogate.dtype)  # a comparison's result could carry no gradient
    value, surrogate = value.detach(), surrogate.to(value.dtype)
    if is_dynamo_compiling():  # the compiler differentiates a Function only once
        finite = surrogate.nan_to_num()
        return value - (finite.detach() - finite)
    return _StraightThrough.apply(value, surrogate)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, surrogate: Tensor) -> Tensor:
        # Under vmap, the result must be batched wherever either is.
        return torch.where(value.new_ones((), dtype=torch.bool), value, surrogate)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, grad

    @staticmethod
    def jvp(ctx: Any, value_tangent: Tensor, surrogate_tangent: Tensor) -> Tensor:
        return surrogate_tangent
