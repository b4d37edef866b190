"""Tensors that stand for pieces of another, and how the two are kept in step."""

from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import Tensor

from .._torch.memory import carve, watch
from .pieces import Piece

_address = Tensor.data_ptr


class Leaves:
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
        self._sources = {} if anchor is None else dict.fromkeys(carved, anchor.view(-1))
        self.tensors = dict(tensors)
        self.pieces = {key: piece.to(base.device) for key, piece in pieces.items()}
        self._views = {key: self.tensors[key] for key, piece in pieces.items() if isinstance(piece.where, slice)}
        self._addresses: dict[str, int] = {}
        self._unseen: dict[str, Callable[[], bool]] = {}
        self.shared: dict[str, Tensor] = {}
        for key in self.pieces:
            self._link(key)

    def _link(self, key: str) -> None:
        values = self.pieces[key].read(self._sources.get(key, self._base))
        if key not in self._views:
            self.tensors[key].data, self.shared[key] = values, values.clone()
            return
        values = carve(values) if key in self._sources else values
        self._unseen[key] = watch(values)
        self.tensors[key].data, self._addresses[key] = values, _address(values)

    def moved(self, keys: Iterable[str] | None = None) -> list[str]:
        """The tensors, or those among ``keys``, that have been given other memory, as by ``tensor.data = ...``."""
        views = self._views
        if keys is None and list(map(_address, views.values())) == list(self._addresses.values()):
            return []
        among = views if keys is None else keys
        return [key for key in among if key in views and _address(views[key]) != self._addresses[key]]

    def is_seen(self, key: str) -> bool:
        """Whether the memory that a moved tensor has left is still in use, as after ``old = tensor.data``."""
        return not self._unseen[key]()

    def fetch(self, key: str) -> None:
        """Copy a moved tensor's values into the base, and give it its place there again."""
        self.pieces[key].write(self._base, self.tensors[key].data)
        self._link(key)

    def merge(self, keys: Iterable[str]) -> None:
        """Carry changes between the base and the copies among ``keys``. Where both have changed, the base wins."""
        for key in keys:
            if (shared := self.shared.get(key)) is not None:
                piece, leaf = self.pieces[key], self.tensors[key].data
                merged = torch.where(untouched(current := piece.read(self._base), shared), leaf, current)
                piece.write(self._base, merged)  # first, so that an interrupt loses nothing
                leaf.copy_(merged)
                shared.copy_(merged)


def untouched(current: Tensor, shared: Tensor) -> Tensor:
    return (current == shared) | (current.isnan() & shared.isnan())
