"""Activation checkpointing inside a call.

``torch.utils.checkpoint`` runs its function again during the backward pass, after ``functional_call`` has
restored the module, and so silently differentiates at the wrong weights. It offers no hook to the code around
it, so a few of its internals are wrapped here. Outside flatparam's calls and contexts, they pass straight
through.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from .transforms import transformed


def carry_into_checkpoints(
    in_call: Callable[[], bool], capture: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> None:
    """Have each checkpoint recompute ``capture(function)``, and refuse reentrant ones while ``in_call()``."""
    internals: Any = torch_checkpoint
    # The frame's own method, because the functions that make frames differ between releases.
    start_frame = internals._CheckpointFrame.__init__
    drop_activations = internals._checkpoint_hook
    reentrant = internals.CheckpointFunction.apply

    def start_captured_frame(frame: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        start_frame(frame, capture(recompute_fn), *args, **kwargs)

    def drop_activations_if_allowed(*args: Any, **kwargs: Any) -> Any:
        # torch.func forbids the hooks that drop activations. Keeping them gives the same gradient.
        return nullcontext() if in_call() and transformed() else drop_activations(*args, **kwargs)

    def checked_reentrant(*args: Any) -> Any:
        if torch.is_grad_enabled() and in_call():
            raise RuntimeError(
                "the model uses reentrant checkpointing, which cannot send gradients to a supplied vector. "
                "Pass use_reentrant=False to torch.utils.checkpoint; for a Hugging Face model, call "
                "gradient_checkpointing_enable(gradient_checkpointing_kwargs={'use_reentrant': False})."
            )
        return reentrant(*args)

    internals._CheckpointFrame.__init__ = start_captured_frame
    internals._checkpoint_hook = drop_activations_if_allowed
    internals.CheckpointFunction.apply = staticmethod(checked_reentrant)
    if hasattr(internals, "_NoopSaveInputs"):
        # torch 2.11 first passes the inputs to a Function that has no rules for torch.func. A result with no
        # history makes it skip the checkpoint.
        save_inputs = internals._NoopSaveInputs.apply
        internals._NoopSaveInputs.apply = staticmethod(
            lambda *args: torch.empty(0) if in_call() and transformed() else save_inputs(*args)
        )
