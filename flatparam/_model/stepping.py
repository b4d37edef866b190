"""Keep a model's storage in step with whichever optimizer trains it."""

import warnings
import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .weight import Weight, owner_of

# By the id of a vector or a leaf: its storage.
_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def follow(storage: Any, parameters: Iterable[Tensor]) -> None:
    """Have every optimizer that holds one of ``parameters``, or a weight, sync ``storage`` around its steps."""
    _hook_all_optimizers()
    _storages.update({id(parameter): storage for parameter in parameters})


@cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_sync)


def _held(optimizer: Optimizer) -> dict[int, Any]:
    return {} if is_dynamo_compiling() else {id(p): p for group in optimizer.param_groups for p in group["params"]}


def _sync(optimizer: Optimizer, *_: Any) -> None:
    held = _held(optimizer)
    storages = {owner_of(p)[1] if type(p) is Weight else _storages.get(key) for key, p in held.items()}
    for storage in filter(None, storages):
        storage.sync()


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    held = _held(optimizer)
    weights: list[tuple[int, str, Any]] = [(key, *owner_of(p)) for key, p in held.items() if type(p) is Weight]
    twice = {}
    for key, name, storage in weights:
        if id(storage.vector) in held or (storage.split and any(id(leaf) in held for leaf in storage.sources(name))):
            twice[key] = name
        elif storage.split and storage.sources(name):
            raise RuntimeError(
                f"the optimizer holds {name!r}, but the model is split, so its leaves get the gradients. Make the "
                "optimizer from what net.split(...) returns."
            )
    if twice:
        for group in optimizer.param_groups:
            group["params"][:] = [p for p in group["params"] if id(p) not in twice]
        warnings.warn(
            f"the optimizer holds {next(iter(twice.values()))!r} twice: as a layer's weight, and within "
            "net.parameters(). Only the second is kept. Pass net.parameters() alone.",
            stacklevel=3,
        )
    _sync(optimizer)
