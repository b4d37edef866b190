"""Layers that keep weights outside ``_parameters``: RNNs, and those under a legacy reparametrisation hook.

Upstream: pytorch/pytorch#91111 (RNNs under ``functional_call``) and #28594 (copying legacy weight norm).
"""

import weakref
from collections.abc import Mapping

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._undo import Assignment, Attributes, assign
from .modules import Hook, join


def pre_hooks(layer: nn.Module) -> list[Hook]:
    """Return the layer's own forward pre-hooks."""
    return list(layer._forward_pre_hooks.values())


def computed_weights(layer: nn.Module) -> list[str]:
    """Return the names of the attributes in which legacy ``weight_norm``, ``spectral_norm`` and ``prune`` put a weight.

    If such a weight stayed there after a call, it would keep the vector and its graph alive, and ``deepcopy`` would
    fail.
    """
    return [
        hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
        for hook in pre_hooks(layer)
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm)
    ]


def recurrent_weights(layer: nn.RNNBase, path: str, tensors: Mapping[str, Tensor]) -> list[Assignment]:
    """Return the assignments that put ``tensors``, keyed by path, into the weight list of the RNN at ``path``.

    The layer would update the list by itself, but would then hold on to the tensors after the call.
    """
    pairs = zip(layer._flat_weights_names, layer._flat_weights, strict=True)
    return _weight_list_assignments(layer, [tensors.get(join(path, key), old) for key, old in pairs])


def refresh_recurrent_weights(layer: nn.RNNBase) -> None:
    """Fill an RNN's weight list with the parameters that the layer holds now."""
    weights: list[Tensor | None] = []
    for key, old in zip(layer._flat_weights_names, layer._flat_weights, strict=True):
        if key in layer._parameters:
            weights.append(layer._parameters[key])
        else:  # a parametrised weight, which the layer computes again in every call
            weights.append(None if old is None else old.detach())
    assign(_weight_list_assignments(layer, weights))


def _weight_list_assignments(layer: nn.RNNBase, weights: list[Tensor | None]) -> list[Assignment]:
    assignments: list[Assignment] = [(Attributes(layer), "_flat_weights", weights)]
    if not is_dynamo_compiling():
        # The layer compares its parameters with these references, to tell whether the list is out of date.
        references = [None if weight is None else weakref.ref(weight) for weight in weights]
        assignments.append((vars(layer), "_flat_weight_refs", references))
    return assignments
