"""Step many tensors as one vector, where their rules allow it.

A step of Adam and its derivative are some forty operations, whatever the size of the tensor. For the hundreds of
tensors of a ``grouped`` rule, launching those takes longer than the arithmetic.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.long_vectors import is_launch_bound
from .._torch.optimizers import SCALAR_STATE_KEYS
from .._torch.transforms import batch_levels
from .._torch.types import PyTree
from .base import UpdateRule
from .state import COUNT, steps_taken

# The entries of a built-in rule's state that are for a whole tensor. All the others have a number for each weight.
_COUNTERS = {*SCALAR_STATE_KEYS, COUNT}


# Joining copies the values, the gradient and the state, so it is done for about this many entries at a time.
_MAX_JOINED_NUMEL = 2**24


class TensorUpdate(NamedTuple):
    """A rule, and what its ``step`` gets for one tensor."""

    rule: UpdateRule
    values: Tensor
    grad: Tensor
    state: PyTree


def update_all(updates: Sequence[TensorUpdate], inplace: bool) -> Iterator[tuple[Tensor, PyTree]]:
    """Yield what each of ``updates`` gives, in their order."""
    updates = list(updates)
    batches: list[list[int]] = []  # for each update: the positions of those that are joined with it
    open_batches: dict[Hashable, list[int]] = {}
    numel_so_far: dict[Hashable, int] = {}
    for position, update in enumerate(updates):
        # The compiler fuses the operations itself. Joining a long tensor would cost more in copies than it saves.
        can_join = not is_dynamo_compiling() and is_launch_bound(update.values)
        rule = update.rule.with_schedules_evaluated(update.state) if can_join else None
        key = None
        if rule is not None:
            updates[position] = update._replace(rule=rule)
            key = _join_key(updates[position])
        batch = []
        if key is not None:
            start = numel_so_far.get(key, 0)
            numel_so_far[key] = start + update.values.numel()
            batch = open_batches.setdefault((key, start // _MAX_JOINED_NUMEL), [])
        batch.append(position)
        batches.append(batch)

    results: dict[int, tuple[Tensor, PyTree]] = {}
    for position, batch in enumerate(batches):
        if position not in results:
            results.update(zip(batch, _update_as_one([updates[i] for i in batch], inplace), strict=True))
        yield results.pop(position)


def _join_key(update: TensorUpdate) -> Hashable | None:
    """Return a value that is equal for updates that can be joined, or None if this one must be taken alone."""
    key: list[Hashable] = [type(update.rule)]
    for name, value in update.rule.hyperparameters().items():
        if not isinstance(value, Tensor):
            key.append(value)
        elif name == "lr" and _can_expand(value, update.values):  # each tensor may have a learned rate of its own
            key.append("lr to expand")
        elif value.dim() == 0:
            key.append(("same tensor", id(value)))
        else:
            return None
    for name, value in sorted(update.state.items()):
        if name == COUNT:
            key.append((name, steps_taken(update.state)))
        elif name in _COUNTERS and _is_plain_cpu_scalar(value):
            key.append((name, float(value)))
        elif name not in _COUNTERS and isinstance(value, Tensor) and _have_same_metadata(value, update.values):
            key.append(name)
        else:
            return None
    return tuple(key)


def broadcasts_to(shape: torch.Size, target: torch.Size) -> bool:
    """Whether each of the last dimensions that both shapes have is 1 in ``shape``, or that of ``target``."""
    return all(size in (1, full) for size, full in zip(reversed(shape), reversed(target), strict=False))


def _can_expand(rate: Tensor, values: Tensor) -> bool:
    fits = rate.dim() <= values.dim() and broadcasts_to(rate.shape, values.shape)
    return fits and (rate.dtype, rate.device) == (values.dtype, values.device)


def _is_plain_cpu_scalar(count: object) -> bool:
    """Whether ``count`` is one number, which can be had without waiting for a device."""
    return (
        isinstance(count, Tensor) and count.is_cpu and not (count.dim() or count.requires_grad or batch_levels(count))
    )


def _have_same_metadata(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device, a.layout) == (b.shape, b.dtype, b.device, b.layout)


def _update_as_one(updates: list[TensorUpdate], inplace: bool) -> list[tuple[Tensor, PyTree]]:
    first = updates[0]
    if len(updates) == 1:
        return [first.rule.step(first.values, first.grad, first.state, inplace=inplace)]
    shapes = [update.values.shape for update in updates]
    rule = first.rule.map_tensors(lambda name, value: _joined_rate(updates) if name == "lr" else value)
    state = {
        name: value if name in _COUNTERS else _join([update.state[name] for update in updates])
        for name, value in first.state.items()
    }
    vector = _join([update.values for update in updates])
    moved, state = rule.step(vector, _join([update.grad for update in updates]), state, inplace=inplace)
    return list(zip(_split(moved, shapes), _split_state(state, shapes), strict=True))


def _joined_rate(updates: list[TensorUpdate]) -> Tensor:
    rates = [update.rule.hyperparameters()["lr"] for update in updates]
    tensors = [rate for rate in rates if isinstance(rate, Tensor)]  # all are, if the first is
    if tensors[0].dim() == 0 and all(rate is tensors[0] for rate in tensors):
        return tensors[0]
    return _join([rate.expand_as(update.values) for rate, update in zip(tensors, updates, strict=True)])


def _join(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _split(vector: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    parts = vector.split([shape.numel() for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _split_state(state: Mapping[str, Tensor], shapes: list[torch.Size]) -> list[dict[str, Tensor]]:
    columns = {
        name: [value] * len(shapes) if name in _COUNTERS else _split(value, shapes) for name, value in state.items()
    }
    return [{name: column[i] for name, column in columns.items()} for i in range(len(shapes))]
