"""Adam's step and its derivative for long vectors, worked out on pieces that fit in the cache.

Written as whole-vector operations, the two take some forty passes through memory and a dozen temporary vectors.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.pool import empty_like, is_pooled
from .._torch.transforms import in_forward_mode, is_batched, traced
from .safe_math import root

SHORTEST = 2**15
_CPU_CHUNK, _DEVICE_CHUNK = 2**16, 2**24  # the first is per thread


class _Donated(threading.local):
    addresses: frozenset[int] = frozenset()


_donated = _Donated()


@contextmanager
def donating(tensors: Iterable[Tensor | None]) -> Iterator[None]:
    """Let the step write over ``tensors``, which are moments or their gradients, as nothing else needs them."""
    before = _donated.addresses
    _donated.addresses = frozenset(t.data_ptr() for t in tensors if t is not None and _is_plain(t))
    try:
        yield
    finally:
        _donated.addresses = before


def suits(vector: Tensor, *others: Tensor) -> bool:
    if traced() or in_forward_mode() or vector.numel() < SHORTEST or vector.dtype not in (torch.float32, torch.float64):
        return False
    spec = vector.shape, vector.dtype, vector.device
    return all(_is_plain(t) and (t.shape, t.dtype, t.device) == spec for t in (vector, *others))


class Coefficients(NamedTuple):
    """The step is ``keep * vector + rate * mean / (sqrt(square + floor) + eps)``, bias corrections and all."""

    beta1: float
    beta2: float
    floor: float
    eps: float
    rate: float
    keep: float


class AdamStep(torch.autograd.Function):
    """The next vector and moments. With no vector, the first result is the change alone."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor | None, grad: Tensor, mean: Tensor, square: Tensor, c: Coefficients) -> Any:
        results = empty_like(grad), _room(mean, grad), _room(square, grad)
        for w, g, m, s, moved, new_m, new_s in chunks(vector, grad, mean, square, *results):
            torch.lerp(m, g, 1 - c.beta1, out=new_m)
            torch.mul(s, c.beta2, out=new_s).addcmul_(g, g, value=1 - c.beta2)
            spread = (torch.add(new_s, c.floor).sqrt_() if c.floor else new_s.sqrt()).add_(c.eps)
            if w is None:
                torch.div(new_m, spread, out=moved).mul_(c.rate)
            else:
                torch.mul(w, c.keep, out=moved).addcdiv_(new_m, spread, value=c.rate)
        ctx.coefficients = c
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, *results[1:])
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        given = [grad for grad in upstream if grad is not None]
        if not given:
            return (None,) * 5
        c, to_moved = ctx.coefficients, upstream[0]
        whole, (grad, mean, square) = not _are_values(given), ctx.saved_tensors
        if whole:
            gradients = _differentiable_gradients(c, grad, mean, square, *upstream)
        else:
            moments = [_room(upstream[i], grad) if ctx.needs_input_grad[i + 1] else None for i in (1, 2)]
            gradients = _room(mean, grad), *moments
            _write_gradients(c, grad, mean, square, *upstream, *gradients)
        if to_moved is None or not ctx.needs_input_grad[0]:
            return None, *gradients, None
        if c.keep != 1:
            to_moved = c.keep * to_moved if whole else torch.mul(to_moved, c.keep, out=empty_like(grad))
        return to_moved, *gradients, None


def _differentiable_gradients(c: Coefficients, grad: Tensor, mean: Tensor, square: Tensor, *upstream: Any) -> Any:
    to_moved, to_mean, to_square = (torch.zeros_like(grad) if each is None else each for each in upstream)
    if upstream[0] is not None:
        length = root(square + c.floor)
        zero, pull = length == 0, c.rate * to_moved / (length + c.eps)
        to_mean = to_mean + pull
        to_square = to_square - (pull * mean / (length + c.eps) / (2 * length.masked_fill(zero, 1))).masked_fill(
            zero, 0
        )
    return (1 - c.beta1) * to_mean + 2 * (1 - c.beta2) * grad * to_square, c.beta1 * to_mean, c.beta2 * to_square


def _write_gradients(c: Coefficients, *tensors: Tensor | None) -> None:
    """The same, into the last three tensors. Those for the moments may be None."""
    for g, m, s, to_moved, from_m, from_s, to_g, to_m, to_s in chunks(*tensors):
        to_m, to_s = _filled(to_m, from_m, g), _filled(to_s, from_s, g)
        if to_moved is not None:
            length = torch.add(s, c.floor).sqrt_() if c.floor else s.sqrt()
            spread = length + c.eps
            pull = to_moved / spread
            to_m.add_(pull, alpha=c.rate)
            slope = length.reciprocal_().nan_to_num_(nan=torch.nan, posinf=0)  # 0 at 0, as in root
            to_s.addcmul_(pull.mul_(m).div_(spread), slope, value=-c.rate / 2)
        torch.mul(to_m, 1 - c.beta1, out=to_g).addcmul_(g, to_s, value=2 * (1 - c.beta2))
        to_m.mul_(c.beta1)
        to_s.mul_(c.beta2)


def _filled(target: Tensor | None, source: Tensor | None, like: Tensor) -> Tensor:
    target = torch.empty_like(like) if target is None else target
    return target.zero_() if source is None else target.copy_(source)


def forked(vector: Tensor) -> tuple[Tensor, Tensor]:
    """``vector`` twice. autograd would add the two gradients in memory that is not the pool's."""
    if is_pooled(vector.numel(), vector.dtype, vector.device) and vector.requires_grad and suits(vector):
        return _Fork.apply(vector)
    return vector, vector


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return vector.detach(), vector.detach()

    @staticmethod
    def backward(ctx: Any, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        if first is None or second is None:
            return second if first is None else first
        return torch.add(first, second, out=empty_like(first)) if _are_values([first, second]) else first + second


def _are_values(gradients: list[Tensor]) -> bool:
    """Whether nothing will be differentiated or batched, so that ``out=`` works."""
    return not (torch.is_grad_enabled() or in_forward_mode()) and all(map(_is_plain, gradients))


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return dense and not is_batched(tensor) and tensor.is_contiguous()


def _room(old: Tensor | None, like: Tensor) -> Tensor:
    return old.detach() if old is not None and old.data_ptr() in _donated.addresses else empty_like(like)


def chunks(*tensors: Tensor | None) -> Iterator[tuple[Any, ...]]:
    some = next(tensor for tensor in tensors if tensor is not None)
    size = _CPU_CHUNK * torch.get_num_threads() if some.is_cpu else _DEVICE_CHUNK
    count = max(1, -(-some.numel() // size))
    return zip(*[[None] * count if t is None else t.detach().reshape(-1).split(size) for t in tensors], strict=True)
