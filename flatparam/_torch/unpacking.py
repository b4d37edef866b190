"""Cut a vector into shaped views with one graph node, where a split and its reshapes make one per tensor.

Upstream: pytorch/pytorch#66923.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
        ctx.templates = templates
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
        return torch._utils._flatten_dense_tensors(grads), None


def _takes_parts(leaf: Tensor) -> bool:
    """Whether the running pass is about to add to ``leaf.grad``, with no one to see the sum before that."""
    if leaf.grad is None or not (leaf.requires_grad and accumulating()) or has_gradient_hooks(leaf):
        return False
    grad: Any = leaf.grad
    if grad.layout != torch.strided or not grad.is_contiguous():
        return False
    return grad._use_count() <= 2 and not (grad.requires_grad or has_views(grad))  # a node may have saved it
