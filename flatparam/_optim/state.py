"""The state of a built-in rule. It is a plain dict with ``torch.optim``'s keys and two of our own. Users store it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_with_path

from .._torch.trees import is_inexact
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
    raise ValueError(
        "state comes from a rule with no schedule, which counts no steps, so this rule's schedule has no place to go "
        "on from. Give the earlier rule a function too, such as lambda step: 0.1, or pass "
        f"state | {{{COUNT!r}: steps}}."
    )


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
        if not (isinstance(leaf, Tensor) and leaf.numel() and is_inexact(leaf)):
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
