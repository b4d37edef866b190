"""The private kernels and classes that the layers in plain operations stand in for, or build on.

Upstream: pytorch/pytorch#116350 (attention's double backward). No report of weight norm's is known.
"""

from typing import Any

import torch
from torch.nn.utils.parametrizations import _WeightNorm

WeightNormParametrization = _WeightNorm
fused_weight_norm = torch._weight_norm
math_attention = torch._scaled_dot_product_attention_math


def plain_mask(value: Any, device: torch.device) -> Any:
    """``value``, or the bool mask that it stands for if it is a ``CausalBias``, whose own entries mean nothing."""
    return value._materialize(device) if type(value).__name__ == "CausalBias" else value
