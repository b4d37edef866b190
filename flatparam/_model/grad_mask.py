"""Keep a parameter's gradient at zero outside a mask."""

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._torch.engine import register_post_accumulate_hook


class GradMask:
    """Zeroes ``.grad`` where ``frozen`` is True, after accumulation and before DDP reads it.

    The results of ``torch.autograd.grad`` are not masked.
    """

    def __init__(self, frozen: Tensor) -> None:
        self.frozen = frozen
        self._handle: RemovableHandle | None = None

    def attach(self, parameter: Tensor) -> None:
        """Mask the present and future gradients of ``parameter``, and no longer those of an earlier one."""
        self.detach()
        self.frozen = self.frozen.to(parameter.device)
        self._handle = register_post_accumulate_hook(parameter, self._zero_frozen)
        self._zero_frozen(parameter)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def _zero_frozen(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            parameter.grad.masked_fill_(self.frozen, 0)  # multiplying by the mask would turn inf into NaN
