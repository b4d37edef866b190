"""Take gradient steps that can themselves be differentiated."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._call.scope import InnerStep
from .._messages import describe, did_you_mean
from .._slices.selectors import check_mask
from .._stored.names import stored
from .._torch.transforms import (
    batch_levels,
    in_forward_mode,
    register_container,
    tensors_in,
    transformed,
    tree_flatten,
    tree_map,
    tree_map_only,
)
from .composed import basic_rules, is_built_in, kind_of
from .gradient import LossFunction, check_problem
from .offload import Offload
from .recompute import Tape
from .rules import Rule, is_rule
from .schedules import Scheduled, used
from .snapshots import Snapshots
from .stage import Carry, Problem, added, run_stage, stages_of

_MODES = ("full", "recompute", "first_order")


@stored("Unrolled")
@dataclass(frozen=True, eq=False)
class Unrolled:
    """The result of ``unroll``."""

    vector: Tensor
    """The vector after the last step."""
    state: Any
    """The rule's state. Pass it back as ``state=`` to go on."""
    losses: Tensor
    """The loss before each step, detached."""
    aux: Any = None
    """With ``has_aux``: what ``loss_fn`` returned beside the loss, each tensor stacked over the batches."""


register_container(Unrolled, ("vector", "state", "losses", "aux"))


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

    >>> def loss(w, target):
    ...     return (w - target).square().sum()
    >>> w = torch.tensor([0.5], requires_grad=True)
    >>> adapted = fp.unroll(loss, w, [1.0], fp.sgd(0.1)).vector
    >>> torch.autograd.grad(loss(adapted, 1.0), w)
    (tensor([-0.6400]),)
    """
    long_run = {"snapshots": snapshots, "offload": offload, "on_backward": on_backward}
    options = {"mode": mode, "has_aux": has_aux, "accumulate": accumulate, "on_step": on_step} | long_run
    if mode == "recompute" and is_dynamo_compiling() and torch.is_grad_enabled():  # the compiler has no hooks
        return torch.compiler.disable(unroll)(loss_fn, vector, batches, rule, mask=mask, state=state, **options)
    check_problem(loss_fn, vector)
    _check_options(vector, batches, rule, mask, mode, accumulate, on_step)
    _check_long_run(mode, long_run)
    if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # autograd cannot save tensors made in that mode
            ordinary = partial(tree_map_only, Tensor, Tensor.clone)
            vector, mask, state = ordinary((vector, mask, state))
            return unroll(loss_fn, vector, map(ordinary, batches), rule, mask=mask, state=state, **options)  # type: ignore[arg-type]

    differentiable = mode != "first_order" and (torch.is_grad_enabled() or in_forward_mode())
    problem = Problem(loss_fn, mask, differentiable, has_aux)
    if not (mode == "recompute" and differentiable and not in_forward_mode()):
        return _loop(problem, vector, state, _groups(batches, accumulate), rule, on_step, None)
    expected_steps = -(-operator.length_hint(batches) // accumulate)
    tape = Tape(Snapshots(snapshots, expected_steps, offload), on_backward)
    with tape.recording():
        return _loop(problem, vector, state, _groups(batches, accumulate), rule, on_step, tape)


def _loop(
    problem: Problem, vector: Any, state: Any, groups: Iterator[list[Any]], rule: Any, on_step: Any, tape: Tape | None
) -> Unrolled:
    losses: list[Tensor] = []
    auxes, previous = [], None
    run = run_stage if tape is None else tape.record
    for group in groups:
        current = _rule_at(rule, len(losses))
        restart = state is None if previous is None else _drops_state(previous, current, state, len(losses))
        state = None if restart else state
        if tape is not None:
            tape.begin_step(vector, state)
        total, parts = None, []
        for stage in stages_of(problem, group, current, restart):
            marker = InnerStep(problem.differentiable)
            if stage.rule is None:
                _, _, grad, loss, aux = run(stage, Carry(vector, None, None), marker)
                total = added(total, grad)
            else:
                vector, state, grad, loss, aux = run(stage, Carry(vector, state, total), marker)
            del grad
            parts.append(loss)
            auxes.append(aux)
        if previous is None and problem.differentiable and not is_dynamo_compiling():
            _check_precision(rule, vector, marker)
        losses.append(parts[0] if len(parts) == 1 else torch.stack(parts).mean())
        previous = current
        if on_step is not None and _stops(on_step(Progress(len(losses) - 1, losses[-1], vector.detach()))):
            break
    aux = _stacked(auxes) if problem.has_aux and auxes else None
    if tape is not None and losses:
        vector, state, aux = tape.kept_by((vector, state, aux))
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
    forms = [([leaf.shape for leaf in leaves], nest) for leaves, nest in map(tree_flatten, auxes)]
    for i, form in enumerate(forms):
        if form != forms[0]:
            shapes = [[tuple(shape) for shape in each[0]] for each in (forms[0], form)]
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
            stacklevel=3,
        )
    return True


def _check_precision(rules: Any, vector: Tensor, step: InnerStep) -> None:
    if not (step.half_precision or vector.element_size() <= 2):
        return
    every = [basic for rule in ([rules] if is_rule(rules) else rules) for basic in basic_rules(rule)]
    if any(isinstance(basic, Scheduled) and not used(getattr(basic, "eps_root", 1)) for basic in every):
        warnings.warn(
            "an adaptive rule with no eps_root is being differentiated in half precision, where its meta-gradient is "
            "mostly rounding noise. Give the rule an eps_root such as 1e-6, or use torch.no_grad() if no "
            "meta-gradient is needed.",
            RuntimeWarning,
            stacklevel=3,
        )


def _rule_at(rule: Rule | Sequence[Rule], index: int) -> Rule:
    if not isinstance(rule, list | tuple) or is_rule(rule):
        return rule  # type: ignore[return-value]
    if index >= len(rule):
        raise ValueError(f"there are more batches than the {len(rule)} rules. Give one rule, or one per step.")
    return rule[index]


def _check_options(
    vector: Tensor, batches: Any, rule: Any, mask: Tensor | None, mode: str, accumulate: Any, on_step: Any
) -> None:
    if type(accumulate) is not int or accumulate < 1:
        raise ValueError(f"accumulate must be a whole number of batches, at least 1, got {describe(accumulate)}.")
    if on_step is not None and not callable(on_step):
        raise TypeError(f"on_step must be a function of one argument, got {describe(on_step)}.")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}.{did_you_mean(str(mode), _MODES)}")
    if mode == "recompute" and transformed() and torch.is_grad_enabled():
        raise RuntimeError(
            "mode='recompute' needs plain autograd, and cannot run under vmap or torch.func. "
            "Use mode='full' there, or loop over the tasks."
        )
    if batches is None or isinstance(batches, int | dict):
        raise TypeError(f"batches must hold one batch per step, got {describe(batches)}. Write [batch] * steps.")
    if not is_rule(rule):
        for each in rule if isinstance(rule, list | tuple) else [rule]:
            if not is_rule(each):
                raise TypeError(f"rule must be a rule such as fp.sgd(0.1), or a list of them, got {describe(each)}.")
        if isinstance(batches, list | tuple) and batches and on_step is None:
            _rule_at(rule, (len(batches) - 1) // accumulate)
    if mask is not None:
        check_mask(mask, vector.numel(), "mask")


def _check_long_run(mode: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and mode != "recompute":
            raise ValueError(f"{name} only applies to mode='recompute', got {mode=}. Change the mode, or leave it out.")
    snapshots, offload, on_backward = options.values()
    if snapshots is not None and (type(snapshots) is not int or snapshots < 1):
        raise ValueError(f"snapshots must be a whole number, at least 1, got {describe(snapshots)}.")
    if offload is not None and (not isinstance(offload, str | os.PathLike) or offload == ""):
        raise TypeError(f"offload must be 'cpu' or the path of a folder, got {describe(offload)}.")
    if on_backward is not None and not callable(on_backward):
        raise TypeError(f"on_backward must be a function of a step's index, got {describe(on_backward)}.")
