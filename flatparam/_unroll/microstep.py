"""One batch's share of a step, which is the unit that recomputation runs again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.scope import StepContext
from .._messages import describe
from .._rules.chunked_adam import donating, forked
from .._rules.masked import MaskedRule, is_entrywise
from .._rules.optimizers import Rule
from .._torch.transforms import tensors_in
from .distributed.rules import sharded
from .distributed.shard import Shard
from .gradient import LossFunction, loss_and_gradient


class Problem(NamedTuple):
    loss_fn: LossFunction
    mask: Tensor | None
    differentiable: bool
    has_aux: bool
    shard: Shard | None = None  # with it, the loop's vectors and the mask are this rank's rows
    selected: Tensor | None = None  # in place of the mask, if the state is for these entries alone
    touched: Any = None  # for the InnerStep


class Microstep(NamedTuple):
    """The last of a step's ``count`` batches brings the ``rule``, which may ``restart`` its state."""

    problem: Problem
    batch: Any
    count: int  # type: ignore[assignment]
    rule: Rule | None
    restart: bool


class Carry(NamedTuple):
    vector: Tensor
    state: Any
    total: Tensor | None  # of the gradients of this step's earlier batches


class Outcome(NamedTuple):
    vector: Tensor | None  # if a step was taken
    state: Any
    grad: Tensor
    loss: Tensor
    aux: Any


def microsteps_of(problem: Problem, batches: list[Any], rule: Rule, restart: bool) -> list[Microstep]:
    last = len(batches) - 1
    return [
        Microstep(problem, batch, last + 1, rule if i == last else None, restart) for i, batch in enumerate(batches)
    ]


def run_microstep(microstep: Microstep, carry: Carry, step_context: StepContext, spare: bool = False) -> Outcome:
    """With ``spare``, nothing else needs the state, and the rule may write over it."""
    (vector, state, total), rule = carry, microstep.rule
    (loss_fn, mask, differentiable, has_aux, shard, selected, step_context.touched) = microstep.problem
    rule = rule if rule is None or shard is None else sharded(rule, shard)
    rule = rule if rule is None or selected is None else MaskedRule(rule, selected)
    if rule is not None and microstep.restart:
        state = rule.init(vector)
    point, vector = forked(vector)
    point = point if shard is None else shard.gather(point)
    loss, grad, aux = loss_and_gradient(
        loss_fn, point, microstep.batch, differentiable=differentiable, step=step_context, has_aux=has_aux
    )
    del point
    grad = grad if shard is None else shard.scatter(grad, mean=True)
    if rule is None:
        return Outcome(None, None, grad, loss, aux)
    mean = grad if total is None else (total + grad) / microstep.count
    mean = mean if mask is None else torch.where(mask, mean, 0)
    # Weight decay must not build up momentum for entries that do not train.
    seen = torch.where(mask, vector, 0) if mask is not None and is_entrywise(microstep.rule) else vector
    if spare:
        with donating(tensors_in(state)):
            moved, state = rule.step(seen, mean, state)
    else:
        moved, state = rule.step(seen, mean, state)
    if moved.shape != vector.shape or moved.dtype != vector.dtype:
        raise ValueError(
            f"rule turned the vector, {describe(vector)}, into {describe(moved)}. Give each tensor "
            "hyperparameter the vector's dtype, and a shape that broadcasts to the vector's."
        )
    return Outcome(moved if mask is None else torch.where(mask, moved, vector), state, grad, loss, aux)


def added(total: Tensor | None, grad: Tensor) -> Tensor:
    return grad if total is None else total + grad
