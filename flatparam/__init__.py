"""Any ``nn.Module`` as a function of one flat weight vector. The gradient is exact, or the error says why not."""

from . import compat
from ._backward.direct import direct_feedback
from ._backward.straight_through import straight_through
from ._backward.weights import custom_backward, feedback_alignment, substitute
from ._call.scope import higher_order
from ._model.call import call
from ._model.flat_module import FlatModule, flatten
from ._partial.delta import delta, load_delta
from ._partial.masked_optimizer import MaskedOptimizer
from ._partial.split import merge, split
from ._rules.base import Rule
from ._rules.clip import clip
from ._rules.from_optimizer import from_optimizer
from ._rules.grouped import grouped
from ._rules.muon import muon
from ._rules.optimizers import adam, adamw, rmsprop, sgd
from ._slices.layout import Layout
from ._slices.selectors import select
from ._stored import format_1 as _format_1
from ._stored import moved as _moved
from ._stored.names import _restore  # noqa: F401  (pickles look for it here)
from ._unroll.implicit import implicit
from ._unroll.loop import Unrolled, unroll
from ._unroll.stored.run import StoredRun

_format_1.register_old_modules()
_moved.register_moved_modules(globals())

__all__ = [
    "FlatModule",
    "Layout",
    "MaskedOptimizer",
    "Rule",
    "StoredRun",
    "Unrolled",
    "adam",
    "adamw",
    "call",
    "clip",
    "compat",
    "custom_backward",
    "delta",
    "direct_feedback",
    "feedback_alignment",
    "flatten",
    "from_optimizer",
    "grouped",
    "higher_order",
    "implicit",
    "load_delta",
    "merge",
    "muon",
    "rmsprop",
    "select",
    "sgd",
    "split",
    "straight_through",
    "substitute",
    "unroll",
]
