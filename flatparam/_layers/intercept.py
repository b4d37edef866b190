"""Hand the linear, convolution and embedding calls of chosen weights to someone else."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.modes import Mode, autocast_dtype, in_autograd_function
from .._torch.transforms import tensors_in
from .parsers import PARSERS, Use

# Methods that read only the dtype, device or shape of their second argument.
_TAKE_A_TEMPLATE = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
_ABOUT_THE_OBJECT = {"__get__", "__set__", "size", "dim", "numel", "stride", "is_floating_point", "is_complex"}
_PROPERTIES_OF_THE_VALUES = {"T", "mT", "H", "mH", "real", "imag", "data", "_version"}


class Route(Protocol):
    """What to do with the calls that use one weight."""

    # The tensor in the module's slot. Its own history covers every use that is not intercepted.
    tensor: Tensor
    # Whether it only saves work, so that the gradient is the same without it.
    is_shortcut: bool

    def apply(self, use: Use) -> Tensor:
        """Compute ``use``, whose weight is ``tensor`` and whose input and bias autocast has already cast."""

    def stray(self, func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        """Learn that ``tensor`` went into another kind of operation, or into a custom autograd function."""


class Intercept(Mode):
    def __init__(self, routes: Iterable[Route]) -> None:
        super().__init__()
        self._all = list(routes)
        self._by_id = {} if is_dynamo_compiling() else {id(route.tensor): route for route in self._all}
        self._recording = torch.is_grad_enabled()

    def handle(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        involved = self._involved((*args, *kwargs.values()))
        if not involved or not (torch.is_grad_enabled() or (self._recording and in_autograd_function())):
            return func(*args, **kwargs)
        use = PARSERS[func](*args, **kwargs) if func in PARSERS and torch.is_grad_enabled() else None
        if use is not None and (route := self._route_of(use.weight)) is not None:
            del involved[next(i for i, other in enumerate(involved) if other is route)]
            result = routed(route, use)
        else:
            result = func(*args, **kwargs)
        for route in involved:
            route.stray(func, args, result)
        return result

    def _involved(self, values: Iterable[Any]) -> list[Route]:
        found = []
        for value in values:
            if isinstance(value, list | tuple):
                found += self._involved(value)
            elif (route := self._route_of(value)) is not None:
                found.append(route)
        return found

    def _route_of(self, value: Any) -> Route | None:
        if not is_dynamo_compiling():
            return self._by_id.get(id(value))
        # torch 2.11 traces no id().
        found = [route for route in self._all if route.tensor is value] if isinstance(value, Tensor) else []
        return found[0] if found else None


def routed(route: Route, use: Use) -> Tensor:
    result = route.apply(use._replace(input=_cast(use.input), bias=_cast(use.bias)))
    return result.squeeze(0) if use.unbatched else result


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
