"""Keep what one run caches in a layer's plain attributes away from a run with other weights.

Say a layer computes ``self.table = self.weight @ self.basis`` on its first call, and reuses it. ``functional_call``
swaps only parameters and buffers, so a call with another vector would silently use the first call's table.

So each run's *edits* of plain attributes are found by comparing before and after (``attribute_edits.py``). They stay
when the run ends, because programs read what a call has left, such as an auxiliary loss. But before a run with other
weights, a layer's edits are reverted if:

- the run stored a tensor on that layer where there was none, and it may come from the weights, or
- the run changed its copy of one of that layer's buffers, which an attribute such as a length may describe.

A tensor may come from the weights if it requires grad. If the run recorded no gradients, any tensor may, unless the
run drew random numbers: those must not be drawn again. A tensor in an attribute with "cache" in its name always
may. That is a guess, so there is a warning where it proves doubtful.

What a run with the model's own weights has cached is only hidden from a call with a supplied vector, and comes back
after it. What a supplied vector has cached is dropped as soon as other weights run.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._changes import Assignment, Attributes
from .._errors import warn
from .._torch.copying import Addition
from .._torch.settings import RandomState
from .._torch.transforms import under_transform, version
from .._torch.trees import tensors_in
from .attribute_edits import MISSING, AttributeCopies, AttributeIndex, Edit, Edits, Location, apply_edits, revert_edits
from .call import Call, running_calls


class _Run(NamedTuple):
    """What was noted when a run began."""

    call: Call
    records_gradients: bool  # grad mode is on, and the vector requires grad
    attributes_before: AttributeCopies
    random_state: RandomState | None  # None where it does not matter whether the run draws random numbers
    hidden: dict[nn.Module, Edits]  # what the model's own weights had cached, and this run does not see


class CacheTracker:
    """Tracks the caches of one module. ``watch`` must be told of its layers."""

    def __init__(self) -> None:
        self._own_caches: dict[nn.Module, Edits] = {}  # filled by runs with the model's own weights
        self._supplied_caches: dict[nn.Module, _SuppliedCache] = {}  # filled by runs with a supplied vector
        self._last_vector: weakref.ref[Tensor] | None = None  # the latest supplied one, and its ``_reuse_key``
        self._last_reuse_key = 0, False, False
        # The last value of each attribute that was taken for a cache by its name alone.
        self._guessed: dict[tuple[nn.Module, Location], Tensor] = {}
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
            self._last_reuse_key = _reuse_key(call.vector)
            hidden = self._caches_of_own_weights()
        vector = own_vector if call.vector is None else call.vector
        records_gradients = torch.is_grad_enabled() and vector.requires_grad
        random_state = RandomState(vector.device) if self._guessed or not records_gradients else None
        with ExitStack() as stack:
            for layer, edits in hidden.items():
                stack.callback(apply_edits, layer, edits)
                revert_edits(layer, edits)
            stack.callback(self._finish, _Run(call, records_gradients, self._attributes.copy(), random_state, hidden))
            yield

    def revert_supplied(self, layers: Iterable[nn.Module] | None = None) -> None:
        """Revert what runs with a supplied vector have cached, on ``layers`` or on all."""
        for layer in list(self._supplied_caches if layers is None else layers):
            if layer in self._supplied_caches:
                self._supplied_caches[layer].revert(layer)
                del self._supplied_caches[layer]

    def _is_last_vector(self, vector: Tensor | None) -> bool:
        if vector is None or self._last_vector is None or self._last_vector() is not vector:
            return False
        return self._last_reuse_key == _reuse_key(vector)

    def _caches_of_own_weights(self) -> dict[nn.Module, Edits]:
        """Return what a run with a supplied vector must not see."""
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
        """Record the edits of ``run`` that may be caches."""
        doubts = self._doubts_about_hidden(run)
        if edits_by_layer := run.attributes_before.edits_since():
            drew_numbers = run.random_state is not None and run.random_state.has_advanced()
            only_if_requires_grad = run.records_gradients or drew_numbers
            for layer, edits in edits_by_layer.items():
                known = self._known_edits(layer, supplied=run.call.vector is not None)
                fills_cache = any(_fills_cache(at, edit, only_if_requires_grad) for at, edit in edits.items())
                # All of a layer's edits go together, because a flag or a length often tells that its cache is filled.
                if fills_cache or layer in run.call.layers_with_changed_buffers or known.keys() & edits.keys():
                    doubts += self._doubts_about_filled(layer, edits, drew_numbers)
                    self._record(run, layer, edits, known)
        for doubt in doubts:  # last, because the user may have made warnings raise
            warn(doubt, RuntimeWarning)

    def _record(self, run: _Run, layer: nn.Module, edits: Edits, known: Edits) -> None:
        """Add the ``edits`` that ``run`` made on ``layer`` to those ``known`` from earlier runs of its kind."""
        changed_buffers = layer in run.call.layers_with_changed_buffers
        hidden = run.hidden.get(layer, {})
        recorded = {}
        for location, (before, after) in edits.items():
            if _is_counter(layer, location, before, after) and not (changed_buffers or location in known):
                continue  # a count of the calls describes no cache, and must go on counting
            # Reverting must restore the value from before any supplied run, or any own run, and not just this one.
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

    def _doubts_about_hidden(self, run: _Run) -> list[str]:
        """Return a warning for each dict that was hidden for its name, and that the run has not filled again."""
        doubts = []
        for layer, name in self.named_caches if run.hidden else ():
            guessed = run.hidden.get(layer, {}).keys() - self._own_caches.get(layer, {}).keys()
            if any(location.attribute == name for location in guessed) and not tensors_in(vars(layer).get(name)):
                doubts.append(
                    f"{type(layer).__name__}.{name} is named as a cache, so this call did not see its tensors, but it "
                    "was not filled again. If it holds constants, rename it or make them buffers. If it is a cache, "
                    "clear it before flatten."
                )
        return doubts

    def _doubts_about_filled(self, layer: nn.Module, edits: Edits, drew_numbers: bool) -> list[str]:
        """Return a warning for each tensor that is a cache only by its name, and that seems to be drawn at random."""
        doubts = []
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
                doubts.append(
                    f"{type(layer).__name__}.{location.attribute} is named as a cache, so each vector computes it "
                    "anew, and it has changed. If it is a random constant, rename it or make it a buffer."
                )
        return doubts


def _reuse_key(vector: Tensor) -> tuple[int, bool, bool]:
    """Return what must not change between two runs with ``vector``, if the second is to use the caches of the first."""
    return version(vector), vector.requires_grad, torch.is_grad_enabled()


class _SuppliedCache(Addition):
    """What runs with a supplied vector have cached on one layer.

    It is also a forward pre-hook of that layer. ``net.module(x)`` does not go through ``CacheTracker``, so the hook
    reverts those edits if the layer runs outside any call with a supplied vector.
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
            if tensor.grad_fn is not None:  # a backward pass frees the cached tensor's graph, so it cannot be reused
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
    for hook in list(layer._forward_pre_hooks.values()):  # reverting removes the hook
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
