"""A few numbers by which a replay shows that it has done what the first run did."""

import torch
from torch import Tensor

from .._torch.transforms import tensors_in
from .stage import Outcome

_BUCKETS = 61  # a prime, so that no weight's rows line up with them


def evidence(start: Tensor, outcome: Outcome) -> Tensor:
    """A row each for the gradient, the step, the loss and each tensor of aux."""
    rows = [_sketch(outcome.grad.detach())]
    if outcome.vector is not None:
        rows.append(_sketch(outcome.vector.detach() - start.detach()))
    others = [outcome.loss, *[tensor for tensor in tensors_in(outcome.aux) if tensor.requires_grad]]
    return torch.stack(rows + [_sketch(tensor.detach()).to(rows[0]) for tensor in others])


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Not bit for bit: some kernels add in a different order each time, on GPUs above all."""
    if found.shape != expected.shape:
        return False
    tolerance = min(max(100 * torch.finfo(dtype).eps, 0 if found.is_cpu else 1e-3), 0.05)
    close = (found - expected).abs() <= tolerance * expected[:, :1].abs()
    return bool((close | ~(found.isfinite() | expected.isfinite())).all())


def _sketch(vector: Tensor) -> Tensor:
    """The length of ``vector`` and then, for its direction, the sums of its entries in some buckets."""
    vector, wide = vector.reshape(-1), torch.promote_types(vector.dtype, torch.float32)
    whole = len(vector) - len(vector) % _BUCKETS
    sums = vector[:whole].view(-1, _BUCKETS).sum(0, dtype=wide)
    sums[: len(vector) - whole] += vector[whole:]
    return torch.cat([torch.linalg.vector_norm(vector, dtype=wide)[None], sums])
