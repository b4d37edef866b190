"""What a loop of graphs keeps of its forward pass, and the one autograd node that runs it backwards."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..._call.step_context import DeferredChecks
from ..._recompute.replayer import STEPS_PER_TRIM
from ..._recompute.snapshots import Snapshots
from ..._recompute.tape import kept_alive_by
from ..._torch.autograd import edges_of, is_last_pass, is_wanted
from ..._torch.memory import Trimmer
from ..._torch.settings import RandomState, deterministic_kernels
from ..._torch.transforms import backward_is_transformed, version
from ..._torch.trees import map_tensors, tensors_in
from ..._torch.types import Context, Gradients, PyTree
from ..step import LoopState, add_gradient
from .bindings import GRAD_SUM, Binding, GraphRun

Registers = dict[str, Tensor]  # see ``bindings.py``
# The gradients of the registers, by name, and of the tensors from outside the loop, by id.
_Gradients = dict[str | int, Tensor]

_STEPS_PER_CHECK = 64  # comparing fingerprints costs about the same for one step as for so many
_SECONDS_PER_TRIM = 0.5  # trimming the heap takes about 4 ms, which is ten steps of a small model


class _Record(NamedTuple):
    """All that is needed to run one microstep again, but the registers."""

    binding: Binding
    arguments: list[str | Tensor]  # for each of the graph's: a register's name, or a tensor from outside the loop
    versions: list[int]  # of those tensors
    random_state: RandomState | None
    fingerprint: Tensor
    batch_number: int  # its row in the stacked aux


def _versions(arguments: Sequence[str | Tensor]) -> list[int]:
    return [version(each) for each in arguments if not isinstance(each, str)]


class GraphTape:
    """The microsteps of one loop.

    Args:
        snapshots: Holds the registers at the start of some steps. With None, those of all steps are kept.
        on_backward: Each runs with a step's index when a backward pass has finished that step.
    """

    def __init__(
        self, snapshots: Snapshots | None, checks: DeferredChecks, on_backward: Sequence[Callable[[int], object]]
    ) -> None:
        self._snapshots = snapshots
        self._checks = checks
        self._on_backward = on_backward
        self._steps: list[list[_Record]] = []
        self._starts: list[Registers] = []  # without ``snapshots``
        self._registers: Registers = {}  # the latest. Step 0 has none: all its arguments come from outside the loop
        self._batch_count = 0
        # By id: the node's inputs, which are the differentiable tensors from outside, and each one's first step.
        self._inputs: dict[int, tuple[Tensor, int]] = {}
        self._unanchored: list[Tensor] = []  # the latest ``new_anchor``, and the inputs that have come since
        self._result_keys: list[str | int] = []  # for each of the node's outputs: a register's name, or a place in aux
        self._trimmer = Trimmer(STEPS_PER_TRIM, _SECONDS_PER_TRIM)
        self._lock = threading.RLock()

    # The forward pass.

    def begin_step(self) -> None:
        if self._snapshots is None:
            self._starts.append(self._registers)
        else:
            self._snapshots.offer(len(self._steps), self._registers)
            self._trimmer.add()
        self._steps.append([])

    def record(self, binding: Binding, run: GraphRun, grad_sum: Tensor | None) -> None:
        """Note a microstep's ``run``, which has got the sum of the step's earlier gradients as ``grad_sum``."""
        names = {id(tensor): name for name, tensor in self._registers.items()} | {id(grad_sum): GRAD_SUM}
        fixed = binding.graph.fixed_arguments
        arguments = [
            names.get(id(argument)) or self._keep(argument, may_copy=i not in fixed)
            for i, argument in enumerate(run.arguments)
        ]
        fingerprint = run.outputs[binding.graph.spec.fingerprint_position]
        record = _Record(binding, arguments, _versions(arguments), run.random_state, fingerprint, self._batch_count)
        self._steps[-1].append(record)
        self._batch_count += 1
        self._registers = _written(self._registers, binding, run.outputs)

    def _keep(self, argument: Tensor, *, may_copy: bool) -> Tensor:
        if argument.requires_grad:
            if id(argument) not in self._inputs:
                self._inputs[id(argument)] = argument, len(self._steps) - 1
                self._unanchored.append(argument)
        elif may_copy and not argument.dim():  # a scalar may be a counter or a rate that is later changed in place
            return argument.clone()
        return argument

    def new_anchor(self, put_aside: Sequence[Tensor] = ()) -> Tensor:
        """Return a tensor at which a backward pass raises, as it will at those that the loss has ``put_aside``.

        Their node has a path to every input so far, or ``autograd.grad`` would skip it.
        """
        for tensor in put_aside:
            tensor.requires_grad_(False)
        sources = self._unanchored or [torch.empty(0, device="cpu", requires_grad=True)]
        anchor, *_ = _PutAside.apply(len(put_aside), *put_aside, *sources)
        self._unanchored = [anchor]
        return anchor

    def attach(self, end: LoopState, aux: PyTree) -> tuple[LoopState, PyTree]:
        """Return the loop's results as the outputs of one node."""
        names: dict[int, str | int] = {id(tensor): name for name, tensor in self._registers.items()}
        names |= {id(tensor): i for i, tensor in enumerate(tensors_in(aux))}
        results = [tensor for tensor in tensors_in((end, aux)) if tensor.requires_grad]
        self._result_keys = [names[id(tensor)] for tensor in results]
        self._registers, self._unanchored = {}, []
        attached = iter(_GraphedLoop.apply(weakref.ref(self), results, *[each for each, _ in self._inputs.values()]))
        return kept_alive_by(self, *map_tensors(lambda t: next(attached) if t.requires_grad else t, (end, aux)))

    def summaries(self) -> list[PyTree]:
        """Return strings and tensors that tell how each microstep has used the tensors from outside."""
        return [(record.binding.graph.spec.operations_id, record.arguments) for step in self._steps for record in step]

    # The backward pass.

    def vjp(self, grad_results: Gradients, wanted: Sequence[bool]) -> Gradients:
        """Return the gradients of the node's inputs. It goes back as far as the first use of a ``wanted`` one."""
        pairs = [(name, grad) for name, grad in zip(self._result_keys, grad_results, strict=True) if grad is not None]
        grads: _Gradients = {name: grad for name, grad in pairs if isinstance(name, str)}
        aux_grads = {position: grad for position, grad in pairs if isinstance(position, int)}
        first_uses = [step for (_, step), is_needed in zip(self._inputs.values(), wanted, strict=True) if is_needed]
        steps = range(min(first_uses, default=len(self._steps)), len(self._steps))[::-1]
        # The last step is checked at once, because a change before the pass would show in every step.
        size = 1 if self._on_backward else _STEPS_PER_CHECK
        chunks = [steps[:1], *[steps[first : first + size] for first in range(1, len(steps), size)]]
        frees_graph = is_last_pass()
        with self._lock, self._checks.check_after_backward(), ExitStack() as on_exit:
            on_exit.callback(self.release)
            for chunk in filter(None, chunks):
                self._reverse(chunk, grads, aux_grads, frees_graph)
                for callback in self._on_backward:
                    callback(chunk[0])
            gradients = tuple(grads.get(key) for key in self._inputs)
            if frees_graph:
                self._steps, self._starts, self._inputs = [], [], {}
            else:
                on_exit.pop_all()
        return gradients

    def _reverse(self, steps: range, grads: _Gradients, aux_grads: dict[int, Tensor], frees_graph: bool) -> None:
        """Take ``grads`` back through ``steps``."""
        found = []
        with deterministic_kernels():
            for step in steps:
                microsteps = list(self._microsteps(step, self._start_of(step, frees_graph)))
                while microsteps:
                    record, arguments = microsteps.pop()
                    found.append((step, record, _add_vjp(grads, aux_grads, record, arguments)))
        self._check_fingerprints(found)

    def _start_of(self, step: int, is_last_use: bool) -> Registers:
        if self._snapshots is None:
            return self._starts[step]
        self._trimmer.add()
        return self._snapshots.reach(step, self._advance, is_last_use)

    def _microsteps(self, step: int, registers: Registers) -> Iterator[tuple[_Record, list[Tensor]]]:
        """Yield each microstep of ``step`` with its arguments. The earlier ones run again, to give those."""
        for record in self._steps[step]:
            if _versions(record.arguments) != record.versions:
                raise RuntimeError(_mismatch_message(step))
            arguments = [registers[each] if isinstance(each, str) else each for each in record.arguments]
            yield record, arguments
            if (grad_position := record.binding.grad_position) is not None:
                outputs = _run_again(record, arguments)
                grad_sum = add_gradient(registers.get(GRAD_SUM), outputs[grad_position])
                registers = _written(registers, record.binding, outputs) | {GRAD_SUM: grad_sum}

    def _advance(self, step: int, registers: Registers) -> Registers:
        """Run ``step`` from its ``registers``, and return those of the next."""
        self._trimmer.add()
        *_, (last, arguments) = self._microsteps(step, registers)
        return _written(registers, last.binding, _run_again(last, arguments))

    def _check_fingerprints(self, found: Sequence[tuple[int, _Record, Tensor]]) -> None:
        """Raise unless each VJP has ``found`` the fingerprint of its record."""
        steps, records, fingerprints = zip(*found, strict=True)
        expected = torch.stack([record.fingerprint for record in records])
        tolerance = max(record.binding.graph.spec.tolerance for record in records)
        # The two graphs round differently. That alone can move a loss near 0, or switch a ReLU and so move the
        # gradient's norm. So it is a mismatch only if both differ.
        agree = torch.isclose(torch.stack(fingerprints), expected, tolerance, 0, equal_nan=True).any(1)
        self._checks.require(agree.all(), lambda: _mismatch_message(steps[agree.tolist().index(False)]))

    def release(self) -> None:
        """Drop the snapshots that another backward pass could make again, and their file."""
        if self._snapshots is not None:
            self._snapshots.release()


def _written(registers: Registers, binding: Binding, outputs: Sequence[Tensor]) -> Registers:
    """Return the ``registers`` after a microstep. An update writes all that the next step reads."""
    written = {name: outputs[position] for name, position in binding.writes.items()}
    return written if binding.grad_position is None else registers | written


def _run_again(record: _Record, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    with _drawing_as_before(record):
        return record.binding.graph.forward(arguments)


def _drawing_as_before(record: _Record) -> AbstractContextManager[object]:
    return nullcontext() if record.random_state is None else record.random_state.restored()


def _add_vjp(grads: _Gradients, aux_grads: dict[int, Tensor], record: _Record, arguments: Sequence[Tensor]) -> Tensor:
    """Take ``grads`` from after a microstep to before it, and return the microstep's fingerprint."""
    binding = record.binding
    graph, spec = binding.graph, binding.graph.spec
    of_outputs = {position: grads.pop(name, None) for name, position in binding.writes.items()}
    if binding.grad_position is None:
        grads.pop(GRAD_SUM, None)  # the step that was reversed before this one has left it
    else:
        of_outputs[binding.grad_position] = grads.get(GRAD_SUM)
    for i, grad in aux_grads.items():
        of_outputs[binding.aux_positions[i]] = grad[record.batch_number]
    if not spec.differentiable_outputs:
        return record.fingerprint
    grad_outputs = spec.materialize_grads([of_outputs.get(i) for i in spec.differentiable_outputs])
    with _drawing_as_before(record):
        fingerprint, of_arguments = graph.vjp(arguments, grad_outputs)
    for position, found in zip(spec.differentiable_arguments, of_arguments, strict=True):
        if found is not None:
            source = record.arguments[position]
            key = source if isinstance(source, str) else id(source)
            grads[key] = add_gradient(grads.get(key), found)
    return fingerprint


def _mismatch_message(step: int) -> str:
    return (
        f"the graph of step {step} ran again and gave another result, so the gradient would be wrong. If a tensor that "
        "it uses has been changed in place, call backward() before that, or give each batch a copy of it."
    )


class _GraphedLoop(torch.autograd.Function):
    """Returns a loop's ``results`` as a function of its tape's ``inputs``. The results keep the tape alive."""

    @staticmethod
    def forward(ctx: Context, tape: weakref.ref[GraphTape], results: list[Tensor], *inputs: Tensor) -> Gradients:
        ctx.tape_reference = tape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty(0, device="cpu"))  # by this, backward knows of a freed graph
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        _ = ctx.saved_tensors  # raises if an earlier pass has freed the graph
        if torch.is_grad_enabled() or any(backward_is_transformed(grad) for grad in grads if grad is not None):
            raise RuntimeError(
                "a loop with compile=True or cuda_graph=True has one plain backward pass, and so supports neither "
                "create_graph=True nor is_grads_batched=True. Leave that option out, or take one gradient at a time."
            )
        wanted = [is_wanted(node) and any(grad is not None for grad in grads) for node, _ in edges_of(ctx)]
        return None, None, *ctx.tape_reference().vjp(grads, wanted)


class _PutAside(torch.autograd.Function):
    """Gives the first ``count`` of ``tensors``, in place, a history that leads to the others, and raises."""

    @staticmethod
    def forward(ctx: Context, count: int, *tensors: Tensor) -> Gradients:
        ctx.mark_dirty(*tensors[:count])
        return torch.empty(0, device="cpu"), *tensors[:count]

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        raise RuntimeError(
            "this tensor was put aside by loss_fn or the rule under compile=True or cuda_graph=True, and cannot be "
            "differentiated. Return it from loss_fn, with has_aux=True or carry=."
        )
