"""Take gradient steps that can themselves be differentiated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._call.scope import InnerStep
from .._messages import describe, did_you_mean
from .._slices.selectors import check_mask
from .._stored.names import stored
from .._torch.transforms import register_container, transformed, tree_map_only
from .gradient import LossFunction, check_problem, loss_and_gradient
from .recompute import Tape
from .rules import Rule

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


register_container(Unrolled, ("vector", "state", "losses"))


def unroll(
    loss_fn: LossFunction,
    vector: Tensor,
    batches: Iterable[Any],
    rule: Rule | Sequence[Rule],
    *,
    mask: Tensor | None = None,
    state: Any = None,
    mode: Literal["full", "recompute", "first_order"] = "full",
) -> Unrolled:
    """Take one step of ``rule`` per batch, from ``vector``, on ``loss_fn(vector, batch)``.

    Gradients of the result reach the vector, the batches, the rule's tensors, the state and whatever
    ``loss_fn`` captures. Under ``torch.no_grad()`` it adapts all the same, and keeps no history.

    Args:
        loss_fn: Returns a scalar. It runs under ``higher_order()`` when its gradient is to be differentiated.
        vector: Where to start.
        batches: Anything, one item per step.
        rule: One rule, or one per step. A rule of another kind than the one before starts a new state.
        mask: A bool vector. Entries where it is False do not move, and still get their meta-gradient.
        state: An earlier result's ``state``.
        mode: ``"full"`` keeps every step's activations. ``"recompute"`` gives the same gradients while holding
            one step's, by running ``loss_fn`` again in the backward pass. ``"first_order"`` treats the inner
            gradients as constants.

    >>> def loss(w, target):
    ...     return (w - target).square().sum()
    >>> w = torch.tensor([0.5], requires_grad=True)
    >>> adapted = fp.unroll(loss, w, [1.0], fp.sgd(0.1)).vector
    >>> torch.autograd.grad(loss(adapted, 1.0), w)
    (tensor([-0.6400]),)
    """
    if mode == "recompute" and is_dynamo_compiling() and torch.is_grad_enabled():  # the compiler has no hooks
        return torch.compiler.disable(unroll)(loss_fn, vector, batches, rule, mask=mask, state=state, mode=mode)
    check_problem(loss_fn, vector)
    _check_options(vector, batches, rule, mask, mode)
    if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():  # autograd cannot save tensors made in that mode
            vector, batches, mask, state = tree_map_only(Tensor, Tensor.clone, (vector, list(batches), mask, state))
            return unroll(loss_fn, vector, batches, rule, mask=mask, state=state, mode=mode)

    differentiable = mode != "first_order" and torch.is_grad_enabled()
    tape = Tape() if mode == "recompute" and differentiable else None
    losses: list[Tensor] = []
    previous = None
    for batch in batches:
        current = _rule_at(rule, len(losses))
        if state is None if previous is None else type(current) is not type(previous):
            state = current.init(vector)
        step = partial(_step, loss_fn, batch, current, mask, differentiable)
        vector, state, loss = step(vector, state, InnerStep()) if tape is None else tape.record(step, vector, state)
        losses.append(loss)
        previous = current
    return Unrolled(vector, state, torch.stack(losses) if losses else vector.new_zeros(0))


def _step(
    loss_fn: LossFunction,
    batch: Any,
    rule: Rule,
    mask: Tensor | None,
    differentiable: bool,
    vector: Tensor,
    state: Any,
    marker: InnerStep,
) -> tuple[Tensor, Any, Tensor]:
    loss, grad = loss_and_gradient(loss_fn, vector, batch, differentiable=differentiable, step=marker)
    moved, state = rule.step(vector, grad if mask is None else torch.where(mask, grad, 0), state)
    if moved.shape != vector.shape or moved.dtype != vector.dtype:
        raise ValueError(
            f"rule turned the vector, {describe(vector)}, into {describe(moved)}. Give each tensor "
            "hyperparameter the vector's dtype, and a shape that broadcasts to the vector's."
        )
    return moved if mask is None else torch.where(mask, moved, vector), state, loss


def _rule_at(rule: Rule | Sequence[Rule], index: int) -> Rule:
    if not isinstance(rule, list | tuple) or _is_rule(rule):
        return rule  # type: ignore[return-value]
    if index >= len(rule):
        raise ValueError(f"there are more batches than the {len(rule)} rules. Give one rule, or one per batch.")
    return rule[index]


def _is_rule(rule: object) -> bool:
    return hasattr(rule, "init") and hasattr(rule, "step")


def _check_options(vector: Tensor, batches: Any, rule: Any, mask: Tensor | None, mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}.{did_you_mean(str(mode), _MODES)}")
    if mode == "recompute" and transformed() and torch.is_grad_enabled():
        raise RuntimeError(
            "mode='recompute' needs plain autograd, and cannot run under vmap or torch.func. "
            "Use mode='full' there, or loop over the tasks."
        )
    if batches is None or isinstance(batches, int | dict):
        raise TypeError(f"batches must hold one batch per step, got {describe(batches)}. Write [batch] * steps.")
    if not _is_rule(rule):
        for each in rule if isinstance(rule, list | tuple) else [rule]:
            if not _is_rule(each):
                raise TypeError(f"rule must be a rule such as fp.sgd(0.1), or a list of them, got {describe(each)}.")
        if isinstance(batches, list | tuple) and batches:
            _rule_at(rule, len(batches) - 1)
    if mask is not None:
        check_mask(mask, vector.numel(), "mask")
