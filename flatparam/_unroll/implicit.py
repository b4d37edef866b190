"""Differentiate a minimiser without the steps that found it."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._layers.refusal import refuse_backward
from .._torch.transforms import in_forward_mode, transformed
from .distributed.checks import check_same
from .distributed.shard import summed
from .distributed.sync import GroupLike, RankGroup
from .gradient import LossFunction, check_problem, loss_and_gradient
from .solvers import Product, conjugate_gradient, neumann


def implicit(
    loss_fn: LossFunction,
    vector: Tensor,
    batch: Any,
    *,
    solver: Literal["cg", "neumann"] = "cg",
    damping: float = 0.0,
    tolerance: float = 1e-5,
    max_steps: int = 100,
    lr: float | None = None,
    group: GroupLike = None,
) -> Tensor:
    """Return ``vector``, a minimiser of ``loss_fn(vector, batch)``, with the implicit-function gradient.

    The gradient goes to ``batch`` and to whatever ``loss_fn`` captures, and not into ``vector``'s own history.
    For an incoming gradient ``v``, the backward pass solves ``(H + damping * I) u = v`` with Hessian-vector
    products and sends ``-u`` through the inner gradient. It is as exact as ``vector`` is a minimiser.

    Args:
        solver: Conjugate gradient, or the Neumann series.
        damping: Added to the Hessian's diagonal. It steadies the solve and biases the gradient.
        tolerance: The residual, relative to ``v``, at which to stop.
        max_steps: The most Hessian-vector products. Stopping there gives a ``RuntimeWarning``.
        lr: The Neumann series' step size. Any at which gradient descent converges will do.
        group: A process group, or a mesh of one dimension. ``vector`` minimises the mean of its ranks' losses.

    >>> target = torch.tensor([3.0], requires_grad=True)
    >>> def loss(w, target):
    ...     return (w - target).square().sum() + w.square().sum()
    >>> best = fp.implicit(loss, torch.tensor([1.5]), target)
    >>> torch.autograd.grad(best.sum(), target)
    (tensor([0.5000]),)
    """
    if is_dynamo_compiling():  # the solver's loop depends on the data
        options = {"solver": solver, "damping": damping, "tolerance": tolerance, "max_steps": max_steps, "lr": lr}
        return torch.compiler.disable(implicit)(loss_fn, vector, batch, group=group, **options)
    check_problem(loss_fn, vector)
    if solver not in ("cg", "neumann"):
        raise ValueError(f"solver must be 'cg' or 'neumann', got {solver!r}.")
    if (solver == "neumann") != (lr is not None and lr > 0):
        raise ValueError(f"solver='neumann' needs a positive lr, and 'cg' takes none; got {solver=} and {lr=}.")
    if damping < 0 or tolerance < 0 or max_steps < 1:
        raise ValueError(
            f"damping and tolerance must be at least 0 and max_steps at least 1, got {damping}, {tolerance} "
            f"and {max_steps}."
        )
    if transformed() or in_forward_mode():
        raise RuntimeError(
            "implicit needs plain autograd, and cannot run under vmap, torch.func or forward mode. Loop over the tasks."
        )
    if not torch.is_grad_enabled():
        return vector.detach().clone()
    point = vector.detach().clone().requires_grad_()
    ranks = None if group is None else RankGroup(group, vector.device)
    with ranks.together() if ranks else nullcontext():
        _, grad, _ = loss_and_gradient(loss_fn, point, batch, differentiable=True, step=None)
    if ranks is not None:
        ranks.check_in_sync(f"has {solver=}, {damping=}, {tolerance=}, {max_steps=} and {lr=}")
        check_same(ranks, "vector", vector)
    method = conjugate_gradient if lr is None else partial(neumann, lr=lr)
    return _Minimiser.apply(grad, point, partial(_solve, method, damping, tolerance, max_steps), ranks)


def _solve(
    method: Callable[..., tuple[Tensor, float]],
    damping: float,
    tolerance: float,
    max_steps: int,
    hessian: Product,
    target: Tensor,
) -> Tensor:
    length = target.norm()
    if length == 0 or not length.isfinite():  # an overflow is for a gradient scaler to find
        return target
    solution, residual = method(lambda v: hessian(v) + damping * v, target / length, tolerance, max_steps)
    if residual > tolerance:
        warnings.warn(
            f"implicit did not converge: the relative residual is {residual:.2g} after {max_steps} steps, above "
            f"tolerance={tolerance}, so the gradient is approximate. Raise max_steps or damping.",
            RuntimeWarning,
            stacklevel=1,
        )
    return solution * length


class _Minimiser(torch.autograd.Function):
    """``point``, as a function of the inner gradient there."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, point: Tensor, solve: Callable[..., Tensor], ranks: RankGroup | None) -> Tensor:
        ctx.save_for_backward(grad, point)
        ctx.solve, ctx.ranks = solve, ranks
        ctx.event = ranks and ranks.announce("a minimiser", point)
        return point.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        (grad, point), ranks = ctx.saved_tensors, ctx.ranks

        def hessian(direction: Tensor) -> Tensor:
            if not grad.requires_grad:
                return torch.zeros_like(direction)
            return torch.autograd.grad(grad, point, direction, retain_graph=True, materialize_grads=True)[0]

        def mean(tensor: Tensor) -> Tensor:
            return tensor if ranks is None else summed(ranks, tensor, "a vector of the solver") / ranks.count

        if ranks is not None:
            ranks.announce_backward(ctx.event, incoming)
        # The ranks' incoming gradients add up, and each rank's loss counts for its share of the mean.
        with torch.no_grad(), ranks.together() if ranks else nullcontext():
            solution = -ctx.solve(lambda direction: mean(hessian(direction)), mean(incoming))
        if torch.is_grad_enabled():
            message = "implicit gives first derivatives only. For higher ones, differentiate fp.unroll."
            solution = refuse_backward(solution, message, grad, incoming)
        return solution, None, None, None
