"""Reuse the memory of long CPU vectors, as torch's caching allocator does on a GPU.

malloc takes each block of over 32 MB from the system and gives it straight back. Writing a new vector then costs a page
fault for every 4 KB, which is many times the cost of the arithmetic. Smaller blocks fragment the heap: see heap.py.
No upstream request for a cache is known.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .chunks import are_long_and_plain, can_use_out
from .memory import has_views, with_sliced_storage
from .types import Context

Pool = dict[tuple[torch.Size, torch.dtype], list[Tensor]]

_MIN_BYTES = 2**20


class _Active(threading.local):
    pool: Pool | None = None


_active = _Active()


@contextmanager
def pooling(pool: Pool) -> Iterator[None]:
    """Let ``empty`` take from ``pool`` and add to it. Clearing the pool frees the blocks that no tensor uses."""
    outer = _active.pool
    _active.pool = pool
    try:
        yield
    finally:
        _active.pool = outer


def is_pooled(numel: int, dtype: torch.dtype, device: torch.device) -> bool:
    if is_dynamo_compiling():  # first, or the compiler would make one graph for a pool and another for none
        return False
    return _active.pool is not None and device.type == "cpu" and numel * dtype.itemsize >= _MIN_BYTES


def empty(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``torch.empty``, from the active pool if the tensor is large."""
    if _active.pool is None or not is_pooled(shape.numel(), dtype, device):
        return torch.empty(shape, dtype=dtype, device=device)
    blocks = _active.pool.setdefault((shape, dtype), [])
    for block in reversed(blocks):
        if not has_views(block):  # the tensor that was last made from it has gone
            return with_sliced_storage(block)
    blocks.append(torch.empty(shape, dtype=dtype, device=device))
    return with_sliced_storage(blocks[-1])


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)


def fork(vector: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``vector`` twice, for two uses. autograd would add their gradients in memory that is not the pool's."""
    if is_pooled(vector.numel(), vector.dtype, vector.device) and vector.requires_grad and are_long_and_plain(vector):
        return _Fork.apply(vector)
    return vector, vector


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, vector: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return vector.detach(), vector.detach()

    @staticmethod
    def backward(ctx: Context, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        if first is None or second is None:
            return second if first is None else first
        return torch.add(first, second, out=empty_like(first)) if can_use_out([first, second]) else first + second
