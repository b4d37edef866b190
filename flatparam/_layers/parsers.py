"""Read the arguments of torch's linear, convolution and embedding functions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operations import Convolution, Embedding, Linear, Operation


class LayerCall(NamedTuple):
    """One call of an operation."""

    operation: Operation
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    unbatched: bool = False  # the input was given a batch dimension, which the output must lose


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> LayerCall | None:
    ordinary = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    return LayerCall(Linear(), input, weight, bias) if ordinary else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> LayerCall | None:
    """As in GPT-2's ``Conv1D``."""
    ordinary = not scales and isinstance(mat1, Tensor) and input.shape == mat2.shape[1:]
    return LayerCall(Linear(transposed=True), mat1, mat2, input) if ordinary else None


def _convolution(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> LayerCall | None:
    stride, dilation = _per_dim(stride, dims), _per_dim(dilation, dims)
    if padding == "same" and set(stride) == {1}:
        totals = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):  # the odd one goes at the end
            input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
    elif padding == "valid":
        padding = 0
    elif isinstance(padding, str):
        return None  # torch reports it
    operation = Convolution(stride, _per_dim(padding, dims), dilation, False, [0] * dims, groups)
    return _batched(operation, dims, input, weight, bias)


def _transposed(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> LayerCall:
    stride, padding, dilation, extra = (_per_dim(x, dims) for x in (stride, padding, dilation, output_padding))
    return _batched(Convolution(stride, padding, dilation, True, extra, groups), dims, input, weight, bias)


def _per_dim(option: int | Sequence[int], dims: int) -> list[int]:
    values = list(option) if isinstance(option, Sequence) else [option]
    return values * dims if len(values) == 1 else values


def _batched(operation: Operation, dims: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> LayerCall:
    unbatched = input.dim() == dims + 1
    return LayerCall(operation, input.unsqueeze(0) if unbatched else input, weight, bias, unbatched)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> LayerCall | None:
    return LayerCall(Embedding(padding_idx, scale_grad_by_freq), input, weight, None) if max_norm is None else None


# By torch function: read its arguments, or give None for a form that is not handled.
PARSERS: dict[Any, Callable[..., LayerCall | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.conv1d: partial(_convolution, 1),
    F.conv2d: partial(_convolution, 2),
    F.conv3d: partial(_convolution, 3),
    F.conv_transpose1d: partial(_transposed, 1),
    F.conv_transpose2d: partial(_transposed, 2),
    F.conv_transpose3d: partial(_transposed, 3),
    F.embedding: _embedding,
}
