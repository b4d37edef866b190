"""Find, revert and repeat what a run has changed in the layers' plain attributes, and in the dicts among them."""

from itertools import chain
from operator import is_
from typing import NamedTuple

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
        self._attributes = [vars(layer) for layer in layers]
        self._attribute_count = sum(map(len, self._attributes))
        # The attributes that hold a dict, or that are None and so may get one.
        self._possible_dicts = [
            (layer, name)
            for layer in layers
            for name, value in vars(layer).items()
            if name not in _NOT_STATE and (value is None or isinstance(value, dict))
        ]

    def is_outdated(self) -> bool:
        """Whether the layers have gained or lost attributes, among which there may be a dict."""
        return self._attribute_count != sum(map(len, self._attributes))

    def copy(self) -> "AttributeCopies":
        held = [(layer, name) for layer, name in self._possible_dicts if isinstance(vars(layer).get(name), dict)]
        return AttributeCopies(self.layers, held, self._attributes + [vars(layer)[name] for layer, name in held])


class AttributeCopies:
    """Shallow copies of ``dicts``: the ``vars`` of each of the ``layers``, then each dict that is ``held`` there."""

    def __init__(
        self, layers: list[nn.Module], held: list[tuple[nn.Module, str]], dicts: list[dict[str, object]]
    ) -> None:
        self._layers = layers
        self._held = held
        self._dicts = dicts
        self._copies = list(map(dict.copy, dicts))

    def edits_since(self) -> dict[nn.Module, Edits]:
        """Return, by layer, the places that hold another object now than when the copies were made."""
        if _hold_the_same(self._copies, self._dicts):
            return {}
        found: dict[nn.Module, Edits] = {}
        owners = [*((layer, None) for layer in self._layers), *self._held]
        for (layer, dict_name), old, new in zip(owners, self._copies, self._dicts, strict=True):
            if _hold_the_same([old], [new]):
                continue
            for key in old.keys() | new.keys():
                location = Location(key) if dict_name is None else Location(dict_name, key)
                edit = Edit(old.get(key, MISSING), new.get(key, MISSING))
                if edit.before is not edit.after and location.attribute not in _NOT_STATE:
                    found.setdefault(layer, {})[location] = edit
        return found


def _hold_the_same(old: list[dict[str, object]], new: list[dict[str, object]]) -> bool:
    old_values = chain.from_iterable(map(dict.values, old))
    new_values = chain.from_iterable(map(dict.values, new))
    return list(map(len, old)) == list(map(len, new)) and all(map(is_, old_values, new_values))
