"""What a model's base was: a fingerprint of each tensor, and the first values of the entries that have changed since.

The *base* is the model as it was at its first split, or when a delta was first loaded into it. The records are in a
weak dict keyed by layer, so that they outlast ``merge`` and yet leave no trace in the model. They are plain data on the
CPU, because pickles of split models and ``MaskedOptimizer``'s checkpoints hold them.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn

from .._selection.regions import ALL, Block, Region, axis_indices, is_all, is_whole_region, region_of, whole_region
from .._torch.memory import crc32
from .fingerprints import Fingerprint, fingerprint

Kind = Literal["whole", "rows", "columns", "positions"]


class Entries(TypedDict):
    """Entries of one tensor. Nothing changes these, so records may share them."""

    kind: Kind
    indices: Tensor  # sorted: rows, columns or row-major positions
    values: Tensor | None  # what they held when they were added, if that is known


class Record(TypedDict):
    shape: list[int]
    fingerprint: Fingerprint | None  # None if the base is unknown, as that of a tensor on the meta device is
    # The entries that may have changed. Those of different kinds can overlap, and then the first has the base's value.
    changed: list[Entries]
    copy: Tensor | None  # all of a 0-D or 1-D buffer, which any pass may change, as BatchNorm's statistics


class LayerHistory(TypedDict):
    tensors: dict[str, Record]  # by key in the layer


_records: weakref.WeakKeyDictionary[nn.Module, dict[str, Record]] = weakref.WeakKeyDictionary()


def record_of(layer: nn.Module, key: str) -> Record | None:
    return _records.get(layer, {}).get(key)


def start_record(
    layer: nn.Module, key: str, shape: Sequence[int], fingerprint: Fingerprint | None, copy: Tensor | None = None
) -> Record:
    record: Record = {"shape": list(shape), "fingerprint": fingerprint, "changed": [], "copy": copy}
    _records.setdefault(layer, {})[key] = record
    return record


def is_whole(record: Record) -> bool:
    return bool(record["changed"]) and record["changed"][-1]["kind"] == "whole"


def add(record: Record, region: Region, current: Tensor | None) -> None:
    """Note that ``region`` may change from now on. ``current`` is the whole tensor, or None if it cannot be read."""
    shape = torch.Size(record["shape"])
    kind, indices = _locate(region, shape)
    if is_whole(record) or not len(indices := indices[_is_new(record, kind, indices)]):
        return
    values = None
    if current is not None and record["fingerprint"] is not None:
        values = _region_at(kind, indices, shape).to(current.device).read(current).to("cpu", copy=True)
    _append(record, {"kind": kind, "indices": indices, "values": values})


def _is_new(record: Record, kind: Kind, indices: Tensor) -> Tensor:
    is_new = torch.ones_like(indices, dtype=torch.bool)
    for known in (entries["indices"] for entries in record["changed"] if entries["kind"] == kind):
        is_new &= known[torch.searchsorted(known, indices).clamp_(max=len(known) - 1)] != indices
    return is_new


def _append(record: Record, entries: Entries) -> None:
    """Join neighbours of a similar length, as a binary counter carries, so that n additions cost n log n."""
    changed = list(record["changed"])
    while changed and _can_join(changed[-1], entries):
        entries = _joined(changed.pop(), entries)
    record["changed"] = [*changed, entries]


def _can_join(first: Entries, second: Entries) -> bool:
    is_alike = first["kind"] == second["kind"] and (first["values"] is None) == (second["values"] is None)
    return is_alike and len(first["indices"]) < 2 * len(second["indices"])


def _joined(first: Entries, second: Entries) -> Entries:
    kind = first["kind"]
    indices, order = torch.cat([first["indices"], second["indices"]]).sort()
    if first["values"] is None or second["values"] is None:
        return {"kind": kind, "indices": indices, "values": None}
    dim = int(kind == "columns")
    parts = [each.flatten() if kind == "positions" else each for each in (first["values"], second["values"])]
    return {"kind": kind, "indices": indices, "values": torch.cat(parts, dim).index_select(dim, order)}


def _locate(region: Region, shape: torch.Size) -> tuple[Kind, Tensor]:
    if is_whole_region(region):
        return "whole", torch.zeros(1, dtype=torch.long, device="cpu")
    if isinstance(region, Block) and is_all(region.columns):
        return "rows", axis_indices(region.rows, shape[0]).sort().values
    if isinstance(region, Block) and is_all(region.rows):
        return "columns", axis_indices(region.columns, shape[1]).sort().values
    return "positions", region.positions(shape).sort().values


def _region_at(kind: Kind, indices: Tensor, shape: torch.Size) -> Region:
    if kind == "rows":
        return Block(indices, ALL, torch.Size([len(indices), *shape[1:]]))
    if kind == "columns":
        return Block(ALL, indices, torch.Size([shape[0], len(indices), *shape[2:]]))
    return whole_region(shape) if kind == "whole" else region_of(indices, shape)


def base_values(record: Record) -> list[tuple[Region, Tensor]]:
    """Return what to write, in this order, to give the changed entries the base's values, as far as those are known."""
    shape = torch.Size(record["shape"])
    if record["copy"] is not None:
        return [(whole_region(shape), record["copy"])]
    return [
        (region := _region_at(entries["kind"], entries["indices"], shape), entries["values"].view(region.shape))
        for entries in reversed(record["changed"])
        if entries["values"] is not None
    ]


def earlier_regions(record: Record, present: Sequence[Region]) -> Iterator[Region]:
    """Yield regions that cover what may have changed, other than the ``present`` ones. They may overlap."""
    located = [(entries["kind"], entries["indices"]) for entries in record["changed"]]
    shape = torch.Size(record["shape"])
    return _union(located, [_locate(region, shape) for region in present], shape)


def union(regions: Iterable[Region], shape: torch.Size) -> list[Region]:
    """Return at most three regions that cover ``regions``."""
    return list(_union([_locate(region, shape) for region in regions], [], shape))


def _union(
    located: list[tuple[Kind, Tensor]], excluded: list[tuple[Kind, Tensor]], shape: torch.Size
) -> Iterator[Region]:
    def indices_of(kind: Kind, pairs: list[tuple[Kind, Tensor]]) -> Tensor:
        empty = torch.empty(0, dtype=torch.long, device="cpu")
        return torch.cat([empty, *(indices for each, indices in pairs if each == kind)]).unique()

    has_whole = any(kind == "whole" for kind, _ in located + excluded)
    kinds: list[Kind] = ["whole"] if has_whole else ["rows", "columns", "positions"]
    for kind in kinds:
        indices = indices_of(kind, located)
        if len(indices := indices[~torch.isin(indices, indices_of(kind, excluded))]):
            yield _region_at(kind, indices, shape)


# Histories in files, and on other ranks.


def by_layer(model: nn.Module) -> list[tuple[nn.Module, LayerHistory]]:
    """Return the histories of the layers of ``model``. Later changes do not reach the result."""
    layers = [layer for layer in model.modules() if layer in _records]
    return [(layer, {"tensors": {key: each.copy() for key, each in _records[layer].items()}}) for layer in layers]


def replace(layer: nn.Module, history: LayerHistory) -> None:
    _records[layer] = history["tensors"]


def restore(histories: Iterable[tuple[nn.Module, Mapping[str, Any]]]) -> None:
    """Put saved histories before those that the layers have, which began later."""
    for layer, history in histories:
        saved = history["tensors"] if "tensors" in history else _from_older_release(layer, history)
        for key, record in saved.items():
            later, record = record_of(layer, key), _on_cpu(record)
            is_same_tensor = later is not None and later["shape"] == record["shape"]
            for entries in later["changed"] if later is not None and is_same_tensor else ():
                _add_later(record, entries)
            _records.setdefault(layer, {})[key] = record


def _on_cpu(record: Record) -> Record:
    """Return a copy of ``record``. ``torch.load`` may have put its tensors on a GPU, as Trainer has it do."""
    changed: list[Any] = [{key: _to_cpu(value) for key, value in entries.items()} for entries in record["changed"]]
    return record | {"changed": changed, "copy": _to_cpu(record["copy"])}


def _to_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _add_later(record: Record, entries: Entries) -> None:
    kind, indices, values = entries["kind"], entries["indices"], entries["values"]
    (new,) = _is_new(record, kind, indices).nonzero(as_tuple=True)
    if is_whole(record) or not len(new):
        return
    if values is not None and kind != "whole":
        values = (values.flatten() if kind == "positions" else values).index_select(int(kind == "columns"), new)
    _append(record, {"kind": kind, "indices": indices[new], "values": values})


def _from_older_release(layer: nn.Module, history: Mapping[str, Any]) -> dict[str, Record]:
    """Read a history from before release 0.8.0, which has indices for the weights and a CRC for each buffer."""

    def unknown_base(shape: list[int], indices: Mapping[Any, Tensor]) -> Record:
        changed: list[Entries] = [{"kind": kind, "indices": each, "values": None} for kind, each in indices.items()]
        return {"shape": shape, "fingerprint": None, "changed": changed, "copy": None}

    whole = {"whole": torch.zeros(1, dtype=torch.long, device="cpu")}
    records = {}
    for key, old in history["weights"].items():
        indices = {kind: old[kind] for kind in ("rows", "columns", "positions") if len(old[kind])}
        records[key] = unknown_base(old["shape"], whole if old["whole"] else indices)
    for key, (shape, checksum) in history["buffers"].items():
        buffer = layer._buffers.get(key)
        if buffer is None or list(buffer.shape) != shape:
            continue
        if crc32(buffer) == checksum:
            records[key] = {"shape": shape, "fingerprint": fingerprint(buffer), "changed": [], "copy": None}
        else:
            records[key] = unknown_base(shape, whole)
    return records
