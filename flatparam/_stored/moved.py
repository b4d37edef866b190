"""Keep the modules that have moved since a release importable, because old pickles name them.

Pickle refers to a function or a class by its module, as it does to ``fp.adam`` in ``partial(fp.adam, 0.1)``. Each old
module is recreated in ``sys.modules``, with just the names that could be in a user's pickle.
"""

import sys
from collections.abc import Mapping
from types import ModuleType

from .names import KINDS

# By old module: the public names that it defined.
_PUBLIC_NAMES = {
    "_call.scope": ["higher_order"],
    "_model.call": ["call"],
    "_model.flat_module": ["FlatModule", "flatten"],
    "_partial.delta": ["delta", "load_delta"],
    "_partial.masked_optimizer": ["MaskedOptimizer"],
    "_partial.split": ["merge", "split"],
    "_rules.base": ["Rule"],
    "_rules.clip": ["clip"],
    "_rules.from_optimizer": ["from_optimizer"],
    "_rules.grouped": ["grouped"],
    "_rules.muon": ["muon"],
    "_rules.optimizers": ["adam", "adamw", "rmsprop", "sgd"],
    "_slices.layout": ["Layout"],
    "_slices.selectors": ["select"],
    "_unroll.stored.run": ["StoredRun"],
    "compat.reparam_module": ["ReparamModule"],
    "_core": [],
    "_core.call": ["call"],
    "_core.flat_module": ["FlatModule", "flatten"],
    "_core.layout": ["Layout"],
    "_core.scope": ["higher_order"],
    "_core.selectors": ["select"],
    "_inner": [],
    "_inner.composed": ["clip", "grouped"],
    "_inner.implicit": ["implicit"],
    "_inner.muon": ["muon"],
    "_inner.rules": ["Rule", "adam", "adamw", "rmsprop", "sgd"],
    "_inner.unroll": ["Unrolled", "unroll"],
}
# By old module and private class: the permanent name that ``stored`` gives the class.
_PRIVATE_CLASSES = {
    "_backward.overlays": {
        "BackwardWeights": "backward weights",
        "CustomBackward": "custom backward",
        "ForwardWeights": "forward weights",
    },
    "_core.selectors": {"Selection": "Selection"},
    "_inner.rules": {"_SGD": "sgd", "_Adam": "adam", "_RMSprop": "rmsprop"},
    "_inner.unroll": {"Progress": "Progress"},
}


def register_moved_modules(public: Mapping[str, object]) -> None:
    """Make the old modules importable. ``public`` maps the package's public names to their objects."""
    for path, names in _PUBLIC_NAMES.items():
        add_to_old_module(path, {name: public[name] for name in names})
    for path, kinds in _PRIVATE_CLASSES.items():
        add_to_old_module(path, {name: KINDS[kind] for name, kind in kinds.items()})


def add_to_old_module(path: str, members: Mapping[str, object]) -> None:
    """Add ``members`` to the module ``flatparam.<path>``, which is created on first use."""
    name = f"flatparam.{path}"
    module = sys.modules.setdefault(name, ModuleType(name))
    vars(module).update(members)
