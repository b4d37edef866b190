"""Save only what training has changed in a model, and load it into another copy of the base."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from .._errors import did_you_mean, warn
from .._selection.regions import Region, is_whole_region, whole_region
from .._selection.selectors import Selector, select
from .._torch.distributed import reshard
from .._torch.modules import join, unwrapped_path
from .._torch.wrapper import ModuleWrapper
from . import history
from .base import (
    check_none_repacked,
    check_outside_base_weights,
    leads_back_to_base,
    note_base,
    note_changes,
    overwritten,
)
from .delta_format import Contents, Leaf, Part, Rest, Target, decode_delta, encode_delta, matches_samples
from .fingerprints import Fingerprint, fingerprint, matches
from .layer_hooks import check_not_replaced, sliced_weights_in
from .model_split import added_parameters, splits_in
from .model_tensors import ModelTensor, tensors_of
from .quantised_layer import refuse_save_pretrained
from .split import check_is_module, check_quantised_layer, split


def delta(model: nn.Module) -> dict[str, Tensor]:
    """Return all that has changed in a split ``model`` since its first split, as CPU tensors.

    That is the present selection, those of earlier splits and loaded deltas, and the buffers that have moved. The
    values are the weights themselves, and not differences. A parameter that has changed in any other way is saved
    whole. Save the result with safetensors or ``torch.save``. Under FSDP2, call it on every rank.

    Args:
        model: A module that is split. It may be wrapped by DDP or ``torch.compile``.

    >>> model = nn.Linear(4, 6)
    >>> leaves = fp.split(model, fp.select("weight")[:2])
    >>> fp.delta(model)["weight/0/values"].shape
    torch.Size([2, 4])
    """
    module = _unwrapped(model, "fp.delta")
    tensors = tensors_of(module)
    selection = _selection(module, tensors)
    if not selection:
        raise ValueError("model is not split, so it has no delta. Call fp.delta before fp.merge.")
    check_none_repacked(tensors)
    added = added_parameters(module, tensors)
    parts, rests, surprises = [], [], []
    for each in tensors:
        now = [region for region, _ in selection.get(each, ())]
        if each.tensor.is_meta and not now:
            continue
        values = each.values()
        regions = [*now, *(() if each.record is None else history.earlier_regions(each.record, now))]
        if not _has_whole_region(regions) and (each in added or _has_other_changes(each, values)):
            regions = [*now, whole_region(each.shape)]
            surprises += [] if each.is_buffer else [each.name]
        parts += _parts_of(each, values, regions, [leaf for _, leaf in selection.get(each, ())])
        rests += _rests_of(each, values, regions)
    if surprises:
        warn(
            f"the delta is larger than the selection: it has all of {len(surprises)} parameters, such as "
            f"{surprises[0]!r}, that have changed in another way since the first split. Load the base before you "
            "split, and resume with fp.load_delta and not from a state_dict."
        )
    return encode_delta(parts, rests)


def load_delta(
    model: nn.Module, delta: Mapping[str, Tensor], *, trainable: bool = False, strict: bool = True
) -> dict[str, Tensor]:
    """Write the values in ``delta`` into ``model``. Everything is checked before anything is written.

    Args:
        model: The base. It may be split, flat, sharded or quantised, and may be in another dtype.
        delta: A result of ``fp.delta``.
        trainable: Also split ``model`` as the delta's own model was, so that training can go on.
        strict: Raise unless the result is the model that ``delta`` came from. False writes into any base.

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
    loading = _Loading(model, delta)
    if strict:
        loading.check_rest()
    undo = loading.undo()
    if trainable:
        loading.split()
    loading.write()
    return undo


def go_back_to(model: nn.Module, delta: Mapping[str, Tensor]) -> None:
    """Load an earlier ``delta`` of ``model``. What has trained only since then gets the base's values again."""
    loading = _Loading(model, delta)
    loading.plan_resets()
    loading.check_rest()
    loading.write()


def _unwrapped(model: nn.Module, action: str) -> nn.Module:
    check_is_module(model)
    check_outside_base_weights(model, action)
    reshard(model)
    inner = _without_torch_wrappers(model)
    return inner.module if isinstance(inner, ModuleWrapper) else inner


def _without_torch_wrappers(model: nn.Module) -> nn.Module:
    inner = model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else None
    inner = model._modules.get("_orig_mod", inner)  # of torch.compile
    return model if inner is None else _without_torch_wrappers(inner)


# Saving.


def _selection(module: nn.Module, tensors: Sequence[ModelTensor]) -> dict[ModelTensor, list[tuple[Region, Leaf]]]:
    """Return the regions that train now, with their leaves numbered in the order in which the layers hold them."""
    by_sliced = {each.sliced: each for each in tensors}
    found: list[tuple[ModelTensor, Region, torch.Size]] = []
    for _, sliced in sliced_weights_in(module):
        check_not_replaced(sliced, sliced.layer())
        found += [
            (by_sliced[sliced], region, leaf.shape) for region, leaf in zip(sliced.regions, sliced.leaves, strict=True)
        ]
    module_splits = splits_in(module)
    whole = [each.module.get_parameter(name) for each in module_splits for name in each.whole]
    # A head beside the split module, or one that was added later, trains too. That module may have been dropped.
    trainable = [each for each in module.parameters() if each.requires_grad and (module_splits or found)]
    whole_ids = {*map(id, whole), *map(id, trainable)}
    found += [(each, whole_region(each.shape), each.shape) for each in tensors if id(each.tensor) in whole_ids]
    dtype = next((each.dtype for each in module_splits), None)
    selection: dict[ModelTensor, list[tuple[Region, Leaf]]] = {}
    for number, (each, region, shape) in enumerate(found):
        selection.setdefault(each, []).append((region, Leaf(number, dtype, shape)))
    return selection


def _has_whole_region(regions: Sequence[Region]) -> bool:
    return any(map(is_whole_region, regions))


def _has_other_changes(each: ModelTensor, values: Tensor) -> bool:
    """Whether ``each`` has changes that its history does not list, and that parts could hold."""
    record = each.record
    if record is None or record["fingerprint"] is None or not each.is_dense:
        return False
    if each.is_buffer:  # one of another shape would not fit the base. Its fingerprint says so when it is loaded.
        return record["shape"] == list(each.shape) and not matches(values, record["fingerprint"])
    return not leads_back_to_base(each, values)


def _parts_of(each: ModelTensor, values: Tensor, regions: Sequence[Region], leaves: Sequence[Leaf] = ()) -> list[Part]:
    if not regions:
        return []
    marks = [*leaves, *[None] * (len(regions) - len(leaves))]
    triples = zip(regions, each.read(regions, values), marks, strict=True)
    return [Part(unwrapped_path(each.name), each.shape, region, part.cpu(), leaf) for region, part, leaf in triples]


def _rests_of(each: ModelTensor, values: Tensor, regions: Sequence[Region]) -> list[Rest]:
    """Each name of a tied weight has a fingerprint, so that a model in which they are not tied does not pass."""
    names = each.names[1:] if _has_whole_region(regions) else each.names
    rest = fingerprint(_without(values, regions)) if names else []
    return [Rest(unwrapped_path(name), each.is_buffer, rest) for name in names]


def _without(values: Tensor, regions: Sequence[Region]) -> Tensor:
    return overwritten(values, [(region, values.new_zeros(())) for region in regions])


# Loading.


class _Loading:
    """The parts of ``delta``, each with its tensor in ``model``. Only ``split`` and ``write`` change the model."""

    def __init__(self, model: nn.Module, delta: Mapping[str, Tensor]) -> None:
        self._module = _unwrapped(model, "fp.load_delta")
        self._model = _without_torch_wrappers(model)
        self._tensors = tensors_of(self._module)
        check_none_repacked(self._tensors)
        self._by_name = {unwrapped_path(name): each for each in self._tensors for name in each.names}
        targets = {name: Target(each.shape, each.dtype) for name, each in self._by_name.items()}
        self._contents: Contents = decode_delta(delta, targets)
        self._parts: dict[ModelTensor, list[Part]] = {}
        for part in self._contents.parts:
            self._parts.setdefault(self._by_name[part.name], []).append(part)
        for each, parts in self._parts.items():
            self._check_can_take(each, parts)
        self._resets: dict[ModelTensor, list[tuple[Region, Tensor]]] = {}  # written before the parts

    def _check_can_take(self, each: ModelTensor, parts: list[Part]) -> None:
        if (other := next((part.name for part in parts if part.name != parts[0].name), None)) is not None:
            raise ValueError(
                f"delta has values for both {parts[0].name!r} and {other!r}, which are one tied weight in this model. "
                "Untie them, as they were in training."
            )
        if each.tensor.is_meta or not each.is_dense:
            raise ValueError(
                f"{each.name!r} is {'on the meta device' if each.tensor.is_meta else 'quantised or sparse'}, and "
                "cannot take the delta's values. Load the base's own weights into that layer first, dense or as it was "
                "trained."
            )
        if each.can_dequantise:
            check_quantised_layer(self._module, each.name)

    def plan_resets(self) -> None:
        self._resets = {each: history.base_values(each.record) for each in self._tensors if each.record is not None}

    def _regions(self, each: ModelTensor) -> list[Region]:
        return [part.region for part in self._parts.get(each, ())]

    def check_rest(self) -> None:
        """Raise unless the model has, outside the parts, what the delta's own model had."""
        for rest in self._contents.rests:
            each = self._by_name.get(rest.name)
            if each is None:
                self._check_may_be_absent(rest)
            elif each.tensor.is_meta:
                raise _other_model(f"has no values for {rest.name!r}, which is on the meta device.")
            elif not matches(self._rest_of(each), rest.fingerprint):
                raise _other_base(rest.name)
        for name, samples in self._contents.samples.items():
            each = self._by_name[name]
            if each.is_dense and not each.tensor.is_meta and not matches_samples(each.values(), samples):
                raise _other_base(name)

    def _rest_of(self, each: ModelTensor) -> Tensor:
        return _without(overwritten(each.values(), self._resets.get(each, ())), self._regions(each))

    def _check_may_be_absent(self, rest: Rest) -> None:
        """The model may lack a buffer that has been added for training, as by a backward rule, or use another name."""
        slots = (join(path, key) for path, layer in self._module.named_modules() for key in layer._buffers)
        is_added_buffer = rest.is_buffer and rest.name not in map(unwrapped_path, slots)
        if not is_added_buffer and rest.fingerprint not in self._unnamed_fingerprints:
            raise _other_model(f"lacks {rest.name!r}.{did_you_mean(rest.name, self._by_name)}")

    @cached_property
    def _unnamed_fingerprints(self) -> list[Fingerprint]:
        named = {rest.name for rest in self._contents.rests}
        others = [each for name, each in self._by_name.items() if name not in named and not each.tensor.is_meta]
        return [fingerprint(self._rest_of(each)) for each in others]

    def undo(self) -> dict[str, Tensor]:
        parts, rests = [], []
        for each in self._tensors:
            if not each.tensor.is_meta:
                values = each.values()
                parts += _parts_of(each, values, self._regions(each))
                rests += _rests_of(each, values, self._regions(each))
        return encode_delta(parts, rests)

    def split(self) -> None:
        marked = sorted(
            ((part.leaf, part) for part in self._contents.parts if part.leaf), key=lambda pair: pair[0].number
        )
        if not marked:
            raise ValueError(
                "trainable=True needs a delta that has its selection, and this one undoes another or is from a release "
                "before 0.8.0. Call fp.split yourself, and then load it."
            )
        selectors = [_selector(self._by_name[part.name].name, part, leaf) for leaf, part in marked]
        split(self._model, *selectors, dtype=marked[0][0].split_dtype)
        by_name = {each.name: each for each in tensors_of(self._module)}  # they have leaves now
        self._tensors = list(by_name.values())
        self._parts = {by_name[each.name]: parts for each, parts in self._parts.items()}

    def write(self) -> None:
        note_base(self._tensors)
        for each in self._tensors:
            if regions := self._regions(each):
                note_changes(each, regions)
            # Backwards, because a part with a lower number wins.
            parts = [
                *self._resets.get(each, ()),
                *((part.region, part.values) for part in self._parts.get(each, [])[::-1]),
            ]
            if parts:
                each.write([region for region, _ in parts], [values for _, values in parts])
        refuse_save_pretrained(self._module)


def _other_model(problem: str) -> ValueError:
    return ValueError(f"delta is from another model: this one {problem} To load it all the same, pass strict=False.")


def _other_base(name: str) -> ValueError:
    return ValueError(
        f"delta was trained on another base: the model's {name!r} differs where delta has no values. Load it into the "
        "model that training started from, quantised alike, or first undo the delta that is loaded. To write it into "
        "this model all the same, pass strict=False."
    )


def _selector(name: str, part: Part, leaf: Leaf) -> Selector:
    if is_whole_region(part.region) and leaf.shape == part.shape:
        return name
    return select(name)[torch.unravel_index(part.region.positions(part.shape).view(leaf.shape), part.shape)]
