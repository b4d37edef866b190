"""The backward rules behind ``substitute``, ``custom_backward`` and ``feedback_alignment``.

Each turns a weight into the tensor that the layers then compute with. ``ForwardWeights`` gives that other values. The
others give it a handler (``handlers.py``).
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._call.call import current_scope
from .._call.step_context import StepContext
from .._errors import describe
from .._ops.ruled import OutsideRules, RuledWeight
from .._torch.distributed import unaffected_by_broadcast
from .._torch.modules import join, split_path
from .attachments import (
    Attachment,
    CallWithRules,
    attachments_of,
    bindings_of,
)
from .handlers import BackwardHandler, CustomBackwardFunction, UncoveredHandler
from .straight_through import with_both_gradients

Direction = Literal["forward", "backward", "uncovered"]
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
        self._names = {path: name for name, each in paths.items() for path in each}
        self.source: Callable[..., object] | None = source

    @property
    def has_buffers(self) -> bool:
        return self.source is None

    def buffer_path(self, name: str) -> str:
        """Return the path of the buffer that holds the substitute for the weight ``name``."""
        return f"{name}_{self.direction}"

    def buffers_by_layer(self) -> dict[str, list[str]]:
        buffers: dict[str, list[str]] = {}
        for name, paths in self.paths.items():
            for layer_path, _ in map(split_path, paths):
                needed = buffers.setdefault(layer_path, [])
                if self.has_buffers:
                    needed.append(self.buffer_path(name))
        return buffers

    def slots_among(self, layers: Mapping[str, nn.Module], name: str) -> list[tuple[nn.Module, str]]:
        """Return the layer and the key of each slot of the weight ``name`` that is in one of ``layers``."""
        return [(layers[path], key) for path, key in map(split_path, self.paths[name]) if path in layers]

    def name_at(self, layer_path: str, key: str) -> str | None:
        """Return the name of the weight in this slot, if the rule acts on it."""
        return self._names.get(join(layer_path, key))

    def bind(self, call: CallWithRules, layers: Mapping[str, nn.Module], buffers: Mapping[str, Tensor]) -> None:
        for name, paths in self.paths.items():
            slots = self.slots_among(layers, name)
            if len(slots) < len(paths) and "" in layers:
                self._check_not_replaced(layers, paths)
            buffer = buffers.get(self.buffer_path(name))
            for each in call.add_weights(slots):  # the call names weights by its own paths
                call.weights[each] = self.apply(
                    each, call.originals[each], call.weights[each], buffer, call.step_context
                )

    def _check_not_replaced(self, layers: Mapping[str, nn.Module], paths: Sequence[str]) -> None:
        """Raise if another layer stands where one of the rule's stood. A wrapper around that one has it inside."""
        modules = dict(layers[""].named_modules(remove_duplicate=False))
        for path in paths:
            layer = modules.get(split_path(path)[0])
            if layer is None or next(layer.parameters(), None) is None:
                continue
            if not any(each.rule is self for inner in layer.modules() for each in attachments_of(inner)):
                raise RuntimeError(
                    f"the layer of {path!r} has been replaced, and the new one lacks its substitute or backward rule. "
                    "Call remove() on the handle, and add the rule anew."
                )

    def apply(
        self, name: str, original: Tensor, weight: Tensor, buffer: Tensor | None, step_context: StepContext | None
    ) -> Tensor:
        """Return what the layers get in place of ``weight``, which earlier rules have made from ``original``."""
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

    def apply(
        self, name: str, original: Tensor, weight: Tensor, buffer: Tensor | None, step_context: StepContext | None
    ) -> Tensor:
        # The weight's own gradient goes straight through. A learned tensor in the function gets its true one.
        return with_both_gradients(self._substitute_for(name, original.detach(), buffer).to(original.dtype), original)


class BackwardWeights(WeightRule):
    """Makes the layers compute their input gradients with substitutes."""

    direction: Direction = "backward"
    priority = 1  # after ForwardWeights, whose result it wraps

    def apply(
        self, name: str, original: Tensor, weight: Tensor, buffer: Tensor | None, step_context: StepContext | None
    ) -> Tensor:
        backward_weight = self._substitute_for(name, original, buffer)
        return BackwardHandler(name, weight, step_context, backward_weight=backward_weight).ruled_weight()


class CustomBackward(BackwardWeights):
    """Makes the layers compute all their gradients with the user's rule."""

    source: CustomBackwardFunction

    def apply(
        self, name: str, original: Tensor, weight: Tensor, buffer: Tensor | None, step_context: StepContext | None
    ) -> Tensor:
        return BackwardHandler(name, weight, step_context, rule=self.source).ruled_weight()


class Uncovered(WeightRule):
    """Raises if one of the matrices that ``feedback_alignment`` has left out turns out to be a layer's weight."""

    direction: Direction = "uncovered"
    priority = 2  # after the rules that may cover it
    has_buffers = False

    def apply(
        self, name: str, original: Tensor, weight: Tensor, buffer: Tensor | None, step_context: StepContext | None
    ) -> Tensor:
        return weight if type(weight) is RuledWeight else RuledWeight.of(UncoveredHandler(name, weight))

    def _check_not_replaced(self, layers: Mapping[str, nn.Module], paths: Sequence[str]) -> None:
        """Such a matrix has no feedback to lose."""


class RulesOfSlot(OutsideRules):
    """Applies the rules of the weight ``key`` of ``layer``, for a layer call outside ``forward``."""

    def __init__(self, layer: nn.Module, key: str) -> None:
        self.layer = weakref.ref(layer)
        self.key = key

    def has_substitute(self) -> bool:
        layer = self.layer()
        attachments = () if layer is None else attachments_of(layer)
        return any(
            isinstance(each.rule, ForwardWeights) and each.rule.name_at(each.path, self.key) for each in attachments
        )

    def apply(self, original: Tensor) -> Tensor:
        layer, weight = self.layer(), original
        for rule, layers, buffers in [] if layer is None else bindings_of({"": layer}):
            (path,) = layers
            if isinstance(rule, WeightRule) and (name := rule.name_at(path, self.key)):
                buffer = buffers.get(rule.buffer_path(name))
                weight = rule.apply(name, original, weight, buffer, current_scope().step_context)
        return weight


def ruled_slots(attachments: Iterable[tuple[nn.Module, Attachment]]) -> dict[RuledSlot, str]:
    """Return the slots that these attachments of layers act on, each with its weight's name."""
    layers: dict[WeightRule, dict[str, nn.Module]] = {}
    for layer, attachment in attachments:
        if isinstance(attachment.rule, WeightRule) and not isinstance(attachment.rule, Uncovered):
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
