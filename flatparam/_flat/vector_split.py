"""The state of a flat model after ``net.split``: only some parts of the vector train, each as a leaf parameter."""

from collections.abc import Collection, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._ops.handlers import Handler
from .._selection.layout import Layout, Piece, start_of
from .._selection.regions import Region, region_of
from .._split.gradients import Attach, SliceHandler
from .._split.optimizer_hooks import mark_leaf
from .links import LinkedTensors, newest
from .specs import WeightSpecs


class VectorSplit:
    """The parameters that a split FlatModule registers in place of the vector.

    ``parameters`` holds the leaves, and then frozen views of the gaps between the contiguous leaves. Together they
    cover the vector, so DDP, DataParallel and weight averaging need not know of it. A leaf with scattered entries has
    a copy of them, and overlaps the gaps.

    A key is the name of one of these parameters on the FlatModule. A name is that of a weight of the wrapped module.
    """

    def __init__(self, layout: Layout, pieces: Mapping[str, Piece], was_trainable: bool) -> None:
        self._layout = layout
        self.pieces = dict(pieces)
        # The vector's requires_grad before the split, which merge restores.
        self.was_trainable = was_trainable
        self.parameters: dict[str, nn.Parameter] = {}
        self.leaf_keys = [key for key in pieces if key.startswith("leaf")]
        # The keys of each weight's leaves, by name.
        self.keys: dict[str, list[str]] = {}
        for key in self.leaf_keys:
            self.keys.setdefault(pieces[key].name, []).append(key)
        # Where each leaf lies within its weight, by key.
        self.regions = {
            key: region_of(pieces[key].relative_to(start_of(layout, name)).where, layout.shapes[name])
            for name, keys in self.keys.items()
            for key in keys
        }
        starts = {key: piece.where.start for key, piece in pieces.items() if isinstance(piece.where, slice)}
        self._contiguous_keys = sorted(starts, key=starts.__getitem__)

    @classmethod
    def of(cls, vector: Tensor, layout: Layout, selected: Sequence[Piece]) -> Self:
        """Return a split with one leaf for each ``selected`` piece. Its parameters are empty until ``link``."""
        leaves = {f"leaf{i}_{piece.name.replace('.', '_')}": piece for i, piece in enumerate(selected)}
        gaps = {f"frozen{i}": gap for i, gap in enumerate(_gaps(selected, layout.numel))}
        split = cls(layout, leaves | gaps, vector.requires_grad)
        for key in split.pieces:
            split.parameters[key] = nn.Parameter(vector.data.new_empty(0), requires_grad=key in leaves)
        return split

    def link(self, vector: Tensor, allocation: Tensor | None) -> None:
        """Point the parameters at their parts of ``vector``. The leaves get storage slices of ``allocation``."""
        # The gaps keep the vector's storage, so that a pickle does not hold them a second time.
        self.leaves = LinkedTensors(vector, self.pieces, self.parameters, allocation, self.leaf_keys)
        for key, region in self.regions.items():
            mark_leaf(self.parameters[key], self.pieces[key].name, region)
        self._device_regions = {key: region.to(vector.device) for key, region in self.regions.items()}

    def regions_by_name(self) -> dict[str, list[Region]]:
        return {name: [self.regions[key] for key in keys] for name, keys in self.keys.items()}

    def is_whole(self, name: str) -> bool:
        """Return whether the weight ``name``, which has leaves, is a single leaf of its own shape and order."""
        piece = self.pieces[self.keys[name][0]]
        return piece.shape == self._layout.shapes[name] and isinstance(piece.where, slice)

    def trainable(self, keys: Collection[str]) -> list[str]:
        """Return those of ``keys`` whose leaves require grad."""
        return [key for key in keys if self.parameters[key].requires_grad]

    def attach_leaves(self, vector: Tensor) -> Tensor:
        """Return ``vector``, uncopied, as a function of the leaves."""
        keys = self.trainable(self.leaf_keys) if torch.is_grad_enabled() else []
        if not keys:
            return vector
        return Attach.apply(vector, [self.leaves.pieces[key] for key in keys], *[self.parameters[key] for key in keys])

    def weights(self, vector: Tensor, specs: WeightSpecs) -> tuple[dict[str, Tensor], dict[str, Handler]]:
        """Return each weight as a function of its own leaves, and a handler for each weight that trains in part."""
        weights = specs.weights(vector.detach())
        copied = specs.names_to_copy(vector)
        handlers: dict[str, Handler] = {}
        # Compiled code cannot sync, so there the vector may lag behind a leaf, even a frozen one.
        synced = not is_dynamo_compiling()
        for name, all_keys in self.keys.items():
            keys = self.trainable(all_keys) if synced else all_keys
            if not keys:
                continue
            leaves = [self.parameters[key] if synced else self._latest_values(key, vector) for key in keys]
            if self.is_whole(name):
                # The layer uses the leaf itself, so its gradient is ready as early as in the plain model.
                weights[name] = specs.by_name[name].copy_of(leaves[0]) if name in copied else leaves[0]
                continue
            regions = [self._device_regions[key] for key in keys]
            handler = SliceHandler(weights[name], regions, leaves, is_reconciled=synced)
            handler.tensor = handler.whole()
            weights[name] = handler.tensor
            if handler.tensor.dim() > 1:
                handlers[name] = handler
        return weights, handlers

    def _latest_values(self, key: str, vector: Tensor) -> Tensor:
        """Return what the leaf ``key`` would hold after a sync, without writing to anything. For compiled code."""
        leaf = self.parameters[key]
        last_synced = self.leaves.last_synced.get(key)
        if last_synced is None:  # the leaf is the vector's own memory
            return leaf
        return newest(self.leaves.pieces[key].read(vector.detach()), leaf, last_synced)

    def is_substituted(self, registered: Mapping[str, Tensor | None]) -> bool:
        """Return whether ``registered`` has other tensors for the parameters, as in a replica or functional_call."""
        return any(registered[key] is not parameter for key, parameter in self.parameters.items())

    def assemble(self, registered: Mapping[str, Tensor]) -> Tensor:
        """Return a new vector made of the ``registered`` tensors, for when the vector's memory cannot be used."""
        vector = torch.cat([registered[key].reshape(-1) for key in self._contiguous_keys])
        for key in self.leaves.last_synced:  # the leaves with scattered entries
            leaf = registered[key]
            if is_dynamo_compiling() and leaf is self.parameters[key]:
                leaf = self._latest_values(key, vector)
            positions = self.leaves.pieces[key].to(vector.device).where
            assert isinstance(positions, Tensor)
            vector = vector.index_put((positions,), leaf.reshape(-1))
        return vector

    def unlink(self) -> None:
        """Freeze the leaves and give them memory of their own, so that an old optimizer cannot change the model."""
        for key in self.leaf_keys:
            leaf = self.parameters[key].requires_grad_(False)
            leaf.data = leaf.data.clone()
            leaf.grad = None


def _gaps(pieces: Sequence[Piece], numel: int) -> list[Piece]:
    """Return the ranges of a vector of ``numel`` entries that lie between the contiguous ``pieces``."""
    spans = sorted((piece.where.start, piece.where.stop) for piece in pieces if isinstance(piece.where, slice))
    gaps = []
    position = 0
    for start, stop in [*spans, (numel, numel)]:
        if position < start:
            gaps.append(Piece("", torch.Size([start - position]), slice(position, start)))
        position = stop
    return gaps
