"""``unroll(cuda_graph=True)``: a microstep and its VJP are each one CUDA graph.

A CUDA graph launches the kernels that it has recorded, on the memory that they had. So the microstep's own tensors are
copied into buffers that stay in place, and the tensors that the loss captures are read where they lie.

A replay runs none of the user's Python. So the first microstep of each signature, and the loop's last, also run through
a tracer: the compiler, or ``EagerTracer``. Each must then launch the same kernels on the same captured memory as the
CUDA graph does, and give the same fingerprint. By that test a later loop also knows that it can use the same graphs.
"""

import threading
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.cuda_graphs import CannotCapture, capture, copy_all
from ..._torch.settings import RandomState
from ..._torch.types import Gradients
from ..step import LoopState, Microstep
from .bindings import GraphRun, TracedRun, run_graph
from .compiler import Tracer
from .eager import EagerTracer
from .graph import Graph

_MOST_TRACED_STEPS_IN_A_ROW = 3  # the first step, the second if SGD then has a momentum, and a short batch
_TOLERANCE = 1e-3  # a few kernels add in another order each time


class _ReplayedGraph(Graph):
    """The CUDA graphs of ``graph``, which share their buffers and their memory. It keeps no captured tensor alive."""

    def __init__(
        self, graph: Graph, arguments: Sequence[Tensor], fixed: Sequence[int], key: Hashable, has_vjp: bool
    ) -> None:
        self.spec, self.key, self.fixed_arguments = graph.spec, key, frozenset(fixed)
        self._copied = [i for i in range(len(arguments)) if i not in self.fixed_arguments]
        self._buffers = [arguments[i].detach().clone() for i in self._copied]
        self._lock = threading.Lock()
        buffers = dict(zip(self._copied, self._buffers, strict=True))
        in_place = [buffers.get(i, argument) for i, argument in enumerate(arguments)]
        with torch.no_grad():
            self._forward, self._outputs = capture(lambda: graph.forward(in_place), self.spec.device)
            if has_vjp and self.spec.differentiable_outputs:
                self._grad_outputs = self.spec.dense([None] * len(self.spec.differentiable_outputs))
                self._vjp, (self._fingerprint, self._grads) = capture(
                    lambda: graph.vjp(in_place, self._grad_outputs), self.spec.device, self._forward.pool()
                )

    # The next replay of either graph overwrites the results, so each method returns copies.

    def forward(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        with self._lock:
            copy_all(self._buffers, [arguments[i] for i in self._copied])
            self._forward.replay()
            return [output.clone() for output in self._outputs]

    def vjp(self, arguments: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        with self._lock:
            given = [*[arguments[i] for i in self._copied], *grad_outputs]
            copy_all([*self._buffers, *self._grad_outputs], given)
            self._vjp.replay()
            return self._fingerprint.clone(), tuple(None if grad is None else grad.clone() for grad in self._grads)


# The graphs of the last two loops, by key. Each holds the memory of one step, so older ones are dropped. Two, because
# a program often has one loop with gradients and one without.
_recent_graphs: deque[dict[Hashable, _ReplayedGraph]] = deque(maxlen=2)


class LastMicrostep(NamedTuple):
    step: int
    microstep: Microstep
    start: LoopState
    tensors: Sequence[Tensor]  # that ``signature_of`` has listed
    graph: Graph
    run: GraphRun


class CudaGraphs:
    """Gives bindings to CUDA graphs for one loop, where its ``tracer`` gives bindings to other graphs."""

    def __init__(self, tracer: Tracer | EagerTracer, device: torch.device, *, has_vjp: bool) -> None:
        self._tracer = tracer
        self._device = device
        self._has_vjp = has_vjp
        self._traced_steps: set[int] = set()
        self._graphs: dict[Hashable, _ReplayedGraph] = {}
        self._known = {key: graph for graphs in list(_recent_graphs) for key, graph in graphs.items()}
        _recent_graphs.append(self._graphs)

    def run(self, step: int, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor]) -> TracedRun:
        """Run a microstep whose signature is new in this loop."""
        self._check_not_every_step(step)
        random_state = RandomState(self._device)
        last_key = None
        # A first run may fill caches, and so differ from all later ones. So a new graph takes two equal runs.
        for _ in range(3):
            with random_state.restored(), self._explaining(step):
                traced, key = self._trace(step, microstep, start, tensors)
                binding, expected, _ = traced
                if is_new := key == last_key:
                    fixed = binding.captured_positions()
                    self._known[key] = _ReplayedGraph(binding.graph, expected.arguments, fixed, key, self._has_vjp)
            if key in self._known:
                run = run_graph(self._known[key], expected.arguments)
                if _agree(self._known[key], run, expected):
                    binding.graph = self._graphs[key] = self._known[key]
                    return traced._replace(run=run)
                random_state.restore()
            if is_new:
                raise RuntimeError(
                    f"cuda_graph=True replayed step {step} and got another result than without a graph. The loss may "
                    "run a kernel that is not deterministic, or on a stream of its own. Leave cuda_graph=True out."
                )
            last_key = key
        with self._explaining(step):
            raise CannotCapture(
                "does something else each time it runs, such as reading a counter or what it has put aside. Pass what "
                "changes as a tensor, in batches or in carry="
            )

    def check_last(self, last: LastMicrostep) -> TracedRun:
        """Raise unless the user's Python would still do what the ``last`` replay has done."""
        random_state = last.run.random_state or RandomState(self._device, only_torch=True)
        for _ in range(2):  # a cache may have been cleared since
            with random_state.restored(), self._explaining(last.step):
                traced, key = self._trace(last.step, last.microstep, last.start, last.tensors)
            if key == last.graph.key and _agree(last.graph, last.run, traced.run):
                return traced
        raise RuntimeError(
            f"cuda_graph=True replayed step {last.step}, but the loss or the rule now does something else than when it "
            "was captured. A replay runs no Python, and so misses any change of a variable, a counter or a model's "
            "mode. Pass what changes as a tensor, in batches or in carry=, or give each part of the run its own loop."
        )

    def _trace(
        self, step: int, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor]
    ) -> tuple[TracedRun, Hashable]:
        """Run the microstep without a CUDA graph. Return that run, and the key of the graph that would repeat it."""
        on_host = RandomState(torch.device("cpu"))
        traced = self._tracer.run(step, microstep, start, tensors)
        if on_host.has_advanced():
            raise CannotCapture("draws random numbers on the host. Draw them with torch, on the vector's device")
        captured = [traced.run.arguments[i] for i in traced.binding.captured_positions()]
        places = tuple(map(self._place_of, captured))
        stream = torch.get_device_module(self._device).current_stream(self._device)  # two would race for the buffers
        return traced, (traced.binding.graph.key, places, stream, self._has_vjp)

    def _place_of(self, captured: Tensor) -> Hashable:
        if captured.device == self._device:
            return captured.data_ptr()
        if captured.requires_grad or not captured.is_cpu:
            raise CannotCapture(f"captures a tensor on {captured.device}. Move it to {self._device}")
        return repr(captured.tolist())  # the graph has recorded its values

    @contextmanager
    def _explaining(self, step: int) -> Iterator[None]:
        try:
            yield
        except CannotCapture as error:
            raise RuntimeError(
                f"cuda_graph=True cannot capture step {step}, because the loss or the rule {error}. Or leave "
                "cuda_graph=True out. The error above has the place."
            ) from error

    def _check_not_every_step(self, step: int) -> None:
        self._traced_steps.add(step)
        if self._traced_steps.issuperset(range(step - _MOST_TRACED_STEPS_IN_A_ROW, step)):
            raise RuntimeError(
                f"cuda_graph=True would need a new graph for step {step}, as for each of the "
                f"{_MOST_TRACED_STEPS_IN_A_ROW} before. Batches and the carry must keep one shape, and hold only "
                "tensors in tuples, lists and dicts, and values that stay the same. For range(steps), write "
                "[None] * steps. In a list of rules, only the rates and tensors may differ."
            )


def _agree(graph: Graph, first: GraphRun, second: GraphRun) -> bool:
    found, expected = (run.outputs[graph.spec.fingerprint_position] for run in (first, second))
    return bool(torch.isclose(found, expected, max(graph.spec.tolerance, _TOLERANCE), 0, equal_nan=True).all())
