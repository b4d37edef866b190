"""What flatparam has set up around the running code, and how to set it up again later.

``functional_call`` puts the module's own weights back when the forward pass returns. But a checkpointed function and a
custom Function's ``backward`` run after that, and would silently compute with the wrong weights. So when one is made,
``bind_to_scope`` notes the current ``Scope``, and in the backward pass it runs that code inside the same calls again,
each through ``functional_call``. Backward hooks are not bound: ``read_guard.py`` refuses one that reads a weight.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._layers.unfused import HigherOrderMode
from .._torch import functions, modes, patches
from .._torch.transforms import under_transform
from .._torch.types import Context, TorchFunction
from .._undo import UndoStack, run_with_undo, undo_context
from .custom_backward import GuardedBackward, refuse_once_differentiable
from .slots import Slots
from .step_context import StepContext
from .switches import with_present_rules

P = ParamSpec("P")
T = TypeVar("T")


class RunningCall(Protocol):
    """The part of ``Call`` that a scope needs. ``call.py`` documents it, and imports this file."""

    key: object
    slots: Slots
    vector: Tensor | None
    copies_buffers: bool

    def representative_weights(self) -> list[Tensor]: ...

    def training_modes(self) -> dict[str, bool]: ...

    def with_tensors(self, undo: UndoStack, function: Callable[[], T]) -> T: ...

    def enter_scope(self, undo: UndoStack) -> None: ...


class Scope(NamedTuple):
    higher_order: bool = False  # layers run in twice-differentiable form
    step_context: StepContext | None = None  # inside unroll
    calls: tuple[RunningCall, ...] = ()  # outermost first
    # Whether a split weight's layers may skip the gradient of its other entries. It is False inside a custom
    # backward, which may call autograd.grad on the whole weight.
    allow_sliced_gradients: bool = True


_EMPTY = Scope()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scope = _EMPTY


_thread = _ThreadState()
# The calls that have their tensors in a module now, in any thread, in the order of entry. It is an ordered set.
running: dict[RunningCall, None] = {}


def current() -> Scope:
    return _EMPTY if is_dynamo_compiling() else _thread.scope


def enter(undo: UndoStack, scope: Scope) -> None:
    """Make ``scope`` this thread's current one until ``undo`` is unwound."""
    if scope.higher_order and not modes.is_active(HigherOrderMode):  # each further mode slows every operation
        modes.enter(undo, HigherOrderMode())
    if is_dynamo_compiling():
        return
    if _thread.scope == _EMPTY and scope != _EMPTY:
        patches.wrap_checkpoint_recomputation(bind_to_scope)
        patches.keep_checkpoint_activations(_is_call_under_transform)
        patches.observe_functions_in_thread(undo, _bind_custom_backward)
    undo.set([(vars(_thread), "scope", scope)])


def run_in(scope: Scope, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    def run(undo: UndoStack) -> T:
        enter(undo, scope)
        return function(*args, **kwargs)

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
    outer = current()
    with undo_context(enter, Scope(True, outer.step_context, outer.calls, outer.allow_sliced_gradients)):
        yield
    if not is_dynamo_compiling():
        patches.check_checkpoint_patches()


def bind_to_scope(function: TorchFunction, *, is_recomputation: bool = True) -> TorchFunction:
    """Return ``function``, made to run with the weights, the backward rules and the scope that hold now.

    A recomputation also gets the layers' train or eval modes back, since ``model.eval()`` may well come before it.
    """
    scope = current()
    # A thread that a forward pass has started has no scope, but sees the weights of that thread's calls.
    calls = scope.calls or tuple(running)
    if scope == _EMPTY and not calls:
        return with_present_rules(function)
    training_modes = [(call.slots, call.training_modes()) for call in scope.calls] if is_recomputation else []

    def resume(undo: UndoStack, run: Callable[[], T]) -> T:
        for slots, flags in training_modes:
            slots.set_training_modes(undo, flags)
        sliced = scope.allow_sliced_gradients and is_recomputation
        enter(undo, Scope(scope.higher_order, scope.step_context, (), sliced))
        for call in scope.calls:
            call.enter_scope(undo)
        return _with_tensors_of(calls, run)

    return with_present_rules(lambda *args, **kwargs: run_with_undo(resume, partial(function, *args, **kwargs)))


def _with_tensors_of(calls: Sequence[RunningCall], function: Callable[[], T]) -> T:
    if not calls:
        return function()
    # Each call has its own undo stack, so that it has left the module before the call around it does.
    return run_with_undo(calls[0].with_tensors, partial(_with_tensors_of, calls[1:], function))


def _is_call_under_transform() -> bool:
    return bool(current().calls) and under_transform()


def _bind_custom_backward(node: Context) -> None:
    """Have the custom Function of ``node`` run its ``backward`` in the current scope, and guard its result."""
    scope = current()
    if scope == _EMPTY:
        return
    function = functions.function_of(node)
    if scope.calls and functions.is_reentrant_checkpoint(function):
        raise RuntimeError(
            "the model uses reentrant checkpointing, which can neither send gradients to a flat model's vector nor "
            "follow a backward rule. Pass use_reentrant=False to torch.utils.checkpoint; for a Hugging Face model, "
            "call activation_checkpointing_enable(activation_checkpointing_kwargs={'use_reentrant': False})."
        )
    if scope.step_context is not None and scope.step_context.differentiable:
        name = functions.transformed_once_differentiable(function)
        if name is not None:
            patches.wrap_backward(node, lambda _: partial(refuse_once_differentiable, name))
            return
    if functions.is_users_function(function):
        patches.wrap_backward(node, partial(_guard, node, scope))


def _guard(node: Context, scope: Scope, backward: TorchFunction) -> TorchFunction:
    def weights() -> list[Tensor]:
        return [weight for call in scope.calls for weight in call.representative_weights()]

    return GuardedBackward(node, bind_to_scope(backward, is_recomputation=False), weights, scope.step_context)
