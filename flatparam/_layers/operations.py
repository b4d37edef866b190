"""Linear, convolution and embedding calls, with their options bound and their gradients spelled out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

Rows = slice | Tensor
Needs = tuple[bool, bool, bool]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Operation(Protocol):
    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> Gradients:
        """The gradients of the input, weight and bias, where ``needs`` asks for them."""

    def row_gradient(self, grad: Tensor, input: Tensor, weight: Tensor, rows: Rows) -> Tensor:
        """The gradient of ``weight[rows]``, without that of the other rows."""


class Linear:
    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight, bias)

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> Gradients:
        return (
            grad @ weight if needs[0] else None,
            _matrix(grad).T @ _matrix(input) if needs[1] else None,
            _matrix(grad).sum(0) if needs[2] else None,
        )

    def row_gradient(self, grad: Tensor, input: Tensor, weight: Tensor, rows: Rows) -> Tensor:
        return _matrix(grad[..., rows]).T @ _matrix(input)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


@dataclass
class Convolution:
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def _options(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(input, weight, bias, *self._options())

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> Gradients:
        # One call shares its preparation among the three gradients.
        found = torch.ops.aten.convolution_backward(grad, input, weight, grad.shape[1:2], *self._options(), needs)
        return found[0] if needs[0] else None, found[1] if needs[1] else None, found[2] if needs[2] else None

    def row_gradient(self, grad: Tensor, input: Tensor, weight: Tensor, rows: Rows) -> Tensor:
        # A row is an output channel, or an input channel if transposed.
        along, across = (input, grad) if self.transposed else (grad, input)
        along, selected, groups = along[:, rows], weight[rows], 1
        if self.groups > 1:  # each row becomes a group, with its own group's channels
            group = torch.arange(len(weight), device=weight.device)[rows] // (len(weight) // self.groups)
            across, groups = across.unflatten(1, (self.groups, -1))[:, group].flatten(1, 2), len(selected)
        input, grad = (along, across) if self.transposed else (across, along)
        gradient = replace(self, groups=groups).backward(grad, input, selected, (False, True, False))[1]
        assert gradient is not None
        return gradient


@dataclass
class Embedding:
    padding_idx: int | None
    scale_grad_by_freq: bool

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.embedding(input, weight, self.padding_idx)

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> Gradients:
        return None, self.row_gradient(grad, input, weight, slice(None)) if needs[1] else None, None

    def row_gradient(self, grad: Tensor, input: Tensor, weight: Tensor, rows: Rows) -> Tensor:
        # Renumber the tokens by their place among the rows; all the others become padding.
        selected = torch.arange(len(weight), device=weight.device)[rows]
        count = len(selected)
        place = selected.new_full(weight.shape[:1], count)
        place[selected] = torch.arange(count, device=weight.device)
        if self.padding_idx is not None:
            place[self.padding_idx] = count
        backward = torch.ops.aten.embedding_dense_backward
        return backward(grad, place[input], count + 1, count, self.scale_grad_by_freq)[:count]


class Use(NamedTuple):
    """One call of an operation."""

    operation: Operation
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    unbatched: bool = False  # the input was given a batch dimension, which the output must lose


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Use | None:
    ordinary = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    return Use(Linear(), input, weight, bias) if ordinary else None


def _convolution(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Use | None:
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
) -> Use:
    stride, padding, dilation, extra = (_per_dim(x, dims) for x in (stride, padding, dilation, output_padding))
    return _batched(Convolution(stride, padding, dilation, True, extra, groups), dims, input, weight, bias)


def _per_dim(option: int | Sequence[int], dims: int) -> list[int]:
    values = list(option) if isinstance(option, Sequence) else [option]
    return values * dims if len(values) == 1 else values


def _batched(operation: Operation, dims: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> Use:
    unbatched = input.dim() == dims + 1
    return Use(operation, input.unsqueeze(0) if unbatched else input, weight, bias, unbatched)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Use | None:
    return Use(Embedding(padding_idx, scale_grad_by_freq), input, weight, None) if max_norm is None else None


# By torch function: read its arguments, or give None for a form that is not handled.
PARSERS: dict[Any, Callable[..., Use | None]] = {
    F.linear: _linear,
    F.conv1d: partial(_convolution, 1),
    F.conv2d: partial(_convolution, 2),
    F.conv3d: partial(_convolution, 3),
    F.conv_transpose1d: partial(_transposed, 1),
    F.conv_transpose2d: partial(_transposed, 2),
    F.conv_transpose3d: partial(_transposed, 3),
    F.embedding: _embedding,
}
