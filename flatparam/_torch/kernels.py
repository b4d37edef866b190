"""The private kernels and classes that the layers in plain operations stand in for, or build on.

Upstream: pytorch/pytorch#116350 (attention's double backward). No report of weight norm's is known.
"""

import torch
from torch.nn.utils.parametrizations import _WeightNorm

WeightNormParametrization = _WeightNorm
fused_weight_norm = torch._weight_norm
math_attention = torch._scaled_dot_product_attention_math
