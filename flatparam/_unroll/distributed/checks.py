"""What surrounds a loop that runs on shards: the checks, the votes, and the way back to whole results."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._messages import describe
from ..._rules.composed import Grouped
from ..._rules.optimizers import is_rule
from ..._torch.transforms import tree_flatten
from .shard import Shard, summed
from .state import is_dtensor
from .sync import RankGroup


def check_same(ranks: RankGroup, name: str, tensor: Tensor | None) -> None:
    if tensor is not None and (is_dtensor(tensor) or tensor.dim() == 0):
        raise ValueError(
            f"with group=, {name} must be a plain tensor that is whole on each rank and not a scalar, got "
            f"{describe(tensor)}. The loop shards it itself."
        )
    ranks.check_in_sync(
        f"has no {name}" if tensor is None else f"has a {name} of shape {tuple(tensor.shape)} in {tensor.dtype}"
    )
    if tensor is None:
        return
    bits = tensor.detach().contiguous().view(-1).view(torch.uint8).to(ranks.device)
    shard = Shard(ranks, bits.shape)
    if ranks.any(f"compares the {name}", not torch.equal(shard.gather(shard.cut(bits)), bits)):
        raise ValueError(
            f"with group=, {name} must be the same on all ranks, but it differs. Seed them alike, or use "
            "torch.distributed.broadcast."
        )


def check_same_state(ranks: RankGroup, state: Any) -> None:
    whole = [leaf for leaf in tree_flatten(state)[0] if not is_dtensor(leaf)]
    if len(set(ranks.check_in_sync("compares the state", _fingerprint(*whole)))) > 1:
        raise ValueError(
            "with group=, what is not sharded in state must be the same on all ranks, but it differs. Take it from a "
            "loop with group=, or from one checkpoint."
        )


def in_step(ranks: RankGroup, groups: Iterator[list[Any]], rule_at: Callable[[int], Any]) -> Iterator[list[Any]]:
    """``groups``, as long as every rank has such a one, and the same rule for it."""
    index, previous, settings = 0, None, 0
    for index, batches in enumerate(groups, 1):
        if (rule := rule_at(index - 1)) is not previous:
            previous, settings = rule, _fingerprint(rule)
        if len(set(ranks.check_in_sync(f"has {len(batches)} more of its batches for step {index - 1}", settings))) > 1:
            raise ValueError(
                f"with group=, rule must be the same on all ranks, but differs at step {index - 1}. Give every rank "
                "the same rule, with the same values and requires_grad, and keep learned ones under DDP."
            )
        yield batches
    ranks.check_in_sync(f"has no batch for step {index}")


def _fingerprint(*values: Any) -> int:
    return zlib.crc32(repr([_settings(value) for value in values]).encode())


def _settings(value: Any) -> Any:
    if isinstance(value, Tensor):  # a sum of integers does not depend on its order
        return int(value.detach().real.double().view(torch.int64).sum()), value.requires_grad
    if isinstance(value, Grouped):
        return [(label, shape, _settings(own)) for label, shape, _, own in value.parts]
    if is_rule(value):
        return type(value).__name__, [_settings(field) for field in getattr(value, "__dict__", {}).values()]
    return value if isinstance(value, int | float) else type(value).__name__


def mean_loss(ranks: RankGroup, losses: Tensor) -> Tensor:
    return summed(ranks, losses.to(ranks.device, torch.float64) / ranks.count, "the losses").to(losses)


def reporting(shard: Shard, report: Callable[[int, Tensor, Tensor], bool] | None) -> Any:
    """``report`` as each rank must run it, if any has one: with whole values, and to stop all or none."""
    if not shard.ranks.any("asks who has on_step", report is not None):
        return None

    def shared(index: int, loss: Tensor, own: Tensor) -> bool:
        loss, vector = mean_loss(shard.ranks, loss), shard.gather(own)
        return shard.ranks.any(f"has finished step {index}", report is not None and report(index, loss, vector))

    return shared
