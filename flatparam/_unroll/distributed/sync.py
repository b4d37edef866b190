"""The ranks that share one loop, and how they keep in step.

A collective that only some ranks reach waits for good, or pairs up with another and mixes their data. So before each
one the ranks meet, and compare a few words that say where they are. If those differ, every rank raises.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..._messages import describe
from ..._torch.collectives import gather_into
from ..._torch.graph import after_this_pass, pass_keeps_graph, pass_number
from ..._torch.transforms import in_forward_mode, is_batched, transformed

GroupLike = dist.ProcessGroup | DeviceMesh | None

_MESSAGE = struct.Struct("248sq")  # where a rank is, and a number
_latest = {"loop": 0}  # so that no two loops of a process have one number
_SHARED = "known_to_all_ranks"  # marks an exception
_FAILED = "has raised "
_ADVICE = (
    "With group=, all ranks must pass the same vector, mask, rule and options and as many batches, and must then "
    "differentiate the same results (the vector, aux or both) by the same kinds of tensors, with the same "
    "retain_graph and create_graph."
)


class RankGroup:
    def __init__(self, group: Any, device: torch.device) -> None:
        if transformed() or in_forward_mode():
            raise RuntimeError(
                "group= needs plain autograd, and cannot run under vmap, torch.func or forward mode, where torch's "
                "collectives give wrong results. Loop over the tasks, and use backward() or torch.autograd.grad."
            )
        self.group, self.device = _process_group(group), device
        self.rank, self.count = dist.get_rank(self.group), dist.get_world_size(self.group)
        self._events, self._passes = 0, set[int]()
        self._loop = _latest["loop"] = max(self.check_in_sync("starts a loop", _latest["loop"])) + 1

    def check_in_sync(self, place: str, value: int = 0) -> list[int]:
        """Each rank's ``value``, if all of them are at ``place``."""
        places, values = self._exchange(place, value)
        if len(set(places)) == 1:
            return values
        first = next((rank for rank, other in enumerate(places) if other.startswith(_FAILED)), None)
        if first is not None:
            raise _shared(RuntimeError(f"rank {first} of the group {places[first]}"))
        other = next(rank for rank in range(self.count) if places[rank] != places[0])
        found = f"rank 0 {places[0]}, but rank {other} {places[other]}"
        raise _shared(RuntimeError(f"the ranks are out of step: {found}. {_ADVICE}"))

    def _exchange(self, place: str, value: int) -> tuple[list[str], list[int]]:
        own = torch.frombuffer(bytearray(_MESSAGE.pack(place.encode(), value)), dtype=torch.uint8).to(self.device)
        with communicating():
            gather_into(every := own.new_empty(self.count * len(own)), own, self.group)
        messages = list(_MESSAGE.iter_unpack(bytes(every.tolist())))
        return [text.rstrip(b"\0").decode(errors="ignore") for text, _ in messages], [value for _, value in messages]

    def any(self, place: str, condition: bool) -> bool:
        return any(self.check_in_sync(place, condition))

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in here reaches the other ranks at their next meeting."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, _SHARED):
                self._exchange(f"{_FAILED}{type(_shared(error)).__name__}: {error}", 0)
            raise

    def announce(self, action: str, tensor: Tensor) -> str:
        """Meet before a collective on ``tensor``. The result names it, for the backward pass."""
        self._events += 1
        history = "with" if tensor.requires_grad and torch.is_grad_enabled() else "without"
        event = f"{action} (exchange {self._events} of loop {self._loop})"
        self.check_in_sync(f"is at {event}, in {tensor.dtype} and {history} history")
        return event

    def announce_backward(self, event: str, grad: Tensor | None) -> bool:
        """Meet before going back through ``event``. The result says whether any rank has a gradient to send."""
        with self.together():
            if (grad is not None and is_batched(grad)) or in_forward_mode():
                raise RuntimeError("a loop with group= cannot take batched or dual gradients. Take one at a time.")
        if (number := pass_number()) not in self._passes:
            self._passes.add(number)
            after_this_pass(partial(self._end_pass, number))
        options = f"retain_graph={pass_keeps_graph()} and create_graph={torch.is_grad_enabled()}"
        return self.any(f"goes back through {event} with {options}", grad is not None)

    def _end_pass(self, number: int) -> None:
        self._passes.remove(number)
        self.check_in_sync(f"has finished its backward pass through loop {self._loop}")

    def add_up(self, tensor: Tensor) -> Tensor:
        """The bare collective, for after a meeting."""
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        with communicating():
            dist.all_reduce(total, group=self.group)
        return total


@contextmanager
def communicating() -> Iterator[None]:
    """If a collective fails, there is no way to tell the other ranks."""
    try:
        yield
    except Exception as error:
        _shared(error)
        raise


def _shared(error: Exception) -> Exception:
    setattr(error, _SHARED, True)
    return error


def _process_group(group: Any) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group must be a mesh of one dimension, got {group}. Pick one, as in mesh['data'].")
        return group.get_group()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group must have this rank as a member. Give each rank the subgroup that it belongs to.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group, such as dist.group.WORLD, or a mesh, got {describe(group)}.")
    return group
