"""Which parts of a vector get a gradient. Autograd gives zeros for the others, where a plain model has None.

A model's weights are cut from the vector by one operation. So the parts are those of its results that lead to the
loss: in autograd's graph or, under ``torch.compile``, in the graph that is being traced.
"""

import re
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import Node, get_gradient_edge

from .compiler import example_of, name_of, run_while_compiling, traced_nodes
from .long_vectors import is_unpacking

# The start and the stop of each used part of a vector, or None if all of it may be used.
UsedSpans = tuple[tuple[int, int], ...] | None
# What a loss may do to the vector before a call, such as masking it: the traced operations, and autograd's nodes.
_ENTRYWISE = {"view_as", "contiguous", "clone", "to", "add", "sub", "mul", "truediv", "where"}
_SPLIT = "SplitWithSizesBackward0"
_ENTRYWISE_NODE = re.compile(r"(View|Clone|ToCopy|Add|Sub|Mul|Div|Where)Backward\d")


def unpacking_node_of(weight: Tensor) -> Node | None:
    """Return the node that has cut ``weight`` from its vector. It has an output for each weight."""
    node = weight.grad_fn
    while node is not None and not (is_unpacking(node) or node.name() == _SPLIT):
        node = node.next_functions[0][0] if node.next_functions else None
    return node


def _cut_sizes(node: Any) -> Sequence[int] | None:
    if is_unpacking(node):
        return [template.numel() for template in node.templates]
    return node._saved_split_sizes if node.name() == _SPLIT else None


def _spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(sizes, initial=0)))


def used_spans(loss: Tensor, vector: Tensor, older: Collection[Node]) -> UsedSpans:
    """Return the parts of ``vector`` to which the graph of ``loss`` leads. The ``older`` nodes lead to none."""
    vector_node = get_gradient_edge(vector).node
    users: dict[Node, list[tuple[Node, int]]] = {}  # for each node: those that use it, and which of its outputs
    waiting: list[Any] = [get_gradient_edge(loss).node]
    while waiting:
        node = waiting.pop()
        for below, output in node.next_functions:
            if below in users:
                users[below].append((node, output))
            elif below is not None:
                users[below] = [(node, output)]
                if below is not vector_node and below not in older:
                    waiting.append(below)
    found: set[tuple[int, int]] = set()
    aliases = [vector_node]  # the vector, and what is computed from it entry by entry
    for alias in aliases:
        if alias not in users:  # it is the loss itself
            return None
        for node, _ in users[alias]:
            sizes = _cut_sizes(node)
            if sizes is not None and sum(sizes) == vector.numel() and node in users:
                spans = _spans(sizes)
                found.update(spans[output] for _, output in users[node])
            elif not _ENTRYWISE_NODE.fullmatch(node.name()):
                return None
            elif node not in aliases:
                aliases.append(node)
    return tuple(found)


_IN_PLACE = re.compile(r"[a-z]\w*_|_*(setitem|iadd|isub|imul|itruediv)_*")


@run_while_compiling
def traced_used_spans(node_count: int) -> UsedSpans:
    """``used_spans`` under the compiler. The vector is the first node since ``node_count``, and the loss the last."""
    nodes = traced_nodes()[node_count:]
    live = _ancestors([nodes[-1]], nodes)
    found: list[tuple[int, int]] = []
    aliases = [nodes[0]]
    while aliases:
        for node in live.intersection(aliases.pop().users):
            if name_of(node) == "split_with_sizes":
                spans = _spans([part.numel() for part in example_of(node)])
                found += [spans[output] for output in _live_outputs(node, live)]
            elif name_of(node) in _ENTRYWISE:
                aliases.append(node)
            else:
                return None
    return tuple(found)


@run_while_compiling
def traced_used_weights(node_count: int, output_count: int) -> tuple[int, ...]:
    """Return the positions of the weights that lead to the outputs of a call.

    The call's nodes are those since ``node_count``, and its outputs are the last ``output_count`` of them.
    """
    nodes = traced_nodes()[node_count:]
    live = _ancestors(nodes[len(nodes) - output_count :], nodes)
    cut = next((node for node in nodes if name_of(node) == "split_with_sizes"), None)
    return () if cut is None else tuple(_live_outputs(cut, live))


def _live_outputs(cut: fx.Node, live: set[fx.Node]) -> list[Any]:
    return sorted(part.args[1] for part in live.intersection(cut.users))


def _ancestors(outputs: list[fx.Node], nodes: list[fx.Node]) -> set[fx.Node]:
    """Return ``outputs``, and those of ``nodes`` to which a gradient can go from them."""
    # A write in place may reach an output through no edge of this graph.
    waiting = [*outputs, *[node for node in nodes if _IN_PLACE.fullmatch(name_of(node))]]
    found = set(waiting)
    while waiting:
        for node in waiting.pop().all_input_nodes:
            if node not in found and getattr(example_of(node), "requires_grad", True):
                found.add(node)
                waiting.append(node)
    return found
