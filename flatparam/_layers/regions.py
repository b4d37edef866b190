"""Entries of one weight, in the forms that its gradient can be computed for."""

import warnings
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

Axis = slice | Tensor
ALL = slice(None)
# Above this share of a matrix, the dense product is faster than the sampled one.
_SAMPLED_SHARE = 0.1
_ROWS_IN_CACHE = 256


@dataclass
class Block:
    """Some rows and some columns, which are the first two dimensions. Any further ones are whole."""

    rows: Axis
    columns: Axis
    shape: torch.Size

    def _index(self) -> tuple[Any, ...]:
        if isinstance(self.rows, Tensor) and isinstance(self.columns, Tensor):
            return self.rows[:, None], self.columns
        return (self.rows, self.columns)[: len(self.shape)]

    def read(self, weight: Tensor) -> Tensor:
        return weight[self._index()]

    def write(self, weight: Tensor, values: Tensor) -> None:
        weight[self._index()] = values

    def put(self, weight: Tensor, values: Tensor) -> Tensor:
        """A copy of ``weight`` that has ``values`` here."""
        if is_all(self.columns):
            return values if is_all(self.rows) else weight.index_put((listed(self.rows, weight, 0),), values)
        return weight.index_put((listed(self.rows, weight, 0)[:, None], listed(self.columns, weight, 1)), values)

    def positions(self, shape: torch.Size) -> Tensor:
        """The entries' row-major places in a weight of this ``shape``. For a block that is on the CPU."""
        sizes = (*shape, 1, 1)[0], (*shape, 1, 1)[1], shape[2:].numel()
        rows, columns, inner = (torch.arange(size, device="cpu") for size in sizes)
        return ((rows[self.rows, None] * sizes[1] + columns[self.columns])[..., None] * sizes[2] + inner).flatten()

    def to(self, device: torch.device) -> "Block":
        rows, columns = (axis.to(device) if isinstance(axis, Tensor) else axis for axis in (self.rows, self.columns))
        return Block(rows, columns, self.shape)


@dataclass
class Scattered:
    """Any entries, by their ``coordinates``: one row per dimension."""

    coordinates: Tensor
    shape: torch.Size
    # For few entries of a matrix: where each row starts among them when sorted, their columns, and the way back.
    compressed: tuple[Tensor, Tensor, Tensor | None] | None

    def read(self, weight: Tensor) -> Tensor:
        return weight[self.coordinates.unbind()]

    def write(self, weight: Tensor, values: Tensor) -> None:
        weight.index_put_(self.coordinates.unbind(), values)

    def put(self, weight: Tensor, values: Tensor) -> Tensor:
        return weight.index_put(self.coordinates.unbind(), values)

    def positions(self, shape: torch.Size) -> Tensor:
        return torch.stack([row * shape[dim + 1 :].numel() for dim, row in enumerate(self.coordinates)]).sum(0)

    def to(self, device: torch.device) -> "Scattered":
        compressed: Any = self.compressed and tuple(t if t is None else t.to(device) for t in self.compressed)
        return replace(self, coordinates=self.coordinates.to(device), compressed=compressed)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """These entries of ``left.T @ right``."""
        assert self.compressed is not None
        starts, columns, back = self.compressed
        values = torch.ops.flatparam.sampled_product(left, right, starts, columns)
        return values if back is None else values[back]


Region = Block | Scattered


def is_all(axis: Axis) -> bool:
    return isinstance(axis, slice) and axis.start is None


def listed(axis: Axis, tensor: Tensor, dim: int) -> Tensor:
    return axis if isinstance(axis, Tensor) else torch.arange(tensor.shape[dim], device=tensor.device)[axis]


def along(tensor: Tensor, dim: int, axis: Axis) -> Tensor:
    if isinstance(axis, Tensor):
        return tensor.index_select(dim, axis)
    return tensor if is_all(axis) else tensor.narrow(dim, axis.start, axis.stop - axis.start)


def region_of(where: slice | Tensor, shape: torch.Size) -> Region:
    """The entries at the row-major places ``where`` in a weight of this ``shape``, in that order."""
    width, inner = shape[1:].numel(), shape[2:].numel()
    if not shape:
        return Block(ALL, ALL, shape)
    if isinstance(where, slice):
        if where.stop - where.start == shape.numel():
            return Block(ALL, ALL, shape)
        if not (where.start % width or where.stop % width):
            rows = slice(where.start // width, where.stop // width)
            return Block(rows, ALL, torch.Size([rows.stop - rows.start, *shape[1:]]))
        where = torch.arange(where.start, where.stop, device="cpu")
    where = where.cpu()
    in_first_row = int((where // width == where[0] // width).sum())
    if not (len(where) % in_first_row or in_first_row % inner):
        grid = where.view(-1, in_first_row // inner, inner)
        firsts, seconds = grid[:, 0, 0] // width, grid[0, :, 0] % width // inner
        if torch.equal(
            grid, (firsts[:, None] * width + seconds * inner)[..., None] + torch.arange(inner, device="cpu")
        ):
            size = torch.Size([len(firsts), len(seconds), *shape[2:]][: len(shape)])
            return Block(_axis(firsts, shape[0]), _axis(seconds, width // inner), size)
    coordinates = torch.stack([where // shape[dim + 1 :].numel() % size for dim, size in enumerate(shape)])
    few = len(shape) == 2 and len(where) <= _SAMPLED_SHARE * shape.numel()
    return Scattered(coordinates, where.shape, _compress(where, coordinates, shape) if few else None)


def _axis(indices: Tensor, size: int) -> Axis:
    if not (indices.diff() == 1).all():
        return indices
    return ALL if len(indices) == size else slice(int(indices[0]), int(indices[-1]) + 1)


def _compress(where: Tensor, coordinates: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor, Tensor | None]:
    define_sampled_product()
    starts = torch.nn.functional.pad(coordinates[0].bincount(minlength=shape[0]).cumsum(0), (1, 0))
    if (where.diff() > 0).all():
        return starts, coordinates[1], None
    order = where.argsort()
    return starts, coordinates[1][order], order.argsort()


@cache
def define_sampled_product() -> Any:
    """An operator, because the compiler cannot trace sparse tensors."""
    library = torch.library.Library("flatparam", "FRAGMENT")
    library.define("sampled_product(Tensor left, Tensor right, Tensor starts, Tensor columns) -> Tensor")
    library.impl("sampled_product", _sampled_product, "CompositeExplicitAutograd")
    library.impl("sampled_product", lambda left, right, starts, columns: left.new_empty(columns.shape), "Meta")
    with warnings.catch_warnings(action="ignore"):  # torch remarks once on sparse tensors, which the user never sees
        one, starts = torch.ones(1, 1, device="cpu"), torch.arange(2, device="cpu")
        _sampled_product(one, one, starts, starts[:1])
    return library


def _sampled_product(left: Tensor, right: Tensor, starts: Tensor, columns: Tensor) -> Tensor:
    wide = torch.promote_types(left.dtype, torch.float32)  # it has no half-precision kernel
    size, zeros = (left.shape[1], right.shape[1]), left.new_zeros(columns.shape, dtype=wide)
    pattern = torch.sparse_csr_tensor(starts, columns, zeros, size, check_invariants=False)
    # The kernel wants both transposed. On a CPU that is quickest in pieces, and three times as quick as its own way.
    step = _ROWS_IN_CACHE if left.is_cpu else max(len(left), 1)
    for a, b in zip(left.split(step), right.split(step), strict=True):
        pattern = torch.sparse.sampled_addmm(pattern, a.to(wide).T.contiguous(), b.to(wide).T.contiguous().T)
    return pattern.values().to(left.dtype)
