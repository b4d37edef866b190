"""The state of a built-in rule. It is a dict with ``torch.optim``'s keys and two of our own, and users store it.

``Rule``, which users implement, and ``UpdateRule``, which is all that masks, shards and groups know of a rule.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_with_path

from .._errors import describe
from .._torch.types import PyTree

RuleState = dict[str, Any]

# The number of steps taken, if the rule has a schedule. It is kept as the number of rows of an empty tensor: a shape
# stays a Python int under vmap and the compiler, where a value does not.
COUNT = "steps_taken"
# Under a mask: the indices of the entries that the state is for.
SELECTED = "selected"


def is_counting(state: PyTree) -> bool:
    return isinstance(state, Mapping) and COUNT in state


def steps_taken(state: Mapping[str, Any]) -> int:
    if COUNT in state:
        count = state[COUNT]
        return count if isinstance(count, int) else count.shape[-2]
    if "step" in state:  # Adam's own count
        return int(state["step"])
    if not is_dynamo_compiling():
        warnings.warn(
            "state comes from a rule with no schedule, which counts no steps, so the schedule starts at 0. To count "
            "from the beginning, give the earlier rule a function too, such as lambda step: 0.1.",
            stacklevel=1,
        )
    return 0


def with_count(state: Mapping[str, Any], count: int) -> RuleState:
    return {**state, COUNT: torch.empty(count, 0, device="cpu")}


def with_int_count(state: PyTree) -> PyTree:
    """Return ``state`` with its count as an int. A distributed checkpoint cannot load a tensor of another shape."""
    return {**state, COUNT: steps_taken(state)} if is_counting(state) else state


def is_per_entry(value: object) -> bool:
    """Whether ``value``, from a state, has a number for each entry of the vector, as a moment does."""
    return isinstance(value, Tensor) and value.dim() == 1


def with_selection(state: PyTree, selected: Tensor) -> PyTree:
    """Return ``state``, marked as being for the ``selected`` entries alone."""
    return {**state, SELECTED: selected} if state and any(map(is_per_entry, state.values())) else state


def without_selection(state: PyTree) -> PyTree:
    return state if state is None else {key: value for key, value in state.items() if key != SELECTED}


def for_whole_vector(state: PyTree, vector: Tensor) -> PyTree:
    """Return ``state`` for all of ``vector``, with zeros for the entries that a mask has left out."""
    if not isinstance(state, Mapping) or SELECTED not in state:
        return state
    selected = state[SELECTED].long()
    zeros = torch.zeros_like(vector)
    return {
        key: zeros.index_copy(0, selected, value) if is_per_entry(value) else value
        for key, value in without_selection(state).items()
    }


def map_differentiable(function: Callable[[Tensor], Tensor], state: PyTree) -> PyTree:
    """Apply ``function`` to each tensor of any rule's ``state`` through which a gradient may pass. Counters are not."""

    def apply(path: Sequence[object], leaf: object) -> object:
        if not (isinstance(leaf, Tensor) and leaf.numel() and (leaf.is_floating_point() or leaf.is_complex())):
            return leaf
        return leaf if path and getattr(path[-1], "key", None) == "step" else function(leaf)

    return tree_map_with_path(apply, state)


# The counts that have been taken out of a state, in dicts that are nested as that is.
Counts = dict[str, Any]


def without_count(state: Mapping[str, Any]) -> RuleState:
    return {key: value for key, value in state.items() if key != COUNT}


def with_counts(state: PyTree, counts: Counts) -> PyTree:
    for key, value in counts.items():
        state = with_count(state, value) if key == COUNT else {**state, key: with_counts(state[key], value)}
    return state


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


class Sharding(Protocol):
    """How a tensor's rows are dealt to the ranks of ``unroll(group=...)``. ``Shard`` implements and documents it."""

    shape: torch.Size
    rank: int

    def with_shape(self, shape: torch.Size) -> "Sharding": ...

    def local_rows(self, whole: Tensor) -> Tensor: ...

    def pad_to_whole(self, local: Tensor) -> Tensor: ...

    def all_gather(self, local: Tensor) -> Tensor: ...

    def reduce_scatter(self, whole: Tensor) -> Tensor: ...

    def all_reduce(self, tensor: Tensor, description: str) -> Tensor: ...


# Gets a hyperparameter's name and tensor, and returns the tensor to use instead.
HyperparameterMap = Callable[[str, Tensor], Tensor]
# Gets a tensor of a state that has one entry for each weight, and its sharding.
StateMap = Callable[[Tensor, Sharding], Tensor]


class RuleForCompiler(NamedTuple):
    """A rule and its state for one step, with nothing in them that would force a new compilation at the next."""

    rule: "UpdateRule"  # its rate, and the values of its schedules, are tensors
    state: PyTree  # without its counts
    next_counts: Counts  # for the state after the step


class UpdateRule:
    """A rule as the loop sees it. The defaults assume nothing about what it does."""

    # These three are asked only of rules that wrap no others.
    is_built_in: ClassVar[bool] = False  # it is one of flatparam's optimizers
    needs_matrix: ClassVar[bool] = False
    is_adaptive: ClassVar[bool] = False  # it divides by the gradient's size, and so magnifies rounding errors

    def init(self, vector: Tensor) -> PyTree:
        raise NotImplementedError

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        """Return the next vector and state.

        With ``inplace``, the caller has no further use for ``state``, so the rule may overwrite it. A backward pass
        that frees the graph may then overwrite the new state and its gradients too.
        """
        raise NotImplementedError

    @property
    def elementwise(self) -> bool:
        """Whether the rule can run on a mask's entries alone, and give them the same values as on the whole vector."""
        return False

    def with_schedules_evaluated(self, state: PyTree) -> "UpdateRule | None":
        """Return this rule with each schedule replaced by its value for this step, or None if it is not elementwise.

        Several tensors can then be joined into one vector for it (``joined.py``).
        """
        return None

    def for_compiler(self, state: PyTree, vector: Tensor) -> RuleForCompiler:
        """Return the step from ``state`` in a form for ``compile=True``. It reads no value of ``vector``."""
        return RuleForCompiler(self, state, {})

    def children(self) -> list["UpdateRule"]:
        """Return the rules that this one wraps."""
        return []

    def innermost_rules(self) -> Iterator["UpdateRule"]:
        """Yield the rules within this one that wrap no others."""
        children = self.children()
        if not children:
            yield self
        for child in children:
            yield from child.innermost_rules()

    def hyperparameters(self) -> dict[str, object]:
        """Return all that must be equal on every rank, by name, without the settings of this rule's children."""
        return {}

    def map_tensors(self, convert: HyperparameterMap) -> "UpdateRule":
        """Return this rule with each tensor hyperparameter converted. An ``elementwise`` rule must have it."""
        raise NotImplementedError

    def state_kind(self) -> object:
        """Return a value that is equal for rules which can take over each other's state."""
        return type(self)

    def sharded(self, shard: Sharding) -> "UpdateRule":
        """Return a rule that takes the same steps, given only this rank's rows of the vector and the gradient."""
        return _GatheredRule(self, shard)

    def map_state(self, state: PyTree, shard: Sharding, convert: StateMap) -> PyTree:
        """Return ``state`` with ``convert`` applied to each tensor of which ``sharded`` keeps only this rank's rows."""
        return with_int_count(state)


@dataclass(frozen=True, eq=False)
class _UserRule(UpdateRule):
    rule: Rule

    def init(self, vector: Tensor) -> PyTree:
        return self.rule.init(vector)

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        return self.rule.step(vector, grad, state)

    def hyperparameters(self) -> dict[str, object]:
        return getattr(self.rule, "__dict__", {})

    def state_kind(self) -> object:
        return type(self.rule)


@dataclass(frozen=True, eq=False)
class _GatheredRule(UpdateRule):
    """Runs ``rule`` on the whole vector on every rank, because it may look at any entry."""

    rule: UpdateRule
    shard: Sharding

    def init(self, vector: Tensor) -> PyTree:
        return self.rule.init(self.shard.all_gather(vector))

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        moved, state = self.rule.step(self.shard.all_gather(vector), self.shard.all_gather(grad), state)
        if moved.shape != self.shard.shape:
            raise ValueError(f"rule must keep the shape {tuple(self.shard.shape)}, but gave {describe(moved)}.")
        return self.shard.local_rows(moved).clone(), state  # a view would keep the whole vector alive


def as_update_rule(rule: Rule) -> UpdateRule:
    return rule if isinstance(rule, UpdateRule) else _UserRule(rule)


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
