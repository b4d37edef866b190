"""A frozen parameter of an ordinary module, parts of which train as leaves.

Every use of such a parameter comes through its ``__torch_function__``, from any module, thread or checkpoint. So the
model needs no wrapper.
"""

import copy
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from .._layers.intercept import is_about_the_object, operation_name, replaced, run_handler
from .._layers.parsers import PARSERS
from .._layers.regions import Region, region_of
from .._messages import describe
from .._stored.names import stored
from .._torch.engine import running_node_number
from .._torch.functions import function_that_took, substitute_inputs, tracing_function
from .._torch.modes import is_attention, no_subclasses, open_attention
from .._torch.modules import parameter_slots
from .._torch.transforms import beyond_reverse_mode, compiling, traced
from . import optimizer_hooks
from .gradients import SliceHandler
from .leaves import merge, newest

_LINK = "_flatparam_slices"


@stored("Slices")
class ParameterSplit:
    """The leaves of the parameter ``key`` of ``layer``, by their own keys there. Each has a copy of its entries."""

    before_loading: Tensor | None = None  # the weight, while a checkpoint may be replacing it
    just_merged = False  # for a layer's own operation since the last step, with no alias handed out after that

    def __init__(
        self, layer: nn.Module, key: str, name: str, places: Mapping[str, slice | Tensor], dtype: torch.dtype | None
    ) -> None:
        weight = parameter_slots(layer)[key].detach()
        self._start(layer, key, name, weight.shape, places)
        self._shared = [region.read(weight).clone() for region in self._regions_on(weight.device)]
        self.leaves = [
            nn.Parameter(values.to(dtype or weight.dtype, copy=True).contiguous()) for values in self._shared
        ]

    def _start(self, layer: nn.Module, key: str, name: str, shape: torch.Size, places: Mapping[str, Any]) -> None:
        self.layer: Any = weakref.ref(layer)  # or a dropped model would wait for the collector
        self.key, self.name, self.shape, self.keys = key, name, shape, list(places)
        self.regions = [region_of(where, shape) for where in places.values()]
        self._moved = {torch.device("cpu"): self.regions}

    def _regions_on(self, device: torch.device) -> list[Region]:
        if device not in self._moved:
            self._moved[device] = [region.to(device) for region in self.regions]
        return self._moved[device]

    def adopt(self, weight: Tensor) -> None:
        substitute_inputs(SplitParameter, _stand_in)
        optimizer_hooks.follow(self, self.leaves)
        weight.requires_grad_(False)
        vars(weight)[_LINK], weight.__class__ = self, SplitParameter

    def merge(self, weight: Tensor) -> None:
        """Carry changes between ``weight`` and the leaves. Where both have changed, the weight wins."""
        base = _plain(weight).data
        self.just_merged = False
        if base.is_meta:
            return
        for i, (region, leaf) in enumerate(zip(self._regions_on(base.device), self.leaves, strict=True)):
            if (self._shared[i].dtype, self._shared[i].device) != (base.dtype, base.device):
                with torch.inference_mode(False):
                    self._shared[i] = self._shared[i].to(base)
            # The devices differ halfway through .to().
            if leaf.device == base.device and merge(base, region, _plain(leaf), self._shared[i]):
                increment_version(_plain(weight))

    def sync(self) -> None:
        """Merge, for compiled code and flat models' calls, which never do."""
        layer = self.layer()
        if layer is not None and type(weight := parameter_slots(layer).get(self.key)) is SplitParameter:
            self.merge(weight)

    def before_step(self) -> None:
        if not self.just_merged:
            self.sync()

    def after_step(self) -> None:
        self.before_step()
        self.just_merged = False

    def write(self, weight: Tensor, region: Region, values: Tensor) -> None:
        """Set entries of ``weight``, and give the leaves that hold them all the precision that ``values`` has."""
        self.merge(weight)
        regions, exact = self._regions_on(weight.device), _plain(weight).to(self.leaves[0].dtype, copy=True)
        for own, leaf in zip(regions, self.leaves, strict=True):
            own.write(exact, leaf.detach().view(own.shape))
        region.write(exact, values.to(exact.dtype))
        _plain(weight).copy_(exact)
        for own, leaf in zip(regions, self.leaves, strict=True):
            leaf.detach().view(own.shape).copy_(own.read(exact))
        self.merge(weight)

    def _is_written(self, weight: Tensor) -> bool:
        pairs = zip(self.leaves, self._shared, strict=True)
        return weight.is_cpu and all(torch.equal(a.data.view(b.shape).to(b.dtype), b) for a, b in pairs)

    def handler(self, weight: Tensor) -> SliceHandler | None:
        """How to compute with ``weight`` now, or None if it is right as it is."""
        if not is_dynamo_compiling() and (function := function_that_took(weight)):
            raise RuntimeError(
                f"{self.name!r} is split, and went into {function} by a reference to its apply that was taken before "
                f"fp.split, so the gradient would be lost. Write {function}.apply(...), or select the weight whole."
            )
        base, layer = _plain(weight), self.layer()
        slots = {} if layer is None else parameter_slots(layer)
        # Others stand in for the leaves in functional_call, and in a flat model's call.
        leaves = [slots.get(key, own) for key, own in zip(self.keys, self.leaves, strict=True)]
        own = [a is b for a, b in zip(leaves, self.leaves, strict=True)]
        regions = self._regions_on(base.device)
        if not all(own) or traced() or beyond_reverse_mode():
            leaves = [
                newest(region.read(base), leaf.reshape(region.shape), shared.to(base)) if is_own else leaf
                for region, leaf, shared, is_own in zip(regions, leaves, self._shared, own, strict=True)
            ]
            return SliceHandler(base, regions, leaves, holds=False)
        training = [i for i, leaf in enumerate(leaves) if leaf.requires_grad and torch.is_grad_enabled()]
        # A compiled backward pass comes here too, and needs the weight as its forward pass saw it.
        if training or not (running_node_number() is not None or self._is_written(base)):
            self.merge(weight)
            self.just_merged = True
        if not training:
            return None
        return SliceHandler(base, [regions[i] for i in training], [leaves[i] for i in training], holds=True)

    def __getstate__(self) -> dict[str, Any]:
        layer = self.layer()
        weight = parameter_slots(layer)[self.key]
        self.merge(weight)
        places = {key: region.positions(self.shape) for key, region in zip(self.keys, self.regions, strict=True)}
        return {"place": (layer, self.key, self.name, self.shape, places), "weight": weight, "leaves": self.leaves}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._start(*state["place"])
        self.leaves, weight = state["leaves"], state["weight"]
        self._shared = [region.read(weight.detach()).clone() for region in self._regions_on(weight.device)]
        self.adopt(weight)


class SplitParameter(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # as in type(p)(values)
        return nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_attention(func):
            return open_attention(*args, **kwargs)
        if is_dynamo_compiling():
            tracing_function()
        elif compiling() or is_about_the_object(func) or func is Tensor.requires_grad_:
            return _on_the_object(func, args, kwargs)
        layer_call = PARSERS[func](*args, **kwargs) if func in PARSERS else None
        if (
            layer_call is not None
            and type(layer_call.weight) is SplitParameter
            and (handler := split_of(layer_call.weight).handler(layer_call.weight))
        ):
            return run_handler(
                handler, layer_call._replace(input=_resolved(layer_call.input), bias=_resolved(layer_call.bias))
            )
        first = next(iter((*args, *kwargs.values())))
        writes = not is_dynamo_compiling() and type(first) is SplitParameter and _writes(func)
        used: list[tuple[Tensor, Tensor]] = []

        def stand_in(weight: Tensor) -> Tensor:
            if writes and weight is first:
                # The leaves follow at the next use. A loop over all parameters is about to edit them in the same way.
                split_of(weight).merge(weight)
                used.append((weight, _plain(weight)))
            else:
                used.append((weight, _stand_in(weight)))
            return used[-1][1]

        plain_args = replaced(args, SplitParameter, stand_in)
        plain_kwargs = {key: replaced(value, SplitParameter, stand_in) for key, value in kwargs.items()}
        with nullcontext() if used else no_subclasses():  # a weight in a container of another kind stays as it is
            result = func(*plain_args, **plain_kwargs)
        return next((weight for weight, plain in used if result is plain), result)

    def _as_parameter(self) -> nn.Parameter:
        split_of(self).merge(self)
        parameter = nn.Parameter(_plain(self), False)
        vars(parameter).update({key: value for key, value in vars(self).items() if key != _LINK})
        return parameter

    # A copy is an ordinary parameter, until the copy of its Slices adopts it.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_parameter().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._as_parameter())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_parameter())


def split_of(weight: Any) -> ParameterSplit:
    return getattr(weight, _LINK)


def disown(weight: Tensor) -> None:
    """Make a sliced parameter an ordinary one again."""
    weight.__class__ = nn.Parameter
    vars(weight).pop(_LINK, None)


def _plain(weight: Tensor) -> Tensor:
    with no_subclasses():
        return weight.detach()


def _stand_in(weight: Tensor) -> Tensor:
    handler = split_of(weight).handler(weight)
    if not is_dynamo_compiling():
        split_of(weight).just_merged = False
    return _plain(weight) if handler is None else handler.whole()


def _resolved(tensor: Any) -> Any:
    return _stand_in(tensor) if type(tensor) is SplitParameter else tensor


def _writes(func: Any) -> bool:
    name = operation_name(func)
    return name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _on_the_object(func: Any, args: Any, kwargs: Any) -> Any:
    name = operation_name(func)
    value: Any = (*args, *kwargs.values(), True)[1]
    if func is Tensor.requires_grad_ or getattr(func, "__name__", "") == "__set__":
        slices = split_of(args[0])
        if name in ("requires_grad", "requires_grad_") and value:
            raise RuntimeError(
                f"{slices.name!r} is split, so only its leaves can train. To train all of it, select it whole in "
                "fp.split(...), or call fp.merge(model)."
            )
        if name == "data" and value.shape != slices.shape:
            raise ValueError(
                f"{slices.name!r} is split, so its data must keep the shape {tuple(slices.shape)}, got "
                f"{describe(value)}. Resize layers before fp.split, or after fp.merge(model)."
            )
        slices.merge(args[0])
    with no_subclasses():
        return func(*args, **kwargs)
