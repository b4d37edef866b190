"""What a flattened module's layers hold between calls.

A weight is the user's own Parameter object, turned into a window on the vector. It keeps no truth of its own:
reading it, writing it and its ``grad`` all go to the vector. What cannot go there raises.
"""

import copy
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, Self, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .._call.call import bypasses_call
from .._layers.intercept import is_about_the_object, operation_name, replaced, uses_values
from .._layers.parsers import PARSERS
from .._layers.refusal import refuse_backward
from .._stored.names import reduced, stored
from .._torch.engine import remove_hooks
from .._torch.memory import can_hold
from .._torch.modes import no_subclasses, no_torch_function
from .._torch.overrides import HiddenParameter
from .._torch.transforms import compiling, for_real
from .specs import WeightSpecs

_LINK = "_flatparam_link"


class WeightStorage(Protocol):
    """What a weight asks of the storage."""

    key: object
    specs: WeightSpecs
    attributes: dict[str, dict[str, Any]]

    def current(self, name: str) -> Tensor: ...
    def assign(self, name: str, values: Tensor) -> None: ...
    def sources(self, name: str) -> list[Tensor]: ...
    def gradient(self, name: str) -> Tensor | None: ...
    def set_gradient(self, name: str, gradient: Tensor | None) -> None: ...
    def for_pickle(self, name: str) -> tuple[Tensor, int]: ...


class _Link(NamedTuple):
    name: str
    owner: Callable[[], Any]  # weak, or a dropped model would wait for the collector


class WeightView(HiddenParameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compiling() or is_about_the_object(func):
            with no_subclasses():
                return func(*args, **(kwargs or {}))
        used: list[tuple[WeightView, Tensor]] = []
        operation, replace = operation_name(func), partial(_stand_in, used)
        args = replaced(args, WeightView, replace)
        kwargs = {key: replaced(value, WeightView, replace) for key, value in (kwargs or {}).items()}
        for weight, _ in used:
            _check_operation(weight, func)
        with nullcontext() if used else no_subclasses():  # a weight in a container of another kind stays as it is
            result = func(*args, **kwargs)
        for weight, stand_in in used:
            name, owner = owner_of(weight)
            if bypasses_call(owner.key) and uses_values(stand_in, operation, args, result):
                raise RuntimeError(
                    f"{name!r} was read outside net.flat_param, and so missed this call's weights. In forward, take it "
                    "from its layer each time, as self.weight, and not from a closure or a saved reference. For a "
                    "backward hook, keep the one that forward had."
                )
            if stand_in.shape != weight.shape:
                owner.assign(name, stand_in)  # which refuses
            elif operation.endswith("_"):
                owner.current(name)  # carries a write on to the leaves
        return next((weight for weight, stand_in in used if result is stand_in), result)

    @property
    def data(self) -> Tensor:
        return self.detach().data

    @data.setter
    def data(self, values: Tensor) -> None:
        name, owner = owner_of(self)
        owner.assign(name, values)

    @property
    def grad(self) -> Tensor | None:
        name, owner = owner_of(self)
        with for_real():
            gradient = owner.gradient(name)
            return None if gradient is None else gradient.as_subclass(_Gradient)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        name, owner = owner_of(self)
        owner.set_gradient(name, gradient)

    @property
    def requires_grad(self) -> bool:
        name, owner = owner_of(self)
        return bool(owner.sources(name))

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        if bool(mode) != self.requires_grad:
            raise RuntimeError(
                f"{owner_of(self)[0]!r} is part of net.flat_param and cannot be frozen or unfrozen on its own. "
                "Freeze it before flatten, or choose what trains with net.split(...)."
            )

    _grad = grad

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        _note_attributes(self)

    def __delattr__(self, key: str) -> None:
        super().__delattr__(key)
        _note_attributes(self)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def set_(self, *args: Any, **kwargs: Any) -> Self:  # torch shows this one to no override
        self.data = self.data.set_(*args, **kwargs)
        return self

    def register_hook(self, hook: Any) -> NoReturn:
        raise RuntimeError(
            f"a gradient hook on {owner_of(self)[0]!r} would never run. Register it on net.flat_param, or on a leaf "
            "from net.split(...)."
        )

    register_post_accumulate_grad_hook = register_hook

    def __repr__(self) -> str:  # type: ignore[override]
        name, owner = owner_of(self)
        return repr(nn.Parameter(owner.current(name), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        name, owner = owner_of(self)
        return reduced("weight", *owner.for_pickle(name), self.shape, attributes(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, args = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(args, memo))


@stored("weight")
def _parameter(memory: Tensor, start: int, shape: torch.Size, own: dict[str, Any]) -> nn.Parameter:
    """A copy of a weight is an ordinary parameter. The copy of a whole model takes it over again."""
    values = memory.data if memory.shape == shape else memory.data[start : start + shape.numel()].view(shape)
    parameter = nn.Parameter(values)
    vars(parameter).update(own)
    return parameter


class _Gradient(Tensor):
    """A view of the vector's gradient, which stays one when ``.data`` is assigned."""

    __torch_function__ = no_torch_function
    data = property(lambda self: self.detach(), lambda self, values: self.detach().copy_(values))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def adopt(parameter: Tensor, name: str, owner: WeightStorage, values: Tensor) -> WeightView:
    """Make ``parameter`` a window on ``values``; in place where torch allows, so references to it stay current."""
    with no_subclasses():
        if not can_hold(parameter, values):
            old, parameter = parameter, nn.Parameter(values)
            vars(parameter).update(attributes(old))
            release(old)
        Tensor.data.__set__(parameter, values)  # type: ignore[attr-defined]
    if not isinstance(parameter, WeightView):
        parameter.grad = None
        # For a gradient that comes by no operation, such as from an extension's kernel.
        parameter.requires_grad_().register_hook(unserializable_hook(partial(_refuse_gradient, name)))
        vars(parameter)[_LINK] = _Link(name, weakref.ref(owner, partial(_orphan, weakref.ref(parameter))))
        parameter.__class__ = WeightView
    return cast(WeightView, parameter)


def release(parameter: Tensor) -> None:
    """Make a weight an ordinary parameter again, on the memory that it has."""
    parameter.__class__ = nn.Parameter
    vars(parameter).pop(_LINK, None)
    remove_hooks(parameter)


def _note_attributes(weight: Tensor) -> None:
    if type(weight) is WeightView:
        name, owner = owner_of(weight)
        if (own := attributes(weight)) or name in owner.attributes:
            owner.attributes[name] = own


def _orphan(weight: Callable[[], Tensor | None], _: Any, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    if (survivor := weight()) is not None and not exiting():
        release(survivor)


def owner_of(weight: Tensor) -> tuple[str, WeightStorage]:
    name, owner = vars(weight)[_LINK]
    return name, owner()


def attributes(weight: Tensor) -> dict[str, Any]:
    """What the user has set on ``weight``."""
    return {key: value for key, value in vars(weight).items() if not key.startswith((_LINK, "_dynamo"))}


def _stand_in(used: list[tuple[WeightView, Tensor]], weight: WeightView) -> Tensor:
    name, owner = owner_of(weight)
    stand_in = owner.current(name).detach()
    if torch.is_grad_enabled() and (sources := owner.sources(name)):
        # On the way to the vector, so that autograd.grad meets it too.
        stand_in = refuse_backward(stand_in, _lost(name), *sources)
    used.append((weight, stand_in))
    return stand_in


def _check_operation(weight: WeightView, func: Any) -> None:
    name, owner = owner_of(weight)
    if func in (torch.autograd.grad, torch.autograd.backward):
        raise RuntimeError(_lost(name))
    if func in PARSERS and (spec := owner.specs.by_name[name]).dtype != weight.dtype:
        raise RuntimeError(
            f"{name!r} is stored as {weight.dtype} and becomes {spec.dtype} only in a call. Run the model as "
            "net(...) or fp.call(net, ...), not through net.module."
        )


def _lost(name: str) -> str:
    return (
        f"a gradient reached {name!r} outside net.flat_param, where it would be lost. Run the model as "
        "net(...) or fp.call(net, ...), not through net.module or a saved reference to the parameter, and "
        "take a weight for a penalty from net.layout.unpack(net.flat_param)."
    )


def _refuse_gradient(name: str, grad: Tensor) -> NoReturn:
    raise RuntimeError(_lost(name))
