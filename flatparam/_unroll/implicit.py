"""``implicit``: differentiate a minimiser without the steps that found it.

At a minimiser the inner gradient ``g`` is zero, and it stays zero as the loss's other inputs move. So the minimiser
moves by ``-H⁻¹ dg``, where ``H`` is the Hessian. ``solvers.py`` applies that inverse.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from numbers import Real
from typing import Literal, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._call.step_context import DeferredChecks, StepContext
from .._errors import describe
from .._ops.handlers import refuse_backward
from .._ranks import GroupLike, RankGroup, all_reduce
from .._torch.settings import RandomState
from .._torch.transforms import in_forward_mode, is_legacy_batched, map_batched_gradient, under_transform
from .._torch.types import Context, Gradients, PyTree
from .batches import check_batches
from .gradient import LossFunction, Objective, check_loss_and_vector, loss_and_gradient
from .precision import refuse_half_vector
from .sharded import check_same_tensor
from .solvers import Product, Solution, conjugate_gradient, neumann
from .step import LossInputs
from .unroll import unroll

# How far the vector may be from the minimiser, relative to its norm. On ridge regression the gradient's error was 10 to
# 20 times that distance.
_LARGEST_DISTANCE = 3e-4
_OR_INEXACT = "For an approximate gradient, as in iMAML, pass exact=False."


def implicit(
    loss_fn: LossFunction,
    vector: Tensor,
    batch: PyTree = None,
    *,
    batches: Iterable[PyTree] | None = None,
    solver: Literal["cg", "neumann"] = "cg",
    damping: float = 0.0,
    tolerance: float | None = None,
    max_steps: int | None = None,
    lr: float | None = None,
    group: GroupLike = None,
    exact: bool = True,
) -> Tensor:
    """Return ``vector``, a minimiser of ``loss_fn(vector, batch)``, with the implicit-function gradient.

    The gradient goes to ``batch`` and to whatever ``loss_fn`` captures, and not into ``vector``'s own history.
    For an incoming gradient ``v``, the backward pass solves ``(H + damping * I) u = v`` with Hessian-vector
    products and sends ``-u`` through the inner gradient.
    With ``autograd.grad(..., is_grads_batched=True)``, one solve serves several queries.

    Args:
        batches: In place of ``batch``. The loss is the mean of their losses. One's activations are held at a time.
        solver: Conjugate gradient, or the Neumann series.
        damping: Added to the Hessian's diagonal. It steadies the solves, and biases their results on purpose.
        tolerance: The residual, relative to ``v``, at which to stop. The default is 1e-12, or 1e-5 if not ``exact``.
        max_steps: The most Hessian-vector products in one solve. The default is 1000, or 100 if not ``exact``.
        lr: The Neumann series' step size. Any at which gradient descent converges will do.
        group: A process group, or a mesh of one dimension. ``vector`` minimises the mean of its ranks' losses.
        exact: Raise if the loss is random, if the solver does not converge, or if ``vector`` is further from the
            minimiser than 0.03% of its norm, which takes one more solve. Pass False for iMAML, or for a truncated
            Neumann series.

    >>> target = torch.tensor([3.0], requires_grad=True)
    >>> def loss(w, target):
    ...     return (w - target).square().sum() + w.square().sum()
    >>> best = fp.implicit(loss, torch.tensor([1.5]), target)
    >>> torch.autograd.grad(best.sum(), target)
    (tensor([0.5000]),)
    """
    # With features of very different scales, a residual of 1e-5 has left a gradient 24% off.
    tolerance = (1e-12 if exact else 1e-5) if tolerance is None else tolerance
    max_steps = (1000 if exact else 100) if max_steps is None else max_steps
    options = _SolverOptions(solver, damping, tolerance, max_steps, lr, exact)
    if batches is not None and batch is not None:
        raise TypeError("implicit got both batch and batches. Give one of them.")
    if is_dynamo_compiling():  # the solver's loop depends on the data
        return torch.compiler.disable(_implicit)(loss_fn, vector, batch, batches, options, group)
    return _implicit(loss_fn, vector, batch, batches, options, group)


class _SolverOptions(NamedTuple):
    solver: str
    damping: float
    tolerance: float
    max_steps: int
    lr: float | None
    exact: bool


def _implicit(
    loss_fn: LossFunction,
    vector: Tensor,
    batch: PyTree,
    batches: Iterable[PyTree] | None,
    options: _SolverOptions,
    group: GroupLike,
) -> Tensor:
    check_loss_and_vector(loss_fn, vector)
    _check_options(options)
    if under_transform() or in_forward_mode():
        raise RuntimeError(
            "implicit needs plain autograd, and cannot run under vmap, torch.func or forward mode. Loop over the tasks."
        )
    if not torch.is_grad_enabled():
        return vector.detach().clone()
    refuse_half_vector(vector)
    minimiser = vector.detach().clone().requires_grad_()
    ranks = None if group is None else RankGroup(group, vector.device)
    if batches is not None:
        check_batches(batches)
        batches = list(batches)  # a DataLoader draws random numbers
    random_state = RandomState(vector.device)
    with nullcontext() if ranks is None else ranks.sharing_errors():
        grad = _gradient(loss_fn, minimiser, batch) if batches is None else _mean_gradient(loss_fn, minimiser, batches)
        if options.exact and random_state.has_advanced():
            raise RuntimeError(
                "loss_fn draws random numbers, as dropout does, so vector does not minimise it. Call net.eval() first, "
                f"or pass the noise in batch. {_OR_INEXACT}"
            )
        if ranks is not None:
            ranks.check_in_sync(f"has the solver options {tuple(options)}")
            check_same_tensor(ranks, "vector", vector)
        if options.exact:
            _check_minimiser(grad, minimiser, options, ranks)
    return _Minimiser.apply(grad, minimiser, options, ranks)


def _gradient(loss_fn: LossFunction, vector: Tensor, batch: PyTree) -> Tensor:
    step_context = StepContext(True, DeferredChecks())
    with step_context.checks.check_on_exit():
        return loss_and_gradient(Objective(loss_fn, differentiable=True), vector, LossInputs(batch), step_context).grad


@torch.no_grad()
def _check_minimiser(grad: Tensor, vector: Tensor, options: _SolverOptions, ranks: RankGroup | None) -> None:
    """Raise unless ``vector`` is near the minimiser. Newton's step, ``H⁻¹ g``, gives the distance."""
    mean_grad = _mean(ranks, grad).reshape(1, -1)
    product = partial(_hessian_product, grad, vector, ranks)
    noise = _curvature_noise(product, mean_grad)
    step = _solve(product, mean_grad, options._replace(lr=None), noise, stop_at=noise)
    distance, size = float(step.rows.norm()), float(vector.norm())
    limit = _LARGEST_DISTANCE * size + torch.finfo(vector.dtype).eps  # the minimiser may be 0
    # What the solver has left of the gradient must be negligible, or no more than the rounding errors of a gradient.
    is_solved = step.residual <= max(options.tolerance, 1e-5) or step.residual * float(mean_grad.norm()) <= noise * size
    if distance <= limit and not (is_solved or step.is_singular):
        _refuse_unconverged(step, options)
    if not (distance <= limit and is_solved):
        problem = (
            f"is {distance:.3g} away from one" if distance > limit else "has a slope in a direction without curvature"
        )
        raise RuntimeError(
            f"vector is not a minimiser of loss_fn: it has the norm {size:.3g}, and {problem}. Minimise further, in "
            f"float64 if that stalls, or differentiate the steps with fp.unroll. {_OR_INEXACT}"
        )


def _curvature_noise(product: Product, like: Tensor) -> float:
    """Return the size of the rounding errors in the Hessian's curvatures. ``like`` has rows for ``product``."""
    direction = torch.arange(1, like.shape[1] + 1, device=like.device).sin().to(like.dtype)[None]
    return 10 * torch.finfo(like.dtype).eps * float(product(direction).norm() / direction.norm())


def _check_solution(solution: Solution, targets: Tensor, noise: float, options: _SolverOptions) -> None:
    """Raise unless the solver has converged, apart from rounding errors in a direction without curvature."""
    if not solution.is_singular:
        if solution.residual > options.tolerance:
            _refuse_unconverged(solution, options)
        return
    is_noise = solution.residual <= max(options.tolerance, 100 * torch.finfo(targets.dtype).eps)
    if not is_noise or (solution.rows.norm(dim=1) * noise > 0.1 * targets.norm(dim=1)).any():
        raise RuntimeError(
            f"the outer loss depends on a direction in which loss_fn has no curvature that {targets.dtype} can tell, "
            "so vector is not a strict minimiser. Add a penalty or a proximal term, scale the features alike, or use "
            "float64."
        )


def _refuse_unconverged(solution: Solution, options: _SolverOptions) -> NoReturn:
    raise RuntimeError(
        f"implicit did not converge: the relative residual is {solution.residual:.2g} after {options.max_steps} steps, "
        f"above tolerance={options.tolerance}. Raise max_steps. {_OR_INEXACT}"
    )


class _ReturnsGradient:
    """A rule whose step ends at the gradient."""

    def init(self, vector: Tensor) -> PyTree:
        return ()

    def step(self, vector: Tensor, grad: Tensor, state: PyTree) -> tuple[Tensor, PyTree]:
        return grad.clone(), state


def _mean_gradient(loss_fn: LossFunction, vector: Tensor, batches: list[PyTree]) -> Tensor:
    """Return the gradient of the mean loss, as one recomputed step. Each pass through it runs the batches again."""
    if not batches:
        raise ValueError("batches is empty. Give at least one.")
    return unroll(loss_fn, vector, batches, _ReturnsGradient(), mode="recompute", accumulate=len(batches)).vector


def _check_options(options: _SolverOptions) -> None:
    solver, damping, tolerance, max_steps, lr, exact = options
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, got {describe(exact)}.")
    if solver not in ("cg", "neumann"):
        raise ValueError(f"solver must be 'cg' or 'neumann', got {solver!r}.")
    for name, value in {"damping": damping, "tolerance": tolerance, "lr": 1 if lr is None else lr}.items():
        if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
            raise TypeError(f"{name} must be a number, got {describe(value)}. Leave it out for the default.")
    if not hasattr(max_steps, "__index__"):
        raise TypeError(f"max_steps must be a whole number, got {describe(max_steps)}. Leave it out for the default.")
    if (solver == "neumann") != (lr is not None) or (lr is not None and not lr > 0):
        raise ValueError(f"solver='neumann' needs a positive lr, and 'cg' takes none; got {solver=} and {lr=}.")
    if not (damping >= 0 and tolerance >= 0 and max_steps >= 1):
        raise ValueError(
            f"damping and tolerance must be at least 0 and max_steps at least 1, got {damping}, {tolerance} "
            f"and {max_steps}."
        )


def _mean(ranks: RankGroup | None, tensor: Tensor) -> Tensor:
    return tensor if ranks is None else all_reduce(ranks, tensor, "a vector of the solver") / ranks.count


def _hessian_product(grad: Tensor, vector: Tensor, ranks: RankGroup | None, rows: Tensor) -> Tensor:
    """Return the Hessian of the ranks' mean loss times each of ``rows``. ``grad`` is this rank's, at ``vector``."""
    product = None
    if grad.requires_grad:
        is_batched = len(rows) > 1
        directions = rows.view(len(rows), *grad.shape) if is_batched else rows.view(grad.shape)
        (product,) = torch.autograd.grad(
            grad, vector, directions, retain_graph=True, allow_unused=True, is_grads_batched=is_batched
        )
    return _mean(ranks, torch.zeros_like(rows) if product is None else product.reshape(rows.shape))


def _solve(
    hessian_product: Product, targets: Tensor, options: _SolverOptions, noise: float, stop_at: float = 0
) -> Solution:
    """Solve ``(H + damping * I) x = target`` for each row of ``targets``. The residual is relative to the target."""
    norms = targets.norm(dim=1, keepdim=True)
    # The other rows pass through unchanged, so that a GradScaler sees an overflow.
    (rows,) = ((norms != 0) & norms.isfinite())[:, 0].nonzero(as_tuple=True)
    if not len(rows):
        return Solution(targets, 0.0, is_singular=False)

    def product(directions: Tensor) -> Tensor:
        return hessian_product(directions) + options.damping * directions

    units = targets[rows] / norms[rows]
    if options.lr is None:
        solution = conjugate_gradient(product, units, options.tolerance, options.max_steps, noise, stop_at)
    else:
        solution = neumann(product, units, options.tolerance, options.max_steps, options.lr)
    return solution._replace(rows=targets.index_copy(0, rows, solution.rows * norms[rows]))


class _Minimiser(torch.autograd.Function):
    """Returns ``minimiser`` as a function of ``grad``, the inner gradient there."""

    @staticmethod
    def forward(
        ctx: Context, grad: Tensor, minimiser: Tensor, options: _SolverOptions, ranks: RankGroup | None
    ) -> Tensor:
        ctx.save_for_backward(grad, minimiser)
        ctx.options = options
        ctx.ranks = ranks
        ctx.label = None if ranks is None else ranks.begin_collective("a minimiser", minimiser)
        return minimiser.clone()

    @staticmethod
    def backward(ctx: Context, grad_output: Tensor) -> Gradients:
        grad, minimiser = ctx.saved_tensors
        ranks: RankGroup | None = ctx.ranks
        options: _SolverOptions = ctx.options

        def solve(queries: Tensor) -> Tensor:
            # The ranks' incoming gradients add up, and each rank's loss counts for its share of the mean.
            targets = _mean(ranks, queries).reshape(len(queries), -1)
            product = partial(_hessian_product, grad, minimiser, ranks)
            noise = _curvature_noise(product, targets)
            solution = _solve(product, targets, options, noise)
            if options.exact:
                _check_solution(solution, targets, noise, options)
            return -solution.rows.view(queries.shape)

        if ranks is not None:
            ranks.begin_backward(ctx.label, grad_output)
        if under_transform():
            raise RuntimeError(
                "the backward pass of implicit cannot run under vmap. For several queries, pass is_grads_batched=True "
                "to torch.autograd.grad."
            )
        with torch.no_grad(), nullcontext() if ranks is None else ranks.sharing_errors():
            if is_legacy_batched(grad_output):
                solution = map_batched_gradient(solve, grad_output)
            else:
                solution = solve(grad_output[None])[0]
        if torch.is_grad_enabled():
            message = "implicit gives first derivatives only. For higher ones, differentiate fp.unroll."
            solution = refuse_backward(solution, message, grad, grad_output)
        return solution, None, None, None
