"""``Rule``, which users implement, and ``UpdateRule``, which is all that the loop knows of a rule.

An ``UpdateRule`` is a tree of frozen dataclasses. Each field is a hyperparameter, another rule or a fixed setting, so
``clip(adam(0.1), 1.0)`` is ``Clip(rule=Adam(lr=0.1, ...), max_norm=1.0)``. The walks of that tree are written once,
here, and serve masks, shards and the compiler. A rule holds no state. That is a second tree (``state.py``), which
``step`` gets and returns.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from .._errors import describe
from .._ranks import Shard
from .._torch.types import PyTree
from .schedules import FieldT, HyperparameterMap, Value, as_graph_input, map_hyperparameter, value_at
from .state import (
    COUNT,
    Counts,
    RuleState,
    for_whole_vector,
    is_counting,
    is_per_entry,
    steps_taken,
    with_count,
    with_int_count,
    without_count,
)


@runtime_checkable
class Rule(Protocol):
    """An update rule for ``unroll``. Both methods are pure: they return new tensors and change none.

    >>> class Signs:
    ...     def init(self, vector):
    ...         return ()
    ...
    ...     def step(self, vector, grad, state):
    ...         return vector - grad.sign(), state
    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(2), Signs()).vector
    tensor([-2.])
    """

    def init(self, vector: Tensor, /) -> PyTree:
        """The state before the first step: tensors in any nest of tuples, lists and dicts."""

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, /) -> tuple[Tensor, PyTree]:
        """The next vector and the next state."""


# Gets a tensor of a state that has one entry for each weight, and its sharding.
StateMap = Callable[[Tensor, Shard], Tensor]


class RuleForCompiler(NamedTuple):
    """A rule and its state for one step, with nothing in them that would force a new compilation at the next."""

    rule: "UpdateRule"  # its rate, and the values of its schedules, are tensors
    state: PyTree  # without its counts
    next_counts: Counts  # for the state after the step


class UpdateRule:
    """A rule as the loop sees it. The defaults assume nothing about what it does."""

    __match_args__: ClassVar[tuple[str, ...]]  # the dataclass's field names, in a form that the compiler can read

    # These three are asked only of rules that wrap no others.
    is_built_in: ClassVar[bool] = False  # it is one of flatparam's optimizers
    needs_matrix: ClassVar[bool] = False  # it cannot step a 1-D tensor, as Muon cannot
    is_adaptive: ClassVar[bool] = False  # it divides by the gradient's size, and so magnifies rounding errors

    def init(self, vector: Tensor) -> PyTree:
        raise NotImplementedError

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        """Return the next vector and state.

        With ``inplace``, the caller has no further use for ``state``, so the rule may overwrite it. A backward pass
        that frees the graph may then overwrite the new state and its gradients too.
        """
        raise NotImplementedError

    def check_state(self, state: PyTree) -> None:
        """Raise if this rule cannot go on from ``state``."""

    def count_in(self, state: PyTree) -> int | None:
        """Return the number of steps taken, or None if this rule does not count them."""
        return steps_taken(state) if self.has_schedule() or (self.is_built_in and is_counting(state)) else None

    @property
    def elementwise(self) -> bool:
        """Whether the rule can run on a mask's entries alone, and give them the same values as on the whole vector."""
        return False

    def with_schedules_evaluated(self, state: PyTree) -> "UpdateRule | None":
        """Return this rule with each schedule replaced by its value for this step, or None if it is not elementwise.

        Several tensors can then be joined into one vector for it, as ``grouped`` does.
        """
        return None

    def state_kind(self) -> object:
        """Return a value that is equal for rules which can take over each other's state."""
        return type(self)

    def sharded(self, shard: Shard) -> "UpdateRule":
        """Return a rule that takes the same steps, given only this rank's rows of the vector and the gradient."""
        return _GatheredRule(self, shard)

    def map_state(self, state: PyTree, shard: Shard, convert: StateMap) -> PyTree:
        """Return ``state`` with ``convert`` applied to each tensor that is sharded. By default, none is."""
        return with_int_count(state)

    # The tree.

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}

    def hyperparameters(self) -> dict[str, Any]:
        """Return the values that the user has chosen for this rule, without those of its children."""
        return {}

    def all_hyperparameter_values(self) -> Iterator[Any]:
        """Yield those values, and then the children's. A rule that several parts share counts once."""
        yield from self.hyperparameters().values()
        for child in dict.fromkeys(self.children()):
            yield from child.all_hyperparameter_values()

    def has_schedule(self) -> bool:
        return any(callable(value) for value in self.hyperparameters().values())

    def children(self) -> list["UpdateRule"]:
        """Return the rules that this one wraps."""
        return [value for value in self.fields().values() if isinstance(value, UpdateRule)]

    def innermost_rules(self) -> Iterator["UpdateRule"]:
        """Yield the rules within this one that wrap no others."""
        children = self.children()
        if not children:
            yield self
        for child in children:
            yield from child.innermost_rules()

    def map_tensors(self, convert: HyperparameterMap) -> Self:
        """Return this ``elementwise`` rule with each tensor hyperparameter converted, also in its children."""
        fields = self.fields()
        fields |= {name: rule.map_tensors(convert) for name, rule in fields.items() if isinstance(rule, UpdateRule)}
        fields |= {name: map_hyperparameter(convert, name, value) for name, value in self.hyperparameters().items()}
        return type(self)(**fields)

    def for_compiler(self, state: PyTree, vector: Tensor) -> RuleForCompiler:
        """Return the step from ``state`` in a form for ``compile=True``. It reads no value of ``vector``."""
        self.check_state(state)
        count = self.count_in(state)
        fields = self.fields()
        next_counts: Counts = {}
        for name, rule in fields.items():
            if isinstance(rule, UpdateRule):  # it shares this rule's state
                fields[name], state, next_counts = rule.for_compiler(state, vector)
        for name, given in self.hyperparameters().items():
            value = value_at(name, given, count or 0)
            # A momentum of 0, or a max_norm of inf, stays a number, because it turns its part of the step off.
            may_change = name == "lr" or (callable(given) and (isinstance(value, Tensor) or 0 < value < torch.inf))
            fields[name] = as_graph_input(value, vector) if may_change else value
        if count is not None:
            state, next_counts = without_count(state), next_counts | {COUNT: count + 1}
        return RuleForCompiler(type(self)(**fields), state, next_counts)


@dataclass(frozen=True, eq=False)
class UserRule(UpdateRule):
    """A ``Rule`` of the user's. The walks of the tree do not look into it."""

    rule: Rule

    def init(self, vector: Tensor) -> PyTree:
        return self.rule.init(vector)

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        return self.rule.step(vector, grad, state)

    def state_kind(self) -> object:
        return type(self.rule)


@dataclass(frozen=True, eq=False)
class _GatheredRule(UpdateRule):
    """Runs ``rule`` on the whole vector on every rank, because it may look at any entry."""

    rule: UpdateRule
    shard: Shard

    def init(self, vector: Tensor) -> PyTree:
        return self.rule.init(self.shard.all_gather(vector))

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        moved, state = self.rule.step(self.shard.all_gather(vector), self.shard.all_gather(grad), state)
        if moved.shape != self.shard.shape:
            raise ValueError(f"rule must keep the shape {tuple(self.shard.shape)}, but gave {describe(moved)}.")
        return self.shard.local_rows(moved).clone(), state  # a view would keep the whole vector alive


def as_update_rule(rule: Rule) -> UpdateRule:
    return rule if isinstance(rule, UpdateRule) else UserRule(rule)


def as_given(rule: UpdateRule) -> Rule:
    """The inverse of ``as_update_rule``."""
    return rule.rule if isinstance(rule, UserRule) else rule


def is_rule(rule: object) -> bool:
    return hasattr(rule, "init") and hasattr(rule, "step")  # the compiler cannot trace isinstance with a protocol


def check_rule(rule: object, argument: str) -> None:
    if not is_rule(rule):
        raise TypeError(f"{argument} must be a rule such as fp.sgd(0.1), got {describe(rule)}.")


def check_moved(vector: Tensor, moved: Tensor) -> None:
    """Raise unless ``moved``, which a rule has made from ``vector``, is like it."""
    if moved.shape != vector.shape or moved.dtype != vector.dtype:
        raise ValueError(
            f"rule turned the vector, {describe(vector)}, into {describe(moved)}. Give each tensor "
            "hyperparameter the vector's dtype, and a shape that broadcasts to the vector's."
        )


class BuiltInRule(UpdateRule, Generic[FieldT]):
    """The base of the built-in optimizers. Each is a dataclass of hyperparameters."""

    is_built_in = True
    is_adaptive = True
    state_keys: ClassVar[tuple[str, ...]] = ()  # those that ``update`` needs

    def initial_state(self, vector: Tensor) -> RuleState:
        raise NotImplementedError

    def update(
        self: "BuiltInRule[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        """Take a step. It runs on a copy of the rule in which each schedule has been replaced by its value."""
        raise NotImplementedError

    def init(self, vector: Tensor) -> RuleState:
        self._check_real(vector)
        state = self.initial_state(vector)
        return with_count(state, 0) if self.has_schedule() else state

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, RuleState]:
        self.check_state(state)
        self._check_real(vector)
        state = for_whole_vector(state, vector)
        count = self.count_in(state)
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
        if not self.has_schedule():
            return self
        # The result has no schedule, so it counts steps only if the state has a count already.
        return self.at_step(steps_taken(state)) if is_counting(state) else None

    def hyperparameters(self) -> dict[str, Any]:
        return self.fields()

    def sharded(self, shard: Shard) -> Self:
        return self.map_tensors(lambda name, value: _local_rows(name, value, shard))

    def map_state(self, state: PyTree, shard: Shard, convert: StateMap) -> PyTree:
        if not isinstance(state, Mapping):
            return state
        items = with_int_count(state).items()
        return {key: convert(t, shard) if isinstance(t, Tensor) and t.dim() else t for key, t in items}

    def at_step(self, count: int | None) -> "BuiltInRule[Value]":
        """Return this rule with each schedule replaced by its value. With None, there must be no schedule."""
        if count is None:
            return self  # type: ignore[return-value]
        values = {name: value_at(name, value, count) for name, value in self.hyperparameters().items()}
        return type(self)(**values)  # type: ignore[return-value]

    def check_state(self, state: PyTree) -> None:
        if self.state_keys and not (isinstance(state, Mapping) and all(key in state for key in self.state_keys)):
            found = f"the keys {list(state)}" if isinstance(state, Mapping) else describe(state)
            raise ValueError(
                f"state must be a dict with {list(self.state_keys)}, got {found}. It is another kind of rule's."
            )

    def _check_real(self, vector: Tensor) -> None:
        if self.is_adaptive and vector.is_complex():
            raise TypeError(f"adaptive rules need a real vector, got {describe(vector)}. Use fp.sgd.")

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


def _local_rows(name: str, value: Tensor, shard: Shard) -> Tensor:
    if value.dim() < len(shard.shape) or len(value) == 1:  # it broadcasts over the rows
        return value
    if value.dim() > len(shard.shape) or len(value) != shard.shape[0]:
        raise ValueError(f"{name} must broadcast to the whole shape, {tuple(shard.shape)}, got {describe(value)}.")
    return shard.local_rows(value)
