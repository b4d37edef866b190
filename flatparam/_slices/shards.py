"""Keep a sliced weight and its leaves equal while FSDP2 has sharded both.

A leaf's rows and its entries of the weight can lie on different ranks. So the ranks exchange the selected entries, and
each writes its own part of both. The rule for which of the two wins is that of ``copies.py``.
"""

from collections.abc import Sequence

from torch import Tensor

from .._layers.regions import RegionPart, within_rows
from .._torch import dtensors
from .._torch.modes import plain_alias
from .._torch.transforms import version
from .copies import LeafCopies


class WeightShards:
    """This rank's part of ``weight``. It and the leaves of ``copies`` are DTensors that are sharded by rows."""

    def __init__(self, weight: Tensor, copies: LeafCopies) -> None:
        self.weight = weight
        self.copies = copies
        self._parts = [within_rows(region, dtensors.row_range(weight)) for region in copies.regions]
        # The leaves' versions when they last agreed with the weight, or None if a pass has run since.
        self._versions: list[int] | None = self._leaf_versions()

    def _leaf_versions(self) -> list[int]:
        return [version(leaf) for leaf in self.copies.leaves]

    def _own_parts(self) -> list[RegionPart]:
        device = dtensors.local_rows(self.weight).device
        self._parts = [part.to(device) for part in self._parts]
        return self._parts

    def may_differ(self) -> bool:
        """Whether the leaves may have changes that the weight lacks. The answer is the same on every rank."""
        return self._versions != self._leaf_versions()

    def latest(self, index: int, in_weight: Tensor, leaf: Tensor) -> Tensor:
        if self.copies.snapshot[index].is_meta:  # it was split on the meta device, so only the weight is set
            return in_weight.reshape(leaf.shape).to(leaf.dtype)
        return self.copies.latest(index, in_weight, leaf)

    def reconcile_gathered(self, weight: Tensor, leaves: Sequence[Tensor]) -> None:
        """Make the copies that FSDP2 has gathered agree. The shards may differ, as after an update by hand."""
        self._versions = None
        base = plain_alias(weight).data
        for index, (region, leaf) in enumerate(zip(self.copies.regions_on(base.device), leaves, strict=True)):
            leaf.data.copy_(self.latest(index, region.read(base), leaf.data))
            region.write(base, leaf.data.view(region.shape))

    def own_entries(self) -> list[Tensor]:
        """Return each region of the weight and then its leaf, with zeros for the entries that other ranks hold."""
        local = dtensors.local_rows(self.weight)
        tensors = []
        for region, part, leaf in zip(self.copies.regions, self._own_parts(), self.copies.leaves, strict=True):
            in_weight = local.new_zeros(region.shape)
            in_weight[part.index_in_region] = part.region.read(local)
            tensors += [in_weight, dtensors.padded_with_zeros(leaf)]
        return tensors

    def write(self, values: list[Tensor]) -> None:
        """Give the leaves, and their regions of the weight, these ``values``, which every rank has in full."""
        local = dtensors.local_rows(self.weight).data
        copies = self.copies
        for region, part, leaf, whole in zip(copies.regions, self._own_parts(), copies.leaves, values, strict=True):
            part.region.write(local, whole.view(region.shape)[part.index_in_region])
            dtensors.assign(leaf, whole)
        copies.expect_edits(self.weight.dtype, values)
        self._versions = self._leaf_versions()


def reconcile_shards(weights: Sequence[WeightShards]) -> None:
    """Make each of ``weights`` agree with its leaves. It is one collective, which every rank must call."""
    weights = [shards for shards in weights if not shards.weight.is_meta]
    own = [tensor for shards in weights for tensor in shards.own_entries()]
    like = [shards.weight for shards in weights for _ in range(2 * len(shards.copies.leaves))]
    whole = iter(dtensors.sum_over_ranks(own, like))
    for shards in weights:
        shards.write([shards.latest(index, next(whole), next(whole)) for index in range(len(shards.copies.leaves))])
