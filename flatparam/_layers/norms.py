"""Norm layers that have correct derivatives of every order. Each takes the arguments of its ``nn.functional`` twin.

The fused kernels save their mean and variance as constants. Double backward makes up for that, but third derivatives
and the rules for ``vmap`` and forward mode do not, and are silently wrong. Third derivatives are not rare: unrolling a
loss with a gradient penalty takes one. So these functions use plain operations, except where fused_norm.py applies.

Upstream: pytorch/pytorch#186256 and #176234.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .._torch.transforms import compiling_or_transformed, in_vmap_or_forward_mode, under_transform
from .._torch.types import TorchFunction
from .fused_norm import BatchNormKernel, LayerNormKernel, fused_norm
from .match_original import can_use_fused_kernel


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
    mean, var = _moments(input, list(range(-len(normalized_shape), 0)))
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
    mean, var = _moments(grouped, list(range(2, grouped.dim())))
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
        return _channel_norm(input, dims, running_mean, running_var, weight, bias, momentum, eps)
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
    return _channel_norm(input, dims, running_mean, running_var, weight, bias, momentum, eps)


def _channel_norm(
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
    mean, var = _moments(input, dims)
    count = input.numel() // mean.numel() if dims else 1
    if count < 2:
        raise ValueError(f"expected more than 1 value per channel when training, got size {input.shape}")
    if running_mean is not None and running_var is not None:
        _update_running(running_mean, mean, momentum)
        _update_running(running_var, var * (count / (count - 1)), momentum)
    return mean, var


def _update_running(running: Tensor, observed: Tensor, momentum: float) -> None:
    # As in the fused kernel, the update must not invalidate graphs that have saved the buffer.
    target = running if compiling_or_transformed() else running.data
    target.copy_((1 - momentum) * running + momentum * observed.detach().mean(0).flatten())


def _moments(input: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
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


REPLACEMENTS: dict[TorchFunction, TorchFunction] = {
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
