"""Run recorded stages again, in the order in which a backward pass asks for them."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._call.scope import StepContext
from ..._rules.chunked_adam import donating
from ..._rules.composed import is_built_in
from ..._torch.graph import after_this_pass, pass_keeps_graph, pass_number
from ..._torch.heap import Trimmer
from ..._torch.pool import Pool, pooling
from ..._torch.transforms import outside_batched_gradients, tensors_in, tree_flatten, tree_map_only
from ..distributed.sync import RankGroup
from ..microstep import Carry, Microstep, Outcome, added, run_microstep
from .fingerprint import agree, fingerprint
from .forward_context import ForwardContext, buffers_restored
from .function import Gradients, Subgraph, VJPRequest, differentiable, in_this_thread, put_in
from .graph_fingerprint import GraphFingerprint, wiring
from .saved import Shelf
from .snapshots import Snapshots, Start


def outputs_of(outcome: Outcome) -> tuple[Any, Any]:
    """What the rest of the loop gets from a stage, and may send gradients to."""
    return outcome.grad if outcome.vector is None else (outcome.vector, outcome.state), outcome.aux


def evidence(start: Tensor, outcome: Outcome) -> Tensor:
    """What a replay must match: a row each for the gradient, the step, the loss and each tensor of aux."""
    rows = [fingerprint(outcome.grad)]
    if outcome.vector is not None:
        rows.append(fingerprint(outcome.vector, start))
    others = [outcome.loss, *[tensor for tensor in tensors_in(outcome.aux) if tensor.requires_grad]]
    return torch.stack(rows + [fingerprint(tensor).to(rows[0]) for tensor in others])


class MicrostepRecord:
    """A stage, and what was noted when it first ran."""

    evidence: Tensor
    shelf: Callable[[], Shelf | None]  # it outlives the run if some of the graph does
    cpu_bytes: int
    wiring: GraphFingerprint | None = None  # if gradients leave it by other ways than the vector and the state
    exits: list[Any] | None = None  # the nodes below its graph, if that stays

    def __init__(self, microstep: Microstep, step: int, conditions: ForwardContext, journal: Any, carry: Carry) -> None:
        self.microstep = microstep._replace(batch=_own_containers(microstep.batch))  # the loss may pop its labels
        self.step, self.conditions, self.journal = step, conditions, journal
        self.built_in = microstep.rule is not None and is_built_in(microstep.rule)
        self._places = [differentiable(tree_flatten(tree)[0]) for tree in (carry, microstep.batch)]

    def inputs(self, carry: Carry) -> list[Tensor]:
        """The tensors that required grad the first time."""
        inputs: list[Any] = []
        for tree, places in zip((carry, self.microstep.batch), self._places, strict=True):
            leaves = tree_flatten(tree)[0] if places else []
            inputs += [leaves[place] if place < len(leaves) else None for place in places]
        return inputs if all(isinstance(tensor, Tensor) for tensor in inputs) else self.differs()

    def run(
        self, carry: Carry, batch: Any, step_context: StepContext, sources: Sequence[Tensor] | None, spare: bool
    ) -> tuple[Subgraph, Outcome]:
        torch.clear_autocast_cache()  # or one stage would use another's casts
        run = Subgraph()
        entered = iter(run.start(self.inputs(carry), sources))
        carry, batch = map(partial(put_in, entered), (carry, batch), self._places)
        with in_this_thread():
            spare = self.built_in and (spare or self.microstep.restart)
            outcome = run_microstep(self.microstep._replace(batch=batch), carry, step_context, spare)
        run.finish([tensor for tensor in tensors_in(outputs_of(outcome)) if tensor.requires_grad])
        run.point, step_context.point_node = step_context.point_node, None
        return run, outcome

    def wiring_of(self, run: Subgraph, device: torch.device, older: Sequence[Any] = ()) -> GraphFingerprint | None:
        graph, edges, carried = run.outline(older), run.edges_in(), len(self._places[0])
        if len(edges) == carried and all(node is run.point for node, _ in graph.exits):
            return None
        return wiring(graph, set(edges[:carried]), run.point, device)

    def differs(self) -> NoReturn:
        raise RuntimeError(
            f"mode='recompute' ran step {self.step} again and got another result, so the gradient would be "
            "wrong. loss_fn and the rule must give the same values until backward() is done: they must not draw "
            "from an iterator or a generator of their own, and nothing that they use (a loop variable, a buffer, "
            "a tensor or its requires_grad) may change. Pass such things in batches, and also any tensor that loss_fn "
            "differentiates by. Or use mode='full'."
        )


def _own_containers(batch: Any) -> Any:
    return tree_map_only(MutableMapping, copy.copy, batch)  # those that are left, such as a BatchEncoding


class Replayer:
    """Lets one stage at a time hold its activations."""

    def __init__(self, snapshots: Snapshots, on_backward: Callable[[int], Any] | None, ranks: RankGroup | None) -> None:
        self.steps: list[list[MicrostepRecord]] = []
        self.snapshots, self._trimmer = snapshots, Trimmer()
        self.pool: Pool = {}
        self._on_backward, self._together = on_backward, nullcontext if ranks is None else ranks.together
        self._lock, self._depth = threading.RLock(), 0
        self._filled: Callable[[], Shelf | None] = lambda: None
        self._vector: tuple[int, Tensor] | None = None  # for the earlier batches of a step
        self._pass, self._unreported = -1, 0

    @contextmanager
    def working(self, lock: bool = True) -> Iterator[None]:
        """Passes that start in here are the loop's own. An exception leaves no files."""
        with self._lock if lock else nullcontext(), self._together(), pooling(self.pool):
            self._depth += 1
            try:
                yield
            except BaseException:
                self.pool.clear()
                self.snapshots.withdraw()
                raise
            finally:
                self._depth -= 1

    def tidy(self, take: MicrostepRecord) -> None:
        """Count a run's activations as freed. A graph that stays keeps far more of the heap from being used again."""
        self._trimmer.freed(take.cpu_bytes if take.shelf() is not None else take.cpu_bytes // 16)

    def reached(self, step: int) -> None:
        """A backward pass has come to ``step``, so it is done with the one after."""
        with self._lock:
            if self._depth:
                return
            if pass_number() != self._pass:
                self._pass, self._unreported = pass_number(), step
                after_this_pass(partial(self._end_pass, _is_last_pass()))
            elif step < self._unreported:
                self._report()
                self._unreported = step

    def _report(self) -> None:
        if self._on_backward is not None:
            with self.working():
                self._on_backward(self._unreported)

    def _end_pass(self, last: bool) -> None:
        self._empty_shelf()
        self._vector = None
        self.pool.clear()
        if last:
            self.snapshots.withdraw()
        self._report()

    def refill(self, step: int, part: int) -> list[Tensor]:
        """What a stage whose graph is still there has saved."""
        self.pool.clear()  # those nodes cannot use it
        with self.working(), pooling({}), ExitStack() as cleanup:
            return self._replay(step, part, None, self.steps[step][part].exits, cleanup)[2]

    def answer(self, step: int, part: int, request: VJPRequest) -> Gradients:
        """The gradients of a stage that has become one node."""
        take, attached = self.steps[step][part], torch.is_grad_enabled()
        with self.working(), ExitStack() as cleanup:
            run, spare, _ = self._replay(step, part, request.sources if attached else None, request.nodes, cleanup)
            # The state's gradients come from the next step, which is done with them. The last step's are the user's.
            spare += request.gradients[1:] if step + 1 < len(self.steps) else ()
            with in_this_thread(), donating(spare if take.built_in and not attached else ()):
                gradients = run.vjp(request)
            return take.differs() if gradients is None else gradients

    def _replay(
        self, step: int, part: int, sources: Any, older: Any, cleanup: ExitStack
    ) -> tuple[Subgraph, list[Any], list[Tensor]]:
        """The run, the tensors of the state that it made, and all that it saved."""
        take = self.steps[step][part]
        self._empty_shelf()
        self.tidy(take)
        carry = self._carry(step, part)
        run, outcome, saved = self._run_again(take, carry, sources, cleanup)
        if not agree(evidence(carry.vector, outcome), take.evidence, carry.vector.dtype):
            take.differs()
        if take.wiring is not None and older is not None:
            found = take.wiring_of(run, carry.vector.device, older)
            # A graph that has stayed takes only tensors from the replay.
            if found is None or not found.matches(take.wiring, carry.vector.dtype, settings=take.exits is None):
                take.differs()
        if (shelf := take.shelf()) is not None:
            shelf.fill(saved if len(saved) == len(shelf) else take.differs())
            self._filled = weakref.ref(shelf)
        return run, tensors_in(outcome.state), saved

    def _run_again(
        self, take: MicrostepRecord, carry: Carry, sources: Any, cleanup: ExitStack
    ) -> tuple[Subgraph, Outcome, Any]:
        journal = {kind: list(entries) for kind, entries in take.journal.items()}
        saved: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(take.conditions.restored())
            stack.enter_context(buffers_restored())
            stack.enter_context(outside_batched_gradients())
            if take.shelf() is not None:  # perhaps as loss_fn puts tensors aside, which it will do again
                shelf = Shelf(_put_aside_in_a_replay)
                shelf.log = saved
                stack.callback(setattr, shelf, "log", None)
                stack.enter_context(shelf.storing())
                if sources is None:
                    cleanup.callback(shelf.empty)
            spare = not self.snapshots.shares_memory(take.step)
            step_context, batch = (
                StepContext(True, journal=journal, replaying=True),
                _own_containers(take.microstep.batch),
            )
            try:
                return *take.run(carry, batch, step_context, sources, spare), saved
            except Exception as error:
                error.add_note(f"mode='recompute' was running step {take.step} again, for the backward pass.")
                raise

    def _carry(self, step: int, part: int) -> Carry:
        takes = self.steps[step]
        if takes[part].microstep.rule is None and self._vector is not None and self._vector[0] == step:
            return Carry(self._vector[1], None, None)
        self._vector = None
        vector, state = self.snapshots.reach(step, self._advance, _is_last_pass())
        self._vector = (step, vector) if len(takes) > 1 else None
        return (
            Carry(vector, None, None) if takes[part].microstep.rule is None else self._last_carry(step, (vector, state))
        )

    def _last_carry(self, step: int, start: Start) -> Carry:
        total = None
        for take in self.steps[step][:-1]:
            total = added(total, self._values(take, Carry(start[0], None, None)))
        return Carry(start[0], None if self.steps[step][-1].microstep.restart else start[1], total)

    def _advance(self, step: int, start: Start) -> Start:
        self.tidy(self.steps[step][-1])
        return self._values(self.steps[step][-1], self._last_carry(step, start))

    def _values(self, take: MicrostepRecord, carry: Carry) -> Any:
        """With a graph, as the first time, for without one torch picks kernels that round differently."""
        with ExitStack() as cleanup:
            outcome = self._run_again(take, carry, None, cleanup)[1]
            return tree_map_only(Tensor, Tensor.detach, outputs_of(outcome)[0])

    def _empty_shelf(self) -> None:
        if (shelf := self._filled()) is not None:
            shelf.empty()
        self._filled = lambda: None


def _is_last_pass() -> bool:
    return not (pass_keeps_graph() or torch.is_grad_enabled())


def _put_aside_in_a_replay() -> NoReturn:
    raise RuntimeError(
        "this tensor was put aside by loss_fn or the rule while mode='recompute' ran them again, and cannot be "
        "differentiated. Return what you need from loss_fn, with has_aux=True, and keep a rule's tensors in its "
        "state, within tuples, lists and dicts."
    )
