"""``StoredRun``: a run of ``unroll`` that outlives its process.

The run is cut into *stretches* of ``every`` steps, and each is one call of ``unroll`` (``stretches.py``). A ``Start``
is all that a stretch begins from: the vector, the rule's state, the carry and the random generators. Each is written
to a file (``stored_files.py``).

The gradient is taken a stretch at a time, from the last to the first (``queries.py``). Each runs again from its
``Start``. Its backward pass turns the *cotangents*, which are the outer loss's gradients for the tensors at its end,
into those at its start. They are written to a file too, with the inputs' gradients so far.

A loss is any Python function, so only running it tells whether the files are its own (``stored_checks.py``). They are
if the first ``Start`` is the given one, and every stretch ends at the next.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from .._errors import describe
from .._optim.base import Rule, UpdateRule
from .._optim.optimizer_rule import optimizer_rule_in
from .._ranks import RankGroup, Shard
from .._recompute.forward_context import ForwardContext, on_copies_of_buffers
from .._recompute.subgraph import differentiable_tensors, with_history_of
from .._torch.settings import RandomData, RandomState
from .._torch.trees import map_tensors, tensors_in
from .._torch.types import PyTree
from .carry import check_carry, copy_carry
from .gradient import LossFunction, check_loss_and_vector
from .loop import Progress, report_step
from .progress import check_progress, new_bar
from .queries import check_inputs, continue_backward, start_backward
from .step import LoopState
from .stored_checks import (
    differing_generators,
    edge_of,
    ends_agree,
    graph_checksum,
    machine,
    nodes_behind,
    positions_in_graph,
    query_checksum,
)
from .stored_files import Backward, Folder, Identity, Start, checksum
from .stretches import Stretches, StretchResult, differentiable_in, loop_state_of, without_values
from .unroll import check_callbacks


class StoredRun:
    """Train as ``unroll`` does, and store the run in ``folder``, so that it outlives this process.

    Made again on the same folder, with the same arguments, it goes on from the last stored step. So a killed program
    only has to be started again, and a finished run answers new queries without training. A folder that holds another
    run raises, at the latest when a result is asked for.

    Args:
        folder: For this run alone. It gets a copy of the vector, the state and the carry for every stretch.
        loss_fn: As in ``unroll``.
        vector: Where to start.
        batches: A sequence, such as a list.
        rule: One rule, or one per step.
        every: The number of steps in a stretch. The default is the square root of their number, but at least 20.
        verify: Hand out only what this process has computed, or has computed again and found in the files. ``grad``
            checks each stretch as it goes, and reading ``vector``, ``state``, ``carry`` or ``losses`` before that runs
            the unchecked stretches forward. False trusts the folder.
        progress: Show a bar for each pass. None shows them only on a terminal.
        options: Those of ``unroll``. ``mode`` defaults to ``"recompute"``, and ``aux`` is not kept.

    >>> import tempfile
    >>> targets = torch.tensor([1.0, 3.0], requires_grad=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run = fp.StoredRun(folder, lambda w, t: (w - t).square().sum(), torch.zeros(1), targets, fp.sgd(0.25))
    ...     run.vector, run.grad(lambda w: w.sum(), [targets])
    (tensor([1.7500]), (tensor([0.2500, 0.5000]),))
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        loss_fn: LossFunction,
        vector: Tensor,
        batches: Sequence[PyTree],
        rule: Rule | Sequence[Rule],
        *,
        every: int | None = None,
        verify: bool = True,
        progress: bool | None = None,
        **options: Any,
    ) -> None:
        check_loss_and_vector(loss_fn, vector)
        check_progress(progress)
        if not isinstance(verify, bool):
            raise TypeError(f"verify must be True or False, got {describe(verify)}.")
        state, carry = options.pop("state", None), options.pop("carry", None)
        check_carry(carry, "carry")
        self._verify = verify
        self._progress = progress
        self._ranks = None if options.get("group") is None else RankGroup(options["group"], vector.device)
        with self._sharing_errors(), torch.enable_grad():
            shard = None if self._ranks is None else Shard(self._ranks, vector.shape)
            self._stretches = stretches = Stretches(loss_fn, batches, rule, every, options, shard)
            check_callbacks(stretches.options)
            if state is None:
                state = _state_of_optimizer(stretches.rules.at(0), vector)
            first = LoopState(vector, stretches.to_local_state(state, vector, 0), carry=carry)
            self._initial_tensors = differentiable_in(first)  # the caller's own, with their history
            in_memory = batches if isinstance(batches, list | tuple | Tensor) else None  # others may be slow to read
            rank = 0 if self._ranks is None else self._ranks.rank
            self._folder = Folder(folder, self._identity(first, in_memory), rank, vector.device)

            # The user may call eval() for the outer loss. A stretch that runs again gets the present modes.
            self._context = ForwardContext(vector.device)
            is_compiled = stretches.options.compile  # the compiler cannot trace the hook that notes the modes
            if is_compiled:
                self._finish_training(first)
            with self._context.noting_training_modes():
                if not is_compiled:
                    self._finish_training(first)
                captured = stretches.captured_by_first_loss(first)
            self._roots = [*map(edge_of, differentiable_tensors([self._initial_tensors, in_memory])), *captured]
        if self._ranks is not None:  # a check takes all ranks, and later only one may read a result
            self._checked_end()

    def _identity(self, first: LoopState, batches: PyTree) -> Identity:
        counts = self._stretches.counts
        return {
            "group": None if self._ranks is None else self._ranks.count,
            "len(batches)": sum(counts),
            "accumulate": checksum(counts),
            "every": self._stretches.every,
            "vector": checksum(first.vector),
            "state": checksum(first.state),
            "carry": None if first.carry is None else checksum(first.carry),
            "mask": checksum(self._stretches.options.mask),
            "batches": checksum(batches),
        }

    # Results.

    @cached_property
    def vector(self) -> Tensor:
        """The vector after the last step. It has no history: ``grad`` gives the gradients."""
        return self._checked_end()["vector"].clone()  # the user may change it

    @cached_property
    def state(self) -> PyTree:
        """The rule's state there."""
        return self._stretches.to_dtensor_state(self._checked_end()["state"], self._step_count)

    @cached_property
    def carry(self) -> PyTree:
        """The carry there."""
        return copy_carry(self._checked_end()["carry"])

    @cached_property
    def losses(self) -> Tensor:
        """The loss before each step."""
        return self._checked_end()["losses"].clone()

    def _checked_end(self) -> Start:
        if self._unchecked:
            with (
                self._running(),
                self._bar("checking", sum(len(self._steps_of(each)) for each in self._unchecked)) as bar,
            ):
                for stretch in sorted(self._unchecked):
                    self._run_again(stretch, on_step=lambda _: bar.update(), values_only=True)
        return self._end

    # Training.

    def _finish_training(self, first: LoopState) -> None:
        """Go on from the last file to the end of the run, and leave the generators as that end has them."""
        own_random = RandomState(first.vector.device).as_data()
        with ExitStack() as stack:
            stored_count, latest = self._latest_start()
            if latest is None or not latest["is_end"]:  # any number of processes may read a finished run
                stack.enter_context(self._folder.locked("start"))
                del latest
                stored_count, latest = self._latest_start()  # another process may have written some meanwhile
            if latest is None:
                latest = _as_start(first, own_random, torch.zeros(0), is_end=False)
            first_random = self._folder.read("start", 0)["random"] if stored_count else own_random
            self._check_seeds(own_random, first_random, latest["random"])
            self._stretch_count = self._stored_count = stored_count
            if not latest["is_end"]:
                self._folder.delete("start", keep=range(stored_count + 1))  # those after a gap
                with self._bar("training", len(self._stretches.counts), len(latest["losses"])) as bar:
                    while not latest["is_end"]:
                        latest = self._train_stretch(latest, bar)
                self._check_seeds(own_random, first_random, latest["random"])
            self._gather_from_ranks("has stored the run")
        drawn = {name: dict(latest["random"])[name] for name in differing_generators(first_random, latest["random"])}
        RandomState.from_data(cast(RandomData, own_random | drawn), first.vector.device).restore()
        self._end = latest
        self._step_count = len(latest["losses"])
        # The first new stretch counts too. If the loss keeps a state of its own, that one has begun without it.
        is_trusted = not (self._verify and stored_count)
        self._unchecked = set() if is_trusted else set(range(min(stored_count + 1, self._stretch_count)))

    def _latest_start(self) -> tuple[int, Start | None]:
        """Return how many stretches all ranks have stored, and the start of the next if there are any."""
        stored = self._folder.stretches("start")
        without_gap = next((i for i, stretch in enumerate(stored) if i != stretch), len(stored))
        count = max(min(self._gather_from_ranks("looks for stored starts", without_gap)) - 1, 0)
        if stored and not count:
            self._folder.read("start", stored[0])  # so that another run's files raise, and are never overwritten
        return count, self._folder.read("start", count) if count else None

    def _check_seeds(self, own: RandomData, first: RandomData, latest: RandomData) -> None:
        """Raise if the stored steps have drawn from a generator that had another seed than it has here."""
        if self._verify and (names := differing_generators(first, latest) & differing_generators(first, own)):
            generator = {"python": "Python's", "numpy": "NumPy's"}.get(min(names), "torch's")
            raise ValueError(
                self._folder.other_run_message(f"it began with another state of {generator} random generator")
            )

    def _train_stretch(self, start: Start, bar: Any) -> Start:
        on_step = self._stretches.options.on_step

        def report(progress: Progress) -> None:
            bar.update()
            if on_step is not None:
                report_step(on_step, progress)

        steps = self._stretches.steps_of(self._stretch_count)
        result = self._stretches.run(start, steps, report, values_only=True)
        was_stopped = any(self._gather_from_ranks("has trained a stretch", result.was_stopped))
        end = _as_start(
            result.end,
            RandomState(result.end.vector.device).as_data(),
            torch.cat([start["losses"].to(result.losses), result.losses]),
            is_end=was_stopped or steps.stop == len(self._stretches.counts),
        )
        if not self._stretch_count:  # only now, so that a call with a bad argument leaves no run behind
            self._folder.write("start", 0, start)
        self._stretch_count += 1
        self._folder.write("start", self._stretch_count, end)
        return end

    # Running a stretch again.

    def _steps_of(self, stretch: int) -> range:
        steps = self._stretches.steps_of(stretch)
        return range(steps.start, min(steps.stop, self._step_count))

    def _run_again(
        self,
        stretch: int,
        on_step: Callable[[Progress], object] = lambda _: None,
        on_backward: Callable[[int], object] | None = None,
        *,
        values_only: bool = False,
    ) -> StretchResult:
        """Run ``stretch`` from its file, and raise unless it ends at the next."""
        start: Start = self._folder.read("start", stretch)
        with self._context.restored(), nullcontext() if self._stretches.options.compile else on_copies_of_buffers():
            result = self._stretches.run(start, self._steps_of(stretch), on_step, on_backward, values_only=values_only)
        origin = start["vector"]
        del start
        end: Start = self._end if stretch + 1 == self._stretch_count else self._folder.read("start", stretch + 1)
        same_rounding = self._verify and end["machine"] == machine(origin.device)
        if not ends_agree(result.end, result.losses, end, origin, same_rounding=same_rounding):
            raise self._mismatch(stretch, end["machine"], machine(origin.device))
        self._gather_from_ranks("has checked a stretch")
        self._unchecked.discard(stretch)
        return result

    def _mismatch(self, stretch: int, stored_machine: str | None, own_machine: str) -> Exception:
        steps = self._steps_of(stretch)
        evidence = f"steps {steps[0]} to {steps[-1]} do not end at {self._folder.file('start', stretch + 1).name}"
        causes = (
            "The loss, the rule, the batches and all that they use must be as they were in training, and what one "
            "step hands to the next must be in carry=."
        )
        if stored_machine != own_machine:
            causes += (
                f" Rounding may be the cause: this is {own_machine}, and that was {stored_machine or 'not noted'}."
            )
        if stretch >= self._stored_count:
            return RuntimeError(f"in {self._folder.path}, {evidence}, so the result would be wrong. {causes}")
        if self._stretch_count > self._stored_count:  # what this process has added belongs to neither run
            self._folder.delete("start", keep=range(self._stored_count + 1))
        return ValueError(f"{self._folder.other_run_message(evidence)} {causes}")

    # Differentiating.

    def grad(self, outer: Callable[..., Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the gradient of ``outer(run.vector)`` through the whole run, for each of ``inputs``.

        After a kill, the same call goes on where it was.

        Args:
            outer: Gives a *query*, which is a scalar such as a test loss, or a 1-D tensor of queries. Each gradient
                then has that first dimension. With a carry, it is called as ``outer(run.vector, run.carry)``.
            inputs: Tensors that require grad, and that the start, the batches, the loss or the rule depend on.
        """
        with self._running():
            inputs = check_inputs(inputs)
            if not callable(outer):
                raise TypeError(f"outer must be a function of the trained vector, got {describe(outer)}.")
            backward, shape = start_backward(outer, loop_state_of(self._end), inputs)
            self._gather_from_ranks(f"has queries of shape {tuple(shape)}, for {len(inputs)} inputs")
            positions = positions_in_graph(inputs, self._roots)
            prefix = f"grad-{query_checksum(backward, inputs, positions, self._end['vector']):08x}"
            with self._folder.locked(prefix):
                backward = self._back_through_run(prefix, backward, inputs, are_told_apart=-1 not in positions)
                backward = continue_backward(backward, self._initial_tensors, [], inputs, batched=False)
                self._delete_progress(prefix)
            gradients = []
            for index, (tensor, gradient) in enumerate(zip(inputs, backward["gradients"], strict=True)):
                if self._all_ranks("has its gradients", gradient is None):
                    raise ValueError(
                        f"neither the run nor outer depends on inputs[{index}], {describe(tensor)}. Do not detach it "
                        "where you give it to StoredRun, and let it require grad before anything is computed from it."
                    )
                size = *shape, *tensor.shape
                gradients.append(tensor.new_zeros(size) if gradient is None else gradient.reshape(size))
        return tuple(gradients)

    def _back_through_run(
        self, prefix: str, at_end: Backward, inputs: Sequence[Tensor], *, are_told_apart: bool
    ) -> Backward:
        """Take a backward pass from the end of the run to its start, or go on from the files with this ``prefix``."""
        # A rank deletes a file only when all have written the next. So all have the one that the slowest is at.
        own = min(self._folder.stretches(prefix), default=self._stretch_count)
        reached = max(self._gather_from_ranks("looks for a stored backward pass", own))
        if reached < self._stretch_count:
            if not self._verify or self._is_own_pass(prefix, reached, inputs, are_told_apart):
                at_end["cotangents"].clear()
            else:
                reached = self._stretch_count
                self._delete_progress(prefix)

        options = self._stretches.options
        batched = self._ranks is None and not options.compile
        with self._bar("backward", self._step_count, max(self._step_count - reached * self._stretches.every, 0)) as bar:

            def on_backward(step: int) -> None:
                bar.update(max(self._step_count - step - bar.n, 0))
                if options.on_backward is not None:
                    options.on_backward(step)

            for stretch in reversed(range(reached)):
                leaves, ends, graph = self._graph_of(stretch, inputs, on_backward)
                # Cotangents are as large as a start, so they wait in their file while the stretch runs forward.
                backward = at_end if stretch + 1 == self._stretch_count else self._folder.read(prefix, stretch + 1)
                backward = continue_backward(backward, ends, leaves, inputs, batched=batched)
                backward["graphs"] = None if backward["graphs"] is None else [graph, *backward["graphs"]]
                self._folder.write(prefix, stretch, backward)
                del leaves, ends, backward  # with their snapshots
                self._delete_progress(prefix, keep=stretch)
                bar.update(self._step_count - self._steps_of(stretch).start - bar.n)
        return self._folder.read(prefix, 0)

    def _graph_of(
        self, stretch: int, inputs: Sequence[Tensor], on_backward: Callable[[int], object] | None = None
    ) -> tuple[list[Tensor], Sequence[Tensor], int]:
        """Run ``stretch`` again. Return its start and its end, both without values, and the checksum of their graph."""
        result = self._run_again(stretch, on_backward=on_backward)
        ends = differentiable_in(result.end)
        nodes = nodes_behind(ends)
        self._stretches.refuse_hidden_state(nodes)
        graph = graph_checksum(nodes, result.leaves, inputs)
        return result.leaves, [with_history_of([end], [without_values(end)])[0] for end in ends], graph

    def _is_own_pass(self, prefix: str, reached: int, inputs: Sequence[Tensor], are_told_apart: bool) -> bool:
        """Whether the stretches that a stored backward pass has gone through have the same graphs here."""
        passed = range(reached, self._stretch_count)
        stored = self._folder.read(prefix, reached)["graphs"]
        graphs = []
        with self._bar("checking", self._step_count - self._steps_of(reached).start) as bar:
            for stretch in passed:
                graphs.append(self._graph_of(stretch, inputs)[2])
                bar.update(len(self._steps_of(stretch)))
        # A pass of format 1 has no checksums. Its name stands for its inputs, if the start of the run uses them all.
        return self._all_ranks("has checked a stored pass", are_told_apart if stored is None else graphs == stored)

    def _delete_progress(self, prefix: str, *, keep: int | None = None) -> None:
        self._gather_from_ranks(f"has stored its backward pass up to stretch {keep}")
        self._folder.delete(prefix, keep=() if keep is None else [keep])

    # Bars and ranks.

    def _bar(self, title: str, total: int, done: int = 0) -> Any:
        return new_bar(title, total, self._progress, self._ranks, done)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._sharing_errors(), torch.inference_mode(False), torch.enable_grad():
            yield

    def _gather_from_ranks(self, place: str, value: int = 0) -> list[int]:
        """Wait for the other ranks, if there are any, and return each one's ``value``."""
        return [value] if self._ranks is None else self._ranks.check_in_sync(place, value)

    def _all_ranks(self, place: str, condition: bool) -> bool:
        return all(self._gather_from_ranks(place, condition))

    def _sharing_errors(self) -> AbstractContextManager[None]:
        return nullcontext() if self._ranks is None else self._ranks.sharing_errors()


def _as_start(end: LoopState, random: RandomData, losses: Tensor, *, is_end: bool) -> Start:
    vector, state, _, carry = map_tensors(Tensor.detach, end)
    return Start(
        vector=vector,
        state=state,
        carry=carry,
        random=random,
        losses=losses,
        is_end=is_end,
        machine=machine(vector.device),
    )


def _state_of_optimizer(rule: UpdateRule, vector: Tensor) -> PyTree:
    """If ``rule`` is from an optimizer that has taken steps, return its state, which tells one run from another."""
    of_optimizer = optimizer_rule_in(rule)
    if of_optimizer is None:
        return None
    states = of_optimizer.initial_state, of_optimizer.rule.init(vector)
    given, new = (checksum([tensor for tensor in tensors_in(state) if tensor.numel()]) for state in states)
    return None if given == new else rule.init(vector)
