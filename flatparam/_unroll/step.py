"""One batch's share of a step. With ``accumulate=1``, a step is one microstep."""

from typing import NamedTuple, Protocol

from torch import Tensor

from .._call.step_context import StepContext
from .._optim.base import UpdateRule, check_moved
from .._ranks import Shard
from .._torch.long_vectors import fork
from .._torch.types import PyTree
from .gradient import Objective, loss_and_gradient


class Update(NamedTuple):
    """What the last microstep of a step does after it has taken its gradient."""

    rule: UpdateRule
    restart: bool  # whether the rule starts with a new state
    batch_count: int  # in the step, whose mean gradient the rule gets


class Microstep(NamedTuple):
    objective: Objective
    batch: PyTree
    update: Update | None  # None for all but the last of a step
    shard: Shard | None  # with it, the vector, the gradients and the state are this rank's rows


class Carry(NamedTuple):
    """What a microstep starts from. One without an update gets the vector alone."""

    vector: Tensor
    state: PyTree = None
    grad_sum: Tensor | None = None  # of the step's earlier microsteps


class MicrostepResult(NamedTuple):
    carry: Carry | None  # for the next step, after an update
    grad: Tensor
    loss: Tensor
    aux: PyTree


def run_microstep(
    microstep: Microstep, carry: Carry, step_context: StepContext | None, inplace: bool = False
) -> MicrostepResult:
    """Take the batch's gradient and, if there is an update, a step. With ``inplace``, it may overwrite the state."""
    update = microstep.update
    shard = microstep.shard
    state = update.rule.init(carry.vector) if update is not None and update.restart else carry.state

    for_loss, vector = fork(carry.vector)
    if shard is not None:
        for_loss = shard.all_gather(for_loss)
    loss, grad, aux = loss_and_gradient(microstep.objective, for_loss, microstep.batch, step_context)
    del for_loss  # it may be a whole gathered vector
    if shard is not None:
        grad = shard.reduce_scatter(grad, mean=True)
    if update is None:
        return MicrostepResult(None, grad, loss, aux)

    mean_grad = grad if carry.grad_sum is None else (carry.grad_sum + grad) / update.batch_count
    moved, state = update.rule.step(vector, mean_grad, state, inplace=inplace)
    check_moved(vector, moved)
    return MicrostepResult(Carry(moved, state), grad, loss, aux)


class MicrostepRunner(Protocol):
    """``run_microstep``, or its compiled form."""

    def __call__(
        self, microstep: Microstep, carry: Carry, step_context: StepContext, inplace: bool = False
    ) -> MicrostepResult: ...


def add_gradient(grad_sum: Tensor | None, grad: Tensor) -> Tensor:
    return grad if grad_sum is None else grad_sum + grad
