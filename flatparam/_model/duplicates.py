"""An optimizer that holds both the vector and the layers' weights would step them twice."""

import warnings
from functools import cache
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .weight import WeightView, owner_of


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_drop_duplicates)


def _drop_duplicates(optimizer: Optimizer, *_: Any) -> None:
    if is_dynamo_compiling():
        return
    held = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    weights = {key: owner_of(p) for key, p in held.items() if type(p) is WeightView}
    if twice := {key: name for key, (name, owner) in weights.items() if _any_in(held, owner.sources(name))}:
        for group in optimizer.param_groups:
            group["params"][:] = [p for p in group["params"] if id(p) not in twice]
        warnings.warn(
            f"the optimizer holds {next(iter(twice.values()))!r} twice: as a layer's weight, and within "
            "net.parameters(). Only the second is kept. Pass net.parameters() alone.",
            stacklevel=3,
        )


def _any_in(held: dict[int, Any], tensors: list[Any]) -> bool:
    return any(id(tensor) in held for tensor in tensors)
