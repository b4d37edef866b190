"""Cut the arguments of ``unroll`` into stretches, and run one from its stored start."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..._call.call import Scope
from ..._call.step_context import DeferredChecks, StepContext
from ..._errors import describe, did_you_mean
from ..._optim.base import Rule
from ..._optim.state import for_whole_vector, map_differentiable
from ..._ranks import Shard
from ..._recompute.forward_context import on_copies_of_buffers
from ..._recompute.subgraph import with_history_of
from ..._torch.autograd import Edge, metadata_of, next_node_number, node_number, walk
from ..._torch.settings import RandomState
from ..._torch.trees import copy_batch, is_inexact, map_tensors, tensors_in
from ..._torch.types import PyTree
from ..batches import batches_by_step, check_accumulate, is_count
from ..gradient import LossFunction, loss_arguments
from ..loop import RulePerStep, StepReport, needs_new_state
from ..sharded import to_dtensor, to_local
from ..step import LoopState, LossInputs
from ..unroll import LoopOptions, unroll_with
from .files import Start


class StretchResult(NamedTuple):
    leaves: list[Tensor]  # they stand for the differentiable tensors of the start
    end: LoopState
    losses: Tensor
    was_stopped: bool  # by this rank's on_step


class Stretches:
    """The steps of a run. With a ``shard``, its states are *local*: plain tensors with this rank's rows alone."""

    def __init__(
        self,
        loss_fn: LossFunction,
        batches: Sequence[PyTree],
        rule: Rule | Sequence[Rule],
        every: int | None,
        options: Mapping[str, Any],
        shard: Shard | None,
    ) -> None:
        if isinstance(batches, Mapping) or not (hasattr(batches, "__len__") and hasattr(batches, "__getitem__")):
            raise TypeError(
                f"batches must be a sequence, so that a stretch can be read again, got {describe(batches)}. Write "
                "list(batches)."
            )
        if not len(batches):
            raise ValueError("batches is empty. Give at least one.")
        if every is not None and not is_count(every):
            raise ValueError(f"every must be a whole number of steps, at least 1, got {describe(every)}.")
        known = ["every", "verify", "state", "carry", *LoopOptions.__annotations__]
        if unknown := sorted(options.keys() - set(known)):
            raise TypeError(f"StoredRun has no argument {unknown[0]!r}.{did_you_mean(unknown[0], known)}")
        self.options = LoopOptions(**{"mode": "recompute", **options})
        self.has_tape = self.options.mode == "recompute"
        self._mark = object()  # that of the latest stretch
        counts = self.options.accumulate
        check_accumulate(counts)
        self.counts = [len(step) for step in batches_by_step(range(len(batches)), counts)]  # of each step's batches
        self._first_batches = [0, *accumulate(self.counts)]
        self._loss_fn = loss_fn
        self._batches = batches
        self.rules = RulePerStep(rule)
        self.rules.at(len(self.counts) - 1)  # too few rules raise now
        self._shard = shard
        self.every = int(every or max(_FEWEST_STEPS, math.isqrt(len(self.counts))))

    def steps_of(self, stretch: int) -> range:
        return range(stretch * self.every, min((stretch + 1) * self.every, len(self.counts)))

    def run(
        self,
        start: Start,
        steps: range,
        on_step: Callable[[StepReport], object] | None,
        on_backward: Callable[[int], object] | None = None,
        *,
        values_only: bool,
    ) -> StretchResult:
        """Take the ``steps`` from ``start``. The callbacks get a step's index in the whole run."""
        was_stopped = False

        def report(local: StepReport) -> None:
            nonlocal was_stopped
            assert on_step is not None
            on_step(in_run := StepReport(steps[local.index], local.loss, local.vector))
            if was_stopped := in_run.is_stopped:
                local.stop()

        RandomState.from_data(start["random"], start["vector"].device).restore()
        first, leaves = with_new_leaves(loop_state_of(start))
        restarts = needs_new_state(self.rules, steps.start, first.state)
        first = first._replace(state=None if restarts else self.to_dtensor_state(first.state, steps.start))
        batches = _BatchRange(self._batches, range(self._first_batches[steps.start], self._first_batches[steps.stop]))
        rules = [self.rules.at(step) for step in steps]
        options = self.options._replace(
            accumulate=self.counts[steps.start : steps.stop],
            on_step=None if on_step is None else report,
            on_backward=None if on_backward is None or not self.has_tape else lambda index: on_backward(steps[index]),
        )
        loss_fn = self._loss_fn if options.compile else self._marking_loss()  # a compiled step keeps nothing unseen
        result = unroll_with(loss_fn, first, batches, rules, options, is_stretch=True, values_only=values_only)
        state = self.to_local_state(result.state, result.vector, steps.start + len(result.losses))
        return StretchResult(leaves, LoopState(result.vector, state, carry=result.carry), result.losses, was_stopped)

    def _marking_loss(self) -> LossFunction:
        """Return the loss for one run of a stretch. It marks its arguments' nodes, for ``refuse_hidden_state``."""
        self._mark = mark = object()
        loss_fn = self._loss_fn

        def marking(vector: Tensor, batch: PyTree, *carry: PyTree) -> PyTree:
            for tensor in tensors_in((vector, carry)):
                if tensor.grad_fn is not None:
                    metadata_of(tensor.grad_fn)[_MARK] = mark
            return loss_fn(vector, batch, *carry)

        return marking

    def refuse_hidden_state(self, nodes: Iterable[Node]) -> None:
        """Raise if the ``nodes`` of the latest stretch go back into another one, whose graph has been cut off."""
        if any(metadata_of(node).get(_MARK, self._mark) is not self._mark for node in nodes):
            raise RuntimeError(
                "loss_fn uses a tensor that an earlier step has computed and put aside, such as a hidden state. A "
                "StoredRun has no file of it, so the gradient would be wrong. Hand it from step to step in carry=."
            )

    def captured_by_first_loss(self, start: LoopState) -> list[Edge]:
        """Run the first loss once, and return the edges to what it captures. No generator and no buffer changes."""
        as_replay = Scope(
            higher_order=True, step_context=StepContext(differentiable=True, checks=DeferredChecks(), replaying=True)
        )
        with RandomState(start.vector.device).restored():
            batch = self._batches[0]
            first_number = next_node_number()
            inputs = LossInputs(copy_batch(batch, torch.clone), map_tensors(Tensor.detach, start.carry))
            vector = start.vector.detach().requires_grad_()
            with on_copies_of_buffers(), as_replay.entered():
                result = self._marking_loss()(*loss_arguments(vector.view_as(vector), inputs))
        new_numbers = range(first_number, next_node_number())
        roots = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None]
        return walk(roots, lambda edge: node_number(edge[0]) in new_numbers).exits

    def to_local_state(self, state: PyTree, vector: Tensor, steps_taken: int) -> PyTree:
        if self._shard is None or state is None:
            return state
        return to_local(for_whole_vector(state, vector), self.rules.at(max(steps_taken - 1, 0)), self._shard)

    def to_dtensor_state(self, state: PyTree, steps_taken: int) -> PyTree:
        if self._shard is None or state is None:
            return state
        return to_dtensor(state, self.rules.at(max(steps_taken - 1, 0)), self._shard)


# Each stretch costs a file, and its first two steps are slower than the others. So the default is not below this.
_FEWEST_STEPS = 20
_MARK = "flatparam stretch"


class _BatchRange:
    """Reads each batch only when its step comes, and has the length from which ``unroll`` places its snapshots."""

    def __init__(self, batches: Sequence[PyTree], indices: range) -> None:
        self._batches = batches
        self._indices = indices

    def __iter__(self) -> Iterator[PyTree]:
        return map(self._batches.__getitem__, self._indices)

    def __len__(self) -> int:
        return len(self._indices)


def loop_state_of(start: Start) -> LoopState:
    return LoopState(start["vector"], start["state"], carry=start["carry"])


def _map_differentiable(function: Callable[[Tensor], Tensor], start: LoopState) -> LoopState:
    vector, state = function(start.vector), map_differentiable(function, start.state)
    return LoopState(vector, state, carry=map_tensors(lambda t: function(t) if is_inexact(t) else t, start.carry))


def differentiable_in(start: LoopState) -> list[Tensor]:
    """Return the tensors for which ``Backward`` has a cotangent."""
    tensors = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    _map_differentiable(note, start)
    return tensors


def without_values(tensor: Tensor) -> Tensor:
    """Return a tensor of that shape that takes no memory."""
    return tensor.new_zeros(()).expand(tensor.shape)


def with_new_leaves(start: LoopState) -> tuple[LoopState, list[Tensor]]:
    """Return ``start`` as a function of new leaves, and those. The graph keeps them alive, so they have no values."""
    leaves: list[Tensor] = []

    def with_leaf(tensor: Tensor) -> Tensor:
        leaves.append(without_values(tensor).requires_grad_())
        return with_history_of([leaves[-1]], [tensor])[0]

    return _map_differentiable(with_leaf, start), leaves
