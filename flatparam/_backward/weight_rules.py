"""The backward rules behind ``substitute``, ``custom_backward`` and ``feedback_alignment``.

In each call, ``ForwardWeights`` puts another tensor in a weight's place. ``BackwardWeights`` and ``CustomBackward``
give the weight a ``BackwardHandler``, which runs its linear and convolution calls with another backward pass.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._call.step_context import StepContext
from .._errors import describe
from .._ops.handlers import like_input, operation_name, refuse_backward, uses_values
from .._ops.layer_calls import Embedding, LayerCall, LayerGradients, Needs, Operation
from .._torch.distributed import unaffected_by_broadcast
from .._torch.modes import LazyTensor
from .._torch.modules import split_path
from .._torch.transforms import backward_is_transformed, version, with_cached_signature
from .._torch.types import Args, Context, TorchFunction
from .attachments import Attachment, CallWithRules, backward_rule_applies, refuse_second_derivative
from .straight_through import straight_through

# native(grad_output, input, weight) and rule(native, grad_output, input, weight), as in ``custom_backward``.
NativeBackward = Callable[[Tensor, Tensor, Tensor], LayerGradients]
CustomBackwardFunction = Callable[[NativeBackward, Tensor, Tensor, Tensor], LayerGradients]


def run_rule(
    rule: CustomBackwardFunction, name: str, layer_call: LayerCall, grad: Tensor, needs: Needs
) -> LayerGradients:
    """Return the gradients that ``rule`` gives the layer of the weight ``name``, or None for those not needed."""
    native = _Native(layer_call, needs)
    gradients = _checked_gradients(rule(native, grad, layer_call.input, layer_call.weight), name, layer_call, needs)
    native.compute_kept()
    return gradients


class _Native:
    """torch's own backward pass of a layer call.

    A rule may read any of its three results. But autograd needs no gradient for a first layer's input or for a frozen
    weight, and most rules return those unread. So each of them is computed only if read.
    """

    def __init__(self, layer_call: LayerCall, needs: Needs) -> None:
        self._operation = layer_call.operation
        self._has_bias = layer_call.bias is not None
        self._needs_input, self._needs_weight, _ = needs
        self._lazy: list[weakref.ref[LazyTensor]] = []

    def __call__(self, grad_output: Tensor, input: Tensor, weight: Tensor) -> LayerGradients:
        backward = partial(self._operation.backward, grad_output, input, weight)
        if torch.is_grad_enabled() or backward_is_transformed(grad_output):  # a LazyTensor cannot follow those
            return backward((True, True, self._has_bias))
        grad_input, grad_weight, grad_bias = backward((self._needs_input, self._needs_weight, self._has_bias))
        arguments = grad_output, input, weight
        if grad_input is None:
            grad_input = self._make_lazy(input, arguments, lambda: backward((True, False, False))[0])
        if grad_weight is None:
            grad_weight = self._make_lazy(weight, arguments, lambda: backward((False, True, False))[1])
        return grad_input, grad_weight, grad_bias

    def _make_lazy(self, like: Tensor, arguments: Sequence[Tensor], compute: Callable[[], Tensor | None]) -> Tensor:
        versions = list(map(version, arguments))

        def compute_checked() -> Tensor:
            if list(map(version, arguments)) != versions:
                raise RuntimeError(
                    "the rule has changed an argument of native in place, and only then read a result that native had "
                    "put off computing. Make that change out of place."
                )
            result = compute()
            assert result is not None
            return result

        tensor = LazyTensor(like, compute_checked)
        self._lazy.append(weakref.ref(tensor))
        return tensor

    def compute_kept(self) -> None:
        """Compute the lazy results that the rule has kept, say to log them, before a step changes the weight."""
        for reference in self._lazy:
            if (tensor := reference()) is not None:
                tensor.materialize()


def _checked_gradients(gradients: object, name: str, layer_call: LayerCall, needs: Needs) -> LayerGradients:
    """Return those of a rule's ``gradients`` that are needed, after checking their number and shapes."""
    if not isinstance(gradients, tuple | list) or len(gradients) != 3:
        found = f"{len(gradients)} values" if isinstance(gradients, tuple | list) else describe(gradients)
        raise TypeError(f"rule must return (grad_input, grad_weight, grad_bias) for {name!r}, got {found}.")
    tensors = {"input": layer_call.input, "weight": layer_call.weight, "bias": layer_call.bias}
    results = []
    for (label, tensor), gradient, is_needed in zip(tensors.items(), gradients, needs, strict=True):
        if isinstance(gradient, LazyTensor):
            gradient = gradient.materialize() if is_needed else None
        if gradient is not None and tensor is not None and getattr(gradient, "shape", None) != tensor.shape:
            raise ValueError(
                f"rule must give {name!r} a grad_{label} of shape {tuple(tensor.shape)}, got {describe(gradient)}."
            )
        results.append(gradient if is_needed else None)
    grad_input, grad_weight, grad_bias = results
    return grad_input, grad_weight, grad_bias


_CUSTOM_FUNCTION = "a custom autograd function"


class BackwardHandler:
    """The ``Handler`` of a weight that has either a ``backward_weight`` or a ``rule``."""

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


Direction = Literal["forward", "backward"]
Substitute = Tensor | Callable[[Tensor], Tensor]


class RuledSlot(NamedTuple):
    layer: nn.Module
    key: str
    direction: Direction


class WeightRule:
    """Base class of the backward rules that act on chosen weights.

    Args:
        paths: For each weight's name, the paths of all the slots that hold it.
        source: The user's function, or None if each weight's substitute is kept in a buffer.
    """

    direction: Direction
    priority: int
    needs_output = False
    ends_with_unflatten = False

    def __init__(
        self, paths: dict[str, list[str]], source: Callable[[Tensor], Tensor] | CustomBackwardFunction | None
    ) -> None:
        self.paths = paths
        self.source: Callable[..., object] | None = source

    def buffer_path(self, name: str) -> str:
        """Return the path of the buffer that holds the substitute for the weight ``name``."""
        return f"{name}_{self.direction}"

    def buffers_by_layer(self) -> dict[str, list[str]]:
        buffers: dict[str, list[str]] = {}
        for name, paths in self.paths.items():
            for layer_path, _ in map(split_path, paths):
                needed = buffers.setdefault(layer_path, [])
                if self.source is None:
                    needed.append(self.buffer_path(name))
        return buffers

    def slots_among(self, layers: Mapping[str, nn.Module], name: str) -> list[tuple[nn.Module, str]]:
        """Return the layer and the key of each slot of the weight ``name`` that is in one of ``layers``."""
        return [(layers[path], key) for path, key in map(split_path, self.paths[name]) if path in layers]

    def bind(self, call: CallWithRules, layers: Mapping[str, nn.Module], buffers: Mapping[str, Tensor]) -> None:
        for name in self.paths:
            slots = self.slots_among(layers, name)
            # The call names weights by its own paths. Tied slots share a name, and slots untied since get one each.
            for name_in_call in dict.fromkeys(call.add_weight(layer, key) for layer, key in slots):
                self._apply(call, name_in_call, buffers.get(self.buffer_path(name)))

    def _apply(self, call: CallWithRules, name: str, buffer: Tensor | None) -> None:
        """Change the weight that ``call`` knows as ``name``."""
        raise NotImplementedError

    def _substitute_for(self, name: str, weight: Tensor, buffer: Tensor | None) -> Tensor:
        if self.source is not None:
            return check_shape(self.source(weight), weight.shape, f"the result of {self.direction}", name)
        if buffer is None or buffer.shape != weight.shape:
            raise ValueError(
                f"{name!r} has the shape {tuple(weight.shape)} now, but its {self.direction} weight is "
                f"{describe(buffer)}. Add the rule after resizing the layer."
            )
        return unaffected_by_broadcast(buffer)


class ForwardWeights(WeightRule):
    """Makes the layers compute with substitutes, whose gradients go straight through to the weights."""

    direction: Direction = "forward"
    priority = 0

    def _apply(self, call: CallWithRules, name: str, buffer: Tensor | None) -> None:
        weight = call.originals[name]
        value = self._substitute_for(name, weight.detach(), buffer).to(weight.dtype)
        call.weights[name] = straight_through(value, weight)


class BackwardWeights(WeightRule):
    """Makes the layers compute their input gradients with substitutes."""

    direction: Direction = "backward"
    priority = 1  # after ForwardWeights, whose result it wraps

    def _apply(self, call: CallWithRules, name: str, buffer: Tensor | None) -> None:
        handler = self._make_handler(call, name, buffer)
        call.handlers[name] = handler
        call.weights[name] = handler.tensor

    def _make_handler(self, call: CallWithRules, name: str, buffer: Tensor | None) -> BackwardHandler:
        backward_weight = self._substitute_for(name, call.originals[name], buffer)
        return BackwardHandler(name, call.weights[name], call.step_context, backward_weight=backward_weight)


class CustomBackward(BackwardWeights):
    """Makes the layers compute all their gradients with the user's rule."""

    source: CustomBackwardFunction

    def _make_handler(self, call: CallWithRules, name: str, buffer: Tensor | None) -> BackwardHandler:
        return BackwardHandler(name, call.weights[name], call.step_context, rule=self.source)


def ruled_slots(attachments: Iterable[tuple[nn.Module, Attachment]]) -> dict[RuledSlot, str]:
    """Return the slots that these attachments of layers act on, each with its weight's name."""
    layers: dict[WeightRule, dict[str, nn.Module]] = {}
    for layer, attachment in attachments:
        if isinstance(attachment.rule, WeightRule):
            layers.setdefault(attachment.rule, {})[attachment.path] = layer
    return {
        RuledSlot(layer, key, rule.direction): name
        for rule, by_path in layers.items()
        for name in rule.paths
        for layer, key in rule.slots_among(by_path, name)
    }


def check_shape(value: object, shape: torch.Size, description: str, name: str) -> Tensor:
    """Return ``value``, or raise unless it is a tensor with the ``shape`` of the weight ``name``."""
    if not isinstance(value, Tensor) or value.shape != shape:
        raise ValueError(
            f"{description} must be a tensor of shape {tuple(shape)}, as {name!r} is, got {describe(value)}."
        )
    return value
