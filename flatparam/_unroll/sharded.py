"""One inner loop on several ranks, for ``unroll(group=...)``.

The loop runs on this rank's ``Shard`` of the vector and of the state. Each microstep all-gathers the vector for the
loss, and reduce-scatters the mean gradient. Those two collectives are each other's backward, so the rest of the loop,
recomputation included, need not know of them.

Each check in this file raises on every rank, or on none.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_flatten

from .._call.step_context import StepContext
from .._errors import describe
from .._optim.base import Rule, UpdateRule, UserRule, as_update_rule
from .._optim.state import for_whole_vector, is_counting, steps_taken
from .._ranks import RankGroup, Shard
from .._torch.distributed import is_dtensor
from .._torch.transforms import version
from .._torch.trees import tensors_in
from .._torch.types import Context, PyTree
from .loop import LoopPlan, StepReport, Unrolled, report_step, run_loop
from .masked import masked
from .step import LoopState, LossAndGradient, LossInputs, Step


def sharded(step: Step, shard: Shard) -> Step:
    """Return ``step``, made to work on this rank's rows of the vector. The loop's result has the whole vector."""

    def gradient(rows: Tensor, inputs: LossInputs, context: StepContext | None) -> LossAndGradient:
        loss, grad, carry, aux = step.gradient(shard.all_gather(rows), inputs, context)
        return LossAndGradient(loss, shard.reduce_scatter(grad, mean=True), carry, aux)

    return step._replace(
        gradient=gradient,
        wrap_rule=lambda rule: step.wrap_rule(rule).sharded(shard),
        finish=lambda end, aux: step.finish(end._replace(vector=shard.all_gather(end.vector)), aux),
    )


def run_sharded(step: Step, start: LoopState, plan: LoopPlan, mask: Tensor | None, ranks: RankGroup) -> Unrolled:
    """``run_loop`` on all ``ranks``. The user passes and gets a whole vector, mean losses and a state of DTensors."""
    vector, state, _, carry = start
    check_same_tensor(ranks, "vector", vector)
    check_same_tensor(ranks, "mask", mask)
    _check_same_state(ranks, state)
    shard = Shard(ranks, vector.shape)
    local_state = None if state is None else to_local(for_whole_vector(state, vector), plan.rules.at(0), shard)
    step = sharded(step, shard)
    if mask is not None:
        step = masked(step, shard.local_rows(mask))

    def mean_over_ranks(losses: Tensor) -> Tensor:
        return shard.all_reduce(losses.to(ranks.device, torch.float64) / ranks.count, "the losses").to(losses)

    def on_step(local: StepReport) -> None:
        """All ranks take part if one has a callback, and all stop if one asks to."""
        report = StepReport(local.index, mean_over_ranks(local.loss), shard.all_gather(local.vector))
        should_stop = plan.on_step is not None and report_step(plan.on_step, report)
        if ranks.any(f"has finished step {local.index}", should_stop):
            local.stop()

    local_plan = plan._replace(
        batches=_checked_steps(ranks, plan.batches, plan.rules.at, steps_taken(state) if is_counting(state) else 0),
        on_step=on_step if ranks.any("asks who has on_step", plan.on_step is not None) else None,
    )
    result = run_loop(step, LoopState(shard.local_rows(vector), local_state, carry=carry), local_plan)
    if not len(result.losses):
        return replace(result, vector=vector, state=state)
    state = to_dtensor(result.state, plan.rules.at(len(result.losses) - 1), shard)
    return replace(result, state=state, losses=mean_over_ranks(result.losses))


def check_same_tensor(ranks: RankGroup, name: str, tensor: Tensor | None) -> None:
    """Raise unless the argument ``name`` is the same on all ranks, bit for bit."""
    if tensor is None:
        ranks.check_in_sync(f"has no {name}")
        return
    if is_dtensor(tensor) or tensor.dim() == 0:
        raise ValueError(
            f"with group=, {name} must be a plain tensor that is whole on each rank and not a scalar, got "
            f"{describe(tensor)}. The loop shards it itself."
        )
    ranks.check_in_sync(f"has a {name} of shape {tuple(tensor.shape)} in {tensor.dtype}")
    own_bytes = tensor.detach().contiguous().view(-1).view(torch.uint8).to(ranks.device)
    # Each rank compares its own with one that is put together from a part of every rank's.
    shard = Shard(ranks, own_bytes.shape)
    if ranks.any(f"compares the {name}", not torch.equal(shard.all_gather(shard.local_rows(own_bytes)), own_bytes)):
        raise ValueError(
            f"with group=, {name} must be the same on all ranks, but it differs. Seed them alike, or use "
            "torch.distributed.broadcast."
        )


def _check_same_state(ranks: RankGroup, state: PyTree) -> None:
    unsharded = [leaf for leaf in tree_flatten(state)[0] if not is_dtensor(leaf)]
    if len(set(ranks.check_in_sync("compares the state", _checksum(*unsharded)))) > 1:
        raise ValueError(
            "with group=, what is not sharded in state must be the same on all ranks, but it differs. Take it from a "
            "loop with group=, or from one checkpoint."
        )


def _checked_steps(
    ranks: RankGroup, steps: Iterator[list[PyTree]], rule_at: Callable[[int], UpdateRule], first_count: int
) -> Iterator[list[PyTree]]:
    """Yield each step's batches, after a check that every rank has as many, and the same rule for them."""
    index = rule_checksum = 0
    for batches in steps:
        if index == 0 or rule_at(index) is not rule_at(index - 1):
            rule_checksum = _checksum(rule_at(index))
        checksum = _checksum(rule_checksum, *_scheduled_numbers(rule_at(index), first_count + index))
        if len(set(ranks.check_in_sync(f"has {len(batches)} more of its batches for step {index}", checksum))) > 1:
            raise ValueError(
                f"with group=, rule must be the same on all ranks, but differs at step {index}. Give every rank "
                "the same rule, with the same values and requires_grad, and keep learned ones under DDP."
            )
        yield batches
        index += 1
    ranks.check_in_sync(f"has no batch for step {index}")


def _scheduled_numbers(rule: UpdateRule, count: int) -> Iterator[str]:
    """Yield the numbers that the schedules give. They are rounded, since another machine's cosine may differ."""
    for schedule in filter(callable, rule.all_hyperparameter_values()):
        if not isinstance(value := schedule(count), Tensor):  # reading a tensor would make the host wait
            yield f"{value:.6g}"


def _checksum(*values: object) -> int:
    return zlib.crc32(repr([_summary(value) for value in values]).encode())


def _summary(value: object) -> object:
    """Return plain data that is equal on two ranks if ``value`` is. Of an unknown object, only its class counts."""
    if isinstance(value, Tensor):  # a sum of integers does not depend on its order
        return int(value.detach().real.double().view(torch.int64).sum()), value.requires_grad
    if isinstance(value, Rule):
        rule = as_update_rule(value)
        settings = getattr(rule.rule, "__dict__", {}) if isinstance(rule, UserRule) else rule.hyperparameters()
        hyperparameters = {name: _summary(each) for name, each in settings.items()}
        return repr(rule.state_kind()), hyperparameters, [_summary(child) for child in rule.children()]
    return value if isinstance(value, int | float | str | torch.Size) else type(value).__name__


# In the loop, a sharded state has plain tensors with this rank's rows. The user's has DTensors with the shapes of one
# process's state, so that ``torch.distributed.checkpoint`` can save and reshard it.

_NOT_DIFFERENTIABLE = (
    "a sharded state carries gradients only when it is passed, as it is, to the next unroll as state=. DTensor's own "
    "derivatives take the ranks to share one loss, where unroll adds up a loss from each, so they would be wrong. "
    "Detach it for any other use, such as torch.save."
)


def refuse_sharded(state: PyTree, vector: Tensor) -> None:
    if not is_dynamo_compiling() and not is_dtensor(vector) and any(map(is_dtensor, tensors_in(state))):
        raise ValueError("state is sharded. Pass its group= too, or call full_tensor() on each of its tensors.")


def to_local(state: PyTree, rule: UpdateRule, shard: Shard) -> PyTree:
    """Return this rank's rows of a ``state`` whose tensors are whole, or are DTensors."""
    return rule.map_state(state, shard, partial(_own_rows, shard.ranks))


def to_dtensor(state: PyTree, rule: UpdateRule, shard: Shard) -> PyTree:
    mesh = DeviceMesh.from_group(shard.ranks.group, shard.ranks.device.type)
    return rule.map_state(state, shard, partial(_as_dtensor, mesh))


def _own_rows(ranks: RankGroup, tensor: Tensor, shard: Shard) -> Tensor:
    if tensor.shape != shard.shape:
        raise ValueError(f"state must hold tensors of shape {tuple(shard.shape)}, got {describe(tensor)}.")
    if not is_dtensor(tensor):
        return shard.local_rows(tensor).to(ranks.device, copy=True)
    members = dist.get_process_group_ranks(ranks.group)
    mesh = tensor.device_mesh.mesh.tolist()
    if mesh != members or not tensor.placements[0].is_shard(0):
        raise ValueError(
            f"state must be sharded by rows on the group's ranks, {members}, got {tensor.placements} on {mesh}. "
            "Pass it whole, with full_tensor() on each of its tensors."
        )
    if list(tensor.device_mesh.get_coordinate() or ()) != [ranks.rank]:
        raise ValueError(
            "state holds another rank's rows. torch.save writes only those of the rank that calls it: save with "
            "torch.distributed.checkpoint, or call full_tensor() on each tensor first."
        )
    if not tensor.requires_grad:
        return tensor.to_local()
    if not hasattr(tensor.grad_fn, "local_with_version"):
        raise ValueError(_NOT_DIFFERENTIABLE)
    local, version_then = tensor.grad_fn.local_with_version  # type: ignore[union-attr]
    # If a checkpoint has been loaded into it since, its history is that of other values.
    return local if version(local) == version_then else local.detach()


def _as_dtensor(mesh: DeviceMesh, local: Tensor, shard: Shard) -> Tensor:
    from torch.distributed import tensor  # importing it takes a second

    stride = torch.empty(shard.shape, device="meta").stride()
    rows = local.detach().contiguous()
    dtensor = tensor.DTensor.from_local(rows, mesh, [tensor.Shard(0)], shape=shard.shape, stride=stride)
    return _WithLocalHistory.apply(local, dtensor)


class _WithLocalHistory(torch.autograd.Function):
    """Returns ``dtensor`` with a node that refuses gradients, and from which ``to_local`` gets ``local`` back."""

    @staticmethod
    def forward(ctx: Context, local: Tensor, dtensor: Tensor) -> Tensor:
        ctx.local_with_version = local, version(local)
        return dtensor.detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> NoReturn:
        raise RuntimeError(_NOT_DIFFERENTIABLE)
