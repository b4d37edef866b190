"""Where a flat model's weights are in the wrapped module, and how changes to that module are noticed.

How ``state_dict``, ``load_state_dict``, ``to`` and copying reach the vector when they are called on a layer.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from operator import contains, is_
from typing import NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._backward.attachments import ATTACHMENTS
from .._call.caches import CacheTracker, revert_supplied_caches
from .._call.call import Call
from .._call.slots import Slots
from .._changes import assign, temporarily
from .._ops.weight_norm import fuse_weight_norm, unfuse_weight_norm
from .._split.sliced_weight import SlicedParameter, SlicedWeight, sliced_weight_of
from .._torch.modules import ParameterSlots, join, refresh_recurrent_weights, structure_fingerprint
from .._torch.overrides import HiddenParameter, hidden_in, install_overrides, remove_overrides
from .vector import Vector
from .weight_view import WeightView, name_and_storage, user_attributes

T = TypeVar("T")


class ModuleIndex:
    """Knows which slots of ``module`` hold which weight, and installs the overrides that hide the weights there."""

    def __init__(self, storage: Vector, module: nn.Module) -> None:
        self._storage = storage
        self._owner = VectorParameterOwner(storage)
        self.caches = CacheTracker()
        # The name of the weight in each slot, by the slot's path. A tied weight has several paths.
        self.paths: dict[str, str] = {}
        self._rebuild(Slots(module))
        # Weights that were computed before flatten still have graphs that lead to the layers' parameters.
        assign([(*self.slots.places[path], self.slots.read(path).detach()) for path in self.slots.computed])
        for _, layer in self.slots.recurrent:
            refresh_recurrent_weights(layer)

    def check(self, module: nn.Module) -> None:
        """Index new layers and buffers. Raise if a weight has been replaced, because the vector would override it."""
        if module is self.slots.module and structure_fingerprint(self._layer_vars) == self._fingerprint:
            return
        slots = Slots(module)
        replaced = {
            path: name
            for path, name in self.paths.items()
            if path not in slots.places or slots.read(path) is not self._storage.weights[name]
        }
        if replaced:
            self._refuse_replaced(slots, replaced)
        self._rebuild(slots)

    def has_rules(self) -> bool:
        """Return whether any layer has a call hook. Every forward pass comes here, so the loop runs in C."""
        return any(map(contains, self._layer_vars, repeat(ATTACHMENTS)))

    def _refuse_replaced(self, slots: Slots, replaced: Mapping[str, str]) -> NoReturn:
        """Raise for the ``replaced`` weights, after putting them back if that can be done for all of them."""
        can_restore = all(self._can_restore(slots, path) for path in replaced)
        if can_restore:
            assign([(*slots.places[path], self._storage.weights[name]) for path, name in replaced.items()])
        first_name = next(iter(replaced.values()))
        raise RuntimeError(
            f"{first_name!r} or its layer was replaced after flatten{', and is back now' if can_restore else ''}. "
            "To change its values, copy into it. Change the architecture before flatten, or between "
            "net.unflatten() and a new fp.flatten(...)."
        )

    def _can_restore(self, slots: Slots, path: str) -> bool:
        """Return whether the slot at ``path`` is still in the same layer, and its weight was replaced for good."""
        if path not in slots.places:
            return False
        new_dict, _ = slots.places[path]
        old_dict, _ = self.slots.places[path]
        # A plain tensor is there only for a while, as in functional_call, which puts the weight back itself.
        return new_dict is old_dict and type(slots.read(path)) is not Tensor

    def _rebuild(self, slots: Slots) -> None:
        """Prepare every layer in ``slots``, and record where the weights are."""
        storage = self._storage
        names_by_id = {id(weight): name for name, weight in storage.weights.items()}
        paths: dict[str, str] = {}
        for path, layer in slots.layers.items():
            parameters = dict.items(layer._parameters)  # the layer's own items() hides the weights
            held = {join(path, key): names_by_id[id(p)] for key, p in parameters if id(p) in names_by_id}
            install_overrides(layer, self._owner, has_hidden=bool(held))
            unfuse_weight_norm(layer)
            paths.update(held)
        self.slots = Slots(slots.module)  # the overrides have replaced some parameter dicts
        self.paths = paths

        storage.places = {name: [] for name in storage.weights}
        for path, name in paths.items():
            storage.places[name].append(cast(tuple[ParameterSlots, str], self.slots.places[path]))
        splits = [sliced_weight_of(p) for p in slots.module.parameters() if type(p) is SlicedParameter]
        storage.sliced_weights = cast(list[SlicedWeight], splits)
        # The weights' slots as two parallel tuples, so that each call can read them with map.
        self._slot_dicts, self._slot_keys = zip(*(self.slots.places[path] for path in paths), strict=True)
        self.caches.watch(list(slots.layers.values()))
        self._layer_vars = [vars(layer) for layer in slots.layers.values()]
        self._fingerprint = structure_fingerprint(self._layer_vars)

    def _read_slots(self) -> list[Tensor]:
        """Return what the weights' slots hold now, in the order of ``paths``."""
        return cast(list[Tensor], list(map(dict.get, self._slot_dicts, self._slot_keys)))

    def keeping_edits(self, call: Call, forward: Callable[[], T]) -> T:
        """Return ``forward()``, which runs in a ``call`` with the model's own weights, and keep its edits to them.

        A layer may assign ``self.weight.data`` or set an attribute on it. In a call, those go to a temporary tensor.
        """
        tensors = self._read_slots()
        addresses = list(map(Tensor.data_ptr, tensors))
        output = forward()
        self._check_not_replaced(tensors)

        storage = self._storage
        copied = storage.specs.names_to_copy(storage.vector)
        if copied or any(map(vars, tensors)) or list(map(Tensor.data_ptr, tensors)) != addresses:
            for name, tensor, address in zip(self.paths.values(), tensors, addresses, strict=True):
                if tensor is call.weights[name]:
                    _write_back(storage, name, tensor, assigned=tensor.data_ptr() != address, copied=name in copied)
            storage.sync(invalidate=False)
        return output

    def _check_not_replaced(self, before: list[Tensor]) -> None:
        after = self._read_slots()
        if not all(map(is_, before, after)):
            path = next(path for path, old, new in zip(self.paths, before, after, strict=True) if old is not new)
            raise RuntimeError(
                f"the model's forward pass replaced {path!r}, which is part of net.flat_param. Assign to its .data, "
                "or keep the new value in a variable."
            )


def _write_back(storage: Vector, name: str, tensor: Tensor, *, assigned: bool, copied: bool) -> None:
    """Give the weight ``name`` the attributes and the values of ``tensor``, which a call has used in its place."""
    for key, value in user_attributes(tensor).items():
        setattr(storage.weights[name], key, value)
    if assigned:
        storage.assign(name, tensor.data)
    elif copied:
        # A write through .data advances no version counter, so the values are compared. The copy may be narrower, and
        # the entries that have not changed must keep their precision.
        stored = storage.current(name).data
        torch.where(stored.to(tensor.dtype) == tensor.data, stored, tensor.data, out=stored)


def copy_user_attributes(storage: Vector, weights: dict[str, Tensor]) -> None:
    """Copy the attributes that the user has set on the layers' weights to the ``weights`` of a call."""
    for name, attributes in storage.attributes.items():
        if is_dynamo_compiling():  # it tracks attributes only on a tensor that a traced operation has made
            weights[name] = weights[name].view_as(weights[name])
        for key, value in attributes.items():
            setattr(weights[name], key, value)


def restore_plain_module(storage: Vector, module: nn.Module) -> None:
    """Make ``module`` an ordinary one again, even if it was only partly flattened. Safe to repeat."""
    storage.release()
    for layer in module.modules():
        belongs_to_another_model = any(isinstance(p, WeightView) for p in layer._parameters.values())
        if not belongs_to_another_model:
            remove_overrides(layer)
            fuse_weight_norm(layer)


class VectorParameterOwner:
    """The ``ParameterOwner`` of a flat model's layers. That protocol documents the methods."""

    def __init__(self, storage: Vector) -> None:
        self._storage = storage
        self._converting = False

    def state_dict_entry(self, parameter: HiddenParameter) -> Tensor:
        name, storage = name_and_storage(parameter)
        return storage.for_state_dict(name)

    def check_assignable(self, layer: nn.Module, state_dict: Mapping[str, object], prefix: str) -> None:
        for path, submodule in layer.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
            for key, weight in hidden_in(submodule).items():
                label = join(path, key)
                loaded = state_dict.get(label)
                name, _ = name_and_storage(weight)
                dtype = self._storage.specs.by_name[name].dtype
                if isinstance(loaded, Tensor) and (loaded.dtype != dtype or loaded.device != weight.device):
                    raise RuntimeError(
                        f"assign=True cannot make {label!r} {loaded.dtype} on {loaded.device}, because it is part of a "
                        f"vector of {dtype} on {weight.device}. Load before flatten, or first call net.to(...) or "
                        "net.to_empty(device=...)."
                    )

    def converting(
        self, parameters: Iterable[HiddenParameter], fn: Callable[[Tensor], Tensor]
    ) -> AbstractContextManager[None]:
        # Within the context, _apply is recursing into layers whose weights have been converted already.
        names = set() if self._converting else {name for name, _ in map(name_and_storage, parameters)}
        if not names:
            return nullcontext()
        self._storage.convert(names, fn)
        return temporarily([(vars(self), "_converting", True)])

    def before_copy(self, layer: nn.Module) -> None:
        revert_supplied_caches(layer)  # what calls with other vectors have cached on it
