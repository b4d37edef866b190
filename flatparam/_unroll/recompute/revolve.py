"""Which steps to keep snapshots of, so that going backwards runs the fewest steps again.

The ``capacity`` counts the snapshot at the start too.
A step is named by its index, and its snapshot is what it starts from.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from math import comb, inf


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
