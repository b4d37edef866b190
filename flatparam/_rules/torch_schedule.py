"""The options of a ``torch.optim`` optimizer's groups at each later step, as its schedulers would set them."""

import inspect
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._messages import describe
from .._torch.optimizers import Options
from .._torch.schedulers import copy_without_parameters
from .._torch.transforms import tree_map_only, untransformed


def group_options(optimizer: Optimizer) -> list[Options]:
    """Return each group's options. A tensor among them becomes a number, unless it requires grad."""
    options = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return tree_map_only(Tensor, lambda tensor: tensor if tensor.requires_grad else tensor.item(), options)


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
    """Steps copies of the ``schedulers``, as far as it is asked, and remembers what they set."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        self._groups = group_options(optimizer)
        if any(isinstance(group["lr"], Tensor) for group in self._groups):
            raise ValueError(
                "the optimizer's lr requires grad, but its scheduler would overwrite it. To learn a scheduled rate, "
                "give a rule such as fp.adamw a function of the step."
            )
        self._schedulers = copy_without_parameters(optimizer, self._groups, schedulers)
        self._by_step = [self._present_options()]

    def _present_options(self) -> list[Options]:
        return tree_map_only(Tensor, Tensor.item, self._groups)  # which copies the containers too

    def options_at(self, step: int) -> list[Options]:
        while len(self._by_step) <= step:
            with untransformed():
                for scheduler in self._schedulers:
                    scheduler.step()
                self._by_step.append(self._present_options())
        return self._by_step[step]

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a rule from from_optimizer cannot be pickled with its scheduler. Save the optimizer and the scheduler as "
            "they were, and call from_optimizer again."
        )

    def __deepcopy__(self, memo: object) -> "Schedule":
        return self  # what it answers never changes


class OptionKey(NamedTuple):
    """Where a group keeps a rule's field. Some options, such as ``betas``, are tuples."""

    option: str
    position: int | None = None

    def read(self, options: Options) -> object:
        return options[self.option] if self.position is None else options[self.option][self.position]


def scheduled_value(schedule: Schedule, group: int, key: OptionKey, step: int) -> object:
    return key.read(schedule.options_at(step)[group])
