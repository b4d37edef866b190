"""The rule that ``from_optimizer`` returns. It starts from the optimizer's state, and refuses a step that would differ.

``torch.optim`` skips a weight that has no gradient: it does not decay it, and neither moves its moments nor counts the
step. A rule gets zeros for that weight. The two agree if the weight has no decay, and its state stays zero for good.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._errors import describe
from .._ranks import Shard
from .._torch.trees import map_tensors
from .._torch.types import PyTree
from .._torch.usage import UsedSpans
from .base import RuleForCompiler, StateMap, UpdateRule
from .wrappers import Clip


class HeldWeight(NamedTuple):
    """A layer's weight that the optimizer holds, and for which a gradient of None differs from one of zeros."""

    name: str
    start: int  # in the vector
    stop: int
    must_be_used: bool  # it has a decay or a state, so it would move without a gradient


@dataclass(frozen=True, eq=False)
class OptimizerRule(UpdateRule):
    rule: UpdateRule
    initial_state: PyTree  # the optimizer's
    shape: tuple[int, ...]  # of the vector that ``init`` gets
    weights: Sequence[HeldWeight]
    # The sets of weights that the steps of all earlier loops have skipped. A state does not show which loop made it.
    _ever_skipped: set[tuple[str, ...]] = field(default_factory=set, init=False, repr=False)

    def init(self, vector: Tensor) -> PyTree:
        if vector.shape != self.shape:
            raise ValueError(
                f"a rule from from_optimizer is for its net's whole vector, of shape {self.shape}, got "
                f"{describe(vector)}. Within grouped, use a rule such as fp.adam."
            )
        return map_tensors(Tensor.clone, self.initial_state)  # the loop may overwrite it

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        return self.rule.step(vector, grad, state, inplace=inplace)

    def state_kind(self) -> object:
        return self.rule.state_kind()

    def sharded(self, shard: Shard) -> UpdateRule:
        return _ShardedStart(self, self.rule.sharded(shard), shard)

    def map_state(self, state: PyTree, shard: Shard, convert: StateMap) -> PyTree:
        return self.rule.map_state(state, shard, convert)

    def for_compiler(self, state: PyTree, vector: Tensor) -> RuleForCompiler:
        return self.rule.for_compiler(state, vector)

    def skipped_weights(
        self, used_by_batch: Sequence[UsedSpans], is_in_mask: Callable[[int, int], bool]
    ) -> tuple[str, ...]:
        """Return the names of the weights that none of a step's batches has used, apart from those outside the mask."""
        if any(spans is None for spans in used_by_batch):
            return ()
        used = {span for spans in used_by_batch for span in spans or ()}
        return tuple(
            name
            for name, start, stop, _ in self.weights
            if (start, stop) not in used  # the usual case, without a search
            and not any(start < other_stop and other_start < stop for other_start, other_stop in used)
            and is_in_mask(start, stop)
        )

    def check_skipping(self, skipped: set[tuple[str, ...]], step: int, *, continues: bool) -> None:
        """Raise unless all steps have ``skipped`` the same weights, and those stay as they are.

        With ``continues``, the loop's state is from an earlier loop, whose steps count too.
        """
        if not is_dynamo_compiling():
            self._ever_skipped.update(skipped)
            skipped = self._ever_skipped if continues else skipped
        for weight in self.weights if any(skipped) else ():
            was_skipped = [weight.name in names for names in skipped]
            if any(was_skipped) and (weight.must_be_used or not all(was_skipped)):
                _refuse_skipping(weight.name, step)


def _refuse_skipping(name: str, step: int) -> NoReturn:
    raise ValueError(
        f"{name!r} got no gradient in step {step} or an earlier one. The optimizer skips such a weight, which its rule "
        "cannot do. If it is never used, freeze it before flatten, or leave it out of the optimizer. To step it with a "
        "gradient of zeros, use a rule such as fp.adamw."
    )


@dataclass(frozen=True, eq=False)
class _ShardedStart(UpdateRule):
    """``rule`` is ``whole``, sharded. It starts from this rank's rows of the optimizer's state."""

    whole: OptimizerRule
    rule: UpdateRule
    shard: Shard

    def init(self, vector: Tensor) -> PyTree:
        return self.whole.map_state(
            self.whole.initial_state, self.shard, lambda tensor, shard: shard.local_rows(tensor).clone()
        )

    def step(self, vector: Tensor, grad: Tensor, state: PyTree, *, inplace: bool = False) -> tuple[Tensor, PyTree]:
        return self.rule.step(vector, grad, state, inplace=inplace)


def optimizer_rule_in(rule: UpdateRule) -> OptimizerRule | None:
    """Return ``rule`` if it is from ``from_optimizer``, also if it is clipped."""
    while isinstance(rule, Clip):
        rule = rule.rule
    return rule if isinstance(rule, OptimizerRule) else None
