"""What ``unroll`` tells the calls that its loss function makes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from .._slices.layout import Layout
from .deferred_checks import DeferredChecks

T = TypeVar("T")
# By topic, the values that the calls of one microstep started from, in order.
ReplayLog = dict[str, list[Any]]
Unpack = Callable[[Tensor], dict[str, Tensor]]


@dataclass
class StepContext:
    """One evaluation of the loss and its gradient in ``unroll``. Calls find it in the current ``Scope``."""

    # Whether the inner gradient will itself be differentiated.
    differentiable: bool
    # The loop's checks that recomputed values agree with the first ones.
    checks: DeferredChecks
    # With mode="recompute": what a replay needs to start its calls as they started the first time.
    replay_log: ReplayLog | None = None
    replaying: bool = False

    # True until the inner gradient has been taken. Later backward passes differentiate the step itself.
    is_inner_pass: bool = True
    # Until then, the vector that the loss was given.
    vector: Tensor | None = None
    # With a mask: replaces the usual unpacking of that vector, so that the weights which lie wholly outside the mask
    # get no inner gradient (_unroll/mask_shortcut.py).
    unpack: Callable[[Layout, Unpack], dict[str, Tensor]] | None = None
    # Set by a call that computes in half precision.
    half_precision: bool = False

    def record_or_replay(self, topic: str, value: T, copy: Callable[[T], T] = lambda value: value) -> T:
        """Return ``value``, and log a copy of it. In a replay, return that copy instead."""
        if self.replay_log is None or not self.is_inner_pass:
            return value
        entries = self.replay_log.setdefault(topic, [])
        if self.replaying:
            return entries.pop(0) if entries else value
        entries.append(copy(value))
        return value
