"""A tensor's bytes, without NumPy, which is not a dependency."""

import ctypes
import zlib

from torch import Tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, uncopied. The tensor must outlive the result."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def crc32(tensor: Tensor) -> int:
    """Return the checksum of the entries of any dense tensor, in row-major order."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32(bytes_of(values))
