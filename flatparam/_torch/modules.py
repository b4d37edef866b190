"""The registries inside ``nn.Module``, where the public iterators hide too much or cost too much.

Upstream: pytorch/pytorch#49723 (modules have no public way to take their parameters from one tensor).
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import chain
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from .._undo import Assignment, Attributes
from .memory import can_hold

NormWithStatistics = _NormBase
# The attributes that every module has.
INTERNALS = frozenset(vars(nn.Module()))
_structure, _buffers = itemgetter("_modules", "_parameters"), itemgetter("_buffers")


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by key, with the tied and the empty ones."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers by key, with the tied and the empty ones."""
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_member(module: nn.Module, key: str) -> bool:
    """Whether ``key`` names a child, a parameter or a buffer, also in a DataParallel replica."""
    attributes = vars(module)
    return any(
        key in attributes.get(kind, ()) for kind in ("_modules", "_parameters", "_buffers", "_former_parameters")
    )


def census(attributes: list[dict[str, Any]]) -> list[int]:
    """Numbers that change with the children, parameters and buffer names of the modules that have these ``vars``."""
    registries = list(chain.from_iterable(map(_structure, attributes)))
    members = chain.from_iterable(map(dict.values, registries))
    return [*map(id, registries), *map(id, members), *map(len, map(_buffers, attributes))]


def is_whole(module: nn.Module) -> bool:
    """Whether unpickling has given ``module`` and all its descendants their attributes."""
    waiting, seen = [module], set[int]()
    while waiting:
        if not (attributes := vars(waiting.pop())):
            return False
        children = [child for child in attributes["_modules"].values() if child is not None and id(child) not in seen]
        seen.update(map(id, children))
        waiting += children
    return True


def join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def place_of(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The owner and the key of the attribute at ``path``."""
    owner, _, key = path.rpartition(".")
    return module.get_submodule(owner), key


def attribute_at(module: nn.Module, path: str) -> Any:
    owner, key = place_of(module, path)
    return getattr(owner, key)


def with_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> Assignment:
    """An entry that adds ``hook``. DataParallel replicas share the dict that torch registers in."""
    return Attributes(module), "_forward_hooks", OrderedDict({**module._forward_hooks, -id(hook): hook})


def _hook_registries(module: nn.Module) -> list[dict[int, Any]]:
    return [hooks for name, hooks in vars(module).items() if name in INTERNALS and name.endswith("_hooks")]


def hooks_of(module: nn.Module) -> list[Any]:
    return [getattr(hook, "hook", hook) for hooks in _hook_registries(module) for hook in hooks.values()]


def drop_hooks(module: nn.Module, function: Callable[..., Any]) -> None:
    for hooks in _hook_registries(module):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is function]:
            del hooks[key]


def with_values(parameter: nn.Parameter, values: Tensor, grad: Tensor | None) -> nn.Parameter:
    """``parameter`` with other ``values``: the same object wherever ``nn.Module.to`` would keep it."""
    parameter.grad = None
    if not can_hold(parameter, values):
        holder = nn.ParameterList([parameter])
        parameter = holder._apply(lambda _: values)[0]
    parameter.data, parameter.grad = values, grad
    return parameter
