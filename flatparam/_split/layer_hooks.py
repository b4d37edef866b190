"""Register a sliced weight's leaves on its layer, and keep the layer's own methods working with them there."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from .._torch.copying import Addition, LayerHook, drop_layer_hooks, watch_custom_copies
from .._torch.distributed import copy_into, unsharded
from .._torch.modules import join, prepend_forward_pre_hook, replace_values
from .._torch.transforms import compiling_or_transformed
from .fsdp import ObservedSlots
from .optimizer_hooks import refuse_steps
from .sliced_weight import SlicedParameter, SlicedWeight, to_ordinary_parameter

# The attribute in which a layer keeps a tuple of the SlicedWeights of its own weights.
_SLICED_WEIGHTS = "_flatparam_sliced_weights"


def sliced_weights_of(layer: nn.Module) -> tuple[SlicedWeight, ...]:
    return vars(layer).get(_SLICED_WEIGHTS, ())


def sliced_weights_in(model: nn.Module) -> Iterator[tuple[str, SlicedWeight]]:
    """Yield each sliced weight in ``model`` with its name there, whichever module the split was made on."""
    for path, layer in model.named_modules():
        for sliced in sliced_weights_of(layer):
            yield join(path, sliced.key), sliced


def install_slices(sliced: SlicedWeight) -> None:
    """Turn the weight into a ``SlicedParameter``, and add its leaves to the layer. This is safe to repeat."""
    layer = sliced.layer()
    if not isinstance(layer._parameters, ObservedSlots):
        layer._parameters = ObservedSlots(layer._parameters)
    sliced.adopt(getattr(layer, sliced.key))
    layer._parameters.update(zip(sliced.leaf_keys, sliced.leaves, strict=True))
    _set_sliced_weights(layer, [*(each for each in sliced_weights_of(layer) if each is not sliced), sliced])


def remove_slices(sliced: SlicedWeight) -> None:
    """Write the leaves into the weight, and undo ``install_slices``. This is safe to repeat."""
    layer = sliced.layer()
    if layer is None:
        return
    sliced.release()
    slots = layer._parameters
    for key, leaf in zip(sliced.leaf_keys, sliced.leaves, strict=True):
        slots.pop(key, None)
        leaf.requires_grad_(False)
        leaf.grad = None
    refuse_steps(
        sliced.leaves,
        f"the optimizer holds a leaf of {sliced.name!r} from a split that has ended, which no longer trains the "
        "model. Make a new optimizer, or a new Trainer, after each fp.split or fp.merge.",
    )
    _set_sliced_weights(layer, [each for each in sliced_weights_of(layer) if each is not sliced])
    if isinstance(slots, ObservedSlots):
        for key in (sliced.key, *sliced.leaf_keys):
            slots.observers.pop(key, None)
        if not sliced_weights_of(layer):
            layer._parameters = dict(slots)


def _set_sliced_weights(layer: nn.Module, sliced_weights: Sequence[SlicedWeight]) -> None:
    """Record the layer's ``sliced_weights``. It has the hooks below for as long as there are any."""
    drop_layer_hooks(layer, _before_forward, _after_state_dict, _before_load, _after_load)
    if sliced_weights:
        vars(layer).update({_SLICED_WEIGHTS: tuple(sliced_weights), "_apply": Conversion(layer)})
        prepend_forward_pre_hook(layer, LayerHook(layer, _before_forward))
        layer.register_state_dict_post_hook(LayerHook(layer, _after_state_dict))
        layer.register_load_state_dict_pre_hook(LayerHook(layer, _before_load))
        layer.register_load_state_dict_post_hook(LayerHook(layer, _after_load))
    else:
        vars(layer).pop(_SLICED_WEIGHTS, None)
        vars(layer).pop("_apply", None)
    watch_custom_copies(layer)


def check_not_replaced(sliced: SlicedWeight, layer: nn.Module | None) -> None:
    """Raise if the sliced weight, or its ``layer``, has been replaced."""
    if layer is not None:
        slots = layer._parameters
        # The leaves are gone in a DataParallel replica, and during a call of flatparam's that supplies the weight.
        if slots.get(sliced.leaf_keys[0]) is None or sliced.shards is not None:
            return
        if type(slots.get(sliced.key)) is SlicedParameter or sliced.is_in_place():
            return
    raise RuntimeError(
        f"{sliced.name!r} or its layer was replaced after fp.split, so its leaves would no longer count. Call "
        "fp.split again. To functional_call, pass only the parameters that require grad."
    )


def _before_forward(layer: nn.Module, *_: object) -> None:
    for sliced in getattr(layer, _SLICED_WEIGHTS, ()):  # the compiler cannot trace vars(layer)
        check_not_replaced(sliced, layer)
        if not compiling_or_transformed() and layer is sliced.layer():  # and so is no DataParallel replica
            sliced.reconcile_if_stale()


def _after_state_dict(layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Have the weights hold the trained values, and leave the leaves out."""
    for sliced in sliced_weights_of(layer):
        if sliced.shards is None or sliced.shards.may_differ():
            sliced.reconcile_on_all_ranks()
        for key in sliced.leaf_keys:
            state_dict.pop(prefix + key, None)


def _before_load(layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Have each leaf load itself, so that its key is not missing. ``_after_load`` gives it its new values."""
    for sliced in sliced_weights_of(layer):
        sliced.reconcile_on_all_ranks()
        weight = sliced.weight()
        if weight is not None:  # torch may replace it, and not write to it
            sliced.copies.expect_edits(weight.dtype)
        sliced.before_loading = weight
        sliced.loaded_leaves = {}
        for key, leaf in zip(sliced.leaf_keys, sliced.leaves, strict=True):
            given = state_dict.get(prefix + key, leaf)
            if isinstance(given, Tensor) and given.shape == leaf.shape:  # otherwise torch reports it
                state_dict[prefix + key] = getattr(layer, key) if sliced.shards is None else leaf
                if sliced.shards is not None and leaf.is_meta and prefix + sliced.key in state_dict:
                    # With assign=True, as from Accelerate, only this gives the leaf memory where FSDP2 notices it.
                    state_dict[prefix + key] = torch.zeros_like(leaf, device=state_dict[prefix + sliced.key].device)
                if given is not leaf:  # as in a checkpoint of the parameters that require grad
                    sliced.loaded_leaves[key] = given


def _after_load(layer: nn.Module, *_: object) -> None:
    """Update the leaves from the loaded weight, which is a new object after ``load_state_dict(assign=True)``."""
    for sliced in sliced_weights_of(layer):
        old_weight, sliced.before_loading = sliced.before_loading, None
        loaded_leaves, sliced.loaded_leaves = sliced.loaded_leaves, {}
        new_weight = getattr(layer, sliced.key)
        if sliced.shards is not None:
            sliced.adopt_shards(new_weight, [getattr(layer, key) for key in sliced.leaf_keys])
        elif old_weight is not None:
            to_ordinary_parameter(old_weight)
            _move_leaves_to(new_weight, sliced)
            sliced.adopt(new_weight)
        sliced.reconcile_on_all_ranks()
        if loaded_leaves:
            for key, values in loaded_leaves.items():
                copy_into(sliced.leaves[sliced.leaf_keys.index(key)], unsharded(values))
            sliced.reconcile_on_all_ranks()


def _move_leaves_to(weight: Tensor, sliced: SlicedWeight) -> None:
    """Put the leaves on the device of ``weight``, with its values. From the meta device, they become new objects."""
    if all(leaf.device == weight.device for leaf in sliced.leaves):
        return
    slots = sliced.layer()._parameters
    for key, region in zip(sliced.leaf_keys, sliced.copies.regions_on(weight.device), strict=True):
        leaf = slots[key]
        slots[key] = replace_values(leaf, region.read(weight.detach()).to(leaf.dtype, copy=True).view(leaf.shape), None)
    sliced.adopt_from_layer()


class Conversion(Addition):
    """The layer's ``_apply``, which is behind ``to()``.

    torch may give the layer new Parameters there, as it must to and from the meta device. So the weights are ordinary
    ones during the conversion, and whatever the layer holds afterwards is sliced again.
    """

    def __call__(self, *args: object, **kwargs: object) -> nn.Module:
        layer = self.layer()
        weights = {sliced: weight for sliced in sliced_weights_of(layer) if (weight := sliced.weight()) is not None}
        try:
            for sliced, weight in weights.items():
                sliced.reconcile(weight)
                to_ordinary_parameter(weight)
            return type(layer)._apply(layer, *args, **kwargs)
        finally:
            for sliced in weights:
                sliced.adopt_from_layer()
