"""The gradient of an inner loss, by whichever means works where it is asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._call import scope
from .._messages import describe
from .._torch.transforms import traced

LossFunction = Callable[[Tensor, Any], Tensor]

_IGNORED = (
    "loss_fn's result does not depend on the vector that it is given. Compute it with "
    "fp.call(net, vector, ...), not net(...), and do not detach it."
)


def check_problem(loss_fn: object, vector: object) -> None:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (vector, batch), got {describe(loss_fn)}.")
    if not isinstance(vector, Tensor) or not (vector.is_floating_point() or vector.is_complex()):
        raise TypeError(f"vector must be a floating-point tensor, such as net.flat_param, got {describe(vector)}.")


def loss_and_gradient(
    loss_fn: LossFunction, vector: Tensor, batch: Any, *, differentiable: bool, step: scope.InnerStep | None
) -> tuple[Tensor, Tensor]:
    """The detached loss, and its gradient with respect to ``loss_fn``'s first argument alone."""
    outer = scope.current()

    def checked_loss(point: Tensor) -> Tensor:
        loss = scope.within(scope.Scope(differentiable or outer.higher_order, step, outer.calls), loss_fn, point, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError(f"loss_fn must return a scalar tensor, got {describe(loss)}. Reduce it with .mean().")
        if not loss.requires_grad:
            raise ValueError(_IGNORED)
        return loss.reshape(()) if loss.dim() else loss

    grad: Tensor | None
    if traced():
        grad, loss = torch.func.grad_and_value(checked_loss)(vector)
    else:  # torch.func refuses saved-tensor hooks, and so checkpoints
        with torch.enable_grad():
            # A new node, so that loss_fn's own references to the same tensor count as constants.
            point = (
                vector.view_as(vector) if differentiable and vector.requires_grad else vector.detach().requires_grad_()
            )
            loss = checked_loss(point)
            (grad,) = torch.autograd.grad(loss, point, create_graph=differentiable, allow_unused=True)
    if step is not None:
        step.open = False
    if grad is None:
        raise ValueError(_IGNORED)
    return loss.detach(), grad if differentiable else grad.detach()
