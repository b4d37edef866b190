"""A sharded state as the user sees it: one process's state with DTensors, which torch.distributed.checkpoint saves."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh

from ..._messages import describe
from ..._rules.composed import Clipped, Grouped
from ..._rules.schedules import COUNT, Scheduled, is_counting, steps_taken
from ..._torch.transforms import tensors_in, version
from .shard import Shard


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return module is not None and isinstance(value, module.DTensor)


def refuse_sharded(state: Any, vector: Tensor) -> None:
    if not is_dynamo_compiling() and not is_dtensor(vector) and any(map(is_dtensor, tensors_in(state))):
        raise ValueError("state is sharded. Pass its group= too, or call full_tensor() on each of its tensors.")


def to_local(state: Any, rule: Any, shard: Shard) -> Any:
    """This rank's share of a state that is whole or sharded."""
    return _mapped(state, rule, shard, _own_rows)


def to_dtensor(state: Any, rule: Any, shard: Shard) -> Any:
    mesh = DeviceMesh.from_group(shard.ranks.group, shard.ranks.device.type)
    return _mapped(state, rule, shard, partial(_as_dtensor, mesh))


def _mapped(state: Any, rule: Any, shard: Shard, function: Callable[[Tensor, Shard], Tensor]) -> Any:
    if not isinstance(state, Mapping):
        return state
    if is_counting(state):  # a checkpoint cannot be loaded into a tensor of another shape
        state = {**state, COUNT: steps_taken(state)}
    if isinstance(rule, Clipped):
        return _mapped(state, rule.rule, shard, function)
    if isinstance(rule, Grouped) and "parts" in state:
        parts = dict(state["parts"])
        for label, shape, _, own in rule.parts:
            if label in parts and shape:
                parts[label] = _mapped(parts[label], own, Shard(shard.ranks, shape), function)
        return {**state, "parts": parts}
    if isinstance(rule, Scheduled):
        return {key: function(t, shard) if isinstance(t, Tensor) and t.dim() else t for key, t in state.items()}
    return state


def _own_rows(tensor: Any, shard: Shard) -> Tensor:
    if tensor.shape != shard.shape:
        raise ValueError(f"state must hold tensors of shape {tuple(shard.shape)}, got {describe(tensor)}.")
    if not is_dtensor(tensor):
        return shard.cut(tensor).to(shard.ranks.device, copy=True)
    members, mesh = dist.get_process_group_ranks(shard.ranks.group), tensor.device_mesh.mesh.tolist()
    if mesh != members or not tensor.placements[0].is_shard(0):
        raise ValueError(
            f"state must be sharded by rows on the group's ranks, {members}, got {tensor.placements} on {mesh}. "
            "Pass it whole, with full_tensor() on each of its tensors."
        )
    if list(tensor.device_mesh.get_coordinate()) != [shard.ranks.rank]:
        raise ValueError(
            "state holds another rank's rows. torch.save writes only those of the rank that calls it: save with "
            "torch.distributed.checkpoint, or call full_tensor() on each tensor first."
        )
    if not tensor.requires_grad:
        return tensor.to_local()
    if (own := getattr(tensor.grad_fn, "own", None)) is None:
        raise ValueError(_SEALED)
    # If a checkpoint has been loaded into it, its history is that of other values.
    return own if version(own) == tensor.grad_fn.version else own.detach()


def _as_dtensor(mesh: Any, own: Tensor, shard: Shard) -> Tensor:
    from torch.distributed import tensor

    stride = torch.empty(shard.shape, device="meta").stride()
    rows = own.detach().contiguous()
    dtensor = tensor.DTensor.from_local(rows, mesh, [tensor.Shard(0)], shape=shard.shape, stride=stride)
    return _Sealed.apply(own, dtensor)


_SEALED = (
    "a sharded state carries gradients only when it is passed, as it is, to the next unroll as state=. DTensor's own "
    "derivatives count the ranks' losses in another way, so they would be wrong. Detach it for any other use, "
    "such as torch.save."
)


class _Sealed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, dtensor: Tensor) -> Tensor:
        ctx.own, ctx.version = own, version(own)
        return dtensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError(_SEALED)
