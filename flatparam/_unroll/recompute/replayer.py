"""The backward pass of a recomputed loop. The package's docstring has the algorithm."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ..._call.deferred_checks import DeferredChecks
from ..._torch.engine import after_this_pass, is_last_pass, pass_number
from ..._torch.heap import trim_heap
from ..._torch.pool import Pool, pooling
from ..._torch.transforms import map_tensors
from ..._torch.types import Gradients
from ..distributed.sync import RankGroup
from ..microstep import Carry, MicrostepResult, Update, add_gradient
from .function import ReplayMismatch, VJPRequest
from .snapshots import Snapshots, StepStart

# Each step leaves small objects among its freed activations, which the heap can then not use again.
_STEPS_PER_TRIM = 32


class Record(Protocol):
    """A microstep that can run again. ``MicrostepRecord`` implements and documents it."""

    step: int
    update: Update | None

    def replay_values(self, carry: Carry, inplace: bool) -> MicrostepResult: ...

    def replay(self, carry: Carry, request: VJPRequest, inplace: bool) -> Callable[[], Gradients]: ...

    def mismatch_message(self) -> str: ...


class Replayer:
    """Runs recorded microsteps again, in the order in which backward passes ask for them."""

    def __init__(
        self,
        snapshots: Snapshots,
        checks: DeferredChecks,
        on_backward: Callable[[int], object] | None,
        ranks: RankGroup | None,
    ) -> None:
        self.records: list[list[Record]] = []  # by step
        self.pool: Pool = {}
        self.snapshots = snapshots
        self.checks = checks
        self._on_backward = on_backward
        self.ranks = ranks
        self._lock = threading.RLock()
        self._depth = 0  # of ``running``
        self._step_vector: tuple[int, Tensor] | None = None  # a step and its start, for its earlier microsteps
        self._pass = -1  # the number of the latest backward pass
        self._current_step = 0  # in that pass
        self._steps_run = 0  # in all passes

    def vjp(self, record: Record, request: VJPRequest) -> Gradients:
        """Return the gradients of the microstep's inputs and captured tensors."""
        create_graph = torch.is_grad_enabled()
        with self._lock, self.running(), self.checks.check_after_backward():
            if record.step == 0:  # it allocates the rule's first state outside the pool, so idle blocks go first
                self.pool.clear()
            try:
                carry = self._carry_for(record)
                inplace = not create_graph and not self.snapshots.shares_memory(record.step)
                take_vjp = record.replay(carry, request, inplace)
                del carry
                gradients = take_vjp()
            except ReplayMismatch:
                raise RuntimeError(record.mismatch_message()) from None
            # Backward reaches a step's first microstep last. Check now, so that a mismatch stops a long pass early.
            if record is self.records[record.step][0]:
                self.checks.raise_if_failed()
            return gradients

    def _carry_for(self, record: Record) -> Carry:
        """Return what the microstep started from."""
        step = record.step
        if record.update is None and self._step_vector is not None and self._step_vector[0] == step:
            return Carry(self._step_vector[1])
        self._step_vector = None
        start = self.snapshots.reach(step, self._advance, is_last_pass())
        self.count_step(start.vector)
        if len(self.records[step]) > 1:  # backward comes to the others next
            self._step_vector = step, start.vector
        return Carry(start.vector) if record.update is None else self._carry_for_update(step, start)

    def _carry_for_update(self, step: int, start: StepStart) -> Carry:
        """Run all but the last microstep of ``step``, and return what the last starts from."""
        *earlier, last = self.records[step]
        grad_sum = None
        for record in earlier:
            grad_sum = add_gradient(grad_sum, record.replay_values(Carry(start.vector), False).grad.detach())
        assert last.update is not None
        return Carry(start.vector, None if last.update.restart else start.state, grad_sum)

    def _advance(self, step: int, start: StepStart) -> StepStart:
        """Run ``step`` from its ``start``, and return the start of the next."""
        self.count_step(start.vector)
        inplace = not self.snapshots.shares_memory(step)
        carry = self.records[step][-1].replay_values(self._carry_for_update(step, start), inplace).carry
        assert carry is not None
        return map_tensors(Tensor.detach, StepStart(carry.vector, carry.state))

    def count_step(self, vector: Tensor) -> None:
        """Call this before each run of a step, in either pass. Every so often, it trims the heap."""
        self._steps_run += 1
        if vector.is_cpu and self._steps_run % _STEPS_PER_TRIM == 0:
            trim_heap()

    @contextmanager
    def running(self) -> Iterator[None]:
        """A context for the loop's own work, in either pass. An exception in it leaves no snapshot files behind."""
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
        self._step_vector = None
        self.pool.clear()
        if is_last:
            self.snapshots.release()
        self._report_step()

    def _report_step(self) -> None:
        if self._on_backward is not None:
            with self._lock, self.running():
                self._on_backward(self._current_step)
