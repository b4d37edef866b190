"""``torch.nn.utils.parametrize.cached()`` keeps each computed weight by its layer, whatever it was computed from.

A call with another vector would then silently use the weight of the call before. No upstream report is known.
"""

from collections.abc import Iterable

from torch import nn
from torch.nn.utils import parametrize

from .._undo import Assignment, Attributes


def without_cached_weights(layers: Iterable[nn.Module]) -> list[Assignment]:
    """Return the assignments that give a call a cache of its own, in which ``layers`` have no entries."""
    if not parametrize._cache_enabled:
        return []
    ids = {id(layer) for layer in layers}
    others = {key: weight for key, weight in parametrize._cache.items() if key[0] not in ids}
    return [(Attributes(parametrize), "_cache", others)]
