"""Make the replacement of a torch function raise the same errors, and return the same dtypes and strides.

Those differ between devices, kernels and releases. So the original runs on zeros, once for each signature: the
tensors' shapes, strides, dtypes and devices, the other arguments, and the autocast dtype.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_map_only

from .._torch.autograd import without_overrides
from .._torch.compiler import compiling
from .._torch.cuda_graphs import untraced
from .._torch.modes import autocast_dtype
from .._torch.transforms import functionalized, in_forward_mode, untransformed
from .._torch.trees import tensors_in
from .._torch.types import Args, Kwargs, TorchFunction, VmapInfo

ResultT = TypeVar("ResultT", bound=Tensor | tuple[Tensor, ...])


class _Format(NamedTuple):
    """How one result lies in memory."""

    dtype: torch.dtype
    dim_order: list[int]  # the outermost dimension first


_MAX_SIGNATURES = 4096
_formats_by_signature: dict[Hashable, list[_Format]] = {}


def match_original(original: TorchFunction, args: Args, kwargs: Kwargs, replacement: Callable[[], ResultT]) -> ResultT:
    """Return ``replacement()`` with the dtypes and strides of ``original(*args, **kwargs)``, or raise as that would."""
    if compiling():
        return replacement()
    with without_overrides():  # an active mode would be called for each shape, stride and dtype
        formats = _original_formats(original, args, kwargs)
    result = replacement()
    if isinstance(result, Tensor):
        return cast(ResultT, _convert(result, formats[0]))
    return cast(ResultT, tuple(_convert(tensor, format) for tensor, format in zip(result, formats, strict=True)))


def can_use_fused_kernel(first: Tensor, *others: Tensor | None) -> bool:
    """Return whether this is uncompiled reverse mode, on tensors that ``are_plain_and_wide``."""
    return not (compiling() or in_forward_mode() or functionalized()) and are_plain_and_wide(first, *others)


def are_plain_and_wide(first: Tensor, *others: Tensor | None) -> bool:
    """Return whether these are of no subclass, and all float32 or all float64, also after autocast."""
    alike = all(t is None or (type(t) in (Tensor, Parameter) and t.dtype == first.dtype) for t in (first, *others))
    return alike and autocast_dtype(first) in (torch.float32, torch.float64)


def _original_formats(original: TorchFunction, args: Args, kwargs: Kwargs) -> list[_Format]:
    device = tensors_in((args, kwargs))[0].device
    is_casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    cast_dtype = torch.get_autocast_dtype(device.type) if is_casting else None
    signature = (original, _signature(args), *kwargs, _signature([*kwargs.values()]), cast_dtype)
    formats = _formats_by_signature.get(signature)
    if formats is None:
        if len(_formats_by_signature) > _MAX_SIGNATURES:
            _formats_by_signature.clear()
        with untraced():
            formats = _run_on_zeros(original, args, kwargs, device)
        _formats_by_signature[signature] = formats
    return formats


def _signature(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else value


def _run_on_zeros(original: TorchFunction, args: Args, kwargs: Kwargs, device: torch.device) -> list[_Format]:
    """Return the format of each result of ``original``. The arguments and the random generators stay as they are."""
    # A packed sequence's batch sizes, which are an RNN's second argument, must keep their values.
    batch_sizes = {id(tensor): tensor.tolist() for tensor in tensors_in(args[1:2]) if tensor.dtype == torch.long}

    def placeholder(tensor: Tensor) -> Tensor:
        if id(tensor) in batch_sizes:
            return torch.tensor(batch_sizes[id(tensor)], device=tensor.device)
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).zero_()

    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with untransformed(), torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"):
        args, kwargs = tree_map_only(Tensor, placeholder, (args, kwargs))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part")  # cuDNN says that of the placeholders
            results = tensors_in(original(*args, **kwargs))
    return [_Format(t.dtype, sorted(range(t.dim()), key=t.stride, reverse=True)) for t in results]


def _convert(tensor: Tensor, format: _Format) -> Tensor:
    if tensor.dtype != format.dtype:
        tensor = tensor.to(format.dtype)
    order = format.dim_order
    if order == sorted(order):
        return tensor.contiguous()
    inverse = [order.index(dim) for dim in range(len(order))]
    return tensor.permute(order).contiguous().permute(inverse)


# Helpers for ``vmap`` rules that run a layer for all tasks at once, as one layer with that many times the channels.
# A task is one index of the mapped dimension.


# The mapped dimension of each argument or result, or None for one that is not mapped.
VmapDims = tuple[int | None, ...]


def fold_vmap_dim(
    info: VmapInfo, tensors: Sequence[Tensor | None], task_dims: VmapDims, channel_dims: Sequence[int]
) -> list[Tensor | None]:
    """Merge each tensor's tasks into its channel dimension. A tensor that is not mapped is repeated for each task."""

    def fold(tensor: Tensor | None, task_dim: int | None, channel_dim: int) -> Tensor | None:
        if tensor is None:
            return None
        if task_dim is None:
            tensor = tensor.expand(info.batch_size, *tensor.shape)
            task_dim = 0
        return tensor.movedim(task_dim, channel_dim).flatten(channel_dim, channel_dim + 1)

    return [fold(*each) for each in zip(tensors, task_dims, channel_dims, strict=True)]


def unfold_vmap_dim(
    info: VmapInfo, tensors: Sequence[Tensor | None], channel_dims: Sequence[int]
) -> tuple[tuple[Tensor | None, ...], VmapDims]:
    """Split the tasks off the channels again. Return the results and their task dimensions, as a ``vmap`` rule does."""
    pairs = list(zip(tensors, channel_dims, strict=True))
    results = tuple(None if tensor is None else tensor.unflatten(dim, (info.batch_size, -1)) for tensor, dim in pairs)
    return results, tuple(None if tensor is None else dim for tensor, dim in pairs)
