"""Follow a split model through FSDP2, which shards the weights and the leaves alike, as ordinary parameters.

FSDP2 puts DTensors into a layer's slots, swaps in gathered copies for each pass, and then swaps them out. It has no
hook for that, so the layer's dict of parameters reports each assignment. A gathered weight becomes a
``SlicedParameter`` of the gathered leaves. From there on the layer runs as on one process, and FSDP2 reduces the
leaves' gradients.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._call.ddp import check_same_selection
from .._torch.distributed import is_dtensor, is_sharded_by_rows
from .._torch.modules import ParameterSlots
from .copies import reconcile_shards
from .optimizer_hooks import listen_to_steps, warn_when_stepped
from .sliced_weight import SlicedWeight, to_sliced_parameter


class ObservedSlots(dict[str, Tensor | None]):
    """A layer's ``_parameters``, which calls ``observers[key]`` after each assignment to ``key``."""

    def __init__(self, slots: ParameterSlots) -> None:
        super().__init__(slots)
        self.observers: dict[str, Callable[[], None]] = {}

    def __setitem__(self, key: str, value: Tensor | None) -> None:
        super().__setitem__(key, value)
        if not is_dynamo_compiling() and key in self.observers:
            self.observers[key]()

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (), None, None, iter(self.items())  # a copy is a plain dict


class _Gathered(NamedTuple):
    """A weight that FSDP2 has gathered, which it uses again for each pass, and its own ``SlicedWeight``."""

    weight: Tensor
    sliced: SlicedWeight


class ShardingObserver:
    """Notices what FSDP2 does to the sliced weights of one model, and reconciles their shards around each step."""

    def __init__(self, selection_checksum: weakref.WeakMethod[Callable[[], int]]) -> None:
        self._selection_checksum = selection_checksum  # of the whole model's selection, which all ranks must share
        self.has_compared_ranks = False
        self.on_new_leaves: weakref.WeakMethod[Callable[[], None]] | None = None  # a MaskedOptimizer's
        self._sharded: list[SlicedWeight] = []
        self._gathered: dict[SlicedWeight, _Gathered] = {}

    def watch(self, sliced: SlicedWeight) -> None:
        slots = sliced.layer()._parameters
        if isinstance(slots, ObservedSlots):
            slots.observers.update(dict.fromkeys([sliced.key, *sliced.leaf_keys], partial(self._on_assignment, sliced)))

    def _on_assignment(self, sliced: SlicedWeight) -> None:
        slots = sliced.layer()._parameters
        tensors: list[Any] = [slots.get(key) for key in (sliced.key, *sliced.leaf_keys)]
        if sliced.shards is None:
            if all(map(is_dtensor, tensors)):
                self._on_shard(sliced, tensors[0], tensors[1:])
        elif all(isinstance(tensor, nn.Parameter) and not is_dtensor(tensor) for tensor in tensors):
            sliced.shards.reconcile_gathered(tensors[0], tensors[1:])
            self._split_gathered(sliced, tensors[0], tensors[1:])

    def _on_shard(self, sliced: SlicedWeight, weight: Tensor, leaves: list[Tensor]) -> None:
        if not self.has_compared_ranks and (checksum := self._selection_checksum()) is not None:
            self.compare_ranks(weight, checksum())
        if not all(map(is_sharded_by_rows, (weight, *leaves))):
            raise ValueError(
                f"{sliced.name!r} is split, and can be sharded only by rows. Have shard_placement_fn return None for "
                "it and for its leaves."
            )
        warn_when_stepped(
            sliced.leaves,
            f"the optimizer holds a leaf of {sliced.name!r} from before fully_shard, which no longer trains the "
            "model. Make the optimizer afterwards, from model.parameters().",
        )
        sliced.copies.expect_edits(weight.dtype)
        sliced.adopt_shards(weight, leaves)
        self._sharded.append(sliced)
        listen_to_steps(self, [leaf for each in self._sharded for leaf in each.leaves])
        if self.on_new_leaves is not None and (notify := self.on_new_leaves()) is not None:
            notify()

    def compare_ranks(self, sharded: Tensor, checksum: int) -> None:
        """Raise unless all ranks that share the DTensor ``sharded`` have this ``checksum``."""
        mesh = sharded.device_mesh  # type: ignore[attr-defined]
        check_same_selection(checksum, mesh.get_all_groups(), torch.device(mesh.device_type))
        self.has_compared_ranks = True

    def _split_gathered(self, sliced: SlicedWeight, weight: Tensor, leaves: list[Tensor]) -> None:
        earlier = self._gathered.get(sliced)
        if earlier is not None and earlier.weight is weight and earlier.sliced.regions[0] is sliced.regions[0]:
            return
        by_key = dict(zip(sliced.leaf_keys, leaves, strict=True))
        gathered = SlicedWeight(sliced.layer(), sliced.key, sliced.name, weight, sliced.regions, by_key)
        gathered.copies.expect_no_edits()
        to_sliced_parameter(weight, gathered)
        gathered.attach(weight, leaves)
        self._gathered[sliced] = _Gathered(weight, gathered)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.after_step()  # the step must start from any edit of the weights

    def after_step(self) -> None:
        reconcile_shards([sliced.shards for sliced in self._sharded if sliced.shards is not None])
