"""Hide parameters from whatever lies above a module, while the module itself goes on showing them.

torch lists a tree's parameters by asking each layer's registry for its ``items``, whoever is asking. So the
registry always hides them, and each layer gets its own versions of the few private methods that must see them.
These are attributes of the layer, so its class stays what it was, and its copies are ordinary modules.

Upstream: pytorch/pytorch#49723.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor, nn

from .._stored.names import stored
from .._undo import UndoStack, run_with_undo
from .computed_weights import refresh_recurrent_weights


class HiddenParameter(nn.Parameter):
    """The kind of parameter that is hidden."""


class ParameterOwner(Protocol):
    """The owner of the hidden parameters' memory."""

    def saved(self, parameter: Any) -> Tensor:
        """What a ``state_dict`` is to hold for ``parameter``."""

    def check_assignable(self, layer: nn.Module, state: dict[str, Any], prefix: str) -> None:
        """Refuse a ``state`` that ``assign=True`` cannot load into ``layer`` and those below it."""

    def convert(self, undo: UndoStack, parameters: Iterable[Any], convert: Callable[[Tensor], Tensor]) -> None:
        """Follow ``.to()`` and its kin on a module that has these ``parameters``, until ``undo`` is unwound."""

    def tidy(self, layer: nn.Module) -> None:
        """Get ``layer`` ready to be copied or replicated."""


class _HidingSlots(dict[str, Any]):
    def items(self) -> Any:
        return [(key, None if isinstance(value, HiddenParameter) else value) for key, value in dict.items(self)]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(dict.items(self))


def hide(layer: nn.Module, owner: ParameterOwner, *, has_hidden: bool) -> None:
    if has_hidden and not isinstance(layer._parameters, _HidingSlots):
        layer._parameters = _HidingSlots(layer._parameters)
    overrides = _Overrides(layer, owner)
    vars(layer).update({name: getattr(overrides, method) for name, method in _METHODS.items()})
    if isinstance(layer, nn.RNNBase):  # cuDNN's would move the weights off the vector
        vars(layer)["flatten_parameters"] = _leave_in_place


def reveal(layer: nn.Module) -> None:
    layer._parameters = dict(dict.items(layer._parameters))
    for name in OVERRIDDEN:
        vars(layer).pop(name, None)


def is_hiding(layer: nn.Module) -> bool:
    return isinstance(layer._parameters, _HidingSlots)


def hidden_in(layer: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in dict.items(layer._parameters) if isinstance(value, HiddenParameter)}


def _leave_in_place() -> None:
    pass


def _showing(layer: nn.Module, shown: dict[str, Any]) -> Any:
    """A stand-in to read from, so that no other thread sees the layer change."""
    if not shown:
        return layer
    stand_in = object.__new__(type(layer))
    vars(stand_in).update(vars(layer), _parameters=dict(dict.items(layer._parameters)) | shown)
    return stand_in


@stored("layer methods")
class _Overrides:
    def __init__(self, layer: nn.Module, owner: ParameterOwner | None) -> None:
        self._layer: Callable[[], Any] = weakref.ref(layer)  # or every layer would wait for the collector
        self._owner: Any = owner

    def _own(self, name: str, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer()
        return getattr(type(layer), name)(layer, *args, **kwargs)

    def named_members(self, members: Callable[[nn.Module], Any], *args: Any, **kwargs: Any) -> Any:
        return self._own("_named_members", lambda layer: members(_showing(layer, hidden_in(layer))), *args, **kwargs)

    def save(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        layer = self._layer()
        shown = {key: p if keep_vars else self._owner.saved(p) for key, p in hidden_in(layer).items()}
        type(layer)._save_to_state_dict(_showing(layer, shown), destination, prefix, keep_vars)

    def load(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *report: Any) -> None:
        layer = self._layer()
        hidden = hidden_in(layer)
        if self._owner and metadata.get("assign_to_params_buffers"):
            self._owner.check_assignable(layer, state, prefix)

        def load_into_aliases(undo: UndoStack) -> None:
            aliases = {key: nn.Parameter(parameter.detach(), False) for key, parameter in hidden.items()}
            undo.set([(layer._parameters, key, alias) for key, alias in aliases.items()])
            self._own("_load_from_state_dict", state, prefix, metadata, *report)
            for key, parameter in hidden.items():
                if (loaded := layer._parameters[key]).data_ptr() != parameter.data_ptr():  # it was assigned
                    parameter.detach().copy_(loaded.detach())
            if isinstance(layer, nn.RNNBase):
                layer._flat_weights = [hidden.get(key, getattr(layer, key)) for key in layer._flat_weights_names]

        run_with_undo(load_into_aliases)

    def apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(undo: UndoStack) -> Any:
            if self._owner:
                layers = self._layer().modules() if recurse else [self._layer()]
                self._owner.convert(undo, (p for layer in layers for p in hidden_in(layer).values()), fn)
            layer = self._own("_apply", fn) if recurse else self._own("_apply", fn, recurse)  # not every class takes it
            if isinstance(layer, nn.RNNBase):
                refresh_recurrent_weights(layer)
            return layer

        return run_with_undo(convert)

    def replicate(self) -> Any:
        if self._owner:
            self._owner.tidy(self._layer())
        replica = self._own("_replicate_for_data_parallel")
        for name in _METHODS:
            del vars(replica)[name]
        return replica

    def state(self) -> Any:
        if self._owner:
            self._owner.tidy(self._layer())
        state = self._own("__getstate__")
        return {key: value for key, value in state.items() if key not in OVERRIDDEN} if type(state) is dict else state

    def __getstate__(self) -> dict[str, Any]:
        # Reached only through a class that copies its attributes itself. The copy hides nothing.
        return {"layer": self._layer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._layer, self._owner = weakref.ref(state["layer"]), None


_METHODS = {
    "_named_members": "named_members",
    "_save_to_state_dict": "save",
    "_load_from_state_dict": "load",
    "_apply": "apply",
    "_replicate_for_data_parallel": "replicate",
    "__getstate__": "state",
}
OVERRIDDEN = frozenset([*_METHODS, "flatten_parameters"])
