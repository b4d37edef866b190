"""One batch's share of a step, which is the unit that recomputation runs again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.scope import InnerStep
from .._messages import describe
from .gradient import LossFunction, loss_and_gradient
from .rules import Rule


class Problem(NamedTuple):
    loss_fn: LossFunction
    mask: Tensor | None
    differentiable: bool
    has_aux: bool


class Carry(NamedTuple):
    vector: Tensor
    state: Any
    total: Tensor | None  # of the gradients of this step's earlier batches


class Outcome(NamedTuple):
    carry: Carry
    loss: Tensor
    grad: Tensor
    aux: Any


def stage(problem: Problem, batch: Any, count: int, rule: Rule | None, carry: Carry, marker: InnerStep) -> Outcome:
    """Add the gradient of ``batch``, one of ``count``. The last of them brings the ``rule``, and takes the step."""
    (vector, state, total), mask = carry, problem.mask
    loss, grad, aux = loss_and_gradient(
        problem.loss_fn, vector, batch, differentiable=problem.differentiable, step=marker, has_aux=problem.has_aux
    )
    total = grad if total is None else total + grad
    if rule is None:
        return Outcome(Carry(vector, state, total), loss, grad, aux)
    mean = total if count == 1 else total / count
    moved, state = rule.step(vector, mean if mask is None else torch.where(mask, mean, 0), state)
    if moved.shape != vector.shape or moved.dtype != vector.dtype:
        raise ValueError(
            f"rule turned the vector, {describe(vector)}, into {describe(moved)}. Give each tensor "
            "hyperparameter the vector's dtype, and a shape that broadcasts to the vector's."
        )
    return Outcome(Carry(moved if mask is None else torch.where(mask, moved, vector), state, None), loss, grad, aux)
