"""An activation checkpoint that saves memory at every order. It takes the place of torch's inside ``unroll``.

torch's drops what a block saves in its forward pass. But an inner gradient is a graph itself, whose nodes save those
activations again, and their gradients too. Here a *block*, which is a checkpointed function, becomes one
``RecomputeFunction`` that holds only its arguments. The block's VJP is checkpointed in turn, and so on for each order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._call import scope
from ..._torch.patches import CheckpointImplementation
from ..._torch.transforms import backward_is_transformed, compiling_or_transformed, tensors_in, version
from ..._torch.types import Args, Gradients, Kwargs, PyTree, TorchFunction
from ..._undo import Attributes, UndoStack, run_with_undo
from ..batches import copy_batch
from .fingerprint import fingerprint, fingerprints_agree
from .forward_context import ForwardContext
from .function import DetachedOutputs, ReplayMismatch, VJPRequest, differentiable_tensors, subgraph_vjp
from .graph_fingerprint import structure_hash
from .subgraph import Subgraph, SubgraphTracer


def choose_checkpoint() -> CheckpointImplementation | None:
    """Return this file's checkpoint within a step that is to be differentiated, and None, for torch's, elsewhere."""
    step_context = scope.current().step_context
    is_differentiated = step_context is not None and step_context.differentiable and torch.is_grad_enabled()
    if not is_differentiated or compiling_or_transformed():
        return None

    def checkpoint(undo: UndoStack, function: TorchFunction, args: Args, kwargs: Kwargs) -> PyTree:
        undo.set([(Attributes(step_context), "unpack", None)])  # a recomputation could not repeat a MaskShortcut
        return _CheckpointedBlock(scope.bind_to_scope(function), args, kwargs).run_first(function, args, kwargs)

    return lambda function, args, kwargs: run_with_undo(checkpoint, function, args, kwargs)


class _CheckpointedBlock:
    """``function(*args, **kwargs)``, ready to run again. It has no inputs: its arguments count as captured."""

    def __init__(self, function: TorchFunction, args: Args, kwargs: Kwargs) -> None:
        self._function = function
        self._arguments = copy_batch((args, kwargs))  # the block may change the lists and dicts that it is given
        tensors = tensors_in(self._arguments)
        self._versions = [version(tensor) for tensor in tensors]
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        self._forward_context = ForwardContext(device)
        self._fingerprints: list[Tensor] = []
        self._structure = 0

    def run_first(self, function: TorchFunction, args: Args, kwargs: Kwargs, outside: Sequence[Node] = ()) -> PyTree:
        """Run the block on the caller's own containers, and return its outputs as those of one node."""
        outputs, subgraph = _trace(function, args, kwargs, outside)
        if not DetachedOutputs.can_replace(subgraph):
            return outputs  # with their whole graph, which gives the same gradient
        self._fingerprints = [fingerprint(tensor)[None] for tensor in _comparable(outputs)]
        self._structure = structure_hash(subgraph)
        detached = DetachedOutputs(outputs, subgraph)
        del outputs, subgraph
        return detached.attach([], self._vjp, self._structure)

    def _vjp(self, request: VJPRequest) -> Gradients:
        if [version(tensor) for tensor in tensors_in(self._arguments)] != self._versions:
            raise RuntimeError("an input of a checkpointed block was modified in place. Give the block a copy of it.")

        def recompute_vjp(*grad_outputs: Tensor | None) -> Gradients:
            try:
                return subgraph_vjp(self._recompute(request.next_nodes), request._replace(grad_outputs=grad_outputs))
            except ReplayMismatch:
                raise RuntimeError(
                    "a checkpointed block gave another result when it ran again, so the gradient would be wrong. "
                    "Nothing that it uses (a loop variable, a list, a generator, spectral norm's buffers) may change "
                    "until backward() is done. Pass such things as its arguments, or take the checkpoint away."
                ) from None

        grad_outputs = request.grad_outputs
        if not torch.is_grad_enabled() or any(map(backward_is_transformed, tensors_in(grad_outputs))):
            return recompute_vjp(*grad_outputs)
        block = _CheckpointedBlock(recompute_vjp, grad_outputs, {})
        return block.run_first(recompute_vjp, grad_outputs, {}, request.next_nodes)

    def _recompute(self, outside: Sequence[Node]) -> Subgraph:
        args, kwargs = copy_batch(self._arguments)
        with self._forward_context.restored():
            outputs, subgraph = _trace(self._function, args, kwargs, outside)
        tensors = _comparable(outputs)
        if len(tensors) != len(self._fingerprints) or structure_hash(subgraph) != self._structure:
            raise ReplayMismatch
        for tensor, expected in zip(tensors, self._fingerprints, strict=True):
            if not fingerprints_agree(fingerprint(tensor)[None], expected, tensor.dtype):
                raise ReplayMismatch
        return subgraph


def _trace(function: TorchFunction, args: Args, kwargs: Kwargs, outside: Sequence[Node]) -> tuple[PyTree, Subgraph]:
    torch.clear_autocast_cache()  # or this run would use the casts of another
    tracer = SubgraphTracer(outside)
    tracer.add_captured(tensors_in((args, kwargs)))
    with tracer:
        outputs = function(*args, **kwargs)
    return outputs, tracer.finish(differentiable_tensors(outputs))


def _comparable(outputs: PyTree) -> list[Tensor]:
    return [tensor for tensor in differentiable_tensors(outputs) if tensor.layout == torch.strided]
