"""``torch.compile`` around ``run_microstep``. All loops share its graphs, and its guards choose among them."""

import re
import threading
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..._call.caches import left_by_runs
from ..._call.step_context import DeferredChecks, StepContext
from ..._ops.vocabulary_loss import LINEAR_CROSS_ENTROPY
from ..._torch.compiler import (
    SideEffects,
    allow_nodes,
    as_operations,
    compiler_error,
    global_hooks_key,
    guard_on,
    has_checkpoint,
    settings_for_steps,
)
from ..._torch.trees import map_tensors
from ..._torch.usage import UsedSpans
from ..step import LoopState, Microstep, MicrostepResult, run_microstep
from .bindings import (
    MOST_NEW_GRAPHS_IN_A_ROW,
    Binding,
    GraphRun,
    TracedRun,
    as_outputs,
    is_one_too_many,
    map_plain_tensors,
    run_graph,
)
from .graph import Graph
from .inductor import CompiledGraph
from .traced_loss import TracedBatch

# Advice, by a regular expression for the compiler's message. The first that matches is added to that.
_WAYS_OUT = {
    r"setattr.*requires_grad|Variable|_LegacyVariableBase": "In place of that, write x.requires_grad_().",
    "convert args/kwargs to proxy": "For torch.autograd.functional, use torch.autograd.grad or torch.func.",
    "differentiated Tensor|require.? grad|requires_grad": (
        "To take a gradient in the loss, pass its input in batches, and call requires_grad_() on that."
    ),
    "Random|fake_mode|numpy.random": "Draw random numbers with torch's functions, or in a generator of batches.",
    "print|[Ll]ogg|warn": "Return the values with has_aux=True, and print or log them after the loop.",
    "[Dd]ata.dependent|[Dd]ynamic (shape|slic)|item|tolist|numpy|[Uu]nbacked|non-Tensor|Could not (guard|extract)": (
        "A compiled step cannot read a tensor's value, as a branch, a random crop or a 0-D index does. Use torch.where "
        "or a 1-D index, and augment outside the loss, in a generator of batches."
    ),
    "pack_(padded_)?sequence|pad_packed_sequence": "Pad the sequences, and do not pack them.",
    "deepcopy": "If that is for the cache of a transformers model, pass use_cache=False.",
    "skipped|Unsupported (function|method)": "If that prepares the batch, do it in a generator of batches.",
}


class _ThisThread(threading.local):
    # The one that is running. Only the compiler calls ``_Backend``, so this cannot be passed to it as an argument.
    tracer: "CompilingTracer"


_thread = _ThisThread()


class CompilingTracer:
    """Runs the microsteps of one loop through the compiler, which traces those that it has no graph for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._step = 0
        self._steps_that_compiled: set[int] = set()
        # The backend leaves a run here, and ``trace`` takes it out.
        self._runs: list[tuple[_Backend, Graph, GraphRun]] = []

    def trace(self, step: int, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor]) -> TracedRun:
        self._step = step
        # If a batch is also captured by the loss, the compiler makes one argument of the two, and a binding would
        # then put the next batch in both places. So the compiler gets aliases, which nothing can have captured.
        aliases = [tensor.data.requires_grad_(tensor.requires_grad) for tensor in tensors]
        remaining = iter(aliases)
        step_context = StepContext(True, DeferredChecks())
        microstep, start = map_plain_tensors(lambda _: next(remaining), (microstep, start))
        microstep = microstep._replace(batch=TracedBatch(microstep.batch))
        result, _, step_context.half_precision, step_context.used_spans = self._call_compiled(microstep, start)
        if not self._runs:
            raise RuntimeError(
                "compile=True found the compiler switched off, as by TORCHDYNAMO_DISABLE, or a stance that forces "
                "another backend. Undo that, or leave compile=True out."
            )
        backend, graph, run = self._runs.pop()
        among_tensors = {id(alias): i for i, alias in enumerate(aliases)}
        sources = [among_tensors.get(id(argument), argument) for argument in run.arguments]
        binding = Binding(graph, sources, run.outputs, result, step_context)
        put_aside = [run.outputs[i] for i in graph.spec.differentiable_outputs if i not in binding.result_positions]
        has_side_effects = backend.side_effects.outlive_the_run()
        if has_side_effects:
            put_aside += [alias for alias in aliases if alias.requires_grad]
        elif put_aside:
            raise TypeError(
                "compile=True cannot follow the tensors that the rule's state has inside an object, such as a "
                "dataclass. Hold them in tuples, lists and dicts."
            )
        return TracedRun(binding, run._replace(arguments=binding.arguments_from(tensors)), has_side_effects, put_aside)

    def _call_compiled(self, microstep: Microstep, start: LoopState) -> "_MicrostepOutputs":
        _thread.tracer = self
        try:
            with settings_for_steps(), as_operations(torch.autograd.grad, LINEAR_CROSS_ENTROPY):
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
        message = str(error).strip().partition("from user code")[0]
        # If an operation or the loss has raised, the compiler's first line only says that.
        raised = re.search(r"\w+Error\(\[?(?:ConstantVariable\(str: )?['\"](.*?)['\"][\])]*$", message, re.MULTILINE)
        raised = raised or re.search("User-inserted graph break. Message: (?!None)(.*)", message)
        problem = (raised[1] if raised else message.partition("\n")[0]).rstrip(".")
        explanation = " ".join([problem, *re.findall("Explanation: (.*)", "" if raised else message)])
        ways_out = [advice for words, advice in _WAYS_OUT.items() if re.search(words, explanation)]
        return RuntimeError(
            " ".join([f"compile=True cannot compile step {self._step}: {problem}.", *ways_out[:1]])
            + " The traceback above shows the line. Run without compile=True to see any error of the loss itself."
        )

    def make_graph(self, module: GraphModule, arguments: Sequence[Tensor]) -> Graph:
        self._check_new_graph(module)
        try:
            return CompiledGraph(module, arguments, self._device)
        except (RuntimeError, ValueError) as error:
            raise self._cannot_compile(error) from error

    def run_graph(self, backend: "_Backend", graph: Graph, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        run = run_graph(graph, arguments)
        self._runs.append((backend, graph, run))
        return run.outputs

    def _check_new_graph(self, module: GraphModule) -> None:
        if has_checkpoint(module):
            raise RuntimeError(
                "compile=True cannot run activation checkpoints. Turn them off, or leave compile=True out."
            )
        if is_one_too_many(self._step, self._steps_that_compiled):
            raise RuntimeError(
                f"compile=True would compile again for step {self._step}, as it did for each of the "
                f"{MOST_NEW_GRAPHS_IN_A_ROW} before. Pad the batches and the carry to one shape. If the loss or a "
                "list of rules has a Python number that changes, make it a tensor, and an index a 1-D one. For "
                "range(steps), write [None] * steps. If the loss appends to a list, return that value with "
                "has_aux=True. TORCH_LOGS=recompiles has more."
            )


# A microstep's result, its fingerprint, and its context's ``half_precision`` and ``used_spans``.
_MicrostepOutputs = tuple[MicrostepResult, Tensor, bool, UsedSpans]


def _microstep(microstep: Microstep, start: LoopState, global_hooks: str) -> _MicrostepOutputs:
    guard_on(global_hooks)
    allow_nodes()
    step_context = StepContext(True, DeferredChecks())  # nothing that is traced reads these two
    start = start._replace(state=map_tensors(Tensor.clone, start.state))  # a user's rule may write to it
    result, fingerprint = as_outputs(run_microstep(microstep, start, step_context))
    return result, fingerprint, step_context.half_precision, step_context.used_spans


@cache
def _compiled_microstep() -> Callable[[Microstep, LoopState, str], _MicrostepOutputs]:
    return torch.compile(_microstep, backend=_Backend, fullgraph=True, dynamic=False)


class _Backend:
    """The compiler makes one for each graph that it has traced, and then calls it in that graph's place."""

    def __init__(self, module: GraphModule, example_inputs: list[Tensor]) -> None:
        self.side_effects = SideEffects()
        self._module = module
        self._graph: Graph | None = None

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        tracer = _thread.tracer
        if left_by_runs and any(argument in left_by_runs for argument in arguments):
            raise RuntimeError(
                "compile=True cannot use a tensor that an earlier step or call has left behind, such as a layer's "
                "cache, which may come from other weights. Clear it in the loss, or hand it on in carry=."
            )
        if self._graph is None:
            self._graph = tracer.make_graph(self._module, arguments)
        return tracer.run_graph(self, self._graph, arguments)
