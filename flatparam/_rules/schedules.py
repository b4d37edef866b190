"""Hyperparameters that may be numbers, tensors, or functions of the number of steps taken."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._messages import describe

Hyperparameter = float | Tensor | Callable[[int], float | Tensor]
RuleState = dict[str, Any]

# An empty tensor with one row per step. Unlike a value, a shape stays a Python int under vmap and the compiler.
# A sharded state has the int itself.
COUNT = "steps_taken"
# The indices of the entries that a state is for, if not for all.
SELECTED = "selected"


def is_per_entry(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 1


def widened(state: Any, vector: Tensor) -> Any:
    """``state`` for all of ``vector``, with zeros for the entries that it has left out."""
    if not isinstance(state, Mapping) or SELECTED not in state:
        return state
    index, zeros = state[SELECTED].long(), torch.zeros_like(vector)
    rest = {key: value for key, value in state.items() if key != SELECTED}
    return {key: zeros.index_copy(0, index, value) if is_per_entry(value) else value for key, value in rest.items()}


def steps_taken(state: Mapping[str, Any]) -> int:
    if COUNT in state:
        return state[COUNT] if isinstance(state[COUNT], int) else state[COUNT].shape[-2]
    if "step" in state:  # Adam's own count
        return int(state["step"])
    if not is_dynamo_compiling():
        warnings.warn(
            "state comes from a rule with no schedule, which counts no steps, so the schedule starts at 0. To count "
            "from the beginning, give the earlier rule a function too, such as lambda step: 0.1.",
            stacklevel=1,
        )
    return 0


def is_counting(state: Mapping[str, Any]) -> bool:
    return isinstance(state, Mapping) and COUNT in state


def with_count(state: Mapping[str, Any], count: int) -> RuleState:
    return {**state, COUNT: torch.empty(count, 0, device="cpu")}


def value_at(name: str, hyperparameter: Any, count: int) -> Any:
    if not callable(hyperparameter):
        return hyperparameter
    value = hyperparameter(count)
    if not isinstance(value, Tensor | int | float) or (not isinstance(value, Tensor) and not value >= 0):
        raise ValueError(f"{name} must give a tensor or a number of at least 0, got {describe(value)} at step {count}.")
    return value


def check(*, below: float = torch.inf, **hyperparameters: object) -> None:
    for name, value in hyperparameters.items():
        if isinstance(value, Tensor) or callable(value):
            continue  # a learned value may go anywhere
        if not isinstance(value, int | float):
            raise TypeError(
                f"{name} must be a number, a tensor or a function of the step, got {describe(value)}. For a list of "
                "values, write lambda step: values[step], or give unroll one rule per step."
            )
        if not 0 <= value < below:
            raise ValueError(f"{name} must be in [0, {below}), got {value}.")


def used(hyperparameter: Hyperparameter) -> bool:
    """A tensor counts even at zero, where its gradient need not be."""
    return not isinstance(hyperparameter, int | float) or hyperparameter != 0


class Scheduled:
    """A dataclass rule whose ``update`` sees each field that is a schedule at its present value."""

    needs: ClassVar[tuple[str, ...]] = ()  # in its state

    def start(self, vector: Tensor) -> RuleState:
        raise NotImplementedError

    def update(self, vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        raise NotImplementedError

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}  # type: ignore[attr-defined]

    def with_tensors(self, convert: Callable[[str, Tensor], Tensor]) -> Self:
        """This rule with ``convert(name, tensor)`` for each tensor that is a field, or that a schedule gives."""

        def converted(name: str, value: Any) -> Any:
            if callable(value):
                return lambda step: converted(name, value(step))
            return convert(name, value) if isinstance(value, Tensor) else value

        return type(self)(**{name: converted(name, value) for name, value in self.fields().items()})

    def _has_schedule(self) -> bool:
        return any(callable(value) for value in self.fields().values())

    def init(self, vector: Tensor) -> RuleState:
        return with_count(self.start(vector), 0) if self._has_schedule() else self.start(vector)

    def step(self, vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        if self.needs and (not isinstance(state, Mapping) or any(key not in state for key in self.needs)):
            found = f"the keys {list(state)}" if isinstance(state, Mapping) else describe(state)
            raise ValueError(
                f"state must be a dict with {list(self.needs)}, got {found}. It is another kind of rule's."
            )
        state = widened(state, vector)
        if not (self._has_schedule() or is_counting(state)):
            return self.update(vector, grad, state)
        count = steps_taken(state)
        present = type(self)(**{name: value_at(name, value, count) for name, value in self.fields().items()})
        moved, state = present.update(vector, grad, state)
        return moved, with_count(state, count + 1)
