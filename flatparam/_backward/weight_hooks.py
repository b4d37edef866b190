"""The call hooks behind ``substitute``, ``custom_backward`` and ``feedback_alignment``."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._call.hooks import Attachment, EditableCall
from .._messages import describe
from .._stored.names import stored
from .._torch.ddp import unaffected_by_broadcast
from .._torch.modules import split_path
from .custom_rule import CustomBackwardFunction
from .rule_handler import BackwardHandler
from .straight_through import straight_through

Direction = Literal["forward", "backward"]
Substitute = Tensor | Callable[[Tensor], Tensor]


class HookedSlot(NamedTuple):
    layer: nn.Module
    key: str
    direction: Direction


class WeightHook:
    """Base class of the call hooks that act on chosen weights. Pickles hold the names of its instance attributes.

    Args:
        paths: For each weight's name, the paths of all the slots that hold it.
        source: The user's function, or None if each weight's substitute is kept in a buffer.
    """

    direction: Direction
    priority: int
    needs_output = False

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

    def bind(self, call: EditableCall, layers: Mapping[str, nn.Module], buffers: Mapping[str, Tensor]) -> None:
        for name in self.paths:
            slots = self.slots_among(layers, name)
            # The call names weights by its own paths. Tied slots share a name, and slots untied since get one each.
            for name_in_call in dict.fromkeys(call.add_weight(layer, key) for layer, key in slots):
                self._apply(call, name_in_call, buffers.get(self.buffer_path(name)))

    def _apply(self, call: EditableCall, name: str, buffer: Tensor | None) -> None:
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


@stored("forward weights")
class ForwardWeights(WeightHook):
    """Makes the layers compute with substitutes, whose gradients go straight through to the weights."""

    direction: Direction = "forward"
    priority = 0

    def _apply(self, call: EditableCall, name: str, buffer: Tensor | None) -> None:
        weight = call.originals[name]
        value = self._substitute_for(name, weight.detach(), buffer).to(weight.dtype)
        call.weights[name] = straight_through(value, weight)


@stored("backward weights")
class BackwardWeights(WeightHook):
    """Makes the layers compute their input gradients with substitutes."""

    direction: Direction = "backward"
    priority = 1  # after ForwardWeights, whose result it wraps

    def _apply(self, call: EditableCall, name: str, buffer: Tensor | None) -> None:
        handler = self._make_handler(call, name, buffer)
        call.handlers[name] = handler
        call.weights[name] = handler.tensor

    def _make_handler(self, call: EditableCall, name: str, buffer: Tensor | None) -> BackwardHandler:
        backward_weight = self._substitute_for(name, call.originals[name], buffer)
        return BackwardHandler(name, call.weights[name], call.step_context, backward_weight=backward_weight)


@stored("custom backward")
class CustomBackward(BackwardWeights):
    """Makes the layers compute all their gradients with the user's rule."""

    source: CustomBackwardFunction

    def _make_handler(self, call: EditableCall, name: str, buffer: Tensor | None) -> BackwardHandler:
        return BackwardHandler(name, call.weights[name], call.step_context, rule=self.source)


def hooked_slots(attachments: Iterable[tuple[nn.Module, Attachment]]) -> dict[HookedSlot, str]:
    """Return the slots that these attachments of layers act on, each with its weight's name."""
    layers: dict[WeightHook, dict[str, nn.Module]] = {}
    for layer, attachment in attachments:
        if isinstance(attachment.hook, WeightHook):
            layers.setdefault(attachment.hook, {})[attachment.path] = layer
    return {
        HookedSlot(layer, key, hook.direction): name
        for hook, by_path in layers.items()
        for name in hook.paths
        for layer, key in hook.slots_among(by_path, name)
    }


def check_shape(value: object, shape: torch.Size, description: str, name: str) -> Tensor:
    """Return ``value``, or raise unless it is a tensor with the ``shape`` of the weight ``name``."""
    if not isinstance(value, Tensor) or value.shape != shape:
        raise ValueError(
            f"{description} must be a tensor of shape {tuple(shape)}, as {name!r} is, got {describe(value)}."
        )
    return value
