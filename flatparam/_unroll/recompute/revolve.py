"""Which steps' starting points to store, so that going backwards runs the fewest steps again."""

from collections.abc import Iterable, Iterator
from itertools import count
from math import comb, inf


def stride(length: int, slots: int) -> int:
    """How far to run before storing again, to reverse ``length`` steps with ``slots``, of which the first is taken.

    This is the binomial schedule of Griewank and Walther (2000), which is optimal.
    """
    if slots == 1:
        return length - 1
    repeats = next(r for r in count(1) if comb(slots + r, slots) >= length)
    return max(1, min(comb(slots + repeats - 1, slots), length - comb(slots + repeats - 2, slots - 1)))


def first_pass(slots: int, expected: int) -> Iterator[set[int]]:
    """For each step in turn, the steps up to it whose starts are to be held. ``expected`` steps may be too few."""
    held, following = {0}, 0
    for index in range(expected):
        if index == following:
            held = held | {index}
            # The first pass keeps no graph, so it is as if there were one more step that needs none.
            following += stride(expected + 1 - index, slots + 1 - len(held))
        yield held
    yield from _online(slots, held, expected)


def _online(slots: int, held: Iterable[int], first: int) -> Iterator[set[int]]:
    """The schedule of Wang, Moin and Iaccarino (2009), which repeats no step more often than the binomial one.

    A start's level rises as it is moved on. One with a higher level after it has done its work.
    """
    levels: dict[int, float] = dict.fromkeys(sorted(held), 0) | {0: inf}
    level: float = 0
    for index in count(first):
        levels.setdefault(index, level)
        level = 0
        if len(levels) > slots:
            if (spent := _last_outranked(levels)) is None:
                level = levels.pop(index) + 1
            else:
                del levels[spent]
        yield set(levels)


def _last_outranked(levels: dict[int, float]) -> int | None:
    highest: float = 0
    for index, level in reversed(levels.items()):
        if level < highest:
            return index
        highest = level
    return None
