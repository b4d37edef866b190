"""Assemble a large CPU gradient in huge pages.

glibc maps each block above 32 MiB afresh, and faulting in its 4 KiB pages takes ten times as long as filling
them. A plain model's gradients are each smaller than that, so only the flat one would pay.
"""

import mmap
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .transforms import beyond_reverse_mode, is_batched_gradient, traced

_AVAILABLE = sys.platform == "linux" and Path("/sys/kernel/mm/transparent_hugepage").exists()
_THRESHOLD = 32 * 2**20


def split(vector: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """``vector.split(sizes, -1)``."""
    eager = _AVAILABLE and not traced() and not beyond_reverse_mode()
    if eager and vector.nbytes >= _THRESHOLD and vector.is_cpu and vector.requires_grad and vector.dim() == 1:
        return _Split.apply(vector, sizes)
    return vector.split_with_sizes(sizes, -1)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.nbytes = vector.nbytes
        return tuple(vector.split_with_sizes(sizes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if torch.is_grad_enabled() or traced() or any(map(is_batched_gradient, grads)):
            return torch.cat(grads), None
        pages = mmap.mmap(-1, ctx.nbytes, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.cat(grads, out=torch.frombuffer(pages, dtype=grads[0].dtype)), None
