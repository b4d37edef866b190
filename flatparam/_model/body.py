"""A FlatModule that builds its own layers and has its own ``forward``."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._stored.names import stored
from .._torch.modules import child_slots, has_member
from .flat_module import FlatModule, core_of


@stored("Body")
class Body(nn.Module):
    """Holds such layers, so that they are flattened, saved and replicated as any wrapped module is. It never runs."""


def body_of(net: nn.Module) -> Body | None:
    body = child_slots(net).get("module") if vars(net) else None
    return body if isinstance(body, Body) else None


class Embodied(FlatModule):
    """If it has a body, it keeps its layers, parameters and buffers there, and reaches them as its own."""

    def __getattr__(self, name: str) -> Any:
        body = body_of(self)
        return getattr(body, name) if body is not None and has_member(body, name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        body = body_of(self)
        its_own = self._core is not None and (self._manages(name) or (name == "module" and core_of(self).replica_scope))
        is_member = isinstance(value, nn.Module | nn.Parameter | nn.Buffer)
        if body is None or its_own or not (is_member or has_member(body, name)):
            super().__setattr__(name, value)
        else:
            setattr(self._home_of(name), name, value)
            vars(self).pop(name, None)

    def __delattr__(self, name: str) -> None:
        if (body := body_of(self)) is not None and has_member(body, name):
            delattr(body, name)
        else:
            super().__delattr__(name)

    def _home_of(self, name: str) -> nn.Module:
        if (body := body_of(self)) is None:
            return self
        if hasattr(type(self), name):
            raise ValueError(f"{name!r} cannot name a layer or tensor: {type(self).__name__} uses it. Rename it.")
        return body

    def add_module(self, name: str, module: nn.Module | None) -> None:
        nn.Module.add_module(self._home_of(name), name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        nn.Module.register_parameter(self._home_of(name), name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        nn.Module.register_buffer(self._home_of(name), name, tensor, persistent)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return nn.Module.named_children(self if (body := body_of(self)) is None else body)
