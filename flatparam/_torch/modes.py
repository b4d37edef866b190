"""A torch function mode that also sees the operations inside multi-head attention."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

# A mode is off while it handles a function, and this one function hides every projection and the attention
# itself. The same code, told that no mode is active, runs with the mode back on.
_open_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


class Mode(TorchFunctionMode):
    """Sends each torch call of this thread to ``handle``."""

    def handle(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            with self:
                return _open_attention(*args, **(kwargs or {}))
        return self.handle(func, args, kwargs or {})


def ensure(mode: type[Mode]) -> AbstractContextManager[Any]:
    """Enter ``mode`` unless it is active: each layer of modes costs every operation a Python call."""
    if not is_dynamo_compiling() and any(type(active) is mode for active in _get_current_function_mode_stack()):
        return nullcontext()
    return mode()


def in_autograd_function() -> bool:
    """Whether this is a custom Function's ``forward``. Unlike ``no_grad``, that turns forward mode off too."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which autocast would hand ``tensor`` to a matrix product."""
    if not is_dynamo_compiling() and not torch._C._is_any_autocast_enabled():
        return tensor.dtype
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype
