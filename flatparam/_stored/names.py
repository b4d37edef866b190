"""Each class that can be in a user's pickle has a name there that never changes, wherever the class lives."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

KINDS: dict[str, Any] = {}


def _restore(kind: str, *args: Any) -> Any:
    if kind not in KINDS:
        raise ValueError(f"the pickle holds a {kind!r}, which this release does not know. Upgrade flatparam.")
    return KINDS[kind](*args) if args else object.__new__(KINDS[kind])


_restore.__module__ = "flatparam"  # the one name that pickles import


def reduced(kind: str, *args: Any) -> tuple[Any, ...]:
    """A ``__reduce__`` result that calls what is registered as ``kind``."""
    return _restore, (kind, *args)


def stored(kind: str) -> Callable[[T], T]:
    """Register a function for ``reduced``, or have a class's instances pickled as ``kind``."""

    def register(target: Any) -> Any:
        KINDS[kind] = target
        if isinstance(target, type):
            target.__reduce_ex__ = _reduce  # type: ignore[assignment]
        return target

    def _reduce(self: object, protocol: int) -> Any:
        if type(self) is not KINDS[kind]:
            return object.__reduce_ex__(self, protocol)  # a user's subclass, under its own name
        if isinstance(self, tuple):  # a named tuple gets its fields when it is made
            return reduced(kind, *self)
        return *reduced(kind), self.__getstate__()

    return register
