"""A FlatModule that builds its own layers and has its own ``forward``."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._model.flat_module import FlatModule, state_of
from .._stored.names import stored
from .._torch.modules import INTERNALS, child_slots, has_member
from .._torch.overrides import OVERRIDDEN

_YIELDING = "mask", "mask_grad", "merge", "reset", "split", "trace", "unflatten"
_TORCHS = INTERNALS | OVERRIDDEN | {"_is_replica", "_former_parameters"}


@stored("Body")
class LayerContainer(nn.Module):
    """Holds such layers, so that they are flattened, saved and replicated as any wrapped module is. It never runs."""


def container_of(net: nn.Module) -> LayerContainer | None:
    body = child_slots(net).get("module") if is_dynamo_compiling() or vars(net) else None  # none before __init__
    return body if isinstance(body, LayerContainer) else None


class _Yielding:
    """A method that gives way to a layer or tensor of its name, such as a ``mask`` or an ``unflatten``."""

    def __init__(self, name: str, method: Any) -> None:
        self._name, self._method = name, method

    def __get__(self, net: Any, kind: type) -> Any:
        body = None if net is None else container_of(net)
        return getattr(body, self._name) if body and _holds(body, self._name) else self._method.__get__(net, kind)


class ContainerBackedModule(FlatModule):
    """If it has a body, it keeps its layers, tensors and other attributes there, and reaches them as its own."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _YIELDING if not cls.__module__.startswith("flatparam.") else ():
            if getattr(getattr(cls, name), "__module__", "").startswith("flatparam."):
                setattr(cls, name, _Yielding(name, getattr(cls, name)))

    def __getattr__(self, name: str) -> Any:
        body = container_of(self)
        return getattr(body, name) if body is not None and _holds(body, name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        body, is_member = container_of(self), isinstance(value, nn.Module | nn.Parameter | nn.Buffer)
        if body is not None and name == "flat_w" and self._flat_core is not None:
            name = "flat_param"
        replicating = name == "module" and self._flat_core is not None and state_of(self).replica_scope
        if body is None or replicating or self._manages(name) or not (is_member or _may_move(type(self), name)):
            super().__setattr__(name, value)
        else:
            setattr(self.__home_of(name), name, value)

    def __delattr__(self, name: str) -> None:
        if (body := container_of(self)) is not None and _holds(body, name):
            delattr(body, name)
        else:
            super().__delattr__(name)

    def _runnable(self) -> nn.Module:
        return super()._runnable() if container_of(self) is None else self

    def __home_of(self, name: str) -> nn.Module:
        if (body := container_of(self)) is None:
            return self
        if not _may_move(type(self), name):
            raise ValueError(f"{name!r} cannot name a layer or tensor: {type(self).__name__} uses it. Rename it.")
        return body

    def add_module(self, name: str, module: nn.Module | None) -> None:
        nn.Module.add_module(self.__home_of(name), name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        nn.Module.register_parameter(self.__home_of(name), name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        nn.Module.register_buffer(self.__home_of(name), name, tensor, persistent)

    def get_buffer(self, target: str) -> Tensor:
        body = container_of(self)
        return nn.Module.get_buffer(body if body and has_member(body, target) else self, target)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return nn.Module.named_children(container_of(self) or self)


def _may_move(kind: type, name: str) -> bool:
    return name not in _TORCHS and (name in _YIELDING or not hasattr(kind, name))


def _holds(body: LayerContainer, name: str) -> bool:
    return has_member(body, name) or (name in vars(body) and name not in _TORCHS)
