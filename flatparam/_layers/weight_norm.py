"""Weight norm in plain operations.

The fused kernel's second derivative treats the norm as a constant, and is wrong without an error. So a
flattened module never uses it, in ``higher_order()`` or out of it. Its layers are given these classes, because
the compiler does not show the kernel to a torch function mode.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from .._torch.computed_weights import pre_hooks
from .._torch.kernels import WeightNormParametrization, fused_weight_norm
from .._torch.transforms import beyond_reverse_mode


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]  # to torch, -1 means the whole tensor
    plain = v * (g / (torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()))
    if beyond_reverse_mode():
        return plain
    # The fused value, to the bit, with the plain derivatives.
    return fused_weight_norm(v.detach(), g.detach(), dim) + (plain - plain.detach())


def _as_torchs_class(self: Any, protocol: Any) -> tuple[Any, ...]:
    return object.__new__, (_FUSED[type(self)],), self.__getstate__()


class PlainWeightNorm(WeightNormParametrization):
    __reduce_ex__ = _as_torchs_class

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_norm(weight_v, weight_g, self.dim)


class PlainWeightNormHook(WeightNorm):
    __reduce_ex__ = _as_torchs_class

    def compute_weight(self, module: nn.Module) -> Any:
        return weight_norm(getattr(module, self.name + "_v"), getattr(module, self.name + "_g"), self.dim)


_FUSED: dict[type, type] = {PlainWeightNorm: WeightNormParametrization, PlainWeightNormHook: WeightNorm}


def unfuse(layer: nn.Module) -> None:
    _swap_classes(layer, {fused: plain for plain, fused in _FUSED.items()})


def fuse(layer: nn.Module) -> None:
    _swap_classes(layer, _FUSED)


def _swap_classes(layer: nn.Module, swaps: dict[type, type]) -> None:
    for candidate in (layer, *pre_hooks(layer)):
        if type(candidate) in swaps:
            candidate.__class__ = swaps[type(candidate)]
