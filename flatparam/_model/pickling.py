"""A storage as it stands in a whole model's pickle. This is a stored format."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._slices.pieces import Piece
from .grad_mask import GradMask
from .specs import WeightSpec, WeightSpecs
from .split import VectorSplit
from .storage import VectorStorage

FORMAT = 2


def as_plain_data(storage: VectorStorage) -> dict[str, Any]:
    split = storage.split
    return {
        "vector": storage.vector,
        "layout": storage.layout,
        "forms": {name: tuple(spec) for name, spec in storage.specs.by_name.items()},
        "frozen": sorted(storage.frozen),
        "grad_mask": storage.grad_mask and storage.grad_mask.frozen,
        "split": split and ({key: tuple(piece) for key, piece in split.pieces.items()}, split.was_trainable),
        "token": storage.start_pickling(),
    }


def from_plain_data(stored: Mapping[str, Any], module: nn.Module | None, registry: dict[str, Any]) -> VectorStorage:
    """A storage that has taken over the weights of ``module``, which is None if it had been handed back."""
    layout = stored["layout"]
    specs = WeightSpecs(layout, {name: WeightSpec(*spec) for name, spec in stored["forms"].items()})
    weights = {} if module is None else {name: module.get_parameter(name) for name in layout.shapes}
    storage = VectorStorage(registry, layout, specs, weights)
    storage.frozen, storage.released = set(stored["frozen"]), module is None
    if stored["grad_mask"] is not None:
        storage.grad_mask = GradMask(stored["grad_mask"])
    if stored["split"] is not None:
        pieces, was_trainable = stored["split"]
        storage.split = VectorSplit(layout, {key: Piece(*piece) for key, piece in pieces.items()}, was_trainable)
        storage.split.parameters = {key: registry[key] for key in pieces}
    storage.link(stored["vector"])
    return storage
