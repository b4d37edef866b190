"""Convert a MaskedOptimizer's selection to and from its ``state_dict``, in values that ``weights_only`` can load."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from .._slices.history import LayerHistory
from .._slices.layout import Layout, start_of
from .._slices.pieces import Piece
from .._torch.optimizers import Options

FORMAT = 1


class StoredPiece(TypedDict):
    """A ``Piece``, with row-major positions counted within its parameter. Checkpoints hold these keys."""

    name: str
    of: list[int]  # the parameter's shape
    shape: list[int]
    start: NotRequired[int]  # if the entries are contiguous
    index: NotRequired[Tensor]  # otherwise


class StoredSelection(TypedDict):
    format: int
    pieces: list[StoredPiece]
    declared: list[Options]  # each group's options as the user gave them, before any scheduler
    # The rest is only for an ordinary model, where ``pieces`` are the cohorts within these leaves.
    leaves: NotRequired[list[list[StoredPiece]]]  # by group
    history: NotRequired[dict[str, LayerHistory]]  # by the layer's path
    unrounded: NotRequired[list[Tensor]]  # each leaf's values, if they have a wider dtype than the weights


def store_selection(pieces: Sequence[Piece], declared: list[Options], layout: Layout) -> StoredSelection:
    return {"format": FORMAT, "pieces": [store_piece(piece, layout) for piece in pieces], "declared": declared}


def restore_pieces(selection: StoredSelection, layout: Layout) -> list[Piece]:
    """Return the pieces of ``selection`` in a vector with this ``layout``. Raise if they do not fit it."""
    if selection["format"] != FORMAT:
        raise ValueError(
            f"state_dict has format {selection['format']}, and this release reads {FORMAT}. Upgrade flatparam."
        )
    return [restore_piece(stored, layout) for stored in selection["pieces"]]


def store_piece(piece: Piece, layout: Layout) -> StoredPiece:
    stored: StoredPiece = {"name": piece.name, "of": list(layout.shapes[piece.name]), "shape": list(piece.shape)}
    where = piece.relative_to(start_of(layout, piece.name)).where
    if isinstance(where, slice):
        stored["start"] = where.start
    else:
        stored["index"] = where
    return stored


def restore_piece(stored: StoredPiece, layout: Layout) -> Piece:
    name = stored["name"]
    if layout.shapes.get(name) != tuple(stored["of"]):
        raise ValueError(
            f"state_dict trains {name!r}, of shape {tuple(stored['of'])}, which this model lacks. "
            "Build the model with the architecture that saved it."
        )
    shape = torch.Size(stored["shape"])
    where = stored["index"] if "index" in stored else slice(stored["start"], stored["start"] + shape.numel())
    return Piece(name, shape, where).relative_to(-start_of(layout, name))
