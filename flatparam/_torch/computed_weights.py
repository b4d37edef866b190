"""Layers that keep weights outside their parameter slots.

Upstream: pytorch/pytorch#91111 (RNNs under ``functional_call``) and #28594 (copying legacy weight norm).
"""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._undo import Assignment, Attributes, assign
from .modules import join


def pre_hooks(layer: nn.Module) -> list[Any]:
    return list(layer._forward_pre_hooks.values())


def computed_weights(layer: nn.Module) -> list[str]:
    """The attributes in which legacy ``weight_norm``, ``spectral_norm`` and ``prune`` store a weight.

    Left there, it would keep the last vector and its graph alive, and make ``deepcopy`` fail.
    """
    return [
        hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
        for hook in pre_hooks(layer)
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm)
    ]


def recurrent_weights(layer: nn.RNNBase, path: str, tensors: Mapping[str, Tensor]) -> list[Assignment]:
    """Entries that give an RNN's weight list the ``tensors``. Left to itself, the layer would hold on to them."""
    pairs = zip(layer._flat_weights_names, layer._flat_weights, strict=True)
    return _weight_list(layer, [tensors.get(join(path, key), old) for key, old in pairs])


def refresh_recurrent_weights(layer: nn.RNNBase) -> None:
    """Point an RNN's weight list at what its slots hold now."""
    pairs = zip(layer._flat_weights_names, layer._flat_weights, strict=True)
    # A parametrised weight has no slot. The layer computes it anew in every call.
    assign(_weight_list(layer, [layer._parameters.get(key, w if w is None else w.detach()) for key, w in pairs]))


def _weight_list(layer: nn.RNNBase, weights: list[Any]) -> list[Assignment]:
    entries: list[Assignment] = [(Attributes(layer), "_flat_weights", weights)]
    if not is_dynamo_compiling():
        entries.append((vars(layer), "_flat_weight_refs", [None if w is None else weakref.ref(w) for w in weights]))
    return entries
