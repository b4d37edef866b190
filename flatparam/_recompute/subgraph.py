"""Find the part of the autograd graph that some code builds, and the tensors from outside that it captures.

``DetachedOutputs`` then puts one node in the place of that subgraph. The node gets its gradients from a recomputed one.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge, saved_tensors_hooks
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._ops.handlers import is_metadata_access
from .._torch.autograd import (
    Edge,
    accumulated_tensor,
    edges_of,
    grad_within,
    has_any_gradient_hooks,
    is_wanted,
    metadata_of,
    next_node_number,
    node_number,
    skip_node_number_zero,
    walk,
    without_overrides,
)
from .._torch.trees import map_tensors, tensors_in
from .._torch.types import Args, Context, Gradients, Kwargs, PyTree, TorchFunction


class Subgraph(NamedTuple):
    nodes: set[Node]
    outputs: list[GradientEdge]
    inputs: list[Edge]
    first_input: Tensor | None  # an output of the ``_Inputs`` node, by which a pass can be stopped at that node
    # The other edges that leave the subgraph, in an order that depends on its structure alone, and their tensors.
    # A tensor is None if the tracer did not see it: it was not active, or the tensor went into an extension's kernel.
    captured_edges: list[Edge]
    captured: list[Tensor | None]
    outside_nodes: set[Node]  # the node of each tensor that was made before the trace and used in it


class SubgraphTracer(TorchFunctionMode):
    """Traces the code that runs from its construction to ``finish``.

    The nodes made in that time have sequence numbers in a known range, so a walk from the outputs finds the edges that
    leave the subgraph. But a Function needs tensors to make such edges, and only a leaf's node leads to its tensor.
    So within ``with tracer:``, it watches every operation, and notes the other older tensors that it uses.

    Args:
        outside: Nodes that are known to be older. Each thread numbers its nodes alone, so the range can mislead.
        exclude_independent: Whether to leave nodes that do not depend on the inputs outside the subgraph.
    """

    def __init__(self, outside: Iterable[Node] = (), *, exclude_independent: bool = False) -> None:
        super().__init__()
        skip_node_number_zero()
        self._first_number = next_node_number()
        self._outside = set(outside)
        self.exclude_independent = exclude_independent
        self._inputs: list[Edge] = []
        self._first_input: Tensor | None = None
        self._seen: dict[Edge, Tensor] = {}
        # The key under which a node's metadata says whether it depends on the inputs. A set of nodes would keep their
        # activations alive, and a set of their numbers could match another thread's nodes.
        self._dependence_key = object()

    def add_inputs(
        self, values: list[Tensor], sources: Sequence[Tensor] | None, anchor: Tensor | None = None
    ) -> Sequence[Tensor]:
        """Return ``values`` as the subgraph's inputs. Their gradients go on to ``sources``, if there are any.

        Otherwise a gradient that reaches them raises, in any backward pass that needs one for ``anchor``.
        """
        anchor = torch.empty(0, requires_grad=True) if anchor is None else anchor
        inputs = _Inputs.apply(values, sources is not None, *(sources or [anchor]))
        self._first_input = inputs[0]
        self._inputs = [(tensor.grad_fn, tensor.output_nr) for tensor in inputs]
        metadata_of(inputs[0].grad_fn)[self._dependence_key] = True
        self._outside.add(inputs[0].grad_fn)
        return inputs

    def add_captured(self, tensors: Iterable[Tensor]) -> None:
        """Note ``tensors`` as older than the subgraph, however they are used."""
        for tensor in tensors:
            if tensor.grad_fn is not None:
                self._outside.add(tensor.grad_fn)
                self._seen[tensor.grad_fn, tensor.output_nr] = tensor

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not (is_dynamo_compiling() or is_metadata_access(func)):
            with without_overrides():
                self._note((*args, *kwargs.values()))
        return func(*args, **kwargs)

    def _note(self, values: Sequence[object]) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._note(value)
            elif isinstance(value, Tensor) and (node := value.grad_fn) is not None and self._is_captured(node):
                self._seen[node, value.output_nr] = value

    def _is_new(self, node: Node) -> bool:
        return self._first_number <= node_number(node) < next_node_number() and node not in self._outside

    def _is_captured(self, node: Node) -> bool:
        if self._inputs and node is self._inputs[0][0]:
            return False
        return not self._is_new(node) or (self.exclude_independent and not self._depends_on_inputs(node))

    def _depends_on_inputs(self, node: Node) -> bool:
        key = self._dependence_key
        if key not in metadata_of(node):
            unknown = walk([node], lambda edge: self._is_new(edge[0]) and key not in metadata_of(edge[0])).nodes
            for each in sorted(unknown, key=node_number):  # a node is made after those that it leads to
                metadata_of(each)[key] = any(metadata_of(below).get(key) for below, _ in edges_of(each))
        return bool(metadata_of(node)[key])

    def finish(self, outputs: Sequence[Tensor]) -> Subgraph:
        # Each output gets a node of its own, so that one which is just a captured tensor is found as such.
        edges = [get_gradient_edge(t.view_as(t) if t.layout == torch.strided else t.clone()) for t in outputs]
        # An in-place operation gives a tensor another edge.
        seen = {edge: tensor for edge, tensor in self._seen.items() if tensor.grad_fn is edge[0]}
        new_numbers = range(self._first_number, next_node_number())

        def is_inside(edge: Edge) -> bool:
            return node_number(edge[0]) in new_numbers and edge[0] not in self._outside and edge not in seen

        nodes, exits = walk([edge.node for edge in edges], is_inside)
        captured_edges = [edge for edge in exits if edge not in self._inputs]
        captured = [seen[edge] if edge in seen else accumulated_tensor(edge[0]) for edge in captured_edges]
        outside_nodes = {node for node, _ in seen}
        return Subgraph(nodes, edges, self._inputs, self._first_input, captured_edges, captured, outside_nodes)


def with_history_of(sources: Sequence[Tensor], values: list[Tensor]) -> Sequence[Tensor]:
    """Return ``values``, uncopied. Their gradients go to the ``sources``, which have the same shapes."""
    return _Inputs.apply(values, True, *sources)


class _Inputs(torch.autograd.Function):
    """Returns ``values`` with the history of ``sources``.

    In a replay with ``create_graph=True``, the ``sources`` are empty tensors that have the first run's edges.
    """

    @staticmethod
    def forward(ctx: Context, values: list[Tensor], is_connected: bool, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.is_connected = is_connected
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        if ctx.is_connected:
            return None, None, *grads
        if all(grad is None for grad in grads):
            return None, None, None
        raise RuntimeError(
            "this tensor was put aside by loss_fn or the rule in an extra run of a step, and cannot be "
            "differentiated. Return what you need from loss_fn, with has_aux=True or carry=, and keep a rule's "
            "tensors in its state, within tuples, lists and dicts."
        )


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
