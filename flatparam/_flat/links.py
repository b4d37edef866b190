"""Keep tensors equal to pieces of a larger base tensor, whichever of the two is written to.

A tensor whose entries are adjacent in the base can be a view of it. Any other is a copy, and has to be *reconciled*:
the values on which the two last agreed tell which of them has changed since, and that one is copied into the other.
"""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._selection.layout import Piece
from .._torch.memory import can_slice_storage, move_users_to_copy, with_sliced_storage

_address = Tensor.data_ptr


class LinkedTensors:
    """Links each of ``tensors`` to the piece of the contiguous ``base`` that has the same key.

    The views among ``own_storage`` each get a storage object that covers just their part of ``memory``, so that saving
    one does not save the whole base. ``memory`` is the base's memory, under a storage that will outlive them. Writes go
    through ``.data``, so graphs in progress stay valid.
    """

    def __init__(
        self,
        base: Tensor,
        pieces: Mapping[str, Piece],
        tensors: Mapping[str, Tensor],
        memory: Tensor | None,
        own_storage: Collection[str],
    ) -> None:
        self._base = base.data.view(-1)
        self.tensors = dict(tensors)
        self.pieces = {key: piece.to(base.device) for key, piece in pieces.items()}
        # For each tensor that can have a storage of its own: the memory to take it from.
        self._memory_to_slice: dict[str, Tensor] = {}
        if memory is not None and can_slice_storage(memory):
            self._memory_to_slice = {key: memory.view(-1) for key in own_storage if pieces[key].shape.numel()}
        # The views, with the address and the storage that each was given.
        self._views = {key: self.tensors[key] for key, piece in pieces.items() if isinstance(piece.where, slice)}
        self._addresses: dict[str, int] = {}
        self._storages: dict[str, StorageWeakRef] = {}
        # For each copy: its values when it last agreed with the base.
        self.last_synced: dict[str, Tensor] = {}
        for key in self.pieces:
            self._link(key)

    def _link(self, key: str) -> None:
        values = self.pieces[key].read(self._memory_to_slice.get(key, self._base))
        if key not in self._views:
            last_synced = values.clone()
            self.tensors[key].data = values
            self.last_synced[key] = last_synced
            return
        if key in self._memory_to_slice:
            values = with_sliced_storage(values)
        self._storages[key] = StorageWeakRef(values.untyped_storage())
        self.tensors[key].data = values
        self._addresses[key] = _address(values)

    def moved(self, keys: Iterable[str] | None = None) -> list[str]:
        """Return the keys, of all or among ``keys``, of the views that got other memory, as by ``.data = ...``."""
        views = self._views
        if keys is None:
            # Every call of a model asks this, so the usual answer is found without a Python loop.
            if list(map(_address, views.values())) == list(self._addresses.values()):
                return []
            keys = views
        return [key for key in keys if key in views and _address(views[key]) != self._addresses[key]]

    def copy_out_old_aliases(self, key: str) -> bool:
        """Move the tensors that still alias a moved view's old memory, as after ``old = p.data``, to a copy of it.

        That memory can then be overwritten. Return whether it worked.
        """
        return key in self._memory_to_slice and move_users_to_copy(self._storages[key])

    def fetch(self, key: str) -> None:
        """Copy a moved view's values into the base, and make it a view of the base again."""
        self.pieces[key].write(self._base, self.tensors[key].data)
        self._link(key)

    def reconcile(self, keys: Iterable[str], base: Tensor | None = None) -> None:
        """Carry changes between the copies among ``keys`` and the base, or a clone of it that is given as ``base``.

        Where both have changed, the base wins.
        """
        base = self._base if base is None else base
        for key in keys:
            if key in self.last_synced:
                _reconcile_leaf(base, self.pieces[key], self.tensors[key], self.last_synced[key])


def _reconcile_leaf(base: Tensor, piece: Piece, leaf: Tensor, last_synced: Tensor) -> None:
    """Make ``leaf`` agree with its ``piece`` of ``base``, and update ``last_synced``."""
    values = leaf.data.view(last_synced.shape)
    in_base = piece.read(base)
    # Only the CPU compares values to skip work. A GPU would have to synchronise.
    if not (base.is_cpu and torch.equal(in_base, last_synced)):
        values.copy_(newest(in_base, values, last_synced))
    if not (base.is_cpu and are_identical(values, in_base)):
        piece.write(base, values)
    last_synced.copy_(values)


def same_entries(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a == b``, with NaN equal to NaN."""
    return (a == b) | (a.isnan() & b.isnan())


def are_identical(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or bool(a.isnan().any() and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True))


def newest(in_base: Tensor, leaf: Tensor, last_synced: Tensor) -> Tensor:
    """Return the values that reconciling would give ``leaf``, and write nothing. The whole gradient goes to ``leaf``.

    They are its own, except where the base has changed since it held ``last_synced``.
    """
    keep_leaf = same_entries(in_base, last_synced) | (in_base == leaf.to(in_base.dtype))
    from_base = in_base.to(leaf.dtype)
    if leaf.requires_grad:
        from_base = from_base + (leaf - leaf.detach())
    return torch.where(keep_leaf, leaf, from_base)
