"""Tell the owner of some parameters when an optimizer steps on them, so that it can reconcile them."""

import warnings
import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from .._torch import patches
from . import resume_check


class StepListener(Protocol):
    def before_step(self, optimizer: Optimizer) -> None: ...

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
        listeners = _listeners_to(ids_in(optimizer))
        if listeners:
            resume_check.check_before_step(optimizer)
        for listener in listeners:
            listener.before_step(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if _parameter_ids and not is_dynamo_compiling():
        for listener in _listeners_to(ids_in(optimizer)):
            listener.after_step()


def ids_in(optimizer: Optimizer) -> set[int]:
    return set(map(id, chain.from_iterable(group["params"] for group in optimizer.param_groups)))


def _listeners_to(stepped: set[int]) -> list[StepListener]:
    listeners = [reference() for reference, ids in _parameter_ids.copy().items() if not stepped.isdisjoint(ids)]
    return [listener for listener in listeners if listener is not None]


class _StepWarning:
    def __init__(self, message: str) -> None:
        self._message = message

    def before_step(self, optimizer: Optimizer) -> None:
        warnings.warn(self._message, stacklevel=4)

    def after_step(self) -> None:
        pass


# Keeps each _StepWarning alive for as long as its tensor.
_warnings = WeakTensorKeyDictionary()


def warn_when_stepped(parameters: Iterable[Tensor], message: str) -> None:
    """Warn at each step of an optimizer that holds one of ``parameters``, which no longer train anything."""
    for parameter in parameters:
        listen_to_steps(_warnings.setdefault(parameter, _StepWarning(message)), [parameter])
