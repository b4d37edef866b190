"""Leaves that stand for parts of the vector, and how the two are kept in step.

A leaf whose entries lie side by side is a view of the vector. Any other has its own memory, and the values
that it last shared with the vector tell which of the two has changed since.
"""

import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._torch.transforms import beyond_reverse_mode, traced
from .intercept import Route
from .pieces import Piece
from .slots import Slots
from .split_gradients import Attach, RowRoute


class Split:
    """``parameters`` holds the leaves, then frozen views of the stretches between them.

    Together they cover the vector, so that DDP, DataParallel and weight averaging need not know of it.
    """

    def __init__(self, vector: nn.Parameter, slots: Slots, pieces: Sequence[Piece]) -> None:
        self.vector = vector
        self.was_trainable = vector.requires_grad
        self.pieces = {f"leaf{i}_{piece.name.replace('.', '_')}": piece for i, piece in enumerate(pieces)}
        self.leaf_keys = list(self.pieces)
        self.pieces |= {f"frozen{i}": gap for i, gap in enumerate(_gaps(pieces, len(vector)))}
        self._slots = slots
        starts = {key: p.where.start for key, p in self.pieces.items() if isinstance(p.where, slice)}
        self._views = sorted(starts, key=starts.__getitem__)
        self.link({key: nn.Parameter(vector.data.new_empty(0), key in self.leaf_keys) for key in self.pieces})
        vector.requires_grad_(False)
        vector.grad = None

    def _locate_pieces(self) -> None:
        layout = self._slots.layout
        self.pieces = {key: piece.to(self.vector.device) for key, piece in self.pieces.items()}
        # By parameter name: its leaves' keys, their places within it, and their rows if they are whole rows.
        self._parts: dict[str, list[tuple[str, Piece, Any]]] = {}
        for key in self.leaf_keys:
            name = self.pieces[key].name
            shape, local = layout.shapes[name], self.pieces[key].relative_to(layout._starts[name])
            by_rows = len(shape) > 1 and not self.vector.is_complex() and not self.vector.is_meta
            self._parts.setdefault(name, []).append((key, local, local.rows(shape[1:].numel()) if by_rows else None))

    def link(self, registered: Mapping[str, Any]) -> None:
        """Take the parameters from ``registered`` and give them the vector's values and memory."""
        self._locate_pieces()
        self.parameters: dict[str, nn.Parameter] = {key: registered[key] for key in self.pieces}
        for key, piece in self.pieces.items():
            self.parameters[key].data = piece.read(self.vector.data)
        self._addresses = {key: self.parameters[key].data_ptr() for key in self._views}
        self._shared = {key: p.data.clone() for key, p in self.parameters.items() if key not in self._addresses}
        self._address = self.vector.data_ptr()
        self._handed_out: Tensor | None = None
        if self._shared:
            _synced_around_steps().add(self)

    def sync(self) -> None:
        """Carry changes both ways. Writes go through ``.data``, so graphs in progress stay valid."""
        if self.vector.is_meta:
            return
        if self.vector.data_ptr() != self._address:
            self.link(self.parameters)
        values = self.vector.data
        if self._handed_out is not None and self._handed_out.data_ptr() != self._address:
            values.copy_(self._handed_out.data)  # net.flat_param.data = ...
            self._handed_out = None
        for key, address in self._addresses.items():
            if (parameter := self.parameters[key]).data_ptr() != address:  # leaf.data = ...
                parameter.data = self.pieces[key].read(values).copy_(parameter.data)
        for key, shared in self._shared.items():
            piece, leaf = self.pieces[key], self.parameters[key].data
            current = piece.read(values)
            untouched = (current == shared) | (current.isnan() & shared.isnan())
            piece.write(values, leaf.copy_(shared.copy_(torch.where(untouched, leaf, current))))

    def release(self) -> None:
        """End the split. The leaves no longer move the model, even under an old optimizer."""
        self.sync()
        for key in self.leaf_keys:
            leaf = self.parameters[key].requires_grad_(False)
            leaf.data, leaf.grad = leaf.data.clone(), None
        self._addresses, self._shared = {}, {}
        self.vector.requires_grad_(self.was_trainable)

    def whole(self, registered: Mapping[str, Any]) -> Tensor:
        """The vector, as a function of the leaves."""
        if self._substituted(registered):
            return self._assemble(registered)
        self.sync()
        keys = [key for key in self.leaf_keys if registered[key].requires_grad]
        if not keys or not torch.is_grad_enabled():
            return self.vector
        whole = Attach.apply(self.vector, [self.pieces[key] for key in keys], *(registered[key] for key in keys))
        self._handed_out = whole
        return whole

    def weights(self, registered: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Route]]:
        """Each weight as a function of its own leaves, and the routes of those that train by rows."""
        slots = self._slots
        if self._substituted(registered):
            return slots.in_form(slots.layout.unpack(self._assemble(registered))), {}
        self.sync()
        weights, by_rows = slots.layout.unpack(self.vector.detach()), {}
        for name, parts in self._parts.items():
            if not (training := [part for part in parts if registered[part[0]].requires_grad]):
                continue
            keys, pieces, rows = zip(*training, strict=True)
            leaves = [registered[key] for key in keys]
            if leaves[0].shape == weights[name].shape and keys[0] in self._addresses:
                weights[name] = leaves[0]  # its gradient is then ready as early as the plain model's
                continue
            weights[name] = Attach.apply(weights[name], pieces, *leaves)
            if all(row is not None for row in rows):
                by_rows[name] = rows, leaves
        weights = slots.in_form(weights)
        return weights, {name: RowRoute(weights[name], *found) for name, found in by_rows.items()}

    def _substituted(self, registered: Mapping[str, Any]) -> bool:
        """Whether the vector's memory cannot stand for the leaves: in a replica, a transform or a compiler."""
        if traced() or beyond_reverse_mode():
            return True
        return any(registered[key] is not parameter for key, parameter in self.parameters.items())

    def _assemble(self, registered: Mapping[str, Any]) -> Tensor:
        vector = torch.cat([registered[key].reshape(-1) for key in self._views])
        for key in self._shared:
            where = self.pieces[key].to(vector.device).where
            assert isinstance(where, Tensor)
            vector = vector.index_put((where,), registered[key].reshape(-1))
        return vector

    def __getstate__(self) -> dict[str, Any]:
        self.sync()
        return vars(self) | {"_handed_out": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.link(self.parameters)


def _gaps(pieces: Sequence[Piece], numel: int) -> list[Piece]:
    spans = sorted((p.where.start, p.where.stop) for p in pieces if isinstance(p.where, slice))
    starts, stops = [0, *(stop for _, stop in spans)], [*(start for start, _ in spans), numel]
    return [Piece("", torch.Size([b - a]), slice(a, b)) for a, b in zip(starts, stops, strict=True) if a < b]


@cache
def _synced_around_steps() -> weakref.WeakSet[Split]:
    """The splits that every optimizer step syncs, so that views taken earlier are never a step behind."""
    splits: weakref.WeakSet[Split] = weakref.WeakSet()

    def sync(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for split in list(splits):
            own = {id(split.parameters[key]) for key in split._shared}
            if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
                split.sync()

    register_optimizer_step_pre_hook(sync)
    register_optimizer_step_post_hook(sync)
    return splits
