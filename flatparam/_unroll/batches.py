"""Working with the user's batches, which can be anything."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping

from torch import Tensor

from .._torch.transforms import tree_map
from .._torch.types import PyTree


def batches_by_step(batches: Iterable[PyTree], accumulate: int) -> Iterator[list[PyTree]]:
    """Yield lists of ``accumulate`` batches, reading no further than needed. The last may be shorter."""
    step = []
    for batch in batches:
        step.append(batch)
        if len(step) == accumulate:
            yield step
            step = []
    if step:
        yield step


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
