"""What the autograd engine is doing now, and the hooks that it will run.

torch has no public way to ask any of this. Upstream: pytorch/pytorch#76185 (double backward of custom Functions).
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

# Each graph node has a sequence number, which counts the nodes that its thread has made.
next_node_number = torch._C._autograd._get_sequence_nr
# A "pass" is one run of backward() or autograd.grad().
pass_number = torch._C._current_graph_task_id
pass_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def running_node_number() -> int | None:
    """Return the sequence number of the node whose backward, or hook, is running in this thread."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def in_plain_backward() -> bool:
    """Whether the running pass is a plain ``.backward()``: one that adds to every ``.grad`` and builds no graph."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


def is_last_pass() -> bool:
    """Whether the running pass frees the graph, so that no other can follow it."""
    return not (pass_keeps_graph() or torch.is_grad_enabled())


def after_this_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether ``register_hook`` has been used on ``tensor``."""
    return bool(tensor._backward_hooks)


def has_any_gradient_hooks(tensor: Tensor) -> bool:
    """Whether ``register_hook`` or ``register_post_accumulate_grad_hook`` has been used on ``tensor``."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def register_post_accumulate_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """``register_post_accumulate_grad_hook``, also on a frozen parameter, which torch refuses."""
    requires_grad = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(requires_grad)
    return handle


def remove_gradient_hooks(tensor: Tensor) -> None:
    if tensor._backward_hooks:
        tensor._backward_hooks.clear()


def is_once_differentiable(gradient: Tensor) -> bool:
    """Whether the only history of ``gradient`` is the error node that ``once_differentiable`` gives it."""
    return gradient.grad_fn is not None and gradient.grad_fn.name() == "torch::autograd::Error"
