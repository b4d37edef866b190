"""Helpers for any ``__torch_function__`` that gives a weight's layer calls to a handler, must tell what another
operation does with that weight, or must refuse a gradient for it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from .._torch.compiler import run_while_compiling
from .._torch.modes import autocast_dtype
from .._torch.transforms import with_cached_signature
from .._torch.trees import is_inexact, tensors_in
from .._torch.types import Args, Context, PyTree, TorchFunction
from .layer_calls import LayerCall

TensorT = TypeVar("TensorT", bound=Tensor)

_UNCHANGED = {Tensor, int, type(None)}
# Methods that read only the dtype, device or shape of their second argument.
_TEMPLATE_METHODS = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
# Methods that read no values. Properties, such as ``shape``, arrive as ``__get__`` and ``__set__``.
_METADATA_METHODS = {"__get__", "__set__", "size", "dim", "numel", "stride", "is_floating_point", "is_complex"}
# The properties that do depend on the values.
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data", "_version"}


def run_handler(apply: Callable[[LayerCall], Tensor | None], layer_call: LayerCall) -> Tensor | None:
    """Return the result of the torch function that ``layer_call`` was parsed from, as ``apply`` computes it.

    ``apply`` gets the input and the bias as autocast would cast them. It may return None, to leave the call to torch.
    """
    operation, input, weight, bias, unbatched = layer_call
    result = apply(LayerCall(operation, _autocast(input), weight, None if bias is None else _autocast(bias), unbatched))
    return result.squeeze(0) if unbatched and result is not None else result


def _autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def like_input(weight: Tensor, input: Tensor) -> Tensor:
    """Cast ``weight`` as autocast would for a layer with this ``input``. An embedding's weight is not cast."""
    return _autocast(weight) if input.is_floating_point() else weight


@run_while_compiling  # the compiler cannot read the name of a method or a property
def operation_name(func: TorchFunction) -> str:
    """Return the name of a torch function, or that of the property, such as ``T``, which it gets or sets."""
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


@run_while_compiling
def is_metadata_access(func: TorchFunction) -> bool:
    """Return whether ``func`` only reads a tensor's metadata, such as its shape, or sets an attribute."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return operation_name(func) not in _VALUE_PROPERTIES
    return name in _METADATA_METHODS


def replaced(value: Any, kind: type[TensorT], replace: Callable[[TensorT], Tensor]) -> PyTree:
    """Return ``value`` with ``replace(tensor)`` for each tensor of exactly this ``kind``, also in plain containers."""
    container = type(value)
    if container is tuple or container is list:
        # Every layer call comes here, so the usual items take no further call.
        return container([item if type(item) in _UNCHANGED else replaced(item, kind, replace) for item in value])
    if container is dict:
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    return replace(value) if container is kind else value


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
