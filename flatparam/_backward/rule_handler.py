"""Run a linear or convolution call with a backward weight or a custom rule in place of its own backward pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._call.step_context import StepContext
from .._layers.intercept import like_input, operation_name, uses_values
from .._layers.operations import Embedding, Operation
from .._layers.parsers import LayerCall
from .._layers.refusal import refuse_backward
from .._torch.transforms import with_cached_signature
from .._torch.types import Args, Context, TorchFunction
from .custom_rule import CustomBackwardFunction, run_rule
from .second_order import backward_rule_applies, refuse_second_derivative

_CUSTOM_FUNCTION = "a custom autograd function"


class BackwardHandler:
    """The ``WeightHandler`` of a weight that has either a ``backward_weight`` or a ``rule``."""

    is_shortcut = False

    def __init__(
        self,
        name: str,
        weight: Tensor,
        step_context: StepContext | None,
        *,
        backward_weight: Tensor | None = None,
        rule: CustomBackwardFunction | None = None,
    ) -> None:
        self._name = name
        self._weight = weight
        self._step_context = step_context
        self._backward_weight = backward_weight
        self._rule = rule
        # What goes into the slot. An extension's kernel can use it without being intercepted, and then backward raises.
        self.tensor = refuse_backward(weight, self._unsupported_message(_CUSTOM_FUNCTION))

    def apply(self, layer_call: LayerCall) -> Tensor:
        if isinstance(layer_call.operation, Embedding):
            if self._rule is not None:
                raise RuntimeError(self._unsupported_message("embedding"))
            # Token ids get no gradient, so the backward weight is not needed.
            return layer_call.operation.forward(layer_call.input, self._weight, None)
        weight = like_input(self._weight, layer_call.input)
        layer = _LayerSpec(self._name, layer_call.operation, self._rule, self._step_context)
        return _LayerWithRule.apply(layer, layer_call.input, weight, layer_call.bias, self._backward_weight)

    def check_other_use(self, func: TorchFunction, args: Args, result: object) -> None:
        """Raise if ``func`` has computed with the weight, because its backward pass would ignore the rule."""
        name = operation_name(func)
        if name in ("detach", "data") or result is self.tensor:
            return
        if uses_values(self.tensor, name, args, result):
            # Grad mode is off here only inside a custom Function's forward.
            raise RuntimeError(self._unsupported_message(name if torch.is_grad_enabled() else _CUSTOM_FUNCTION))

    def _unsupported_message(self, operation: str) -> str:
        # From torch 2.14, this error comes before the one that names a reentrant checkpoint.
        hint = " If that is a checkpoint, pass use_reentrant=False." if operation == _CUSTOM_FUNCTION else ""
        return (
            f"{self._name!r} has a backward rule, but goes into {operation}, where the rule cannot be applied. "
            "Rules work in linear and convolution calls. Use F.linear there, detach the weight, or leave it out "
            f"of the selectors.{hint}"
        )


@dataclass(eq=False)
class _LayerSpec:
    """What the backward pass needs apart from tensors. Keeping the handler would keep its tensors alive too."""

    name: str
    operation: Operation
    rule: CustomBackwardFunction | None
    step_context: StepContext | None


@with_cached_signature
class _LayerWithRule(torch.autograd.Function):
    """A layer's operation, whose backward pass uses ``layer.rule`` or else ``backward_weight``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        layer: _LayerSpec, input: Tensor, weight: Tensor, bias: Tensor | None, backward_weight: Tensor | None
    ) -> Tensor:
        # The result may be a view, and autograd forbids in-place operations on a view that a Function has made.
        return layer.operation.forward(input, weight, bias).detach()

    @staticmethod
    def setup_context(
        ctx: Context, inputs: tuple[_LayerSpec, Tensor, Tensor, Tensor | None, Tensor | None], output: Tensor
    ) -> None:
        ctx.layer, input, weight, bias, backward_weight = inputs
        ctx.save_for_backward(input, weight, bias, backward_weight)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: _LayerSpec = ctx.layer
        input, weight, bias, backward_weight = ctx.saved_tensors
        _, needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        needs = needs_input, needs_weight, needs_bias
        if not backward_rule_applies(layer.step_context):
            gradients = layer.operation.backward(grad, input, weight, needs)
        elif layer.rule is None:
            # Only the input's gradient depends on the weight, so one call gives all three.
            gradients = layer.operation.backward(grad, input, backward_weight.to(weight.dtype), needs)
        else:
            gradients = run_rule(layer.rule, layer.name, LayerCall(layer.operation, input, weight, bias), grad, needs)
        guarded = [refuse_second_derivative(gradient, layer.step_context, input, weight) for gradient in gradients]
        return None, *guarded, None
