"""One rank's rows of a tensor, and the differentiable collectives between those and the whole.

Each collective is linear, and its backward is another of them. So derivatives of any order are exact.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ..._torch.collectives import all_gather_into, reduce_scatter_into
from ..._torch.pool import empty
from ..._torch.types import Context, Gradients
from .sync import RankGroup, communicating

# A collective that autograd does not see.
_RawCollective = Callable[[Tensor], Tensor]


class Shard:
    """This rank's rows of a tensor of this ``shape``. As in ``torch.chunk``, the last ranks may have fewer or none."""

    def __init__(self, ranks: RankGroup, shape: torch.Size) -> None:
        self.ranks = ranks
        self.rank = ranks.rank
        self.shape = shape
        self._rows_per_rank = -(-shape[0] // ranks.count)
        self._start = min(ranks.rank * self._rows_per_rank, shape[0])
        self._rows = min(self._rows_per_rank, shape[0] - self._start)

    def with_shape(self, shape: torch.Size) -> "Shard":
        """Return this rank's shard of another tensor."""
        return Shard(self.ranks, shape)

    def local_rows(self, whole: Tensor) -> Tensor:
        return whole.narrow(0, self._start, self._rows)

    def pad_to_whole(self, local: Tensor) -> Tensor:
        """Return a whole tensor that has zeros in the other ranks' rows."""
        return _pad_rows(local, self._start, self.shape[0] - self._start - self._rows)

    def all_gather(self, local: Tensor) -> Tensor:
        """Return the whole tensor."""
        label = self.ranks.begin_collective(f"gathering a tensor of shape {tuple(self.shape)}", local)
        return _Collective.apply(local, self.ranks, label, self._all_gather, self._reduce_scatter)

    def reduce_scatter(self, whole: Tensor, mean: bool = False) -> Tensor:
        """Return this rank's rows of the sum over the ranks, or of the mean."""
        label = self.ranks.begin_collective(f"summing a tensor of shape {tuple(self.shape)}", whole)
        if mean:
            return _Collective.apply(
                whole, self.ranks, label, self._mean(self._reduce_scatter), self._mean(self._all_gather)
            )
        return _Collective.apply(whole, self.ranks, label, self._reduce_scatter, self._all_gather)

    def all_reduce(self, tensor: Tensor, description: str) -> Tensor:
        return all_reduce(self.ranks, tensor, description)

    def _mean(self, collective: _RawCollective) -> _RawCollective:
        return lambda tensor: collective(tensor).div_(self.ranks.count)

    # torch's collectives need as many rows on every rank, so these two pad.

    def _all_gather(self, local: Tensor) -> Tensor:
        whole = empty(torch.Size([self._rows_per_rank * self.ranks.count, *self.shape[1:]]), local.dtype, local.device)
        padded = _pad_rows(local, 0, self._rows_per_rank - self._rows)
        with communicating():
            all_gather_into(_as_real(whole), _as_real(padded), self.ranks.group)
        return whole[: self.shape[0]].detach()

    def _reduce_scatter(self, whole: Tensor) -> Tensor:
        local = empty(torch.Size([self._rows_per_rank, *self.shape[1:]]), whole.dtype, whole.device)
        padded = _pad_rows(whole, 0, self._rows_per_rank * self.ranks.count - self.shape[0])
        with communicating():
            reduce_scatter_into(_as_real(local), _as_real(padded), self.ranks.group)
        return local[: self._rows].detach()


def all_reduce(ranks: RankGroup, tensor: Tensor, description: str) -> Tensor:
    """Return the sum of ``tensor`` over the ranks. Errors call it by its ``description``."""

    def collective(tensor: Tensor) -> Tensor:
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        with communicating():
            dist.all_reduce(total, group=ranks.group)
        return total

    label = ranks.begin_collective(f"summing {description}", tensor)
    return _Collective.apply(tensor, ranks, label, collective, collective)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        tensor: Tensor,
        ranks: RankGroup,
        label: str,
        collective: _RawCollective,
        transpose: _RawCollective,
    ) -> Tensor:
        result = collective(tensor)
        ctx.set_materialize_grads(False)
        ctx.ranks = ranks
        ctx.label = label
        ctx.collective = collective
        ctx.transpose = transpose
        ctx.result_spec = {"size": result.shape, "dtype": result.dtype, "device": result.device}
        return result

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        ranks: RankGroup = ctx.ranks
        label = ctx.label
        if not ranks.begin_backward(label, grad):
            return (None,) * 5
        if grad is None:  # another rank has one
            grad = torch.zeros(**ctx.result_spec)
        if torch.is_grad_enabled():
            # If one rank's gradient has a history, all must have a node here.
            if ranks.any("differentiates a gradient", grad.requires_grad) and not grad.requires_grad:
                grad = grad.detach().requires_grad_()
            label = ranks.begin_collective("a gradient", grad)
        return _Collective.apply(grad, ranks, label, ctx.transpose, ctx.collective), None, None, None, None


def _pad_rows(tensor: Tensor, before: int, after: int) -> Tensor:
    if not (before or after):
        return tensor
    return torch.cat([tensor.new_zeros(before, *tensor.shape[1:]), tensor, tensor.new_zeros(after, *tensor.shape[1:])])


def _as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
