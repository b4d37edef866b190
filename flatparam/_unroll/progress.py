"""``unroll(progress=True)``: a bar for the loop, and one for each backward pass through it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from .._errors import describe
from .._ranks import RankGroup
from .._torch.autograd import after_this_pass, pass_number
from .._torch.transforms import with_unwrapped
from .._torch.types import Gradients, PyTree
from .step import LoopState, Step


def check_progress(progress: object) -> None:
    if not (progress is None or isinstance(progress, bool)):
        raise TypeError(f"progress must be True, False, or None for a terminal alone, got {describe(progress)}.")


def new_bar(title: str, total: int | None, progress: bool | None, ranks: RankGroup | None, done: int = 0) -> Any:
    """Return a tqdm bar that counts steps. Only the first of the ``ranks`` shows it."""
    from tqdm.auto import tqdm  # in a notebook, importing it may warn of missing widgets

    is_hidden = progress is False or (ranks is not None and ranks.rank > 0)
    disable = True if is_hidden else False if progress else None  # with None, tqdm looks for a terminal
    return tqdm(desc=title, total=total, initial=done, unit="step", disable=disable)


@contextmanager
def with_bars(step: Step, expected_steps: int, backward: "BackwardBar") -> Iterator[Step]:
    """A context for the whole forward pass. It gives ``step``, made to move a bar of its own, and ``backward``."""
    steps_begun = 0

    def note_finished(vector: Tensor) -> None:
        bar.update()
        node = with_unwrapped(vector)[-1].grad_fn
        if node is not None:
            node.register_prehook(partial(backward.note_gradients, steps_begun))

    def begin(index: int, start: LoopState) -> LoopState:
        nonlocal steps_begun
        if index:
            note_finished(start.vector)
        steps_begun += 1
        return step.begin(index, start)

    def finish(end: LoopState, aux: PyTree) -> tuple[LoopState, PyTree]:
        note_finished(end.vector)
        backward.step_count = steps_begun
        return step.finish(end, aux)

    with backward.new_bar("training", expected_steps or None) as bar:
        yield step._replace(begin=begin, finish=finish)


class BackwardBar:
    """Shows a new bar for each backward pass through one loop."""

    def __init__(self, progress: bool | None, ranks: RankGroup | None) -> None:
        self.step_count = 0  # until the loop has ended. A pass before that is one that the loss itself has started
        self.new_bar = partial(new_bar, progress=progress, ranks=ranks)
        self._pass = -1
        self._bar: Any = None

    def note_gradients(self, steps_up_to_here: int, grads: Gradients) -> None:
        if self.step_count and any(grad is not None for grad in grads):
            self.reach(steps_up_to_here)

    def reach(self, steps_up_to_here: int) -> None:
        if pass_number() != self._pass:
            self._pass = pass_number()
            self._bar = self.new_bar("backward", self.step_count)
            after_this_pass(partial(self._close, self._bar))
        self._bar.update(max(self.step_count - steps_up_to_here - self._bar.n, 0))

    def _close(self, bar: Any) -> None:
        bar.update(self.step_count - bar.n)
        bar.close()
