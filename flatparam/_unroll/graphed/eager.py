"""A microstep as a ``Graph`` that runs the user's Python, for ``cuda_graph=True`` without the compiler."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._call.step_context import DeferredChecks, StepContext
from ..._recompute.fingerprint import structure_hash
from ..._recompute.subgraph import (
    Subgraph,
    SubgraphTracer,
    VJPRequest,
    differentiable_tensors,
    in_this_thread,
    replace_where,
    subgraph_vjp,
)
from ..._torch.autograd import function_of, without_saved_tensor_hooks
from ..._torch.compiler import without_autocast
from ..._torch.cuda_graphs import CannotCapture, OperatorTrace, as_in_capture
from ..._torch.trees import tensors_in
from ..._torch.types import Gradients
from ..step import LoopState, Microstep, MicrostepResult, run_microstep
from .bindings import Binding, GraphRun, TracedRun, as_outputs, map_plain_tensors
from .graph import Graph, GraphSpec, differentiable_among


class _Run(NamedTuple):
    result: MicrostepResult
    outputs: list[Tensor]  # those of the result, and then the fingerprint
    step_context: StepContext
    trace: OperatorTrace
    subgraph: Subgraph | None  # if gradients are on
    # For each tensor that the subgraph captures: False if the loss has made it, with ``requires_grad_()``.
    is_from_outside: list[bool]


class EagerTracer:
    """Runs a microstep, and finds the tensors that it captures. ``CompilingTracer`` does the same with the compiler.

    Args:
        differentiable: Whether the inner gradient will itself be differentiated.
        anchor: Returns a tensor that depends on all of the loop's inputs so far. What the loss puts aside depends on
            that, so ``autograd.grad`` cannot prune the error that it raises.
    """

    def __init__(self, differentiable: bool, anchor: Callable[[], Tensor] | None) -> None:
        self._differentiable = differentiable
        self._anchor = anchor

    def trace(self, step: int, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor]) -> TracedRun:
        graph = _EagerGraph(microstep, start, tensors, self._differentiable)
        # The copies tell the microstep's own tensors from captured ones that have the same memory.
        run = graph.run(
            [tensor.detach().clone() for tensor in tensors], None if self._anchor is None else self._anchor()
        )
        captured = (
            [] if run.subgraph is None else tensors_in(list(compress(run.subgraph.captured, run.is_from_outside)))
        )
        outputs = [output.detach() for output in run.outputs]
        if self._anchor is not None and run.subgraph is not None and any(map(_may_read_more, run.subgraph.nodes)):
            graph.take_vjp(run, [torch.zeros_like(output) for output in run.outputs if output.requires_grad])
        constants = [tensor.detach() for tensor in run.trace.preexisting]
        differentiable = list(compress(range(len(tensors)), graph.is_input))
        graph.key = digest = run.trace.digest()
        graph.spec = GraphSpec(
            start.vector.device,
            digest,
            differentiable_arguments=[*differentiable, *range(len(tensors), len(tensors) + len(captured))],
            differentiable_outputs=differentiable_among(run.outputs),
            fingerprint_position=len(run.outputs) - 1,
            has_half_precision=run.trace.has_half_precision,
            uses_rng=run.trace.uses_rng,
        )
        arguments = [*tensors, *captured, *constants]
        sources: list[int | Tensor] = [*range(len(tensors)), *captured, *constants]
        binding = Binding(graph, sources, run.outputs, run.result, run.step_context)
        return TracedRun(binding, GraphRun(arguments, outputs, None))


class _EagerGraph(Graph):
    """A graph whose first arguments are the microstep's tensors. The loss itself finds the others."""

    def __init__(self, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor], differentiable: bool) -> None:
        self._microstep = microstep, start
        self._differentiable = differentiable
        self._has_gradients = torch.is_grad_enabled()
        self._requires_grad = [tensor.requires_grad for tensor in tensors]
        self.is_input = [flag and self._has_gradients for flag in self._requires_grad]

    def run(self, arguments: Sequence[Tensor], anchor: Tensor | None = None) -> _Run:
        pairs = zip(arguments, self._requires_grad, strict=False)
        tensors = [tensor.detach().requires_grad_(flag) for tensor, flag in pairs]
        step_context = StepContext(self._differentiable, DeferredChecks())
        tracer, trace = SubgraphTracer(), OperatorTrace(tensors)
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)  # or one run would use the casts of another
            torch.clear_autocast_cache()
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            if self._has_gradients:
                inputs = tracer.add_inputs(list(compress(tensors, self.is_input)), None, anchor)
                tensors = replace_where(self.is_input, inputs, tensors)
            remaining = iter(tensors)
            microstep, start = map_plain_tensors(lambda _: next(remaining), self._microstep)
            with as_in_capture(), in_this_thread(), without_saved_tensor_hooks(), trace, tracer:
                result, fingerprint = as_outputs(run_microstep(microstep, start, step_context))
            outputs = [*tensors_in(result), fingerprint]
            subgraph = tracer.finish(differentiable_tensors(outputs)) if self._has_gradients else None
        is_from_outside = [] if subgraph is None else _check_captured(subgraph, trace)
        trace.note([outputs, self._requires_grad, [output.requires_grad for output in outputs]])
        return _Run(result, outputs, step_context, trace, subgraph, is_from_outside)

    def forward(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        return [output.detach() for output in self.run(arguments).outputs]

    def vjp(self, arguments: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        return self.take_vjp(self.run(arguments), grad_outputs)

    def take_vjp(self, run: _Run, grad_outputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        assert run.subgraph is not None
        wanted = [True] * len(run.subgraph.inputs) + run.is_from_outside
        request = VJPRequest(tuple(grad_outputs), (), (), [], wanted, len(run.subgraph.nodes))
        with as_in_capture(), torch.no_grad(), without_autocast(), run.trace.continued(grad_outputs):
            grads = subgraph_vjp(run.subgraph, request)
        return run.outputs[-1], tuple(compress(grads, wanted))


def _check_captured(subgraph: Subgraph, trace: OperatorTrace) -> list[bool]:
    """Add the way in which ``subgraph`` uses its captured tensors to ``trace``, and return ``is_from_outside``."""
    captured = tensors_in(subgraph.captured)
    if len(captured) < len(subgraph.captured):
        raise CannotCapture(
            "hands a computed tensor that it captures straight to TorchScript or an extension. Pass it in batches"
        )
    trace.note([captured, structure_hash(subgraph)])
    return list(map(trace.is_preexisting, captured))


def _may_read_more(node: Node) -> bool:
    """Whether the backward of ``node`` may read numbers or tensors that the forward pass does not show.

    A gradient reversal's factor is one. The VJP must then be traced too, or a later loop could get a stale graph.
    """
    function = function_of(node)
    return function is not None and not function.__module__.startswith(("flatparam._ops", "flatparam._torch"))
