"""Guards around the ``backward`` of a user's custom Function, which can drop terms of a derivative silently."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NoReturn

import torch
from torch import Tensor

from .._errors import warn
from .._ops.handlers import refuse_backward
from .._torch.autograd import (
    in_plain_backward,
    is_declared_once_differentiable,
    is_once_differentiable,
    next_node_number,
    node_number,
    tensors_kept_by,
    walk,
)
from .._torch.transforms import compiling_or_transformed, is_legacy_batched
from .._torch.trees import tensors_in
from .._torch.types import Args, Context, PyTree, TorchFunction
from .step_context import StepContext

_NO_GRAPH = (
    "{}.backward gives gradients that have no graph, so the second derivative would lack their terms. Write it in "
    "differentiable operations, with create_graph=True in any autograd.grad and without once_differentiable. For an "
    "ODE, use odeint and not odeint_adjoint."
)


def refuse_once_differentiable(name: str, *grad_outputs: Tensor | None) -> NoReturn:
    raise RuntimeError(_NO_GRAPH.format(name))


class GuardedBackward:
    """Runs ``backward`` for ``node``, and checks it where the pass is more than a plain ``loss.backward()``.

    ``get_weights`` returns the weights of the calls in which the Function was applied.
    """

    def __init__(
        self,
        node: Context,
        backward: TorchFunction,
        get_weights: Callable[[], list[Tensor]],
        step_context: StepContext | None,
    ) -> None:
        self._node = weakref.proxy(node)  # the node holds this object
        self._function = node._forward_cls
        self._backward = backward
        self._get_weights = get_weights
        self._step_context = step_context

    def __call__(self, *grad_outputs: Tensor | None) -> PyTree:
        if in_plain_backward() or compiling_or_transformed():
            return self._run(grad_outputs)
        differentiable_outputs = [grad for grad in tensors_in(grad_outputs) if grad.requires_grad]
        first_number = next_node_number()
        grad_inputs = self._run_without_nested_backward(grad_outputs)
        if not torch.is_grad_enabled():  # create_graph=False
            return grad_inputs

        gradients = tensors_in(grad_inputs)
        new_numbers = range(first_number, next_node_number())
        # Otherwise a gradient without a graph may be just right: that of a linear function is a constant.
        needs_graph = differentiable_outputs or new_numbers or is_declared_once_differentiable(self._function)
        if needs_graph and _have_no_graph(gradients):
            return self._refusing_backward(grad_inputs, differentiable_outputs)
        if _have_no_graph(gradients) and self._kept_with_graph() and any(map(_varies, gradients)):
            self._warn_of_no_graph()  # not an error, since a linear function may save what it does not need
        elif not _depend_on_others(gradients, new_numbers, differentiable_outputs):
            self._warn_if_made_in_forward(gradients)
        return grad_inputs

    def _run(self, grad_outputs: Args) -> PyTree:
        try:
            return self._backward(*grad_outputs)
        except Exception as error:
            name = self._function.__name__
            if "differentiated Tensors does not require grad" in str(error):
                raise RuntimeError(
                    f"{name}.backward asks for the gradient of a tensor that has none, such as a weight that a split "
                    "has frozen. Give autograd.grad only those that require grad. If it is a hand-written checkpoint, "
                    "use torch.utils.checkpoint with use_reentrant=False, or train with net.mask_grad."
                ) from error
            error.add_note(f"This was raised in {name}.backward.")
            raise

    def _run_without_nested_backward(self, grad_outputs: Args) -> PyTree:
        """A ``.backward()`` in there would add to ``.grad``, where the pass around it never looks."""

        def refuse(_: object) -> NoReturn:
            raise RuntimeError(
                f"{self._function.__name__}.backward calls .backward() on the weights, which reaches them only in a "
                "plain loss.backward(). Pass the weights to apply() and return their gradients, or use "
                "torch.utils.checkpoint with use_reentrant=False."
            )

        with ExitStack() as hooks:
            for source in self._get_weights():
                if source.grad_fn is not None:
                    hooks.enter_context(source.grad_fn.register_prehook(refuse))
            return self._run(grad_outputs)

    def _refusing_backward(self, grad_inputs: PyTree, differentiable_outputs: list[Tensor]) -> PyTree:
        """Return ``grad_inputs``, made to raise if they are differentiated by anything that they may depend on."""
        sources = [*differentiable_outputs, *self._get_weights(), *self._kept_with_graph()]
        if self._step_context is not None and self._step_context.vector is not None:
            sources.append(self._step_context.vector)
        if not sources:  # there is no tensor to tie the error to
            self._warn_of_no_graph()
        message = _NO_GRAPH.format(self._function.__name__)

        def refusing(grad: Tensor | None) -> Tensor | None:
            return refuse_backward(grad, message, *sources) if isinstance(grad, Tensor) else grad

        return tuple(map(refusing, grad_inputs)) if isinstance(grad_inputs, tuple) else refusing(grad_inputs)

    def _kept_with_graph(self) -> list[Tensor]:
        return [kept for kept in tensors_kept_by(self._node) if kept.requires_grad]

    def _warn_of_no_graph(self) -> None:
        name = self._function.__name__
        message = f"unless {name} is linear, a meta-gradient through it is wrong: {_NO_GRAPH.format(name)}"
        warn(message, RuntimeWarning)

    def _warn_if_made_in_forward(self, gradients: Sequence[Tensor]) -> None:
        """Warn of a Function that computes its gradient in ``forward`` and keeps it, as fused losses do.

        What it keeps has no history, so it looks just like a constant, which would be right. Hence only a warning.
        """
        shapes = {grad.shape for grad in gradients}
        for kept in tensors_kept_by(self._node):
            if kept.is_floating_point() and not kept.requires_grad and kept.shape in shapes and _varies(kept):
                name = self._function.__name__
                warn(
                    f"{name}.backward makes its gradient from a tensor that {name}.forward kept, which has no graph. "
                    "If that tensor depends on the input, as in a fused loss, the second derivative lacks its terms. "
                    "Use the unfused operation, or compute that tensor in backward from the saved inputs.",
                    RuntimeWarning,
                )
                return


def _have_no_graph(gradients: Sequence[Tensor]) -> bool:
    if any(grad.requires_grad and not is_once_differentiable(grad) for grad in gradients):
        return False
    return any(is_legacy_batched(grad) or grad.any() for grad in gradients)  # zeros stop the gradient on purpose


def _depend_on_others(gradients: Sequence[Tensor], new_numbers: range, grad_outputs: Sequence[Tensor]) -> bool:
    """Whether the nodes that ``backward`` made lead to any tensor other than the ``grad_outputs``."""
    roots = [
        grad.grad_fn for grad in gradients if grad.grad_fn is not None and node_number(grad.grad_fn) in new_numbers
    ]
    # Another thread may have made these, with numbers that happen to be among the new ones.
    grad_output_nodes = {torch.autograd.graph.get_gradient_edge(tensor).node for tensor in grad_outputs}
    exits = walk(roots, lambda edge: node_number(edge[0]) in new_numbers and edge[0] not in grad_output_nodes).exits
    return not {node for node, _ in exits} <= grad_output_nodes


def _varies(tensor: Tensor) -> bool:
    """Whether ``tensor`` may have a derivative. A mask, which has many entries but only two values, has none."""
    if is_legacy_batched(tensor):  # its values cannot be read
        return False
    values = tensor.real
    return values.numel() <= 2 or not bool(((values == values.min()) | (values == values.max())).all())
