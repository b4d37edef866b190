"""Selected entries of one parameter."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    name: str
    shape: torch.Size
    # The entries' places in the vector, row-major: a slice if they lie side by side, else a 1-D index.
    where: slice | Tensor

    def read(self, vector: Tensor) -> Tensor:
        """A view if the entries lie side by side, else a copy. Contiguous either way."""
        where = self.where
        return (vector[where] if isinstance(where, slice) else vector.index_select(0, where)).view(self.shape)

    def write(self, vector: Tensor, values: Tensor) -> None:
        vector[self.where] = values.reshape(-1)

    def positions(self) -> Tensor:
        where = self.where
        return torch.arange(where.start, where.stop, device="cpu") if isinstance(where, slice) else where.cpu()

    def to(self, device: torch.device) -> "Piece":
        return self if isinstance(self.where, slice) else self._replace(where=self.where.to(device))

    def relative_to(self, start: int) -> "Piece":
        """The same entries, counted from ``start``."""
        where = self.where
        moved = slice(where.start - start, where.stop - start) if isinstance(where, slice) else where - start
        return self._replace(where=moved)


def piece_at(name: str, positions: Tensor) -> Piece:
    """The piece that holds ``vector[positions]``."""
    flat = positions.flatten()
    if (flat.diff() == 1).all():
        return Piece(name, positions.shape, slice(int(flat[0]), int(flat[-1]) + 1))
    return Piece(name, positions.shape, flat)


def check_disjoint(pieces: Iterable[Piece]) -> None:
    by_name = defaultdict(list)
    for piece in pieces:
        by_name[piece.name].append(piece)
    for name, same in by_name.items():
        if len(same) == 1 and isinstance(same[0].where, slice):
            continue
        positions = torch.cat([piece.positions() for piece in same])
        if repeats := len(positions) - len(positions.unique()):
            raise ValueError(
                f"the selectors overlap: {repeats} entries of {name!r} are selected twice. Select each entry "
                "once; net.mask(a) & ~net.mask(b) takes b out of a."
            )
