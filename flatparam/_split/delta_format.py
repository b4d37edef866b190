"""How a delta lies in a flat dict of tensors. This is a stored format, so its keys are fixed.

Each region of a parameter or buffer is one *part*, whose keys are ``"<name>/<part number>/<field>"``. Where parts
overlap, the lower number wins. The fields are:

- ``values``: the region's entries.
- ``shape``: the shape of the whole tensor.
- ``rows`` and ``columns``: the indices of a block. Each is left out if all are selected.
- ``positions``: in place of those two, the row-major positions of scattered entries.
- ``leaf``, if the part was training: the leaf's place in the selection, the split's ``dtype``, and the leaf's shape.

``"<name>/parameter"`` and ``"<name>/buffer"`` hold the fingerprint of the rest of a tensor: all of it, with zeros where
the parts are. ``"flatparam_delta"`` is the header, a vector of integers:

| Format | Release | The header has the format, the number of other tensors, and | Lacks |
|---|---|---|---|
| 1 | 0.2.0 | Nothing else. A user also sets this format to turn the checksums off | ``leaf``, fingerprints |
| 2 | 0.3.0 | The tensors' checksum, that of their dtypes, and samples of the base | ``leaf``, fingerprints |
| 3 | 0.8.0 | The floating-point tensors' checksum, that of their dtypes, and the other tensors' checksum | |
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import describe, did_you_mean
from .._selection.regions import ALL, Block, Region, axis_indices, is_all, region_of
from .._torch.memory import crc32
from .._torch.modules import unwrapped_path
from .._torch.trees import is_inexact
from .fingerprints import DTYPES, Fingerprint

_FORMAT = 3
_HEADER = "flatparam_delta"
_FIELDS = {"values", "shape", "rows", "columns", "positions", "leaf"}
_REST_KINDS = "parameter", "buffer"
_BLOCK_AXES = "rows", "columns"


class Leaf(NamedTuple):
    number: int  # among the leaves of the selection
    split_dtype: torch.dtype | None
    shape: torch.Size


class Part(NamedTuple):
    name: str
    shape: torch.Size  # of the whole tensor
    region: Region
    values: Tensor
    leaf: Leaf | None = None


class Rest(NamedTuple):
    """A tensor's entries outside its parts."""

    name: str
    is_buffer: bool
    fingerprint: Fingerprint


class Target(NamedTuple):
    """A tensor that parts are for."""

    shape: torch.Size
    dtype: torch.dtype


class Contents(NamedTuple):
    parts: list[Part]
    rests: list[Rest]
    samples: dict[str, Tensor]  # only in format 2


def encode_delta(parts: Iterable[Part], rests: Iterable[Rest]) -> dict[str, Tensor]:
    tensors = encode_parts(parts)
    tensors |= {f"{rest.name}/{_REST_KINDS[rest.is_buffer]}": _integers(rest.fingerprint) for rest in rests}
    return {_HEADER: _integers([_FORMAT, len(tensors), *_checksums(list(tensors.values()))])} | tensors


def encode_parts(parts: Iterable[Part]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    parts_so_far: Counter[str] = Counter()
    for name, shape, region, values, leaf in parts:
        fields = {"values": values.cpu(), "shape": _integers(shape), **_encode_region(region, shape)}
        if leaf is not None:
            dtype = DTYPES.index(leaf.split_dtype) if leaf.split_dtype in DTYPES else -1
            fields["leaf"] = _integers([leaf.number, dtype, *leaf.shape])
        for field, tensor in fields.items():
            tensors[f"{name}/{parts_so_far[name]}/{field}"] = tensor
        parts_so_far[name] += 1
    return tensors


def _integers(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long, device="cpu")


def _checksums(tensors: Sequence[Tensor]) -> list[int]:
    inexact = [tensor for tensor in tensors if is_inexact(tensor)]
    return [
        _checksum(inexact),
        _dtypes_checksum(inexact),
        _checksum([each for each in tensors if not is_inexact(each)]),
    ]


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


def decode_delta(delta: Mapping[str, Tensor], targets: Mapping[str, Target]) -> Contents:
    """Return what ``delta`` holds. Raise if it is damaged, or its parts do not fit the model's tensors, ``targets``."""
    header = _checked_header(delta)
    tensors = {key: tensor for key, tensor in delta.items() if key != _HEADER}
    rest_keys = {key for key in tensors if key.rpartition("/")[2] in _REST_KINDS}
    for key, tensor in tensors.items():
        _check_claimed_size(key, tensor)
    parts = decode_parts({key: tensor for key, tensor in tensors.items() if key not in rest_keys}, targets)
    rests = [_decode_rest(key, tensors[key]) for key in sorted(rest_keys)]
    if header[0] != 1:
        _check_checksums(header, list(tensors.values()))
    return Contents(parts, rests, _decode_samples(header[4:], targets) if header[0] == 2 else {})


def decode_parts(tensors: Mapping[str, Tensor], targets: Mapping[str, Target]) -> list[Part]:
    parts = []
    for (stored_name, _), fields in sorted(_group_by_part(tensors).items()):
        name = stored_name if stored_name in targets else unwrapped_path(stored_name)
        if name not in targets:
            raise ValueError(
                f"delta has values for {name!r}, which model.named_parameters() lacks.{did_you_mean(name, targets)}"
            )
        shape = targets[name].shape
        _check_part_fits(name, fields, targets[name])
        region, values = _decode_region(name, fields, shape), fields["values"].detach()
        leaf = _decode_leaf(name, fields["leaf"], values) if "leaf" in fields else None
        parts.append(Part(name, shape, region, values, leaf))
    return parts


def _decode_leaf(name: str, numbers: Tensor, values: Tensor) -> Leaf:
    if numbers.dtype == torch.long and numbers.dim() == 1 and len(numbers) >= 2:
        number, dtype, *shape = numbers.tolist()
        if -1 <= dtype < len(DTYPES) and min(shape, default=1) > 0 and torch.Size(shape).numel() == values.numel():
            return Leaf(number, None if dtype == -1 else DTYPES[dtype], torch.Size(shape))
    raise _damaged(name, "has a 'leaf' that does not fit its values")


def _decode_rest(key: str, numbers: Tensor) -> Rest:
    name, _, kind = key.rpartition("/")
    if numbers.dtype != torch.long or numbers.shape != (1 + len(DTYPES),) or not -1 <= numbers[0] < len(DTYPES):
        raise ValueError(f"delta is damaged: {key!r} is no fingerprint, but {describe(numbers)}. Save it again.")
    return Rest(unwrapped_path(name), kind == "buffer", numbers.tolist())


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
    saved_format, saved_count = header[:2].tolist()
    if saved_format not in range(1, _FORMAT + 1):
        raise ValueError(f"delta has format {saved_format}, and this release reads {_FORMAT}. Upgrade flatparam.")
    count = len(delta) - 1
    is_edited = saved_format == 1 and len(header) > 2
    if count != saved_count and not is_edited:
        raise ValueError(
            f"delta has {count} tensors, but was saved with {saved_count}. Load all of one file at a time."
        )
    return header.cpu()


def _check_claimed_size(key: str, tensor: Tensor) -> None:
    """With a stride of 0, a few bytes in a file from ``torch.save`` can claim to be a tensor of any size."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"delta has {describe(tensor)} under {key!r}, which fp.delta did not put there.")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
        raise ValueError(f"delta is damaged: {key!r} is {describe(tensor)}, but lacks that much data. Save it again.")


def _check_checksums(header: Tensor, tensors: list[Tensor]) -> None:
    """Values that have been converted, as by ``half()``, have another checksum, and that is no damage."""
    is_intact: bool | Tensor = False
    if header[0] == 2 and len(header) >= 4 and header.dtype == torch.long:
        is_intact = header[3] != _dtypes_checksum(tensors) or header[2] == _checksum([*tensors, header[4:]])
    elif len(header) == 5:
        (values, dtypes, others), saved = _checksums(tensors), header[2:].tolist()
        is_intact = others == saved[2] and (dtypes != saved[1] or values == saved[0])
    if not is_intact:
        raise ValueError(
            "delta is damaged: its tensors do not have the checksum that it was saved with. Copy or save it again. If "
            f"you have edited it on purpose, set delta[{_HEADER!r}][0] = 1, which is the format that has no checksum."
        )


def _group_by_part(delta: Mapping[str, Tensor]) -> dict[tuple[str, int], dict[str, Tensor]]:
    """Return the fields of each part, by name and part number."""
    parts: dict[tuple[str, int], dict[str, Tensor]] = {}
    for key, tensor in delta.items():
        *prefix, field = key.rsplit("/", 2)
        if len(prefix) != 2 or not prefix[1].isdecimal() or field not in _FIELDS:
            raise ValueError(f"delta has {describe(tensor)} under {key!r}, which fp.delta did not put there.")
        parts.setdefault((prefix[0], int(prefix[1])), {})[field] = tensor
    return parts


def _check_part_fits(name: str, fields: Mapping[str, Tensor], target: Target) -> None:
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
    if not torch.can_cast(values.dtype, target.dtype):
        raise ValueError(
            f"{name!r} is {target.dtype}, and cannot take {describe(values)}. Load the delta into the base that it was "
            "trained on."
        )
    if target.dtype.is_floating_point and not values.is_floating_point():
        raise _damaged(name, f"must have floating-point values, got {describe(values)}")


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


# Format 2 has no fingerprints, but a few frozen entries of each parameter. They are stored as integers: for each
# parameter, a checksum of its name and then the bits of its samples, with NaN for one that lies in a part.

_SAMPLES = 8  # of each parameter, in float32, so two to an integer
_GOLDEN_RATIO = 0.6180339887  # its multiples are spread evenly, whatever the shape
_TOLERANCE = 2**-7  # so that a base in bfloat16 counts as the same one


def _decode_samples(numbers: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
    rows = [row for row in numbers.split(1 + _SAMPLES // 2) if len(row) > _SAMPLES // 2]
    by_checksum = {int(row[0]): row[1:].view(torch.float32) for row in rows}
    return {name: by_checksum[checksum] for name in names if (checksum := zlib.crc32(name.encode())) in by_checksum}


def matches_samples(values: Tensor, samples: Tensor) -> bool:
    fractions = torch.arange(1, _SAMPLES + 1, dtype=torch.float64, device="cpu") * _GOLDEN_RATIO % 1
    found = values.reshape(-1)[(fractions * values.numel()).long().to(values.device)].float().cpu()
    return bool((torch.isclose(found, samples, rtol=_TOLERANCE, atol=1e-7) | samples.isnan()).all())
