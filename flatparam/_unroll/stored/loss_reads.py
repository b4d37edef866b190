"""Find the tensors that a loss function reads beside its arguments, by running it once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..._call import scope
from ..._call.deferred_checks import DeferredChecks
from ..._call.step_context import StepContext
from ..._torch.engine import next_node_number
from ..._torch.graph import Edge, node_number, walk
from ..._torch.rng import RandomState
from ..._torch.transforms import tensors_in, version
from ..._torch.types import Args, Kwargs, PyTree, TorchFunction
from ..batches import copy_batch
from ..gradient import LossFunction
from ..recompute.forward_context import on_copies_of_buffers


class LossReads(NamedTuple):
    tables: list[Tensor]  # those that it indexes outside the model, as in ``images[batch]``
    captured: list[Edge]  # those that get a gradient from it


def loss_reads(loss_fn: LossFunction, vector: Tensor, batch: PyTree) -> LossReads:
    """The random generators and the buffers stay as they are."""
    random_state = RandomState(vector.device)
    first_number = next_node_number()
    as_replay = scope.Scope(True, StepContext(True, DeferredChecks(), replaying=True))
    try:
        with on_copies_of_buffers(), _TableFinder() as finder:
            result = scope.run_in(as_replay, loss_fn, vector.detach().requires_grad_(), copy_batch(batch, torch.clone))
    finally:
        random_state.restore()
    new_numbers = range(first_number, next_node_number())
    roots = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None]
    captured = walk(roots, lambda edge: node_number(edge[0]) in new_numbers).exits
    return LossReads([table for table, before in finder.versions.items() if version(table) == before], captured)


class _TableFinder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.versions: dict[Tensor, int] = {}  # by table. One that the loss writes to is a log, and does not count
        self._made = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        is_lookup = getattr(func, "__name__", None) in ("__getitem__", "index_select", "gather") and args
        if is_lookup and not scope.current().calls and args[0] not in self._made:
            self.versions.setdefault(args[0], version(args[0]))
        result = func(*args, **(kwargs or {}))
        self._made.update((tensor, None) for tensor in tensors_in(result))
        return result


def edge_of(tensor: Tensor) -> Edge:
    node, output_number, *_ = get_gradient_edge(tensor)
    return node, output_number


def positions_in_graph(inputs: Sequence[Tensor], roots: Sequence[Edge]) -> list[int]:
    """Return where a walk from the ``roots`` meets each input, or -1. It tells apart inputs that have equal values."""
    order = {edge: position for position, edge in enumerate(dict.fromkeys(roots))}

    def note(edge: Edge) -> bool:
        order.setdefault(edge, len(order))
        return True

    walk([node for node, _ in roots], note)
    return [order.get(edge_of(tensor), -1) for tensor in inputs]
