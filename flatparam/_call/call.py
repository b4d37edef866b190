"""One run of a module with given tensors."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._layers.intercept import InterceptMode, WeightHandler
from .._layers.norms import refuse_sync_batch_norm
from .._torch import modes, patches
from .._torch.computed_weights import recurrent_weights
from .._torch.engine import next_node_number
from .._torch.parametrize import without_cached_weights
from .._torch.transforms import in_vmap_or_forward_mode, tensors_in, under_transform, version
from .._torch.types import PyTree
from .._undo import UndoStack, run_with_undo
from . import read_guard, scope
from .buffers import copy_buffers, note_adapted, warn_if_adapted, write_back
from .lock import ModuleLock
from .slots import Slots

T = TypeVar("T")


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
        self.step_context = scope.current().step_context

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
                read_guard.note_nodes(self.key, numbers, [next(iter(self.weights.values())), *tensors_in(output)])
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
            if self not in scope.running:
                undo.callback(partial(scope.running.pop, self, None))
                scope.running[self] = None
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
        outer = scope.current()
        higher_order = outer.higher_order or self._needs_higher_order()
        if higher_order and self.slots.sync_batch_norms:
            refuse_sync_batch_norm(self.slots.sync_batch_norms)
        sliced = outer.allow_sliced_gradients
        scope.enter(undo, scope.Scope(higher_order, outer.step_context, (*outer.calls, self), sliced))
        handlers = [handler for handler in self.handlers.values() if sliced or not handler.is_shortcut]
        if handlers:
            modes.enter(undo, InterceptMode(handlers))

    def _needs_higher_order(self) -> bool:
        return under_transform() or in_vmap_or_forward_mode()


def latest(key: object, module: nn.Module) -> scope.RunningCall | None:
    """Return the call whose tensors are in ``module`` now, whichever thread made it."""
    calls = [call for call in list(scope.running) if call.key is key and call.slots.module is module]
    return calls[-1] if calls else None


def _cloned(buffers: MutableMapping[str, Tensor]) -> MutableMapping[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items()}
