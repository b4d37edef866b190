"""The user's batches, which can be anything: which of them make up each step, and each one's share of its loss."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from numbers import Integral, Real

import torch
from torch import Tensor

from .._errors import describe
from .._optim.schedules import Value
from .._ranks import RankGroup, all_reduce
from .._torch.transforms import compiling_or_transformed
from .._torch.types import PyTree

# The number of batches in every step, or in each step in turn.
Accumulate = int | Iterable[int]


def is_count(value: object) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool) and int(value) >= 1


def batches_by_step(batches: Iterable[PyTree], accumulate: Accumulate) -> Iterator[list[PyTree]]:
    """Yield each step's batches, reading no further than needed. The last step takes what is left."""
    counts = None if isinstance(accumulate, int | Integral) else iter(accumulate)
    step: list[PyTree] = []
    for batch in batches:
        if not step:
            count = accumulate if counts is None else _next_count(counts)
        step.append(batch)
        if len(step) == count:
            yield step
            step = []
    if step:
        yield step


def _next_count(counts: Iterator[object]) -> object:
    count = next(counts, None)
    if count is None:
        raise ValueError("there are more batches than the counts in accumulate add up to. Give a count for each step.")
    if isinstance(count, Tensor) and count.dim() == 0:
        count = count.item()
    if not is_count(count):
        raise ValueError(f"each count in accumulate must be a whole number, at least 1, got {describe(count)}.")
    return count


def count_steps(batch_count: int, accumulate: Accumulate) -> int:
    """Return the number of steps that so many batches make, or 0 if ``accumulate`` is an iterator."""
    if isinstance(accumulate, int | Integral):
        return -(-batch_count // int(accumulate))
    return sum(1 for _ in batches_by_step(range(batch_count), accumulate)) if isinstance(accumulate, Sized) else 0


def check_batches(batches: object) -> None:
    if batches is None or isinstance(batches, int | dict):
        raise TypeError(f"batches must hold one batch per step, got {describe(batches)}. Write [batch] * steps.")


BatchWeight = Callable[[PyTree], Value]


def relative_weights(
    weight: BatchWeight, ranks: RankGroup | None, step: int, batches: Sequence[PyTree], vector: Tensor
) -> list[Value]:
    """Return each batch's weight over the mean weight in the step, on all ``ranks``.

    The plain mean of the losses times these is their weighted mean, so the rest of the loop need not know of weights.
    """
    weights = [_as_value(weight(batch), vector, step) for batch in batches]
    mean = sum(weights) / len(weights)
    if ranks is not None:
        own = torch.as_tensor(mean, dtype=None if isinstance(mean, Tensor) else torch.float64, device=vector.device)
        mean = _as_value(all_reduce(ranks, own, "the batches' weights") / ranks.count, vector, step)
    if not isinstance(mean, Tensor) and mean == 0:
        raise ValueError(
            f"weight gives 0 for every batch of step {step}, so its loss has no mean. Leave that step out."
        )
    return [each / mean for each in weights]


def _as_value(weight: object, vector: Tensor, step: int) -> Value:
    """Return a float, unless that would lose a gradient or a ``vmap`` dimension, or make the host wait for a GPU."""
    if isinstance(weight, Tensor) and weight.numel() == 1:
        if weight.requires_grad or not weight.is_cpu or compiling_or_transformed():
            return weight.reshape(()).to(vector.device, torch.promote_types(vector.real.dtype, torch.float32))
        weight = weight.item()
    if not isinstance(weight, int | float | Real) or not 0 <= float(weight) < torch.inf:
        raise ValueError(f"weight must give one number of at least 0, got {describe(weight)} in step {step}.")
    return float(weight)


def check_accumulate(accumulate: object) -> None:
    if not (is_count(accumulate) or (isinstance(accumulate, Iterable) and getattr(accumulate, "ndim", 1) == 1)):
        raise ValueError(
            f"accumulate must be a whole number of batches, at least 1, or one for each step, got "
            f"{describe(accumulate)}."
        )
