"""Weight norm in plain operations.

The fused kernel's second derivative treats the norm as a constant, and is silently wrong. So a flattened module never
uses its derivatives, in ``higher_order()`` or out of it. A torch function mode cannot see that kernel under the
compiler, so the module's parametrizations and hooks are given the subclasses here instead.
"""

from typing import SupportsIndex

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._torch.transforms import in_vmap_or_forward_mode


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """Return ``g * v / norm(v)``, with a norm for each index of ``dim``. As in torch, -1 means one norm for all."""
    reduced_dims = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]
    norm = torch.linalg.vector_norm(v, dim=reduced_dims, keepdim=True) if reduced_dims else v.abs()
    plain = v * (g / norm)
    if in_vmap_or_forward_mode():
        return plain
    # The fused kernel's value, to the bit, with the derivatives of the plain formula.
    return torch._weight_norm(v.detach(), g.detach(), dim) + (plain - plain.detach())


def _reduce_as_torch_class(self: object, protocol: SupportsIndex) -> tuple[object, ...]:
    """Pickle and copy ``self`` as torch's own class, so that no file names the subclasses here."""
    return object.__new__, (_TO_FUSED[type(self)],), self.__getstate__()


class PlainWeightNorm(_WeightNorm):
    """For ``torch.nn.utils.parametrizations.weight_norm``."""

    __reduce_ex__ = _reduce_as_torch_class

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_norm(weight_v, weight_g, self.dim)


class PlainWeightNormHook(WeightNorm):
    """For the older ``torch.nn.utils.weight_norm``."""

    __reduce_ex__ = _reduce_as_torch_class

    def compute_weight(self, module: nn.Module) -> Tensor:
        return weight_norm(getattr(module, self.name + "_v"), getattr(module, self.name + "_g"), self.dim)


_TO_FUSED: dict[type, type] = {PlainWeightNorm: _WeightNorm, PlainWeightNormHook: WeightNorm}
_TO_PLAIN = {fused: plain for plain, fused in _TO_FUSED.items()}


def unfuse_weight_norm(layer: nn.Module) -> None:
    """Switch ``layer`` to plain operations, if it is a weight norm parametrization or has a weight norm hook."""
    _swap_classes(layer, _TO_PLAIN)


def fuse_weight_norm(layer: nn.Module) -> None:
    """Undo ``unfuse_weight_norm``."""
    _swap_classes(layer, _TO_FUSED)


def _swap_classes(layer: nn.Module, swaps: dict[type, type]) -> None:
    for candidate in (layer, *layer._forward_pre_hooks.values()):
        if type(candidate) in swaps:
            candidate.__class__ = swaps[type(candidate)]
