"""Put one node in the place of the whole graph of a run, and get its gradients from a second run's graph.

The node has an edge to every tensor that the run used, handed in or captured. Walking the graph finds them all.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..._torch.engine import has_hooks, next_node_number
from ..._torch.graph import Edge, Outline, is_wanted, leaf_of, mute, node_number, outline
from ..._torch.transforms import tree_flatten, tree_unflatten
from ..._undo import UndoStack, run_with_undo

Gradients = Sequence[Tensor | None]


def differentiable(leaves: list[Any]) -> list[int]:
    return [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]


def put_in(tensors: Iterator[Tensor], tree: Any, places: list[int]) -> Any:
    if not places:
        return tree
    leaves, nest = tree_flatten(tree)
    for place in places:
        leaves[place] = next(tensors)
    return tree_unflatten(leaves, nest)


def in_this_thread() -> Any:
    """Graphs are compared by their nodes' order and numbers, which each thread counts alone."""
    return torch.autograd.set_multithreading_enabled(False)


class Subgraph:
    """The graph that some code builds from ``start`` to ``finish``. It holds no tensor."""

    def __init__(self) -> None:
        self._first = next_node_number()
        self._inputs: list[GradientEdge] = []
        self._outline: Outline | None = None
        self.point: Any = None  # the node of the vector that the loss got

    def start(self, values: list[Tensor], sources: Sequence[Tensor] | None) -> Sequence[Tensor]:
        """``values``, whose gradients go to ``sources``, or nowhere."""
        if not values:
            return values
        if sources is None:
            sources = [torch.empty(0, requires_grad=True)] * len(values)
        inputs = _Entry.apply(values, *sources)
        self._inputs = [get_gradient_edge(tensor) for tensor in inputs]
        return inputs

    def finish(self, outputs: Sequence[Tensor]) -> None:
        # Views, so that an output that is just a captured tensor is found as one.
        self._outputs = [get_gradient_edge(t.view_as(t) if t.layout == torch.strided else t.clone()) for t in outputs]
        self._numbers = range(self._first, next_node_number())

    def outline(self, older: Sequence[Any] = ()) -> Outline:
        if self._outline is None:
            entry = self._inputs[0].node if self._inputs else None
            self._outline = outline([edge.node for edge in self._outputs], self._numbers, entry, set(older))
        return self._outline

    def edges_in(self) -> list[Edge]:
        return [(edge.node, edge.output_nr) for edge in self._inputs]

    def vjp(self, request: "VJPRequest") -> Gradients | None:
        """The gradients that the node owes, or None if this run's graph is not the one that it stands for."""
        captured = request.captured
        exits: list[Edge] = []
        if captured.tensors:
            nodes, exits, _ = self.outline(request.nodes)
            if (len(nodes), len(exits)) != (captured.size, len(captured.tensors)):
                return None
        if len(self._outputs) != len(request.gradients):
            return None
        exits = [edge for edge, tensor in zip(exits, captured.tensors, strict=True) if tensor is not None]
        edges = [*self._inputs, *[GradientEdge(*edge) for edge in exits]]
        asked = [edge for edge, wanted in zip(edges, request.wanted, strict=True) if wanted]
        given = [(edge, grad) for edge, grad in zip(self._outputs, request.gradients, strict=True) if grad is not None]
        inner = [node for node, _ in exits if leaf_of(node) is None]

        def differentiate(undo: UndoStack) -> Gradients:
            # The outer pass takes each gradient on from here, and shows it to the hooks.
            for node in {*inner, *[edge.node for edge in self._inputs]}:
                undo.callback(node.register_prehook(lambda grads: (None,) * len(grads)).remove)
            for reference in captured.tensors:
                if reference is not None and (tensor := reference()) is not None:
                    mute(undo, tensor)
            outputs, grads = zip(*given, strict=True)
            keeps = torch.is_grad_enabled()
            return torch.autograd.grad(outputs, asked, grads, keeps or bool(inner), keeps, allow_unused=True)

        found = iter(run_with_undo(differentiate) if asked else ())
        return [next(found) if wanted else None for wanted in request.wanted]


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *grads


class Watcher(TorchFunctionMode):
    """Notes the older results of operations that are used. A node leads to a leaf, but not to any other tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._first = next_node_number()
        self.seen: dict[Edge, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling():
            self._note((*args, *kwargs.values()))
        return func(*args, **kwargs)

    def _note(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._note(value)
            elif isinstance(value, Tensor) and (node := value.grad_fn) is not None and self._is_older(node):
                self.seen[node, value.output_nr] = value

    def _is_older(self, node: Any) -> bool:
        return not self._first <= node_number(node) < next_node_number()


class Captured(NamedTuple):
    """The tensors that a run used without being handed them. None stands for a leaf that has gone with the run."""

    size: int  # of the graph
    tensors: list[Callable[[], Tensor | None] | None]


def captured_by(run: Subgraph, watcher: Watcher | None) -> tuple[Captured, list[Tensor]] | None:
    """What ``run`` captured, if all of it can be had, and those of the tensors that must be held for the node."""
    nodes, exits, reentrant = run.outline()
    seen = {} if watcher is None else watcher.seen
    found = [seen.get(edge) if (leaf := leaf_of(edge[0])) is None else leaf for edge in exits]
    tensors = [tensor for tensor in found if tensor is not None]
    if reentrant or len(tensors) < len(found):
        return None
    return Captured(len(nodes), list(map(weakref.ref, tensors))), [t for t in tensors if not t.is_leaf or has_hooks(t)]


class VJPRequest(NamedTuple):
    """What backward asks of the node."""

    gradients: Gradients  # of its outputs
    sources: Sequence[Tensor]  # with the edges of the run's inputs, and none of their values
    nodes: list[Any]  # where each gradient will go: first the inputs', then those of the captured tensors
    wanted: list[bool]  # whether the pass has a use for each
    captured: Captured


def collapsed(
    outputs: list[Tensor], inputs: list[Tensor], captured: Captured, answer: Callable[[VJPRequest], Gradients]
) -> Sequence[Tensor]:
    """``outputs``, as those of one node. Call it when the run's graph has gone, and with it the run's own leaves."""
    tensors = [reference and reference() for reference in captured.tensors]
    references = [None if tensor is None else weakref.ref(tensor) for tensor in tensors]
    # Held as a saved tensor is, so that a pass which frees the graph frees all that ``answer`` refers to.
    with saved_tensors_hooks(lambda _: answer, lambda _: torch.empty(0)):
        task = weakref.ref(answer), len(inputs), Captured(captured.size, list(references))
        return RecomputeFunction.apply(task, outputs, *inputs, *[tensor for tensor in tensors if tensor is not None])


class RecomputeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, task: Any, outputs: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.task = task
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*sources)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        (answer, count, captured), sources = ctx.task, ctx.saved_tensors
        if all(grad is None for grad in grads):
            return (None,) * (2 + len(sources))
        nodes = [node for node, _ in ctx.next_functions]
        return None, None, *answer()(VJPRequest(grads, sources[:count], nodes, list(map(is_wanted, nodes)), captured))
