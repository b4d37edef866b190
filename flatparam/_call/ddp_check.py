"""Refuse to run under a DDP wrapper that would let the ranks drift apart."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._torch.ddp import running_ddp, unsynchronised
from .._torch.transforms import run_while_compiling


class Model(Protocol):
    @property
    def registry(self) -> dict[str, Any]: ...

    @property
    def module(self) -> nn.Module: ...

    def constants(self) -> Sequence[str]: ...


# By model: the wrapper and the tensors that were last found in order.
_checked: weakref.WeakKeyDictionary[Model, tuple[int, ...]] = weakref.WeakKeyDictionary()


def watch_ddp(model: Model) -> None:
    _checked[model] = ()


def check_synchronised(model: Model) -> None:
    if name := _first_unknown_in_any() if is_dynamo_compiling() else _first_unknown(model):
        raise RuntimeError(
            f"DistributedDataParallel does not know of {name!r}, so the ranks would drift apart. It was built "
            "before a split, a merge, a requires_grad_() or a backward weight. Make such changes first, or wrap "
            "the model again after them. MaskedOptimizer.reselect needs no new wrapper."
        )


def _first_unknown(model: Model) -> str:
    if (ddp := running_ddp()) is None:
        return ""
    trainable = {key: p for key, p in model.registry.items() if p is not None and p.requires_grad}
    buffers = {name: model.module.get_buffer(name) for name in model.constants()}
    state = (id(ddp), *map(id, trainable.values()), *map(id, buffers.values()))
    if state != _checked[model]:
        wrapped = any(module is model.module for module in ddp.modules())
        if wrapped and (names := unsynchronised(ddp, trainable, buffers)):
            return names[0]
        _checked[model] = state
    return ""


@run_while_compiling
def _first_unknown_in_any() -> str:
    """Each of those changes makes the compiler trace again, so a check at that time is enough."""
    inside = set(ddp.modules()) if (ddp := running_ddp()) else set()
    return next(filter(None, (_first_unknown(model) for model in list(_checked) if model.module in inside)), "")
