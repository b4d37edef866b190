"""``StoredRun``: a run of ``unroll`` that outlives its process.

The run is cut into *stretches* of ``every`` steps, and each is one call of ``unroll`` (``stretches.py``). A ``Start``
is all that a stretch begins from: the vector, the rule's state and the random generators. Each is written to a file
(``stored_files.py``).

The gradient is taken a stretch at a time, from the last to the first. Each runs again from its ``Start``, and must end
at the next one. Its backward pass turns the *cotangents*, which are the outer loss's gradients for the vector and the
state at its end, into those at its start. They are written to a file too, with the inputs' gradients so far.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.call import higher_order
from .._errors import describe
from .._optim.base import Rule, UpdateRule
from .._optim.optimizer_rule import optimizer_rule_in
from .._ranks import RankGroup, Shard
from .._recompute.fingerprint import fingerprint
from .._recompute.forward_context import ForwardContext
from .._recompute.subgraph import differentiable_tensors
from .._torch.settings import RandomState
from .._torch.trees import map_tensors, tensors_in
from .._torch.types import PyTree
from .gradient import LossFunction, check_loss_and_vector
from .loop import Progress
from .stored_files import (
    Backward,
    Folder,
    Identity,
    Start,
    checksum,
    edge_of,
    loss_reads,
    positions_in_graph,
    rule_checksum,
    steps_agree,
)
from .stretches import Stretches, StretchResult, differentiable_in


class _End(NamedTuple):
    """What the backward pass needs of the place where a stretch ended. It leaves the state out, which is large."""

    vector: Tensor
    steps_taken: int

    @staticmethod
    def of(start: Start) -> "_End":
        return _End(start["vector"], len(start["losses"]))


class StoredRun:
    """Train as ``unroll`` does, and store the run in ``folder``, so that it outlives this process.

    Made again on the same folder, with the same arguments, it goes on from the last stored step. So a killed program
    only has to be started again, and a finished run answers new queries without training. A folder that holds another
    run raises.

    Args:
        folder: For this run alone. It gets a copy of the vector and of the state for every stretch.
        loss_fn: As in ``unroll``.
        vector: Where to start.
        batches: A sequence, such as a list.
        rule: One rule, or one per step.
        every: The number of steps in a stretch. The default is the square root of their number, but at least 20.
        options: Those of ``unroll``. ``mode`` defaults to ``"recompute"``, and ``aux`` is not kept.

    >>> import tempfile
    >>> targets = torch.tensor([1.0, 3.0], requires_grad=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run = fp.StoredRun(folder, lambda w, t: (w - t).square().sum(), torch.zeros(1), targets, fp.sgd(0.25))
    ...     run.vector, run.grad(lambda w: w.sum(), [targets])
    (tensor([1.7500]), (tensor([0.2500, 0.5000]),))
    """

    vector: Tensor
    """The vector after the last step. It has no history: ``grad`` gives the gradients."""
    state: PyTree
    """The rule's state there."""
    losses: Tensor
    """The loss before each step."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        loss_fn: LossFunction,
        vector: Tensor,
        batches: Sequence[PyTree],
        rule: Rule | Sequence[Rule],
        *,
        every: int | None = None,
        **options: Any,
    ) -> None:
        check_loss_and_vector(loss_fn, vector)
        state = options.pop("state", None)
        on_step = options.pop("on_step", None)
        self._on_backward = options.pop("on_backward", None)
        self._ranks = None if options.get("group") is None else RankGroup(options["group"], vector.device)
        self._can_batch_queries = self._ranks is None and not options.get("compile")
        with self._sharing_errors(), torch.enable_grad():
            shard = None if self._ranks is None else Shard(self._ranks, vector.shape)
            self._stretches = Stretches(loss_fn, batches, rule, every, options, shard)
            if state is None:
                state = _state_of_optimizer(self._stretches.rules.at(0), vector)
            state = self._stretches.to_local_state(state, vector, 0)
            self._initial_tensors = differentiable_in(vector, state)  # the caller's own, with their history
            # The user may call eval() for the outer loss. Each later stretch gets the present train or eval modes.
            self._context = ForwardContext(vector.device)
            with self._context.noting_training_modes():
                reads = loss_reads(loss_fn, vector, batches[0])
            in_memory = batches if isinstance(batches, list | tuple | Tensor) else None  # others may be slow to read
            self._roots = [*map(edge_of, differentiable_tensors([self._initial_tensors, in_memory])), *reads.captured]
            identity = self._identity(vector, state, options.get("mask"), in_memory, reads.tables)
            self._folder = Folder(folder, identity, 0 if self._ranks is None else self._ranks.rank, vector.device)
            random = RandomState(vector.device).as_data()
            first = Start(vector=vector, state=state, random=random, losses=torch.zeros(0), is_end=False, probe=None)
            # Real steps may run more modules than that one loss did. But the compiler cannot trace the hook that notes.
            with nullcontext() if options.get("compile") else self._context.noting_training_modes():
                self._stretch_count, latest = self._resume_or_begin(first, on_step)
            while not latest["is_end"]:
                latest = self._train(self._stretch_count, latest, on_step)
                self._stretch_count += 1
                self._folder.write("start", self._stretch_count, latest)
            self._gather_from_ranks("has stored the run")
        RandomState.from_data(latest["random"], vector.device).restore()
        self._end = _End.of(latest)
        self.vector = latest["vector"].clone()  # the user may change it
        self.losses = latest["losses"]
        self.state = self._stretches.to_dtensor_state(latest["state"], len(self.losses))

    def _identity(self, vector: Tensor, state: PyTree, mask: object, batches: PyTree, tables: list[Tensor]) -> Identity:
        counts = self._stretches.counts
        return {
            "group": None if self._ranks is None else self._ranks.count,
            "len(batches)": sum(counts),
            "accumulate": checksum(counts),
            "every": self._stretches.every,
            "vector": checksum(vector),
            "state": checksum(state),
            "mask": checksum(mask),
            "batches": checksum(batches),
            "rule": rule_checksum(self._stretches.rules.at, len(counts)),
            "the tensors that loss_fn indexes": checksum(tables),
        }

    # Training.

    def _resume_or_begin(self, first: Start, on_step: Callable[[Progress], object] | None) -> tuple[int, Start]:
        """Return how many stretches all ranks have stored, and the next start. With none, train the first."""
        stored = self._folder.stretches("start")
        if stored:
            self._folder.read("start", stored[0])  # so that another run's files raise, and are never overwritten
        count_without_gap = next((i for i, stretch in enumerate(stored) if i != stretch), len(stored))
        last = min(self._gather_from_ranks("looks for stored starts", count_without_gap)) - 1
        if last < 1:
            second = self._train(0, first, on_step)
            # Only now, so that a call with a bad argument leaves no run behind.
            self._folder.write("start", 0, first)
            self._folder.write("start", 1, second)
            return 1, second
        start: Start = self._folder.read("start", last)
        self._check_same_steps(last - 1, start)
        return last, start

    def _probe_steps(self, stretch: int) -> range:
        """The steps that a later process takes again. Step 0 alone may hide a changed rate or momentum."""
        return self._stretches.steps_of(stretch)[: 1 if stretch else 3]

    def _train(self, stretch: int, start: Start, on_step: Callable[[Progress], object] | None) -> Start:
        probes = []

        def note_and_report(progress: Progress) -> object:
            if progress.index in self._probe_steps(stretch):
                probes.append(fingerprint(progress.vector, start["vector"]))
            return None if on_step is None else on_step(progress)

        steps = self._stretches.steps_of(stretch)
        result = self._stretches.run(start, steps, note_and_report, values_only=True)
        was_stopped = any(self._gather_from_ranks("has trained a stretch", result.was_stopped))
        return Start(
            vector=result.vector.detach(),
            state=map_tensors(Tensor.detach, result.state),
            random=RandomState(result.vector.device).as_data(),
            losses=torch.cat([start["losses"].to(result.losses), result.losses]),
            is_end=was_stopped or steps.stop == len(self._stretches.counts),
            probe=probes[-1],
        )

    def _check_same_steps(self, stretch: int, end: Start) -> None:
        """Raise unless the loss and the rule, which have no checksum, begin ``stretch`` as they did."""
        start: Start = self._folder.read("start", stretch)
        steps = self._probe_steps(stretch)
        steps = range(steps.start, min(steps.stop, len(end["losses"])))
        vector = self._stretches.run(start, steps, values_only=True).vector
        assert end["probe"] is not None
        if not steps_agree(fingerprint(vector, start["vector"]), end["probe"], vector.dtype):
            evidence = f"step {steps[-1]} now gives another result, so the loss, the rule or the training mode differs"
            raise ValueError(self._folder.other_run_message(evidence))

    # Differentiating.

    def grad(self, outer: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the gradient of ``outer(run.vector)`` through the whole run, for each of ``inputs``.

        After a kill, the same call goes on where it was.

        Args:
            outer: Gives a *query*, which is a scalar such as a test loss, or a 1-D tensor of queries. Each gradient
                then has that first dimension.
            inputs: Tensors that require grad, and that the start, the batches, the loss or the rule depend on.
        """
        with self._sharing_errors(), torch.enable_grad():
            inputs = check_inputs(inputs)
            if not callable(outer):
                raise TypeError(f"outer must be a function of the trained vector, got {describe(outer)}.")
            backward, shape = start_backward(outer, self._end.vector, inputs)
            self._gather_from_ranks(f"has queries of shape {tuple(shape)}, for {len(inputs)} inputs")
            positions = positions_in_graph(inputs, self._roots)
            prefix = f"grad-{checksum((backward, inputs, positions, self._end.vector)):08x}"
            backward = self._back_through_run(prefix, backward, inputs)
            backward = continue_backward(backward, self._initial_tensors, [], inputs, batched=False)
            self._delete_progress(prefix, keep=None)
            gradients = []
            for index, (tensor, gradient) in enumerate(zip(inputs, backward["gradients"], strict=True)):
                if not any(self._gather_from_ranks("has its gradients", gradient is not None)):
                    raise ValueError(
                        f"neither the run nor outer depends on inputs[{index}], {describe(tensor)}. Do not detach it "
                        "where you give it to StoredRun, and let it require grad before anything is computed from it."
                    )
                size = *shape, *tensor.shape
                gradients.append(tensor.new_zeros(size) if gradient is None else gradient.reshape(size))
        return tuple(gradients)

    def _back_through_run(self, prefix: str, backward: Backward, inputs: Sequence[Tensor]) -> Backward:
        """Take ``backward`` from the end of the run to its start, or go on from the files with this ``prefix``."""
        # A rank deletes a file only when all have written the next. So all have the one that the slowest is at.
        own = min(self._folder.stretches(prefix), default=self._stretch_count)
        reached = max(self._gather_from_ranks("looks for a stored backward pass", own))
        end = self._end
        if reached < self._stretch_count:
            backward = self._folder.read(prefix, reached)
            end = _End.of(self._folder.read("start", reached))
        for stretch in reversed(range(reached)):
            start: Start = self._folder.read("start", stretch)
            result = self._run_again(stretch, start, end)
            starts = result.start
            ends = differentiable_in(result.vector, result.state)[: len(backward["cotangents"])]
            end = _End.of(start)
            del start, result  # nothing needs the values of their states
            backward = continue_backward(backward, ends, starts, inputs, batched=self._can_batch_queries)
            del starts, ends  # with their snapshots
            self._folder.write(prefix, stretch, backward)
            self._delete_progress(prefix, keep=stretch)
        return backward

    def _run_again(self, stretch: int, start: Start, end: _End) -> StretchResult:
        steps = range(len(start["losses"]), end.steps_taken)
        with self._context.restored():
            result = self._stretches.run(start, steps, on_backward=self._on_backward, values_only=False)
        found, expected = (fingerprint(vector, start["vector"]) for vector in (result.vector, end.vector))
        if not steps_agree(found, expected, result.vector.dtype):
            raise RuntimeError(
                f"steps {steps[0]} to {steps[-1]} do not end at {self._folder.file('start', stretch + 1)}, so the "
                "gradient would be wrong. The loss, the rule, the batches and all that they use must be as they were "
                "in training. Another device or number of threads can also round so differently that a run drifts."
            )
        return result

    def _delete_progress(self, prefix: str, *, keep: int | None) -> None:
        self._gather_from_ranks(f"has stored its backward pass up to stretch {keep}")
        for stretch in self._folder.stretches(prefix):
            if stretch != keep:
                self._folder.file(prefix, stretch).unlink(missing_ok=True)

    # Ranks.

    def _gather_from_ranks(self, place: str, value: int = 0) -> list[int]:
        """Wait for the other ranks, if there are any, and return each one's ``value``."""
        return [value] if self._ranks is None else self._ranks.check_in_sync(place, value)

    def _sharing_errors(self) -> AbstractContextManager[None]:
        return nullcontext() if self._ranks is None else self._ranks.sharing_errors()


def check_inputs(inputs: object) -> list[Tensor]:
    tensors = [inputs] if isinstance(inputs, Tensor) else inputs
    if not isinstance(tensors, Iterable) or not (tensors := list(tensors)):
        raise TypeError(f"inputs must be a list of tensors, and not empty, got {describe(inputs)}.")
    for index, tensor in enumerate(tensors):
        if not (isinstance(tensor, Tensor) and tensor.requires_grad):
            raise ValueError(
                f"inputs[{index}] must be a tensor that requires grad, got {describe(tensor)}. Call requires_grad_() "
                "on it before you make the batches and the StoredRun."
            )
    return tensors


def start_backward(
    outer: Callable[[Tensor], Tensor], vector: Tensor, inputs: Sequence[Tensor]
) -> tuple[Backward, torch.Size]:
    """Return the gradients of ``outer`` at the end of the run, and the shape of its result."""
    vector = vector.detach().requires_grad_()
    with higher_order():  # torch's own chunked loss allows only one backward pass, and each query takes one
        queries = outer(vector)
    if not isinstance(queries, Tensor) or queries.dim() > 1 or not queries.numel():
        raise ValueError(f"outer must return a scalar or a 1-D tensor of queries, got {describe(queries)}.")
    rows = queries.reshape(-1)
    one_hot = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    cotangent, *gradients = _vjp([rows], [vector, *inputs], [one_hot], batched=False)
    if cotangent is None:
        raise ValueError(
            "outer's result does not depend on the vector that it is given. Compute it with fp.call(net, vector, ...), "
            "and not under no_grad."
        )
    return Backward(cotangents=[cotangent], gradients=gradients), queries.shape


def continue_backward(
    backward: Backward, ends: Sequence[Tensor], starts: Sequence[Tensor], inputs: Sequence[Tensor], *, batched: bool
) -> Backward:
    """Take ``backward`` from the tensors ``ends`` to the ``starts`` that they were computed from."""
    found = _vjp(ends, [*starts, *inputs], backward["cotangents"], batched=batched)
    pairs = zip(backward["gradients"], found[len(starts) :], strict=True)
    gradients = [new if old is None else old if new is None else old + new for old, new in pairs]
    return Backward(cotangents=found[: len(starts)], gradients=gradients)


def _vjp(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], *, batched: bool
) -> list[Tensor | None]:
    """``autograd.grad`` for each query. If ``batched``, they share one pass, and so the steps that run again."""
    pairs = [(y, dy) for y, dy in zip_longest(outputs, cotangents) if dy is not None and y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    used_outputs, used_cotangents = zip(*pairs, strict=True)
    # The graph is kept, because all stretches share the part that leads from the inputs to the batches.
    grad = partial(torch.autograd.grad, used_outputs, inputs, retain_graph=True, allow_unused=True)
    if batched and len(used_cotangents[0]) > 1:
        return list(grad(used_cotangents, is_grads_batched=True))
    by_query = [grad(query) for query in zip(*used_cotangents, strict=True)]
    return [None if each[0] is None else _stack(each) for each in zip(*by_query, strict=True)]


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))  # one may be as long as the vector


def _state_of_optimizer(rule: UpdateRule, vector: Tensor) -> PyTree:
    """If ``rule`` is from an optimizer that has taken steps, return its state, which tells one run from another."""
    of_optimizer = optimizer_rule_in(rule)
    if of_optimizer is None:
        return None
    states = of_optimizer.initial_state, of_optimizer.rule.init(vector)
    given, new = (checksum([tensor for tensor in tensors_in(state) if tensor.numel()]) for state in states)
    return None if given == new else rule.init(vector)
