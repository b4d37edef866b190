"""The registries inside ``nn.Module``, where the public iterators hide too much or cost too much."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.stateless import _reparametrize_module

NormWithStatistics = _NormBase


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by key, with the tied and the empty ones."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers by key, with the tied and the empty ones."""
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def place_of(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The owner and the key of the attribute at ``path``."""
    owner, _, key = path.rpartition(".")
    return module.get_submodule(owner), key


def attribute_at(module: nn.Module, path: str) -> Any:
    owner, key = place_of(module, path)
    return getattr(owner, key)


def substituted(module: nn.Module, tensors: dict[str, Tensor]) -> AbstractContextManager[None]:
    """``functional_call``'s substitution, as a context."""
    return _reparametrize_module(module, tensors, tie_weights=False)


@contextmanager
def private_forward_hooks(hooks: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Run each hook after its module. DataParallel replicas share the dict that torch registers in."""
    shared = {module: module._forward_hooks for module in hooks}
    try:
        for module, hook in hooks.items():
            module._forward_hooks = OrderedDict({**shared[module], -id(hook): hook})
        yield
    finally:
        for module, original in shared.items():
            module._forward_hooks = original
