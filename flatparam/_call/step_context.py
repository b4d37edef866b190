"""What ``unroll`` tells the calls that its loss function makes, and the checks that those calls share with it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._selection.layout import Layout
from .._torch.autograd import after_this_pass, without_overrides
from .._torch.usage import UsedSpans


class _Check(NamedTuple):
    condition: Tensor
    message: Callable[[], str]


class DeferredChecks:
    """A loop's checks whose results are bool tensors. Reading one makes the host wait for a GPU, so all are read later.

    Call ``require`` within ``check_on_exit`` or ``check_after_backward``.

    Each device has a thread of its own in a backward pass, so the containers are changed by atomic operations alone.
    """

    def __init__(self) -> None:
        self._pending: list[_Check] = []
        self._open_contexts: set[object] = set()  # while there is one, ``raise_if_failed`` is already scheduled

    def require(self, condition: Tensor, message: Callable[[], str]) -> None:
        """Raise ``RuntimeError(message())`` unless the scalar ``condition`` holds: now on the CPU, and else later."""
        if not condition.is_cpu:
            self._pending.append(_Check(condition, message))
        elif not condition:
            raise RuntimeError(message())

    def raise_if_failed(self) -> None:
        """Raise for the first check that has failed. It waits for the device once, if there are any checks."""
        checks = self._pending.copy()
        if not checks:
            return
        device = checks[0].condition.device
        results = torch.stack([check.condition.to(device) for check in checks]).tolist()
        del self._pending[: len(checks)]
        for check, holds in zip(checks, results, strict=True):
            if not holds:
                raise RuntimeError(check.message())

    @contextmanager
    def check_on_exit(self) -> Iterator[None]:
        """A context that reads the checks when it ends. Backward passes inside it schedule no read of their own."""
        with self._open():
            yield
        self.raise_if_failed()

    def check_after_backward(self) -> AbstractContextManager[None]:
        """Return a context for a node's backward. The checks are read when the outermost backward pass ends."""
        if not self._open_contexts:
            after_this_pass(self.raise_if_failed)
        return self._open()

    @contextmanager
    def _open(self) -> Iterator[None]:
        token = object()
        try:
            self._open_contexts.add(token)
            yield
        finally:
            self._open_contexts.discard(token)


EDITS_WEIGHTS_IN_STEP = (
    "the loss or the model's forward pass edits a weight through .data, which an inner loop can neither keep nor "
    "differentiate. Compute with an edited copy, as in F.linear(x, self.weight.clamp(-1, 1)). To constrain the weights "
    "themselves, do that in the step of your own update rule."
)


@contextmanager
def refusing_data_assignment(weights: Collection[Tensor]) -> Iterator[None]:
    """A context for code in an inner loop. It raises if that assigns the ``.data`` of any of ``weights``."""
    with without_overrides():
        addresses = list(map(Tensor.data_ptr, weights))
    yield
    with without_overrides():
        if list(map(Tensor.data_ptr, weights)) != addresses:
            raise RuntimeError(EDITS_WEIGHTS_IN_STEP)


T = TypeVar("T")
# By topic, the values that the calls of one microstep started from, in order.
ReplayLog = dict[str, list[Any]]
Unpack = Callable[[Tensor], dict[str, Tensor]]


@dataclass
class StepContext:
    """One evaluation of the loss and its gradient in ``unroll``. Calls find it in the current ``Scope``."""

    # Whether the inner gradient will itself be differentiated.
    differentiable: bool
    # The loop's checks that recomputed values agree with the first ones.
    checks: DeferredChecks
    # With mode="recompute": what a replay needs to start its calls as they started the first time.
    replay_log: ReplayLog | None = None
    replaying: bool = False

    # True until the inner gradient has been taken. Later backward passes differentiate the step itself.
    is_inner_pass: bool = True
    # Until then, the vector that the loss was given.
    vector: Tensor | None = None
    # With a mask: replaces the usual unpacking of that vector, so that the weights which lie wholly outside the mask
    # get no inner gradient (``MaskShortcut``).
    unpack: Callable[[Layout, Unpack], dict[str, Tensor]] | None = None

    # The rest is what the loss has done, for the loop to check.
    half_precision: bool = False  # whether it has run a layer in half precision
    used_spans: UsedSpans = None  # the parts of the vector that it has used, if the objective asks for them
    ddp_check_hook: Callable[[object], None] | None = None  # if it has called a DDP wrapper: a hook for the results
    data_copies: list[Tensor] = field(default_factory=list)  # what it has got for ``weight.data``
    hooks: list[RemovableHandle] = field(default_factory=list)  # the gradient hooks that it has registered

    def remove_hooks(self, since: int = 0) -> None:
        """Remove those hooks. They are for the inner gradient, but the outer pass runs the same nodes again."""
        while len(self.hooks) > since:
            self.hooks.pop().remove()

    def record_or_replay(self, topic: str, value: T, copy: Callable[[T], T] = lambda value: value) -> T:
        """Return ``value``, and log a copy of it. In a replay, return that copy instead."""
        if self.replay_log is None or not self.is_inner_pass:
            return value
        entries = self.replay_log.setdefault(topic, [])
        if self.replaying:
            return entries.pop(0) if entries else value
        entries.append(copy(value))
        return value
