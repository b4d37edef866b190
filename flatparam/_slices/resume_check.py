"""Refuse to go on from an optimizer's saved state if the leaves are not those that it was saved with.

torch matches that state to tensors by their order alone, and a leaf does not show which entries it holds. So each saved
parameter group gets checksums of its leaves, and the first step after loading compares them.
"""

import weakref
import zlib
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from .._layers.regions import Region, region_checksum
from .._torch.dtensors import is_dtensor
from .._torch.raw_bytes import crc32

# The keys in a saved group. Checkpoints hold them, so they must not change.
_SELECTION = "flatparam_selection"
_VALUES = "flatparam_values"
# The attributes of a leaf.
_REGION_CHECKSUM = "_flatparam_region"
_IS_IN_PEFT_MODEL = "_flatparam_in_peft_model"

_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def mark_leaf(leaf: Tensor, name: str, region: Region) -> None:
    """Note that ``leaf`` holds this ``region`` of the weight ``name``."""
    vars(leaf)[_REGION_CHECKSUM] = zlib.crc32(name.encode(), region_checksum(region))


def mark_leaf_of_peft_model(leaf: Tensor) -> None:
    """Have the leaf's values checked too, because peft leaves them out of its checkpoints."""
    vars(leaf)[_IS_IN_PEFT_MODEL] = True


def check_before_step(optimizer: Optimizer) -> None:
    """Compare the checksums that ``optimizer`` has loaded, if any, and have it save its own."""
    for group in optimizer.param_groups:
        if _SELECTION in group:
            _compare(group)
    # torch.distributed.checkpoint takes a step at rate 0 to learn which keys to load. Older checkpoints lack ours.
    if optimizer not in _hooked and any(group.get("lr", 1) != 0 for group in optimizer.param_groups):
        _hooked.add(optimizer)
        optimizer.register_state_dict_post_hook(_add_checksums)


def _checksums(group: dict[str, Any]) -> dict[str, int]:
    regions = [vars(tensor).get(_REGION_CHECKSUM) for tensor in group["params"]]
    if all(region is None for region in regions):
        return {}
    unsaved = [tensor for tensor in group["params"] if _IS_IN_PEFT_MODEL in vars(tensor) and not is_dtensor(tensor)]
    return {_SELECTION: zlib.crc32(repr(regions).encode()), _VALUES: sum(map(crc32, unsaved))}


def _add_checksums(optimizer: Optimizer, state_dict: StateDict) -> None:
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        if _SELECTION not in saved:
            saved.update(_checksums(group))


def _compare(group: dict[str, Any]) -> None:
    found = _checksums(group)
    way_out = f"To use the state all the same, delete {_SELECTION!r} from each of optimizer.param_groups."
    if found and found[_SELECTION] != group[_SELECTION]:
        raise RuntimeError(
            "the optimizer has loaded the state of another selection, and would apply it to the wrong entries. Split "
            f"as the saved run did, or use fp.MaskedOptimizer, which restores its selection. {way_out}"
        )
    if found and found[_VALUES] and group.get(_VALUES) and found[_VALUES] != group[_VALUES]:
        raise RuntimeError(
            "the slices do not have the values that the optimizer's state was saved with. A peft checkpoint holds the "
            f"adapter alone, so save fp.delta(model) too, and load it before you resume. {way_out}"
        )
    drop_checksums(group)


def drop_checksums(group: dict[str, Any]) -> None:
    group.pop(_SELECTION, None)
    group.pop(_VALUES, None)
