"""Work through long vectors in chunks that fit in the cache, writing the results with ``out=``."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .transforms import backward_is_transformed, compiling_or_transformed, in_forward_mode

MIN_NUMEL = 2**15  # below it, each operation's overhead counts for more than the memory traffic
_DEVICE_MIN_NUMEL = 2**22  # the same on a GPU. It is an estimate, and has not been timed
_CPU_CHUNK = 2**16  # entries per thread
_DEVICE_CHUNK = 2**24


def chunks(*tensors: Tensor | None) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching chunks of the detached ``tensors``. An argument that is None gives None in each tuple."""
    first = next(tensor for tensor in tensors if tensor is not None)
    size = _CPU_CHUNK * torch.get_num_threads() if first.is_cpu else _DEVICE_CHUNK
    count = max(1, -(-first.numel() // size))
    return zip(*[[None] * count if t is None else t.detach().reshape(-1).split(size) for t in tensors], strict=True)


def is_launch_bound(tensor: Tensor) -> bool:
    """Whether launching a few dozen elementwise operations on ``tensor`` costs more than copying it a few times."""
    return tensor.numel() < (MIN_NUMEL if tensor.is_cpu else _DEVICE_MIN_NUMEL)


def are_long_and_plain(vector: Tensor, *others: Tensor) -> bool:
    """Whether these are ordinary long tensors of one shape and one full precision, in eager reverse mode."""
    if compiling_or_transformed() or in_forward_mode() or vector.numel() < MIN_NUMEL:
        return False
    if vector.dtype not in (torch.float32, torch.float64):
        return False
    spec = vector.shape, vector.dtype, vector.device
    return all(_is_plain(t) and (t.shape, t.dtype, t.device) == spec for t in (vector, *others))


def can_use_out(gradients: list[Tensor]) -> bool:
    """Whether a ``backward`` may use ``out=`` with ``gradients``: they are not batched, and get no derivative."""
    return not (torch.is_grad_enabled() or in_forward_mode()) and all(map(_is_plain, gradients))


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return dense and not backward_is_transformed(tensor) and tensor.is_contiguous()
