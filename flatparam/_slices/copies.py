"""Keep the leaves of ``fp.split`` equal to their regions of a weight. Where both were written, the later write wins.

Every use of the weight first *writes* the leaves into it. That is one kernel for each leaf, and is all that ordinary
training needs. But a use may edit the weight, or hand out an alias through which it can be edited. Then the leaves'
values are noted. An entry of the weight that differs from the note has been edited since. If the leaf differs too, its
write came later, because the weight's use would otherwise have noted it.

An edit is *read back* into the leaves only at a forward pass, a step or a save. Any sooner, and a loop over all
parameters would apply it to them twice.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._layers.regions import Region
from .._torch.modes import plain_alias
from .._torch.transforms import version
from .leaves import are_identical


class LeafCopies:
    """The ``leaves`` of a weight of this ``dtype``, one for each of its ``regions``. The leaves' dtype may be wider."""

    def __init__(self, regions: Sequence[Region], leaves: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.regions = list(regions)
        self.leaves = list(leaves)
        self._regions_by_device = {torch.device("cpu"): self.regions}
        # Whether the weight may have edits that the leaves lack. An alias may be older than the split.
        self.may_be_edited = True
        # The leaves' values when they were last written into the weight, which had that dtype. While there can be no
        # edit they are not kept up, and are NaN: to ``latest``, every entry of the leaf is then the later write.
        self.noted = self.copy_leaves()
        self._noted_dtype = dtype
        self._versions = self._leaf_versions()

    def move(self, regions: Sequence[Region], values: list[Tensor]) -> None:
        """Go on with other ``regions``. The leaves have been given their ``values``."""
        self.regions = list(regions)
        self._regions_by_device = {torch.device("cpu"): self.regions}
        self.note(values, self._noted_dtype)

    def regions_on(self, device: torch.device) -> list[Region]:
        if device not in self._regions_by_device:
            with torch.inference_mode(False):
                self._regions_by_device[device] = [region.to(device) for region in self.regions]
        return self._regions_by_device[device]

    def copy_leaves(self) -> list[Tensor]:
        with torch.inference_mode(False):  # or the copies could not be updated outside it
            return [plain_alias(leaf).clone() for leaf in self.leaves]

    def _leaf_versions(self) -> list[int]:
        return [version(plain_alias(leaf)) for leaf in self.leaves]

    def leaves_were_written(self) -> bool:
        """Whether a leaf has changed since ``write``. A change through ``.data`` is not seen."""
        return self._leaf_versions() != self._versions

    def latest(self, index: int, in_weight: Tensor, leaf: Tensor) -> Tensor:
        """Return the later write for each entry of a leaf, in its shape. The whole gradient goes to ``leaf``."""
        noted = self.noted[index].to(leaf.device)
        from_weight = in_weight.reshape(leaf.shape)
        leaf_is_unchanged = _same(leaf, noted.to(leaf.dtype))
        weight_is_unchanged = _same(from_weight, noted.to(self._noted_dtype).to(from_weight.dtype))
        from_weight = from_weight.to(leaf.dtype)
        if leaf.requires_grad:
            from_weight = from_weight + (leaf - leaf.detach())
        return torch.where(leaf_is_unchanged & ~weight_is_unchanged, from_weight, leaf)

    def write(self, weight: Tensor, *, read_back: bool) -> bool:
        """Write the leaves' changes into the plain tensor ``weight``. Return False if that is not possible now."""
        base = weight.data  # writing equal values must not invalidate the graphs that have saved the weight
        aliases = [plain_alias(leaf) for leaf in self.leaves]
        if base.is_meta or any(leaf.device != base.device for leaf in aliases):  # halfway through model.to()
            return False
        versions = [version(leaf) for leaf in aliases]
        has_changed = False
        for index, (region, leaf) in enumerate(zip(self.regions_on(base.device), aliases, strict=True)):
            # Only the CPU can compare values to skip work. A GPU would make the host wait.
            if base.is_cpu and are_identical(region.read(base), leaf.reshape(region.shape).to(base.dtype)):
                continue
            values = self.latest(index, region.read(base), leaf) if self.may_be_edited else leaf
            if base.is_cpu:
                has_changed |= not are_identical(region.read(base), values.reshape(region.shape).to(base.dtype))
            region.write(base, values.reshape(region.shape))
            if read_back and self.may_be_edited:
                leaf.data.copy_(values)
        if has_changed or (not base.is_cpu and versions != self._versions):
            increment_version(weight)  # a graph may have added the leaves' difference from it to its outputs
        self._versions = versions
        if self.may_be_edited:
            self.note(self.copy_leaves(), base.dtype)
        return True

    def note(self, values: list[Tensor], dtype: torch.dtype) -> None:
        """Expect edits of the weight, which has this ``dtype`` and was last given these ``values`` of the leaves."""
        self.noted = values
        self._noted_dtype = dtype
        self.may_be_edited = True

    def expect_no_edits(self) -> None:
        if self.may_be_edited:
            self.may_be_edited = False
            with torch.inference_mode(False):  # the shapes stay, or compiled code would be compiled again
                self.noted = [torch.full_like(values, torch.nan) for values in self.noted]


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())
