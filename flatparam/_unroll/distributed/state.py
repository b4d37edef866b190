"""Convert a sharded state between the loop's form, with local rows, and the user's, with DTensors.

The user's has the shapes of one process's state, so ``torch.distributed.checkpoint`` can save and reshard it.
"""

from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh

from ..._messages import describe
from ..._rules.base import BaseRule, Sharding
from ..._torch.dtensors import is_dtensor
from ..._torch.transforms import tensors_in, version
from ..._torch.types import Context, PyTree
from .shard import Shard
from .sync import RankGroup

_NOT_DIFFERENTIABLE = (
    "a sharded state carries gradients only when it is passed, as it is, to the next unroll as state=. DTensor's own "
    "derivatives take the ranks to share one loss, where unroll adds up a loss from each, so they would be wrong. "
    "Detach it for any other use, such as torch.save."
)


def refuse_sharded(state: PyTree, vector: Tensor) -> None:
    if not is_dynamo_compiling() and not is_dtensor(vector) and any(map(is_dtensor, tensors_in(state))):
        raise ValueError("state is sharded. Pass its group= too, or call full_tensor() on each of its tensors.")


def to_local(state: PyTree, rule: BaseRule, shard: Shard) -> PyTree:
    """Return this rank's rows of a ``state`` whose tensors are whole, or are DTensors."""
    return rule.map_state(state, shard, partial(_local_rows, shard.ranks))


def to_dtensor(state: PyTree, rule: BaseRule, shard: Shard) -> PyTree:
    mesh = DeviceMesh.from_group(shard.ranks.group, shard.ranks.device.type)
    return rule.map_state(state, shard, partial(_as_dtensor, mesh))


def _local_rows(ranks: RankGroup, tensor: Tensor, shard: Sharding) -> Tensor:
    if tensor.shape != shard.shape:
        raise ValueError(f"state must hold tensors of shape {tuple(shard.shape)}, got {describe(tensor)}.")
    if not is_dtensor(tensor):
        return shard.local_rows(tensor).to(ranks.device, copy=True)
    members = dist.get_process_group_ranks(ranks.group)
    mesh = tensor.device_mesh.mesh.tolist()
    if mesh != members or not tensor.placements[0].is_shard(0):
        raise ValueError(
            f"state must be sharded by rows on the group's ranks, {members}, got {tensor.placements} on {mesh}. "
            "Pass it whole, with full_tensor() on each of its tensors."
        )
    if list(tensor.device_mesh.get_coordinate() or ()) != [ranks.rank]:
        raise ValueError(
            "state holds another rank's rows. torch.save writes only those of the rank that calls it: save with "
            "torch.distributed.checkpoint, or call full_tensor() on each tensor first."
        )
    if not tensor.requires_grad:
        return tensor.to_local()
    if not hasattr(tensor.grad_fn, "local_with_version"):
        raise ValueError(_NOT_DIFFERENTIABLE)
    local, version_then = tensor.grad_fn.local_with_version  # type: ignore[union-attr]
    # If a checkpoint has been loaded into it since, its history is that of other values.
    return local if version(local) == version_then else local.detach()


def _as_dtensor(mesh: DeviceMesh, local: Tensor, shard: Sharding) -> Tensor:
    from torch.distributed import tensor  # importing it takes a second

    stride = torch.empty(shard.shape, device="meta").stride()
    rows = local.detach().contiguous()
    dtensor = tensor.DTensor.from_local(rows, mesh, [tensor.Shard(0)], shape=shard.shape, stride=stride)
    return _WithLocalHistory.apply(local, dtensor)


class _WithLocalHistory(torch.autograd.Function):
    """Returns ``dtensor`` with a node that refuses gradients, and from which ``to_local`` gets ``local`` back."""

    @staticmethod
    def forward(ctx: Context, local: Tensor, dtensor: Tensor) -> Tensor:
        ctx.local_with_version = local, version(local)
        return dtensor.detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> NoReturn:
        raise RuntimeError(_NOT_DIFFERENTIABLE)
