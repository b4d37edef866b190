"""The two classes by which a weight's backward rules see its uses, as ``SlicedParameter`` does for its leaves.

While a module with rules runs, each weight that has a handler is a ``RuledWeight`` in its slot. Its layer calls go to
that handler, and other operations cost nothing.

At any other time the slot has the user's own Parameter, which optimizers, initialisers and penalties take for what it
is. Its class is ``RuledParameter`` only so that a layer call outside ``forward`` finds the rules too.
"""

import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, SupportsIndex, cast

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
from .handlers import operation_name, replaced, with_autocast
from .layer_calls import PARSERS, LayerCall

# The attribute in which a layer with rules, and each module above it, keeps a tuple of its attachments.
ATTACHMENTS = "_flatparam_rules"
# The attribute in which a Parameter of any class keeps its ``WeightRules``.
RULES_ATTRIBUTE = "_flatparam_with_rules"
# Outside ``forward``, a weight that goes into one of these is being used as a layer.
LAYER_FUNCTIONS: set[TorchFunction] = {*PARSERS, F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm, F.instance_norm}
PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "einsum", "tensordot"}
_TRANSPOSES = {"T", "mT", "t", "transpose"}


class WeightRules:
    """The rules of one weight. It is not callable, because the compiler misses such an attribute of a tensor."""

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
        result = ruled.pop(used[0]).handler.apply(with_autocast(layer_call))
    if result is None:
        result = func(*args, **kwargs)
    elif layer_call is not None and layer_call.unbatched:
        result = cast(Tensor, result).squeeze(0)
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
        if func in _DIRECT:
            with no_subclasses():
                return func(*args)
        if is_dynamo_compiling() and (method := looked_up_method(func)):
            return getattr(args[0].view_as(args[0]), method)
        if (func in LAYER_FUNCTIONS or is_multi_head_attention(func)) and has_rules((*args, *kwargs.values())):
            return run_with_rules(func, args, kwargs)
        name = operation_name(func)
        if name == "detach" and not is_dynamo_compiling() and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            return plain_alias(args[0]).as_subclass(cls)  # ``nn.Parameter(weight)`` demands the same class
        if name in PRODUCTS:
            _check_product(name, args)
        if func is torch.autograd.grad and not is_dynamo_compiling():  # a checkpoint in its pass needs the classes
            return _grad_by_edges(*args, **kwargs)
        if len(types) > 1 and not is_dynamo_compiling():  # the other classes must see the call too
            return _run_as_plain_parameters(func, args, kwargs)
        with no_subclasses():
            result = func(*args, **kwargs)
            return result.as_subclass(_Transposed) if name in _TRANSPOSES and has_rules(args[:1]) else result

    def _as_parameter(self) -> nn.Parameter:
        parameter = nn.Parameter(self.data, self.requires_grad)
        vars(parameter).update({key: value for key, value in vars(self).items() if key != RULES_ATTRIBUTE})
        return parameter

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self._as_parameter().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_parameter())


# What an optimizer asks of each parameter, several times in each step.
_DIRECT = {Tensor.grad.__get__, Tensor.grad.__set__, Tensor.requires_grad.__get__, Tensor.device.__get__}  # type: ignore[attr-defined]


class _Transposed(Tensor):
    """The transpose of a ``RuledParameter``, so that ``x @ weight.T`` is noticed."""

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if (name := operation_name(func)) in PRODUCTS or func in PARSERS:
            _check_product(name, args)
        with no_subclasses():
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def _check_product(name: str, args: Args) -> None:
    """Raise for a product with another tensor in a method of the model, which may be a layer that lacks its rule.

    A product of such weights alone is a penalty, and one outside the model is about the real weight.
    """
    are_ruled = [type(each) is _Transposed or hasattr(each, RULES_ATTRIBUTE) for each in tensors_in(args)]
    if all(are_ruled) or not any(are_ruled):
        return
    if is_dynamo_compiling():
        break_graph("a weight that has a substitute or a backward rule goes into a product outside forward")
    elif any(hasattr(module, ATTACHMENTS) for module in modules_on_stack()):
        raise RuntimeError(
            f"a weight that has a substitute or a backward rule went into {name} in a method other than forward, where "
            "the rule cannot be applied. For a layer, use F.linear. For the real weight, use weight.clone()."
        )


def _run_as_plain_parameters(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    parameters = [each for each in tensors_in((args, kwargs)) if type(each) is RuledParameter]
    try:
        for each in parameters:
            each.__class__ = nn.Parameter
        return func(*args, **kwargs)
    finally:
        for each in parameters:
            each.__class__ = RuledParameter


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


def run_with_rules(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run a layer call outside ``forward``, with the rules of each Parameter among its arguments."""

    def with_rules(value: Any) -> object:
        rules: WeightRules | None = getattr(value, RULES_ATTRIBUTE, None)
        # The view is a plain tensor, whatever the Parameter's class.
        return value if rules is None else rules.apply(value.view_as(value))

    return _run_with_handlers(
        func, tuple(map(with_rules, args)), {key: with_rules(value) for key, value in kwargs.items()}
    )


def set_rules(parameter: Tensor, rules: WeightRules | None) -> None:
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
