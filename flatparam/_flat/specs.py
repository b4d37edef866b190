"""The dtype and memory format in which each layer gets its weight. The vector has one dtype and is row-major."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._selection.layout import Layout, start_of
from .._torch.transforms import compiling_or_transformed, under_transform

_ALIGNMENT = 16  # bytes


def needs_alignment(tensor: Tensor) -> bool:
    """Whether a kernel can crash on ``tensor`` unless its address is a multiple of 16: pytorch/pytorch#194497."""
    return tensor.dtype.itemsize == 2 and not (tensor.is_cpu or tensor.is_meta)


def aligned(tensor: Tensor) -> Tensor:
    """Return ``tensor``, or a differentiable copy if its address may not suit a kernel."""
    if not needs_alignment(tensor):
        return tensor
    # Under the compiler or torch.func a tensor has no address, so it is always copied.
    is_aligned = not compiling_or_transformed() and tensor.data_ptr() % _ALIGNMENT == 0
    return tensor if is_aligned else tensor.clone()


class WeightSpec(NamedTuple):
    """The dtype and memory format of one weight."""

    dtype: torch.dtype
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Return the spec of ``tensor``. One that is both contiguous and channels-last counts as contiguous."""
        if tensor.dim() not in (4, 5):
            return cls(tensor.dtype, False)
        contiguous = torch.empty(tensor.shape, device="meta")
        channels_last = torch.empty(tensor.shape, device="meta", memory_format=_channels_last_format(tensor))
        return cls(tensor.dtype, tensor.stride() == channels_last.stride() != contiguous.stride())

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Return a differentiable copy of ``tensor``, in this dtype and memory format."""
        if self.channels_last and under_transform():  # vmap supports only the contiguous format
            return tensor.to(self.dtype).movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        memory_format = _channels_last_format(tensor) if self.channels_last else torch.contiguous_format
        return tensor.to(self.dtype, memory_format=memory_format, copy=True)


def _channels_last_format(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d


class WeightSpecs:
    """The spec of every weight in ``layout``. Immutable."""

    def __init__(self, layout: Layout, by_name: Mapping[str, WeightSpec]) -> None:
        self._layout = layout
        self.by_name = dict(by_name)
        # The vector's dtype, which is the widest.
        self.dtype = reduce(torch.promote_types, {spec.dtype for spec in by_name.values()})
        # These two dicts serve as ordered sets.
        vector_spec = WeightSpec(self.dtype, channels_last=False)
        self._different = dict.fromkeys(name for name, spec in by_name.items() if spec != vector_spec)
        self._different_or_unaligned = self._different | dict.fromkeys(filter(self._is_unaligned, by_name))

    @classmethod
    def of(cls, layout: Layout, weights: Mapping[str, Tensor]) -> Self:
        return cls(layout, {name: WeightSpec.of(weight) for name, weight in weights.items()})

    def _is_unaligned(self, name: str) -> bool:
        return self.dtype.itemsize * start_of(self._layout, name) % _ALIGNMENT != 0

    def names_to_copy(self, vector: Tensor) -> Collection[str]:
        """Return the names of the weights whose layers need a copy, and cannot use a view of ``vector``."""
        if vector.dtype != self.dtype:  # compat.ReparamModule runs such a vector in its own dtype
            return ()
        return self._different_or_unaligned if needs_alignment(vector) else self._different

    def weights(self, vector: Tensor) -> dict[str, Tensor]:
        """Return the tensors that the layers compute with, by name: views of ``vector`` where possible, or copies."""
        # Batch norm's backward kernel is silently wrong for a weight with a stride, as from a matrix's column.
        weights = self._layout.unpack(aligned(vector.contiguous()))
        for name in self.names_to_copy(vector):
            weights[name] = self.by_name[name].copy_of(weights[name])
        return weights

    def converted(self, fn: Callable[[Tensor], Tensor], names: Collection[str], device: torch.device) -> "WeightSpecs":
        """Return the specs after ``fn``, as from ``Module.to``, has been applied to the weights ``names``."""

        @cache
        def convert(spec: WeightSpec, dims: int) -> WeightSpec:
            # fn is opaque, so it is tried on a tiny tensor. Beyond five dimensions, their number makes no difference.
            sample = torch.zeros((2,) * min(dims, 6), device=device)
            return WeightSpec.of(fn(spec.copy_of(sample)))

        changed = {name: convert(self.by_name[name], len(self._layout.shapes[name])) for name in names}
        return WeightSpecs(self._layout, self.by_name | changed)
