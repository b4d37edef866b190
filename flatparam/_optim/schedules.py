"""Hyperparameters that may be numbers, tensors, or schedules, which are functions of the number of steps taken."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import describe

Value = float | Tensor
Hyperparameter = Value | Callable[[int], Value]
# The type of a rule's fields: ``Hyperparameter`` as the user gave them, and ``Value`` within one step.
FieldT = TypeVar("FieldT", bound=Hyperparameter)

# Gets a hyperparameter's name and tensor, and returns the tensor to use instead.
HyperparameterMap = Callable[[str, Tensor], Tensor]

_ROUNDING = 1e-12  # a linear decay, also torch's LinearLR, can end this little below 0


def check_hyperparameters(*, at_least: float = 0, below: float = torch.inf, **hyperparameters: object) -> None:
    for name, value in hyperparameters.items():
        if isinstance(value, Tensor) or callable(value):
            continue  # a learned value may go anywhere
        if not isinstance(value, int | float):
            raise TypeError(
                f"{name} must be a number, a tensor or a function of the step, got {describe(value)}. For a list of "
                "values, write lambda step: values[step], or give unroll one rule per step."
            )
        if not at_least <= value < below:
            raise ValueError(f"{name} must be in [{at_least}, {below}), got {value}.")


def is_used(hyperparameter: object) -> bool:
    """Whether it is anything but the number 0. A tensor counts even at zero, where its gradient need not be zero."""
    return not isinstance(hyperparameter, int | float) or hyperparameter != 0


def value_at(name: str, hyperparameter: Hyperparameter, count: int) -> Value:
    if not callable(hyperparameter):
        return hyperparameter
    value = hyperparameter(count)
    if not (isinstance(value, Tensor) or (isinstance(value, int | float) and value >= -_ROUNDING)):
        raise ValueError(f"{name} must give a tensor or a number of at least 0, got {describe(value)} at step {count}.")
    return value


def as_graph_input(value: Value, vector: Tensor) -> Tensor:
    """Return a tensor that acts on ``vector`` as the number ``value`` does. float64 would promote a 0-D one."""
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=torch.float64 if vector.dim() else vector.real.dtype, device="cpu")


def map_hyperparameter(convert: HyperparameterMap, name: str, hyperparameter: Any) -> Any:
    """Return ``hyperparameter`` with ``convert`` applied if it is a tensor, or to each tensor that it gives."""
    if callable(hyperparameter):
        return lambda step: map_hyperparameter(convert, name, hyperparameter(step))
    return convert(name, hyperparameter) if isinstance(hyperparameter, Tensor) else hyperparameter
