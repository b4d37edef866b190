"""A rule for each tensor or slice of the vector, as ``torch.optim`` has parameter groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import describe
from .._flat.module import FlatModule, runner_of
from .._ranks import Shard
from .._selection.layout import Piece, check_disjoint
from .._selection.selectors import Resolver, Selector, check_not_empty
from .._torch.types import PyTree
from .base import Rule, RuleForCompiler, StateMap, UpdateRule, as_update_rule, check_rule
from .joined import TensorUpdate, broadcasts_to, update_all
from .state import COUNT, Counts, RuleState, is_counting, steps_taken, with_count, with_int_count


def grouped(net: FlatModule, groups: Sequence[tuple[Selector | Sequence[Selector], Rule]]) -> Rule:
    """Run each rule on each tensor or slice that its selector matches, shaped as ``split`` shapes it.

    The other entries stay as they are, and cost no state. A hyperparameter that is a tensor broadcasts against each
    of its rule's tensors.

    Args:
        net: The FlatModule whose layout the selectors refer to.
        groups: Pairs of a selector, or a list of them, and a rule. No two may select the same entry.

    >>> net = fp.flatten(nn.Linear(1, 2))
    >>> rule = fp.grouped(net, [(fp.select("weight")[0], fp.sgd(1.0)), ("bias", fp.sgd(0.5))])
    >>> fp.unroll(lambda w, _: w.sum(), torch.zeros(4), [None], rule).vector
    tensor([-1.0000,  0.0000, -0.5000, -0.5000])
    """
    if not isinstance(net, FlatModule):
        raise TypeError(f"net must be a FlatModule, got {describe(net)}. Use fp.flatten(model).")
    if not (isinstance(groups, list | tuple) and groups and all(_is_pair(group) for group in groups)):
        raise TypeError(f"groups must be a list of (selector, rule) pairs, got {describe(groups)}.")
    resolver = Resolver(net.layout, net.module)
    pairs = []
    for selector, rule in groups:
        check_rule(rule, f"the rule for {selector!r}")
        for piece in resolver.each_piece(selector):
            _check_fit(as_update_rule(rule), piece, selector)
            pairs.append((piece, rule))
    check_disjoint(check_not_empty([piece for piece, _ in pairs], [selector for selector, _ in groups]))
    return grouped_by_pieces(net, pairs)


def grouped_by_pieces(net: FlatModule, pairs: Sequence[tuple[Piece, Rule]]) -> Rule:
    device = runner_of(net).vector.parameter.device
    parts = [
        GroupedPart(label_of(piece), piece.shape, piece.to(device).where, as_update_rule(rule)) for piece, rule in pairs
    ]
    return Grouped(net.layout.numel, parts)


def _is_pair(group: object) -> bool:
    return isinstance(group, list | tuple) and len(group) == 2


def _check_fit(rule: UpdateRule, piece: Piece, selector: object) -> None:
    for inner in rule.innermost_rules():
        if inner.needs_matrix and len(piece.shape) < 2:
            raise ValueError(
                f"muon works on matrices and convolution filters, but {selector!r} gives it {piece.name!r}, in the "
                f"shape {tuple(piece.shape)}. Give that to another rule, such as fp.adamw."
            )
        for name, value in inner.hyperparameters().items():
            if inner.is_built_in and isinstance(value, Tensor) and not broadcasts_to(value.shape, piece.shape):
                raise ValueError(
                    f"{name} must broadcast against {piece.name!r}, of shape {tuple(piece.shape)}, got "
                    f"{describe(value)}. Within grouped, give each tensor its own rule and its own values."
                )


def label_of(piece: Piece) -> str:
    """Return the key of the piece's state, which does not depend on the order of the groups."""
    first = piece.where.start if isinstance(piece.where, slice) else int(piece.where[0])
    return f"{piece.name}@{first}"


class GroupedPart(NamedTuple):
    """One tensor or slice, and its rule."""

    label: str
    shape: torch.Size
    where: slice | Tensor  # in the vector
    rule: UpdateRule


@dataclass(frozen=True, eq=False)
class Grouped(UpdateRule):
    """The vector is split once and joined once. A slice for each part would make a whole vector in its backward."""

    numel: int
    parts: list[GroupedPart]

    def init(self, vector: Tensor) -> RuleState:
        pairs = zip(self.parts, self._read_parts(vector, self._segments(vector)), strict=True)
        return {"parts": {part.label: part.rule.init(values) for part, values in pairs}}

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, RuleState]:
        return self.step_onto(None, vector, grad, state, inplace)

    def step_onto(
        self, fill: Tensor | None, vector: Tensor, grad: Tensor, state: PyTree, inplace: bool
    ) -> tuple[Tensor, RuleState]:
        """``step``, where the entries that are in no part come from ``fill`` if there is one.

        Under sharding it is zero outside this rank's entries, so that the sum over the ranks counts each entry once.
        """
        parts = self.parts
        segments = self._segments(vector)
        inputs = zip(
            parts, self._read_parts(vector, segments), self._read_parts(grad, self._segments(grad)), strict=True
        )
        self.check_state(state)
        updates = [TensorUpdate(part.rule, values, g, state["parts"][part.label]) for part, values, g in inputs]
        moved_parts = []
        states = {}
        for part, (moved, part_state) in zip(parts, update_all(updates, inplace), strict=True):
            if moved.shape != part.shape:
                raise ValueError(
                    f"the rule for {part.label!r} turned the shape {tuple(part.shape)} into {tuple(moved.shape)}. Give "
                    "each tensor hyperparameter a shape that broadcasts to that of every tensor in its group."
                )
            moved_parts.append(moved)
            states[part.label] = part_state
        vector = self._write_parts(segments if fill is None else self._segments(fill), moved_parts)
        new_state = {"parts": states}
        return vector, with_count(new_state, steps_taken(state) + 1) if is_counting(state) else new_state

    def check_state(self, state: PyTree) -> None:
        if "parts" not in state or sorted(state["parts"]) != sorted([label for label, *_ in self.parts]):
            raise ValueError(f"state must come from a grouped rule with the same {len(self.parts)} tensors or slices.")

    def for_compiler(self, state: PyTree, vector: Tensor) -> RuleForCompiler:
        """Unlike the other wrappers, this one gives each child a state of its own."""
        self.check_state(state)
        steps = {  # vector[0] stands for a 0-D part
            part.label: part.rule.for_compiler(state["parts"][part.label], vector if part.shape else vector[0])
            for part in self.parts
        }
        rule = Grouped(self.numel, [part._replace(rule=steps[part.label].rule) for part in self.parts])
        counts: Counts = {"parts": {label: step.next_counts for label, step in steps.items() if step.next_counts}}
        if is_counting(state):
            counts[COUNT] = steps_taken(state) + 1
        return RuleForCompiler(rule, {"parts": {label: step.state for label, step in steps.items()}}, counts)

    def _segments(self, vector: Tensor) -> dict[int, Tensor]:
        """Split ``vector`` at the ends of each contiguous part. Return the segments by where they start."""
        if vector.shape != (self.numel,):
            raise ValueError(f"vector must have the {self.numel} entries of grouped's net, got {describe(vector)}.")
        spans = [where for _, _, where, _ in self.parts if isinstance(where, slice)]
        bounds = sorted({0, self.numel, *[span.start for span in spans], *[span.stop for span in spans]})
        return dict(zip(bounds, vector.split([stop - start for start, stop in pairwise(bounds)]), strict=False))

    def _scattered_indices(self, device: torch.device) -> list[Tensor]:
        return [where.to(device) for _, _, where, _ in self.parts if isinstance(where, Tensor)]

    def _read_parts(self, vector: Tensor, segments: dict[int, Tensor]) -> list[Tensor]:
        indices = self._scattered_indices(vector.device)
        scattered = list(vector[torch.cat(indices)].split([len(index) for index in indices])) if indices else []
        values = []
        for _, shape, where, _ in self.parts:
            if not shape.numel():
                values.append(vector.new_zeros(shape))
            else:
                values.append((scattered.pop(0) if isinstance(where, Tensor) else segments[where.start]).reshape(shape))
        return values

    def _write_parts(self, segments: dict[int, Tensor], values: list[Tensor]) -> Tensor:
        """Return the vector that ``segments`` make up, with ``values`` in the places of the parts."""
        scattered = []
        for (_, shape, where, _), part in zip(self.parts, values, strict=True):
            if isinstance(where, Tensor):
                scattered.append(part.reshape(-1))
            elif shape.numel():
                segments[where.start] = part.reshape(-1)
        vector = torch.cat(list(segments.values()))
        if not scattered:
            return vector
        return vector.index_put((torch.cat(self._scattered_indices(vector.device)),), torch.cat(scattered))

    def children(self) -> list[UpdateRule]:
        return [part.rule for part in self.parts]

    def hyperparameters(self) -> dict[str, Any]:
        return {label: shape for label, shape, _, _ in self.parts}

    def state_kind(self) -> object:
        return {part.label: (part.shape, part.rule.state_kind()) for part in self.parts}

    def sharded(self, shard: Shard) -> UpdateRule:
        parts = [part._replace(rule=_sharded_part(part, shard)) for part in self.parts]
        return _ShardedGroups(Grouped(self.numel, parts), shard)

    def map_state(self, state: PyTree, shard: Shard, convert: StateMap) -> PyTree:
        state = with_int_count(state)
        if not isinstance(state, Mapping) or "parts" not in state:
            return state
        states = dict(state["parts"])
        for part in self.parts:
            if part.label in states and part.shape:
                states[part.label] = part.rule.map_state(states[part.label], shard.with_shape(part.shape), convert)
        return {**state, "parts": states}


@dataclass(frozen=True, eq=False)
class _ShardedGroups(UpdateRule):
    """Each rank steps its rows of every part, and leaves zeros in the other rows.

    Each part is sharded by its own rows, which do not line up with the vector's shards. A reduce-scatter converts back.
    """

    rule: Grouped
    shard: Shard

    def init(self, vector: Tensor) -> RuleState:
        return self.rule.init(self.shard.all_gather(vector))

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, RuleState]:
        whole = self.shard.all_gather(vector)
        whole_grad = self.shard.all_gather(grad)
        moved, state = self.rule.step_onto(self.shard.pad_to_whole(vector), whole, whole_grad, state, inplace)
        return self.shard.reduce_scatter(moved), state


def _sharded_part(part: GroupedPart, shard: Shard) -> UpdateRule:
    rows = shard.with_shape(part.shape) if part.shape else None
    return _ShardedPart(part.rule if rows is None else part.rule.sharded(rows), rows, shard.rank == 0)


@dataclass(frozen=True, eq=False)
class _ShardedPart(UpdateRule):
    """Takes a whole part, and returns it with zeros in the other ranks' rows."""

    rule: UpdateRule
    shard: Shard | None  # None for a scalar, which counts as the first rank's
    is_first_rank: bool

    def init(self, vector: Tensor) -> PyTree:
        return self.rule.init(vector if self.shard is None else self.shard.local_rows(vector))

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        if self.shard is None:
            moved, state = self.rule.step(vector, grad, state, inplace=inplace)
            return moved * self.is_first_rank, state
        rows = self.shard.local_rows
        moved, state = self.rule.step(rows(vector), rows(grad), state, inplace=inplace)
        return self.shard.pad_to_whole(moved), state
