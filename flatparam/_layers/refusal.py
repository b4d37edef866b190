"""Let a tensor's values be used, but raise an error if a backward pass reaches it."""

from typing import NoReturn

import torch
from torch import Tensor

from .._torch.transforms import with_cached_signature
from .._torch.types import Args, Context


def refuse_backward(tensor: Tensor, message: str, *sources: Tensor) -> Tensor:
    """Return an alias of ``tensor``. A backward pass from it to ``tensor`` or to ``sources`` raises ``message``."""
    return _RefuseBackward.apply(message, tensor, *sources)


@with_cached_signature
class _RefuseBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, tensor: Tensor, *sources: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Context, inputs: Args, output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> NoReturn:
        raise RuntimeError(ctx.message)
