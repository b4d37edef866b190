"""Add call hooks and their buffers to a model, and remove them again."""

from collections.abc import Mapping, Sequence
from typing import Self

from torch import Generator, Tensor

from .._call.call import CallHook
from .._messages import describe
from .._model.flat_module import FlatModule, state_of
from .._stored.names import stored
from .._torch.modules import place_of


@stored("Handle")
class Handle:
    """Undoes a change to a model's backward pass, on ``remove()`` or at the end of a ``with`` block."""

    def __init__(self, net: FlatModule, call_hooks: Sequence[CallHook], buffers: Mapping[str, Tensor]) -> None:
        flat_state = state_of(net)
        places = {name: place_of(flat_state.module, name) for name in buffers}
        for name, (owner, key) in places.items():
            if hasattr(owner, key):
                raise ValueError(
                    f"the model already has an attribute {name!r}, where a tensor is to be kept. Rename it."
                )
        # As buffers, the tensors are saved, moved, replicated and broadcast with the model.
        for name, (owner, key) in places.items():
            owner.register_buffer(key, buffers[name])
        flat_state.call_hooks = sorted([*flat_state.call_hooks, *call_hooks], key=lambda hook: hook.priority)
        self._net = net
        self._overlays = call_hooks  # pickles hold this attribute name

    def remove(self) -> None:
        """Restore ordinary backpropagation, and drop the tensors that were added to the ``state_dict``."""
        for hook in self._overlays:
            state_of(self._net).remove_hook(hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def check_generator(generator: object) -> None:
    if not (generator is None or isinstance(generator, Generator)):
        raise TypeError(
            f"generator must be a torch.Generator, got {describe(generator)}. For a seed, write "
            "generator=torch.Generator().manual_seed(seed)."
        )


def check_net(net: object) -> None:
    """Raise unless ``net`` is a FlatModule that can still run."""
    if not isinstance(net, FlatModule):
        raise TypeError(
            f"net must be a FlatModule, got {describe(net)}. Use fp.flatten(model), and do this before wrapping "
            "it in DataParallel or DDP."
        )
    state_of(net).check_usable("change the backward pass")
