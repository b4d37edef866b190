"""Find the layers that a checkpointed function can use, so that its recomputation need not swap in every weight.

With a full swap for each block, a model of n blocks would take time in proportion to n squared.

The search follows references as the garbage collector does. Of a function's globals, it follows only those that the
code names. So it can miss a layer that is looked up in some other way, as by ``globals()[name]``. That layer then
holds its ``WeightView``s. They raise when they are used in a call with a supplied vector (``bypasses_call``), or when a
gradient reaches them, so a miss never gives a wrong result.
"""

import gc
import logging
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType

from torch import Tensor, nn

from .._torch.copying import Addition

# The search stops at these. A tensor or a code object leads to no layer, and a logger leads to every other logger.
# What flatparam has added to a layer leads to the whole model, but uses no other layer's weights.
_DEAD_ENDS = (Tensor, CodeType, logging.Logger, Addition)


def reachable_layers(roots: Iterable[object], limit: int) -> set[nn.Module] | None:
    """Return the modules that ``roots`` refer to, or None if that means looking at more than ``limit`` objects."""
    seen: dict[int, object] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) not in seen and not isinstance(value, _DEAD_ENDS):
            seen[id(value)] = value
            if len(seen) > limit:
                return None
            # An object that the collector does not track, such as a number or an empty dict, refers to no module.
            waiting += filter(gc.is_tracked, _referents(value))
    return {value for value in seen.values() if isinstance(value, nn.Module)}


def _referents(value: object) -> Iterable[object]:
    if isinstance(value, FunctionType):
        named = () if _is_torchs(value.__module__) else [each for _, each in named_globals(value)]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]
    if isinstance(value, type):
        is_users_layer = issubclass(value, nn.Module) and not _is_torchs(value.__module__)
        return [*vars(value).values(), *value.__bases__] if is_users_layer else []
    if isinstance(value, weakref.ref):
        return [value()]
    return [] if isinstance(value, ModuleType) else gc.get_referents(value)


def named_globals(function: FunctionType) -> list[tuple[str, object]]:
    """Return the globals that ``function`` names, and the attributes that it names of the Python modules among them."""
    names = sorted(_names_in(function.__code__))
    found = [(name, function.__globals__.get(name)) for name in names]
    modules = [value for _, value in found if isinstance(value, ModuleType) and not _is_torchs(value.__name__)]
    found += [(name, vars(module).get(name)) for module in modules for name in names]
    return [
        (name, each) for name, each in found if not (isinstance(each, FunctionType) and _is_torchs(each.__module__))
    ]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


def _is_torchs(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == "torch"
