"""``unroll(compile=True)``: the same loop, with ``torch.compile`` around ``run_microstep``.

1. ``CompiledMicrostep`` has the compiler trace a microstep. Its guards run at every step of the forward pass, so a
   change in the loss, the model or the batch's shape gets a graph of its own. A schedule's values go in as tensors.
2. The compiler's backend (``compiled_graph.py``) compiles that graph twice: as it is, and together with its VJP. So
   the backward pass needs a microstep's arguments, and none of its activations.
3. In ``"full"`` mode an autograd node saves those arguments. In ``"recompute"`` mode a ``CompiledTape`` keeps all but
   the vector, the state and the carry, which come from the snapshots as usual.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from .._call.caches import left_by_runs
from .._call.step_context import DeferredChecks, StepContext
from .._optim.state import map_differentiable, with_counts
from .._recompute.replayer import Replayer, outputs_of
from .._recompute.subgraph import DetachedOutputs, ReplayMismatch, VJPRequest, differentiable_tensors
from .._recompute.tape import Tape
from .._torch.compiler import compiler_error, global_hooks_key, guard_on, has_checkpoint, sharing_graphs
from .._torch.transforms import version
from .._torch.trees import contiguous_copy, is_inexact, map_tensors, tensors_in
from .._torch.types import Gradients, PyTree
from .._torch.usage import UsedSpans
from .compiled_graph import Graph, GraphCall, loss_and_norm
from .step import LoopState, Microstep, MicrostepResult, Step, Update, run_microstep

_MOST_COMPILATIONS_IN_A_ROW = 3  # the first step, the second if SGD then has a momentum, and a short batch

# A microstep's result, its fingerprint, and its context's ``half_precision`` and ``used_spans``.
_Traced = tuple[MicrostepResult, Tensor, bool, UsedSpans]


@contextmanager
def compiled(step: Step, device: torch.device) -> Iterator[Step]:
    """A context for the whole forward pass. It gives ``step``, made to run each microstep as one compiled graph."""

    def begin(index: int, start: LoopState) -> LoopState:
        start = step.begin(index, start)
        if index:
            return start
        vector, state = _like_later_steps((start.vector, start.state))
        return LoopState(vector, state, carry=map_tensors(_differentiable_copy, start.carry))

    with sharing_graphs():
        yield step._replace(begin=begin, run=CompiledMicrostep(device, step.checks))


class CompiledResult(NamedTuple):
    result: MicrostepResult
    call: GraphCall
    arguments: Sequence[Tensor]  # of the graph
    outputs: Sequence[Tensor]


class _ThisThread(threading.local):
    # The one that is running. Only the compiler calls ``_Backend``, so this cannot be passed to it as an argument.
    step: "CompiledMicrostep"


_thread = _ThisThread()


class CompiledMicrostep:
    """Takes the place of ``run_microstep`` in one loop. All loops share the compiled graphs."""

    def __init__(self, device: torch.device, checks: DeferredChecks) -> None:
        self._device = device
        self._checks = checks
        self._step = 0
        self._steps_that_compiled: set[int] = set()
        # The backend leaves its call, arguments and outputs here, and ``run`` takes them out.
        self._calls: list[tuple[GraphCall, Sequence[Tensor], Sequence[Tensor]]] = []

    def __call__(
        self, microstep: Microstep, start: LoopState, step_context: StepContext, inplace: bool
    ) -> MicrostepResult:
        return self.run(microstep, start, step_context).result

    def run(self, microstep: Microstep, start: LoopState, step_context: StepContext) -> CompiledResult:
        scale, update = microstep.scale, microstep.update
        # A scale that is a number would be compiled in, so it becomes a tensor. But 0 stays a number: that batch's
        # loss may be NaN, and must be left out, not multiplied.
        if isinstance(scale, float) and scale != 0:
            dtype = torch.promote_types(start.vector.real.dtype, torch.float32)
            microstep = microstep._replace(scale=torch.tensor(scale, dtype=dtype))
        if update is not None:
            state = start.state
            if update.restart:
                state = _like_later_steps(update.rule.init(start.vector))
            rule, state, counts = update.rule.for_compiler(state, start.vector)
            microstep = microstep._replace(update=Update(rule, False, update.batch_count))
            start = start._replace(state=state)

        result, _, step_context.half_precision, step_context.used_spans = self._call_compiled(microstep, start)
        if not self._calls:
            raise RuntimeError(
                "compile=True found the compiler switched off, as by TORCHDYNAMO_DISABLE, or a stance that forces "
                "another backend. Undo that, or leave compile=True out."
            )
        call, arguments, outputs = self._calls.pop()
        results = set(map(id, tensors_in(result)))
        left_by_runs.update({each: None for each in outputs if each.requires_grad and id(each) not in results})
        if result.end is not None:
            self._step += 1
            result = result._replace(end=LoopState(result.end.vector, with_counts(result.end.state, counts)))
        return CompiledResult(result, call, arguments, outputs)

    def _call_compiled(self, microstep: Microstep, start: LoopState) -> _Traced:
        _thread.step = self
        try:
            return _compiled_microstep()(microstep, start, global_hooks_key())
        except compiler_error() as error:
            raise self._cannot_compile(error) from error
        except AssertionError as error:
            if "_from_numpy" not in str(error):
                raise
            raise RuntimeError(
                "compile=True cannot read a NumPy number or array that the loss captures. Convert it beforehand, with "
                "float() or torch.as_tensor."
            ) from error
        finally:
            vars(_thread).clear()

    def _cannot_compile(self, error: Exception) -> RuntimeError:
        first_line = str(error).strip().partition("\n")[0]
        return RuntimeError(
            f"compile=True cannot compile step {self._step}: {first_line}. The error above has the place. Run without "
            "compile=True to see any error of the loss itself. A compiled step cannot print, log, update buffers= "
            "that are not in carry=, or read a tensor's value, as a branch or a 0-D index does."
        )

    def make_graph(self, module: GraphModule, arguments: Sequence[Tensor]) -> Graph:
        self._check_new_graph(module)
        try:
            return Graph(module, arguments, self._device)
        except (RuntimeError, ValueError) as error:
            raise self._cannot_compile(error) from error

    def run_graph(self, graph: Graph, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        call = GraphCall(graph, self._step, self._checks)
        outputs = call.run_first(arguments)
        self._calls.append((call, arguments, outputs))
        return outputs

    def _check_new_graph(self, module: GraphModule) -> None:
        if has_checkpoint(module):
            raise RuntimeError(
                "compile=True cannot run activation checkpoints. Turn them off, or leave compile=True out."
            )
        self._steps_that_compiled.add(self._step)
        if self._steps_that_compiled.issuperset(range(self._step - _MOST_COMPILATIONS_IN_A_ROW, self._step)):
            raise RuntimeError(
                f"compile=True would compile again for step {self._step}, as it did for each of the "
                f"{_MOST_COMPILATIONS_IN_A_ROW} before. Pad the batches and the carry to one shape. If the loss or the "
                "rule reads a Python number that changes, make it a tensor, and an index a 1-D one. "
                "TORCH_LOGS=recompiles has more."
            )


def _like_later_steps(start: PyTree) -> PyTree:
    """Return plain copies that require grad, as a vector and a state are from step 1 on. One graph then serves all."""
    return map_differentiable(_differentiable_copy, start)


def _differentiable_copy(tensor: Tensor) -> Tensor:
    tensor = contiguous_copy(tensor)
    return tensor.requires_grad_() if is_inexact(tensor) and torch.is_grad_enabled() else tensor


def _microstep(microstep: Microstep, start: LoopState, global_hooks: str) -> _Traced:
    guard_on(global_hooks)
    step_context = StepContext(True, DeferredChecks())
    result = run_microstep(microstep, start, step_context)
    fingerprint = loss_and_norm(result.loss, result.grad)
    # After an update nothing reads the gradient, and as an output it would cost a vector of zeros in the backward pass.
    grad = result.grad if result.end is None else result.grad.new_empty(0)
    # The clones make each result a distinct output, which the tape finds by its id. The compiler drops needless copies.
    result = map_tensors(Tensor.clone, MicrostepResult(result.end, grad, result.loss, result.carry, result.aux))
    return result, fingerprint, step_context.half_precision, step_context.used_spans


@cache
def _compiled_microstep() -> Callable[[Microstep, LoopState, str], _Traced]:
    torch.compiler.allow_in_graph(loss_and_norm)  # so that it is one node, which Graph can find
    return torch.compile(_microstep, backend=_Backend, fullgraph=True, dynamic=False)


class _Backend:
    """The compiler makes one for each graph that it has traced, and then calls it in that graph's place."""

    def __init__(self, module: GraphModule, example_inputs: list[Tensor]) -> None:
        self._module = module
        self._graph: Graph | None = None

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        step = _thread.step
        if left_by_runs and any(argument in left_by_runs for argument in arguments):
            raise RuntimeError(
                "compile=True cannot use a tensor that an earlier step or call has left behind, such as a layer's "
                "cache, which may come from other weights. Clear it in the loss, or hand it on in carry=."
            )
        if self._graph is None:
            self._graph = step.make_graph(self._module, arguments)
        return step.run_graph(self._graph, arguments)


_PLACEHOLDER = torch.empty(0, device="cpu")


class CompiledTape(Tape):
    """A graph's arguments include the tensors that it captures, so unlike ``Tape`` it need not search for them."""

    def __init__(self, replayer: Replayer, runner: CompiledMicrostep) -> None:
        super().__init__(replayer)
        self._runner = runner

    def record(
        self, microstep: Microstep, start: LoopState, step_context: StepContext, inplace: bool
    ) -> MicrostepResult:
        records = self.replayer.records
        outcome = self._runner.run(microstep, start, step_context)
        records[-1].append(CompiledRecord(microstep, len(records) - 1, start, outcome))
        inputs = [tensor for tensor in outcome.arguments if tensor.requires_grad]
        result = outcome.result
        detached = DetachedOutputs(outputs_of(result), captured=[], node_count=0)
        outputs = detached.attach(inputs, self.vjp_of_last_record())
        return self.finish_record(outputs, result.grad.detach(), result.loss)


class CompiledRecord:
    """A graph's call and its arguments, but for the tensors of ``start``. It is a ``Record``."""

    def __init__(self, microstep: Microstep, step: int, start: LoopState, outcome: CompiledResult) -> None:
        self.step = step
        self.update = microstep.update
        self._call = outcome.call
        self.mismatch_message = outcome.call.mismatch_message

        # For each argument: the tensor itself, or its index among the start's tensors.
        in_start = {id(tensor): i for i, tensor in enumerate(tensors_in(start))}
        self._arguments = [in_start[id(t)] if id(t) in in_start else _kept(t) for t in outcome.arguments]
        self._versions = self._present_versions()

        # Where the results lie among the graph's outputs. A state's step counts are not there, and get None.
        in_outputs = {id(tensor): i for i, tensor in enumerate(outcome.outputs)}
        outputs = outputs_of(outcome.result)
        handed_on = outputs.end_or_grad, outputs.carry
        self._differentiable_positions = [in_outputs[id(tensor)] for tensor in differentiable_tensors(outputs)]
        self._output_positions = [in_outputs.get(id(tensor)) for tensor in tensors_in(handed_on)]
        self._handed_on = map_tensors(lambda tensor: _PLACEHOLDER if id(tensor) in in_outputs else tensor, handed_on)

    def _present_versions(self) -> list[int]:
        return [version(each) for each in self._arguments if isinstance(each, Tensor)]

    def _arguments_from(self, start: LoopState) -> list[Tensor]:
        start_tensors = tensors_in(start)
        return [each if isinstance(each, Tensor) else start_tensors[each] for each in self._arguments]

    def replay_values(self, start: LoopState, inplace: bool) -> MicrostepResult:
        outputs = self._call.run_again(self._arguments_from(start))
        positions = iter(self._output_positions)
        output, carry = map_tensors(lambda t: t if (i := next(positions)) is None else outputs[i], self._handed_on)
        if isinstance(output, LoopState):
            return MicrostepResult(output, _PLACEHOLDER, _PLACEHOLDER, carry, None)
        return MicrostepResult(None, output, _PLACEHOLDER, carry, None)

    def replay(self, start: LoopState, request: VJPRequest, inplace: bool) -> Callable[[], Gradients]:
        if self._present_versions() != self._versions:
            raise ReplayMismatch
        by_position = dict(zip(self._differentiable_positions, request.grad_outputs, strict=True))
        grad_outputs = tuple(by_position.get(i) for i in range(len(self._call.graph.is_differentiable)))
        return partial(self._call.vjp, self._arguments_from(start), grad_outputs)

    def summary(self) -> PyTree:
        return self._call.graph.code, self._arguments


def _kept(argument: Tensor) -> Tensor:
    """Copy a scalar, which may be a counter or a rate that is later changed in place."""
    return argument if argument.dim() or argument.requires_grad else argument.clone()
