"""Any ``nn.Module`` as a function of one flat weight vector. The gradient is exact, or the error says why not."""

from . import _formats, compat
from ._backward.direct import direct_feedback
from ._backward.straight_through import straight_through
from ._backward.weights import custom_backward, feedback_alignment, substitute
from ._call.call import higher_order
from ._flat.module import FlatModule, call, flatten
from ._formats import _restore  # noqa: F401  (pickles look for it here)
from ._optim.base import Rule
from ._optim.from_optimizer import from_optimizer
from ._optim.grouped import grouped
from ._optim.optimizers import adam, adamw, muon, rmsprop, sgd
from ._optim.wrappers import clip
from ._selection.layout import Layout
from ._selection.selectors import select
from ._split.base_weights import base_weights
from ._split.delta import delta, load_delta
from ._split.masked_optimizer import MaskedOptimizer
from ._split.split import merge, split
from ._unroll.implicit import implicit
from ._unroll.loop import Unrolled
from ._unroll.stored.run import StoredRun
from ._unroll.unroll import unroll

__all__ = [
    "FlatModule",
    "Layout",
    "MaskedOptimizer",
    "Rule",
    "StoredRun",
    "Unrolled",
    "adam",
    "adamw",
    "base_weights",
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

_formats.register_names({name: globals()[name] for name in __all__ if name != "compat"})


def __getattr__(name: str) -> object:
    """``flatparam.transformers`` imports that library, so it is loaded on first use."""
    if name != "transformers":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return import_module(f"{__name__}.{name}")
