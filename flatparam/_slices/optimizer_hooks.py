"""Keep leaves and their bases in step with whichever optimizer trains them."""

import weakref
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class StepListener(Protocol):
    def before_step(self) -> None: ...
    def after_step(self) -> None: ...


_ids: weakref.WeakKeyDictionary[StepListener, set[int]] = weakref.WeakKeyDictionary()


def follow(owner: StepListener, parameters: Iterable[Tensor]) -> None:
    """Have every optimizer that holds one of ``parameters`` tell ``owner`` of its steps."""
    _hook_all_optimizers()
    _ids[owner] = set(map(id, parameters))


@cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(partial(_tell, "before_step"))
    register_optimizer_step_post_hook(partial(_tell, "after_step"))


def _tell(method: str, optimizer: Optimizer, *_: Any) -> None:
    if not is_dynamo_compiling():
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for owner, ids in list(_ids.items()):
            if not held.isdisjoint(ids):
                getattr(owner, method)()
