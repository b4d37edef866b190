"""Temporary changes that neither an exception nor Ctrl-C can leave half done.

``contextlib.ExitStack`` is not enough: an interrupt can land anywhere, also between a change and the registration of
its undoing, or inside ``__exit__``. So here each undoing is registered before its change is made, is safe to run
twice, and runs again after an interrupt.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Namespace(Protocol):
    """A dict with string keys, or anything that is indexed like one."""

    def __getitem__(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


# Stands for ``namespace[key] = value``, where the key exists already.
Assignment = tuple[Namespace, str, object]


class Attributes:
    """An object's attributes as a ``Namespace``. ``vars()`` will not do where ``torch.compile`` must see the write."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> Any:
        return getattr(self._owner, key)

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self._owner, key, value)


def assign(assignments: Sequence[Assignment]) -> None:
    for namespace, key, value in assignments:
        namespace[key] = value


class UndoStack:
    """Callbacks that undo changes, last in, first out. ``run_with_undo`` makes one and unwinds it."""

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], object]] = []

    def callback(self, undo: Callable[[], object]) -> None:
        """Register ``undo``. It must be harmless if the change was never made, and if it runs twice."""
        self._callbacks.append(undo)

    def save(self, places: Sequence[tuple[Namespace, str]]) -> None:
        """Put the present values of these keys back when the stack is unwound."""
        self.callback(partial(assign, [(namespace, key, namespace[key]) for namespace, key in places]))

    def set(self, assignments: Sequence[Assignment]) -> None:
        """Make the ``assignments`` now, and put the old values back when the stack is unwound."""
        self.callback(partial(assign, [(namespace, key, namespace[key]) for namespace, key, _ in assignments]))
        assign(assignments)

    def unwind(self) -> None:
        while self._callbacks:
            try:
                self._callbacks[-1]()
            except Exception:  # unlike an interrupt, it would come again, and keep the others from running
                self._callbacks.pop()
                self.unwind()
                raise
            self._callbacks.pop()


def run_with_undo(function: Callable[Concatenate[UndoStack, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Return ``function(undo, *args, **kwargs)``, and unwind ``undo`` however the function ends."""
    undo = UndoStack()
    try:
        try:
            return function(undo, *args, **kwargs)
        finally:
            undo.unwind()
    except BaseException:
        undo.unwind()  # an interrupt may have cut the first attempt short
        raise


@contextmanager
def undo_context(
    function: Callable[Concatenate[UndoStack, P], object], /, *args: P.args, **kwargs: P.kwargs
) -> Iterator[None]:
    """``run_with_undo`` for a ``with`` block.

    If an interrupt lands just as the block ends, the stack is unwound when this generator is garbage-collected.
    """
    undo = UndoStack()
    try:
        function(undo, *args, **kwargs)
        yield
    finally:
        run_to_completion(undo.unwind)


def run_to_completion(function: Callable[[], object]) -> None:
    """Run ``function``, which is safe to repeat, to its end even if it is interrupted."""
    try:
        function()
    except BaseException:
        function()
        raise
