"""Look at a part of the autograd graph, and at the backward pass that is running through it.

torch has public names for nodes and edges, but none for a node's age or for the settings of the running pass.
No upstream request for them is known.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._undo import UndoStack

Edge = tuple[Any, int]  # a node, and which of its outputs

pass_number = torch._C._current_graph_task_id
pass_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


class Outline(NamedTuple):
    nodes: set[Any]
    exits: list[Edge]  # in an order that only depends on the part's shape
    reentrant: bool  # whether it has a checkpoint that works under ``.backward()`` alone


def outline(roots: Iterable[Any], numbers: range, entry: Any, older: Collection[Any] = ()) -> Outline:
    """The part of the graph below ``roots`` and above ``entry`` whose nodes have ``numbers``.

    Each thread counts its nodes alone, so those that are known to be ``older`` are left out whatever their number.
    """
    seen, reentrant = {None, entry}, False
    exits: dict[Edge, None] = {}
    pending = [node for node in dict.fromkeys(roots) if node is not entry]
    seen.update(pending)
    while pending:
        node = pending.pop()
        reentrant = reentrant or type(node).__name__ == "CheckpointFunctionBackward"
        for edge in node.next_functions:
            if (below := edge[0]) in seen:
                continue
            if below._sequence_nr() in numbers and below not in older:
                seen.add(below)
                pending.append(below)
            else:
                exits[edge] = None
    return Outline(seen - {None, entry}, list(exits), reentrant)


def everything_above(root: Any, floor: Collection[Any]) -> set[Any]:
    """The nodes that a backward pass from ``root`` can reach without passing one of ``floor``, leaves apart."""
    return outline([root], range(2**63), None, set(floor)).nodes


def saved_by(node: Any) -> tuple[list[Any], list[Any]]:
    """The numbers that ``node`` has saved, and its tensors as they are packed. Unpacking could run any code."""
    numbers, tensors = _saved_names(node.__class__)
    found = [getattr(node, name) for name in tensors]
    packed = [each.data for one in found for each in (one if isinstance(one, tuple) else [one]) if each is not None]
    return [value for name in numbers if isinstance(value := getattr(node, name), int | tuple)], packed


@cache
def _saved_names(kind: type) -> tuple[list[str], list[str]]:
    names = dir(kind)
    tensors = [name for name in names if name.startswith("_raw_saved_")]
    return [name for name in names if name.startswith("_saved_") and f"_raw{name}" not in tensors], tensors


def node_number(node: Any) -> int:
    return node._sequence_nr()


def leaf_of(node: Any) -> Tensor | None:
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def is_wanted(node: Any) -> bool:
    """Whether the running pass has any use for a gradient that is sent to ``node``."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch does not answer for a leaf that autograd.grad was asked for
        return True


def after_this_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def mute(undo: UndoStack, tensor: Tensor) -> None:
    """Until ``undo`` is unwound, keep gradients from the hooks of ``tensor`` and from its ``retain_grad``."""
    if hooks := tensor._backward_hooks:
        undo.callback(partial(hooks.update, dict(hooks)))
        hooks.clear()
    if tensor.retains_grad:
        undo.callback(partial(setattr, tensor, "grad", tensor.grad))
