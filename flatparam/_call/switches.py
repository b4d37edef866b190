"""Give a checkpoint's recomputation the backward rules of its forward pass, even if they were switched in between.

The switches form a linked list, of which this file holds only the end. A checkpoint holds the end that it saw. So a
switch, with the layers that it refers to, is kept only while a checkpoint from before it is.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from .._torch.types import TorchFunction


class Switch(NamedTuple):
    """A handle's rule going on or off. Both functions are safe to repeat."""

    undo: Callable[[], None]
    redo: Callable[[], None]


class _Moment:
    following: "tuple[Switch, _Moment] | None" = None


_now = _Moment()


def note_switch(switch: Switch) -> None:
    global _now
    later = _Moment()
    _now.following = switch, later
    _now = later


def with_present_rules(function: TorchFunction) -> TorchFunction:
    """Return ``function``, made to run with the backward rules that are on now."""
    moment = _now

    def run(*args: object, **kwargs: object) -> object:
        switches = []
        following = moment.following
        while following is not None:
            switch, later = following
            switches.append(switch)
            following = later.following
        with ExitStack() as stack:
            for switch in reversed(switches):
                stack.callback(switch.redo)
                switch.undo()
            return function(*args, **kwargs)

    return run
