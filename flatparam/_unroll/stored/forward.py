"""The forward pass of a ``StoredRun``: training from the last file on, and running a stretch again to check it."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._recompute.forward_context import ForwardContext, on_copies_of_buffers
from ..._torch.settings import RandomData, RandomState
from ..._torch.trees import map_tensors
from ..._torch.types import PyTree
from ..loop import StepReport, report_step
from ..step import LoopState
from .checks import differing_generators, ends_agree, machine, with_generators
from .files import Folder, Start
from .stretches import Stretches, StretchResult
from .team import Team


class ForwardPass:
    end: Start  # after ``finish``. A backward pass takes its state out

    def __init__(self, stretches: Stretches, folder: Folder, team: Team, device: torch.device, verify: bool) -> None:
        self.stretches = stretches
        self.folder = folder
        self.team = team
        self.verify = verify
        self._device = device
        # The user may call eval() for the outer loss. A stretch that runs again gets the modes that this has noted.
        self.context = ForwardContext(device)
        self.stretch_count = 0  # of those that have been trained so far, by any process
        self.step_count = 0
        self._inherited_count = 0  # of the stretches that an earlier process has trained
        self._unchecked: set[int] = set()  # among those
        self._has_state = True

    def finish(self, first: LoopState) -> None:
        """Go on from the last file to the end of the run, and leave the generators as that end has them."""
        own_random = self._random()
        with ExitStack() as stack:
            latest = self._read_latest()
            if latest is None or not latest["is_end"]:  # any number of processes may read a finished run
                stack.enter_context(self.folder.locked("start"))
                del latest
                latest = self._read_latest()  # another process may have written more before it freed the lock
            if latest is None:
                latest = self._new_start(first, torch.zeros(0), set(), {}, is_end=False)
            first_random = self.folder.read("start", 0)["random"] if self.stretch_count else own_random
            if latest["drawn"] is None:  # in format 1
                latest["drawn"] = sorted(differing_generators(first_random, latest["random"]))
            self._check_seeds(latest, first_random, own_random)
            if not latest["is_end"]:
                if self._unchecked:  # so that a changed program adds nothing to another one's run
                    self._check([self.stretch_count - 1])
                self.folder.delete("start", keep=range(self.stretch_count + 1))  # those after a missing one
                with self.team.bar("training", len(self.stretches.counts), self.step_count) as bar:
                    while not latest["is_end"]:
                        latest = self._train_stretch(latest, bar)
                self._check_seeds(latest, first_random, own_random)
            self.team.wait("has stored the run")
        self.end = latest
        advanced = differing_generators(first_random, latest["random"])
        self._restore(with_generators(advanced, latest["random"], own_random))

    def _read_latest(self) -> Start | None:
        """Take over the stretches that all ranks have stored. Return the start of the next, if there are any."""
        count = max(min(self.team.gather("looks for stored starts", self.folder.count_starts())) - 1, 0)
        if not count:
            for stretch in self.folder.stretches("start")[:1]:
                self.folder.read("start", stretch)  # so that another run's files raise, and are never overwritten
            return None
        latest: Start = self.folder.read("start", count)
        self.stretch_count = self._inherited_count = count
        self.step_count = len(latest["losses"])
        self._unchecked = set(range(count) if self.verify else ())
        return latest

    def _check_seeds(self, latest: Start, first: RandomData, own: RandomData) -> None:
        """Raise if the steps have drawn from a generator whose ``first`` stored state is not its ``own`` here."""
        if self.verify and (names := differing_generators(first, own).intersection(latest["drawn"] or ())):
            whose = {"python": "Python's", "numpy": "NumPy's"}.get(min(names), "torch's")
            raise ValueError(self.folder.other_run_message(f"it began with another state of {whose} random generator"))

    def _train_stretch(self, start: Start, bar: Any) -> Start:
        on_step = self.stretches.options.on_step
        drawn = set(start["drawn"] or ())
        after_on_step = {}
        random = start["random"]  # as on_step last left it

        def report(step: StepReport) -> None:
            nonlocal random
            bar.update()
            if on_step is not None:
                # A callback may draw too, as a DataLoader does. It does not run again, so its draws are stored.
                before = self._random()
                drawn.update(differing_generators(random, before))
                report_step(on_step, step)
                random = self._random()
                after_on_step[step.index] = {name: dict(random)[name] for name in differing_generators(before, random)}

        steps = self.stretches.steps_of(self.stretch_count)
        # With group=, any callback costs an exchange of the vector in each step.
        result = self.stretches.run(start, steps, None if on_step is None and bar.disable else report, values_only=True)
        is_end = not self.team.all(
            "has trained a stretch", not result.was_stopped and steps.stop < len(self.stretches.counts)
        )
        losses = torch.cat([start["losses"].to(result.losses), result.losses])
        drawn.update(differing_generators(random, self._random()))
        end = self._new_start(result.end, losses, drawn, after_on_step, is_end=is_end)
        if not self.stretch_count:  # only now, so that a call with a bad argument leaves no run behind
            self.folder.write("start", 0, start)
        self.folder.write("start", self.stretch_count + 1, end)
        self.stretch_count += 1
        self.step_count = len(losses)
        return end

    def _new_start(
        self,
        loop: LoopState,
        losses: Tensor,
        drawn: set[str],
        after_on_step: dict[int, dict[str, object]],
        *,
        is_end: bool,
    ) -> Start:
        vector, state, _, carry = map_tensors(Tensor.detach, loop)
        return Start(
            vector=vector,
            state=state,
            carry=carry,
            random=self._random(),
            losses=losses,
            is_end=is_end,
            machine=machine(self._device),
            drawn=sorted(drawn),
            after_on_step={step: states for step, states in after_on_step.items() if states},
        )

    def _random(self) -> RandomData:
        return RandomState(self._device).as_data()

    def _restore(self, random: RandomData) -> None:
        RandomState.from_data(random, self._device).restore()

    # Running a stretch again.

    def checked_end(self) -> Start:
        if self._unchecked:
            self._check(sorted(self._unchecked))
        return self.end

    def checked_state(self) -> PyTree:
        end = self.checked_end()
        return end["state"] if self._has_state else self.folder.read("start", self.stretch_count)["state"]

    def forget_state(self) -> None:
        """Free the memory of the rule's last state, which is two vectors with Adam. Its file has it."""
        self.end["state"] = None
        self._has_state = False

    def _check(self, stretches: Collection[int]) -> None:
        step_count = sum(len(self.steps_of(stretch)) for stretch in stretches)
        with self.team.differentiating(), self.team.bar("checking", step_count) as bar:
            for stretch in stretches:
                self.run_again(stretch, bar=bar, values_only=True)

    def steps_of(self, stretch: int) -> range:
        steps = self.stretches.steps_of(stretch)
        return range(steps.start, min(steps.stop, self.step_count))

    def run_again(
        self, stretch: int, *, bar: Any = None, on_backward: Callable[[int], object] | None = None, values_only: bool
    ) -> StretchResult:
        """Run ``stretch`` from its file, and raise unless it ends at the next."""
        end: Start = self.folder.read("start", stretch + 1, mmap=True)  # which takes no memory until it is compared
        after_on_step = end["after_on_step"]
        has_bar = bar is not None and not bar.disable

        def as_on_step_did(step: StepReport) -> None:
            if has_bar:
                bar.update()
            if states := after_on_step.get(step.index):
                self._restore(with_generators(states, states, self._random()))

        start: Start = self.folder.read("start", stretch)
        on_step = as_on_step_did if has_bar or after_on_step else None
        with self.context.restored(), nullcontext() if self.stretches.options.compile else on_copies_of_buffers():
            result = self.stretches.run(start, self.steps_of(stretch), on_step, on_backward, values_only=values_only)
        origin = start["vector"]
        del start
        same_rounding = self.verify and end["machine"] == machine(self._device)
        if not ends_agree(result.end, result.losses, end, origin, same_rounding=same_rounding):
            raise self._mismatch(stretch, end["machine"])
        self.team.wait("has checked a stretch")
        self._unchecked.discard(stretch)
        return result

    def _mismatch(self, stretch: int, stored_machine: str | None) -> Exception:
        steps, file = self.steps_of(stretch), self.folder.file("start", stretch + 1).name
        evidence = f"steps {steps[0]} to {steps[-1]} do not end at {file}"
        advice = (
            "The loss, the rule, the batches and all that they use must be as they were in training, and what one "
            "step hands to the next must be in carry=."
        )
        if stretch >= self._inherited_count:
            return RuntimeError(f"in {self.folder.path}, {evidence}, so the result would be wrong. {advice}")
        if stored_machine != machine(self._device):
            that = stored_machine or "not noted"
            advice += f" Rounding may be the cause: this is {machine(self._device)}, and that was {that}."
        advice += f" To train anew from step {steps[0]}, delete only {file}."
        return ValueError(f"{self.folder.other_run_message(evidence)} {advice}")
