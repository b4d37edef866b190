"""Direct access to the dicts inside ``nn.Module``, where the public iterators hide too much or cost too much.

A slot is one entry of a module's ``_parameters``, ``_buffers`` or ``_modules``.

Upstream: pytorch/pytorch#49723 (modules have no public way to take their parameters from one tensor), #91111 (RNNs
under ``functional_call``) and #28594 (copying legacy weight norm).
"""

import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._changes import Assignment, Attributes, assign
from .memory import can_assign_data
from .types import TorchFunction

# A module's _parameters. While the module runs with other weights, it holds plain tensors too.
ParameterSlots = dict[str, Tensor | None]
Hook = Callable[..., object]
# The attributes that every module has.
INTERNALS = frozenset(vars(nn.Module()))

# The attributes that a flat model sets on each of its layers: _flat/layers.py.
OVERRIDDEN = frozenset({"_named_members", "_save_to_state_dict", "_load_from_state_dict", "_apply", "__getstate__"})
OVERRIDDEN |= {"_replicate_for_data_parallel", "flatten_parameters", "__deepcopy__", "_flatparam_overrides"}

# A DataParallel replica keeps its parameters in _former_parameters.
_MEMBER_DICTS = "_modules", "_parameters", "_buffers", "_former_parameters"
_get_children_and_parameters = itemgetter("_modules", "_parameters")
_get_buffers = itemgetter("_buffers")


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own buffers that its ``state_dict`` has."""
    return {key: buffer for key, buffer in module._buffers.items() if key not in module._non_persistent_buffers_set}


def has_member(module: nn.Module, key: str) -> bool:
    """Return whether ``key`` names a child, a parameter or a buffer, also in a DataParallel replica."""
    attributes = vars(module)
    return any(key in attributes.get(name, ()) for name in _MEMBER_DICTS)


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel has made ``module``."""
    return getattr(module, "_is_replica", False)


def modules_on_stack() -> list[nn.Module]:
    """Return the modules of which a method is running in this thread. A compiled graph is inside none."""
    owners = []
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith(("torch.fx.", "torch._functorch._aot_autograd.")):
            break
        code = frame.f_code
        if code.co_argcount and code.co_qualname.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>"):
            owners.append(frame.f_locals.get(code.co_varnames[0]))
    return [owner for owner in owners if isinstance(owner, nn.Module)]


def structure_fingerprint(module_vars: Sequence[Mapping[str, object]]) -> list[int | str]:
    """Return a list that changes when a child or a parameter is added, removed or replaced, or a buffer's name does.

    ``module_vars`` has ``vars(module)`` for each module. Every forward pass comes here, so all the loops run in C.
    """
    dicts = list(chain.from_iterable(map(_get_children_and_parameters, module_vars)))
    members = chain.from_iterable(map(dict.values, dicts))
    buffers = list(map(_get_buffers, module_vars))
    return [*map(id, dicts), *map(id, members), *map(len, buffers), *chain.from_iterable(buffers)]


def join(prefix: str, key: str) -> str:
    """Return the dotted path of the member ``key`` of the module at ``prefix``, which is empty for the root."""
    return f"{prefix}.{key}" if prefix else key


def split_path(path: str) -> tuple[str, str]:
    """Return the ``prefix`` and the ``key`` that ``join`` makes ``path`` from."""
    prefix, _, key = path.rpartition(".")
    return prefix, key


def key_of(path: str) -> str:
    return split_path(path)[1]


def place_of(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """Return the submodule that owns the attribute at the dotted ``path``, and the attribute's name."""
    owner_path, key = split_path(path)
    return module.get_submodule(owner_path), key


# The keys under which ``checkpoint_wrapper`` and ``torch.compile`` hold the module that they wrap.
_WRAPPED_KEYS = "_checkpoint_wrapped_module", "_orig_mod"


def unwrapped_path(path: str) -> str:
    """Return the path that the same member would have without torch's wrappers, which may come and go."""
    return ".".join(key for key in path.split(".") if key not in _WRAPPED_KEYS)


def unwrapped_place(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """As ``place_of``, also for a path from before the layer was wrapped. A wrapper forwards only attributes."""
    layer, key = place_of(module, path)
    while not has_member(layer, key) and (wrapped := [each for each in _WRAPPED_KEYS if each in layer._modules]):
        layer = layer.get_submodule(wrapped[0])
    return layer, key


def attribute_at(module: nn.Module, path: str) -> Any:
    """Return the attribute at the dotted ``path``."""
    owner, key = place_of(module, path)
    return getattr(owner, key)


def with_forward_hook(module: nn.Module, hook: Hook) -> Assignment:
    """Return the assignment that adds a forward hook to ``module``.

    It replaces the dict of hooks. ``register_forward_hook`` would edit it, and DataParallel replicas share it.
    """
    key = -id(hook)  # torch's own keys are never negative
    return Attributes(module), "_forward_hooks", OrderedDict({**module._forward_hooks, key: hook})


def prepend_forward_pre_hook(module: nn.Module, hook: Hook) -> None:
    module.register_forward_pre_hook(hook, prepend=True)
    if torch.__version__ < "2.12":  # its compiler's guards take the hooks to be in the order of their insertion
        hooks = module._forward_pre_hooks
        for key in list(hooks):
            hooks[key] = hooks.pop(key)


def drop_hooks(module: nn.Module, condition: Callable[[Hook], bool]) -> None:
    """Remove the module's hooks, of every kind, for which ``condition`` holds."""
    for name, hooks in vars(module).items():
        if name in INTERNALS and name.endswith("_hooks"):
            # torch keeps a pre-hook of load_state_dict in a wrapper's attribute ``hook``.
            for key in [key for key, hook in hooks.items() if condition(getattr(hook, "hook", hook))]:
                del hooks[key]


def replace_values(parameter: nn.Parameter, values: Tensor, grad: Tensor | None) -> nn.Parameter:
    """Return ``parameter`` with new ``values`` and ``grad``. It is a new object only where ``Module.to`` makes one."""
    parameter.grad = None
    if not can_assign_data(parameter, values):
        # Module._apply swaps or replaces the parameter, as the flags in torch.__future__ say.
        (parameter,) = nn.ParameterList([parameter])._apply(lambda _: values)
    parameter.data = values
    parameter.grad = grad
    return parameter


# Hiding parameters from the modules above a layer.


class HiddenParameter(nn.Parameter):
    """The base class of the parameters that are hidden."""


class HidingSlots(dict[str, nn.Parameter | None]):
    """A layer's ``_parameters``, whose ``items()`` gives None for each hidden one. Lookup by key still finds them.

    torch lists a tree's parameters by calling ``items()`` on each layer's dict, whichever module was asked.
    """

    def items(self) -> list[tuple[str, nn.Parameter | None]]:  # type: ignore[override]
        return [(key, None if isinstance(value, HiddenParameter) else value) for key, value in dict.items(self)]

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (), None, None, iter(dict.items(self))  # a copy is a plain dict


def is_hiding(layer: nn.Module) -> bool:
    return isinstance(layer._parameters, HidingSlots)


def hidden_in(layer: nn.Module) -> dict[str, HiddenParameter]:
    """Return the layer's own hidden parameters, by key."""
    return {key: value for key, value in dict.items(layer._parameters) if isinstance(value, HiddenParameter)}


# Weights that a layer keeps outside ``_parameters``.


def computed_weights(layer: nn.Module) -> list[str]:
    """Return the names of the attributes in which legacy ``weight_norm``, ``spectral_norm`` and ``prune`` put a weight.

    If such a weight stayed there after a call, it would keep the vector and its graph alive, and ``deepcopy`` would
    fail.
    """
    return [
        hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
        for hook in layer._forward_pre_hooks.values()
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm)
    ]


def recurrent_weights(layer: nn.RNNBase, path: str, tensors: Mapping[str, Tensor]) -> list[Assignment]:
    """Return the assignments that put ``tensors``, keyed by path, into the weight list of the RNN at ``path``.

    The layer would update the list by itself, but would then hold on to the tensors after the call.
    """
    pairs = zip(layer._flat_weights_names, layer._flat_weights, strict=True)
    return _weight_list_assignments(layer, [tensors.get(join(path, key), old) for key, old in pairs])


def refresh_recurrent_weights(layer: nn.RNNBase) -> None:
    """Fill an RNN's weight list with the parameters that the layer holds now."""
    weights: list[Tensor | None] = []
    for key, old in zip(layer._flat_weights_names, layer._flat_weights, strict=True):
        if key in layer._parameters:
            weights.append(layer._parameters[key])
        else:  # a parametrised weight, which the layer computes again in every call
            weights.append(None if old is None else old.detach())
    assign(_weight_list_assignments(layer, weights))


def _weight_list_assignments(layer: nn.RNNBase, weights: list[Tensor | None]) -> list[Assignment]:
    # The layer compares its parameters with these references, to tell whether the list is out of date. Compiled code
    # keeps the old ones, so the layer makes new ones itself, and the end of the call undoes that.
    references: object = layer._flat_weight_refs
    if not is_dynamo_compiling():
        references = [None if weight is None else weakref.ref(weight) for weight in weights]
    return [(Attributes(layer), "_flat_weights", weights), (Attributes(layer), "_flat_weight_refs", references)]


def without_cached_weights(layers: Iterable[nn.Module]) -> list[Assignment]:
    """Return the assignments that give a call its own ``parametrize.cached()``, in which ``layers`` have no entries.

    torch keeps each computed weight by its layer alone, so a call would silently use the weight of the call before.
    """
    if not parametrize._cache_enabled:
        return []
    ids = {id(layer) for layer in layers}
    others = {key: weight for key, weight in parametrize._cache.items() if key[0] not in ids}
    return [(Attributes(parametrize), "_cache", others)]


def wrapped_backward_hooks(
    layers: Iterable[nn.Module], wrap: Callable[[TorchFunction], TorchFunction]
) -> list[Assignment]:
    """Return the assignments that put ``wrap(hook)`` in the place of each backward hook of ``layers``."""
    return [
        (vars(layer), name, OrderedDict((key, wrap(hook)) for key, hook in hooks.items()))
        for layer in layers
        for name in ("_backward_hooks", "_backward_pre_hooks")
        if (hooks := vars(layer)[name])
    ]
