"""Tell the owner of some parameters when an optimizer steps on them, so that it can reconcile them."""

import weakref
from collections.abc import Iterable, Set
from itertools import chain
from typing import Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from .._torch import patches


class StepListener(Protocol):
    def before_step(self, stepped: Set[int]) -> None:
        """``stepped`` has the ids of all the optimizer's parameters."""

    def after_step(self) -> None: ...


# The ids of each listener's parameters. Other threads and the garbage collector change it at any time. A plain dict
# can be copied atomically, and a WeakKeyDictionary cannot.
_parameter_ids: dict[weakref.ref[StepListener], set[int]] = {}


def listen_to_steps(listener: StepListener, parameters: Iterable[Tensor]) -> None:
    """Have every optimizer that holds one of ``parameters`` tell ``listener`` of its steps, for as long as it lives."""
    patches.hook_optimizer_steps(_before_step, _after_step)
    _parameter_ids[weakref.ref(listener, _parameter_ids.pop)] = set(map(id, parameters))


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if _parameter_ids and not is_dynamo_compiling():
        stepped = _ids_in(optimizer)
        for listener in _listeners_to(stepped):
            listener.before_step(stepped)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if _parameter_ids and not is_dynamo_compiling():
        for listener in _listeners_to(_ids_in(optimizer)):
            listener.after_step()


def _ids_in(optimizer: Optimizer) -> set[int]:
    return set(map(id, chain.from_iterable(group["params"] for group in optimizer.param_groups)))


def _listeners_to(stepped: set[int]) -> list[StepListener]:
    listeners = [reference() for reference, ids in _parameter_ids.copy().items() if not stepped.isdisjoint(ids)]
    return [listener for listener in listeners if listener is not None]
