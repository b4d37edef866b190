"""Evidence that a replay has used the same entries of what it captured, which its results cannot show.

``weights[epoch]`` has the same value at any epoch if all weights are 1, and yet its gradient goes elsewhere. So this
looks at what the nodes have saved, on the ways from the vector's own graph to the batch and to captured tensors.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.graph import Edge, Outline, node_number, saved_by
from .fingerprint import agree, fingerprint
from .saved import held_by

_PLAIN = Tensor, torch.nn.Parameter
_MOST = 2**16  # entries; what is larger is as a rule an activation, and the results speak for those


class GraphFingerprint(NamedTuple):
    settings: int  # a hash of the nodes' kinds, edges and numbers
    indices: list[Tensor]
    values: list[Tensor]

    def matches(self, first: "GraphFingerprint", dtype: torch.dtype, settings: bool) -> bool:
        if (settings and self.settings != first.settings) or list(map(len, self[1:])) != list(map(len, first[1:])):
            return False
        dtype = dtype if dtype.itemsize < 4 else torch.float32
        same_indices = all(map(torch.equal, self.indices, first.indices))
        return same_indices and all(agree(*pair, dtype) for pair in zip(self.values, first.values, strict=True))


def wiring(graph: Outline, vectors: Collection[Edge], point: Any, device: torch.device) -> GraphFingerprint:
    """``vectors`` are the edges to the vector and the state. ``point`` is the node of the vector that the loss got."""
    main, settings, tensors = {None, point}, [], []
    for node in sorted(graph.nodes, key=node_number):
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        aside = [edge[1] for edge in edges if edge[0] not in main and edge not in vectors]
        if len(aside) < len(edges):
            main.add(node)
        if aside:
            numbers, saved = saved_by(node)
            settings.append((type(node).__name__, *aside, *numbers))
            tensors += [t.detach() for t in map(held_by, saved) if type(t) in _PLAIN and t.layout == torch.strided]
    indices = [_checksum(t) for t in tensors if not (t.is_floating_point() or t.is_complex())]
    values = [t.reshape(-1).to(device, torch.float32) for t in tensors if t.is_floating_point() and t.numel() <= _MOST]
    # asinh keeps the largest values, such as a mask's, from hiding the others.
    sketches = [fingerprint(torch.cat(values).nan_to_num().asinh())[None]] if values else []
    return GraphFingerprint(
        hash(tuple(settings)), [torch.stack([t.to(device) for t in indices])] if indices else [], sketches
    )


def _checksum(indices: Tensor) -> Tensor:
    return (indices.reshape(-1).long() * torch.arange(1, indices.numel() + 1, device=indices.device).square()).sum()
