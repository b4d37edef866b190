"""Rules that are made of other rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._messages import describe
from .._model.flat_module import FlatModule, state_of
from .._slices.pieces import Piece, check_disjoint
from .._slices.selectors import Resolver, Selector
from .._stored.names import stored
from .._unroll.distributed.shard import summed
from .._unroll.distributed.sync import RankGroup
from .muon import Muon
from .optimizers import Rule, check_rule
from .safe_math import length
from .schedules import Hyperparameter, RuleState, Scheduled, check, is_counting, steps_taken, value_at, with_count


def clip(rule: Rule, max_norm: Hyperparameter) -> Rule:
    """Scale the gradient down to ``max_norm``, as ``clip_grad_norm_`` does, and then step with ``rule``.

    Its state is ``rule``'s, so a list of rules may go from one to the other.

    >>> fp.unroll(lambda w, _: 100 * w.sum(), torch.zeros(4), [None], fp.clip(fp.sgd(1.0), 2.0)).vector
    tensor([-1., -1., -1., -1.])
    """
    check_rule(rule, "rule")
    if not (isinstance(max_norm, float) and max_norm == torch.inf):
        check(max_norm=max_norm)
    return Clipped(rule, max_norm)


@stored("clip")
@dataclass(frozen=True, eq=False)
class Clipped:
    rule: Rule
    max_norm: Any
    ranks: RankGroup | None = None  # if the gradient is sharded

    def _total(self, squares: Tensor) -> Tensor:
        return squares if self.ranks is None else summed(self.ranks, squares, "a norm")

    def init(self, vector: Tensor) -> Any:
        state = self.rule.init(vector)
        return with_count(_countable(state), 0) if callable(self.max_norm) else state

    def step(self, vector: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        count = steps_taken(_countable(state)) if callable(self.max_norm) else 0
        limit, norm = value_at("max_norm", self.max_norm, count), length(grad, self._total) + 1e-6
        if isinstance(limit, Tensor) or limit != torch.inf:
            grad = grad * (limit / norm).clamp(max=1)
        moved, state = self.rule.step(vector, grad, state)
        return moved, with_count(state, count + 1) if callable(self.max_norm) else state


def _countable(state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"max_norm is a function of the step, which is counted in the rule's state, but that is {describe(state)}. "
            "Give the rule a dict as its state."
        )
    return state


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
    resolver, device, parts = Resolver(net.layout, net.module), state_of(net).storage.vector.device, []
    for selector, rule in groups:
        check_rule(rule, f"the rule for {selector!r}")
        for piece in resolver.pieces([selector]):
            if len(piece.shape) != 2 and any(isinstance(basic, Muon) for basic in basic_rules(rule)):
                raise ValueError(
                    f"muon works on matrices, but {selector!r} gives it {piece.name!r}, in the shape "
                    f"{tuple(piece.shape)}. Give that to another rule, such as fp.adamw."
                )
            _check_broadcast(rule, piece)
            parts.append((piece, rule))
    check_disjoint(piece for piece, _ in parts)
    return Grouped(
        net.layout.numel, [(_label(piece), piece.shape, piece.to(device).where, rule) for piece, rule in parts]
    )


def _label(piece: Piece) -> str:
    """The key of its state, so that the order of the groups does not matter."""
    return f"{piece.name}@{piece.where.start if isinstance(piece.where, slice) else int(piece.where[0])}"


def _check_broadcast(rule: Rule, piece: Piece) -> None:
    for basic in basic_rules(rule):
        for name, value in basic.fields().items() if isinstance(basic, Scheduled) else ():
            sizes = zip(reversed(value.shape), reversed(piece.shape), strict=False) if isinstance(value, Tensor) else ()
            if any(own not in (1, size) for own, size in sizes):
                raise ValueError(
                    f"{name} must broadcast against {piece.name!r}, of shape {tuple(piece.shape)}, got "
                    f"{describe(value)}. Within grouped, give each tensor its own rule and its own values."
                )


def _is_pair(group: object) -> bool:
    return isinstance(group, list | tuple) and len(group) == 2


@stored("grouped")
@dataclass(frozen=True, eq=False)
class Grouped:
    """The vector is cut once and joined once. A slice for each part would make a whole vector in the backward pass."""

    numel: int
    parts: list[tuple[str, torch.Size, Any, Rule]]  # each a piece's label, shape and place, and its rule

    def _edges(self) -> list[int]:
        spans = [where for _, _, where, _ in self.parts if isinstance(where, slice)]
        return sorted({0, self.numel, *[span.start for span in spans], *[span.stop for span in spans]})

    def _scattered(self, vector: Tensor) -> list[Tensor]:
        return [where.to(vector.device) for _, _, where, _ in self.parts if isinstance(where, Tensor)]

    def _cut(self, vector: Tensor) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The stretches of ``vector`` by where they start, and each part."""
        if vector.shape != (self.numel,):
            raise ValueError(f"vector must have the {self.numel} entries of grouped's net, got {describe(vector)}.")
        edges, scattered = self._edges(), self._scattered(vector)
        stretches = dict(zip(edges, vector.split([b - a for a, b in pairwise(edges)]), strict=False))
        gathered = list(vector[torch.cat(scattered)].split([len(index) for index in scattered])) if scattered else []
        return stretches, [
            (gathered.pop(0) if isinstance(where, Tensor) else stretches[where.start]).reshape(shape)
            if shape.numel()
            else vector.new_zeros(shape)
            for _, shape, where, _ in self.parts
        ]

    def init(self, vector: Tensor) -> RuleState:
        pairs = zip(self.parts, self._cut(vector)[1], strict=True)
        return {"parts": {label: rule.init(values) for (label, _, _, rule), values in pairs}}

    def step(
        self, vector: Tensor, grad: Tensor, state: RuleState, others: Tensor | None = None
    ) -> tuple[Tensor, RuleState]:
        """The entries that are in no part come from ``others``, or else from ``vector``."""
        (stretches, before), (_, grads) = self._cut(vector), self._cut(grad)
        stretches = stretches if others is None else self._cut(others)[0]
        if "parts" not in state or sorted(state["parts"]) != sorted([part[0] for part in self.parts]):
            raise ValueError(f"state must come from a grouped rule with the same {len(self.parts)} tensors or slices.")
        scattered, states = [], {}
        for (name, shape, where, rule), values, part in zip(self.parts, before, grads, strict=True):
            moved, own = rule.step(values, part, state["parts"][name])
            if moved.shape != shape:
                raise ValueError(
                    f"the rule for {name!r} turned the shape {tuple(shape)} into {tuple(moved.shape)}. Give each "
                    "tensor hyperparameter a shape that broadcasts to that of every tensor in its group."
                )
            states[name] = own
            if isinstance(where, Tensor):
                scattered.append(moved.reshape(-1))
            elif shape.numel():
                stretches[where.start] = moved.reshape(-1)
        vector = torch.cat(list(stretches.values()))
        if scattered:
            vector = vector.index_put((torch.cat(self._scattered(vector)),), torch.cat(scattered))
        new = {"parts": states}
        return vector, with_count(new, steps_taken(state) + 1) if is_counting(state) else new


def basic_rules(rule: Any) -> Iterator[Any]:
    """The rules that do the stepping in ``rule``."""
    if isinstance(rule, Clipped):
        yield from basic_rules(rule.rule)
    elif isinstance(rule, Grouped):
        for *_, inner in rule.parts:
            yield from basic_rules(inner)
    else:
        yield rule


def is_built_in(rule: Any) -> bool:
    return all(isinstance(basic, Scheduled) for basic in basic_rules(rule))


def kind_of(rule: Any) -> Any:
    """Equal for rules that can take over each other's state."""
    if isinstance(rule, Clipped):
        return kind_of(rule.rule)
    if isinstance(rule, Grouped):
        return {label: (shape, kind_of(own)) for label, shape, _, own in rule.parts}
    return type(rule)
