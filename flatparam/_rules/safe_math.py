"""Square roots whose derivatives stay finite at zero."""

from collections.abc import Callable

import torch
from torch import Tensor


def safe_sqrt(value: Tensor) -> Tensor:
    """Return the square root, with slope 0 at 0. Its infinite slope there would make the whole meta-gradient NaN."""
    zero = value == 0
    return value.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def safe_norm(tensor: Tensor, reduce: Callable[[Tensor], Tensor] = lambda total: total) -> Tensor:
    """Return the 2-norm, in single precision at least. ``reduce`` may add other ranks' sums of squares."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    squares = (wide * wide.conj()).real if wide.is_complex() else wide * wide
    return safe_sqrt(reduce(squares.sum()))
