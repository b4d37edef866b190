"""Find, revert and repeat what a run has changed in the layers' plain attributes, and in the dicts among them."""

from collections.abc import Callable
from functools import partial
from itertools import compress, repeat
from operator import contains, is_
from typing import Any, NamedTuple

from torch import nn

from .._torch.modules import INTERNALS, OVERRIDDEN

MISSING = object()  # the value of an attribute or an entry that does not exist


# torch's own attributes of a module, and the methods that flatparam overrides on it.
_NOT_STATE = INTERNALS | OVERRIDDEN


class Location(NamedTuple):
    """A layer's ``attribute`` or, if there is a ``key``, that entry of the dict which the attribute holds."""

    attribute: str
    key: object = MISSING

    def read(self, layer: nn.Module) -> object:
        container, key = self._resolve(layer)
        return container.get(key, MISSING)

    def write(self, layer: nn.Module, value: object) -> None:
        container, key = self._resolve(layer)
        if value is MISSING:
            container.pop(key, None)
        else:
            container[key] = value

    def _resolve(self, layer: nn.Module) -> tuple[dict[object, object], object]:
        if self.key is MISSING:
            return vars(layer), self.attribute  # type: ignore[return-value]
        container = vars(layer).get(self.attribute)
        return container if isinstance(container, dict) else {}, self.key


class Edit(NamedTuple):
    before: object
    after: object


Edits = dict[Location, Edit]


def apply_edits(layer: nn.Module, edits: Edits) -> None:
    """Make each edit, unless something else has been stored in its location since."""
    for location, edit in edits.items():
        if location.read(layer) is edit.before:
            location.write(layer, edit.after)


def revert_edits(layer: nn.Module, edits: Edits) -> None:
    apply_edits(layer, {location: Edit(edit.after, edit.before) for location, edit in edits.items()})


class AttributeIndex:
    """Knows where ``layers`` can keep state. Every call copies that state, so copying is kept to a few loops in C."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers
        self._layer_vars = [vars(layer) for layer in layers]
        self._index()

    def _index(self) -> None:
        self._lengths = list(map(len, self._layer_vars))
        # Most of a layer's attributes are torch's own, and are left out.
        self._places = [(layer, name) for layer in self.layers for name in vars(layer) if name not in _NOT_STATE]
        self._dicts = [vars(layer) for layer, _ in self._places]
        self._names = [name for _, name in self._places]

    def update(self) -> bool:
        """Learn of the attributes that the layers have gained or lost, and return whether there are any."""
        if list(map(len, self._layer_vars)) == self._lengths and all(map(contains, self._dicts, self._names)):
            return False
        self._index()
        return True

    def copy(self) -> "AttributeCopies":
        """Return a copy of the indexed attributes. Call ``update`` first, or new ones are missed."""
        return AttributeCopies(self.layers, self._places, partial(_read, self._layer_vars, self._dicts, self._names))


_Contents = tuple[list[int], list[Any]]  # the number of each layer's attributes, and the values of the indexed ones


def _read(layer_vars: list[dict[str, object]], dicts: list[dict[str, object]], names: list[str]) -> _Contents:
    return list(map(len, layer_vars)), list(map(dict.get, dicts, names, repeat(MISSING)))


class AttributeCopies:
    """What ``read`` gives now for the ``places`` of ``layers``, and a shallow copy of each dict among that."""

    def __init__(
        self, layers: list[nn.Module], places: list[tuple[nn.Module, str]], read: Callable[[], _Contents]
    ) -> None:
        self._layers = layers
        self._places = places
        self._read = read
        self._lengths, self._values = read()
        pairs = compress(zip(places, self._values, strict=True), map(isinstance, self._values, repeat(dict)))
        self._dict_copies = [(place, held, dict.copy(held)) for place, held in pairs]

    def edits_since(self) -> dict[nn.Module, Edits]:
        """Return, by layer, the places that hold another object now than when the copies were made."""
        found: dict[nn.Module, Edits] = {}
        lengths, values = self._read()
        if lengths != self._lengths or not all(map(is_, values, self._values)):
            before: dict[nn.Module, dict[str, object]] = {layer: {} for layer in self._layers}
            for (layer, name), value in zip(self._places, self._values, strict=True):
                before[layer][name] = value
            for layer, old in before.items():
                if edits := {Location(key): edit for key, edit in _edits(old, vars(layer)) if key not in _NOT_STATE}:
                    found[layer] = edits
        for (layer, name), held, old in self._dict_copies:
            for key, edit in _edits(old, held):
                found.setdefault(layer, {})[Location(name, key)] = edit
        return found


def _edits(old: dict[Any, object], new: dict[Any, object]) -> list[tuple[Any, Edit]]:
    if list(old) == list(new) and all(map(is_, dict.values(old), dict.values(new))):
        return []
    pairs = [(key, Edit(old.get(key, MISSING), new.get(key, MISSING))) for key in old.keys() | new.keys()]
    return [(key, edit) for key, edit in pairs if edit.before is not edit.after]
