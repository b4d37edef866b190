"""``torch.autograd.grad`` in a compiled loss, as for a gradient penalty.

The compiler takes the inner gradient with ``torch.func.grad``, which has a graph of its own. In that graph only the
vector requires grad, and torch forbids making any other tensor do so. But the graph is an ordinary one, so without that
ban, ``autograd.grad`` works on it, and all that it computes is also recorded for the meta-gradient.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import map_arg

from ..._ops.vocabulary_loss import LINEAR_CROSS_ENTROPY, linear_cross_entropy
from ..._torch.compiler import example_of, one_node, run_while_compiling, traced_node_count, traced_nodes
from ..._torch.modes import FunctionMode, mode_on_top
from ..._torch.transforms import is_in_innermost_grad, requiring_grad_allowed
from ..._torch.trees import is_inexact, is_sequence, map_tensors, sequence_like, tensors_in
from ..._torch.types import Args, Kwargs, PyTree, TorchFunction
from ..step import LossInputs

_CAPTURED = "the loss takes a gradient by a tensor that it captures. Pass that tensor in batches"


class TracedBatch:
    """A ``batch``, and the keys that lead to each of its float tensors.

    The compiler guards all that traced code looks at. So a search for the tensors in that code would compile again for
    each new id or text in a batch, even if the loss ignores those.
    """

    def __init__(self, batch: PyTree) -> None:
        self.batch = batch
        self.paths = tuple(_paths_to_floats(batch))


def _paths_to_floats(tree: PyTree) -> Iterator[tuple[Hashable, ...]]:
    if isinstance(tree, Tensor) and _can_have_gradient(tree):
        yield ()
    for key, item in tree.items() if type(tree) is dict else enumerate(tree) if is_sequence(tree) else ():
        yield from ((key, *path) for path in _paths_to_floats(item))


def _can_have_gradient(tensor: Tensor) -> bool:
    return is_inexact(tensor) and tensor.layout == torch.strided and not tensor.is_nested


@contextmanager
def allowing_gradients(inputs: LossInputs) -> Iterator[LossInputs]:
    """A context for tracing a loss. It gives the ``inputs``, whose batch is traced, as tensors of the inner graph."""
    node_count = traced_node_count()
    batch = inputs.batch.batch
    for path in inputs.batch.paths:
        batch = _with_alias_at(path, batch)
    carry = map_tensors(lambda tensor: _alias(tensor) if _can_have_gradient(tensor) else tensor, inputs.carry)
    with mode_on_top(_TracedLossMode()):
        yield LossInputs(batch, carry, inputs.scale)
    _refuse_gradients_by_captured(node_count)


def _with_alias_at(path: tuple[Any, ...], tree: PyTree) -> PyTree:
    if not path:
        return _alias(tree)
    items: Any = dict(tree) if type(tree) is dict else list(tree)
    items[path[0]] = _with_alias_at(path[1:], items[path[0]])
    return items if type(tree) is dict else sequence_like(tree, items)


@one_node
def _alias(tensor: Tensor) -> Tensor:
    """Return ``tensor`` in the inner graph, where it requires grad if it does outside."""
    alias = tensor.view_as(tensor)
    return _requires_grad(alias).view_as(alias) if tensor.requires_grad else alias


class _TracedLossMode(FunctionMode):
    """Replaces what ``torch.func.grad`` would refuse, while the compiler traces a loss."""

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if getattr(func, "__name__", None) == "requires_grad_":
            return _requires_grad(*args, **kwargs)
        if func is LINEAR_CROSS_ENTROPY:  # at first order too, since torch's chunks do not work under torch.func
            return linear_cross_entropy(*args, **kwargs)
        return func(*args, **kwargs)


@one_node
def _requires_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    if not is_in_innermost_grad(tensor):
        raise RuntimeError(_CAPTURED)
    with requiring_grad_allowed():
        return tensor.requires_grad_(requires_grad)


@run_while_compiling
def _refuse_gradients_by_captured(node_count: int) -> None:
    """Raise if a later node takes a gradient for a tensor outside the inner graph, which could silently be None."""
    for node in traced_nodes()[node_count:]:
        if node.target is torch.autograd.grad:
            inputs = map_arg(node.kwargs["inputs"] if "inputs" in node.kwargs else node.args[1], example_of)
            if not all(map(is_in_innermost_grad, tensors_in(inputs))):
                raise RuntimeError(_CAPTURED)
