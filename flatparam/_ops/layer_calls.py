"""Linear, convolution and embedding calls, with their arguments parsed and their gradients written out.

Besides the usual backward pass, each can differentiate by one region of its weight at the cost of that region alone.
There are two ways: ``region_gradient`` is for the backward pass of a custom Function, and ``add_region_change`` leaves
the derivative to autograd. ``SliceHandler`` chooses between them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._selection.regions import ALL, Axis, Block, Region, Scattered, as_indices, is_all, select_along, whole_region
from .._torch.transforms import backward_is_transformed
from .._torch.types import TorchFunction

# For the input, the weight and the bias: whether each needs a gradient, and those gradients.
Needs = tuple[bool, bool, bool]
LayerGradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Operation(Protocol):
    """What a layer computes from its input, weight and bias. It is linear in the weight."""

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> LayerGradients:
        """Return the gradients of the input, weight and bias, or None where ``needs`` does not ask for one."""

    def region_input(self, input: Tensor, region: Region) -> Tensor:
        """Return the part of ``input`` that the gradient of ``region`` depends on."""

    def supports_region_gradient(self, region: Region) -> bool: ...

    def region_gradient(self, grad: Tensor, region_input: Tensor, weight: Tensor, region: Region) -> Tensor:
        """Return the gradient of ``region``, if possible without computing that of the weight's other entries."""

    def supports_region_change(self, region: Region) -> bool: ...

    def add_region_change(
        self, output: Tensor, input: Tensor, weight: Tensor, region: Region, change: Tensor
    ) -> Tensor:
        """Return what ``output`` would be with ``change`` added to ``region`` of the weight, in plain operations."""


def _input_axis(region: Region, transposed: bool) -> Axis:
    """Return the input features, or channels, that ``region`` reads."""
    if isinstance(region, Scattered):
        return ALL
    return region.rows if transposed else region.columns


def _output_axis(region: Region, transposed: bool) -> Axis:
    """Return the output features, or channels, that ``region`` adds to."""
    return _input_axis(region, not transposed)


def _add_along(output: Tensor, dim: int, axis: Axis, part: Tensor) -> Tensor:
    return output + part if is_all(axis) else output.index_add(dim, as_indices(axis, output, dim), part)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


@dataclass
class Linear:
    transposed: bool = False  # whether the weight has a row for each input, as in GPT-2's Conv1D

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight.T if self.transposed else weight, bias)

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> LayerGradients:
        needs_input, needs_weight, needs_bias = needs
        grad_input = grad_weight = grad_bias = None
        if needs_input:
            grad_input = grad @ (weight.T if self.transposed else weight)
        if needs_weight:
            grad_weight = self.region_gradient(grad, input, weight, whole_region(weight.shape))
        if needs_bias:
            grad_bias = _as_matrix(grad).sum(0)
        return grad_input, grad_weight, grad_bias

    def region_input(self, input: Tensor, region: Region) -> Tensor:
        return select_along(input, -1, _input_axis(region, self.transposed))

    def supports_region_gradient(self, region: Region) -> bool:
        return isinstance(region, Block) or region.pattern is not None

    def region_gradient(self, grad: Tensor, region_input: Tensor, weight: Tensor, region: Region) -> Tensor:
        grads = _as_matrix(select_along(grad, -1, _output_axis(region, self.transposed)))
        inputs = _as_matrix(region_input)
        left, right = (inputs, grads) if self.transposed else (grads, inputs)
        if isinstance(region, Block):
            return left.T @ right
        # The sampled product has no derivative, and no rule for vmap.
        if torch.is_grad_enabled() or backward_is_transformed(grad):
            return region.read(left.T @ right)
        return region.sampled_product(left, right)

    def supports_region_change(self, region: Region) -> bool:
        return isinstance(region, Block)

    def add_region_change(
        self, output: Tensor, input: Tensor, weight: Tensor, region: Region, change: Tensor
    ) -> Tensor:
        part = self.forward(self.region_input(input, region), change, None)
        return _add_along(output, output.dim() - 1, _output_axis(region, self.transposed), part)


@dataclass
class Convolution:
    """The options of ``torch.convolution``, in its order. The input has a batch dimension."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def _options(self) -> tuple[Sequence[int], Sequence[int], Sequence[int], bool, Sequence[int], int]:
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(input, weight, bias, *self._options())

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> LayerGradients:
        # One call shares its preparation among the three gradients. It may return more than it was asked for.
        needs_input, needs_weight, needs_bias = needs
        grad_input, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            grad, input, weight, grad.shape[1:2], *self._options(), needs
        )
        return (
            grad_input if needs_input else None,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
        )

    def region_input(self, input: Tensor, region: Region) -> Tensor:
        return select_along(input, 1, _input_axis(region, self.transposed))

    def supports_region_gradient(self, region: Region) -> bool:
        return isinstance(region, Block) and (self.groups == 1 or is_all(region.columns))

    def region_gradient(self, grad: Tensor, region_input: Tensor, weight: Tensor, region: Region) -> Tensor:
        assert isinstance(region, Block)
        grad = select_along(grad, 1, _output_axis(region, self.transposed))
        operation = self
        if self.groups > 1:
            # Each selected row becomes a group of its own, with a copy of the channels that its old group connects to.
            operation = replace(self, groups=region.shape[0])
            group_of_row = as_indices(region.rows, weight, 0) // (len(weight) // self.groups)
            if self.transposed:
                grad = self._select_groups(grad, group_of_row)
            else:
                region_input = self._select_groups(region_input, group_of_row)
        _, gradient, _ = operation.backward(grad, region_input, region.read(weight), (False, True, False))
        assert gradient is not None
        return gradient

    def _select_groups(self, tensor: Tensor, groups: Tensor) -> Tensor:
        return tensor.unflatten(1, (self.groups, -1))[:, groups].flatten(1, 2)

    def supports_region_change(self, region: Region) -> bool:
        return isinstance(region, Block) and self.groups == 1

    def add_region_change(
        self, output: Tensor, input: Tensor, weight: Tensor, region: Region, change: Tensor
    ) -> Tensor:
        part = self.forward(self.region_input(input, region), change, None)
        return _add_along(output, 1, _output_axis(region, self.transposed), part)


@dataclass
class Embedding:
    """An embedding lookup, whose input holds token ids.

    To avoid a tensor of the weight's size, a region is handled in a small table. That has a row for each row of a
    block, or for each token of the batch if the region is scattered. One spare row at the end takes all other tokens.
    """

    padding_idx: int | None
    scale_grad_by_freq: bool

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.embedding(input, weight, self.padding_idx, scale_grad_by_freq=self.scale_grad_by_freq)

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> LayerGradients:
        _, needs_weight, _ = needs
        if not needs_weight:
            return None, None, None
        return None, self.region_gradient(grad, input, weight, whole_region(weight.shape)), None

    def region_input(self, input: Tensor, region: Region) -> Tensor:
        return input

    def _table_rows(self, input: Tensor, weight: Tensor, region: Region) -> tuple[Tensor, int]:
        """Return the row of the small table for each token of the vocabulary, and the index of the spare row."""
        tokens = as_indices(region.rows, weight, 0) if isinstance(region, Block) else input.flatten().long()
        spare = tokens.shape[0]
        table_rows = torch.full(weight.shape[:1], spare, device=weight.device)
        return table_rows.index_put((tokens,), torch.arange(spare, device=weight.device)), spare

    def supports_region_gradient(self, region: Region) -> bool:
        return True

    def region_gradient(self, grad: Tensor, region_input: Tensor, weight: Tensor, region: Region) -> Tensor:
        table_rows, spare = self._table_rows(region_input, weight, region)
        if self.padding_idx is not None:
            table_rows[self.padding_idx] = spare
        if isinstance(region, Block):
            grad = select_along(grad, -1, region.columns)
        table = torch.ops.aten.embedding_dense_backward(
            grad, table_rows[region_input], spare + 1, spare, self.scale_grad_by_freq
        )
        if isinstance(region, Block):
            return table[:spare]
        tokens, columns = region.coordinates.unbind()
        rows = table_rows[tokens]
        return torch.where(rows < spare, table[rows, columns], 0)

    def supports_region_change(self, region: Region) -> bool:
        return True

    def add_region_change(
        self, output: Tensor, input: Tensor, weight: Tensor, region: Region, change: Tensor
    ) -> Tensor:
        table_rows, spare = self._table_rows(input, weight, region)
        if isinstance(region, Block):
            change = self._detach_padding(change, as_indices(region.rows, weight, 0)[:, None], weight)
            table = F.pad(change, (0, 0, 0, 1))  # the spare row
            output_axis = region.columns
        else:
            tokens, columns = region.coordinates.unbind()
            change = self._detach_padding(change, tokens, weight)
            table = torch.zeros(spare + 1, weight.shape[1], dtype=change.dtype, device=change.device)
            table = table.index_put((table_rows[tokens], columns), change, accumulate=True)
            output_axis = ALL
        part = F.embedding(table_rows[input], table, scale_grad_by_freq=self.scale_grad_by_freq)
        return _add_along(output, output.dim() - 1, output_axis, part)

    def _detach_padding(self, change: Tensor, tokens: Tensor, weight: Tensor) -> Tensor:
        """Return ``change``, whose entries belong to ``tokens``, with no gradient for those of the padding token."""
        if self.padding_idx is None:
            return change
        return torch.where(tokens == self.padding_idx % weight.shape[0], change.detach(), change)


# A convolution's option: one number for all spatial dimensions, or one for each.
_Sizes = int | list[int] | tuple[int, ...]


class LayerCall(NamedTuple):
    """One call of an operation."""

    operation: Operation
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    unbatched: bool = False  # whether the parser added a batch dimension to the input, which the output must lose


class ConvolutionArguments(NamedTuple):
    """The arguments of ``F.conv1d``, ``F.conv2d`` and ``F.conv3d``, with torch's names, order and defaults."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: _Sizes = 1
    padding: _Sizes | str = 0
    dilation: _Sizes = 1
    groups: int = 1

    def operation(self, dims: int) -> Convolution:
        """Return the operation for ``dims`` spatial dimensions. The padding must be given in numbers."""
        assert not isinstance(self.padding, str)
        stride = _per_dim(self.stride, dims)
        padding = _per_dim(self.padding, dims)
        dilation = _per_dim(self.dilation, dims)
        return Convolution(stride, padding, dilation, False, [0] * dims, self.groups)


def _parse_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> LayerCall | None:
    is_layer = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    return LayerCall(Linear(), input, weight, bias) if is_layer else None


def _parse_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: object) -> LayerCall | None:
    """Read ``addmm(bias, x, weight)``, as GPT-2's ``Conv1D`` calls it."""
    is_layer = not options and isinstance(mat1, Tensor) and input.shape == mat2.shape[1:]
    return LayerCall(Linear(transposed=True), mat1, mat2, input) if is_layer else None


def _parse_convolution(dims: int, *args: Any, **kwargs: Any) -> LayerCall | None:
    call = ConvolutionArguments(*args, **kwargs)
    if call.padding == "same" and set(_per_dim(call.stride, dims)) == {1}:
        call = _resolve_same_padding(call, dims)
    elif call.padding == "valid":
        call = call._replace(padding=0)
    elif isinstance(call.padding, str):
        return None  # torch will raise
    return _with_batch_dim(call.operation(dims), dims, call.input, call.weight, call.bias)


def _resolve_same_padding(call: ConvolutionArguments, dims: int) -> ConvolutionArguments:
    """Return ``call`` with its padding in numbers. Where the total is odd, the input gets one more zero at its end."""
    dilation = _per_dim(call.dilation, dims)
    totals = [step * (size - 1) for step, size in zip(dilation, call.weight.shape[2:], strict=True)]
    input = call.input
    if any(total % 2 for total in totals):
        input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
    return call._replace(input=input, padding=[total // 2 for total in totals])


def _parse_transposed_convolution(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
) -> LayerCall:
    operation = Convolution(
        stride=_per_dim(stride, dims),
        padding=_per_dim(padding, dims),
        dilation=_per_dim(dilation, dims),
        transposed=True,
        output_padding=_per_dim(output_padding, dims),
        groups=groups,
    )
    return _with_batch_dim(operation, dims, input, weight, bias)


def _per_dim(option: _Sizes, dims: int) -> list[int]:
    values = list(option) if isinstance(option, list | tuple) else [option]
    return values * dims if len(values) == 1 else values


def _with_batch_dim(operation: Operation, dims: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> LayerCall:
    unbatched = input.dim() == dims + 1
    return LayerCall(operation, input.unsqueeze(0) if unbatched else input, weight, bias, unbatched)


def _parse_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> LayerCall | None:
    if max_norm is not None:  # such a call writes to the weight
        return None
    return LayerCall(Embedding(padding_idx, scale_grad_by_freq), input, weight, None)


# Each parser takes the arguments of its torch function. It returns None for a call that must be left to torch.
PARSERS: dict[TorchFunction, Callable[..., LayerCall | None]] = {
    F.linear: _parse_linear,
    torch.addmm: _parse_addmm,
    F.conv1d: partial(_parse_convolution, 1),
    F.conv2d: partial(_parse_convolution, 2),
    F.conv3d: partial(_parse_convolution, 3),
    F.conv_transpose1d: partial(_parse_transposed_convolution, 1),
    F.conv_transpose2d: partial(_parse_transposed_convolution, 2),
    F.conv_transpose3d: partial(_parse_transposed_convolution, 3),
    F.embedding: _parse_embedding,
}
