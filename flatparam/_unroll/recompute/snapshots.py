"""A bounded set of the steps' starting points, from which any step's can be reached."""

import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from math import inf
from typing import Any

from torch import Tensor

from ..._torch.transforms import tensors_in, tree_flatten, tree_map_only
from ..distributed.sync import RankGroup
from .offload import InFile, InPlace, Offload, Snapshot, place_for
from .revolve import first_pass, stride

Start = tuple[Tensor, Any]  # a vector and a state

_BUDGET, _FEWEST, _MOST = 256 * 2**20, 8, 128  # for the default number


class Snapshots:
    def __init__(
        self, limit: int | None, expected_steps: int, offload: Offload, ranks: RankGroup | None = None
    ) -> None:
        self._ranks = ranks
        self._limit, self._expected_steps = limit, expected_steps
        self._place = place_for(offload)
        self._held: dict[int, Snapshot] = {}
        self._reached = inf
        self._plan: Iterator[set[int]] | None = None

    def offer(self, index: int, start: Start) -> None:
        """Store the start of step ``index``, in the first pass, if the schedule wants it."""
        start = tree_map_only(Tensor, Tensor.detach, start)
        if index == 0:  # the caller may go on to change it in place
            self._held[0] = self._place(tree_map_only(Tensor, Tensor.clone, start) if self._place is InPlace else start)
            return
        if self._plan is None:  # only now is there a state to measure
            size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(start))
            if self._ranks is not None:  # all must run the same steps again
                size = max(self._ranks.check_in_sync("measures a snapshot", size))
                self._expected_steps = max(self._ranks.check_in_sync("counts its batches", self._expected_steps))
            if (hidden := _hiding_tensors(start[1])) is not None:
                self._hold_all(hidden)
            self._limit = self._limit or max(_FEWEST, min(_BUDGET // max(size, 1), _MOST))
            self._plan = islice(first_pass(self._limit, self._expected_steps), 1, None)
        wanted = next(self._plan)
        self._discard(lambda held: held not in wanted)
        if index in wanted:
            self._held[index] = self._place(start)

    def _hold_all(self, hidden: object) -> None:
        """Tensors that cannot be found cannot be stored apart from their graph, or be reached again."""
        problem = f"the rule's state has tensors inside a {type(hidden).__name__}, so every step's must be kept"
        advice = "Hold them in tuples, lists and dicts."
        if self._limit is not None:
            raise TypeError(f"snapshots={self._limit} cannot be met: {problem}. {advice}")
        warnings.warn(f"{problem} in memory. {advice}", RuntimeWarning, stacklevel=1)
        self._limit, self._expected_steps = sys.maxsize, 0

    def shares_memory(self, index: int) -> bool:
        """Whether a snapshot would change with the tensors that step ``index`` starts from."""
        return index in self._held and self._held[index].shares_memory

    def reach(self, index: int, advance: Callable[[int, Start], Start], last_use: bool) -> Start:
        """The start of step ``index``. ``advance`` gives the start of the step after the one that it is given."""
        if index > self._reached and index not in self._held:  # a new pass, and the last has left all slots taken
            planned = self._planned(index)
            self._discard(lambda held: held not in planned)
        self._reached, position = index, max(held for held in self._held if held <= index)
        if last_use or position < index:
            self._discard(lambda held: held > index)
        start = self._held[position].load()
        while position < index:
            goal = position + stride(index + 1 - position, (self._limit or 1) + 1 - len(self._held))
            for step in range(position, goal):
                start = advance(step, start)
            if (position := goal) < index:
                self._held[position] = self._place(start)
        if last_use and index > 0:
            self._discard(lambda held: held == index)
        return start

    def _planned(self, index: int) -> list[int]:
        """The snapshots with which the best way to ``index`` begins."""
        held = [0]
        while (goal := held[-1] + stride(index + 1 - held[-1], (self._limit or 1) + 1 - len(held))) in self._held:
            held.append(goal)
        return held

    def withdraw(self) -> None:
        """Leave no files. The first start stays, in memory, in case another pass should come."""
        self._discard(lambda held: held > 0)
        if isinstance(first := self._held.get(0), InFile):
            with suppress(OSError, RuntimeError):  # the pass that needs it will name the file
                self._held[0] = InPlace(first.load())
            first.discard()

    def _discard(self, condition: Callable[[int], bool]) -> None:
        for index in list(filter(condition, self._held)):
            self._held.pop(index).discard()


def _hiding_tensors(state: Any) -> object:
    """An object in ``state``, such as a dataclass, with an attribute that has a history."""
    for leaf in tree_flatten(state)[0]:
        if not isinstance(leaf, Tensor) and any(t.grad_fn is not None for t in tensors_in(gc.get_referents(leaf))):
            return leaf
    return None
