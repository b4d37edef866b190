"""Keep a sliced weight and its leaves equal. The user may change either, and the later change wins.

In this file, to *write* is to copy the leaves into the weight, and an *edit* is the user's change of the weight. In
ordinary training only the leaves change, so each use of the weight just writes: one kernel for each leaf.

An edit comes by an in-place operation or through an alias such as ``weight.data``, which no hook sees. So whenever a
use could lead to an edit, the leaves' values are kept as they were *last written*. Comparing with those tells later who
has changed what, as in a three-way merge:

| The leaf's entry | The weight's entry | Both become |
|---|---|---|
| As last written | As last written | The same |
| As last written | Different | The weight's |
| Different | Either | The leaf's |

In the last row the leaf's change is the later one, because an edit uses the weight, and each use writes. The exception
is an edit through an older alias, which is no use of the weight. There the leaf wins too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._selection.regions import Region, RegionPart, within_rows
from .._torch.distributed import (
    copy_into,
    is_dtensor,
    local_rows,
    padded_with_zeros,
    row_range,
    sum_over_ranks,
    unsharded,
)
from .._torch.modes import no_subclasses, plain_alias
from .._torch.transforms import version


class CopyLink:
    """Links the leaves of a weight with those of its deep copies, until one of them gets other regions.

    ``AveragedModel`` pairs a copy's parameters with the model's by position, which is wrong from then on.
    """

    has_changed = False

    def __deepcopy__(self, memo: object) -> "CopyLink":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()  # a pickle is no longer linked, and names no class of ours


class LeafCopies:
    """The ``leaves`` of a weight of this ``dtype``, one for each of its ``regions``. The leaves' dtype may be wider."""

    def __init__(self, regions: Sequence[Region], leaves: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.regions = list(regions)
        self.leaves = list(leaves)
        self._regions_by_device = {torch.device("cpu"): self.regions}
        self.link = CopyLink()
        # Whether the weight may have edits that the leaves lack. It starts True: an alias may be older than the split.
        self.may_be_edited = True
        # For each leaf, the values that were last written into the weight, and the dtype that they were rounded to.
        # They are NaN while no edit is possible, so that ``latest`` finds the leaf different, and picks it.
        self.last_written = self.copy_leaves()
        self._written_dtype = dtype
        self._versions_at_write = self._leaf_versions()
        self.write_count = 0  # how often ``write`` has raised the weight's version

    def set_regions(self, regions: Sequence[Region], values: list[Tensor]) -> None:
        """Go on with other ``regions``. The leaves have been given their ``values``."""
        self.regions = list(regions)
        self._regions_by_device = {torch.device("cpu"): self.regions}
        self.expect_edits(self._written_dtype, values)
        self.link.has_changed = True
        self.link = CopyLink()

    def regions_on(self, device: torch.device) -> list[Region]:
        if device not in self._regions_by_device:
            with torch.inference_mode(False):
                self._regions_by_device[device] = [region.to(device) for region in self.regions]
        return self._regions_by_device[device]

    def copy_leaves(self) -> list[Tensor]:
        with torch.inference_mode(False):  # or the copies could not be updated outside it
            return [plain_alias(leaf).clone() for leaf in self.leaves]

    def _leaf_versions(self) -> list[int]:
        with no_subclasses():
            return [version(leaf) for leaf in self.leaves]

    def leaves_have_changed(self) -> bool:
        """Whether a leaf has changed since ``write``. A change through ``.data`` is not seen."""
        return self._leaf_versions() != self._versions_at_write

    def note_leaf_change(self) -> None:
        """Note a change of the leaves that their versions may not show, as a fused optimizer's does not."""
        self._versions_at_write = []

    def note_written(self) -> None:
        """Note that the caller has given the weight and the leaves the same values."""
        self._versions_at_write = self._leaf_versions()
        if self.may_be_edited:
            self.expect_edits(self._written_dtype, [unsharded(leaf).clone() for leaf in self.leaves])

    def expect_edits(self, dtype: torch.dtype, last_written: list[Tensor] | None = None) -> None:
        """Expect edits of the weight, which has this ``dtype``. By default, it holds the leaves' present values."""
        self.last_written = self.copy_leaves() if last_written is None else last_written
        self._written_dtype = dtype
        self.may_be_edited = True

    def expect_no_edits(self) -> None:
        if self.may_be_edited:
            self.may_be_edited = False
            with torch.inference_mode(False):  # the shapes stay, or compiled code would be compiled again
                self.last_written = [torch.full_like(values, torch.nan) for values in self.last_written]

    def latest(self, index: int, in_weight: Tensor, leaf: Tensor) -> Tensor:
        """Return what the table above gives for one leaf, and write nothing. The whole gradient goes to ``leaf``."""
        last_written = self.last_written[index].to(leaf.device)
        from_weight = in_weight.reshape(leaf.shape)
        leaf_is_unchanged = same_entries(leaf, last_written.to(leaf.dtype))
        weight_is_unchanged = same_entries(from_weight, last_written.to(self._written_dtype).to(from_weight.dtype))
        from_weight = from_weight.to(leaf.dtype)
        if leaf.requires_grad:
            from_weight = from_weight + (leaf - leaf.detach())  # an exact zero that has the leaf's gradient
        return torch.where(leaf_is_unchanged & ~weight_is_unchanged, from_weight, leaf)

    def write(self, weight: Tensor, *, read_back: bool) -> bool:
        """Write the leaves' changes into the plain tensor ``weight``. Return False if that is not possible now.

        With ``read_back``, the leaves get the weight's edits too. That is for a forward pass, a step or a save. Other
        uses must not read back. A loop that halves all parameters would halve the weight, that would reach the leaf,
        and the loop would then halve the leaf again.
        """
        base = weight.data  # writing equal values must not invalidate the graphs that have saved the weight
        device = base.device
        leaves = [plain_alias(leaf) for leaf in self.leaves]
        if base.is_meta or any(leaf.device != device for leaf in leaves):  # the model is halfway to another device
            return False
        versions = [version(leaf) for leaf in leaves]
        has_new_versions = versions != self._versions_at_write
        has_changed = has_new_versions
        for index, (region, values) in enumerate(zip(self.regions_on(device), leaves, strict=True)):
            if self.may_be_edited:
                values = self._merge(index, region.read(base), values, read_back)
            if values.shape != region.shape:
                values = values.reshape(region.shape)
            # Only the CPU can compare values, and so see a change through .data. A GPU would make the host wait.
            if base.is_cpu and not has_new_versions:
                if are_identical(region.read(base), values.to(base.dtype)):
                    continue
                has_changed = True
            region.write(base, values)
        if has_changed:
            # A compiled graph computes layer(weight) + layer(leaf - weight), so its backward must raise from now on.
            increment_version(weight)
            self.write_count += 1
        self._versions_at_write = versions
        if self.may_be_edited:
            self.expect_edits(base.dtype)
        return True

    def _merge(self, index: int, in_weight: Tensor, leaf: Tensor, read_back: bool) -> Tensor:
        if leaf.is_cpu and are_identical(in_weight.reshape(leaf.shape), leaf.to(in_weight.dtype)):
            return leaf
        if self.link.has_changed:
            self._check_not_paired(index, in_weight, leaf)
        values = self.latest(index, in_weight, leaf)
        if read_back:
            leaf.data.copy_(values)
        return values

    def _check_not_paired(self, index: int, in_weight: Tensor, leaf: Tensor) -> None:
        """Raise if the leaf has got values that are neither the weight's nor from training, as from another model."""
        was_overwritten = self.leaves[index].grad is None and not are_identical(leaf, self.last_written[index].to(leaf))
        if was_overwritten and not are_identical(in_weight.reshape(leaf.shape), leaf.to(in_weight.dtype)):
            raise RuntimeError(
                "this model is a copy of one whose selection has changed since, so their parameters() hold different "
                "entries, and it has been given wrong values. For an average, call fp.merge on the copy when you make "
                "it, and pair the values of the two state_dicts."
            )


def same_entries(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a == b``, with NaN equal to NaN."""
    return (a == b) | (a.isnan() & b.isnan())


def are_identical(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or bool(a.isnan().any() and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True))


class WeightShards:
    """This rank's part of ``weight``, under FSDP2. The leaves of ``copies`` are DTensors, sharded by rows.

    So is the weight, unless it is among FSDP2's ``ignored_params``. Then every rank has all of it.

    A leaf's rows and its entries of the weight can lie on different ranks. So the ranks exchange the selected entries,
    and each writes its own part of both.
    """

    def __init__(self, weight: Tensor, copies: LeafCopies) -> None:
        self.weight = weight
        self.copies = copies
        self._parts = [within_rows(region, row_range(weight)) for region in copies.regions]
        # The leaves' versions when they last agreed with the weight, or None if a pass has run since.
        self._versions: list[int] | None = self._leaf_versions()

    def _leaf_versions(self) -> list[int]:
        return [version(leaf) for leaf in self.copies.leaves]

    def _own_parts(self) -> list[RegionPart]:
        device = local_rows(self.weight).device
        self._parts = [part.to(device) for part in self._parts]
        return self._parts

    def may_differ(self) -> bool:
        """Whether the leaves may have changes that the weight lacks. The answer is the same on every rank."""
        return self._versions != self._leaf_versions()

    def latest(self, index: int, in_weight: Tensor, leaf: Tensor) -> Tensor:
        if self.copies.last_written[index].is_meta:  # it was split on the meta device, so only the weight is set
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
        local = local_rows(self.weight)
        tensors = []
        for region, part, leaf in zip(self.copies.regions, self._own_parts(), self.copies.leaves, strict=True):
            in_weight = local.new_zeros(region.shape)
            in_weight[part.index_in_region] = part.region.read(local)
            counts = is_dtensor(self.weight) or row_range(leaf).start == 0  # of equal copies, the first rank's
            tensors += [in_weight if counts else in_weight.zero_(), padded_with_zeros(leaf)]
        return tensors

    def write(self, values: list[Tensor]) -> None:
        """Give the leaves, and their regions of the weight, these ``values``, which every rank has in full."""
        local = local_rows(self.weight).data
        copies = self.copies
        for region, part, leaf, whole in zip(copies.regions, self._own_parts(), copies.leaves, values, strict=True):
            part.region.write(local, whole.view(region.shape)[part.index_in_region])
            copy_into(leaf, whole)
        copies.expect_edits(self.weight.dtype, values)
        self._versions = self._leaf_versions()


def reconcile_shards(weights: Sequence[WeightShards]) -> None:
    """Make each of ``weights`` agree with its leaves. It is one collective, which every rank must call."""
    weights = [shards for shards in weights if not (shards.weight.is_meta or shards.copies.leaves[0].is_meta)]
    own = [tensor for shards in weights for tensor in shards.own_entries()]
    like = [leaf for shards in weights for leaf in shards.copies.leaves for _ in range(2)]
    whole = iter(sum_over_ranks(own, like))
    for shards in weights:
        shards.write([shards.latest(index, next(whole), next(whole)) for index in range(len(shards.copies.leaves))])
