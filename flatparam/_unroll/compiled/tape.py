"""Record compiled microsteps for a ``Replayer``."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..._call.step_context import StepContext
from ..._torch.transforms import map_tensors, tensors_in, version
from ..._torch.types import Gradients
from ..microstep import Carry, Microstep, MicrostepResult
from ..recompute.function import DetachedOutputs, ReplayMismatch, VJPRequest, differentiable_tensors
from ..recompute.record import outputs_of
from ..recompute.replayer import Replayer
from ..recompute.tape import Tape
from .step import CompiledResult, CompiledStep

_PLACEHOLDER = torch.empty(0, device="cpu")


class CompiledTape(Tape):
    """A graph's arguments include the tensors that it captures, so unlike ``Tape`` it need not search for them."""

    def __init__(self, replayer: Replayer, compiled_step: CompiledStep) -> None:
        super().__init__(replayer)
        self._compiled_step = compiled_step

    def record(self, microstep: Microstep, carry: Carry, step_context: StepContext) -> MicrostepResult:
        records = self.replayer.records
        compiled = self._compiled_step.run(microstep, carry, step_context)
        records[-1].append(CompiledRecord(microstep, len(records) - 1, carry, compiled))
        inputs = [tensor for tensor in compiled.arguments if tensor.requires_grad]
        result = compiled.result
        detached = DetachedOutputs(outputs_of(result), captured=[], node_count=0)
        output, aux = detached.attach(inputs, self.vjp_of_last_record())
        return self.finish_record(output, aux, result.grad.detach(), result.loss)


class CompiledRecord:
    """A graph's call and its arguments, but for the carry's tensors. It is a ``Record``."""

    def __init__(self, microstep: Microstep, step: int, carry: Carry, compiled: CompiledResult) -> None:
        self.step = step
        self.update = microstep.update
        self._call = compiled.call
        self.mismatch_message = compiled.call.mismatch_message

        # For each argument: the tensor itself, or its index among the carry's tensors.
        in_carry = {id(tensor): i for i, tensor in enumerate(tensors_in(carry))}
        self._arguments = [in_carry[id(t)] if id(t) in in_carry else _kept(t) for t in compiled.arguments]
        self._versions = self._present_versions()

        # Where the results lie among the graph's outputs. A state's step counts are not there, and get None.
        in_outputs = {id(tensor): i for i, tensor in enumerate(compiled.outputs)}
        output, aux = outputs_of(compiled.result)
        self._differentiable_positions = [in_outputs[id(tensor)] for tensor in differentiable_tensors((output, aux))]
        self._output_positions = [in_outputs.get(id(tensor)) for tensor in tensors_in(output)]
        self._output = map_tensors(lambda tensor: _PLACEHOLDER if id(tensor) in in_outputs else tensor, output)

    def _present_versions(self) -> list[int]:
        return [version(each) for each in self._arguments if isinstance(each, Tensor)]

    def _arguments_from(self, carry: Carry) -> list[Tensor]:
        carried = tensors_in(carry)
        return [each if isinstance(each, Tensor) else carried[each] for each in self._arguments]

    def replay_values(self, carry: Carry, inplace: bool) -> MicrostepResult:
        outputs = self._call.run_again(self._arguments_from(carry))
        positions = iter(self._output_positions)
        output = map_tensors(lambda tensor: tensor if (i := next(positions)) is None else outputs[i], self._output)
        if isinstance(output, Carry):
            return MicrostepResult(output, _PLACEHOLDER, _PLACEHOLDER, None)
        return MicrostepResult(None, output, _PLACEHOLDER, None)

    def replay(self, carry: Carry, request: VJPRequest, inplace: bool) -> Callable[[], Gradients]:
        if self._present_versions() != self._versions:
            raise ReplayMismatch
        by_position = dict(zip(self._differentiable_positions, request.grad_outputs, strict=True))
        grad_outputs = tuple(by_position.get(i) for i in range(len(self._call.graph.is_differentiable)))
        return partial(self._call.vjp, self._arguments_from(carry), grad_outputs)


def _kept(argument: Tensor) -> Tensor:
    """Copy a scalar, which may be a counter or a rate that is later changed in place."""
    return argument if argument.dim() or argument.requires_grad else argument.clone()
