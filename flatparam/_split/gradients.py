"""How gradients reach the leaves that hold parts of a weight. The package's docstring follows one layer through."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._ops.handlers import like_input
from .._ops.layer_calls import LayerCall, Operation
from .._selection.layout import Piece
from .._selection.regions import Region
from .._torch.transforms import in_vmap_or_forward_mode, under_transform
from .._torch.types import Context, Gradients


class SliceHandler:
    """Computes the layers of a frozen ``weight`` whose ``regions`` train as ``leaves``, one leaf to a region.

    ``is_reconciled`` says whether the weight already holds the leaves' values. It may not where nothing can be
    written: under transforms and the compiler, or when other tensors have been substituted for the leaves.
    """

    def __init__(
        self, weight: Tensor, regions: Sequence[Region], leaves: Sequence[Tensor], *, is_reconciled: bool
    ) -> None:
        self._weight = weight
        self._regions = regions
        self._leaves = leaves
        self._is_reconciled = is_reconciled

    def whole(self, *, is_function_input: bool = False) -> Tensor:
        """Return the weight as a function of the leaves. It is exact for any use, but costs the whole gradient."""
        if self._is_reconciled:
            return (_AttachFunctionInput if is_function_input else Attach).apply(
                self._weight, self._regions, *self._leaves
            )
        weight = self._weight
        for region, leaf in zip(self._regions, self._leaves, strict=True):
            weight = region.put(weight, leaf.reshape(region.shape).to(weight.dtype))
        return weight

    def apply(self, layer_call: LayerCall) -> Tensor:
        """Compute the layer in the cheapest way that its operation supports for these regions."""
        operation = layer_call.operation
        if not self._weight.is_complex():
            if not self._is_reconciled and all(operation.supports_region_change(region) for region in self._regions):
                return self._apply_with_changes(layer_call)
            # _SlicedLayer has no rules for transforms or forward mode.
            can_use_function = self._is_reconciled or not (under_transform() or in_vmap_or_forward_mode())
            if can_use_function and all(operation.supports_region_gradient(region) for region in self._regions):
                return self._apply_function(layer_call)
        return operation.forward(layer_call.input, like_input(self.whole(), layer_call.input), layer_call.bias)

    def _apply_function(self, layer_call: LayerCall) -> Tensor:
        """Run the layer with the leaves' values, and a backward pass that computes only the regions' gradients."""
        operation, input, _, bias, _ = layer_call
        weight = like_input(self._weight if self._is_reconciled else self.whole().detach(), input)
        parts = [operation.region_input(input, region) for region in self._regions]
        # A strided view is copied, because saving it would keep all of the input alive.
        region_inputs = [None if part is input else part.contiguous() for part in parts]
        return _SlicedLayer.apply(operation, self._regions, input, weight, bias, *region_inputs, *self._leaves)

    def _apply_with_changes(self, layer_call: LayerCall) -> Tensor:
        """Run the layer on the frozen weight, and add the effect of each leaf's difference from it."""
        operation, input, _, bias, _ = layer_call
        weight = like_input(self._weight, input)
        output = operation.forward(input, weight, bias)
        for region, leaf in zip(self._regions, self._leaves, strict=True):
            # Rounded twice, as writing it into the weight and then autocast would round it.
            values = leaf.reshape(region.shape).to(self._weight.dtype).to(weight.dtype)
            output = operation.add_region_change(output, input, weight, region, values - region.read(weight))
        return output


class _AttachFunctionInput(torch.autograd.Function):
    """Returns ``base``, uncopied, as a function of ``leaves``, whose values it already holds at ``places``.

    It saves no tensor, because a custom ``backward`` may run a pass of its own through this node, and so free it.
    """

    @staticmethod
    def forward(ctx: Context, base: Tensor, places: Sequence[Region | Piece], *leaves: Tensor) -> Tensor:
        ctx.places = places
        ctx.shapes = [leaf.shape for leaf in leaves]
        ctx.set_materialize_grads(False)
        return base.detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return None, None, *[None] * len(ctx.shapes)
        return None, None, *gradients_of_places(grad, ctx.places, ctx.shapes)


class Attach(_AttachFunctionInput):
    """The same, but its backward raises if a step has changed the leaves since the forward pass."""

    @staticmethod
    def forward(ctx: Context, base: Tensor, places: Sequence[Region | Piece], *leaves: Tensor) -> Tensor:
        ctx.save_for_backward(*leaves)
        return _AttachFunctionInput.forward(ctx, base, places, *leaves)

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        _ = ctx.saved_tensors  # torch compares their versions here
        return _AttachFunctionInput.backward(ctx, grad)


def gradients_of_places(grad: Tensor, places: Sequence[Region | Piece], shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Return the parts of ``grad`` at ``places``. They are clones, because a view would keep all of it alive."""
    grad = grad.to_dense() if grad.is_sparse else grad
    return [place.read(grad).reshape(shape).clone() for place, shape in zip(places, shapes, strict=True)]


class _SlicedLayer(torch.autograd.Function):
    """A layer whose weight is a constant that holds the leaves' values, and whose weight gradient goes to them."""

    @staticmethod
    def forward(
        ctx: Context,
        operation: Operation,
        regions: Sequence[Region],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *per_region: Tensor | None,
    ) -> Tensor:
        """``per_region`` has the part of the input that each region needs (None for all), and then each one's leaf."""
        ctx.operation = operation
        ctx.regions = regions
        ctx.input_shape = input.shape
        needs_whole_input = any(part is None for part in per_region)
        ctx.save_for_backward(input if needs_whole_input else None, weight, *per_region)
        # Detached, because autograd forbids in-place operations on a view made in here.
        return operation.forward(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        operation: Operation = ctx.operation
        input, weight, *per_region = ctx.saved_tensors
        region_inputs = per_region[: len(ctx.regions)]
        leaves = per_region[len(ctx.regions) :]
        grad_leaves = [
            operation.region_gradient(grad, input if part is None else part, weight, region).reshape(leaf.shape)
            for region, part, leaf in zip(ctx.regions, region_inputs, leaves, strict=True)
        ]
        _, _, needs_input, _, needs_bias = ctx.needs_input_grad[:5]
        grad_input = grad_bias = None
        if needs_input or needs_bias:
            if torch.is_grad_enabled():  # at second order, the input's gradient depends on the leaves
                weight = Attach.apply(weight, ctx.regions, *leaves)
            if input is None:  # these two gradients need only its shape
                input = grad.new_empty(()).expand(ctx.input_shape)
            grad_input, _, grad_bias = operation.backward(grad, input, weight, (needs_input, False, needs_bias))
        return None, None, grad_input, None, grad_bias, *[None] * len(region_inputs), *grad_leaves
