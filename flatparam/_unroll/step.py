"""One step of the loop, as a value that others wrap.

A step takes a gradient for each of its batches, and gives their mean to the rule. One batch's share of that is a
*microstep*, and the last microstep also holds the update. With ``accumulate=1``, a step is one microstep.

A ``Step`` is a record of functions. Each feature of ``unroll`` returns a copy in which some of them are wrapped.
The graphs and the tape each put their own ``run`` in the place of the plain one, so a loop has only one of them.

| Feature | Wraps | In |
|---|---|---|
| ``compile=True``, ``cuda_graph=True`` | ``begin``, ``run``, ``finish`` | ``graphed/runner.py`` |
| ``mode="recompute"`` | ``begin``, ``run``, ``finish`` | ``_recompute/tape.py`` |
| ``group=`` | ``gradient``, ``wrap_rule``, ``finish`` | ``sharded.py`` |
| ``mask=`` | ``wrap_rule`` | ``masked.py`` |
| ``progress=`` | ``begin``, ``finish`` | ``progress.py`` |
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._call.step_context import DeferredChecks, StepContext
from .._optim.base import UpdateRule, check_moved
from .._optim.schedules import Value
from .._torch.long_vectors import fork
from .._torch.types import PyTree


class LoopState(NamedTuple):
    """What a step or a microstep starts from. A microstep without an update gets the vector and the carry."""

    vector: Tensor
    state: PyTree = None  # the rule's
    grad_sum: Tensor | None = None  # of the step's earlier microsteps
    carry: PyTree = None  # what the loss has handed on. It is None only in a loop without carry=


class LossAndGradient(NamedTuple):
    loss: Tensor  # detached
    grad: Tensor
    carry: PyTree
    aux: PyTree


class LossInputs(NamedTuple):
    """What a loss is computed from, beside the vector."""

    batch: PyTree
    carry: PyTree = None
    scale: Value | None = None  # a factor for the loss


# Its last argument is the context for the loss's calls.
GradientFunction = Callable[[Tensor, LossInputs, StepContext | None], LossAndGradient]


class Update(NamedTuple):
    """What the last microstep of a step does after it has taken its gradient."""

    rule: UpdateRule
    restart: bool  # whether the rule starts with a new state
    batch_count: int  # in the step, whose mean gradient the rule gets


class Microstep(NamedTuple):
    """All that ``run_microstep`` needs but its start. A tape keeps this, to run it again."""

    gradient: GradientFunction
    batch: PyTree
    scale: Value | None  # a factor for the batch's loss, from unroll's weight=
    update: Update | None  # None for all but the last of a step


class MicrostepResult(NamedTuple):
    end: LoopState | None  # the vector and the state after an update
    grad: Tensor
    loss: Tensor
    carry: PyTree
    aux: PyTree


def run_microstep(
    microstep: Microstep, start: LoopState, step_context: StepContext | None, inplace: bool = False
) -> MicrostepResult:
    """Take the batch's gradient, and make the update if there is one. With ``inplace``, it may overwrite the state."""
    update = microstep.update
    state = update.rule.init(start.vector) if update is not None and update.restart else start.state
    for_loss, for_rule = fork(start.vector)
    inputs = LossInputs(microstep.batch, start.carry, microstep.scale)
    loss, grad, carry, aux = microstep.gradient(for_loss, inputs, step_context)
    if update is None:
        return MicrostepResult(None, grad, loss, carry, aux)
    mean_grad = grad if start.grad_sum is None else (start.grad_sum + grad) / update.batch_count
    moved, state = update.rule.step(for_rule, mean_grad, state, inplace=inplace)
    check_moved(for_rule, moved)
    return MicrostepResult(LoopState(moved, state), grad, loss, carry, aux)


class Step(NamedTuple):
    """How a loop takes each of its steps. The defaults are those of a plain loop."""

    gradient: GradientFunction
    # Whether ``gradient``'s result will itself be differentiated.
    differentiable: bool
    checks: DeferredChecks
    # Gets a step's index, batches and vector, and returns each batch's scale. With None, all count the same.
    scales: Callable[[int, Sequence[PyTree], Tensor], list[Value]] | None = None
    # Gets the user's rule for a step, and returns the rule to run.
    wrap_rule: Callable[[UpdateRule], UpdateRule] = lambda rule: rule
    # Runs first in each step. It gets the step's index and start, and returns the start to use.
    begin: Callable[[int, LoopState], LoopState] = lambda index, start: start
    # Runs one microstep, as ``run_microstep`` does.
    run: Callable[[Microstep, LoopState, StepContext, bool], MicrostepResult] = run_microstep
    # Runs once, after the last step. It gets that step's end and the loop's aux, and returns them for the user.
    finish: Callable[[LoopState, PyTree], tuple[LoopState, PyTree]] = lambda end, aux: (end, aux)


class StepResult(NamedTuple):
    end: LoopState
    loss: Tensor  # the mean over the batches
    auxes: list[PyTree]  # one for each batch
    contexts: list[StepContext]  # one for each batch, with what its loss has done


def take_step(
    step: Step, index: int, start: LoopState, batches: Sequence[PyTree], rule: UpdateRule, restart: bool
) -> StepResult:
    """Take the step number ``index``. With ``restart``, the ``rule`` makes a new state."""
    vector, state, _, carry = step.begin(index, start)
    scales = [None] * len(batches) if step.scales is None else step.scales(index, batches, vector)
    grad_sum = None
    losses, auxes, contexts = [], [], []
    for position, batch in enumerate(batches):
        is_last = position == len(batches) - 1
        update = Update(step.wrap_rule(rule), restart, len(batches)) if is_last else None
        microstep = Microstep(step.gradient, batch, scales[position], update)
        step_context = StepContext(step.differentiable, step.checks)
        start = LoopState(vector, state, grad_sum, carry) if is_last else LoopState(vector, carry=carry)
        end, grad, loss, carry, aux = step.run(microstep, start, step_context, False)
        if not is_last:
            grad_sum = add_gradient(grad_sum, grad)
        del grad  # or its memory would stay in use through the next microstep
        losses.append(loss)
        auxes.append(aux)
        contexts.append(step_context)
    assert end is not None
    mean_loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
    return StepResult(LoopState(end.vector, end.state, None, carry), mean_loss, auxes, contexts)


def add_gradient(grad_sum: Tensor | None, grad: Tensor) -> Tensor:
    return grad if grad_sum is None else grad_sum + grad
