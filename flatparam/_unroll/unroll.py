"""``unroll``: check the arguments, wrap a ``Step`` as they ask, and run the loop with it."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._call.call import current_scope
from .._call.step_context import DeferredChecks
from .._errors import describe, did_you_mean
from .._optim.base import Rule
from .._optim.optimizer_rule import optimizer_rule_in
from .._ranks import GroupLike, RankGroup
from .._recompute.offload import Offload
from .._recompute.replayer import Replayer
from .._recompute.snapshots import Snapshots
from .._recompute.tape import Tape, without_history
from .._selection.selectors import check_mask
from .._torch.compiler import stance_is_eager
from .._torch.cuda_graphs import can_capture
from .._torch.transforms import compiling_or_transformed, in_forward_mode, under_transform
from .._torch.trees import copy_batch
from .._torch.types import PyTree
from .batches import (
    Accumulate,
    BatchWeight,
    batches_by_step,
    check_accumulate,
    check_batches,
    count_steps,
    is_count,
    relative_weights,
)
from .carry import check_carry
from .gradient import LossFunction, Objective, check_loss_and_vector, loss_and_gradient
from .graphed.runner import graphed
from .graphed.tape import GraphTape
from .loop import LoopPlan, RulePerStep, StepReport, Unrolled, run_loop
from .mask_shortcut import names_in_mask
from .masked import run_masked
from .precision import refuse_half_vector
from .progress import BackwardBar, check_progress, with_bars
from .sharded import refuse_sharded, run_sharded
from .step import LoopState, Step

UnrollMode = Literal["full", "recompute", "first_order"]


_MODES = get_args(UnrollMode)


class LoopOptions(NamedTuple):
    """The keyword arguments of ``unroll``, but for the state and the carry."""

    mask: Tensor | None = None
    mode: UnrollMode = "full"
    has_aux: bool = False
    accumulate: Accumulate = 1
    weight: BatchWeight | None = None
    on_step: Callable[[StepReport], object] | None = None
    snapshots: int | None = None
    offload: Offload = None
    on_backward: Callable[[int], object] | None = None
    group: GroupLike = None
    compile: bool = False
    cuda_graph: bool = False
    progress: bool | None = False


def unroll(
    loss_fn: LossFunction,
    vector: Tensor,
    batches: Iterable[PyTree],
    rule: Rule | Sequence[Rule],
    *,
    mask: Tensor | None = None,
    state: PyTree = None,
    carry: PyTree = None,
    mode: UnrollMode = "full",
    has_aux: bool = False,
    accumulate: Accumulate = 1,
    weight: BatchWeight | None = None,
    on_step: Callable[[StepReport], object] | None = None,
    snapshots: int | None = None,
    offload: Offload = None,
    on_backward: Callable[[int], object] | None = None,
    group: GroupLike = None,
    compile: bool = False,
    cuda_graph: bool = False,
    progress: bool | None = False,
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
        carry: Tensors in tuples, lists and dicts, which each batch hands on. ``loss_fn(vector, batch, carry)``
            then returns ``(loss, carry)``, or ``(loss, carry, aux)``, and may change the carry that it gets, which is a
            copy. The inner gradient takes that for a constant, and the meta-gradient goes through it.
        mode: ``"full"`` keeps every step's activations. ``"recompute"`` gives the same gradients while holding
            one step's, by running ``loss_fn`` again in the backward pass. ``"first_order"`` treats the inner
            gradients as constants.
        has_aux: ``loss_fn`` returns ``(loss, aux)``. The result's ``aux`` is differentiable.
        accumulate: The number of batches in a step, which uses the mean of their losses. The last step takes what is
            left. It may be an iterable with the number for each step, so that a step can end with its epoch.
        weight: Gives a batch's weight in that mean, such as its number of tokens. With ``group``, the mean is over the
            batches of all ranks.
        on_step: Runs once after each step, and never in a replay. Its argument has the step's ``index`` and
            ``loss`` and the new ``vector``, detached. Its ``stop()`` ends the loop.
        snapshots: With ``"recompute"``: how many steps' vectors and states to store at most. The other steps are
            reached by running forward again. The default is as many as fit in 256 MiB, but from 8 to 128.
        offload: With ``"recompute"``: ``"cpu"``, or a folder, to hold the snapshots.
        on_backward: With ``"recompute"``: runs with a step's index when a backward pass has finished that step.
        group: A process group, or a mesh of one dimension, to share the loop. Each rank passes the same vector and
            its own part of each batch, and a step uses the mean of their losses. The state is sharded.
        compile: Run each step as one graph from ``torch.compile``. That graph serves both passes, and later calls too.
        cuda_graph: On a CUDA device, capture a step and its backward pass once, and replay them. The loss's Python
            then runs only for the first and the last step. On another device this changes nothing.
        progress: Show a bar for the loop, and for each backward pass through it. None shows them only on a terminal.

    >>> def loss(w, target):
    ...     return (w - target).square().sum()
    >>> w = torch.tensor([0.5], requires_grad=True)
    >>> adapted = fp.unroll(loss, w, [1.0], fp.sgd(0.1)).vector
    >>> torch.autograd.grad(loss(adapted, 1.0), w)
    (tensor([-0.6400]),)
    """
    options = LoopOptions(
        mask,
        mode,
        has_aux,
        accumulate,
        weight,
        on_step,
        snapshots,
        offload,
        on_backward,
        group,
        compile,
        cuda_graph,
        progress,
    )
    start = LoopState(vector, state, carry=carry)
    # An outer torch.compile cannot trace the tape's autograd hooks, a wait for other ranks, a second compiler or a bar.
    has_tape = mode == "recompute" and torch.is_grad_enabled()
    if is_dynamo_compiling() and (has_tape or group is not None or compile or cuda_graph or progress is not False):
        return torch.compiler.disable(unroll_with)(loss_fn, start, batches, rule, options)
    return unroll_with(loss_fn, start, batches, rule, options)


def unroll_with(
    loss_fn: LossFunction,
    start: LoopState,
    batches: Iterable[PyTree],
    rule: Rule | Sequence[Rule],
    options: LoopOptions,
    *,
    is_stretch: bool = False,
    values_only: bool = False,
) -> Unrolled:
    """``unroll``, or a stretch of a ``StoredRun``. With ``values_only``, no tape is kept, but the bits are the same."""
    vector, state, _, carry = start
    check_loss_and_vector(loss_fn, vector)
    if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
        check_batches(batches)
        with torch.inference_mode(False), torch.no_grad():  # autograd cannot save tensors made in that mode
            start, mask = copy_batch((start, options.mask), Tensor.clone)
            batches = (copy_batch(batch, Tensor.clone) for batch in batches)
            return unroll_with(loss_fn, start, batches, rule, options._replace(mask=mask), is_stretch=is_stretch)

    if options.cuda_graph is True and not can_capture(vector.device):
        options = options._replace(cuda_graph=False)
    # A loop inside another loop's loss shares that one's checks. Its own would be read at the end of a backward pass,
    # and a replay stops its passes before they end.
    outer_step = current_scope().step_context
    checks = DeferredChecks() if outer_step is None else outer_step.checks
    with ExitStack() as stack:
        ranks = None if options.group is None else RankGroup(options.group, vector.device, checks)
        if ranks is not None:
            stack.enter_context(ranks.sharing_errors())
        rules = RulePerStep(rule)
        _check_options(options, vector, batches, rules)
        check_carry(carry, "carry")
        mask = None if options.mask is None else options.mask.to(vector.device)

        objective = _objective(loss_fn, vector, rules, mask, options, carries_buffers=is_stretch or carry is not None)
        scales = None if options.weight is None else partial(relative_weights, options.weight, ranks)
        step = Step(partial(loss_and_gradient, objective), objective.differentiable, checks, scales)
        bar = None if options.progress is False else BackwardBar(options.progress, ranks)
        compiles = options.compile and not stance_is_eager()
        if compiles or options.cuda_graph:
            has_history = torch.is_grad_enabled() and not values_only
            tape = _new_graph_tape(step, batches, options, bar) if has_history else None
            runs_users_code = _runs_users_code(batches, rules, options)
            flags = {"compile": compiles, "cuda_graph": options.cuda_graph, "runs_users_code": runs_users_code}
            step = stack.enter_context(graphed(step, vector.device, tape, **flags))
        elif options.mode == "recompute" and step.differentiable and not in_forward_mode():
            wrapped = without_history(step) if values_only else _new_tape(step, batches, options, ranks).recording(step)
            step = stack.enter_context(wrapped)
        if bar is not None:
            step = stack.enter_context(with_bars(step, _expected_steps(batches, options), bar))

        plan = LoopPlan(batches_by_step(batches, options.accumulate), rules, options.on_step, options.has_aux, mask)
        if ranks is not None:
            ranks.check_in_sync(_summary_for_ranks(options, start))
            return run_sharded(step, start, plan, mask, ranks)
        refuse_sharded(state, vector)
        return run_loop(step, start, plan) if mask is None else run_masked(step, start, plan, mask)


def _objective(
    loss_fn: LossFunction,
    vector: Tensor,
    rules: RulePerStep,
    mask: Tensor | None,
    options: LoopOptions,
    *,
    carries_buffers: bool,
) -> Objective:
    differentiable = options.mode != "first_order" and (torch.is_grad_enabled() or in_forward_mode())
    if differentiable:
        refuse_half_vector(vector)
    in_mask = None
    if mask is not None and not (
        options.compile or options.cuda_graph or compiling_or_transformed() or in_forward_mode()
    ):
        in_mask = names_in_mask(mask)
    notes_usage = any(each is not None and each.weights for each in map(optimizer_rule_in, rules.rules))
    return Objective(loss_fn, differentiable, options.has_aux, in_mask, notes_usage, carries_buffers)


def _expected_steps(batches: Iterable[PyTree], options: LoopOptions) -> int:
    return count_steps(operator.length_hint(batches), options.accumulate)


def _new_snapshots(batches: Iterable[PyTree], options: LoopOptions, ranks: RankGroup | None) -> Snapshots:
    return Snapshots(options.snapshots, _expected_steps(batches, options), options.offload, ranks)


def _new_tape(step: Step, batches: Iterable[PyTree], options: LoopOptions, ranks: RankGroup | None) -> Tape:
    return Tape(Replayer(_new_snapshots(batches, options, ranks), step.checks, options.on_backward, ranks))


def _new_graph_tape(step: Step, batches: Iterable[PyTree], options: LoopOptions, bar: BackwardBar | None) -> GraphTape:
    snapshots = _new_snapshots(batches, options, None) if options.mode == "recompute" else None
    callbacks = [options.on_backward, None if bar is None else bar.reach]
    return GraphTape(snapshots, step.checks, [callback for callback in callbacks if callback is not None])


def _runs_users_code(batches: Iterable[PyTree], rules: RulePerStep, options: LoopOptions) -> bool:
    """Whether the loop runs any of the user's Python between its microsteps: an iterator, a callback or a schedule."""
    are_plain = type(batches) in (list, tuple, range, Tensor) and type(options.accumulate) in (int, list, tuple)
    functions = [options.on_step, options.weight]
    functions += [value for rule in dict.fromkeys(rules.rules) for value in rule.all_hyperparameter_values()]
    return not are_plain or any(map(callable, functions))


def _summary_for_ranks(options: LoopOptions, start: LoopState) -> str:
    """Return the options that all ranks must share, as the end of a sentence that starts with "rank 0"."""
    mode, snapshots = options.mode, options.snapshots
    accumulate = options.accumulate if is_count(options.accumulate) else "counts"  # each step compares its own count
    optional = {"weight": options.weight, "state": start.state, "carry": start.carry}
    given = ", ".join(f"{'no' if value is None else 'a'} {name}" for name, value in optional.items())
    return f"has {mode=}, {accumulate=}, {snapshots=}, {given}"


def _check_options(options: LoopOptions, vector: Tensor, batches: object, rules: RulePerStep) -> None:
    mode = options.mode
    check_accumulate(options.accumulate)
    if options.weight is not None and not callable(options.weight):
        raise TypeError(f"weight must be a function of a batch, got {describe(options.weight)}.")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}.{did_you_mean(str(mode), _MODES)}")
    if mode == "recompute" and under_transform() and torch.is_grad_enabled():
        raise RuntimeError(
            "mode='recompute' needs plain autograd, and cannot run under vmap or torch.func. "
            "Use mode='full' there, or loop over the tasks."
        )
    check_batches(batches)
    if isinstance(batches, list | tuple) and batches and options.on_step is None:
        # Too few rules or counts raise now, and not after hours.
        rules.at(max(count_steps(len(batches), options.accumulate) - 1, 0))
    if options.mask is not None:
        check_mask(options.mask, vector.numel(), "mask")
    _check_recompute_options(options)
    check_callbacks(options)
    check_progress(options.progress)
    _check_graph_option("compile", options.compile, options.group)
    _check_graph_option("cuda_graph", options.cuda_graph, options.group)


def _check_graph_option(name: str, value: object, group: GroupLike) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {describe(value)}.")
    if value and group is not None:
        raise ValueError(f"{name}=True cannot wait for the other ranks of group= within a step. Leave one of them out.")
    if value and (under_transform() or in_forward_mode()):
        raise RuntimeError(
            f"{name}=True needs plain autograd, and cannot run under vmap, torch.func or forward mode. Leave it out, "
            "and put torch.compile around the transformed function."
        )


def _check_recompute_options(options: LoopOptions) -> None:
    snapshots = options.snapshots
    offload = options.offload
    _check_only_for_recompute("snapshots", snapshots, options.mode)
    _check_only_for_recompute("offload", offload, options.mode)
    if snapshots is not None and not is_count(snapshots):
        raise ValueError(f"snapshots must be a whole number, at least 1, got {describe(snapshots)}.")
    is_cpu_or_folder = isinstance(offload, str | os.PathLike) and not re.fullmatch(
        r"|cpu:\d+|(cuda|mps|xpu)(:\d+)?", str(offload)
    )
    if not (offload is None or is_cpu_or_folder or offload == torch.device("cpu")):
        raise TypeError(f"offload must be 'cpu' or the path of a folder, got {describe(offload)}.")


def check_callbacks(options: LoopOptions) -> None:
    if options.on_step is not None and not callable(options.on_step):
        raise TypeError(f"on_step must be a function of one argument, got {describe(options.on_step)}.")
    _check_only_for_recompute("on_backward", options.on_backward, options.mode)
    if options.on_backward is not None and not callable(options.on_backward):
        raise TypeError(f"on_backward must be a function of a step's index, got {describe(options.on_backward)}.")


def _check_only_for_recompute(name: str, value: object, mode: UnrollMode) -> None:
    if value is not None and mode != "recompute":
        raise ValueError(f"{name} only applies to mode='recompute', got {mode=}. Change the mode, or leave it out.")
