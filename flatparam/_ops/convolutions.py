"""Faster second derivatives for grouped convolutions, and for pointwise ones on small images.

torch's double backward loops over the groups, whereas here each derivative is one grouped convolution again. That
matters most under ``vmap``, where a convolution has a group for each task, and under the compiler, whose graph would
have all of that loop.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.compiler import one_node
from .._torch.transforms import batch_levels, in_forward_mode, is_legacy_batched, with_cached_signature
from .._torch.types import Args, Context, Gradients, Kwargs, TorchFunction, VmapInfo
from .layer_calls import Convolution, ConvolutionArguments
from .replacing import (
    VmapDims,
    are_plain_and_wide,
    can_use_fused_kernel,
    fold_vmap_dim,
    match_original,
    unfold_vmap_dim,
)

CONVOLUTIONS = {torch.conv1d, torch.conv2d, torch.conv3d}
_SMALL_IMAGE_POSITIONS = 64

# Whether the gradients of the input and of the weight are needed.
_Needs = tuple[bool, bool]


def convolve(func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
    """Return ``func(*args, **kwargs)``, by the way with the fastest derivatives. Most dense calls keep torch's own."""
    call = ConvolutionArguments(*args, **kwargs)
    x, weight = call.input, call.weight
    is_usual = x.dim() == weight.dim() and x.numel() > 0 and not isinstance(call.padding, str)
    is_traced_group = is_dynamo_compiling() and call.groups > 1 and not in_forward_mode()
    if is_usual and is_traced_group and are_plain_and_wide(x, weight, call.bias):
        return _convolve_grouped(*call)
    if is_usual and can_use_fused_kernel(x, weight, call.bias):
        if batch_levels(weight) or (call.groups > 1 and (x.requires_grad or weight.requires_grad)):
            return match_original(func, args, kwargs, lambda: _convolve_grouped(*call))
        if _is_small_pointwise(call):
            return match_original(func, args, kwargs, lambda: _convolve_pointwise(call))
    return func(*args, **kwargs)


@one_node
def _convolve_grouped(*arguments: Any) -> Tensor:
    call = ConvolutionArguments(*arguments)
    output = _forward(call.input, call.weight, call.operation(call.weight.dim() - 2))
    return output if call.bias is None else output + call.bias.view(-1, *[1] * (call.weight.dim() - 2))


def _is_small_pointwise(call: ConvolutionArguments) -> bool:
    is_small = call.input.is_cpu and call.input.shape[2:].numel() <= _SMALL_IMAGE_POSITIONS
    if not (is_small and call.groups == 1 and call.weight.shape[2:].numel() == 1):
        return False
    operation = call.operation(call.weight.dim() - 2)
    return set(operation.stride) == {1} and not any(operation.padding)


def _convolve_pointwise(call: ConvolutionArguments) -> Tensor:
    """Use one matrix product for the whole batch, where torch's CPU kernel uses one for each image."""
    return F.linear(call.input.movedim(1, -1), call.weight.flatten(1), call.bias).movedim(-1, 1)


def _for_all_tasks(operation: Convolution, info: VmapInfo) -> Convolution:
    return replace(operation, groups=operation.groups * info.batch_size)


def _can_use_functions(*tensors: Tensor) -> bool:
    """Return whether the Functions below apply. They have no rules for forward mode or ``is_grads_batched=True``."""
    return not (in_forward_mode() or any(map(is_legacy_batched, tensors)))


def _forward(x: Tensor, weight: Tensor, operation: Convolution) -> Tensor:
    if _can_use_functions(x, weight):
        return _Convolution.apply(x, weight, operation)
    return operation.forward(x, weight, None)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, operation: Convolution, needs: _Needs) -> Gradients:
    if _can_use_functions(grad, x, weight):
        return _ConvolutionBackward.apply(grad, x, weight, operation, needs)
    return _ConvolutionBackward.forward(grad, x, weight, operation, needs)


@with_cached_signature
class _Convolution(torch.autograd.Function):
    """A convolution without a bias."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, operation: Convolution) -> Tensor:
        return operation.forward(x, weight, None)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, Tensor, Convolution], output: Tensor) -> None:
        x, weight, operation = inputs
        ctx.operation = operation
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)

    @staticmethod
    def vmap(info: VmapInfo, dims: VmapDims, x: Tensor, weight: Tensor, operation: Convolution) -> tuple[Tensor, int]:
        tensors = fold_vmap_dim(info, (x, weight), dims[:2], channel_dims=(1, 0))
        output = _Convolution.apply(*tensors, _for_all_tasks(operation, info))
        return output.unflatten(1, (info.batch_size, -1)), 1

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, _ = ctx.needs_input_grad
        return *_backward(grad, x, weight, ctx.operation, (needs_x, needs_weight)), None


@with_cached_signature
class _ConvolutionBackward(torch.autograd.Function):
    """The gradients of a convolution's input and weight. Its own derivatives are these two Functions again."""

    @staticmethod
    def forward(grad: Tensor, x: Tensor, weight: Tensor, operation: Convolution, needs: _Needs) -> Gradients:
        grad_x, grad_weight, _ = operation.backward(grad, x, weight, (*needs, False))
        return grad_x, grad_weight

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, Tensor, Tensor, Convolution, _Needs], output: object) -> None:
        grad, x, weight, operation, _ = inputs
        ctx.operation = operation
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, x, weight)

    @staticmethod
    def vmap(
        info: VmapInfo, dims: VmapDims, grad: Tensor, x: Tensor, weight: Tensor, operation: Convolution, needs: _Needs
    ) -> tuple[Gradients, VmapDims]:
        tensors = fold_vmap_dim(info, (grad, x, weight), dims[:3], channel_dims=(1, 1, 0))
        gradients = _ConvolutionBackward.apply(*tensors, _for_all_tasks(operation, info), needs)
        return unfold_vmap_dim(info, gradients, channel_dims=(1, 0))

    @staticmethod
    def backward(ctx: Context, grad_grad_x: Tensor | None, grad_grad_weight: Tensor | None) -> Gradients:
        grad, x, weight = ctx.saved_tensors
        needs_grad, needs_x, needs_weight, _, _ = ctx.needs_input_grad
        grad_grad = grad_x = grad_weight = None
        if needs_grad and grad_grad_x is not None:
            grad_grad = _forward(grad_grad_x, weight, ctx.operation)
        if needs_grad and grad_grad_weight is not None:
            term = _forward(x, grad_grad_weight, ctx.operation)
            grad_grad = term if grad_grad is None else grad_grad + term
        # The input's gradient does not depend on the input, nor the weight's on the weight. So only the cross terms
        # remain, and one call gives both. Where a term is missing, the saved tensor only supplies the shape.
        needs = (needs_x and grad_grad_weight is not None, needs_weight and grad_grad_x is not None)
        if any(needs):
            as_x = x if grad_grad_x is None else grad_grad_x
            as_weight = weight if grad_grad_weight is None else grad_grad_weight
            grad_x, grad_weight = _backward(grad, as_x, as_weight, ctx.operation, needs)
        return grad_grad, grad_x, grad_weight, None, None
