"""torch's defaults that decide what code computes, and that are often set only around a forward pass."""

from functools import partial
from typing import NamedTuple

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from .._undo import UndoStack
from . import modes


class Defaults(NamedTuple):
    # The default device is a torch function mode. Those are off during backward(), so a replay must enter it again.
    device: torch.device | None
    dtype: torch.dtype
    uses_cudnn: bool

    @staticmethod
    def current() -> "Defaults":
        devices = [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
        return Defaults(devices[-1] if devices else None, torch.get_default_dtype(), torch.backends.cudnn.enabled)

    def restore(self, undo: UndoStack) -> None:
        """Make these the defaults until ``undo`` is unwound."""
        present = Defaults.current()
        if self.device is not None and self.device != present.device:
            modes.enter(undo, DeviceContext(self.device))
        if self.dtype != present.dtype:
            undo.callback(partial(torch.set_default_dtype, present.dtype))
            torch.set_default_dtype(self.dtype)
        if self.uses_cudnn != present.uses_cudnn:
            undo.callback(partial(torch._C._set_cudnn_enabled, present.uses_cudnn))
            torch._C._set_cudnn_enabled(self.uses_cudnn)
