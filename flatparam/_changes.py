"""Changes to a model that an exception or Ctrl-C must not leave half done."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec

P = ParamSpec("P")


class Attributes:
    """Indexes an object's attributes. ``torch.compile`` sees a write through this, and not one through ``vars()``."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> Any:
        return getattr(self._owner, key)

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self._owner, key, value)


Namespace = dict[str, Any] | Attributes
# Stands for ``namespace[key] = value``, where the key exists already.
Assignment = tuple[Namespace, str, object]


def assign(assignments: Sequence[Assignment]) -> None:
    for namespace, key, value in assignments:
        namespace[key] = value


@contextmanager
def temporarily(assignments: Sequence[Assignment]) -> Iterator[None]:
    """A context that makes the ``assignments``, and puts the old values back at its end."""
    old = [(namespace, key, namespace[key]) for namespace, key, _ in assignments]
    try:
        try:
            assign(assignments)
            yield
        finally:
            assign(old)
    except BaseException:  # Ctrl-C can stop the ``finally``, even before it has begun, but it cannot stop both
        assign(old)
        raise


def run_to_completion(change: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    """Make a ``change``, which must be safe to repeat. If Ctrl-C stops it halfway, finish it before raising."""
    try:
        change(*args, **kwargs)
    except BaseException:
        change(*args, **kwargs)
        raise
