"""Support for a FlatModule subclass that builds its own layers and defines its own ``forward``.

A FlatModule wraps one module. Such a subclass has none to wrap, so it gets an empty ``LayerContainer``, and every
layer, tensor and attribute that it assigns to itself is stored there.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._model.flat_module import FlatModule, state_of
from .._stored.names import stored
from .._torch.modules import INTERNALS, child_slots, has_member
from .._torch.overrides import OVERRIDDEN

# Methods whose names an existing subclass may use for a layer or a tensor.
_SHADOWABLE_METHODS = "mask", "mask_grad", "merge", "reset", "split", "trace", "unflatten"
# Attributes that torch expects on the module itself.
_TORCH_ATTRIBUTES = INTERNALS | OVERRIDDEN | {"_is_replica", "_former_parameters"}


@stored("Body")
class LayerContainer(nn.Module):
    """Holds a subclass's layers, so that they are flattened, saved and replicated as usual. It is never called."""


def container_of(net: nn.Module) -> LayerContainer | None:
    """Return the container of ``net``, or None if it wraps an ordinary module."""
    if not (is_dynamo_compiling() or vars(net)):  # nn.Module.__init__ has not run yet
        return None
    module = child_slots(net).get("module")
    return module if isinstance(module, LayerContainer) else None


class _ShadowableMethod:
    """A descriptor for a method that a layer or tensor of the same name hides, such as a ``mask`` buffer."""

    def __init__(self, name: str, method: Callable[..., object]) -> None:
        self._name = name
        self._method = method

    def __get__(self, net: nn.Module | None, cls: type) -> object:
        container = None if net is None else container_of(net)
        if container is not None and _holds(container, self._name):
            return getattr(container, self._name)
        return self._method.__get__(net, cls)


class ContainerBackedModule(FlatModule):
    """A FlatModule that forwards attribute access to its ``LayerContainer``, if it has one."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("flatparam."):
            return
        for name in _SHADOWABLE_METHODS:
            method = getattr(cls, name)
            if getattr(method, "__module__", "").startswith("flatparam."):  # the user has not overridden it
                setattr(cls, name, _ShadowableMethod(name, method))

    def __getattr__(self, name: str) -> Any:
        container = container_of(self)
        if container is not None and _holds(container, name):
            return getattr(container, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        has_container = container_of(self) is not None
        if has_container and name == "flat_w" and self._flat_core is not None:
            name = "flat_param"
        if has_container and self.__goes_to_container(name, value):
            setattr(self.__owner_for(name), name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        container = container_of(self)
        if container is not None and _holds(container, name):
            delattr(container, name)
        else:
            super().__delattr__(name)

    def __goes_to_container(self, name: str, value: object) -> bool:
        if name == "module" and self._flat_core is not None and state_of(self).replica_scope:
            return False  # DataParallel is giving a replica its container
        if self._manages(name):
            return False
        return isinstance(value, nn.Module | nn.Parameter | nn.Buffer) or _is_free_name(type(self), name)

    def __owner_for(self, name: str) -> nn.Module:
        """Return the module on which to register a member called ``name``."""
        container = container_of(self)
        if container is None:
            return self
        if not _is_free_name(type(self), name):
            raise ValueError(f"{name!r} cannot name a layer or tensor: {type(self).__name__} uses it. Rename it.")
        return container

    def _runnable(self) -> nn.Module:
        return super()._runnable() if container_of(self) is None else self

    def add_module(self, name: str, module: nn.Module | None) -> None:
        nn.Module.add_module(self.__owner_for(name), name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        nn.Module.register_parameter(self.__owner_for(name), name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        nn.Module.register_buffer(self.__owner_for(name), name, tensor, persistent)

    def get_buffer(self, target: str) -> Tensor:
        container = container_of(self)
        owner = container if container is not None and has_member(container, target) else self
        return nn.Module.get_buffer(owner, target)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        container = container_of(self)
        return nn.Module.named_children(self if container is None else container)


def _is_free_name(cls: type, name: str) -> bool:
    """Return whether an instance of ``cls`` can keep an attribute called ``name`` in its container."""
    return name not in _TORCH_ATTRIBUTES and (name in _SHADOWABLE_METHODS or not hasattr(cls, name))


def _holds(container: LayerContainer, name: str) -> bool:
    """Return whether ``container`` has a layer, a tensor or an attribute of the user's called ``name``."""
    return has_member(container, name) or (name in vars(container) and name not in _TORCH_ATTRIBUTES)
