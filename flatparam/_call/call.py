"""One run of a module with given tensors."""

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._layers.intercept import InterceptMode, WeightHandler
from .._layers.norms import refuse_synchronised
from .._torch import modes
from .._torch.computed_weights import recurrent_weights
from .._torch.engine import next_node_number, running_node_number
from .._torch.transforms import beyond_reverse_mode, transformed, version
from .._undo import Assignment, UndoStack, run_with_undo
from . import scope
from .buffers import note_adapted, starting_values, warn_of_adapted, working_copies, write_back
from .lock import ModuleLock
from .slots import Slots

# For the latest calls with a supplied vector: the model's key, and the numbers of the graph nodes that they made.
_made_nodes: deque[tuple[object, range]] = deque(maxlen=4096)


class CallHook(Protocol):
    """Something that changes every call of a model until it is removed."""

    # Overlays are bound in order of stage.
    priority: int
    # The buffers that it registered in the module. No call writes to them.
    constants: list[str]

    def bind(self, call: "Call") -> None: ...


class Call:
    """The tensors of one run. They are in the module while it runs, and again whenever its backward pass needs them.

    ``key`` stands for the model and its replicas. ``paths`` gives the name of the weight for each slot, and
    ``vector`` is None if the ``weights`` are the model's own.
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
        self.key, self.slots, self.vector = key, slots, vector
        self._lock, self._paths = lock, dict(paths)
        self.step = scope.current().step
        # By parameter name: the weights as supplied, and as the layers are to get them.
        self.weights = weights
        self.replaced: dict[str, Tensor] = {}
        self.handlers: dict[str, WeightHandler] = {}
        # By slot path: everything else to put into the module, buffers above all.
        self.others: dict[str, Any] = {path: slots.read(path) for path in slots.computed}
        self.recalled: dict[str, Tensor] = {}  # in a replay: the constants of overlays, which may have gone since
        self.entries: list[Callable[[], Assignment]] = []
        self.finishers: list[Callable[[Any], Any]] = []
        self.pure = False
        self._buffers: MutableMapping[str, Tensor] = {}
        # The layers with a buffer that the run has changed, and that the model will not see changed.
        self.restored: set[nn.Module] = set()

    def use_buffers(
        self, buffers: MutableMapping[str, Tensor] | None, *, pure: bool, constants: Sequence[str], inputs: Any
    ) -> None:
        """Run with the caller's ``buffers`` and update them. A ``pure`` call leaves all the model's own alone."""
        self.pure, self._buffers = pure, {} if buffers is None else buffers
        if buffers and not is_dynamo_compiling() and torch.is_grad_enabled() and self.sources():
            warn_of_adapted(self.slots, buffers)
        if pure:
            given = starting_values(self._buffers, self.step)
            self.others.update(working_copies(self.slots, given, set(constants), (self.vector, inputs)))
        else:
            self.others.update(self._buffers)

    def lookup(self, path: str) -> Any:
        """The tensor at ``path``, as this call sees it."""
        if path in self.others:
            return self.others[path]
        return self.recalled[path] if path in self.recalled else self.slots.read(path)

    def weight(self, name: str, paths: Sequence[str]) -> Tensor:
        """The weight ``name``, ready to be replaced. If it is frozen, and so not in the vector, at ``paths``."""
        if name not in self.weights:
            for path in paths:
                self.slots.include(path)
                self._paths[path] = name
            self.weights[name] = self.slots.read(paths[0])
        return self.weights[name]

    @cached_property
    def training_modes(self) -> list[Assignment]:
        return [(vars(layer), "training", layer.training) for layer in self.slots.module.modules()]

    def runs(self, layer: nn.Module) -> bool:
        return any(layer is own for own in self.slots.layers.values())

    def sources(self) -> list[Tensor]:
        """One weight for each graph node that the weights come from."""
        return list({w.grad_fn or id(w): w for w in self.weights.values() if w.requires_grad}.values())

    def run(self, function: Callable[[], Any]) -> Any:
        output = run_with_undo(self._run, function)
        if self._buffers and not (self.step and self.step.replaying):
            write_back(self._buffers, self.others)
            if self.step and self.step.differentiable:
                note_adapted(self.slots, self._buffers)
        for finish in self.finishers:
            output = finish(output)
        return output

    def _run(self, undo: UndoStack, function: Callable[[], Any]) -> Any:
        self.enter(undo)
        if not is_dynamo_compiling():
            undo.callback(partial(self._note_run, next_node_number(), self._buffer_states()))
        output = function()
        self.others = {path: self.slots.read(path) for path in self.others}
        self.others.update({path: self.others[path].detach() for path in self.slots.computed})
        return output

    def _buffer_states(self) -> list[tuple[int, int]]:
        buffers = [self.slots.read(path) for path, _ in self.slots.buffers] if self.pure else []
        return [(id(buffer), 0 if buffer is None else version(buffer)) for buffer in buffers]

    def _note_run(self, first_node: int, buffers: list[tuple[int, int]]) -> None:
        if self.vector is not None and next_node_number() > first_node:
            _made_nodes.append((self.key, range(first_node, next_node_number())))
        states = zip(self.slots.buffers, buffers, self._buffer_states(), strict=False)
        self.restored.update(layer for (_, layer), before, after in states if before != after)

    def enter(self, undo: UndoStack) -> None:
        """Put the tensors into the module, and switch this call's modes on, until ``undo`` is unwound."""
        self.install(undo)
        outer = scope.current()
        higher_order = outer.higher_order or transformed() or beyond_reverse_mode()
        if higher_order and self.slots.synchronised:
            refuse_synchronised(self.slots.synchronised)
        scope.enter(undo, scope.Scope(higher_order, outer.step, (*outer.calls, self), outer.shortcuts))
        if handlers := [handler for handler in self.handlers.values() if outer.shortcuts or not handler.is_shortcut]:
            modes.enter(undo, InterceptMode(handlers))

    def install(self, undo: UndoStack) -> None:
        if not is_dynamo_compiling():
            if self is latest(self.key, self.slots.module):
                return  # the model differentiates inside its own forward pass
            self._lock.acquire(undo)
            if self not in scope.running:
                undo.callback(partial(scope.running.pop, self, None))
                scope.running[self] = None
        weights, places = self.weights | self.replaced, self.slots.places
        tensors = {path: weights[name] for path, name in self._paths.items()} | self.others
        entries = [(*places[path], tensor) for path, tensor in tensors.items()]
        for path, layer in self.slots.recurrent:
            entries += recurrent_weights(layer, path, tensors)
        undo.set(entries + [entry() for entry in self.entries])


def latest(key: object, module: nn.Module) -> Call | None:
    """The call whose tensors are in this module now, whichever thread made it."""
    calls = [call for call in list(scope.running) if call.key is key and call.slots.module is module]
    return calls[-1] if calls else None


def bypasses_call(key: object) -> bool:
    """Whether reading the stored weights of the model ``key`` now, forward or backward, would falsify a call.

    They have the wrong values if a vector was supplied, and inside a custom Function their gradient goes unguarded.
    """
    for call in reversed(scope.current().calls):
        if call.key is key:
            return call.vector is not None or (modes.in_autograd_function() and bool(call.sources()))
    node = running_node_number()
    return node is not None and any(owner is key and node in nodes for owner, nodes in list(_made_nodes))
