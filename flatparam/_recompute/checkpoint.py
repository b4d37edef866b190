"""An activation checkpoint that saves memory at every order. It takes the place of torch's inside ``unroll``.

torch's drops what a block saves in its forward pass. But an inner gradient is a graph itself, whose nodes save those
activations again, and their gradients too. Here a *block*, which is a checkpointed function, becomes one
``RecomputeFunction`` that holds only its arguments. The block's VJP is checkpointed in turn, and so on for each order.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._call.call import bind_to_scope, current_scope
from .._call.step_context import StepContext
from .._changes import temporarily
from .._torch.cuda_graphs import CannotCapture, runs_for_capture
from .._torch.patches import CheckpointImplementation
from .._torch.settings import deterministic_kernels
from .._torch.transforms import backward_is_transformed, compiling_or_transformed, version
from .._torch.trees import copy_batch, tensors_in
from .._torch.types import Args, Gradients, Kwargs, PyTree, TorchFunction
from .fingerprint import block_differs, fingerprint, fingerprints_agree, structure_hash
from .forward_context import ForwardContext
from .subgraph import (
    DetachedOutputs,
    ReplayMismatch,
    Subgraph,
    SubgraphTracer,
    VJPRequest,
    differentiable_tensors,
    in_this_thread,
    subgraph_vjp,
)


def choose_checkpoint() -> CheckpointImplementation | None:
    """Return this file's checkpoint within a step that is to be differentiated, and None, for torch's, elsewhere."""
    if runs_for_capture():
        raise CannotCapture("has an activation checkpoint, whose random numbers a graph cannot draw twice. Turn it off")
    step_context = current_scope().step_context
    if step_context is None or not (step_context.differentiable and torch.is_grad_enabled()):
        return None
    if compiling_or_transformed():
        return None

    def checkpoint(function: TorchFunction, args: Args, kwargs: Kwargs) -> PyTree:
        with temporarily([(vars(step_context), "unpack", None)]):  # a recomputation could not repeat a MaskShortcut
            block = _CheckpointedBlock(bind_to_scope(function), args, kwargs, step_context)
            return block.run_first(function, args, kwargs)

    return checkpoint


class _CheckpointedBlock:
    """``function(*args, **kwargs)``, ready to run again. It has no inputs: its arguments count as captured."""

    def __init__(self, function: TorchFunction, args: Args, kwargs: Kwargs, step_context: StepContext) -> None:
        self._function = function
        self._step_context = step_context
        self._checks = step_context.checks
        self._nondeterministic: set[str] = set()  # its operations that have no deterministic kernel
        self._arguments = copy_batch((args, kwargs))  # the block may change the lists and dicts that it is given
        tensors = tensors_in(self._arguments)
        self._versions = [version(tensor) for tensor in tensors]
        self._forward_context = ForwardContext(_device_of(tensors))
        self._fingerprints: list[Tensor] = []
        self._structure = 0

    def run_first(self, function: TorchFunction, args: Args, kwargs: Kwargs, outside: Sequence[Node] = ()) -> PyTree:
        """Run the block on the caller's own containers, and return its outputs as those of one node."""
        outputs, subgraph = self._trace(function, args, kwargs, outside)
        if not DetachedOutputs.can_replace(subgraph):
            return outputs  # with their whole graph, which gives the same gradient
        self._fingerprints = [fingerprint(tensor)[None] for tensor in _comparable(outputs)]
        self._structure = structure_hash(subgraph)
        detached = DetachedOutputs.of(outputs, subgraph)
        del outputs, subgraph
        return detached.attach([], self._vjp, self._structure)

    def _vjp(self, request: VJPRequest) -> Gradients:
        if [version(tensor) for tensor in tensors_in(self._arguments)] != self._versions:
            raise RuntimeError("an input of a checkpointed block was modified in place. Give the block a copy of it.")

        step_context = self._step_context
        is_inner_gradient = step_context.is_inner_pass  # the outer pass runs ``recompute_vjp`` again

        def recompute_vjp(*grad_outputs: Tensor | None) -> Gradients:
            hook_count = len(step_context.hooks)
            try:
                subgraph = self._recompute(request.next_nodes)
                if not is_inner_gradient:
                    step_context.remove_hooks(since=hook_count)
                return subgraph_vjp(subgraph, request._replace(grad_outputs=grad_outputs))
            except ReplayMismatch:
                raise RuntimeError(block_differs(self._nondeterministic)) from None
            finally:
                step_context.remove_hooks(since=hook_count)

        grad_outputs = request.grad_outputs
        with self._checks.check_after_backward():
            if not torch.is_grad_enabled() or any(map(backward_is_transformed, tensors_in(grad_outputs))):
                return recompute_vjp(*grad_outputs)
            block = _CheckpointedBlock(recompute_vjp, grad_outputs, {}, self._step_context)
            return block.run_first(recompute_vjp, grad_outputs, {}, request.next_nodes)

    def _recompute(self, outside: Sequence[Node]) -> Subgraph:
        args, kwargs = copy_batch(self._arguments)
        with self._forward_context.restored():
            outputs, subgraph = self._trace(self._function, args, kwargs, outside)
        tensors = _comparable(outputs)
        if len(tensors) != len(self._fingerprints) or structure_hash(subgraph) != self._structure:
            raise ReplayMismatch
        message = partial(block_differs, self._nondeterministic)
        for tensor, expected in zip(tensors, self._fingerprints, strict=True):
            self._checks.require(fingerprints_agree(fingerprint(tensor)[None], expected, tensor.dtype), message)
        return subgraph

    def _trace(
        self, function: TorchFunction, args: Args, kwargs: Kwargs, outside: Sequence[Node]
    ) -> tuple[PyTree, Subgraph]:
        torch.clear_autocast_cache()  # or this run would use the casts of another
        tracer = SubgraphTracer(outside)
        tracer.add_captured(tensors_in((args, kwargs)))
        with in_this_thread(), deterministic_kernels() as nondeterministic, tracer:
            outputs = function(*args, **kwargs)
        self._nondeterministic |= nondeterministic
        return outputs, tracer.finish(differentiable_tensors(outputs))


def _device_of(arguments: list[Tensor]) -> torch.device:
    """Return the device whose generator and autocast a block may use. Its arguments need not show it."""
    step_context = current_scope().step_context
    vector = None if step_context is None else step_context.vector
    tensors = arguments if vector is None else [*arguments, vector]
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _comparable(outputs: PyTree) -> list[Tensor]:
    return [tensor for tensor in differentiable_tensors(outputs) if tensor.layout == torch.strided]
