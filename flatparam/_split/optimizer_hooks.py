"""Hooks on every optimizer's step: they have leaves reconciled, and check that a resumed optimizer fits the selection.

torch matches a saved state to tensors by their order alone, and a leaf does not show which entries it holds. So each
saved parameter group gets checksums of its leaves, and the first step after loading compares them.
"""

import weakref
import zlib
from collections.abc import Iterable
from itertools import chain
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict
from torch.utils.weak import WeakTensorKeyDictionary

from .._selection.regions import Region, region_checksum
from .._torch import patches
from .._torch.distributed import is_dtensor
from .._torch.memory import crc32


class StepListener(Protocol):
    def before_step(self, optimizer: Optimizer) -> None: ...

    def after_step(self) -> None: ...


# The ids of each listener's parameters. Other threads and the garbage collector change it at any time. A plain dict
# can be copied atomically, and a WeakKeyDictionary cannot.
_parameter_ids: dict[weakref.ref[StepListener], set[int]] = {}


def listen_to_steps(listener: StepListener, parameters: Iterable[Tensor]) -> None:
    """Have every optimizer that holds one of ``parameters`` tell ``listener`` of its steps, for as long as it lives."""
    patches.hook_optimizer_steps(_before_step, _after_step)
    _parameter_ids[weakref.ref(listener, _parameter_ids.pop)] = set(map(id, parameters))


def also_listen_to_steps(listener: StepListener, parameters: Iterable[Tensor]) -> None:
    """The same, but ``listener`` keeps its earlier parameters."""
    if weakref.ref(listener) not in _parameter_ids:
        listen_to_steps(listener, [])
    _parameter_ids[weakref.ref(listener)].update(map(id, parameters))


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if not is_dynamo_compiling() and _parameter_ids:
        listeners = _listeners_to(ids_in(optimizer))
        if listeners:
            check_before_step(optimizer)
        for listener in listeners:
            listener.before_step(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not is_dynamo_compiling() and _parameter_ids:
        for listener in _listeners_to(ids_in(optimizer)):
            listener.after_step()


def ids_in(optimizer: Optimizer) -> set[int]:
    return set(map(id, chain.from_iterable(group["params"] for group in optimizer.param_groups)))


def _listeners_to(stepped: set[int]) -> list[StepListener]:
    listeners = [reference() for reference, ids in _parameter_ids.copy().items() if not stepped.isdisjoint(ids)]
    return [listener for listener in listeners if listener is not None]


class _StepRefusal:
    def __init__(self, message: str) -> None:
        self._message = message

    def before_step(self, optimizer: Optimizer) -> None:
        raise RuntimeError(self._message)

    def after_step(self) -> None:
        pass


# Keeps each _StepRefusal alive for as long as its tensor.
_refusals = WeakTensorKeyDictionary()


def refuse_steps(parameters: Iterable[Tensor], message: str) -> None:
    """Raise at each step of an optimizer that holds one of ``parameters``, which no longer train anything."""
    for parameter in parameters:
        listen_to_steps(_refusals.setdefault(parameter, _StepRefusal(message)), [parameter])


# The keys in a saved group. Checkpoints hold them, so they must not change.
SELECTION_KEY = "flatparam_selection"
_VALUES = "flatparam_values"
CHECKSUM_KEYS = SELECTION_KEY, _VALUES
# The attributes of a leaf.
_REGION_CHECKSUM = "_flatparam_region"
_IS_IN_PEFT_MODEL = "_flatparam_in_peft_model"

_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def mark_leaf(leaf: Tensor, name: str, region: Region) -> None:
    """Note that ``leaf`` holds this ``region`` of the weight ``name``."""
    vars(leaf)[_REGION_CHECKSUM] = leaf_checksum(name, region)


def checksum_of(tensor: Tensor) -> int | None:
    """Return the checksum that ``mark_leaf`` has given ``tensor``, if any."""
    return vars(tensor).get(_REGION_CHECKSUM)


def leaf_checksum(name: str, region: Region) -> int:
    return zlib.crc32(name.encode(), region_checksum(region))


def group_checksum(leaf_checksums: list[int | None]) -> int:
    """Return what a saved group has under ``SELECTION_KEY``. The list has None for each tensor that is no leaf."""
    return zlib.crc32(repr(leaf_checksums).encode())


def mark_leaf_of_peft_model(leaf: Tensor) -> None:
    """Have the leaf's values checked too, because peft leaves them out of its checkpoints."""
    vars(leaf)[_IS_IN_PEFT_MODEL] = True


def check_before_step(optimizer: Optimizer) -> None:
    """Compare the checksums that ``optimizer`` has loaded, if any, and have it save its own."""
    for group in optimizer.param_groups:
        if SELECTION_KEY in group:
            _compare(group)
    # torch.distributed.checkpoint takes a step at rate 0 to learn which keys to load. Older checkpoints lack ours.
    if optimizer not in _hooked and any(group.get("lr", 1) != 0 for group in optimizer.param_groups):
        _hooked.add(optimizer)
        optimizer.register_state_dict_post_hook(_add_checksums)


def _checksums(group: dict[str, Any]) -> dict[str, int]:
    regions = [checksum_of(tensor) for tensor in group["params"]]
    if all(region is None for region in regions):
        return {}
    unsaved = [tensor for tensor in group["params"] if _IS_IN_PEFT_MODEL in vars(tensor) and not is_dtensor(tensor)]
    return {SELECTION_KEY: group_checksum(regions), _VALUES: sum(map(crc32, unsaved))}


def _add_checksums(optimizer: Optimizer, state_dict: StateDict) -> None:
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        if SELECTION_KEY not in saved:
            saved.update(_checksums(group))


def _compare(group: dict[str, Any]) -> None:
    found = _checksums(group)
    way_out = f"To use the state all the same, delete {SELECTION_KEY!r} from each of optimizer.param_groups."
    if found and found[SELECTION_KEY] != group[SELECTION_KEY]:
        raise RuntimeError(
            "the optimizer has loaded the state of another selection, and would apply it to the wrong entries. Split "
            f"as the saved run did, or use fp.MaskedOptimizer, which restores its selection. {way_out}"
        )
    if found and found[_VALUES] and group.get(_VALUES) and found[_VALUES] != group[_VALUES]:
        raise RuntimeError(
            "the slices do not have the values that the optimizer's state was saved with. A peft checkpoint holds the "
            f"adapter alone, so use flatparam.transformers.DeltaCheckpoints, or save fp.delta(model) too. {way_out}"
        )
    drop_checksums(group)


def drop_checksums(group: dict[str, Any]) -> None:
    group.pop(SELECTION_KEY, None)
    group.pop(_VALUES, None)
