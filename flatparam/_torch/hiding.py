"""Hide resting parameters from ``parameters()`` while attribute access and checkpoints still find them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from .resting import RestingParameter


class HidingSlots(dict[str, Any]):
    """A module's parameter registry. torch lists it through ``items`` and looks names up by key."""

    hidden = True

    def items(self) -> Any:
        return [
            (key, None if self.hidden and isinstance(value, RestingParameter) else value)
            for key, value in dict.items(self)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return HidingSlots, (), None, None, iter(dict.items(self))


def hide(module: nn.Module) -> None:
    """Hide the resting parameters of ``module`` and its descendants."""
    for owner in module.modules():
        # Hugging Face models find their device and dtype through parameters().
        if isinstance(getattr(type(owner), "device", None), property):
            vars(owner)["parameters"] = partial(_parameters_with_resting, owner)
        if not (resting := _resting(owner)):
            continue
        owner._parameters = HidingSlots(owner._parameters)
        owner.register_state_dict_pre_hook(_show)
        owner.register_state_dict_post_hook(_finish_saving)
        owner.register_load_state_dict_pre_hook(_show_for_loading)
        owner.register_load_state_dict_post_hook(_conceal)
        if any(p.dtype != p.layer_dtype for p in resting.values()):
            owner.register_forward_pre_hook(_refuse_wider_dtype)


def reveal(module: nn.Module) -> None:
    """Undo ``hide``."""
    ours = (_show, _finish_saving, _show_for_loading, _conceal, _refuse_wider_dtype)
    for owner in module.modules():
        if getattr(vars(owner).get("parameters"), "func", None) is _parameters_with_resting:
            del vars(owner)["parameters"]
        if not isinstance(owner._parameters, HidingSlots):
            continue
        owner._parameters = dict(dict.items(owner._parameters))
        for hooks in (
            owner._state_dict_pre_hooks,
            owner._state_dict_hooks,
            owner._load_state_dict_pre_hooks,
            owner._load_state_dict_post_hooks,
            owner._forward_pre_hooks,
        ):
            for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) in ours]:
                del hooks[key]


def _resting(owner: nn.Module) -> dict[str, RestingParameter]:
    return {key: p for key, p in dict.items(owner._parameters) if isinstance(p, RestingParameter)}


def _parameters_with_resting(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    if not recurse:
        return type(module).parameters(module, recurse=False)
    found = (p for owner in module.modules() for p in owner._parameters.values() if p is not None)
    return iter(dict.fromkeys(found))


def _show(owner: Any, *_: Any) -> None:
    owner._parameters.hidden = False


def _conceal(owner: Any, *_: Any) -> None:
    owner._parameters.hidden = True


def _finish_saving(owner: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    _conceal(owner)
    for key, parameter in _resting(owner).items():
        if prefix + key in state:
            state[prefix + key] = state[prefix + key].to(parameter.layer_dtype)


def _show_for_loading(owner: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    # Assigning would take the parameter out of the vector, so its values are copied in.
    if metadata.pop("assign_to_params_buffers", False) and any(p.is_meta for p in _resting(owner).values()):
        raise RuntimeError(
            "assign=True cannot fill a vector on the meta device. Load the checkpoint before flatten, "
            "or call net.to_empty(device=...) first."
        )
    _show(owner)


def _refuse_wider_dtype(owner: nn.Module, args: Any) -> None:
    for parameter in _resting(owner).values():
        if parameter.dtype != parameter.layer_dtype:
            raise RuntimeError(
                f"{parameter.label!r} is stored as {parameter.dtype} and becomes {parameter.layer_dtype} "
                "only in a call. Run the model as net(...) or fp.call(net, ...), not through net.module."
            )
