"""Momentum whose matrices are made nearly orthogonal before each step."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._messages import describe
from .._stored.names import stored
from .._unroll.distributed.shard import Shard
from .optimizers import Rule, descend
from .safe_math import length
from .schedules import Hyperparameter, RuleState, Scheduled, check

_ADJUSTMENTS = None, "original", "match_rms_adamw"


def muon(
    lr: Hyperparameter = 1e-3,
    weight_decay: Hyperparameter = 0.1,
    momentum: Hyperparameter = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Hyperparameter, Hyperparameter, Hyperparameter] = (3.4445, -4.775, 2.0315),
    eps: Hyperparameter = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Rule:
    """``torch.optim.Muon``, for the matrices that ``grouped`` gives it.

    Its Newton-Schulz iteration runs in the vector's precision. torch's runs in bfloat16, which would drown the
    meta-gradient in rounding, so the two differ by a percent or two of a step.

    Args:
        lr: The learning rate.
        weight_decay: How fast the matrix shrinks, as in ``adamw``.
        momentum: How much of the mean gradient each step keeps.
        nesterov: Look one step ahead along the momentum.
        ns_coefficients: The iteration's linear, cubic and quintic coefficients.
        eps: The least norm that the matrix is divided by.
        ns_steps: The number of iterations.
        adjust_lr_fn: How the rate follows the matrix's shape: ``"original"``, the default, or ``"match_rms_adamw"``.

    >>> net = fp.flatten(nn.Linear(2, 3))
    >>> rule = fp.grouped(net, [("weight", fp.muon(0.02)), ("bias", fp.adamw(0.01))])
    """
    check(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
    if adjust_lr_fn not in _ADJUSTMENTS:
        raise ValueError(f"adjust_lr_fn must be one of {_ADJUSTMENTS}, got {adjust_lr_fn!r}.")
    if len(ns_coefficients) != 3 or not isinstance(ns_steps, int) or ns_steps < 0:
        raise ValueError(f"muon needs three ns_coefficients and a count, got {ns_coefficients} and {ns_steps=}.")
    return Muon(lr, weight_decay, momentum, nesterov, *ns_coefficients, eps, ns_steps, adjust_lr_fn)


@stored("muon")
@dataclass(frozen=True, eq=False)
class Muon(Scheduled):
    lr: Any
    weight_decay: Any
    momentum: Any
    nesterov: bool
    linear: Any
    cubic: Any
    quintic: Any
    eps: Any
    ns_steps: int
    adjust_lr_fn: str | None
    shard: Shard | None = None
    needs = ("momentum_buffer",)

    def start(self, vector: Tensor) -> RuleState:
        if vector.dim() != 2 or vector.is_complex():
            raise ValueError(
                f"muon works on real matrices, got {describe(vector)}. Select those for it with "
                "fp.grouped(net, [(matrices, fp.muon(lr)), (others, fp.adamw(lr))])."
            )
        return {"momentum_buffer": torch.zeros_like(vector)}

    def update(self, vector: Tensor, grad: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
        mean = self.momentum * state["momentum_buffer"] + (1 - self.momentum) * grad
        direction = self.momentum * mean + (1 - self.momentum) * grad if self.nesterov else mean
        direction = direction if self.shard is None else self.shard.gather(direction)
        rows, columns = direction.shape
        direction = self._orthogonal(direction.T).T if rows > columns else self._orthogonal(direction)
        direction = direction if self.shard is None else self.shard.cut(direction)
        as_adamw = self.adjust_lr_fn == "match_rms_adamw"
        scale = 0.2 * math.sqrt(max(rows, columns)) if as_adamw else math.sqrt(max(1, rows / columns))
        decayed = vector * (1 - self.lr * self.weight_decay)
        return descend(decayed, self.lr * scale, direction), {"momentum_buffer": mean}

    def _orthogonal(self, wide: Tensor) -> Tensor:
        wide = wide / length(wide).clamp(min=self.eps)
        for _ in range(self.ns_steps):
            gram = wide @ wide.T
            wide = self.linear * wide + (self.cubic * gram + self.quintic * (gram @ gram)) @ wide
        return wide
