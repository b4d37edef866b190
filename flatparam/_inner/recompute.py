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
from .._torch.transforms import tree_map_only
from .replay import Conditions, buffers_restored

Step = Callable[[Tensor, Any, InnerStep], tuple[Tensor, Any, Tensor]]

# Each of the first steps keeps its starting point. Later ones keep fewer and fewer, and reach the rest by
# running forward again, so that long loops trade some time for memory that grows slower than their length.
_STEPS_PER_STRIDE = 128


class Tape:
    """Records the steps of one loop."""

    def __init__(self) -> None:
        self._replayer = _Replayer()
        self._count = 0
        self._last: _Record | None = None
        self._since_kept = 0

    def record(self, step: Step, vector: Tensor, state: Any) -> tuple[Tensor, Any, Tensor]:
        self._since_kept = (self._since_kept + 1) % (1 + self._count // _STEPS_PER_STRIDE)
        self._last = _Record(self._replayer, step, self._count, self._last if self._since_kept else None)
        self._count += 1
        return self._last.run(vector, state)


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

    def __init__(self) -> None:
        self.trimmer = Trimmer()
        self._lock = threading.RLock()
        self._filled: Callable[[], _Record | None] = lambda: None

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
    """One step, and what it takes to run it again."""

    def __init__(self, replayer: _Replayer, step: Step, index: int, source: "_Record | None") -> None:
        self.replayer = replayer
        self._step = step
        self._index = index
        self._source = source  # the step before, if this one does not keep its own start
        self._start: Any = None
        self._cpu_bytes = 0
        self._journal: list[dict[str, Tensor]] = []
        self._saved: list[weakref.ref[_Saved]] = []

    def run(self, vector: Tensor, state: Any) -> tuple[Tensor, Any, Tensor]:
        if self._source is None:
            # The caller may go on to change the first one in place.
            self._start = _cut((vector, state), copy=self._index == 0)
        self._conditions = Conditions(vector.device)
        with saved_tensors_hooks(self._pack, _Saved.unpack):
            moved, state, loss = self._step(vector, state, InnerStep(journal=self._journal))
        self._outcome = _outcome(vector, moved, loss)
        self.drop()
        self.replayer.trimmer.freed(self._cpu_bytes)
        return moved, state, loss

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
        """The next step's start, and the tensors that this one saves."""
        if self._start is None:
            assert self._source is not None
            self._start = self._source._replay()[0]
        vector, state = _cut(self._start)
        tensors: list[Tensor] = []

        def pack(tensor: Tensor) -> int:
            tensors.append(tensor.detach())
            return len(tensors) - 1

        marker = InnerStep(journal=list(self._journal), replaying=True)
        with self._conditions.restored(), buffers_restored(), saved_tensors_hooks(pack, tensors.__getitem__):
            moved, state, loss = self._step(vector, state, marker)
        self._check(_outcome(vector, moved, loss), len(tensors), vector.dtype)
        return _cut((moved, state)), tensors

    def _check(self, outcome: Tensor, count: int, dtype: torch.dtype) -> None:
        # Not bit for bit: some kernels add in a different order each time, on GPUs above all.
        tolerance = min(max(100 * torch.finfo(dtype).eps, 0 if outcome.is_cpu else 1e-3), 0.05)
        if count != len(self._saved) or not torch.allclose(outcome, self._outcome, tolerance, 0, equal_nan=True):
            raise RuntimeError(
                f"mode='recompute' ran step {self._index} again and got another result, so the gradient would be "
                "wrong. loss_fn must give the same value until backward() is done: it must not draw from an "
                "iterator or a generator of its own, and nothing that it uses (a loop variable, a tensor, a "
                "buffer, train or eval mode) may change. Pass such things in batches, or use mode='full'."
            )


def _cut(tree: Any, copy: bool = False) -> Any:
    """The same values without their history. Those that require grad still do, so that a replay saves alike."""

    def cut(tensor: Tensor) -> Tensor:
        return (tensor.detach().clone() if copy else tensor.detach()).requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, cut, tree)


def _outcome(vector: Tensor, moved: Tensor, loss: Tensor) -> Tensor:
    """The loss and the length of the step: what a replay has to reproduce."""
    length = (moved.detach() - vector.detach()).norm()
    return torch.stack([loss.to(length), length])
