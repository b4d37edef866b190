from functools import cache
from math import comb

import pytest
import torch

from flatparam._recompute.snapshots import Snapshots
from flatparam._unroll.step import LoopState


@cache
def fewest(length, slots):
    """The steps to run so as to see each of ``length`` starts in reverse, by trying every split."""
    if length == 1 or slots == 1:
        return length * (length - 1) // 2
    return min(k + fewest(length - k, slots - 1) + fewest(k, slots) for k in range(1, length))


def reverse(steps, slots, expected, passes=1):
    """The steps run, the first pass among them, and the most starts held."""
    snapshots, runs, most = Snapshots(slots, expected, None), [steps], 0

    def advance(index, start):
        assert start[0] == index
        runs.append(1)
        return LoopState(start.vector + 1)

    for index in range(steps):
        snapshots.offer(index, LoopState(torch.tensor(index)))
        most = max(most, len(snapshots._snapshots))
    for index in [*reversed(range(steps))] * passes:
        assert snapshots.reach(index, advance, is_last_use=False)[0] == index
        most = max(most, len(snapshots._snapshots))
    return sum(runs), most


@pytest.mark.parametrize("slots", [1, 2, 3, 5])
def test_a_known_length_runs_the_fewest_steps(slots):
    for steps in range(1, 40):
        runs, most = reverse(steps, slots, steps)
        assert most <= slots
        assert runs <= fewest(steps + 1, slots)


def test_a_thousand_steps_take_the_binomial_number():
    runs, most = reverse(1000, 10, 1000)
    assert most == 10
    assert runs <= 4 * 1001 - comb(14, 11)


@pytest.mark.parametrize("expected", [0, 30, 900])
def test_an_unknown_or_mistaken_length_stays_bounded(expected):
    runs, most = reverse(300, 6, expected)
    assert most <= 6
    assert runs <= 1.5 * reverse(300, 6, 300)[0]


@pytest.mark.parametrize(("steps", "slots"), [(100, 10), (300, 128), (30, 1), (20, 20)])
def test_a_further_pass_costs_no_more_than_the_first_two(steps, slots):
    assert reverse(steps, slots, steps, passes=3)[0] <= 3 * reverse(steps, slots, steps)[0]
