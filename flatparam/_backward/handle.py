"""Attach overlays to a model, and take them off again."""

from collections.abc import Mapping, Sequence
from typing import Self

from torch import Tensor

from .._core.binding import Overlay
from .._core.execution import remove_overlay
from .._core.flat_module import FlatModule
from .._core.messages import describe
from .._torch.modules import place_of


class Handle:
    """Undoes a change to a model's backward pass, on ``remove()`` or at the end of a ``with`` block."""

    def __init__(self, net: FlatModule, overlays: Sequence[Overlay], constants: Mapping[str, Tensor]) -> None:
        places = {name: place_of(net._module, name) for name in constants}
        for name, (owner, key) in places.items():
            if hasattr(owner, key):
                raise ValueError(
                    f"the model already has an attribute {name!r}, where a tensor is to be kept. Rename it."
                )
        # As buffers they are saved, moved, replicated and broadcast with the model.
        for name, (owner, key) in places.items():
            owner.register_buffer(key, constants[name])
        net._overlays = sorted([*net._overlays, *overlays], key=lambda overlay: overlay.stage)
        self._net = net
        self._overlays = overlays

    def remove(self) -> None:
        """Restore ordinary backpropagation, and drop the tensors that were added to the ``state_dict``."""
        for overlay in self._overlays:
            remove_overlay(self._net, overlay)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def check_net(net: object) -> None:
    if not isinstance(net, FlatModule):
        raise TypeError(
            f"net must be a FlatModule, got {describe(net)}. Use fp.flatten(model), and do this before wrapping "
            "it in DataParallel or DDP."
        )
    net._check_usable("change the backward pass")
