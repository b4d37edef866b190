"""Take gradient steps that can themselves be differentiated."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._call.scope import StepContext
from .._rules.composed import basic_rules, is_built_in, kind_of
from .._rules.masked import compact_index, labelled, tensors_touched, unlabelled
from .._rules.optimizers import Rule
from .._rules.schedules import widened
from .._stored.names import stored
from .._torch.transforms import (
    batch_levels,
    in_forward_mode,
    register_container,
    tensors_in,
    traced,
    tree_flatten,
    tree_map,
    tree_map_only,
)
from .distributed.checks import check_same, check_same_state, in_step, mean_loss, reporting
from .distributed.shard import Shard
from .distributed.state import refuse_sharded, to_dtensor, to_local
from .distributed.sync import GroupLike, RankGroup
from .gradient import LossFunction, check_problem
from .microstep import Carry, Problem, added, microsteps_of, run_microstep
from .options import check_long_run, check_options, check_precision, rule_at
from .recompute.offload import Offload
from .recompute.snapshots import Snapshots
from .recompute.tape import Tape


@stored("Unrolled")
@dataclass(frozen=True, eq=False)
class Unrolled:
    """The result of ``unroll``.

    >>> result = fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(2), fp.sgd(1.0))
    >>> result.vector, result.losses
    (tensor([-2.]), tensor([ 0., -1.]))
    """

    vector: Tensor
    """The vector after the last step."""
    state: Any
    """The rule's state. Pass it back as ``state=`` to go on."""
    losses: Tensor
    """The loss before each step, detached."""
    aux: Any = None
    """With ``has_aux``: what ``loss_fn`` returned beside the loss, each tensor stacked over the batches."""


register_container(Unrolled, ("vector", "state", "losses", "aux"))


@stored("Progress")
class Progress(NamedTuple):
    """What ``on_step`` is told."""

    index: int  # type: ignore[assignment]
    loss: Tensor
    vector: Tensor


def unroll(
    loss_fn: LossFunction,
    vector: Tensor,
    batches: Iterable[Any],
    rule: Rule | Sequence[Rule],
    *,
    mask: Tensor | None = None,
    state: Any = None,
    mode: Literal["full", "recompute", "first_order"] = "full",
    has_aux: bool = False,
    accumulate: int = 1,
    on_step: Callable[[Progress], Any] | None = None,
    snapshots: int | None = None,
    offload: Offload = None,
    on_backward: Callable[[int], Any] | None = None,
    group: GroupLike = None,
) -> Unrolled:
    """Take one step of ``rule`` per batch, from ``vector``, on ``loss_fn(vector, batch)``.

    Gradients of the result reach the vector, the batches, the rule's tensors, the state and whatever
    ``loss_fn`` captures. Under ``torch.no_grad()`` it adapts all the same, and keeps no history.

    Args:
        loss_fn: Returns a scalar. It runs under ``higher_order()`` when its gradient is to be differentiated.
        vector: Where to start.
        batches: Anything, one item per step. It is read lazily, so it may be endless if ``on_step`` ends the loop.
        rule: One rule, or one per step. A rule of another kind than the one before starts a new state.
        mask: A bool vector. Entries where it is False do not move, and still get their meta-gradient.
        state: An earlier result's ``state``.
        mode: ``"full"`` keeps every step's activations. ``"recompute"`` gives the same gradients while holding
            one step's, by running ``loss_fn`` again in the backward pass. ``"first_order"`` treats the inner
            gradients as constants.
        has_aux: ``loss_fn`` returns ``(loss, aux)``. The result's ``aux`` is differentiable.
        accumulate: The number of batches in a step, which uses the mean of their losses. The last takes what is left.
        on_step: Runs once after each step, and never in a replay. Its argument has the step's ``index`` and
            ``loss`` and the new ``vector``, detached. Returning True ends the loop.
        snapshots: With ``"recompute"``: how many steps' vectors and states to store at most. The other steps are
            reached by running forward again. The default is as many as fit in 256 MiB, but from 8 to 128.
        offload: With ``"recompute"``: ``"cpu"``, or a folder, to hold the snapshots.
        on_backward: With ``"recompute"``: runs with a step's index when a backward pass has finished that step.
        group: A process group, or a mesh of one dimension, to share the loop. Each rank passes the same vector and
            its own part of each batch, and a step uses the mean of their losses. The state is sharded.

    >>> def loss(w, target):
    ...     return (w - target).square().sum()
    >>> w = torch.tensor([0.5], requires_grad=True)
    >>> adapted = fp.unroll(loss, w, [1.0], fp.sgd(0.1)).vector
    >>> torch.autograd.grad(loss(adapted, 1.0), w)
    (tensor([-0.6400]),)
    """
    long_run = {"snapshots": snapshots, "offload": offload, "on_backward": on_backward}
    options: dict[str, Any] = {"mode": mode, "has_aux": has_aux, "accumulate": accumulate, "on_step": on_step}
    options |= long_run | {"group": group}
    # The compiler has no hooks, and cannot wait for other ranks.
    if is_dynamo_compiling() and (group is not None or (mode == "recompute" and torch.is_grad_enabled())):
        return torch.compiler.disable(unroll)(loss_fn, vector, batches, rule, mask=mask, state=state, **options)
    check_problem(loss_fn, vector)
    if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
        check_options(vector, batches, rule, mask, mode, accumulate, on_step)
        with torch.inference_mode(False), torch.no_grad():  # autograd cannot save tensors made in that mode
            ordinary = partial(tree_map_only, Tensor, Tensor.clone)
            vector, mask, state = ordinary((vector, mask, state))
            return unroll(loss_fn, vector, map(ordinary, batches), rule, mask=mask, state=state, **options)

    differentiable = mode != "first_order" and (torch.is_grad_enabled() or in_forward_mode())
    problem = Problem(loss_fn, mask, differentiable, has_aux)
    ranks = None if group is None else RankGroup(group, vector.device)
    with ranks.together() if ranks else nullcontext():
        check_options(vector, batches, rule, mask, mode, accumulate, on_step)
        check_long_run(mode, long_run)
        if mask is not None and not (traced() or in_forward_mode()):
            problem = problem._replace(touched=tensors_touched(mask))
        report = None if on_step is None else lambda *progress: _stops(on_step(Progress(*progress)))
        tape, groups = None, _groups(batches, accumulate)
        if mode == "recompute" and differentiable and not in_forward_mode():
            expected_steps = -(-operator.length_hint(batches) // accumulate)
            tape = Tape(Snapshots(snapshots, expected_steps, offload, ranks), on_backward, ranks)
        with tape.recording() if tape else nullcontext():
            if ranks is None:
                refuse_sharded(state, vector)
                return _loop_alone(problem, vector, state, groups, rule, report, tape)
            ranks.check_in_sync(f"has {mode=}, {accumulate=}, {snapshots=} and {'no' if state is None else 'a'} state")
            return _loop_on_shards(ranks, problem, vector, state, groups, rule, report, tape)


def _kept(tape: Tape | None, result: Unrolled) -> Unrolled:
    if tape is None or not len(result.losses):
        return result
    vector, state, aux = tape.kept_by((result.vector, result.state, result.aux))
    return Unrolled(vector, state, result.losses, aux)


def _loop_alone(
    problem: Problem, vector: Tensor, state: Any, groups: Any, rule: Any, report: Any, tape: Tape | None
) -> Unrolled:
    mask = problem.mask
    index = None if mask is None or traced() or vector.dim() != 1 else compact_index(mask, rule, state)
    if index is None:
        return _kept(tape, _loop(problem, vector, state, groups, rule, report, tape))
    problem = problem._replace(mask=None, selected=index)
    result = _kept(tape, _loop(problem, vector, unlabelled(state), groups, rule, report, tape))
    return replace(result, state=labelled(result.state, index))


def _loop_on_shards(
    ranks: RankGroup,
    problem: Problem,
    vector: Tensor,
    state: Any,
    groups: Any,
    rule: Any,
    report: Any,
    tape: Tape | None,
) -> Unrolled:
    check_same(ranks, "vector", vector)
    check_same(ranks, "mask", problem.mask)
    check_same_state(ranks, state)
    shard, rules = Shard(ranks, vector.shape), partial(rule_at, rule)
    problem = problem._replace(mask=None if problem.mask is None else shard.cut(problem.mask), shard=shard)
    own_state = None if state is None else to_local(widened(state, vector), rules(0), shard)
    groups, report = in_step(ranks, groups, rules), reporting(shard, report)
    own = _loop(problem, shard.cut(vector), own_state, groups, rule, report, tape)
    if not (steps := len(own.losses)):
        return Unrolled(vector, state, own.losses)
    result = _kept(tape, Unrolled(shard.gather(own.vector), own.state, mean_loss(ranks, own.losses), own.aux))
    return replace(result, state=to_dtensor(result.state, rules(steps - 1), shard))


def _loop(
    problem: Problem, vector: Any, state: Any, groups: Iterator[list[Any]], rule: Any, report: Any, tape: Tape | None
) -> Unrolled:
    losses: list[Tensor] = []
    auxes, previous = [], None
    run = run_microstep if tape is None else tape.record
    for group in groups:
        current = rule_at(rule, len(losses))
        restart = state is None if previous is None else _drops_state(previous, current, state, len(losses))
        state = None if restart else state
        if tape is not None:
            tape.begin_step(vector, state)
        total, parts = None, []
        for microstep in microsteps_of(problem, group, current, restart):
            step_context = StepContext(problem.differentiable)
            if microstep.rule is None:
                _, _, grad, loss, aux = run(microstep, Carry(vector, None, None), step_context)
                total = added(total, grad)
            else:
                vector, state, grad, loss, aux = run(microstep, Carry(vector, state, total), step_context)
            del grad
            parts.append(loss)
            auxes.append(aux)
        if previous is None and problem.differentiable and not is_dynamo_compiling():
            check_precision(rule, vector, step_context)
        losses.append(parts[0] if len(parts) == 1 else torch.stack(parts).mean())
        previous = current
        if report is not None and report(len(losses) - 1, losses[-1], vector.detach()):
            break
    aux = _stacked(auxes) if problem.has_aux and auxes else None
    return Unrolled(vector, state, torch.stack(losses) if losses else vector.new_zeros(0), aux)


def _groups(batches: Iterable[Any], size: int) -> Iterator[list[Any]]:
    group = []
    for batch in batches:
        group.append(batch)
        if len(group) == size:
            yield group
            group = []
    if group:
        yield group


def _stops(answer: object) -> bool:
    """Only a bool ends the loop, and not whatever a logging function happens to return."""
    if isinstance(answer, Tensor) and answer.dtype == torch.bool:
        if is_dynamo_compiling() or batch_levels(answer):
            raise RuntimeError(
                "on_step returned a tensor, but under vmap and torch.compile the number of steps cannot depend on "
                "values. Decide by step.index, or run this loop eagerly, one task at a time."
            )
        return bool(answer)
    return type(answer).__name__ in ("bool", "bool_") and bool(answer)


def _stacked(auxes: list[Any]) -> Any:
    specs = [([leaf.shape for leaf in leaves], nest) for leaves, nest in map(tree_flatten, auxes)]
    for i, spec in enumerate(specs):
        if spec != specs[0]:
            shapes = [[tuple(shape) for shape in each[0]] for each in (specs[0], spec)]
            raise ValueError(
                f"aux must have the same nesting and shapes for every batch, but has {shapes[0]} for the first and "
                f"{shapes[1]} for number {i}. Reduce or pad what depends on the batch's size."
            )
    return tree_map(lambda *tensors: torch.stack(tensors), *auxes)


def _drops_state(previous: Rule, current: Rule, state: Any, index: int) -> bool:
    if current is previous or kind_of(current) == kind_of(previous):
        return False
    built_in = is_built_in(previous) and is_built_in(current)
    same_steppers = {type(basic) for basic in basic_rules(previous)} == {type(basic) for basic in basic_rules(current)}
    if not is_dynamo_compiling() and tensors_in(state) and (same_steppers or not built_in):
        warnings.warn(
            f"the rule for step {index} is of another kind than the one before, so it starts with a new state. To "
            "carry the state on, or to start afresh with no warning, make two unroll calls and choose state= yourself.",
            stacklevel=5,
        )
    return True
