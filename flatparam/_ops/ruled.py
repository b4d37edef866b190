"""The two classes by which a weight's backward rules see its uses, as ``SlicedParameter`` does for its leaves.

While a module with rules runs, each weight that has a handler is a ``RuledWeight`` in its slot. Its layer calls go to
that handler, and other operations cost nothing.

At any other time the slot has the user's own Parameter, which optimizers, initialisers and penalties take for what it
is. Its class is ``RuledParameter`` only so that a layer call outside ``forward`` finds the rules too.
"""

import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._torch import patches
from .._torch.compiler import break_graph
from .._torch.modes import (
    FunctionMode,
    SeenBeforeModes,
    attention_without_dispatch,
    is_multi_head_attention,
    looked_up_method,
    no_subclasses,
    plain_alias,
    traceable,
)
from .._torch.modules import modules_on_stack
from .._torch.trees import tensors_in
from .._torch.types import Args, Kwargs, TorchFunction
from .handlers import operation_name, replaced, run_handler
from .layer_calls import PARSERS, LayerCall

# The attribute in which a layer with rules, and each module above it, keeps a tuple of its attachments.
ATTACHMENTS = "_flatparam_rules"
# The attribute in which a Parameter of any class keeps its ``OutsideRules``.
RULES_ATTRIBUTE = "_flatparam_with_rules"
# Outside ``forward``, a weight that goes into one of these is being used as a layer.
LAYER_FUNCTIONS: set[TorchFunction] = {*PARSERS, F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm, F.instance_norm}
PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "einsum", "tensordot", "baddbmm", "_grouped_mm"}


class OutsideRules:
    """The rules of one weight, for uses outside ``forward``. The compiler would miss a tensor's callable attribute."""

    def has_substitute(self) -> bool:
        """Whether the rules change the weight's values, and not just gradients."""
        raise NotImplementedError

    def apply(self, original: Tensor) -> Tensor:
        """Return what a layer computes with in place of the weight, of which ``original`` is a plain alias."""
        raise NotImplementedError


class WeightHandler:
    """What a ``RuledWeight`` asks. ``weight`` is the plain tensor that it stands for."""

    weight: Tensor

    def apply(self, layer_call: LayerCall) -> Tensor | None:
        """Compute ``layer_call``, whose input and bias are already cast for autocast, or leave that to torch."""
        raise NotImplementedError

    def after_other_use(self, func: TorchFunction, args: Args, kwargs: Kwargs, result: object) -> object:
        """Return the ``result`` of an operation that had ``weight`` among its arguments, or raise."""
        raise NotImplementedError


class RuledWeight(Tensor, SeenBeforeModes):
    handler: WeightHandler

    @staticmethod
    def of(handler: WeightHandler) -> "RuledWeight":
        weight = handler.weight
        # The compiler would give an input of its graph the input's own class again.
        tensor = (weight.view_as(weight) if is_dynamo_compiling() else weight).as_subclass(RuledWeight)
        tensor.handler = handler
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return _run_with_handlers(func, args, kwargs or {})


def _run_with_handlers(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run ``func`` with a plain tensor in place of each ``RuledWeight``, or have its weight's handler compute it."""
    if is_multi_head_attention(func):  # its projections then come here one by one
        with _HandlerMode() if is_dynamo_compiling() else nullcontext():
            return attention_without_dispatch(*args, **kwargs)
    if is_dynamo_compiling():
        if name := looked_up_method(func):
            return lambda *rest, **options: _run_with_handlers(getattr(Tensor, name), (args[0], *rest), options)
        func = traceable(func)
    ruled: list[RuledWeight] = []

    def plain(tensor: RuledWeight) -> Tensor:
        ruled.append(tensor)
        return tensor.handler.weight

    args = replaced(args, RuledWeight, plain)
    kwargs = replaced(kwargs, RuledWeight, plain) if kwargs else {}
    layer_call = PARSERS[func](*args, **kwargs) if func in PARSERS and torch.is_grad_enabled() else None
    used = [i for i, each in enumerate(ruled) if layer_call is not None and each.handler.weight is layer_call.weight]
    result: object = None
    if layer_call is not None and used:  # only that use is handled. The same tensor may be the input too.
        result = run_handler(ruled.pop(used[0]).handler.apply, layer_call)
    if result is None:
        result = func(*args, **kwargs)
    for each in ruled:
        if result is each.handler.weight:  # as from ``to`` when there is nothing to convert
            return each
        result = each.handler.after_other_use(func, args, kwargs, result)
    return result


class _HandlerMode(FunctionMode):
    """While the compiler traces one class's ``__torch_function__``, it asks no other class. It does ask a mode."""

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        return _run_with_handlers(func, args, kwargs)


class RuledParameter(nn.Parameter, SeenBeforeModes):
    """The class that a plain Parameter has while it has rules. Its copies are plain until their layer marks them."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _OPTIMIZERS_ACCESSORS:
            with no_subclasses():
                return func(*args)
        if is_dynamo_compiling() and (method := looked_up_method(func)):
            return getattr(without_class(args[0]), method)
        if (func in LAYER_FUNCTIONS or is_multi_head_attention(func)) and has_rules((*args, *kwargs.values())):
            return run_with_rules(func, args, kwargs)
        if (
            func is Tensor.detach
            and not is_dynamo_compiling()
            and sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        ):
            return plain_alias(args[0]).as_subclass(cls)  # ``nn.Parameter(weight)`` demands the same class
        if func is torch.autograd.grad and not is_dynamo_compiling():  # a checkpoint in its pass needs the classes
            return _grad_by_edges(*args, **kwargs)
        return _run_on_real_weights(func, types, args, kwargs)

    def _as_parameter(self) -> nn.Parameter:
        parameter = nn.Parameter(self.data, self.requires_grad)
        vars(parameter).update({key: value for key, value in vars(self).items() if key != RULES_ATTRIBUTE})
        return parameter

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self._as_parameter().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_parameter())


# What an optimizer asks of each parameter, several times in each step.
_OPTIMIZERS_ACCESSORS = {getattr(Tensor, name).__get__ for name in ("grad", "requires_grad", "device")}


class DerivedWeight(Tensor):
    """What a model's method has computed from real weights alone, as ``weight.T``. No layer may compute with it."""

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if is_dynamo_compiling() and (method := looked_up_method(func)):
            return getattr(without_class(args[0]), method)
        return _run_on_real_weights(func, types, args, kwargs or {})

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def _run_on_real_weights(func: TorchFunction, types: Sequence[type], args: Args, kwargs: Kwargs) -> object:
    """Run an operation that is no layer call of a weight. In a method of the model, raise if it may be a layer."""
    if len(types) > 1 and not is_dynamo_compiling() and not set(types) <= {RuledParameter, DerivedWeight}:
        result = _run_as_plain_tensors(func, args, kwargs)  # the other classes must see the call too
    else:
        with no_subclasses():
            result = func(*args, **kwargs)
    name = operation_name(func)
    if type(result) is not Tensor or not result.is_floating_point() or name in ("clone", "detach", "data"):
        return result
    tensors = tensors_in(args)
    others = [each for each in tensors if not _would_miss_rules(each)]
    if len(others) == len(tensors) or not _may_be_in_method():
        return result
    if name in PRODUCTS or func in PARSERS:
        if others:  # a product of such weights alone is a penalty
            _refuse_layer(name)
        return result
    with no_subclasses():
        is_weight = result.dim() > 1 and not any(each.requires_grad and each.dim() > 1 for each in others)
        return result.view_as(result).as_subclass(DerivedWeight) if is_weight else result


def _would_miss_rules(tensor: Tensor) -> bool:
    rules = getattr(tensor, RULES_ATTRIBUTE, None)
    return type(tensor) is DerivedWeight or (rules is not None and (torch.is_grad_enabled() or rules.has_substitute()))


def _may_be_in_method() -> bool:
    return is_dynamo_compiling() or any(hasattr(module, ATTACHMENTS) for module in modules_on_stack())


def _refuse_layer(name: str) -> None:
    message = (
        f"a weight that has a substitute or a backward rule, or a tensor made from it, went into {name} in a method "
        "other than forward, where the rule cannot be applied. For a layer, give F.linear the weight itself. For the "
        "real weight, use weight.clone()."
    )
    if not is_dynamo_compiling():
        raise RuntimeError(message)
    break_graph(message)  # eager code can tell whether this is a method


def _run_as_plain_tensors(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    ours = [(each, type(each)) for each in tensors_in((args, kwargs)) if type(each) in (RuledParameter, DerivedWeight)]
    try:
        for each, kind in ours:
            each.__class__ = nn.Parameter if kind is RuledParameter else Tensor
        return func(*args, **kwargs)
    finally:
        for each, kind in ours:
            each.__class__ = kind


def _grad_by_edges(outputs: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
    """``autograd.grad``, with each ``RuledParameter`` named by its edge in the graph, which no class sees."""
    zeros_for_unused = kwargs.pop("materialize_grads", False)
    if zeros_for_unused:
        kwargs["allow_unused"] = True
    with no_subclasses():
        edges = [
            torch.autograd.graph.get_gradient_edge(each) if type(each) is RuledParameter else each for each in inputs
        ]
    grads: Sequence[Tensor | None] = torch.autograd.grad(outputs, edges, *args, **kwargs)
    if not zeros_for_unused:
        return grads
    return tuple(torch.zeros_like(each) if grad is None else grad for each, grad in zip(inputs, grads, strict=True))


def has_rules(values: Iterable[object]) -> bool:
    return any(hasattr(value, RULES_ATTRIBUTE) for value in values)


def without_class(tensor: Tensor) -> Tensor:
    """Return a plain alias of a ``RuledParameter`` or a ``DerivedWeight``, with its place in the graph."""
    with no_subclasses():
        # The compiler would give the input's class again. Eager code avoids the view, which refuses a sparse gradient.
        return tensor.view_as(tensor) if is_dynamo_compiling() else tensor.as_subclass(Tensor)


def run_with_rules(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run a layer call outside ``forward``, with the rules of each Parameter among its arguments."""

    def with_rules(value: Any) -> object:
        rules: OutsideRules | None = getattr(value, RULES_ATTRIBUTE, None)
        if rules is None:
            return value
        # A sliced weight's class must see the view, to make it a function of the leaves.
        return rules.apply(without_class(value) if type(value) is RuledParameter else value.view_as(value))

    return _run_with_handlers(
        func, tuple(map(with_rules, args)), {key: with_rules(value) for key, value in kwargs.items()}
    )


def set_rules(parameter: Tensor, rules: OutsideRules | None) -> None:
    if rules is None:
        vars(parameter).pop(RULES_ATTRIBUTE, None)
    else:
        patches.allow_foreach(RuledParameter)
        vars(parameter)[RULES_ATTRIBUTE] = rules
    if is_plain_parameter(parameter):
        reset_class(parameter)


def is_plain_parameter(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, RuledParameter)


def reset_class(parameter: Tensor) -> None:
    """Give ``parameter`` the class that it has when it is neither sliced nor part of a vector."""
    parameter.__class__ = RuledParameter if RULES_ATTRIBUTE in vars(parameter) else nn.Parameter
