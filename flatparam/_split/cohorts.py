"""Carry optimizer state from one selection to the next.

Entries that were selected at different times have different step counts, but an optimizer keeps one count per tensor.
So each selected piece is divided into cohorts, whose entries have the same counts, and the optimizer gets one tensor
per cohort.
"""

import copy
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._selection.layout import Piece, piece_at
from .._torch.optimizers import SCALAR_STATE_KEYS

# The dimension that Adafactor reduces in each statistic. The shapes cannot tell if that dimension has size 1 anyway.
_ADAFACTOR_REDUCED_DIM = {"row_var": -1, "col_var": -2}


class Cohort(NamedTuple):
    """Entries that are one tensor to the optimizer, with the optimizer's state for that tensor."""

    piece: Piece
    state: dict[str, object]  # empty before the first step


class _Overlap(NamedTuple):
    """The entries that a new piece shares with an old cohort, as indices into each of them, flattened."""

    cohort: Cohort
    in_piece: Tensor
    in_cohort: Tensor


def divide_into_cohorts(piece: Piece, old_cohorts: Sequence[Cohort], *, keep_whole: bool) -> list[Cohort]:
    """Return the cohorts of ``piece``, with the state that their entries have in the same parameter's ``old_cohorts``.

    With ``keep_whole`` there is only one cohort, in which the newly selected entries have zero state.
    """
    old_cohorts = [cohort for cohort in old_cohorts if cohort.state]
    if not old_cohorts or not piece.shape.numel():
        return [Cohort(piece, {})]
    positions = piece.positions()
    for cohort in old_cohorts:
        if cohort.piece.shape == piece.shape and torch.equal(cohort.piece.positions(), positions):
            return [Cohort(piece, cohort.state)]

    mergeable: dict[Hashable, list[_Overlap]] = defaultdict(list)
    is_new = torch.ones_like(positions, dtype=torch.bool)
    for cohort in old_cohorts:
        overlap = _find_overlap(positions, cohort)
        if len(overlap.in_piece):
            mergeable[None if keep_whole else _merge_key(cohort)].append(overlap)
            is_new[overlap.in_piece] = False

    cohorts = []
    for overlaps in mergeable.values():
        is_member = torch.full_like(is_new, keep_whole)
        is_member[torch.cat([overlap.in_piece for overlap in overlaps])] = True
        part = _sub_piece(piece, positions, is_member)
        cohorts.append(Cohort(part, _gather_state(part, is_member, overlaps)))
    if is_new.any() and not (keep_whole and cohorts):
        cohorts.append(Cohort(_sub_piece(piece, positions, is_new), {}))
    return cohorts


def _find_overlap(positions: Tensor, cohort: Cohort) -> _Overlap:
    ordered, order = cohort.piece.positions().sort()
    nearest = torch.searchsorted(ordered, positions).clamp(max=len(ordered) - 1)
    (in_piece,) = (ordered[nearest] == positions).nonzero(as_tuple=True)
    return _Overlap(cohort, in_piece, order[nearest[in_piece]])


def _per_entry_state(cohort: Cohort) -> dict[str, Tensor]:
    """Return the state that belongs to entries, rows or columns, without counters such as ``step``."""
    per_entry = {}
    for key, value in cohort.state.items():
        # If the cohort itself is a scalar, only the key tells a counter from per-entry state.
        is_scalar_entry = not cohort.piece.shape and key not in SCALAR_STATE_KEYS
        if isinstance(value, Tensor) and (value.dim() > 0 or is_scalar_entry):
            per_entry[key] = value
    return per_entry


def _merge_key(cohort: Cohort) -> Hashable:
    """Return a value that is equal for cohorts that can share one tensor."""
    per_entry = _per_entry_state(cohort)
    parts: list[Hashable] = []
    for key, value in sorted(cohort.state.items()):
        if key not in per_entry:
            parts.append((key, value.item() if isinstance(value, Tensor) else repr(value)))
        elif per_entry[key].shape == cohort.piece.shape:
            parts.append(key)
        else:  # statistics of rows or columns cannot be merged with another cohort's
            parts.append(id(value))
    return tuple(parts)


def _sub_piece(piece: Piece, positions: Tensor, is_member: Tensor) -> Piece:
    """Return the members of ``piece``. They keep its number of dimensions if they form a block, and else are 1-D."""
    if is_member.all():
        return piece
    grid = is_member.view(piece.shape)
    # Along each dimension, count the indices that have a member.
    block_shape = [int(grid.movedim(dim, 0).reshape(size, -1).any(1).sum()) for dim, size in enumerate(piece.shape)]
    members = positions[is_member]
    if torch.Size(block_shape).numel() == len(members):
        members = members.view(block_shape)
    return piece_at(piece.name, members)


def _gather_state(part: Piece, is_member: Tensor, overlaps: Sequence[_Overlap]) -> dict[str, object]:
    """Return the state of the new cohort ``part``, collected from the old cohorts that it overlaps."""
    first = overlaps[0].cohort
    index_in_part = is_member.cumsum(0) - 1
    per_entry = _per_entry_state(first)
    state = {key: value if key in per_entry else copy.deepcopy(value) for key, value in first.state.items()}
    for key, value in per_entry.items():
        if not _expands_to(value, first.piece.shape):
            raise _cannot_carry(key, part)
        gathered = value.new_zeros(part.shape.numel())
        for cohort, in_piece, in_cohort in overlaps:
            old_values = _per_entry_state(cohort)[key].expand(cohort.piece.shape).reshape(-1)
            gathered[index_in_part[in_piece]] = old_values[in_cohort]
        state[key] = _reduce_like(gathered.view(part.shape), key, value, first.piece, part)
    return state


def _expands_to(value: Tensor, shape: torch.Size) -> bool:
    return value.dim() == len(shape) and all(size in (1, full) for size, full in zip(value.shape, shape, strict=True))


def _reduce_like(gathered: Tensor, key: str, old_value: Tensor, old: Piece, new: Piece) -> Tensor:
    """Return ``gathered`` with size 1 in the dimensions that the optimizer reduces, as it has in ``old_value``."""
    if key in _ADAFACTOR_REDUCED_DIM:
        dims = [old_value.dim() + _ADAFACTOR_REDUCED_DIM[key]]
    else:
        dims = [dim for dim, size in enumerate(old_value.shape) if size != old.shape[dim]]
    # Adafactor keeps "variance" for a vector and factors for a matrix, so neither can turn into the other.
    if (dims or key == "variance") and len(new.shape) != len(old.shape):
        raise _cannot_carry(key, new)
    reduced = gathered
    for dim in dims:
        reduced = reduced.narrow(dim, 0, 1)
    if dims and not torch.equal(reduced.expand(new.shape), gathered):
        raise _cannot_carry(key, new)
    return reduced.clone()


def _cannot_carry(key: str, part: Piece) -> ValueError:
    return ValueError(
        f"groups changes the shape of the selection in {part.name!r}, and the optimizer's {key!r} is not kept per "
        "entry, so it cannot follow. Add or drop whole rows or columns only, or make a new MaskedOptimizer."
    )
