"""The forward pass of a recomputed loop. The package's docstring has the algorithm."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._call.step_context import StepContext
from .._errors import warn
from .._torch.long_vectors import pooling
from .._torch.settings import deterministic_kernels
from .._torch.trees import contiguous_copy, map_tensors, tensors_in
from .._torch.types import Context, Gradients, PyTree
from .._unroll.step import LoopState, Microstep, MicrostepResult, Step
from .forward_context import ForwardContext
from .replayer import MicrostepRecord, Outputs, Replayer, outputs_of
from .subgraph import DetachedOutputs, Subgraph, VJPRequest, differentiable_tensors


class Tape:
    """Runs the microsteps of one loop, drops their graphs, and leaves the ``replayer`` what it needs to redo them."""

    def __init__(self, replayer: Replayer) -> None:
        self.replayer = replayer
        self._link = _ReplayerLink(replayer)
        self._forward_context: ForwardContext | None = None  # the latest microstep's
        # Whether the loss has been seen to capture a computed tensor, which only watching its operations can find.
        self._must_watch = False
        self._has_warned = False
        # The graph nodes from before the loop that step 0 has met. A later step tells old nodes from its own by their
        # sequence numbers. But each thread counts for itself, so an old node from another thread could pass for new.
        self._outside_nodes: set[Node] = set()

    @contextmanager
    def recording(self, step: Step) -> Iterator[Step]:
        """A context for the whole forward pass. It gives ``step``, made to record on this tape."""
        with self.replayer.running():
            yield step._replace(
                begin=lambda index, start: self._begin_step(index, step.begin(index, start)),
                run=self.record,
                finish=lambda end, aux: kept_alive_by(self, *step.finish(end, aux)),
            )
        self.replayer.pool.clear()
        self._outside_nodes.clear()

    def _begin_step(self, index: int, start: LoopState) -> LoopState:
        """Offer the step's ``start`` as a snapshot, and return the start for the step to use."""
        start = _with_differentiable_vector(start)
        if index == 0:
            # The first snapshot must not change when the caller edits its own tensors. The copy is contiguous, because
            # a snapshot from a file is, and other strides could make a replay round differently.
            start = map_tensors(contiguous_copy, start)
        self.replayer.count_step(start.vector)
        self.replayer.snapshots.offer(index, start, may_grow=start.carry is not None)
        self.replayer.records.append([])
        return start

    def record(
        self, microstep: Microstep, start: LoopState, step_context: StepContext, inplace: bool
    ) -> MicrostepResult:
        """``run_microstep``, after which one node stands for all that the microstep has added to the graph.

        The loop's ``inplace`` is ignored, because only the tape knows whether a snapshot still needs the state.
        """
        index = len(self.replayer.records) - 1
        self._forward_context = ForwardContext(start.vector.device, self._forward_context)
        record = MicrostepRecord(microstep, index, start, self._forward_context, self.replayer.checks)
        self.replayer.records[index].append(record)

        # The new node needs each captured tensor as an input. A graph holds the tensors that have no history, but not
        # computed ones, such as ``rate.exp()``. To find these, the tracer must see every operation's arguments, which
        # is slow. So it watches steps 0 and 1, and the later ones only if step 1 had such a tensor. Step 0 is no
        # guide: it may fill caches that no replay fills again, so it counts all that it computes without the vector
        # as captured.
        watch_operations = index < 2 or self._must_watch
        inplace = not self.replayer.snapshots.shares_memory(index)
        result, subgraph = record.run_first(
            microstep, start, step_context, self._outside_nodes, inplace=inplace, watch_operations=watch_operations
        )
        if index == 0:
            self._outside_nodes |= subgraph.outside_nodes
        self._must_watch |= index > 0 and _captures_computed_tensor(subgraph, microstep.batch)
        grad = result.grad.detach()
        loss = result.loss
        if self._on_all_ranks(DetachedOutputs.can_replace(subgraph)):
            detached = DetachedOutputs.of(outputs_of(result), subgraph)
            del result, subgraph  # this frees the activations
            vjp = partial(self._link.vjp, index, len(self.replayer.records[index]) - 1)
            outputs = detached.attach(differentiable_tensors(start), vjp)
        else:
            # The microstep keeps its graph, which gives the same gradient. If it was not watched, the next ones will
            # be, so memory does not grow and there is nothing to warn of.
            if subgraph.outputs and watch_operations:
                self._warn_of_kept_graph(index)
            # The next step may overwrite its state in place. It gets a copy, because this graph has saved the state.
            outputs = map_tensors(Tensor.clone, outputs_of(result))
        return self._finish_record(outputs, grad, loss)

    def _finish_record(self, outputs: Outputs, grad: Tensor, loss: Tensor) -> MicrostepResult:
        """Return the latest microstep's result."""
        index = len(self.replayer.records) - 1
        # These hooks tell the replayer how far a backward pass has come, for ``on_backward`` and for freeing snapshots.
        for node in {tensor.grad_fn for tensor in differentiable_tensors(outputs)}:
            if node is not None:
                node.register_prehook(partial(self._link.note_reached, index))
        # A view, such as logits[0], would keep all of its base for every step or snapshot.
        carry, aux = map_tensors(Tensor.clone, (outputs.carry, outputs.aux))
        if isinstance(outputs.end_or_grad, LoopState):
            return MicrostepResult(outputs.end_or_grad, grad, loss, carry, aux)
        return MicrostepResult(None, outputs.end_or_grad, loss, carry, aux)

    def _on_all_ranks(self, condition: bool) -> bool:
        """A replay has collectives, so either all ranks replay a microstep, or none does."""
        ranks = self.replayer.ranks
        return condition if ranks is None else not ranks.any("has recorded a microstep", not condition)

    def _warn_of_kept_graph(self, index: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"mode='recompute' keeps the activations of step {index}, and of any like it. The gradient is exact, "
                "but memory grows. The loss has a reentrant checkpoint, hands a computed tensor that it captures "
                "straight to TorchScript or an extension, or changes one in place. Pass use_reentrant=False, write "
                "tensor.view_as(tensor), or put it in carry=.",
                RuntimeWarning,
            )

    def summaries(self) -> list[PyTree]:
        """Return numbers and tensors that tell how each microstep has used what it captures."""
        return [record.summary() for step in self.replayer.records for record in step]

    def __del__(self) -> None:
        # The results have gone, but a tensor that loss_fn put aside may still lead into the graph.
        self._link.make_strong()


class _ReplayerLink:
    """The graph's reference to the replayer. It is weak for as long as the loop's results exist.

    The replayer holds the user's loss function, which may hold the loop's results, whose graph would hold the replayer.
    Python's collector could never free that cycle: it follows a tensor to its own ``grad_fn``, but no deeper into the
    graph. So the strong reference sits where the collector sees it, on each result's own ``grad_fn``, a ``_HoldTape``.
    """

    def __init__(self, replayer: Replayer) -> None:
        self._get: Callable[[], Replayer | None] = weakref.ref(replayer)

    def make_strong(self) -> None:
        replayer = self._get()  # None if the collector is freeing such a cycle
        self._get = lambda: replayer

    def vjp(self, step: int, position: int, request: VJPRequest) -> Gradients:
        replayer = self._get()
        if replayer is None:
            raise RuntimeError("the result of this unroll has been collected. Keep it until backward() is done.")
        return replayer.vjp(replayer.records[step][position], request)

    def note_reached(self, step: int, grads: Gradients) -> None:
        replayer = self._get()
        if replayer is not None and any(grad is not None for grad in grads):
            replayer.note_reached(step)


def kept_alive_by(tape: object, end: LoopState, aux: PyTree) -> tuple[LoopState, PyTree]:
    """Return a loop's results, each with a node that holds its ``tape``. ``_ReplayerLink`` says why."""

    def hold(tensor: Tensor, copy_gradient: bool = False) -> Tensor:
        return tensor if tensor.grad_fn is None else _HoldTape.apply(tensor, tape, copy_gradient)

    # Adam's backward overwrites the gradients of its state. The user may have passed those in, so it gets copies.
    state = map_tensors(partial(hold, copy_gradient=True), end.state)
    return LoopState(hold(end.vector), state, carry=map_tensors(hold, end.carry)), map_tensors(hold, aux)


class _HoldTape(torch.autograd.Function):
    """The identity, with a node that keeps ``tape`` alive."""

    @staticmethod
    def forward(ctx: Context, result: Tensor, tape: object, copy_gradient: bool) -> Tensor:
        ctx.tape = tape
        ctx.copy_gradient = copy_gradient
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        return grad.clone() if ctx.copy_gradient and grad is not None else grad, None, None


def summaries_behind(nodes: Iterable[Any]) -> list[PyTree]:
    """Return the ``summaries`` of the tapes whose loops have a result among ``nodes``."""
    tapes = dict.fromkeys(node.tape for node in nodes if node.name() == "_HoldTapeBackward")
    return [summary for tape in tapes for summary in tape.summaries()]


@contextmanager
def without_history(step: Step) -> Iterator[Step]:
    """Like ``Tape.recording``, and the step gives the same bits, but nothing is kept for a backward pass.

    ``no_grad`` would not do: without a graph, torch picks kernels that round differently.
    """
    owns_state = False  # until the first update, the state is the caller's and must not be overwritten

    def run(microstep: Microstep, start: LoopState, step_context: StepContext, inplace: bool) -> MicrostepResult:
        nonlocal owns_state
        torch.clear_autocast_cache()
        with deterministic_kernels():
            result = step.run(microstep, start, step_context, owns_state)
        owns_state |= result.end is not None
        return map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), result)

    with pooling({}):
        yield step._replace(begin=lambda index, start: _with_differentiable_vector(step.begin(index, start)), run=run)


def _with_differentiable_vector(start: LoopState) -> LoopState:
    """A subgraph is traced from its inputs, and a vector that does not require grad would be none."""
    return start if start.vector.requires_grad else start._replace(vector=start.vector.detach().requires_grad_())


def _captures_computed_tensor(subgraph: Subgraph, batch: PyTree) -> bool:
    """Whether ``subgraph`` captures a computed tensor that is not in ``batch``. None is one that it did not see."""
    in_batch = set(map(id, tensors_in(batch)))
    return any(tensor is None or not (tensor.is_leaf or id(tensor) in in_batch) for tensor in subgraph.captured)
