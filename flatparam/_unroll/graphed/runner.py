"""The forward pass of a loop of graphs: bring each microstep into a form that a graph can take, and run it."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._call.caches import left_by_runs
from ..._call.step_context import StepContext
from ..._optim.base import RuleForCompiler, UpdateRule
from ..._optim.state import Counts, is_counting, map_differentiable, with_counts
from ..._torch.settings import deterministic_kernels
from ..._torch.trees import contiguous_copy, is_inexact, map_tensors, tensors_in
from ..._torch.types import PyTree
from ..step import LoopState, Microstep, MicrostepResult, Step, Update
from .bindings import Binding, Tracer, map_plain_tensors, run_graph, signature_of
from .compiler import CompilingTracer
from .cuda_graphs import CapturingTracer
from .eager import EagerTracer
from .tape import GraphTape

_MOST_BINDINGS = 16  # a batch that is compared by identity, such as a dataclass, has a new signature at every step


@contextmanager
def graphed(
    step: Step, device: torch.device, tape: GraphTape | None, *, compile: bool, cuda_graph: bool, runs_users_code: bool
) -> Iterator[Step]:
    """A context for the whole forward pass. It gives ``step``, made to run each microstep as one graph.

    Args:
        tape: None if no backward pass is to follow.
        runs_users_code: Whether any of the user's Python runs between two microsteps, and so may change the loss.
    """
    anchor = None if tape is None else tape.new_anchor
    tracer: Tracer = CompilingTracer(device) if compile else EagerTracer(step.differentiable, anchor)
    if cuda_graph:
        tracer = CapturingTracer(tracer, device, has_vjp=tape is not None)
    runner = _Runner(step, tracer, tape, runs_users_code)
    try:
        # The user's code between the steps must keep its own kernels. If there is none, switching only once saves 5%.
        with nullcontext() if runs_users_code else deterministic_kernels():
            yield step._replace(begin=runner.begin, run=runner.run, finish=runner.finish)
    except BaseException:
        if tape is not None:
            tape.release()
        raise


class _Runner:
    def __init__(self, step: Step, tracer: Tracer, tape: GraphTape | None, runs_users_code: bool) -> None:
        self._step = step
        self._tracer = tracer
        self._tape = tape
        self._runs_users_code = runs_users_code
        self._index = 0  # of the running step
        self._bindings: dict[Hashable, Binding] = {}  # by signature: those that need no tracer
        self._steady_rule: tuple[object, Any] = None, None  # for ``_rule_for_graph``: its last argument and result
        self._cuda_graphs = tracer if isinstance(tracer, CapturingTracer) else None

    def begin(self, index: int, start: LoopState) -> LoopState:
        start = self._step.begin(index, start)
        self._index = index
        if self._tape is not None:
            self._tape.begin_step()
        if index:
            return start
        vector, state = _differentiable_copies((start.vector, start.state))
        return LoopState(vector, state, carry=map_tensors(_differentiable_copy, start.carry))

    def run(self, microstep: Microstep, start: LoopState, step_context: StepContext, inplace: bool) -> MicrostepResult:
        microstep, start, counts = self._for_graph(microstep, start)
        if self._cuda_graphs is not None:
            microstep, start = map_plain_tensors(partial(_for_buffer, start.vector.device), (microstep, start))
        tensors: list[Tensor] = []
        signature = signature_of((microstep, start), tensors)
        put_aside: Sequence[Tensor] = ()
        if (binding := self._bindings.get(signature)) is not None:
            run = run_graph(binding.graph, binding.arguments_from(tensors))
        else:
            with deterministic_kernels():
                binding, run, has_side_effects, put_aside = self._tracer.trace(self._index, microstep, start, tensors)
            if len(self._bindings) == _MOST_BINDINGS:
                self._bindings.clear()
            if self._cuda_graphs is not None or not (has_side_effects or self._runs_users_code):
                self._bindings[signature] = binding
            else:
                self._bindings.clear()
        if self._cuda_graphs is not None:
            self._cuda_graphs.note_replay(binding.graph, self._index, microstep, start, tensors, run)
        if self._tape is not None:
            self._tape.record(binding, run, start.grad_sum)
        self._refuse_later_use(put_aside)

        step_context.half_precision, step_context.used_spans = binding.half_precision, binding.used_spans
        step_context.ddp_check_hook = binding.ddp_check_hook
        result = binding.result_from(run.outputs)
        if counts and result.end is not None:
            result = result._replace(end=LoopState(result.end.vector, with_counts(result.end.state, counts)))
        return result

    def _refuse_later_use(self, put_aside: Sequence[Tensor]) -> None:
        if put_aside:
            left_by_runs.update(dict.fromkeys(put_aside))
            if self._tape is not None:
                self._tape.new_anchor(put_aside)

    def _for_graph(self, microstep: Microstep, start: LoopState) -> tuple[Microstep, LoopState, Counts]:
        """Return the microstep and its start with tensors for their changing numbers, and the next state's counts."""
        gradient, batch, scale, update = microstep
        vector, state, grad_sum, carry = start
        # A scale of 0 stays a number: that batch's loss may be NaN, and must be left out, not multiplied.
        if isinstance(scale, float) and scale != 0:
            scale = torch.tensor(scale, dtype=torch.promote_types(vector.real.dtype, torch.float32))
        if grad_sum is not None and self._step.differentiable:
            grad_sum.requires_grad_()
        counts: Counts = {}
        if update is not None:
            restarts_in_graph = False
            if update.restart:
                state = update.rule.init(vector)
                self._bindings.clear()  # init may be the user's code
                # After step 0 the vector has no history, so only the graph can differentiate a state made from it.
                restarts_in_graph = self._index > 0 and any(tensor.requires_grad for tensor in tensors_in(state))
                state = _differentiable_copies(state)
            rule, state, counts = self._rule_for_graph(update.rule, state, vector)
            update, state = Update(rule, restarts_in_graph, update.batch_count), None if restarts_in_graph else state
        return Microstep(gradient, batch, scale, update), LoopState(vector, state, grad_sum, carry), counts

    def _rule_for_graph(self, rule: UpdateRule, state: PyTree, vector: Tensor) -> RuleForCompiler:
        """``rule.for_compiler``, which gives the same rule at every step for an optimizer that has no schedule."""
        if rule is self._steady_rule[0] and not is_counting(state):
            return RuleForCompiler(self._steady_rule[1], state, {})
        result = rule.for_compiler(state, vector)
        if rule.is_built_in and not result.next_counts:
            self._steady_rule = rule, result.rule
        return result

    def finish(self, end: LoopState, aux: PyTree) -> tuple[LoopState, PyTree]:
        if self._cuda_graphs is not None:
            with deterministic_kernels():
                self._refuse_later_use(self._cuda_graphs.check_replays())
        return self._step.finish(*((end, aux) if self._tape is None else self._tape.attach(end, aux)))


def _for_buffer(device: torch.device, tensor: Tensor) -> Tensor:
    """Return ``tensor`` on ``device``, with strides that ``clone`` keeps. A CUDA graph would freeze a CPU tensor."""
    if tensor.device == device:
        return tensor if tensor.is_contiguous() else tensor.clone()
    if tensor.dim() or tensor.requires_grad:
        return tensor.to(device)
    return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)  # a copy would make the host wait


def _differentiable_copies(start: PyTree) -> PyTree:
    """Return plain copies that require grad, as a vector and a state are from step 1 on. One graph then serves all."""
    return map_differentiable(_differentiable_copy, start)


def _differentiable_copy(tensor: Tensor) -> Tensor:
    tensor = contiguous_copy(tensor)
    return tensor.requires_grad_() if is_inexact(tensor) and torch.is_grad_enabled() else tensor
