"""Adam's step and its derivative for long vectors, computed on chunks that fit in the cache.

Written as whole-vector operations, the two take some forty passes through memory and a dozen temporary vectors.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.autograd import is_last_pass
from .._torch.long_vectors import can_use_out, chunks, empty_like
from .._torch.types import Context, Gradients


class Coefficients(NamedTuple):
    """The step is ``keep * vector + rate * mean / (sqrt(square + eps_root) + eps)``, bias corrections included."""

    beta1: float
    beta2: float
    eps_root: float
    eps: float
    rate: float
    keep: float


class _StepTensors(NamedTuple):
    """The gradient that a step took, and the moments that it made."""

    grad: Tensor
    mean: Tensor
    square: Tensor


class AdamStep(torch.autograd.Function):
    """Returns the next vector and the two moments. If ``vector`` is None, the first result is the change alone."""

    @staticmethod
    def forward(
        ctx: Context, vector: Tensor | None, grad: Tensor, mean: Tensor, square: Tensor, c: Coefficients, inplace: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        moved = empty_like(grad)
        new_mean = mean.detach() if inplace else empty_like(grad)
        new_square = square.detach() if inplace else empty_like(grad)
        for w, g, m, s, new_w, new_m, new_s in chunks(vector, grad, mean, square, moved, new_mean, new_square):
            torch.lerp(m, g, 1 - c.beta1, out=new_m)
            torch.mul(s, c.beta2, out=new_s).addcmul_(g, g, value=1 - c.beta2)
            denominator = _root(new_s, c).add_(c.eps)
            if vector is None:
                torch.div(new_m, denominator, out=new_w).mul_(c.rate)
            else:
                torch.mul(w, c.keep, out=new_w).addcdiv_(new_m, denominator, value=c.rate)
        ctx.coefficients = c
        ctx.inplace = inplace
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, new_mean, new_square)
        return moved, new_mean, new_square

    @staticmethod
    def backward(ctx: Context, d_moved: Tensor | None, d_mean: Tensor | None, d_square: Tensor | None) -> Gradients:
        if d_moved is not None:
            d_moved = d_moved.contiguous()  # that of vector.sum() is expanded, which would rule out the chunks
        given = [each for each in (d_moved, d_mean, d_square) if each is not None]
        if not given:
            return (None,) * 6
        c = ctx.coefficients
        saved = _StepTensors(*ctx.saved_tensors)
        in_chunks = can_use_out(given)
        if in_chunks:
            overwrite = ctx.inplace and is_last_pass()
            gradients = _backward_in_chunks(c, saved, (d_moved, d_mean, d_square), ctx.needs_input_grad[2:4], overwrite)
        else:
            gradients = _differentiable_backward(c, saved, (d_moved, d_mean, d_square))
        d_vector = d_moved if ctx.needs_input_grad[0] else None
        if d_vector is not None and c.keep != 1:
            d_vector = torch.mul(d_vector, c.keep, out=empty_like(d_vector)) if in_chunks else c.keep * d_vector
        return d_vector, *gradients, None, None


def _root(square: Tensor, c: Coefficients) -> Tensor:
    return torch.add(square, c.eps_root).sqrt_() if c.eps_root else square.sqrt()


def _differentiable_backward(c: Coefficients, saved: _StepTensors, grad_outputs: Gradients) -> Gradients:
    """Return the derivatives by the gradient and by the two old moments."""
    d_moved = grad_outputs[0]
    d_mean, d_square = (torch.zeros_like(saved.grad) if each is None else each for each in grad_outputs[1:])
    if d_moved is not None:
        root = safe_sqrt(saved.square + c.eps_root)
        is_zero = root == 0
        through_mean = c.rate * d_moved / (root + c.eps)
        through_square = -through_mean * saved.mean / (root + c.eps) / (2 * root.masked_fill(is_zero, 1))
        d_mean = d_mean + through_mean
        d_square = d_square + through_square.masked_fill(is_zero, 0)
    d_grad = (1 - c.beta1) * d_mean + 2 * (1 - c.beta2) * saved.grad * d_square
    return d_grad, c.beta1 * d_mean, c.beta2 * d_square


def _backward_in_chunks(
    c: Coefficients, saved: _StepTensors, grad_outputs: Gradients, needs_moments: tuple[bool, ...], overwrite: bool
) -> Gradients:
    """The same as ``_differentiable_backward``. With ``overwrite``, the results take the memory of spent tensors."""

    def memory_for(spent: Tensor | None) -> Tensor:
        return spent.detach() if overwrite and spent is not None else empty_like(saved.grad)

    moments = [memory_for(d) if needed else None for d, needed in zip(grad_outputs[1:], needs_moments, strict=True)]
    results = memory_for(saved.mean), *moments
    for g, m, s, d_moved, d_new_m, d_new_s, d_g, d_m, d_s in chunks(*saved, *grad_outputs, *results):
        d_m = _initialised(d_m, d_new_m, g)
        d_s = _initialised(d_s, d_new_s, g)
        if d_moved is not None:
            root = _root(s, c)
            denominator = root + c.eps
            through_mean = d_moved / denominator
            d_m.add_(through_mean, alpha=c.rate)
            inverse_root = root.reciprocal_().nan_to_num_(nan=torch.nan, posinf=0)  # 0 at 0, as in safe_sqrt
            d_s.addcmul_(through_mean.mul_(m).div_(denominator), inverse_root, value=-c.rate / 2)
        torch.mul(d_m, 1 - c.beta1, out=d_g).addcmul_(g, d_s, value=2 * (1 - c.beta2))
        d_m.mul_(c.beta1)
        d_s.mul_(c.beta2)
    return results


def _initialised(target: Tensor | None, values: Tensor | None, like: Tensor) -> Tensor:
    """Return ``target``, or a new chunk if that is None, filled with ``values``, or with zeros if those are None."""
    target = torch.empty_like(like) if target is None else target
    return target.zero_() if values is None else target.copy_(values)


# Square roots whose derivatives stay finite at zero.


def safe_sqrt(value: Tensor) -> Tensor:
    """Return the square root, with slope 0 at 0. Its infinite slope there would make the whole meta-gradient NaN."""
    zero = value == 0
    return value.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def safe_norm(tensor: Tensor, reduce: Callable[[Tensor], Tensor] = lambda total: total) -> Tensor:
    """Return the 2-norm, in single precision at least. ``reduce`` may add other ranks' sums of squares."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    squares = (wide * wide.conj()).real if wide.is_complex() else wide * wide
    return safe_sqrt(reduce(squares.sum()))
