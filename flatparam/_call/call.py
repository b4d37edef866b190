"""One run of a module with given tensors, now and again in the backward pass.

``functional_call`` puts the module's own weights back when the forward pass returns. But a checkpointed function and a
custom Function's ``backward`` run after that, and would silently compute with the wrong weights. So each thread has a
``Scope``, which lists its running calls. When such a function is made, ``bind_to_scope`` notes that scope, and later
runs the function inside the same calls, each through ``functional_call`` again.

Backward hooks are not bound in that way. ``bypasses_call`` notices one that reads a weight, so that it can be refused.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from .._changes import Assignment, temporarily
from .._ops.higher_order import HigherOrderMode
from .._ops.norms import refuse_sync_batch_norm
from .._ops.statistics import StatisticsMode
from .._torch import patches
from .._torch.autograd import (
    function_behind,
    is_reentrant_checkpoint,
    is_users_function,
    metadata_of,
    next_node_number,
    running_node_number,
)
from .._torch.compiler import allow_nodes
from .._torch.modes import (
    FunctionMode,
    active_mode,
    in_autograd_function,
    in_function_with_or_without_grad,
    mode_on_top,
)
from .._torch.modules import join, recurrent_weights, without_cached_weights
from .._torch.transforms import in_vmap_or_forward_mode, storage_of, under_transform, version
from .._torch.trees import tensors_in
from .._torch.types import Context, PyTree, TorchFunction
from .buffers import copy_buffers, have_history, note_adapted, refuse_gradient_if_adapted, write_back
from .carried_buffers import CarriedBuffers, carried_buffers
from .custom_functions import GuardedBackward, guard_transformed
from .reachable import reachable_layers
from .second_order import SecondOrderMode, note_hook
from .slots import ModuleLock, Slots
from .step_context import StepContext
from .switches import with_present_rules

T = TypeVar("T")

# ``reachable_layers`` looks at about so many objects in the time that ``functional_call`` takes to swap one tensor.
_OBJECTS_PER_SWAP = 4


class Call:
    """The tensors of one run. They are in the module while it runs, and again whenever its backward pass needs them.

    Args:
        key: Identifies the model, and is the same for its DataParallel replicas.
        paths: The name of the weight that goes into each slot.
        weights: The weights by name.
        vector: The supplied vector that the weights were cut from, or None in a run with the model's own weights.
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
        # By slot path: what else goes into the module. That is buffers, the weights that a hook such as weight_norm's
        # computes, and None in the place of a split's leaves.
        self.other_tensors: dict[str, Any] = {path: slots.read(path) for path in slots.computed}
        self.copies_buffers = False  # whether it works on copies of all the module's buffers
        self._given_buffers: MutableMapping[str, Tensor] = {}
        self._carried: CarriedBuffers | None = None  # if they are a loop's to carry
        self._statistics_mode: StatisticsMode | None = None  # if their running statistics have a gradient
        # The layers for which the run changed such a copy, and so not the module's own buffer.
        self.layers_with_changed_buffers: set[nn.Module] = set()
        self._training_modes: dict[str, bool] | None = None
        self.make_guard: Callable[[], FunctionMode] | None = None  # for a mode that is on while the module runs
        # Whether a checkpoint's recomputation may swap in only the weights that its function can reach. That is safe
        # only if the other layers hold WeightViews, which raise if they are used after all.
        self.may_skip_unreachable = False
        self._all_are_in_module = False  # whether the module holds all of this call's tensors right now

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
        if buffers and not is_dynamo_compiling() and torch.is_grad_enabled():
            refuse_gradient_if_adapted(self.slots, buffers, self.representative_weights)
        if not copies_buffers:
            self.other_tensors.update(start)
            return
        if buffers and (carried := carried_buffers()) is not None and carried.takes(buffers):
            self._carried = carried
            start = carried.up_to_date(dict(buffers))
        elif buffers and self.step_context is not None:
            start = self.step_context.record_or_replay("buffers", start, _cloned)
        self.other_tensors.update(copy_buffers(self.slots, start, constants, (self.vector, inputs)))
        if self._carried is not None or (buffers and have_history(start)):
            self._statistics_mode = StatisticsMode([self.other_tensors[path] for path in start])

    def representative_weights(self) -> list[Tensor]:
        """Return one weight that requires grad for each distinct ``grad_fn``, and each that has no ``grad_fn``."""
        return list({w.grad_fn or id(w): w for w in self.weights.values() if w.requires_grad}.values())

    def training_modes(self) -> dict[str, bool]:
        """Return the layers' train or eval modes, as they were when this was first asked."""
        if self._training_modes is None:
            self._training_modes = self.slots.training_modes()
        return self._training_modes

    def run(self, forward: Callable[[], PyTree]) -> PyTree:
        """Run the forward pass with this call's tensors, and update the caller's buffers."""
        first_number = 0 if is_dynamo_compiling() else next_node_number()
        output = self.with_tensors(partial(self._forward, forward))
        if not is_dynamo_compiling():
            numbers = range(first_number, next_node_number())
            if numbers and self.vector is not None:
                _note_nodes(self.key, numbers, [next(iter(self.weights.values())), *tensors_in(output)])
            patches.check_checkpoint_patches()
        if self._given_buffers:
            self._update_given_buffers()
        return output

    def _update_given_buffers(self) -> None:
        buffers, step = self._given_buffers, self.step_context
        if self._carried is not None:
            layers = self.layers_with_changed_buffers
            written = {path for path, layer in self.slots.buffers if layer in layers} if layers else ()
            self._carried.update(buffers, self.other_tensors, written)
        elif step is None or not step.replaying:
            write_back(buffers, self.other_tensors)
            if step is not None and step.differentiable and self._statistics_mode is None:
                note_adapted(self.slots, buffers)

    def _forward(self, forward: Callable[[], T]) -> T:
        watches_buffers = self.copies_buffers and self.slots.buffers and not is_dynamo_compiling()
        versions = self._buffer_versions() if watches_buffers else []
        try:
            with self.in_scope():
                output = forward()
        finally:
            if watches_buffers:
                self._note_changed_buffers(versions)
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

    def with_tensors(self, function: Callable[[], T], paths: Iterable[str] | None = None) -> T:
        """Return ``function()``, run while the module holds this call's tensors: of its weights, all or ``paths``."""
        if not is_dynamo_compiling() and self._all_are_in_module and self is latest_call(self.key, self.slots.module):
            return function()  # they are there already: the model takes a gradient inside its own forward pass
        tensors = self._tensors(paths)
        with self._occupying_module(tensors, has_all=paths is None):
            return self.slots.functional_call(tensors, function)

    def paths_for(self, function: TorchFunction, arguments: object) -> list[str] | None:
        """Return the paths of the weights that ``function`` can use with these ``arguments``, or None for all."""
        if not self.may_skip_unreachable:
            return None
        layers = reachable_layers([function, arguments], limit=_OBJECTS_PER_SWAP * len(self.paths))
        if layers is None:
            self.may_skip_unreachable = False  # the model's other blocks would most likely take as long
            return None
        path_of = self.slots.path_of
        paths = [join(path_of[layer], key) for layer in layers if layer in path_of for key in layer._parameters]
        return [path for path in paths if path in self.paths] or None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """A context in which the module holds this call's tensors.

        This is for ReparamModule's context managers alone: a ``with`` block is no function for ``functional_call``.
        """
        tensors = self._tensors(None)
        assignments = [(*self.slots.places[path], tensor) for path, tensor in tensors.items()]
        with self._occupying_module(tensors, has_all=True), temporarily(assignments), self.in_scope():
            yield

    def _tensors(self, paths: Iterable[str] | None) -> dict[str, Tensor]:
        """Return the tensor for each slot, by path."""
        names = self.paths if paths is None else {path: self.paths[path] for path in paths}
        weights = self.weights
        return {path: weights[name] for path, name in names.items()} | self.other_tensors

    @contextmanager
    def _occupying_module(self, tensors: Mapping[str, Tensor], *, has_all: bool) -> Iterator[None]:
        """A context that locks the module, counts this call as running, and sets what lies outside the slots."""
        with self._lock.held(), temporarily(self._assignments_outside_slots(tensors)):
            if is_dynamo_compiling():
                yield
                return
            token = object()
            had_all = self._all_are_in_module

            def leave() -> None:
                _running.pop(token, None)
                self._all_are_in_module = had_all

            try:
                try:
                    _running[token] = self
                    self._all_are_in_module = has_all
                    yield
                finally:
                    leave()
            except BaseException:  # as in ``temporarily``
                leave()
                raise

    def _assignments_outside_slots(self, tensors: Mapping[str, Tensor]) -> list[Assignment]:
        assignments = []
        for path, layer in self.slots.recurrent:
            assignments += recurrent_weights(layer, path, tensors)
        if self.vector is not None:
            assignments += without_cached_weights(self.slots.layers.values())
        return assignments

    @contextmanager
    def in_scope(self) -> Iterator[None]:
        """A context that adds this call to the thread's scope, and switches its modes on."""
        outer = current_scope()
        higher_order = outer.higher_order or self._needs_higher_order()
        if higher_order and self.slots.sync_batch_norms:
            refuse_sync_batch_norm(self.slots.sync_batch_norms)
        with Scope(higher_order, outer.step_context, (*outer.calls, self)).entered():
            if self.make_guard is None and self._statistics_mode is None:
                yield
                return
            with ExitStack() as stack:
                if self._statistics_mode is not None:
                    stack.enter_context(mode_on_top(self._statistics_mode))
                if self.make_guard is not None:
                    stack.enter_context(mode_on_top(self.make_guard()))
                yield

    def _needs_higher_order(self) -> bool:
        return under_transform() or in_vmap_or_forward_mode()


def _cloned(buffers: MutableMapping[str, Tensor]) -> MutableMapping[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items()}


# The calls that have their tensors in a module now, in any thread, in the order of entry. A call that has been entered
# twice is here twice, under two tokens.
_running: dict[object, Call] = {}


def running_calls() -> list[Call]:
    return list(_running.values())


def latest_call(key: object, module: nn.Module) -> Call | None:
    """Return the call whose tensors are in ``module`` now, whichever thread made it."""
    calls = [call for call in running_calls() if call.key is key and call.slots.module is module]
    return calls[-1] if calls else None


class Scope(NamedTuple):
    """What flatparam has set up around the code that a thread is running."""

    higher_order: bool = False  # layers run in twice-differentiable form
    step_context: StepContext | None = None  # inside unroll
    calls: tuple[Call, ...] = ()  # outermost first

    @contextmanager
    def entered(self) -> Iterator[None]:
        """A context in which this is the thread's current scope."""
        with ExitStack() as stack:
            if is_dynamo_compiling():
                if self.higher_order:
                    allow_nodes()
                    stack.enter_context(mode_on_top(HigherOrderMode()))
                yield
                return
            if self.higher_order and active_mode(SecondOrderMode) is None:  # each further mode slows every operation
                stack.enter_context(mode_on_top(SecondOrderMode(_current_step, _is_weight)))
            outer = _thread.scope
            if outer == _EMPTY_SCOPE and self != _EMPTY_SCOPE:
                patches.wrap_checkpoint_recomputation(bind_to_scope)
                patches.keep_checkpoint_activations(_is_call_under_transform)
                stack.enter_context(patches.observing_functions(_bind_custom_backward))
            try:
                try:
                    _thread.scope = self
                    yield
                finally:
                    _thread.scope = outer
            except BaseException:  # as in ``temporarily``
                _thread.scope = outer
                raise


_EMPTY_SCOPE = Scope()


class _ThisThread(threading.local):
    scope = _EMPTY_SCOPE


_thread = _ThisThread()


def current_scope() -> Scope:
    return _EMPTY_SCOPE if is_dynamo_compiling() else _thread.scope


def _current_step() -> StepContext | None:
    return _thread.scope.step_context


def _is_weight(tensor: Tensor) -> bool:
    """Whether ``tensor`` lies in the running step's vector, or in a weight of a call with a supplied vector."""
    _, step_context, calls = _thread.scope
    weights = [weight for call in calls if call.vector is not None for weight in call.weights.values()]
    if step_context is not None and step_context.vector is not None:
        weights.append(step_context.vector)
    storage = storage_of(tensor)
    return storage is not None and any(storage is storage_of(weight) for weight in weights)


def note_node_hook(hook: TorchFunction, handle: RemovableHandle) -> None:
    """Tell the running step, if there is one, of a hook that has been put on a graph node."""
    if (step_context := _current_step()) is not None:
        note_hook(step_context, hook, handle)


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
    with Scope(True, outer.step_context, outer.calls).entered():
        yield
    if not is_dynamo_compiling():
        patches.check_checkpoint_patches()


# Code that runs later, in the backward pass.


def bind_to_scope(function: TorchFunction, *, is_recomputation: bool = True) -> TorchFunction:
    """Return ``function``, made to run with the weights, the backward rules and the scope that hold now.

    A recomputation also gets the layers' train or eval modes back, since ``model.eval()`` may well come before it.
    """
    scope = current_scope()
    # A thread that a forward pass has started has no scope, but sees the weights of that thread's calls.
    calls = scope.calls or tuple(dict.fromkeys(running_calls()))
    if scope == _EMPTY_SCOPE and not calls:
        return with_present_rules(function)
    training_modes = [(call.slots, call.training_modes()) for call in scope.calls] if is_recomputation else []

    def resume(*args: object, **kwargs: object) -> object:
        with ExitStack() as stack:
            for slots, modes in training_modes:
                stack.enter_context(slots.in_training_modes(modes))
            stack.enter_context(Scope(scope.higher_order, scope.step_context).entered())
            for call in scope.calls:
                stack.enter_context(call.in_scope())
            run = partial(function, *args, **kwargs)
            for call in reversed(calls):
                paths = call.paths_for(function, (args, kwargs)) if is_recomputation and scope.calls else None
                run = partial(call.with_tensors, run, paths)
            return run()

    return with_present_rules(resume)


def _is_call_under_transform() -> bool:
    return bool(current_scope().calls) and under_transform()


def _bind_custom_backward(node: Context) -> None:
    """Have the custom Function of ``node`` run its ``backward`` in the current scope, and guard its result."""
    scope = current_scope()
    if scope == _EMPTY_SCOPE:
        return
    function = node._forward_cls
    if scope.calls and is_reentrant_checkpoint(function):
        raise RuntimeError(
            "the model uses reentrant checkpointing, which can neither send gradients to a flat model's vector nor "
            "follow a backward rule. Pass use_reentrant=False to torch.utils.checkpoint; for a Hugging Face model, "
            "call activation_checkpointing_enable(activation_checkpointing_kwargs={'use_reentrant': False})."
        )
    if (original := function_behind(function)) is not None:
        if scope.step_context is not None and scope.step_context.differentiable and is_users_function(original):
            patches.wrap_backward(node, partial(guard_transformed, weakref.proxy(node), original))
    elif is_users_function(function):
        patches.wrap_backward(node, partial(_guard, node, scope))


def _guard(node: Context, scope: Scope, backward: TorchFunction) -> TorchFunction:
    def weights() -> list[Tensor]:
        return [weight for call in scope.calls for weight in call.representative_weights()]

    mode = active_mode(SecondOrderMode)
    if mode is not None and not in_function_with_or_without_grad():  # two Functions may have no operation between them
        mode.forward_tracker.first_number = None
    bound = bind_to_scope(backward, is_recomputation=False)
    return GuardedBackward(node, bound, weights, scope.step_context, None if mode is None else mode.forward_tracker)


# Code that reads the module's own weights where it should have had those of a call.


class _CallNodes(NamedTuple):
    key: object  # the model's
    numbers: range  # of the graph nodes that a call with a supplied vector made


class _Token:
    """Lives for as long as some of a call's graph does."""


# Threads and the collector change it at any time. A plain dict can be copied atomically, and a weak one cannot.
_calls_with_graphs: dict[weakref.ref[_Token], _CallNodes] = {}


def _note_nodes(key: object, numbers: range, tensors: list[Tensor]) -> None:
    """Remember that a call of the model ``key`` made these nodes, until the graphs of all ``tensors`` have gone."""
    token = _Token()
    nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    for node in nodes:
        metadata_of(node)[token] = None
    _calls_with_graphs[weakref.ref(token, _calls_with_graphs.pop)] = _CallNodes(key, numbers)


def bypasses_call(key: object) -> bool:
    """Whether reading the own weights of the model ``key`` now would make a call's result or gradient wrong.

    In a forward pass, such a weight comes from a closure or a saved reference. It has the wrong values if a vector was
    supplied, and inside a custom Function it gets no gradient. In a backward pass, it is a hook that reads the weight.
    """
    for call in reversed(current_scope().calls):
        if call.key is key:
            return call.vector is not None or (in_autograd_function() and bool(call.representative_weights()))
    number = running_node_number()
    if number is None:
        return False
    return any(nodes.key is key and number in nodes.numbers for nodes in list(_calls_with_graphs.values()))
