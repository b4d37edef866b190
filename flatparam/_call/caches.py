"""Keep what one run caches in a layer's plain attributes away from a run with other weights.

Say a layer computes ``self.table = self.weight @ self.basis`` on its first call, and reuses it. ``functional_call``
swaps only parameters and buffers, so a call with another vector would silently use the first call's table.

So each run's *edits* of plain attributes are found by comparing before and after (``attribute_edits.py``). They stay
when the run ends, because programs read what a call has left, such as an auxiliary loss. But before a run with other
weights, a layer's edits are reverted if:

- the run stored a tensor on that layer where there was none, and it may come from the weights, or
- the run changed its copy of one of that layer's buffers, which an attribute such as a length may describe.

A tensor may come from the weights if it requires grad. If the run recorded no gradients, any tensor may, unless the
run drew random numbers: those must not be drawn again. Before such a tensor is hidden, a ``Probe`` checks that it is
no state (``cache_probe.py``). It also checks the tensors that no run was seen to store in a dict with
"cache" in its name, as before ``flatten``.

What a run with the model's own weights has cached is only hidden from a call with a supplied vector, and comes back
after it. What a supplied vector has cached is dropped as soon as other weights run.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from .._changes import Assignment, Attributes
from .._torch.copying import Addition
from .._torch.settings import RandomState
from .._torch.transforms import version
from .._torch.trees import tensors_in
from .._torch.types import PyTree
from .attribute_edits import MISSING, AttributeCopies, AttributeIndex, Edit, Edits, Location, apply_edits, revert_edits
from .cache_probe import Findings, Probe
from .call import Call, running_calls

# The tensors that a run has left on a layer, and that may come from its weights. It is used as a set.
left_by_runs = WeakTensorKeyDictionary()


class _Run(NamedTuple):
    """What was noted when a run began."""

    call: Call
    attributes_before: AttributeCopies
    random_state: RandomState | None  # None if the run records gradients: grad mode is on, and the vector requires grad
    hidden: dict[nn.Module, Edits]  # what the model's own weights had cached, and this run does not see


class CacheTracker:
    """Tracks the caches of one module. ``watch`` must be told of its layers."""

    def __init__(self) -> None:
        self._own_caches: dict[nn.Module, Edits] = {}  # filled by runs with the model's own weights
        self._supplied_caches: dict[nn.Module, _SuppliedCache] = {}  # filled by runs with a supplied vector
        self._last_vector: weakref.ref[Tensor] | None = None  # the latest supplied one, and its ``_reuse_key``
        self._last_reuse_key = 0, False, False
        self._findings = Findings()
        self._constants: set[tuple[nn.Module, str]] = set()  # the attributes that runs have filled with no cache
        self._probe: tuple[Call, Probe] | None = None  # for the running call, if it hides something unchecked
        self.watch([])

    def watch(self, layers: list[nn.Module]) -> None:
        self._attributes = AttributeIndex(layers)
        self.named_caches = [each for each in named_caches(layers) if each not in self._constants]

    @contextmanager
    def tracking(self, call: Call, own_vector: Tensor) -> Iterator[None]:
        """A context for ``call``. It clears the caches that the call must not see, and notes the ones that it fills."""
        stale = {}
        if self._supplied_caches:
            # Under the same weights nothing is stale, and a layer may be carrying its state from call to call.
            same = self._is_last_vector(call.vector)
            caches = self._supplied_caches.items()
            stale = {layer: _in_place(layer, cache.edits) for layer, cache in caches if not (same and cache.reusable)}
            self.revert_supplied(stale)
        if self._attributes.update():
            self.watch(self._attributes.layers)
        hidden = {}
        if call.vector is not None:
            self._last_vector = weakref.ref(call.vector)
            self._last_reuse_key = _reuse_key(call.vector)
            hidden = self._caches_of_own_weights()
        vector = own_vector if call.vector is None else call.vector
        records_gradients = torch.is_grad_enabled() and vector.requires_grad
        random_state = None if records_gradients else RandomState(vector.device)
        with ExitStack() as stack:
            for layer, edits in hidden.items():
                stack.callback(apply_edits, layer, edits)
                revert_edits(layer, edits)
            if hidden:
                self._attributes.update()
            if call.vector is not None and (suspects := self._unchecked(stale | hidden)):
                stack.callback(setattr, self, "_probe", None)
                self._probe = call, Probe(suspects, self._attributes, call.slots, self._findings)
            stale = suspects = {}  # with the graphs of their tensors
            stack.callback(self._finish, _Run(call, self._attributes.copy(), random_state, hidden))
            yield

    def with_probe(self, call: Call, forward: Callable[[], PyTree], inputs: PyTree) -> Callable[[], PyTree]:
        """Return ``forward``, made to probe what ``tracking`` hides from ``call`` unchecked."""
        if self._probe is None or self._probe[0] is not call or call.vector is None:
            return forward
        return partial(self._probe[1].run, forward, inputs, call.vector.device)

    def _unchecked(self, edits_by_layer: dict[nn.Module, Edits]) -> dict[nn.Module, Edits]:
        """Return the edits that a probe must see."""
        found = {}
        for layer, edits in edits_by_layer.items():
            safe = {at for at in edits if (layer, at) in self._findings.safe}
            tensors = {at: edit for at, edit in edits.items() if at not in safe and tensors_in(edit.after)}
            if tensors:  # a flag or a length goes with a cache, and stays hidden once that is known
                found[layer] = tensors if safe else edits
        return found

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
            self._own_caches[layer] = _in_place(layer, edits)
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
        edits_by_layer = run.attributes_before.edits_since()
        if not edits_by_layer:
            return
        only_if_requires_grad = run.random_state is None or run.random_state.has_advanced()
        for layer, edits in edits_by_layer.items():
            known = self._known_edits(layer, supplied=run.call.vector is not None)
            changed_buffers = layer in run.call.layers_with_changed_buffers
            if changed_buffers:  # the next call starts from the old buffers, so it must not see what describes the new
                self._findings.safe.update((layer, location) for location in edits)
            fills_cache = any(_fills_cache(edit, only_if_requires_grad) for edit in edits.values())
            was_hidden = edits.keys() & run.hidden.get(layer, {}).keys()
            # All of a layer's edits go together, because a flag or a length often tells that its cache is filled.
            if fills_cache or changed_buffers or was_hidden or known.keys() & edits.keys():
                self._record(run, layer, edits, known)
            elif constants := {(layer, location.attribute) for location in edits}.intersection(self.named_caches):
                self._constants |= constants
                self.watch(self._attributes.layers)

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
            left_by_runs.update(dict.fromkeys(tensors_in(after)))
        if run.call.vector is None:
            self._own_caches[layer] = known | recorded
            return
        if not known:
            self._supplied_caches[layer] = _SuppliedCache(layer)
        self._supplied_caches[layer].add(recorded, reusable=not changed_buffers)


def _in_place(layer: nn.Module, edits: Edits) -> Edits:
    """Return those of ``edits`` that nothing has overwritten since."""
    return {location: edit for location, edit in edits.items() if location.read(layer) is edit.after}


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


def _fills_cache(edit: Edit, only_if_requires_grad: bool) -> bool:
    """Whether ``edit`` stores a tensor that may come from the weights, where there was no tensor or number."""
    if isinstance(edit.before, int | float) or any(tensor.numel() for tensor in tensors_in(edit.before)):
        return False
    if only_if_requires_grad:
        return any(tensor.requires_grad for tensor in tensors_in(edit.after))
    return any(tensor.numel() for tensor in tensors_in(edit.after))


def _is_counter(layer: nn.Module, location: Location, before: object, after: object) -> bool:
    if before is MISSING:
        before = getattr(type(layer), location.attribute, None)
    return type(before) is int and type(after) is int and after == before + 1
