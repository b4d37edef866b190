"""What the pickle of a whole model holds. This is a stored format, so its keys are fixed."""

from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn

from .._backward.attachments import BackwardRule
from .._selection.layout import Layout, Piece
from .._split.history import LayerHistory
from .._torch.modules import ParameterSlots
from .specs import WeightSpec, WeightSpecs
from .vector import GradMask, Vector
from .vector_split import VectorSplit

FORMAT = 2

# Named tuples are stored as plain ones, so that a pickle names no private class.
_StoredSpec = tuple[torch.dtype, bool]
_StoredPiece = tuple[str, torch.Size, slice | Tensor]


class StoredStorage(TypedDict):
    vector: nn.Parameter
    layout: Layout
    forms: dict[str, _StoredSpec]  # each weight's WeightSpec, by name
    frozen: list[str]
    grad_mask: Tensor | None
    split: tuple[dict[str, _StoredPiece], bool] | None  # VectorSplit's pieces and was_trainable
    token: set[object]  # never read: see Vector.start_pickling


class PickledState(TypedDict):
    """The state of a ``Runner``."""

    format: int
    weights: StoredStorage
    released: bool
    children: dict[str, nn.Module]
    registry: dict[str, Tensor]
    overlays: list[BackwardRule]  # the backward rules
    history: NotRequired[list[tuple[nn.Module, LayerHistory]]]  # release 0.2.0 did not write it


def as_plain_data(storage: Vector) -> StoredStorage:
    """Return what a pickle holds for ``storage``."""
    split = None
    if storage.split is not None:
        pieces = {key: (piece.name, piece.shape, piece.where) for key, piece in storage.split.pieces.items()}
        split = pieces, storage.split.was_trainable
    return {
        "vector": storage.vector,
        "layout": storage.layout,
        "forms": {name: (spec.dtype, spec.channels_last) for name, spec in storage.specs.by_name.items()},
        "frozen": sorted(storage.frozen),
        "grad_mask": None if storage.grad_mask is None else storage.grad_mask.frozen,
        "split": split,
        "token": storage.start_pickling(),
    }


def from_plain_data(stored: StoredStorage, module: nn.Module | None, registry: ParameterSlots) -> Vector:
    """Return a storage that has taken over the weights of ``module``, which is None after ``unflatten``."""
    layout = stored["layout"]
    specs = WeightSpecs(layout, {name: WeightSpec(*spec) for name, spec in stored["forms"].items()})
    weights = {} if module is None else {name: module.get_parameter(name) for name in layout.shapes}
    storage = Vector(registry, layout, specs, weights)
    storage.frozen = set(stored["frozen"])
    storage.released = module is None
    if stored["grad_mask"] is not None:
        storage.grad_mask = GradMask(stored["grad_mask"])
    if stored["split"] is not None:
        pieces, was_trainable = stored["split"]
        storage.split = VectorSplit(layout, {key: Piece(*piece) for key, piece in pieces.items()}, was_trainable)
        for key in pieces:
            parameter = registry[key]
            assert isinstance(parameter, nn.Parameter)
            storage.split.parameters[key] = parameter
    storage.link(stored["vector"])
    return storage
