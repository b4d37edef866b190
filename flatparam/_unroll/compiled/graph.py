"""A traced microstep, compiled for the forward pass and for the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._torch.compiler import compile_with_inductor, example_of, one_node, trace_operators
from ..._torch.settings import deterministic_kernels
from ..._torch.transforms import after_grad
from ..._torch.types import Gradients

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.02


@one_node
def loss_and_norm(loss: Tensor, grad: Tensor) -> Tensor:
    """The fingerprint of a compiled microstep. Each graph must have it among its outputs."""
    norm = torch.linalg.vector_norm(grad.detach(), dtype=torch.promote_types(grad.dtype, torch.float32))
    return torch.stack([loss.to(norm), norm])


def _run(module: GraphModule, *arguments: Tensor) -> list[Tensor]:
    return [after_grad(output) for output in module(*arguments)]  # the loss may have stored a tensor, as on a layer


class Graph:
    """The outputs of ``module`` depend on its arguments and on torch's generators alone.

    Later arguments must have the shapes and strides of these. Run it under ``no_grad`` and ``deterministic_kernels``.
    """

    def __init__(self, module: GraphModule, arguments: Sequence[Tensor], device: torch.device) -> None:
        self.device = device
        self.code = module.code
        # The arguments for which the VJP gives a gradient, and the outputs for which it takes one.
        self.differentiable_arguments = [i for i, argument in enumerate(arguments) if argument.requires_grad]
        output_nodes = cast(Sequence[Node], module.graph.output_node().args[0])
        self._fake_outputs = [after_grad(example_of(node)) for node in output_nodes]
        self.differentiable_outputs = [i for i, output in enumerate(self._fake_outputs) if output.requires_grad]
        self.fingerprint_position = [node.target for node in output_nodes].index(loss_and_norm)
        values = [value for node in module.graph.nodes if isinstance(value := example_of(node), Tensor)]
        has_halves = any(value.is_floating_point() and value.element_size() <= 2 for value in values)
        self.tolerance = _HALF_TOLERANCE if has_halves else _TOLERANCE  # for the fingerprint that the VJP gives

        # Both are traced now, while autocast and the other settings are those of the forward pass.
        traced = trace_operators(partial(_run, module), arguments)
        tags = {tag for node in traced.graph.nodes for tag in getattr(node.target, "tags", ())}
        self.uses_rng = torch.Tag.nondeterministic_seeded in tags
        self.forward = self._compile(traced, arguments)
        self._vjp: Callable[..., Sequence[Tensor]] | None = None
        if self.differentiable_outputs:
            grad_outputs = self._dense([None] * len(self.differentiable_outputs))
            with_vjp = partial(self._run_with_vjp, module, len(arguments))
            self._traced_vjp = trace_operators(with_vjp, [*arguments, *grad_outputs])

    def _run_with_vjp(self, module: GraphModule, argument_count: int, *tensors: Tensor) -> list[Tensor | None]:
        arguments, grad_outputs = tensors[:argument_count], tensors[argument_count:]
        outputs = _run(module, *arguments)
        differentiable = [outputs[i] for i in self.differentiable_outputs]
        inputs = [arguments[i] for i in self.differentiable_arguments]
        with self._without_autocast():
            grads = torch.autograd.grad(differentiable, inputs, grad_outputs, allow_unused=True)
        return [outputs[self.fingerprint_position], *grads]

    def vjp(self, arguments: Sequence[Tensor], grad_outputs: Sequence[Tensor | None]) -> tuple[Tensor, Gradients]:
        """Run the graph again. Return its fingerprint, and the gradients of the ``differentiable_arguments``."""
        tensors = [*arguments, *self._dense(grad_outputs)]
        if self._vjp is None:
            self._vjp = self._compile(self._traced_vjp, tensors)
        fingerprint, *grads = self._vjp(*tensors)
        return fingerprint, tuple(grads)

    def _dense(self, grad_outputs: Sequence[Tensor | None]) -> list[Tensor]:
        pairs = zip(grad_outputs, self.differentiable_outputs, strict=True)
        return [self._zeros_like_output(position) if grad is None else grad.contiguous() for grad, position in pairs]

    def _zeros_like_output(self, position: int) -> Tensor:
        like = self._fake_outputs[position]
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    def _compile(self, module: GraphModule, arguments: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        with torch.no_grad(), self._without_autocast(), deterministic_kernels():
            return compile_with_inductor(module, [tensor.detach() for tensor in arguments])

    def _without_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, enabled=False)
