"""Checks of ``unroll``'s arguments."""

import os
import re
import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._call.scope import StepContext
from .._messages import describe, did_you_mean
from .._rules.composed import basic_rules
from .._rules.optimizers import Rule, is_rule
from .._rules.schedules import Scheduled, used
from .._slices.selectors import check_mask
from .._torch.transforms import transformed

_MODES = ("full", "recompute", "first_order")


def check_precision(rules: Any, vector: Tensor, step: StepContext) -> None:
    if not (step.half_precision or vector.element_size() <= 2):
        return
    every = [basic for rule in ([rules] if is_rule(rules) else rules) for basic in basic_rules(rule)]
    if any(isinstance(basic, Scheduled) and not used(getattr(basic, "eps_root", 1)) for basic in every):
        warnings.warn(
            "an adaptive rule with no eps_root is being differentiated in half precision, where its meta-gradient is "
            "mostly rounding noise. Give the rule an eps_root such as 1e-6, or use torch.no_grad() if no "
            "meta-gradient is needed.",
            RuntimeWarning,
            stacklevel=5,
        )


def rule_at(rule: Rule | Sequence[Rule], index: int) -> Rule:
    if not isinstance(rule, list | tuple) or is_rule(rule):
        return rule  # type: ignore[return-value]
    if index >= len(rule):
        raise ValueError(f"there are more batches than the {len(rule)} rules. Give one rule, or one per step.")
    return rule[index]


def check_options(
    vector: Tensor, batches: Any, rule: Any, mask: Tensor | None, mode: str, accumulate: Any, on_step: Any
) -> None:
    if not _is_count(accumulate):
        raise ValueError(f"accumulate must be a whole number of batches, at least 1, got {describe(accumulate)}.")
    if on_step is not None and not callable(on_step):
        raise TypeError(f"on_step must be a function of one argument, got {describe(on_step)}.")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}.{did_you_mean(str(mode), _MODES)}")
    if mode == "recompute" and transformed() and torch.is_grad_enabled():
        raise RuntimeError(
            "mode='recompute' needs plain autograd, and cannot run under vmap or torch.func. "
            "Use mode='full' there, or loop over the tasks."
        )
    if batches is None or isinstance(batches, int | dict):
        raise TypeError(f"batches must hold one batch per step, got {describe(batches)}. Write [batch] * steps.")
    if not is_rule(rule):
        for each in rule if isinstance(rule, list | tuple) else [rule]:
            if not is_rule(each):
                raise TypeError(f"rule must be a rule such as fp.sgd(0.1), or a list of them, got {describe(each)}.")
        if isinstance(batches, list | tuple) and batches and on_step is None:
            rule_at(rule, (len(batches) - 1) // accumulate)
    if mask is not None:
        check_mask(mask, vector.numel(), "mask")


def check_long_run(mode: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and mode != "recompute":
            raise ValueError(f"{name} only applies to mode='recompute', got {mode=}. Change the mode, or leave it out.")
    snapshots, offload, on_backward = options.values()
    if snapshots is not None and not _is_count(snapshots):
        raise ValueError(f"snapshots must be a whole number, at least 1, got {describe(snapshots)}.")
    is_folder = isinstance(offload, str | os.PathLike) and not re.fullmatch(r"(cuda(:\d+)?)?", str(offload))
    if not (offload is None or is_folder or offload == torch.device("cpu")):
        raise TypeError(f"offload must be 'cpu' or the path of a folder, got {describe(offload)}.")
    if on_backward is not None and not callable(on_backward):
        raise TypeError(f"on_backward must be a function of a step's index, got {describe(on_backward)}.")


def _is_count(value: Any) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool) and int(value) >= 1
