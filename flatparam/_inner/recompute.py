"""Keep an unrolled loop's graph but not its activations, and replay a step when backward reaches it.

The graph is the one that ``mode="full"`` builds, so every tensor that a step uses gets its gradient, whether
or not anyone knows of it. Only the tensors saved in that graph are dropped. ``torch.utils.checkpoint`` does
much the same, but would also replay each step for its inner gradient, and update buffers twice.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._call.scope import InnerStep
from .._torch.heap import Trimmer
from .._torch.transforms import tensors_in, tree_map_only
from .replay import Conditions, buffers_restored
from .stage import Carry, Outcome

Stage = Callable[[Carry, InnerStep], Outcome]

# Each of the first steps keeps its starting point. Later ones keep fewer and fewer, and reach the rest by
# running forward again, so that long loops trade some time for memory that grows slower than their length.
_STEPS_PER_STRIDE = 128
_BUCKETS = 61  # a prime, so that no weight's rows line up with them


class Tape:
    """Records the stages of one loop, and holds all that they know of the user's objects.

    Those may hold the result in turn, and Python's collector cannot look inside a graph for that cycle. It can look at
    a tensor's own node. So the results' nodes hold the tape, and the rest of the graph only refers to it weakly.
    """

    def __init__(self) -> None:
        self.stages: _Stages = _Stages()
        self._replayer = _Replayer(self.stages)
        self._last: _Record | None = None
        self._since_kept = 0

    def record(self, stage: Stage, carry: Carry, marker: InnerStep, index: int) -> Outcome:
        if carry.total is None:
            self._since_kept = (self._since_kept + 1) % (1 + index // _STEPS_PER_STRIDE)
        source = self._last if self._since_kept or carry.total is not None else None
        conditions = Conditions(carry.vector.device, self.stages[-1][1] if self.stages else None)
        marker.journal = {}
        self.stages.append((stage, conditions, marker.journal))
        self._last = _Record(self._replayer, len(self.stages) - 1, index, source)
        with conditions.watching_modules():
            return self._last.run(stage, carry, marker)

    def kept_by(self, results: Any) -> Any:
        self._last = None
        return tree_map_only(Tensor, lambda t: _Keep.apply(t, self) if t.grad_fn is not None else t, results)

    def __del__(self) -> None:
        # The results have gone, but a tensor that loss_fn put aside may still lead into the graph. If they have gone
        # with a cycle, the collector has cleared the weak reference by now.
        self._replayer.hold_stages()


class _Stages(list[tuple[Stage, Conditions, dict[str, list[Any]]]]):
    """A list that can be referred to weakly."""


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, tape: Tape) -> Tensor:
        ctx.tape = tape
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class _Saved:
    """Stands in the graph for a saved tensor."""

    __slots__ = ("__weakref__", "record", "tensor")

    def __init__(self, record: "_Record", tensor: Tensor | None) -> None:
        self.record = record
        self.tensor = tensor

    def unpack(self) -> Tensor:
        tensor = self.tensor
        return self.record.replayer.refill(self) if tensor is None else tensor


class _Replayer:
    """Lets one step at a time hold its activations."""

    def __init__(self, stages: _Stages) -> None:
        self.stages: Callable[[], Any] = weakref.ref(stages)
        self.trimmer = Trimmer()
        self._lock = threading.RLock()
        self._filled: Callable[[], _Record | None] = lambda: None

    def hold_stages(self) -> None:
        stages = self.stages()
        self.stages = lambda: stages

    def refill(self, saved: _Saved) -> Tensor:
        with self._lock:
            if saved.tensor is None:
                if (filled := self._filled()) is not None:
                    filled.drop()
                self._filled = weakref.ref(saved.record)
                saved.record.refill()
            assert saved.tensor is not None
            return saved.tensor


class _Record:
    """One stage's saved tensors, and where it started."""

    def __init__(self, replayer: _Replayer, number: int, step: int, source: "_Record | None") -> None:
        self.replayer = replayer
        self._number, self._step = number, step
        self._source = source  # the stage before, if this one does not keep its own start
        self._start: Any = None
        self._cpu_bytes = 0
        self._saved: list[weakref.ref[_Saved]] = []

    def run(self, stage: Stage, carry: Carry, marker: InnerStep) -> Outcome:
        if self._source is None:
            # The caller may go on to change the first one in place.
            self._start = _cut(carry, copy=self._number == 0)
        with _in_this_thread(), saved_tensors_hooks(self._pack, _Saved.unpack):
            outcome = stage(carry, marker)
        self._evidence = _evidence(carry, outcome)
        self.drop()
        self.replayer.trimmer.freed(self._cpu_bytes)
        return outcome

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(self, tensor.detach())
        self._saved.append(weakref.ref(saved))
        self._cpu_bytes += tensor.numel() * tensor.element_size() if tensor.is_cpu else 0
        return saved

    def drop(self) -> None:
        for reference in self._saved:
            if (saved := reference()) is not None:
                saved.tensor = None

    def refill(self) -> None:
        self.replayer.trimmer.freed(self._cpu_bytes)  # about what the step before this has let go of
        _, tensors = self._replay()
        for reference, tensor in zip(self._saved, tensors, strict=True):
            if (saved := reference()) is not None:
                saved.tensor = tensor
        if self._source is not None:
            self._start = None

    def _replay(self) -> tuple[Any, list[Tensor]]:
        """The next stage's start, and the tensors that this one saves."""
        if self._start is None:
            assert self._source is not None
            self._start = self._source._replay()[0]
        carry = _cut(self._start)
        stage, conditions, journal = self.replayer.stages()[self._number]
        tensors: list[Tensor] = []

        def pack(tensor: Tensor) -> int:
            tensors.append(tensor.detach())
            return len(tensors) - 1

        marker = InnerStep(True, journal={kind: list(entries) for kind, entries in journal.items()}, replaying=True)
        with (
            conditions.restored(),
            buffers_restored(),
            _in_this_thread(),
            saved_tensors_hooks(pack, tensors.__getitem__),
        ):
            outcome = stage(carry, marker)
        self._check(_evidence(carry, outcome), len(tensors), carry.vector.dtype)
        return _cut(outcome.carry), tensors

    def _check(self, evidence: Tensor, count: int, dtype: torch.dtype) -> None:
        # Not bit for bit: some kernels add in a different order each time, on GPUs above all.
        tolerance = min(max(100 * torch.finfo(dtype).eps, 0 if evidence.is_cpu else 1e-3), 0.05)
        if count != len(self._saved) or not _agree(evidence, self._evidence, tolerance):
            raise RuntimeError(
                f"mode='recompute' ran step {self._step} again and got another result, so the gradient would be "
                "wrong. loss_fn and the rule must give the same values until backward() is done: they must not draw "
                "from an iterator or a generator of their own, and nothing that they use (a loop variable, a tensor, "
                "a buffer) may change. Pass such things in batches, and also any tensor that loss_fn differentiates "
                "by. Or use mode='full'."
            )


def _cut(tree: Any, copy: bool = False) -> Any:
    """The same values without their history. Those that require grad still do, so that a replay saves alike."""

    def cut(tensor: Tensor) -> Tensor:
        return (tensor.detach().clone() if copy else tensor.detach()).requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, cut, tree)


def _in_this_thread() -> Any:
    """Saved tensors are paired by their order. That follows the nodes' numbers, which each thread counts alone."""
    return torch.autograd.set_multithreading_enabled(False)


def _evidence(start: Carry, outcome: Outcome) -> Tensor:
    """What a replay has to reproduce: a row each for the step, the gradient, the loss and each tensor of aux."""
    step = outcome.carry.vector.detach() - start.vector.detach()
    rows = [_sketch(step), _sketch(outcome.grad.detach())]
    rows += [
        _sketch(t.detach()).to(rows[0])
        for t in (outcome.loss, *tensors_in(outcome.aux))
        if t is outcome.loss or t.requires_grad
    ]
    return torch.stack(rows)


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    close = (found - expected).abs() <= tolerance * expected[:, :1].abs()
    return bool((close | ~(found.isfinite() | expected.isfinite())).all())


def _sketch(vector: Tensor) -> Tensor:
    """The length of ``vector`` and then, for its direction, the sums of its entries in some buckets."""
    vector, wide = vector.reshape(-1), torch.promote_types(vector.dtype, torch.float32)
    whole = len(vector) - len(vector) % _BUCKETS
    sums = vector[:whole].view(-1, _BUCKETS).sum(0, dtype=wide)
    sums[: len(vector) - whole] += vector[whole:]
    return torch.cat([torch.linalg.vector_norm(vector, dtype=wide)[None], sums])
