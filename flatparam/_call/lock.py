"""A module holds one call's tensors at a time, so threads must wait for each other."""

import threading
from functools import partial

import torch
from torch.compiler import is_dynamo_compiling

from .._undo import UndoStack


class ModuleLock:
    """A reentrant lock that an interrupt cannot leave held."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder: int | None = None

    def acquire(self, undo: UndoStack) -> None:
        """Wait for the lock, and hold it until ``undo`` is unwound."""
        if is_dynamo_compiling() or self._holder == threading.get_ident():
            return
        undo.callback(self._release)
        self._lock.acquire()
        undo.set([(vars(self), "_holder", threading.get_ident())])
        # The holder may start a backward pass that needs the module again. On a GPU, that pass would run in another
        # thread and wait for this lock for good.
        undo.callback(partial(torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled()))
        torch.autograd.set_multithreading_enabled(False)

    def _release(self) -> None:
        try:  # noqa: SIM105
            self._lock.release()
        except RuntimeError:  # an interrupt came before it was acquired, or after it was released
            pass
