"""Work out a new selection for an ordinary model. Everything that can fail happens before the model is changed."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from .._layers.regions import Region, region_checksum, region_of, selection_checksum
from .._slices import history
from .._slices.layout import Layout, start_of
from .._slices.parameter_split import ParameterSplit
from .._slices.pieces import Piece
from .._slices.split_parameter import patch_custom_functions
from .._torch import dtensors
from .._torch.modules import place_of
from .._undo import run_to_completion
from . import layer_hooks
from .module_split import ModuleSplit, RegionChange, module_split_on, module_splits_in, owner_of
from .selectable import check_sliceable, check_trainable, selectable_weights
from .weight_values import read_regions


class SplitPlan:
    """A split of ``model`` with one of its ``leaves`` for each of ``pieces``. ``apply`` makes it.

    With ``keep_leaves``, a weight keeps its leaf objects if their shapes fit, so DDP and FSDP2 need no new wrapper.
    """

    def __init__(
        self, model: nn.Module, layout: Layout, pieces: Sequence[Piece], dtype: torch.dtype | None, *, keep_leaves: bool
    ) -> None:
        dtensors.reshard(model)
        self._model = model
        self._dtype = dtype
        self._weights = selectable_weights(model)
        self._old_splits = dict(layer_hooks.parameter_splits_in(model))
        self._kept_split = module_split_on(model) if keep_leaves and len(module_splits_in(model)) == 1 else None
        self._whole: list[str] = []
        self.splits: dict[str, ParameterSplit] = {}  # of the other selected weights
        self.changes: list[RegionChange] = []
        self._check_not_split_by_parent()

        by_name: dict[str, list[Piece]] = {}
        for piece in pieces:
            by_name.setdefault(piece.name, []).append(piece.relative_to(start_of(layout, piece.name)))
        regions = {
            name: [region_of(piece.where, layout.shapes[name]) for piece in group]
            for name, group in by_name.items()
            if not self._is_whole(name, group[0])
        }
        if self._kept_split is not None:  # before the checks below, which can fail on one rank alone
            self._kept_split.check_ranks_agree(selection_checksum(by_name.keys() - regions.keys(), regions))
        leaves = {name: self._plan_weight(name, group, regions.get(name)) for name, group in by_name.items()}
        self.leaves = [next(leaves[piece.name]) for piece in pieces]
        _check_not_sharded(split for name, split in self._old_splits.items() if split is not self.splits.get(name))
        if self.splits:
            patch_custom_functions()

    def _check_not_split_by_parent(self) -> None:
        own = {split for module_split in module_splits_in(self._model) for split in module_split.parameter_splits}
        for name, split in self._old_splits.items():
            if split not in own and owner_of(split) is not None:
                raise ValueError(f"{name!r} was split as part of a larger model. Split or merge that model instead.")

    def _is_whole(self, name: str, first: Piece) -> bool:
        weight = self._weights[name]
        return first.shape == weight.shape and isinstance(first.where, slice) and self._dtype in (None, weight.dtype)

    def _plan_weight(self, name: str, pieces: list[Piece], regions: list[Region] | None) -> Iterator[Tensor]:
        """Return the leaves of one weight, which has no ``regions`` if it is selected whole."""
        weight = self._weights[name]
        dtype = self._dtype or weight.dtype
        check_trainable(self._model, name, weight)
        if torch.promote_types(dtype, weight.dtype) != dtype:
            raise ValueError(f"dtype is {dtype}, which cannot hold {name!r}, of {weight.dtype}. Leave dtype out.")
        if regions is None:
            self._whole.append(name)
            return iter([weight])

        old = self._old_splits.get(name)
        if old is not None and self._can_keep(old, pieces):
            split = old
            if list(map(region_checksum, regions)) != list(map(region_checksum, old.regions)):
                self.changes.append(RegionChange(old, regions, self._leaf_values(name, pieces, regions)))
        else:
            layer, key = place_of(self._model, name)
            keys = [f"{key}_slice{number}" for number in range(len(pieces))]
            check_sliceable(self._model, name, weight, keys)
            leaves = map(nn.Parameter, self._leaf_values(name, pieces, regions))
            split = ParameterSplit(layer, key, name, weight, regions, dict(zip(keys, leaves, strict=True)))
        self.splits[name] = split
        return iter(split.leaves)

    def _can_keep(self, split: ParameterSplit, pieces: list[Piece]) -> bool:
        is_usable = self._kept_split is not None and (split.weight() is not None or split.shards is not None)
        return is_usable and [leaf.shape for leaf in split.leaves] == [piece.shape for piece in pieces]

    def _leaf_values(self, name: str, pieces: list[Piece], regions: list[Region]) -> list[Tensor]:
        weight = self._weights[name]
        old = self._old_splits.get(name)
        is_current = old is not None and (old.weight() is weight or old.shards is not None)
        values = read_regions(weight, old if is_current else None, regions)
        dtype = self._dtype or weight.dtype
        return [each.to(dtype).view(piece.shape) for each, piece in zip(values, pieces, strict=True)]

    def leaf_values(self) -> list[Tensor]:
        """Return what each of ``leaves`` will hold. Under FSDP2 it is a collective."""
        moved = {
            id(leaf): each
            for change in self.changes
            for leaf, each in zip(change.split.leaves, change.values, strict=True)
        }
        present = dtensors.all_unsharded(self.leaves)
        return [moved.get(id(leaf), values) for leaf, values in zip(self.leaves, present, strict=True)]

    def apply(self) -> ModuleSplit:
        module_split = self._kept_split
        if module_split is None:
            end_splits(self._model)
            was_trainable = {name: weight.requires_grad for name, weight in self._weights.items()}
            module_split = ModuleSplit(self._model, was_trainable, self._dtype)
        else:
            module_split.remember_selection()
        history.watch_buffers(self._model)
        splits = list(self.splits.values())
        run_to_completion(partial(module_split.select, self._weights, self._whole, splits, self.changes))
        return module_split


def end_splits(model: nn.Module) -> None:
    """End each split whose sliced weights all lie in ``model``, on whichever module it was made."""
    inside = [split for _, split in layer_hooks.parameter_splits_in(model)]
    _check_not_sharded(inside)
    dtensors.reshard(model)
    module_splits = module_splits_in(model)
    orphans = []
    for split in set(inside).difference(*(owner.parameter_splits for owner in module_splits)):
        owner = owner_of(split)
        if owner is None:
            orphans.append(split)
        elif owner not in module_splits and set(owner.parameter_splits) <= set(inside):
            module_splits.append(owner)
    for module_split in module_splits:
        module_split.remember_selection()
        run_to_completion(module_split.remove)
    for split in orphans:
        history.remember(split.layer(), split.key, split.shape, split.regions)
        run_to_completion(partial(layer_hooks.remove, split))


def _check_not_sharded(ending: Iterable[ParameterSplit]) -> None:
    for split in ending:
        if split.shards is not None:
            raise RuntimeError(
                f"FSDP2 holds the leaves of {split.name!r}, so they cannot be removed. state_dict() and fp.delta have "
                "the trained weights: load one into a new model. To change the selection in place, use "
                "MaskedOptimizer.reselect, and keep the number and the shapes of each tensor's slices."
            )
