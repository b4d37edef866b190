"""Helpers for ``vmap`` rules that run a layer for all tasks at once, as one layer with that many times the channels.

A task is one index of the mapped dimension.
"""

from collections.abc import Sequence

from torch import Tensor

from .._torch.types import VmapInfo

# The mapped dimension of each argument or result, or None for one that is not mapped.
VmapDims = tuple[int | None, ...]


def fold_vmap_dim(
    info: VmapInfo, tensors: Sequence[Tensor | None], task_dims: VmapDims, channel_dims: Sequence[int]
) -> list[Tensor | None]:
    """Merge each tensor's tasks into its channel dimension. A tensor that is not mapped is repeated for each task."""

    def fold(tensor: Tensor | None, task_dim: int | None, channel_dim: int) -> Tensor | None:
        if tensor is None:
            return None
        if task_dim is None:
            tensor = tensor.expand(info.batch_size, *tensor.shape)
            task_dim = 0
        return tensor.movedim(task_dim, channel_dim).flatten(channel_dim, channel_dim + 1)

    return [fold(*each) for each in zip(tensors, task_dims, channel_dims, strict=True)]


def unfold_vmap_dim(
    info: VmapInfo, tensors: Sequence[Tensor | None], channel_dims: Sequence[int]
) -> tuple[tuple[Tensor | None, ...], VmapDims]:
    """Split the tasks off the channels again. Return the results and their task dimensions, as a ``vmap`` rule does."""
    pairs = list(zip(tensors, channel_dims, strict=True))
    results = tuple(None if tensor is None else tensor.unflatten(dim, (info.batch_size, -1)) for tensor, dim in pairs)
    return results, tuple(None if tensor is None else dim for tensor, dim in pairs)
