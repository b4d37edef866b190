"""Attach overlays to a model, and take them off again."""

from collections.abc import Mapping, Sequence
from typing import Self

from torch import Tensor

from .._call.call import Overlay
from .._messages import describe
from .._model.flat_module import FlatModule, core_of
from .._stored.names import stored
from .._torch.modules import place_of


@stored("Handle")
class Handle:
    """Undoes a change to a model's backward pass, on ``remove()`` or at the end of a ``with`` block."""

    def __init__(self, net: FlatModule, overlays: Sequence[Overlay], constants: Mapping[str, Tensor]) -> None:
        core = core_of(net)
        places = {name: place_of(core.module, name) for name in constants}
        for name, (owner, key) in places.items():
            if hasattr(owner, key):
                raise ValueError(
                    f"the model already has an attribute {name!r}, where a tensor is to be kept. Rename it."
                )
        # As buffers they are saved, moved, replicated and broadcast with the model.
        for name, (owner, key) in places.items():
            owner.register_buffer(key, constants[name])
        core.overlays = sorted([*core.overlays, *overlays], key=lambda overlay: overlay.stage)
        self._net = net
        self._overlays = overlays

    def remove(self) -> None:
        """Restore ordinary backpropagation, and drop the tensors that were added to the ``state_dict``."""
        for overlay in self._overlays:
            core_of(self._net).remove_overlay(overlay)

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
    core_of(net).check_usable("change the backward pass")
