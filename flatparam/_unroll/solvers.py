"""Solve ``A x = b`` for a positive definite ``A`` that is known only through products.

Each row of ``targets`` is one ``b``, of norm 1. The rows share the products, and each stops when it has converged.
"""

from collections.abc import Callable

import torch
from torch import Tensor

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
