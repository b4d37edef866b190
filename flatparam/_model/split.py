"""A vector of which only some leaves train."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._layers.intercept import WeightHandler
from .._layers.regions import region_of
from .._slices.gradients import Attach, SliceHandler
from .._slices.layout import Layout, start_of
from .._slices.leaves import LinkedTensors, newest
from .._slices.pieces import Piece
from .specs import WeightSpecs


class VectorSplit:
    """``parameters`` holds the leaves, then frozen views of the stretches between them.

    Together they cover the vector, so that DDP, DataParallel and weight averaging need not know of it.
    """

    def __init__(self, layout: Layout, pieces: Mapping[str, Piece], was_trainable: bool) -> None:
        self.pieces, self.was_trainable, self._layout = dict(pieces), was_trainable, layout
        self.leaf_keys = [key for key in pieces if key.startswith("leaf")]
        # By parameter name: the keys of its leaves.
        self.keys: dict[str, list[str]] = {}
        for key in self.leaf_keys:
            self.keys.setdefault(pieces[key].name, []).append(key)
        starts = {key: piece.where.start for key, piece in pieces.items() if isinstance(piece.where, slice)}
        self._in_order = sorted(starts, key=starts.__getitem__)
        self.parameters: dict[str, Any] = {}
        self.regions = {
            key: region_of(pieces[key].relative_to(start_of(layout, name)).where, layout.shapes[name])
            for name, keys in self.keys.items()
            for key in keys
        }

    @classmethod
    def of(cls, vector: Tensor, layout: Layout, selected: Sequence[Piece]) -> "VectorSplit":
        pieces = {f"leaf{i}_{piece.name.replace('.', '_')}": piece for i, piece in enumerate(selected)}
        gaps = {f"frozen{i}": gap for i, gap in enumerate(_gaps(selected, layout.numel))}
        split = cls(layout, pieces | gaps, vector.requires_grad)
        split.parameters = {key: nn.Parameter(vector.data.new_empty(0), key in pieces) for key in split.pieces}
        return split

    def link(self, vector: Tensor, anchor: Tensor | None) -> None:
        """Give the parameters the values of ``vector``, and their places in it."""
        # The gaps keep the vector's storage, so that a pickle does not hold them a second time.
        self.leaves = LinkedTensors(vector, self.pieces, self.parameters, anchor, self.leaf_keys)
        self._regions = {key: region.to(vector.device) for key, region in self.regions.items()}

    def is_whole(self, name: str) -> bool:
        """Whether the weight's one leaf is all of it, in its own shape and order."""
        piece = self.pieces[self.keys[name][0]]
        return piece.shape == self._layout.shapes[name] and isinstance(piece.where, slice)

    def training(self, keys: Collection[str]) -> list[str]:
        return [key for key in keys if self.parameters[key].requires_grad]

    def whole(self, vector: Tensor) -> Tensor:
        """``vector``, as a function of the leaves."""
        if not (torch.is_grad_enabled() and (keys := self.training(self.leaf_keys))):
            return vector
        return Attach.apply(vector, [self.leaves.pieces[key] for key in keys], *map(self.parameters.get, keys))

    def weights(self, vector: Tensor, specs: WeightSpecs) -> tuple[dict[str, Tensor], dict[str, WeightHandler]]:
        """Each weight as a function of its own leaves, and the routes of those that train in part."""
        weights, copied, holds = specs.weights(vector.detach()), specs.copied(vector), not is_dynamo_compiling()
        handlers: dict[str, WeightHandler] = {}
        for name, all_keys in self.keys.items():
            if not (keys := self.training(all_keys) if holds else all_keys):
                continue
            leaves = [self.parameters[key] if holds else self._unmerged(key, vector) for key in keys]
            if self.is_whole(name):
                # Its gradient is then ready as early as the plain model's.
                weights[name] = specs.by_name[name].copy_of(leaves[0]) if name in copied else leaves[0]
                continue
            handler = SliceHandler(weights[name], [self._regions[key] for key in keys], leaves, holds=holds)
            weights[name] = handler.tensor = handler.whole()
            if handler.tensor.dim() > 1:
                handlers[name] = handler
        return weights, handlers

    def _unmerged(self, key: str, vector: Tensor) -> Tensor:
        """A leaf as merging would leave it, for the compiler, which cannot merge."""
        leaf, shared = self.parameters[key], self.leaves.shared.get(key)
        return leaf if shared is None else newest(self.leaves.pieces[key].read(vector.detach()), leaf, shared)

    def is_substituted(self, registered: Mapping[str, Any]) -> bool:
        """Whether other tensors stand in for the parameters, as in a replica or in ``functional_call``."""
        return any(registered[key] is not parameter for key, parameter in self.parameters.items())

    def assemble(self, registered: Mapping[str, Any]) -> Tensor:
        """A new vector from the ``registered`` parameters, for where the memory cannot stand for them."""
        vector = torch.cat([registered[key].reshape(-1) for key in self._in_order])
        for key in self.leaves.shared:
            piece, leaf = self.leaves.pieces[key].to(vector.device), registered[key]
            if is_dynamo_compiling() and leaf is self.parameters[key]:
                leaf = self._unmerged(key, vector)
            vector = vector.index_put((piece.where,), leaf.reshape(-1))  # type: ignore[arg-type]
        return vector

    def retire(self) -> None:
        """The leaves no longer move the model, even under an old optimizer."""
        for key in self.leaf_keys:
            leaf = self.parameters[key].requires_grad_(False)
            leaf.data, leaf.grad = leaf.data.clone(), None


def _gaps(pieces: Sequence[Piece], numel: int) -> list[Piece]:
    spans = sorted((p.where.start, p.where.stop) for p in pieces if isinstance(p.where, slice))
    starts, stops = [0, *(stop for _, stop in spans)], [*(start for start, _ in spans), numel]
    return [Piece("", torch.Size([b - a]), slice(a, b)) for a, b in zip(starts, stops, strict=True) if a < b]
