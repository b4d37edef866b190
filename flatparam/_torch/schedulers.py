"""Run a learning-rate scheduler without touching it or its optimizer.

A scheduler has no public way to tell a later step's values. Upstream: no request for one is known.
"""

import copy
from collections.abc import Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .optimizers import Options


def copy_without_parameters(
    optimizer: Optimizer, groups: list[Options], schedulers: Sequence[LRScheduler]
) -> list[LRScheduler]:
    """Return copies of the ``schedulers`` of ``optimizer``, which write into ``groups`` instead."""
    stand_in = _GroupsOnly()
    stand_in.param_groups = groups
    stand_in.defaults = dict(optimizer.defaults)
    return copy.deepcopy(list(schedulers), {id(optimizer): stand_in})


class _GroupsOnly:
    """All that a scheduler reads of its optimizer. The private flags tell it that steps are taken as it expects."""

    param_groups: list[Options]
    defaults: Options
    _opt_called = True

    def step(self) -> None:
        pass

    vars(step)["_wrapped_by_lr_sched"] = True


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
