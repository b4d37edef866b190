"""Refuse, before anything is changed, a module whose gradient one vector would get wrong."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._messages import describe
from .._torch.computed_weights import computed_weights
from .._torch.engine import has_hooks
from .._torch.module_wrapper import ModuleWrapper
from .._torch.modules import INTERNALS, join, parameter_slots
from .._torch.overrides import is_hiding
from .._torch.transforms import tensors_in
from .weight import WeightView

_FREEZE = "or freeze it with requires_grad_(False) so that it stays out of the vector"


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module instance, got {describe(module)}.")
    for path, owner in module.named_modules():
        where = f"submodule {path!r}" if path else "module"
        if isinstance(owner, ModuleWrapper) or is_hiding(owner):
            raise ValueError(f"{where} is already flattened. Use that FlatModule, or call its unflatten() first.")
        if isinstance(owner, nn.DataParallel | nn.parallel.DistributedDataParallel):
            kind = type(owner).__name__
            raise TypeError(f"{where} is a {kind}. Flatten first and wrap second: {kind}(fp.flatten(model)).")
        if isinstance(owner, torch.jit.ScriptModule):
            raise TypeError(f"{where} is TorchScript, whose weights cannot be swapped. Flatten the Python module.")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} is lazy and has no shape yet. Run one batch through the module first.")
        if isinstance(parameter, WeightView):
            raise ValueError(
                f"{name!r} already belongs to another FlatModule. Flatten one module that holds both models."
            )


def check_parameters(module: nn.Module, parameters: Mapping[str, Tensor]) -> None:
    """Check the ``parameters`` of ``module`` that are about to enter the vector."""
    if not parameters:
        raise ValueError("module has no parameter that requires grad. Unfreeze some with requires_grad_().")
    first_name, first = next(iter(parameters.items()))
    for name, parameter in parameters.items():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            raise TypeError(
                f"{name!r} is a {type(parameter).__name__} with layout {parameter.layout}, and the vector holds "
                f"plain dense values only. Make it a dense nn.Parameter, {_FREEZE}."
            )
        if parameter.device != first.device:
            raise ValueError(
                f"{name!r} is on {parameter.device} but {first_name!r} is on {first.device}. Move the module "
                "to one device, or flatten each part on its own."
            )
        if parameter.is_complex() != first.is_complex():
            raise TypeError(
                f"{name!r} is {parameter.dtype} but {first_name!r} is {first.dtype}, and one vector cannot be "
                "both. Store the complex parameter as torch.view_as_real(...)."
            )
        if has_hooks(parameter):
            raise ValueError(
                f"{name!r} has a gradient hook, which would no longer run. Remove it and register it on "
                "net.flat_param, or on a leaf from net.split(...)."
            )
    names = {id(parameter): name for name, parameter in parameters.items()}
    _check_memory(module, names)
    for path, owner in module.named_modules():
        _check_embedding(owner, names)
        _check_stray_references(path, owner, names)


def _check_memory(module: nn.Module, names: Mapping[int, str]) -> None:
    """Distinct tensors over the same memory move together, and would stop doing so."""
    plain = [
        (join(path, key), tensor)
        for path, owner in module.named_modules()
        for key, value in vars(owner).items()
        if key not in INTERNALS and key not in computed_weights(owner)
        for tensor in tensors_in(value)
        if type(tensor) is Tensor
    ]
    spans = sorted(
        (t.data_ptr(), t.data_ptr() + _extent(t), name, id(t) in names)
        for name, t in (*module.named_parameters(), *module.named_buffers(), *plain)
        if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and t.numel() and not t.is_meta
    )
    for (_, end, name, moves), (start, _, other, other_moves) in pairwise(spans):
        if start < end and (moves or other_moves):
            raise ValueError(
                f"{name!r} and {other!r} are different tensors that share memory. Tie them by assigning one "
                "Parameter to both places, or give one its own copy with clone()."
            )


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _check_embedding(owner: nn.Module, names: Mapping[int, str]) -> None:
    if not isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return
    if (name := names.get(id(parameter_slots(owner).get("weight")))) is None:
        return
    if owner.sparse:
        raise ValueError(
            f"{name!r} has sparse=True, but the vector's gradient is dense. Set sparse=False (net.split then "
            f"computes the gradient of chosen rows alone), {_FREEZE}."
        )
    if owner.max_norm is not None:
        raise ValueError(
            f"{name!r} has max_norm={owner.max_norm}, which would write into the vector during the forward "
            f"pass. Set max_norm=None and renormalise after each optimizer step, {_FREEZE}."
        )


def _check_stray_references(path: str, owner: nn.Module, names: Mapping[int, str]) -> None:
    for attribute, value in vars(owner).items():
        if attribute in INTERNALS or (isinstance(owner, nn.RNNBase) and attribute.startswith("_")):
            continue
        for parameter in _parameters_in(value, set()):
            if id(parameter) in names or parameter.requires_grad:
                label = repr(names[id(parameter)]) if id(parameter) in names else "an unregistered Parameter"
                raise ValueError(
                    f"{join(path, attribute)!r} keeps {label} in a plain {type(value).__name__}, where a "
                    "supplied vector cannot replace it. Use nn.ParameterList or nn.ParameterDict."
                )


def _parameters_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, list | tuple | set | dict) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parameters_in(item, seen)
