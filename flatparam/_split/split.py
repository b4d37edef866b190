"""``split`` and ``merge``. A ``SplitPlan`` does all that can fail before the model is changed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._changes import run_to_completion
from .._errors import describe
from .._ops.ruled import is_plain_parameter
from .._selection.layout import Layout, Piece, check_disjoint, layout_of, start_of
from .._selection.regions import Region, region_checksum, region_of, selection_checksum
from .._selection.selectors import Resolver, Selector
from .._torch.autograd import has_any_gradient_hooks
from .._torch.distributed import all_unsharded, is_dtensor, reshard
from .._torch.modules import is_hiding, place_of, split_path, unwrapped_path, unwrapped_place
from .._torch.trees import is_inexact
from .._torch.wrapper import ModuleWrapper
from .base import check_none_repacked, check_outside_base_weights, note_base
from .layer_hooks import remove_slices, sliced_weights_in, sliced_weights_of
from .model_split import RegionChange, Split, owner_of, split_on, splits_in
from .model_tensors import ModelTensor, tensors_of
from .quantised import can_dequantise, dense_shape, is_quantised
from .quantised_layer import QuantisedSlices, check_runs_own_forward
from .sliced_weight import SlicedParameter, SlicedWeight, patch_custom_functions


def split(model: nn.Module, *selectors: Selector, dtype: torch.dtype | None = None) -> list[nn.Parameter]:
    """Make the selected entries of ``model`` its only trainable parameters, in place of any earlier split.

    The model keeps its class, attributes and ``state_dict`` keys, and only the selected entries are copied. Linear,
    convolution and embedding layers compute the gradient of those entries alone.

    Args:
        model: Any module. For a FlatModule, this is ``model.split``.
        *selectors: Names, globs, layers' classes, ``fp.select(...)[index]``, or dicts of bool masks by name. Frozen
            parameters can be selected too, and so can quantised linear layers.
        dtype: That of the leaves. By default it is their weight's, or float32 if that has half precision.

    Returns:
        One leaf for each selector and each tensor of which it selects something, shaped as indexing would give. A
        tensor that is selected whole, and keeps its dtype, is its own leaf. Any other leaf is registered on its layer,
        as ``<tensor>_slice<number>``.

    >>> model = nn.Linear(4, 6)
    >>> [tuple(leaf.shape) for leaf in fp.split(model, fp.select("weight")[:, :2], "bias")]
    [(6, 2), (6,)]
    >>> [name for name, p in model.named_parameters() if p.requires_grad], list(model.state_dict())
    (['bias', 'weight_slice0'], ['weight', 'bias'])
    """
    if isinstance(model, ModuleWrapper):
        return cast(Any, model).split(*selectors, dtype=dtype)
    check_ordinary_module(model)
    check_dtype(dtype)
    with torch.inference_mode(False):  # or the leaves could not train
        layout = selectable_layout(model)
        pieces = Resolver(layout, model, "model.named_parameters()").pieces(selectors)
        check_disjoint(pieces)
        plan = SplitPlan(model, layout, pieces, dtype, keep_leaves=False)
        plan.apply()
    return cast(list[nn.Parameter], plan.leaves)


def merge(model: nn.Module) -> None:
    """End a split, if there is one: write the leaves back, and restore each ``requires_grad``.

    Args:
        model: A module that ``fp.split`` may have been called on.

    >>> model = nn.Linear(4, 6)
    >>> (leaf,) = fp.split(model, fp.select("weight")[0, 0])
    >>> with torch.no_grad():
    ...     _ = leaf.fill_(7)
    >>> fp.merge(model)
    >>> model.weight[0, 0].item(), model.weight.requires_grad
    (7.0, True)
    """
    if isinstance(model, ModuleWrapper):
        cast(Any, model).merge()
        return
    check_ordinary_module(model)
    check_outside_base_weights(model, "fp.merge")
    for name, sliced in sliced_weights_in(model):
        if isinstance(sliced, QuantisedSlices):
            raise TypeError(
                f"fp.merge cannot write trained values into {name!r}, which is quantised. The model runs as it is, and "
                "fp.delta saves it. For dense weights, load that delta into a dequantised copy of the base."
            )
    end_splits(model)


class SplitPlan:
    """A split of ``model`` with one of its ``leaves`` for each of ``pieces``. ``apply`` makes it.

    With ``keep_leaves``, a weight keeps its leaf objects if their shapes fit, so DDP and FSDP2 need no new wrapper.
    """

    def __init__(
        self, model: nn.Module, layout: Layout, pieces: Sequence[Piece], dtype: torch.dtype | None, *, keep_leaves: bool
    ) -> None:
        check_outside_base_weights(model, "a change of the selection")
        reshard(model)
        self._model = model
        self._dtype = dtype
        tensors = tensors_of(model)
        check_none_repacked(tensors)
        # A layer may have got a wrapper since the layout was made, as for activation checkpoints.
        renamed = {unwrapped_path(name): name for name in layout.shapes}
        self._tensors = {renamed.get(unwrapped_path(each.name), each.name): each for each in tensors}
        self._weights = {name: each.tensor for name, each in self._tensors.items() if _is_selectable(each)}
        self._old_sliced_weights = {
            renamed.get(unwrapped_path(name), name): sliced for name, sliced in sliced_weights_in(model)
        }
        self._kept_split = split_on(model) if keep_leaves and len(splits_in(model)) == 1 else None
        self._whole: list[str] = []
        self.sliced_weights: dict[str, SlicedWeight] = {}  # of the other selected weights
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
        _check_not_sharded(
            sliced for name, sliced in self._old_sliced_weights.items() if sliced is not self.sliced_weights.get(name)
        )
        if self.sliced_weights:
            patch_custom_functions()

    def _check_not_split_by_parent(self) -> None:
        own = {sliced for module_split in splits_in(self._model) for sliced in module_split.sliced_weights}
        for name, sliced in self._old_sliced_weights.items():
            if sliced not in own and owner_of(sliced) is not None:
                raise ValueError(f"{name!r} was split as part of a larger model. Split or merge that model instead.")

    def _is_whole(self, name: str, first: Piece) -> bool:
        """Whether the weight can be its own leaf."""
        each = self._tensors[name]
        is_all = first.shape == each.shape and isinstance(first.where, slice)
        return is_all and not each.can_dequantise and leaf_dtype(each.dtype, self._dtype) == each.dtype

    def _plan_weight(self, name: str, pieces: list[Piece], regions: list[Region] | None) -> Iterator[Tensor]:
        """Return the leaves of one weight, which has no ``regions`` if it is selected whole."""
        each = self._tensors[name]
        weight, dtype = each.tensor, leaf_dtype(each.dtype, self._dtype)
        check_trainable(self._model, name, each)
        if torch.promote_types(dtype, each.dtype) != dtype:
            raise ValueError(f"dtype is {dtype}, which cannot hold {name!r}, of {each.dtype}. Leave dtype out.")
        if regions is None:
            self._whole.append(name)
            return iter([weight])

        old = self._old_sliced_weights.get(name)
        if old is not None and self._can_keep(old, pieces):
            sliced = old
            if list(map(region_checksum, regions)) != list(map(region_checksum, old.regions)):
                self.changes.append(RegionChange(old, regions, self._leaf_values(name, pieces, regions)))
        else:
            layer, key = unwrapped_place(self._model, name)
            keys = [f"{key}_slice{number}" for number in range(len(pieces))]
            check_sliceable(layer, key, name, keys)
            leaves = map(nn.Parameter, self._leaf_values(name, pieces, regions))
            kind = QuantisedSlices if each.can_dequantise else SlicedWeight
            sliced = kind(layer, key, name, weight, regions, dict(zip(keys, leaves, strict=True)))
        self.sliced_weights[name] = sliced
        return iter(sliced.leaves)

    def _can_keep(self, sliced: SlicedWeight, pieces: list[Piece]) -> bool:
        is_usable = self._kept_split is not None and sliced.is_in_place()
        return is_usable and [leaf.shape for leaf in sliced.leaves] == [piece.shape for piece in pieces]

    def _leaf_values(self, name: str, pieces: list[Piece], regions: list[Region]) -> list[Tensor]:
        each = self._tensors[name]
        dtype = leaf_dtype(each.dtype, self._dtype)
        return [values.to(dtype).view(piece.shape) for values, piece in zip(each.read(regions), pieces, strict=True)]

    def leaf_values(self) -> list[Tensor]:
        """Return what each of ``leaves`` will hold. Under FSDP2 it is a collective."""
        moved = {
            id(leaf): each
            for change in self.changes
            for leaf, each in zip(change.sliced.leaves, change.values, strict=True)
        }
        present = all_unsharded(self.leaves)
        return [moved.get(id(leaf), values) for leaf, values in zip(self.leaves, present, strict=True)]

    def apply(self) -> Split:
        module_split = self._kept_split
        if module_split is None:
            end_splits(self._model)
            was_trainable = {name: weight.requires_grad for name, weight in self._weights.items()}
            module_split = Split(self._model, was_trainable, self._dtype)
        else:
            module_split.before_change()
        note_base(tensors_of(self._model))
        sliced_weights = list(self.sliced_weights.values())
        run_to_completion(module_split.select, self._weights, self._whole, sliced_weights, self.changes)
        return module_split


def end_splits(model: nn.Module) -> None:
    """End each split whose sliced weights all lie in ``model``, on whichever module it was made."""
    inside = [sliced for _, sliced in sliced_weights_in(model)]
    _check_not_sharded(inside)
    reshard(model)
    module_splits = splits_in(model)
    orphans = []
    for sliced in set(inside).difference(*(owner.sliced_weights for owner in module_splits)):
        owner = owner_of(sliced)
        if owner is None:
            orphans.append(sliced)
        elif owner not in module_splits and set(owner.sliced_weights) <= set(inside):
            module_splits.append(owner)
    for module_split in module_splits:
        module_split.before_change()
        run_to_completion(module_split.remove)
    for sliced in orphans:
        sliced.keep_values()
        run_to_completion(remove_slices, sliced)


def _check_not_sharded(ending: Iterable[SlicedWeight]) -> None:
    for sliced in ending:
        if any(map(is_dtensor, sliced.leaves)):
            raise RuntimeError(
                f"FSDP2 holds the leaves of {sliced.name!r}, so they cannot be removed. state_dict() and fp.delta have "
                "the trained weights: load one into a new model. To change the selection in place, use "
                "MaskedOptimizer.reselect, and keep the number and the shapes of each tensor's slices."
            )


def check_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"dtype must be a floating-point dtype such as torch.float32, got {describe(dtype)}.")


def leaf_dtype(weight_dtype: torch.dtype, chosen: torch.dtype | None = None) -> torch.dtype:
    """A step of 5e-5 is lost when it is added to most bfloat16 weights, so what trains is float32 by default."""
    return chosen or (torch.float32 if weight_dtype in (torch.bfloat16, torch.float16) else weight_dtype)


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module instance, got {describe(model)}.")


def check_ordinary_module(model: nn.Module) -> None:
    """Raise unless ``model`` is a module of which no part is flattened."""
    check_is_module(model)
    for path, module in model.named_modules():
        if isinstance(module, ModuleWrapper) or is_hiding(module):
            subject = f"submodule {path!r}" if path else "model"
            raise ValueError(f"{subject} is flattened. Pass the FlatModule itself, or call its unflatten() first.")


def selectable_layout(model: nn.Module) -> Layout:
    """Return the layout of the parameters that can train and are not leaves of a split."""
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} is lazy and has no shape yet. Run one batch through the model first.")
    return layout_of(model, {each.name: each.tensor for each in tensors_of(model) if _is_selectable(each)}, dense_shape)


def _is_selectable(each: ModelTensor) -> bool:
    return not each.is_buffer and (is_inexact(each.tensor) or each.can_dequantise)


def check_trainable(model: nn.Module, name: str, each: ModelTensor) -> None:
    """Raise if training ``each`` would do nothing, or would be lost."""
    weight = each.tensor
    if each.can_dequantise:
        check_quantised_layer(model, name)
    elif is_quantised(weight):
        raise TypeError(
            f"{name!r} is quantised, as a {type(weight).__name__}, and cannot train. Only linear layers in "
            "bitsandbytes' 4 bits or torchao's weight-only int8 can. Leave it out of the selection, or keep its layer "
            "unquantised."
        )
    path = name.split(".")
    owners = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    if weight.is_meta and any(hasattr(owner, "_hf_hook") for owner in owners):
        raise ValueError(f"{name!r} is offloaded by Accelerate, so it cannot train. Keep its layer in memory.")


def check_quantised_layer(model: nn.Module, name: str) -> None:
    layer_path, _ = split_path(name)
    check_runs_own_forward(name, unwrapped_place(model, name)[0], place_of(model, layer_path)[0])


def check_sliceable(layer: nn.Module, key: str, name: str, leaf_keys: Iterable[str]) -> None:
    weight = getattr(layer, key)
    # A half-precision weight needs a leaf even if it is selected whole.
    whole = "select it whole" + (f", with dtype={weight.dtype}" if leaf_dtype(weight.dtype) != weight.dtype else "")
    if is_dtensor(weight):
        raise TypeError(
            f"{name!r} is sharded, so it cannot get new leaves. Call fp.split, or make the MaskedOptimizer, before "
            f"fully_shard, or {whole}. After it, reselect must keep the number and the shapes of each tensor's slices."
        )
    is_plain = (is_plain_parameter(weight) or type(weight) is SlicedParameter) and weight.layout == torch.strided
    if not (is_plain or can_dequantise(layer, key)):
        raise TypeError(
            f"{name!r} is a {type(weight).__name__} with layout {weight.layout}, and only a plain dense "
            f"nn.Parameter can be sliced. {whole.capitalize()}."
        )
    if isinstance(layer, torch.jit.ScriptModule):
        raise TypeError(f"{name!r} is in a TorchScript module, which cannot be sliced. Split the Python module.")
    if has_any_gradient_hooks(weight):
        raise ValueError(f"{name!r} has a gradient hook, which would no longer run. Register it on the leaf instead.")
    earlier_leaf_keys = {
        leaf_key for sliced in sliced_weights_of(layer) if sliced.key == key for leaf_key in sliced.leaf_keys
    }
    for leaf_key in leaf_keys:
        if leaf_key not in earlier_leaf_keys and hasattr(layer, leaf_key):
            raise ValueError(f"the layer of {name!r} has an attribute {leaf_key!r}, which a leaf needs. Rename it.")
