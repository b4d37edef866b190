"""Norm layers that have correct derivatives of every order.

The fused kernels save their mean and variance as constants. Double backward makes up for that, but third
derivatives and the rules for ``vmap`` and forward mode do not, and are silently wrong. A third derivative is
nearer than it sounds: unrolling a loss with a gradient penalty takes one. So these are plain
operations, except where fused_norm.py applies.

Upstream: pytorch/pytorch#186256 and #176234.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._torch.transforms import beyond_reverse_mode, traced, transformed
from .fused_norm import Batch, Layer, normalised
from .match_original import suits_kernels

MaybeTensor = Tensor | None


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: MaybeTensor = None,
    bias: MaybeTensor = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if tuple(input.shape[-len(normalized_shape) :]) != tuple(normalized_shape):
        return torch.layer_norm(input, normalized_shape)  # raises torch's own error, under the compiler too
    if suits_kernels(input, weight, bias) and not transformed():
        return normalised(Layer(eps, tuple(normalized_shape)), input, weight, bias)
    mean, var = _moments(input, list(range(-len(normalized_shape), 0)))
    return _affine((input - mean) * (var + eps).rsqrt(), weight, bias).to(input.dtype).contiguous()


def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: MaybeTensor = None, eps: Any = None) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    square = wide.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return _affine(wide * (square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt(), weight, None).to(
        input.dtype
    )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: MaybeTensor = None,
    bias: MaybeTensor = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    if not beyond_reverse_mode():  # alone among these kernels, it is right at every order of plain autograd
        return F.group_norm(input, num_groups, weight, bias, eps)
    grouped = torch.unflatten(input, 1, (num_groups, -1))
    mean, var = _moments(grouped, list(range(2, grouped.dim())))
    output = ((grouped - mean) * (var + eps).rsqrt()).flatten(1, 2)
    return _affine(output, _per_channel(weight, input), _per_channel(bias, input)).to(input.dtype)


def batch_norm(
    input: Tensor,
    running_mean: MaybeTensor,
    running_var: MaybeTensor,
    weight: MaybeTensor = None,
    bias: MaybeTensor = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    dims = [0, *range(2, input.dim())] if training else None
    if dims is not None and suits_kernels(input, weight, bias, running_mean, running_var):
        if not transformed():
            running = None if running_mean is None else (running_mean.data, running_var.data)  # type: ignore[union-attr]
            return normalised(Batch(eps, momentum, running), input, weight, bias)
        if running_mean is not None:
            _batch_moments(input.detach(), dims, running_mean, running_var, momentum)
        return normalised(Batch(eps, momentum, None), input, weight, bias)
    return _channel_norm(input, dims, running_mean, running_var, weight, bias, momentum, eps)


def instance_norm(
    input: Tensor,
    running_mean: MaybeTensor = None,
    running_var: MaybeTensor = None,
    weight: MaybeTensor = None,
    bias: MaybeTensor = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    dims = list(range(2, input.dim())) if use_input_stats else None
    return _channel_norm(input, dims, running_mean, running_var, weight, bias, momentum, eps)


def _channel_norm(
    input: Tensor,
    dims: list[int] | None,
    running_mean: Any,
    running_var: Any,
    weight: MaybeTensor,
    bias: MaybeTensor,
    momentum: float,
    eps: float,
) -> Tensor:
    if dims is None:
        mean, var = _per_channel(running_mean, input), _per_channel(running_var, input)
    else:
        mean, var = _batch_moments(input, dims, running_mean, running_var, momentum)
    output = (input - mean) * (var + eps).rsqrt()
    return _affine(output, _per_channel(weight, input), _per_channel(bias, input)).to(input.dtype)


def _batch_moments(input: Tensor, dims: list[int], running_mean: Any, running_var: Any, momentum: float) -> Any:
    mean, var = _moments(input, dims)
    count = input.numel() // mean.numel() if dims else 1
    if count < 2:
        raise ValueError(f"expected more than 1 value per channel when training, got size {input.shape}")
    if running_mean is not None:
        for running, seen in ((running_mean, mean), (running_var, var * (count / (count - 1)))):
            # As in the fused kernel, the update must not invalidate graphs that have saved the buffer.
            (running if traced() else running.data).copy_(
                (1 - momentum) * running + momentum * seen.detach().mean(0).flatten()
            )
    return mean, var


def _moments(input: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    input = input.to(torch.promote_types(input.dtype, torch.float32))
    mean = input.mean(dims, keepdim=True)
    return mean, (input - mean).square().mean(dims, keepdim=True)


def _per_channel(values: MaybeTensor, input: Tensor) -> Any:
    return None if values is None else values.view(-1, *[1] * (input.dim() - 2))


def _affine(output: Tensor, weight: MaybeTensor, bias: MaybeTensor) -> Tensor:
    output = output if weight is None else output * weight
    return output if bias is None else output + bias


def refuse_synchronised(layers: Mapping[str, Any]) -> None:
    for path, layer in layers.items():
        if (
            layer.training
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size(layer.process_group) > 1
        ):
            raise RuntimeError(
                f"{path!r} is a SyncBatchNorm in training mode, which has no second derivative across ranks. Use "
                "BatchNorm, which takes each rank's own statistics, or put the layer in eval mode."
            )


def _in_aten_order(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reordered(
        input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        kwargs.pop("cudnn_enabled", None)
        return norm(input, running_mean, running_var, weight, bias, *args[:3], **kwargs)

    return reordered


PLAIN: dict[Any, Callable[..., Tensor]] = {
    F.layer_norm: layer_norm,
    F.rms_norm: rms_norm,
    F.group_norm: group_norm,
    F.batch_norm: batch_norm,
    F.instance_norm: instance_norm,
    torch.layer_norm: layer_norm,
    torch.rms_norm: rms_norm,
    torch.group_norm: group_norm,
    torch.batch_norm: _in_aten_order(batch_norm),
    torch.instance_norm: _in_aten_order(instance_norm),
}
