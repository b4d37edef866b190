"""Keep what one run leaves in a layer's plain attributes away from a run with other weights.

A layer may keep a tensor that it computed from its weights, or a number that describes one of its buffers.
Programs also read what a call has left, such as an auxiliary loss. So all of it stays until the module runs
again. It is then taken back if it may be stale, which goes for all that a run changed on a layer if:

- the run stored a tensor on that layer where there was none, and it may come from the weights, or
- the run changed one of that layer's buffers, and the buffer was put back.

Where a run records gradients, a tensor without one is a constant or a statistic, unless it is called a cache. In any
run that draws random numbers, it may be one of them, and must not be drawn again.
"""

import ctypes
import weakref
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._torch.computed_weights import pre_hooks
from .._torch.modules import INTERNALS
from .._torch.overrides import OVERRIDDEN
from .._torch.transforms import tensors_in, version
from .._undo import Assignment, Attributes, UndoStack
from . import scope

_MISSING: Any = object()
_NOT_STATE = INTERNALS | OVERRIDDEN
# By attribute, or by attribute and key in a dict: the value before, and the value after.
Edits = dict[tuple[Any, ...], tuple[Any, Any]]


class CacheTracker:
    """The record for one module. ``watch`` must be told of its layers."""

    def __init__(self) -> None:
        self._own: dict[nn.Module, Edits] = {}  # by runs with the model's own weights
        self._supplied: dict[nn.Module, _Leftover] = {}
        self._last: tuple[Any, ...] = ()
        self.watch([])

    def watch(self, layers: list[nn.Module]) -> None:
        self._layers = layers
        self._attributes = [vars(layer) for layer in layers]
        self._count = sum(map(len, self._attributes))
        self._tables = [
            (layer, name)
            for layer in layers
            for name, value in vars(layer).items()
            if name not in _NOT_STATE and (value is None or isinstance(value, dict))
        ]
        self.memos = list(memos_of(layers))

    def track(self, undo: UndoStack, vector: Tensor | None, restored: Collection[nn.Module], recording: bool) -> None:
        """Follow a run with ``vector``, or with the own weights, that ends when ``undo`` is unwound.

        By then ``restored`` is to hold the layers that have had a changed buffer put back. It is ``recording``
        if all its weights get a gradient.
        """
        if self._supplied:
            # Under the same weights nothing is stale, and a layer may be carrying its state from call to call.
            last = self._last
            same = vector is not None and last[0]() is vector and last[1:] == (version(vector), torch.is_grad_enabled())
            self.take_back([layer for layer, left in self._supplied.items() if not (same and left.lasts)])
        if self._count != sum(map(len, self._attributes)):
            self.watch(self._layers)
        hidden = {} if vector is None else self._to_hide()
        if vector is not None:
            self._last = weakref.ref(vector), version(vector), torch.is_grad_enabled()
        for layer, edits in hidden.items():
            undo.callback(partial(_replay, layer, edits))
            _revert(layer, edits)
        tables = [
            (layer, name, table) for layer, name in self._tables if isinstance(table := vars(layer).get(name), dict)
        ]
        dicts = [*self._attributes, *map(itemgetter(2), tables)]
        before = list(map(dict.copy, dicts))
        generator = None if recording else _generator_state()

        def record() -> None:
            if not _same(before, dicts):
                places = [*((layer, ()) for layer in self._layers), *((layer, (name,)) for layer, name, _ in tables)]
                telling = generator is None or generator != _generator_state()
                for layer, edits in _edits(places, before, dicts).items():
                    stale = any(_fills(path, *edit, needs_gradient=telling) for path, edit in edits.items())
                    if stale or layer in restored or self._recorded(layer, vector is not None).keys() & edits.keys():
                        self._record(layer, edits, vector is not None, hidden.get(layer, {}), layer in restored)

        undo.callback(record)

    def take_back(self, layers: Iterable[nn.Module] | None = None) -> None:
        """Undo what runs with supplied weights have left."""
        for layer in list(self._supplied if layers is None else layers):
            if layer in self._supplied:
                self._supplied[layer].take_back(layer)
                del self._supplied[layer]

    def _left_on(self, layer: nn.Module) -> Edits:
        return self._supplied[layer].edits if layer in self._supplied else {}

    def _recorded(self, layer: nn.Module, supplied: bool) -> Edits:
        return self._left_on(layer) if supplied else self._own.get(layer, {})

    def _to_hide(self) -> dict[nn.Module, Edits]:
        hidden = {
            layer: live
            for layer, edits in self._own.items()
            if (live := {path: edit for path, edit in edits.items() if _read(layer, path) is edit[1]})
        }
        self._own = {layer: dict(edits) for layer, edits in hidden.items()}
        for layer, name in self.memos:
            left = self._left_on(layer)
            for key, value in (vars(layer).get(name) or {}).items():
                if (name, key) not in left and isinstance(value, Tensor):
                    hidden.setdefault(layer, {})[name, key] = _MISSING, value
        return hidden

    def _record(self, layer: nn.Module, edits: Edits, supplied: bool, hidden: Edits, restored: bool) -> None:
        earlier = self._recorded(layer, supplied)
        edits = {
            path: edit for path, edit in edits.items() if restored or path in earlier or not _counts(layer, path, *edit)
        }
        for path, (before, after) in edits.items():
            if path in earlier and earlier[path][1] is before:
                before = earlier[path][0]
            edits[path] = hidden[path][1] if path in hidden else before, after
        if not supplied:
            self._own[layer] = earlier | edits
            return
        if not self._left_on(layer):
            self._supplied[layer] = _Leftover(layer)
        self._supplied[layer].add(edits, lasts=not restored)


class _Leftover:
    """What supplied weights left on a layer. As a hook, it takes that back if the layer runs outside any call."""

    def __init__(self, layer: nn.Module) -> None:
        self.edits: Edits = {}
        self.lasts = True
        self._handle = layer.register_forward_pre_hook(self, prepend=True)

    def add(self, edits: Edits, *, lasts: bool) -> None:
        self.edits |= edits
        self.lasts = lasts
        expire = weakref.WeakMethod(self._expire)
        for tensor in tensors_in([after for _, after in edits.values()]):
            if tensor.grad_fn is not None:  # a backward pass frees its graph
                tensor.grad_fn.register_prehook(lambda _: (method := expire()) and method())

    def _expire(self) -> None:
        self.lasts = False

    def take_back(self, layer: nn.Module) -> None:
        _revert(layer, self.edits)
        self._handle.remove()
        self.edits = {}

    def __call__(self, layer: nn.Module, args: Any) -> None:
        if not is_dynamo_compiling() and not any(call.runs(layer) for call in list(scope.running)):
            self.take_back(layer)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # in a copy, a hook that does nothing


def take_back(layer: nn.Module) -> None:
    """Leave ``layer`` as if no call with supplied weights had run."""
    for hook in pre_hooks(layer):
        if isinstance(hook, _Leftover):
            hook.take_back(layer)


def emptied(memos: Iterable[tuple[nn.Module, str]]) -> list[Assignment]:
    """Entries that empty ``memos``, for the compiler and for replicas, where no record is kept."""
    return [(Attributes(layer), name, {}) for layer, name in memos]


def memos_of(layers: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """Dicts that are called a cache. They may have been filled unseen: before ``flatten``, or by a direct run."""
    for layer in layers:
        for name, value in vars(layer).items():
            if "cache" in name and isinstance(value, dict):
                yield layer, name


def _same(before: list[dict[Any, Any]], after: list[dict[Any, Any]]) -> bool:
    old, new = (chain.from_iterable(map(dict.values, dicts)) for dicts in (before, after))
    return list(map(len, before)) == list(map(len, after)) and all(map(is_, old, new))


def _edits(places: list[Any], before: list[dict[Any, Any]], after: list[dict[Any, Any]]) -> dict[nn.Module, Edits]:
    found: dict[nn.Module, Edits] = {}
    for (layer, table), old, new in zip(places, before, after, strict=True):
        for key in () if _same([old], [new]) else old.keys() | new.keys():
            edit = old.get(key, _MISSING), new.get(key, _MISSING)
            if edit[0] is not edit[1] and (table or key not in _NOT_STATE):
                found.setdefault(layer, {})[*table, key] = edit
    return found


def _fills(path: tuple[Any, ...], before: Any, after: Any, *, needs_gradient: bool) -> bool:
    if isinstance(before, int | float) or any(tensor.numel() for tensor in tensors_in(before)):
        return False
    needs_gradient = needs_gradient and "cache" not in path[0]
    return any(tensor.requires_grad if needs_gradient else tensor.numel() for tensor in tensors_in(after))


def _generator_state() -> bytes:
    state = torch.get_rng_state()
    return ctypes.string_at(state.data_ptr(), 32)  # the seed and the position, read with no operation to be traced


def _counts(layer: nn.Module, path: tuple[Any, ...], before: Any, after: Any) -> bool:
    before = getattr(type(layer), path[0], None) if before is _MISSING else before
    return type(before) is type(after) is int and after == before + 1


def _container(layer: nn.Module, path: tuple[Any, ...]) -> dict[Any, Any]:
    container = vars(layer).get(path[0]) if path[1:] else vars(layer)
    return container if isinstance(container, dict) else {}


def _read(layer: nn.Module, path: tuple[Any, ...]) -> Any:
    return _container(layer, path).get(path[-1], _MISSING)


def _replay(layer: nn.Module, edits: Edits) -> None:
    """Make each edit, unless something else has been stored in its place since."""
    for path, (before, after) in edits.items():
        if _read(layer, path) is before and after is not before:
            if after is _MISSING:
                del _container(layer, path)[path[-1]]
            else:
                _container(layer, path)[path[-1]] = after


def _revert(layer: nn.Module, edits: Edits) -> None:
    _replay(layer, {path: (after, before) for path, (before, after) in edits.items()})
