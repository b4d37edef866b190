"""The private kernels and classes that the layers in ``_layers`` replace or build on.

Upstream: pytorch/pytorch#116350 (attention has no double backward). No report of weight norm's wrong one is known.
"""

from typing import Any

import torch
from torch.nn.utils.parametrizations import _WeightNorm

WeightNormParametrization = _WeightNorm
fused_weight_norm = torch._weight_norm
math_attention = torch._scaled_dot_product_attention_math
safe_softmax = torch._safe_softmax  # it gives zeros for a row of -inf, as attention does


def materialize_causal_bias(value: Any, device: torch.device) -> object:
    """Return the bool mask that a ``CausalBias`` describes, since its own entries mean nothing; or else ``value``."""
    return value._materialize(device) if type(value).__name__ == "CausalBias" else value
