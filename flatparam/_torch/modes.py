"""A torch function mode that also sees the operations inside multi-head attention.

Upstream: pytorch/pytorch#131947.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .._undo import UndoStack

# A mode is off while it handles a function, and this one function hides every projection and the attention
# itself. The same code, told that no mode is active, runs with the mode back on. It comes from the module's
# file, because a profiler or another library may have put a wrapper under its name.
_NAME = "multi_head_attention_forward"
_loader: Any = F.__loader__
open_attention = FunctionType(
    next(code for code in _loader.get_code(F.__name__).co_consts if getattr(code, "co_name", "") == _NAME),
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=getattr(inspect.unwrap(F.multi_head_attention_forward), "__defaults__", None),
)


def is_attention(func: Any) -> bool:
    return func is F.multi_head_attention_forward


class Mode(TorchFunctionMode):
    """Sends each torch call of this thread to ``handle``."""

    def handle(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_attention(func):
            with self:
                return open_attention(*args, **(kwargs or {}))
        return self.handle(func, args, kwargs or {})


def enter(undo: UndoStack, mode: Mode) -> None:
    """Switch ``mode`` on until ``undo`` is unwound."""
    undo.callback(partial(_leave, torch._C._len_torch_function_stack()))
    torch._C._push_on_torch_function_stack(mode)


def _leave(depth: int) -> None:
    while torch._C._len_torch_function_stack() > depth:
        torch._C._pop_torch_function_stack()


def is_active(mode: type[Mode]) -> bool:
    return not is_dynamo_compiling() and any(type(active) is mode for active in _get_current_function_mode_stack())


# In this context, tensor subclasses act as plain tensors.
no_subclasses = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl


def in_autograd_function() -> bool:
    """Whether this is a custom Function's ``forward``. Unlike ``no_grad``, that turns forward mode off too."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which autocast would hand ``tensor`` to a matrix product."""
    if not is_dynamo_compiling() and not torch._C._is_any_autocast_enabled():
        return tensor.dtype
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    available = device != "meta" if is_dynamo_compiling() else torch.amp.is_autocast_available(device)
    if eligible and available and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def autocast_is_half(tensor: torch.Tensor) -> bool:
    return autocast_dtype(tensor).itemsize <= 2
