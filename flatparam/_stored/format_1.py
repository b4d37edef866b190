"""Open whole models that were pickled in format 1, which named the private classes of release 0.1.0.

Each module that has gone since is stood in for here. Its classes load as plain records, the layers' weights as
ordinary parameters, and ``upgrade`` turns the records into the state that a model is pickled with today.
"""

from collections import namedtuple
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._torch.modules import drop_hooks
from .moved import add_to_old_module
from .names import stored

_Piece = namedtuple("_Piece", "name shape where")
_Form = namedtuple("_Form", "dtype channels_last")


@stored("retired hook")
class _RetiredHook:
    """Stands for the hooks that hid the weights. It stays on a wrapped module that was pickled alone."""

    def __call__(self, *args: Any) -> None:
        pass


_retired_hook, _parameters = _RetiredHook(), nn.Module.parameters


def _weight(name: str, vector: Tensor, start: int, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(vector.data[start : start + shape.numel()].view(shape).to(dtype))


_HOOKS = "_show", "_conceal", "_finish_saving", "_show_for_loading", "_refuse_wider_dtype"
# By module and name: what to load in its place.
_GONE: dict[str, dict[str, Any]] = {
    "_core.gate": {"Gate": SimpleNamespace},
    "_core.grad_mask": {"GradMask": lambda frozen: frozen},
    "_core.pieces": {"Piece": _Piece},
    "_core.slots": {"Slots": SimpleNamespace, "Form": _Form},
    "_core.split": {"Split": SimpleNamespace},
    "_torch.hiding": {"HidingSlots": dict, "_parameters_with_resting": _parameters}
    | dict.fromkeys(_HOOKS, _retired_hook),
    "_torch.resting": {"_rebuild": _weight},
    "_torch.weight_norm": {"PlainWeightNorm": _WeightNorm, "PlainWeightNormHook": WeightNorm},
    "_torch.wrapper": dict.fromkeys(["_drop_inner_prefix", "_finish_loading"], _retired_hook),
}


def register_old_modules() -> None:
    for path, names in _GONE.items():
        add_to_old_module(path, names)


def upgrade(net: nn.Module) -> dict[str, Any]:
    """Take the old records out of ``net``, which has just been unpickled, and give their content in format 2."""
    attributes = vars(net)
    slots, split, _ = (attributes.pop(key) for key in ("_slots", "_split", "_gate"))
    for layer in (net, *attributes["_modules"]["module"].modules()):
        drop_hooks(layer, _retired_hook)
        if getattr(vars(layer).get("parameters"), "func", None) is _parameters:
            del vars(layer)["parameters"]
    return {
        "format": 2,
        "children": attributes["_modules"],
        "registry": attributes["_parameters"],
        "overlays": attributes.pop("_overlays"),
        "released": attributes.pop("_released"),
        "weights": {
            "vector": attributes["_parameters"]["flat_param"] if split is None else split.vector,
            "layout": slots.layout,
            "forms": {name: tuple(form) for name, form in slots.forms.items()},
            "frozen": sorted(slots.frozen),
            "grad_mask": attributes.pop("_grad_mask"),
            "split": split and ({key: tuple(piece) for key, piece in split.pieces.items()}, split.was_trainable),
        },
    }
