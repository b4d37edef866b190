"""Activation checkpointing inside a call.

``torch.utils.checkpoint`` runs its function again during the backward pass, after ``functional_call`` has
restored the module, and so silently differentiates at the wrong weights. It offers no hook to the code around
it, so two of its internals are wrapped here. Outside flatparam's calls and contexts, both pass straight
through.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from .transforms import transformed


def carry_into_checkpoints(
    in_call: Callable[[], bool], capture: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> None:
    """Have each checkpoint recompute ``capture(function)``, and refuse reentrant ones while ``in_call()``."""
    region = torch_checkpoint._checkpoint_without_reentrant_generator
    reentrant = torch_checkpoint.CheckpointFunction.apply

    def captured_region(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        captured = capture(fn)
        if captured is not fn and transformed():
            # torch.func forbids the hooks that drop activations. Keeping them gives the same gradient.
            return (None for _ in range(1))
        return region(captured, *args, **kwargs)

    def checked_reentrant(*args: Any) -> Any:
        if torch.is_grad_enabled() and in_call():
            raise RuntimeError(
                "the model uses reentrant checkpointing, which cannot send gradients to a supplied vector. "
                "Pass use_reentrant=False to torch.utils.checkpoint; for a Hugging Face model, call "
                "gradient_checkpointing_enable(gradient_checkpointing_kwargs={'use_reentrant': False})."
            )
        return reentrant(*args)

    torch_checkpoint._checkpoint_without_reentrant_generator = captured_region  # type: ignore[assignment]
    torch_checkpoint.CheckpointFunction.apply = staticmethod(checked_reentrant)  # type: ignore[method-assign]
