"""Refuse to run under a DDP wrapper that does not know all of a model's tensors, or whose ranks' selections differ."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from .._torch import patches
from .._torch.compiler import run_while_compiling
from .._torch.distributed import running_ddp, unknown_parameters


class Model(Protocol):
    """A flat model, or an ordinary one that has been split."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def registry(self) -> Mapping[str, Tensor | None]:
        """The parameters that may train, by name."""

    def selection_checksum(self) -> int:
        """Return a checksum of the selection, or 0 if there is none."""


# By model: the ids of the wrapper and the tensors that last passed the check.
_checked: weakref.WeakKeyDictionary[Model, tuple[int, ...]] = weakref.WeakKeyDictionary()
# By model: the wrapper that was last made around it.
_wrappers: weakref.WeakKeyDictionary[Model, weakref.ref[DistributedDataParallel]] = weakref.WeakKeyDictionary()


def watch_ddp(model: Model) -> None:
    """Register ``model``, which ``check_known_to_ddp`` needs once."""
    _checked[model] = ()
    patches.hook_ddp_construction(_on_wrapping)


def _on_wrapping(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """Compare the ranks' selections before DDP broadcasts the first rank's leaves into the others' entries."""
    wrapped = set(module.modules())
    models = [model for model in list(_checked) if model.module in wrapped]
    _wrappers.update(dict.fromkeys(models, weakref.ref(ddp)))
    if checksum := sum(model.selection_checksum() for model in models):
        check_same_selection(checksum, [ddp.process_group], next(module.parameters()).device)


def check_same_selection_in_ddp(model: Model, checksum: int) -> None:
    """If ``model`` has a DDP wrapper, raise unless all its ranks call this with the same ``checksum``."""
    ddp = _wrappers[model]() if model in _wrappers else None
    if ddp is not None:
        check_same_selection(checksum, [ddp.process_group], next(ddp.parameters()).device)


def check_same_selection(checksum: int, groups: Sequence["dist.ProcessGroup"], device: torch.device) -> None:
    extremes = torch.tensor([checksum, -checksum], device=device)
    for group in groups:
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.tolist() != [checksum, -checksum]:
        raise RuntimeError(
            "the ranks have different selections, so their weights would be mixed up. Choose the entries on one rank "
            "and broadcast them, or choose from values that all ranks share, such as scores after dist.all_reduce."
        )


def check_known_to_ddp(model: Model) -> None:
    name = _first_unknown_in_any_model() if is_dynamo_compiling() else _first_unknown(model)
    if name:
        raise RuntimeError(
            f"DistributedDataParallel does not know of {name!r}, so the ranks would drift apart. It was built "
            "before a split, a merge or a requires_grad_(). Make such changes first, or wrap the model again after "
            "them. MaskedOptimizer.reselect needs no new wrapper on a flat model, nor while the same tensors are "
            "selected, with slices of the same shapes."
        )


def _first_unknown(model: Model) -> str:
    """Return the name of a tensor of ``model`` that the running DDP wrapper should know and does not, or ""."""
    ddp = running_ddp()
    if ddp is None:
        return ""
    tensors = {key: p for key, p in model.registry.items() if p is not None and p.requires_grad}
    ids = (id(ddp), *map(id, tensors.values()))
    if ids != _checked[model]:
        is_wrapped = any(module is model.module for module in ddp.modules())
        unknown = unknown_parameters(ddp, tensors) if is_wrapped else []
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
