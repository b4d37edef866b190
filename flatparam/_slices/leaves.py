"""Tensors that stand for pieces of another, and how the two are kept in step."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._torch.memory import can_carve, carve, move_away
from .._torch.transforms import version
from .pieces import Piece

_address = Tensor.data_ptr


class LinkedTensors:
    """``tensors`` that show ``pieces`` of the contiguous ``base``, whichever of the two is written to.

    One whose entries lie side by side is the base's own memory. If it is among the ``carved``, it has a storage of
    its own, cut from the base's ``anchor``. Any other has a copy, and the values that it last shared with the base
    tell which of the two has changed since. Writes go through ``.data``, so graphs in progress stay valid.
    """

    def __init__(
        self,
        base: Tensor,
        pieces: Mapping[str, Piece],
        tensors: Mapping[str, Tensor],
        anchor: Tensor | None,
        carved: Collection[str],
    ) -> None:
        self._base = base.data.view(-1)
        self._sources = (
            {}
            if anchor is None or not can_carve(anchor)
            else {key: anchor.view(-1) for key in carved if pieces[key].shape.numel()}
        )
        self.tensors = dict(tensors)
        self.pieces = {key: piece.to(base.device) for key, piece in pieces.items()}
        self._views = {key: self.tensors[key] for key, piece in pieces.items() if isinstance(piece.where, slice)}
        self._addresses: dict[str, int] = {}
        self._storages: dict[str, StorageWeakRef] = {}
        self.shared: dict[str, Tensor] = {}
        for key in self.pieces:
            self._link(key)

    def _link(self, key: str) -> None:
        values = self.pieces[key].read(self._sources.get(key, self._base))
        if key not in self._views:
            self.tensors[key].data, self.shared[key] = values, values.clone()
            return
        values = carve(values) if key in self._sources else values
        self._storages[key] = StorageWeakRef(values.untyped_storage())
        self.tensors[key].data, self._addresses[key] = values, _address(values)

    def moved(self, keys: Iterable[str] | None = None) -> list[str]:
        """The tensors, or those among ``keys``, that have been given other memory, as by ``tensor.data = ...``."""
        views = self._views
        if keys is None and list(map(_address, views.values())) == list(self._addresses.values()):
            return []
        among = views if keys is None else keys
        return [key for key in among if key in views and _address(views[key]) != self._addresses[key]]

    def vacate(self, key: str) -> bool:
        """Give whatever still shows a moved tensor's place, as after ``old = tensor.data``, a copy; if possible."""
        return key in self._sources and move_away(self._storages[key])

    def fetch(self, key: str) -> None:
        """Copy a moved tensor's values into the base, and give it its place there again."""
        self.pieces[key].write(self._base, self.tensors[key].data)
        self._link(key)

    def merge(self, keys: Iterable[str]) -> None:
        """Carry changes between the base and the copies among ``keys``. Where both have changed, the base wins."""
        for key in keys:
            if key in self.shared:
                merge(self._base, self.pieces[key], self.tensors[key], self.shared[key])


def merge(base: Tensor, place: Any, leaf: Tensor, shared: Tensor) -> bool:
    """Make ``leaf``, which may be of a wider dtype, and its ``place`` in ``base`` agree. Tells if the leaf was ahead.

    A graph that has added the difference to its outputs is wrong from then on, so the caller may invalidate it.
    """
    values, current = leaf.data.view(shared.shape), place.read(base)
    if not (base.is_cpu and torch.equal(current, shared)):  # a GPU would have to stop to answer
        values.copy_(newest(current, values, shared))
    rounded, seen = values.to(base.dtype), vars(shared).get("leaf_version", version(leaf))
    ahead = not _identical(rounded, current) if base.is_cpu else seen != version(leaf)
    if ahead or not base.is_cpu:
        place.write(base, rounded)
    vars(shared.copy_(rounded))["leaf_version"] = version(leaf)
    return ahead


def _identical(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or bool(a.isnan().any() and torch.allclose(a, b, 0, 0, equal_nan=True))


def newest(current: Tensor, leaf: Tensor, shared: Tensor) -> Tensor:
    """The values of ``leaf``, except where the base's ``current`` ones have changed since the two last agreed."""
    untouched = (current == shared) | (current.isnan() & shared.isnan()) | (current == leaf.to(current.dtype))
    edited = current.to(leaf.dtype)
    return torch.where(untouched, leaf, edited + (leaf - leaf.detach()) if leaf.requires_grad else edited)
