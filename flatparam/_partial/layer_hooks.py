"""Register a split weight's leaves on its layer, with hooks that keep them out of the layer's ``state_dict``."""

import warnings
from collections.abc import Callable, Set

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .._slices import optimizer_hooks
from .._slices.split_parameter import ParameterSplit, SplitParameter, to_ordinary_parameter
from .._stored.names import stored
from .._torch.modules import drop_hooks, hooks_of, parameter_slots

# Keeps each removed leaf's _RemovedLeafWarning alive for as long as the leaf.
_removed_leaves = WeakTensorKeyDictionary()


def install(split: ParameterSplit) -> None:
    """Turn the weight into a ``SplitParameter``, and add its leaves and hooks to the layer. This is safe to repeat."""
    layer = split.layer()
    slots = parameter_slots(layer)
    split.adopt(slots[split.key])
    slots.update(zip(split.keys, split.leaves, strict=True))
    _remove_hooks(split, layer)
    layer.register_forward_pre_hook(_LayerHook(split, "check"), prepend=True)
    layer.register_state_dict_post_hook(_LayerHook(split, "saved"))
    layer.register_load_state_dict_pre_hook(_LayerHook(split, "loading"))
    layer.register_load_state_dict_post_hook(_LayerHook(split, "loaded"))


def remove(split: ParameterSplit) -> None:
    """Write the leaves into the weight, and undo ``install``. This is safe to repeat."""
    layer = split.layer()
    if layer is None:
        return
    slots = parameter_slots(layer)
    weight = slots.get(split.key)
    if type(weight) is SplitParameter:
        split.reconcile(weight)
        to_ordinary_parameter(weight)
    for key, leaf in zip(split.keys, split.leaves, strict=True):
        slots.pop(key, None)
        leaf.requires_grad_(False)
        leaf.grad = None
        warning = _removed_leaves.setdefault(leaf, _RemovedLeafWarning(split.name))
        optimizer_hooks.listen_to_steps(warning, [leaf])
    _remove_hooks(split, layer)


def _remove_hooks(split: ParameterSplit, layer: nn.Module) -> None:
    for hook in hooks_of(layer):
        if isinstance(hook, _LayerHook) and hook.slices is split:
            drop_hooks(layer, hook)


class _RemovedLeafWarning:
    """A ``StepListener`` that warns when an optimizer steps on a leaf whose split has ended."""

    def __init__(self, name: str) -> None:
        self._name = name

    def before_step(self, stepped: Set[int]) -> None:
        warnings.warn(
            f"the optimizer holds a leaf of {self._name!r} from a split that has ended, which no longer trains the "
            "model. Make a new optimizer, or a new Trainer, after each fp.split or fp.merge.",
            stacklevel=4,
        )

    def after_step(self) -> None:
        pass


def check_not_replaced(split: ParameterSplit, layer: nn.Module | None, *_: object) -> None:
    """Raise if the split weight, or its ``layer``, has been replaced."""
    if layer is not None:
        slots = parameter_slots(layer)
        # A DataParallel replica has no parameters.
        if not slots or type(slots.get(split.key)) is SplitParameter:
            return
    raise RuntimeError(
        f"{split.name!r} or its layer was replaced after fp.split, so its leaves would no longer count. Call "
        "fp.split again. To functional_call, pass only the parameters that require grad."
    )


def _after_state_dict(
    split: ParameterSplit, layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    for key in split.keys:
        state_dict.pop(prefix + key, None)


def _before_load(
    split: ParameterSplit, layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Have each leaf load itself, so that its key is not missing. ``_after_load`` updates it from the weight."""
    slots = parameter_slots(layer)
    weight = slots[split.key]
    if type(weight) is SplitParameter:
        split.reconcile(weight)
        split.before_loading = weight
    state_dict.update({prefix + key: slots[key] for key in split.keys})


def _after_load(split: ParameterSplit, layer: nn.Module, *_: object) -> None:
    """Update the leaves from the loaded weight, which is a new object after ``load_state_dict(assign=True)``."""
    old_weight = split.before_loading
    new_weight = parameter_slots(layer)[split.key]
    split.before_loading = None
    if old_weight is None:
        return
    to_ordinary_parameter(old_weight)
    split.adopt(new_weight)
    for leaf in split.leaves:
        if leaf.device != new_weight.device:
            leaf.data = leaf.data.to(new_weight.device)
    split.reconcile(new_weight)


# Pickles hold these keys.
_HOOKS: dict[str, Callable[..., None]] = {
    "check": check_not_replaced,
    "saved": _after_state_dict,
    "loading": _before_load,
    "loaded": _after_load,
}


@stored("split hook")
class _LayerHook:
    """One of ``_HOOKS``, bound to a split. Unlike a ``partial``, it is pickled without naming a private function."""

    def __init__(self, split: ParameterSplit, kind: str) -> None:
        # Pickles hold these attribute names.
        self.slices = split
        self.kind = kind

    def __call__(self, *args: object) -> None:
        _HOOKS[self.kind](self.slices, *args)
