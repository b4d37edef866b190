"""Rules that wrap another: one clips the gradient, and two move only the entries of a mask."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import describe
from .._ranks import Shard
from .._torch.types import PyTree
from .base import Rule, StateMap, UpdateRule, as_update_rule, check_moved, check_rule
from .chunked_adam import safe_norm
from .schedules import Hyperparameter, Value, check_hyperparameters, value_at
from .state import SELECTED, is_per_entry, with_count


def clip(rule: Rule, max_norm: Hyperparameter) -> Rule:
    """Scale the gradient down to ``max_norm``, as ``clip_grad_norm_`` does, and then step with ``rule``.

    The norm is that of the whole gradient, or of the part within ``mask=``. Within ``grouped``, each tensor is clipped
    on its own. The state is ``rule``'s, so a list of rules may go from one to the other.

    >>> fp.unroll(lambda w, _: 100 * w.sum(), torch.zeros(4), [None], fp.clip(fp.sgd(1.0), 2.0)).vector
    tensor([-1., -1., -1., -1.])
    """
    check_rule(rule, "rule")
    if not (isinstance(max_norm, float) and max_norm == torch.inf):
        check_hyperparameters(max_norm=max_norm)
    return Clip(as_update_rule(rule), max_norm)


@dataclass(frozen=True, eq=False)
class Clip(UpdateRule):
    rule: UpdateRule
    max_norm: Hyperparameter
    shard: Shard | None = None  # if the gradient is only this rank's rows

    def init(self, vector: Tensor) -> PyTree:
        state = self.rule.init(vector)
        self.check_state(state)
        return with_count(state, 0) if callable(self.max_norm) else state

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        self.check_state(state)
        count = self.count_in(state)
        limit = value_at("max_norm", self.max_norm, count or 0)
        norm = safe_norm(grad, self._sum_over_ranks) + 1e-6  # as in clip_grad_norm_
        if _is_limit(limit):
            grad = (grad * (limit / norm).clamp(max=1)).to(grad.dtype)
        moved, state = self.rule.step(vector, grad, state, inplace=inplace)
        return moved, state if count is None else with_count(state, count + 1)

    def check_state(self, state: PyTree) -> None:
        if callable(self.max_norm) and not isinstance(state, Mapping):
            raise TypeError(
                "max_norm is a function of the step, which is counted in the rule's state, but that is "
                f"{describe(state)}. Give the rule a dict as its state."
            )

    def _sum_over_ranks(self, total: Tensor) -> Tensor:
        return total if self.shard is None else self.shard.all_reduce(total, "a norm")

    @property
    def elementwise(self) -> bool:
        return self.rule.elementwise  # entries without a gradient add nothing to the norm

    def hyperparameters(self) -> dict[str, Any]:
        return {"max_norm": self.max_norm}

    def state_kind(self) -> object:
        return self.rule.state_kind()

    def sharded(self, shard: Shard) -> UpdateRule:
        return Clip(self.rule.sharded(shard), self.max_norm, shard)

    def map_state(self, state: PyTree, shard: Shard, convert: StateMap) -> PyTree:
        return self.rule.map_state(state, shard, convert)


def _is_limit(max_norm: Value) -> bool:
    return isinstance(max_norm, Tensor) or max_norm != torch.inf


@dataclass(frozen=True, eq=False)
class MaskedRule(UpdateRule):
    """Runs ``rule`` on the whole vector, with a state for every entry, and keeps its result where ``mask`` is True."""

    rule: UpdateRule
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


@dataclass(frozen=True, eq=False)
class CompactRule(UpdateRule):
    """Runs an elementwise ``rule`` on the ``selected`` entries of a vector of this ``shape``. Only those have state."""

    rule: UpdateRule
    selected: Tensor
    shape: torch.Size

    def init(self, vector: Tensor) -> PyTree:
        return self.rule.init(self._select(vector))

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        rule = self.rule.map_tensors(self._select_hyperparameter)
        moved, state = rule.step(self._select(vector), self._select(grad), state, inplace=inplace)
        # The cast keeps a wrong dtype in the result, for ``check_moved`` to report.
        return vector.to(moved.dtype).index_copy(0, self.selected, moved), state

    def _select(self, vector: Tensor) -> Tensor:
        return vector.index_select(0, self.selected)

    def _select_hyperparameter(self, name: str, value: Tensor) -> Tensor:
        if value.shape in ((), (1,)):
            return value
        if value.shape != self.shape:
            raise ValueError(
                f"{name} must broadcast to the whole vector's shape, {tuple(self.shape)}, got {describe(value)}."
            )
        return self._select(value)


def compact_selection(mask: Tensor, rules: Iterable[UpdateRule], state: PyTree) -> Tensor | None:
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
