"""The forward pass of a recomputed loop, for its values alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._call.step_context import StepContext
from ..._recompute.snapshots import StepStart
from ..._torch.long_vectors import pooling
from ..._torch.settings import deterministic_kernels
from ..._torch.trees import map_tensors
from ..._torch.types import PyTree
from ..step import Carry, Microstep, MicrostepResult, MicrostepRunner


class DryRun:
    """Takes a ``Tape``'s place, and gives the same bits, but records nothing. Each microstep's graph is dropped.

    ``no_grad`` would not do: without a graph, torch picks kernels that round differently.
    """

    def __init__(self, run: MicrostepRunner) -> None:
        self._run = run
        self._owns_state = False  # after the first update it is no longer the caller's, and may be overwritten

    @contextmanager
    def recording(self) -> Iterator[None]:
        with pooling({}):
            yield

    def begin_step(self, vector: Tensor, state: PyTree) -> StepStart:
        return StepStart(vector if vector.requires_grad else vector.detach().requires_grad_(), state)

    def record(self, microstep: Microstep, carry: Carry, step_context: StepContext) -> MicrostepResult:
        torch.clear_autocast_cache()
        with deterministic_kernels():
            result = self._run(microstep, carry, step_context, self._owns_state)
        self._owns_state |= result.carry is not None
        return map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), result)
