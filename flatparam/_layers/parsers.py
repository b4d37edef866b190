"""Turn the arguments of torch's linear, convolution and embedding functions into a ``LayerCall``."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.types import TorchFunction
from .operations import Convolution, Embedding, Linear, Operation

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
