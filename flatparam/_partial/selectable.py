"""Which parameters of an ordinary model can be selected, and the errors for those that cannot."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._messages import describe
from .._model.flat_module import FlatModule
from .._slices.split_parameter import SplitParameter
from .._torch.dtensors import is_dtensor
from .._torch.engine import has_any_gradient_hooks
from .._torch.modules import parameter_slots, place_of
from .._torch.overrides import is_hiding
from .layer_hooks import parameter_splits_in, parameter_splits_of


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module instance, got {describe(model)}.")


def check_ordinary_module(model: nn.Module) -> None:
    """Raise unless ``model`` is a module of which no part is flattened."""
    check_is_module(model)
    for path, module in model.named_modules():
        if isinstance(module, FlatModule) or is_hiding(module):
            subject = f"submodule {path!r}" if path else "model"
            raise ValueError(f"{subject} is flattened. Pass the FlatModule itself, or call its unflatten() first.")


def parameters_without_leaves(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that ``model`` would have if it were not split, by name."""
    splits = [split for _, split in parameter_splits_in(model)]
    leaf_ids = {id(parameter_slots(split.layer()).get(key)) for split in splits for key in split.keys}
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
    if type(weight) not in (nn.Parameter, SplitParameter) or weight.layout != torch.strided:
        raise TypeError(
            f"{name!r} is a {type(weight).__name__} with layout {weight.layout}, and only a plain dense "
            "nn.Parameter can be sliced. Select it whole."
        )
    if isinstance(layer, torch.jit.ScriptModule):
        raise TypeError(f"{name!r} is in a TorchScript module, which cannot be sliced. Split the Python module.")
    if has_any_gradient_hooks(weight):
        raise ValueError(f"{name!r} has a gradient hook, which would no longer run. Register it on the leaf instead.")
    earlier_leaf_keys = {
        leaf_key for split in parameter_splits_of(layer) if split.key == key for leaf_key in split.keys
    }
    for leaf_key in leaf_keys:
        if leaf_key not in earlier_leaf_keys and hasattr(layer, leaf_key):
            raise ValueError(f"the layer of {name!r} has an attribute {leaf_key!r}, which a leaf needs. Rename it.")
