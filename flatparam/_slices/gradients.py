"""How gradients get from a weight to the leaves that hold parts of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layers.intercept import Route, like_input
from .._layers.operations import Rows, Use
from .pieces import Piece


class Part(NamedTuple):
    """Where a leaf lies within its weight."""

    piece: Piece
    rows: Rows | None  # if it is made of whole rows

    @classmethod
    def of(cls, piece: Piece, shape: torch.Size, like: Tensor) -> "Part":
        """For a weight of this ``shape``, with the dtype and device of ``like``."""
        by_rows = len(shape) > 1 and not like.is_complex() and not like.is_meta
        piece = piece.to(like.device)
        return cls(piece, piece.rows(shape[1:].numel()) if by_rows else None)


def attach(
    weight: Tensor, parts: Sequence[Part], leaves: Sequence[Tensor], give: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Route | None]:
    """``give(weight)`` as a function of its ``leaves``, and the route that skips the rest of its gradient, if any."""
    if leaves[0].shape == weight.shape and isinstance(parts[0].piece.where, slice):
        return give(leaves[0]), None  # its gradient is then ready as early as the plain model's
    weight = give(Attach.apply(weight, [part.piece for part in parts], *leaves))
    rows = [part.rows for part in parts if part.rows is not None]
    return weight, RowRoute(weight, rows, leaves) if len(rows) == len(parts) else None


class Attach(torch.autograd.Function):
    """``whole``, uncopied, as a function of ``leaves``, whose values it already holds. Exact for any use."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, pieces: Sequence[Piece], *leaves: Tensor) -> Tensor:
        ctx.pieces = pieces
        ctx.save_for_backward(*leaves)
        ctx.set_materialize_grads(False)
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        leaves = ctx.saved_tensors  # raises if a step has changed them since the forward pass
        if grad is None:
            return None, None, *[None] * len(leaves)
        # A view would keep the whole gradient alive.
        return None, None, *(piece.read(grad.reshape(-1)).clone() for piece in ctx.pieces)


class RowRoute:
    """A weight of which only some rows train. Its layers compute the gradient of those alone."""

    is_shortcut = True

    def __init__(self, tensor: Tensor, rows: Sequence[Rows], leaves: Sequence[Tensor]) -> None:
        self.tensor = tensor
        self.rows = rows
        self.leaves = leaves

    def apply(self, use: Use) -> Tensor:
        weight = like_input(self.tensor.detach(), use.input)
        return _RowGradients.apply(self, use.operation, use.input, weight, use.bias, *self.leaves)

    def stray(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        if func is torch.autograd.grad:  # Attach covers every other use
            raise RuntimeError(
                "the model differentiates by a weight of which only some rows train, and the other rows' gradient is "
                "skipped. Select that weight whole, or use net.mask_grad or MaskedOptimizer in place of split."
            )


class _RowGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, route: RowRoute, operation: Any, input: Tensor, weight: Tensor, bias: Any, *leaves: Tensor
    ) -> Tensor:
        ctx.route, ctx.operation = route, operation
        ctx.save_for_backward(input, weight, *leaves)
        # Detached, because autograd forbids in-place operations on a view made in here.
        return operation.forward(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight, *leaves = ctx.saved_tensors
        _, _, for_input, _, for_bias, *_ = ctx.needs_input_grad
        grad_leaves = [
            ctx.operation.row_gradient(grad, input, weight, rows).reshape(leaf.shape)
            for rows, leaf in zip(ctx.route.rows, leaves, strict=True)
        ]
        grad_input = grad_bias = None
        if for_input or for_bias:
            if torch.is_grad_enabled():  # at second order, the input's gradient depends on the leaves
                weight = ctx.route.tensor.to(weight.dtype)
            grad_input, _, grad_bias = ctx.operation.backward(grad, input, weight, (for_input, False, for_bias))
        return None, None, grad_input, None, grad_bias, *grad_leaves
