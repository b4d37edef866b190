"""Hyperparameters that may be numbers, tensors, or schedules, which are functions of the number of steps taken."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from .._errors import describe
from .._torch.types import PyTree
from .base import (
    COUNT,
    HyperparameterMap,
    RuleForCompiler,
    RuleState,
    Sharding,
    StateMap,
    UpdateRule,
    for_whole_vector,
    is_counting,
    is_per_entry,
    steps_taken,
    with_count,
    with_int_count,
    without_count,
)

Value = float | Tensor
Hyperparameter = Value | Callable[[int], Value]
# The type of a rule's fields: ``Hyperparameter`` as the user gave them, and ``Value`` within one step.
FieldT = TypeVar("FieldT", bound=Hyperparameter)


def check_hyperparameters(*, at_least: float = 0, below: float = torch.inf, **hyperparameters: object) -> None:
    for name, value in hyperparameters.items():
        if isinstance(value, Tensor) or callable(value):
            continue  # a learned value may go anywhere
        if not isinstance(value, int | float):
            raise TypeError(
                f"{name} must be a number, a tensor or a function of the step, got {describe(value)}. For a list of "
                "values, write lambda step: values[step], or give unroll one rule per step."
            )
        if not at_least <= value < below:
            raise ValueError(f"{name} must be in [{at_least}, {below}), got {value}.")


def is_used(hyperparameter: object) -> bool:
    """Whether it is anything but the number 0. A tensor counts even at zero, where its gradient need not be zero."""
    return not isinstance(hyperparameter, int | float) or hyperparameter != 0


def value_at(name: str, hyperparameter: Hyperparameter, count: int) -> Value:
    if not callable(hyperparameter):
        return hyperparameter
    value = hyperparameter(count)
    if not (isinstance(value, Tensor) or (isinstance(value, int | float) and value >= 0)):
        raise ValueError(f"{name} must give a tensor or a number of at least 0, got {describe(value)} at step {count}.")
    return value


def as_graph_input(value: Value, vector: Tensor) -> Tensor:
    """Return a tensor that acts on ``vector`` as the number ``value`` does. float64 would promote a 0-D one."""
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=torch.float64 if vector.dim() else vector.real.dtype, device="cpu")


def map_hyperparameter(convert: HyperparameterMap, name: str, hyperparameter: Any) -> Any:
    """Return ``hyperparameter`` with ``convert`` applied if it is a tensor, or to each tensor that it gives."""
    if callable(hyperparameter):
        return lambda step: map_hyperparameter(convert, name, hyperparameter(step))
    return convert(name, hyperparameter) if isinstance(hyperparameter, Tensor) else hyperparameter


class ScheduledRule(UpdateRule, Generic[FieldT]):
    """The base of the built-in optimizers. Each is a dataclass of hyperparameters."""

    is_built_in = True
    is_adaptive = True
    __match_args__: ClassVar[tuple[str, ...]]  # the dataclass's fields, in a form that the compiler can read
    state_keys: ClassVar[tuple[str, ...]] = ()  # those that ``update`` needs

    def initial_state(self, vector: Tensor) -> RuleState:
        raise NotImplementedError

    def update(
        self: "ScheduledRule[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        """Take a step. It runs on a copy of the rule in which each schedule has been replaced by its value."""
        raise NotImplementedError

    def init(self, vector: Tensor) -> RuleState:
        state = self.initial_state(vector)
        return with_count(state, 0) if self._has_schedule() else state

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, RuleState]:
        self._check_state(state)
        state = for_whole_vector(state, vector)
        count = self._count_in(state)
        rule = self.at_step(count)
        rule._check_hyperparameters(vector)
        _check_state_device(state, vector)
        moved, state = rule.update(vector, grad, state, inplace)
        return moved, state if count is None else with_count(state, count + 1)

    @property
    def elementwise(self) -> bool:
        return True

    def with_schedules_evaluated(self, state: PyTree) -> UpdateRule | None:
        if not self.elementwise or not isinstance(state, Mapping):
            return None
        if not self._has_schedule():
            return self
        # The result has no schedule, so it counts steps only if the state has a count already.
        return self.at_step(steps_taken(state)) if is_counting(state) else None

    def for_compiler(self, state: PyTree, vector: Tensor) -> RuleForCompiler:
        self._check_state(state)
        count = self._count_in(state)
        values = self.hyperparameters()
        for name, given in values.items():
            value = value_at(name, given, count or 0)
            # A momentum or a decay of 0 stays a number, because it turns its part of the step off.
            may_change = name == "lr" or (callable(given) and is_used(value))
            values[name] = as_graph_input(value, vector) if may_change else value
        if count is None:
            return RuleForCompiler(type(self)(**values), state, {})
        return RuleForCompiler(type(self)(**values), without_count(state), {COUNT: count + 1})

    def hyperparameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}

    def map_tensors(self, convert: HyperparameterMap) -> Self:
        return type(self)(**{name: map_hyperparameter(convert, name, v) for name, v in self.hyperparameters().items()})

    def sharded(self, shard: Sharding) -> Self:
        return self.map_tensors(lambda name, value: _local_rows(name, value, shard))

    def map_state(self, state: PyTree, shard: Sharding, convert: StateMap) -> PyTree:
        if not isinstance(state, Mapping):
            return state
        items = with_int_count(state).items()
        return {key: convert(t, shard) if isinstance(t, Tensor) and t.dim() else t for key, t in items}

    def _has_schedule(self) -> bool:
        return any(callable(value) for value in self.hyperparameters().values())

    def _count_in(self, state: PyTree) -> int | None:
        """Return the number of steps taken, or None if nothing needs them counted."""
        return steps_taken(state) if self._has_schedule() or is_counting(state) else None

    def at_step(self, count: int | None) -> "ScheduledRule[Value]":
        """Return this rule with each schedule replaced by its value. With None, there must be no schedule."""
        if count is None:
            return self  # type: ignore[return-value]
        values = {name: value_at(name, value, count) for name, value in self.hyperparameters().items()}
        return type(self)(**values)  # type: ignore[return-value]

    def _check_state(self, state: PyTree) -> None:
        if self.state_keys and not (isinstance(state, Mapping) and all(key in state for key in self.state_keys)):
            found = f"the keys {list(state)}" if isinstance(state, Mapping) else describe(state)
            raise ValueError(
                f"state must be a dict with {list(self.state_keys)}, got {found}. It is another kind of rule's."
            )

    def _check_hyperparameters(self, vector: Tensor) -> None:
        for name, value in self.hyperparameters().items():
            if isinstance(value, Tensor) and value.dim():
                if value.device != vector.device:
                    raise ValueError(
                        f"{name} is on {value.device}, but the vector is on {vector.device}. Move it there."
                    )
                sizes = zip(reversed(value.shape), reversed(vector.shape), strict=False)
                if any(own != size and own != 1 and size != 1 for own, size in sizes):
                    raise ValueError(
                        f"{name} must broadcast against the shape {tuple(vector.shape)}, got {describe(value)}. For "
                        "a value per tensor, use fp.grouped; for one per step, write lambda step: values[step]."
                    )


def _check_state_device(state: PyTree, vector: Tensor) -> None:
    for key, value in state.items() if isinstance(state, Mapping) else ():
        if is_per_entry(value) and value.device != vector.device:
            raise ValueError(
                f"state has its {key!r} on {value.device}, but the vector is on {vector.device}. Move its tensors "
                "there, or load it with map_location."
            )


def _local_rows(name: str, value: Tensor, shard: Sharding) -> Tensor:
    if value.dim() < len(shard.shape) or len(value) == 1:  # it broadcasts over the rows
        return value
    if value.dim() > len(shard.shape) or len(value) != shard.shape[0]:
        raise ValueError(f"{name} must broadcast to the whole shape, {tuple(shard.shape)}, got {describe(value)}.")
    return shard.local_rows(value)
