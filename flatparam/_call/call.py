"""What flatparam has set up around the running code, and how to set it up again later.

``functional_call`` puts the module's own weights back when the forward pass returns. But a checkpointed function and a
custom Function's ``backward`` run after that, and would silently compute with the wrong weights. So when one is made,
``bind_to_scope`` notes the current ``Scope``, and in the backward pass it runs that code inside the same calls again,
each through ``functional_call``. Backward hooks are not bound: ``read_guard.py`` refuses one that reads a weight.

One run of a module with given tensors.

Notice model code that reads the module's own weights where it should have had those of a call.

In a forward pass, that is a weight taken from a closure or a saved reference. In a backward pass, it is a hook that
reads ``self.weight``: hooks are not run inside their call again.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._ops.handlers import InterceptMode, WeightHandler
from .._ops.higher_order import HigherOrderMode
from .._ops.norms import refuse_sync_batch_norm
from .._torch import patches
from .._torch.autograd import (
    function_of,
    is_reentrant_checkpoint,
    is_users_function,
    metadata_of,
    next_node_number,
    running_node_number,
    transformed_once_differentiable,
)
from .._torch.modes import enter_mode, in_autograd_function, is_mode_active
from .._torch.modules import recurrent_weights, without_cached_weights
from .._torch.transforms import in_vmap_or_forward_mode, tensors_in, under_transform, version
from .._torch.types import Context, PyTree, TorchFunction
from .._undo import UndoStack, run_with_undo, undo_context
from .buffers import copy_buffers, note_adapted, warn_if_adapted, write_back
from .custom_functions import GuardedBackward, refuse_once_differentiable
from .slots import ModuleLock, Slots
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


_EMPTY_SCOPE = Scope()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scope = _EMPTY_SCOPE


_thread = _ThreadState()
# The calls that have their tensors in a module now, in any thread, in the order of entry. It is an ordered set.
running_calls: dict[RunningCall, None] = {}


def current_scope() -> Scope:
    return _EMPTY_SCOPE if is_dynamo_compiling() else _thread.scope


def enter_scope(undo: UndoStack, scope: Scope) -> None:
    """Make ``scope`` this thread's current one until ``undo`` is unwound."""
    if scope.higher_order and not is_mode_active(HigherOrderMode):  # each further mode slows every operation
        enter_mode(undo, HigherOrderMode())
    if is_dynamo_compiling():
        return
    if _thread.scope == _EMPTY_SCOPE and scope != _EMPTY_SCOPE:
        patches.wrap_checkpoint_recomputation(bind_to_scope)
        patches.keep_checkpoint_activations(_is_call_under_transform)
        patches.observe_functions_in_thread(undo, _bind_custom_backward)
    undo.set([(vars(_thread), "scope", scope)])


def run_in_scope(scope: Scope, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    def run(undo: UndoStack) -> T:
        enter_scope(undo, scope)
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
    outer = current_scope()
    with undo_context(enter_scope, Scope(True, outer.step_context, outer.calls, outer.allow_sliced_gradients)):
        yield
    if not is_dynamo_compiling():
        patches.check_checkpoint_patches()


def bind_to_scope(function: TorchFunction, *, is_recomputation: bool = True) -> TorchFunction:
    """Return ``function``, made to run with the weights, the backward rules and the scope that hold now.

    A recomputation also gets the layers' train or eval modes back, since ``model.eval()`` may well come before it.
    """
    scope = current_scope()
    # A thread that a forward pass has started has no scope, but sees the weights of that thread's calls.
    calls = scope.calls or tuple(running_calls)
    if scope == _EMPTY_SCOPE and not calls:
        return with_present_rules(function)
    training_modes = [(call.slots, call.training_modes()) for call in scope.calls] if is_recomputation else []

    def resume(undo: UndoStack, run: Callable[[], T]) -> T:
        for slots, flags in training_modes:
            slots.set_training_modes(undo, flags)
        sliced = scope.allow_sliced_gradients and is_recomputation
        enter_scope(undo, Scope(scope.higher_order, scope.step_context, (), sliced))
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
    return bool(current_scope().calls) and under_transform()


def _bind_custom_backward(node: Context) -> None:
    """Have the custom Function of ``node`` run its ``backward`` in the current scope, and guard its result."""
    scope = current_scope()
    if scope == _EMPTY_SCOPE:
        return
    function = function_of(node)
    if scope.calls and is_reentrant_checkpoint(function):
        raise RuntimeError(
            "the model uses reentrant checkpointing, which can neither send gradients to a flat model's vector nor "
            "follow a backward rule. Pass use_reentrant=False to torch.utils.checkpoint; for a Hugging Face model, "
            "call activation_checkpointing_enable(activation_checkpointing_kwargs={'use_reentrant': False})."
        )
    if scope.step_context is not None and scope.step_context.differentiable:
        name = transformed_once_differentiable(function)
        if name is not None:
            patches.wrap_backward(node, lambda _: partial(refuse_once_differentiable, name))
            return
    if is_users_function(function):
        patches.wrap_backward(node, partial(_guard, node, scope))


def _guard(node: Context, scope: Scope, backward: TorchFunction) -> TorchFunction:
    def weights() -> list[Tensor]:
        return [weight for call in scope.calls for weight in call.representative_weights()]

    return GuardedBackward(node, bind_to_scope(backward, is_recomputation=False), weights, scope.step_context)


class Call:
    """The tensors of one run. They are in the module while it runs, and again whenever its backward pass needs them.

    Args:
        key: Identifies the model, and is the same for its DataParallel replicas.
        paths: The name of the weight that goes into each slot.
        weights: The weights by name.
        vector: What the weights were cut from, or None if they are the model's own.
    """

    def __init__(
        self,
        key: object,
        slots: Slots,
        lock: ModuleLock,
        paths: Mapping[str, str],
        weights: dict[str, Tensor],
        vector: Tensor | None,
    ) -> None:
        self.key = key
        self.slots = slots
        self._lock = lock
        self.paths = dict(paths)
        self.weights = weights
        self.vector = vector
        self.step_context = current_scope().step_context

        # By slot path: what else goes into the module, which is buffers and computed weights.
        self.other_tensors = {path: slots.read(path) for path in slots.computed}
        self.copies_buffers = False  # whether it works on copies of all the module's buffers
        self._given_buffers: MutableMapping[str, Tensor] = {}
        # The layers for which the run changed such a copy, and so not the module's own buffer.
        self.layers_with_changed_buffers: set[nn.Module] = set()
        self._training_modes: dict[str, bool] | None = None
        self.handlers: dict[str, WeightHandler] = {}  # by name: who computes the layers that use a weight

    def use_buffers(
        self,
        buffers: MutableMapping[str, Tensor] | None,
        *,
        copies_buffers: bool,
        constants: Collection[str],
        inputs: PyTree,
    ) -> None:
        """Run with the caller's ``buffers`` and update them.

        With ``copies_buffers``, the module's own stay as they are. The ``constants`` are never written, so get no copy.
        """
        self.copies_buffers = copies_buffers
        self._given_buffers = start = {} if buffers is None else buffers
        if buffers and not is_dynamo_compiling() and torch.is_grad_enabled() and self.representative_weights():
            warn_if_adapted(self.slots, buffers)
        if not copies_buffers:
            self.other_tensors.update(start)
            return
        if buffers and self.step_context is not None:
            start = self.step_context.record_or_replay("buffers", start, _cloned)
        self.other_tensors.update(copy_buffers(self.slots, start, constants, (self.vector, inputs)))

    def representative_weights(self) -> list[Tensor]:
        """Return one weight that requires grad for each distinct ``grad_fn``, and each weight that is a leaf."""
        return list({w.grad_fn or id(w): w for w in self.weights.values() if w.requires_grad}.values())

    def training_modes(self) -> dict[str, bool]:
        """Return the layers' train or eval modes, as they were when this was first asked."""
        if self._training_modes is None:
            self._training_modes = self.slots.training_modes()
        return self._training_modes

    def run(self, forward: Callable[[], PyTree]) -> PyTree:
        """Run the forward pass with this call's tensors, and update the caller's buffers."""
        first_number = 0 if is_dynamo_compiling() else next_node_number()
        output = run_with_undo(self.with_tensors, lambda: run_with_undo(self._forward, forward))
        if not is_dynamo_compiling():
            numbers = range(first_number, next_node_number())
            if numbers and self.vector is not None:
                note_nodes(self.key, numbers, [next(iter(self.weights.values())), *tensors_in(output)])
            patches.check_checkpoint_patches()
        if self._given_buffers and not (self.step_context is not None and self.step_context.replaying):
            write_back(self._given_buffers, self.other_tensors)
            if self.step_context is not None and self.step_context.differentiable:
                note_adapted(self.slots, self._given_buffers)
        return output

    def _forward(self, undo: UndoStack, forward: Callable[[], T]) -> T:
        self.enter_scope(undo)
        if self.copies_buffers and not is_dynamo_compiling():
            undo.callback(partial(self._note_changed_buffers, self._buffer_versions()))
        output = forward()
        # The run may have put new tensors into these slots.
        self.other_tensors = {path: self.slots.read(path) for path in self.other_tensors}
        for path in self.slots.computed:
            if path in self.other_tensors:
                self.other_tensors[path] = self.other_tensors[path].detach()
        return output

    def _buffer_versions(self) -> list[tuple[int, int]]:
        buffers = [self.slots.read(path) for path, _ in self.slots.buffers]
        return [(id(buffer), 0 if buffer is None else version(buffer)) for buffer in buffers]

    def _note_changed_buffers(self, versions_before: list[tuple[int, int]]) -> None:
        for (_, layer), before, after in zip(self.slots.buffers, versions_before, self._buffer_versions(), strict=True):
            if before != after:
                self.layers_with_changed_buffers.add(layer)

    def with_tensors(self, undo: UndoStack, function: Callable[[], T]) -> T:
        """Return ``function()``, run while the module holds this call's tensors."""
        if not is_dynamo_compiling() and self is latest(self.key, self.slots.module):
            return function()  # they are there already: the model takes a gradient inside its own forward pass
        return self.slots.functional_call(undo, self._prepare_module(undo), function)

    def enter(self, undo: UndoStack) -> None:
        """Put the tensors into the module until ``undo`` is unwound.

        This is for ReparamModule's context managers alone: a ``with`` block is no function for ``functional_call``.
        """
        undo.set([(*self.slots.places[path], tensor) for path, tensor in self._prepare_module(undo).items()])
        self.enter_scope(undo)

    def _prepare_module(self, undo: UndoStack) -> dict[str, Tensor]:
        """Lock the module, set what lies outside its slots, and return the tensor for each slot."""
        if not is_dynamo_compiling():
            self._lock.acquire(undo)
            if self not in running_calls:
                undo.callback(partial(running_calls.pop, self, None))
                running_calls[self] = None
        tensors = {path: self.weights[name] for path, name in self.paths.items()} | self.other_tensors
        assignments = []
        for path, layer in self.slots.recurrent:
            assignments += recurrent_weights(layer, path, tensors)
        if self.vector is not None:
            assignments += without_cached_weights(self.slots.layers.values())
        undo.set(assignments)
        return tensors

    def enter_scope(self, undo: UndoStack) -> None:
        """Add this call to the thread's scope, and switch its handlers on, until ``undo`` is unwound."""
        outer = current_scope()
        higher_order = outer.higher_order or self._needs_higher_order()
        if higher_order and self.slots.sync_batch_norms:
            refuse_sync_batch_norm(self.slots.sync_batch_norms)
        sliced = outer.allow_sliced_gradients
        enter_scope(undo, Scope(higher_order, outer.step_context, (*outer.calls, self), sliced))
        handlers = [handler for handler in self.handlers.values() if sliced or not handler.is_shortcut]
        if handlers:
            enter_mode(undo, InterceptMode(handlers))

    def _needs_higher_order(self) -> bool:
        return under_transform() or in_vmap_or_forward_mode()


def latest(key: object, module: nn.Module) -> RunningCall | None:
    """Return the call whose tensors are in ``module`` now, whichever thread made it."""
    calls = [call for call in list(running_calls) if call.key is key and call.slots.module is module]
    return calls[-1] if calls else None


def _cloned(buffers: MutableMapping[str, Tensor]) -> MutableMapping[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items()}


class _CallNodes(NamedTuple):
    key: object  # the model's
    numbers: range  # of the graph nodes that a call with a supplied vector made


class _Token:
    """Lives for as long as some of a call's graph does."""


# Threads and the collector change it at any time. A plain dict can be copied atomically, and a weak one cannot.
_calls_with_graphs: dict[weakref.ref[_Token], _CallNodes] = {}


def note_nodes(key: object, numbers: range, tensors: list[Tensor]) -> None:
    """Remember that a call of the model ``key`` made these nodes, until the graphs of all ``tensors`` have gone."""
    token = _Token()
    nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    for node in nodes:
        metadata_of(node)[token] = None
    _calls_with_graphs[weakref.ref(token, _calls_with_graphs.pop)] = _CallNodes(key, numbers)


def bypasses_call(key: object) -> bool:
    """Whether reading the own weights of the model ``key`` now would make a call's result or gradient wrong.

    They have the wrong values if a vector was supplied, and inside a custom Function they get no gradient.
    """
    for call in reversed(current_scope().calls):
        if call.key is key:
            return call.vector is not None or (in_autograd_function() and bool(call.representative_weights()))
    number = running_node_number()
    if number is None:
        return False
    return any(nodes.key is key and number in nodes.numbers for nodes in list(_calls_with_graphs.values()))
