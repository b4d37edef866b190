"""Each kind of rule, made to step one rank's rows."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._messages import describe
from ..._rules.composed import Clipped, Grouped
from ..._rules.muon import Muon
from ..._rules.optimizers import Rule
from ..._rules.schedules import Scheduled
from .shard import Shard


def sharded(rule: Any, shard: Shard) -> Rule:
    if isinstance(rule, Clipped):
        return Clipped(sharded(rule.rule, shard), rule.max_norm, shard.ranks)
    if isinstance(rule, Grouped):
        parts = [(label, shape, where, _Part(own, shard, shape)) for label, shape, where, own in rule.parts]
        return _Groups(replace(rule, parts=parts), shard)  # type: ignore[arg-type]
    if not isinstance(rule, Scheduled):
        return _Whole(rule, shard)
    rule = rule.with_tensors(lambda name, value: _cut(name, value, shard))
    return replace(rule, shard=shard) if isinstance(rule, Muon) else rule


def _cut(name: str, value: Tensor, shard: Shard) -> Tensor:
    if value.dim() < len(shard.shape) or len(value) == 1:
        return value
    if value.dim() > len(shard.shape) or len(value) != shard.shape[0]:
        raise ValueError(f"{name} must broadcast to the whole shape, {tuple(shard.shape)}, got {describe(value)}.")
    return shard.cut(value)


@dataclass
class _Whole:
    """A rule of the user's own, which may look at any entry."""

    rule: Rule
    shard: Shard

    def init(self, own: Tensor) -> Any:
        return self.rule.init(self.shard.gather(own))

    def step(self, own: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        moved, state = self.rule.step(self.shard.gather(own), self.shard.gather(grad), state)
        if moved.shape != self.shard.shape:
            raise ValueError(f"rule must keep the shape {tuple(self.shard.shape)}, but gave {describe(moved)}.")
        return self.shard.cut(moved).clone(), state


@dataclass
class _Groups:
    """Each rank steps its rows of every part, which are not its entries of the vector. A sum brings those back."""

    rule: Grouped
    shard: Shard

    def init(self, own: Tensor) -> Any:
        return self.rule.init(self.shard.gather(own))

    def step(self, own: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        vector, grad = self.shard.gather(own), self.shard.gather(grad)
        moved, state = self.rule.step(vector, grad, state, others=self.shard.among_zeros(own))
        return self.shard.scatter(moved), state


class _Part:
    """Takes a whole part, and gives zeros in the other ranks' rows. A scalar has no rows, so the first rank has it."""

    def __init__(self, rule: Rule, outer: Shard, shape: torch.Size) -> None:
        self._first, self._shard = outer.ranks.rank == 0, Shard(outer.ranks, shape) if shape else None
        self._rule = rule if self._shard is None else sharded(rule, self._shard)

    def init(self, whole: Tensor) -> Any:
        return self._rule.init(whole if self._shard is None else self._shard.cut(whole))

    def step(self, whole: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        if self._shard is None:
            moved, state = self._rule.step(whole, grad, state)
            return moved * self._first, state
        moved, state = self._rule.step(self._shard.cut(whole), self._shard.cut(grad), state)
        return self._shard.among_zeros(moved), state
