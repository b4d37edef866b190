"""The backward pass of a recomputed loop: what is kept of each microstep, and running it again from a snapshot."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._call.step_context import DeferredChecks, ReplayLog, StepContext
from .._ranks import RankGroup
from .._torch.autograd import after_this_pass, is_last_pass, pass_number, without_saved_tensor_hooks
from .._torch.long_vectors import Pool, pooling
from .._torch.memory import Trimmer
from .._torch.settings import deterministic_kernels
from .._torch.trees import copy_batch, map_tensors, tensors_in
from .._torch.types import Gradients, PyTree
from .._unroll.step import LoopState, Microstep, MicrostepResult, add_gradient, run_microstep
from .fingerprint import GraphFingerprint, fingerprint, fingerprints_agree, graph_fingerprint, step_differs
from .forward_context import ForwardContext, on_copies_of_buffers
from .snapshots import Snapshots
from .subgraph import (
    ReplayMismatch,
    Subgraph,
    SubgraphTracer,
    VJPRequest,
    differentiable_tensors,
    in_this_thread,
    replace_where,
    subgraph_vjp,
)


class Outputs(NamedTuple):
    """What the rest of the loop uses of a microstep's result, and so may send gradients to."""

    end_or_grad: LoopState | Tensor  # the gradient, if the microstep has made no update
    carry: PyTree
    aux: PyTree


def outputs_of(result: MicrostepResult) -> Outputs:
    return Outputs(result.grad if result.end is None else result.end, result.carry, result.aux)


class MicrostepRecord:
    """All that is needed to run ``microstep`` again. It is part of step number ``step``, and starts from ``start``."""

    _fingerprint: Tensor
    _node_count: int
    _graph_fingerprint: GraphFingerprint | None  # if it captures anything

    def __init__(
        self, microstep: Microstep, step: int, start: LoopState, forward_context: ForwardContext, checks: DeferredChecks
    ) -> None:
        self.step = step
        self.update = microstep.update
        self.forward_context = forward_context
        self._checks = checks
        self._nondeterministic: tuple[str, ...] = ()  # its operations that have no deterministic kernel
        self._replay_log: ReplayLog = {}
        # The inputs are the tensors of ``start`` that require grad now. In a snapshot, none does.
        self._is_input = [tensor.requires_grad for tensor in tensors_in(start)]
        # The loss may change its batch: pop the labels, or call requires_grad_() on the images.
        self._batch_requires_grad: list[bool] = []
        self._microstep = microstep._replace(batch=copy_batch(microstep.batch, self._note_requires_grad))

    def _note_requires_grad(self, tensor: Tensor) -> Tensor:
        self._batch_requires_grad.append(tensor.requires_grad)
        return tensor

    def run_first(
        self,
        microstep: Microstep,
        start: LoopState,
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
            result = self._run(microstep, tracer, start, differentiable_tensors(start), step_context, inplace)
        subgraph = tracer.finish(differentiable_tensors(outputs_of(result)))
        self._fingerprint = _fingerprint_result(start.vector, result)
        self._node_count = len(subgraph.nodes)
        self._graph_fingerprint = graph_fingerprint(subgraph) if subgraph.captured else None
        return result, subgraph

    def replay_values(self, start: LoopState, inplace: bool) -> MicrostepResult:
        """Run it again for its values. It still builds a graph, or torch would pick kernels that round otherwise."""
        with self._replaying() as (microstep, step_context):
            return self._run(microstep, SubgraphTracer(), start, None, step_context, inplace)

    def replay(self, start: LoopState, request: VJPRequest, inplace: bool) -> Callable[[], Gradients]:
        """Run and trace it again, and return a function that takes the VJP. Raise ``ReplayMismatch`` if it differs.

        If its values differ, ``RuntimeError`` is raised: at once on the CPU, and later on a GPU.
        """
        sources = request.inputs if torch.is_grad_enabled() else None
        with self._replaying() as (microstep, step_context):
            tracer = self._new_tracer(request.next_nodes)
            # A replay needs no tensors for the edges, so it watches operations only to leave the same nodes out.
            with tracer if tracer.exclude_independent else nullcontext():
                result = self._run(microstep, tracer, start, sources, step_context, inplace)
            subgraph = tracer.finish(differentiable_tensors(outputs_of(result)))
        vector = start.vector
        conditions = [fingerprints_agree(_fingerprint_result(vector, result), self._fingerprint, vector.dtype)]
        if self._graph_fingerprint is not None:
            conditions += graph_fingerprint(subgraph).compare(self._graph_fingerprint, vector.dtype)
        for condition in conditions:
            self._checks.require(condition, partial(step_differs, self.step, self._nondeterministic))
        return partial(subgraph_vjp, subgraph, request)

    def mismatch_message(self) -> str:
        return step_differs(self.step, self._nondeterministic)

    def summary(self) -> PyTree:
        """Return tensors and numbers that tell how the dropped subgraph used what it captures."""
        return self._node_count, self._graph_fingerprint

    def _new_tracer(self, outside: Iterable[Node]) -> SubgraphTracer:
        # The first step may fill caches that no replay fills again. So whatever it computes without the vector counts
        # as captured, and keeps its own graph.
        return SubgraphTracer(outside, exclude_independent=self.step == 0)

    def _run(
        self,
        microstep: Microstep,
        tracer: SubgraphTracer,
        start: LoopState,
        sources: Sequence[Tensor] | None,
        step_context: StepContext,
        inplace: bool,
    ) -> MicrostepResult:
        tensors = tensors_in(start)
        if len(tensors) != len(self._is_input):
            raise ReplayMismatch
        inputs = tracer.add_inputs(list(compress(tensors, self._is_input)), sources)
        torch.clear_autocast_cache()  # or this run would use the casts of another
        with in_this_thread(), without_saved_tensor_hooks(), deterministic_kernels() as nondeterministic:
            result = run_microstep(microstep, replace_where(self._is_input, inputs, start), step_context, inplace)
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
    """Return a fingerprint each for the gradient, the change of the vector, the loss, and the other outputs."""
    rows = [fingerprint(result.grad)]
    if result.end is not None:
        rows.append(fingerprint(result.end.vector, start))
    others = differentiable_tensors((result.carry, result.aux))
    rows += [fingerprint(tensor).to(rows[0]) for tensor in (result.loss, *others)]
    return torch.stack(rows)


# Each step leaves small objects among its freed activations, which the heap can then not use again.
STEPS_PER_TRIM = 32


class Replayer:
    """Runs recorded microsteps again, in the order in which backward passes ask for them."""

    def __init__(
        self,
        snapshots: Snapshots,
        checks: DeferredChecks,
        on_backward: Callable[[int], object] | None,
        ranks: RankGroup | None,
    ) -> None:
        self.records: list[list[MicrostepRecord]] = []  # by step
        self.pool: Pool = {}
        self.snapshots = snapshots
        self.checks = checks
        self._on_backward = on_backward
        self.ranks = ranks
        self._lock = threading.RLock()
        self._depth = 0  # of ``running``
        self._starts: dict[MicrostepRecord, LoopState] = {}  # of the earlier microsteps of the step that a pass is in
        self._pass = -1  # the number of the latest backward pass
        self._current_step = 0  # in that pass
        self._trimmer = Trimmer(STEPS_PER_TRIM)

    def vjp(self, record: MicrostepRecord, request: VJPRequest) -> Gradients:
        """Return the gradients of the microstep's inputs and captured tensors."""
        create_graph = torch.is_grad_enabled()
        with self._lock, self.running(), self.checks.check_after_backward():
            if record.step == 0:  # it allocates the rule's first state outside the pool, so idle blocks go first
                self.pool.clear()
            try:
                start = self._start_of(record)
                inplace = not create_graph and not self.snapshots.shares_memory(record.step)
                take_vjp = record.replay(start, request, inplace)
                del start
                gradients = take_vjp()
            except ReplayMismatch:
                raise RuntimeError(record.mismatch_message()) from None
            # Backward reaches a step's first microstep last. Check now, so that a mismatch stops a long pass early.
            if record is self.records[record.step][0]:
                self.checks.raise_if_failed()
            return gradients

    def _start_of(self, record: MicrostepRecord) -> LoopState:
        """Return what the microstep started from."""
        if record not in self._starts:
            self._starts = {}
            start = self.snapshots.reach(record.step, self._advance, is_last_pass())
            self.count_step(start.vector)
            for each, its_start in self._microsteps(record.step, start):
                if each is record:
                    return its_start
                self._starts[each] = its_start  # backward comes to these next
        return self._starts.pop(record)

    def _microsteps(self, step: int, start: LoopState) -> Iterator[tuple[MicrostepRecord, LoopState]]:
        """Yield each microstep of ``step`` with what it starts from, for which the one before it runs again."""
        *earlier, last = self.records[step]
        grad_sum, carry = None, start.carry
        for record in earlier:
            yield record, LoopState(start.vector, carry=carry)
            result = record.replay_values(LoopState(start.vector, carry=carry), False)
            grad_sum, carry = add_gradient(grad_sum, result.grad.detach()), map_tensors(Tensor.detach, result.carry)
            del result  # with its activations
        assert last.update is not None
        yield last, LoopState(start.vector, None if last.update.restart else start.state, grad_sum, carry)

    def _advance(self, step: int, start: LoopState) -> LoopState:
        """Run ``step`` from its ``start``, and return the start of the next."""
        self.count_step(start.vector)
        *_, (last, its_start) = self._microsteps(step, start)
        result = last.replay_values(its_start, not self.snapshots.shares_memory(step))
        assert result.end is not None
        return map_tensors(Tensor.detach, result.end._replace(carry=result.carry))

    def count_step(self, vector: Tensor) -> None:
        """Call this before each run of a step, in either pass. Every so often, it trims the heap."""
        if vector.is_cpu:
            self._trimmer.add()

    @contextmanager
    def running(self) -> Iterator[None]:
        """A context for the loop's own work, in either pass. An exception in it frees the snapshots."""
        with nullcontext() if self.ranks is None else self.ranks.sharing_errors(), pooling(self.pool):
            self._depth += 1
            try:
                yield
            except BaseException:
                self.pool.clear()
                self.snapshots.release()
                raise
            finally:
                self._depth -= 1

    def note_reached(self, step: int) -> None:
        """Learn that a backward pass has come to ``step``, and so has finished the one after."""
        with self._lock:
            if self._depth:  # the pass is one that the loss itself has started
                return
            if pass_number() != self._pass:
                self._pass = pass_number()
                self._current_step = step
                after_this_pass(partial(self._end_pass, is_last_pass()))
            elif step < self._current_step:
                self._report_step()
                self._current_step = step

    def _end_pass(self, is_last: bool) -> None:
        self._starts = {}
        self.pool.clear()
        if is_last:
            self.snapshots.release()
        self._report_step()

    def _report_step(self) -> None:
        if self._on_backward is not None:
            with self._lock, self.running():
                self._on_backward(self._current_step)
