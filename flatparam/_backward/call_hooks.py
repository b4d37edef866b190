"""What ``substitute`` and ``custom_backward`` do to each call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._call.call import Call
from .._messages import describe
from .._stored.names import stored
from .._torch.ddp import unaffected_by_broadcast
from .rule_handler import BackwardHandler, BackwardRule
from .straight_through import straight_through

Substitute = Tensor | Callable[[Tensor], Tensor]


class _Weights:
    """An overlay on some weights. ``source`` is a function of the weight, or None for a stored tensor."""

    direction: str

    def __init__(self, paths: dict[str, list[str]], source: Callable[..., Any] | None) -> None:
        self.paths = paths  # by parameter name, the slots that hold it
        self.source = source
        self.constants = [self.stored_as(name) for name in paths] if source is None else []

    def stored_as(self, name: str) -> str:
        return f"{name}_{self.direction}"

    def _substitute(self, call: Call, name: str, weight: Tensor) -> Tensor:
        if self.source is None:
            return unaffected_by_broadcast(call.lookup(self.stored_as(name)))
        found = self.source(weight)
        check_like(found, weight.shape, f"the result of {self.direction}", name)
        return found


@stored("forward weights")
class ForwardWeights(_Weights):
    direction = "forward"
    priority = 0

    def bind(self, call: Call) -> None:
        for name, paths in self.paths.items():
            weight = call.weight(name, paths)
            value = self._substitute(call, name, weight.detach()).to(weight.dtype)
            call.replaced[name] = straight_through(value, weight)
            call.handlers.pop(name, None)


@stored("backward weights")
class BackwardWeights(_Weights):
    direction = "backward"
    priority = 1

    def bind(self, call: Call) -> None:
        for name, paths in self.paths.items():
            weight = call.weight(name, paths)
            handler = call.handlers[name] = self._handler(call, name, weight, call.replaced.get(name, weight))
            call.replaced[name] = handler.tensor

    def _handler(self, call: Call, name: str, weight: Tensor, forward: Tensor) -> BackwardHandler:
        return BackwardHandler(name, forward, self._substitute(call, name, weight), None, call.step)


@stored("custom backward")
class CustomBackward(BackwardWeights):
    source: BackwardRule

    def _handler(self, call: Call, name: str, weight: Tensor, forward: Tensor) -> BackwardHandler:
        return BackwardHandler(name, forward, None, self.source, call.step)


def check_like(found: object, shape: Any, what: str, name: str) -> None:
    if not isinstance(found, Tensor) or found.shape != shape:
        raise ValueError(f"{what} must be a tensor of shape {tuple(shape)}, as {name!r} is, got {describe(found)}.")
