"""How each layer wants its weight, whatever the vector's dtype and order."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._slices.layout import Layout, start_of
from .._torch.transforms import transformed

# There, half-precision kernels can crash on a tensor at an odd address: pytorch/pytorch#194497.
_STRICT_DEVICES = {"cuda"}
_HALVES_PER_BLOCK = 8


class WeightSpec(NamedTuple):
    dtype: torch.dtype
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        if tensor.dim() not in (4, 5):
            return cls(tensor.dtype, False)
        usual = torch.empty(tensor.shape, device="meta")
        permuted = torch.empty(tensor.shape, device="meta", memory_format=_channels_last(tensor))
        return cls(tensor.dtype, tensor.stride() == permuted.stride() != usual.stride())

    def copy_of(self, tensor: Tensor) -> Tensor:
        if self.channels_last and transformed():  # vmap knows no other format
            return tensor.to(self.dtype).movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        order = _channels_last(tensor) if self.channels_last else torch.contiguous_format
        return tensor.to(self.dtype, memory_format=order, copy=True)


def _channels_last(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d


class WeightSpecs:
    """The form of every weight in ``layout``. Immutable."""

    def __init__(self, layout: Layout, by_name: Mapping[str, WeightSpec]) -> None:
        self._layout, self.by_name = layout, dict(by_name)
        self.dtype = reduce(torch.promote_types, {spec.dtype for spec in by_name.values()})
        self.has_halves = any(spec.dtype.itemsize <= 2 for spec in by_name.values())
        self._unusual = {name: None for name, spec in by_name.items() if spec != (self.dtype, False)}
        odd = [name for name in by_name if self.dtype.itemsize == 2 and start_of(layout, name) % _HALVES_PER_BLOCK]
        self._unusual_or_odd = self._unusual | dict.fromkeys(odd)

    def copied(self, vector: Tensor) -> Collection[str]:
        """The weights whose layers need a copy, and not a view of ``vector``."""
        if vector.dtype != self.dtype:  # compat runs such a vector as it is
            return ()
        return self._unusual_or_odd if vector.device.type in _STRICT_DEVICES else self._unusual

    def weights(self, vector: Tensor) -> dict[str, Tensor]:
        weights = self._layout.unpack(vector)
        for name in self.copied(vector):
            weights[name] = self.by_name[name].copy_of(weights[name])
        return weights

    def after(self, convert: Callable[[Tensor], Tensor], names: Collection[str], device: torch.device) -> "WeightSpecs":
        """What ``.to()`` would make of the weights ``names``, found by trying it on tiny ones."""

        @cache
        def converted(spec: WeightSpec, dims: int) -> WeightSpec:
            return WeightSpec.of(convert(spec.copy_of(torch.zeros((2,) * min(dims, 6), device=device))))

        changed = {name: converted(self.by_name[name], len(self._layout.shapes[name])) for name in names}
        return WeightSpecs(self._layout, self.by_name | changed)
