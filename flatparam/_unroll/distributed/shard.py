"""One rank's rows of a tensor, and the collectives between those and the whole.

Each collective is linear, and its backward is another of them. So derivatives of any order are exact.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch.collectives import gather_into, scatter_into
from ..._torch.pool import empty
from .sync import RankGroup, communicating

Exchange = Callable[[Tensor], Tensor]


class Shard:
    """The rows are dealt as ``torch.chunk`` deals them, so the last ranks may have fewer, or none."""

    def __init__(self, ranks: RankGroup, shape: torch.Size) -> None:
        self.ranks, self.shape = ranks, shape
        self._most = -(-shape[0] // ranks.count)
        self._start = min(ranks.rank * self._most, shape[0])
        self._rows = min(self._most, shape[0] - self._start)

    def cut(self, whole: Tensor) -> Tensor:
        return whole.narrow(0, self._start, self._rows)

    def among_zeros(self, own: Tensor) -> Tensor:
        return _padded(own, self._start, self.shape[0] - self._start - self._rows)

    def gather(self, own: Tensor) -> Tensor:
        return _Collective.apply(own, self.ranks, self._announce("gathering", own), self._gather, self._scatter)

    def scatter(self, whole: Tensor, mean: bool = False) -> Tensor:
        """This rank's rows of the sum over the ranks, or of the mean."""
        there, back = (self._divided(way) if mean else way for way in (self._scatter, self._gather))
        return _Collective.apply(whole, self.ranks, self._announce("summing", whole), there, back)

    def _divided(self, exchange: Exchange) -> Exchange:
        return lambda tensor: exchange(tensor).div_(self.ranks.count)

    def _announce(self, action: str, tensor: Tensor) -> str:
        return self.ranks.announce(f"{action} a tensor of shape {tuple(self.shape)}", tensor)

    def _gather(self, own: Tensor) -> Tensor:
        whole = empty(torch.Size([self._most * self.ranks.count, *self.shape[1:]]), own.dtype, own.device)
        with communicating():
            gather_into(_real(whole), _real(_padded(own, 0, self._most - self._rows)), self.ranks.group)
        return whole[: self.shape[0]].detach()

    def _scatter(self, whole: Tensor) -> Tensor:
        own = empty(torch.Size([self._most, *self.shape[1:]]), whole.dtype, whole.device)
        padding = self._most * self.ranks.count - self.shape[0]
        with communicating():
            scatter_into(_real(own), _real(_padded(whole, 0, padding)), self.ranks.group)
        return own[: self._rows].detach()


def summed(ranks: RankGroup, tensor: Tensor, what: str) -> Tensor:
    return _Collective.apply(tensor, ranks, ranks.announce(f"summing {what}", tensor), ranks.add_up, ranks.add_up)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: RankGroup, event: str, there: Exchange, back: Exchange) -> Tensor:
        result = there(tensor)
        ctx.set_materialize_grads(False)
        ctx.ranks, ctx.event, ctx.reverse = ranks, event, (back, there)
        ctx.spec = result.shape, result.dtype, result.device
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if not ctx.ranks.announce_backward(ctx.event, grad):
            return (None,) * 5
        shape, dtype, device = ctx.spec
        grad = torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
        event = ctx.event
        if torch.is_grad_enabled():
            # If one rank's gradient has a history, all must have a node here.
            if ctx.ranks.any("differentiates a gradient", grad.requires_grad) and not grad.requires_grad:
                grad = grad.detach().requires_grad_()
            event = ctx.ranks.announce("a gradient", grad)
        return _Collective.apply(grad, ctx.ranks, event, *ctx.reverse), None, None, None, None


def _padded(tensor: Tensor, before: int, after: int) -> Tensor:
    if not (before or after):
        return tensor
    return torch.cat([tensor.new_zeros(before, *tensor.shape[1:]), tensor, tensor.new_zeros(after, *tensor.shape[1:])])


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
