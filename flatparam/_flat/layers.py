"""Where a flat model's weights are in the wrapped module, and how they are hidden there.

``net.parameters()`` must list the vector alone, for optimizers, DDP and DataParallel. So each layer's dict of
parameters hides the weights from the modules above it. The layer's own ``parameters()``, ``state_dict()`` and ``to()``
must still see them, so it overrides the few private methods behind those. The overrides are instance attributes: the
layer keeps its class, and its copies are ordinary modules.

Upstream: pytorch/pytorch#49723.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from operator import contains, is_
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._call.caches import CacheTracker, revert_supplied_caches
from .._call.call import Call
from .._call.slots import Slots
from .._changes import assign, temporarily
from .._ops.ruled import ATTACHMENTS
from .._ops.weight_norm import unfuse_weight_norm
from .._selection.layout import aliases
from .._split.layer_hooks import Conversion, sliced_weights_of
from .._split.sliced_weight import SlicedParameter, leaf_keys_of, sliced_weight_of
from .._torch.copying import Addition, watch_custom_copies
from .._torch.modules import (
    OVERRIDDEN,
    HidingSlots,
    ParameterSlots,
    hidden_in,
    is_hiding,
    join,
    refresh_recurrent_weights,
    split_path,
    structure_fingerprint,
)
from .._torch.wrapper import ModuleWrapper
from .vector import Vector, name_and_vector, user_attributes

T = TypeVar("T")

_OVERRIDES = "_flatparam_overrides"  # the attribute in which a module keeps its ``_Listing``


class Layers:
    """Knows which slots of ``module`` hold which weight of ``vector``, and notices changes to the module."""

    def __init__(self, vector: Vector, module: nn.Module) -> None:
        self._vector = vector
        self.caches = CacheTracker()
        # The name of the weight in each slot, by the slot's path. A tied weight has several paths.
        slots = Slots(module)
        self.paths = {path: name for path, name in aliases(vector.layout).items() if path in slots.places}
        self.index(module)

    def index(self, module: nn.Module) -> None:
        """Look at ``module`` afresh, after the vector has taken its weights over or handed them back."""
        self._rebuild(Slots(module))
        # Weights that were computed before still have graphs that lead to the layers' earlier parameters.
        assign([(*self.slots.places[path], self.slots.read(path).detach()) for path in self.slots.computed])
        for _, layer in self.slots.recurrent:
            refresh_recurrent_weights(layer)

    def check(self, module: nn.Module) -> None:
        """Index new layers and buffers. Raise if a weight has been replaced, because the vector would override it."""
        if module is self.slots.module and structure_fingerprint(self._layer_vars) == self._fingerprint:
            return
        slots = Slots(module)
        if replaced := {path: name for path, name in self.paths.items() if self._is_replaced(slots, path)}:
            self._refuse_replaced(slots, replaced)
        self._rebuild(slots)

    def _is_replaced(self, slots: Slots, path: str) -> bool:
        if path not in slots.places:
            return True
        if self._vector.weights:
            return slots.read(path) is not self._vector.weights[self.paths[path]]
        # During a split, the module has its weights back, and may get new Parameters as any other does.
        layer_path, _ = split_path(path)
        return slots.layers[layer_path] is not self.slots.layers[layer_path]

    def has_rules(self) -> bool:
        """Return whether any layer has a backward rule. Every forward pass comes here, so the loop runs in C."""
        return any(map(contains, self._layer_vars, repeat(ATTACHMENTS)))

    def _refuse_replaced(self, slots: Slots, replaced: Mapping[str, str]) -> NoReturn:
        """Raise for the ``replaced`` weights, after putting them back if that can be done for all of them."""
        can_restore = all(self._can_restore(slots, path) for path in replaced)
        if can_restore:
            assign([(*slots.places[path], self._vector.weights[name]) for path, name in replaced.items()])
        first_name = next(iter(replaced.values()))
        raise RuntimeError(
            f"{first_name!r} or its layer was replaced after flatten{', and is back now' if can_restore else ''}. "
            "To change its values, copy into it. Change the architecture before flatten, or between "
            "net.unflatten() and a new fp.flatten(...)."
        )

    def _can_restore(self, slots: Slots, path: str) -> bool:
        """Return whether the slot at ``path`` is still in the same layer, and its weight was replaced for good."""
        if path not in slots.places or not self._vector.weights:
            return False
        new_dict, _ = slots.places[path]
        old_dict, _ = self.slots.places[path]
        # A plain tensor is there only for a while, as in functional_call, which puts the weight back itself.
        return new_dict is old_dict and type(slots.read(path)) is not Tensor

    def _rebuild(self, slots: Slots) -> None:
        if self._vector.weights:
            slots = self._hide_weights(slots)
        self.slots = slots
        for layer in slots.layers.values():
            unfuse_weight_norm(layer)
        # During a split: the slots of the sliced weights' leaves, and then those of all tensors that may train.
        self.leaf_paths = [
            join(layer_path, leaf_key)
            for layer_path, key in map(split_path, self.paths)
            for leaf_key in leaf_keys_of(slots.layers[layer_path], key)
        ]
        self.unsliced_paths = [path for path in self.paths if type(slots.read(path)) is not SlicedParameter]
        self.unsliced_paths += self.leaf_paths
        # The weights' slots as two parallel tuples, so that each call can read them with map.
        self._slot_dicts, self._slot_keys = zip(*(slots.places[path] for path in self.paths), strict=True)
        self.caches.watch(list(slots.layers.values()))
        self._layer_vars = [vars(layer) for layer in slots.layers.values()]
        self._fingerprint = structure_fingerprint(self._layer_vars)

    def _hide_weights(self, slots: Slots) -> Slots:
        """Give every layer its overrides, and record where the weights are. Return the slots as they are then."""
        vector = self._vector
        names_by_id = {id(weight): name for name, weight in vector.weights.items()}
        paths: dict[str, str] = {}
        for path, layer in slots.layers.items():
            parameters = dict.items(layer._parameters)  # the layer's own items() hides the weights
            held = {join(path, key): names_by_id[id(p)] for key, p in parameters if id(p) in names_by_id}
            if held and not is_hiding(layer):
                layer._parameters = HidingSlots(layer._parameters)
            _Overrides(layer, vector).install()
            paths.update(held)
        slots = Slots(slots.module)
        self.paths = paths
        vector.places = {name: [] for name in vector.weights}
        for path, name in paths.items():
            vector.places[name].append(cast(tuple[ParameterSlots, str], slots.places[path]))
        vector.sliced_weights = [sliced_weight_of(p) for p in slots.module.parameters() if type(p) is SlicedParameter]
        return slots

    def read_slots(self) -> list[Tensor]:
        """Return what the weights' slots hold now, in the order of ``paths``."""
        return cast(list[Tensor], list(map(dict.get, self._slot_dicts, self._slot_keys)))

    def keeping_edits(self, call: Call, forward: Callable[[], T]) -> T:
        """Return ``forward()``, which runs in a ``call`` with the model's own weights, and keep its edits to them.

        A layer may assign ``self.weight.data`` or set an attribute on it. In a call, those go to a temporary tensor.
        """
        tensors = self.read_slots()
        addresses = list(map(Tensor.data_ptr, tensors))
        output = forward()
        self._check_not_replaced(tensors)

        vector = self._vector
        copied = vector.specs.names_to_copy(vector.parameter)
        if copied or any(map(vars, tensors)) or list(map(Tensor.data_ptr, tensors)) != addresses:
            for name, tensor, address in zip(self.paths.values(), tensors, addresses, strict=True):
                if tensor is call.weights[name]:
                    _write_back(vector, name, tensor, assigned=tensor.data_ptr() != address, copied=name in copied)
            vector.sync(invalidate=False)
        return output

    def _check_not_replaced(self, before: list[Tensor]) -> None:
        after = self.read_slots()
        if not all(map(is_, before, after)):
            path = next(path for path, old, new in zip(self.paths, before, after, strict=True) if old is not new)
            raise RuntimeError(
                f"the model's forward pass replaced {path!r}, which is part of net.flat_param. Assign to its .data, "
                "or keep the new value in a variable."
            )


def _write_back(vector: Vector, name: str, tensor: Tensor, *, assigned: bool, copied: bool) -> None:
    """Give the weight ``name`` the attributes and the values of ``tensor``, which a call has used in its place."""
    for key, value in user_attributes(tensor).items():
        setattr(vector.weights[name], key, value)
    if assigned:
        vector.assign(name, tensor.data)
    elif copied:
        # A write through .data advances no version counter, so the values are compared. The copy may be narrower, and
        # the entries that have not changed must keep their precision.
        stored = vector.current(name).data
        torch.where(stored.to(tensor.dtype) == tensor.data, stored, tensor.data, out=stored)


def copy_user_attributes(vector: Vector, weights: dict[str, Tensor]) -> None:
    """Copy the attributes that the user has set on the layers' weights to the ``weights`` of a call."""
    for name, attributes in vector.attributes.items():
        if is_dynamo_compiling():  # it tracks attributes only on a tensor that a traced operation has made
            weights[name] = weights[name].view_as(weights[name])
        for key, value in attributes.items():
            setattr(weights[name], key, value)


def show_weights(module: nn.Module) -> None:
    """Take the overrides from the layers of ``module`` whose weights are ordinary again. This is safe to repeat."""
    for layer in module.modules():
        if not hidden_in(layer):  # if it has any, it belongs to another flat model
            if is_hiding(layer):
                layer._parameters = dict(dict.items(layer._parameters))
            for name in OVERRIDDEN:
                vars(layer).pop(name, None)
            if sliced_weights_of(layer):
                vars(layer)["_apply"] = Conversion(layer)
            watch_custom_copies(layer)


def show_weights_to_new_parent(parent: nn.Module, child: nn.Module) -> None:
    """Have a module that takes a flat model's layer, such as ``model[:2]``, list that layer's weights."""
    is_wrapper = isinstance(parent, ModuleWrapper)  # which lists the vector in their place
    if _OVERRIDES in vars(child) and _OVERRIDES not in vars(parent) and not is_wrapper:
        _Listing(parent).install()


class _Listing(Addition):
    """The methods of ``nn.Module`` that a module overrides so that its ``parameters()`` has the hidden ones."""

    def _methods(self) -> dict[str, object]:
        return {
            "_named_members": self.named_members,
            "_replicate_for_data_parallel": self.replicate,
            "__getstate__": self.state,
        }

    def install(self) -> None:
        layer = self.layer()
        # Llama slices its list of layers in forward, and torch 2.11 cannot compile a write to that list's vars().
        for name, value in (self._methods() | {_OVERRIDES: self}).items():
            object.__setattr__(layer, name, value)
        watch_custom_copies(layer)

    def _original(self, name: str, *args: object, **kwargs: object) -> Any:
        """Call the method ``name`` of the layer's class."""
        layer = self.layer()
        return getattr(type(layer), name)(layer, *args, **kwargs)

    def named_members(
        self, members: Callable[[nn.Module], Iterable[tuple[str, Tensor | None]]], *args: object, **kwargs: object
    ) -> Iterator[tuple[str, Tensor]]:
        """Have ``parameters()`` on this module include the hidden ones, unless it lists their vector."""
        wrapped = self._wrapped_layers()

        def all_members(layer: nn.Module) -> Iterable[tuple[str, Tensor | None]]:
            return members(layer if layer in wrapped else _with_visible(layer, hidden_in(layer)))

        return self._original("_named_members", all_members, *args, **kwargs)

    def _wrapped_layers(self) -> set[nn.Module]:
        """Return the layers of the flat models below this module."""
        nets = [each for each in self.layer().modules() if isinstance(each, ModuleWrapper)]
        return {layer for net in nets for layer in net.modules()}

    def replicate(self) -> nn.Module:
        """Give a DataParallel replica none of these methods, which are bound to the original."""
        revert_supplied_caches(self.layer())
        replica = self._original("_replicate_for_data_parallel")
        for name in self._methods():
            del vars(replica)[name]
        return replica

    def state(self) -> object:
        """Leave these methods out of copies and pickles, and also what calls with other vectors have cached."""
        revert_supplied_caches(self.layer())
        state = self._original("__getstate__")
        if type(state) is not dict:
            return state
        return {key: value for key, value in state.items() if key not in OVERRIDDEN}


class _Overrides(_Listing):
    """The methods with which one layer of a flat model overrides those of ``nn.Module``."""

    def __init__(self, layer: nn.Module, vector: Vector) -> None:
        super().__init__(layer)
        self._vector = vector

    def _methods(self) -> dict[str, object]:
        own = {"_save_to_state_dict": self.save, "_load_from_state_dict": self.load, "_apply": self.apply}
        return super()._methods() | own

    def install(self) -> None:
        super().install()
        if isinstance(self.layer(), nn.RNNBase):
            vars(self.layer())["flatten_parameters"] = self.leave_in_place

    def _wrapped_layers(self) -> set[nn.Module]:
        return set()  # flatten refuses a flat model within another

    def save(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        """Have ``state_dict()`` include the hidden parameters."""
        layer = self.layer()
        entries: dict[str, Tensor] = {}
        for key, weight in hidden_in(layer).items():
            name, vector = name_and_vector(weight)
            entries[key] = weight if keep_vars else vector.for_state_dict(name)
        type(layer)._save_to_state_dict(_with_visible(layer, entries), destination, prefix, keep_vars)

    def load(self, state_dict: dict[str, object], prefix: str, metadata: dict[str, object], *rest: object) -> None:
        """Have ``load_state_dict()`` copy into the hidden parameters, even with ``assign=True``."""
        layer = self.layer()
        hidden = hidden_in(layer)
        if metadata.get("assign_to_params_buffers"):
            _check_assignable(layer, state_dict, prefix)
        # torch loads only what it can see, so ordinary parameters on the same memory take the slots meanwhile.
        aliases = {key: nn.Parameter(weight.detach(), requires_grad=False) for key, weight in hidden.items()}
        with temporarily([(layer._parameters, key, alias) for key, alias in aliases.items()]):
            self._original("_load_from_state_dict", state_dict, prefix, metadata, *rest)
            for key, weight in hidden.items():
                loaded = layer._parameters[key]
                if loaded.data_ptr() != weight.data_ptr():  # torch has replaced the alias, and not copied into it
                    weight.detach().copy_(loaded.detach())
        if isinstance(layer, nn.RNNBase):
            refresh_recurrent_weights(layer)

    def apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Have ``to()`` convert the hidden parameters, of this layer and those below it at once."""
        layer, vector = self.layer(), self._vector
        if not vector.is_converting:
            layers = layer.modules() if recurse else [layer]
            names = {name_and_vector(weight)[0] for each in layers for weight in hidden_in(each).values()}
            if names:
                vector.convert(names, fn)
        convert_the_rest = Conversion(layer) if sliced_weights_of(layer) else partial(self._original, "_apply")
        with temporarily([(vars(vector), "is_converting", True)]):
            converted = convert_the_rest(fn) if recurse else convert_the_rest(fn, recurse)  # not every class takes it
        if isinstance(layer, nn.RNNBase):
            refresh_recurrent_weights(layer)
        return converted

    def leave_in_place(self) -> None:
        """Replace ``RNNBase.flatten_parameters``, which under cuDNN would move the weights out of the vector."""


def _with_visible(layer: nn.Module, parameters: Mapping[str, Tensor]) -> nn.Module:
    """Return a shallow copy of ``layer`` that lists ``parameters``. Changing the layer would affect other threads."""
    if not parameters:
        return layer
    visible = object.__new__(type(layer))
    vars(visible).update(vars(layer), _parameters=dict(dict.items(layer._parameters)) | dict(parameters))
    return visible


def _check_assignable(layer: nn.Module, state_dict: Mapping[str, object], prefix: str) -> None:
    """Raise if ``assign=True`` cannot load ``state_dict`` into ``layer`` and its descendants."""
    for path, submodule in layer.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        for key, weight in hidden_in(submodule).items():
            label = join(path, key)
            loaded = state_dict.get(label)
            name, vector = name_and_vector(weight)
            dtype = vector.specs.by_name[name].dtype
            if isinstance(loaded, Tensor) and (loaded.dtype != dtype or loaded.device != weight.device):
                raise RuntimeError(
                    f"assign=True cannot make {label!r} {loaded.dtype} on {loaded.device}, because it is part of a "
                    f"vector of {dtype} on {weight.device}. Load before flatten, or first call net.to(...) or "
                    "net.to_empty(device=...)."
                )
