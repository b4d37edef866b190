"""Any rule, made to move only the entries of a mask."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._messages import describe
from .._torch.types import PyTree
from .base import BaseRule, RuleForCompiler, check_moved
from .state import SELECTED, is_per_entry


@dataclass(frozen=True, eq=False)
class MaskedRule(BaseRule):
    """Runs ``rule`` on the whole vector, with a state for every entry, and keeps its result where ``mask`` is True."""

    rule: BaseRule
    mask: Tensor

    def init(self, vector: Tensor) -> PyTree:
        return self.rule.init(vector)

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        # Weight decay must not build up momentum for entries that do not train. A user's rule may need their values.
        is_built_in = all(rule.is_built_in for rule in self.rule.innermost_rules())
        visible = torch.where(self.mask, vector, 0) if is_built_in else vector
        moved, state = self.rule.step(visible, torch.where(self.mask, grad, 0), state, inplace=inplace)
        check_moved(vector, moved)
        return torch.where(self.mask, moved, vector), state

    def for_compiler(self, state: PyTree, vector: Tensor) -> RuleForCompiler:
        inner = self.rule.for_compiler(state, vector)
        return inner._replace(rule=MaskedRule(inner.rule, self.mask))


class CompactRule(BaseRule):
    """Runs an elementwise ``rule`` on the ``selected`` entries of a vector of this ``shape``. Only those have state."""

    def __init__(self, rule: BaseRule, selected: Tensor, shape: torch.Size) -> None:
        self._selected = selected
        self._shape = shape
        self._rule = rule

    def init(self, vector: Tensor) -> PyTree:
        return self._rule.init(self._select(vector))

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        rule = self._rule.map_tensors(self._select_hyperparameter)
        moved, state = rule.step(self._select(vector), self._select(grad), state, inplace=inplace)
        # The cast keeps a wrong dtype in the result, for ``check_moved`` to report.
        return vector.to(moved.dtype).index_copy(0, self._selected, moved), state

    def for_compiler(self, state: PyTree, vector: Tensor) -> RuleForCompiler:
        inner = self._rule.for_compiler(state, vector)
        return inner._replace(rule=CompactRule(inner.rule, self._selected, self._shape))

    def _select(self, vector: Tensor) -> Tensor:
        return vector.index_select(0, self._selected)

    def _select_hyperparameter(self, name: str, value: Tensor) -> Tensor:
        if value.shape in ((), (1,)):
            return value
        if value.shape != self._shape:
            raise ValueError(
                f"{name} must broadcast to the whole vector's shape, {tuple(self._shape)}, got {describe(value)}."
            )
        return self._select(value)


def compact_selection(mask: Tensor, rules: Iterable[BaseRule], state: PyTree) -> Tensor | None:
    """Return the indices for a ``CompactRule``, or None if a rule or the given ``state`` needs the other entries."""
    if not all(rule.elementwise for rule in rules):
        return None
    selected = mask.nonzero()[:, 0]
    if state is None:
        return selected
    if not isinstance(state, Mapping):
        return None
    if SELECTED in state:
        return selected if torch.equal(state[SELECTED].to(selected), selected) else None
    return None if any(map(is_per_entry, state.values())) else selected
