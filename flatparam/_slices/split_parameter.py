"""The class of a weight that ``fp.split`` has sliced.

Its ``__torch_function__`` sees the weight's uses, from any module, thread or checkpoint, so the model needs no wrapper.
The weight's state is in its ``ParameterSplit``.
"""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol, SupportsIndex

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._layers.intercept import is_metadata_access, operation_name, replaced, run_handler
from .._layers.parsers import PARSERS
from .._messages import describe
from .._torch import patches
from .._torch.compiler import compiling
from .._torch.functions import break_graph_in_custom_function
from .._torch.memory import is_alias_of
from .._torch.modes import attention_without_dispatch, is_multi_head_attention, no_subclasses, plain_alias
from .._torch.transforms import version
from .._torch.types import Args, Kwargs, TorchFunction
from .copies import LeafCopies
from .gradients import SliceHandler

# The attribute in which a SplitParameter keeps its ParameterSplit.
_SPLIT_ATTRIBUTE = "_flatparam_slices"
# To autograd, the weight is a function of its leaves. To Python, it is a frozen parameter.
_AS_IF_FROZEN = {
    "requires_grad": False,
    "is_leaf": True,
    "grad_fn": None,
    "grad": None,
    "_grad": None,
    "_has_grad_dtype_override": False,  # FSDP2 reads it from torch 2.16 on
}
_GRADIENT_HOOKS = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad


class Split(Protocol):
    """What a weight needs from ``ParameterSplit``, which documents these members."""

    name: str
    keys: list[str]
    shape: torch.Size
    copies: LeafCopies

    def reconcile(self, weight: Tensor) -> None: ...
    def can_write(self) -> bool: ...
    def handler(self, weight: Tensor) -> SliceHandler | None: ...


class SplitParameter(nn.Parameter):
    """The class that a weight has while it is split. Its copies are plain Parameters until a split adopts them."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        # Some libraries make a parameter with type(p)(values). That one has no leaves.
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if is_multi_head_attention(func):
            return attention_without_dispatch(*args, **kwargs)
        if is_dynamo_compiling():
            break_graph_in_custom_function()
        elif compiling() or is_metadata_access(func) or func is Tensor.requires_grad_ or func in _GRADIENT_HOOKS:
            return _run_on_parameter(func, args, kwargs)
        layer_call = PARSERS[func](*args, **kwargs) if func in PARSERS else None
        if layer_call is None or type(layer_call.weight) is not SplitParameter:
            return _run_on_whole_weights(func, args, kwargs)
        handler = _reconciled_handler(layer_call.weight)
        if handler is None:
            weight = layer_call.weight
            args = tuple(plain_alias(value) if value is weight else value for value in args)
            return func(*args, **{key: plain_alias(v) if v is weight else v for key, v in kwargs.items()})
        # The input and the bias may be split parameters too.
        input = replaced(layer_call.input, SplitParameter, as_function_of_leaves)
        bias = replaced(layer_call.bias, SplitParameter, as_function_of_leaves)
        return run_handler(handler, layer_call._replace(input=input, bias=bias))

    def _as_parameter(self) -> nn.Parameter:
        split_of(self).reconcile(self)
        parameter = nn.Parameter(plain_alias(self), requires_grad=False)
        vars(parameter).update({key: value for key, value in vars(self).items() if key != _SPLIT_ATTRIBUTE})
        return parameter

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self._as_parameter().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Parameter:
        return copy.deepcopy(self._as_parameter())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_parameter())


def patch_custom_functions() -> None:
    """Have custom Functions take a ``SplitParameter`` with its leaves' present values. Raise if this torch cannot."""
    patches.substitute_function_inputs(SplitParameter, _as_function_input)


def split_of(weight: Tensor) -> Split:
    return getattr(weight, _SPLIT_ATTRIBUTE)


def to_split_parameter(weight: Tensor, split: Split) -> None:
    """Turn a Parameter, in place, into the ``SplitParameter`` of ``split``."""
    patch_custom_functions()
    weight.requires_grad_(False)
    vars(weight)[_SPLIT_ATTRIBUTE] = split
    weight.__class__ = SplitParameter


def to_ordinary_parameter(weight: Tensor) -> None:
    """Turn a ``SplitParameter``, in place, into a frozen Parameter again."""
    with no_subclasses():
        if weight.grad_fn is not None:
            weight.detach_()
    weight.__class__ = nn.Parameter
    vars(weight).pop(_SPLIT_ATTRIBUTE, None)


def _reconciled_handler(weight: Tensor) -> SliceHandler | None:
    split = split_of(weight)
    if split.can_write():
        split.reconcile(weight)
    return split.handler(weight)


def as_function_of_leaves(weight: Tensor) -> Tensor:
    """Return a plain tensor with the values of a split ``weight``, whose gradient goes to the leaves."""
    handler = _reconciled_handler(weight)
    return plain_alias(weight) if handler is None else handler.whole()


def _as_function_input(weight: Tensor) -> Tensor:
    plain = as_function_of_leaves(weight)
    split = split_of(weight)
    if split.can_write():  # the Function may edit it, or keep it
        split.copies.expect_edits(plain.dtype)
    return plain


class _Use(NamedTuple):
    """A ``SplitParameter`` that has gone into an operation, as it was before."""

    weight: Tensor
    plain: Tensor  # what the operation got in its place
    leaf_values: list[Tensor] | None  # None if the leaves could not be written into the weight
    version: int


def _run_on_whole_weights(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run any operation, with a plain tensor in place of each ``SplitParameter``."""
    uses: list[_Use] = []
    target = None if is_dynamo_compiling() or not _is_inplace(func) else next(iter((*args, *kwargs.values())))

    def substitute(weight: Tensor) -> Tensor:
        split = split_of(weight)
        # An edit must reach the weight itself, even while other tensors have taken the place of the leaves.
        may_write = weight is target or split.can_write()
        is_written = may_write and split.copies.write(plain_alias(weight), read_back=False)
        handler = None if weight is target else split.handler(weight)
        plain = plain_alias(weight) if handler is None else handler.whole()
        uses.append(_Use(weight, plain, split.copies.copy_leaves() if is_written else None, version(plain)))
        return plain

    plain_args, plain_kwargs = replaced((args, kwargs), SplitParameter, substitute)
    # A weight in any other kind of container was not replaced, and would bring the call back here.
    with nullcontext() if uses else no_subclasses():
        result = func(*plain_args, **plain_kwargs)
    for use in uses:
        if use.leaf_values is not None and _may_have_exposed(use, result):
            split_of(use.weight).copies.expect_edits(use.plain.dtype, use.leaf_values)
    # An operation that returns its argument, as the in-place ones do, must return the parameter itself.
    return next((use.weight for use in uses if result is use.plain), result)


def _is_inplace(func: TorchFunction) -> bool:
    name = operation_name(func)
    return name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _may_have_exposed(use: _Use, result: object) -> bool:
    """Whether the operation that gave ``result`` has edited the weight, or may have handed out its memory."""
    if not isinstance(result, Tensor) or version(use.plain) != use.version:
        return True
    return is_alias_of(result, use.plain)


def _run_on_parameter(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run an operation that concerns the Parameter object and not its values, such as setting an attribute."""
    name = operation_name(func)
    kind = getattr(func, "__name__", "")
    # The compiler must know that the weight needs a gradient, or it would drop that of a use which it hides from us.
    if kind == "__get__" and name in _AS_IF_FROZEN and not (name == "requires_grad" and compiling()):
        return _AS_IF_FROZEN[name]
    if name == "grad_dtype":  # torch allows it only on a leaf
        return args[0].dtype if kind == "__get__" else None
    if kind == "__set__" or func is Tensor.requires_grad_ or func in _GRADIENT_HOOKS:
        weight, *values = (*args, *kwargs.values())
        split = split_of(weight)
        _check_change(split, func, values[0] if values else True)  # the default of requires_grad_()
        if name in ("requires_grad", "requires_grad_"):
            return None if kind == "__set__" else weight
        if name == "data" and split.copies.write(plain_alias(weight), read_back=False):
            split.copies.expect_edits(weight.dtype)
    with no_subclasses():
        return func(*args, **kwargs)


def _check_change(split: Split, func: TorchFunction, value: object) -> None:
    name = operation_name(func)
    if func in _GRADIENT_HOOKS:
        raise RuntimeError(
            f"{split.name!r} is split, so its whole gradient is not computed, and {name} would do nothing. Use it on "
            "the leaf. To score the other entries, hook the layer's output."
        )
    if name in ("requires_grad", "requires_grad_") and value:
        raise RuntimeError(
            f"{split.name!r} is split, so only its leaves can train. To train all of it, select it whole in "
            "fp.split(...), or call fp.merge(model)."
        )
    if name == "data" and isinstance(value, Tensor) and value.shape != split.shape:
        raise ValueError(
            f"{split.name!r} is split, so its data must keep the shape {tuple(split.shape)}, got "
            f"{describe(value)}. Resize layers before fp.split, or after fp.merge(model)."
        )
