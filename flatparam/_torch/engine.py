"""What the autograd engine is doing now.

torch has no public way to ask any of this. Upstream: pytorch/pytorch#76185 (double backward of custom Functions).
"""

import sys
import threading
import traceback

import torch
from torch import Tensor

# Each graph node has a number, which counts the nodes that its thread has made.
next_node_number = torch._C._autograd._get_sequence_nr


def running_node_number() -> int | None:
    """The number of the node whose backward, or hook, is running in this thread."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def accumulating() -> bool:
    """Whether the running pass is a plain ``.backward()``: one that adds to every ``.grad`` and keeps no graph."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks)


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def remove_hooks(leaf: Tensor) -> None:
    if leaf._backward_hooks:
        leaf._backward_hooks.clear()


def is_once_differentiable(gradient: Tensor) -> bool:
    """Whether ``gradient`` has the stump of a graph that ``once_differentiable`` gives it, which leads nowhere."""
    return gradient.grad_fn is not None and gradient.grad_fn.name() == "torch::autograd::Error"


def is_working_for(thread: int) -> bool:
    """Whether this thread is running a backward pass for which ``thread`` waits, as a GPU's thread does."""
    return running_node_number() is not None and _in_backward(thread) and not _in_backward(threading.get_ident())


def _in_backward(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    stack = () if frame is None else traceback.walk_stack(frame)
    return any(f.f_globals is vars(torch.autograd) and f.f_code.co_name in ("backward", "grad") for f, _ in stack)
