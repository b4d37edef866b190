"""Swap fused kernels whose higher derivatives are missing or wrong for plain operations.

This is done per thread, by a torch function mode, so no process-wide backend flag is touched. An active mode
also turns off the fast paths of ``nn.MultiheadAttention`` and ``nn.TransformerEncoder``.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.kernels import fused_weight_norm, math_attention, plain_mask
from .._torch.modes import Mode, autocast_dtype
from .._torch.transforms import are_constant, in_forward_mode, tensors_in
from . import convolutions, norms, recurrent
from .match_original import like_original
from .weight_norm import weight_norm


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """The math backend of ``scaled_dot_product_attention``. The fused ones have no double backward."""
    query, key, value = (t.to(autocast_dtype(t)) for t in (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    with torch.autocast(query.device.type, enabled=False):
        return math_attention(query, key, value, attn_mask, *args, **kwargs)[0]


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean", **others: Any) -> Tensor:
    """Forward mode fails on the backward pass of torch's, if the target has no tangent."""
    if not in_forward_mode() or input.shape != target.shape or any(value is not None for value in others.values()):
        return F.mse_loss(input, target, reduction=reduction, **others)
    squares = (input - target).square()
    return squares.mean() if reduction == "mean" else squares.sum() if reduction == "sum" else squares


_ATTENTION = F.scaled_dot_product_attention
_PLAIN: dict[Any, Callable[..., Any]] = {
    _ATTENTION: attention,
    F.hardsigmoid: hardsigmoid,
    fused_weight_norm: weight_norm,
    **norms.PLAIN,
    **recurrent.PLAIN,
}


def _with_plain_mask(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    device = (args[0] if args else kwargs["query"]).device
    return [plain_mask(value, device) for value in args], {key: plain_mask(v, device) for key, v in kwargs.items()}


class HigherOrderMode(Mode):
    """Correct second derivatives for attention, RNNs, norm layers, weight norm and hardsigmoid. Faster ones too."""

    def handle(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is F.mse_loss:
            func = mse_loss
        elif func in convolutions.CONVOLUTIONS:
            return convolutions.faster(func, args, kwargs)
        elif func in _PLAIN:
            tensors = tensors_in((args, kwargs))
            # A frozen body below the trained layers keeps its fast kernels.
            if not (are_constant(tensors) or any(t.is_nested or not t.numel() for t in tensors)):
                args, kwargs = _with_plain_mask(args, kwargs) if func is _ATTENTION else (args, kwargs)
                return like_original(func, _PLAIN[func], args, kwargs)
        elif is_dynamo_compiling() and getattr(func, "__name__", None) == "unflatten":
            func = torch.unflatten  # the compiler cannot trace the method under a mode
        return func(*args, **kwargs)
