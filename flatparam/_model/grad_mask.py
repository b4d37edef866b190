"""Keep a parameter's gradient at zero outside a mask."""

from torch import Tensor
from torch.utils.hooks import RemovableHandle


class GradMask:
    """Acts on ``.grad`` after accumulation and before DDP reads it. ``autograd.grad`` is left alone."""

    def __init__(self, frozen: Tensor) -> None:
        self.frozen = frozen
        self._handle: RemovableHandle | None = None

    def attach(self, parameter: Tensor) -> None:
        self.detach()
        self.frozen = self.frozen.to(parameter.device)
        trainable = parameter.requires_grad  # torch takes no hook on a frozen tensor
        self._handle = parameter.requires_grad_().register_post_accumulate_grad_hook(self._clear)
        parameter.requires_grad_(trainable)
        self._clear(parameter)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def _clear(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            parameter.grad.masked_fill_(self.frozen, 0)  # a product would turn inf into NaN
