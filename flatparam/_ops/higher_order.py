"""The mode behind ``higher_order()``, which replaces fused kernels whose higher derivatives are missing or wrong.

A torch function mode holds for one thread, so no process-wide backend flag is touched. Any active mode also turns off
the fast paths of ``nn.MultiheadAttention`` and ``nn.TransformerEncoder``.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.modes import FunctionMode, is_causal_bias, mask_of_causal_bias, traceable
from .._torch.transforms import are_constant, in_forward_mode, under_transform
from .._torch.trees import tensors_in
from .._torch.types import Args, Kwargs, TorchFunction
from .attention.function import MIN_KEYS, attention
from .convolutions import CONVOLUTIONS, convolve
from .norms import NORM_REPLACEMENTS
from .recurrent import RNN_REPLACEMENTS, has_dropout
from .replacing import match_original
from .vocabulary_loss import LINEAR_CROSS_ENTROPY, linear_cross_entropy
from .weight_norm import weight_norm


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    """Use plain operations where torch's backward pass will not do.

    In forward mode that fails if the target has no tangent. Under ``vmap`` it runs in Python, and takes a tenth of the
    time of MAML on a small model.
    """
    is_plain = input.shape == target.shape and all(value is None for value in options.values())
    is_wide = input.dtype == target.dtype and input.dtype in (torch.float32, torch.float64)  # autocast changes nothing
    if not (
        is_plain and reduction in ("mean", "sum", "none") and (in_forward_mode() or (is_wide and under_transform()))
    ):
        return F.mse_loss(input, target, reduction=reduction, **options)
    difference = input - target
    squares = difference * difference
    if reduction == "mean":
        return squares.mean()
    return squares.sum() if reduction == "sum" else squares


_ATTENTION = F.scaled_dot_product_attention
_REPLACEMENTS: dict[TorchFunction, TorchFunction] = {
    _ATTENTION: attention,
    F.hardsigmoid: hardsigmoid,
    LINEAR_CROSS_ENTROPY: linear_cross_entropy,
    torch._weight_norm: weight_norm,
    **NORM_REPLACEMENTS,
    **RNN_REPLACEMENTS,
}


class HigherOrderMode(FunctionMode):
    """Corrects the higher derivatives of the functions in ``_REPLACEMENTS``, and speeds up those of convolutions."""

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if func is F.mse_loss:
            return mse_loss(*args, **kwargs)
        if func in CONVOLUTIONS:
            return convolve(func, args, kwargs)
        if func in _REPLACEMENTS and _needs_replacement(tensors_in((args, kwargs)), has_dropout(func, args)):
            return _run_replacement(func, args, kwargs)
        return (traceable(func) if is_dynamo_compiling() else func)(*args, **kwargs)


def _needs_replacement(tensors: list[Tensor], is_rnn_with_dropout: bool) -> bool:
    """Return False for constants, so that frozen layers keep their fast kernels, and for nested or empty tensors."""
    # cuDNN keeps a state of its own for an RNN's dropout, which a second run could not get back.
    may_stay_fused = (tensors[0].is_cpu or not is_rnn_with_dropout) and are_constant(tensors)
    return not (may_stay_fused or any(tensor.is_nested or not tensor.numel() for tensor in tensors))


def _run_replacement(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    if func is _ATTENTION:
        return _run_attention(*args, **kwargs)
    return match_original(func, args, kwargs, lambda: _REPLACEMENTS[func](*args, **kwargs))


def _run_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if is_causal_bias(attn_mask):
        attn_mask = mask_of_causal_bias(attn_mask, query.device)
        is_causal |= attn_mask is None
    args = query, key, value, attn_mask, dropout_p, is_causal
    sample_query, sample_mask = query, attn_mask if query.is_cpu else None  # a mask can crash CUDA's kernels
    if query.dim() > 1 and query.shape[-2] > MIN_KEYS:  # torch's own function may hold every score, so it gets few rows
        few = ..., slice(MIN_KEYS // 4), slice(None)
        sample_query = query[few]
        sample_mask = sample_mask[few] if sample_mask is not None and sample_mask.dim() > 1 else sample_mask
    # Flash attention takes is_causal only with as many queries as keys. It changes no dtype and no stride.
    sample = sample_query, key, value, sample_mask, dropout_p, is_causal and query.is_cpu
    return match_original(_ATTENTION, sample, options, lambda: attention(*args, **options))
