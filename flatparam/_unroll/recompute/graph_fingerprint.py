"""A fingerprint of how a microstep uses what it captures, which its results cannot show.

``loss_scales[epoch]`` has the same value at any epoch while all scales are 1, and yet its gradient goes elsewhere. So
this looks at what the nodes have saved, on every path from the vector's own computation to a captured tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._torch.chunks import chunks
from ..._torch.graph import node_number, saved_by
from .fingerprint import fingerprint, fingerprints_agree
from .function import ReplayMismatch, structure_behind
from .subgraph import Subgraph

_MAX_NUMEL_TO_JOIN = 2**16  # smaller tensors share one fingerprint, which saves many small operations


class _SavedFingerprint(NamedTuple):
    indices: Tensor  # a checksum of each saved integer or bool tensor
    values: Tensor  # fingerprints of the saved floating-point tensors


class GraphFingerprint(NamedTuple):
    structure: int  # a hash of those nodes' classes, edges and saved numbers
    saved: dict[torch.device, _SavedFingerprint]  # by device, because a copy to or from a GPU makes the host wait

    def compare(self, expected: "GraphFingerprint", dtype: torch.dtype) -> list[Tensor]:
        """Return bool scalars that are all True if the values agree. Raise ``ReplayMismatch`` if the graphs differ."""
        if self.structure != expected.structure or self._index_counts() != expected._index_counts():
            raise ReplayMismatch
        dtype = dtype if dtype.itemsize < 4 else torch.float32
        conditions = []
        for device, found in self.saved.items():
            conditions.append((found.indices == expected.saved[device].indices).all())
            conditions.append(fingerprints_agree(found.values, expected.saved[device].values, dtype))
        return conditions

    def _index_counts(self) -> dict[torch.device, int]:
        return {device: len(saved.indices) for device, saved in self.saved.items()}


def graph_fingerprint(subgraph: Subgraph) -> GraphFingerprint:
    structure, saved_tensors = _paths_to_captured(subgraph)
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in filter(_is_dense, saved_tensors):
        by_device.setdefault(tensor.device, []).append(tensor.detach())
    return GraphFingerprint(structure, {device: _fingerprint_saved(each, device) for device, each in by_device.items()})


def _fingerprint_saved(tensors: list[Tensor], device: torch.device) -> _SavedFingerprint:
    floats = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors if _is_inexact(t)]
    checksums = [_checksum(tensor) for tensor in tensors if not _is_inexact(tensor)]
    indices = torch.stack(checksums) if checksums else torch.empty(0, device=device)
    return _SavedFingerprint(indices, _fingerprint_values(floats, device))


def structure_hash(subgraph: Subgraph) -> int:
    """Return the ``structure`` alone. It is for a checkpointed block, all of whose activations are on such paths."""
    return _paths_to_captured(subgraph)[0]


def _paths_to_captured(subgraph: Subgraph) -> tuple[int, list[Tensor]]:
    """Return a hash of the nodes that send a gradient towards a captured tensor, and the tensors that they saved."""
    dependents: set[Node | None] = {node for node, _ in subgraph.inputs}  # they depend on the vector or the state
    captured_names = {edge: f"captured {i}" for i, edge in enumerate(subgraph.captured_edges)}
    structure = []
    tensors = []
    for node in sorted(subgraph.nodes, key=node_number):
        edges = node.next_functions
        if any(below in dependents for below, _ in edges):
            dependents.add(node)
        # For each such edge: the operand that it is for, and the captured tensor or the output that it leads to.
        towards_captured = [
            (operand, captured_names.get((below, output), output))
            for operand, (below, output) in enumerate(edges)
            if below is not None and below not in dependents
        ]
        if towards_captured:
            saved = saved_by(node)
            structure.append((type(node).__name__, towards_captured, saved.numbers, structure_behind(node)))
            tensors += saved.tensors
    return hash(repr(structure)), tensors


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _checksum(indices: Tensor) -> Tensor:
    return (indices.reshape(-1).long() * torch.arange(1, indices.numel() + 1, device=indices.device).square()).sum()


def _fingerprint_values(tensors: list[Tensor], device: torch.device) -> Tensor:
    def compressed(values: Tensor) -> Tensor:
        # asinh keeps the largest values, such as an attention mask's, from hiding the others.
        return fingerprint(values.float().nan_to_num().asinh_())

    small = [t.reshape(-1).float() for t in tensors if t.numel() <= _MAX_NUMEL_TO_JOIN]
    rows = [compressed(torch.cat(small) if small else torch.zeros(1, device=device))]
    for tensor in tensors:
        if tensor.numel() > _MAX_NUMEL_TO_JOIN:
            rows.append(torch.stack([compressed(chunk) for (chunk,) in chunks(tensor)]).sum(0))
    return torch.stack(rows)
