"""The memory behind tensors: storage slices, raw bytes, and handing freed memory back to the system.

A *storage slice* lies inside another tensor's memory, and yet has a storage of its own. ``torch.save``, safetensors
and Accelerate go by storage. Given ordinary views of a vector, they would write the whole vector for each view, or
take the views for tied weights. Upstream: pytorch/pytorch#40157.
"""

import ctypes
import platform
import time
import zlib

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def can_slice_storage(view: Tensor) -> bool:
    """Return whether the storage of ``view`` can be sliced. On MPS and XLA, it is a handle and not an address."""
    has_addresses = view.is_cpu or view.device.type in ("cuda", "xpu", torch._C._get_privateuse1_backend_name())
    return has_addresses and view.numel() > 0


def with_sliced_storage(view: Tensor) -> Tensor:
    """Return an alias of the contiguous ``view`` whose storage covers just its entries, or else ``view`` itself."""
    if not can_slice_storage(view):
        return view
    start = view.storage_offset() * view.element_size()
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def protect_allocation(tensor: Tensor) -> Tensor:
    """Return an alias of ``tensor`` whose storage is safe to slice.

    ``share_memory_()`` moves a storage and frees its old memory, which slices would still point to. So ``tensor`` is
    put on a slice itself, and only the result has the storage that owns the allocation.
    """
    allocation = tensor.data
    if tensor.is_cpu and not tensor.is_shared():
        tensor.data = with_sliced_storage(allocation)
    return allocation


def move_users_to_copy(reference: StorageWeakRef) -> bool:
    """Move the tensors that still use a storage slice, if any, to a copy of it. Return False if torch is too old."""
    storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    if storage is None:
        return True
    if not hasattr(storage, "_swap_data_ptr_"):
        return False
    storage._swap_data_ptr_(storage.clone())
    return True


def has_views(tensor: Tensor) -> bool:
    """Return whether any other tensor uses the storage of ``tensor``."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # one for the tensor, and one for the variable above


def is_alias_of(tensor: Tensor, other: Tensor) -> bool:
    return torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]


def can_assign_data(tensor: Tensor, data: Tensor) -> bool:
    """Return whether ``tensor.data = data`` is possible. It is not, to or from the meta device."""
    return torch._has_compatible_shallow_copy_type(tensor, data)


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, uncopied. The tensor must outlive the result."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def crc32(tensor: Tensor) -> int:
    """Return the checksum of the entries of any dense tensor, in row-major order."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32(bytes_of(values))


def trim_heap() -> None:
    """Hand freed CPU memory back to the system. It must be faulted in again when it is next used, which costs time.

    torch asks glibc for aligned blocks, and a freed one is slightly too small for the next request of the same size
    unless its neighbours are free too. Small objects that live on, such as graph nodes, end up as those neighbours.
    Without trimming, 1,000 recomputed steps of a small GPT-2 take 1,015 MB in place of 234. Upstream:
    pytorch/pytorch#41486.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Trimmer:
    """Trims the heap once per ``interval`` of bytes or of steps, but at most once in so many ``seconds``."""

    def __init__(self, interval: int, seconds: float = 0) -> None:
        self._interval = interval
        self._seconds = seconds
        self._count = 0
        self._last_time = time.monotonic()

    def add(self, count: int = 1) -> None:
        self._count += count
        if self._count >= self._interval and time.monotonic() - self._last_time >= self._seconds:
            trim_heap()
            self._count, self._last_time = 0, time.monotonic()


def address_of(tensor: Tensor) -> int:
    """Return a number that ``tensor.data = ...`` changes, or 0 for a subclass that has no memory of its own."""
    return 0 if hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided else tensor.data_ptr()
