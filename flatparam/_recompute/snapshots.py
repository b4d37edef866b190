"""A bounded set of snapshots, from which the start of any step can be reached with the fewest repeated steps.

A step is named by its index, and its snapshot is what it starts from. A ``capacity`` counts the snapshot of step 0 too.
"""

import gc
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from math import comb, inf

from torch import Tensor
from torch.utils._pytree import tree_flatten

from .._errors import warn
from .._ranks import RankGroup
from .._torch.trees import map_tensors, tensors_in
from .._torch.types import PyTree
from .offload import InFile, InMemory, Offload, Snapshot, snapshot_class

# The default number of snapshots is as many as fit in these bytes, but within these bounds.
_DEFAULT_BYTES = 256 * 2**20
_DEFAULT_FEWEST = 8
_DEFAULT_MOST = 128


class Snapshots:
    """At most ``limit`` starts of steps, kept where ``offload`` says."""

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

    def offer(self, step: int, start: PyTree, *, may_grow: bool = False) -> None:
        """In the forward pass, store the ``start`` of ``step`` if the schedule wants it."""
        start = map_tensors(Tensor.detach, start)
        if step == 0:
            self._snapshots[0] = self._store(start)
            return
        if self._schedule is None:  # only now is there a state to measure
            self._schedule = self._make_schedule(start)
        elif may_grow and self._requested_limit is None and self._limit >= 2 * _DEFAULT_FEWEST:
            self._schedule = self._shrunk_schedule(step, start) or self._schedule
        wanted = next(self._schedule)
        self._discard(self._snapshots.keys() - wanted)
        if step in wanted:
            self._snapshots[step] = self._store(start)

    def _make_schedule(self, start: PyTree) -> Iterator[set[int]]:
        expected_steps = self._expected_steps
        if self._ranks is not None:  # all must run the same steps again
            expected_steps = max(self._ranks.check_in_sync("counts its batches", expected_steps))
        self._limit = self._requested_limit or self._default_limit(start)
        opaque = _object_with_tensors(start)
        if opaque is not None:
            # Such tensors cannot be detached from their graph, and a replay's would not be joined to the loop's.
            self._report_opaque_state(opaque)
            self._limit = sys.maxsize
            expected_steps = 0
        return islice(forward_schedule(self._limit, expected_steps), 1, None)

    def _default_limit(self, start: PyTree) -> int:
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(start))
        if self._ranks is not None:
            size = max(self._ranks.check_in_sync("measures a snapshot", size))
        return max(_DEFAULT_FEWEST, min(_DEFAULT_BYTES // max(size, 1), _DEFAULT_MOST))

    def _shrunk_schedule(self, step: int, start: PyTree) -> Iterator[set[int]] | None:
        """If the carry has grown so that only half as many snapshots fit, return a schedule for those."""
        limit = self._default_limit(start)
        if self._limit == sys.maxsize or 2 * limit > self._limit:  # the first holds where no step can be left out
            return None
        self._limit = limit
        stride = -(-len(self._snapshots) // limit)
        return _online_schedule(limit, sorted(self._snapshots)[::stride], step)

    def _report_opaque_state(self, opaque: object) -> None:
        problem = f"the rule's state has tensors inside a {type(opaque).__name__}, so every step's must be kept"
        advice = "Hold them in tuples, lists and dicts."
        if self._requested_limit is not None:
            raise TypeError(f"snapshots={self._requested_limit} cannot be met: {problem}. {advice}")
        warn(f"{problem} in memory. {advice}", RuntimeWarning)

    def shares_memory(self, step: int) -> bool:
        """Whether overwriting the tensors that ``step`` starts from would change a snapshot."""
        return step in self._snapshots and self._snapshots[step].shares_memory

    def reach(self, step: int, advance: Callable[[int, PyTree], PyTree], is_last_use: bool) -> PyTree:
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
        """Drop the snapshots and their file. The first stays, in memory, in case another pass should come."""
        self._discard(self._snapshots.keys() - {0})
        first = self._snapshots.get(0)
        if isinstance(first, InFile):
            with suppress(OSError, RuntimeError):  # the pass that needs it will name the folder
                self._snapshots[0] = InMemory(first.load())
            first.discard()

    def _discard(self, steps: Collection[int]) -> None:
        for step in steps:
            self._snapshots.pop(step).discard()


def _object_with_tensors(start: PyTree) -> object:
    """Return an object in ``start``, such as a dataclass, that holds a tensor with a history; or None."""
    for leaf in tree_flatten(start)[0]:
        if not isinstance(leaf, Tensor) and any(t.grad_fn is not None for t in tensors_in(gc.get_referents(leaf))):
            return leaf
    return None


def steps_to_next_snapshot(length: int, capacity: int) -> int:
    """Return how far to run before the next snapshot, to reverse ``length`` steps within this ``capacity``.

    This is the binomial schedule of Griewank and Walther (2000), which is optimal: with ``capacity`` snapshots, and no
    step repeated more than ``repeats`` times, ``comb(capacity + repeats, capacity)`` steps can be reversed.
    """
    if capacity == 1:
        return length - 1
    repeats = next(r for r in count(1) if comb(capacity + r, capacity) >= length)
    # The steps before the snapshot have one repeat less. Those after it have one snapshot less.
    most_before = comb(capacity + repeats - 1, capacity)
    fewest_after = comb(capacity + repeats - 2, capacity - 1)
    return max(1, min(most_before, length - fewest_after))


def forward_schedule(capacity: int, expected_steps: int) -> Iterator[set[int]]:
    """For each step of the forward pass, yield the steps up to it that are to have a snapshot by then.

    It never ends, since there may be more steps than expected.
    """
    kept = {0}
    next_snapshot = 0
    for index in range(expected_steps):
        if index == next_snapshot:
            kept = kept | {index}
            # The forward pass keeps no graph, so it is as if there were one more step, which needs none.
            next_snapshot += steps_to_next_snapshot(expected_steps + 1 - index, capacity + 1 - len(kept))
        yield kept
    yield from _online_schedule(capacity, kept, expected_steps)


def _online_schedule(capacity: int, kept: Iterable[int], first: int) -> Iterator[set[int]]:
    """The schedule of Wang, Moin and Iaccarino (2009), for an unknown number of steps from ``first`` on.

    Each snapshot has a level. One is dispensable if a later one has a higher level. At full capacity, the last
    dispensable snapshot goes. If there is none, the newest goes, and its successor gets the next level.
    No step is then repeated more often than in the binomial schedule.
    """
    levels: dict[int, float] = dict.fromkeys(sorted(kept), 0) | {0: inf}
    level: float = 0
    for index in count(first):
        levels.setdefault(index, level)
        level = 0
        if len(levels) > capacity:
            dispensable = _last_dispensable(levels)
            if dispensable is None:
                level = levels.pop(index) + 1
            else:
                del levels[dispensable]
        yield set(levels)


def _last_dispensable(levels: dict[int, float]) -> int | None:
    highest_later: float = 0
    for index, level in reversed(levels.items()):
        if level < highest_later:
            return index
        highest_later = level
    return None
