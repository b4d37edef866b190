"""Refuse to run under a DDP wrapper that does not know all of a model's tensors, so that the ranks would drift."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._torch.compiler import run_while_compiling
from .._torch.ddp import running_ddp, unknown_to


class Model(Protocol):
    """A flat model, or an ordinary one that has been split."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def registry(self) -> Mapping[str, Tensor | None]:
        """The parameters that may train, by name."""

    def hook_buffer_paths(self) -> Sequence[str]:
        """Return the paths of the buffers that flatparam has added."""


# By model: the ids of the wrapper and the tensors that last passed the check.
_checked: weakref.WeakKeyDictionary[Model, tuple[int, ...]] = weakref.WeakKeyDictionary()


def watch_ddp(model: Model) -> None:
    """Register ``model``, which ``check_known_to_ddp`` needs once."""
    _checked[model] = ()


def check_known_to_ddp(model: Model) -> None:
    name = _first_unknown_in_any_model() if is_dynamo_compiling() else _first_unknown(model)
    if name:
        raise RuntimeError(
            f"DistributedDataParallel does not know of {name!r}, so the ranks would drift apart. It was built "
            "before a split, a merge, a requires_grad_() or a backward weight. Make such changes first, or wrap "
            "the model again after them. MaskedOptimizer.reselect needs no new wrapper."
        )


def _first_unknown(model: Model) -> str:
    """Return the name of a tensor of ``model`` that the running DDP wrapper should know and does not, or ""."""
    ddp = running_ddp()
    if ddp is None:
        return ""
    tensors = {key: p for key, p in model.registry.items() if p is not None and p.requires_grad}
    tensors |= {path: model.module.get_buffer(path) for path in model.hook_buffer_paths()}
    ids = (id(ddp), *map(id, tensors.values()))
    if ids != _checked[model]:
        is_wrapped = any(module is model.module for module in ddp.modules())
        unknown = unknown_to(ddp, tensors) if is_wrapped else []
        if unknown:
            return unknown[0]
        _checked[model] = ids
    return ""


@run_while_compiling
def _first_unknown_in_any_model() -> str:
    """Each change that matters makes the compiler trace again, so a check at that time is enough."""
    ddp = running_ddp()
    wrapped = set() if ddp is None else set(ddp.modules())
    names = [_first_unknown(model) for model in list(_checked) if model.module in wrapped]
    return next(filter(None, names), "")
