"""A few numbers that stand for a vector, and whether two sets of them agree."""

import torch
from torch import Tensor

from ..._rules.chunked_adam import SHORTEST, chunks

_BUCKETS = 61  # a prime, so that no weight's rows line up with them
_ROWS = 64  # wide rows are summed several times as fast


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Not bit for bit: some kernels add in a different order each time, on GPUs above all."""
    if found.shape != expected.shape:
        return False
    tolerance = min(max(100 * torch.finfo(dtype).eps, 0 if found.is_cpu else 1e-3), 0.05)
    close = (found - expected).abs() <= tolerance * expected[:, :1].abs()
    diverged = ~(found[:, :1].isfinite() | expected[:, :1].isfinite())  # then the gradient is NaN, as it should be
    return bool((close | diverged).all())


def fingerprint(vector: Tensor, origin: Tensor | None = None) -> Tensor:
    """The length of ``vector - origin`` and then, for its direction, the sums of its entries in some buckets."""
    wide, lengths, sums = torch.promote_types(vector.dtype, torch.float32), [], []
    if vector.numel() < SHORTEST:  # then each operation's overhead counts, and not the memory
        values = (vector.detach() if origin is None else vector.detach() - origin.detach()).reshape(-1).to(wide)
        buckets = torch.constant_pad_nd(values, (0, -len(values) % _BUCKETS)).view(-1, _BUCKETS)
        return torch.cat([torch.linalg.vector_norm(values, dim=0, keepdim=True), buckets.sum(0)])
    for piece, start in chunks(vector, origin):
        piece = piece if start is None else piece - start
        lengths.append(torch.linalg.vector_norm(piece, dtype=wide))
        sums.append(_folded(_folded(piece, _BUCKETS * _ROWS, wide), _BUCKETS, wide))
    return torch.cat([torch.linalg.vector_norm(torch.stack(lengths))[None], torch.stack(sums).sum(0)])


def _folded(vector: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    whole = len(vector) - len(vector) % width
    sums = vector[:whole].view(-1, width).sum(0, dtype=dtype)
    sums[: len(vector) - whole] += vector[whole:]
    return sums
