"""The state behind a FlatModule, and the way from ``net(x)`` or ``fp.call`` to a ``Call``.

A FlatModule keeps all of this in one attribute, so that its own attribute names stay free for subclasses.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._backward.attachments import CallWithRules, attachments_of, rule_buffer_paths
from .._backward.forward_override import detach, make_call_with_rules
from .._call.caches import named_caches, with_empty_dicts
from .._call.call import Call, Scope, current_scope, latest_call
from .._call.ddp import check_known_to_ddp, watch_ddp
from .._call.slots import ModuleLock, Slots
from .._call.step_context import refusing_data_assignment
from .._changes import Attributes, assign, run_to_completion, temporarily
from .._errors import describe, raise_with_explanation
from .._ops.ruled import ATTACHMENTS
from .._ops.weight_norm import fuse_weight_norm
from .._selection.layout import Piece, layout_of
from .._split.model_split import split_on, splits_in
from .._torch import patches
from .._torch.compiler import never_compiled, set_compiler, traced_node_count
from .._torch.distributed import ignore_hidden_parameters
from .._torch.modules import attribute_at, is_hiding
from .._torch.transforms import compiling_or_transformed, under_transform, version
from .._torch.trees import is_inexact
from .._torch.types import Args, Kwargs, PyTree, TorchFunction
from .layers import Layers, copy_user_attributes, show_weights, show_weights_to_new_parent
from .specs import WeightSpecs
from .split import OwnWeightGuard, SplitVector, check_whole_tensors, split_module, with_bound_hooks
from .vector import Vector, gather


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
        self.claimed: CallRequest | None = None  # from then until it runs, so that a hook's own call does not take it
        self.broadcasting = False  # whether its tensors are registered as the model's, for DataParallel

    def holding(self, *, pending: CallRequest | None, claimed: CallRequest | None) -> AbstractContextManager[None]:
        return temporarily([(Attributes(self), "pending", pending), (Attributes(self), "claimed", claimed)])

    def claiming(self) -> AbstractContextManager[None]:
        """Return a context that reserves a pending request, so that a call which a hook makes does not take it."""
        if self.pending is None and self.claimed is None:
            return nullcontext()
        return self.holding(pending=None, claimed=self.pending)


class Runner:
    """Runs the wrapped module, with the model's own ``vector`` or with a supplied one.

    Args:
        children: The FlatModule's dict of submodules. Holding the FlatModule itself would make a reference cycle.
        registry: The FlatModule's dict of parameters, which has ``flat_param``.
    """

    vector: Vector
    layers: Layers

    def __init__(self, children: dict[str, Any], registry: dict[str, Any]) -> None:
        self.children = children
        self.registry = registry
        self.lock = ModuleLock()
        self.requests = _Requests()
        self.split: SplitVector | None = None  # from net.split until net.merge
        self.is_unflattened = False
        # A checksum of each MaskedOptimizer's selection.
        self.selections: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.replica_scope: Scope | None = None  # in a DataParallel replica: the scope of the thread that made it

    @property
    def module(self) -> nn.Module:
        return self.children["module"]

    # Who has the weights: the vector from flatten on, and the module during a split and after unflatten.

    def flatten(self, weights: Mapping[str, Tensor]) -> None:
        """Move these ``weights`` of the module into a new vector. An error leaves the module an ordinary one."""
        layout = layout_of(self.module, weights)
        self.vector = Vector(self.registry, layout, WeightSpecs.of(layout, weights))
        try:
            self.vector.take(weights)
            self.vector.link(nn.Parameter(gather(weights, layout, self.vector.specs.dtype)))
            self.index_module()
        except BaseException:
            run_to_completion(self._release_for_good)
            raise

    def index_module(self) -> None:
        patches.hook_ddp_construction(ignore_hidden_parameters)
        patches.hook_submodule_registration(show_weights_to_new_parent)
        watch_ddp(self)
        self.layers = Layers(self.vector, self.module)

    def unflatten(self) -> None:
        if self.split is not None:
            self.split.end()
            self.split = None
        self.vector.sync()
        self.layers.caches.revert_supplied()
        rules = [each.rule for each in attachments_of(self.module) if each.rule.ends_with_unflatten]
        run_to_completion(detach, self.module, rules)
        run_to_completion(self._release_for_good)

    def _release_for_good(self) -> None:
        self.is_unflattened = True
        self.vector.release()
        show_weights(self.module)
        for layer in self.module.modules():
            if not is_hiding(layer):  # if it is, it belongs to another flat model
                fuse_weight_norm(layer)

    def start_split(self, pieces: Sequence[Piece], dtype: torch.dtype | None) -> list[nn.Parameter]:
        """Train ``pieces`` of the vector alone, and return their leaves. An error leaves the model as it was."""
        with self.synced(), torch.inference_mode(False):  # or the leaves could not train
            old = self.split
            is_made_by_net = old.is_made_by_net if old else not (splits_in(self.module) or self.vector.sliced_weights)
            if not is_made_by_net:
                check_whole_tensors(self.vector.layout, pieces)
                if dtype not in (None, self.vector.specs.dtype):
                    raise ValueError(f"dtype is {dtype}, but the model was split before flatten. Give it to fp.split.")
            try:
                if old is None:
                    run_to_completion(self.hand_back, is_made_by_net)
                assert self.split is not None
                if is_made_by_net:
                    leaves = split_module(self.module, self.vector, pieces, dtype)
                else:
                    leaves = self.split.freeze_all_but([piece.name for piece in pieces])
            except BaseException:
                if old is None:
                    self.merge()
                raise
            self.split.note_leaves(pieces, leaves)
            self.layers.index(self.module)
            self.split.sync()
        return leaves

    def hand_back(self, is_made_by_net: bool) -> None:
        """Give the module its weights back, for a split. This is safe to repeat."""
        self.layers.caches.revert_supplied()
        self.vector.release(for_split=True)
        show_weights(self.module)
        self.layers.index(self.module)
        self.split = SplitVector(self.vector, self.layers, is_made_by_net)

    def merge(self) -> None:
        """End a split, if there is one, and move the weights into the vector again."""
        with self.lock.held(), torch.inference_mode(False):
            if self.split is not None:
                self.layers.check(self.module)
                self.split.end()
                run_to_completion(self._take_back, self.split.weights)

    def _take_back(self, weights: Mapping[str, Tensor]) -> None:
        vector = self.vector
        if not vector.weights:  # otherwise Ctrl-C has stopped a first attempt after this block
            vector.parameter.data = gather(weights, vector.layout, vector.specs.dtype)
            vector.take(weights)
        vector.link(vector.parameter)
        self.layers.index(self.module)
        self.split = None

    def selection_checksum(self) -> int:
        return sum(self.selections.values())  # during a split, the module's ``Split`` answers for that

    # Checks.

    def check_usable(self, action: str, *, allow_split: bool = True) -> None:
        """Raise if the model has been unflattened or, unless that is allowed, is split."""
        if self.is_unflattened:
            raise RuntimeError(
                f"cannot {action}: unflatten() has handed this module back. Use it, or flatten it again."
            )
        if not allow_split and self.split is not None:
            raise RuntimeError(
                f"{action} works on flat_param.grad, and this model is split, so its leaves get the gradients. "
                "Train the leaves with an ordinary optimizer, or call net.merge() first."
            )

    def check_vector(self, vector: object, argument: str = "vector", *, any_dtype: bool = False) -> None:
        if self.split is not None and not is_dynamo_compiling() and self.replica_scope is None:
            self.split.follow_weights()
        own = self.vector.parameter
        if not isinstance(vector, Tensor):
            fix = "Pass its .vector." if hasattr(vector, "vector") else "net.layout.pack(...) makes one."
            raise TypeError(f"{argument} must be a tensor, got {describe(vector)}. {fix}")
        numel = self.vector.layout.numel
        if vector.shape != (numel,):
            fix = "For a batch of vectors, use torch.vmap." if vector.dim() > 1 else "See net.layout.shapes."
            if vector is own:
                fix = "It is the flat_param from before net.split. Read net.flat_param again."
            raise ValueError(f"{argument} must have shape ({numel},), got {tuple(vector.shape)}. {fix}")
        if vector.dtype != own.dtype and not (any_dtype and is_inexact(vector)):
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
            if not (self.is_unflattened or compiling_or_transformed() or self.replica_scope or self.running()):
                self.layers.check(self.module)
                registered = None if self.requests.broadcasting else self.registry["flat_param"]
                if type(registered) is nn.Parameter and registered is not self.vector.parameter:
                    self.check_vector(registered, "flat_param")  # some loaders write to the registry themselves
                    self.vector.link(registered, exclusively_owned=False)
                self.sync()
            yield

    def running(self) -> Call | None:
        """Return the call whose tensors are in the module now, if there is one."""
        return None if is_dynamo_compiling() else latest_call(self.vector.key, self.module)

    def flat_param(self) -> Tensor:
        """Return the model's own weights, as a function of whatever trains."""
        if self.split is None:
            self.sync()
            return self.vector.parameter if self.requests.broadcasting else self.registry["flat_param"]
        if self.replica_scope is not None or is_dynamo_compiling():
            return self.vector.layout.pack([attribute_at(self.module, name) for name in self.vector.layout.shapes])
        with self.synced():
            return self.split.flat_param()

    def sync(self) -> None:
        """Make the vector and the weights agree. Compiled code breaks its graph for that, so only when it must."""
        owner = self.split or self.vector
        if not is_dynamo_compiling():
            if self.replica_scope is None:
                owner.sync()
        elif owner.needs_sync:
            torch.compiler.disable(owner.sync)()

    # Running.

    def run(self, default: CallRequest, runnable: nn.Module, args: Args, kwargs: Kwargs) -> PyTree:
        """Run the wrapped module as ``fp.call`` has requested, or else as ``default`` says.

        ``runnable`` is that module, or a ReparamModule whose own ``forward`` is to run in its place.
        """
        if is_dynamo_compiling():
            return self._run(default, runnable, args, kwargs, None)
        # After a graph break the compiler would take on each function below by itself, and so skip half the set-up.
        # So it is switched off here, and on again for the model's own code.
        compiler = set_compiler(None)  # torch.compile's callback for new frames, or None outside compiled code
        try:
            with self.lock.held():
                return self._run(default, runnable, args, kwargs, compiler)
        finally:
            set_compiler(compiler)

    run = never_compiled(run, including_callees=False)

    def _run(self, default: CallRequest, runnable: nn.Module, args: Args, kwargs: Kwargs, compiler: object) -> PyTree:
        with ExitStack() as stack:  # the compiler fails with an error of its own if one passes through nested blocks
            request = self._waiting_request() or default
            function = partial(self._function_to_run(runnable, request.method or default.method), *args, **kwargs)
            # The request is not for the calls that the model makes of itself.
            if request is not default:
                stack.enter_context(self.requests.holding(pending=None, claimed=None))
            node_count = traced_node_count() if is_dynamo_compiling() else 0
            call = stack.enter_context(self.new_call(request, (args, kwargs)))
            if is_dynamo_compiling():
                output = call.run(partial(self._with_rules, function))
                if self.split is None:
                    self.vector.reached.note_traced_call(node_count, output)
                return output
            forward = partial(self._forward, call, function, compiler)
            return self._run_eagerly(call, self.layers.caches.with_probe(call, forward, (args, kwargs)), request)

    def _forward(self, call: Call, function: Callable[[], PyTree], compiler: object) -> PyTree:
        """Run the model's own code, with its backward rules if it has any, and else under the user's ``compiler``."""
        if self.split is not None and call.vector is not None:
            function = partial(with_bound_hooks, call.slots.layers.values(), function)
        if (call_with_rules := self.make_call_with_rules()) is not None:
            return call_with_rules.run(function)
        if compiler is None or call.make_guard is not None:
            return function()
        try:
            set_compiler(compiler)
            return function()
        finally:
            set_compiler(None)

    def _with_rules(self, function: Callable[[], PyTree]) -> PyTree:
        call_with_rules = self.make_call_with_rules()
        return function() if call_with_rules is None else call_with_rules.run(function)

    def _waiting_request(self) -> CallRequest | None:
        request = self.requests.claimed or self.requests.pending
        if request is None or self.replica_scope is None:
            return request
        # DataParallel has put copies of the request's tensors on this replica's device.
        buffers = {path: self.module.get_buffer(path) for path in request.buffers or ()}
        return request._replace(vector=self.registry["flat_param"], buffers=buffers)

    def _function_to_run(self, runnable: nn.Module, method: str | None) -> TorchFunction:
        if method is None and runnable is self.module:
            return runnable
        # Without a method, this is a ReparamModule with its own forward, whose __call__ would lead here again.
        function = partial(nn.Module.__call__, runnable) if method is None else attribute_at(runnable, method)
        split = None if self.split is None or is_dynamo_compiling() else split_on(self.module)
        return function if split is None else partial(split.run_as_forward, self.module, function)

    def _run_eagerly(self, call: Call, forward: Callable[[], PyTree], request: CallRequest) -> PyTree:
        """Run ``call``, and look at what the forward pass did to its weights, which the compiler cannot trace."""
        has_own_weights = call.vector is None and not compiling_or_transformed()
        if has_own_weights and self.split is None:
            forward = partial(self.layers.keeping_edits, call, forward)
        elif call.vector is not None and call.step_context is not None and not under_transform():
            forward = refusing_data_assignment(call.weights.values())(forward)
        vector = self.vector.parameter if call.vector is None else call.vector
        version_before = version(vector)
        try:
            output = call.run(forward)
        except RuntimeError as error:
            if version(vector) != version_before and "modified inplace" in str(error):
                raise RuntimeError(_WROTE_INTO_WEIGHTS) from error
            raise_with_explanation(error)
            raise
        if request.vector is not None and version(vector) != version_before:
            raise RuntimeError(_WROTE_INTO_WEIGHTS)
        if has_own_weights:  # as in the plain model, a weight that weight_norm has computed stays on its layer
            assign([(*call.slots.places[path], call.other_tensors[path]) for path in call.slots.computed])
        return output

    @contextmanager
    def new_call(self, request: CallRequest, inputs: PyTree) -> Iterator[Call]:
        """A context that gives the ``Call`` for ``request``, which must run inside it. The caller holds the lock."""
        self.check_usable("run")
        is_replica = self.replica_scope is not None
        # Only the outermost call checks the layers and tracks their caches. In a call that the model makes of itself,
        # they hold another call's tensors. The compiler and a replica see other layers than ``self.layers`` knows.
        is_outermost = not is_dynamo_compiling() and not is_replica and self.running() is None
        with ExitStack() as stack:
            if is_outermost:
                self.layers.check(self.module)
            if self.replica_scope is None:
                check_known_to_ddp(self)
            else:
                stack.enter_context(self.replica_scope.entered())
            if request.vector is None or self.vector.needs_sync:  # a supplied vector may be the model's own
                self.sync()
            call = self._call_with(request.vector)
            if is_outermost:
                stack.enter_context(self.layers.caches.tracking(call, self.vector.parameter))
            elif call.vector is not None:
                caches = named_caches(call.slots.layers.values()) if is_replica else self.layers.caches.named_caches
                stack.enter_context(temporarily(with_empty_dicts(caches)))
            constants = set(rule_buffer_paths(call.slots.layers) if self._has_rules() else ())
            call.use_buffers(request.buffers, copies_buffers=request.copies_buffers, constants=constants, inputs=inputs)
            # method= bypasses the forward pre-hook that records train and eval modes for a replay.
            if call.step_context is not None and request.method is not None:
                modes = call.step_context.record_or_replay("training modes", call.slots.training_modes())
                stack.enter_context(call.slots.in_training_modes(modes))
            yield call

    def _call_with(self, supplied: Tensor | None) -> Call:
        """Return a call with the weights in ``supplied``, or else with the model's own."""
        slots = self._slots()
        key, paths = self.vector.key, self.layers.paths
        if supplied is None and self.split is not None:
            # The module has its weights, so none is swapped in. The call still lists them, because the guard around a
            # custom Function's backward looks for gradients that reach them.
            can_read = not is_dynamo_compiling() and self.replica_scope is None
            in_module = {path: slots.read(path) for path in self.layers.unsliced_paths} if can_read else {}
            return Call(key, slots, self.lock, {}, in_module, None)
        vector = self.registry["flat_param"] if supplied is None else supplied
        weights = self._unpack(vector)
        copy_user_attributes(self.vector, weights)
        # DataParallel, or a functional_call around this module, may have put another tensor in the place of
        # flat_param. That counts as a supplied vector.
        is_own = supplied is None and vector is self.vector.parameter
        call = Call(key, slots, self.lock, paths, weights, None if is_own else vector)
        if self.split is None and not is_dynamo_compiling() and call.step_context is None:
            self.vector.reached.watch(weights, self.vector.parameter, is_replica=self.replica_scope is not None)
        call.may_skip_unreachable = self.split is None and self.replica_scope is None and not self.vector.sliced_weights
        if self.split is not None:
            call.other_tensors |= {path: None for path in self.layers.leaf_paths if path in slots.places}
            if not is_dynamo_compiling():
                call.make_guard = partial(OwnWeightGuard, self.split.weights)
        return call

    def _slots(self) -> Slots:
        if self.replica_scope is None:
            return Slots(self.module) if is_dynamo_compiling() else self.layers.slots  # the compiler must see the walk
        slots = Slots(self.module)
        for path in self.layers.paths:
            slots.include(path)
        return slots

    def _unpack(self, vector: Tensor) -> dict[str, Tensor]:
        step_context = current_scope().step_context
        shortcut = step_context.unpack if step_context is not None and vector is step_context.vector else None
        if shortcut is None or self._has_rules():
            return self.vector.specs.weights(vector)
        return shortcut(self.vector.layout, self.vector.specs.weights)

    # Backward rules.

    def make_call_with_rules(self) -> CallWithRules | None:
        """Return the call that applies the module's backward rules, if any. A ``Call`` must have its tensors there."""
        return make_call_with_rules(self.module, self.lock, has_rules=self._has_rules(), records_for_replay=True)

    def _has_rules(self) -> bool:
        if is_dynamo_compiling():  # it must see each layer, to compile again when one gets a backward rule
            return any(hasattr(layer, ATTACHMENTS) for layer in self.module.modules())
        return self.layers.has_rules()

    # DataParallel.

    def replica(self, children: dict[str, Any], registry: dict[str, Any]) -> "Runner":
        """Return the runner for a DataParallel replica that has these dicts."""
        self.check_usable("run")
        if self.vector.sliced_weights:
            raise RuntimeError(
                "DataParallel cannot run a model that was flattened after fp.split. Use DistributedDataParallel, or "
                "flatten first and call net.split(...)."
            )
        runner = Runner(children, registry)
        with self.lock.held():
            runner.requests.pending = self.requests.pending  # a request that is still there is this thread's
            if not (self.replica_scope or self.running()):
                self.layers.check(self.module)
        runner.vector = self.vector
        runner.layers = self.layers
        runner.split = self.split
        runner.replica_scope = current_scope()._replace(calls=())
        return runner


_WROTE_INTO_WEIGHTS = (
    "the model's forward pass wrote into its weights, and so into the vector. Make that operation out of place, or "
    "do it after the optimizer's step; for an embedding, drop max_norm."
)
