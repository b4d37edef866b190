"""``unroll(mask=...)``: only the entries of a mask move.

An elementwise rule runs on those entries alone, and has no state for the others. Any other rule runs on the whole
vector. ``mask_shortcut.py`` spares the gradients of the weights that lie wholly outside the mask.
"""

from dataclasses import replace

from torch import Tensor

from .._optim.state import with_selection, without_selection
from .._optim.wrappers import CompactRule, MaskedRule, compact_selection
from .._torch.transforms import compiling_or_transformed
from .loop import LoopPlan, Unrolled, run_loop
from .step import LoopState, Step


def masked(step: Step, mask: Tensor) -> Step:
    """Return ``step``, made to leave the entries outside ``mask`` as they are. The state is for the whole vector."""
    return step._replace(wrap_rule=lambda rule: MaskedRule(step.wrap_rule(rule), mask))


def run_masked(step: Step, start: LoopState, plan: LoopPlan, mask: Tensor) -> Unrolled:
    """``run_loop``, with a state for the entries of ``mask`` alone if the rules and the given state allow that."""
    can_compact = start.vector.dim() == 1 and not compiling_or_transformed()
    selected = compact_selection(mask, plan.rules.rules, start.state) if can_compact else None
    if selected is None:
        return run_loop(masked(step, mask), start, plan)
    compact = step._replace(wrap_rule=lambda rule: CompactRule(step.wrap_rule(rule), selected, mask.shape))
    result = run_loop(compact, start._replace(state=without_selection(start.state)), plan)
    return replace(result, state=with_selection(result.state, selected))
