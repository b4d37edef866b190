"""Permanent names for the classes that can end up in a user's pickle.

Pickle refers to a class by its module and name, so moving or renaming the class would break old files. A class that
is marked ``@stored(kind)`` is pickled as a call of ``flatparam._restore(kind)`` instead. A ``kind`` must never change.
"""

from collections.abc import Callable
from typing import TypeVar

Target = TypeVar("Target", bound=Callable[..., object])

# The registered classes and functions, by permanent name.
KINDS: dict[str, Callable[..., object]] = {}


def _restore(kind: str, *args: object) -> object:
    """Call what is registered as ``kind`` with ``args``. With none, return a blank instance for pickle to fill."""
    if kind not in KINDS:
        raise ValueError(f"the pickle holds a {kind!r}, which this release does not know. Upgrade flatparam.")
    target = KINDS[kind]
    if isinstance(target, type) and not args:
        return object.__new__(target)
    return target(*args)


_restore.__module__ = "flatparam"  # pickles import it as flatparam._restore, so this file can move too


def reduce_as(kind: str, *args: object) -> tuple[Callable[..., object], tuple[object, ...]]:
    """Return a ``__reduce__`` result that calls what is registered as ``kind`` with ``args``."""
    return _restore, (kind, *args)


def stored(kind: str) -> Callable[[Target], Target]:
    """Return a decorator that gives a class, or a function for ``reduce_as``, the permanent name ``kind``."""

    def reduce_ex(self: object, protocol: int) -> str | tuple[object, ...]:
        if type(self) is not KINDS[kind]:  # a user's subclass is pickled under its own name
            return object.__reduce_ex__(self, protocol)
        if isinstance(self, tuple):  # a named tuple is immutable, so its fields go to the constructor
            return reduce_as(kind, *self)
        return *reduce_as(kind), self.__getstate__()

    def register(target: Target) -> Target:
        KINDS[kind] = target
        if isinstance(target, type):
            target.__reduce_ex__ = reduce_ex  # type: ignore[assignment,method-assign]
        return target

    return register
