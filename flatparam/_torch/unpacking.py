"""Cut a vector into shaped views with one graph node, where a split and its reshapes make one per tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import huge_pages
from .transforms import is_batched_gradient, traced


def unpack(vector: Tensor, templates: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of a 1-D ``vector``, shaped as ``templates`` are. For eager reverse mode only."""
    return _Unpack.apply(vector, templates)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor, templates: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.large = vector.is_cpu and huge_pages.worthwhile(vector.nbytes)
        return tuple(torch._utils._unflatten_dense_tensors(vector, templates))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if traced() or any(map(is_batched_gradient, grads)):
            return torch.cat([grad.reshape(-1) for grad in grads]), None
        if ctx.large and len(grads) > 1 and not torch.is_grad_enabled():
            whole = huge_pages.empty(sum(grad.nbytes for grad in grads), grads[0].dtype)
            return torch.cat([grad.reshape(-1) for grad in grads], out=whole), None
        return torch._utils._flatten_dense_tensors(grads), None
