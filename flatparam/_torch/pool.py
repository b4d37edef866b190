"""Use the memory of long CPU vectors again, as torch does for a GPU's.

malloc takes each block of over 32 MB from the system and gives it straight back. Writing a new vector then costs a page
fault for every 4 KB, which is many times the cost of the arithmetic. Smaller blocks leave holes, as heap.py tells.
No upstream request for a cache is known.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .memory import carve, has_views

Pool = dict[tuple[torch.Size, torch.dtype], list[Tensor]]

_LARGE = 2**20  # bytes


class _Active(threading.local):
    pool: Pool | None = None


_active = _Active()


@contextmanager
def pooling(pool: Pool) -> Iterator[None]:
    """Let ``empty`` take from ``pool`` and add to it. Clearing it frees the blocks that no tensor uses."""
    before, _active.pool = _active.pool, pool
    try:
        yield
    finally:
        _active.pool = before


def is_pooled(numel: int, dtype: torch.dtype, device: torch.device) -> bool:
    return _active.pool is not None and device.type == "cpu" and numel * dtype.itemsize >= _LARGE


def empty(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if _active.pool is None or not is_pooled(shape.numel(), dtype, device):
        return torch.empty(shape, dtype=dtype, device=device)
    blocks = _active.pool.setdefault((shape, dtype), [])
    if (block := next((block for block in reversed(blocks) if not has_views(block)), None)) is None:
        blocks.append(block := torch.empty(shape, dtype=dtype, device=device))
    return carve(block)


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)
