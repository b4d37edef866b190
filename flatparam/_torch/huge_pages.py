"""Memory in huge pages, for a large CPU gradient.

glibc maps each block above 32 MiB afresh, and faulting in its 4 KiB pages takes ten times as long as filling
them. A plain model's gradients are each smaller than that, so only the flat one would pay.
"""

import mmap
import sys
from pathlib import Path

import torch
from torch import Tensor

_AVAILABLE = sys.platform == "linux" and Path("/sys/kernel/mm/transparent_hugepage").exists()
_THRESHOLD = 32 * 2**20


def worthwhile(nbytes: int) -> bool:
    return _AVAILABLE and nbytes >= _THRESHOLD


def empty(nbytes: int, dtype: torch.dtype) -> Tensor:
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)
