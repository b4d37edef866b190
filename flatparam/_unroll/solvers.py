"""Solve ``A x = b`` for a positive definite ``A`` that is known only through products."""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]

# While the Neumann series converges, no term has a larger norm than the first, which has norm 1.
_DIVERGED = 1.001


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.conj() * b).sum().real


def conjugate_gradient(product: Product, target: Tensor, tolerance: float, max_steps: int) -> tuple[Tensor, float]:
    """Return the solution for a ``target`` of norm 1, and the norm of its residual."""
    solution = torch.zeros_like(target)
    residual = direction = target
    squared = _dot(residual, residual)
    for _ in range(max_steps):
        image = product(direction)
        curvature = _dot(direction, image)
        if not curvature > 0:
            raise RuntimeError(
                f"the loss has curvature {float(curvature / _dot(direction, direction)):.3g} in some direction, so "
                "vector is not a strict minimiser. Minimise further, add a proximal term to loss_fn, or raise damping."
            )
        solution = solution + squared / curvature * direction
        residual = residual - squared / curvature * image
        previous = squared
        squared = _dot(residual, residual)
        if squared.sqrt() <= tolerance:
            break
        direction = residual + squared / previous * direction
    return solution, float(squared.sqrt())


def neumann(product: Product, target: Tensor, tolerance: float, max_steps: int, lr: float) -> tuple[Tensor, float]:
    """Return the same from the series ``lr * sum((I - lr * A)**k) b``."""
    solution = torch.zeros_like(target)
    residual = target
    for _ in range(max_steps):
        solution = solution + lr * residual
        residual = residual - lr * product(residual)
        if not tolerance < residual.norm() < _DIVERGED:
            break
    if not residual.norm() < _DIVERGED:
        raise RuntimeError(
            f"the Neumann series diverges with lr={lr}. It needs a strict minimiser, and lr below 2 over the "
            "Hessian's largest eigenvalue. Lower lr, raise damping, or use solver='cg'."
        )
    return solution, float(residual.norm())
