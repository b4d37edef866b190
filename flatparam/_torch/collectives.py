"""Two collectives that torch 2.13 has renamed. It warns at their older names."""

import torch.distributed as dist
from torch import Tensor


def all_gather_into(whole: Tensor, own: Tensor, group: "dist.ProcessGroup") -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, own, group=group)


def reduce_scatter_into(own: Tensor, whole: Tensor, group: "dist.ProcessGroup") -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(own, whole, group=group)
