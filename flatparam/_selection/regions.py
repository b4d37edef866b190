"""Selected entries of one weight, described so that their gradient can be computed without the rest.

A region is a ``Block`` of rows and columns where possible, and ``Scattered`` otherwise. Both have the same methods.
A scattered region gets its gradient from a *sampled product*, which computes only chosen entries of a matrix product.
"""

import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch import patches
from .._torch.memory import crc32

# Indices along one dimension: ``ALL``, a slice with a start and a stop, or a 1-D tensor.
Axis = slice | Tensor
ALL = slice(None)
# Above this share of a matrix, the dense product is faster than the sampled one.
_MAX_SAMPLED_SHARE = 0.1


@dataclass
class Block:
    """Some rows and some columns, which are the weight's first two dimensions. Any further dimensions are whole."""

    rows: Axis
    columns: Axis
    shape: torch.Size  # of the block

    def _index(self) -> tuple[Axis, ...]:
        if isinstance(self.rows, Tensor) and isinstance(self.columns, Tensor):
            return self.rows[:, None], self.columns
        return (self.rows, self.columns)[: len(self.shape)]

    def read(self, weight: Tensor) -> Tensor:
        return weight[self._index()]

    def write(self, weight: Tensor, values: Tensor) -> None:
        # Assignment casts through a slice, but not through a tensor of indices.
        is_indexed = isinstance(self.rows, Tensor) or isinstance(self.columns, Tensor)
        weight[self._index()] = values.to(weight.dtype) if is_indexed else values

    def put(self, weight: Tensor, values: Tensor) -> Tensor:
        """Return ``weight`` with ``values`` in this region, out of place."""
        if is_all(self.columns):
            return values if is_all(self.rows) else weight.index_put((as_indices(self.rows, weight, 0),), values)
        return weight.index_put(
            (as_indices(self.rows, weight, 0)[:, None], as_indices(self.columns, weight, 1)), values
        )

    def positions(self, shape: torch.Size) -> Tensor:
        """Return the entries' row-major positions in a weight of this ``shape``. The block must be on the CPU."""
        height, width, *_ = (*shape, 1, 1)  # a vector or a scalar counts as a matrix
        rows = axis_indices(self.rows, height)
        columns = axis_indices(self.columns, width)
        return _block_positions(rows, columns, width, shape[2:].numel()).flatten()

    def to(self, device: torch.device) -> "Block":
        rows, columns = (axis.to(device) if isinstance(axis, Tensor) else axis for axis in (self.rows, self.columns))
        return Block(rows, columns, self.shape)


class SparsePattern(NamedTuple):
    """Entries of a matrix in compressed sparse row (CSR) format, which sorts them by position."""

    row_starts: Tensor
    columns: Tensor
    unsort: Tensor | None  # the index that restores the region's own order, unless that is sorted

    def to(self, device: torch.device) -> "SparsePattern":
        unsort = None if self.unsort is None else self.unsort.to(device)
        return SparsePattern(self.row_starts.to(device), self.columns.to(device), unsort)


@dataclass
class Scattered:
    """Any entries of a weight."""

    coordinates: Tensor  # a row for each dimension of the weight, and a column for each entry
    shape: torch.Size  # (the number of entries,)
    pattern: SparsePattern | None  # only for a small share of a matrix

    def read(self, weight: Tensor) -> Tensor:
        return weight[self.coordinates.unbind()]

    def write(self, weight: Tensor, values: Tensor) -> None:
        weight.index_put_(self.coordinates.unbind(), values.to(weight.dtype))

    def put(self, weight: Tensor, values: Tensor) -> Tensor:
        return weight.index_put(self.coordinates.unbind(), values)

    def positions(self, shape: torch.Size) -> Tensor:
        return torch.stack([index * shape[dim + 1 :].numel() for dim, index in enumerate(self.coordinates)]).sum(0)

    def to(self, device: torch.device) -> "Scattered":
        pattern = None if self.pattern is None else self.pattern.to(device)
        return Scattered(self.coordinates.to(device), self.shape, pattern)

    def sampled_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Return these entries of ``left.T @ right``, without computing the others."""
        assert self.pattern is not None
        row_starts, columns, unsort = self.pattern
        values = torch.ops.flatparam.sampled_product(left, right, row_starts, columns)
        return values if unsort is None else values[unsort]


Region = Block | Scattered


def is_whole_region(region: Region) -> bool:
    return isinstance(region, Block) and is_all(region.rows) and is_all(region.columns)


def whole_region(shape: torch.Size) -> Block:
    return Block(ALL, ALL, shape)


def is_all(axis: Axis) -> bool:
    return isinstance(axis, slice) and axis.start is None


def as_indices(axis: Axis, tensor: Tensor, dim: int) -> Tensor:
    """Return ``axis``, which indexes dimension ``dim`` of ``tensor``, as a tensor of indices."""
    return axis if isinstance(axis, Tensor) else torch.arange(tensor.shape[dim], device=tensor.device)[axis]


def axis_indices(axis: Axis, size: int) -> Tensor:
    """Return ``axis``, which indexes a dimension of this ``size``, as a tensor of indices on the CPU."""
    return axis.cpu() if isinstance(axis, Tensor) else torch.arange(size, device="cpu")[axis]


def select_along(tensor: Tensor, dim: int, axis: Axis) -> Tensor:
    """Index dimension ``dim`` of ``tensor`` with ``axis``. For ``ALL``, return the very same tensor."""
    if isinstance(axis, Tensor):
        return tensor.index_select(dim, axis)
    return tensor if is_all(axis) else tensor.narrow(dim, axis.start, axis.stop - axis.start)


class RegionPart(NamedTuple):
    """The entries of a region that lie in some rows of its weight."""

    region: Region  # within those rows
    index_in_region: Axis  # along the first dimension of the whole region's values

    def to(self, device: torch.device) -> "RegionPart":
        index = self.index_in_region
        return RegionPart(self.region.to(device), index.to(device) if isinstance(index, Tensor) else index)


def within_rows(region: Region, rows: slice) -> RegionPart:
    """Return the part of ``region``, which is on the CPU, that lies in ``weight[rows]``."""
    if isinstance(region, Block) and is_all(region.rows):
        return RegionPart(Block(ALL, region.columns, torch.Size([rows.stop - rows.start, *region.shape[1:]])), rows)
    all_rows = region.coordinates[0] if isinstance(region, Scattered) else region.rows
    if isinstance(all_rows, slice):
        all_rows = torch.arange(all_rows.start, all_rows.stop, device="cpu")
    (index,) = ((all_rows >= rows.start) & (all_rows < rows.stop)).nonzero(as_tuple=True)
    own_rows = all_rows[index] - rows.start
    shape = torch.Size([len(index), *region.shape[1:]])
    if isinstance(region, Block):
        return RegionPart(Block(own_rows, region.columns, shape), index)
    return RegionPart(Scattered(torch.cat([own_rows[None], region.coordinates[1:, index]]), shape, None), index)


def region_checksum(region: Region) -> int:
    """Return a number that tells regions apart. Checkpoints hold it, so it must not change."""
    axes = (region.coordinates,) if isinstance(region, Scattered) else (region.rows, region.columns)
    numbers = [crc32(axis) if isinstance(axis, Tensor) else (axis.start, axis.stop) for axis in axes]
    return zlib.crc32(repr(numbers).encode())


def selection_checksum(whole: Iterable[str], regions: Mapping[str, Sequence[Region]]) -> int:
    """Return a number that tells selections apart, from the ``whole`` weights' names and the others' ``regions``."""
    sliced = sorted((name, list(map(region_checksum, each))) for name, each in regions.items())
    return zlib.crc32(repr([sorted(whole), sliced]).encode())


def region_of(where: slice | Tensor, shape: torch.Size) -> Region:
    """Return the region of the entries at the row-major positions ``where``, in order, of a weight of this shape."""
    if not shape:
        return whole_region(shape)
    if isinstance(where, slice):
        if where.stop - where.start == shape.numel():
            return whole_region(shape)
        row_size = shape[1:].numel()
        if where.start % row_size == 0 and where.stop % row_size == 0:
            rows = slice(where.start // row_size, where.stop // row_size)
            return Block(rows, ALL, torch.Size([rows.stop - rows.start, *shape[1:]]))
        where = torch.arange(where.start, where.stop, device="cpu")
    positions = where.cpu()
    return _as_block(positions, shape) or _as_scattered(positions, shape)


def _as_block(positions: Tensor, shape: torch.Size) -> Block | None:
    """Return the block that has exactly these ``positions`` in this order, if there is one."""
    row_size = shape[1:].numel()
    cell_size = shape[2:].numel()  # the entries that share a row and a column, such as a convolution's kernel
    width = row_size // cell_size
    per_row = int((positions // row_size == positions[0] // row_size).sum())
    if len(positions) % per_row or per_row % cell_size:
        return None
    # Take the rows from the first column and the columns from the first row, and then check all the rest.
    grid = positions.view(-1, per_row // cell_size, cell_size)
    rows = grid[:, 0, 0] // row_size
    columns = grid[0, :, 0] % row_size // cell_size
    if not torch.equal(grid, _block_positions(rows, columns, width, cell_size)):
        return None
    block_shape = torch.Size([len(rows), len(columns), *shape[2:]][: len(shape)])
    return Block(_as_axis(rows, shape[0]), _as_axis(columns, width), block_shape)


def _block_positions(rows: Tensor, columns: Tensor, width: int, cell_size: int) -> Tensor:
    cells = rows[:, None] * width + columns
    return cells[..., None] * cell_size + torch.arange(cell_size, device="cpu")


def _as_axis(indices: Tensor, size: int) -> Axis:
    if not (indices.diff() == 1).all():
        return indices
    return ALL if len(indices) == size else slice(int(indices[0]), int(indices[-1]) + 1)


def _as_scattered(positions: Tensor, shape: torch.Size) -> Scattered:
    coordinates = torch.stack([positions // shape[dim + 1 :].numel() % size for dim, size in enumerate(shape)])
    is_sparse = len(shape) == 2 and len(positions) <= _MAX_SAMPLED_SHARE * shape.numel()
    pattern = _sparse_pattern(positions, coordinates, shape[0]) if is_sparse else None
    return Scattered(coordinates, positions.shape, pattern)


def _sparse_pattern(positions: Tensor, coordinates: Tensor, height: int) -> SparsePattern:
    define_sampled_product()
    rows, columns = coordinates
    row_starts = F.pad(rows.bincount(minlength=height).cumsum(0), (1, 0))
    if (positions.diff() > 0).all():
        return SparsePattern(row_starts, columns, None)
    order = positions.argsort()
    return SparsePattern(row_starts, columns[order], order.argsort())


_ROWS_IN_CACHE = 256


@cache
def define_sampled_product() -> None:
    """Define ``torch.ops.flatparam.sampled_product``. The compiler can trace an operator, but not sparse tensors."""
    schema = "sampled_product(Tensor left, Tensor right, Tensor starts, Tensor columns) -> Tensor"
    patches.define_operator(schema, _sampled_product, _empty_result)
    with warnings.catch_warnings(action="ignore"):  # torch remarks once on sparse tensors, which the user never sees
        one = torch.ones(1, 1, device="cpu")
        starts = torch.arange(2, device="cpu")
        _sampled_product(one, one, starts, starts[:1])


def _empty_result(left: Tensor, right: Tensor, starts: Tensor, columns: Tensor) -> Tensor:
    return left.new_empty(columns.shape)


def _sampled_product(left: Tensor, right: Tensor, starts: Tensor, columns: Tensor) -> Tensor:
    """Return the entries of ``left.T @ right`` that the CSR indices ``starts`` and ``columns`` name."""
    dtype = torch.promote_types(left.dtype, torch.float32)  # sampled_addmm has no half-precision kernel
    zeros = left.new_zeros(columns.shape, dtype=dtype)
    total = torch.sparse_csr_tensor(
        starts, columns, zeros, (left.shape[1], right.shape[1]), device=left.device, check_invariants=False
    )
    # The kernel wants both factors transposed in memory. On a CPU, doing that here in chunks that fit the cache is
    # three times as fast as leaving it to the kernel.
    chunk_size = _ROWS_IN_CACHE if left.is_cpu else max(len(left), 1)
    for a, b in zip(left.split(chunk_size), right.split(chunk_size), strict=True):
        total = torch.sparse.sampled_addmm(total, a.to(dtype).T.contiguous(), b.to(dtype).T.contiguous().T)
    return total.values().to(left.dtype)
