"""Spare the inner gradients of the weights that lie wholly outside ``unroll``'s mask."""

from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._call.step_context import Unpack
from .._selection.layout import Layout
from .._torch.autograd import edges_of, has_any_gradient_hooks, walk
from .._torch.types import PyTree
from .carry import nodes_of

# Gives the names of a layout's tensors that have an entry in the mask.
NamesInMask = Callable[[Layout], Collection[str]]


def names_in_mask(mask: Tensor) -> NamesInMask:
    @cache
    def names(layout: Layout) -> list[str]:
        in_mask = torch.stack([part.any() for part in layout.unpack(mask).values()]).tolist()
        return [name for name, is_touched in zip(layout.shapes, in_mask, strict=True) if is_touched]

    return names


class _Aliases(NamedTuple):
    in_mask: Tensor
    outside_mask: Tensor


class MaskShortcut:
    """Keeps the inner gradient of one loss at ``vector`` out of the layers that have no entry in the mask.

    All of a call's weights are normally views from one graph node, so asking for any gradient computes them all. Here
    the tensors that the mask touches are cut from one alias of the vector, and the others from a second. The inner
    gradient is then asked of the first alias alone. The meta-gradient still goes through both.
    """

    def __init__(self, vector: Tensor, in_mask: NamesInMask) -> None:
        self._vector = vector
        self._names_in_mask = in_mask
        self._aliases: list[_Aliases] = []  # for each call

    def unpack(self, layout: Layout, default_unpack: Unpack) -> dict[str, Tensor]:
        """Return the weights for one call."""
        aliases = _Aliases(self._vector.view_as(self._vector), self._vector.view_as(self._vector))
        self._aliases.append(aliases)
        in_mask = default_unpack(aliases.in_mask)
        return default_unpack(aliases.outside_mask) | {name: in_mask[name] for name in self._names_in_mask(layout)}

    def inputs_for(self, loss: Tensor, carry: PyTree) -> list[Tensor]:
        """Return the aliases whose gradients add up to the masked one, or none if ``loss`` has another path."""
        if not self._aliases or has_any_gradient_hooks(self._vector) or self._vector.retains_grad:
            return []
        vector_node = get_gradient_edge(self._vector).node
        earlier = {vector_node, *nodes_of(carry)}
        nodes = walk([get_gradient_edge(loss).node], lambda edge: edge[0] not in earlier).nodes
        others = nodes - {alias.grad_fn for aliases in self._aliases for alias in aliases}
        if vector_node in nodes or any(below is vector_node for node in others for below, _ in edges_of(node)):
            return []
        return [aliases.in_mask for aliases in self._aliases if aliases.in_mask.grad_fn in nodes]
