"""The checks that ``flatten`` makes before it changes anything. They refuse what one vector would get wrong."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._errors import describe
from .._ops.ruled import is_plain_parameter
from .._selection.layout import layout_of
from .._selection.selectors import Resolver
from .._split.penalties import stop_watching
from .._torch.autograd import has_any_gradient_hooks
from .._torch.modules import INTERNALS, computed_weights, is_hiding, join
from .._torch.trees import tensors_in
from .._torch.wrapper import ModuleWrapper
from .vector import WeightView

ParameterT = TypeVar("ParameterT", bound=Tensor)

_OR_FREEZE = "or freeze it with requires_grad_(False) so that it stays out of the vector"


def check_module(module: object) -> None:
    """Raise if ``module`` is of a kind that cannot be flattened, whichever of its parameters train."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module instance, got {describe(module)}.")
    for path, layer in module.named_modules():
        where = f"submodule {path!r}" if path else "module"
        if isinstance(layer, ModuleWrapper) or is_hiding(layer):
            raise ValueError(f"{where} is already flattened. Use that FlatModule, or call its unflatten() first.")
        if isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel):
            kind = type(layer).__name__
            raise TypeError(f"{where} is a {kind}. Flatten first and wrap second: {kind}(fp.flatten(model)).")
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(f"{where} is TorchScript, whose weights cannot be swapped. Flatten the Python module.")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} is lazy and has no shape yet. Run one batch through the module first.")
        if isinstance(parameter, WeightView):
            raise ValueError(
                f"{name!r} already belongs to another FlatModule. Flatten one module that holds both models."
            )


def select_whole(module: nn.Module, parameters: Mapping[str, ParameterT], only: object) -> dict[str, ParameterT]:
    """Return those of ``parameters`` that the selectors in ``only`` match."""
    if isinstance(only, list | tuple) and not only:
        raise ValueError("only is empty. Name at least one parameter, or leave it out to flatten all that train.")
    layout = layout_of(module, parameters)
    pieces = Resolver(layout, module, "module.named_parameters()").pieces([only])
    for piece in pieces:
        if piece.shape.numel() != layout.shapes[piece.name].numel():
            raise ValueError(
                f"only takes whole tensors, but selects a part of {piece.name!r}. Call fp.split(module, ...) first, "
                "and then flatten its leaves."
            )
    names = {piece.name for piece in pieces}
    return {name: parameter for name, parameter in parameters.items() if name in names}


def check_parameters(module: nn.Module, parameters: Mapping[str, Tensor]) -> None:
    """Raise if these ``parameters`` of ``module`` cannot become one vector."""
    stop_watching(parameters.values())
    if not parameters:
        raise ValueError("module has no parameter that requires grad. Unfreeze some with requires_grad_().")
    first_name, first = next(iter(parameters.items()))
    for name, parameter in parameters.items():
        _check_parameter(name, parameter, first_name, first)
    names_by_id = {id(parameter): name for name, parameter in parameters.items()}
    _check_no_shared_memory(module, names_by_id)
    for path, layer in module.named_modules():
        _check_embedding(layer, names_by_id)
        _check_no_unregistered_references(path, layer, names_by_id)


def _check_parameter(name: str, parameter: Tensor, first_name: str, first: Tensor) -> None:
    """Raise unless ``parameter`` is a plain one that can share a vector with ``first``."""
    if not is_plain_parameter(parameter) or parameter.layout != torch.strided:
        raise TypeError(
            f"{name!r} is a {type(parameter).__name__} with layout {parameter.layout}, and the vector holds "
            f"plain dense values only. Make it a dense nn.Parameter, {_OR_FREEZE}."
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
    if has_any_gradient_hooks(parameter):
        raise ValueError(
            f"{name!r} has a gradient hook, which would no longer run. Remove it and register it on "
            "net.flat_param, or on a leaf from net.split(...)."
        )


class _MemoryRange(NamedTuple):
    start: int
    end: int
    name: str
    enters_vector: bool


def _check_no_shared_memory(module: nn.Module, names_by_id: Mapping[int, str]) -> None:
    """Raise if a parameter overlaps another tensor. The two change together now, and would stop doing so."""
    ranges = sorted(
        _MemoryRange(tensor.data_ptr(), _end_address(tensor), name, id(tensor) in names_by_id)
        for name, tensor in (*module.named_parameters(), *module.named_buffers(), *_tensor_attributes(module))
        if _has_plain_memory(tensor)
    )
    for first, second in pairwise(ranges):
        if second.start < first.end and (first.enters_vector or second.enters_vector):
            raise ValueError(
                f"{first.name!r} and {second.name!r} are different tensors that share memory. Tie them by assigning "
                "one Parameter to both places, or give one its own copy with clone()."
            )


def _tensor_attributes(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that the layers keep in plain attributes, each with the attribute's path."""
    for path, layer in module.named_modules():
        for key, value in vars(layer).items():
            if key not in INTERNALS and key not in computed_weights(layer):
                yield from ((join(path, key), tensor) for tensor in tensors_in(value) if type(tensor) is Tensor)


def _has_plain_memory(tensor: Tensor) -> bool:
    is_plain = (type(tensor) is Tensor or is_plain_parameter(tensor)) and tensor.layout == torch.strided
    return is_plain and tensor.numel() > 0 and not tensor.is_meta


def _end_address(tensor: Tensor) -> int:
    """Return the address just after the last entry of ``tensor``."""
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last_offset + 1) * tensor.element_size()


def _check_embedding(layer: nn.Module, names_by_id: Mapping[int, str]) -> None:
    if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return
    name = names_by_id.get(id(layer._parameters.get("weight")))
    if name is None:
        return
    if layer.sparse:
        raise ValueError(
            f"{name!r} has sparse=True, but the vector's gradient is dense. Set sparse=False (net.split then "
            f"computes the gradient of chosen rows alone), {_OR_FREEZE}."
        )
    if layer.max_norm is not None:
        raise ValueError(
            f"{name!r} has max_norm={layer.max_norm}, which would write into the vector during the forward "
            f"pass. Set max_norm=None and renormalise after each optimizer step, {_OR_FREEZE}."
        )


def _check_no_unregistered_references(path: str, layer: nn.Module, names_by_id: Mapping[int, str]) -> None:
    """Raise if ``layer`` keeps a trainable parameter in a plain container, where a call cannot substitute it."""
    for attribute, value in vars(layer).items():
        # Calls do substitute the private weight list of an RNN.
        if attribute in INTERNALS or (isinstance(layer, nn.RNNBase) and attribute.startswith("_")):
            continue
        for parameter in _parameters_in(value, seen=set()):
            name = names_by_id.get(id(parameter))
            if name is not None or parameter.requires_grad:
                label = "an unregistered Parameter" if name is None else repr(name)
                raise ValueError(
                    f"{join(path, attribute)!r} keeps {label} in a plain {type(value).__name__}, where a "
                    "supplied vector cannot replace it. Use nn.ParameterList or nn.ParameterDict."
                )


def _parameters_in(value: object, seen: set[int]) -> Iterator[nn.Parameter]:
    """Yield the parameters in nested containers, which may be cyclic."""
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, list | tuple | set | dict) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parameters_in(item, seen)
