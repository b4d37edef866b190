"""The parameters that a flattened module's layers hold between calls.

Each is still the user's own Parameter object, but its class is now ``WeightView`` and its memory is part of the vector.
Reads, writes, ``grad`` and ``requires_grad`` all go to the vector's storage. What the vector cannot follow raises.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, Self, SupportsIndex, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .._call.call import bypasses_call
from .._ops.handlers import is_metadata_access, operation_name, refuse_backward, replaced, uses_values
from .._ops.layer_calls import PARSERS
from .._stored.names import reduce_as, stored
from .._torch.autograd import remove_gradient_hooks
from .._torch.compiler import compiling, outside_fake_mode
from .._torch.memory import can_assign_data
from .._torch.modes import is_multi_head_attention, no_subclasses, no_torch_function
from .._torch.overrides import HiddenParameter
from .._torch.types import Args, Kwargs, TorchFunction
from .specs import WeightSpecs, aligned

# The attribute in which a WeightView keeps its _Link.
_LINK = "_flatparam_link"


class WeightStorage(Protocol):
    """What a weight needs from ``Vector``, which documents these members."""

    key: object
    specs: WeightSpecs
    attributes: dict[str, dict[str, object]]

    def current(self, name: str) -> Tensor: ...
    def assign(self, name: str, values: Tensor) -> None: ...
    def trainable_parameters_of(self, name: str) -> list[Tensor]: ...
    def gradient(self, name: str) -> Tensor | None: ...
    def set_gradient(self, name: str, gradient: Tensor | None) -> None: ...
    def for_state_dict(self, name: str) -> Tensor: ...
    def for_pickle(self, name: str) -> tuple[Tensor, int]: ...


class _Link(NamedTuple):
    name: str
    storage: weakref.ref[WeightStorage]  # a cycle would keep a dropped model alive until the next garbage collection


class WeightView(HiddenParameter):
    """A layer's parameter whose values, gradient and ``requires_grad`` are those of its part of the vector."""

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if compiling() or is_metadata_access(func):
            with no_subclasses():
                return func(*args, **(kwargs or {}))
        return _run_on_aliases(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach().data

    @data.setter
    def data(self, values: Tensor) -> None:
        name, storage = name_and_storage(self)
        storage.assign(name, values)

    @property
    def grad(self) -> Tensor | None:
        name, storage = name_and_storage(self)
        with outside_fake_mode():  # the compiler reads grad while its fake mode is on
            gradient = storage.gradient(name)
            return None if gradient is None else gradient.as_subclass(_GradientView)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        name, storage = name_and_storage(self)
        storage.set_gradient(name, gradient)

    _grad = grad

    @property
    def requires_grad(self) -> bool:
        name, storage = name_and_storage(self)
        return bool(storage.trainable_parameters_of(name))

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        if bool(mode) != self.requires_grad:
            name, _ = name_and_storage(self)
            raise RuntimeError(
                f"{name!r} is part of net.flat_param and cannot be frozen or unfrozen on its own. "
                "Freeze it before flatten, or choose what trains with net.split(...)."
            )

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def set_(self, *args: Any, **kwargs: Any) -> Self:
        # torch does not send set_ through __torch_function__.
        self.data = self.data.set_(*args, **kwargs)
        return self

    def register_hook(self, hook: object) -> NoReturn:
        name, _ = name_and_storage(self)
        raise RuntimeError(
            f"a gradient hook on {name!r} would never run. Register it on net.flat_param, or on a leaf "
            "from net.split(...)."
        )

    register_post_accumulate_grad_hook = register_hook

    def __setattr__(self, key: str, value: object) -> None:
        super().__setattr__(key, value)
        _record_user_attributes(self)

    def __delattr__(self, key: str) -> None:
        super().__delattr__(key)
        _record_user_attributes(self)

    def __repr__(self) -> str:  # type: ignore[override]
        name, storage = name_and_storage(self)
        return repr(nn.Parameter(storage.current(name), self.requires_grad))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        name, storage = name_and_storage(self)
        return reduce_as("weight", *storage.for_pickle(name), self.shape, user_attributes(self))

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Parameter:
        name, storage = name_and_storage(self)
        memory, start = storage.for_pickle(name)
        memory, attributes = copy.deepcopy((memory, user_attributes(self)), memo)
        return _rebuild_parameter(memory, start, self.shape, attributes)


@stored("weight")
def _rebuild_parameter(memory: Tensor, start: int, shape: torch.Size, attributes: dict[str, object]) -> nn.Parameter:
    """Return the copy of a weight, which is an ordinary parameter. The copy of a whole model takes it over again."""
    values = memory.data
    if values.shape != shape:
        values = values[start : start + shape.numel()].view(shape)
    parameter = nn.Parameter(values)
    vars(parameter).update(attributes)
    return parameter


class _GradientView(Tensor):
    """A weight's ``grad``: a view of the real gradient, which stays a view when its ``.data`` is assigned."""

    __torch_function__ = no_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self.detach().copy_(values)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()


def to_weight_view(parameter: Tensor, name: str, storage: WeightStorage, values: Tensor) -> WeightView:
    """Make ``parameter`` a WeightView on the memory of ``values``, and return it.

    Wherever torch allows it, the result is the same object, so that references to it stay valid.
    """
    with no_subclasses():
        if not can_assign_data(parameter, values):
            old = parameter
            parameter = nn.Parameter(values)
            vars(parameter).update(user_attributes(old))
            to_plain_parameter(old)
        Tensor.data.__set__(parameter, values)  # type: ignore[attr-defined]  # bypasses WeightView's setter
    if not isinstance(parameter, WeightView):
        parameter.grad = None
        # For a gradient that __torch_function__ cannot see coming, such as one from an extension's kernel.
        parameter.requires_grad_().register_hook(unserializable_hook(partial(_refuse_gradient, name)))
        on_collected = partial(_on_storage_collected, weakref.ref(parameter))
        vars(parameter)[_LINK] = _Link(name, weakref.ref(storage, on_collected))
        parameter.__class__ = WeightView
    return cast(WeightView, parameter)


def to_plain_parameter(weight: Tensor) -> None:
    """Make ``weight`` an ordinary parameter again, in place. It keeps the memory that it has."""
    weight.__class__ = nn.Parameter
    vars(weight).pop(_LINK, None)
    remove_gradient_hooks(weight)


def _on_storage_collected(
    weight_ref: weakref.ref[Tensor], storage_ref: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    """Make a weight that outlives its model an ordinary parameter."""
    # is_finalizing is a default argument because this module's globals may be gone when the interpreter exits.
    weight = weight_ref()
    if weight is not None and not is_finalizing():
        to_plain_parameter(weight)


def name_and_storage(weight: Tensor) -> tuple[str, WeightStorage]:
    """Return the name of a WeightView in the vector's layout, and the vector's storage."""
    link = vars(weight)[_LINK]
    return link.name, link.storage()


def user_attributes(weight: Tensor) -> dict[str, object]:
    """Return the attributes that the user has set on ``weight``."""
    return {key: value for key, value in vars(weight).items() if not key.startswith((_LINK, "_dynamo"))}


def _record_user_attributes(weight: Tensor) -> None:
    if type(weight) is not WeightView:  # the attribute that has just been set may be __class__
        return
    name, storage = name_and_storage(weight)
    attributes = user_attributes(weight)
    if attributes or name in storage.attributes:
        storage.attributes[name] = attributes


def _run_on_aliases(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Call ``func`` with a plain, up-to-date alias in place of each WeightView, and pass its writes on."""
    used: list[tuple[WeightView, Tensor]] = []

    def make_alias(weight: WeightView) -> Tensor:
        alias = _guarded_alias(weight)
        used.append((weight, alias))
        return aligned(alias) if _only_reads_weights(func) else alias

    args, kwargs = replaced((args, kwargs), WeightView, make_alias)
    for weight, _ in used:
        _check_operation(weight, func)
    # If none was found, it is in another kind of container, and would send func here again.
    with nullcontext() if used else no_subclasses():
        result = func(*args, **kwargs)

    operation = operation_name(func)
    for weight, alias in used:
        name, storage = name_and_storage(weight)
        if bypasses_call(storage.key) and uses_values(alias, operation, args, result):
            raise RuntimeError(
                f"{name!r} was read outside net.flat_param, and so missed this call's weights. In forward, take it "
                "from its layer each time, as self.weight, and not from a closure or a saved reference. For a "
                "backward hook, keep the one that forward had."
            )
        if alias.shape != weight.shape:
            storage.assign(name, alias)  # raises, because func has changed the shape in place
        elif operation.endswith("_"):
            storage.current(name)  # copies the write to the leaves of a split
    # An in-place operation returns the weight, and not its alias.
    return next((weight for weight, alias in used if result is alias), result)


def _only_reads_weights(func: TorchFunction) -> bool:
    """Whether ``func`` multiplies by its weights, and so neither writes to them nor returns a view of them."""
    return (func in PARSERS and func is not F.embedding) or is_multi_head_attention(func)


def _guarded_alias(weight: WeightView) -> Tensor:
    """Return a plain tensor on the memory of ``weight``, which raises if a gradient reaches it."""
    name, storage = name_and_storage(weight)
    alias = storage.current(name).detach()
    sources = storage.trainable_parameters_of(name) if torch.is_grad_enabled() else []
    if not sources:
        return alias
    # The node has edges to the vector or its leaves, so that autograd.grad runs it too.
    return refuse_backward(alias, _lost_gradient_message(name), *sources)


def _check_operation(weight: WeightView, func: TorchFunction) -> None:
    name, storage = name_and_storage(weight)
    if func in (torch.autograd.grad, torch.autograd.backward):
        raise RuntimeError(_lost_gradient_message(name))
    layer_dtype = storage.specs.by_name[name].dtype
    if func in PARSERS and layer_dtype != weight.dtype:
        raise RuntimeError(
            f"{name!r} is stored as {weight.dtype} and becomes {layer_dtype} only in a call. Run the model as "
            "net(...) or fp.call(net, ...), not through net.module."
        )


def _lost_gradient_message(name: str) -> str:
    return (
        f"a gradient reached {name!r} outside net.flat_param, where it would be lost. Run the model as "
        "net(...) or fp.call(net, ...), not through net.module or a saved reference to the parameter, and "
        "take a weight for a penalty from net.layout.unpack(net.flat_param)."
    )


def _refuse_gradient(name: str, grad: Tensor) -> NoReturn:
    raise RuntimeError(_lost_gradient_message(name))
