"""Keep the ranks of a loop in step.

A collective that only some ranks reach waits for good, or pairs up with another and mixes their data. So before each
one, the ranks exchange a few words that say where they are. If those differ, every rank raises.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..._call.deferred_checks import DeferredChecks
from ..._messages import describe
from ..._torch.collectives import all_gather_into
from ..._torch.engine import after_this_pass, pass_keeps_graph, pass_number
from ..._torch.transforms import backward_is_transformed, in_forward_mode, under_transform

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
