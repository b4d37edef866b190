"""The ranks of ``group=``: keeping them in step, and differentiable collectives between a tensor and their rows of it.

A collective that only some ranks reach waits for good, or pairs up with another and mixes their data. So before each
one, the ranks exchange a few words that say where they are. If those differ, every rank raises.

Each collective is linear, and its backward is another of them. So derivatives of any order are exact.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ._call.step_context import DeferredChecks
from ._errors import describe
from ._torch.autograd import after_this_pass, pass_keeps_graph, pass_number
from ._torch.distributed import all_gather_into, reduce_scatter_into
from ._torch.long_vectors import empty
from ._torch.transforms import backward_is_transformed, in_forward_mode, under_transform
from ._torch.types import Context, Gradients

GroupLike = dist.ProcessGroup | DeviceMesh | None

_MESSAGE = struct.Struct("248sq")
_DO_NOT_SHARE = "known_to_all_ranks"  # an attribute of an exception that the other ranks have too, or cannot be sent
_FAILED = "has raised "
_ADVICE = (
    "With group=, all ranks must pass the same vector, mask, rule and options and as many batches, and must then "
    "differentiate the same results (the vector, aux or both) by the same kinds of tensors, with the same "
    "retain_graph and create_graph."
)


class _Message(NamedTuple):
    place: str  # where a rank is, as the end of a sentence that starts with "rank 0"
    value: int


class RankGroup:
    """The ranks that share one loop."""

    _latest_loop = 0  # loops are numbered, so that the collectives of two cannot be taken for each other

    def __init__(self, group: GroupLike, device: torch.device, checks: DeferredChecks | None = None) -> None:
        if under_transform() or in_forward_mode():
            raise RuntimeError(
                "group= needs plain autograd, and cannot run under vmap, torch.func or forward mode, where torch's "
                "collectives give wrong results. Loop over the tasks, and use backward() or torch.autograd.grad."
            )
        self.group = _process_group(group)
        self.device = device
        # Reading a message from a GPU makes the host wait for it, so messages go by the CPU if the group allows it.
        self._message_device = torch.device("cpu") if "cpu:" in dist.get_backend_config(self.group) else device
        self.rank = dist.get_rank(self.group)
        self.count = dist.get_world_size(self.group)
        self._checks = checks
        self._collectives = 0
        self._running_passes: set[int] = set()
        self._loop = RankGroup._latest_loop = max(self.check_in_sync("starts a loop", self._latest_loop)) + 1

    def check_in_sync(self, place: str, value: int = 0) -> list[int]:
        """Raise on every rank unless all are at ``place``. Return each rank's ``value``."""
        messages = self._exchange(_Message(place, value))
        places = [message.place for message in messages]
        if len(set(places)) == 1:
            return [message.value for message in messages]
        for rank, other in enumerate(places):
            if other.startswith(_FAILED):
                raise _mark_unshared(RuntimeError(f"rank {rank} of the group {other}"))
        rank = next(rank for rank, other in enumerate(places) if other != places[0])
        found = f"rank 0 {places[0]}, but rank {rank} {places[rank]}"
        raise _mark_unshared(RuntimeError(f"the ranks are out of step: {found}. {_ADVICE}"))

    def _exchange(self, message: _Message) -> list[_Message]:
        packed = bytearray(_MESSAGE.pack(message.place.encode(), message.value))
        own = torch.frombuffer(packed, dtype=torch.uint8).to(self._message_device)
        everyone = own.new_empty(self.count * len(own))
        with communicating():
            all_gather_into(everyone, own, self.group)
        unpacked = _MESSAGE.iter_unpack(bytes(everyone.tolist()))
        return [_Message(text.rstrip(b"\0").decode(errors="ignore"), value) for text, value in unpacked]

    def any(self, place: str, condition: bool) -> bool:
        """Whether ``condition`` holds on any rank. All must be at ``place``."""
        return any(self.check_in_sync(place, condition))

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A context in which an exception makes the other ranks raise too, at their next ``check_in_sync``."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, _DO_NOT_SHARE):
                _mark_unshared(error)
                self._exchange(_Message(f"{_FAILED}{type(error).__name__}: {error}", 0))
            raise

    def begin_collective(self, action: str, tensor: Tensor) -> str:
        """Check that all ranks are about to run this collective on ``tensor``. Return a label for this one exchange."""
        self._collectives += 1
        history = "with" if tensor.requires_grad and torch.is_grad_enabled() else "without"
        label = f"{action} (exchange {self._collectives} of loop {self._loop})"
        self.check_in_sync(f"is at {label}, in {tensor.dtype} and {history} history")
        return label

    def begin_backward(self, label: str, grad: Tensor | None) -> bool:
        """Check that all ranks are about to go back through ``label``. Return whether any has a gradient to send."""
        with self.sharing_errors():
            if (grad is not None and backward_is_transformed(grad)) or in_forward_mode():
                raise RuntimeError("a loop with group= cannot take batched or dual gradients. Take one at a time.")
        if pass_number() not in self._running_passes:
            self._running_passes.add(pass_number())
            after_this_pass(partial(self._end_pass, pass_number()))
        options = f"retain_graph={pass_keeps_graph()} and create_graph={torch.is_grad_enabled()}"
        return self.any(f"goes back through {label} with {options}", grad is not None)

    def _end_pass(self, number: int) -> None:
        self._running_passes.remove(number)
        if self._checks is not None:
            with self.sharing_errors():  # every rank's gradient has the failed rank's part in it
                self._checks.raise_if_failed()
        self.check_in_sync(f"has finished its backward pass through loop {self._loop}")


@contextmanager
def communicating() -> Iterator[None]:
    """A context for a collective. If that fails, there is no way to tell the other ranks."""
    try:
        yield
    except Exception as error:
        _mark_unshared(error)
        raise


def _mark_unshared(error: Exception) -> Exception:
    setattr(error, _DO_NOT_SHARE, True)
    return error


def _process_group(group: object) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group must be a mesh of one dimension, got {group}. Pick one, as in mesh['data'].")
        return group.get_group()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group must have this rank as a member. Give each rank the subgroup that it belongs to.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group, such as dist.group.WORLD, or a mesh, got {describe(group)}.")
    return group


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
