"""Tell whether two tensors have the same values, from a few integers. Files hold those, so they must not change.

A model is often loaded in another dtype than it was trained in. So a fingerprint has a checksum for each dtype that its
tensor could be rounded to, and two tensors match if one of them, rounded to the other's dtype, has the other's bits.
"""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.memory import crc32

# A file names one of these by its index, and any other dtype by -1.
DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16
# The index of the tensor's dtype, and then a checksum for each of ``DTYPES``, or 0 where that is wider.
Fingerprint = list[int]

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}  # by the size of an entry
_ROW = 2**12  # words that are summed into one number
_CHUNK = 2**20  # entries that are worked on at once, which bounds the memory


def fingerprint(values: Tensor) -> Fingerprint:
    values = _as_real(values)
    if values.dtype not in DTYPES:
        return [-1, *[_checksum(values, values.dtype)] * len(DTYPES)]
    checksums = [_checksum(values, dtype) if dtype.itemsize <= values.dtype.itemsize else 0 for dtype in DTYPES]
    return [DTYPES.index(values.dtype), *checksums]


def matches(values: Tensor, expected: Fingerprint) -> bool:
    values = _as_real(values)
    index, *checksums = expected
    if index == -1 or values.dtype not in DTYPES:
        return fingerprint(values) == expected
    checksum_for = dict(zip(DTYPES, checksums, strict=True))
    # Neither of the two half-precision dtypes holds the other, so either may be the one that was rounded to.
    pair = dict.fromkeys([values.dtype, DTYPES[index]])
    narrowest = min(dtype.itemsize for dtype in pair)
    return any(_checksum(values, dtype) == checksum_for[dtype] for dtype in pair if dtype.itemsize == narrowest)


def _as_real(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _checksum(values: Tensor, dtype: torch.dtype) -> int:
    """Return a checksum of the bits of ``values.to(dtype)``.

    Each row of words is multiplied by odd numbers and summed, modulo 2**64, on the tensor's own device. Only those sums
    go to the host. A CRC of the tensor itself would move a whole model off the GPU for each delta.
    """
    total = values.numel()
    multipliers = _multipliers(values.device)
    sums = []
    for chunk in values.reshape(-1).split(_CHUNK) if total else ():
        words = chunk.to(dtype).contiguous().view(_WORDS[dtype.itemsize]).long()
        rows = F.pad(words, (0, -len(words) % _ROW)).view(-1, _ROW)
        sums.append(rows.mul_(multipliers).sum(1))
    return zlib.crc32(str(total).encode(), crc32(torch.cat(sums)) if sums else 0)


def _multipliers(device: torch.device) -> Tensor:
    numbers = torch.arange(1, _ROW + 1, device=device) * 0x2545F4914F6CDD1D
    numbers = (numbers ^ (numbers >> 31)) * 0x5851F42D4C957F2D
    return (numbers ^ (numbers >> 29)) | 1
