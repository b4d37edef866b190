"""Load whole models that were pickled in format 1, which names the private classes of release 0.1.0.

The modules that have been removed since are recreated with substitutes. Their classes load as plain records and the
layers' weights as ordinary parameters. ``upgrade`` then turns the records into the state of format 2.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._torch.modules import drop_hooks
from .moved import add_to_old_module
from .names import stored


class _Piece(NamedTuple):
    name: str
    shape: torch.Size
    where: slice | Tensor


class _WeightSpec(NamedTuple):
    dtype: torch.dtype
    channels_last: bool


@stored("retired hook")
class _NoOpHook:
    """Replaces the hooks with which release 0.1.0 hid the weights.

    ``upgrade`` removes it. It stays on a wrapped module that was pickled without its FlatModule, so it can be pickled.
    """

    def __call__(self, *args: object) -> None:
        pass


_NO_OP_HOOK = _NoOpHook()
_PLAIN_PARAMETERS = nn.Module.parameters


def _rebuild_weight(name: str, vector: Tensor, start: int, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(vector.data[start : start + shape.numel()].view(shape).to(dtype))


# By removed module and name: what to load in its place.
_SUBSTITUTES: dict[str, Mapping[str, object]] = {
    "_core.gate": {"Gate": SimpleNamespace},
    "_core.grad_mask": {"GradMask": lambda frozen: frozen},
    "_core.pieces": {"Piece": _Piece},
    "_core.slots": {"Slots": SimpleNamespace, "Form": _WeightSpec},
    "_core.split": {"Split": SimpleNamespace},
    "_torch.hiding": {
        "HidingSlots": dict,
        "_parameters_with_resting": _PLAIN_PARAMETERS,
        "_show": _NO_OP_HOOK,
        "_conceal": _NO_OP_HOOK,
        "_finish_saving": _NO_OP_HOOK,
        "_show_for_loading": _NO_OP_HOOK,
        "_refuse_wider_dtype": _NO_OP_HOOK,
    },
    "_torch.resting": {"_rebuild": _rebuild_weight},
    "_torch.weight_norm": {"PlainWeightNorm": _WeightNorm, "PlainWeightNormHook": WeightNorm},
    "_torch.wrapper": {"_drop_inner_prefix": _NO_OP_HOOK, "_finish_loading": _NO_OP_HOOK},
}


def register_old_modules() -> None:
    """Make the removed modules importable."""
    for path, members in _SUBSTITUTES.items():
        add_to_old_module(path, members)


def upgrade(net: nn.Module) -> dict[str, object]:
    """Remove the old records from ``net``, which has just been unpickled, and return their content in format 2."""
    attributes = vars(net)
    slots = attributes.pop("_slots")
    split = attributes.pop("_split")
    del attributes["_gate"]
    for layer in (net, *attributes["_modules"]["module"].modules()):
        _remove_old_overrides(layer)
    if split is None:
        vector = attributes["_parameters"]["flat_param"]
        split_state = None
    else:
        vector = split.vector
        split_state = {key: tuple(piece) for key, piece in split.pieces.items()}, split.was_trainable
    # Format 2 fixes these keys: "overlays" are the call hooks, and "forms" the weight specs.
    return {
        "format": 2,
        "children": attributes["_modules"],
        "registry": attributes["_parameters"],
        "overlays": attributes.pop("_overlays"),
        "released": attributes.pop("_released"),
        "weights": {
            "vector": vector,
            "layout": slots.layout,
            "forms": {name: tuple(spec) for name, spec in slots.forms.items()},
            "frozen": sorted(slots.frozen),
            "grad_mask": attributes.pop("_grad_mask"),
            "split": split_state,
        },
    }


def _remove_old_overrides(layer: nn.Module) -> None:
    """Remove the hooks, and the ``partial`` in place of ``parameters()``, that release 0.1.0 put on ``layer``."""
    drop_hooks(layer, _NO_OP_HOOK)
    override = vars(layer).get("parameters")
    if getattr(override, "func", None) is _PLAIN_PARAMETERS:
        del vars(layer)["parameters"]
