"""Solve ``A x = b`` for a positive definite ``A`` that is known only through products.

Each row of ``targets`` is one ``b``, of norm 1. The rows share the products, and each stops when it has converged.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]  # of ``A`` with each row

# While the Neumann series converges, no term has a larger norm than the first, which has norm 1.
_DIVERGED = 1.001


class Solution(NamedTuple):
    rows: Tensor
    residual: float  # the largest norm of one
    is_singular: bool  # whether the solver has met a curvature that rounding errors could have made


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).sum(1, keepdim=True).real


def conjugate_gradient(
    product: Product, targets: Tensor, tolerance: float, max_steps: int, noise: float, stop_at: float
) -> Solution:
    """Solve by conjugate gradient.

    ``A`` may be singular, as softmax's biases make it. Rounding errors in its null space then make the method diverge
    in the end. So a row that has met such a direction gives its iterate with the smallest residual.

    Args:
        noise: How far below zero rounding errors can take a curvature.
        stop_at: A row stops at a direction that has at most this curvature.
    """
    solution = best = torch.zeros_like(targets)
    residual = direction = targets
    squared = least = _dot(residual, residual)
    is_active = torch.ones_like(squared, dtype=torch.bool)
    is_singular = ~is_active
    for _ in range(max_steps):
        image = product(direction)
        along = _dot(direction, image)
        if not along.isfinite().all():
            raise RuntimeError("a Hessian-vector product is not finite. Check the loss at vector for NaN or overflow.")
        curvature = torch.where(is_active, along / _dot(direction, direction), torch.inf)
        if curvature.min() < -noise:
            raise RuntimeError(
                f"the loss has curvature {float(curvature.min()):.3g} in some direction, so vector is not a strict "
                "minimiser. Minimise further, add a proximal term to loss_fn, or raise damping."
            )
        is_singular = is_singular | (curvature <= noise)
        is_active = is_active & (curvature > stop_at)
        step_size = torch.where(is_active, squared / along, 0)
        solution = solution + step_size * direction
        residual = residual - step_size * image
        previous = squared
        squared = _dot(residual, residual)
        best, least = torch.where(squared < least, solution, best), torch.minimum(squared, least)
        is_active = is_active & ~(squared.sqrt() <= tolerance)
        if not is_active.any():
            break
        direction = torch.where(is_active, residual + squared / previous * direction, 0)
    residuals = torch.where(is_singular, least, squared).sqrt()
    return Solution(torch.where(is_singular, best, solution), float(residuals.max()), bool(is_singular.any()))


def neumann(product: Product, targets: Tensor, tolerance: float, max_steps: int, lr: float) -> Solution:
    """Solve by the series ``lr * sum((I - lr * A)**k) b``."""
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
    return Solution(solution, largest, is_singular=False)
