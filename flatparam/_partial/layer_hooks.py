"""Put a weight's leaves on its layer, and keep them out of its checkpoints."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from .._slices import optimizer_hooks
from .._slices.split_parameter import ParameterSplit, SplitParameter, disown
from .._stored.names import stored
from .._torch.modules import drop_hooks, hooks_of, parameter_slots


def install(slices: ParameterSplit) -> None:
    layer = slices.layer()
    slices.adopt(parameter_slots(layer)[slices.key])
    parameter_slots(layer).update(zip(slices.keys, slices.leaves, strict=True))
    _drop_hooks(slices)
    layer.register_forward_pre_hook(_Hook(slices, "check"), prepend=True)
    layer.register_state_dict_post_hook(_Hook(slices, "saved"))
    layer.register_load_state_dict_pre_hook(_Hook(slices, "loading"))
    layer.register_load_state_dict_post_hook(_Hook(slices, "loaded"))


def remove(slices: ParameterSplit) -> None:
    if (layer := slices.layer()) is None:
        return
    if type(weight := parameter_slots(layer).get(slices.key)) is SplitParameter:
        slices.merge(weight)
        disown(weight)
    for key, leaf in zip(slices.keys, slices.leaves, strict=True):
        parameter_slots(layer).pop(key, None)
        leaf.requires_grad_(False).grad = None
        optimizer_hooks.follow(_retired.setdefault(leaf, _Retired(slices.name)), [leaf])
    _drop_hooks(slices)


class _Retired:
    def __init__(self, name: str) -> None:
        self._name = name

    def before_step(self) -> None:
        warnings.warn(
            f"the optimizer holds a leaf of {self._name!r} from a split that has ended, which no longer trains the "
            "model. Make a new optimizer, or a new Trainer, after each fp.split or fp.merge.",
            stacklevel=4,
        )

    def after_step(self) -> None:
        pass


_retired = WeakTensorKeyDictionary()


def _drop_hooks(slices: ParameterSplit) -> None:
    for hook in hooks_of(slices.layer()):
        if isinstance(hook, _Hook) and hook.slices is slices:
            drop_hooks(slices.layer(), hook)


def check_in_place(slices: ParameterSplit, layer: nn.Module | None, *_: Any) -> None:
    # A DataParallel replica has no parameters.
    if layer is None or ((slots := parameter_slots(layer)) and type(slots.get(slices.key)) is not SplitParameter):
        raise RuntimeError(
            f"{slices.name!r} or its layer was replaced after fp.split, so its leaves would no longer count. Call "
            "fp.split again. To functional_call, pass only the parameters that require grad."
        )


def _saved(slices: ParameterSplit, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in slices.keys:
        state.pop(prefix + key, None)


def _loading(slices: ParameterSplit, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Each leaf is given itself to load. It follows the weight afterwards."""
    slots = parameter_slots(layer)
    if type(weight := slots[slices.key]) is SplitParameter:
        slices.merge(weight)
        slices.before_loading = weight
    state.update({prefix + key: slots[key] for key in slices.keys})


def _loaded(slices: ParameterSplit, layer: nn.Module, *_: Any) -> None:
    old, new, slices.before_loading = slices.before_loading, parameter_slots(layer)[slices.key], None
    if old is None:
        return
    disown(old)  # assign=True has put another in its place
    slices.adopt(new)
    for leaf in slices.leaves:
        if leaf.device != new.device:
            leaf.data = leaf.data.to(new.device)
    slices.merge(new)


_HOOKS: dict[str, Callable[..., None]] = {
    "check": check_in_place,
    "saved": _saved,
    "loading": _loading,
    "loaded": _loaded,
}


@stored("split hook")
class _Hook:
    def __init__(self, slices: ParameterSplit, kind: str) -> None:
        self.slices, self.kind = slices, kind

    def __call__(self, *args: Any) -> None:
        _HOOKS[self.kind](self.slices, *args)
