"""``unroll``: gradient steps that can themselves be differentiated."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_flatten, tree_map

from .._call.call import current_scope
from .._call.step_context import DeferredChecks, StepContext
from .._errors import warn
from .._optim.base import Rule, UpdateRule
from .._optim.state import for_whole_vector, with_selection, without_selection
from .._optim.wrappers import CompactRule, MaskedRule, compact_selection
from .._ranks import GroupLike, RankGroup, Shard
from .._recompute.offload import Offload
from .._recompute.replayer import Replayer
from .._recompute.snapshots import Snapshots
from .._recompute.tape import Tape
from .._torch.compiler import without_recompile_limit
from .._torch.patches import register_pytree_dataclass
from .._torch.transforms import batch_levels, compiling_or_transformed, in_forward_mode
from .._torch.trees import copy_batch, tensors_in
from .._torch.types import PyTree
from .batches import Accumulate, BatchWeight, batches_by_step, count_steps, is_count, relative_weights
from .compiled import CompiledStep, CompiledTape, like_later_steps
from .gradient import LossFunction, Objective, check_loss_and_vector, names_in_mask
from .options import LoopOptions, Progress, RulePerStep, UnrollMode, check_batches, check_options
from .recompute.dry_run import DryRun
from .sharded import check_same_state, check_same_tensor, checked_steps, refuse_sharded, to_dtensor, to_local
from .step import Carry, Microstep, MicrostepRunner, Update, add_gradient, run_microstep


@dataclass(frozen=True, eq=False)
class Unrolled:
    """The result of ``unroll``.

    >>> result = fp.unroll(lambda w, _: w.sum(), torch.zeros(1), range(2), fp.sgd(1.0))
    >>> result.vector, result.losses
    (tensor([-2.]), tensor([ 0., -1.]))
    """

    vector: Tensor
    """The vector after the last step."""
    state: PyTree
    """The rule's state. Pass it back as ``state=`` to go on."""
    losses: Tensor
    """The loss before each step, detached."""
    aux: PyTree = None
    """With ``has_aux``: what ``loss_fn`` returned beside the loss, each tensor stacked over the batches."""


register_pytree_dataclass(Unrolled, ("vector", "state", "losses", "aux"))


def unroll(
    loss_fn: LossFunction,
    vector: Tensor,
    batches: Iterable[PyTree],
    rule: Rule | Sequence[Rule],
    *,
    mask: Tensor | None = None,
    state: PyTree = None,
    mode: UnrollMode = "full",
    has_aux: bool = False,
    accumulate: Accumulate = 1,
    weight: BatchWeight | None = None,
    on_step: Callable[[Progress], object] | None = None,
    snapshots: int | None = None,
    offload: Offload = None,
    on_backward: Callable[[int], object] | None = None,
    group: GroupLike = None,
    compile: bool = False,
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
            It may be an iterable with the number for each step, so that a step can end with its epoch.
        weight: Gives a batch's weight in that mean, such as its number of tokens. With ``group``, the mean is over the
            batches of all ranks.
        on_step: Runs once after each step, and never in a replay. Its argument has the step's ``index`` and
            ``loss`` and the new ``vector``, detached. Returning True ends the loop.
        snapshots: With ``"recompute"``: how many steps' vectors and states to store at most. The other steps are
            reached by running forward again. The default is as many as fit in 256 MiB, but from 8 to 128.
        offload: With ``"recompute"``: ``"cpu"``, or a folder, to hold the snapshots.
        on_backward: With ``"recompute"``: runs with a step's index when a backward pass has finished that step.
        group: A process group, or a mesh of one dimension, to share the loop. Each rank passes the same vector and
            its own part of each batch, and a step uses the mean of their losses. The state is sharded.
        compile: Run each step as one graph from ``torch.compile``. That graph serves both passes, and later calls too.

    >>> def loss(w, target):
    ...     return (w - target).square().sum()
    >>> w = torch.tensor([0.5], requires_grad=True)
    >>> adapted = fp.unroll(loss, w, [1.0], fp.sgd(0.1)).vector
    >>> torch.autograd.grad(loss(adapted, 1.0), w)
    (tensor([-0.6400]),)
    """
    options = LoopOptions(
        mask, mode, has_aux, accumulate, weight, on_step, snapshots, offload, on_backward, group, compile
    )
    # The compiler has no hooks, and cannot wait for other ranks.
    if is_dynamo_compiling() and (group is not None or compile or (mode == "recompute" and torch.is_grad_enabled())):
        return torch.compiler.disable(run_loop)(loss_fn, vector, batches, rule, state, options)
    return run_loop(loss_fn, vector, batches, rule, state, options)


class _Loop(NamedTuple):
    """All that stays the same from step to step."""

    objective: Objective
    rules: RulePerStep
    checks: DeferredChecks
    run: MicrostepRunner
    tape: Tape | DryRun | None  # with mode="recompute"
    should_stop: Callable[[Progress], bool] | None  # runs on_step
    weight: BatchWeight | None
    wrap_rule: Callable[[UpdateRule], UpdateRule] = lambda rule: rule  # applies the mask and the sharding
    shard: Shard | None = None


def run_loop(
    loss_fn: LossFunction,
    vector: Tensor,
    batches: Iterable[PyTree],
    rule: Rule | Sequence[Rule],
    state: PyTree,
    options: LoopOptions,
    *,
    dry_run: bool = False,
) -> Unrolled:
    """``unroll``. After a ``dry_run``, a result of ``mode="recompute"`` has the same values but no history."""
    check_loss_and_vector(loss_fn, vector)
    if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
        check_batches(batches)
        with torch.inference_mode(False), torch.no_grad():  # autograd cannot save tensors made in that mode
            vector, mask, state = copy_batch((vector, options.mask, state), Tensor.clone)
            batches = (copy_batch(batch, Tensor.clone) for batch in batches)
            return run_loop(loss_fn, vector, batches, rule, state, options._replace(mask=mask))

    # A nested loop shares the outer one's checks. grad_within aborts its backward pass, so a read that is scheduled for
    # the end of that pass would never run.
    outer_step = current_scope().step_context
    checks = DeferredChecks() if outer_step is None else outer_step.checks
    ranks = None if options.group is None else RankGroup(options.group, vector.device, checks)
    with nullcontext() if ranks is None else ranks.sharing_errors():
        rules = RulePerStep(rule)
        check_options(options, vector, batches, rules)
        if options.mask is not None:
            options = options._replace(mask=options.mask.to(vector.device))
        differentiable = options.mode != "first_order" and (torch.is_grad_enabled() or in_forward_mode())
        in_mask = None
        if options.mask is not None and not (options.compile or compiling_or_transformed() or in_forward_mode()):
            in_mask = names_in_mask(options.mask)
        run: MicrostepRunner = run_microstep
        if options.compile:
            run = CompiledStep(vector.device, checks)
        tape = None
        if options.mode == "recompute" and differentiable and not in_forward_mode():
            tape = DryRun(run) if dry_run else _new_tape(run, batches, options, checks, ranks)
        on_step = options.on_step
        should_stop = None if on_step is None else lambda progress: asks_to_stop(on_step(progress))
        objective = Objective(loss_fn, differentiable, options.has_aux, in_mask)
        loop = _Loop(objective, rules, checks, run, tape, should_stop, options.weight)
        steps = batches_by_step(batches, options.accumulate)
        recording = nullcontext() if tape is None else tape.recording()
        with recording, without_recompile_limit() if options.compile else nullcontext():
            if ranks is None:
                return _run_in_one_process(loop, vector, state, steps, options.mask)
            return _run_on_ranks(loop, vector, state, steps, options, ranks)


def _new_tape(
    run: MicrostepRunner,
    batches: Iterable[PyTree],
    options: LoopOptions,
    checks: DeferredChecks,
    ranks: RankGroup | None,
) -> Tape:
    expected_steps = count_steps(operator.length_hint(batches), options.accumulate)
    snapshots = Snapshots(options.snapshots, expected_steps, options.offload, ranks)
    replayer = Replayer(snapshots, checks, options.on_backward, ranks)
    return CompiledTape(replayer, run) if isinstance(run, CompiledStep) else Tape(replayer)


def _run_in_one_process(
    loop: _Loop, vector: Tensor, state: PyTree, steps: Iterator[list[PyTree]], mask: Tensor | None
) -> Unrolled:
    refuse_sharded(state, vector)
    if mask is None:
        return _hold_tape(loop, _run_steps(loop, vector, state, steps))
    can_compact = vector.dim() == 1 and not compiling_or_transformed()
    selected = compact_selection(mask, loop.rules.rules, state) if can_compact else None
    if selected is None:
        loop = loop._replace(wrap_rule=lambda rule: MaskedRule(rule, mask))
        return _hold_tape(loop, _run_steps(loop, vector, state, steps))
    loop = loop._replace(wrap_rule=lambda rule: CompactRule(rule, selected, mask.shape))
    result = _hold_tape(loop, _run_steps(loop, vector, without_selection(state), steps))
    return replace(result, state=with_selection(result.state, selected))


def _run_on_ranks(
    loop: _Loop, vector: Tensor, state: PyTree, steps: Iterator[list[PyTree]], options: LoopOptions, ranks: RankGroup
) -> Unrolled:
    """Run the same loop on this rank's rows of the vector and of the state."""
    mode, snapshots = options.mode, options.snapshots
    accumulate = options.accumulate if is_count(options.accumulate) else "counts"  # which each step compares
    given = f"{'no' if options.weight is None else 'a'} weight and {'no' if state is None else 'a'} state"
    ranks.check_in_sync(f"has {mode=}, {accumulate=}, {snapshots=}, {given}")
    check_same_tensor(ranks, "vector", vector)
    check_same_tensor(ranks, "mask", options.mask)
    check_same_state(ranks, state)
    shard = Shard(ranks, vector.shape)
    local_state = None if state is None else to_local(for_whole_vector(state, vector), loop.rules.at(0), shard)

    def wrap_rule(rule: UpdateRule) -> UpdateRule:
        rule = rule.sharded(shard)
        return rule if options.mask is None else MaskedRule(rule, shard.local_rows(options.mask))

    def mean_over_ranks(losses: Tensor) -> Tensor:
        return shard.all_reduce(losses.to(ranks.device, torch.float64) / ranks.count, "the losses").to(losses)

    def all_should_stop(local: Progress) -> bool:
        progress = Progress(local.index, mean_over_ranks(local.loss), shard.all_gather(local.vector))
        return ranks.any(
            f"has finished step {local.index}", loop.should_stop is not None and loop.should_stop(progress)
        )

    has_on_step = ranks.any("asks who has on_step", loop.should_stop is not None)
    local_loop = loop._replace(wrap_rule=wrap_rule, shard=shard, should_stop=all_should_stop if has_on_step else None)
    local = _run_steps(local_loop, shard.local_rows(vector), local_state, checked_steps(ranks, steps, loop.rules.at))
    if not len(local.losses):
        return Unrolled(vector, state, local.losses)
    whole = Unrolled(shard.all_gather(local.vector), local.state, mean_over_ranks(local.losses), local.aux)
    result = _hold_tape(loop, whole)
    return replace(result, state=to_dtensor(result.state, loop.rules.at(len(local.losses) - 1), shard))


def _run_steps(loop: _Loop, vector: Tensor, state: PyTree, steps: Iterator[list[PyTree]]) -> Unrolled:
    """Run the loop, and raise if a check that it has deferred fails. ``steps`` gives the batches of each step."""
    if is_dynamo_compiling():
        return _take_steps(loop, vector, state, steps)
    with loop.checks.check_on_exit():
        return _take_steps(loop, vector, state, steps)


def _take_steps(loop: _Loop, vector: Tensor, state: PyTree, steps: Iterator[list[PyTree]]) -> Unrolled:
    """The loop itself, in every mode."""
    run = loop.run if loop.tape is None else loop.tape.record
    losses: list[Tensor] = []
    auxes = []
    for index, batches in enumerate(steps):
        rule = loop.rules.at(index)
        restart = state is None if index == 0 else _needs_new_state(loop.rules.at(index - 1), rule, state, index)
        if restart:
            state = None
        if index == 0 and isinstance(loop.run, CompiledStep):
            vector, state = like_later_steps((vector, state))
        if loop.tape is not None:
            vector, state = loop.tape.begin_step(vector, state)

        grad_sum = None
        batch_losses = []
        weights = None if loop.weight is None else relative_weights(loop.weight, batches, vector, loop.shard, index)
        for position, batch in enumerate(batches, 1):
            objective = loop.objective if weights is None else loop.objective._replace(scale=weights[position - 1])
            step_context = StepContext(loop.objective.differentiable, loop.checks)
            if position < len(batches):
                result = run(Microstep(objective, batch, None, loop.shard), Carry(vector), step_context)
                grad_sum = add_gradient(grad_sum, result.grad)
            else:
                update = Update(loop.wrap_rule(rule), restart, position)
                microstep = Microstep(objective, batch, update, loop.shard)
                result = run(microstep, Carry(vector, state, grad_sum), step_context)
                assert result.carry is not None
                vector, state, _ = result.carry
            batch_losses.append(result.loss)
            auxes.append(result.aux)
            del result  # or its gradient would last through the next microstep

        if index == 0 and loop.objective.differentiable and not is_dynamo_compiling():
            _warn_of_half_precision(loop.rules, vector, step_context)
        losses.append(batch_losses[0] if len(batch_losses) == 1 else torch.stack(batch_losses).mean())
        if loop.should_stop is not None and loop.should_stop(Progress(index, losses[-1], vector.detach())):
            break
    aux = _stack_aux(auxes) if loop.objective.has_aux and auxes else None
    return Unrolled(vector, state, torch.stack(losses) if losses else vector.new_zeros(0), aux)


def _hold_tape(loop: _Loop, result: Unrolled) -> Unrolled:
    """Return ``result``, made to keep the tape alive if there is one."""
    if not isinstance(loop.tape, Tape) or not len(result.losses):
        return result
    tape = loop.tape
    state = tape.attach_to(result.state, copy_gradients=True)
    return Unrolled(tape.attach_to(result.vector), state, result.losses, tape.attach_to(result.aux))


def asks_to_stop(answer: object) -> bool:
    """Only a bool ends the loop, and not whatever a logging function happens to return."""
    if isinstance(answer, Tensor) and answer.dtype == torch.bool:
        if is_dynamo_compiling() or batch_levels(answer):
            raise RuntimeError(
                "on_step returned a tensor, but under vmap and torch.compile the number of steps cannot depend on "
                "values. Decide by step.index, or run this loop eagerly, one task at a time."
            )
        return bool(answer)
    return type(answer).__name__ in ("bool", "bool_") and bool(answer)  # Python's or NumPy's


def _stack_aux(auxes: list[PyTree]) -> PyTree:
    flattened = [tree_flatten(aux) for aux in auxes]
    shapes = [[tuple(leaf.shape) for leaf in leaves] for leaves, _ in flattened]
    structures = [structure for _, structure in flattened]
    for i in range(len(auxes)):
        if shapes[i] != shapes[0] or structures[i] != structures[0]:
            raise ValueError(
                f"aux must have the same nesting and shapes for every batch, but has {shapes[0]} for the first and "
                f"{shapes[i]} for number {i}. Reduce or pad what depends on the batch's size."
            )
    return tree_map(lambda *tensors: torch.stack(tensors), *auxes)


def _needs_new_state(previous: UpdateRule, rule: UpdateRule, state: PyTree, index: int) -> bool:
    """Whether ``rule`` cannot take over the ``state`` of the ``previous`` one. Warn if that may be a surprise."""
    if rule is previous or rule.state_kind() == previous.state_kind():
        return False
    if is_dynamo_compiling() or not tensors_in(state):
        return True
    # Going from Adam to SGD plainly starts afresh. Regrouping the same rules, or changing the user's own, does not.
    same_kinds = {inner.state_kind() for inner in previous.innermost_rules()} == {
        inner.state_kind() for inner in rule.innermost_rules()
    }
    if same_kinds or not all(inner.is_built_in for inner in (*previous.innermost_rules(), *rule.innermost_rules())):
        warn(
            f"the rule for step {index} is of another kind than the one before, so it starts with a new state. To "
            "carry the state on, or to start afresh with no warning, make two unroll calls and choose state= yourself."
        )
    return True


def _warn_of_half_precision(rules: RulePerStep, vector: Tensor, step_context: StepContext) -> None:
    if vector.element_size() <= 2:
        problem = f"the vector is {vector.dtype}, which rounds small steps away"
    elif step_context.half_precision and any(each.is_adaptive for r in rules.rules for each in r.innermost_rules()):
        problem = "an adaptive rule magnifies the rounding errors of half-precision layers, even with an eps_root"
    else:
        return
    warn(
        f"{problem}, so the meta-gradient may be mostly noise. Run the model in float32, without autocast. If no "
        "meta-gradient is needed, use torch.no_grad().",
        RuntimeWarning,
    )
