"""Keep the leaves of ``fp.split`` equal to their regions of a weight. Where both were written, the later write wins.

Every use of the weight first *writes* the leaves into it. That is one kernel for each leaf, and is all that ordinary
training needs. But a use may edit the weight, or hand out an alias through which it can be edited. Then a *snapshot* of
the leaves is taken, for a three-way merge. An entry of the weight that differs from the snapshot has been edited. Each
such use takes a new snapshot, so a leaf that differs from it too was written later.

An edit is *read back* into the leaves only at a forward pass, a step or a save. Any sooner, and a loop over all
parameters would apply it to them twice.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._layers.regions import Region
from .._torch.modes import no_subclasses, plain_alias
from .._torch.transforms import version
from .leaves import are_identical, same_entries


class SharedSelection:
    """Links the leaves of a weight with those of its deep copies, until one of them gets other regions."""

    has_changed = False

    def __deepcopy__(self, memo: object) -> "SharedSelection":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()  # a pickle is no longer linked, and names no class of ours


class LeafCopies:
    """The ``leaves`` of a weight of this ``dtype``, one for each of its ``regions``. The leaves' dtype may be wider."""

    def __init__(self, regions: Sequence[Region], leaves: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.regions = list(regions)
        self.leaves = list(leaves)
        self._regions_by_device = {torch.device("cpu"): self.regions}
        self.selection = SharedSelection()
        # Whether the weight may have edits that the leaves lack. An alias may be older than the split.
        self.may_be_edited = True
        # The leaves as they were last written into the weight, and the weight's dtype then. With no edit pending, the
        # snapshot is NaN, so that ``latest`` picks the leaf.
        self.snapshot = self.copy_leaves()
        self._snapshot_dtype = dtype
        self._versions = self._leaf_versions()

    def set_regions(self, regions: Sequence[Region], values: list[Tensor]) -> None:
        """Go on with other ``regions``. The leaves have been given their ``values``."""
        self.regions = list(regions)
        self._regions_by_device = {torch.device("cpu"): self.regions}
        self.expect_edits(self._snapshot_dtype, values)
        self.selection.has_changed = True
        self.selection = SharedSelection()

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

    def leaves_were_written(self) -> bool:
        """Whether a leaf has changed since ``write``. A change through ``.data`` is not seen."""
        return self._leaf_versions() != self._versions

    def mark_written(self) -> None:
        """Note a change of the leaves that their versions may not show, as a fused optimizer's does not."""
        self._versions = []

    def latest(self, index: int, in_weight: Tensor, leaf: Tensor) -> Tensor:
        """Return the later write for each entry of a leaf, in its shape. The whole gradient goes to ``leaf``."""
        snapshot = self.snapshot[index].to(leaf.device)
        from_weight = in_weight.reshape(leaf.shape)
        leaf_is_unchanged = same_entries(leaf, snapshot.to(leaf.dtype))
        weight_is_unchanged = same_entries(from_weight, snapshot.to(self._snapshot_dtype).to(from_weight.dtype))
        from_weight = from_weight.to(leaf.dtype)
        if leaf.requires_grad:
            from_weight = from_weight + (leaf - leaf.detach())
        return torch.where(leaf_is_unchanged & ~weight_is_unchanged, from_weight, leaf)

    def write(self, weight: Tensor, *, read_back: bool) -> bool:
        """Write the leaves' changes into the plain tensor ``weight``. Return False if that is not possible now."""
        base = weight.data  # writing equal values must not invalidate the graphs that have saved the weight
        device = base.device
        leaves = [plain_alias(leaf) for leaf in self.leaves]
        if base.is_meta or any(leaf.device != device for leaf in leaves):  # halfway through model.to()
            return False
        versions = [version(leaf) for leaf in leaves]
        was_written = versions != self._versions
        has_changed = was_written
        for index, (region, values) in enumerate(zip(self.regions_on(device), leaves, strict=True)):
            if self.may_be_edited:
                values = self._merge(index, region.read(base), values, read_back)
            if values.shape != region.shape:
                values = values.reshape(region.shape)
            # Only the CPU can compare values, and so see a change through .data. A GPU would make the host wait.
            if base.is_cpu and not was_written:
                if are_identical(region.read(base), values.to(base.dtype)):
                    continue
                has_changed = True
            region.write(base, values)
        if has_changed:
            # A compiled graph computes layer(weight) + layer(leaf - weight), so its backward must raise from now on.
            increment_version(weight)
        self._versions = versions
        if self.may_be_edited:
            self.expect_edits(base.dtype)
        return True

    def _merge(self, index: int, in_weight: Tensor, leaf: Tensor, read_back: bool) -> Tensor:
        if leaf.is_cpu and are_identical(in_weight.reshape(leaf.shape), leaf.to(in_weight.dtype)):
            return leaf
        if self.selection.has_changed:
            self._check_not_paired(index, in_weight, leaf)
        values = self.latest(index, in_weight, leaf)
        if read_back:
            leaf.data.copy_(values)
        return values

    def _check_not_paired(self, index: int, in_weight: Tensor, leaf: Tensor) -> None:
        """Raise if the leaf has got values that are neither the weight's nor from training, as from another model."""
        is_written = self.leaves[index].grad is None and not are_identical(leaf, self.snapshot[index].to(leaf))
        if is_written and not are_identical(in_weight.reshape(leaf.shape), leaf.to(in_weight.dtype)):
            raise RuntimeError(
                "this model is a copy of one whose selection has changed since, so their parameters() hold different "
                "entries, and it has been given wrong values. For an average, call fp.merge on the copy when you make "
                "it, and pair the values of the two state_dicts."
            )

    def expect_edits(self, dtype: torch.dtype, snapshot: list[Tensor] | None = None) -> None:
        """Expect edits of the weight, which has this ``dtype``. It was last given the leaves, or this ``snapshot``."""
        self.snapshot = self.copy_leaves() if snapshot is None else snapshot
        self._snapshot_dtype = dtype
        self.may_be_edited = True

    def expect_no_edits(self) -> None:
        if self.may_be_edited:
            self.may_be_edited = False
            with torch.inference_mode(False):  # the shapes stay, or compiled code would be compiled again
                self.snapshot = [torch.full_like(values, torch.nan) for values in self.snapshot]
