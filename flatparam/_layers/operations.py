"""Linear, convolution and embedding operations, with their options bound and their gradients written out.

Besides the usual backward pass, each can differentiate by one region of its weight at the cost of that region alone.
There are two ways: ``region_gradient`` is for the backward pass of a custom Function, and ``add_region_change`` leaves
the derivative to autograd. _slices/gradients.py chooses between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.transforms import backward_is_transformed
from .regions import ALL, Axis, Block, Region, Scattered, as_indices, is_all, select_along, whole_region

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
