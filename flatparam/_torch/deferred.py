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
from torch.autograd.function import once_differentiable
from torch.utils import checkpoint as torch_checkpoint

from .functions import on_each_node
from .transforms import transformed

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


def is_reentrant_checkpoint(function: Any) -> bool:
    return issubclass(function, torch_checkpoint.CheckpointFunction) and torch.is_grad_enabled()


def is_declared_once_differentiable(function: Any) -> bool:
    return getattr(getattr(function, "backward", None), "__code__", None) is once_differentiable(print).__code__


def transformed_once_differentiable(function: Any) -> str:
    """If ``torch.func`` has made ``function`` from one that is ``once_differentiable``, that one's name."""
    cells = function.backward.__closure__ if function.__module__.startswith("torch._functorch") else None
    return next((c.cell_contents.__name__ for c in cells or () if is_declared_once_differentiable(c.cell_contents)), "")


def carry_into_functions(in_scope: Callable[[], bool], capture: Callable[[Any, Any], Any]) -> None:
    """Have each Function applied ``in_scope()`` run ``capture(backward, the Function)``, unless that is None."""

    def start_node(node: Any) -> None:
        if in_scope():
            function, reference = node._forward_cls, weakref.ref(node)
            if backward := capture(lambda *grads: function._backward_cls.apply(reference(), *grads), function):
                node.apply = backward  # the engine looks it up on the node, so this takes the method's place

    on_each_node(start_node)


def replace_checkpoints(replacement: Callable[[], Callable[..., Any] | None]) -> None:
    """Have each plain, non-reentrant checkpoint run ``replacement()(function, args, kwargs)``, unless that is None.

    Models hold ``checkpoint`` itself, so its name is of no use. It is a wrapper, and this swaps what that wraps.
    """
    wrapper: Any = torch_checkpoint.checkpoint
    original = getattr(wrapper, "__wrapped__", None)

    def checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
        plain = kwargs.get("use_reentrant") is False and "context_fn" not in kwargs and not kwargs.get("debug")
        if not plain or (replace := replacement()) is None:
            return original(function, *args, **kwargs)  # type: ignore[misc]
        return replace(function, args, {key: value for key, value in kwargs.items() if key not in _OPTIONS})

    for cell in wrapper.__closure__ or ():
        if cell.cell_contents is original:
            cell.cell_contents = checkpoint


_OPTIONS = {"use_reentrant", "determinism_check", "debug", "early_stop", "preserve_rng_state"}
