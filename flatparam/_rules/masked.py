"""With a mask: keep the rule's state, and take the inner gradient, for the selected entries alone."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._messages import describe
from .._slices.layout import Layout
from .composed import Clipped
from .muon import Muon
from .optimizers import Rule, is_rule
from .schedules import SELECTED, Scheduled, is_per_entry


def tensors_touched(mask: Tensor) -> Callable[[Layout], Collection[str]]:
    @cache
    def names(layout: Layout) -> list[str]:
        touched = torch.stack([part.any() for part in layout.unpack(mask).values()]).tolist()
        return [name for name, is_touched in zip(layout.shapes, touched, strict=True) if is_touched]

    return names


def compact_index(mask: Tensor, rules: Any, state: Any) -> Tensor | None:
    """The selected entries, unless a rule looks at the others or ``state`` has values for them."""
    if not all(map(is_entrywise, [rules] if is_rule(rules) else rules)):
        return None
    index = mask.nonzero()[:, 0]
    if not isinstance(state, Mapping):
        return index if state is None else None
    if SELECTED in state:
        return index if torch.equal(state[SELECTED].to(index), index) else None
    return None if any(map(is_per_entry, state.values())) else index


def is_entrywise(rule: Any) -> bool:
    if isinstance(rule, Clipped):
        return is_entrywise(rule.rule)
    return isinstance(rule, Scheduled) and not isinstance(rule, Muon)


def labelled(state: Any, index: Tensor) -> Any:
    """``state``, with what a loop under another mask needs to spread it out."""
    return {**state, SELECTED: index} if state and any(map(is_per_entry, state.values())) else state


def unlabelled(state: Any) -> Any:
    return state and {key: value for key, value in state.items() if key != SELECTED}


@dataclass
class MaskedRule:
    rule: Rule
    index: Tensor

    def init(self, vector: Tensor) -> Any:
        return self.rule.init(vector.index_select(0, self.index))

    def step(self, vector: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        rule = self._narrowed(self.rule, vector)
        moved, state = rule.step(vector.index_select(0, self.index), grad.index_select(0, self.index), state)
        return vector.to(moved.dtype).index_copy(0, self.index, moved), state

    def _narrowed(self, rule: Any, vector: Tensor) -> Rule:
        if isinstance(rule, Clipped):
            return Clipped(self._narrowed(rule.rule, vector), rule.max_norm)
        return rule.with_tensors(lambda name, value: self._entries(name, value, vector.shape))

    def _entries(self, name: str, value: Tensor, shape: torch.Size) -> Tensor:
        if value.shape in ((), (1,)):
            return value
        if value.shape != shape:
            raise ValueError(
                f"{name} must broadcast to the whole vector's shape, {tuple(shape)}, got {describe(value)}."
            )
        return value.index_select(0, self.index)
