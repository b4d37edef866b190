"""A bounded set of snapshots, from which the start of any step can be reached."""

import gc
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from math import inf
from typing import NamedTuple

from torch import Tensor

from ..._torch.transforms import map_tensors, tensors_in, tree_flatten
from ..._torch.types import PyTree
from ..distributed.sync import RankGroup
from .offload import InFile, InMemory, Offload, Snapshot, snapshot_class
from .revolve import forward_schedule, steps_to_next_snapshot

# The default number of snapshots is as many as fit in these bytes, but within these bounds.
_DEFAULT_BYTES = 256 * 2**20
_DEFAULT_FEWEST = 8
_DEFAULT_MOST = 128


class StepStart(NamedTuple):
    vector: Tensor
    state: PyTree


class Snapshots:
    """At most ``limit`` starts of steps, kept where ``offload`` says. ``revolve.py`` chooses the steps."""

    def __init__(
        self, limit: int | None, expected_steps: int, offload: Offload, ranks: RankGroup | None = None
    ) -> None:
        self._requested_limit = limit
        self._limit = limit or 1  # the default is worked out at the second step
        self._expected_steps = expected_steps
        self._store = snapshot_class(offload)
        self._ranks = ranks
        self._snapshots: dict[int, Snapshot] = {}  # by step
        self._schedule: Iterator[set[int]] | None = None
        self._last_reached = inf

    def offer(self, step: int, start: StepStart) -> None:
        """In the forward pass, store the ``start`` of ``step`` if the schedule wants it."""
        start = map_tensors(Tensor.detach, start)
        if step == 0:
            self._snapshots[0] = self._store(start)
            return
        if self._schedule is None:  # only now is there a state to measure
            self._schedule = self._make_schedule(start)
        wanted = next(self._schedule)
        self._discard(self._snapshots.keys() - wanted)
        if step in wanted:
            self._snapshots[step] = self._store(start)

    def _make_schedule(self, start: StepStart) -> Iterator[set[int]]:
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(start))
        expected_steps = self._expected_steps
        if self._ranks is not None:  # all must run the same steps again
            size = max(self._ranks.check_in_sync("measures a snapshot", size))
            expected_steps = max(self._ranks.check_in_sync("counts its batches", expected_steps))
        self._limit = self._requested_limit or max(_DEFAULT_FEWEST, min(_DEFAULT_BYTES // max(size, 1), _DEFAULT_MOST))
        _, state = start
        opaque = _object_with_tensors(state)
        if opaque is not None:
            # Such tensors cannot be detached from their graph, and a replay's would not be joined to the loop's.
            self._report_opaque_state(opaque)
            self._limit = sys.maxsize
            expected_steps = 0
        return islice(forward_schedule(self._limit, expected_steps), 1, None)

    def _report_opaque_state(self, opaque: object) -> None:
        problem = f"the rule's state has tensors inside a {type(opaque).__name__}, so every step's must be kept"
        advice = "Hold them in tuples, lists and dicts."
        if self._requested_limit is not None:
            raise TypeError(f"snapshots={self._requested_limit} cannot be met: {problem}. {advice}")
        warnings.warn(f"{problem} in memory. {advice}", RuntimeWarning, stacklevel=1)

    def shares_memory(self, step: int) -> bool:
        """Whether overwriting the tensors that ``step`` starts from would change a snapshot."""
        return step in self._snapshots and self._snapshots[step].shares_memory

    def reach(self, step: int, advance: Callable[[int, StepStart], StepStart], is_last_use: bool) -> StepStart:
        """In a backward pass, return the start of ``step``. ``advance`` runs one step and returns the next start."""
        if step > self._last_reached and step not in self._snapshots:
            # This is a new pass, and the one before has left no room for another snapshot.
            self._discard(self._snapshots.keys() - self._on_best_way_to(step))
        self._last_reached = step
        position = step if step in self._snapshots else max(each for each in self._snapshots if each < step)
        if is_last_use or position < step:
            self._discard([each for each in self._snapshots if each > step])
        start = self._snapshots[position].load()
        while position < step:
            goal = position + steps_to_next_snapshot(step + 1 - position, self._limit + 1 - len(self._snapshots))
            for each in range(position, goal):
                start = advance(each, start)
            position = goal
            if position < step:
                self._snapshots[position] = self._store(start)
        if is_last_use and step > 0:
            self._discard(self._snapshots.keys() & {step})
        return start

    def _on_best_way_to(self, step: int) -> list[int]:
        """Return the existing snapshots with which the optimal schedule for reaching ``step`` begins."""
        way = [0]
        while True:
            following = way[-1] + steps_to_next_snapshot(step + 1 - way[-1], self._limit + 1 - len(way))
            if following not in self._snapshots:
                return way
            way.append(following)

    def release(self) -> None:
        """Drop the snapshots and their files. The first stays, in memory, in case another pass should come."""
        self._discard(self._snapshots.keys() - {0})
        first = self._snapshots.get(0)
        if isinstance(first, InFile):
            with suppress(OSError, RuntimeError):  # the pass that needs it will name the file
                self._snapshots[0] = InMemory(first.load())
            first.discard()

    def _discard(self, steps: Collection[int]) -> None:
        for step in steps:
            self._snapshots.pop(step).discard()


def _object_with_tensors(state: PyTree) -> object:
    """Return an object in ``state``, such as a dataclass, that holds a tensor with a history; or None."""
    for leaf in tree_flatten(state)[0]:
        if not isinstance(leaf, Tensor) and any(t.grad_fn is not None for t in tensors_in(gc.get_referents(leaf))):
            return leaf
    return None
