"""Find, revert and repeat what a run has changed in the layers' plain attributes, and in the dicts among them.

Keep what one run caches in a layer's plain attributes away from a run with other weights.

A layer may keep a tensor that it computed from its weights, or a number that describes one of its buffers. Programs
also read what a call has left there, such as an auxiliary loss. So all of it stays until the module runs again.
Before a run with other weights, a layer's edits are reverted if:

- the run stored a tensor on that layer where there was none, and it may come from the weights, or
- the run changed its copy of one of that layer's buffers.

A tensor may come from the weights if it has a gradient. If the run recorded no gradients, any tensor may, unless the
run drew random numbers: those must not be drawn again. A tensor in an attribute with "cache" in its name always
may. That is a guess, so there is a warning where it proves doubtful.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._changes import Assignment, Attributes
from .._errors import warn
from .._torch.copying import Addition
from .._torch.modules import INTERNALS, OVERRIDDEN
from .._torch.settings import RandomState
from .._torch.transforms import under_transform, version
from .._torch.trees import tensors_in
from .call import Call, running_calls

MISSING = object()  # the value of an attribute or an entry that does not exist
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
    """Knows where ``layers`` can keep state. Every call takes a snapshot, so that is kept to a few loops in C."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.layers = layers
        self._attributes = [vars(layer) for layer in layers]
        self._attribute_count = sum(map(len, self._attributes))
        self._possible_dicts = [
            (layer, name)
            for layer in layers
            for name, value in vars(layer).items()
            if name not in _NOT_STATE and (value is None or isinstance(value, dict))
        ]

    def is_outdated(self) -> bool:
        return self._attribute_count != sum(map(len, self._attributes))

    def snapshot(self) -> "AttributeCopies":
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


class _Run(NamedTuple):
    """What was noted when a run began."""

    call: Call
    records_gradients: bool  # grad mode is on, and the vector requires grad
    snapshot: AttributeCopies
    random_state: RandomState | None
    hidden: dict[nn.Module, Edits]  # what the model's own weights had cached, and this run does not see


class CacheTracker:
    """Tracks the caches of one module. ``watch`` must be told of its layers."""

    def __init__(self) -> None:
        self._own_caches: dict[nn.Module, Edits] = {}  # filled by runs with the model's own weights
        self._supplied_caches: dict[nn.Module, _SuppliedCache] = {}  # filled by runs with a supplied vector
        self._last_vector: weakref.ref[Tensor] | None = None
        self._last_settings = 0, False, False
        # The last value of each attribute that was taken for a cache by its name alone.
        self._guessed: dict[tuple[nn.Module, Location], Tensor] = {}
        self._warnings: list[str] = []
        self.watch([])

    def watch(self, layers: list[nn.Module]) -> None:
        self._attributes = AttributeIndex(layers)
        self.named_caches = list(named_caches(layers))

    @contextmanager
    def tracking(self, call: Call, own_vector: Tensor) -> Iterator[None]:
        """A context for ``call``. It clears the caches that the call must not see, and notes the ones that it fills."""
        if self._supplied_caches:
            # Under the same weights nothing is stale, and a layer may be carrying its state from call to call.
            same = self._is_last_vector(call.vector)
            self.revert_supplied(
                [layer for layer, cache in self._supplied_caches.items() if not (same and cache.reusable)]
            )
        if self._attributes.is_outdated():
            self.watch(self._attributes.layers)
        hidden = {}
        if call.vector is not None:
            self._last_vector = weakref.ref(call.vector)
            self._last_settings = _settings(call.vector)
            hidden = self._caches_of_own_weights()
        vector = own_vector if call.vector is None else call.vector
        records_gradients = torch.is_grad_enabled() and vector.requires_grad
        random_state = RandomState(vector.device) if self._guessed or not records_gradients else None
        with ExitStack() as stack:
            stack.callback(self.issue_warnings)
            for layer, edits in hidden.items():
                stack.callback(apply_edits, layer, edits)
                revert_edits(layer, edits)
            stack.callback(
                self._finish, _Run(call, records_gradients, self._attributes.snapshot(), random_state, hidden)
            )
            yield

    def revert_supplied(self, layers: Iterable[nn.Module] | None = None) -> None:
        """Revert what runs with a supplied vector have cached, on ``layers`` or on all."""
        for layer in list(self._supplied_caches if layers is None else layers):
            if layer in self._supplied_caches:
                self._supplied_caches[layer].revert(layer)
                del self._supplied_caches[layer]

    def issue_warnings(self) -> None:
        """Warn of doubtful guesses. ``track`` cannot: a warning may be an exception, and would stop the unwinding."""
        while self._warnings:
            warn(self._warnings.pop(), RuntimeWarning)

    def _is_last_vector(self, vector: Tensor | None) -> bool:
        if vector is None or self._last_vector is None or self._last_vector() is not vector:
            return False
        return self._last_settings == _settings(vector)

    def _caches_of_own_weights(self) -> dict[nn.Module, Edits]:
        for layer, edits in list(self._own_caches.items()):  # forget those that have been cleared since
            self._own_caches[layer] = {at: edit for at, edit in edits.items() if at.read(layer) is edit.after}
        found = {layer: dict(edits) for layer, edits in self._own_caches.items() if edits}
        for layer, name in self.named_caches:
            supplied = self._known_edits(layer, supplied=True)
            for key, value in (vars(layer).get(name) or {}).items():
                if isinstance(value, Tensor) and Location(name, key) not in supplied:
                    found.setdefault(layer, {})[Location(name, key)] = Edit(MISSING, value)
        return found

    def _known_edits(self, layer: nn.Module, *, supplied: bool) -> Edits:
        if not supplied:
            return self._own_caches.get(layer, {})
        return self._supplied_caches[layer].edits if layer in self._supplied_caches else {}

    def _finish(self, run: _Run) -> None:
        self._check_hidden_by_name(run)
        edits_by_layer = run.snapshot.edits_since()
        if not edits_by_layer:
            return
        drew_numbers = run.random_state is not None and run.random_state.has_advanced()
        only_if_requires_grad = run.records_gradients or drew_numbers
        for layer, edits in edits_by_layer.items():
            known = self._known_edits(layer, supplied=run.call.vector is not None)
            fills_cache = any(_fills_cache(at, edit, only_if_requires_grad) for at, edit in edits.items())
            if fills_cache or layer in run.call.layers_with_changed_buffers or known.keys() & edits.keys():
                self._check_filled_by_name(layer, edits, drew_numbers)
                self._record(run, layer, edits, known)

    def _record(self, run: _Run, layer: nn.Module, edits: Edits, known: Edits) -> None:
        changed_buffers = layer in run.call.layers_with_changed_buffers
        hidden = run.hidden.get(layer, {})
        recorded = {}
        for location, (before, after) in edits.items():
            if _is_counter(layer, location, before, after) and not (changed_buffers or location in known):
                continue
            # Reverting must lead to the value before the first of these runs.
            if location in hidden:
                before = hidden[location].after
            elif location in known and known[location].after is before:
                before = known[location].before
            recorded[location] = Edit(before, after)
        if run.call.vector is None:
            self._own_caches[layer] = known | recorded
            return
        if not known:
            self._supplied_caches[layer] = _SuppliedCache(layer)
        self._supplied_caches[layer].add(recorded, reusable=not changed_buffers)

    def _check_hidden_by_name(self, run: _Run) -> None:
        """A real cache gets filled again. A dict that stays empty may hold constants that the run has missed."""
        for layer, name in self.named_caches if run.hidden else ():
            guessed = run.hidden.get(layer, {}).keys() - self._own_caches.get(layer, {}).keys()
            if any(location.attribute == name for location in guessed) and not tensors_in(vars(layer).get(name)):
                self._warnings.append(
                    f"{type(layer).__name__}.{name} is named as a cache, so this call did not see its tensors, but it "
                    "was not filled again. If it holds constants, rename it or make them buffers. If it is a cache, "
                    "clear it before flatten."
                )

    def _check_filled_by_name(self, layer: nn.Module, edits: Edits, drew_numbers: bool) -> None:
        """A tensor without a gradient that comes out differently, in a run that draws numbers, may be one of them."""
        for location, (_, value) in edits.items():
            if (
                "cache" not in location.attribute
                or not isinstance(value, Tensor)
                or value.requires_grad
                or under_transform()
            ):
                continue
            previous = self._guessed.get((layer, location), value)
            self._guessed[layer, location] = value
            comparable = previous is not value and (previous.shape, previous.device) == (value.shape, value.device)
            if drew_numbers and comparable and not torch.equal(previous, value):
                self._warnings.append(
                    f"{type(layer).__name__}.{location.attribute} is named as a cache, so each vector computes it "
                    "anew, and it has changed. If it is a random constant, rename it or make it a buffer."
                )


def _settings(vector: Tensor) -> tuple[int, bool, bool]:
    """Return what must not change between two runs with ``vector``, if the second is to use the caches of the first."""
    return version(vector), vector.requires_grad, torch.is_grad_enabled()


class _SuppliedCache(Addition):
    """What runs with a supplied vector have cached on one layer.

    It is also a forward pre-hook of that layer, and reverts those edits if the layer runs outside any call.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.edits: Edits = {}
        self.reusable = True  # by another run with the same vector
        self._handle = layer.register_forward_pre_hook(self, prepend=True)

    def add(self, edits: Edits, *, reusable: bool) -> None:
        self.edits |= edits
        self.reusable = reusable
        for tensor in tensors_in([edit.after for edit in edits.values()]):
            if tensor.grad_fn is not None:  # a backward pass through it frees its graph
                tensor.grad_fn.register_prehook(partial(_expire, weakref.ref(self)))

    def revert(self, layer: nn.Module) -> None:
        revert_edits(layer, self.edits)
        self._handle.remove()
        self.edits = {}

    def __call__(self, layer: nn.Module, args: object) -> None:
        if is_dynamo_compiling():
            return
        if not any(call.vector is not None and layer in call.slots.path_of for call in running_calls()):
            self.revert(layer)


def _expire(reference: weakref.ref[_SuppliedCache], grads: object) -> None:
    if (cache := reference()) is not None:
        cache.reusable = False


def revert_supplied_caches(layer: nn.Module) -> None:
    """Leave ``layer`` as if no call with a supplied vector had run."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, _SuppliedCache):
            hook.revert(layer)


def named_caches(layers: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """Yield the dicts that are named as a cache. They may have been filled untracked, such as before ``flatten``."""
    for layer in layers:
        for name, value in vars(layer).items():
            if "cache" in name and isinstance(value, dict):
                yield layer, name


def with_empty_dicts(caches: Iterable[tuple[nn.Module, str]]) -> list[Assignment]:
    """Return assignments that empty these ``named_caches``. Under the compiler and in replicas, nothing is tracked."""
    return [(Attributes(layer), name, {}) for layer, name in caches]


def _fills_cache(location: Location, edit: Edit, only_if_requires_grad: bool) -> bool:
    """Whether ``edit`` stores a tensor that may come from the weights, where there was no tensor or number."""
    if isinstance(edit.before, int | float) or any(tensor.numel() for tensor in tensors_in(edit.before)):
        return False
    if only_if_requires_grad and "cache" not in location.attribute:
        return any(tensor.requires_grad for tensor in tensors_in(edit.after))
    return any(tensor.numel() for tensor in tensors_in(edit.after))


def _is_counter(layer: nn.Module, location: Location, before: object, after: object) -> bool:
    if before is MISSING:
        before = getattr(type(layer), location.attribute, None)
    return type(before) is int and type(after) is int and after == before + 1
