"""Muon: momentum whose matrices are made nearly orthogonal before each step."""

import math
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .._messages import describe
from .._stored.names import stored
from .base import Rule, Sharding
from .optimizers import descend
from .safe_math import safe_norm
from .schedules import FieldT, Hyperparameter, ScheduledRule, Value, check_hyperparameters
from .state import RuleState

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

    A tensor with more dimensions, such as a convolution's weight, counts as a matrix with one row for each filter.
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
    check_hyperparameters(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
    if adjust_lr_fn not in _ADJUSTMENTS:
        raise ValueError(f"adjust_lr_fn must be one of {_ADJUSTMENTS}, got {adjust_lr_fn!r}.")
    has_three = isinstance(ns_coefficients, Sized) and len(ns_coefficients) == 3
    if not has_three or not isinstance(ns_steps, int) or ns_steps < 0:
        raise ValueError(f"muon needs three ns_coefficients and ns_steps >= 0, got {ns_coefficients} and {ns_steps=}.")
    for coefficient in ns_coefficients:
        check_hyperparameters(at_least=-torch.inf, ns_coefficients=coefficient)
    return Muon(lr, weight_decay, momentum, nesterov, *ns_coefficients, eps, ns_steps, adjust_lr_fn)


@stored("muon")
@dataclass(frozen=True, eq=False)
class Muon(ScheduledRule[FieldT]):
    lr: FieldT
    weight_decay: FieldT
    momentum: FieldT
    nesterov: bool
    linear: FieldT
    cubic: FieldT
    quintic: FieldT
    eps: FieldT
    ns_steps: int
    adjust_lr_fn: str | None
    shard: Sharding | None = None  # if it is given only this rank's rows of the matrix
    state_keys = ("momentum_buffer",)
    needs_matrix = True

    @property
    def elementwise(self) -> bool:
        return False

    def sharded(self, shard: Sharding) -> Self:
        return replace(super().sharded(shard), shard=shard)

    def initial_state(self, vector: Tensor) -> RuleState:
        if vector.dim() < 2 or vector.is_complex():
            raise ValueError(
                f"muon works on real matrices, got {describe(vector)}. Select those for it with "
                "fp.grouped(net, [(matrices, fp.muon(lr)), (others, fp.adamw(lr))])."
            )
        return {"momentum_buffer": torch.zeros_like(vector)}

    def update(
        self: "Muon[Value]", vector: Tensor, grad: Tensor, state: RuleState, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        mean = self.momentum * state["momentum_buffer"] + (1 - self.momentum) * grad
        direction = self.momentum * mean + (1 - self.momentum) * grad if self.nesterov else mean
        if self.shard is not None:
            direction = self.shard.all_gather(direction)
        matrix = direction.flatten(1)
        rows, columns = matrix.shape
        matrix = self._orthogonalise(matrix.T).T if rows > columns else self._orthogonalise(matrix)
        direction = matrix.reshape(direction.shape)
        if self.shard is not None:
            direction = self.shard.local_rows(direction)
        if self.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / columns))
        decayed = vector * (1 - self.lr * self.weight_decay)
        return descend(decayed, self.lr * scale, direction), {"momentum_buffer": mean}

    def _orthogonalise(self: "Muon[Value]", matrix: Tensor) -> Tensor:
        """Run the Newton-Schulz iteration on a ``matrix`` that has no more rows than columns."""
        matrix = matrix / safe_norm(matrix).to(matrix.real.dtype).clamp(min=self.eps)
        for _ in range(self.ns_steps):
            gram = matrix @ matrix.T
            matrix = self.linear * matrix + (self.cubic * gram + self.quintic * (gram @ gram)) @ matrix
        return matrix
