"""Any ``nn.Module`` as a function of one flat weight vector. The gradient is exact, or the error says why not."""

from . import compat
from ._backward.direct import direct_feedback
from ._backward.straight_through import straight_through
from ._backward.weights import custom_backward, feedback_alignment, substitute
from ._core.call import call
from ._core.flat_module import FlatModule, flatten
from ._core.layout import Layout
from ._core.scope import higher_order
from ._core.selectors import select
from ._inner.implicit import implicit
from ._inner.rules import Rule, adam, adamw, rmsprop, sgd
from ._inner.unroll import Unrolled, unroll
from ._partial.masked_optimizer import MaskedOptimizer

__all__ = [
    "FlatModule",
    "Layout",
    "MaskedOptimizer",
    "Rule",
    "Unrolled",
    "adam",
    "adamw",
    "call",
    "compat",
    "custom_backward",
    "direct_feedback",
    "feedback_alignment",
    "flatten",
    "higher_order",
    "implicit",
    "rmsprop",
    "select",
    "sgd",
    "straight_through",
    "substitute",
    "unroll",
]
