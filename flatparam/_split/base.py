"""Note a model's base in its history before anything changes, and tell later whether that history is complete."""

import weakref
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._selection.regions import Region, whole_region
from . import history
from .fingerprints import fingerprint, matches
from .model_tensors import ModelTensor
from .quantised import check_not_repacked, forbid_repacking

# The layers that are within a ``base_weights`` block now.
holding_base: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def check_outside_base_weights(model: nn.Module, action: str) -> None:
    if holding_base and any(layer in holding_base for layer in model.modules()):
        raise RuntimeError(
            f"{action} cannot run within fp.base_weights, where the trained values are put aside. End that block first."
        )


def check_none_repacked(tensors: Iterable[ModelTensor]) -> None:
    for each in tensors:
        check_not_repacked(each.name, each.tensor)


def note_base(tensors: Iterable[ModelTensor]) -> None:
    """Take each of ``tensors`` for the base, unless it has one already."""
    for each in tensors:
        forbid_repacking(each.layer)
        if each.record is not None:
            continue
        if each.tensor.is_meta:
            history.start_record(each.layer, each.key, each.shape, None)
            continue
        values = each.values()
        copy = values.to("cpu", copy=True) if each.is_buffer and each.is_dense and each.tensor.dim() < 2 else None
        history.start_record(each.layer, each.key, each.shape, fingerprint(values), copy)


def note_changes(each: ModelTensor, regions: Sequence[Region]) -> None:
    """Keep the present values of ``regions``, which may change from now on."""
    record = each.record
    if record is None or record["shape"] != list(each.shape):  # it has been added or resized since the base
        record = history.start_record(each.layer, each.key, each.shape, None)
        regions = [whole_region(each.shape)]
    if not history.is_whole(record) and record["copy"] is None:
        values = None if each.tensor.is_meta else each.values()
        for region in regions:
            history.add(record, region, values)


def note_what_trains(tensors: Iterable[ModelTensor]) -> None:
    for each in tensors:
        if each.sliced is not None:
            note_changes(each, each.sliced.regions)
        elif each.tensor.requires_grad and not each.is_buffer:
            note_changes(each, [whole_region(each.shape)])


def overwritten(values: Tensor, parts: Sequence[tuple[Region, Tensor]]) -> Tensor:
    """Return ``values`` with each of ``parts`` written in turn. It is a copy unless there are none."""
    values = values.clone() if parts else values
    for region, part in parts:
        region.to(values.device).write(values, part.to(values.device, values.dtype))
    return values


def leads_back_to_base(each: ModelTensor, values: Tensor) -> bool:
    """Whether ``values`` are the base's, once the entries that are known to have changed are put back."""
    record = each.record
    if record is None or record["fingerprint"] is None or record["shape"] != list(each.shape):
        return False
    return matches(overwritten(values, history.base_values(record)), record["fingerprint"])


def share_base(model: nn.Module, groups: Iterable["dist.ProcessGroup"], device: torch.device) -> None:
    """Give every rank the history of the first, whose weights DDP and Accelerate give to the others too."""
    layers = list(model.modules())
    numbers = {layer: number for number, layer in enumerate(layers)}
    message = [{numbers[layer]: each for layer, each in history.by_layer(model)}]
    for group in groups:
        dist.broadcast_object_list(message, group=group, group_src=0, device=device)
    for number, each in message[0].items():
        history.replace(layers[number], each)
