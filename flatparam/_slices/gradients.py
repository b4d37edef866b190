"""How gradients get from a weight to the leaves that hold parts of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._layers.intercept import like_input
from .._layers.parsers import LayerCall
from .._layers.regions import Region
from .._torch.transforms import beyond_reverse_mode, transformed


class SliceHandler:
    """A weight of which only some ``regions`` train. Its layers compute the gradient of those alone.

    If the weight ``holds`` the leaves' values already, it is used as it is. Otherwise, and under transforms and the
    compiler, the difference is added to each layer's output.
    """

    is_shortcut = True
    tensor: Tensor  # set by whoever puts ``whole()`` into a slot

    def __init__(self, weight: Tensor, regions: Sequence[Region], leaves: Sequence[Tensor], *, holds: bool) -> None:
        self._weight, self._regions, self._leaves, self._holds = weight, regions, leaves, holds

    def whole(self) -> Tensor:
        """The weight as a function of the leaves. Exact for any use, at the cost of its whole gradient."""
        if self._holds:
            return Attach.apply(self._weight, self._regions, *self._leaves)
        weight = self._weight
        for region, leaf in zip(self._regions, self._leaves, strict=True):
            weight = region.put(weight, leaf.reshape(region.shape).to(weight.dtype))
        return weight

    def apply(self, layer_call: LayerCall) -> Tensor:
        operation, input, regions = layer_call.operation, layer_call.input, self._regions
        real = not self._weight.is_complex()
        if real and not self._holds and all(operation.corrects(region) for region in regions):
            return self._corrected(layer_call)
        plain = not self._holds and (transformed() or beyond_reverse_mode())
        if plain or not (real and all(operation.isolates(region) for region in regions)):
            return operation.forward(input, like_input(self.whole(), input), layer_call.bias)
        weight = like_input(self._weight if self._holds else self.whole().detach(), input)
        parts = [operation.needed(input, region) for region in regions]
        # A view would keep all of the input alive.
        needed = [None if part is input else part.contiguous() for part in parts]
        return _SliceGradients.apply(operation, regions, input, weight, layer_call.bias, *needed, *self._leaves)

    def _corrected(self, layer_call: LayerCall) -> Tensor:
        weight = like_input(self._weight, layer_call.input)
        output = layer_call.operation.forward(layer_call.input, weight, layer_call.bias)
        for region, leaf in zip(self._regions, self._leaves, strict=True):
            change = leaf.reshape(region.shape).to(self._weight.dtype).to(weight.dtype) - region.read(weight)
            output = layer_call.operation.corrected(output, layer_call.input, weight, region, change)
        return output

    def check_other_use(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        if func is torch.autograd.grad:  # whole() covers every other use
            raise RuntimeError(
                "the model differentiates by a weight of which only a slice trains, and the rest of its gradient is "
                "skipped. Select that weight whole, or use net.mask_grad or MaskedOptimizer in place of split."
            )


class Attach(torch.autograd.Function):
    """``whole``, uncopied, as a function of ``leaves``, whose values it already holds at ``places``."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, places: Sequence[Any], *leaves: Tensor) -> Tensor:
        ctx.places = places
        ctx.save_for_backward(*leaves)
        ctx.set_materialize_grads(False)
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        leaves = ctx.saved_tensors  # raises if a step has changed them since the forward pass
        if grad is None:
            return None, None, *[None] * len(leaves)
        grad = grad.to_dense() if grad.is_sparse else grad
        # A view would keep the whole gradient alive.
        return (
            None,
            None,
            *(p.read(grad).reshape(leaf.shape).clone() for p, leaf in zip(ctx.places, leaves, strict=True)),
        )


class _SliceGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Any, regions: Any, input: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        """``rest`` has, for each region, the part of the input that it needs (None for all); and then the leaves."""
        ctx.operation, ctx.regions, ctx.input_shape = operation, regions, input.shape
        ctx.save_for_backward(input if any(part is None for part in rest) else None, weight, *rest)
        # Detached, because autograd forbids in-place operations on a view made in here.
        return operation.forward(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight, *rest = ctx.saved_tensors
        needed, leaves = rest[: len(ctx.regions)], rest[len(ctx.regions) :]
        grad_leaves = [
            ctx.operation.gradient(grad, input if part is None else part, weight, region).reshape(leaf.shape)
            for region, part, leaf in zip(ctx.regions, needed, leaves, strict=True)
        ]
        grad_input = grad_bias = None
        for_input, for_bias = ctx.needs_input_grad[2], ctx.needs_input_grad[4]
        if for_input or for_bias:
            if torch.is_grad_enabled():  # at second order, the input's gradient depends on the leaves
                weight = Attach.apply(weight, ctx.regions, *leaves)
            input = grad.new_empty(()).expand(ctx.input_shape) if input is None else input  # only its shape counts
            grad_input, _, grad_bias = ctx.operation.backward(grad, input, weight, (for_input, False, for_bias))
        return None, None, grad_input, None, grad_bias, *[None] * len(needed), *grad_leaves
