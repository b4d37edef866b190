"""``unroll(weight=)``: each batch's share of its step's loss."""

from collections.abc import Callable, Sequence
from numbers import Real

import torch
from torch import Tensor

from .._messages import describe
from .._rules.schedules import Value
from .._torch.transforms import compiling_or_transformed
from .._torch.types import PyTree
from .distributed.shard import Shard

BatchWeight = Callable[[PyTree], Value]


def relative_weights(
    weight: BatchWeight, batches: Sequence[PyTree], vector: Tensor, shard: Shard | None, step: int
) -> list[Value]:
    """Return each batch's weight over the mean weight in the step, on all ranks.

    The plain mean of the losses times these is their weighted mean, so the rest of the loop need not know of weights.
    """
    weights = [_as_value(weight(batch), vector, step) for batch in batches]
    mean = sum(weights) / len(weights)
    if shard is not None:
        own = torch.as_tensor(mean, dtype=None if isinstance(mean, Tensor) else torch.float64, device=vector.device)
        mean = _as_value(shard.all_reduce(own, "the batches' weights") / shard.ranks.count, vector, step)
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
