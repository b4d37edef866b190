"""``unroll(cuda_graph=True)``: a microstep and its VJP are each one CUDA graph.

A CUDA graph launches the kernels that it has recorded, on the memory that they had. So the microstep's own tensors are
copied into buffers that stay in place, and the tensors in the loss's closure are read where they lie.

A replay runs none of the user's Python. So the first and the last microstep of each signature also run through
a tracer: the compiler, or ``EagerTracer``. Each must then launch the same kernels on the same captured memory as the
CUDA graph does, and give the same fingerprint. By that test a later loop also knows that it can use the same graphs.
"""

import threading
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.cuda_graphs import CannotCapture, capture, copy_all, precision_settings
from ..._torch.settings import RandomState
from ..._torch.transforms import version
from ..._torch.types import Gradients, PyTree
from ..step import LoopState, Microstep
from .bindings import MOST_NEW_GRAPHS_IN_A_ROW, GraphRun, TracedRun, Tracer, is_one_too_many, run_graph
from .graph import Graph
from .python_state import PythonState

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
        static_arguments = [buffers.get(i, argument) for i, argument in enumerate(arguments)]
        with torch.no_grad():
            self._forward, self._outputs = capture(lambda: graph.forward(static_arguments), self.spec.device)
            if has_vjp and self.spec.differentiable_outputs:
                self._grad_outputs = self.spec.materialize_grads([None] * len(self.spec.differentiable_outputs))
                self._vjp, (self._fingerprint, self._grads) = capture(
                    lambda: graph.vjp(static_arguments, self._grad_outputs), self.spec.device, self._forward.pool()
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


class _Replay(NamedTuple):
    step: int
    microstep: Microstep
    start: LoopState
    tensors: Sequence[Tensor]  # that ``signature_of`` has listed
    run: GraphRun
    versions: list[int]  # of the run's arguments


class _Attempt(NamedTuple):
    """A microstep's run without a CUDA graph."""

    traced: TracedRun
    key: Hashable  # of the CUDA graph that would repeat it
    changed: set[str]  # the names of the Python variables that it has changed


class CapturingTracer:
    """Wraps the ``tracer`` of one loop, and replaces each graph that it gives with CUDA graphs."""

    def __init__(self, tracer: Tracer, device: torch.device, *, has_vjp: bool) -> None:
        self._tracer = tracer
        self._device = device
        self._has_vjp = has_vjp
        self._traced_steps: set[int] = set()
        self._unchecked: dict[Graph, _Replay] = {}  # the latest replay of each graph, in the order in which they ran
        self._graphs: dict[Hashable, _ReplayedGraph] = {}
        self._known = {key: graph for graphs in list(_recent_graphs) for key, graph in graphs.items()}
        _recent_graphs.append(self._graphs)

    def trace(self, step: int, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor]) -> TracedRun:
        self._check_not_every_step(step, microstep.batch)
        self.check_replays()  # a short last batch must not hide a change that the earlier ones have missed
        random_state = RandomState(self._device)
        last = None
        for _ in range(3):  # one run may fill caches, and the next two must match
            with random_state.restored(), self._explaining(step):
                traced, key, _ = attempt = self._attempt(step, microstep, start, tensors, last)
                binding, expected = traced.binding, traced.run
                if has_captured := last is not None and key == last.key:
                    fixed = binding.captured_positions()
                    self._known[key] = _ReplayedGraph(binding.graph, expected.arguments, fixed, key, self._has_vjp)
            if key in self._known:
                run = run_graph(self._known[key], expected.arguments)
                if _agree(self._known[key], run, expected):
                    binding.graph = self._graphs[key] = self._known[key]
                    return traced._replace(run=run)
                random_state.restore()
            if has_captured:
                raise RuntimeError(
                    f"cuda_graph=True replayed step {step} and got another result than without a graph. The loss may "
                    "run a kernel that is not deterministic, or on a stream of its own. Leave cuda_graph=True out."
                )
            last = attempt
        with self._explaining(step):
            raise CannotCapture(
                "does something else each time it runs, such as reading an iterator or what it has put aside. Pass "
                "what changes as a tensor, in batches or in carry="
            )

    def note_replay(
        self, graph: Graph, step: int, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor], run: GraphRun
    ) -> None:
        self._unchecked.pop(graph, None)
        self._unchecked[graph] = _Replay(step, microstep, start, tensors, run, list(map(version, run.arguments)))

    def check_replays(self) -> Sequence[Tensor]:
        """Raise unless the user's Python would still do what each graph did last. Return what it has put aside."""
        replays, self._unchecked = self._unchecked, {}
        return [tensor for graph, replay in replays.items() for tensor in self._check(graph, replay).put_aside]

    def _check(self, graph: Graph, replay: _Replay) -> TracedRun:
        step, microstep, start, tensors, run, versions = replay
        random_state = run.random_state or RandomState(self._device, only_torch=True)
        has_same_values = versions == list(map(version, run.arguments))  # on_step may have changed a tensor in place
        last = None
        for _ in range(2):  # the first may fill a cache that has been cleared since
            with random_state.restored(), self._explaining(step):
                traced, key, changed = attempt = self._attempt(step, microstep, start, tensors, last)
            is_same = key == graph.key and (not has_same_values or _agree(graph, run, traced.run))
            if is_same and (last is not None or not changed):
                return traced
            last = attempt
        raise RuntimeError(
            f"cuda_graph=True replayed step {step}, but the loss or the rule now does something else than when it was "
            "captured. A replay runs no Python, and so misses any change of a variable or of a model's mode. Pass "
            "what changes as a tensor, in batches or in carry=, or give each part of the run its own loop."
        )

    def _attempt(
        self, step: int, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor], last: _Attempt | None
    ) -> _Attempt:
        on_host, python_state = RandomState(torch.device("cpu")), PythonState(microstep.gradient)
        traced = self._tracer.trace(step, microstep, start, tensors)
        if on_host.has_advanced():
            raise CannotCapture("draws random numbers on the host. Draw them with torch, on the vector's device")
        changed = python_state.changed()
        if last is not None and (names := changed & last.changed):  # what changes only once is a cache
            raise CannotCapture(
                f"changes {min(names)!r} each time it runs, and no replay would. Count with a tensor in carry=, and "
                "collect values with has_aux=True"
            )
        places = tuple(self._place_of(traced.run.arguments[i]) for i in traced.binding.captured_positions())
        stream = torch.get_device_module(self._device).current_stream(self._device)  # two would race for the buffers
        return _Attempt(
            traced, (traced.binding.graph.key, places, precision_settings(), stream, self._has_vjp), changed
        )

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
                "cuda_graph=True out. The traceback above shows the line."
            ) from error

    def _check_not_every_step(self, step: int, batch: PyTree) -> None:
        if is_one_too_many(step, self._traced_steps):
            is_mapping = isinstance(batch, Mapping) and type(batch) is not dict
            hint = f" A {type(batch).__name__} is no dict: write dict(batch)." if is_mapping else ""
            raise RuntimeError(
                f"cuda_graph=True would need a new graph for step {step}, as for each of the "
                f"{MOST_NEW_GRAPHS_IN_A_ROW} before. Batches and the carry must keep one shape, and hold only "
                "tensors in tuples, lists and dicts. Leave out ids and texts. For range(steps), write [None] * steps. "
                f"In a list of rules, only the rates and tensors may differ.{hint}"
            )


def _agree(graph: Graph, first: GraphRun, second: GraphRun) -> bool:
    found, expected = (run.outputs[graph.spec.fingerprint_position] for run in (first, second))
    return bool(torch.isclose(found, expected, max(graph.spec.tolerance, _TOLERANCE), 0, equal_nan=True).all())
