"""The places where a module keeps its tensors, and running it with other tensors there."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from operator import getitem
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._changes import Attributes, Namespace, assign, temporarily
from .._torch.compiler import get_jit_trace, set_jit_trace
from .._torch.modules import computed_weights, join, split_path

T = TypeVar("T")
_Places = tuple[list[Namespace], list[str], list[str]]  # of some slots: the dicts, the keys, and the parent's paths


class Slots:
    """The result of one walk of ``module``, valid for as long as the module has the same parts.

    A slot is a place where a layer keeps a tensor, and is named by its path, such as ``"fc.weight"``. A tied weight
    has several slots. A layer that the module uses twice has its slots once.

    Args:
        layers: The layers that count, by path, if that is not all of them.
    """

    def __init__(self, module: nn.Module, layers: Mapping[str, nn.Module] | None = None) -> None:
        self.module = module
        self.layers: dict[str, nn.Module] = dict(module.named_modules() if layers is None else layers)
        self.places: dict[str, tuple[Namespace, str]] = {}  # by path: the dict that holds the tensor, and its key there
        self.buffers: list[tuple[str, nn.Module]] = []  # each buffer's path and layer
        # The paths of weights that are computed from parameters and kept as plain attributes, as by weight_norm.
        self.computed: list[str] = []
        self.recurrent = [(path, layer) for path, layer in self.layers.items() if isinstance(layer, nn.RNNBase)]
        self.sync_batch_norms = {
            path: layer for path, layer in self.layers.items() if isinstance(layer, nn.SyncBatchNorm)
        }
        self._parent = _Parent(self.layers)
        self._parent_paths: dict[str, str] = {}  # by path: the same slot, as seen from the parent
        self._last_lookup: tuple[tuple[str, ...], _Places] = (), ([], [], [])
        for path, layer in self.layers.items():
            for key in layer._parameters:
                self._add(path, layer._parameters, key)
            for key in layer._buffers:
                self._add(path, layer._buffers, key)
                self.buffers.append((join(path, key), layer))
            for key in computed_weights(layer):
                self._add(path, Attributes(layer), key)
                self.computed.append(join(path, key))

    def _add(self, layer_path: str, namespace: Namespace, key: str) -> None:
        self.places[join(layer_path, key)] = namespace, key
        self._parent_paths[join(layer_path, key)] = join(self._parent.names[layer_path], key)

    @cached_property
    def path_of(self) -> dict[nn.Module, str]:
        return {layer: path for path, layer in self.layers.items()}

    def read(self, path: str) -> Tensor:
        """Return what the slot holds now. That is None for a buffer that was registered empty."""
        namespace, key = self.places[path]
        return namespace[key]

    def include(self, path: str) -> None:
        """Count a plain attribute as a slot. That is how a DataParallel replica keeps its parameters."""
        if path not in self.places:
            layer_path, key = split_path(path)
            self._add(layer_path, Attributes(self.layers[layer_path]), key)

    def training_modes(self) -> dict[str, bool]:
        """Return whether each layer is in training mode, by path."""
        return {path: layer.training for path, layer in self.layers.items()}

    def in_training_modes(self, modes: Mapping[str, bool]) -> AbstractContextManager[None]:
        """Return a context that puts layers into training or eval mode, by path."""
        changed = [path for path, mode in modes.items() if self.layers[path].training != mode]
        return temporarily([(vars(self.layers[path]), "training", modes[path]) for path in changed])

    def functional_call(self, tensors: Mapping[str, Tensor], function: Callable[[], T]) -> T:
        """Return ``function()``, run while the slots hold ``tensors``."""
        paths = tuple(tensors)
        namespaces, keys, parent_paths = self._look_up(paths) if is_dynamo_compiling() else self._known_paths(paths)
        before = list(map(getitem, namespaces, keys))
        by_parent_path = dict(zip(parent_paths, tensors.values(), strict=True))
        jit_trace = None if is_dynamo_compiling() else get_jit_trace()
        must_restore = True
        try:
            if is_dynamo_compiling():  # or torch's look at the slots would make the module's own weights graph inputs
                assign([(*self.places[path], None) for path in paths])
            elif jit_trace is not None:  # functional_call refuses to start under torch.jit.trace
                set_jit_trace(None)
                function = partial(_resume_jit_trace, jit_trace, function)
            # Each slot of a tied weight is in ``tensors`` already, so torch need not search for them.
            result = torch.func.functional_call(self._parent, by_parent_path, (function,), tie_weights=False)
            must_restore = is_dynamo_compiling()
            return result
        finally:
            # torch has put the old tensors back, unless Ctrl-C stopped it halfway. One Ctrl-C cannot stop both of us.
            if must_restore:
                assign(list(zip(namespaces, keys, before, strict=True)))
            if jit_trace is not None:
                set_jit_trace(jit_trace)

    def _known_paths(self, paths: tuple[str, ...]) -> _Places:
        """``_look_up``. Nearly every call swaps the same slots as the one before."""
        known_paths, places = self._last_lookup
        if paths != known_paths:
            places = self._look_up(paths)
            self._last_lookup = paths, places
        return places

    def _look_up(self, paths: Sequence[str]) -> _Places:
        places = [self.places[path] for path in paths]
        return [each for each, _ in places], [key for _, key in places], [self._parent_paths[path] for path in paths]


class _Parent(nn.Module):
    """``functional_call`` can only call a module. This parent lets it run any function that uses the ``layers``.

    Each layer is a plain attribute, so torch finds it in one fast lookup. That halves the cost of a swap.
    """

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.names = {path: f"layer{number}" for number, path in enumerate(layers)}  # of those attributes, by path
        for path, layer in layers.items():
            object.__setattr__(self, self.names[path], layer)

    def __call__(self, function: Callable[[], T]) -> T:  # not ``forward``, so that global module hooks do not see it
        return function()


def _resume_jit_trace(jit_trace: object, function: Callable[[], T]) -> T:
    set_jit_trace(jit_trace)
    return function()


class ModuleLock:
    """A module holds one call's tensors at a time, so threads must wait for each other. The lock is reentrant."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def held(self) -> AbstractContextManager[None]:
        """Return a context that waits for the lock, and holds it."""
        if is_dynamo_compiling() or self._lock._is_owned():  # type: ignore[attr-defined]
            return nullcontext()
        return self._acquired()

    @contextmanager
    def _acquired(self) -> Iterator[None]:
        # The holder may start a backward pass that needs the module again. On a GPU, that pass would run in another
        # thread and wait for this lock for good, so it is kept in this one.
        with self._lock, torch.autograd.set_multithreading_enabled(False):
            yield
