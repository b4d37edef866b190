"""Linear, convolution and embedding calls, with their options bound and their gradients spelled out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.transforms import is_batched
from .regions import ALL, Axis, Block, Region, Scattered, along, is_all, listed

Needs = tuple[bool, bool, bool]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Operation(Protocol):
    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> Gradients:
        """The gradients of the input, weight and bias, where ``needs`` asks for them."""

    def isolates(self, region: Region) -> bool:
        """Whether ``gradient`` can do ``region``."""

    def needed(self, input: Tensor, region: Region) -> Tensor:
        """As much of ``input`` as the gradient of ``region`` depends on."""

    def gradient(self, grad: Tensor, needed: Tensor, weight: Tensor, region: Any) -> Tensor:
        """The gradient of ``region``, without that of the other entries."""

    def corrects(self, region: Region) -> bool:
        """Whether ``corrected`` can do ``region``."""

    def corrected(self, output: Tensor, input: Tensor, weight: Tensor, region: Any, change: Tensor) -> Tensor:
        """What ``output`` would be with ``change`` added to ``region``, in plain operations."""


def _ends(region: Region, transposed: bool) -> tuple[Axis, Axis]:
    """The outputs and the inputs that ``region`` connects."""
    if isinstance(region, Scattered):
        return ALL, ALL
    return (region.columns, region.rows) if transposed else (region.rows, region.columns)


def _add(output: Tensor, dim: int, axis: Axis, part: Tensor) -> Tensor:
    return output + part if is_all(axis) else output.index_add(dim, listed(axis, output, dim), part)


@dataclass
class Linear:
    transposed: bool = False  # the weight's rows are the inputs

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight.T if self.transposed else weight, bias)

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> Gradients:
        return (
            grad @ (weight.T if self.transposed else weight) if needs[0] else None,
            self.gradient(grad, input, weight, Block(ALL, ALL, weight.shape)) if needs[1] else None,
            _matrix(grad).sum(0) if needs[2] else None,
        )

    def isolates(self, region: Region) -> bool:
        return isinstance(region, Block) or region.compressed is not None

    def needed(self, input: Tensor, region: Region) -> Tensor:
        return along(input, -1, _ends(region, self.transposed)[1])

    def gradient(self, grad: Tensor, needed: Tensor, weight: Tensor, region: Region) -> Tensor:
        errors, inputs = _matrix(along(grad, -1, _ends(region, self.transposed)[0])), _matrix(needed)
        left, right = (inputs, errors) if self.transposed else (errors, inputs)
        if isinstance(region, Block):
            return left.T @ right
        # The sampled product has no derivative, and no rule for vmap.
        return (
            region.read(left.T @ right) if torch.is_grad_enabled() or is_batched(grad) else region.product(left, right)
        )

    def corrects(self, region: Region) -> bool:
        return isinstance(region, Block)

    def corrected(self, output: Tensor, input: Tensor, weight: Tensor, region: Block, change: Tensor) -> Tensor:
        part = self.forward(self.needed(input, region), change, None)
        return _add(output, output.dim() - 1, _ends(region, self.transposed)[0], part)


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

    def isolates(self, region: Region) -> bool:
        return isinstance(region, Block) and (self.groups == 1 or is_all(region.columns))

    def needed(self, input: Tensor, region: Region) -> Tensor:
        return along(input, 1, _ends(region, self.transposed)[1])

    def gradient(self, grad: Tensor, needed: Tensor, weight: Tensor, region: Block) -> Tensor:
        grad, groups = along(grad, 1, _ends(region, self.transposed)[0]), 1
        if self.groups > 1:  # each row becomes a group, with its own group's channels on the other side
            group, groups = listed(region.rows, weight, 0) // (len(weight) // self.groups), region.shape[0]
            across = (grad if self.transposed else needed).unflatten(1, (self.groups, -1))[:, group].flatten(1, 2)
            grad, needed = (across, needed) if self.transposed else (grad, across)
        gradient = replace(self, groups=groups).backward(grad, needed, region.read(weight), (False, True, False))[1]
        assert gradient is not None
        return gradient

    def corrects(self, region: Region) -> bool:
        return isinstance(region, Block) and self.groups == 1

    def corrected(self, output: Tensor, input: Tensor, weight: Tensor, region: Block, change: Tensor) -> Tensor:
        part = self.forward(self.needed(input, region), change, None)
        return _add(output, 1, _ends(region, self.transposed)[0], part)


@dataclass
class Embedding:
    """It works on a small table, with the tokens renumbered by their place there. The last row is for all others."""

    padding_idx: int | None
    scale_grad_by_freq: bool

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.embedding(input, weight, self.padding_idx, scale_grad_by_freq=self.scale_grad_by_freq)

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, needs: Needs) -> Gradients:
        return None, self.gradient(grad, input, weight, Block(ALL, ALL, weight.shape)) if needs[1] else None, None

    def isolates(self, region: Region) -> bool:
        return True

    def needed(self, input: Tensor, region: Region) -> Tensor:
        return input

    def _places(self, input: Tensor, weight: Tensor, region: Region) -> tuple[Tensor, int]:
        """For each token, its row in the table; and the last row. The table has the block's rows, or the batch's."""
        tokens = listed(region.rows, weight, 0) if isinstance(region, Block) else input.flatten().long()
        last = tokens.shape[0]
        places = torch.full(weight.shape[:1], last, device=weight.device)
        return places.index_put((tokens,), torch.arange(last, device=weight.device)), last

    def gradient(self, grad: Tensor, needed: Tensor, weight: Tensor, region: Region) -> Tensor:
        places, last = self._places(needed, weight, region)
        if self.padding_idx is not None:
            places[self.padding_idx] = last
        grad = along(grad, -1, region.columns) if isinstance(region, Block) else grad
        table = torch.ops.aten.embedding_dense_backward(grad, places[needed], last + 1, last, self.scale_grad_by_freq)
        if isinstance(region, Block):
            return table[:last]
        rows, columns = region.coordinates.unbind()
        return torch.where(places[rows] < last, table[places[rows], columns], 0)

    def corrects(self, region: Region) -> bool:
        return True

    def corrected(self, output: Tensor, input: Tensor, weight: Tensor, region: Region, change: Tensor) -> Tensor:
        places, last = self._places(input, weight, region)
        rows = listed(region.rows, weight, 0)[:, None] if isinstance(region, Block) else region.coordinates[0]
        if self.padding_idx is not None:
            change = torch.where(rows == self.padding_idx % weight.shape[0], change.detach(), change)
        if isinstance(region, Block):
            table, columns = F.pad(change, (0, 0, 0, 1)), region.columns
        else:
            empty = torch.zeros(last + 1, weight.shape[1], dtype=change.dtype, device=change.device)
            table, columns = empty.index_put((places[rows], region.coordinates[1]), change, accumulate=True), ALL
        part = F.embedding(places[input], table, scale_grad_by_freq=self.scale_grad_by_freq)
        return _add(output, output.dim() - 1, columns, part)
