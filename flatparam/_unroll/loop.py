"""The loop itself. It takes whatever ``Step`` it is given, and knows nothing of recomputing, compiling or ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_flatten, tree_map

from .._errors import describe
from .._optim.base import Rule, UpdateRule, as_update_rule, is_rule
from .._torch.patches import register_pytree_dataclass
from .._torch.transforms import batch_levels
from .._torch.trees import tensors_in
from .._torch.types import PyTree
from .loss_checks import LossChecks
from .step import LoopState, Step, take_step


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
    carry: PyTree = None
    """With ``carry``: the one that ``loss_fn`` returned last. Pass it back as ``carry=`` to go on."""


register_pytree_dataclass(Unrolled, ("vector", "state", "losses", "aux", "carry"))


class _StepValues(NamedTuple):
    index: int  # type: ignore[assignment]
    loss: Tensor
    vector: Tensor


class StepReport(_StepValues):
    """What ``on_step`` is told."""

    is_stopped = False

    def stop(self) -> None:
        """End the loop after this step."""
        self.is_stopped = True


class RulePerStep:
    """The rule for each step, from ``unroll``'s ``rule``: one for all steps, or a list with one for each."""

    def __init__(self, rule: Rule | Sequence[Rule]) -> None:
        self._is_list = isinstance(rule, list | tuple) and not is_rule(rule)
        given = cast(Sequence[Rule], rule if self._is_list else [rule])
        for each in given:
            if not is_rule(each):
                raise TypeError(f"rule must be a rule such as fp.sgd(0.1), or a list of them, got {describe(each)}.")
        self.rules = [as_update_rule(each) for each in given]

    def at(self, index: int) -> UpdateRule:
        if not self._is_list:
            return self.rules[0]
        if index >= len(self.rules):
            raise ValueError(
                f"there are more batches than the {len(self.rules)} rules. Give one rule, or one per step."
            )
        return self.rules[index]


class LoopPlan(NamedTuple):
    """What a loop is to do, apart from how it takes a step."""

    batches: Iterator[list[PyTree]]  # those of each step
    rules: RulePerStep
    on_step: Callable[[StepReport], object] | None
    has_aux: bool
    mask: Tensor | None


def run_loop(step: Step, start: LoopState, plan: LoopPlan) -> Unrolled:
    """Take the steps of ``plan``, and raise if a check that they have deferred fails."""
    current = start
    losses: list[Tensor] = []
    auxes: list[PyTree] = []
    checks = LossChecks(plan.rules.rules, plan.mask, start.state, step.differentiable)
    with nullcontext() if is_dynamo_compiling() else step.checks.check_on_exit():
        for index, batches in enumerate(plan.batches):
            rule = plan.rules.at(index)
            restart = needs_new_state(plan.rules, index, current.state)
            if restart:
                current = current._replace(state=None)
            current, loss, step_auxes, contexts = take_step(step, index, current, batches, rule, restart)
            losses.append(loss)
            auxes += step_auxes
            checks.after_step(index, rule, restart, contexts)
            if plan.on_step is not None and report_step(plan.on_step, StepReport(index, loss, current.vector.detach())):
                break
    if not losses:
        return Unrolled(start.vector, start.state, start.vector.new_zeros(0), None, start.carry)
    end, aux = step.finish(current, _stack_aux(auxes) if plan.has_aux else None)
    checks.guard_results((end.vector, end.carry, aux))
    return Unrolled(end.vector, end.state, torch.stack(losses), aux, end.carry)


def report_step(on_step: Callable[[StepReport], object], report: StepReport) -> bool:
    """Run ``on_step``, and return whether it has stopped the loop."""
    answer = on_step(report)
    if isinstance(answer, Tensor):
        is_true = answer.dtype == torch.bool and (is_dynamo_compiling() or bool(batch_levels(answer) or answer.any()))
    else:
        is_true = type(answer).__name__ in ("bool", "bool_") and bool(answer)  # Python's or NumPy's
    if is_true and not report.is_stopped:
        raise ValueError(
            "on_step returned True, which may mean 'stop' or may come from a progress bar's update. To end the loop, "
            "call step.stop(). For a bar, pass progress=True. Otherwise return nothing."
        )
    return report.is_stopped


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


def needs_new_state(rules: RulePerStep, index: int, state: PyTree) -> bool:
    """Whether the rule of step ``index`` cannot go on from ``state``. Raise if the user may expect it to."""
    if index == 0:
        return state is None
    previous, rule = rules.at(index - 1), rules.at(index)
    if rule is previous or rule.state_kind() == previous.state_kind():
        return False
    if not tensors_in(state):
        return True
    # Going from Adam to SGD plainly starts afresh. Regrouping the same rules, or changing the user's own, does not.
    same_kinds = {inner.state_kind() for inner in previous.innermost_rules()} == {
        inner.state_kind() for inner in rule.innermost_rules()
    }
    if same_kinds or not all(inner.is_built_in for inner in (*previous.innermost_rules(), *rule.innermost_rules())):
        raise ValueError(
            f"the rule for step {index} cannot go on from the state of the rule before it, which would be lost. Make "
            "two unroll calls, and give the second a state= that fits its rule, or none to start afresh."
        )
    return True
