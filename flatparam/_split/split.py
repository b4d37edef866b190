"""``split`` and ``merge``. A ``SplitPlan`` does all that can fail before the model is changed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._changes import run_to_completion
from .._errors import describe
from .._selection.layout import Layout, Piece, check_disjoint, layout_of, start_of
from .._selection.regions import Region, region_checksum, region_of, selection_checksum
from .._selection.selectors import Resolver, Selector
from .._torch.autograd import has_any_gradient_hooks
from .._torch.distributed import all_unsharded, is_dtensor, reshard
from .._torch.modules import is_hiding, place_of
from .._torch.wrapper import ModuleWrapper
from . import history
from .layer_hooks import remove_slices, sliced_weights_in, sliced_weights_of
from .model_split import RegionChange, Split, owner_of, split_on, splits_in
from .sliced_weight import SlicedParameter, SlicedWeight, patch_custom_functions
from .weight_values import read_regions


def split(model: nn.Module, *selectors: Selector, dtype: torch.dtype | None = None) -> list[nn.Parameter]:
    """Make the selected entries of ``model`` its only trainable parameters, in place of any earlier split.

    The model keeps its class, attributes and ``state_dict`` keys, and no weight is copied. Linear, convolution and
    embedding layers compute the gradient of the selected entries alone.

    Args:
        model: Any module. For a FlatModule, this is ``model.split``.
        *selectors: Names, globs, or ``fp.select(...)[index]``. Frozen parameters can be selected too.
        dtype: A wider dtype for the leaves, such as ``torch.float32`` over bfloat16 weights.

    Returns:
        One leaf per selector and tensor matched, shaped as indexing would give. A tensor that is selected whole
        is its own leaf. Any other leaf is registered on its layer, as ``<tensor>_slice<number>``.

    >>> model = nn.Linear(4, 6)
    >>> [tuple(leaf.shape) for leaf in fp.split(model, fp.select("weight")[:, :2], "bias")]
    [(6, 2), (6,)]
    >>> [name for name, p in model.named_parameters() if p.requires_grad], list(model.state_dict())
    (['bias', 'weight_slice0'], ['weight', 'bias'])
    """
    if isinstance(model, ModuleWrapper):
        net: Any = model
        if dtype is not None and dtype != net.flat_param.dtype:
            raise ValueError(
                f"dtype is {dtype}, but a FlatModule's leaves have its vector's, {net.flat_param.dtype}. Split the "
                "ordinary model with that dtype, and flatten it afterwards."
            )
        return net.split(*selectors)
    check_ordinary_module(model)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"dtype must be a floating-point dtype such as torch.float32, got {describe(dtype)}.")
    with torch.inference_mode(False):  # or the leaves could not train
        layout = layout_of(model, selectable_weights(model))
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
    end_splits(model)


class SplitPlan:
    """A split of ``model`` with one of its ``leaves`` for each of ``pieces``. ``apply`` makes it.

    With ``keep_leaves``, a weight keeps its leaf objects if their shapes fit, so DDP and FSDP2 need no new wrapper.
    """

    def __init__(
        self, model: nn.Module, layout: Layout, pieces: Sequence[Piece], dtype: torch.dtype | None, *, keep_leaves: bool
    ) -> None:
        reshard(model)
        self._model = model
        self._dtype = dtype
        self._weights = selectable_weights(model)
        self._old_sliced_weights = dict(sliced_weights_in(model))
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

        old = self._old_sliced_weights.get(name)
        if old is not None and self._can_keep(old, pieces):
            sliced = old
            if list(map(region_checksum, regions)) != list(map(region_checksum, old.regions)):
                self.changes.append(RegionChange(old, regions, self._leaf_values(name, pieces, regions)))
        else:
            layer, key = place_of(self._model, name)
            keys = [f"{key}_slice{number}" for number in range(len(pieces))]
            check_sliceable(self._model, name, weight, keys)
            leaves = map(nn.Parameter, self._leaf_values(name, pieces, regions))
            sliced = SlicedWeight(layer, key, name, weight, regions, dict(zip(keys, leaves, strict=True)))
        self.sliced_weights[name] = sliced
        return iter(sliced.leaves)

    def _can_keep(self, sliced: SlicedWeight, pieces: list[Piece]) -> bool:
        is_usable = self._kept_split is not None and (sliced.weight() is not None or sliced.shards is not None)
        return is_usable and [leaf.shape for leaf in sliced.leaves] == [piece.shape for piece in pieces]

    def _leaf_values(self, name: str, pieces: list[Piece], regions: list[Region]) -> list[Tensor]:
        weight = self._weights[name]
        old = self._old_sliced_weights.get(name)
        is_current = old is not None and (old.weight() is weight or old.shards is not None)
        values = read_regions(weight, old if is_current else None, regions)
        dtype = self._dtype or weight.dtype
        return [each.to(dtype).view(piece.shape) for each, piece in zip(values, pieces, strict=True)]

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
            module_split.remember_selection()
        history.watch_buffers(self._model)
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
        module_split.remember_selection()
        run_to_completion(module_split.remove)
    for sliced in orphans:
        history.remember(sliced.layer(), sliced.key, sliced.shape, sliced.regions)
        run_to_completion(remove_slices, sliced)


def _check_not_sharded(ending: Iterable[SlicedWeight]) -> None:
    for sliced in ending:
        if sliced.shards is not None:
            raise RuntimeError(
                f"FSDP2 holds the leaves of {sliced.name!r}, so they cannot be removed. state_dict() and fp.delta have "
                "the trained weights: load one into a new model. To change the selection in place, use "
                "MaskedOptimizer.reselect, and keep the number and the shapes of each tensor's slices."
            )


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


def parameters_without_leaves(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that ``model`` would have if it were not split, by name."""
    sliced_weights = [sliced for _, sliced in sliced_weights_in(model)]
    leaf_ids = {id(sliced.layer()._parameters.get(key)) for sliced in sliced_weights for key in sliced.leaf_keys}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in leaf_ids}


def selectable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that can have a gradient and are not leaves of a split, by name."""
    weights = {}
    for name, parameter in parameters_without_leaves(model).items():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} is lazy and has no shape yet. Run one batch through the model first.")
        if parameter.is_floating_point() or parameter.is_complex():
            weights[name] = parameter
    return weights


def check_trainable(model: nn.Module, name: str, weight: Tensor) -> None:
    """Raise if training ``weight`` would do nothing, or would be lost."""
    if is_quantised(weight):
        raise TypeError(
            f"{name!r} is quantised, as a {type(weight).__name__}, and cannot train. Leave it out of the selection, or "
            "keep its layer unquantised."
        )
    path = name.split(".")
    owners = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    if weight.is_meta and any(hasattr(owner, "_hf_hook") for owner in owners):
        raise ValueError(f"{name!r} is offloaded by Accelerate, so it cannot train. Keep its layer in memory.")


def is_quantised(weight: Tensor) -> bool:
    """Whether ``weight`` is packed by bitsandbytes, or is a frozen wrapper of one-byte values, as torchao's are."""
    if getattr(weight, "quant_state", None) is not None:
        return True
    if weight.requires_grad or not hasattr(weight, "__tensor_flatten__"):  # torchao has trainable kinds too
        return False
    inner = [getattr(weight, key) for key in weight.__tensor_flatten__()[0]]
    tensors = [tensor for tensor in inner if isinstance(tensor, Tensor)]
    is_packed = (t.dtype.itemsize == 1 or not (t.is_floating_point() or t.is_complex()) for t in tensors)
    return any(is_packed) or any(map(is_quantised, tensors))


def check_sliceable(model: nn.Module, name: str, weight: Tensor, leaf_keys: Iterable[str]) -> None:
    layer, key = place_of(model, name)
    if is_dtensor(weight):
        raise TypeError(
            f"{name!r} is sharded, so it cannot get new leaves. Call fp.split, or make the MaskedOptimizer, before "
            "fully_shard. After it, reselect must keep the number and the shapes of each tensor's slices."
        )
    if type(weight) not in (nn.Parameter, SlicedParameter) or weight.layout != torch.strided:
        raise TypeError(
            f"{name!r} is a {type(weight).__name__} with layout {weight.layout}, and only a plain dense "
            "nn.Parameter can be sliced. Select it whole."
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
