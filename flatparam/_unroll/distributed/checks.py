"""Check that all ranks run the same loop. Each check raises on every rank, or on none."""

import zlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..._messages import describe
from ..._rules.base import BaseRule, Rule, as_base_rule
from ..._torch.dtensors import is_dtensor
from ..._torch.transforms import tree_flatten
from ..._torch.types import PyTree
from .shard import Shard
from .sync import RankGroup


def check_same_tensor(ranks: RankGroup, name: str, tensor: Tensor | None) -> None:
    """Raise unless the argument ``name`` is the same on all ranks, bit for bit."""
    if tensor is None:
        ranks.check_in_sync(f"has no {name}")
        return
    if is_dtensor(tensor) or tensor.dim() == 0:
        raise ValueError(
            f"with group=, {name} must be a plain tensor that is whole on each rank and not a scalar, got "
            f"{describe(tensor)}. The loop shards it itself."
        )
    ranks.check_in_sync(f"has a {name} of shape {tuple(tensor.shape)} in {tensor.dtype}")
    own_bytes = tensor.detach().contiguous().view(-1).view(torch.uint8).to(ranks.device)
    # Each rank compares its own with one that is put together from a part of every rank's.
    shard = Shard(ranks, own_bytes.shape)
    if ranks.any(f"compares the {name}", not torch.equal(shard.all_gather(shard.local_rows(own_bytes)), own_bytes)):
        raise ValueError(
            f"with group=, {name} must be the same on all ranks, but it differs. Seed them alike, or use "
            "torch.distributed.broadcast."
        )


def check_same_state(ranks: RankGroup, state: PyTree) -> None:
    unsharded = [leaf for leaf in tree_flatten(state)[0] if not is_dtensor(leaf)]
    if len(set(ranks.check_in_sync("compares the state", _checksum(*unsharded)))) > 1:
        raise ValueError(
            "with group=, what is not sharded in state must be the same on all ranks, but it differs. Take it from a "
            "loop with group=, or from one checkpoint."
        )


def checked_steps(
    ranks: RankGroup, steps: Iterator[list[PyTree]], rule_at: Callable[[int], BaseRule]
) -> Iterator[list[PyTree]]:
    """Yield each step's batches, after a check that every rank has as many, and the same rule for them."""
    index = checksum = 0
    for batches in steps:
        if index == 0 or rule_at(index) is not rule_at(index - 1):
            checksum = _checksum(rule_at(index))
        if len(set(ranks.check_in_sync(f"has {len(batches)} more of its batches for step {index}", checksum))) > 1:
            raise ValueError(
                f"with group=, rule must be the same on all ranks, but differs at step {index}. Give every rank "
                "the same rule, with the same values and requires_grad, and keep learned ones under DDP."
            )
        yield batches
        index += 1
    ranks.check_in_sync(f"has no batch for step {index}")


def _checksum(*values: object) -> int:
    return zlib.crc32(repr([_summary(value) for value in values]).encode())


def _summary(value: object) -> object:
    """Return plain data that is equal on two ranks if ``value`` is. Of an unknown object, only its class counts."""
    if isinstance(value, Tensor):  # a sum of integers does not depend on its order
        return int(value.detach().real.double().view(torch.int64).sum()), value.requires_grad
    if isinstance(value, Rule):
        rule = as_base_rule(value)
        hyperparameters = {name: _summary(each) for name, each in rule.hyperparameters().items()}
        return repr(rule.state_kind()), hyperparameters, [_summary(child) for child in rule.children()]
    return value if isinstance(value, int | float | torch.Size) else type(value).__name__
