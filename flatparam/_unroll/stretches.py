"""Cut the arguments of ``unroll`` into stretches, and run one from its stored start."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import describe, did_you_mean
from .._optim.base import Rule
from .._optim.state import for_whole_vector, map_differentiable
from .._ranks import Shard
from .._recompute.subgraph import with_history_of
from .._torch.settings import RandomState
from .._torch.types import PyTree
from .batches import batches_by_step, check_accumulate, is_count
from .gradient import LossFunction
from .loop import Progress, RulePerStep, asks_to_stop
from .sharded import to_dtensor, to_local
from .stored_files import Start
from .unroll import LoopOptions, unroll_with


class StretchResult(NamedTuple):
    """Leaves that stand for the vector and the state at a stretch's start, and its end as a function of those."""

    start: list[Tensor]
    vector: Tensor
    state: PyTree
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
        known = ["every", *LoopOptions.__annotations__]
        if unknown := sorted(options.keys() - set(known)):
            raise TypeError(f"StoredRun has no argument {unknown[0]!r}.{did_you_mean(unknown[0], known)}")
        self._options = LoopOptions(**{"mode": "recompute", **options})
        counts = self._options.accumulate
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
        on_step: Callable[[Progress], object] | None = None,
        on_backward: Callable[[int], object] | None = None,
        *,
        values_only: bool,
    ) -> StretchResult:
        """Take the ``steps`` from ``start``. The callbacks get a step's index in the whole run."""
        was_stopped = False

        def report_step(progress: Progress) -> bool:
            nonlocal was_stopped
            was_stopped = on_step is not None and asks_to_stop(on_step(progress._replace(index=steps[progress.index])))
            return was_stopped

        leaves: list[Tensor] = []

        def with_leaf(tensor: Tensor) -> Tensor:
            # The graph keeps a leaf alive, so this one has no memory.
            leaves.append(tensor.new_zeros(()).expand(tensor.shape).requires_grad_())
            return with_history_of([leaves[-1]], [tensor])[0]

        RandomState.from_data(start["random"], start["vector"].device).restore()
        vector = with_leaf(start["vector"])
        state = self.to_dtensor_state(map_differentiable(with_leaf, start["state"]), steps.start)
        if steps.start and self.rules.at(steps.start).state_kind() != self.rules.at(steps.start - 1).state_kind():
            state = None  # as in unroll, another kind of rule starts with a new state
        batches = _BatchRange(self._batches, range(self._first_batches[steps.start], self._first_batches[steps.stop]))
        rules = [self.rules.at(step) for step in steps]
        options = self._options._replace(
            accumulate=self.counts[steps.start : steps.stop],
            on_step=None if on_step is None else report_step,
            on_backward=None if on_backward is None else lambda index: on_backward(steps[index]),
        )
        result = unroll_with(self._loss_fn, vector, batches, rules, state, options, values_only=values_only)
        end_state = self.to_local_state(result.state, result.vector, steps.start + len(result.losses))
        return StretchResult(leaves, result.vector, end_state, result.losses, was_stopped)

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


class _BatchRange:
    """Reads each batch only when its step comes, and has the length from which ``unroll`` places its snapshots."""

    def __init__(self, batches: Sequence[PyTree], indices: range) -> None:
        self._batches = batches
        self._indices = indices

    def __iter__(self) -> Iterator[PyTree]:
        return map(self._batches.__getitem__, self._indices)

    def __len__(self) -> int:
        return len(self._indices)


def differentiable_in(vector: Tensor, state: PyTree) -> list[Tensor]:
    """Return the tensors for which ``Backward`` has a cotangent."""
    tensors = [vector]

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_differentiable(note, state)
    return tensors
