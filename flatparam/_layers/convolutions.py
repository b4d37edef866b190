"""Convolutions whose second derivatives are slow in torch.

Its double backward loops over the groups, where here each derivative is a grouped convolution again.
A convolution under ``vmap`` has a group for each task.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.transforms import batch_levels, compiling, in_forward_mode, is_batched_gradient, with_cached_signature
from .match_original import like_original, suits_kernels
from .vmap_rules import folded, unfolded

aten = torch.ops.aten

CONVOLUTIONS = {torch.conv1d, torch.conv2d, torch.conv3d}
_DEFAULTS: dict[str, Any] = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_ARGUMENTS = "input", "weight", "bias", *_DEFAULTS
_UNMOVED = {count: ((1,) * count, (0,) * count) for count in (1, 2, 3)}  # the stride and the padding
_FEW_POSITIONS = 64


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def times(self, tasks: int) -> "Geometry":
        return self._replace(groups=self.groups * tasks)

    def arguments(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, (0,) * len(self.stride), self.groups


def faster(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What is to run for this call of a convolution. For most dense ones, torch's own derivatives are the faster."""
    if compiling():
        return func(*args, **kwargs)
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    x, weight, groups = given["input"], given["weight"], given.get("groups", 1)
    usual = x.dim() == weight.dim() and x.numel() and not isinstance(given.get("padding"), str)
    if not (usual and suits_kernels(x, weight, given.get("bias"))):
        return func(*args, **kwargs)
    if batch_levels(weight) or (groups > 1 and (x.requires_grad or weight.requires_grad)):
        return like_original(func, _grouped, args, kwargs)
    small = x.is_cpu and x.shape[2:].numel() <= _FEW_POSITIONS
    if small and groups == 1 and weight.shape[2:].numel() == 1 and _geometry(**given)[:2] == _UNMOVED[x.dim() - 2]:
        return like_original(func, _pointwise, args, kwargs)
    return func(*args, **kwargs)


def _geometry(input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Geometry:
    *sizes, groups = (_DEFAULTS | dict(zip(_DEFAULTS, args, strict=False)) | kwargs).values()
    sizes = [tuple(size) if isinstance(size, list | tuple) else (size,) for size in sizes]
    stride, padding, dilation = (size * (weight.dim() - 2) if len(size) == 1 else size for size in sizes)
    return Geometry(stride, padding, dilation, groups)


def _grouped(input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    output = _Convolution.apply(input, weight, _geometry(input, weight, bias, *args, **kwargs))
    return output if bias is None else output + bias.view(-1, *[1] * (weight.dim() - 2))


def _pointwise(input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """One matrix product for the batch, where torch's CPU kernel does one for each image."""
    return torch.nn.functional.linear(input.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def _save(ctx: Any, tensors: Any, geometry: Geometry) -> None:
    ctx.geometry = geometry
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


@with_cached_signature
class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return aten.convolution(x, weight, None, *geometry.arguments())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[:2], inputs[2])

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, weight: Tensor, geometry: Geometry) -> Any:
        output = _Convolution.apply(*folded(info, (x, weight), dims[:2], (1, 0)), geometry.times(info.batch_size))
        return output.unflatten(1, (info.batch_size, -1)), 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        return *_gradients(grad, x, weight, ctx.geometry, ctx.needs_input_grad[:2]), None


def _is_plain(*tensors: Tensor) -> bool:
    return not (in_forward_mode() or any(map(is_batched_gradient, tensors)))


def _convolved(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if _is_plain(x, weight):
        return _Convolution.apply(x, weight, geometry)
    return aten.convolution(x, weight, None, *geometry.arguments())


def _gradients(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: tuple[bool, bool]) -> Any:
    if _is_plain(grad, x, weight):
        return _Gradients.apply(grad, x, weight, geometry, wanted)
    return aten.convolution_backward(grad, x, weight, None, *geometry.arguments(), (*wanted, False))[:2]


@with_cached_signature
class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Any) -> Any:
        found = aten.convolution_backward(grad, x, weight, None, *geometry.arguments(), (*wanted, False))
        return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=False))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[:3], inputs[3])

    @staticmethod
    def vmap(info: Any, dims: Any, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Any) -> Any:
        tensors = folded(info, (grad, x, weight), dims[:3], (1, 1, 0))
        return unfolded(info, _Gradients.apply(*tensors, geometry.times(info.batch_size), wanted), (1, 0))

    @staticmethod
    def backward(ctx: Any, from_x: Tensor | None, from_weight: Tensor | None) -> Any:
        (grad, x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        pairs = [(a, b) for a, b in ((from_x, weight), (x, from_weight)) if a is not None and b is not None]
        parts = [_convolved(*pair, ctx.geometry) for pair in pairs if needs[0]]
        # The gradient for the input does not depend on the input, nor the weight's on the weight.
        wanted = needs[1] and from_weight is not None, needs[2] and from_x is not None
        others = x if from_x is None else from_x, weight if from_weight is None else from_weight
        to_x, to_weight = _gradients(grad, *others, ctx.geometry, wanted) if any(wanted) else (None, None)
        to_grad = sum(parts[1:], parts[0]) if parts else None
        return to_grad, to_x if wanted[0] else None, to_weight if wanted[1] else None, None, None
