"""Working with the user's batches, which can be anything."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sized
from numbers import Integral

from torch import Tensor

from .._messages import describe
from .._torch.transforms import tree_map
from .._torch.types import PyTree

# The number of batches in every step, or in each step in turn.
Accumulate = int | Iterable[int]


def is_count(value: object) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool) and int(value) >= 1


def batches_by_step(batches: Iterable[PyTree], accumulate: Accumulate) -> Iterator[list[PyTree]]:
    """Yield each step's batches, reading no further than needed. The last step takes what is left."""
    counts = None if isinstance(accumulate, int | Integral) else iter(accumulate)
    step: list[PyTree] = []
    for batch in batches:
        if not step:
            count = accumulate if counts is None else _next_count(counts)
        step.append(batch)
        if len(step) == count:
            yield step
            step = []
    if step:
        yield step


def _next_count(counts: Iterator[object]) -> object:
    count = next(counts, None)
    if count is None:
        raise ValueError("there are more batches than the counts in accumulate add up to. Give a count for each step.")
    if isinstance(count, Tensor) and count.dim() == 0:
        count = count.item()
    if not is_count(count):
        raise ValueError(f"each count in accumulate must be a whole number, at least 1, got {describe(count)}.")
    return count


def count_steps(batch_count: int, accumulate: Accumulate) -> int:
    """Return the number of steps that so many batches make, or 0 if ``accumulate`` is an iterator."""
    if isinstance(accumulate, int | Integral):
        return -(-batch_count // int(accumulate))
    return sum(1 for _ in batches_by_step(range(batch_count), accumulate)) if isinstance(accumulate, Sized) else 0


def copy_batch(batch: PyTree, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> PyTree:
    """Return ``batch`` in new containers, with ``convert`` applied to each tensor."""

    def copy_leaf(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if isinstance(leaf, MutableMapping):  # one that torch does not know, such as a BatchEncoding
            copied = copy.copy(leaf)
            for key, value in list(leaf.items()):
                copied[key] = copy_batch(value, convert)
            return copied
        return leaf

    return tree_map(copy_leaf, batch)
