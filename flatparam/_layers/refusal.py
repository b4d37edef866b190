"""A tensor that may be used, but not differentiated."""

from typing import Any

import torch
from torch import Tensor

from .._torch.transforms import with_cached_signature


def refuse_backward(tensor: Tensor, message: str, *sources: Tensor) -> Tensor:
    """``tensor``, with a backward pass towards it or towards ``sources`` raising ``message``."""
    return _Refusal.apply(message, tensor, *sources)


@with_cached_signature
class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, tensor: Tensor, *sources: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError(ctx.message)
