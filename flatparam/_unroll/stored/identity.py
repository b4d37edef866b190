"""Tell one run from another, by checksums of its arguments and by the steps that it takes."""

import zlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..._rules.base import BaseRule
from ..._torch.dtensors import unsharded
from ..._torch.raw_bytes import crc32
from ..._torch.transforms import tree_flatten
from ..._torch.types import PyTree
from ..batches import copy_batch


def checksum(tree: PyTree) -> int:
    """Return a checksum of the tensors, numbers and strings in ``tree``. Other objects do not count."""
    by_id: dict[int, tuple[Tensor, int]] = {}  # a run often has the same batch many times

    def of_tensor(tensor: Tensor) -> int:
        if id(tensor) not in by_id:
            values = unsharded(tensor).to_dense()
            description = repr((tuple(values.shape), str(values.dtype), crc32(values)))
            by_id[id(tensor)] = tensor, zlib.crc32(description.encode())
        return by_id[id(tensor)][1]

    return zlib.crc32(repr(_plain_leaves(copy_batch(tree, of_tensor))).encode())  # type: ignore[arg-type]


def _plain_leaves(tree: PyTree) -> list[object]:
    leaves: list[object] = []
    for leaf in tree_flatten(tree)[0]:
        if isinstance(leaf, int | float | str):
            leaves.append(leaf)
        elif hasattr(leaf, "items"):  # a mapping that torch does not know, such as a BatchEncoding
            leaves += _plain_leaves(dict(leaf.items()))
        elif hasattr(leaf, "tolist"):  # NumPy's arrays and numbers
            leaves += _plain_leaves(leaf.tolist())
    return leaves


def rule_checksum(rule_at: Callable[[int], BaseRule], steps: int) -> int:
    """Return a checksum of the built-in rules' hyperparameters, with each schedule's value at every step."""
    total = 0
    for step in range(steps):
        is_new = step == 0 or rule_at(step) is not rule_at(step - 1)
        values = [
            each(step) if callable(each) else each
            for each in _hyperparameters(rule_at(step))
            if is_new or callable(each)
        ]
        # Another machine's cosine may differ in its last bit.
        rounded = [f"{value:.6g}" if isinstance(value, float) else value for value in values]
        total = zlib.crc32(repr(checksum(rounded)).encode(), total)
    return total


def _hyperparameters(rule: BaseRule) -> Iterator[object]:
    children = list(dict.fromkeys(rule.children()))
    if children or rule.is_built_in:  # a user's rule may hold anything
        yield from rule.hyperparameters().values()
    for child in children:
        yield from _hyperparameters(child)


def steps_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compare the fingerprints of two changes of the vector. Entry 0 of each is its norm.

    The same machine gives the same bits. The tolerance is for another one, or for another number of threads.
    """
    found, expected = found.cpu(), expected.cpu()
    tolerance = min(10 * torch.finfo(dtype).eps ** 0.5, 0.05)
    both_diverged = not (found[0].isfinite() or expected[0].isfinite())
    return both_diverged or bool(((found - expected).abs() <= tolerance * expected[0].abs()).all())
