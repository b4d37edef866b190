"""Notice that a loss counts or collects in Python, which no replay of a CUDA graph would do.

Such a loss can run the same operators at the first step and at the last, and yet be meant to do otherwise later, as in
``if count > 50``. So its closure and its globals are searched for what one run changes. The search is bounded, and
does not see into iterators or classes.
"""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType

from torch import Tensor, nn

from ..._call.reachable import named_globals
from ..._torch.modules import INTERNALS, OVERRIDDEN
from ..._torch.trees import tensors_in

_MOST_OBJECTS = 5000  # they take about as long as a step of a small transformer
_MOST_ITEMS = 200  # of a longer container, such as a data set, only the length counts
_TORCHS_ATTRIBUTES = INTERNALS | OVERRIDDEN


class PythonState:
    """What ``function`` can reach, as it is now."""

    def __init__(self, function: object) -> None:
        self._contents: dict[int, tuple[str, object, list[object]]] = {}  # by id: a name, the object, what it holds
        waiting = deque([("loss_fn", function)])
        while waiting and len(self._contents) < _MOST_OBJECTS:
            name, value = waiting.popleft()
            if id(value) not in self._contents and (parts := list(_parts_of(name, value))):
                self._contents[id(value)] = name, value, [part for _, part in parts]
                waiting += parts

    def changed(self) -> set[str]:
        """Return the names of the variables and attributes that hold something else since."""
        names = set()
        for name, value, before in self._contents.values():
            after = list(_parts_of(name, value))
            if len(after) != len(before):
                names.add(name)
            else:
                names.update(label for (label, new), old in zip(after, before, strict=True) if not _is_same(new, old))
        return names


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, int | float | str) and new == old)


def _parts_of(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield what ``value`` holds. An item of a container gets the container's ``name``."""
    if isinstance(value, dict | list | tuple | set | deque):
        yield name, len(value)
        items = value.values() if isinstance(value, dict) else value
        yield from ((name, item) for item in (list(items) if len(value) <= _MOST_ITEMS else ()))
    elif isinstance(value, FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield variable, cell.cell_contents
        if not _is_from_library(value.__module__):
            yield from named_globals(value)
    elif isinstance(value, partial):
        yield from ((name, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, MethodType):
        yield from ((name, part) for part in (value.__func__, value.__self__))
    elif isinstance(value, nn.Module):
        yield from value.named_children()
        # A layer may store tensors, such as an auxiliary loss. ``CacheTracker`` looks after those.
        attributes = vars(value).items()
        yield from ((k, v) for k, v in attributes if k not in _TORCHS_ATTRIBUTES and not tensors_in(v))
    elif not (
        isinstance(value, Tensor | type | ModuleType | logging.Logger) or _is_from_library(type(value).__module__)
    ):
        yield from list(getattr(value, "__dict__", {}).items())


def _is_from_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in ("torch", "flatparam")
