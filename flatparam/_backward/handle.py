"""Add backward rules and their buffers to a model, and remove them again."""

import hashlib
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._call.call import bind_to_scope
from .._call.switches import Switch, note_switch, with_present_rules
from .._changes import run_to_completion
from .._errors import describe
from .._torch import patches
from .._torch.modules import key_of
from .._torch.types import Args
from .._torch.wrapper import ModuleWrapper, check_usable
from .attachments import Attachment, BackwardRule, attachments_in, buffer_at, make_attachments
from .forward_override import attach, detach
from .weight_rules import ruled_slots


class Handle:
    """Undoes a change to a model's backward pass, on ``remove()`` or at the end of a ``with`` block.

    After that, another ``with`` block makes the same change again, with the same tensors.
    """

    _net: nn.Module
    _rules: Sequence[BackwardRule]
    _open_blocks: int
    # What ``remove`` has taken from the model. They are empty while the rules are on.
    _removed_attachments: Sequence[tuple[nn.Module, Attachment]]
    _removed_buffers: Mapping[str, Tensor]

    def __init__(self, net: nn.Module, rules: Sequence[BackwardRule], buffers: Mapping[str, Tensor]) -> None:
        restore_handle(self, net, rules)
        self._attach([pair for rule in rules for pair in make_attachments(module_of(net), rule)], buffers)

    def _attach(self, attachments: Sequence[tuple[nn.Module, Attachment]], buffers: Mapping[str, Tensor]) -> None:
        module = module_of(self._net)
        _check_no_conflict(module, attachments)
        patches.wrap_checkpoint_recomputation(bind_to_scope)
        patches.wrap_earlier_recomputations(with_present_rules)
        switch = Switch(undo=partial(detach, module, self._rules), redo=partial(_attach_all, attachments, buffers))

        def commit() -> None:
            switch.redo()
            note_switch(switch)
            for rule in self._rules:
                rule.ends_with_unflatten = isinstance(self._net, ModuleWrapper)
            self._removed_attachments, self._removed_buffers = (), {}

        run_to_completion(commit)

    def remove(self) -> None:
        """Restore ordinary backpropagation, and drop the tensors that were added to the ``state_dict``."""
        self._open_blocks = 0
        # Not module_of, which raises after unflatten.
        module = self._net.module if isinstance(self._net, ModuleWrapper) else self._net
        attachments = [pair for pair in attachments_in(module) if pair[1].rule in self._rules]
        if not attachments:
            return
        buffers = {path: buffer_at(layer, path) for layer, each in attachments for path in each.own_buffers}
        switch = Switch(undo=partial(_attach_all, attachments, buffers), redo=partial(detach, module, self._rules))

        def commit() -> None:
            self._removed_attachments, self._removed_buffers = attachments, buffers
            switch.redo()
            note_switch(switch)

        run_to_completion(commit)

    def __enter__(self) -> Self:
        module = module_of(self._net)
        if self._removed_attachments:
            self._attach(self._removed_attachments, self._buffers_to_restore(module))
        elif not any(attachment.rule in self._rules for _, attachment in attachments_in(module)):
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


def handle_recipe(handle: Handle) -> tuple[object, ...]:
    """Return the arguments with which ``restore_handle`` makes a copy of ``handle``."""
    removed = [(layer, attachment.arguments()) for layer, attachment in handle._removed_attachments]
    return handle._net, handle._rules, handle._open_blocks, removed, handle._removed_buffers


def restore_handle(
    handle: Handle,
    net: nn.Module,
    rules: Sequence[BackwardRule],
    open_blocks: int = 0,
    removed: Sequence[tuple[nn.Module, Args]] = (),
    removed_buffers: Mapping[str, Tensor] | None = None,
) -> None:
    handle._net = net
    handle._rules = rules
    handle._open_blocks = open_blocks
    handle._removed_attachments = [(layer, Attachment(*arguments)) for layer, arguments in removed]
    handle._removed_buffers = removed_buffers or {}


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
    """Return the module whose layers keep the rules of ``net``. Raise if ``net`` cannot take any."""
    if isinstance(net, ModuleWrapper):
        check_usable(net, "change the backward pass")
        return net.module
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be an nn.Module instance, got {describe(net)}.")
    if isinstance(net, nn.DataParallel | DistributedDataParallel):
        raise TypeError(f"net must be the model itself, got {describe(net)}. Add the rule before wrapping the model.")
    return net


def check_generator(generator: object) -> None:
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(
            f"generator must be a torch.Generator, got {describe(generator)}. For a seed, write "
            "generator=torch.Generator().manual_seed(seed)."
        )


# By module, and by the paths drawn for and a generator's seed: that generator's state before the first such draw.
_first_states: weakref.WeakKeyDictionary[nn.Module, dict[tuple[object, ...], Tensor]] = weakref.WeakKeyDictionary()


def generators_for(
    module: nn.Module, paths: Sequence[str], generator: torch.Generator | None
) -> list[tuple[str, torch.Generator]]:
    """Return a generator for each of these buffers. A model learns only while its feedback stays fixed, so a rule that
    is added again, as in each step, gets the same numbers.
    """
    if generator is None:
        digests = [hashlib.sha256(f"{torch.initial_seed()} {path}".encode()).digest() for path in paths]
        seeds = [int.from_bytes(digest[:8]) for digest in digests]
        return [(path, torch.Generator().manual_seed(seed)) for path, seed in zip(paths, seeds, strict=True)]
    states, key = _first_states.setdefault(module, {}), (generator.device, generator.initial_seed(), *paths)
    if key not in states:
        states[key] = generator.get_state()
    elif not torch.equal(states[key], generator.get_state()):
        generator = torch.Generator(generator.device).set_state(states[key])
    return [(path, generator) for path in paths]
