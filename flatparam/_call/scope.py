"""What flatparam has set up around the running code, and how to set it up again elsewhere.

Checkpoints and custom backward functions run later, and DataParallel replicas run in other threads. All need the
scope that their caller had.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from .._layers.unfused import HigherOrderMode
from .._torch import deferred, modes
from .._torch.transforms import traced
from .._undo import UndoStack, run_with_undo, undo_context
from .custom_backward import checked_backward, refuse_once_differentiable


@dataclass
class StepContext:
    """One step of ``unroll``."""

    differentiable: bool
    # True until the inner gradient is taken. Later backward passes differentiate the step itself.
    open: bool = True
    point: Any = None  # the vector that it starts from, while it is open
    half_precision: bool = False
    # For a step that will be replayed: by kind, what each of its calls started from.
    journal: dict[str, list[Any]] | None = None
    replaying: bool = False
    point_node: Any = None  # for such a step too: the node of ``point``
    checkpoint: Callable[..., Any] | None = None  # runs in place of torch's
    # With a mask: gives the names of a layout's tensors that it touches.
    touched: Callable[[Any], Collection[str]] | None = None
    forks: list[tuple[Any, Any]] | None = None  # for each call, ``point`` for those tensors and for the others

    def recall(self, kind: str, present: Callable[[], Any]) -> Any:
        """In a replay, what ``present()`` gave at this point the first time. Otherwise None."""
        if self.journal is None or not self.open:
            return None
        entries = self.journal.setdefault(kind, [])
        if self.replaying:
            return entries.pop(0) if entries else None
        entries.append(present())
        return None


class Scope(NamedTuple):
    higher_order: bool = False
    step: StepContext | None = None
    calls: tuple[Any, ...] = ()  # each a Call, outermost first
    # False in a custom backward, which may ask for the gradient of a whole weight.
    shortcuts: bool = True


_EMPTY = Scope()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scope = _EMPTY


_thread = _PerThread()
# The calls that have their tensors in a module now, in any thread. The keys are in the order of entry.
running: dict[Any, None] = {}


def current() -> Scope:
    return _EMPTY if is_dynamo_compiling() else _thread.scope


def enter(undo: UndoStack, scope: Scope) -> None:
    """Make ``scope`` the current one until ``undo`` is unwound."""
    if scope.higher_order and not modes.is_active(HigherOrderMode):  # each layer of modes costs every operation a call
        modes.enter(undo, HigherOrderMode())
    if not is_dynamo_compiling():
        _carry_into_backward()
        undo.set([(vars(_thread), "scope", scope)])


def within(scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
    def run(undo: UndoStack) -> Any:
        enter(undo, scope)
        return function(*args)

    return run_with_undo(run)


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
    with undo_context(enter, Scope(True, scope.step, scope.calls, scope.shortcuts)):
        yield


def _capture(function: Callable[..., Any], checkpointed: bool = True) -> Callable[..., Any]:
    """``function``, made to run with the weights and the scope that hold now."""
    scope = current()
    # A thread that a forward pass has started sees that call's weights, and none of its modes.
    foreign = [] if scope.calls else list(running)
    if scope == _EMPTY and not foreign:
        return function

    # model.eval() may well come before the backward pass.
    training = [entry for call in scope.calls for entry in call.training_modes] if checkpointed else []

    def resume(undo: UndoStack, args: Any, kwargs: Any) -> Any:
        undo.set(training)
        enter(undo, Scope(scope.higher_order, scope.step, (), checkpointed and scope.shortcuts))
        for call in foreign:
            call.install(undo)
        for call in scope.calls:
            call.enter(undo)
        return function(*args, **kwargs)

    return lambda *args, **kwargs: run_with_undo(resume, args, kwargs)


def _capture_backward(backward: Callable[..., Any], function: Any) -> Callable[..., Any] | None:
    """What is to run in place of the ``backward`` of a custom ``function``, if anything."""
    scope = current()
    if scope.calls and deferred.is_reentrant_checkpoint(function):
        raise RuntimeError(
            "the model uses reentrant checkpointing, which cannot send gradients to a supplied vector. "
            "Pass use_reentrant=False to torch.utils.checkpoint; for a Hugging Face model, call "
            "gradient_checkpointing_enable(gradient_checkpointing_kwargs={'use_reentrant': False})."
        )
    if scope.step and scope.step.differentiable and (name := deferred.transformed_once_differentiable(function)):
        return partial(refuse_once_differentiable, name)
    if function.__module__.startswith(("torch.", "flatparam.")):
        return None
    return partial(checked_backward, _capture(backward, checkpointed=False), function, scope)


def _own_checkpoint() -> Callable[..., Any] | None:
    step = current().step
    if step is None or (checkpoint := step.checkpoint) is None or traced() or not torch.is_grad_enabled():
        return None

    def run(undo: UndoStack, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        undo.set([(vars(step), "forks", None)])  # its later runs could not make them
        return checkpoint(function, _capture(function), args, kwargs)

    return lambda function, args, kwargs: run_with_undo(run, function, args, kwargs)


@cache
def _carry_into_backward() -> None:
    deferred.carry_into_checkpoints(lambda: bool(current().calls), _capture)
    deferred.replace_checkpoints(_own_checkpoint)
    deferred.carry_into_functions(lambda: current() != _EMPTY, _capture_backward)
