"""Make a replacement refuse what its original refuses, and give the same dtypes and strides.

Those differ between devices, kernels and releases. So the original is tried on zeros, once for each kind of arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._torch.modes import autocast_dtype
from .._torch.transforms import compiling, functionalized, in_forward_mode, tensors_in, tree_map_only, untransformed

_MOST_KINDS = 4096
_known: dict[Any, list[tuple[torch.dtype, list[int]]]] = {}


def like_original(original: Any, replacement: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if compiling():
        return replacement(*args, **kwargs)
    device = next(iter(tensors_in((args, kwargs)))).device
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    kind = original, _kind(args), *kwargs, _kind([*kwargs.values()]), casting and torch.get_autocast_dtype(device.type)
    if (forms := _known.get(kind)) is None:
        if len(_known) > _MOST_KINDS:
            _known.clear()
        forms = _known[kind] = _try(original, args, kwargs, device)
    result = replacement(*args, **kwargs)
    if isinstance(result, Tensor):
        return _in_form(result, *forms[0])
    return tuple(_in_form(tensor, *form) for tensor, form in zip(result, forms, strict=True))


def suits_kernels(first: Tensor, *others: Tensor | None) -> bool:
    """Whether this is uncompiled reverse mode on plain tensors of one full precision."""
    if compiling() or in_forward_mode() or functionalized():
        return False
    alike = all(t is None or (type(t) in (Tensor, Parameter) and t.dtype == first.dtype) for t in (first, *others))
    return alike and autocast_dtype(first) in (torch.float32, torch.float64)


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_kind, value)) if isinstance(value, list | tuple) else value


def _try(original: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> list[tuple[torch.dtype, list[int]]]:
    """Each result's dtype, and its dimensions from the outermost in memory."""
    counts = {id(t): t.tolist() for t in tensors_in(args) if t.dtype == torch.long}  # a packed sequence's batch sizes

    def blank(tensor: Tensor) -> Tensor:
        if id(tensor) in counts:
            return torch.tensor(counts[id(tensor)], device=tensor.device)
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).zero_()

    devices = [] if device.type in ("cpu", "meta") else [device]
    with untransformed(), torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        args, kwargs = tree_map_only(Tensor, blank, (args, kwargs))
        results = tensors_in(original(*args, **kwargs))
    return [(t.dtype, sorted(range(t.dim()), key=t.stride().__getitem__, reverse=True)) for t in results]


def _in_form(tensor: Tensor, dtype: torch.dtype, order: list[int]) -> Tensor:
    tensor = tensor if tensor.dtype == dtype else tensor.to(dtype)
    if order == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))
