"""Record a loop so that its memory does not grow with its length.

Each stage runs as it does in ``mode="full"``. Then its graph gives way to a single node, which runs the stage again
when backward reaches it. Where that cannot be done, the graph stays and only its saved tensors go.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._call.scope import StepContext
from ..._torch.transforms import tree_flatten, tree_map_only, tree_unflatten
from ..distributed.sync import RankGroup
from ..microstep import Carry, Microstep, Outcome
from .forward_context import ForwardContext
from .function import Gradients, VJPRequest, Watcher, captured_by, collapsed, differentiable
from .replayer import MicrostepRecord, Replayer, evidence, outputs_of
from .saved import Shelf
from .snapshots import Snapshots


class Tape:
    """Records the stages of one loop, and holds all that they know of the user's objects.

    Those may hold the result in turn, and Python's collector cannot look inside a graph for that cycle. It can look at
    a tensor's own node. So the results' nodes hold the tape, and the rest of the graph only refers to it weakly.
    """

    def __init__(self, snapshots: Snapshots, on_backward: Callable[[int], Any] | None, ranks: RankGroup | None) -> None:
        self._replayer, self._ranks = Replayer(snapshots, on_backward, ranks), ranks
        self._link = _Link(self._replayer)
        self._conditions: ForwardContext | None = None
        self._watching = False  # it slows every operation, so it waits for the first stage that needs it

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._replayer.working(lock=False):
            yield
        self._replayer.pool.clear()

    def begin_step(self, vector: Tensor, state: Any) -> None:
        self._replayer.snapshots.offer(len(self._replayer.steps), (vector, state))
        self._replayer.steps.append([])

    def record(self, microstep: Microstep, carry: Carry, step_context: StepContext) -> Outcome:
        steps = self._replayer.steps
        step, part = len(steps) - 1, len(steps[-1])
        self._conditions, step_context.journal = ForwardContext(carry.vector.device, self._conditions), {}
        take = MicrostepRecord(microstep, step, self._conditions, step_context.journal, carry)
        steps[-1].append(take)
        shelf, watcher = Shelf(partial(self._link.refill, step, part)), Watcher() if self._watching else None
        inputs, spare = take.inputs(carry), step > 0 and not self._replayer.snapshots.shares_memory(step)
        with self._conditions.watching_modules(), shelf.storing(), watcher or nullcontext():
            run, outcome = take.run(carry, microstep.batch, step_context, inputs, spare)
        take.evidence, take.shelf, take.cpu_bytes = evidence(carry.vector, outcome), weakref.ref(shelf), shelf.cpu_bytes
        take.wiring = take.wiring_of(run, carry.vector.device)
        shelf.empty()
        del shelf
        found = captured_by(run, watcher)
        self._watching = self._watching or found is None
        if self._ranks is not None and self._ranks.any("has recorded a stage", found is None):
            found = None  # a graph that stays replays at another moment

        grad, loss = outcome.grad.detach(), outcome.loss
        leaves, nest = tree_flatten(outputs_of(outcome))
        places = differentiable(leaves)
        # The first step may fill caches, and so build nodes that no replay does.
        if found is not None and step > 0 and places:
            for place in places:
                leaves[place] = leaves[place].detach()
            del run, outcome, watcher
            answer = partial(self._link.answer, step, part)
            outputs = collapsed([leaves[place] for place in places], inputs, found[0], answer)
            for place, output in zip(places, outputs, strict=True):
                leaves[place] = output
        else:
            take.exits = [node for node, _ in run.outline().exits]
        for node in {leaves[place].grad_fn for place in places} - {None}:
            node.register_prehook(partial(_reached, weakref.ref(self._replayer), step))
        self._replayer.tidy(take)

        result, aux = tree_unflatten(leaves, nest)
        aux = tree_map_only(Tensor, Tensor.clone, aux)  # a view would hold all of its base, at every step
        if microstep.rule is None:
            return Outcome(None, None, result, loss, aux)
        return Outcome(result[0], result[1], grad, loss, aux)

    def kept_by(self, results: Any) -> Any:
        return tree_map_only(Tensor, lambda t: _Keep.apply(t, self) if t.grad_fn is not None else t, results)

    def __del__(self) -> None:
        # The results have gone, but a tensor that loss_fn put aside may still lead into the graph. If they have gone
        # with a cycle, the collector has cleared the weak reference by now.
        self._link.hold()


class _Link:
    """The graph's way to the replayer."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer: Callable[[], Any] = weakref.ref(replayer)

    def hold(self) -> None:
        replayer = self._replayer()
        self._replayer = lambda: replayer

    def refill(self, step: int, part: int) -> list[Tensor]:
        return self._replayer().refill(step, part)

    def answer(self, step: int, part: int, request: VJPRequest) -> Gradients:
        return self._replayer().answer(step, part, request)


def _reached(reference: Callable[[], Replayer | None], step: int, grads: Gradients) -> None:
    if (replayer := reference()) is not None and any(grad is not None for grad in grads):
        replayer.reached(step)


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, tape: Tape) -> Tensor:
        ctx.tape = tape
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return grad, None
