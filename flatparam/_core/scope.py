"""What flatparam has set up around the running code, and how to set it up again elsewhere.

Checkpoint recomputation runs later, and DataParallel replicas run in other threads. Both need the scope that
their caller had.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._torch.checkpoint import carry_into_checkpoints
from .._torch.modes import ensure
from .._torch.unfused import Unfused


class Call(Protocol):
    """A call in progress."""

    module: nn.Module
    pure: bool

    def resume(self, function: Callable[[], Any]) -> Any:
        """Run ``function`` with this call's weights in place."""


@dataclass
class InnerStep:
    """One step of ``unroll``."""

    # True until the inner gradient is taken. Later backward passes differentiate the step itself.
    open: bool = True
    # For a step that will be replayed: the ``buffers=`` that each of its calls started from.
    journal: list[dict[str, Tensor]] | None = None
    replaying: bool = False


class Scope(NamedTuple):
    higher_order: bool = False
    step: InnerStep | None = None
    calls: tuple[Call, ...] = ()


_EMPTY = Scope()


class _PerThread(threading.local):
    scope = _EMPTY


_thread = _PerThread()


def current() -> Scope:
    return _EMPTY if is_dynamo_compiling() else _thread.scope


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    """Make ``scope`` the current one."""
    outer = current()
    with ensure(Unfused) if scope.higher_order else nullcontext():
        try:
            _set(scope)
            yield
        finally:
            _set(outer)


def _set(scope: Scope) -> None:
    if not is_dynamo_compiling():
        _thread.scope = scope


@contextmanager
def higher_order() -> Iterator[None]:
    """A context in which attention, RNNs, norm layers and weight norm have correct second derivatives.

    Put it around the forward pass of a hand-written second-order loop. ``unroll`` and ``implicit`` apply it
    themselves, and so does ``call`` under forward mode or a ``torch.func`` transform. It holds for this thread and
    the DataParallel replicas that it starts, and changes no backend flag.

    >>> net = fp.flatten(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0))
    >>> with fp.higher_order():
    ...     loss = net(torch.randn(5, 1, 8)).sin().sum()
    >>> (grad,) = torch.autograd.grad(loss, net.flat_param, create_graph=True)
    >>> grad.square().sum().backward()
    """
    scope = current()
    with entered(Scope(True, scope.step, scope.calls)):
        yield


def _capture(function: Callable[..., Any]) -> Callable[..., Any]:
    scope = current()
    if scope == _EMPTY:
        return function

    def in_scope(*args: Any, **kwargs: Any) -> Any:
        run = partial(function, *args, **kwargs)
        for call in reversed(scope.calls):
            run = partial(call.resume, run)
        with entered(Scope(scope.higher_order, scope.step)):
            return run()

    return in_scope


carry_into_checkpoints(lambda: bool(current().calls), _capture)
