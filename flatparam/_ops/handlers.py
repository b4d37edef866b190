"""Send the linear, convolution and embedding calls that use chosen weights to those weights' handlers.

The helpers at the end are for any ``__torch_function__`` that must tell what an operation does with a weight, or must
refuse a gradient for it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.modes import FunctionMode, autocast_dtype, in_autograd_function
from .._torch.transforms import with_cached_signature
from .._torch.trees import is_inexact, tensors_in
from .._torch.types import Args, Context, Kwargs, PyTree, TorchFunction
from .layer_calls import PARSERS, LayerCall

TensorT = TypeVar("TensorT", bound=Tensor)

# Methods that read only the dtype, device or shape of their second argument.
_TEMPLATE_METHODS = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
# Methods that read no values. Properties, such as ``shape``, arrive as ``__get__`` and ``__set__``.
_METADATA_METHODS = {"__get__", "__set__", "size", "dim", "numel", "stride", "is_floating_point", "is_complex"}
# The properties that do depend on the values.
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data", "_version"}


class Handler(Protocol):
    """Computes the linear, convolution and embedding calls that use one weight."""

    # The tensor that the module holds as the weight. Uses that are not intercepted get their gradient from its graph.
    tensor: Tensor

    def apply(self, layer_call: LayerCall) -> Tensor:
        """Compute ``layer_call``. Its weight is ``tensor``, and its input and bias are already cast for autocast."""

    def check_other_use(self, func: TorchFunction, args: Args, result: object) -> None:
        """Raise if ``tensor`` must not go into ``func``, which is not a layer or ran inside a custom Function."""


class HandlerMode(FunctionMode):
    """Gives each layer call to the handler of its weight, and lets the handlers check every other use."""

    def __init__(self, handlers: Iterable[Handler]) -> None:
        super().__init__()
        self._handlers = list(handlers)
        self._by_id = {} if is_dynamo_compiling() else {id(handler.tensor): handler for handler in self._handlers}
        self._started_with_grad = torch.is_grad_enabled()

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        involved = self._handlers_in((*args, *kwargs.values()))
        if not involved or not self._is_differentiated():
            return func(*args, **kwargs)
        layer_call = PARSERS[func](*args, **kwargs) if func in PARSERS and torch.is_grad_enabled() else None
        handler = None if layer_call is None else self._handler_of(layer_call.weight)
        if layer_call is None or handler is None:
            result = func(*args, **kwargs)
        else:
            # Only one use is handled. The same tensor may be the layer's input too.
            del involved[next(i for i, other in enumerate(involved) if other is handler)]
            result = run_handler(handler.apply, layer_call)
        for other in involved:
            other.check_other_use(func, args, result)
        return result

    def _is_differentiated(self) -> bool:
        """Return whether the running code gets a backward pass, from autograd or from a custom Function around it."""
        return torch.is_grad_enabled() or (self._started_with_grad and in_autograd_function())

    def _handlers_in(self, values: Iterable[object]) -> list[Handler]:
        found = []
        for value in values:
            if isinstance(value, Tensor):
                if (handler := self._handler_of(value)) is not None:
                    found.append(handler)
            elif isinstance(value, (list, tuple)):
                found += self._handlers_in(value)
        return found

    def _handler_of(self, value: object) -> Handler | None:
        if not is_dynamo_compiling():
            return self._by_id.get(id(value))
        if isinstance(value, Tensor):  # torch 2.11 cannot trace id()
            for handler in self._handlers:
                if handler.tensor is value:
                    return handler
        return None


def run_handler(apply: Callable[[LayerCall], Tensor], layer_call: LayerCall) -> Tensor:
    """Return the result of the torch function that ``layer_call`` was parsed from, as ``apply`` computes it."""
    input = _autocast(layer_call.input)
    bias = None if layer_call.bias is None else _autocast(layer_call.bias)
    result = apply(layer_call._replace(input=input, bias=bias))
    return result.squeeze(0) if layer_call.unbatched else result


def _autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def like_input(weight: Tensor, input: Tensor) -> Tensor:
    """Cast ``weight`` as autocast would for a layer with this ``input``. An embedding's weight is not cast."""
    return _autocast(weight) if input.is_floating_point() else weight


def operation_name(func: TorchFunction) -> str:
    """Return the name of a torch function, or that of the property, such as ``T``, which it gets or sets."""
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


def is_metadata_access(func: TorchFunction) -> bool:
    """Return whether ``func`` only reads a tensor's metadata, such as its shape, or sets an attribute."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return operation_name(func) not in _VALUE_PROPERTIES
    return name in _METADATA_METHODS


def replaced(value: Any, kind: type[TensorT], replace: Callable[[TensorT], Tensor]) -> PyTree:
    """Return ``value`` with ``replace(tensor)`` for each tensor of exactly this ``kind``, also in plain containers."""
    if type(value) is dict:
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([replaced(item, kind, replace) for item in value])
    return replace(value) if type(value) is kind else value


def reads_values(tensor: Tensor, name: str, args: Sequence[object]) -> bool:
    """Return whether the operation ``name`` reads ``tensor``, and does not only take it as a template."""
    is_template = name in _TEMPLATE_METHODS and args[0] is not tensor
    return not (is_template or name.startswith("new") or name.endswith("_like"))


def uses_values(tensor: Tensor, name: str, args: Sequence[object], result: object) -> bool:
    """Return whether the operation ``name`` made a floating-point ``result`` from the values of ``tensor``."""
    return reads_values(tensor, name, args) and any(map(is_inexact, tensors_in(result)))


def refuse_backward(tensor: Tensor, message: str, *sources: Tensor) -> Tensor:
    """Return an alias of ``tensor``. A backward pass from it to ``tensor`` or to ``sources`` raises ``message``."""
    return _RefuseBackward.apply(message, tensor, *sources)


@with_cached_signature
class _RefuseBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, tensor: Tensor, *sources: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Context, inputs: Args, output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> NoReturn:
        raise RuntimeError(ctx.message)
