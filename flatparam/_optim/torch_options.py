"""The options of a ``torch.optim`` optimizer's groups: now, and as its schedulers would set them at later steps."""

import inspect
import math
from collections.abc import Collection, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, NoReturn

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves, tree_map

from .._errors import describe
from .._split.optimizer_hooks import CHECKSUM_KEYS
from .._torch.optimizers import Options, copy_without_parameters
from .._torch.transforms import untransformed

# These choose a kernel, or are notes of torch's own. None of them changes a step.
_WITHOUT_EFFECT = {"foreach", "fused", "capturable", "differentiable", "param_names", *CHECKSUM_KEYS}
_SCHEDULERS_NOTES = {"max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def group_options(optimizer: Optimizer, known: Collection[str]) -> list[Options]:
    """Return a copy of each group's options. Raise if one that is not ``known`` may change the steps."""
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    arguments = inspect.signature(type(optimizer)).parameters
    for group in groups:
        for key, value in group.items():
            is_note = key in _SCHEDULERS_NOTES or key.startswith("initial_") or isinstance(value, str)
            # A new option of torch's leaves the steps as they were while it has its default.
            is_harmless = value is arguments[key].default if key in arguments else is_note
            if key not in known and key not in _WITHOUT_EFFECT and not is_harmless:
                raise ValueError(
                    f"optimizer has the option {key!r}, which from_optimizer does not know, with {describe(value)}. If "
                    "it has no effect on the steps, delete it from optimizer.param_groups."
                )
    return [_plain_options(group, known) for group in groups]


def _plain_options(group: Options, known: Collection[str]) -> Options:
    """Return a copy of ``group`` in which each ``known`` option is of Python's own types, unless it requires grad."""
    return {key: tree_map(partial(_plain, key), value) if key in known else value for key, value in group.items()}


def _plain(key: str, value: Any) -> object:
    if value is None or type(value) in (bool, int, float, str) or getattr(value, "requires_grad", False):
        return value
    if isinstance(value, Tensor) or type(value).__module__ == "numpy":
        if math.prod(value.shape) == 1:
            return _plain(key, value.item())
    elif isinstance(value, Real):
        return float(value)
    raise TypeError(f"the optimizer's {key} must be a number, got {describe(value)}. Convert it with float().")


def check_scheduler(scheduler: object) -> None:
    if not isinstance(scheduler, LRScheduler):
        raise TypeError(
            f"scheduler must be one of torch.optim.lr_scheduler, got {describe(scheduler)}. If Accelerate has wrapped "
            "it, pass its .scheduler. Otherwise write it as a LambdaLR."
        )
    if set(inspect.signature(scheduler.step).parameters) - {"epoch", "args", "kwargs"}:
        raise TypeError(
            f"{type(scheduler).__name__} depends on more than the number of steps, so it is not supported. Record the "
            "rates of your run, and give them to a LambdaLR."
        )


class Schedule:
    """Steps copies of the ``schedulers``, as far as it is asked, and remembers what they set.

    Args:
        groups: The present ``group_options``.
        known: The options that a rule reads.
    """

    def __init__(self, groups: list[Options], known: Collection[str], schedulers: Sequence[LRScheduler]) -> None:
        if any(isinstance(group["lr"], Tensor) for group in groups):
            raise ValueError(
                "the optimizer's lr requires grad, but its scheduler would overwrite it. To learn a scheduled rate, "
                "give a rule such as fp.adamw a function of the step."
            )
        self._known = known
        self._by_step = [groups]
        self._groups = [dict(group) for group in groups]
        self._schedulers = copy_without_parameters(schedulers, self._groups)

    def options_at(self, step: int) -> list[Options]:
        while len(self._by_step) <= step:
            with untransformed():
                for scheduler in self._schedulers:
                    scheduler.step()
                groups = [_plain_options(group, self._known) for group in self._groups]
            self._check_fixed_options(groups)
            self._by_step.append(groups)
        return self._by_step[step]

    def _check_fixed_options(self, groups: list[Options]) -> None:
        for first, group in zip(self._by_step[0], groups, strict=True):
            for key in self._known:
                if not can_be_scheduled(key, first[key]) and group[key] is not first[key] and group[key] != first[key]:
                    raise ValueError(f"scheduler changes {key!r}, which a rule keeps fixed. Make two unroll calls.")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a rule from from_optimizer cannot be pickled with its scheduler. Save the optimizer and the scheduler as "
            "they were, and call from_optimizer again."
        )

    def __deepcopy__(self, memo: object) -> "Schedule":
        return self  # what it answers never changes


def can_be_scheduled(option: str, value: object) -> bool:
    """A scheduler may set more than the rate. OneCycleLR sets the momentum too."""
    return not option.startswith("ns_") and all(type(each) in (int, float) for each in tree_leaves(value))


class OptionKey(NamedTuple):
    """Where a group keeps a rule's field. Some options, such as ``betas``, are tuples."""

    option: str
    position: int | None = None

    def read(self, options: Options) -> object:
        return options[self.option] if self.position is None else options[self.option][self.position]


def scheduled_value(schedule: Schedule, group: int, key: OptionKey, step: int) -> object:
    return key.read(schedule.options_at(step)[group])
