"""Ask torch for kernels that give the same bits each time, and learn which operations have none.

By default, cuDNN and some of torch's own kernels add in a different order in every run. Training amplifies that
rounding, until a step that runs again is no longer the one that ran first. torch's settings are for the whole process,
so they hold for as long as any thread asks for them.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from .._undo import UndoStack, undo_context

_DEFAULT_MODE = 0
_WARN_MODE = 1  # an operation that has no deterministic kernel warns, and runs all the same
_STRICT_MODE = 2
_WARNING_TEXT = " does not have a deterministic implementation"


class _Settings(NamedTuple):
    debug_mode: int
    fills_new_tensors: bool
    # cuDNN's benchmark may choose another algorithm in another thread, such as that of the backward pass.
    cudnn_benchmark: bool
    cudnn_deterministic: bool

    @staticmethod
    def current() -> "_Settings":
        cudnn = torch.backends.cudnn
        fills = torch._C._get_deterministic_fill_uninitialized_memory()
        return _Settings(torch.get_deterministic_debug_mode(), fills, cudnn.benchmark, cudnn.deterministic)

    def made_deterministic(self) -> "_Settings":
        if self.debug_mode != _DEFAULT_MODE:  # the user's own choice, which may be stricter
            return self._replace(cudnn_benchmark=False, cudnn_deterministic=True)
        return _Settings(_WARN_MODE, fills_new_tensors=False, cudnn_benchmark=False, cudnn_deterministic=True)

    def apply(self) -> None:
        # use_deterministic_algorithms would import the compiler, and the setters in torch.backends raise after its
        # disable_global_flags().
        torch.set_deterministic_debug_mode(self.debug_mode)
        torch._C._set_deterministic_fill_uninitialized_memory(self.fills_new_tensors)
        torch._C._set_cudnn_benchmark(self.cudnn_benchmark)
        torch._C._set_cudnn_deterministic(self.cudnn_deterministic)


class _OpenContexts:
    """The ``deterministic_kernels`` contexts that are open, in all threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._operations_by_context: dict[object, set[str]] = {}
        self._users_settings: _Settings | None = None
        # ``warnings`` calls ``match(text)`` on a filter's pattern, and this object acts as one. catch_warnings would
        # make Python forget which warnings it has shown, so the user's own would come again at every step.
        self._filter: Any = ("ignore", self, UserWarning, None, 0)

    def open(self, undo: UndoStack, operations: set[str]) -> None:
        context = object()
        undo.callback(partial(self._close, context))
        with self._lock:
            self._operations_by_context[context] = operations
            if self._users_settings is None:
                self._users_settings = _Settings.current()
                self._users_settings.made_deterministic().apply()
                _filters().insert(0, self._filter)

    def _close(self, context: object) -> None:
        with self._lock:
            self._operations_by_context.pop(context, None)
            if not self._operations_by_context and self._users_settings is not None:
                with suppress(ValueError):
                    _filters().remove(self._filter)
                self._users_settings.apply()
                self._users_settings = None

    def match(self, message: str) -> bool:
        """Note the operation that ``message`` is about. Return whether to hide it, as the user never asked for it."""
        operation, found, _ = message.partition(_WARNING_TEXT)
        settings = self._users_settings
        if not found or settings is None:
            return False
        for operations in list(self._operations_by_context.values()):
            operations.add(operation)
        return settings.debug_mode == _DEFAULT_MODE


def _filters() -> Any:
    return warnings.filters  # a list, which its type stub declares as read-only


_open_contexts = _OpenContexts()


@contextmanager
def deterministic_kernels() -> Iterator[set[str]]:
    """A context with deterministic kernels. It gives a set, which gets the names of the operations that had none."""
    operations: set[str] = set()
    with undo_context(_open_contexts.open, operations):
        yield operations


@contextmanager
def deterministic_attention() -> Iterator[None]:
    """Within ``deterministic_kernels``, go to the strict mode. CUDA's fused attention only warns in the other."""
    if torch.get_deterministic_debug_mode() != _WARN_MODE:
        yield
        return
    try:
        torch.set_deterministic_debug_mode(_STRICT_MODE)
        yield
    finally:
        torch.set_deterministic_debug_mode(_WARN_MODE)
