"""Twice-differentiable operations that never hold their largest intermediate, such as attention's scores.

A ``BlockwiseKernel`` computes an operation and its first two derivatives, a block of rows at a time. The two Functions
here give those to autograd. Any higher derivative comes from the kernel's ``reference``, which holds everything.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from .._torch.graph import without_overrides
from .._torch.transforms import for_each_batched_gradient, in_forward_mode, is_legacy_batched, under_transform
from .._torch.types import Context, Gradients


class BlockwiseKernel(Protocol):
    """``needs`` says which of the ``inputs`` want a gradient. For the others, a method may return None."""

    def reference(self, *inputs: Tensor) -> Tensor:
        """Return the output, in plain operations that have every derivative."""

    def forward(self, *inputs: Tensor) -> Tensor: ...

    def backward(self, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients: ...

    def double_backward(self, needs: Sequence[bool], tangents: Gradients, grad: Tensor, *inputs: Tensor) -> Gradients:
        """Return the gradients of ``grad`` and of the inputs.

        The ``tangents`` are the incoming gradients of ``backward``'s results. They act as tangents of the inputs.
        """


def run_blockwise(kernel: BlockwiseKernel, *inputs: Tensor) -> Tensor:
    """This is for plain autograd, and not for ``torch.func`` or the compiler."""
    return _Forward.apply(kernel, *inputs)


def _run_kernel(function: Callable[..., Gradients], gradients: Gradients, like: Tensor) -> Gradients:
    """Return ``function(*gradients)``, run without autocast, and once for each row if they are batched."""
    with without_overrides(), torch.autocast(like.device.type, enabled=False):
        return for_each_batched_gradient(function, gradients)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, kernel: BlockwiseKernel, *inputs: Tensor) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(*inputs)
        with without_overrides(), torch.autocast(inputs[0].device.type, enabled=False):
            return kernel.forward(*inputs)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        needs = ctx.needs_input_grad[1:]
        inputs = ctx.saved_tensors
        # A Function loses the history of a batched gradient.
        if under_transform() or in_forward_mode() or (is_legacy_batched(grad) and torch.is_grad_enabled()):
            return None, *_reference_backward(ctx.kernel, needs, grad, *inputs)
        return None, *_Backward.apply(ctx.kernel, needs, grad, *inputs)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, kernel: BlockwiseKernel, needs: Sequence[bool], grad: Tensor, *inputs: Tensor
    ) -> Gradients:
        ctx.kernel = kernel
        ctx.needs = needs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, *inputs)
        return _run_kernel(lambda grad: kernel.backward(needs, grad, *inputs), (grad,), grad)

    @staticmethod
    def backward(ctx: Context, *tangents: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors
        if all(tangent is None for tangent in tangents):
            return (None,) * (2 + len(saved))
        if torch.is_grad_enabled() or under_transform() or in_forward_mode():
            first_derivative = partial(_reference_backward, ctx.kernel, ctx.needs)
            return None, None, *_vjp(first_derivative, (True, *ctx.needs), tangents, saved)
        gradients = _run_kernel(lambda *each: ctx.kernel.double_backward(ctx.needs, each, *saved), tangents, saved[0])
        return None, None, *gradients


def _reference_backward(kernel: BlockwiseKernel, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients:
    return _vjp(lambda *each: (kernel.reference(*each),), needs, (grad,), inputs)


def _vjp(
    function: Callable[..., Gradients], needs: Sequence[bool], grads: Gradients, inputs: Sequence[Tensor]
) -> Gradients:
    """Return the VJP of ``function`` for the ``inputs`` that need one. An output whose grad is None does not count."""

    def of_needed(*needed: Tensor) -> list[Tensor | None]:
        given = iter(needed)
        outputs = function(*[next(given) if need else tensor for tensor, need in zip(inputs, needs, strict=True)])
        return [output for output, grad in zip(outputs, grads, strict=True) if grad is not None]

    with without_overrides(), torch.autocast(inputs[0].device.type, enabled=False):
        vjp = torch.func.vjp(of_needed, *[tensor for tensor, need in zip(inputs, needs, strict=True) if need])[1]
        found = iter(vjp([grad for grad in grads if grad is not None]))
    return tuple(next(found) if need else None for need in needs)
