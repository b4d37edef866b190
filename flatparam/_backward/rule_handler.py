"""Run a layer's operation with a backward pass that is not its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._call.scope import StepContext
from .._layers.intercept import like_input, operation_name, uses_values
from .._layers.operations import Embedding, Gradients, Needs, Operation
from .._layers.parsers import LayerCall
from .._layers.refusal import refuse_backward
from .._messages import describe
from .._torch.transforms import with_cached_signature
from .second_order import guarded, rule_applies

BackwardRule = Callable[[Callable[[Tensor, Tensor, Tensor], Gradients], Tensor, Tensor, Tensor], Gradients]

_CUSTOM = "a custom autograd function"


class BackwardHandler:
    """A weight whose errors travel back through ``backward_weight``, or as ``rule`` says."""

    is_shortcut = False

    def __init__(
        self,
        name: str,
        weight: Tensor,
        backward_weight: Tensor | None,
        rule: BackwardRule | None,
        step: StepContext | None,
    ) -> None:
        self.name, self.rule, self.step = name, rule, step
        self._weight, self._backward_weight = weight, backward_weight
        # An extension's kernel can take the weight unseen by the interception. Its gradient then ends here.
        self.tensor = refuse_backward(weight, self._complaint(_CUSTOM))

    def apply(self, layer_call: LayerCall) -> Tensor:
        if isinstance(layer_call.operation, Embedding):  # no error travels on to token ids
            if self.rule is not None:
                raise RuntimeError(self._complaint("embedding"))
            return layer_call.operation.forward(layer_call.input, self._weight, None)
        weight = like_input(self._weight, layer_call.input)
        layer = _Layer(self.name, layer_call.operation, self.rule, self.step)
        return _Ruled.apply(layer, layer_call.input, weight, layer_call.bias, self._backward_weight)

    def check_other_use(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        name = operation_name(func)
        if (
            name not in ("detach", "data")
            and result is not self.tensor
            and uses_values(self.tensor, name, args, result)
        ):
            raise RuntimeError(self._complaint(name if torch.is_grad_enabled() else _CUSTOM))

    def _complaint(self, operation: str) -> str:
        return (
            f"{self.name!r} has a backward rule, but goes into {operation}, where the rule cannot be applied. "
            "Rules work in linear and convolution calls. Use F.linear there, detach the weight, or leave it out "
            "of the selectors."
        )


class _Layer:
    """All that the backward pass needs to know, without the route's tensors."""

    def __init__(self, name: str, operation: Operation, rule: BackwardRule | None, step: StepContext | None) -> None:
        self.name, self.operation, self.rule, self.step = name, operation, rule, step

    def custom_gradients(self, grad: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None) -> Gradients:
        assert self.rule is not None

        def native(grad_output: Tensor, input: Tensor, weight: Tensor) -> Gradients:
            return self.operation.backward(grad_output, input, weight, (True, True, bias is not None))

        found = self.rule(native, grad, input, weight)
        if not isinstance(found, tuple | list) or len(found) != 3:
            raise TypeError(
                f"rule must return (grad_input, grad_weight, grad_bias) for {self.name!r}, got {describe(found)}."
            )
        for label, gradient, tensor in zip(("input", "weight", "bias"), found, (input, weight, bias), strict=True):
            if gradient is not None and tensor is not None and gradient.shape != tensor.shape:
                raise ValueError(
                    f"rule must give {self.name!r} a grad_{label} of shape {tuple(tensor.shape)}, "
                    f"got {describe(gradient)}."
                )
        return found[0], found[1], None if bias is None else found[2]


@with_cached_signature
class _Ruled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(layer: _Layer, input: Tensor, weight: Tensor, bias: Tensor | None, backward_weight: Any) -> Tensor:
        # Detached, because autograd forbids in-place operations on a view made in here.
        return layer.operation.forward(input, weight, bias).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layer = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        layer: _Layer = ctx.layer
        input, weight, bias, backward_weight = ctx.saved_tensors
        needs: Needs = ctx.needs_input_grad[1:4]
        if not rule_applies(layer.step):
            gradients = layer.operation.backward(grad, input, weight, needs)
        elif layer.rule is None:
            # The weight's own gradient does not depend on the weight, so one call gives all three.
            gradients = layer.operation.backward(grad, input, backward_weight.to(weight.dtype), needs)
        else:
            gradients = layer.custom_gradients(grad, input, weight, bias)
        return None, *(guarded(gradient, layer.step, input, weight) for gradient in gradients), None
