"""The state behind a FlatModule, and the path from ``net(x)`` or ``fp.call`` to a ``Call``.

A FlatModule keeps all of this in one attribute, so that its own attribute names stay free for subclasses.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._backward.attachments import (
    ATTACHMENTS,
    BackwardRule,
    CallWithRules,
    attachments_of,
    make_attachments,
    rule_buffer_paths,
)
from .._backward.forward_override import attach, detach, make_call_with_rules
from .._call.caches import named_caches, with_empty_dicts
from .._call.call import Call, Scope, current_scope, latest_call
from .._call.ddp import check_known_to_ddp, watch_ddp
from .._call.slots import ModuleLock, Slots
from .._changes import Attributes, assign, run_to_completion, temporarily
from .._errors import describe, raise_with_explanation
from .._selection.layout import layout_of
from .._selection.regions import selection_checksum
from .._split import history
from .._stored.names import stored
from .._torch import patches
from .._torch.compiler import never_compiled, set_compiler
from .._torch.distributed import ignore_hidden_parameters
from .._torch.modes import autocast_is_half
from .._torch.modules import ParameterSlots, attribute_at, place_of
from .._torch.transforms import compiling_or_transformed, in_vmap_or_forward_mode, under_transform, version
from .._torch.types import Args, Kwargs, PyTree, TorchFunction
from .index import ModuleIndex, copy_user_attributes, restore_plain_module
from .pickling import FORMAT, PickledState, as_plain_data, from_plain_data
from .specs import WeightSpec, WeightSpecs
from .vector import Vector, gather
from .vector_split import VectorSplit


class CallRequest(NamedTuple):
    """How to run the model once. It cannot go in ``forward``'s arguments, which DataParallel cuts up."""

    vector: Tensor | None = None  # None: the model's own weights
    copies_buffers: bool = False  # to leave the module's own alone, as fp.call does
    buffers: MutableMapping[str, Tensor] | None = None
    method: str | None = None


class _Requests:
    """Where a ``CallRequest`` waits on its way through a wrapper and the FlatModule's hooks to ``Runner.run``."""

    def __init__(self) -> None:
        self.pending: CallRequest | None = None  # until the FlatModule is called
        self.claimed: CallRequest | None = None  # from then until it runs
        self.broadcasting = False  # whether its tensors are registered as the model's, for DataParallel

    def holding(self, *, pending: CallRequest | None, claimed: CallRequest | None) -> AbstractContextManager[None]:
        return temporarily([(Attributes(self), "pending", pending), (Attributes(self), "claimed", claimed)])

    def claiming(self) -> AbstractContextManager[None]:
        """Return a context that reserves a pending request, so that a call which a hook makes does not take it."""
        if self.pending is None and self.claimed is None:
            return nullcontext()
        return self.holding(pending=None, claimed=self.pending)


@stored("Core")  # the name that pickles know this class by
class Runner:
    """The vector (``storage``), and where its weights are in the wrapped module (``index``).

    Args:
        children: The FlatModule's dict of submodules. Holding the FlatModule itself would make a reference cycle.
        registry: The FlatModule's dict of parameters, which has ``flat_param`` or the parameters of a split.
        call_hooks: The hooks that were added through the FlatModule, and so end with ``unflatten``.
    """

    storage: Vector
    index: ModuleIndex
    # Set in a DataParallel replica: the scope of the thread that made it.
    replica_scope: Scope | None = None
    # Set from ``__setstate__`` until ``finish_unpickling``: returns the pickled state.
    _get_pickled: Callable[[], PickledState] | None = None

    def __init__(
        self, children: dict[str, Any], registry: dict[str, Any], call_hooks: Sequence[BackwardRule] = ()
    ) -> None:
        self.children = children
        self.registry = registry
        self.call_hooks = list(call_hooks)
        self.lock = ModuleLock()
        self.requests = _Requests()

    @property
    def module(self) -> nn.Module:
        return self.children["module"]

    # Flattening and unflattening.

    def take_over(self, parameters: Mapping[str, Tensor]) -> None:
        """Move these ``parameters`` of the module into a new vector. An error leaves the module an ordinary one."""
        layout = layout_of(self.module, parameters)
        specs = WeightSpecs(layout, {name: WeightSpec.of(parameter) for name, parameter in parameters.items()})
        self.storage = Vector(cast(ParameterSlots, self.registry), layout, specs, parameters)
        try:
            self.storage.link(nn.Parameter(gather(parameters, layout, specs.dtype)))
            self._index_module()
        except BaseException:
            run_to_completion(partial(restore_plain_module, self.storage, self.module))
            raise

    def _index_module(self) -> None:
        patches.hook_ddp_construction(ignore_hidden_parameters)
        watch_ddp(self)
        self.index = ModuleIndex(self.storage, self.module)

    def unflatten(self) -> None:
        self.set_split(None)
        self.index.caches.revert_supplied()
        run_to_completion(partial(detach, self.module, self.call_hooks))
        self.call_hooks = []
        run_to_completion(partial(restore_plain_module, self.storage, self.module))

    # Splitting.

    def set_split(self, split: VectorSplit | None) -> None:
        """Replace the present split, and keep what a later delta needs of it."""
        old = self.storage.split
        for name, regions in ({} if old is None else old.regions_by_name()).items():
            history.remember(*place_of(self.module, name), self.storage.layout.shapes[name], regions)
        if split is not None:
            history.watch_buffers(self.module)
        self.storage.set_split(split)

    def selection_checksum(self) -> int:
        split = self.storage.split
        return 0 if split is None else selection_checksum([], split.regions_by_name())

    # Checks.

    def check_usable(self, action: str, *, allow_split: bool = True) -> None:
        """Raise if the model has been unflattened or, unless that is allowed, is split."""
        if self.storage.released:
            raise RuntimeError(
                f"cannot {action}: unflatten() has handed this module back. Use it, or flatten it again."
            )
        if not allow_split and self.storage.split is not None:
            raise RuntimeError(
                f"{action} works on flat_param.grad, and this model is split, so its leaves get the gradients. "
                "Train the leaves with an ordinary optimizer, or call net.merge() first."
            )

    def check_vector(self, vector: object, argument: str = "vector", *, any_dtype: bool = False) -> None:
        own = self.storage.vector
        if not isinstance(vector, Tensor):
            fix = "Pass its .vector." if hasattr(vector, "vector") else "net.layout.pack(...) makes one."
            raise TypeError(f"{argument} must be a tensor, got {describe(vector)}. {fix}")
        if vector.shape != (self.storage.layout.numel,):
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

    # The model's own weights.

    @contextmanager
    def synced(self) -> Iterator[None]:
        """A context that keeps other threads out, and begins by bringing the module up to date."""
        with self.lock.held():
            if not (self.storage.released or compiling_or_transformed() or self.replica_scope or self.running()):
                self.index.check(self.module)
                registered = None if self.requests.broadcasting else self.registry["flat_param"]
                if type(registered) is nn.Parameter and registered is not self.storage.vector:
                    self.check_vector(registered, "flat_param")  # some loaders write to the registry themselves
                    self.storage.link(registered, exclusively_owned=False)
                self.storage.sync()
            yield

    def running(self) -> Call | None:
        """Return the call whose tensors are in the module now, if there is one."""
        return None if is_dynamo_compiling() else latest_call(self.storage.key, self.module)

    def vector(self) -> Tensor:
        """Return the model's own weights, as a function of whatever trains."""
        storage = self.storage
        split = storage.split
        self.sync()
        if split is None:
            return storage.vector if self.requests.broadcasting else self.registry["flat_param"]
        if compiling_or_transformed() or self._must_assemble(split):
            return split.assemble(self.registry)
        return storage.attached_vector()

    def sync(self) -> None:
        """Sync the storage. Compiled code breaks its graph for that, so it does so only when it must."""
        if not is_dynamo_compiling():
            if self.replica_scope is None:
                self.storage.sync()
        elif self.storage.needs_sync:
            torch.compiler.disable(self.storage.sync)()

    def _must_assemble(self, split: VectorSplit) -> bool:
        """Return whether the leaves may hold values, batches or tangents that the vector's memory lacks."""
        return under_transform() or in_vmap_or_forward_mode() or split.is_substituted(self.registry)

    # Running.

    def run(self, default: CallRequest, runnable: nn.Module, args: Args, kwargs: Kwargs) -> PyTree:
        """Run ``runnable`` as ``fp.call`` has requested, or else as ``default`` says."""
        if is_dynamo_compiling():
            if self._has_rules():  # the compiler would drop the backward rules
                return torch.compiler.disable(self.run)(default, runnable, args, kwargs)
            return self._run(default, runnable, args, kwargs, None)
        self.check_usable("run")
        # After a graph break the compiler would take on each function below by itself, and so skip half the set-up.
        # So it is switched off here, and on again for the model's own code.
        compiler = set_compiler(None)
        try:
            return self._run(default, runnable, args, kwargs, compiler)
        finally:
            set_compiler(compiler)

    run = never_compiled(run, including_callees=False)

    def _run(self, default: CallRequest, runnable: nn.Module, args: Args, kwargs: Kwargs, compiler: object) -> PyTree:
        with self.lock.held():
            request = self._waiting_request() or default
            function = partial(self._function_to_run(runnable, request.method or default.method), *args, **kwargs)
            # The request is not for the calls that the model makes of itself.
            with self.requests.holding(pending=None, claimed=None), self.new_call(request, (args, kwargs)) as call:
                if is_dynamo_compiling():
                    return call.run(function)
                return self._run_eagerly(call, partial(self._forward, call, function, compiler), request)

    def _forward(self, call: Call, function: Callable[[], PyTree], compiler: object) -> PyTree:
        if (call_with_rules := self.make_call_with_rules()) is not None:
            return call_with_rules.run(function)
        if compiler is None or call.handlers:
            return function()
        try:
            set_compiler(compiler)
            return function()
        finally:
            set_compiler(None)

    def _waiting_request(self) -> CallRequest | None:
        request = self.requests.claimed or self.requests.pending
        if request is None or self.replica_scope is None:
            return request
        # DataParallel has put copies of the request's tensors on this replica's device.
        buffers = {path: self.module.get_buffer(path) for path in request.buffers or ()}
        return request._replace(vector=self.registry["flat_param"], buffers=buffers)

    def _function_to_run(self, runnable: nn.Module, method: str | None) -> TorchFunction:
        if method is not None:
            return attribute_at(runnable, method)
        if runnable is self.module:
            return runnable
        return partial(nn.Module.__call__, runnable)  # a ReparamModule with its own forward, whose __call__ leads here

    def _run_eagerly(self, call: Call, forward: Callable[[], PyTree], request: CallRequest) -> PyTree:
        """Run ``call``, and look at what the forward pass did to its weights, which the compiler cannot trace."""
        keeps_edits = call.vector is None and not compiling_or_transformed()
        vector = self.storage.vector if call.vector is None else call.vector
        version_before = version(vector)
        try:
            output = call.run(partial(self.index.keeping_edits, call, forward) if keeps_edits else forward)
        except RuntimeError as error:
            if version(vector) != version_before and "modified inplace" in str(error):
                raise RuntimeError(_WROTE_INTO_WEIGHTS) from error
            raise_with_explanation(error)
            raise
        if request.vector is not None and version(vector) != version_before:
            raise RuntimeError(_WROTE_INTO_WEIGHTS)
        if keeps_edits:  # as in the plain model, a weight that weight_norm has computed stays on its layer
            assign([(*call.slots.places[path], call.other_tensors[path]) for path in call.slots.computed])
        return output

    @contextmanager
    def new_call(self, request: CallRequest, inputs: PyTree) -> Iterator[Call]:
        """A context that gives the ``Call`` for ``request``, which must run inside it. The caller holds the lock."""
        self.check_usable("run")
        is_replica = self.replica_scope is not None
        is_outermost = not is_dynamo_compiling() and not is_replica and self.running() is None
        with ExitStack() as stack:
            if is_outermost:
                self.index.check(self.module)
            if self.replica_scope is None:
                check_known_to_ddp(self)
            else:
                stack.enter_context(self.replica_scope.entered())
            if request.vector is None or self.storage.needs_sync:  # a supplied vector may be the model's own
                self.sync()
            call = self._call_with_own_weights() if request.vector is None else self._call_with(request.vector)
            if is_outermost:
                stack.enter_context(self.index.caches.tracking(call, self.storage.vector))
            elif call.vector is not None:
                caches = named_caches(call.slots.layers.values()) if is_replica else self.index.caches.named_caches
                stack.enter_context(temporarily(with_empty_dicts(caches)))
            constants = set(rule_buffer_paths(call.slots.layers) if self._has_rules() else ())
            call.use_buffers(request.buffers, copies_buffers=request.copies_buffers, constants=constants, inputs=inputs)
            step_context = call.step_context
            if step_context is not None:
                step_context.half_precision |= autocast_is_half(self.storage.vector) or self.storage.specs.has_halves
                # method= bypasses the forward pre-hook that records train and eval modes for a replay.
                if request.method is not None:
                    modes = step_context.record_or_replay("training modes", call.slots.training_modes())
                    stack.enter_context(call.slots.in_training_modes(modes))
            yield call

    def _call_with_own_weights(self) -> Call:
        storage = self.storage
        split = storage.split
        # DataParallel, or a functional_call around this module, may have put other tensors in the place of the
        # parameters. Those count as a supplied vector.
        if split is None:
            vector = self.registry["flat_param"]
            return self._new_call(storage.specs.weights(vector), None if vector is storage.vector else vector)
        if self._must_assemble(split):
            vector = split.assemble(self.registry)
            return self._new_call(
                storage.specs.weights(vector), vector if split.is_substituted(self.registry) else None
            )
        weights, handlers = split.weights(storage.vector, storage.specs)
        call = self._new_call(weights, None)
        call.handlers = handlers
        return call

    def _call_with(self, vector: Tensor) -> Call:
        step_context = current_scope().step_context
        unpack = step_context.unpack if step_context is not None and vector is step_context.vector else None
        if unpack is not None and not self._has_rules():
            return self._new_call(unpack(self.storage.layout, self.storage.specs.weights), vector)
        return self._new_call(self.storage.specs.weights(vector), vector)

    def _new_call(self, weights: dict[str, Tensor], vector: Tensor | None) -> Call:
        copy_user_attributes(self.storage, weights)
        if self.replica_scope is not None:
            slots = Slots(self.module)
            for path in self.index.paths:
                slots.include(path)
        else:
            slots = Slots(self.module) if is_dynamo_compiling() else self.index.slots
        return Call(self.storage.key, slots, self.lock, self.index.paths, weights, vector)

    # Backward rules.

    def make_call_with_rules(self) -> CallWithRules | None:
        """Return the call that applies the module's call hooks, if any. A ``Call`` must have its tensors there."""
        return make_call_with_rules(self.module, self.lock, has_rules=self.index.has_rules(), records_for_replay=True)

    def _has_rules(self) -> bool:
        if is_dynamo_compiling():  # it must see each layer, to compile again when one gets a hook
            return any(hasattr(layer, ATTACHMENTS) for layer in self.module.modules())
        return self.index.has_rules()

    def _attach_unpickled_hooks(self) -> None:
        """Before release 0.3.0, only this object kept the hooks, and the layers had just their buffers."""
        attached = [attachment.hook for attachment in attachments_of(self.module)]
        buffers = dict(self.module.named_buffers(remove_duplicate=False))
        for hook in self.call_hooks:
            if hook not in attached:
                for layer, attachment in make_attachments(self.module, hook):
                    attach(layer, attachment, buffers)

    # Replicating and pickling.

    def replica(self, children: dict[str, Any], registry: dict[str, Any]) -> "Runner":
        """Return the state for a DataParallel replica that has these dicts."""
        self.check_usable("run")
        if self.storage.sliced_weights:
            raise RuntimeError(
                "DataParallel cannot run a model that was flattened after fp.split. Use DistributedDataParallel, or "
                "flatten first and call net.split(...)."
            )
        with self.lock.held():
            pending = self.requests.pending  # a request that is still there is this thread's
            if not (self.replica_scope or self.running()):
                self.index.check(self.module)
        runner = Runner(children, registry, self.call_hooks)
        runner.storage = self.storage
        runner.index = self.index
        runner.requests.pending = pending
        runner.replica_scope = current_scope()._replace(calls=())
        return runner

    def __getstate__(self) -> PickledState:
        self.finish_unpickling()
        with self.synced():
            pass
        return {
            "format": FORMAT,
            "weights": as_plain_data(self.storage),
            "released": self.storage.released,
            "children": self.children,
            "registry": self.registry,
            "overlays": self.call_hooks,
            "history": [] if self.storage.released else history.by_layer(self.module),
        }

    def __setstate__(self, state: PickledState) -> None:
        if state["format"] > FORMAT:
            raise ValueError(f"the model has format {state['format']}, newer than {FORMAT}. Upgrade flatparam.")
        self._get_pickled = lambda: state

    @classmethod
    def to_be_unpickled(cls, get_pickled: Callable[[], PickledState]) -> "Runner":
        runner = object.__new__(cls)
        runner._get_pickled = get_pickled
        return runner

    def finish_unpickling(self) -> None:
        """Take the module over again, if that is still to be done. In ``__setstate__`` its layers may yet be empty."""
        if self._get_pickled is None:
            return
        state = self._get_pickled()
        self._get_pickled = None
        Runner.__init__(self, state["children"], state["registry"], state["overlays"])
        history.restore(state.get("history", ()))
        module = None if state["released"] else self.module
        self.storage = from_plain_data(state["weights"], module, cast(ParameterSlots, self.registry))
        if module is not None:
            self._attach_unpickled_hooks()
            self._index_module()


_WROTE_INTO_WEIGHTS = (
    "the model's forward pass wrote into its weights, and so into the vector. Make that operation out of place, or "
    "do it after the optimizer's step; for an embedding, drop max_norm."
)
