"""How a microstep's tensors go into a graph, and how its result is put together from the graph's outputs."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._call.step_context import StepContext
from ..._optim.base import UpdateRule
from ..._torch.settings import RandomState
from ..._torch.trees import contiguous_copy, is_sequence, map_tensors, sequence_like, tensors_in
from ..._torch.types import PyTree
from ..step import LoopState, Microstep, MicrostepResult
from .graph import Graph, loss_and_norm

_VALUE_TYPES = frozenset([type(None), bool, int, float, str, torch.Size])


def signature_of(tree: PyTree, tensors: list[Tensor]) -> Hashable:
    """Return all that a graph can know of ``tree`` but its plain tensors' values. Add those tensors to ``tensors``."""
    if _is_plain_tensor(tree):
        tensors.append(tree)
        return tree.shape, tree.stride(), tree.dtype, tree.device, tree.requires_grad
    kind = type(tree)
    items: Collection[object]
    if kind is dict:
        keys, items = tuple(tree), tree.values()
    elif is_sequence(tree):
        keys, items = (), tree
    elif isinstance(tree, UpdateRule):
        keys, items = (), tree.fields().values()
    elif kind is slice:
        keys, items = (), (tree.start, tree.stop, tree.step)
    else:
        return _Identity(tree)
    # The types tell 1 from 1.0 and from True.
    parts = [item if type(item) in _VALUE_TYPES else signature_of(item, tensors) for item in items]
    return cast(Hashable, (kind, keys, *map(type, items), *parts))


def map_plain_tensors(function: Callable[[Tensor], Tensor], tree: PyTree) -> PyTree:
    """Return ``tree`` with ``function`` applied to the tensors that ``signature_of`` lists, in that order."""
    kind = type(tree)
    if _is_plain_tensor(tree):
        return function(tree)
    if is_sequence(tree):
        return sequence_like(tree, [map_plain_tensors(function, item) for item in tree])
    if kind is dict:
        return {key: map_plain_tensors(function, item) for key, item in tree.items()}
    return kind(**map_plain_tensors(function, tree.fields())) if isinstance(tree, UpdateRule) else tree


def _is_plain_tensor(value: PyTree) -> bool:
    """Whether the shape, the strides, the dtype and the device tell all of ``value`` but its entries."""
    is_dense = (type(value) is Tensor or type(value) is Parameter) and value.layout == torch.strided
    return is_dense and not (vars(value) or value.is_conj() or value.is_neg() or value.is_nested)


class _Identity:
    """Equals another for the very same object. It keeps that object alive, so that no other can get its id."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


class GraphRun(NamedTuple):
    """One run of a graph in the forward pass."""

    arguments: Sequence[Tensor]
    outputs: Sequence[Tensor]  # without history
    random_state: RandomState | None  # from before the run, if the graph draws random numbers


def run_graph(graph: Graph, arguments: Sequence[Tensor]) -> GraphRun:
    random_state = RandomState(graph.spec.device, only_torch=True) if graph.spec.uses_rng else None
    with torch.no_grad():
        # The compiler may return one tensor for two equal outputs, of which only one is differentiable.
        return GraphRun(arguments, [output.detach() for output in graph.forward(arguments)], random_state)


# The vector, the sum of a step's earlier gradients, and each tensor of the state and of the carry lie in a *register*,
# which has a name. A microstep reads some, and writes those for the next.
VECTOR = "vector"
GRAD_SUM = "grad_sum"

_PLACEHOLDER = torch.empty(0, device="cpu")


class Binding:
    """Runs ``graph`` for a microstep that has the signature of the one from which this was made.

    Args:
        sources: For each of the graph's arguments: its position among the tensors that ``signature_of`` lists, or the
            tensor that the loss captures.
        outputs: The graph's outputs in that microstep's run. Each tensor of ``result`` is one of them.
        step_context: What its loss has done.
    """

    def __init__(
        self,
        graph: Graph,
        sources: Sequence[int | Tensor],
        outputs: Sequence[Tensor],
        result: MicrostepResult,
        step_context: StepContext,
    ) -> None:
        self.graph = graph
        self.half_precision = step_context.half_precision
        self.used_spans = step_context.used_spans
        self.ddp_check_hook = step_context.ddp_check_hook
        self._sources = sources

        among_outputs = {id(output): i for i, output in enumerate(outputs)}

        def positions(tree: PyTree) -> list[int]:
            return [among_outputs[id(tensor)] for tensor in tensors_in(tree)]

        self.result_positions = positions(result)
        self._result_template = map_tensors(lambda _: _PLACEHOLDER, result)
        self._to_require_grad = set(graph.spec.differentiable_outputs) & set(
            positions((result.end, result.carry, result.aux))
        )
        self.aux_positions = positions(result.aux)
        self.grad_position = positions(result.grad)[0] if result.end is None else None  # it is added to GRAD_SUM
        # For each register that the microstep writes: the position of that output.
        self.writes = {f"carry {i}": position for i, position in enumerate(positions(result.carry))}
        if result.end is not None:
            self.writes[VECTOR] = positions(result.end.vector)[0]
            self.writes |= {f"state {i}": position for i, position in enumerate(positions(result.end.state))}

    def arguments_from(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[source] if type(source) is int else source for source in self._sources]  # type: ignore[misc]

    def captured_positions(self) -> list[int]:
        return [i for i, source in enumerate(self._sources) if not isinstance(source, int)]

    def result_from(self, outputs: Sequence[Tensor]) -> MicrostepResult:
        """Return the microstep's result. What is differentiable requires grad, but has no history."""
        for position in self._to_require_grad:
            outputs[position].requires_grad_()
        positions = iter(self.result_positions)
        return map_tensors(lambda _: outputs[next(positions)], self._result_template)


class TracedRun(NamedTuple):
    """A microstep's run through a tracer, which has run the user's Python or checked that it has not changed."""

    binding: Binding
    run: GraphRun
    has_side_effects: bool = False  # whether the compiler has seen it change a Python object
    put_aside: Sequence[Tensor] = ()  # the differentiable tensors that it may have stored there


def as_outputs(result: MicrostepResult) -> tuple[MicrostepResult, Tensor]:
    """Return ``result`` as a graph gives it, and its fingerprint."""
    # After an update nothing reads the gradient, and as an output it would cost a vector of zeros in the backward pass.
    grad = result.grad if result.end is None else result.grad.detach().new_empty(0)
    # The copies make each result a distinct output, which a binding finds by its id, and with the strides that it will
    # have after a snapshot on disk. Inductor drops the needless ones.
    copies = map_tensors(contiguous_copy, MicrostepResult(result.end, grad, result.loss, result.carry, result.aux))
    return copies, loss_and_norm(result.loss, result.grad)


MOST_NEW_GRAPHS_IN_A_ROW = 3  # the first step, the second if SGD then has a momentum, and a short batch


def is_one_too_many(step: int, steps_with_new_graphs: set[int]) -> bool:
    """Note that ``step`` needs a new graph. Return whether so many before it did that every step seems to."""
    steps_with_new_graphs.add(step)
    return steps_with_new_graphs.issuperset(range(step - MOST_NEW_GRAPHS_IN_A_ROW, step))


class Tracer(Protocol):
    def trace(self, step: int, microstep: Microstep, start: LoopState, tensors: Sequence[Tensor]) -> TracedRun:
        """Run a microstep of the step number ``step``, for which ``signature_of`` has listed ``tensors``."""
