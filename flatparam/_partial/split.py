"""Train slices of an ordinary model in place: ``split`` and ``merge``."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor, nn

from .._call.ddp_check import check_known_to_ddp, watch_ddp
from .._messages import describe
from .._model.flat_module import FlatModule
from .._slices.layout import Layout, layout_of, start_of
from .._slices.pieces import Piece, check_disjoint
from .._slices.selectors import Resolver, Selector
from .._slices.split_parameter import ParameterSplit, SplitParameter, patch_custom_functions, split_of
from .._stored.names import stored
from .._torch.engine import has_any_gradient_hooks
from .._torch.modules import drop_hooks, place_of
from .._torch.overrides import is_hiding
from .._torch.types import Args
from .._undo import run_to_completion
from . import layer_hooks

# The attribute in which a module keeps its ModuleSplit. Pickles hold this name.
_SPLIT_ATTRIBUTE = "_flatparam_split"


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
    _check_ordinary_module(model)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"dtype must be a floating-point dtype such as torch.float32, got {describe(dtype)}.")
    weights = selectable_weights(model)
    layout = layout_of(model, weights)
    pieces = Resolver(layout, model, "model.named_parameters()").pieces(selectors)
    check_disjoint(pieces)
    _check_not_split_by_parent(model, weights)
    module_split, leaves = _plan_split(model, weights, layout, pieces, dtype)
    if module_split.parameter_splits:
        patch_custom_functions()  # it may raise, so it comes before any change to the model
    merge(model)
    module_split.was_trainable = {name: weight.requires_grad for name, weight in weights.items()}
    run_to_completion(partial(module_split.install, weights))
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
        model.merge()
        return
    _check_ordinary_module(model)
    for _, module_split in splits_in(model):
        run_to_completion(module_split.remove)


def splits_in(model: nn.Module) -> list[tuple[str, "ModuleSplit"]]:
    """Return each split within ``model``, with the path of the module that it was made on."""
    modules = model.named_modules()
    return [(path, vars(module)[_SPLIT_ATTRIBUTE]) for path, module in modules if _SPLIT_ATTRIBUTE in vars(module)]


def selectable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that can have a gradient and are not leaves of a split, by name."""
    leaf_ids = {id(leaf) for p in model.parameters() if type(p) is SplitParameter for leaf in split_of(p).leaves}
    weights = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} is lazy and has no shape yet. Run one batch through the model first.")
        if (parameter.is_floating_point() or parameter.is_complex()) and id(parameter) not in leaf_ids:
            weights[name] = parameter
    return weights


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module instance, got {describe(model)}.")


def _check_ordinary_module(model: nn.Module) -> None:
    """Raise unless ``model`` is a module of which no part is flattened."""
    check_is_module(model)
    for path, module in model.named_modules():
        if isinstance(module, FlatModule) or is_hiding(module):
            subject = f"submodule {path!r}" if path else "model"
            raise ValueError(f"{subject} is flattened. Pass the FlatModule itself, or call its unflatten() first.")


def _check_not_split_by_parent(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Raise if a weight belongs to a split that ``merge(model)`` would not end."""
    own_leaf_ids = {
        id(leaf)
        for _, module_split in splits_in(model)
        for parameter_split in module_split.parameter_splits
        for leaf in parameter_split.leaves
    }
    for name, weight in weights.items():
        if type(weight) is SplitParameter and id(split_of(weight).leaves[0]) not in own_leaf_ids:
            raise ValueError(f"{name!r} was split as part of a larger model. Split or merge that model instead.")


def _plan_split(
    model: nn.Module,
    weights: Mapping[str, nn.Parameter],
    layout: Layout,
    pieces: Sequence[Piece],
    dtype: torch.dtype | None,
) -> tuple["ModuleSplit", list[nn.Parameter]]:
    """Return the split, and one leaf for each of ``pieces``. The model is not changed yet."""
    pieces_by_name: dict[str, list[Piece]] = {}
    for piece in pieces:
        pieces_by_name.setdefault(piece.name, []).append(piece.relative_to(start_of(layout, piece.name)))
    whole = []
    parameter_splits = []
    leaves_by_name: dict[str, Iterator[nn.Parameter]] = {}
    for name, weight_pieces in pieces_by_name.items():
        weight = weights[name]
        if dtype is not None and torch.promote_types(dtype, weight.dtype) != dtype:
            raise ValueError(f"dtype is {dtype}, which cannot hold {name!r}, of {weight.dtype}. Leave dtype out.")
        first = weight_pieces[0]
        if first.shape == weight.shape and isinstance(first.where, slice) and dtype in (None, weight.dtype):
            whole.append(name)
            leaves_by_name[name] = iter([weight])
        else:
            parameter_split = _plan_parameter_split(model, name, weight, weight_pieces, dtype)
            parameter_splits.append(parameter_split)
            leaves_by_name[name] = iter(parameter_split.leaves)
    leaves = [next(leaves_by_name[piece.name]) for piece in pieces]
    return ModuleSplit(model, whole, parameter_splits), leaves


def _plan_parameter_split(
    model: nn.Module, name: str, weight: Tensor, pieces: Sequence[Piece], dtype: torch.dtype | None
) -> ParameterSplit:
    layer, key = place_of(model, name)
    positions_by_leaf_key = {f"{key}_slice{number}": piece.where for number, piece in enumerate(pieces)}
    _check_sliceable(name, weight, layer, positions_by_leaf_key.keys())
    parameter_split = ParameterSplit(layer, key, name, positions_by_leaf_key, dtype)
    for leaf, piece in zip(parameter_split.leaves, pieces, strict=True):
        leaf.data = leaf.data.view(piece.shape)
    return parameter_split


def _check_sliceable(name: str, weight: Tensor, layer: nn.Module, leaf_keys: Iterable[str]) -> None:
    if type(weight) not in (nn.Parameter, SplitParameter) or weight.layout != torch.strided:
        raise TypeError(
            f"{name!r} is a {type(weight).__name__} with layout {weight.layout}, and only a plain dense "
            "nn.Parameter can be sliced. Select it whole."
        )
    if isinstance(layer, torch.jit.ScriptModule):
        raise TypeError(f"{name!r} is in a TorchScript module, which cannot be sliced. Split the Python module.")
    if weight.is_meta and hasattr(layer, "_hf_hook"):
        raise ValueError(f"{name!r} is offloaded by Accelerate, so it cannot train. Keep its layer in memory.")
    if has_any_gradient_hooks(weight):
        raise ValueError(f"{name!r} has a gradient hook, which would no longer run. Register it on the leaf instead.")
    earlier_leaf_keys = split_of(weight).keys if type(weight) is SplitParameter else []
    for key in leaf_keys:
        if hasattr(layer, key) and key not in earlier_leaf_keys:
            raise ValueError(f"the layer of {name!r} has an attribute {key!r}, which a leaf needs. Rename it.")


class _PickledState(TypedDict):
    model: nn.Module
    whole: list[str]
    slices: list[ParameterSplit]
    was_trainable: dict[str, bool]


@stored("split")
class ModuleSplit:
    """The result of one ``fp.split``, kept on the model. It is also a forward pre-hook that checks the split.

    Args:
        model: The module that is split.
        whole: The names of the weights that are selected whole, and so are their own leaves.
        parameter_splits: One for each of the other selected weights.
    """

    def __init__(self, model: nn.Module, whole: list[str], parameter_splits: list[ParameterSplit]) -> None:
        self._model = weakref.ref(model)  # the model holds this object, and a cycle would delay freeing it
        self.whole = whole
        self.parameter_splits = parameter_splits
        self.was_trainable: dict[str, bool] = {}  # each weight's requires_grad before the split
        watch_ddp(self)

    def install(self, weights: Mapping[str, Tensor]) -> None:
        """Freeze the ``weights`` that are not selected whole, and add the leaves. This is safe to repeat."""
        whole = set(self.whole)
        for name, weight in weights.items():
            weight.requires_grad_(name in whole)
            if name not in whole:
                weight.grad = None
        for parameter_split in self.parameter_splits:
            layer_hooks.install(parameter_split)
        vars(self.module)[_SPLIT_ATTRIBUTE] = self
        drop_hooks(self.module, self)
        self.module.register_forward_pre_hook(self, prepend=True)

    def remove(self) -> None:
        """Write the leaves back, and undo ``install``. This is safe to repeat."""
        for parameter_split in self.parameter_splits:
            layer_hooks.remove(parameter_split)
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(self.was_trainable.get(name, parameter.requires_grad))
        drop_hooks(self.module, self)
        vars(self.module).pop(_SPLIT_ATTRIBUTE, None)

    def __call__(self, model: nn.Module, args: Args) -> None:
        # A layer's own hook is not enough: it does not run if the layer has been replaced or is never called.
        for parameter_split in self.parameter_splits:
            layer_hooks.check_not_replaced(parameter_split, parameter_split.layer())
        check_known_to_ddp(self)

    # The next three members are what the DDP check needs of a model.

    @property
    def module(self) -> nn.Module:
        return self._model()  # type: ignore[return-value]  # the model outlives its split

    @property
    def registry(self) -> dict[str, nn.Parameter]:
        """The parameters that DDP must know of. If the model has been flattened since, the FlatModule checks them."""
        if any(map(is_hiding, self.module.modules())):
            return {}
        return dict(self.module.named_parameters())

    def hook_buffer_paths(self) -> list[str]:
        return []

    def __getstate__(self) -> _PickledState:
        return {
            "model": self.module,
            "whole": self.whole,
            "slices": self.parameter_splits,  # pickles hold this key
            "was_trainable": self.was_trainable,
        }

    def __setstate__(self, state: _PickledState) -> None:
        ModuleSplit.__init__(self, state["model"], state["whole"], state["slices"])
        self.was_trainable = state["was_trainable"]
