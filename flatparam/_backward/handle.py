"""Add call hooks and their buffers to a model, and remove them again.

Warn when a model's random feedback is drawn a second time, as happens when the call is inside the training loop.
"""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._call.call import bind_to_scope
from .._call.switches import Switch, note_switch
from .._changes import run_to_completion
from .._errors import describe
from .._flat.module import FlatModule, runner_of
from .._stored.names import stored
from .._torch import patches
from .._torch.modules import key_of, place_of
from .attachments import Attachment, BackwardRule, attachments_in, buffer_at, make_attachments
from .forward_override import attach, detach
from .weight_rules import ruled_slots


@stored("Handle")
class Handle:
    """Undoes a change to a model's backward pass, on ``remove()`` or at the end of a ``with`` block.

    After that, another ``with`` block makes the same change again, with the same tensors.
    """

    # Pickles hold the attributes' names, and old ones lack these three. The last two are empty while the hooks are on.
    _open_blocks = 0
    _removed_attachments: Sequence[tuple[nn.Module, Attachment]] = ()
    _removed_buffers: Mapping[str, Tensor] = {}

    def __init__(self, net: nn.Module, hooks: Sequence[BackwardRule], buffers: Mapping[str, Tensor]) -> None:
        self._net = net
        self._overlays = hooks  # the name that pickles know them by
        self._attach([pair for hook in hooks for pair in make_attachments(module_of(net), hook)], buffers)

    def _attach(self, attachments: Sequence[tuple[nn.Module, Attachment]], buffers: Mapping[str, Tensor]) -> None:
        module = module_of(self._net)
        _check_no_conflict(module, attachments)
        patches.wrap_checkpoint_recomputation(bind_to_scope)
        switch = Switch(undo=partial(detach, module, self._overlays), redo=partial(_attach_all, attachments, buffers))

        def commit() -> None:
            switch.redo()
            note_switch(switch)
            self._set_removed_by_unflatten(self._overlays)
            self._removed_attachments, self._removed_buffers = (), {}

        run_to_completion(commit)

    def remove(self) -> None:
        """Restore ordinary backpropagation, and drop the tensors that were added to the ``state_dict``."""
        self._open_blocks = 0
        # Not module_of, which raises after unflatten.
        module = runner_of(self._net).module if isinstance(self._net, FlatModule) else self._net
        attachments = [pair for pair in attachments_in(module) if pair[1].hook in self._overlays]
        if not attachments:
            return
        buffers = {path: buffer_at(layer, path) for layer, each in attachments for path in each.own_buffers}
        switch = Switch(undo=partial(_attach_all, attachments, buffers), redo=partial(detach, module, self._overlays))

        def commit() -> None:
            self._removed_attachments, self._removed_buffers = attachments, buffers
            switch.redo()
            note_switch(switch)
            self._set_removed_by_unflatten([])

        run_to_completion(commit)

    def _set_removed_by_unflatten(self, hooks: Sequence[BackwardRule]) -> None:
        """Tell a FlatModule which of this handle's hooks its ``unflatten`` is to remove."""
        if isinstance(self._net, FlatModule):
            runner = runner_of(self._net)
            runner.call_hooks = [*(hook for hook in runner.call_hooks if hook not in self._overlays), *hooks]

    def __enter__(self) -> Self:
        module = module_of(self._net)
        if self._removed_attachments:
            self._attach(self._removed_attachments, self._buffers_to_restore(module))
        elif not any(attachment.hook in self._overlays for _, attachment in attachments_in(module)):
            raise RuntimeError(
                "this handle cannot bring its rule back: its layers have been replaced, or it was removed and saved by "
                "an earlier release. Add the rule anew."
            )
        self._open_blocks += 1
        return self

    def _buffers_to_restore(self, module: nn.Module) -> dict[str, Tensor]:
        """Return the removed buffers, converted as the model may have been in the meantime."""
        layers = set(module.modules())
        buffers = {}
        for layer, attachment in self._removed_attachments:
            if layer not in layers:
                raise RuntimeError(
                    f"{attachment.path!r} has been replaced since this handle's rule was removed. Add the rule anew."
                )
            for path in attachment.own_buffers:
                buffer = self._removed_buffers[path]
                weight = layer._parameters.get(key_of(path).rpartition("_")[0])  # as in weight_backward
                buffers[path] = buffer.to(device_of(layer, module), buffer.dtype if weight is None else weight.dtype)
        return buffers

    def __exit__(self, *exception: object) -> None:
        self._open_blocks -= 1
        if self._open_blocks <= 0:
            self.remove()


def _attach_all(attachments: Sequence[tuple[nn.Module, Attachment]], buffers: Mapping[str, Tensor]) -> None:
    for layer, attachment in attachments:
        attach(layer, attachment, buffers)


def _check_no_conflict(module: nn.Module, attachments: Sequence[tuple[nn.Module, Attachment]]) -> None:
    taken = ruled_slots(attachments_in(module))
    for slot, name in ruled_slots(attachments).items():
        if slot in taken:
            raise ValueError(
                f"{name!r} already has a {slot.direction} rule. Call remove() on its handle first, or start from a "
                "model without that rule."
            )
    for layer, attachment in attachments:
        if isinstance(layer, torch.jit.ScriptModule):
            raise TypeError(
                f"{attachment.path or 'net'!r} is TorchScript, which cannot be changed. Use the Python module."
            )
        for path in attachment.own_buffers:
            if hasattr(layer, key_of(path)):
                raise ValueError(
                    f"the model already has an attribute {path!r}, where a tensor is to be kept. Rename it."
                )


def device_of(layer: nn.Module, model: nn.Module) -> torch.device:
    """Return the device of the parameters of ``layer``, or else that of the first one in ``model``."""
    return next((each.device for each in chain(layer.parameters(), model.parameters())), torch.device("cpu"))


def module_of(net: object) -> nn.Module:
    """Return the module whose layers keep the hooks of ``net``. Raise if ``net`` cannot take any."""
    if isinstance(net, FlatModule):
        runner_of(net).check_usable("change the backward pass")
        return net.module
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be an nn.Module instance, got {describe(net)}.")
    if isinstance(net, nn.DataParallel | DistributedDataParallel):
        raise TypeError(f"net must be the model itself, got {describe(net)}. Add the rule before wrapping the model.")
    return net


class _Draw(NamedTuple):
    seed: int | None  # that of the user's generator, or None for the global one
    first_values: Tensor


# By layer and by the buffer's key in it. This outlasts ``remove()``, and yet leaves no trace in the model.
_last_draws: weakref.WeakKeyDictionary[nn.Module, dict[str, _Draw]] = weakref.WeakKeyDictionary()


def check_generator(generator: object) -> None:
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(
            f"generator must be a torch.Generator, got {describe(generator)}. For a seed, write "
            "generator=torch.Generator().manual_seed(seed)."
        )


def warn_if_redrawn(
    function: str, module: nn.Module, buffers: Mapping[str, Tensor], generator: torch.Generator | None
) -> None:
    """Note the ``buffers`` that ``function`` has added to ``module``. Warn if the previous draw had other values.

    There is no warning if the generator's seed differs too, since the user then means to draw anew.
    """
    seed = None if generator is None else generator.initial_seed()
    changed = []
    for path, buffer in buffers.items():
        if buffer.is_meta:
            continue
        layer, key = place_of(module, path)
        draw = _Draw(seed, buffer.flatten()[:8].to("cpu", torch.float64, copy=True))
        last = _last_draws.setdefault(layer, {}).get(key, draw)
        _last_draws[layer][key] = draw
        if seed == last.seed and not torch.equal(last.first_values, draw.first_values):
            changed.append(path)
    if changed:
        warnings.warn(
            f"fp.{function} has drawn {changed[0]!r} anew, but a model learns only while its feedback stays fixed. "
            "Call it once, before the training loop. To switch it on and off, keep the handle, and write 'with "
            "handle:' each time. To draw anew on purpose, pass a generator with another seed.",
            stacklevel=3,
        )
