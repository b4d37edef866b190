"""Solve ``A x = b`` for a positive definite ``A`` that is known only through products.

Each row of ``targets`` is one ``b``, of norm 1. The rows share the products, and each stops when it has converged.

``implicit``: differentiate a minimiser without the steps that found it.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from numbers import Real
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._errors import describe, warn
from .._ops.handlers import refuse_backward
from .._ranks import GroupLike, RankGroup, all_reduce
from .._torch.settings import RandomState
from .._torch.transforms import in_forward_mode, is_legacy_batched, map_batched_gradient, under_transform
from .._torch.types import Context, Gradients, PyTree
from .batches import check_batches
from .gradient import LossFunction, Objective, check_loss_and_vector, loss_and_gradient
from .sharded import check_same_tensor
from .unroll import unroll

Product = Callable[[Tensor], Tensor]  # of ``A`` with each row

# While the Neumann series converges, no term has a larger norm than the first, which has norm 1.
_DIVERGED = 1.001


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).sum(1, keepdim=True).real


def conjugate_gradient(product: Product, targets: Tensor, tolerance: float, max_steps: int) -> tuple[Tensor, float]:
    """Return the solutions, and the largest norm of a residual."""
    solution = torch.zeros_like(targets)
    residual = direction = targets
    squared = _dot(residual, residual)
    is_active = torch.ones_like(squared, dtype=torch.bool)
    for _ in range(max_steps):
        image = product(direction)
        curvature = _dot(direction, image)
        if not curvature.isfinite().all():
            raise RuntimeError("a Hessian-vector product is not finite. Check the loss at vector for NaN or overflow.")
        if not ((curvature > 0) | ~is_active).all():
            lowest = (curvature / _dot(direction, direction))[is_active].min()
            raise RuntimeError(
                f"the loss has curvature {float(lowest):.3g} in some direction, so vector is not a strict minimiser. "
                "Minimise further, add a proximal term to loss_fn, or raise damping."
            )
        step_size = torch.where(is_active, squared / curvature, 0)
        solution = solution + step_size * direction
        residual = residual - step_size * image
        previous = squared
        squared = _dot(residual, residual)
        is_active = ~(squared.sqrt() <= tolerance)
        if not is_active.any():
            break
        direction = torch.where(is_active, residual + squared / previous * direction, 0)
    return solution, float(squared.sqrt().max())


def neumann(product: Product, targets: Tensor, tolerance: float, max_steps: int, lr: float) -> tuple[Tensor, float]:
    """Return the same from the series ``lr * sum((I - lr * A)**k) b``."""
    solution = torch.zeros_like(targets)
    residual = targets
    largest = 1.0
    for _ in range(max_steps):
        solution = solution + lr * residual
        residual = residual - lr * product(residual)
        largest = float(residual.norm(dim=1).max())
        if not tolerance < largest < _DIVERGED:
            break
    if not largest < _DIVERGED:
        raise RuntimeError(
            f"the Neumann series diverges with lr={lr}. It needs a strict minimiser, and lr below 2 over the "
            "Hessian's largest eigenvalue. Lower lr, raise damping, or use solver='cg'."
        )
    return solution, largest


def implicit(
    loss_fn: LossFunction,
    vector: Tensor,
    batch: PyTree = None,
    *,
    batches: Iterable[PyTree] | None = None,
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
    products and sends ``-u`` through the inner gradient. It is exact only if ``vector`` is an exact minimiser.
    With ``autograd.grad(..., is_grads_batched=True)``, one solve serves several queries.

    Args:
        batches: In place of ``batch``. The loss is the mean of their losses. One's activations are held at a time.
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
    options = _SolverOptions(solver, damping, tolerance, max_steps, lr)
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
    minimiser = vector.detach().clone().requires_grad_()
    ranks = None if group is None else RankGroup(group, vector.device)
    if batches is not None:
        check_batches(batches)
        batches = list(batches)  # a DataLoader draws random numbers
    random_state = RandomState(vector.device)
    with nullcontext() if ranks is None else ranks.sharing_errors():
        if batches is None:
            grad = loss_and_gradient(Objective(loss_fn, differentiable=True), minimiser, batch, None, None).grad
        else:
            grad = _mean_gradient(loss_fn, minimiser, batches)
    if random_state.has_advanced():
        warn(
            "loss_fn draws random numbers, as dropout does. The gradient is wrong unless vector minimises the loss for "
            "this very draw. Call net.eval() first.",
            RuntimeWarning,
        )
    if ranks is not None:
        solver, damping, tolerance, max_steps, lr = options
        ranks.check_in_sync(f"has {solver=}, {damping=}, {tolerance=}, {max_steps=} and {lr=}")
        check_same_tensor(ranks, "vector", vector)
    return _Minimiser.apply(grad, minimiser, options, ranks)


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
    solver, damping, tolerance, max_steps, lr = options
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


def _solve(hessian_product: Product, targets: Tensor, options: _SolverOptions) -> Tensor:
    """Return ``x`` with ``(H + damping * I) x = target`` for each row of ``targets``."""
    norms = targets.norm(dim=1, keepdim=True)
    # The other rows pass through unchanged, so that a GradScaler sees an overflow.
    (rows,) = ((norms != 0) & norms.isfinite())[:, 0].nonzero(as_tuple=True)
    if not len(rows):
        return targets

    def product(directions: Tensor) -> Tensor:
        return hessian_product(directions) + options.damping * directions

    units = targets[rows] / norms[rows]
    if options.lr is None:
        solution, residual = conjugate_gradient(product, units, options.tolerance, options.max_steps)
    else:
        solution, residual = neumann(product, units, options.tolerance, options.max_steps, options.lr)
    if residual > options.tolerance:
        warn(
            f"implicit did not converge: the relative residual is {residual:.2g} after {options.max_steps} steps, "
            f"above tolerance={options.tolerance}, so the gradient is approximate. Raise max_steps or damping.",
            RuntimeWarning,
        )
    return targets.index_copy(0, rows, solution * norms[rows])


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

        def hessian_product(rows: Tensor) -> Tensor:
            if not grad.requires_grad:
                return torch.zeros_like(rows)
            is_batched = len(rows) > 1
            directions = rows.view(len(rows), *grad.shape) if is_batched else rows.view(grad.shape)
            (product,) = torch.autograd.grad(
                grad, minimiser, directions, retain_graph=True, allow_unused=True, is_grads_batched=is_batched
            )
            return torch.zeros_like(rows) if product is None else product.reshape(rows.shape)

        def mean(tensor: Tensor) -> Tensor:
            return tensor if ranks is None else all_reduce(ranks, tensor, "a vector of the solver") / ranks.count

        def solve(queries: Tensor) -> Tensor:
            # The ranks' incoming gradients add up, and each rank's loss counts for its share of the mean.
            targets = mean(queries).reshape(len(queries), -1)
            return -_solve(lambda rows: mean(hessian_product(rows)), targets, ctx.options).view(queries.shape)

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
