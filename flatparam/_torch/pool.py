"""Use the memory of long CPU vectors again, as torch does for a GPU's.

malloc takes each large block from the system and gives it straight back. Writing a new vector then costs a page fault
for every 4 KB, which is many times the cost of the arithmetic. No upstream request for a cache is known.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .memory import carve, has_views

_LARGE = 32 * 2**20  # bytes; glibc keeps smaller blocks itself


class _Active(threading.local):
    blocks: list[Tensor] | None = None


_active = _Active()


@contextmanager
def pooling(blocks: list[Tensor]) -> Iterator[None]:
    """Let ``empty`` take from ``blocks`` and add to them. Clearing the list frees those that no tensor uses."""
    before, _active.blocks = _active.blocks, blocks
    try:
        yield
    finally:
        _active.blocks = before


def is_pooled(numel: int, dtype: torch.dtype, device: torch.device) -> bool:
    return _active.blocks is not None and device.type == "cpu" and numel * dtype.itemsize >= _LARGE


def empty(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if (blocks := _active.blocks) is None or not is_pooled(shape.numel(), dtype, device):
        return torch.empty(shape, dtype=dtype, device=device)
    block = next((b for b in blocks if (b.shape, b.dtype) == (shape, dtype) and not has_views(b)), None)
    if block is None:
        blocks[:] = filter(has_views, blocks)  # so that the pool never grows while it has idle blocks
        blocks.append(block := torch.empty(shape, dtype=dtype, device=device))
    return carve(block)


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)
