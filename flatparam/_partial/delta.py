"""Save only the trained entries of a model, and load them into another copy of it.

A delta is a flat dict of tensors. ``"flatparam_delta"`` holds the format and the number of other tensors. Each trained
region of a parameter is one part, whose keys are ``"<parameter name>/<part number>/<field>"``. The fields are:

- ``values``: the region's entries.
- ``shape``: the shape of the whole parameter.
- ``rows`` and ``columns``: the indices of a block. Each is left out if all are selected.
- ``positions``: in place of those two, the row-major positions of scattered entries.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._layers.regions import ALL, Block, Region, as_indices, is_all, region_of
from .._messages import describe, did_you_mean
from .._model.flat_module import FlatModule, state_of
from .._slices.split_parameter import SplitParameter, split_of
from .._torch.modules import join, parameter_slots
from .split import check_is_module, selectable_weights, splits_in

FORMAT = 1
_HEADER = "flatparam_delta"
_FIELDS = {"values", "shape", "rows", "columns", "positions"}
_BLOCK_AXES = "rows", "columns"


class _TrainedRegion(NamedTuple):
    name: str
    shape: torch.Size  # of the whole parameter
    region: Region
    leaf: Tensor


def delta(model: nn.Module) -> dict[str, Tensor]:
    """Return the selection of a split ``model`` and its current values as CPU tensors.

    The result is about as large as the selection. Save it with safetensors or ``torch.save``. The values are the
    weights themselves, and not differences.

    >>> model = nn.Linear(4, 6)
    >>> leaves = fp.split(model, fp.select("weight")[:2])
    >>> fp.delta(model)["weight/0/values"].shape
    torch.Size([2, 4])
    """
    check_is_module(model)
    tensors: dict[str, Tensor] = {}
    parts_so_far: Counter[str] = Counter()
    for name, shape, region, leaf in _trained_regions(model):
        fields = {
            "values": leaf.detach().reshape(region.shape).to("cpu", memory_format=torch.contiguous_format, copy=True),
            "shape": torch.tensor(shape, dtype=torch.long, device="cpu"),
            **_encode_region(region, shape),
        }
        for field, tensor in fields.items():
            tensors[f"{name}/{parts_so_far[name]}/{field}"] = tensor
        parts_so_far[name] += 1
    if not tensors:
        raise ValueError("model is not split, so it has no delta. Call fp.delta before fp.merge.")
    return {_HEADER: torch.tensor([FORMAT, len(tensors)], device="cpu")} | tensors


def _trained_regions(model: nn.Module) -> Iterator[_TrainedRegion]:
    if not isinstance(model, FlatModule):
        yield from _regions_of_module_splits(model)
        return
    module = model.module
    split = state_of(model).storage.split
    if split is None:  # it may have been split before it was flattened
        yield from _regions_of_module_splits(module)
        return
    for name, keys in split.keys.items():
        for key in keys:
            yield _TrainedRegion(name, model.layout.shapes[name], split.regions[key], split.parameters[key])


def _regions_of_module_splits(model: nn.Module) -> Iterator[_TrainedRegion]:
    for path, module_split in splits_in(model):
        whole = set(module_split.whole)
        for name, weight in selectable_weights(module_split.module).items():
            if name in whole or weight.requires_grad:  # the second covers a head that was added after the split
                yield _TrainedRegion(join(path, name), weight.shape, Block(ALL, ALL, weight.shape), weight)
        for split in module_split.parameter_splits:
            split.reconcile(parameter_slots(split.layer())[split.key])
            for region, leaf in zip(split.regions, split.leaves, strict=True):
                yield _TrainedRegion(join(path, split.name), split.shape, region, leaf)


def _encode_region(region: Region, shape: torch.Size) -> dict[str, Tensor]:
    """Return the fields that locate ``region`` in a parameter of this ``shape``."""
    if not isinstance(region, Block):
        return {"positions": _encode_indices(region.positions(shape))}
    template = torch.empty((), device="cpu").expand(shape)  # only its shape and device are read
    fields = {}
    for dim, axis in enumerate((region.rows, region.columns)):
        if not is_all(axis):
            fields[_BLOCK_AXES[dim]] = _encode_indices(as_indices(axis, template, dim))
    return fields


def _encode_indices(indices: Tensor) -> Tensor:
    """Return each index's difference from the one before, in the narrowest dtype: usually one or two bytes."""
    differences = indices.diff(prepend=indices.new_zeros(1))
    largest = int(differences.abs().max())
    dtypes = torch.int8, torch.int16, torch.int32, torch.int64
    return differences.to(next(dtype for dtype in dtypes if largest <= torch.iinfo(dtype).max))


def load_delta(model: nn.Module, delta: Mapping[str, Tensor]) -> None:
    """Write the values in ``delta`` into ``model``, which may be split, flat or neither.

    All of ``delta`` is checked before anything is written.

    >>> tuned, base = nn.Linear(4, 6), nn.Linear(4, 6)
    >>> leaves = fp.split(tuned, fp.select("weight")[:2])
    >>> fp.load_delta(base, fp.delta(tuned))
    >>> (base.weight == tuned.weight).all(1).tolist()
    [True, True, False, False, False, False]
    """
    check_is_module(model)
    module = model.module if isinstance(model, FlatModule) else model
    weights = dict(module.named_parameters(remove_duplicate=False))
    _check_header(delta)
    writes = []
    for (name, _), fields in _group_by_part(delta).items():
        if name not in weights:
            raise ValueError(
                f"delta has values for {name!r}, which model.named_parameters() lacks.{did_you_mean(name, weights)}"
            )
        weight = weights[name]
        _check_part_fits(name, fields, weight)
        region = _decode_region(name, fields, weight.shape)
        writes.append((weight, region.to(weight.device), fields["values"].to(weight.device)))
    with torch.no_grad():
        for weight, region, values in writes:
            if type(weight) is SplitParameter:
                split_of(weight).write(weight, region, values)
            else:
                region.write(weight, values.to(weight.dtype))


def _check_header(delta: object) -> None:
    if not isinstance(delta, Mapping):
        raise TypeError(
            f"delta must be a dict from fp.delta, got {describe(delta)}. Open a file with "
            "safetensors.torch.load_file or torch.load."
        )
    header = delta.get(_HEADER)
    if not isinstance(header, Tensor) or header.dim() != 1 or len(header) < 2:
        raise ValueError(
            f"delta has the keys {list(delta)[:3]} and no {_HEADER!r}, so fp.delta did not make it. Load a whole "
            "checkpoint with model.load_state_dict."
        )
    saved_format, saved_count = header[:2]
    if saved_format != FORMAT:
        raise ValueError(f"delta has format {int(saved_format)}, and this release reads {FORMAT}. Upgrade flatparam.")
    count = len(delta) - 1
    if count != saved_count:
        raise ValueError(
            f"delta has {count} tensors, but was saved with {int(saved_count)}. Load all of one file at a time."
        )


def _group_by_part(delta: Mapping[str, Tensor]) -> dict[tuple[str, str], dict[str, Tensor]]:
    """Return the fields of each part, by parameter name and part number."""
    parts: dict[tuple[str, str], dict[str, Tensor]] = {}
    for key, tensor in delta.items():
        if key == _HEADER:
            continue
        *prefix, field = key.rsplit("/", 2)
        if len(prefix) != 2 or field not in _FIELDS or not isinstance(tensor, Tensor):
            raise ValueError(f"delta has {describe(tensor)} under {key!r}, which fp.delta did not put there.")
        name, number = prefix
        parts.setdefault((name, number), {})[field] = tensor
    return parts


def _check_part_fits(name: str, fields: Mapping[str, Tensor], weight: Tensor) -> None:
    for field in ("values", "shape"):
        if field not in fields:
            raise _damaged(name, f"has no {field!r}")
    saved_shape = fields["shape"].tolist()
    if saved_shape != list(weight.shape):
        raise ValueError(
            f"delta is for a {name!r} of shape {saved_shape}, but the model's has {list(weight.shape)}. Load it "
            "into the architecture that it was trained on."
        )
    values = fields["values"]
    if weight.is_meta or not torch.can_cast(values.dtype, weight.dtype):
        raise ValueError(
            f"{name!r} is {weight.dtype} on {weight.device}, and cannot take {describe(values)}. Load the base "
            "model's own weights first, unquantised."
        )


def _decode_region(name: str, fields: Mapping[str, Tensor], shape: torch.Size) -> Region:
    """Return the region that ``fields`` locate in a parameter of this ``shape``. Raise if the values do not fill it."""
    if "positions" in fields:
        positions = _decode_indices(name, "positions", fields["positions"], limit=shape.numel())
        region = region_of(positions, shape)
        expected = positions.shape
    else:
        region = _decode_block(name, fields, shape)
        expected = region.shape
    values = fields["values"]
    if values.shape != expected or region.shape != expected:
        raise _damaged(name, f"must have values of shape {tuple(expected)}, got {describe(values)}")
    return region


def _decode_block(name: str, fields: Mapping[str, Tensor], shape: torch.Size) -> Block:
    axes: list[slice | Tensor] = [ALL, ALL]
    block_shape = list(shape)
    for dim, field in enumerate(_BLOCK_AXES):
        if field in fields:
            indices = _decode_indices(name, field, fields[field], limit=shape[dim] if dim < len(shape) else 0)
            axes[dim] = indices
            block_shape[dim] = len(indices)
    rows, columns = axes
    return Block(rows, columns, torch.Size(block_shape))


def _decode_indices(name: str, field: str, differences: Tensor, limit: int) -> Tensor:
    """Invert ``_encode_indices``. Raise unless the indices are distinct and in ``range(limit)``."""
    if differences.dim() == 1 and len(differences) and not differences.is_floating_point():
        indices = differences.cpu().cumsum(0)
        if indices.min() >= 0 and indices.max() < limit and len(indices.unique()) == len(indices):
            return indices
    raise _damaged(name, f"must have distinct integer {field} from 0 to {limit - 1}")


def _damaged(name: str, problem: str) -> ValueError:
    return ValueError(f"delta is damaged: its part for {name!r} {problem}. Save it again.")
