"""Clipping the gradient's norm before another rule's step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._messages import describe
from .._stored.names import stored
from .._torch.types import PyTree
from .base import BaseRule, HyperparameterMap, Rule, RuleForCompiler, Sharding, StateMap, as_base_rule, check_rule
from .safe_math import safe_norm
from .schedules import Hyperparameter, Value, as_graph_input, check_hyperparameters, value_at
from .state import COUNT, steps_taken, with_count, without_count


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
    return _Clip(rule, max_norm)


@stored("clip")
@dataclass(frozen=True, eq=False)
class _Clip(BaseRule):
    rule: Rule
    max_norm: Hyperparameter
    shard: Sharding | None = None  # if the gradient is only this rank's rows

    @property
    def _inner(self) -> BaseRule:
        return as_base_rule(self.rule)

    def init(self, vector: Tensor) -> PyTree:
        state = self.rule.init(vector)
        return with_count(_as_mapping(state), 0) if callable(self.max_norm) else state

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        count = steps_taken(_as_mapping(state)) if callable(self.max_norm) else 0
        limit = value_at("max_norm", self.max_norm, count)
        norm = safe_norm(grad, self._sum_over_ranks) + 1e-6  # as in clip_grad_norm_
        if _is_limit(limit):
            grad = (grad * (limit / norm).clamp(max=1)).to(grad.dtype)
        moved, state = self._inner.step(vector, grad, state, inplace=inplace)
        return moved, with_count(state, count + 1) if callable(self.max_norm) else state

    def _sum_over_ranks(self, total: Tensor) -> Tensor:
        return total if self.shard is None else self.shard.all_reduce(total, "a norm")

    @property
    def elementwise(self) -> bool:
        return self._inner.elementwise  # entries without a gradient add nothing to the norm

    def for_compiler(self, state: PyTree, vector: Tensor) -> RuleForCompiler:
        inner = self._inner.for_compiler(state, vector)
        if not callable(self.max_norm):
            return inner._replace(rule=_Clip(inner.rule, self.max_norm))
        count = steps_taken(_as_mapping(state))
        limit = value_at("max_norm", self.max_norm, count)
        rule = _Clip(inner.rule, as_graph_input(limit, vector) if _is_limit(limit) else limit)
        return RuleForCompiler(rule, without_count(inner.state), inner.next_counts | {COUNT: count + 1})

    def children(self) -> list[BaseRule]:
        return [self._inner]

    def hyperparameters(self) -> dict[str, object]:
        return {"max_norm": self.max_norm}

    def map_tensors(self, convert: HyperparameterMap) -> BaseRule:
        return replace(self, rule=self._inner.map_tensors(convert))

    def state_kind(self) -> object:
        return self._inner.state_kind()

    def sharded(self, shard: Sharding) -> BaseRule:
        return _Clip(self._inner.sharded(shard), self.max_norm, shard)

    def map_state(self, state: PyTree, shard: Sharding, convert: StateMap) -> PyTree:
        return self._inner.map_state(state, shard, convert)


def _is_limit(max_norm: Value) -> bool:
    return isinstance(max_norm, Tensor) or max_norm != torch.inf


def _as_mapping(state: PyTree) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"max_norm is a function of the step, which is counted in the rule's state, but that is {describe(state)}. "
            "Give the rule a dict as its state."
        )
    return state
