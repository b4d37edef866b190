"""Register a split weight's leaves on its layer, with hooks that keep them out of the layer's ``state_dict``."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .._backward.attachments import covering_call
from .._stored.names import stored
from .._torch.distributed import copy_into, unsharded
from .._torch.modules import drop_hooks, join, torch_hooks_of
from .fsdp import ObservedSlots
from .optimizer_hooks import warn_when_stepped
from .sliced_weight import SlicedParameter, SlicedWeight, to_ordinary_parameter


def install_slices(split: SlicedWeight) -> None:
    """Turn the weight into a ``SlicedParameter``, and add its leaves and hooks to the layer. This is safe to repeat."""
    layer = split.layer()
    if not isinstance(layer._parameters, ObservedSlots):
        layer._parameters = ObservedSlots(layer._parameters)
    slots: dict[str, Any] = layer._parameters
    split.adopt(slots[split.key])
    slots.update(zip(split.keys, split.leaves, strict=True))
    _remove_hooks(split, layer)
    layer.register_forward_pre_hook(_LayerHook(split, "check"), prepend=True)
    layer.register_state_dict_post_hook(_LayerHook(split, "saved"))
    layer.register_load_state_dict_pre_hook(_LayerHook(split, "loading"))
    layer.register_load_state_dict_post_hook(_LayerHook(split, "loaded"))


def remove_slices(split: SlicedWeight) -> None:
    """Write the leaves into the weight, and undo ``install_slices``. This is safe to repeat."""
    layer = split.layer()
    if layer is None:
        return
    if (weight := split.weight()) is not None:
        split.reconcile(weight)
        to_ordinary_parameter(weight)
    slots = layer._parameters
    for key, leaf in zip(split.keys, split.leaves, strict=True):
        slots.pop(key, None)
        leaf.requires_grad_(False)
        leaf.grad = None
    warn_when_stepped(
        split.leaves,
        f"the optimizer holds a leaf of {split.name!r} from a split that has ended, which no longer trains the "
        "model. Make a new optimizer, or a new Trainer, after each fp.split or fp.merge.",
    )
    _remove_hooks(split, layer)
    if isinstance(slots, ObservedSlots):
        slots.observers = {key: each for key, each in slots.observers.items() if key not in (split.key, *split.keys)}
        if not sliced_weights_of(layer):
            layer._parameters = dict(slots)


def _remove_hooks(split: SlicedWeight, layer: nn.Module) -> None:
    for hook in torch_hooks_of(layer):
        if isinstance(hook, _LayerHook) and hook.slices is split:
            drop_hooks(layer, hook)


def sliced_weights_of(layer: nn.Module) -> list[SlicedWeight]:
    """Return the splits of the layer's own weights."""
    return [hook.slices for hook in torch_hooks_of(layer) if isinstance(hook, _LayerHook) and hook.kind == "check"]


def sliced_weights_in(model: nn.Module) -> Iterator[tuple[str, SlicedWeight]]:
    """Yield each sliced weight's name in ``model``, and its split, whichever module that was made on."""
    for path, layer in model.named_modules():
        for split in sliced_weights_of(layer):
            yield join(path, split.key), split


def check_not_replaced(split: SlicedWeight, layer: nn.Module | None) -> None:
    """Raise if the split weight, or its ``layer``, has been replaced."""
    if layer is not None:
        slots = layer._parameters
        # A DataParallel replica has no parameters.
        if not slots or type(slots.get(split.key)) is SlicedParameter or split.shards is not None:
            return
        if covering_call(layer) is not None:  # a backward rule has put a function of the weight there
            return
    raise RuntimeError(
        f"{split.name!r} or its layer was replaced after fp.split, so its leaves would no longer count. Call "
        "fp.split again. To functional_call, pass only the parameters that require grad."
    )


def _before_forward(split: SlicedWeight, layer: nn.Module, *_: object) -> None:
    check_not_replaced(split, layer)
    if layer._parameters:
        split.reconcile_if_stale()


def _after_state_dict(
    split: SlicedWeight, layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    if split.shards is None or split.shards.may_differ():
        split.reconcile_on_all_ranks()
    for key in split.keys:
        state_dict.pop(prefix + key, None)


def _before_load(split: SlicedWeight, layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Have each leaf load itself, so that its key is not missing. ``_after_load`` gives it its new values."""
    split.reconcile_on_all_ranks()
    weight = split.weight()
    if weight is not None:  # torch may replace it, and not write to it
        split.copies.expect_edits(weight.dtype)
    split.before_loading = weight
    split.loaded_leaves = {}
    for key, leaf in zip(split.keys, split.leaves, strict=True):
        given = state_dict.get(prefix + key, leaf)
        if isinstance(given, Tensor) and given.shape == leaf.shape:  # otherwise torch reports it
            state_dict[prefix + key] = getattr(layer, key) if split.shards is None else leaf
            if given is not leaf:  # as in a checkpoint of the parameters that require grad
                split.loaded_leaves[key] = given


def _after_load(split: SlicedWeight, layer: nn.Module, *_: object) -> None:
    """Update the leaves from the loaded weight, which is a new object after ``load_state_dict(assign=True)``."""
    old_weight, split.before_loading = split.before_loading, None
    loaded_leaves, split.loaded_leaves = split.loaded_leaves, {}
    new_weight = getattr(layer, split.key)
    if split.shards is not None:
        split.adopt_shards(new_weight, split.leaves)
    elif old_weight is not None:
        to_ordinary_parameter(old_weight)
        for leaf in split.leaves:
            if leaf.device != new_weight.device:
                leaf.data = leaf.data.to(new_weight.device)
        split.adopt(new_weight)
    split.reconcile_on_all_ranks()
    if loaded_leaves:
        for key, values in loaded_leaves.items():
            copy_into(split.leaves[split.keys.index(key)], unsharded(values))
        split.reconcile_on_all_ranks()


# Pickles hold these keys.
_HOOKS: dict[str, Callable[..., None]] = {
    "check": _before_forward,
    "saved": _after_state_dict,
    "loading": _before_load,
    "loaded": _after_load,
}


@stored("split hook")
class _LayerHook:
    """One of ``_HOOKS``, bound to a split. Unlike a ``partial``, it is pickled without naming a private function."""

    def __init__(self, split: SlicedWeight, kind: str) -> None:
        # Pickles hold these attribute names.
        self.slices = split
        self.kind = kind

    def __call__(self, *args: object) -> None:
        _HOOKS[self.kind](self.slices, *args)
