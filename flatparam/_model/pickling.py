"""A storage as it stands in a whole model's pickle. This is a stored format."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._slices.pieces import Piece
from .grad_mask import GradMask
from .specs import Form, Forms
from .split import Split
from .storage import Storage

FORMAT = 2


def as_plain_data(storage: Storage) -> dict[str, Any]:
    split = storage.split
    return {
        "vector": storage.vector,
        "layout": storage.layout,
        "forms": {name: tuple(form) for name, form in storage.forms.by_name.items()},
        "frozen": sorted(storage.frozen),
        "grad_mask": storage.grad_mask and storage.grad_mask.frozen,
        "split": split and ({key: tuple(piece) for key, piece in split.pieces.items()}, split.was_trainable),
        "token": storage.start_pickling(),
    }


def from_plain_data(stored: Mapping[str, Any], module: nn.Module | None, registry: dict[str, Any]) -> Storage:
    """A storage that has taken over the weights of ``module``, which is None if it had been handed back."""
    layout = stored["layout"]
    forms = Forms(layout, {name: Form(*form) for name, form in stored["forms"].items()})
    weights = {} if module is None else {name: module.get_parameter(name) for name in layout.shapes}
    storage = Storage(registry, layout, forms, weights)
    storage.frozen, storage.released = set(stored["frozen"]), module is None
    if stored["grad_mask"] is not None:
        storage.grad_mask = GradMask(stored["grad_mask"])
    if stored["split"] is not None:
        pieces, was_trainable = stored["split"]
        storage.split = Split(layout, {key: Piece(*piece) for key, piece in pieces.items()}, was_trainable)
        storage.split.parameters = {key: registry[key] for key in pieces}
    storage.link(stored["vector"])
    return storage
