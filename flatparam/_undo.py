"""Changes that neither an exception nor Ctrl-C can leave half done.

An interrupt can land anywhere, also inside a ``finally`` block or an ``__exit__`` method. So each way back is
recorded before its change is made, is safe to take twice, and is taken again after any exception.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
# A dict or something indexed like one, a key that it has, and a value.
Assignment = tuple[Any, str, Any]


class UndoStack:
    def __init__(self) -> None:
        self._ways_back: list[Callable[[], Any]] = []

    def callback(self, way_back: Callable[[], Any]) -> None:
        self._ways_back.append(way_back)

    def set(self, entries: Sequence[Assignment]) -> None:
        self.callback(partial(assign, [(place, key, place[key]) for place, key, _ in entries]))
        assign(entries)

    def unwind(self) -> None:
        while self._ways_back:
            self._ways_back[-1]()
            self._ways_back.pop()


class Attributes:
    """An object's attributes as a place for entries. The compiler does not follow writes to ``vars()``."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> Any:
        return getattr(self._owner, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self._owner, key, value)


def assign(entries: Sequence[Assignment]) -> None:
    for place, key, value in entries:
        place[key] = value


def run_with_undo(function: Callable[..., T], *args: Any) -> T:
    """``function(changes, *args)``, after which the ``undo`` that it made are undone."""
    undo = UndoStack()
    try:
        result = function(undo, *args)
        undo.unwind()
    except BaseException:
        run_to_completion(undo.unwind)
        raise
    return result


@contextmanager
def undo_context(function: Callable[..., Any], *args: Any) -> Iterator[None]:
    """``run_with_undo`` as a context, for the user's blocks. An interrupt as the block ends can put the undoing off."""
    undo = UndoStack()
    try:
        function(undo, *args)
        yield
    finally:
        run_to_completion(undo.unwind)


def run_to_completion(function: Callable[[], Any]) -> None:
    """Run ``function``, which is safe to repeat, to its end even if it is interrupted."""
    try:
        function()
    except BaseException:
        function()
        raise
