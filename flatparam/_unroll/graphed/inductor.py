"""A graph that the compiler has traced, compiled by Inductor for the forward pass and for the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._torch.compiler import compile_with_inductor, example_of, trace_operators, without_autocast, writes_to_arguments
from ..._torch.transforms import after_grad
from ..._torch.types import Gradients
from .graph import Graph, GraphSpec, differentiable_among, loss_and_norm


class CompiledGraph(Graph):
    def __init__(self, module: GraphModule, arguments: Sequence[Tensor], device: torch.device) -> None:
        output_nodes = cast(Sequence[Node], module.graph.output_node().args[0])
        values = [value for node in module.graph.nodes if isinstance(value := example_of(node), Tensor)]
        # Both passes are traced now, while autocast and the other settings are those of the forward pass.
        traced = trace_operators(partial(_run, module), arguments)
        if writes_to_arguments(traced):
            raise ValueError("the rule changes one of its own tensors in place. Keep that tensor in the rule's state")
        tags = {tag for node in traced.graph.nodes for tag in getattr(node.target, "tags", ())}
        self.key = object()
        self.spec = GraphSpec(
            device,
            module.code,
            differentiable_arguments=[i for i, argument in enumerate(arguments) if argument.requires_grad],
            differentiable_outputs=differentiable_among([after_grad(example_of(node)) for node in output_nodes]),
            fingerprint_position=[node.target for node in output_nodes].index(loss_and_norm),
            has_half_precision=any(value.is_floating_point() and value.element_size() <= 2 for value in values),
            uses_rng=torch.Tag.nondeterministic_seeded in tags,
        )
        self._forward = self._compile(traced, arguments)
        self._vjp: Callable[..., Sequence[Tensor]] | None = None
        if self.spec.differentiable_outputs:
            grad_outputs = self.spec.materialize_grads([None] * len(self.spec.differentiable_outputs))
            with_vjp = partial(self._run_with_vjp, module, len(arguments))
            self._traced_vjp = trace_operators(with_vjp, [*arguments, *grad_outputs])

    def _run_with_vjp(self, module: GraphModule, argument_count: int, *tensors: Tensor) -> list[Tensor | None]:
        arguments, grad_outputs = tensors[:argument_count], tensors[argument_count:]
        outputs = _run(module, *arguments)
        differentiable = [outputs[i] for i in self.spec.differentiable_outputs]
        inputs = [arguments[i] for i in self.spec.differentiable_arguments]
        with self._without_autocast():
            grads = torch.autograd.grad(differentiable, inputs, grad_outputs, allow_unused=True)
        return [outputs[self.spec.fingerprint_position], *grads]

    def forward(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        with without_autocast():  # the graph has its casts already
            return self._forward(*arguments)

    def vjp(self, arguments: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        if self._vjp is None:
            self._vjp = self._compile(self._traced_vjp, [*arguments, *grad_outputs])
        with without_autocast():
            fingerprint, *grads = self._vjp(*arguments, *grad_outputs)
        return fingerprint, tuple(grads)

    def _compile(self, module: GraphModule, arguments: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        with torch.no_grad(), self._without_autocast():
            return compile_with_inductor(module, [tensor.detach() for tensor in arguments])

    def _without_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.spec.device.type, enabled=False)


def _run(module: GraphModule, *arguments: Tensor) -> list[Tensor]:
    return [after_grad(output) for output in module(*arguments)]  # the loss may have stored a tensor, as on a layer
