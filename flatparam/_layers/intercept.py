"""Hand the linear, convolution and embedding calls of chosen weights to someone else."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.modes import Mode, autocast_dtype, in_autograd_function
from .._torch.transforms import tensors_in
from .parsers import PARSERS, LayerCall

# Methods that read only the dtype, device or shape of their second argument.
_TAKE_A_TEMPLATE = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
_ABOUT_THE_OBJECT = {"__get__", "__set__", "size", "dim", "numel", "stride", "is_floating_point", "is_complex"}
_PROPERTIES_OF_THE_VALUES = {"T", "mT", "H", "mH", "real", "imag", "data", "_version"}


class WeightHandler(Protocol):
    """What to do with the calls that use one weight."""

    # The tensor in the module's slot. Its own history covers every use that is not intercepted.
    tensor: Tensor
    # Whether it only saves work, so that the gradient is the same without it.
    is_shortcut: bool

    def apply(self, layer_call: LayerCall) -> Tensor:
        """Compute ``layer_call``, whose weight is ``tensor`` and whose input and bias autocast has already cast."""

    def check_other_use(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        """Learn that ``tensor`` went into another kind of operation, or into a custom autograd function."""


class InterceptMode(Mode):
    def __init__(self, handlers: Iterable[WeightHandler]) -> None:
        super().__init__()
        self._all = list(handlers)
        self._by_id = {} if is_dynamo_compiling() else {id(handler.tensor): handler for handler in self._all}
        self._recording = torch.is_grad_enabled()

    def handle(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        involved = self._involved((*args, *kwargs.values()))
        if not involved or not (torch.is_grad_enabled() or (self._recording and in_autograd_function())):
            return func(*args, **kwargs)
        layer_call = PARSERS[func](*args, **kwargs) if func in PARSERS and torch.is_grad_enabled() else None
        if layer_call is not None and (handler := self._handler_of(layer_call.weight)) is not None:
            del involved[next(i for i, other in enumerate(involved) if other is handler)]
            result = run_handler(handler, layer_call)
        else:
            result = func(*args, **kwargs)
        for handler in involved:
            handler.check_other_use(func, args, result)
        return result

    def _involved(self, values: Iterable[Any]) -> list[WeightHandler]:
        found = []
        for value in values:
            if isinstance(value, list | tuple):
                found += self._involved(value)
            elif (handler := self._handler_of(value)) is not None:
                found.append(handler)
        return found

    def _handler_of(self, value: Any) -> WeightHandler | None:
        if not is_dynamo_compiling():
            return self._by_id.get(id(value))
        # torch 2.11 traces no id().
        found = [handler for handler in self._all if handler.tensor is value] if isinstance(value, Tensor) else []
        return found[0] if found else None


def run_handler(handler: WeightHandler, layer_call: LayerCall) -> Tensor:
    result = handler.apply(layer_call._replace(input=_cast(layer_call.input), bias=_cast(layer_call.bias)))
    return result.squeeze(0) if layer_call.unbatched else result


def _cast(tensor: Any) -> Any:
    if tensor is None or (dtype := autocast_dtype(tensor)) == tensor.dtype:
        return tensor
    return tensor.to(dtype)


def like_input(weight: Tensor, input: Tensor) -> Tensor:
    """``weight`` as autocast would pass it along with ``input``. An embedding is not cast."""
    return _cast(weight) if input.is_floating_point() else weight


def operation_name(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # a property, such as .T


def is_about_the_object(func: Any) -> bool:
    """Whether ``func`` asks for a tensor's shape or the like, or sets an attribute, and does not read its values."""
    name = getattr(func, "__name__", "")
    return name in _ABOUT_THE_OBJECT and (name != "__get__" or operation_name(func) not in _PROPERTIES_OF_THE_VALUES)


def replaced(value: Any, kind: type, replace: Callable[[Any], Tensor]) -> Any:
    """An operation's argument, with ``replace(tensor)`` for each tensor of this ``kind``."""
    if type(value) in (tuple, list):
        return type(value)([replaced(item, kind, replace) for item in value])
    return replace(value) if type(value) is kind else value


def uses_values(tensor: Tensor, name: str, args: Sequence[Any], result: Any) -> bool:
    """Whether the operation ``name`` made ``result`` from the values of ``tensor``, and not just from its kind."""
    if (name in _TAKE_A_TEMPLATE and args[0] is not tensor) or name.startswith("new") or name.endswith("_like"):
        return False
    return any(t.is_floating_point() or t.is_complex() for t in tensors_in(result))
