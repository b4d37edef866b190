"""Selected entries of one parameter, by their positions in the flat vector."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """What one selector picks from one parameter."""

    name: str  # of the parameter
    shape: torch.Size  # of the selected entries
    # The entries' positions in the vector, in row-major order: a slice if they are adjacent, else a 1-D index.
    where: slice | Tensor

    def read(self, vector: Tensor) -> Tensor:
        """Return the entries, contiguous: as a view if they are adjacent, else as a copy."""
        if isinstance(self.where, slice):
            return vector[self.where].view(self.shape)
        return vector.index_select(0, self.where).view(self.shape)

    def write(self, vector: Tensor, values: Tensor) -> None:
        vector[self.where] = values.reshape(-1)

    def positions(self) -> Tensor:
        """Return ``where`` as a 1-D index on the CPU."""
        if isinstance(self.where, slice):
            return torch.arange(self.where.start, self.where.stop, device="cpu")
        return self.where.cpu()

    def to(self, device: torch.device) -> "Piece":
        return self if isinstance(self.where, slice) else self._replace(where=self.where.to(device))

    def relative_to(self, start: int) -> "Piece":
        """Return the same entries, with their positions counted from ``start``."""
        if isinstance(self.where, slice):
            return self._replace(where=slice(self.where.start - start, self.where.stop - start))
        return self._replace(where=self.where - start)


def piece_at(name: str, positions: Tensor) -> Piece:
    """Return the piece that holds ``vector[positions]``."""
    flat = positions.flatten()
    if (flat.diff() == 1).all():
        return Piece(name, positions.shape, slice(int(flat[0]), int(flat[-1]) + 1))
    return Piece(name, positions.shape, flat)


def check_disjoint(pieces: Iterable[Piece]) -> None:
    """Raise if an entry is selected twice, by two pieces or within one."""
    by_name = defaultdict(list)
    for piece in pieces:
        by_name[piece.name].append(piece)
    for name, group in by_name.items():
        if len(group) == 1 and isinstance(group[0].where, slice):
            continue
        positions = torch.cat([piece.positions() for piece in group])
        if repeats := len(positions) - len(positions.unique()):
            raise ValueError(
                f"the selectors overlap: {repeats} entries of {name!r} are selected twice. Select each entry "
                "once; net.mask(a) & ~net.mask(b) takes b out of a."
            )
