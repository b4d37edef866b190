"""Refuse a DDP wrapper that would let the ranks drift apart: it lacks a tensor or a call, or selections differ."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from .._torch import patches
from .._torch.autograd import accumulates_into, pass_number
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
_bypasses: weakref.WeakKeyDictionary[Model, "_BypassCheck"] = weakref.WeakKeyDictionary()


def watch_ddp(model: Model) -> None:
    """Register ``model``, which ``check_known_to_ddp`` needs once."""
    _checked[model] = ()
    _bypasses[model] = _BypassCheck()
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
    _bypasses[model].has_run |= torch.is_grad_enabled()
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
    models = [model for model in list(_checked) if model.module in wrapped]
    for model in models:
        _bypasses[model].is_off = True
    names = [_first_unknown(model) for model in models]
    return next(filter(None, names), "")


class _BypassCheck:
    """Inside ``unroll``, a call of a DDP wrapper goes straight to its model. So the wrapper needs another call."""

    def __init__(self) -> None:
        self.is_off = False  # compiled calls cannot be counted
        self.has_run = False  # with gradients, since the last backward pass through such a loop
        self._checked_pass = -1

    def __call__(self, ddp: DistributedDataParallel, grads: object) -> None:
        """A hook for the loop's results. Raise if ``ddp`` will not average the gradient of this pass."""
        if self.is_off or pass_number() == self._checked_pass or not any(map(accumulates_into, ddp.parameters())):
            return
        has_run, self.has_run, self._checked_pass = self.has_run, False, pass_number()
        if ddp.require_backward_grad_sync and not has_run:
            raise RuntimeError(
                "DistributedDataParallel would not average this gradient, so the ranks would drift apart. It was "
                "called only inside unroll, where each rank works alone. Take the outer loss through it too, or run "
                "the loop in the forward of a module that it wraps."
            )


def bypass_check(model: Model, ddp: DistributedDataParallel) -> Callable[[object], None]:
    return partial(_bypasses[model], ddp)
