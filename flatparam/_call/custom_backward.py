"""Guards around the ``backward`` of a custom Function in the model, which may drop terms without a word."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._layers.refusal import refuse_backward
from .._torch.deferred import is_declared_once_differentiable
from .._torch.engine import accumulating, is_once_differentiable, next_node_number
from .._torch.transforms import is_batched_gradient, tensors_in, traced
from .._undo import UndoStack, run_with_undo

_NO_GRAPH = (
    "{}.backward gives gradients that have no graph, so the second derivative would lack their terms. Write it in "
    "differentiable operations, with create_graph=True in any autograd.grad and without once_differentiable. For an "
    "ODE, use odeint and not odeint_adjoint."
)


def refuse_once_differentiable(name: str, *upstream: Any) -> NoReturn:
    raise RuntimeError(_NO_GRAPH.format(name))


def checked_backward(backward: Callable[..., Any], function: Any, scope: Any, *upstream: Any) -> Any:
    """``backward(*upstream)``, for a custom ``function`` that was applied in ``scope``."""
    if accumulating() or traced():
        return backward(*upstream)
    name, sources = function.__name__, [source for call in scope.calls for source in call.sources()]

    def refuse_nested(_: Any) -> NoReturn:
        raise RuntimeError(
            f"{name}.backward calls .backward() on the weights, which reaches them only in a plain loss.backward(). "
            "Pass the weights to apply() and return their gradients, or use torch.utils.checkpoint with "
            "use_reentrant=False."
        )

    def run(undo: UndoStack) -> Any:
        for source in sources:
            if source.grad_fn is not None:
                undo.callback(source.grad_fn.register_prehook(refuse_nested).remove)
        return backward(*upstream)

    keeps_graph, first_node = torch.is_grad_enabled(), next_node_number()
    result = run_with_undo(run)
    attached = [t for t in tensors_in(upstream) if t.requires_grad]
    might_depend = attached or next_node_number() > first_node or is_declared_once_differentiable(function)
    if not (keeps_graph and might_depend and _cut_off(tensors_in(result))):
        return result
    message = _NO_GRAPH.format(name)

    start = [] if scope.step is None or scope.step.point is None else [scope.step.point]

    def guard(value: Any) -> Any:
        return refuse_backward(value, message, *attached, *sources, *start) if isinstance(value, Tensor) else value

    return tuple(map(guard, result)) if isinstance(result, tuple) else guard(result)


def _cut_off(gradients: Sequence[Tensor]) -> bool:
    if any(t.requires_grad and not is_once_differentiable(t) for t in gradients):
        return False
    return any(is_batched_gradient(t) or t.any() for t in gradients)  # zeros stop the gradient on purpose
