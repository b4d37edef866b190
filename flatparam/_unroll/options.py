"""``unroll``'s arguments, and their checks."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, cast, get_args

import torch
from torch import Tensor

from .._errors import describe, did_you_mean
from .._optim.base import Rule, UpdateRule, as_update_rule, is_rule
from .._ranks import GroupLike
from .._recompute.offload import Offload
from .._selection.selectors import check_mask
from .._torch.transforms import in_forward_mode, under_transform
from .batches import Accumulate, BatchWeight, count_steps, is_count

UnrollMode = Literal["full", "recompute", "first_order"]
_MODES = get_args(UnrollMode)


class Progress(NamedTuple):
    """What ``on_step`` is told."""

    index: int  # type: ignore[assignment]
    loss: Tensor
    vector: Tensor


class LoopOptions(NamedTuple):
    """The keyword arguments of ``unroll``, but for the state."""

    mask: Tensor | None = None
    mode: UnrollMode = "full"
    has_aux: bool = False
    accumulate: Accumulate = 1
    weight: BatchWeight | None = None
    on_step: Callable[[Progress], object] | None = None
    snapshots: int | None = None
    offload: Offload = None
    on_backward: Callable[[int], object] | None = None
    group: GroupLike = None
    compile: bool = False


class RulePerStep:
    """The rule for each step, from ``unroll``'s ``rule``: one for all steps, or a list with one for each."""

    def __init__(self, rule: Rule | Sequence[Rule]) -> None:
        self._is_list = isinstance(rule, list | tuple) and not is_rule(rule)
        given = cast(Sequence[Rule], rule if self._is_list else [rule])
        for each in given:
            if not is_rule(each):
                raise TypeError(f"rule must be a rule such as fp.sgd(0.1), or a list of them, got {describe(each)}.")
        self.rules = [as_update_rule(each) for each in given]

    def at(self, index: int) -> UpdateRule:
        if not self._is_list:
            return self.rules[0]
        if index >= len(self.rules):
            raise ValueError(
                f"there are more batches than the {len(self.rules)} rules. Give one rule, or one per step."
            )
        return self.rules[index]


def check_options(options: LoopOptions, vector: Tensor, batches: object, rules: RulePerStep) -> None:
    mode = options.mode
    check_accumulate(options.accumulate)
    if options.weight is not None and not callable(options.weight):
        raise TypeError(f"weight must be a function of a batch, got {describe(options.weight)}.")
    if options.on_step is not None and not callable(options.on_step):
        raise TypeError(f"on_step must be a function of one argument, got {describe(options.on_step)}.")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}.{did_you_mean(str(mode), _MODES)}")
    if mode == "recompute" and under_transform() and torch.is_grad_enabled():
        raise RuntimeError(
            "mode='recompute' needs plain autograd, and cannot run under vmap or torch.func. "
            "Use mode='full' there, or loop over the tasks."
        )
    check_batches(batches)
    if isinstance(batches, list | tuple) and batches and options.on_step is None:
        # Too few rules or counts raise now, and not after hours.
        rules.at(max(count_steps(len(batches), options.accumulate) - 1, 0))
    if options.mask is not None:
        check_mask(options.mask, vector.numel(), "mask")
    _check_recompute_options(options)
    if not isinstance(options.compile, bool):
        raise TypeError(f"compile must be True or False, got {describe(options.compile)}.")
    if options.compile and options.group is not None:
        raise ValueError("compile=True cannot wait for the other ranks of group= within a step. Leave one of them out.")
    if options.compile and (under_transform() or in_forward_mode()):
        raise RuntimeError(
            "compile=True needs plain autograd, and cannot run under vmap, torch.func or forward mode. Leave it out, "
            "and put torch.compile around the transformed function."
        )


def check_accumulate(accumulate: object) -> None:
    if not (is_count(accumulate) or (isinstance(accumulate, Iterable) and getattr(accumulate, "ndim", 1) == 1)):
        raise ValueError(
            f"accumulate must be a whole number of batches, at least 1, or one for each step, got "
            f"{describe(accumulate)}."
        )


def check_batches(batches: object) -> None:
    if batches is None or isinstance(batches, int | dict):
        raise TypeError(f"batches must hold one batch per step, got {describe(batches)}. Write [batch] * steps.")


def _check_recompute_options(options: LoopOptions) -> None:
    mode = options.mode
    snapshots = options.snapshots
    offload = options.offload
    for name, value in {"snapshots": snapshots, "offload": offload, "on_backward": options.on_backward}.items():
        if value is not None and mode != "recompute":
            raise ValueError(f"{name} only applies to mode='recompute', got {mode=}. Change the mode, or leave it out.")
    if snapshots is not None and not is_count(snapshots):
        raise ValueError(f"snapshots must be a whole number, at least 1, got {describe(snapshots)}.")
    is_cpu_or_folder = isinstance(offload, str | os.PathLike) and not re.fullmatch(r"(cuda(:\d+)?)?", str(offload))
    if not (offload is None or is_cpu_or_folder or offload == torch.device("cpu")):
        raise TypeError(f"offload must be 'cpu' or the path of a folder, got {describe(offload)}.")
    if options.on_backward is not None and not callable(options.on_backward):
        raise TypeError(f"on_backward must be a function of a step's index, got {describe(options.on_backward)}.")
