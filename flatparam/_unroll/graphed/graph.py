"""A microstep as a function from tensors to tensors, with its vector-Jacobian product (VJP)."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.compiler import one_node
from ..._torch.types import Gradients

_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.02


@one_node
def loss_and_norm(loss: Tensor, grad: Tensor) -> Tensor:
    """The fingerprint of a microstep. Each graph has it among its outputs."""
    norm = torch.linalg.vector_norm(grad.detach(), dtype=torch.promote_types(grad.dtype, torch.float32))
    return torch.stack([loss.to(norm), norm])


class GraphSpec(NamedTuple):
    device: torch.device  # the vector's
    operations_id: str  # the same for graphs that run the same operations, also in another process
    differentiable_arguments: list[int]  # the positions of those for which the VJP gives a gradient
    # By position: the shape, dtype and device of each output for which the VJP takes a gradient.
    differentiable_outputs: dict[int, tuple[torch.Size, torch.dtype, torch.device]]
    fingerprint_position: int
    has_half_precision: bool
    uses_rng: bool

    @property
    def tolerance(self) -> float:
        """How far rounding may move the fingerprint."""
        return _HALF_PRECISION_TOLERANCE if self.has_half_precision else _TOLERANCE

    def materialize_grads(self, grad_outputs: Sequence[Tensor | None]) -> list[Tensor]:
        """Return a contiguous gradient for each differentiable output."""
        pairs = zip(grad_outputs, self.differentiable_outputs.values(), strict=True)
        return [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad.contiguous()
            for grad, (shape, dtype, device) in pairs
        ]


def differentiable_among(outputs: Sequence[Tensor]) -> dict[int, tuple[torch.Size, torch.dtype, torch.device]]:
    return {i: (output.shape, output.dtype, output.device) for i, output in enumerate(outputs) if output.requires_grad}


class Graph:
    """A function whose outputs depend on its arguments and on torch's generators alone.

    Every call has arguments of the same shapes and strides, and runs under ``no_grad`` and ``deterministic_kernels``.
    """

    spec: GraphSpec
    key: Hashable  # it is equal for graphs that launch the very same kernels
    # The positions of the arguments that a CUDA graph reads from a recorded address. It ignores what is passed there.
    fixed_arguments: Collection[int] = ()

    def forward(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        raise NotImplementedError

    def vjp(self, arguments: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> tuple[Tensor, Gradients]:
        """Run the graph again. Return its fingerprint, and the gradients of the differentiable arguments."""
        raise NotImplementedError
