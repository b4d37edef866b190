"""Read and write regions of a weight that may be sliced, sharded or both.

Leaves of a wider dtype hold their entries more exactly than the weight does, and that precision is kept. With a sharded
weight, every rank must make the same call.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._selection.regions import Region
from .._torch.distributed import copy_into, is_dtensor, unsharded
from .sliced_weight import SlicedWeight


class _Entries(NamedTuple):
    """Entries of one weight, by their sorted row-major positions."""

    positions: Tensor
    values: Tensor

    @staticmethod
    def of(regions: Sequence[Region], values: Sequence[Tensor], shape: torch.Size) -> "_Entries":
        positions, order = torch.cat([region.positions(shape) for region in regions]).sort(stable=True)
        return _Entries(positions, torch.cat([each.reshape(-1).cpu() for each in values])[order])

    def overwrite(self, region: Region, values: Tensor, shape: torch.Size) -> Tensor:
        """Return the ``values`` of ``region``, with these entries in place of those at the same positions."""
        positions = region.positions(shape)
        index = (torch.searchsorted(self.positions, positions, right=True) - 1).clamp(min=0)  # the last, if repeated
        is_found = (self.positions[index] == positions).view(values.shape).to(values.device)
        return torch.where(is_found, self.values[index].view(values.shape).to(values.device), values)


def has_wider_leaves(weight: Tensor, sliced: SlicedWeight) -> bool:
    return sliced.leaves[0].dtype != weight.dtype


def read_regions(weight: Tensor, sliced: SlicedWeight | None, regions: Sequence[Region]) -> list[Tensor]:
    """Return a contiguous copy of each of ``regions``, whose indices must be on the CPU."""
    if sliced is not None:
        sliced.reconcile_on_all_ranks()
    whole = unsharded(weight)
    values = [region.to(whole.device).read(whole).clone(memory_format=torch.contiguous_format) for region in regions]
    if sliced is None or not has_wider_leaves(weight, sliced) or weight.is_meta:
        return values
    exact = _Entries.of(sliced.regions, [unsharded(leaf) for leaf in sliced.leaves], sliced.shape)
    return [exact.overwrite(region, each, sliced.shape) for region, each in zip(regions, values, strict=True)]


def write_regions(
    weight: Tensor, sliced: SlicedWeight | None, regions: Sequence[Region], values: Sequence[Tensor]
) -> None:
    """Set each of ``regions``, whose indices must be on the CPU. Where they overlap, the last one wins."""
    if sliced is not None:
        sliced.reconcile_on_all_ranks()
    whole = unsharded(weight)
    for region, each in zip(regions, values, strict=True):
        region.to(whole.device).write(whole, each.to(whole.device, weight.dtype).to(whole.dtype))
    if is_dtensor(weight):
        copy_into(weight, whole)
    del whole  # or the split would take it for an alias through which more edits may come
    if sliced is None:
        return
    sliced.reconcile_on_all_ranks()
    if has_wider_leaves(weight, sliced):
        exact = _Entries.of(regions, values, sliced.shape)
        for region, leaf in zip(sliced.regions, sliced.leaves, strict=True):
            copy_into(leaf, exact.overwrite(region, unsharded(leaf), sliced.shape))
        sliced.reconcile_on_all_ranks()
