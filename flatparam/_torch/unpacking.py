"""Cut a vector into shaped views with one autograd node. ``split`` and ``view`` would make a node for each tensor.

Upstream: pytorch/pytorch#66923.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import pool
from .engine import has_gradient_hooks, in_plain_backward
from .memory import has_views
from .transforms import backward_is_transformed, compiling_or_transformed, is_legacy_batched
from .types import Context, Gradients


def unpack(vector: Tensor, templates: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return consecutive views of the 1-D ``vector``, with the shapes of ``templates``. For eager reverse mode only."""
    return _Unpack.apply(vector, templates)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, vector: Tensor, templates: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.shape = vector.shape
        ctx.templates = templates
        return tuple(torch._utils._unflatten_dense_tensors(vector, templates))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        example = next((grad for grad in grads if grad is not None), None)
        if example is None:
            return None, None  # zeros would make work for every node upstream
        parts = [
            example.new_zeros(template.shape) if grad is None else grad
            for grad, template in zip(grads, ctx.templates, strict=True)
        ]
        if compiling_or_transformed() or any(map(is_legacy_batched, parts)):
            return torch.cat([part.reshape(-1) for part in parts]), None
        vector_node, _ = ctx.next_functions[0]
        leaf = getattr(vector_node, "variable", None)  # only an AccumulateGrad node has one
        if leaf is not None and _can_accumulate_in_place(leaf):
            # Concatenating the parts would hold the gradient a third time. The expanded zero takes no memory, and
            # lets the hooks that follow accumulation run, DDP's among them.
            torch._foreach_add_(torch._utils._unflatten_dense_tensors(leaf.grad, parts), parts)
            return leaf.new_zeros(()).expand_as(leaf), None
        if pool.is_pooled(ctx.shape.numel(), example.dtype, example.device):
            return _Pack.apply(ctx.shape, ctx.templates, *parts), None
        return torch._utils._flatten_dense_tensors(parts), None


class _Pack(torch.autograd.Function):
    """The inverse of ``_Unpack``, which writes into memory from the pool."""

    @staticmethod
    def forward(ctx: Context, shape: torch.Size, templates: Sequence[Tensor], *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.templates = templates
        vector = pool.empty(shape, parts[0].dtype, parts[0].device)
        torch._foreach_copy_(torch._utils._unflatten_dense_tensors(vector, templates), parts)
        return vector

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return None, None, *[None] * len(ctx.templates)
        if backward_is_transformed(grad):  # _unflatten_dense_tensors has no rule for that
            parts = grad.split_with_sizes([template.numel() for template in ctx.templates])
            return None, None, *[part.view(like.shape) for part, like in zip(parts, ctx.templates, strict=True)]
        return None, None, *torch._utils._unflatten_dense_tensors(grad, ctx.templates)


def _can_accumulate_in_place(leaf: Tensor) -> bool:
    """Return whether this backward pass is about to add to ``leaf.grad``, and nothing would notice an early add."""
    grad = leaf.grad
    if grad is None or not leaf.requires_grad or not in_plain_backward() or has_gradient_hooks(leaf):
        return False
    if grad.layout != torch.strided or not grad.is_contiguous():
        return False
    # The leaf and the Python object hold one reference each. A third may be a node that has saved the gradient.
    is_held_elsewhere = grad._use_count() > 2  # type: ignore[attr-defined]
    return not (is_held_elsewhere or grad.requires_grad or has_views(grad))
