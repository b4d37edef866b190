"""``base_weights``: put the base's values back into a model for a while.

Only the entries that have changed are swapped, in place, so the block costs the memory of those. A graph from before
the block has saved the same tensors, and finds its values there again afterwards. Their version counters are set aside
too, so that such a graph stays valid, and any graph that is run with the wrong values raises.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from .._changes import Attributes, run_to_completion, temporarily
from .._torch.distributed import copy_into, is_dtensor, reshard, unsharded
from .._torch.modes import no_subclasses
from .._torch.transforms import set_versions, version
from .._torch.trees import tensors_in
from . import history
from .base import holding_base, leads_back_to_base
from .model_split import added_parameters
from .model_tensors import ModelTensor, tensors_of
from .quantised_layer import Patches, quantised_layer_of
from .split import check_ordinary_module

_VERSION_OFFSET = 2**30  # more than any run's own writes reach
# By layer and key: the tensor's id and ``_edit_count`` when its base was last checked.
_checked: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[int, int]]] = weakref.WeakKeyDictionary()


@contextmanager
def base_weights(model: nn.Module) -> Iterator[None]:
    """A context in which ``model`` computes as its base did: as it was at its first split, or before its first delta.

    Use it for a reference model's outputs, also between a forward pass and its backward pass. Nothing trains in the
    block. Under FSDP2, enter it on every rank.

    Args:
        model: A module that has been split, or has loaded a delta. It may be wrapped by DDP or ``torch.compile``.

    >>> model, x = nn.Linear(4, 6), torch.ones(4)
    >>> before = model(x)
    >>> (leaf,) = fp.split(model, fp.select("weight")[:2])
    >>> leaf.data += 1
    >>> with torch.no_grad(), fp.base_weights(model):
    ...     torch.equal(model(x), before)
    True
    >>> torch.equal(model(x), before)
    False
    """
    check_ordinary_module(model)
    reshard(model)
    tensors = [each for each in tensors_of(model) if each.layer not in holding_base]
    if not tensors and any(layer in holding_base for layer in model.modules()):  # it is within another such block
        yield
        return
    _check_base_is_known(tensors, added_parameters(model, tensors))
    layers = {each.layer for each in tensors}
    with ExitStack() as stack:
        stack.callback(holding_base.difference_update, layers)
        holding_base.update(layers)
        for each in tensors:
            if each.record is not None and (parts := history.base_values(each.record)):
                stack.enter_context(_swapped(each, parts))
        stack.callback(reshard, model)
        if torch.is_grad_enabled():
            stack.enter_context(_frozen(model))
        yield


def _check_base_is_known(tensors: Sequence[ModelTensor], added: set[ModelTensor]) -> None:
    if all(each.record is None for each in tensors):
        raise ValueError("model has not been split, and has loaded no delta, so it has no base other than itself.")
    for each in tensors:
        record = each.record
        if record is None and not each.tensor.requires_grad and each not in added:
            continue
        if record is None or (record["fingerprint"] is None and (record["changed"] or not each.tensor.is_meta)):
            raise RuntimeError(
                f"the base of {each.name!r} is unknown. It was added after the first split, was on the meta device "
                "then, or comes from a file of a release before 0.8.0. Split a model that has all its weights, and "
                "bring earlier training in with fp.load_delta."
            )
        checked = _checked.setdefault(each.layer, {})
        if each.tensor.is_meta or checked.get(each.key) == (id(each.tensor), _edit_count(each)):
            continue
        if not leads_back_to_base(each, each.values()):
            raise RuntimeError(
                f"{each.name!r} has changed outside its selections since the first split, as by load_state_dict, so "
                "its base is lost. Load the base before you split, and resume with fp.load_delta."
            )
        checked[each.key] = id(each.tensor), _edit_count(each)


def _edit_count(each: ModelTensor) -> int:
    """Return a number that changes with each write that could reach entries of which the history has no values."""
    if each.record is not None and history.is_whole(each.record):
        return -1
    with no_subclasses():
        return version(each.tensor) - (0 if each.sliced is None else each.sliced.copies.write_count)


@contextmanager
def _swapped(each: ModelTensor, parts: Patches) -> Iterator[None]:
    """A context in which ``parts`` are written into ``each``."""
    if each.can_dequantise:
        quantised = quantised_layer_of(each.layer)
        with temporarily([] if quantised is None else [(Attributes(quantised), "base_patches", parts)]):
            yield
        return
    leaves = [] if each.sliced is None else each.sliced.leaves
    whole = each.values()
    trained = [(region, region.to(whole.device).read(whole).clone()) for region, _ in parts]
    del whole
    trained_leaves = [unsharded(leaf).clone() for leaf in leaves]
    with no_subclasses():
        counted = [tensor for tensor in (each.tensor, *leaves) if not tensor.is_inference()]
        versions = list(map(version, counted))

    def put(parts: Patches, leaf_values: list[Tensor] | None, offset: int) -> None:
        with no_subclasses():
            _write(each, parts, leaf_values)
            set_versions(counted, [number + offset for number in versions])
        if each.sliced is not None:
            each.sliced.copies.note_written()

    write_count = 0 if each.sliced is None else each.sliced.copies.write_count
    try:
        put(parts, None, _VERSION_OFFSET)
        yield
    finally:
        run_to_completion(put, trained, trained_leaves, 0)
        if each.sliced is not None:
            each.sliced.copies.write_count = write_count


def _write(each: ModelTensor, parts: Patches, leaf_values: list[Tensor] | None) -> None:
    """Write ``parts`` into the tensor, and give its leaves the ``leaf_values``, or else the tensor's."""
    whole = unsharded(each.tensor)
    for region, values in parts:
        region.to(whole.device).write(whole, values.to(whole.device, whole.dtype))
    if is_dtensor(each.tensor):
        copy_into(each.tensor, whole)
    if each.sliced is None:
        return
    for index, (region, leaf) in enumerate(zip(each.sliced.regions, each.sliced.leaves, strict=True)):
        values = region.to(whole.device).read(whole) if leaf_values is None else leaf_values[index]
        copy_into(leaf, values.reshape(leaf.shape))


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """A context in which the parameters get no gradient, and the model's outputs can have one only until its end."""
    is_open = True

    def check_is_open(grad: Tensor) -> None:
        # A checkpoint saves no weight, so it would run again with the trained values and not notice.
        if not is_open:
            raise RuntimeError(
                "a gradient goes through an output of fp.base_weights after that block, where the base's values are "
                "gone. Compute it under torch.no_grad(), or take the gradient within the block."
            )

    def watch_output(model: nn.Module, args: object, output: object) -> None:
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(check_is_open)

    trainable = [(Attributes(each), "requires_grad", False) for each in model.parameters() if each.requires_grad]
    try:
        with temporarily(trainable), model.register_forward_hook(watch_output):
            yield
            reshard(model)
    finally:
        is_open = False
