"""The module that a vector has been put into."""

from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._call.caches import CacheTracker
from .._call.call import Call
from .._call.slots import Slots
from .._layers import weight_norm
from .._slices.split_parameter import SplitParameter, split_of
from .._torch import overrides
from .._torch.computed_weights import refresh_recurrent_weights
from .._torch.modules import census, join, parameter_slots
from .._undo import assign
from .storage import VectorStorage
from .weight import WeightView, attributes


class ModuleIndex:
    """Knows which slots hold which weight, and notices when the module's parts have changed."""

    def __init__(self, storage: VectorStorage, module: nn.Module) -> None:
        self._storage = storage
        self.caches = CacheTracker()
        # By slot path: the name of the weight there.
        self.paths: dict[str, str] = {}
        self._survey(Slots(module))
        assign([(*self.slots.places[path], self.slots.read(path).detach()) for path in self.slots.computed])
        for _, layer in self.slots.recurrent:
            refresh_recurrent_weights(layer)

    def check(self, module: nn.Module) -> None:
        """Take in new layers and buffers. A weight that has been replaced would be overridden by the vector."""
        if module is self.slots.module and census(self._attributes) == self._census:
            return None
        slots, weights = Slots(module), self._storage.weights
        lost = {
            p: name for p, name in self.paths.items() if p not in slots.places or slots.read(p) is not weights[name]
        }
        if not lost:
            return self._survey(slots)
        in_place = [p for p in lost if p in slots.places and slots.places[p][0] is self.slots.places[p][0]]
        # Other tensors stand in only for a while, as in functional_call.
        undone = len(in_place) == len(lost) and not any(type(slots.read(p)) is Tensor for p in lost)
        if undone:
            assign([(*slots.places[path], weights[name]) for path, name in lost.items()])
        raise RuntimeError(
            f"{next(iter(lost.values()))!r} or its layer was replaced after flatten{', and is back now' * undone}. "
            "To change its values, copy into it. Change the architecture before flatten, or between "
            "net.unflatten() and a new fp.flatten(...)."
        )

    def _survey(self, slots: Slots) -> None:
        storage, paths = self._storage, {}
        names = {id(weight): name for name, weight in storage.weights.items()}
        for path, layer in slots.layers.items():
            held = {join(path, key): names[id(p)] for key, p in dict.items(parameter_slots(layer)) if id(p) in names}
            overrides.hide(layer, storage, has_hidden=bool(held))
            weight_norm.unfuse(layer)
            paths.update(held)
        self.slots, self.paths = Slots(slots.module), paths  # hiding makes new registries
        storage.places = {name: [] for name in storage.weights}
        for path, name in paths.items():
            storage.places[name].append(self.slots.places[path])
        storage.slices = [split_of(p) for p in slots.module.parameters() if type(p) is SplitParameter]
        self._registries, self._keys = zip(*(self.slots.places[path] for path in paths), strict=True)
        self.caches.watch(list(slots.layers.values()))
        self._attributes = [vars(layer) for layer in slots.layers.values()]
        self._census = census(self._attributes)

    def keeping_edits(self, call: Call, forward: Callable[[], Any]) -> Any:
        """Run ``forward`` in a ``call`` with the model's own weights, and keep what it does to them."""
        lent: list[Any] = list(map(dict.get, self._registries, self._keys))
        addresses = list(map(Tensor.data_ptr, lent))
        output = forward()
        if not all(map(is_, map(dict.get, self._registries, self._keys), lent)):
            slots = zip(self.paths, self._registries, self._keys, lent, strict=True)
            path = next(path for path, registry, key, tensor in slots if registry.get(key) is not tensor)
            raise RuntimeError(
                f"the model's forward pass replaced {path!r}, which is part of net.flat_param. Assign to its .data, "
                "or keep the new value in a variable."
            )
        storage = self._storage
        copied = storage.specs.copied(storage.vector)
        if copied or any(map(vars, lent)) or list(map(Tensor.data_ptr, lent)) != addresses:
            for name, tensor, address in zip(self.paths.values(), lent, addresses, strict=True):
                if tensor is call.weights[name]:
                    _keep(storage, name, tensor, tensor.data_ptr() != address, name in copied)
            storage.sync(invalidate=False)
        return output


def _keep(storage: VectorStorage, name: str, tensor: Tensor, assigned: bool, copied: bool) -> None:
    for key, value in attributes(tensor).items():
        setattr(storage.weights[name], key, value)
    if assigned:
        storage.assign(name, tensor.data)
    elif copied:  # a write through .data leaves no trace, and only the entries that it changed may lose precision
        stored = storage.current(name).data
        torch.where(stored.to(tensor.dtype) == tensor.data, stored, tensor.data, out=stored)


def lend_attributes(storage: VectorStorage, weights: dict[str, Tensor]) -> None:
    """Give the tensors of a call what the user has set on the weights that they stand for."""
    for name, own in storage.attributes.items():
        if is_dynamo_compiling():  # it follows attributes only on the result of an operation of its own
            weights[name] = weights[name].view_as(weights[name])
        for key, value in own.items():
            setattr(weights[name], key, value)


def hand_back(storage: VectorStorage, module: nn.Module) -> None:
    """Leave no trace in ``module``, however far the taking over has got. Safe to repeat."""
    storage.release()
    for layer in module.modules():
        if not any(isinstance(p, WeightView) for p in parameter_slots(layer).values()):  # another model's
            overrides.reveal(layer)
            weight_norm.fuse(layer)
