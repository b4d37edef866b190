"""The call hooks behind ``substitute``, ``custom_backward`` and ``feedback_alignment``."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from .._call.call import Call
from .._messages import describe
from .._stored.names import stored
from .._torch.ddp import unaffected_by_broadcast
from .rule_handler import BackwardHandler, CustomBackwardFunction
from .straight_through import straight_through

Direction = Literal["forward", "backward"]
Substitute = Tensor | Callable[[Tensor], Tensor]


class WeightHook:
    """Base class of the call hooks that act on chosen weights. Pickles hold the names of its instance attributes.

    Args:
        paths: For each weight's name, the paths of all the slots that hold it.
        source: The user's function, or None if each weight's substitute is kept in a buffer.
    """

    direction: Direction

    def __init__(
        self, paths: dict[str, list[str]], source: Callable[[Tensor], Tensor] | CustomBackwardFunction | None
    ) -> None:
        self.paths = paths
        self.source: Callable[..., object] | None = source
        self.constants = [self.buffer_name(name) for name in paths] if source is None else []

    def buffer_name(self, name: str) -> str:
        """Return the name of the buffer that holds the substitute for the weight ``name``."""
        return f"{name}_{self.direction}"

    def _substitute_for(self, call: Call, name: str, weight: Tensor) -> Tensor:
        if self.source is None:
            return unaffected_by_broadcast(call.lookup(self.buffer_name(name)))
        return check_shape(self.source(weight), weight.shape, f"the result of {self.direction}", name)


@stored("forward weights")
class ForwardWeights(WeightHook):
    """Makes the layers compute with substitutes, whose gradients go straight through to the weights."""

    direction: Direction = "forward"
    priority = 0

    def bind(self, call: Call) -> None:
        for name, paths in self.paths.items():
            weight = call.weight(name, paths)
            value = self._substitute_for(call, name, weight.detach()).to(weight.dtype)
            call.replaced[name] = straight_through(value, weight)
            call.handlers.pop(name, None)  # a split's handler would compute with the original weight


@stored("backward weights")
class BackwardWeights(WeightHook):
    """Makes the layers compute their input gradients with substitutes."""

    direction: Direction = "backward"
    priority = 1  # after ForwardWeights, whose result it wraps

    def bind(self, call: Call) -> None:
        for name, paths in self.paths.items():
            weight = call.weight(name, paths)
            forward_weight = call.replaced.get(name, weight)
            handler = self._make_handler(call, name, weight, forward_weight)
            call.handlers[name] = handler
            call.replaced[name] = handler.tensor

    def _make_handler(self, call: Call, name: str, weight: Tensor, forward_weight: Tensor) -> BackwardHandler:
        backward_weight = self._substitute_for(call, name, weight)
        return BackwardHandler(name, forward_weight, call.step_context, backward_weight=backward_weight)


@stored("custom backward")
class CustomBackward(BackwardWeights):
    """Makes the layers compute all their gradients with the user's rule."""

    source: CustomBackwardFunction

    def _make_handler(self, call: Call, name: str, weight: Tensor, forward_weight: Tensor) -> BackwardHandler:
        return BackwardHandler(name, forward_weight, call.step_context, rule=self.source)


def check_shape(value: object, shape: torch.Size, description: str, name: str) -> Tensor:
    """Return ``value``, or raise unless it is a tensor with the ``shape`` of the weight ``name``."""
    if not isinstance(value, Tensor) or value.shape != shape:
        raise ValueError(
            f"{description} must be a tensor of shape {tuple(shape)}, as {name!r} is, got {describe(value)}."
        )
    return value
