"""How a delta lies in a flat dict of tensors. This is a stored format, so its keys are fixed.

Each region of a parameter or buffer is one *part*, whose keys are ``"<name>/<part number>/<field>"``. Where parts
overlap, the lower number wins. The fields are:

- ``values``: the region's entries.
- ``shape``: the shape of the whole tensor.
- ``rows`` and ``columns``: the indices of a block. Each is left out if all are selected.
- ``positions``: in place of those two, the row-major positions of scattered entries.

``"flatparam_delta"`` is the header, a vector of integers: the format, the number of other tensors, their checksum, a
checksum of their dtypes, and then the samples of the base model. Format 1 has only the first two.
"""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import describe, did_you_mean
from .._selection.regions import ALL, Block, Region, axis_indices, is_all, region_contains, region_of
from .._torch.distributed import is_dtensor, unsharded
from .._torch.memory import crc32
from .split import is_quantised

_FORMAT = 2
_HEADER = "flatparam_delta"
_FIELDS = {"values", "shape", "rows", "columns", "positions"}
_SAMPLES_START = 4  # in the header
_BLOCK_AXES = "rows", "columns"


class Part(NamedTuple):
    name: str
    shape: torch.Size  # of the whole tensor
    region: Region
    values: Tensor


class Contents(NamedTuple):
    parts: list[Part]
    base_samples: Tensor  # empty in format 1


def encode_delta(contents: Contents) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    parts_so_far: Counter[str] = Counter()
    for name, shape, region, values in contents.parts:
        fields = {
            "values": values.cpu(),
            "shape": torch.tensor(shape, dtype=torch.long, device="cpu"),
            **_encode_region(region, shape),
        }
        for field, tensor in fields.items():
            tensors[f"{name}/{parts_so_far[name]}/{field}"] = tensor
        parts_so_far[name] += 1
    checksum = _checksum([*tensors.values(), contents.base_samples])
    numbers = [_FORMAT, len(tensors), checksum, _dtypes_checksum(list(tensors.values()))]
    return {_HEADER: torch.cat([torch.tensor(numbers, device="cpu"), contents.base_samples])} | tensors


def _checksum(tensors: Sequence[Tensor]) -> int:
    return sum(map(crc32, tensors))  # it leaves out the names and the order, which users and file formats change


def _dtypes_checksum(tensors: Sequence[Tensor]) -> int:
    return zlib.crc32(" ".join(sorted(str(tensor.dtype) for tensor in tensors)).encode())


def _encode_region(region: Region, shape: torch.Size) -> dict[str, Tensor]:
    """Return the fields that locate ``region`` in a tensor of this ``shape``."""
    if not isinstance(region, Block):
        return {"positions": _encode_indices(region.positions(shape))}
    axes = enumerate((region.rows, region.columns))
    return {_BLOCK_AXES[dim]: _encode_indices(axis_indices(axis, shape[dim])) for dim, axis in axes if not is_all(axis)}


def _encode_indices(indices: Tensor) -> Tensor:
    """Return each index's difference from the one before, in the narrowest dtype: usually one or two bytes."""
    differences = indices.diff(prepend=indices.new_zeros(1))
    largest = int(differences.abs().max())
    dtypes = torch.int8, torch.int16, torch.int32, torch.int64
    return differences.to(next(dtype for dtype in dtypes if largest <= torch.iinfo(dtype).max))


def decode_delta(delta: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> Contents:
    """Return what ``delta`` holds. Raise if it is damaged, or does not fit the model's tensors, ``targets``."""
    header = _checked_header(delta)
    parts = []
    for (name, _), fields in sorted(_group_by_part(delta).items()):
        if name not in targets:
            raise ValueError(
                f"delta has values for {name!r}, which model.named_parameters() lacks.{did_you_mean(name, targets)}"
            )
        shape = targets[name].shape
        _check_part_fits(name, fields, targets[name])
        parts.append(Part(name, shape, _decode_region(name, fields, shape), fields["values"].detach()))
    if header[0] == 1:
        return Contents(parts, header[:0])
    _check_checksum(header, [tensor for key, tensor in delta.items() if key != _HEADER])
    return Contents(parts, header[_SAMPLES_START:])


def _checked_header(delta: object) -> Tensor:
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
    _check_claimed_size(_HEADER, header)
    saved_format, saved_count = header[:2]
    if saved_format not in (1, _FORMAT):
        raise ValueError(f"delta has format {int(saved_format)}, and this release reads {_FORMAT}. Upgrade flatparam.")
    count = len(delta) - 1
    if count != saved_count:
        raise ValueError(
            f"delta has {count} tensors, but was saved with {int(saved_count)}. Load all of one file at a time."
        )
    return header.cpu()


def _check_claimed_size(key: str, tensor: Tensor) -> None:
    """With a stride of 0, a few bytes in a file from ``torch.save`` can claim to be a tensor of any size."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
        raise ValueError(f"delta is damaged: {key!r} is {describe(tensor)}, but lacks that much data. Save it again.")


def _check_checksum(header: Tensor, tensors: list[Tensor]) -> None:
    if len(header) >= _SAMPLES_START and header.dtype == torch.long:
        _, _, checksum, dtypes_checksum = header[:_SAMPLES_START].tolist()
        was_converted = dtypes_checksum != _dtypes_checksum(tensors)  # as by .half(), which is no damage
        if was_converted or checksum == _checksum([*tensors, header[_SAMPLES_START:]]):
            return
    raise ValueError(
        "delta is damaged: its tensors do not have the checksum that it was saved with. Copy or save it again. If you "
        f"have edited it on purpose, set delta[{_HEADER!r}][0] = 1, which is the format that has no checksum."
    )


def _group_by_part(delta: Mapping[str, Tensor]) -> dict[tuple[str, int], dict[str, Tensor]]:
    """Return the fields of each part, by name and part number."""
    parts: dict[tuple[str, int], dict[str, Tensor]] = {}
    for key, tensor in delta.items():
        if key == _HEADER:
            continue
        *prefix, field = key.rsplit("/", 2)
        if len(prefix) != 2 or not prefix[1].isdecimal() or field not in _FIELDS or not isinstance(tensor, Tensor):
            raise ValueError(f"delta has {describe(tensor)} under {key!r}, which fp.delta did not put there.")
        _check_claimed_size(key, tensor)
        parts.setdefault((prefix[0], int(prefix[1])), {})[field] = tensor
    return parts


def _check_part_fits(name: str, fields: Mapping[str, Tensor], target: Tensor) -> None:
    for field in ("values", "shape"):
        if field not in fields:
            raise _damaged(name, f"has no {field!r}")
    if fields["shape"].dim() != 1:
        raise _damaged(name, "must have a 'shape' of one dimension")
    saved_shape = fields["shape"].tolist()
    if saved_shape != list(target.shape):
        raise ValueError(
            f"delta is for a {name!r} of shape {saved_shape}, but the model's has {list(target.shape)}. Load it "
            "into the architecture that it was trained on."
        )
    values = fields["values"]
    if target.is_meta or not torch.can_cast(values.dtype, target.dtype):
        raise ValueError(
            f"{name!r} is {target.dtype} on {target.device}, and cannot take {describe(values)}. Load the base "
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


# Samples: a few frozen entries of each parameter, by which a delta can tell whether it is being loaded into its base.
# They are stored as integers: for each parameter, a checksum of its name and then the bits of its samples.


_SAMPLES = 8  # of each parameter, in float32, so two to an integer
_ROW_LENGTH = 1 + _SAMPLES // 2
_GOLDEN_RATIO = 0.6180339887  # its multiples are spread evenly, whatever the shape
_TOLERANCE = 2**-7  # so that a base in bfloat16 counts as the same one


def sample_base(weights: Mapping[str, Tensor], changed: Mapping[str, Sequence[Region]]) -> Tensor:
    """Return samples of ``weights``, with NaN for those that lie in the ``changed`` regions."""
    rows = [torch.empty(0, dtype=torch.long, device="cpu")]
    for name, weight in weights.items():
        if not _can_sample(weight):
            continue
        is_changed = torch.zeros(_SAMPLES, dtype=torch.bool, device="cpu")
        for region in changed.get(name, ()):
            is_changed |= region_contains(region, _sample_positions(weight), weight.shape)
        if not is_changed.all():
            values = _read_samples(weight).masked_fill(is_changed, torch.nan)
            rows += [torch.tensor([_name_checksum(name)], device="cpu"), values.view(torch.long)]
    return torch.cat(rows)


def first_difference(samples: Tensor, weights: Mapping[str, Tensor]) -> str | None:
    """Return the name of one of ``weights`` that is not as it was sampled. Only those with the same names count."""
    rows = [row for row in samples.split(_ROW_LENGTH) if len(row) == _ROW_LENGTH]
    expected_by_name = {int(row[0]): row[1:].view(torch.float32) for row in rows}
    for name, weight in weights.items():
        expected = expected_by_name.get(_name_checksum(name))
        if expected is not None and _can_sample(weight):
            is_close = torch.isclose(_read_samples(weight), expected, rtol=_TOLERANCE, atol=1e-7)
            if not (is_close | expected.isnan()).all():
                return name
    return None


def _can_sample(weight: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(weight) or weight.is_meta or weight.layout != torch.strided or is_quantised(weight):
        return False
    is_wrapper = hasattr(weight, "__tensor_flatten__") and not is_dtensor(weight)  # it may not be indexable
    return not is_wrapper and weight.is_floating_point() and weight.dtype.itemsize > 1 and weight.numel() > 0


def _sample_positions(weight: Tensor) -> Tensor:
    fractions = torch.arange(1, _SAMPLES + 1, dtype=torch.float64, device="cpu") * _GOLDEN_RATIO % 1
    return (fractions * weight.numel()).long()


def _read_samples(weight: Tensor) -> Tensor:
    whole = unsharded(weight)
    return whole.reshape(-1)[_sample_positions(weight).to(whole.device)].float().cpu()


def _name_checksum(name: str) -> int:
    return zlib.crc32(name.encode())
