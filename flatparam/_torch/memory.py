"""Tensors that lie inside another's memory, and yet have a storage of their own.

``torch.save``, safetensors and Accelerate go by storage: they would write a whole vector for each view of it, or
take its views for tied weights.

Upstream: pytorch/pytorch#40157.
"""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def can_carve(view: Tensor) -> bool:
    return (view.is_cpu or view.is_cuda) and view.numel() > 0  # elsewhere an address is not a number to add to


def carve(view: Tensor) -> Tensor:
    """The memory of the contiguous ``view``, under a storage that covers just that."""
    if not can_carve(view):
        return view
    start = view.storage_offset() * view.element_size()
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())


def anchor(tensor: Tensor) -> Tensor:
    """The memory of ``tensor``, safe to carve. Sharing the tensor between processes would free it under its parts."""
    memory = tensor.data
    if tensor.is_cpu and not tensor.is_shared():
        tensor.data = carve(memory)
    return memory


def move_away(reference: StorageWeakRef) -> bool:
    """Put the tensors on a carved storage, if any are left, on a copy of it. Older releases cannot."""
    storage: Any = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    if storage is not None and hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(storage.clone())
    return storage is None or hasattr(storage, "_swap_data_ptr_")


def has_views(tensor: Tensor) -> bool:
    """Whether any other tensor is on the storage of ``tensor``."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and the variable above


def can_hold(tensor: Tensor, data: Tensor) -> bool:
    """Whether ``tensor.data = data`` is possible. It is not to and from the meta device."""
    return torch._has_compatible_shallow_copy_type(tensor, data)
