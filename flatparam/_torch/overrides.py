"""Hide parameters from the modules above a layer, while the layer's own methods still list, save and load them.

torch finds a tree's parameters by calling ``_parameters.items()`` on each layer, whichever module was asked. So that
dict always hides them, and each layer overrides the few private methods that must see them. The overrides are instance
attributes, so the layer keeps its class, and its copies are ordinary modules.

Upstream: pytorch/pytorch#49723.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor, nn

from .._changes import temporarily
from .._stored.names import stored
from .modules import refresh_recurrent_weights

# The methods of nn.Module that are overridden, each with the method of _Overrides that replaces it.
_METHODS = {
    "_named_members": "named_members",
    "_save_to_state_dict": "save",
    "_load_from_state_dict": "load",
    "_apply": "apply",
    "_replicate_for_data_parallel": "replicate",
    "__getstate__": "state",
}
# Every attribute that install_overrides may set on a layer.
OVERRIDDEN = frozenset([*_METHODS, "flatten_parameters"])


class HiddenParameter(nn.Parameter):
    """The base class of the parameters that are hidden."""


class ParameterOwner(Protocol):
    """What the overrides need from the owner of the hidden parameters' memory."""

    def state_dict_entry(self, parameter: HiddenParameter) -> Tensor:
        """Return the tensor that a ``state_dict`` holds for ``parameter``."""

    def check_assignable(self, layer: nn.Module, state_dict: Mapping[str, object], prefix: str) -> None:
        """Raise if ``assign=True`` cannot load ``state_dict`` into ``layer`` and its descendants."""

    def converting(
        self, parameters: Iterable[HiddenParameter], fn: Callable[[Tensor], Tensor]
    ) -> AbstractContextManager[None]:
        """Convert ``parameters`` as ``Module._apply(fn)`` would. Return a context that ignores further calls."""

    def before_copy(self, layer: nn.Module) -> None:
        """Prepare ``layer`` to be copied, pickled or replicated."""


class _HidingDict(dict[str, nn.Parameter | None]):
    """A layer's ``_parameters``, whose ``items()`` gives None for each hidden one. Lookup by key still finds them."""

    def items(self) -> list[tuple[str, nn.Parameter | None]]:  # type: ignore[override]
        return [(key, None if isinstance(value, HiddenParameter) else value) for key, value in dict.items(self)]

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (), None, None, iter(dict.items(self))  # a copy is a plain dict


def install_overrides(layer: nn.Module, owner: ParameterOwner, *, has_hidden: bool) -> None:
    """Override the private methods of ``layer``, and hide its hidden parameters if it has any."""
    if has_hidden and not is_hiding(layer):
        layer._parameters = _HidingDict(layer._parameters)
    overrides = _Overrides(layer, owner)
    vars(layer).update({name: getattr(overrides, method) for name, method in _METHODS.items()})
    if isinstance(layer, nn.RNNBase):
        vars(layer)["flatten_parameters"] = _leave_in_place


def remove_overrides(layer: nn.Module) -> None:
    """Undo ``install_overrides``. Harmless on a layer that has none."""
    layer._parameters = dict(dict.items(layer._parameters))
    for name in OVERRIDDEN:
        vars(layer).pop(name, None)


def is_hiding(layer: nn.Module) -> bool:
    """Return whether ``layer`` itself hides parameters."""
    return isinstance(layer._parameters, _HidingDict)


def hidden_in(layer: nn.Module) -> dict[str, HiddenParameter]:
    """Return the layer's own hidden parameters, by key."""
    return {key: value for key, value in dict.items(layer._parameters) if isinstance(value, HiddenParameter)}


# Pickles refer to this function by its name and module.
def _leave_in_place() -> None:
    """Replace ``RNNBase.flatten_parameters``, which under cuDNN would move the weights out of the vector."""


def _with_visible(layer: nn.Module, parameters: Mapping[str, Tensor]) -> nn.Module:
    """Return a shallow copy of ``layer`` that lists ``parameters``. Changing the layer would affect other threads."""
    if not parameters:
        return layer
    visible = object.__new__(type(layer))
    vars(visible).update(vars(layer), _parameters=dict(dict.items(layer._parameters)) | dict(parameters))
    return visible


@stored("layer methods")
class _Overrides:
    """The overrides of one layer. Pickles refer to the public methods by name, so those cannot be renamed."""

    def __init__(self, layer: nn.Module, owner: ParameterOwner | None) -> None:
        self._layer_ref = weakref.ref(layer)  # a cycle would keep the layer alive until the next garbage collection
        self._owner = owner

    @property
    def _layer(self) -> nn.Module:
        layer = self._layer_ref()
        assert layer is not None  # the overrides are reached through the layer
        return layer

    def _original(self, name: str, *args: object, **kwargs: object) -> Any:
        """Call the method ``name`` of the layer's class."""
        layer = self._layer
        return getattr(type(layer), name)(layer, *args, **kwargs)

    def named_members(
        self, members: Callable[[nn.Module], Iterable[tuple[str, Tensor | None]]], *args: object, **kwargs: object
    ) -> Iterator[tuple[str, Tensor]]:
        """Override ``_named_members``, so that ``parameters()`` on this layer includes the hidden ones."""

        def all_members(layer: nn.Module) -> Iterable[tuple[str, Tensor | None]]:
            return members(_with_visible(layer, hidden_in(layer)))

        return self._original("_named_members", all_members, *args, **kwargs)

    def save(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        """Override ``_save_to_state_dict``, to save the hidden parameters too."""
        layer = self._layer
        entries: dict[str, Tensor] = {}
        for key, parameter in hidden_in(layer).items():
            entries[key] = parameter if keep_vars or self._owner is None else self._owner.state_dict_entry(parameter)
        type(layer)._save_to_state_dict(_with_visible(layer, entries), destination, prefix, keep_vars)

    def load(self, state_dict: dict[str, object], prefix: str, metadata: dict[str, object], *rest: object) -> None:
        """Override ``_load_from_state_dict``, to copy into the hidden parameters, even with ``assign=True``."""
        layer = self._layer
        hidden = hidden_in(layer)
        if self._owner is not None and metadata.get("assign_to_params_buffers"):
            self._owner.check_assignable(layer, state_dict, prefix)

        # torch loads only what it can see, so ordinary parameters on the same memory take the slots meanwhile.
        aliases = {key: nn.Parameter(parameter.detach(), requires_grad=False) for key, parameter in hidden.items()}
        with temporarily([(layer._parameters, key, alias) for key, alias in aliases.items()]):
            self._original("_load_from_state_dict", state_dict, prefix, metadata, *rest)
            for key, parameter in hidden.items():
                loaded = layer._parameters[key]
                assert loaded is not None
                if loaded.data_ptr() != parameter.data_ptr():  # torch has replaced the alias, not copied into it
                    parameter.detach().copy_(loaded.detach())
            if isinstance(layer, nn.RNNBase):
                layer._flat_weights = [hidden.get(key, getattr(layer, key)) for key in layer._flat_weights_names]

    def apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Override ``_apply``, which is behind ``to()``, so that the owner converts the hidden parameters."""

        layers = self._layer.modules() if recurse else [self._layer]
        hidden = (parameter for layer in layers for parameter in hidden_in(layer).values())
        with nullcontext() if self._owner is None else self._owner.converting(hidden, fn):
            # Not every class's _apply takes recurse.
            layer = self._original("_apply", fn) if recurse else self._original("_apply", fn, recurse)
            if isinstance(layer, nn.RNNBase):
                refresh_recurrent_weights(layer)
            return layer

    def replicate(self) -> nn.Module:
        """Override ``_replicate_for_data_parallel``, to drop the overrides, which are bound to the original."""
        if self._owner is not None:
            self._owner.before_copy(self._layer)
        replica = self._original("_replicate_for_data_parallel")
        for name in _METHODS:
            del vars(replica)[name]
        return replica

    def state(self) -> object:
        """Override the layer's ``__getstate__``, to leave the overrides out of copies and pickles."""
        if self._owner is not None:
            self._owner.before_copy(self._layer)
        state = self._original("__getstate__")
        if type(state) is not dict:
            return state
        return {key: value for key, value in state.items() if key not in OVERRIDDEN}

    def __getstate__(self) -> dict[str, nn.Module]:
        # Reached only if the layer's class copies its attributes itself. The copy has no owner and hides nothing.
        return {"layer": self._layer}

    def __setstate__(self, state: dict[str, nn.Module]) -> None:
        self._layer_ref = weakref.ref(state["layer"])
        self._owner = None
