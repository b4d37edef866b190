"""Read and write a model's parameters and buffers, each of which may be sliced, sharded or quantised.

Leaves of a wider dtype hold their entries more exactly than the weight does, and that precision is kept. With a sharded
tensor, every rank must make the same call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._selection.regions import Region
from .._torch.distributed import copy_into, is_dtensor, unsharded
from .._torch.modules import join, persistent_buffers, place_of
from . import history
from .layer_hooks import sliced_weights_in, sliced_weights_of
from .quantised import can_dequantise, dense_dtype, dense_shape, dequantise, inner_tensors, is_quantised
from .quantised_layer import QuantisedLayer, quantised_layer_of
from .sliced_weight import SlicedWeight


class ExactValues(NamedTuple):
    """Entries of one tensor, by their sorted row-major positions."""

    positions: Tensor
    values: Tensor

    @staticmethod
    def of(positions: Sequence[Tensor], values: Sequence[Tensor]) -> "ExactValues":
        ordered, order = torch.cat(list(positions)).sort(stable=True)
        return ExactValues(ordered, torch.cat([each.reshape(-1).cpu() for each in values])[order])

    def overwrite(self, positions: Tensor, values: Tensor) -> Tensor:
        """Return the ``values`` at ``positions``, with these entries in place of those at the same positions."""
        index = (torch.searchsorted(self.positions, positions, right=True) - 1).clamp(min=0)  # the last, if repeated
        is_found = (self.positions[index] == positions).view(values.shape).to(values.device)
        return torch.where(is_found, self.values[index].view(values.shape).to(values.device), values)


@dataclass(eq=False)
class ModelTensor:
    """The parameter or buffer ``key`` of ``layer``. If it is tied, it has several ``names`` in the model."""

    names: list[str]
    layer: nn.Module
    key: str
    tensor: Tensor
    sliced: SlicedWeight | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> torch.Size:
        return dense_shape(self.tensor)

    @property
    def dtype(self) -> torch.dtype:
        return dense_dtype(self.tensor)

    @property
    def is_buffer(self) -> bool:
        return self.key in self.layer._buffers

    @property
    def can_dequantise(self) -> bool:
        return can_dequantise(self.layer, self.key)

    @property
    def is_dense(self) -> bool:
        """Whether its entries can be read and written by their indices."""
        tensor = self.tensor
        is_packed = is_quantised(tensor) or tensor.is_quantized or tensor.layout != torch.strided
        return self.can_dequantise or not is_packed

    @property
    def record(self) -> history.Record | None:
        return history.record_of(self.layer, self.key)

    def values(self) -> Tensor:
        """Return all present values, detached and perhaps uncopied. Unless ``is_dense``, they are what is stored."""
        if self.can_dequantise:
            quantised = quantised_layer_of(self.layer)
            return dequantise(self.tensor) if quantised is None else quantised.values()
        if self.sliced is not None:
            self.sliced.reconcile_on_all_ranks()
        return _stored_values(self.tensor)

    def read(self, regions: Sequence[Region], values: Tensor | None = None) -> list[Tensor]:
        """Return a contiguous copy of each of ``regions``, which are on the CPU. Pass ``values()`` if you have it."""
        whole = self.values() if values is None else values
        parts = [region.to(whole.device).read(whole).clone(memory_format=torch.contiguous_format) for region in regions]
        sliced = self.sliced
        if sliced is None or sliced.leaves[0].dtype == self.dtype or whole.is_meta:
            return parts
        exact = ExactValues.of(self._positions(sliced.regions), [unsharded(leaf) for leaf in sliced.leaves])
        return [exact.overwrite(*pair) for pair in zip(self._positions(regions), parts, strict=True)]

    def write(self, regions: Sequence[Region], values: Sequence[Tensor]) -> None:
        """Set each of ``regions``, whose indices must be on the CPU. Where they overlap, the last one wins."""
        whole = self.values()
        for region, each in zip(regions, values, strict=True):
            region.to(whole.device).write(whole, each.to(whole.device, self.dtype).to(whole.dtype))
        if self.can_dequantise:
            (quantised_layer_of(self.layer) or QuantisedLayer(self.layer).install()).store_patches(whole, regions)
        elif is_dtensor(self.tensor):
            copy_into(self.tensor, whole)
        del whole  # or the split would take it for an alias through which more edits may come
        sliced = self.sliced
        if sliced is None:
            return
        sliced.reconcile_on_all_ranks()
        if self.can_dequantise or sliced.leaves[0].dtype != self.dtype:
            exact = ExactValues.of(self._positions(regions), values)
            for positions, leaf in zip(self._positions(sliced.regions), sliced.leaves, strict=True):
                copy_into(leaf, exact.overwrite(positions, unsharded(leaf)))
            sliced.reconcile_on_all_ranks()

    def _positions(self, regions: Sequence[Region]) -> list[Tensor]:
        return [region.positions(self.shape) for region in regions]


def _stored_values(tensor: Tensor) -> Tensor:
    values = unsharded(tensor)
    if values.layout != torch.strided:
        return values.to_dense()
    if values.is_quantized:
        return values.int_repr()
    if hasattr(values, "__tensor_flatten__") and is_quantised(values):
        return torch.cat([_stored_values(each).reshape(-1).view(torch.uint8) for each in inner_tensors(values)])
    return values


def tensors_of(model: nn.Module) -> list[ModelTensor]:
    """Return the parameters that ``model`` would have if it were not split, and its persistent buffers."""
    leaf_ids = _leaf_ids(model)
    named = [
        *model.named_parameters(remove_duplicate=False),
        *(
            (join(path, key), buffer)
            for path, layer in model.named_modules(remove_duplicate=False)
            for key, buffer in persistent_buffers(layer).items()
        ),
    ]
    found: dict[int, ModelTensor] = {}
    for name, tensor in named:
        if tensor is None or id(tensor) in leaf_ids or nn.parameter.is_lazy(tensor):
            continue
        layer, key = place_of(model, name)
        each = found.setdefault(id(tensor), ModelTensor([], layer, key, tensor))
        each.names.append(name)
        # A tied weight may have been split, or noted, through another of its layers than the first.
        if each.record is None and history.record_of(layer, key) is not None:
            each.layer, each.key = layer, key
        each.sliced = next(
            (sliced for sliced in sliced_weights_of(layer) if sliced.key == key and sliced.is_in_place()), each.sliced
        )
    return list(found.values())


def _leaf_ids(model: nn.Module) -> set[int]:
    sliced_weights = [sliced for _, sliced in sliced_weights_in(model)]
    return {id(sliced.layer()._parameters.get(key)) for sliced in sliced_weights for key in sliced.leaf_keys}
