"""Keep a call away from the module's buffers, and bring the caller's own up to date."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import describe, did_you_mean
from .._torch.modules import join
from .._torch.transforms import (
    batch_levels,
    constant_copy,
    in_vmap_or_forward_mode,
    outside_grad,
    under_transform,
    with_unwrapped,
)
from .._torch.trees import tensors_in
from .._torch.types import Context, PyTree
from .slots import Slots

# The running statistics that a differentiable inner step has updated. It is used as a set.
_adapted = WeakTensorKeyDictionary()


def check_buffers(module: nn.Module, buffers: object) -> None:
    if not isinstance(buffers, MutableMapping):
        raise TypeError(f"buffers must be a dict keyed as net.module.named_buffers(), got {describe(buffers)}.")
    if is_dynamo_compiling():  # torch 2.11 cannot trace a flat model's named_buffers()
        layers = module.named_modules()
        own: dict[str, Any] = {join(path, key): each for path, layer in layers for key, each in layer._buffers.items()}
    else:
        own = dict(module.named_buffers())
    for name, value in buffers.items():
        if name not in own:
            raise ValueError(
                f"buffers has the key {name!r}, which net.module.named_buffers() lacks.{did_you_mean(name, own)}"
            )
        if not isinstance(value, Tensor) or value.dim() != own[name].dim():
            raise ValueError(f"buffers[{name!r}] must be like {describe(own[name])}, got {describe(value)}.")


def copy_buffers(
    slots: Slots, given: Mapping[str, Tensor], constants: Collection[str], inputs: PyTree
) -> dict[str, Tensor]:
    """Return a copy for each buffer slot: of the ``given`` tensor if there is one, else of the module's.

    The ``constants`` are never written to, so they are not copied. ``inputs`` are those of the call.
    """
    copies = {}
    by_id: dict[int, Tensor] = {}  # tied buffers get one copy
    for path, layer in slots.buffers:
        buffer = slots.read(path)
        if buffer is None:
            copies[path] = buffer  # so that what the call stores there is dropped afterwards
        elif path in constants:
            copies[path] = given.get(path, buffer)
        else:
            if id(buffer) not in by_id:
                by_id[id(buffer)] = _copy(given.get(path, buffer), layer, inputs)
            copies[path] = by_id[id(buffer)]
    return copies


def _copy(buffer: Tensor, layer: nn.Module, inputs: PyTree) -> Tensor:
    if isinstance(layer, _NormBase) and buffer.is_floating_point():
        if not layer.training:
            return constant_copy(buffer)  # a frozen layer keeps its fused kernel only if its inputs are constants
        if in_vmap_or_forward_mode():
            # Under vmap each task has its own statistics. Adding a zero like each input batches the copy as they are.
            return buffer + sum(t.new_zeros((), dtype=buffer.dtype).to(buffer.device) for t in tensors_in(inputs))
    return buffer.clone()


def write_back(buffers: MutableMapping[str, Tensor], results: Mapping[str, Tensor]) -> None:
    """Update ``buffers`` to the ``results`` in place, or replace an entry that cannot hold its new value."""
    for name, old in list(buffers.items()):
        new = results[name]
        if new is old:
            continue
        if old.requires_grad or new.requires_grad or old.shape != new.shape:
            buffers[name] = new.clone()  # a checkpoint's recomputation may go on to update the call's own
        elif not under_transform():
            old.copy_(new)
        elif is_dynamo_compiling():
            raise RuntimeError(
                "buffers cannot be updated inside a torch.func transform under torch.compile. In unroll, pass "
                "them as carry= and hand that very dict to call. Otherwise leave buffers out, which is exact for norm "
                "layers in training mode, or do not compile this loop."
            )
        elif batch_levels(new) - batch_levels(old):
            buffers[name] = outside_grad(new)
        else:
            _Overwrite.apply(old, new)


class _Overwrite(torch.autograd.Function):
    """``old.copy_(new)``. ``torch.func.grad`` forbids writing to a tensor from outside it, except in a Function."""

    generate_vmap_rule = True

    @staticmethod
    def forward(old: Tensor, new: Tensor) -> Tensor:
        old.copy_(new)
        return new.new_empty(0)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)


def have_history(buffers: Mapping[str, Tensor]) -> bool:
    """Whether any of ``buffers`` requires grad, also outside the transforms that are active."""
    tensors = list(buffers.values())
    if not is_dynamo_compiling():
        tensors = [level for tensor in tensors for level in with_unwrapped(tensor)]
    return any(tensor.requires_grad for tensor in tensors)


def note_adapted(slots: Slots, buffers: Mapping[str, Tensor]) -> None:
    """Remember that a step which is being differentiated has updated the running statistics among ``buffers``."""
    _adapted.update({buffers[path]: None for path, layer in _statistics(slots, buffers) if layer.training})


def refuse_if_adapted(carry: PyTree) -> None:
    """Raise if a loss returns such statistics in its carry, where their copies would pass for exact ones."""
    if not is_dynamo_compiling() and _adapted and any(tensor in _adapted for tensor in tensors_in(carry)):
        raise RuntimeError(
            "the carry holds running statistics that an inner unroll has updated outside its own carry, so the "
            "meta-gradient would lack their terms. Give that unroll the buffers as carry= too."
        )


def refuse_gradient_if_adapted(
    slots: Slots, buffers: Mapping[str, Tensor], get_weights: Callable[[], list[Tensor]]
) -> None:
    """If a layer in eval mode is about to use such statistics, have a gradient that reaches the weights raise."""
    adapted = [path for path, layer in _statistics(slots, buffers) if not layer.training and buffers[path] in _adapted]

    def refuse(grads: object) -> NoReturn:
        raise RuntimeError(
            f"{adapted[0]!r} holds running statistics that an unroll has updated outside its carry. So the "
            "meta-gradient would lack their terms. Give unroll the buffers as carry=, return them from loss_fn, and "
            "evaluate with buffers=result.carry. To treat them as constants on purpose, pass clones."
        )

    for weight in get_weights() if adapted else ():
        if weight.grad_fn is not None:
            weight.grad_fn.register_prehook(refuse)


def _statistics(slots: Slots, buffers: Mapping[str, Tensor]) -> list[tuple[str, nn.Module]]:
    return [(path, layer) for path, layer in slots.buffers if path in buffers and isinstance(layer, _NormBase)]
