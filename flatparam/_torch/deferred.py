"""Model code that runs in the backward pass: a checkpoint's function, and a custom Function's ``backward``.

By then the module has its own weights back, so such code silently differentiates at the wrong ones. torch has
no hook around either, so their constructors are wrapped, once a model is flattened or ``higher_order`` is used.
Outside flatparam's calls and contexts the wrappers do nothing.

Upstream: pytorch/pytorch#84864 (a checkpoint loses its forward pass's surroundings) and #122729 (``torch.func``).
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint as torch_checkpoint

from .transforms import never_compiled, transformed

Capture = Callable[[Callable[..., Any]], Callable[..., Any]]


def carry_into_checkpoints(in_call: Callable[[], bool], capture: Capture) -> None:
    """Have each checkpoint recompute ``capture(function)``."""
    internals: Any = torch_checkpoint
    # The frame's own method, because the functions that make frames differ between releases.
    start_frame = internals._CheckpointFrame.__init__
    drop_activations = internals._checkpoint_hook

    def start_captured_frame(frame: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        start_frame(frame, capture(recompute_fn), *args, **kwargs)

    def drop_activations_if_allowed(*args: Any, **kwargs: Any) -> Any:
        # torch.func forbids the hooks that drop activations. Keeping them gives the same gradient.
        return nullcontext() if in_call() and transformed() else drop_activations(*args, **kwargs)

    internals._CheckpointFrame.__init__ = start_captured_frame
    internals._checkpoint_hook = drop_activations_if_allowed
    if hasattr(internals, "_NoopSaveInputs"):
        # torch 2.11 first passes the inputs to a Function that has no rules for torch.func. A result with no
        # history makes it skip the checkpoint.
        save_inputs = internals._NoopSaveInputs.apply
        internals._NoopSaveInputs.apply = staticmethod(
            lambda *args: torch.empty(0) if in_call() and transformed() else save_inputs(*args)
        )


def carry_into_functions(in_call: Callable[[], bool], capture: Callable[[Any, str], Callable[..., Any]]) -> None:
    """Have each of the model's own Functions that is applied ``in_call()`` run ``capture(backward, its name)``."""

    def start_node(node: Any) -> None:
        if not in_call():
            return
        function, reference = node._forward_cls, weakref.ref(node)
        if issubclass(function, torch_checkpoint.CheckpointFunction) and torch.is_grad_enabled():
            raise RuntimeError(
                "the model uses reentrant checkpointing, which cannot send gradients to a supplied vector. "
                "Pass use_reentrant=False to torch.utils.checkpoint; for a Hugging Face model, call "
                "gradient_checkpointing_enable(gradient_checkpointing_kwargs={'use_reentrant': False})."
            )
        if not function.__module__.startswith(("torch.", "flatparam.")):
            # The engine looks ``apply`` up on the node, so an attribute takes the method's place.
            node.apply = capture(lambda *grads: function._backward_cls.apply(reference(), *grads), function.__name__)

    BackwardCFunction.__init__ = never_compiled(start_node, nor_callees=True)  # type: ignore[method-assign]
