"""A traced microstep, compiled for the forward pass and for the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .._call.step_context import DeferredChecks
from .._torch.compiler import compile_with_inductor, example_of, trace_operators
from .._torch.settings import RandomState, deterministic_kernels
from .._torch.transforms import backward_is_transformed
from .._torch.types import Context, Gradients

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.02


def loss_and_norm(loss: Tensor, grad: Tensor) -> Tensor:
    """The fingerprint of a compiled microstep. Each graph must have it among its outputs."""
    norm = torch.linalg.vector_norm(grad.detach(), dtype=torch.promote_types(grad.dtype, torch.float32))
    return torch.stack([loss.to(norm), norm])


class Graph:
    """The outputs of ``module`` depend on its arguments and on torch's generators alone.

    The compiler's guards ensure that later arguments have the shapes, strides and ``requires_grad`` of these.
    """

    def __init__(self, module: GraphModule, arguments: Sequence[Tensor], device: torch.device) -> None:
        self.device = device
        self.code = module.code
        # Unlike a node's needs_input_grad, this is False for a sliced weight, which the graph takes for a constant.
        self.gets_gradient = [argument.requires_grad for argument in arguments]
        output_nodes = cast(Sequence[Node], module.graph.output_node().args[0])
        self.fingerprint_position = [node.target for node in output_nodes].index(loss_and_norm)
        self._fake_outputs = [example_of(node) for node in output_nodes]
        self.is_differentiable = [output.requires_grad for output in self._fake_outputs]
        values = [value for node in module.graph.nodes if isinstance(value := example_of(node), Tensor)]
        self.has_half_precision = any(value.is_floating_point() and value.element_size() <= 2 for value in values)

        # Both are traced now, while autocast and the other settings are those of the forward pass.
        traced = trace_operators(module, arguments)
        tags = {tag for node in traced.graph.nodes for tag in getattr(node.target, "tags", ())}
        self.uses_rng = torch.Tag.nondeterministic_seeded in tags
        self.forward = self._compile(traced, arguments)
        self._vjp: Callable[..., Sequence[Tensor]] | None = None
        if any(self.is_differentiable):
            grad_outputs = self._dense_grad_outputs((None,) * len(output_nodes))
            with_vjp = partial(self._run_with_vjp, module, len(arguments))
            self._traced_vjp = trace_operators(with_vjp, [*arguments, *grad_outputs])

    def _run_with_vjp(self, module: GraphModule, argument_count: int, *tensors: Tensor) -> list[Tensor | None]:
        arguments, grad_outputs = tensors[:argument_count], tensors[argument_count:]
        outputs = module(*arguments)
        differentiable = [output for output, flag in zip(outputs, self.is_differentiable, strict=True) if flag]
        inputs = [tensor for tensor in arguments if tensor.requires_grad]
        with self._without_autocast():
            grads = torch.autograd.grad(differentiable, inputs, grad_outputs, allow_unused=True)
        return [outputs[self.fingerprint_position], *grads]

    def vjp(self, arguments: Sequence[Tensor], grad_outputs: Gradients) -> tuple[Tensor, Gradients]:
        """Run the graph again. Return its fingerprint, and a gradient for each argument that required one."""
        tensors = [*arguments, *self._dense_grad_outputs(grad_outputs)]
        if self._vjp is None:
            self._vjp = self._compile(self._traced_vjp, tensors)
        fingerprint, *grads = self._vjp(*tensors)
        return fingerprint, tuple(grads)

    def _dense_grad_outputs(self, grad_outputs: Gradients) -> list[Tensor]:
        """Return a contiguous gradient for each differentiable output."""
        return [
            torch.zeros(like.shape, dtype=like.dtype, device=like.device) if grad is None else grad.contiguous()
            for grad, like in zip(grad_outputs, self._fake_outputs, strict=True)
            if like.requires_grad
        ]

    def _compile(self, module: GraphModule, arguments: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        with torch.no_grad(), self._without_autocast(), deterministic_kernels():
            return compile_with_inductor(module, [tensor.detach() for tensor in arguments])

    def _without_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, enabled=False)


class GraphCall:
    """One run of a ``graph``, and all that a second run needs but its arguments."""

    _fingerprint: Tensor

    def __init__(self, graph: Graph, step: int, checks: DeferredChecks) -> None:
        self.graph = graph
        self._step = step
        self._checks = checks
        self._random_state = RandomState(graph.device) if graph.uses_rng else None

    def run_first(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the outputs, with a node that saves the ``arguments``."""
        with deterministic_kernels():
            outputs = _GraphFunction.apply(self, *arguments)
        self._fingerprint = outputs[self.graph.fingerprint_position]
        return outputs

    def run_again(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        with self._as_before(), torch.no_grad():
            return self.graph.forward(*arguments)

    def vjp(self, arguments: Sequence[Tensor], grad_outputs: Gradients) -> Gradients:
        """Return a gradient for each argument that required one. ``grad_outputs`` has an entry for every output."""
        if torch.is_grad_enabled() or any(backward_is_transformed(g) for g in grad_outputs if g is not None):
            raise RuntimeError(
                "a step of compile=True has one plain backward pass, and so supports neither create_graph=True nor "
                "is_grads_batched=True. Leave compile=True out, or take one gradient at a time."
            )
        with self._as_before():
            fingerprint, grads = self.graph.vjp(arguments, grad_outputs)
        if not (fingerprint.is_cpu and torch.equal(fingerprint, self._fingerprint)):
            # The two graphs round differently. That alone can move a loss near 0, or switch a ReLU and so move the
            # gradient's norm. So it is a mismatch only if both differ.
            tolerance = _HALF_TOLERANCE if self.graph.has_half_precision else _TOLERANCE
            agrees = torch.isclose(fingerprint, self._fingerprint, tolerance, 0, equal_nan=True).any()
            with self._checks.check_after_backward():
                self._checks.require(agrees, self.mismatch_message)
        return grads

    def _as_before(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(deterministic_kernels())
        if self._random_state is not None:
            stack.callback(RandomState(self.graph.device).restore)
            self._random_state.restore()
        return stack

    def mismatch_message(self) -> str:
        return (
            f"compile=True ran step {self._step} again and got another result, so the gradient would be wrong. If a "
            "tensor that it uses has been changed in place, call backward() before that, or give the loop a copy."
        )


class _GraphFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, call: GraphCall, *arguments: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arguments)
        # The compiler may return one tensor for two equal outputs, of which only one is differentiable.
        outputs = [output.detach() for output in call.graph.forward(*arguments)]
        pairs = zip(outputs, call.graph.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*[output for output, is_differentiable in pairs if not is_differentiable])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *grad_outputs: Tensor | None) -> Gradients:
        grads = iter(ctx.call.vjp(ctx.saved_tensors, grad_outputs))
        return None, *[next(grads) if gets_gradient else None for gets_gradient in ctx.call.graph.gets_gradient]
