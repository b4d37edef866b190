"""A module holds one call's tensors at a time, so threads take turns with it."""

import threading

from torch.compiler import is_dynamo_compiling

from .._torch.engine import is_working_for
from .._undo import UndoStack


class ModuleLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder: int | None = None

    def acquire(self, undo: UndoStack) -> None:
        """Wait for this thread's turn, and keep it until ``undo`` is unwound."""
        if is_dynamo_compiling() or (holder := self._holder) == (me := threading.get_ident()):
            return
        # A holder that is waiting for its own backward pass lends its turn to the thread that runs it.
        if holder is None or not is_working_for(holder):
            undo.callback(self._release)
            self._lock.acquire()
        undo.set([(vars(self), "_holder", me)])

    def _release(self) -> None:
        try:  # noqa: SIM105
            self._lock.release()
        except RuntimeError:  # an interrupt came before it was acquired, or after it was released
            pass
