"""The selection, as it is stored in an optimizer checkpoint: plain values, so ``weights_only`` loads it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._slices.layout import Layout, start_of
from .._slices.pieces import Piece

FORMAT = 1


def store(pieces: Sequence[Piece], layout: Layout) -> dict[str, Any]:
    """Places are counted within each parameter, row-major, from ``start`` on or as listed in ``index``."""
    stored = []
    for piece in pieces:
        where = piece.relative_to(start_of(layout, piece.name)).where
        place = {"start": where.start} if isinstance(where, slice) else {"index": where}
        stored.append({"name": piece.name, "of": list(layout.shapes[piece.name]), "shape": list(piece.shape), **place})
    return {"format": FORMAT, "pieces": stored}


def restore(state_dict: Mapping[str, Any], layout: Layout) -> list[Piece]:
    if "selection" not in state_dict:
        raise ValueError(
            f"state_dict has the keys {list(state_dict)[:4]} and no 'selection', so no MaskedOptimizer saved it. "
            "Load it into the kind of optimizer that did."
        )
    selection = state_dict["selection"]
    if selection["format"] != FORMAT:
        raise ValueError(
            f"state_dict has format {selection['format']}, and this release reads {FORMAT}. Upgrade flatparam."
        )
    pieces = []
    for stored in selection["pieces"]:
        name, shape = stored["name"], torch.Size(stored["shape"])
        if layout.shapes.get(name) != tuple(stored["of"]):
            raise ValueError(
                f"state_dict trains {name!r}, of shape {tuple(stored['of'])}, which this model's vector lacks. "
                "Build the model with the architecture that saved it."
            )
        where = stored["index"] if "index" in stored else slice(stored["start"], stored["start"] + shape.numel())
        pieces.append(Piece(name, shape, where).relative_to(-start_of(layout, name)))
    return pieces
