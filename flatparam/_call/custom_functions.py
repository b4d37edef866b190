"""Guards around the ``backward`` of a user's custom Function, which can drop terms of a derivative silently."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from .._ops.handlers import refuse_backward
from .._torch.autograd import (
    has_graph,
    in_plain_backward,
    is_declared_once_differentiable,
    is_once_differentiable,
    next_node_number,
    tensors_kept_by,
)
from .._torch.modes import mode_on_top
from .._torch.transforms import compiling_or_transformed, is_legacy_batched, under_transform
from .._torch.trees import tensors_in
from .._torch.types import Args, Context, PyTree, TorchFunction
from .lost_graphs import BackwardTracker, ForwardTracker
from .step_context import StepContext

_NO_GRAPH = (
    "{}.backward gives gradients that have no graph, so the second derivative would lack their terms. Write it in "
    "differentiable operations, with create_graph=True in any autograd.grad and without once_differentiable. For an "
    "ODE, use odeint and not odeint_adjoint."
)
_DETACHED = (
    "{0}.backward uses a tensor that depends on the inputs but has no graph, so the second derivative would lack its "
    "terms. That is one which {0}.forward computed and kept, as a fused loss does, or one that went through detach, "
    "no_grad or NumPy. Compute it in backward from the saved inputs, or use the unfused operation."
)
_UNKNOWN = (
    "{0}.forward kept a tensor that has no graph. If that depends on the inputs, as in a fused loss, the second "
    "derivative would lack its terms."
)


def guard_transformed(node: Context, function: type[Function], backward: TorchFunction) -> TorchFunction:
    """``GuardedBackward`` for a step under ``torch.func``, where ``forward`` cannot be followed, nor values be read."""

    def guarded(*grad_outputs: Tensor | None) -> PyTree:
        if is_declared_once_differentiable(function):
            raise RuntimeError(_NO_GRAPH.format(function.__name__))
        if not under_transform():  # this is the outer pass
            return backward(*grad_outputs)
        tracker = BackwardTracker(node, grad_outputs, has_exported=False)
        with mode_on_top(tracker):
            grad_inputs = backward(*grad_outputs)
        gradients = tensors_in(grad_inputs)
        if any(map(tracker.lacks_terms, gradients)):
            raise RuntimeError(_DETACHED.format(function.__name__))
        if _may_have_kept_a_gradient(node, gradients):
            way_out = "Under vmap and torch.func, that cannot be told. Keep a mask as bool, or loop over the tasks."
            raise RuntimeError(f"{_UNKNOWN.format(function.__name__)} {way_out}")
        return grad_inputs

    return guarded


class GuardedBackward:
    """Runs ``backward`` for ``node``, and checks it where the pass is more than a plain ``loss.backward()``.

    ``get_weights`` returns the weights of the calls in which the Function was applied. ``forward_tracker`` has
    followed its ``forward``, and is None outside ``higher_order()``.
    """

    def __init__(
        self,
        node: Context,
        backward: TorchFunction,
        get_weights: Callable[[], list[Tensor]],
        step_context: StepContext | None,
        forward_tracker: ForwardTracker | None,
    ) -> None:
        self._node = weakref.proxy(node)  # the node holds this object
        self._function = node._forward_cls
        self._backward = backward
        self._get_weights = get_weights
        self._step_context = step_context
        self._forward_tracker = forward_tracker

    def __call__(self, *grad_outputs: Tensor | None) -> PyTree:
        if in_plain_backward() or compiling_or_transformed():
            return self._run(grad_outputs)
        if not torch.is_grad_enabled():  # create_graph=False
            return self._run_without_nested_backward(grad_outputs)

        has_exported = self._forward_tracker is not None and self._forward_tracker.has_exported(self._node)
        # A Function with boxed_grads_call gets its gradients in one list, which it may empty.
        incoming = [*grad_outputs[0]] if grad_outputs and isinstance(grad_outputs[0], list) else grad_outputs
        tracker = BackwardTracker(self._node, incoming, has_exported)
        differentiable_outputs = [grad for grad in tensors_in(incoming) if grad.requires_grad]
        first_number = next_node_number()
        with mode_on_top(tracker):
            grad_inputs = self._run_without_nested_backward(grad_outputs)

        gradients = tensors_in(grad_inputs)
        # Otherwise a gradient without a graph may be just right: that of a linear function is a constant.
        made_nodes = next_node_number() != first_number
        needs_graph = differentiable_outputs or made_nodes or is_declared_once_differentiable(self._function)
        if needs_graph and _have_no_graph(gradients):
            message, wrong = _NO_GRAPH, gradients
        elif self._forward_tracker is None and _may_have_kept_a_gradient(self._node, gradients):
            message, wrong = f"{_UNKNOWN} Put the forward pass inside fp.higher_order(), which finds out.", gradients
        else:
            message, wrong = _DETACHED, list(filter(tracker.lacks_terms, gradients))
        if not wrong:
            return grad_inputs
        return self._refusing_backward(grad_inputs, wrong, message, differentiable_outputs)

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

    def _refusing_backward(
        self, grad_inputs: PyTree, wrong: Sequence[Tensor], message: str, differentiable_outputs: list[Tensor]
    ) -> PyTree:
        """Return ``grad_inputs``. The ``wrong`` ones raise if differentiated by anything that they may depend on."""
        message = message.format(self._function.__name__)
        sources = [*differentiable_outputs, *self._get_weights(), *filter(has_graph, tensors_kept_by(self._node))]
        if self._step_context is not None and self._step_context.vector is not None:
            sources.append(self._step_context.vector)
        if not sources:  # there is no tensor to tie the error to
            raise RuntimeError(message)

        def refusing(grad: Any) -> Tensor | None:
            return refuse_backward(grad, message, *sources) if any(grad is each for each in wrong) else grad

        return tuple(map(refusing, grad_inputs)) if isinstance(grad_inputs, tuple) else refusing(grad_inputs)


def _have_no_graph(gradients: Sequence[Tensor]) -> bool:
    if any(grad.requires_grad and not is_once_differentiable(grad) for grad in gradients):
        return False
    return any(is_legacy_batched(grad) or grad.any() for grad in gradients)  # zeros stop the gradient on purpose


def _may_have_kept_a_gradient(node: Context, gradients: Sequence[Tensor]) -> bool:
    """Whether ``forward`` kept a floating-point tensor without a graph that could be a factor of a gradient."""
    shapes = {grad.shape for grad in gradients}
    return any(t.is_floating_point() and not has_graph(t) and t.shape in shapes for t in tensors_kept_by(node))
