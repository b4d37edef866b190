"""Keep a call away from the model's buffers, and bring the caller's own up to date."""

import warnings
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from .._messages import describe, did_you_mean
from .._torch.modules import NormWithStatistics
from .._torch.transforms import batch_levels, beyond_reverse_mode, constant_copy, outside_grad, tensors_in, transformed
from .scope import StepContext
from .slots import Slots

_adapted = WeakTensorKeyDictionary()


def check_buffers(module: nn.Module, buffers: object) -> None:
    if not isinstance(buffers, MutableMapping):
        raise TypeError(f"buffers must be a dict keyed as net.module.named_buffers(), got {describe(buffers)}.")
    own = dict(module.named_buffers())
    for name, value in buffers.items():
        if name not in own:
            raise ValueError(
                f"buffers has the key {name!r}, which net.module.named_buffers() lacks.{did_you_mean(name, own)}"
            )
        if not isinstance(value, Tensor) or value.dim() != own[name].dim():
            raise ValueError(f"buffers[{name!r}] must be like {describe(own[name])}, got {describe(value)}.")


def starting_values(buffers: Mapping[str, Tensor], step: StepContext | None) -> Mapping[str, Tensor]:
    """The caller's ``buffers`` or, when a step is replayed, what they held the first time."""
    if not buffers or step is None:
        return buffers
    return step.recall("buffers", lambda: {name: buffer.clone() for name, buffer in buffers.items()}) or buffers


def note_adapted(slots: Slots, buffers: Mapping[str, Tensor]) -> None:
    """Learn that a step which is being differentiated has updated ``buffers``."""
    _adapted.update({buffers[path]: None for path, layer in _statistics(slots, buffers) if layer.training})


def warn_of_adapted(slots: Slots, buffers: Mapping[str, Tensor]) -> None:
    for path, layer in _statistics(slots, buffers):
        if not layer.training and buffers[path] in _adapted:
            warnings.warn(
                f"{path!r} holds running statistics that an unroll has updated, and torch keeps no gradient through "
                "those updates. So the meta-gradient lacks their terms. Evaluate in training mode, or pass clones of "
                "the buffers to treat them as constants on purpose.",
                RuntimeWarning,
                stacklevel=1,
            )
            return


def _statistics(slots: Slots, buffers: Mapping[str, Tensor]) -> list[tuple[str, nn.Module]]:
    return [(path, layer) for path, layer in slots.buffers if path in buffers and isinstance(layer, NormWithStatistics)]


def working_copies(
    slots: Slots, given: Mapping[str, Tensor], constants: Collection[str], inputs: Any
) -> dict[str, Any]:
    """A copy for each buffer slot: of the ``given`` tensor if there is one, else of the module's."""
    copies: dict[str, Tensor | None] = {}
    tied: dict[int, Tensor] = {}
    for path, layer in slots.buffers:
        if (buffer := slots.read(path)) is None:
            copies[path] = None  # what the call stores there is dropped afterwards
        elif path in constants:
            copies[path] = given.get(path, buffer)
        else:
            if id(buffer) not in tied:
                tied[id(buffer)] = _copy(given.get(path, buffer), layer, inputs)
            copies[path] = tied[id(buffer)]
    return copies


def _copy(buffer: Tensor, owner: nn.Module, inputs: Any) -> Tensor:
    updated = isinstance(owner, NormWithStatistics) and owner.training and buffer.is_floating_point()
    if updated and beyond_reverse_mode():
        # Under vmap each task has its own statistics, so the copy must be batched as the inputs are.
        return buffer + sum(t.new_zeros((), dtype=buffer.dtype).to(buffer.device) for t in tensors_in(inputs))
    if isinstance(owner, NormWithStatistics) and not owner.training and buffer.is_floating_point():
        return constant_copy(buffer)
    return buffer.clone()


def write_back(buffers: MutableMapping[str, Tensor], results: Mapping[str, Tensor]) -> None:
    """Update ``buffers`` in place, or replace an entry that cannot hold its new value."""
    for name in list(buffers):
        old, new = buffers[name], results[name]
        if new is old:
            continue
        if old.requires_grad or new.requires_grad or old.shape != new.shape:
            buffers[name] = new.clone()  # a checkpoint may go on to update the call's own
        elif not transformed():
            old.copy_(new)
        elif is_dynamo_compiling():
            raise RuntimeError(
                "buffers cannot be updated inside a torch.func transform under torch.compile. Leave buffers out, "
                "which is exact for norm layers in training mode, or do not compile this loop."
            )
        elif batch_levels(new) - batch_levels(old):
            buffers[name] = outside_grad(new)
        else:
            _Overwrite.apply(old, new)


class _Overwrite(torch.autograd.Function):
    """``torch.func.grad`` forbids writing to a tensor from outside it, but a Function runs beneath it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(old: Tensor, new: Tensor) -> Tensor:
        old.copy_(new)
        return new.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)
