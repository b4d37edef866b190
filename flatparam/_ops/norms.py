"""Norm layers that have correct derivatives of every order. Each takes the arguments of its ``nn.functional`` twin.

The fused kernels save their mean and variance as constants. Double backward makes up for that, but third derivatives
and the rules for ``vmap`` and forward mode do not, and are silently wrong. Third derivatives are not rare: unrolling a
loss with a gradient penalty takes one. So these functions use plain operations, except where ``fused_norm`` applies.

Upstream: pytorch/pytorch#186256 and #176234.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .._torch.transforms import (
    backward_is_transformed,
    compiling_or_transformed,
    in_forward_mode,
    in_vmap_or_forward_mode,
    is_legacy_batched,
    under_transform,
    with_cached_signature,
)
from .._torch.types import Context, Gradients, TorchFunction, VmapInfo
from .replacing import VmapDims, can_use_fused_kernel, fold_vmap_dim, unfold_vmap_dim


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if tuple(input.shape[-len(normalized_shape) :]) != tuple(normalized_shape):
        return torch.layer_norm(input, normalized_shape)  # raises torch's own error, under the compiler too
    if can_use_fused_kernel(input, weight, bias) and not under_transform():
        return fused_norm(LayerNormKernel(eps, tuple(normalized_shape)), input, weight, bias)
    mean, var = moments(input, list(range(-len(normalized_shape), 0)))
    return _affine((input - mean) * (var + eps).rsqrt(), weight, bias).to(input.dtype).contiguous()


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    upcast = _at_least_float32(input)
    if eps is None:
        eps = torch.finfo(upcast.dtype).eps
    mean_square = upcast.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return _affine(upcast * (mean_square + eps).rsqrt(), weight, None).to(input.dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    if not in_vmap_or_forward_mode():  # this kernel alone is right at every order of plain autograd
        return F.group_norm(input, num_groups, weight, bias, eps)
    grouped = torch.unflatten(input, 1, (num_groups, -1))
    mean, var = moments(grouped, list(range(2, grouped.dim())))
    output = ((grouped - mean) * (var + eps).rsqrt()).flatten(1, 2)
    return _channel_affine(output, weight, bias).to(input.dtype)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    dims = [0, *range(2, input.dim())] if training else None
    if dims is None or not can_use_fused_kernel(input, weight, bias, running_mean, running_var):
        return channel_norm(input, dims, running_mean, running_var, weight, bias, momentum, eps)
    kernel = BatchNormKernel(eps, momentum)
    if running_mean is not None and running_var is not None:
        if under_transform():  # the kernel cannot write to a transform's tensors
            _track_moments(input.detach(), dims, running_mean, running_var, momentum)
        else:
            kernel = BatchNormKernel(eps, momentum, running_mean.data, running_var.data)
    return fused_norm(kernel, input, weight, bias)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    dims = list(range(2, input.dim())) if use_input_stats else None
    return channel_norm(input, dims, running_mean, running_var, weight, bias, momentum, eps)


def channel_norm(
    input: Tensor,
    dims: list[int] | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalise by the statistics of ``input`` over ``dims``, or by the running statistics if ``dims`` is None."""
    if dims is not None:
        mean, var = _track_moments(input, dims, running_mean, running_var, momentum)
    elif running_mean is not None and running_var is not None:
        mean = _per_channel(running_mean, input)
        var = _per_channel(running_var, input)
    else:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    return _channel_affine((input - mean) * (var + eps).rsqrt(), weight, bias).to(input.dtype)


def _track_moments(
    input: Tensor, dims: list[int], running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """Return the mean and variance over ``dims``, and update the running statistics, if there are any."""
    mean, var = moments(input, dims)
    if not dims or input.numel() < 2 * mean.numel():
        raise ValueError(f"expected more than 1 value per channel when training, got size {input.shape}")
    if running_mean is not None and running_var is not None:
        observed_mean, observed_var = observed_statistics(input, mean.detach(), var.detach())
        _update_running(running_mean, observed_mean, momentum)
        _update_running(running_var, observed_var, momentum)
    return mean, var


def observed_statistics(input: Tensor, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    """Return what the running statistics move towards, for each channel, given the ``moments`` of ``input``."""
    count = input.numel() // mean.numel()
    return mean.mean(0).flatten(), (var * (count / (count - 1))).mean(0).flatten()


def _update_running(running: Tensor, observed: Tensor, momentum: float) -> None:
    # As in the fused kernel, the update must not invalidate graphs that have saved the buffer.
    target = running if compiling_or_transformed() else running.data
    target.copy_((1 - momentum) * running + momentum * observed)


def moments(input: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    input = _at_least_float32(input)
    mean = input.mean(dims, keepdim=True)
    return mean, (input - mean).square().mean(dims, keepdim=True)


def _at_least_float32(input: Tensor) -> Tensor:
    return input.to(torch.promote_types(input.dtype, torch.float32))


def _per_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


def _affine(output: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    output = output if weight is None else output * weight
    return output if bias is None else output + bias


def _channel_affine(output: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    weight = None if weight is None else _per_channel(weight, output)
    bias = None if bias is None else _per_channel(bias, output)
    return _affine(output, weight, bias)


def refuse_sync_batch_norm(layers: Mapping[str, nn.Module]) -> None:
    """Raise if one of these SyncBatchNorm ``layers``, by path, would take its statistics over several ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    for path, layer in layers.items():
        if isinstance(layer, nn.SyncBatchNorm) and layer.training and dist.get_world_size(layer.process_group) > 1:
            raise RuntimeError(
                f"{path!r} is a SyncBatchNorm in training mode, which has no second derivative across ranks. Use "
                "BatchNorm, which takes each rank's own statistics, or put the layer in eval mode."
            )


def _with_aten_signature(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Adapt ``norm`` to ``torch.batch_norm``'s arguments: the weight and bias come first, and a cuDNN flag last."""

    def reordered(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *options: float,
        **kwargs: float,
    ) -> Tensor:
        kwargs.pop("cudnn_enabled", None)
        return norm(input, running_mean, running_var, weight, bias, *options[:3], **kwargs)

    return reordered


NORM_REPLACEMENTS: dict[TorchFunction, TorchFunction] = {
    F.layer_norm: layer_norm,
    F.rms_norm: rms_norm,
    F.group_norm: group_norm,
    F.batch_norm: batch_norm,
    F.instance_norm: instance_norm,
    torch.layer_norm: layer_norm,
    torch.rms_norm: rms_norm,
    torch.group_norm: group_norm,
    torch.batch_norm: _with_aten_signature(batch_norm),
    torch.instance_norm: _with_aten_signature(instance_norm),
}


aten = torch.ops.aten

# Batch and layer norm on torch's fused kernels, with a second derivative that can itself be differentiated.
#
# From here on, ``rstd`` is the reciprocal standard deviation, and ``z = (x - mean) * rstd`` is the normalised input.
# The Jacobian of ``z`` is the symmetric map ``project(v) = rstd * (v - mean(v) - z * mean(v * z))``.


# What a forward kernel returns: the output, the mean and rstd.
_Outputs = tuple[Tensor, Tensor, Tensor]


class BatchNormKernel(NamedTuple):
    """Batch norm in training mode."""

    eps: float
    momentum: float
    running_mean: Tensor | None = None
    running_var: Tensor | None = None

    def reduced_dims(self, x: Tensor) -> list[int]:
        return [0, *range(2, x.dim())]

    def align(self, values: Tensor, x: Tensor) -> Tensor:
        """Reshape a weight or a statistic so that it broadcasts against ``x``."""
        return values.reshape(-1, *[1] * (x.dim() - 2))

    def supports_gradient(self, grad: Tensor) -> bool:
        """Return whether ``_NormBackward`` can take ``grad``. Its ``vmap`` rule does not serve ``is_grads_batched``."""
        return not is_legacy_batched(grad)

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> _Outputs:
        running = (self.running_mean, self.running_var)
        return torch.native_batch_norm(x, weight, bias, *running, True, self.momentum, self.eps)

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, rstd: Tensor, needs: Sequence[bool]
    ) -> Gradients:
        return aten.native_batch_norm_backward(grad, x, weight, None, None, mean, rstd, True, self.eps, needs)


class LayerNormKernel(NamedTuple):
    """Layer norm, with the same methods. It cannot run under ``vmap``."""

    eps: float
    shape: tuple[int, ...]

    def reduced_dims(self, x: Tensor) -> list[int]:
        return list(range(-len(self.shape), 0))

    def align(self, values: Tensor, x: Tensor) -> Tensor:
        return values

    def supports_gradient(self, grad: Tensor) -> bool:
        return not backward_is_transformed(grad)

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> _Outputs:
        return torch.native_layer_norm(x, self.shape, weight, bias, self.eps)

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, rstd: Tensor, needs: Sequence[bool]
    ) -> Gradients:
        # The kernel does not read the bias's values, so the weight is passed in its place.
        return aten.native_layer_norm_backward(grad, x, self.shape, mean, rstd, weight, weight, needs)


Kernel = BatchNormKernel | LayerNormKernel


def fused_norm(kernel: Kernel, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Normalise ``x``. This is for reverse mode in single or double precision. Batch norm may be under ``vmap`` too."""
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # the backward pass takes the bias's shape from the weight
    # Batch norm's backward kernel takes the weight to be contiguous, which a column such as W[:, 0] is not.
    output, _, _ = _Norm.apply(kernel, x, None if weight is None else weight.contiguous(), bias)
    return output


@with_cached_signature
class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(kernel: Kernel, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> _Outputs:
        return kernel.forward(x, weight, bias)

    @staticmethod
    def setup_context(
        ctx: Context, inputs: tuple[Kernel, Tensor, Tensor | None, Tensor | None], output: _Outputs
    ) -> None:
        kernel, x, weight, _ = inputs
        _, mean, rstd = output
        ctx.kernel = kernel
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(mean, rstd)
        ctx.save_for_backward(x, weight, mean, rstd)

    @staticmethod
    def vmap(
        info: VmapInfo, dims: VmapDims, kernel: BatchNormKernel, *tensors: Tensor | None
    ) -> tuple[tuple[Tensor | None, ...], VmapDims]:
        outputs = _Norm.apply(kernel, *fold_vmap_dim(info, tensors, dims[1:], channel_dims=(1, 0, 0)))
        return unfold_vmap_dim(info, outputs, channel_dims=(1, 0, 0))

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, *_: None) -> Gradients:
        if grad is None:
            return None, None, None, None
        kernel: Kernel = ctx.kernel
        x, weight, mean, rstd = ctx.saved_tensors
        needs = ctx.needs_input_grad[1:]
        if not in_forward_mode() and kernel.supports_gradient(grad):
            return None, *_NormBackward.apply(kernel, needs, grad, x, weight, mean, rstd)
        needs_weight, needs_bias = needs[1:]
        z, rstd = _standardise(kernel, x)
        grad_z = grad if weight is None else grad * kernel.align(weight, x)
        grad_x = _project(grad_z, z, rstd, kernel.reduced_dims(x))
        grad_weight = _sum_to_weight(kernel, grad * z, weight) if needs_weight else None
        grad_bias = _sum_to_weight(kernel, grad, weight) if needs_bias else None
        return None, grad_x, grad_weight, grad_bias


@with_cached_signature
class _NormBackward(torch.autograd.Function):
    """The gradients of a norm's input, weight and bias."""

    @staticmethod
    def forward(
        kernel: Kernel,
        needs: Sequence[bool],
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        mean: Tensor,
        rstd: Tensor,
    ) -> Gradients:
        return kernel.backward(grad, x, weight, mean, rstd, needs)

    @staticmethod
    def setup_context(
        ctx: Context,
        inputs: tuple[Kernel, Sequence[bool], Tensor, Tensor, Tensor | None, Tensor, Tensor],
        output: Gradients,
    ) -> None:
        kernel, _, grad, x, weight, mean, rstd = inputs
        ctx.kernel = kernel
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, x, weight, mean, rstd)

    @staticmethod
    def vmap(
        info: VmapInfo, dims: VmapDims, kernel: BatchNormKernel, needs: Sequence[bool], *tensors: Tensor | None
    ) -> tuple[Gradients, VmapDims]:
        folded = fold_vmap_dim(info, tensors, dims[2:], channel_dims=(1, 1, 0, 0, 0))
        return unfold_vmap_dim(info, _NormBackward.apply(kernel, needs, *folded), channel_dims=(1, 0, 0))

    @staticmethod
    def backward(ctx: Context, *grad_grads: Tensor | None) -> Gradients:
        given = [each for each in grad_grads if each is not None]
        if not given:
            return (None,) * 7
        grad, x, weight, mean, rstd = ctx.saved_tensors
        if torch.is_grad_enabled() or in_forward_mode() or any(map(backward_is_transformed, given)):
            arithmetic = _differentiable_arithmetic(ctx.kernel, x)
        else:
            arithmetic = _inplace_arithmetic(ctx.kernel, x, mean, rstd)
        return None, None, *_double_backward(ctx.kernel, arithmetic, grad, weight, grad_grads), None, None


class _Arithmetic(NamedTuple):
    """The values and operations in which the double backward is written."""

    z: Tensor
    rstd: Tensor
    project: Callable[[Tensor], Tensor]
    # Its result is only valid until its next call.
    temporary_mul: Callable[[Tensor, Tensor], Tensor]
    # These may overwrite their first argument.
    mul: Callable[[Tensor, Tensor | int], Tensor]
    add: Callable[[Tensor, Tensor], Tensor]
    addcmul: Callable[[Tensor, Tensor, Tensor], Tensor]


def _differentiable_arithmetic(kernel: Kernel, x: Tensor) -> _Arithmetic:
    """Compute the statistics again, because the kernel's own are constants and would falsify a third derivative."""
    z, rstd = _standardise(kernel, x)
    project = partial(_project, z=z, rstd=rstd, dims=kernel.reduced_dims(x))
    return _Arithmetic(z, rstd, project, torch.mul, Tensor.mul, Tensor.add, Tensor.addcmul)


def _inplace_arithmetic(kernel: Kernel, x: Tensor, mean: Tensor, rstd: Tensor) -> _Arithmetic:
    """For the last derivative, use the kernel and reuse memory. That saves nine tensors of the input's size."""

    def project(v: Tensor) -> Tensor:
        projected, _, _ = kernel.backward(v, x, None, mean, rstd, (True, False, False))
        assert projected is not None
        return projected

    aligned_rstd = kernel.align(rstd, x)
    z = (x - kernel.align(mean, x)).mul_(aligned_rstd)
    temporary_mul = partial(torch.mul, out=torch.empty_like(x))
    return _Arithmetic(z, aligned_rstd, project, temporary_mul, Tensor.mul_, Tensor.add_, Tensor.addcmul_)


def _double_backward(
    kernel: Kernel, arithmetic: _Arithmetic, grad: Tensor, weight: Tensor | None, grad_grads: Gradients
) -> Gradients:
    """Return the gradients of ``grad``, the input and the weight, given those of the backward pass's three results.

    The results were ``project(grad * weight)``, ``sum(grad * z)`` and ``sum(grad)``.
    """
    z, rstd, project, temporary_mul, mul, add, addcmul = arithmetic
    grad_grad_x, *of_parameters = grad_grads
    grad_grad_weight, grad_grad_bias = (z.new_zeros(()) if t is None else kernel.align(t, z) for t in of_parameters)
    if grad_grad_x is None:
        return torch.addcmul(grad_grad_bias, grad_grad_weight, z), project(grad * grad_grad_weight), None

    dims = kernel.reduced_dims(z)
    scale = 1 if weight is None else kernel.align(weight, z)

    def scaled_mean(v: Tensor) -> Tensor:
        return rstd * mul(v, scale).mean(dims, keepdim=True)

    projected = project(grad_grad_x)
    along_z = rstd * temporary_mul(grad_grad_x, z).mean(dims, keepdim=True)
    grad_x = project(temporary_mul(grad, grad_grad_weight - along_z * scale))
    grad_x = addcmul(grad_x, projected, -scaled_mean(temporary_mul(grad, z)))
    product = temporary_mul(grad, projected)
    # Cloned, because a sum over no dimension returns ``product`` itself, which the next line may overwrite.
    grad_weight = None if weight is None else _sum_to_weight(kernel, product, weight).clone()
    grad_x = addcmul(grad_x, z, -scaled_mean(product))
    d_grad = add(addcmul(mul(projected, scale), z, grad_grad_weight), grad_grad_bias)
    return d_grad, grad_x, grad_weight


def _standardise(kernel: Kernel, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``z`` and ``rstd`` as differentiable functions of ``x``."""
    dims = kernel.reduced_dims(x)
    centred = x - x.mean(dims, keepdim=True)
    rstd = (centred.square().mean(dims, keepdim=True) + kernel.eps).rsqrt()
    return centred * rstd, rstd


def _project(v: Tensor, z: Tensor, rstd: Tensor, dims: list[int]) -> Tensor:
    return rstd * (v - v.mean(dims, keepdim=True) - z * (v * z).mean(dims, keepdim=True))


def _sum_to_weight(kernel: Kernel, values: Tensor, weight: Tensor) -> Tensor:
    return values.sum_to_size(kernel.align(weight, values).shape).reshape(weight.shape)
