"""What flatparam must know of DTensor, FSDP2 and DDP.

DTensor and FSDP2 are slow to import, so they are looked up in ``sys.modules``.
Each function that gives values which another rank holds is a collective: all ranks of the mesh must call it.

Upstream: pytorch/pytorch#12603 (DDP's parameters are fixed at construction) and #43690 (ignoring some).
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .modes import plain_alias
from .modules import hidden_in
from .transforms import under_transform

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def fsdp_classes() -> tuple[type, ...]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return () if fsdp is None else (fsdp.FSDPModule,)


def is_fsdp_module(module: nn.Module) -> bool:
    return isinstance(module, fsdp_classes())


def reshard(model: nn.Module) -> None:
    """Put FSDP2's shards back into ``model``. After a forward pass it may hold copies, and writes to those are lost."""
    for module in filter(is_fsdp_module, model.modules()):
        module.reshard()  # type: ignore[operator]


def unsharded(tensor: Tensor) -> Tensor:
    """Return all the values of ``tensor``, detached. They are a copy only if it is sharded."""
    return tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]


def copy_into(tensor: Tensor, values: Tensor) -> None:
    """Copy ``values``, which every rank has in full, into ``tensor``."""
    if is_dtensor(tensor) and is_sharded_by_rows(tensor):
        values = values[row_range(tensor)]
        tensor = local_rows(tensor)
    elif is_dtensor(tensor):
        from torch.distributed.tensor import distribute_tensor

        mesh = tensor.device_mesh
        values = distribute_tensor(values.to(mesh.device_type), mesh, tensor.placements, src_data_rank=None).to_local()
        tensor = local_rows(tensor)
    tensor.detach().copy_(values)


def all_unsharded(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return ``unsharded`` of each tensor, with one collective for all that are sharded by rows."""
    by_rows = [tensor for tensor in tensors if is_dtensor(tensor) and is_sharded_by_rows(tensor)]
    sums = dict(zip(map(id, by_rows), sum_over_ranks(list(map(padded_with_zeros, by_rows)), by_rows), strict=True))
    return [sums[id(tensor)] if id(tensor) in sums else unsharded(tensor) for tensor in tensors]


def is_sharded_by_rows(tensor: Tensor) -> bool:
    """Whether ``tensor`` is divided as FSDP2 does by default: by rows, along the last dimension of its mesh."""
    *outer, last = tensor.placements  # type: ignore[attr-defined]
    return all(placement.is_replicate() for placement in outer) and type(last).__name__ == "Shard" and last.dim == 0


# The rest is for tensors that are sharded by rows. To the next two, a rank holds all rows of any other tensor.


def local_rows(tensor: Tensor) -> Tensor:
    """Return this rank's part, uncopied."""
    return tensor._local_tensor.detach() if is_dtensor(tensor) else plain_alias(tensor)


def row_range(tensor: Tensor) -> slice:
    """Return the rows that this rank holds."""
    if not is_dtensor(tensor):
        return slice(0, len(tensor))
    mesh = tensor.device_mesh
    rows_per_rank = -(-len(tensor) // mesh.size(mesh.ndim - 1))
    start = min(len(tensor), rows_per_rank * mesh.get_local_rank(mesh.ndim - 1))
    return slice(start, start + len(local_rows(tensor)))


def padded_with_zeros(tensor: Tensor) -> Tensor:
    """Return a tensor of the whole shape that has this rank's rows, for ``sum_over_ranks``."""
    whole = local_rows(tensor).new_zeros(tensor.shape)
    whole[row_range(tensor)] = local_rows(tensor)
    return whole


def sum_over_ranks(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """Return the sum of each ``tensors[i]`` over the ranks that share the DTensor ``like[i]``.

    It takes one collective for each group of ranks, and not one for each tensor.
    """
    by_group: dict[dist.ProcessGroup, list[int]] = {}
    meshes = [tensor.device_mesh for tensor in like]  # type: ignore[attr-defined]
    for index, mesh in enumerate(meshes):
        by_group.setdefault(mesh.get_group(mesh.ndim - 1), []).append(index)
    sums = list(tensors)
    for group, indices in by_group.items():
        joined = torch.cat([tensors[index].reshape(-1) for index in indices]).to(meshes[indices[0]].device_type)
        dist.all_reduce(joined, group=group)
        for index, part in zip(indices, joined.split([tensors[index].numel() for index in indices]), strict=True):
            sums[index] = part.view(tensors[index].shape).to(tensors[index])
    return sums


# Two collectives that torch 2.13 has renamed. It warns at their older names.


def all_gather_into(whole: Tensor, own: Tensor, group: "dist.ProcessGroup") -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, own, group=group)


def reduce_scatter_into(own: Tensor, whole: Tensor, group: "dist.ProcessGroup") -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(own, whole, group=group)


# What the running DistributedDataParallel keeps in sync. It decides once, when it wraps the model.


def running_ddp() -> DistributedDataParallel | None:
    """Return the wrapper whose forward is running, if any."""
    return DistributedDataParallel._active_ddp_module


def unaffected_by_broadcast(buffer: Tensor) -> Tensor:
    """Return ``buffer``, safe to save for backward. torch 2.11 counts each forward pass's broadcast as a change."""
    distributed = dist.is_available() and dist.is_initialized()
    return buffer.data if distributed and not under_transform() else buffer


def unknown_parameters(ddp: DistributedDataParallel, parameters: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the ``parameters`` that ``ddp`` neither reduces nor was told to ignore."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    known = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
    known.update(id(parameter) for name, parameter in ddp.module.named_parameters() if name in ddp.parameters_to_ignore)
    return [name for name, parameter in parameters.items() if id(parameter) not in known]


def unknown_buffers(ddp: DistributedDataParallel, paths: Iterable[str]) -> list[str]:
    """Return the ``paths``, within the wrapped module, of buffers that ``ddp`` neither has nor was told to ignore."""
    return [path for path in paths if path not in ddp.named_module_buffers and path not in ddp.parameters_to_ignore]


def ignore_hidden_parameters(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """DDP asks each layer for its parameters, and would wait for gradients that go to the vector instead."""
    ddp.parameters_to_ignore.update(
        f"{path}.{key}" for path, layer in module.named_modules() for key in hidden_in(layer)
    )
