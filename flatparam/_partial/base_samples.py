"""A few frozen entries of each parameter, by which a delta can tell whether it is being loaded into its own base.

They are stored as a vector of integers: for each parameter, a checksum of its name and then the bits of its samples.
"""

import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._layers.regions import Region, region_contains
from .._torch import dtensors
from .selectable import is_quantised

_SAMPLES = 8  # of each parameter, in float32, so two to an integer
_ROW_LENGTH = 1 + _SAMPLES // 2
_GOLDEN_RATIO = 0.6180339887  # its multiples are spread evenly, whatever the shape
_TOLERANCE = 2**-7  # so that a base in bfloat16 counts as the same one


def sample(weights: Mapping[str, Tensor], changed: Mapping[str, Sequence[Region]]) -> Tensor:
    """Return samples of ``weights``, with NaN for those that lie in the ``changed`` regions."""
    rows = [torch.empty(0, dtype=torch.long, device="cpu")]
    for name, weight in weights.items():
        if not _can_sample(weight):
            continue
        is_changed = torch.zeros(_SAMPLES, dtype=torch.bool, device="cpu")
        for region in changed.get(name, ()):
            is_changed |= region_contains(region, _positions(weight), weight.shape)
        if not is_changed.all():
            values = _read(weight).masked_fill(is_changed, torch.nan)
            rows += [torch.tensor([_name_checksum(name)], device="cpu"), values.view(torch.long)]
    return torch.cat(rows)


def first_difference(samples: Tensor, weights: Mapping[str, Tensor]) -> str | None:
    """Return the name of one of ``weights`` that is not as it was sampled. Only those with the same names count."""
    rows = [row for row in samples.split(_ROW_LENGTH) if len(row) == _ROW_LENGTH]
    expected_by_name = {int(row[0]): row[1:].view(torch.float32) for row in rows}
    for name, weight in weights.items():
        expected = expected_by_name.get(_name_checksum(name))
        if expected is not None and _can_sample(weight):
            is_close = torch.isclose(_read(weight), expected, rtol=_TOLERANCE, atol=1e-7)
            if not (is_close | expected.isnan()).all():
                return name
    return None


def _can_sample(weight: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(weight) or weight.is_meta or weight.layout != torch.strided or is_quantised(weight):
        return False
    is_wrapper = hasattr(weight, "__tensor_flatten__") and not dtensors.is_dtensor(weight)  # it may not be indexable
    return not is_wrapper and weight.is_floating_point() and weight.dtype.itemsize > 1 and weight.numel() > 0


def _positions(weight: Tensor) -> Tensor:
    fractions = torch.arange(1, _SAMPLES + 1, dtype=torch.float64, device="cpu") * _GOLDEN_RATIO % 1
    return (fractions * weight.numel()).long()


def _read(weight: Tensor) -> Tensor:
    whole = dtensors.unsharded(weight)
    return whole.reshape(-1)[_positions(weight).to(whole.device)].float().cpu()


def _name_checksum(name: str) -> int:
    return zlib.crc32(name.encode())
