"""What earlier splits have trained, and what the buffers held before them, so that a delta can be complete.

It is in a weak dict keyed by layer, so that it outlasts ``merge`` and yet leaves no trace in the model. The
records are plain data, because pickles of split models and ``MaskedOptimizer``'s checkpoints hold them.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict

import torch
from torch import Tensor, nn

from .._selection.regions import ALL, Block, Region, axis_indices, is_all, region_of, whole_region
from .._torch.memory import crc32
from .._torch.modules import persistent_buffers


class TrainedEntries(TypedDict):
    """Entries of one weight. The tensors hold sorted indices, on the CPU."""

    shape: list[int]  # of the weight
    whole: bool
    rows: Tensor
    columns: Tensor
    positions: Tensor  # row-major, of all that are not whole rows or columns


class LayerHistory(TypedDict):
    weights: dict[str, TrainedEntries]  # by key in the layer
    buffers: dict[str, tuple[list[int], int]]  # by key: the first shape and checksum


_histories: weakref.WeakKeyDictionary[nn.Module, LayerHistory] = weakref.WeakKeyDictionary()


def _history_of(layer: nn.Module) -> LayerHistory:
    return _histories.setdefault(layer, {"weights": {}, "buffers": {}})


def remember(layer: nn.Module, key: str, shape: torch.Size, regions: Sequence[Region]) -> None:
    """Note that these ``regions`` of the weight ``key`` of ``layer`` may have changed."""
    _add_entries(layer, key, _as_entries(shape, regions))


def _add_entries(layer: nn.Module, key: str, entries: TrainedEntries) -> None:
    weights = _history_of(layer)["weights"]
    earlier = weights.get(key, entries)
    if earlier["whole"] or entries["whole"] or earlier["shape"] != entries["shape"]:
        shape = torch.Size(entries["shape"])
        weights[key] = _as_entries(shape, [whole_region(shape)])
        return
    weights[key] = {
        "shape": entries["shape"],
        "whole": False,
        "rows": _union([earlier["rows"], entries["rows"]]),
        "columns": _union([earlier["columns"], entries["columns"]]),
        "positions": _union([earlier["positions"], entries["positions"]]),
    }


def _as_entries(shape: torch.Size, regions: Sequence[Region]) -> TrainedEntries:
    whole = False
    rows, columns, positions = [], [], []
    for region in regions:
        if isinstance(region, Block) and is_all(region.rows) and is_all(region.columns):
            whole = True
        elif isinstance(region, Block) and is_all(region.columns):
            rows.append(axis_indices(region.rows, shape[0]))
        elif isinstance(region, Block) and is_all(region.rows):
            columns.append(axis_indices(region.columns, shape[1]))
        else:
            positions.append(region.positions(shape))
    return {
        "shape": list(shape),
        "whole": whole,
        "rows": _union(rows),
        "columns": _union(columns),
        "positions": _union(positions),
    }


def _union(indices: Iterable[Tensor]) -> Tensor:
    return torch.cat([torch.empty(0, dtype=torch.long, device="cpu"), *(each.cpu() for each in indices)]).unique()


def earlier_regions(layer: nn.Module, key: str, shape: torch.Size, present: Sequence[Region]) -> Iterator[Region]:
    """Yield regions that cover what was trained in this weight, other than its ``present`` ones. They may overlap."""
    earlier = _histories[layer]["weights"].get(key) if layer in _histories else None
    if earlier is None:
        return
    now = _as_entries(shape, present)
    if now["whole"]:
        return
    if earlier["whole"] or earlier["shape"] != list(shape):
        yield whole_region(shape)
        return
    if len(rows := _without(earlier["rows"], now["rows"])):
        yield Block(rows, ALL, torch.Size([len(rows), *shape[1:]]))
    if len(columns := _without(earlier["columns"], now["columns"])):
        yield Block(ALL, columns, torch.Size([shape[0], len(columns), *shape[2:]]))
    if len(positions := _without(earlier["positions"], now["positions"])):
        yield region_of(positions, shape)


def _without(indices: Tensor, others: Tensor) -> Tensor:
    return indices[~torch.isin(indices, others)]


def watch_buffers(model: nn.Module) -> None:
    """Note what each persistent buffer holds, unless that has been done before."""
    for layer in model.modules():
        for key, buffer in _readable_buffers(layer).items():
            if key not in _history_of(layer)["buffers"]:
                _history_of(layer)["buffers"][key] = list(buffer.shape), crc32(buffer)


def changed_buffers(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the key and tensor of each buffer whose values, but not shape, have changed since ``watch_buffers``."""
    first = _histories[layer]["buffers"] if layer in _histories else {}
    for key, buffer in _readable_buffers(layer).items():
        if key in first and first[key][0] == list(buffer.shape) and first[key][1] != crc32(buffer):
            yield key, buffer


def _readable_buffers(layer: nn.Module) -> dict[str, Tensor]:
    return {
        key: buffer
        for key, buffer in persistent_buffers(layer).items()
        if type(buffer) is Tensor and buffer.layout == torch.strided and not (buffer.is_meta or buffer.is_quantized)
    }


def by_path(model: nn.Module) -> dict[str, LayerHistory]:
    """Return the histories of the layers of ``model``. Later changes do not reach the result."""
    histories = {path: _histories[layer] for path, layer in model.named_modules() if layer in _histories}
    return {path: {"weights": dict(h["weights"]), "buffers": dict(h["buffers"])} for path, h in histories.items()}


def by_layer(model: nn.Module) -> list[tuple[nn.Module, LayerHistory]]:
    """Return the histories for a pickle. When that is read, the model may not yet have the layers to look up."""
    return [(layer, _histories[layer]) for layer in model.modules() if layer in _histories]


def restore(histories: Iterable[tuple[nn.Module, LayerHistory]]) -> None:
    """Add saved histories to those that the layers have."""
    for layer, history in histories:
        _history_of(layer)["buffers"].update(history["buffers"])
        for key, entries in history["weights"].items():
            _add_entries(layer, key, entries)
