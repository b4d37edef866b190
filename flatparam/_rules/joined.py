"""Step many tensors as one vector, where their rules allow it.

A step of Adam and its derivative are some forty operations, whatever the size of the tensor. For the hundreds of
tensors of a ``grouped`` rule, launching those takes longer than the arithmetic.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.chunks import is_short
from .._torch.transforms import batch_levels
from .._torch.types import PyTree
from .base import BaseRule
from .state import COUNT, steps_taken

# The entries of a built-in rule's state that count steps. All the others have a number for each weight.
_COUNTERS = ("step", COUNT)


class StepArguments(NamedTuple):
    """A rule, and what its ``step`` gets for one tensor."""

    rule: BaseRule
    values: Tensor
    grad: Tensor
    state: PyTree


def step_all(steps: Sequence[StepArguments], inplace: bool) -> Iterator[tuple[Tensor, PyTree]]:
    """Yield what each of ``steps`` gives, in their order."""
    steps = list(steps)
    keys: list[Hashable] = []
    positions_by_key: dict[Hashable, list[int]] = {}
    for position, step in enumerate(steps):
        # The compiler fuses the operations itself. Joining a long tensor would cost more in copies than it saves.
        rule = step.rule.for_joining(step.state) if not is_dynamo_compiling() and is_short(step.values) else None
        key = None
        if rule is not None:
            steps[position] = step._replace(rule=rule)
            key = _join_key(steps[position])
        keys.append(position if key is None else key)
        positions_by_key.setdefault(keys[-1], []).append(position)

    results: dict[int, tuple[Tensor, PyTree]] = {}
    for position, key in enumerate(keys):
        if position not in results:
            together = positions_by_key[key]
            results.update(zip(together, _step_as_one([steps[i] for i in together], inplace), strict=True))
        yield results.pop(position)


def _join_key(step: StepArguments) -> Hashable | None:
    """Return a value that is equal for steps that can be joined, or None if this one must be taken alone."""
    key: list[Hashable] = [type(step.rule)]
    for name, value in step.rule.hyperparameters().items():
        if not isinstance(value, Tensor):
            key.append(value)
        elif name == "lr" and _can_expand(value, step.values):  # each tensor may have a learned rate of its own
            key.append("a rate for each entry")
        elif value.dim() == 0:
            key.append(("the tensor", id(value)))
        else:
            return None
    for name, value in sorted(step.state.items()):
        if name == COUNT:
            key.append((name, steps_taken(step.state)))
        elif name == "step" and _can_read(value):
            key.append((name, float(value)))
        elif name != "step" and isinstance(value, Tensor) and _are_alike(value, step.values):
            key.append(name)
        else:
            return None
    return tuple(key)


def _can_expand(rate: Tensor, values: Tensor) -> bool:
    fits = rate.dim() <= values.dim() and all(
        size in (1, full) for size, full in zip(reversed(rate.shape), reversed(values.shape), strict=False)
    )
    return fits and (rate.dtype, rate.device) == (values.dtype, values.device)


def _can_read(count: object) -> bool:
    """Whether ``count`` is one number, which can be had without waiting for a device."""
    return (
        isinstance(count, Tensor) and count.is_cpu and not (count.dim() or count.requires_grad or batch_levels(count))
    )


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device, a.layout) == (b.shape, b.dtype, b.device, b.layout)


def _step_as_one(steps: list[StepArguments], inplace: bool) -> list[tuple[Tensor, PyTree]]:
    first = steps[0]
    if len(steps) == 1:
        return [first.rule.step(first.values, first.grad, first.state, inplace=inplace)]
    shapes = [step.values.shape for step in steps]
    rule = first.rule.map_tensors(lambda name, value: _joined_rate(steps) if name == "lr" else value)
    state = {
        name: value if name in _COUNTERS else _join([step.state[name] for step in steps])
        for name, value in first.state.items()
    }
    vector = _join([step.values for step in steps])
    moved, state = rule.step(vector, _join([step.grad for step in steps]), state, inplace=inplace)
    return list(zip(_split(moved, shapes), _split_state(state, shapes), strict=True))


def _joined_rate(steps: list[StepArguments]) -> Tensor:
    rates = [step.rule.hyperparameters()["lr"] for step in steps]
    tensors = [rate for rate in rates if isinstance(rate, Tensor)]  # all are, if the first is
    if tensors[0].dim() == 0 and all(rate is tensors[0] for rate in tensors):
        return tensors[0]
    return _join([rate.expand_as(step.values) for rate, step in zip(tensors, steps, strict=True)])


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
