"""Carry optimizer state from one selection to the next.

Entries that joined at different times have different step counts, and an optimizer keeps one count per tensor.
So a piece is cut into cohorts, each of entries with the same counts, and each cohort is a tensor to the optimizer.
"""

import copy
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._slices.pieces import Piece, piece_at
from .._torch.optimizers import COUNTERS

OptimizerState = dict[str, Any]


class Cohort(NamedTuple):
    piece: Piece
    state: OptimizerState  # empty: as in a fresh optimizer


class _Source(NamedTuple):
    """Entries of a new piece that an old cohort holds."""

    cohort: Cohort
    here: Tensor  # their places in the new piece
    there: Tensor  # and in the cohort


def carry(piece: Piece, old: Sequence[Cohort], *, keep_whole: bool) -> list[Cohort]:
    """Cut ``piece`` into cohorts, with the state that its entries have in ``old``, the cohorts of its tensor.

    With ``keep_whole`` there is one cohort, in which the entries that join have zero state.
    """
    old = [cohort for cohort in old if cohort.state]
    if not old or not piece.shape.numel():
        return [Cohort(piece, {})]
    positions = piece.positions()
    for cohort in old:
        if cohort.piece.shape == piece.shape and torch.equal(cohort.piece.positions(), positions):
            return [Cohort(piece, cohort.state)]

    alike: dict[Hashable, list[_Source]] = defaultdict(list)
    joining = torch.ones_like(positions, dtype=torch.bool)
    for cohort in old:
        here, there = _common(positions, cohort.piece.positions())
        if len(here):
            alike[None if keep_whole else _signature(cohort)].append(_Source(cohort, here, there))
            joining[here] = False
    cohorts = []
    for sources in alike.values():
        members = torch.full_like(joining, keep_whole)
        members[torch.cat([source.here for source in sources])] = True
        part = _part(piece, positions, members)
        cohorts.append(Cohort(part, _gather(part, members, sources)))
    if joining.any() and not (keep_whole and cohorts):
        cohorts.append(Cohort(_part(piece, positions, joining), {}))
    return cohorts


def _common(positions: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    ordered, order = others.sort()
    nearest = torch.searchsorted(ordered, positions).clamp(max=len(ordered) - 1)
    here = (ordered[nearest] == positions).nonzero()[:, 0]
    return here, order[nearest[here]]


def _per_entry(cohort: Cohort, key: str) -> bool:
    """Per-entry state is told from a counter by its shape, or by name if the tensor itself is a scalar."""
    value = cohort.state[key]
    return isinstance(value, Tensor) and (value.dim() > 0 or not (cohort.piece.shape or key in COUNTERS))


def _signature(cohort: Cohort) -> Hashable:
    """Equal for cohorts that can share a tensor."""
    signature: list[Hashable] = []
    for key, value in sorted(cohort.state.items()):
        if not _per_entry(cohort, key):
            signature.append((key, value.item() if isinstance(value, Tensor) else repr(value)))
        else:  # statistics of rows or columns belong to one cohort
            signature.append(key if value.shape == cohort.piece.shape else id(value))
    return tuple(signature)


def _part(piece: Piece, positions: Tensor, members: Tensor) -> Piece:
    """The ``members`` of ``piece``, with as many dimensions if they form a block of it, else flat."""
    if members.all():
        return piece
    grid = members.view(piece.shape)
    block = [int(grid.movedim(dim, 0).reshape(size, -1).any(1).sum()) for dim, size in enumerate(piece.shape)]
    chosen = positions[members]
    return piece_at(piece.name, chosen.view(block) if torch.Size(block).numel() == len(chosen) else chosen)


def _gather(part: Piece, members: Tensor, sources: Sequence[_Source]) -> OptimizerState:
    first, place = sources[0].cohort, members.cumsum(0) - 1
    state = {}
    for key, value in first.state.items():
        if not _per_entry(first, key):
            state[key] = copy.deepcopy(value)
            continue
        if value.dim() != len(first.piece.shape) or any(
            size not in (1, full) for size, full in zip(value.shape, first.piece.shape, strict=True)
        ):
            raise _cannot_carry(key, part)
        gathered = value.new_zeros(part.shape.numel())
        for cohort, here, there in sources:
            gathered[place[here]] = cohort.state[key].expand(cohort.piece.shape).reshape(-1)[there]
        state[key] = _factor(gathered.view(part.shape), key, value, first.piece, part)
    return state


def _factor(gathered: Tensor, key: str, before: Tensor, old: Piece, new: Piece) -> Tensor:
    """Shrink the dimensions that the optimizer keeps as statistics, as Adafactor does rows and columns."""
    dims = [dim for dim, size in enumerate(before.shape) if size != old.shape[dim]]
    if key in ("row_var", "col_var"):  # Adafactor's, told by name because a dimension of 1 hides them
        dims = [before.dim() - (1 if key == "row_var" else 2)]
    if (dims or key == "variance") and len(new.shape) != len(old.shape):
        raise _cannot_carry(key, new)
    factor = gathered
    for dim in dims:
        factor = factor.narrow(dim, 0, 1)
    if dims and not torch.equal(factor.expand(new.shape), gathered):
        raise _cannot_carry(key, new)
    return factor.clone()


def _cannot_carry(key: str, part: Piece) -> ValueError:
    return ValueError(
        f"groups changes the shape of the selection in {part.name!r}, and the optimizer's {key!r} is not kept per "
        "entry, so it cannot follow. Add or drop whole rows or columns only, or make a new MaskedOptimizer."
    )
