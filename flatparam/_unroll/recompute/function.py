"""One autograd node in the place of a whole subgraph, which gets its gradients from a recomputed one."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, saved_tensors_hooks

from ..._torch.engine import has_any_gradient_hooks
from ..._torch.graph import edges_of, grad_within, is_wanted
from ..._torch.transforms import map_tensors, tensors_in
from ..._torch.types import Context, Gradients, PyTree
from .subgraph import Subgraph


class ReplayMismatch(Exception):
    """A recomputation differs from the first run. Whoever asked for it catches this, and tells the user what to do."""


class VJPRequest(NamedTuple):
    """What a backward pass asks of a ``RecomputeFunction``."""

    grad_outputs: Gradients
    # Empty tensors that have the edges of the first run's inputs, and of its captured tensors.
    inputs: Sequence[Tensor]
    captured: Sequence[Tensor]
    next_nodes: list[Node]  # those that the node's edges lead to
    # For each input, and then each captured tensor of the first run: whether the pass needs its gradient.
    wanted: list[bool]
    node_count: int  # of the first run's subgraph


# Recomputes the subgraph, and returns a gradient or None for each entry of ``wanted``.
VJPFunction = Callable[[VJPRequest], Gradients]


def in_this_thread() -> AbstractContextManager[None]:
    """Return a context in which backward passes make their nodes in this thread, where a tracer can number them."""
    return torch.autograd.set_multithreading_enabled(False)


def differentiable_tensors(tree: PyTree) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.requires_grad]


def replace_where(conditions: Sequence[bool], replacements: Sequence[Tensor], tree: PyTree) -> PyTree:
    """Return ``tree`` with the next of the ``replacements`` in the place of each tensor whose condition holds."""
    holds, new = iter(conditions), iter(replacements)
    return map_tensors(lambda tensor: next(new) if next(holds) else tensor, tree)


class DetachedOutputs:
    """The ``outputs`` of a first run, without their subgraph, which has ``node_count`` nodes.

    Make one, drop every other reference to the outputs and the subgraph, and then call ``attach``. A tensor that the
    loss itself made with ``requires_grad=True`` has then died with the subgraph, and gets no edge to keep it alive.
    """

    def __init__(self, outputs: PyTree, captured: Sequence[Tensor], node_count: int) -> None:
        self._requires_grad = [tensor.requires_grad for tensor in tensors_in(outputs)]
        self._outputs = map_tensors(lambda tensor: tensor.detach() if tensor.requires_grad else tensor, outputs)
        self._node_count = node_count
        self._captured = [weakref.ref(tensor) for tensor in captured]
        self._keep_alive = [tensor for tensor in captured if not tensor.is_leaf or has_any_gradient_hooks(tensor)]

    @classmethod
    def of(cls, outputs: PyTree, subgraph: Subgraph) -> "DetachedOutputs":
        return cls(outputs, [tensor for tensor in subgraph.captured if tensor is not None], len(subgraph.nodes))

    @staticmethod
    def can_replace(subgraph: Subgraph) -> bool:
        """Whether there is anything to replace, and a tensor for each edge that the node needs."""
        if not subgraph.outputs or any(tensor is None for tensor in subgraph.captured):
            return False
        # A reentrant checkpoint's backward refuses to run under autograd.grad, which a VJP uses.
        return not any(type(node).__name__ == "CheckpointFunctionBackward" for node in subgraph.nodes)

    def attach(self, inputs: Sequence[Tensor], vjp: VJPFunction, structure: int = 0) -> PyTree:
        """Return the outputs as those of one ``RecomputeFunction``, whose backward calls ``vjp``.

        ``structure`` is a hash of the subgraph, for the fingerprint of a graph that has this node in it.
        """
        captured = [reference() for reference in self._captured]
        has_edge = [True] * len(inputs) + [tensor is not None for tensor in captured]
        spec = _NodeSpec(weakref.ref(vjp), len(inputs), has_edge, self._node_count, structure)
        values = list(compress(tensors_in(self._outputs), self._requires_grad))
        # The node "saves" ``vjp`` in place of each tensor. So it holds no values, and a backward pass that frees the
        # graph frees all that ``vjp`` refers to.
        with saved_tensors_hooks(lambda _: vjp, lambda _: torch.empty(0)):
            attached = RecomputeFunction.apply(spec, values, *inputs, *[t for t in captured if t is not None])
        return replace_where(self._requires_grad, attached, self._outputs)


class _NodeSpec(NamedTuple):
    vjp: weakref.ref[VJPFunction]
    input_count: int
    has_edge: list[bool]  # for each input and captured tensor; False for one that died with the subgraph
    node_count: int
    structure: int


class RecomputeFunction(torch.autograd.Function):
    """Returns ``values`` as a function of ``edge_tensors``: the inputs, and then the captured tensors."""

    @staticmethod
    def forward(ctx: Context, spec: _NodeSpec, values: list[Tensor], *edge_tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.spec = spec
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*edge_tensors)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Context, *grad_outputs: Tensor | None) -> Gradients:
        spec: _NodeSpec = ctx.spec
        edge_tensors = ctx.saved_tensors  # raises if an earlier pass has freed the graph
        vjp = spec.vjp()
        if vjp is None or all(grad is None for grad in grad_outputs):
            return (None,) * (2 + len(edge_tensors))
        next_nodes = [node for node, _ in edges_of(ctx)]
        answers = map(is_wanted, next_nodes)
        wanted = [has_edge and next(answers) for has_edge in spec.has_edge]
        inputs = edge_tensors[: spec.input_count]
        captured = edge_tensors[spec.input_count :]
        gradients = vjp(VJPRequest(grad_outputs, inputs, captured, next_nodes, wanted, spec.node_count))
        return None, None, *[grad for grad, has_edge in zip(gradients, spec.has_edge, strict=True) if has_edge]


def structure_behind(node: Node | Context) -> int | None:
    """Return the hash of the subgraph that ``node`` stands for, if it is a ``RecomputeFunction``'s."""
    spec = getattr(node, "spec", None)
    return spec.structure if isinstance(spec, _NodeSpec) else None


def subgraph_vjp(subgraph: Subgraph, request: VJPRequest) -> Gradients:
    """Return the VJP of a recomputed ``subgraph`` for its inputs and its captured tensors.

    Raise ``ReplayMismatch`` if its structure differs from that of the first run.
    """
    edges = [*subgraph.inputs, *subgraph.captured_edges]
    wants_captured = any(request.wanted[len(subgraph.inputs) :])
    if len(subgraph.outputs) != len(request.grad_outputs):
        raise ReplayMismatch
    # Captured tensors are matched by position, which needs the very same structure.
    if wants_captured and (len(edges), len(subgraph.nodes)) != (len(request.wanted), request.node_count):
        raise ReplayMismatch
    wanted_edges = [edge for edge, wanted in zip(edges, request.wanted, strict=False) if wanted]
    pairs = zip(subgraph.outputs, request.grad_outputs, strict=True)
    outputs, grad_outputs = zip(*[(output, grad) for output, grad in pairs if grad is not None], strict=True)

    gradients: Sequence[Tensor | None] = []
    with in_this_thread():
        if wants_captured:
            boundary = [t for t in (subgraph.first_input, *subgraph.captured, *request.captured) if t is not None]
            gradients = grad_within(subgraph.nodes, outputs, grad_outputs, wanted_edges, boundary)
        elif wanted_edges:  # the inputs come from one node, so autograd stops there by itself
            inputs = [GradientEdge(*edge) for edge in wanted_edges]
            create_graph = torch.is_grad_enabled()
            gradients = torch.autograd.grad(outputs, inputs, grad_outputs, create_graph=create_graph, allow_unused=True)
    found = iter(gradients)
    return tuple(next(found) if wanted else None for wanted in request.wanted)
