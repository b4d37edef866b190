"""Batch and layer norm on torch's kernels, with a second derivative that can itself be differentiated.

With ``z`` the normalised input and ``r`` the inverse deviation, the derivative of ``z`` is the symmetric map
``project(v) = r * (v - mean(v) - z * mean(v * z))``.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.transforms import in_forward_mode, is_batched, is_batched_gradient, with_cached_signature
from .vmap_rules import folded, unfolded

MaybeTensor = Tensor | None
aten = torch.ops.aten


class Batch(NamedTuple):
    eps: float
    momentum: float
    running: tuple[Tensor, Tensor] | None

    def dims(self, x: Tensor) -> list[int]:
        return [0, *range(2, x.dim())]

    def spread(self, values: Tensor, x: Tensor) -> Tensor:
        """A weight or a statistic, shaped to broadcast."""
        return values.reshape(-1, *[1] * (x.dim() - 2))

    def forward(self, x: Tensor, weight: MaybeTensor, bias: MaybeTensor) -> Any:
        mean, var = self.running or (None, None)
        return torch.native_batch_norm(x, weight, bias, mean, var, True, self.momentum, self.eps)

    def backward(self, grad: Tensor, x: Tensor, weight: MaybeTensor, mean: Tensor, r: Tensor, wanted: Any) -> Any:
        return aten.native_batch_norm_backward(grad, x, weight, None, None, mean, r, True, self.eps, wanted)


class Layer(NamedTuple):
    eps: float
    shape: tuple[int, ...]

    def dims(self, x: Tensor) -> list[int]:
        return list(range(-len(self.shape), 0))

    def spread(self, values: Tensor, x: Tensor) -> Tensor:
        return values

    def forward(self, x: Tensor, weight: MaybeTensor, bias: MaybeTensor) -> Any:
        return torch.native_layer_norm(x, self.shape, weight, bias, self.eps)

    def backward(self, grad: Tensor, x: Tensor, weight: MaybeTensor, mean: Tensor, r: Tensor, wanted: Any) -> Any:
        return aten.native_layer_norm_backward(grad, x, self.shape, mean, r, weight, weight, wanted)


def normalised(kind: Batch | Layer, x: Tensor, weight: MaybeTensor, bias: MaybeTensor) -> Tensor:
    """For reverse mode in single or double precision. Batch norm may be under ``vmap`` too."""
    return _Norm.apply(kind, x, torch.ones_like(bias) if weight is None and bias is not None else weight, bias)[0]


@with_cached_signature
class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(kind: Batch | Layer, x: Tensor, weight: MaybeTensor, bias: MaybeTensor) -> Any:
        return kind.forward(x, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.kind = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs[1:3], *output[1:])

    @staticmethod
    def vmap(info: Any, dims: Any, kind: Batch, *tensors: MaybeTensor) -> Any:
        return unfolded(info, _Norm.apply(kind, *folded(info, tensors, dims[1:], (1, 0, 0))), (1, 0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return None, None, None, None
        (x, weight, mean, r), kind, wanted = ctx.saved_tensors, ctx.kind, ctx.needs_input_grad[1:]
        if not (in_forward_mode() or (is_batched_gradient if isinstance(kind, Batch) else is_batched)(grad)):
            return None, *_NormBackward.apply(kind, wanted, grad, x, weight, mean, r)
        z, r = _standardised(kind, x)
        to_x = _projected(kind.dims(x), grad if weight is None else grad * kind.spread(weight, x), z, r)
        to_weight = _summed_to(kind, weight, grad * z) if wanted[1] else None
        return None, to_x, to_weight, _summed_to(kind, weight, grad) if wanted[2] else None


@with_cached_signature
class _NormBackward(torch.autograd.Function):
    @staticmethod
    def forward(kind: Any, wanted: Any, grad: Tensor, x: Tensor, weight: Any, mean: Tensor, r: Tensor) -> Any:
        return kind.backward(grad, x, weight, mean, r, wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.kind = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def vmap(info: Any, dims: Any, kind: Batch, wanted: Any, *tensors: MaybeTensor) -> Any:
        gradients = _NormBackward.apply(kind, wanted, *folded(info, tensors, dims[2:], (1, 1, 0, 0, 0)))
        return unfolded(info, gradients, (1, 0, 0))

    @staticmethod
    def backward(ctx: Any, from_x: MaybeTensor, from_weight: MaybeTensor, from_bias: MaybeTensor) -> Any:
        if not (given := [each for each in (from_x, from_weight, from_bias) if each is not None]):
            return (None,) * 7
        (grad, x, weight, *statistics), kind = ctx.saved_tensors, ctx.kind
        # The kernel's statistics are constants, which will not do if this is to be differentiated.
        last = not (torch.is_grad_enabled() or in_forward_mode() or any(map(is_batched, given)))
        mean, r = (kind.spread(values, x) for values in statistics)
        z, r = ((x - mean).mul_(r), r) if last else _standardised(kind, x)
        dims, scale = kind.dims(x), 1 if weight is None else kind.spread(weight, x)

        def project(v: Tensor) -> Tensor:
            if last:
                return kind.backward(v, x, None, *statistics, (True, False, False))[0]
            return _projected(dims, v, z, r)

        # Writing over what is no longer needed saves nine tensors of the input's size.
        product: Any = partial(torch.mul, out=torch.empty_like(x)) if last else torch.mul
        times, add_product = (Tensor.mul_, Tensor.addcmul_) if last else (Tensor.mul, Tensor.addcmul)

        def scaled_mean(v: Tensor) -> Tensor:
            return r * times(v, scale).mean(dims, keepdim=True)

        on_weight, on_bias = (z.new_zeros(()) if t is None else kind.spread(t, x) for t in (from_weight, from_bias))
        if from_x is None:
            return None, None, torch.addcmul(on_bias, on_weight, z), project(grad * on_weight), None, None, None
        moved = project(from_x)
        to_x = project(product(grad, on_weight - r * product(from_x, z).mean(dims, keepdim=True) * scale))
        to_x = add_product(to_x, moved, -scaled_mean(product(grad, z)))
        along = product(grad, moved)
        to_weight = None if weight is None else _summed_to(kind, weight, along).clone()
        to_x = add_product(to_x, z, -scaled_mean(along))
        to_grad = add_product(times(moved, scale), z, on_weight)
        return None, None, to_grad.add_(on_bias) if last else to_grad + on_bias, to_x, to_weight, None, None


def _standardised(kind: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(kind.dims(x), keepdim=True)
    r = (centred.square().mean(kind.dims(x), keepdim=True) + kind.eps).rsqrt()
    return centred * r, r


def _projected(dims: list[int], v: Tensor, z: Tensor, r: Tensor) -> Tensor:
    return r * (v - v.mean(dims, keepdim=True) - z * (v * z).mean(dims, keepdim=True))


def _summed_to(kind: Any, weight: Tensor, values: Tensor) -> Tensor:
    return values.sum_to_size(kind.spread(weight, values).shape).reshape(weight.shape)
