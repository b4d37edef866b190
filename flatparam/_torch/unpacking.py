"""Cut a vector into shaped views with one graph node, where a split and its reshapes make one per tensor.

Upstream: pytorch/pytorch#66923.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import pool
from .engine import accumulating, has_gradient_hooks
from .memory import has_views
from .transforms import is_batched_gradient, traced


def unpack(vector: Tensor, templates: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of a 1-D ``vector``, shaped as ``templates`` are. For eager reverse mode only."""
    return _Unpack.apply(vector, templates)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor, templates: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.templates = vector.shape, templates
        return tuple(torch._utils._unflatten_dense_tensors(vector, templates))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if (some := next((grad for grad in grads if grad is not None), None)) is None:
            return None, None  # zeros would make work for all the nodes before this one
        grads = tuple(some.new_zeros(t.shape) if g is None else g for g, t in zip(grads, ctx.templates, strict=True))
        if traced() or any(map(is_batched_gradient, grads)):
            return torch.cat([grad.reshape(-1) for grad in grads]), None
        leaf = getattr(ctx.next_functions[0][0], "variable", None)
        if leaf is not None and _takes_parts(leaf):
            # Joining them first would hold the gradient a third time. The zeros take no memory, and let the
            # hooks that follow accumulation run, DDP's among them.
            torch._foreach_add_(torch._utils._unflatten_dense_tensors(leaf.grad, grads), grads)
            return leaf.new_zeros(()).expand_as(leaf), None
        if pool.is_pooled(ctx.shape.numel(), some.dtype, some.device):
            return _Pack.apply(ctx.shape, ctx.templates, *grads), None
        return torch._utils._flatten_dense_tensors(grads), None


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: torch.Size, templates: Sequence[Tensor], *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.templates, vector = templates, pool.empty(shape, parts[0].dtype, parts[0].device)
        torch._foreach_copy_(torch._utils._unflatten_dense_tensors(vector, templates), parts)
        return vector

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * (2 + len(ctx.templates))
        return None, None, *torch._utils._unflatten_dense_tensors(grad, ctx.templates)


def _takes_parts(leaf: Tensor) -> bool:
    """Whether the running pass is about to add to ``leaf.grad``, with no one to see the sum before that."""
    if leaf.grad is None or not (leaf.requires_grad and accumulating()) or has_gradient_hooks(leaf):
        return False
    grad: Any = leaf.grad
    if grad.layout != torch.strided or not grad.is_contiguous():
        return False
    return grad._use_count() <= 2 and not (grad.requires_grad or has_views(grad))  # a node may have saved it
