"""Roots whose derivatives stay finite at zero."""

from collections.abc import Callable

import torch
from torch import Tensor


def root(value: Tensor) -> Tensor:
    """The square root, with slope 0 at 0. Its infinite slope there would make the whole meta-gradient NaN."""
    zero = value == 0
    return value.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def length(tensor: Tensor, total: Callable[[Tensor], Tensor] = lambda squares: squares) -> Tensor:
    """The norm, with finite derivatives at 0, and with no overflow in half precision."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    squares = (wide * wide.conj()).real if wide.is_complex() else wide * wide
    return root(total(squares.sum())).to(tensor.real.dtype if tensor.is_complex() else tensor.dtype)
