"""Follow a split model through FSDP2, which shards the weights and the leaves alike, as ordinary parameters.

FSDP2 puts DTensors into a layer's slots, swaps in gathered copies for each pass, and then swaps them out. It has no
hook for that, so the layer's dict of parameters reports each assignment. A gathered weight becomes a
``SlicedParameter`` of the gathered leaves. From there on the layer runs as on one process, and FSDP2 reduces the
leaves' gradients. A weight among its ``ignored_params`` stays in its slot, and is sliced while the leaves are gathered.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._torch.distributed import is_dtensor, is_sharded_by_rows
from .._torch.modes import plain_alias
from .._torch.modules import ParameterSlots
from .copies import reconcile_shards
from .optimizer_hooks import also_listen_to_steps, refuse_steps
from .quantised_layer import QuantisedSlices
from .sliced_weight import SlicedParameter, SlicedWeight, to_ordinary_parameter, to_sliced_parameter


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

    def __init__(self, meet_ranks: weakref.WeakMethod[Callable[[Tensor], None]]) -> None:
        self._meet_ranks = meet_ranks  # the split's, for the first sharded tensor
        self._sharded: list[SlicedWeight] = []
        self._gathered: dict[SlicedWeight, _Gathered] = {}
        self._values_before_gather: dict[SlicedWeight, list[Tensor]] = {}  # an ignored weight's own, during a pass

    def watch(self, sliced: SlicedWeight) -> None:
        slots = sliced.layer()._parameters
        if isinstance(slots, ObservedSlots):
            slots.observers.update(dict.fromkeys([sliced.key, *sliced.leaf_keys], partial(self._on_assignment, sliced)))

    def _on_assignment(self, sliced: SlicedWeight) -> None:
        """FSDP2 assigns a weight before its leaves, so the last leaf completes each change."""
        slots = sliced.layer()._parameters
        tensors: list[Any] = [slots.get(key) for key in (sliced.key, *sliced.leaf_keys)]
        weight, *leaves = tensors
        if sliced.shards is None:
            if all(map(is_dtensor, leaves)):
                self._on_shard(sliced, weight, leaves)
        elif all(isinstance(tensor, nn.Parameter) and not is_dtensor(tensor) for tensor in tensors):
            if weight is sliced.shards.weight and sliced not in self._values_before_gather:
                base = plain_alias(weight)
                self._values_before_gather[sliced] = [
                    each.read(base).clone() for each in sliced.copies.regions_on(base.device)
                ]
            sliced.shards.reconcile_gathered(weight, leaves)
            self._split_gathered(sliced, weight, leaves)
        elif all(map(is_dtensor, leaves)) and leaves[-1] is not sliced.leaves[-1]:  # from load_state_dict(assign=True)
            also_listen_to_steps(self, leaves)
        elif sliced in self._values_before_gather:
            # The gathered leaves may have been rounded for mixed precision, which must not pass for an edit of the
            # weight.
            to_ordinary_parameter(weight)
            for region, values in zip(
                sliced.copies.regions_on(weight.device), self._values_before_gather.pop(sliced), strict=True
            ):
                region.write(weight.data, values)

    def _on_shard(self, sliced: SlicedWeight, weight: Tensor, leaves: list[Tensor]) -> None:
        if (meet_ranks := self._meet_ranks()) is not None:
            meet_ranks(leaves[0])
        if not all(map(is_sharded_by_rows, filter(is_dtensor, (weight, *leaves)))):
            raise ValueError(
                f"{sliced.name!r} is split, and can be sharded only by rows. Have shard_placement_fn return None for "
                "it and for its leaves."
            )
        refuse_steps(
            [leaf for leaf in sliced.copies.leaves if not is_dtensor(leaf)],
            f"the optimizer holds a leaf of {sliced.name!r} from before fully_shard, which no longer trains the "
            "model. Make the optimizer afterwards, from model.parameters().",
        )
        if isinstance(sliced, QuantisedSlices):  # its leaves are the only copy, and it looks them up at each use
            sliced.copies.leaves = leaves
            sliced.mark_leaves()
            return
        sliced.copies.expect_edits(weight.dtype)
        if type(weight) is SlicedParameter:
            sliced.copies.write(plain_alias(weight), read_back=False)
            to_ordinary_parameter(weight)
        sliced.adopt_shards(weight, leaves)
        self._sharded.append(sliced)
        also_listen_to_steps(self, leaves)

    def _split_gathered(self, sliced: SlicedWeight, weight: Tensor, leaves: list[Tensor]) -> None:
        earlier = self._gathered.get(sliced)
        is_sliced = type(weight) is SlicedParameter
        if is_sliced and earlier and earlier.weight is weight and earlier.sliced.regions[0] is sliced.regions[0]:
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
