"""Layers that keep weights outside their parameter slots, where ``functional_call`` does not reach."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .modules import join


def computed_attributes(module: nn.Module) -> list[str]:
    """Paths of the weights that legacy ``weight_norm``, ``spectral_norm`` and ``prune`` store on a layer.

    Left there, they would keep the last vector and its graph alive, and make ``deepcopy`` fail.
    """
    return [
        join(path, hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name)
        for path, owner in module.named_modules()
        for hook in owner._forward_pre_hooks.values()
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm)
    ]


def recurrent_layers(module: nn.Module) -> list[str]:
    return [path for path, owner in module.named_modules() if isinstance(owner, nn.RNNBase)]


@contextmanager
def recurrent_weights(layer: nn.Module, path: str, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Give an RNN's weight list the call's tensors, and take them back afterwards.

    The layer would notice the change by itself, but it would then repack the views in place for cuDNN, and
    hold on to them after the call.
    """
    assert isinstance(layer, nn.RNNBase)
    before = layer._flat_weights
    names = layer._flat_weights_names
    try:
        _set_weights(layer, [tensors.get(join(path, n), old) for n, old in zip(names, before, strict=True)])
        yield
    finally:
        _set_weights(layer, before)


def refresh_recurrent_weights(layer: nn.Module) -> None:
    """Point an RNN's weight list at what its slots hold now."""
    assert isinstance(layer, nn.RNNBase)
    names, cached = layer._flat_weights_names, layer._flat_weights
    # A parametrised weight has no slot. The layer computes it anew in every call.
    weights = [layer._parameters.get(n, w if w is None else w.detach()) for n, w in zip(names, cached, strict=True)]
    _set_weights(layer, weights)


def _set_weights(layer: nn.RNNBase, weights: list[Any]) -> None:
    layer._flat_weights = weights
    if not is_dynamo_compiling():
        layer._flat_weight_refs = [None if w is None else weakref.ref(w) for w in weights]
