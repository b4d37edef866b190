"""Checks whose answers lie on a GPU. Reading one makes the host wait for the GPU, so they are read together, later."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from .._torch.engine import after_this_pass
from .._undo import UndoStack, undo_context


class DeferredChecks:
    """The checks of one loop that have not been read yet. Call ``require`` within one of the two contexts."""

    def __init__(self) -> None:
        self._conditions: dict[str, Tensor] = {}  # by error message
        self._has_reader = False  # whether an open context will see to it that they are read

    def require(self, condition: Tensor, message: str) -> None:
        """Raise ``RuntimeError(message)`` unless the scalar ``condition`` holds: now on the CPU, else in ``read``."""
        if condition.is_cpu:
            if not condition:
                raise RuntimeError(message)
            return
        earlier = self._conditions.get(message)
        self._conditions[message] = condition if earlier is None else earlier & condition.to(earlier.device)

    def read(self) -> None:
        """Raise for the first check that has failed. It waits for the device once, if there are any checks."""
        pending = self._conditions
        if not pending:
            return
        device = next(iter(pending.values())).device
        answers = torch.stack([condition.to(device) for condition in pending.values()]).tolist()
        self._conditions = {}
        for message, holds in zip(pending, answers, strict=True):
            if not holds:
                raise RuntimeError(message)

    @contextmanager
    def reading_at_end(self) -> Iterator[None]:
        """A context that reads the checks when it ends. Backward passes within it do not."""
        with undo_context(self._note_reader):
            yield
        self.read()

    def reading_after_pass(self) -> AbstractContextManager[None]:
        """Return a context for a node's backward. The checks are read when the outermost backward pass ends."""
        if not self._has_reader:
            after_this_pass(self.read)
        return undo_context(self._note_reader)

    def _note_reader(self, undo: UndoStack) -> None:
        undo.set([(vars(self), "_has_reader", True)])
