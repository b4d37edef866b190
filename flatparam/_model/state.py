"""Everything that a FlatModule knows, and how it runs."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._call import scope
from .._call.caches import emptied, memos_of
from .._call.call import Call, CallHook, latest
from .._call.ddp_check import check_synchronised, watch_ddp
from .._call.lock import ModuleLock
from .._call.slots import Slots
from .._layers.intercept import WeightHandler
from .._messages import describe
from .._slices.layout import layout_of
from .._stored.names import stored
from .._torch.ddp import keep_hidden_parameters_from_ddp
from .._torch.modes import autocast_is_half
from .._torch.modules import attribute_at, place_of
from .._torch.transforms import beyond_reverse_mode, never_compiled, set_compiler, traced, transformed, version
from .._undo import UndoStack, assign, run_to_completion, run_with_undo
from .duplicates import watch_optimizers
from .gather import gather
from .module_index import ModuleIndex, hand_back, lend_attributes
from .pickling import FORMAT, as_plain_data, from_plain_data
from .specs import WeightSpec, WeightSpecs
from .split import VectorSplit
from .storage import VectorStorage


class CallRequest(NamedTuple):
    """What a caller has to say. It cannot go in ``forward``'s arguments, which DataParallel cuts up."""

    vector: Tensor | None = None  # None: the model's own weights
    pure: bool = False
    buffers: MutableMapping[str, Tensor] | None = None
    method: str | None = None


@stored("Core")
class FlatState:
    """``children`` and ``registry`` are the FlatModule's own. Holding them, and not it, makes no cycle."""

    storage: VectorStorage
    index: ModuleIndex
    # Set in a DataParallel replica: the scope of the thread that made it.
    replica_scope: scope.Scope | None = None
    # Set from unpickling until the module is whole: gives the stored state.
    _unopened: Callable[[], Mapping[str, Any]] | None = None

    def __init__(self, children: dict[str, Any], registry: dict[str, Any], hooks: Sequence[CallHook] = ()) -> None:
        self.children, self.registry, self.hooks = children, registry, list(hooks)
        self.lock = ModuleLock()
        # A request waits as "pending" until the FlatModule is called, and is "claimed" from then until it runs.
        self.requests: dict[str, Any] = {"pending": None, "claimed": None, "broadcast": None}

    @property
    def module(self) -> nn.Module:
        return self.children["module"]

    def take_over(self, parameters: Mapping[str, Tensor]) -> None:
        layout = layout_of(self.module, parameters)
        specs = WeightSpecs(layout, {name: WeightSpec.of(parameter) for name, parameter in parameters.items()})
        storage = self.storage = VectorStorage(self.registry, layout, specs, parameters)
        try:
            storage.link(nn.Parameter(gather(parameters, layout, specs.dtype)))
            self._move_in()
        except BaseException:
            run_to_completion(partial(hand_back, storage, self.module))
            raise

    def _move_in(self) -> None:
        keep_hidden_parameters_from_ddp()
        watch_ddp(self)
        watch_optimizers()
        self.index = ModuleIndex(self.storage, self.module)

    def hand_back(self) -> None:
        self.storage.set_split(None)
        self.index.caches.take_back()
        for hook in list(self.hooks):
            self.remove_hook(hook)
        run_to_completion(partial(hand_back, self.storage, self.module))

    def check_usable(self, action: str, *, split: bool = True) -> None:
        if self.storage.released:
            raise RuntimeError(
                f"cannot {action}: unflatten() has handed this module back. Use it, or flatten it again."
            )
        if not split and self.storage.split is not None:
            raise RuntimeError(
                f"{action} works on flat_param.grad, and this model is split, so its leaves get the gradients. "
                "Train the leaves with an ordinary optimizer, or call net.merge() first."
            )

    def check_vector(self, vector: object, argument: str = "vector", *, any_dtype: bool = False) -> None:
        own = self.storage.vector
        if not isinstance(vector, Tensor):
            raise TypeError(f"{argument} must be a tensor, got {describe(vector)}. net.layout.pack(...) makes one.")
        if vector.shape != own.shape:
            fix = "For a batch of vectors, use torch.vmap." if vector.dim() > 1 else "See net.layout.shapes."
            raise ValueError(f"{argument} must have shape {tuple(own.shape)}, got {tuple(vector.shape)}. {fix}")
        if vector.dtype != own.dtype and not (any_dtype and (vector.is_floating_point() or vector.is_complex())):
            raise TypeError(
                f"{argument} is {vector.dtype} but the model is {own.dtype}. Convert one of them: "
                f"{argument}.to({own.dtype}) or net.to({vector.dtype})."
            )
        if vector.device != own.device and self.replica_scope is None:
            raise ValueError(
                f"{argument} is on {vector.device} but the model is on {own.device}. Move one of them: "
                f"{argument}.to('{own.device}') or net.to('{vector.device}')."
            )

    def settle(self, undo: UndoStack) -> None:
        """Keep other threads out until ``undo`` is unwound, and bring the module up to date."""
        self.lock.acquire(undo)
        if self.storage.released or traced() or self.replica_scope or self.running():
            return
        self.index.check(self.module)
        registered = None if self.requests["broadcast"] else self.registry["flat_param"]
        if type(registered) is nn.Parameter and registered is not self.storage.vector:
            self.check_vector(registered, "flat_param")  # some loaders write to the registry themselves
            self.storage.link(registered, private=False)
        self.storage.sync()

    def running(self) -> Call | None:
        """The call whose tensors are in the module now."""
        return None if is_dynamo_compiling() else latest(self.storage.key, self.module)

    def vector(self) -> Tensor:
        """The model's own weights, as a function of whatever trains."""
        storage, split = self.storage, self.storage.split
        self.sync()
        if split is None:
            return storage.vector if self.requests["broadcast"] else self.registry["flat_param"]
        return split.assemble(self.registry) if traced() or self._assembles(split) else storage.whole()

    def sync(self) -> None:
        if not is_dynamo_compiling():
            if self.replica_scope is None:
                self.storage.sync()
        elif self.storage.behind:
            torch.compiler.disable(self.storage.sync)()

    def _assembles(self, split: VectorSplit) -> bool:
        return transformed() or beyond_reverse_mode() or split.is_substituted(self.registry)

    def run_locked(self, function: Callable[..., Any], *args: Any) -> None:
        def run(undo: UndoStack) -> None:
            self.lock.acquire(undo)
            function(*args)

        run_with_undo(run)

    def claim(self, undo: UndoStack) -> None:
        """Keep a pending request for this call of the FlatModule. A hook that calls it again gets the own weights."""
        self.lock.acquire(undo)
        requests = self.requests
        if requests["pending"] is not None or requests["claimed"] is not None:
            undo.set([(requests, "claimed", requests["pending"]), (requests, "pending", None)])

    def run(self, default: CallRequest, owner: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run ``owner`` with the weights that a caller has asked for, or else as ``default`` says."""
        if is_dynamo_compiling():
            if self.hooks:  # the compiler would drop the rules
                return torch.compiler.disable(self.run)(default, owner, args, kwargs)
            return run_with_undo(self._run, default, owner, args, kwargs, None)
        # After a graph break the compiler would take on each function below by itself, and so skip half the set-up.
        compiler = set_compiler(None)
        try:
            return run_with_undo(self._run, default, owner, args, kwargs, compiler)
        finally:
            set_compiler(compiler)

    run = never_compiled(run, nor_callees=False)

    def _run(
        self, undo: UndoStack, default: CallRequest, owner: nn.Module, args: Any, kwargs: Any, compiler: Any
    ) -> Any:
        self.lock.acquire(undo)
        request = self.requests["claimed"] or self.requests["pending"]
        if request is None:
            request = default
        else:
            undo.set([(self.requests, "claimed", None), (self.requests, "pending", None)])  # not for nested calls
            if self.replica_scope is not None:  # DataParallel has put copies of its tensors on this device
                buffers = request.buffers and {name: self.module.get_buffer(name) for name in request.buffers}
                request = request._replace(vector=self.registry["flat_param"], buffers=buffers)
        call = self.bind(undo, request, (args, kwargs))

        if (method := request.method or default.method) is not None:
            function = attribute_at(owner, method)
        else:
            function = owner if owner is self.module else partial(nn.Module.__call__, owner)

        def forward() -> Any:
            if compiler is None or self.hooks or call.handlers:
                return function(*args, **kwargs)
            try:
                set_compiler(compiler)
                return function(*args, **kwargs)
            finally:
                set_compiler(None)

        if is_dynamo_compiling():
            return call.run(forward)
        own = call.vector is None and not traced()
        vector = self.storage.vector if call.vector is None else call.vector
        before = version(vector)
        try:
            output = call.run(partial(self.index.keeping_edits, call, forward) if own else forward)
        except RuntimeError as error:
            if version(vector) != before and "modified inplace" in str(error):
                raise RuntimeError(_WROTE) from error
            raise
        if request.vector is not None and version(vector) != before:
            raise RuntimeError(_WROTE)
        if own:
            assign([(*call.slots.places[path], call.others[path]) for path in call.slots.computed])
        return output

    def bind(self, undo: UndoStack, request: CallRequest, inputs: Any) -> Call:
        """A call that is ready to enter, for as long as ``undo`` last."""
        self.check_usable("run")
        self.lock.acquire(undo)
        storage, index, constants = self.storage, self.index, self.constants()
        tracked = not is_dynamo_compiling() and self.replica_scope is None and not self.running()
        if tracked:
            index.check(self.module)
        if self.replica_scope is None:
            check_synchronised(self)
        else:
            scope.enter(undo, self.replica_scope)
        vector = request.vector
        handlers: dict[str, WeightHandler] = {}
        if vector is None or storage.behind:  # a supplied one may be the model's own
            self.sync()
        if vector is None:
            split, registered = storage.split, self.registry["flat_param"]
            if split is not None and not self._assembles(split):
                weights, handlers = split.weights(storage.vector, storage.specs)
            else:
                own = registered if split is None else split.assemble(self.registry)
                weights = storage.specs.weights(own)
                # Such a stand-in counts as a supplied vector.
                vector = own if (split.is_substituted(self.registry) if split else own is not storage.vector) else None
        else:
            weights = self._supplied(vector)
        lend_attributes(storage, weights)
        slots = Slots(self.module) if is_dynamo_compiling() or self.replica_scope else index.slots
        for path in index.paths if self.replica_scope else ():
            slots.include(path)
        call = Call(storage.key, slots, self.lock, index.paths, weights, vector)
        call.handlers = handlers
        if tracked:
            recording = torch.is_grad_enabled() and (storage.vector if vector is None else vector).requires_grad
            index.caches.track(undo, vector, call.restored, recording)
        elif vector is not None:
            undo.set(emptied(memos_of(slots.layers.values()) if self.replica_scope else index.caches.memos))
        call.use_buffers(request.buffers, pure=request.pure, constants=constants, inputs=inputs)
        hooks = self.hooks
        if call.step is not None:
            call.step.half_precision |= autocast_is_half(storage.vector) or storage.specs.has_halves
            if recalled := call.step.recall("overlays", lambda: (list(hooks), {n: slots.read(n) for n in constants})):
                hooks, call.recalled = recalled
        for hook in hooks:
            hook.bind(call)
        return call

    def _supplied(self, vector: Tensor) -> dict[str, Tensor]:
        """Under a mask, the tensors that it touches get their own node, so the inner gradient can skip the rest."""
        specs, step = self.storage.specs, scope.current().step
        if step is None or step.touched is None or step.forks is None or vector is not step.point or self.hooks:
            return specs.weights(vector)
        step.forks.append((vector.view_as(vector), vector.view_as(vector)))
        touched, others = map(specs.weights, step.forks[-1])
        return others | {name: touched[name] for name in step.touched(self.storage.layout)}

    def constants(self) -> list[str]:
        return [name for hook in self.hooks for name in hook.constants]

    def remove_hook(self, hook: CallHook) -> None:
        if hook in self.hooks:
            self.hooks.remove(hook)
            for name in hook.constants:
                delattr(*place_of(self.module, name))

    def replica(self, undo: UndoStack, children: dict[str, Any], registry: dict[str, Any]) -> "FlatState":
        self.check_usable("run")
        if self.storage.slices:
            raise RuntimeError(
                "DataParallel cannot run a model that was flattened after fp.split. Use DistributedDataParallel, or "
                "flatten first and call net.split(...)."
            )
        self.lock.acquire(undo)  # a request that is still there is this thread's
        if not (self.replica_scope or self.running()):
            self.index.check(self.module)
        flat_state = FlatState(children, registry, self.hooks)
        flat_state.storage, flat_state.index, flat_state.requests["pending"] = (
            self.storage,
            self.index,
            self.requests["pending"],
        )
        flat_state.replica_scope = scope.current()._replace(calls=())
        return flat_state

    def __getstate__(self) -> dict[str, Any]:
        run_with_undo(self.opened().settle)
        parts = {"children": self.children, "registry": self.registry, "overlays": self.hooks}
        return {"format": FORMAT, "weights": as_plain_data(self.storage), "released": self.storage.released, **parts}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise ValueError(f"the model has format {state['format']}, newer than {FORMAT}. Upgrade flatparam.")
        self._unopened = lambda: state

    @classmethod
    def waiting_for(cls, state: Callable[[], Mapping[str, Any]]) -> "FlatState":
        flat_state = object.__new__(cls)
        flat_state._unopened = state
        return flat_state

    def opened(self) -> "FlatState":
        if self._unopened is not None:
            state, self._unopened = self._unopened(), None
            FlatState.__init__(self, state["children"], state["registry"], state["overlays"])
            self.storage = from_plain_data(state["weights"], None if state["released"] else self.module, self.registry)
            if not state["released"]:
                self._move_in()
        return self


_WROTE = (
    "the model's forward pass wrote into its weights, and so into the vector. Make that operation out of place, or "
    "do it after the optimizer's step; for an embedding, drop max_norm."
)
