"""Save only what training has changed in a model, and load it into another copy of the base."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from .._errors import warn
from .._selection.regions import Region, whole_region
from .._torch.distributed import reshard
from .._torch.modules import join, place_of
from .._torch.wrapper import ModuleWrapper
from . import history
from .delta_format import Contents, Part, decode_delta, encode_delta, first_difference, sample_base
from .layer_hooks import sliced_weights_in
from .model_split import splits_in
from .sliced_weight import SlicedWeight
from .split import check_is_module, parameters_without_leaves
from .weight_values import read_regions, write_regions

# By the name of a parameter or a buffer.
_Regions = dict[str, list[Region]]


def delta(model: nn.Module) -> dict[str, Tensor]:
    """Return all that training has changed in a split ``model``, as CPU tensors.

    That is the present selection, those of earlier splits, and the buffers that have changed. The values are the
    weights themselves, and not differences. Save the result with safetensors or ``torch.save``. Under FSDP2, call it
    on every rank. A buffer that was None at the first split, or had another shape, is left out.

    >>> model = nn.Linear(4, 6)
    >>> leaves = fp.split(model, fp.select("weight")[:2])
    >>> fp.delta(model)["weight/0/values"].shape
    torch.Size([2, 4])
    """
    module = _unwrapped(model)
    present = _present_regions(module)
    if not present:
        raise ValueError("model is not split, so it has no delta. Call fp.delta before fp.merge.")
    regions = {}
    for name, weight in parameters_without_leaves(module).items():
        now = present.get(name, [])
        if not nn.parameter.is_lazy(weight):
            regions[name] = [*now, *history.earlier_regions(*place_of(module, name), weight.shape, now)]
    for path, layer in module.named_modules():
        regions.update(
            {join(path, key): [whole_region(buffer.shape)] for key, buffer in history.changed_buffers(layer)}
        )
    return _read_delta(module, {name: each for name, each in regions.items() if each})


def load_delta(model: nn.Module, delta: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Write the values in ``delta`` into ``model``, which may be split, flat, sharded or none of these.

    All of ``delta`` is checked before anything is written. It warns if the rest of ``model`` is not the base that
    ``delta`` was trained on.

    Returns:
        The delta that undoes this one.

    >>> import copy
    >>> base = nn.Linear(4, 6)
    >>> tuned = copy.deepcopy(base)
    >>> (leaf,) = fp.split(tuned, fp.select("weight")[:2])
    >>> leaf.data += 1
    >>> undo = fp.load_delta(base, fp.delta(tuned))
    >>> torch.equal(base.weight, tuned.weight)
    True
    >>> redo = fp.load_delta(base, undo)
    >>> (base.weight == tuned.weight).all(1).tolist()
    [False, False, True, True, True, True]
    """
    module = _unwrapped(model)
    targets = _tensors_of(module)
    contents = decode_delta(delta, targets)
    if name := first_difference(contents.base_samples, parameters_without_leaves(module)):
        warn(
            f"delta was trained on another base: the model's {name!r} differs where delta has no values. Load it into "
            "the model that training started from, or first undo the delta that is loaded."
        )
    parts: dict[str, list[Part]] = {}
    for part in contents.parts:
        parts.setdefault(part.name, []).append(part)
    regions = {name: [part.region for part in group] for name, group in parts.items()}
    undo = _read_delta(module, regions)

    splits = _splits_by_weight(module)
    history.watch_buffers(module)
    for name, group in parts.items():
        target = targets[name]
        # Backwards, because a part with a lower number wins.
        write_regions(target, splits.get(id(target)), regions[name][::-1], [part.values for part in group[::-1]])
        if isinstance(target, nn.Parameter):
            history.remember(*place_of(module, name), target.shape, regions[name])
    return undo


def _unwrapped(model: nn.Module) -> nn.Module:
    check_is_module(model)
    reshard(model)
    return model.module if isinstance(model, ModuleWrapper) else model


def _present_regions(module: nn.Module) -> _Regions:
    """Return what trains now."""
    regions = {name: list(each.regions) for name, each in sliced_weights_in(module)}
    module_splits = splits_in(module)
    whole = [each.module.get_parameter(name) for each in module_splits for name in each.whole]
    # A head that was added after the split trains too. The module that was split may have been dropped.
    split_modules = [each.module for each in module_splits] or ([module] if regions else [])
    whole_ids = {*map(id, whole), *(id(p) for each in split_modules for p in each.parameters() if p.requires_grad)}
    weights = parameters_without_leaves(module)
    return regions | {name: [whole_region(weight.shape)] for name, weight in weights.items() if id(weight) in whole_ids}


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(remove_duplicate=False)) | dict(module.named_parameters(remove_duplicate=False))


def _splits_by_weight(module: nn.Module) -> dict[int, SlicedWeight]:
    return {id(module.get_parameter(name)): split for name, split in sliced_weights_in(module)}


def _read_delta(module: nn.Module, regions: Mapping[str, Sequence[Region]]) -> dict[str, Tensor]:
    samples = sample_base(parameters_without_leaves(module), regions)
    return encode_delta(Contents(list(_read_parts(module, regions)), samples))


def _read_parts(module: nn.Module, regions: Mapping[str, Sequence[Region]]) -> Iterator[Part]:
    tensors = _tensors_of(module)
    splits = _splits_by_weight(module)
    for name, group in regions.items():
        tensor = tensors[name]
        for region, values in zip(group, read_regions(tensor, splits.get(id(tensor)), group), strict=True):
            yield Part(name, tensor.shape, region, values.cpu())
