"""Under ``vmap``, run a layer for all tasks at once, as one layer with that many times the channels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def folded(info: Any, tensors: Sequence[Any], task_dims: Sequence[int | None], channel_dims: Sequence[int]) -> Any:
    def fold(tensor: Tensor, tasks: int | None, channels: int) -> Tensor:
        tensor = tensor.expand(info.batch_size, *tensor.shape) if tasks is None else tensor
        return tensor.movedim(tasks or 0, channels).flatten(channels, channels + 1)

    return [None if each[0] is None else fold(*each) for each in zip(tensors, task_dims, channel_dims, strict=True)]


def unfolded(info: Any, tensors: Sequence[Tensor | None], channel_dims: Sequence[int]) -> Any:
    """The results and their tasks' dimensions, as a ``vmap`` rule returns them."""
    pairs = list(zip(tensors, channel_dims, strict=True))
    results = tuple(None if t is None else t.unflatten(dim, (info.batch_size, -1)) for t, dim in pairs)
    return results, tuple(None if t is None else dim for t, dim in pairs)
