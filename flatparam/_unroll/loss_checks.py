"""The checks of what the loss has done in each step, which its ``StepContext`` tells."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._call.step_context import StepContext
from .._optim.base import UpdateRule
from .._optim.optimizer_rule import optimizer_rule_in
from .._torch.trees import tensors_in
from .._torch.types import PyTree
from .precision import check_rules_over_half_layers


class LossChecks:
    """The checks of one loop, which has these ``rules`` and this ``mask``, and starts from ``state``."""

    def __init__(self, rules: Sequence[UpdateRule], mask: Tensor | None, state: PyTree, differentiable: bool) -> None:
        self._rules = rules
        self._mask = mask
        self._spans_in_mask: dict[tuple[int, int], bool] = {}  # reading the mask makes the host wait for a GPU
        self._must_check_precision = differentiable
        self._skipped: set[tuple[str, ...]] = set()  # for each step since the state began: the weights without gradient
        of_optimizer = optimizer_rule_in(rules[0]) if rules else None
        # Whether that state is an earlier loop's.
        self._continues = of_optimizer is None or state is not of_optimizer.initial_state
        self._ddp_hook: Callable[[object], None] | None = None

    def after_step(self, index: int, rule: UpdateRule, restart: bool, contexts: Sequence[StepContext]) -> None:
        if self._must_check_precision and any(context.half_precision for context in contexts):
            self._must_check_precision = False
            check_rules_over_half_layers(self._rules)
        if restart:
            self._skipped, self._continues = set(), False
        if (of_optimizer := optimizer_rule_in(rule)) is not None:
            skipped = of_optimizer.skipped_weights([context.used_spans for context in contexts], self._is_in_mask)
            self._skipped.add(skipped)
            of_optimizer.check_skipping(self._skipped, index, continues=self._continues)
        for context in contexts:
            self._ddp_hook = context.ddp_check_hook or self._ddp_hook

    def _is_in_mask(self, start: int, stop: int) -> bool:
        if self._mask is None or is_dynamo_compiling():
            return True
        if (start, stop) not in self._spans_in_mask:
            self._spans_in_mask[start, stop] = bool(self._mask[start:stop].any())
        return self._spans_in_mask[start, stop]

    def guard_results(self, results: PyTree) -> None:
        """If the loss has called a DDP wrapper, have a backward pass raise that the wrapper would not average."""
        if self._ddp_hook is not None:
            for tensor in tensors_in(results):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(self._ddp_hook)
