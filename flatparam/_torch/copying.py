"""Keep what flatparam has put on a layer out of the layer's copies, and let a copy be set up again once it is complete.

A user's layer is copied and pickled by its own class, with all of its attributes and hooks. ``_formats.py`` has
flatparam's attributes and hooks among those load as a ``Leftover``. While pickle or ``deepcopy`` is making them, the
new layer is still *blank*: it gets its attributes last. So the work of setting it up waits in ``when_complete``, and
``drop_leftovers`` is the first such work.
"""

import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, NoReturn

from torch import nn

from .._changes import Attributes, temporarily
from .compiler import never_compiled
from .modules import drop_hooks


class Addition:
    """A hook or a method that flatparam has put on ``layer``. In a copy of the layer, it is a ``Leftover``."""

    def __init__(self, layer: nn.Module) -> None:
        # A cycle would keep a dropped model alive until the next garbage collection.
        self.layer: Callable[[], Any] = weakref.ref(layer)


class LayerHook(Addition):
    """``function`` as one of torch's hooks on ``layer``."""

    def __init__(self, layer: nn.Module, function: Callable[..., None]) -> None:
        super().__init__(layer)
        self.function = function

    def __call__(self, *args: object) -> None:
        self.function(*args)

    # After a graph break the hook runs eagerly, so that its checks run at every call and not only at the first.
    __call__ = never_compiled(__call__, including_callees=True)


def drop_layer_hooks(layer: nn.Module, *functions: Callable[..., None]) -> None:
    drop_hooks(layer, lambda hook: isinstance(hook, LayerHook) and hook.function in functions)


class Leftover:
    """Holds the place of an ``Addition``, or of one of its methods, in a layer that is being copied."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "this module is a copy that flatparam could not finish. The original was a shallow copy, or got a "
            "parametrization after its split or its backward rule. Copy the module itself, and parametrize it first."
        )


def drop_leftovers(layer: nn.Module) -> None:
    def is_leftover(value: object) -> bool:
        if type(value) is tuple and value:
            value = value[0]
        return isinstance(value.__self__ if isinstance(value, MethodType) else value, Leftover)

    drop_hooks(layer, is_leftover)
    for name in [name for name, value in vars(layer).items() if is_leftover(value)]:
        del vars(layer)[name]


class _Waiting(NamedTuple):
    stage: int
    module: nn.Module
    with_descendants: bool
    action: Callable[[], object]


def when_complete(module: nn.Module, action: Callable[[], object], stage: int, *, with_descendants: bool) -> None:
    """Run ``action`` as soon as ``module`` is not blank. Of those that wait for one layer, lower stages run first."""
    waiting = _Waiting(stage, module, with_descendants, action)
    if _thread.in_custom_copy is not None:
        _thread.in_custom_copy.append(waiting)
        return
    blank = _find_blank(module, with_descendants)
    if blank is None:
        action()
    else:  # pickle and copy look this method up on the instance
        vars(blank).setdefault("__setstate__", _SetState(blank)).queue.append(waiting)


def _find_blank(module: nn.Module, with_descendants: bool) -> nn.Module | None:
    """A descendant is blank if the copy began there, and has come to ``module`` through a reference to its parent."""
    pending = [module]
    seen = set()
    while pending:
        layer = pending.pop()
        if "_modules" not in vars(layer):
            return layer
        if with_descendants and id(layer) not in seen:
            seen.add(id(layer))
            pending += [child for child in vars(layer)["_modules"].values() if child is not None]
    return None


def _resume(queue: list[_Waiting]) -> None:
    for stage, module, with_descendants, action in sorted(queue, key=lambda waiting: waiting.stage):
        when_complete(module, action, stage, with_descendants=with_descendants)


class _SetState:
    """The ``__setstate__`` of a blank layer, which goes on with what has waited for it."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self.queue: list[_Waiting] = []

    def __call__(self, state: Any) -> None:
        del vars(self._layer)["__setstate__"]
        self._layer.__setstate__(state)
        _resume(self.queue)


# A class with a ``__deepcopy__`` of its own, as a parametrized layer has, never calls ``__setstate__``.


class _ThisThread(threading.local):
    in_custom_copy: list[_Waiting] | None = None  # while such a method runs: what waits for its end


_thread = _ThisThread()


class _CustomCopy(Addition):
    def __call__(self, memo: dict[int, object]) -> nn.Module:
        queue: list[_Waiting] = []
        with temporarily([(Attributes(_thread), "in_custom_copy", queue)]):
            copied = type(self.layer()).__deepcopy__(self.layer(), memo)
        _resume(queue)
        return copied


def watch_custom_copies(layer: nn.Module) -> None:
    """Call this after giving ``layer`` an attribute that starts with ``_flatparam``, and after taking one away."""
    attributes = vars(layer)
    if hasattr(type(layer), "__deepcopy__") and any(name.startswith("_flatparam") for name in attributes):
        attributes["__deepcopy__"] = _CustomCopy(layer)
    elif "__deepcopy__" in attributes:
        del attributes["__deepcopy__"]
