"""Tell one run from another, by checksums of its arguments and by the steps that it takes."""

import zlib

import torch
from torch import Tensor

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


def steps_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compare the fingerprints of two changes of the vector.

    The same machine gives the same bits. The tolerance is for another one, or for another number of threads.
    """
    found, expected = found.cpu(), expected.cpu()
    tolerance = min(10 * torch.finfo(dtype).eps ** 0.5, 0.05)
    has_diverged = not (found[0].isfinite() or expected[0].isfinite())
    return has_diverged or bool(((found - expected).abs() <= tolerance * expected[0].abs()).all())
