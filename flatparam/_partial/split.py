"""Train slices of an ordinary model, in place."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._call.ddp_check import check_synchronised, watch_ddp
from .._messages import describe
from .._model.flat_module import FlatModule
from .._slices.layout import Layout, layout_of, start_of
from .._slices.pieces import Piece, check_disjoint
from .._slices.selectors import Resolver, Selector
from .._slices.split_parameter import ParameterSplit, SplitParameter, split_of
from .._stored.names import stored
from .._torch.engine import has_hooks
from .._torch.modules import drop_hooks, place_of
from .._torch.overrides import is_hiding
from .._undo import run_to_completion
from . import layer_hooks

_RECORD = "_flatparam_split"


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
    if isinstance(model, FlatModule):
        if dtype not in (None, model.flat_param.dtype):
            raise ValueError(
                f"dtype is {dtype}, but a FlatModule's leaves have its vector's, {model.flat_param.dtype}. Split the "
                "ordinary model with that dtype, and flatten it afterwards."
            )
        return model.split(*selectors)
    _check_model(model)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"dtype must be a floating-point dtype such as torch.float32, got {describe(dtype)}.")
    weights = weights_of(model)
    layout = layout_of(model, weights)
    pieces = Resolver(layout, model, "model.named_parameters()").pieces(selectors)
    check_disjoint(pieces)
    merged = {id(p) for _, record in splits_in(model) for slices in record.slices for p in slices.leaves}
    for name, weight in weights.items():
        if type(weight) is SplitParameter and id(split_of(weight).leaves[0]) not in merged:
            raise ValueError(f"{name!r} was split as part of a larger model. Split or merge that model instead.")
    record, leaves = _plan(model, weights, layout, pieces, dtype)
    merge(model)
    record.was_trainable = {name: p.requires_grad for name, p in weights.items()}
    run_to_completion(partial(record.install, weights))
    return leaves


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
    if isinstance(model, FlatModule):
        return model.merge()
    _check_model(model)
    for _, record in splits_in(model):
        run_to_completion(record.remove)
    return None


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module instance, got {describe(model)}.")
    for path, layer in model.named_modules():
        if isinstance(layer, FlatModule) or is_hiding(layer):
            raise ValueError(
                f"{f'submodule {path!r}' if path else 'model'} is flattened. Pass the FlatModule itself, or call its "
                "unflatten() first."
            )


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that can be selected: those that can have a gradient, and are no leaves of a split."""
    leaves = {id(leaf) for p in model.parameters() if type(p) is SplitParameter for leaf in split_of(p).leaves}
    if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
        raise ValueError(f"{lazy[0]!r} is lazy and has no shape yet. Run one batch through the model first.")
    named = model.named_parameters()
    return {name: p for name, p in named if (p.is_floating_point() or p.is_complex()) and id(p) not in leaves}


def _plan(
    model: nn.Module, weights: Mapping[str, Any], layout: Layout, pieces: Sequence[Piece], dtype: torch.dtype | None
) -> tuple["ModuleSplit", list[nn.Parameter]]:
    """The split and its leaves, with nothing changed yet."""
    by_name: dict[str, list[Piece]] = {}
    for piece in pieces:
        by_name.setdefault(piece.name, []).append(piece.relative_to(start_of(layout, piece.name)))
    whole, sliced, leaves = [], [], {}
    for name, parts in by_name.items():
        weight = weights[name]
        if dtype is not None and torch.promote_types(dtype, weight.dtype) != dtype:
            raise ValueError(f"dtype is {dtype}, which cannot hold {name!r}, of {weight.dtype}. Leave dtype out.")
        if parts[0].shape == weight.shape and isinstance(parts[0].where, slice) and dtype in (None, weight.dtype):
            whole.append(name)
            leaves[name] = iter([weight])
            continue
        layer, key = place_of(model, name)
        places = {f"{key}_slice{i}": part.where for i, part in enumerate(parts)}
        _check_sliceable(name, weight, layer, places)
        sliced.append(slices := ParameterSplit(layer, key, name, places, dtype))
        for leaf, part in zip(slices.leaves, parts, strict=True):
            leaf.data = leaf.data.view(part.shape)
        leaves[name] = iter(slices.leaves)
    return ModuleSplit(model, whole, sliced), [next(leaves[piece.name]) for piece in pieces]


def _check_sliceable(name: str, weight: Tensor, layer: nn.Module, keys: Mapping[str, Any]) -> None:
    if type(weight) not in (nn.Parameter, SplitParameter) or weight.layout != torch.strided:
        raise TypeError(
            f"{name!r} is a {type(weight).__name__} with layout {weight.layout}, and only a plain dense "
            "nn.Parameter can be sliced. Select it whole."
        )
    if isinstance(layer, torch.jit.ScriptModule):
        raise TypeError(f"{name!r} is in a TorchScript module, which cannot be sliced. Split the Python module.")
    if weight.is_meta and hasattr(layer, "_hf_hook"):
        raise ValueError(f"{name!r} is offloaded by Accelerate, so it cannot train. Keep its layer in memory.")
    if has_hooks(weight):
        raise ValueError(f"{name!r} has a gradient hook, which would no longer run. Register it on the leaf instead.")
    earlier = split_of(weight).keys if type(weight) is SplitParameter else []
    if taken := [key for key in keys if hasattr(layer, key) and key not in earlier]:
        raise ValueError(f"the layer of {name!r} has an attribute {taken[0]!r}, which a leaf needs. Rename it.")


@stored("split")
class ModuleSplit:
    """One split, kept on the model that it was made on. As a forward pre-hook, it checks that the split still holds."""

    def __init__(self, model: nn.Module, whole: list[str], slices: list[ParameterSplit]) -> None:
        self._model: Any = weakref.ref(model)
        self.whole, self.slices = whole, slices
        self.was_trainable: dict[str, bool] = {}
        watch_ddp(self)

    def install(self, weights: Mapping[str, Tensor]) -> None:
        whole = set(self.whole)
        for name, weight in weights.items():
            weight.requires_grad_(name in whole)
            weight.grad = weight.grad if name in whole else None
        for slices in self.slices:
            layer_hooks.install(slices)
        vars(self.module)[_RECORD] = self
        drop_hooks(self.module, self)
        self.module.register_forward_pre_hook(self, prepend=True)

    def remove(self) -> None:
        for slices in self.slices:
            layer_hooks.remove(slices)
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(self.was_trainable.get(name, parameter.requires_grad))
        drop_hooks(self.module, self)
        vars(self.module).pop(_RECORD, None)

    def __call__(self, model: nn.Module, args: Any) -> None:
        for slices in self.slices:  # a layer's own check runs only if the layer does
            layer_hooks.check_in_place(slices, slices.layer())
        check_synchronised(self)

    # What the check of DDP asks.

    @property
    def module(self) -> nn.Module:
        return self._model()

    @property
    def registry(self) -> dict[str, Any]:
        return {} if is_hiding_any(self.module) else dict(self.module.named_parameters())

    def constants(self) -> list[str]:
        return []

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.module, "whole": self.whole, "slices": self.slices, "was_trainable": self.was_trainable}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        ModuleSplit.__init__(self, state["model"], state["whole"], state["slices"])
        self.was_trainable = state["was_trainable"]


def is_hiding_any(model: nn.Module) -> bool:
    return any(map(is_hiding, model.modules()))


def splits_in(model: nn.Module) -> list[tuple[str, ModuleSplit]]:
    """Each split within ``model``, with the path of the module that it was made on."""
    return [(path, vars(layer)[_RECORD]) for path, layer in model.named_modules() if _RECORD in vars(layer)]
