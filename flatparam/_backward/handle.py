"""Add call hooks and their buffers to a model, and remove them again."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._call.forward_override import attach, detach
from .._call.hooks import Attachment, CallHook, attachments_in, buffer_at, make_attachments
from .._messages import describe
from .._model.flat_module import FlatModule, state_of
from .._stored.names import stored
from .._torch.modules import split_path
from .._undo import run_to_completion
from .weight_hooks import hooked_slots


@stored("Handle")
class Handle:
    """Undoes a change to a model's backward pass, on ``remove()`` or at the end of a ``with`` block.

    After that, another ``with`` block makes the same change again, with the same tensors.
    """

    # Pickles hold the attributes' names, and old ones lack these three.
    _open_blocks = 0
    # While the hooks are removed: what the layers had, and the buffers by path.
    _attachments: Sequence[tuple[nn.Module, Attachment]] = ()
    _buffers: Mapping[str, Tensor] = {}

    def __init__(self, net: nn.Module, hooks: Sequence[CallHook], buffers: Mapping[str, Tensor]) -> None:
        self._net = net
        self._overlays = hooks
        self._attach([pair for hook in hooks for pair in make_attachments(module_of(net), hook)], buffers)

    def _attach(self, attachments: Sequence[tuple[nn.Module, Attachment]], buffers: Mapping[str, Tensor]) -> None:
        _check_no_conflict(module_of(self._net), attachments)

        def commit() -> None:
            for layer, attachment in attachments:
                attach(layer, attachment, buffers)
            self._set_known_to_flat_model(self._overlays)
            self._attachments, self._buffers = (), {}

        run_to_completion(commit)

    def remove(self) -> None:
        """Restore ordinary backpropagation, and drop the tensors that were added to the ``state_dict``."""
        self._open_blocks = 0
        module = state_of(self._net).module if isinstance(self._net, FlatModule) else self._net
        attachments = [pair for pair in attachments_in(module) if pair[1].hook in self._overlays]
        if not attachments:
            return
        buffers = {path: buffer_at(layer, path) for layer, each in attachments for path in each.own_buffers}

        def commit() -> None:
            self._attachments, self._buffers = attachments, buffers
            detach(module, self._overlays)
            self._set_known_to_flat_model([])

        run_to_completion(commit)

    def _set_known_to_flat_model(self, hooks: Sequence[CallHook]) -> None:
        """Tell a FlatModule which of this handle's hooks its ``unflatten`` is to remove."""
        if isinstance(self._net, FlatModule):
            flat_state = state_of(self._net)
            flat_state.call_hooks = [*(hook for hook in flat_state.call_hooks if hook not in self._overlays), *hooks]

    def __enter__(self) -> Self:
        module = module_of(self._net)
        if self._attachments:
            # The model may have been moved in the meantime.
            buffers = {
                path: self._buffers[path].to(device_of(layer, module))
                for layer, attachment in self._attachments
                for path in attachment.own_buffers
            }
            self._attach(self._attachments, buffers)
        elif not any(attachment.hook in self._overlays for _, attachment in attachments_in(module)):
            raise RuntimeError("this handle's rule was removed, and the handle cannot restore it. Add the rule anew.")
        self._open_blocks += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_blocks -= 1
        if self._open_blocks <= 0:
            self.remove()


def _check_no_conflict(module: nn.Module, attachments: Sequence[tuple[nn.Module, Attachment]]) -> None:
    taken = hooked_slots(attachments_in(module))
    for slot, name in hooked_slots(attachments).items():
        if slot in taken:
            raise ValueError(f"{name!r} already has a {slot.direction} rule. Call remove() on its handle first.")
    for layer, attachment in attachments:
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(
                f"{attachment.path or 'net'!r} is TorchScript, which cannot be changed. Use the Python module."
            )
        for path in attachment.own_buffers:
            if hasattr(layer, split_path(path)[1]):
                raise ValueError(
                    f"the model already has an attribute {path!r}, where a tensor is to be kept. Rename it."
                )


def device_of(layer: nn.Module, model: nn.Module) -> torch.device:
    """Return the device of the parameters of ``layer``, or else that of the first one in ``model``."""
    return next((each.device for each in chain(layer.parameters(), model.parameters())), torch.device("cpu"))


def module_of(net: object) -> nn.Module:
    """Return the module whose layers keep the hooks of ``net``. Raise if ``net`` cannot take any."""
    if isinstance(net, FlatModule):
        state_of(net).check_usable("change the backward pass")
        return net.module
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be an nn.Module instance, got {describe(net)}.")
    if isinstance(net, nn.DataParallel | DistributedDataParallel):
        raise TypeError(f"net must be the model itself, got {describe(net)}. Add the rule before wrapping the model.")
    return net
