"""The forward pass of a recomputed loop. The package's docstring has the algorithm."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._call.step_context import StepContext
from .._errors import warn
from .._torch.trees import map_tensors, tensors_in
from .._torch.types import Context, Gradients, PyTree
from .._unroll.step import Carry, Microstep, MicrostepResult
from .forward_context import ForwardContext
from .replayer import MicrostepRecord, Replayer, outputs_of
from .snapshots import StepStart
from .subgraph import DetachedOutputs, Subgraph, VJPFunction, VJPRequest, differentiable_tensors


class Tape:
    """Runs the microsteps of one loop, and leaves a ``Replayer`` all that it needs to run them again."""

    def __init__(self, replayer: Replayer) -> None:
        self.replayer = replayer
        self._link = _ReplayerLink(self.replayer)
        self._forward_context: ForwardContext | None = None  # the latest
        self._must_watch = False  # whether a microstep has captured a tensor that only watching its operations finds
        self._has_kept_a_graph = False
        # Nodes from before the loop. Step 0 finds them because they do not depend on its inputs. Later steps go by
        # sequence numbers, which can collide with another thread's, so they are given this set.
        self._outside_nodes: set[Node] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A context for the whole forward pass."""
        with self.replayer.running():
            yield
        self.replayer.pool.clear()
        self._outside_nodes.clear()

    def begin_step(self, vector: Tensor, state: PyTree) -> StepStart:
        """Offer the step's start as a snapshot. Return the vector and the state for the step to use."""
        vector = vector if vector.requires_grad else vector.detach().requires_grad_()  # a subgraph needs an input
        start = StepStart(vector, state)
        if not self.replayer.records:
            # The caller may go on to change its tensors in place. A replay would also have other strides than they do.
            start = map_tensors(_contiguous_copy, start)
        self.replayer.count_step(vector)
        self.replayer.snapshots.offer(len(self.replayer.records), start)
        self.replayer.records.append([])
        return start

    def record(self, microstep: Microstep, carry: Carry, step_context: StepContext) -> MicrostepResult:
        """``run_microstep``, after which one node stands for all that it has added to the graph."""
        step = len(self.replayer.records) - 1
        self._forward_context = ForwardContext(carry.vector.device, self._forward_context)
        record = MicrostepRecord(microstep, step, carry, self._forward_context, self.replayer.checks)
        self.replayer.records[step].append(record)

        # Watching every operation is slow, and is needed only to find captured tensors that are not leaves. Step 0
        # always has those (see MicrostepRecord), so step 1 shows whether the later steps must be watched. If such a
        # tensor first comes after that, one microstep keeps its graph, which is too little to warn of.
        watch_operations = step < 2 or self._must_watch
        inplace = not self.replayer.snapshots.shares_memory(step)
        result, subgraph = record.run_first(
            microstep, carry, step_context, self._outside_nodes, inplace=inplace, watch_operations=watch_operations
        )
        if step == 0:
            self._outside_nodes |= subgraph.outside_nodes
        self._must_watch |= step > 0 and _captures_computed_tensor(subgraph, microstep.batch)
        grad = result.grad.detach()
        loss = result.loss
        if self._on_all_ranks(DetachedOutputs.can_replace(subgraph)):
            detached = DetachedOutputs.of(outputs_of(result), subgraph)
            del result, subgraph
            output, aux = detached.attach(differentiable_tensors(carry), self.vjp_of_last_record())
        else:
            if subgraph.outputs and watch_operations:
                self._warn_of_kept_graph(step)
            # The next step may overwrite its state, which this graph has saved.
            output, aux = map_tensors(Tensor.clone, outputs_of(result))
        return self.finish_record(output, aux, grad, loss)

    def vjp_of_last_record(self) -> VJPFunction:
        records = self.replayer.records
        return partial(self._link.vjp, len(records) - 1, len(records[-1]) - 1)

    def finish_record(self, output: Carry | Tensor, aux: PyTree, grad: Tensor, loss: Tensor) -> MicrostepResult:
        """Have the replayer told when a backward pass reaches ``output`` or ``aux``, and return them to the loop."""
        step = len(self.replayer.records) - 1
        for node in {tensor.grad_fn for tensor in differentiable_tensors((output, aux))}:
            if node is not None:
                node.register_prehook(partial(self._link.note_reached, step))
        aux = map_tensors(Tensor.clone, aux)  # a view would hold all of its base, at every step
        if isinstance(output, Carry):
            return MicrostepResult(output, grad, loss, aux)
        return MicrostepResult(None, output, loss, aux)

    def _on_all_ranks(self, condition: bool) -> bool:
        ranks = self.replayer.ranks
        return condition if ranks is None else not ranks.any("has recorded a microstep", not condition)

    def _warn_of_kept_graph(self, step: int) -> None:
        if not self._has_kept_a_graph:
            self._has_kept_a_graph = True
            warn(
                f"mode='recompute' keeps the activations of step {step}, and of any like it. The gradient is exact, "
                "but memory grows. The loss has a reentrant checkpoint, or hands a computed tensor that it captures "
                "straight to TorchScript or an extension. Pass use_reentrant=False, or write tensor.view_as(tensor).",
                RuntimeWarning,
            )

    def attach_to(self, results: PyTree, *, copy_gradients: bool = False) -> PyTree:
        """Return ``results``, made to keep this tape alive.

        ``copy_gradients`` is for the state. The rule's backward overwrites its gradients, which the user may hold.
        """

        def attach(tensor: Tensor) -> Tensor:
            return tensor if tensor.grad_fn is None else _HoldTape.apply(tensor, self, copy_gradients)

        return map_tensors(attach, results)

    def __del__(self) -> None:
        # The results have gone, but a tensor that loss_fn put aside may still lead into the graph.
        self._link.make_strong()


class _ReplayerLink:
    """The graph's reference to the replayer. It is weak for as long as the loop's results exist.

    The replayer holds the user's loss function, which may hold those results. Python's collector cannot see a cycle
    that passes through the inside of a graph. It follows a tensor to its own ``grad_fn`` and no deeper. So the strong
    reference is on each result's ``grad_fn``, a ``_HoldTape``.
    """

    def __init__(self, replayer: Replayer) -> None:
        self._get: Callable[[], Replayer | None] = weakref.ref(replayer)

    def make_strong(self) -> None:
        replayer = self._get()  # None if the collector has found such a cycle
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


class _HoldTape(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, result: Tensor, tape: Tape, copy_gradient: bool) -> Tensor:
        ctx.tape = tape
        ctx.copy_gradient = copy_gradient
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        return grad.clone() if ctx.copy_gradient and grad is not None else grad, None, None


def _captures_computed_tensor(subgraph: Subgraph, batch: PyTree) -> bool:
    """Whether ``subgraph`` captures anything but leaves and the tensors of ``batch``."""
    in_batch = set(map(id, tensors_in(batch)))
    return any(tensor is None or not (tensor.is_leaf or id(tensor) in in_batch) for tensor in subgraph.captured)


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.layout == torch.strided else tensor.clone()
