"""Save the trained entries alone, and put them into another copy of the model."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.regions import ALL, Block, Region, is_all, listed, region_of
from .._messages import describe, did_you_mean
from .._model.flat_module import FlatModule, state_of
from .._slices.split_parameter import SplitParameter, split_of
from .._torch.modules import join, parameter_slots
from .split import splits_in, weights_of

FORMAT = 1
_HEADER = "flatparam_delta"
_FIELDS = {"values", "shape", "rows", "columns", "positions"}


def delta(model: nn.Module) -> dict[str, Tensor]:
    """The selection of a split ``model`` and its current values, as CPU tensors of about the selection's size.

    Save it with safetensors or ``torch.save``. The values are the weights themselves, and not differences.

    >>> model = nn.Linear(4, 6)
    >>> leaves = fp.split(model, fp.select("weight")[:2])
    >>> fp.delta(model)["weight/0/values"].shape
    torch.Size([2, 4])
    """
    _check_model(model)
    entries: dict[str, Tensor] = {}
    counts: dict[str, int] = {}
    for name, shape, region, leaf in _selection(model):
        number = counts[name] = counts.get(name, -1) + 1
        values = leaf.detach().reshape(region.shape).to("cpu", memory_format=torch.contiguous_format, copy=True)
        fields = {"values": values, "shape": torch.tensor(shape, dtype=torch.long, device="cpu")}
        entries |= {f"{name}/{number}/{key}": value for key, value in (fields | _indices(region, shape)).items()}
    if not entries:
        raise ValueError("model is not split, so it has no delta. Call fp.delta before fp.merge.")
    return {_HEADER: torch.tensor([FORMAT, len(entries)], device="cpu")} | entries


def _selection(model: nn.Module) -> Iterator[tuple[str, torch.Size, Region, Tensor]]:
    if isinstance(model, FlatModule):
        net, model = model, model.module
        if (split := state_of(net).storage.split) is not None:
            for name, keys in split.keys.items():
                yield from ((name, net.layout.shapes[name], split.regions[key], split.parameters[key]) for key in keys)
            return
    for path, record in splits_in(model):
        whole = set(record.whole)
        for name, weight in weights_of(record.module).items():
            if name in whole or weight.requires_grad:  # such as a head that was added after the split
                yield join(path, name), weight.shape, Block(ALL, ALL, weight.shape), weight
        for slices in record.slices:
            slices.merge(parameter_slots(slices.layer())[slices.key])
            for region, leaf in zip(slices.regions, slices.leaves, strict=True):
                yield join(path, slices.name), slices.shape, region, leaf


def _indices(region: Region, shape: torch.Size) -> dict[str, Tensor]:
    if isinstance(region, Block):
        template = torch.empty((), device="cpu").expand(shape)
        axes = {"rows": region.rows, "columns": region.columns}.items()
        return {key: _packed(listed(axis, template, dim)) for dim, (key, axis) in enumerate(axes) if not is_all(axis)}
    return {"positions": _packed(region.positions(shape))}


def _packed(indices: Tensor) -> Tensor:
    """Each index as the step from the one before, which as a rule fits in one or two bytes."""
    steps = indices.diff(prepend=indices.new_zeros(1))
    kinds = torch.int8, torch.int16, torch.int32, torch.int64
    return steps.to(next(kind for kind in kinds if int(steps.abs().max()) <= torch.iinfo(kind).max))


def load_delta(model: nn.Module, delta: Mapping[str, Tensor]) -> None:
    """Write the values in ``delta`` into ``model``, which may be split, flat or neither.

    All of ``delta`` is checked before anything is written.

    >>> tuned, base = nn.Linear(4, 6), nn.Linear(4, 6)
    >>> leaves = fp.split(tuned, fp.select("weight")[:2])
    >>> fp.load_delta(base, fp.delta(tuned))
    >>> (base.weight == tuned.weight).all(1).tolist()
    [True, True, False, False, False, False]
    """
    _check_model(model)
    module = model.module if isinstance(model, FlatModule) else model
    weights = dict(module.named_parameters(remove_duplicate=False))
    writes = []
    for (name, _), fields in _parts(delta).items():
        if name not in weights:
            raise ValueError(
                f"delta has values for {name!r}, which model.named_parameters() lacks.{did_you_mean(name, weights)}"
            )
        weight = weights[name]
        writes.append((weight, _region(name, weight, fields).to(weight.device), fields["values"].to(weight.device)))
    with torch.no_grad():
        for weight, region, values in writes:
            if type(weight) is SplitParameter:
                split_of(weight).write(weight, region, values)
            else:
                region.write(weight, values.to(weight.dtype))


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module instance, got {describe(model)}.")


def _parts(delta: Any) -> dict[tuple[str, str], dict[str, Tensor]]:
    if not isinstance(delta, Mapping):
        raise TypeError(
            f"delta must be a dict from fp.delta, got {describe(delta)}. Open a file with "
            "safetensors.torch.load_file or torch.load."
        )
    if not isinstance(header := delta.get(_HEADER), Tensor) or header.dim() != 1 or len(header) < 2:
        raise ValueError(
            f"delta has the keys {list(delta)[:3]} and no {_HEADER!r}, so fp.delta did not make it. Load a whole "
            "checkpoint with model.load_state_dict."
        )
    if header[0] != FORMAT:
        raise ValueError(f"delta has format {int(header[0])}, and this release reads {FORMAT}. Upgrade flatparam.")
    if len(delta) - 1 != header[1]:
        raise ValueError(
            f"delta has {len(delta) - 1} tensors, but was saved with {int(header[1])}. Load all of one file at a time."
        )
    parts: dict[tuple[str, str], dict[str, Tensor]] = {}
    for key, tensor in delta.items():
        if key != _HEADER:
            *part, field = key.rsplit("/", 2)
            if len(part) != 2 or field not in _FIELDS or not isinstance(tensor, Tensor):
                raise ValueError(f"delta has {describe(tensor)} under {key!r}, which fp.delta did not put there.")
            parts.setdefault((part[0], part[1]), {})[field] = tensor
    return parts


def _region(name: str, weight: Tensor, fields: Mapping[str, Tensor]) -> Region:
    damaged = f"delta is damaged: its part for {name!r}"
    if missing := {"values", "shape"} - fields.keys():
        raise ValueError(f"{damaged} has no {missing.pop()!r}. Save it again.")
    shape, values = weight.shape, fields["values"]
    if fields["shape"].tolist() != list(shape):
        raise ValueError(
            f"delta is for a {name!r} of shape {fields['shape'].tolist()}, but the model's has {list(shape)}. Load it "
            "into the architecture that it was trained on."
        )
    if weight.is_meta or not torch.can_cast(values.dtype, weight.dtype):
        raise ValueError(
            f"{name!r} is {weight.dtype} on {weight.device}, and cannot take {describe(values)}. Load the base "
            "model's own weights first, unquantised."
        )

    def indices(key: str, limit: int) -> Any:
        if key not in fields:
            return ALL
        steps = fields[key].cpu()
        found = steps.cumsum(0) if steps.dim() == 1 and not steps.is_floating_point() else torch.empty(0)
        if not len(found) or found.min() < 0 or found.max() >= limit or len(found.unique()) < len(found):
            raise ValueError(f"{damaged} must have distinct integer {key} from 0 to {limit - 1}. Save it again.")
        return found

    region: Region
    if "positions" in fields:
        region = region_of(positions := indices("positions", shape.numel()), shape)
        expected = positions.shape
    else:
        axes = indices("rows", (*shape, 0)[0]), indices("columns", (*shape, 0, 0)[1])
        sizes = [size if is_all(axis) else len(axis) for axis, size in zip(axes, shape, strict=False)]
        region = Block(*axes, expected := torch.Size([*sizes, *shape[2:]]))
    if values.shape != expected or expected != region.shape:
        raise ValueError(
            f"{damaged} must have values of shape {tuple(expected)}, got {describe(values)}. Save it again."
        )
    return region
