"""A few numbers that stand for a tensor or a graph, so that a replay can be compared with a first run that is gone."""

import zlib
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._ops.ruled import is_plain_parameter
from .._torch.autograd import node_number, saved_by
from .._torch.long_vectors import MIN_NUMEL, chunks
from .._torch.trees import is_inexact
from .subgraph import ReplayMismatch, Subgraph, structure_behind

_BUCKETS = 61  # a prime, so that no weight's rows line up with them
_WIDE_ROW = 64 * _BUCKETS  # wide rows are summed several times as fast


def fingerprint(tensor: Tensor, origin: Tensor | None = None) -> Tensor:
    """Return the norm of ``tensor - origin``, and then 61 sums: of every 61st entry, from each offset."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    if tensor.numel() < MIN_NUMEL:
        values = (tensor.detach() if origin is None else tensor.detach() - origin.detach()).reshape(-1).to(dtype)
        rows = torch.constant_pad_nd(values, (0, -len(values) % _BUCKETS)).view(-1, _BUCKETS)
        return torch.cat([torch.linalg.vector_norm(values, dim=0, keepdim=True), rows.sum(0)])
    norms = []
    sums = []
    for chunk, origin_chunk in chunks(tensor, origin):
        values = chunk if origin is None else chunk - origin_chunk
        norms.append(torch.linalg.vector_norm(values, dtype=dtype))
        sums.append(_sum_rows(_sum_rows(values, _WIDE_ROW, dtype), _BUCKETS, dtype))
    return torch.cat([torch.linalg.vector_norm(torch.stack(norms))[None], torch.stack(sums).sum(0)])


def _sum_rows(vector: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return the sum of the rows that ``vector`` has at this ``width``. The last row may be short."""
    full = len(vector) - len(vector) % width
    sums = vector[:full].view(-1, width).sum(0, dtype=dtype)
    sums[: len(vector) - full] += vector[full:]
    return sums


def fingerprints_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Compare two stacks of fingerprints of tensors of this ``dtype``, each relative to its norm. Return a bool scalar.

    They need not agree bit for bit, since a few operations have no deterministic kernel, on GPUs above all.
    """
    if found.shape != expected.shape:
        return torch.tensor(False, device="cpu")
    if found.is_cpu and torch.equal(found, expected):  # as nearly always, and in a tenth of the time
        return torch.ones((), dtype=torch.bool, device="cpu")
    tolerance = min(max(100 * torch.finfo(dtype).eps, 0 if found.is_cpu else 1e-3), 0.05)
    found_norms = found[:, :1]
    expected_norms = expected[:, :1]
    close = (found - expected).abs() <= tolerance * expected_norms.abs()
    diverged = ~(found_norms.isfinite() | expected_norms.isfinite())  # such a pair cannot be compared
    return (close | diverged).all()


# A fingerprint of how a microstep uses what it captures, which its results cannot show.
#
# ``loss_scales[epoch]`` has the same value at any epoch while all scales are 1, and yet its gradient goes elsewhere. So
# this looks at what the nodes have saved, on every path from the vector's own computation to a captured tensor.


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
    floats = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors if is_inexact(t)]
    checksums = [_index_checksum(tensor) for tensor in tensors if not is_inexact(tensor)]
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
    return zlib.crc32(repr(structure).encode()), tensors


def _is_dense(tensor: Tensor) -> bool:
    return (type(tensor) is Tensor or is_plain_parameter(tensor)) and tensor.layout == torch.strided


def _index_checksum(indices: Tensor) -> Tensor:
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


# What the user is told when a step or a checkpointed block gives another result the second time.


def step_differs(step: int, nondeterministic: Collection[str]) -> str:
    """``nondeterministic`` names the operations of the step for which torch had no deterministic kernel."""
    return (
        f"mode='recompute' ran step {step} again and got another result, so the gradient would be wrong. "
        + _about_kernels(nondeterministic, "use mode='full'")
        + "loss_fn and the rule must give the same values until backward() is done: they must not draw from an "
        "iterator or a generator of their own, an extension's kernels must be deterministic, and nothing that they "
        "use (a loop variable, a buffer, a tensor or its requires_grad, a setting such as TF32) may change. Pass such "
        "things in batches, and what one step hands to the next, such as a layer's state, in carry=."
    )


def block_differs(nondeterministic: Collection[str]) -> str:
    return (
        "a checkpointed block gave another result when it ran again, so the gradient would be wrong. "
        + _about_kernels(nondeterministic, "move it out of the checkpoint")
        + "Nothing that it uses (a loop variable, a list, a generator, spectral norm's buffers) may change until "
        "backward() is done, and an extension's kernels must be deterministic. Pass such things as its arguments, or "
        "take the checkpoint away."
    )


def _about_kernels(operations: Collection[str], way_out: str) -> str:
    if not operations:
        return ""
    return (
        f"torch has no deterministic kernel on this device for {', '.join(sorted(operations))}, which is the likely "
        f"cause. Replace that operation, run it on the CPU, compute in float64, or {way_out}. If it is not the cause: "
    )
