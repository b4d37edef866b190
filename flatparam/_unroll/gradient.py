"""The gradient of an inner loss, by whichever means works where it is asked for."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._call import scope
from .._messages import describe
from .._torch.engine import has_hooks
from .._torch.graph import everything_above
from .._torch.transforms import in_forward_mode, tensors_in, traced, tree_map, tree_map_only
from .recompute.checkpoint import checkpointed

LossFunction = Callable[[Tensor, Any], Any]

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
    loss_fn: LossFunction,
    vector: Tensor,
    batch: Any,
    *,
    differentiable: bool,
    step: scope.StepContext | None,
    has_aux: bool = False,
) -> tuple[Tensor, Tensor, Any]:
    """The detached loss, its gradient with respect to ``loss_fn``'s first argument alone, and what else it returned."""
    outer, recording = scope.current(), torch.is_grad_enabled()

    def checked_loss(point: Tensor) -> tuple[Tensor, Any]:
        inside = scope.Scope(differentiable or outer.higher_order, step, outer.calls)
        loss, aux = _with_aux(scope.within(inside, loss_fn, point, batch), has_aux)
        if not loss.requires_grad:
            raise ValueError(_IGNORED)
        return loss.reshape(()) if loss.dim() else loss, aux

    grad: Tensor | None
    if traced() or (in_forward_mode() and (differentiable or has_aux)):
        grad, (loss, aux) = torch.func.grad_and_value(checked_loss, has_aux=True)(vector)
    else:  # torch.func refuses saved-tensor hooks, and so checkpoints
        keeps_graph = differentiable or (has_aux and recording)
        with torch.enable_grad():
            # A new node, so that loss_fn's own references to the same tensor count as constants.
            point = vector.view_as(vector) if keeps_graph and vector.requires_grad else vector.detach().requires_grad_()
            batch = _own_nodes(batch) if point.grad_fn is not None else batch
            if step is not None:
                step.point, step.forks, step.checkpoint = point, [], checkpointed if differentiable else None
                step.point_node = None if step.journal is None else get_gradient_edge(point).node
            with _as_a_constant(point):
                loss, aux = checked_loss(point)
            parts = [] if step is None else _touched_parts(loss, point, step)
            grads = torch.autograd.grad(loss, parts or point, None, keeps_graph, differentiable, allow_unused=True)
            found = [grad for grad in grads if grad is not None]
            grad = sum(found[1:], found[0]) if found else torch.zeros_like(point) if parts else None
        aux = aux if keeps_graph else tree_map_only(Tensor, Tensor.detach, aux)
    if step is not None:
        step.open, step.point = False, None
    if grad is None:
        raise ValueError(_IGNORED)
    return loss.detach(), grad if differentiable else grad.detach(), aux


def _touched_parts(loss: Tensor, point: Tensor, step: scope.StepContext) -> list[Tensor]:
    """The views of ``point`` that give the masked entries their gradient, unless ``loss`` has other uses of it."""
    forks, step.forks = step.forks, None
    if not forks or has_hooks(point) or point.retains_grad:
        return []
    own, known = get_gradient_edge(point).node, {view.grad_fn for fork in forks for view in fork}
    nodes = everything_above(loss.grad_fn, [own])
    if own in nodes or any(below is own for node in nodes - known for below, _ in node.next_functions):
        return []
    return [touched for touched, _ in forks if touched.grad_fn in nodes]


def _as_a_constant(point: Tensor) -> AbstractContextManager[Any]:
    """A gradient that the loss takes itself, as for a penalty, must not go on through the earlier steps."""
    return nullcontext() if point.grad_fn is None else point.grad_fn.register_prehook(lambda _: (None,))


def _own_nodes(batch: Any) -> Any:
    """So that such a gradient with respect to the batch need not even walk through them."""
    if not any(tensor.requires_grad for tensor in tensors_in(batch)):
        return batch
    return tree_map_only(Tensor, lambda tensor: tensor.view_as(tensor) if tensor.requires_grad else tensor, batch)


def _with_aux(returned: Any, has_aux: bool) -> tuple[Tensor, Any]:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if has_aux and not is_pair:
        raise ValueError(f"with has_aux=True, loss_fn must return (loss, aux), got {describe(returned)}.")
    loss, aux = returned if has_aux else (returned, ())
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        fix = (
            "To return more than the loss, give unroll has_aux=True."
            if is_pair and not has_aux
            else "Reduce it with .mean()."
        )
        raise ValueError(f"loss_fn must return a scalar tensor, got {describe(loss)}. {fix}")
    return loss, tree_map(_as_tensor, aux)


def _as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, int | float):
        raise TypeError(f"aux must hold tensors or numbers, in tuples, lists and dicts, got {describe(value)}.")
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
