"""Weight norm in plain operations.

The fused kernel's second derivative treats the norm as a constant, and is wrong without an error. So a
flattened module never uses it, in ``higher_order()`` or out of it. Its layers are given these classes, because
the compiler does not show the kernel to a torch function mode.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm

from .transforms import beyond_reverse_mode

fused_weight_norm = torch._weight_norm


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]  # to torch, -1 means the whole tensor
    plain = v * (g / (torch.linalg.vector_norm(v, dim=others, keepdim=True) if others else v.abs()))
    if beyond_reverse_mode():
        return plain
    # The fused value, to the bit, with the plain derivatives.
    return torch._weight_norm(v.detach(), g.detach(), dim) + (plain - plain.detach())


class PlainWeightNorm(_WeightNorm):
    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_norm(weight_v, weight_g, self.dim)


class PlainWeightNormHook(WeightNorm):
    def compute_weight(self, module: nn.Module) -> Any:
        return weight_norm(getattr(module, self.name + "_v"), getattr(module, self.name + "_g"), self.dim)


def unfuse(module: nn.Module) -> None:
    _swap_classes(module, {_WeightNorm: PlainWeightNorm, WeightNorm: PlainWeightNormHook})


def fuse(module: nn.Module) -> None:
    _swap_classes(module, {PlainWeightNorm: _WeightNorm, PlainWeightNormHook: WeightNorm})


def _swap_classes(module: nn.Module, swaps: dict[type, type]) -> None:
    for owner in module.modules():
        for candidate in (owner, *owner._forward_pre_hooks.values()):
            if type(candidate) in swaps:
                candidate.__class__ = swaps[type(candidate)]
