"""Run a microstep as one compiled graph."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..._call.deferred_checks import DeferredChecks
from ..._call.step_context import StepContext
from ..._rules.state import map_differentiable, with_counts
from ..._torch.compiler import compiler_error, has_checkpoint
from ..._torch.transforms import map_tensors
from ..._torch.types import PyTree
from ..microstep import Carry, Microstep, MicrostepResult, Update, run_microstep
from .graph import Graph, GraphCall, loss_and_norm

_MOST_COMPILATIONS_IN_A_ROW = 3  # the first step, the second if SGD then has a momentum, and a short batch


class CompiledResult(NamedTuple):
    result: MicrostepResult
    call: GraphCall
    arguments: Sequence[Tensor]  # of the graph
    outputs: Sequence[Tensor]


class _ThisThread(threading.local):
    step: "CompiledStep"  # the one that is running. The compiler calls the backend, so it cannot be an argument


_thread = _ThisThread()


class CompiledStep:
    """Takes the place of ``run_microstep`` in one loop. All loops share the compiled graphs."""

    def __init__(self, device: torch.device, checks: DeferredChecks) -> None:
        self._device = device
        self._checks = checks
        self._step = 0
        self._steps_that_compiled: set[int] = set()
        # The backend leaves its call, arguments and outputs here, and ``run`` takes them out.
        self._calls: list[tuple[GraphCall, Sequence[Tensor], Sequence[Tensor]]] = []

    def __call__(
        self, microstep: Microstep, carry: Carry, step_context: StepContext, inplace: bool = False
    ) -> MicrostepResult:
        return self.run(microstep, carry, step_context).result

    def run(self, microstep: Microstep, carry: Carry, step_context: StepContext) -> CompiledResult:
        objective, update = microstep.objective, microstep.update
        # A number would be compiled in. 0 stays one, because such a batch's loss may be NaN and is not multiplied.
        if isinstance(objective.scale, float) and objective.scale != 0:
            scale = torch.tensor(objective.scale, dtype=torch.promote_types(carry.vector.real.dtype, torch.float32))
            microstep = microstep._replace(objective=objective._replace(scale=scale))
        if update is not None:
            state = carry.state
            if update.restart:
                state = like_later_steps(update.rule.init(carry.vector))
            rule, state, counts = update.rule.for_compiler(state, carry.vector)
            microstep = microstep._replace(update=Update(rule, False, update.batch_count))
            carry = carry._replace(state=state)

        result = self._call_compiled(microstep, carry)
        call, arguments, outputs = self._calls.pop()
        step_context.half_precision |= call.graph.has_half_precision
        if result.carry is not None:
            self._step += 1
            result = result._replace(carry=Carry(result.carry.vector, with_counts(result.carry.state, counts)))
        return CompiledResult(result, call, arguments, outputs)

    def _call_compiled(self, microstep: Microstep, carry: Carry) -> MicrostepResult:
        _thread.step = self
        try:
            return _compiled_microstep()(microstep, carry)[0]
        except compiler_error() as error:
            raise self._cannot_compile(error) from error
        finally:
            vars(_thread).clear()

    def _cannot_compile(self, error: Exception) -> RuntimeError:
        first_line = str(error).strip().partition("\n")[0]
        return RuntimeError(
            f"compile=True cannot compile step {self._step}: {first_line}. The error above has the place. Run without "
            "compile=True to see any error of the loss itself. A compiled step cannot print, log, update buffers=, or "
            "read a tensor's value, as a branch or a 0-D index does."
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
                f"{_MOST_COMPILATIONS_IN_A_ROW} before. Pad the batches to one shape. If the loss or the rule reads a "
                "Python number that changes, make it a tensor, and an index a 1-D one. TORCH_LOGS=recompiles has more."
            )


def like_later_steps(start: PyTree) -> PyTree:
    """Return plain copies that require grad, as a vector and a state are from step 1 on. One graph then serves all."""

    def convert(tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        return tensor if tensor.requires_grad else tensor.requires_grad_(torch.is_grad_enabled())

    return map_differentiable(convert, start)


def _microstep(microstep: Microstep, carry: Carry) -> tuple[MicrostepResult, Tensor]:
    result = run_microstep(microstep, carry, None)
    fingerprint = loss_and_norm(result.loss, result.grad)
    # After an update nothing reads the gradient, and as an output it would cost a vector of zeros in the backward pass.
    grad = result.grad if result.carry is None else result.grad.new_empty(0)
    # The clones make each result a distinct output, which the tape finds by its id. The compiler drops needless copies.
    return map_tensors(Tensor.clone, MicrostepResult(result.carry, grad, result.loss, result.aux)), fingerprint


@cache
def _compiled_microstep() -> Callable[[Microstep, Carry], tuple[MicrostepResult, Tensor]]:
    torch.compiler.allow_in_graph(loss_and_norm)  # so that it is one node, which Graph can find
    return torch.compile(_microstep, backend=_Backend, fullgraph=True, dynamic=False)


class _Backend:
    """The compiler makes one for each graph that it has traced, and then calls it in that graph's place."""

    def __init__(self, module: GraphModule, example_inputs: list[Tensor]) -> None:
        self._module = module
        self._graph: Graph | None = None

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        step = _thread.step
        if self._graph is None:
            self._graph = step.make_graph(self._module, arguments)
        return step.run_graph(self._graph, arguments)
