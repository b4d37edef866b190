"""Find the part of the autograd graph that some code builds, and the tensors from outside that it captures."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..._layers.intercept import is_metadata_access
from ..._torch.engine import next_node_number
from ..._torch.graph import (
    Edge,
    accumulated_tensor,
    edges_of,
    metadata_of,
    node_number,
    skip_node_number_zero,
    walk,
    without_overrides,
)
from ..._torch.types import Args, Context, Gradients, Kwargs, TorchFunction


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

    def add_inputs(self, values: list[Tensor], sources: Sequence[Tensor] | None) -> Sequence[Tensor]:
        """Return ``values`` as the subgraph's inputs. Their gradients go on to ``sources``, if there are any."""
        inputs = _Inputs.apply(values, sources is not None, *(sources or [torch.empty(0, requires_grad=True)]))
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
            "this tensor was put aside by loss_fn or the rule while mode='recompute' ran them again, and cannot be "
            "differentiated. Return what you need from loss_fn, with has_aux=True, and keep a rule's tensors in its "
            "state, within tuples, lists and dicts."
        )
