"""One microstep as the tape keeps it: how to run it, and how to tell whether a second run was the same."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._call.deferred_checks import DeferredChecks
from ..._call.step_context import ReplayLog, StepContext
from ..._torch.determinism import deterministic_kernels
from ..._torch.graph import without_saved_tensor_hooks
from ..._torch.transforms import tensors_in
from ..._torch.types import Gradients, PyTree
from ..batches import copy_batch
from ..microstep import Carry, Microstep, MicrostepResult, run_microstep
from .fingerprint import fingerprint, fingerprints_agree
from .forward_context import ForwardContext, on_copies_of_buffers
from .function import ReplayMismatch, VJPRequest, differentiable_tensors, in_this_thread, replace_where, subgraph_vjp
from .graph_fingerprint import GraphFingerprint, graph_fingerprint
from .messages import step_differs
from .subgraph import Subgraph, SubgraphTracer


def outputs_of(result: MicrostepResult) -> tuple[Carry | Tensor, PyTree]:
    """Return what the rest of the loop uses of ``result``, and so may send gradients to."""
    return result.grad if result.carry is None else result.carry, result.aux


class MicrostepRecord:
    """All that is needed to run ``microstep`` again. It is part of step number ``step``, and starts from ``carry``."""

    _fingerprint: Tensor
    _graph_fingerprint: GraphFingerprint | None  # if it captures anything

    def __init__(
        self, microstep: Microstep, step: int, carry: Carry, forward_context: ForwardContext, checks: DeferredChecks
    ) -> None:
        self.step = step
        self.update = microstep.update
        self.forward_context = forward_context
        self._checks = checks
        self._nondeterministic: tuple[str, ...] = ()  # its operations that have no deterministic kernel
        self._replay_log: ReplayLog = {}
        # The inputs are the tensors of the carry that require grad now. In a snapshot, none does.
        self._is_input = [tensor.requires_grad for tensor in tensors_in(carry)]
        # The loss may change its batch: pop the labels, or call requires_grad_() on the images.
        self._batch_requires_grad: list[bool] = []
        self._microstep = microstep._replace(batch=copy_batch(microstep.batch, self._note_requires_grad))

    def _note_requires_grad(self, tensor: Tensor) -> Tensor:
        self._batch_requires_grad.append(tensor.requires_grad)
        return tensor

    def run_first(
        self,
        microstep: Microstep,
        carry: Carry,
        step_context: StepContext,
        outside: Iterable[Node],
        *,
        inplace: bool,
        watch_operations: bool,
    ) -> tuple[MicrostepResult, Subgraph]:
        """Run and trace the microstep, and keep its fingerprints.

        Without ``watch_operations``, ``Subgraph.captured`` has None for all but leaves and the batch's tensors.
        """
        step_context.replay_log = self._replay_log
        tracer = self._new_tracer(outside)
        tracer.add_captured(tensors_in(microstep.batch))
        with self.forward_context.noting_training_modes(), tracer if watch_operations else nullcontext():
            result = self._run(microstep, tracer, carry, differentiable_tensors(carry), step_context, inplace)
        subgraph = tracer.finish(differentiable_tensors(outputs_of(result)))
        self._fingerprint = _fingerprint_result(carry.vector, result)
        self._graph_fingerprint = graph_fingerprint(subgraph) if subgraph.captured else None
        return result, subgraph

    def replay_values(self, carry: Carry, inplace: bool) -> MicrostepResult:
        """Run it again for its values. It still builds a graph, or torch would pick kernels that round otherwise."""
        with self._replaying() as (microstep, step_context):
            return self._run(microstep, SubgraphTracer(), carry, None, step_context, inplace)

    def replay(self, carry: Carry, request: VJPRequest, inplace: bool) -> Callable[[], Gradients]:
        """Run and trace it again, and return a function that takes the VJP. Raise ``ReplayMismatch`` if it differs.

        If its values differ, ``RuntimeError`` is raised: at once on the CPU, and later on a GPU.
        """
        sources = request.inputs if torch.is_grad_enabled() else None
        with self._replaying() as (microstep, step_context):
            tracer = self._new_tracer(request.next_nodes)
            # A replay needs no tensors for the edges, so it watches operations only to leave the same nodes out.
            with tracer if tracer.exclude_independent else nullcontext():
                result = self._run(microstep, tracer, carry, sources, step_context, inplace)
            subgraph = tracer.finish(differentiable_tensors(outputs_of(result)))
        vector = carry.vector
        conditions = [fingerprints_agree(_fingerprint_result(vector, result), self._fingerprint, vector.dtype)]
        if self._graph_fingerprint is not None:
            conditions += graph_fingerprint(subgraph).compare(self._graph_fingerprint, vector.dtype)
        for condition in conditions:
            self._checks.require(condition, partial(step_differs, self.step, self._nondeterministic))
        return partial(subgraph_vjp, subgraph, request)

    def mismatch_message(self) -> str:
        return step_differs(self.step, self._nondeterministic)

    def _new_tracer(self, outside: Iterable[Node]) -> SubgraphTracer:
        # The first step may fill caches that no replay fills again. So whatever it computes without the vector counts
        # as captured, and keeps its own graph.
        return SubgraphTracer(outside, exclude_independent=self.step == 0)

    def _run(
        self,
        microstep: Microstep,
        tracer: SubgraphTracer,
        carry: Carry,
        sources: Sequence[Tensor] | None,
        step_context: StepContext,
        inplace: bool,
    ) -> MicrostepResult:
        tensors = tensors_in(carry)
        if len(tensors) != len(self._is_input):
            raise ReplayMismatch
        inputs = tracer.add_inputs(list(compress(tensors, self._is_input)), sources)
        torch.clear_autocast_cache()  # or this run would use the casts of another
        with in_this_thread(), without_saved_tensor_hooks(), deterministic_kernels() as nondeterministic:
            result = run_microstep(microstep, replace_where(self._is_input, inputs, carry), step_context, inplace)
        self._nondeterministic = tuple({*self._nondeterministic, *nondeterministic})
        return result

    @contextmanager
    def _replaying(self) -> Iterator[tuple[Microstep, StepContext]]:
        """A context for a second run, which gives the arguments for it."""
        required_grad = iter(self._batch_requires_grad)

        def as_before(tensor: Tensor) -> Tensor:
            return tensor if next(required_grad, True) or not tensor.requires_grad else tensor.detach()

        batch = copy_batch(self._microstep.batch, as_before)
        replay_log = {topic: list(entries) for topic, entries in self._replay_log.items()}
        try:
            with self.forward_context.restored(), on_copies_of_buffers():
                yield self._microstep._replace(batch=batch), StepContext(True, self._checks, replay_log, replaying=True)
        except Exception as error:
            error.add_note(f"mode='recompute' was running step {self.step} again, for the backward pass.")
            raise


def _fingerprint_result(start: Tensor, result: MicrostepResult) -> Tensor:
    """Return a fingerprint each for the gradient, the change of the vector, the loss and each tensor of aux."""
    rows = [fingerprint(result.grad)]
    if result.carry is not None:
        rows.append(fingerprint(result.carry.vector, start))
    rows += [fingerprint(tensor).to(rows[0]) for tensor in (result.loss, *differentiable_tensors(result.aux))]
    return torch.stack(rows)
