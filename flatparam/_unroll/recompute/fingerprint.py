"""A few numbers that stand for a tensor, so that a replay can be compared with a first run that is long gone."""

import torch
from torch import Tensor

from ..._torch import chunks

_BUCKETS = 61  # a prime, so that no weight's rows line up with them
_WIDE_ROW = 64 * _BUCKETS  # wide rows are summed several times as fast


def fingerprint(tensor: Tensor, origin: Tensor | None = None) -> Tensor:
    """Return the norm of ``tensor - origin``, and then 61 sums: of every 61st entry, from each offset."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    if tensor.numel() < chunks.MIN_NUMEL:
        values = (tensor.detach() if origin is None else tensor.detach() - origin.detach()).reshape(-1).to(dtype)
        rows = torch.constant_pad_nd(values, (0, -len(values) % _BUCKETS)).view(-1, _BUCKETS)
        return torch.cat([torch.linalg.vector_norm(values, dim=0, keepdim=True), rows.sum(0)])
    norms = []
    sums = []
    for chunk, origin_chunk in chunks.chunks(tensor, origin):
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
