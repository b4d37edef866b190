"""The quantised weights of bitsandbytes and torchao: which can be sliced, and the dense values that they stand for.

Neither library is imported unless the model has one of its weights.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._torch.distributed import is_dtensor
from .._torch.trees import is_inexact


def is_quantised(weight: Tensor) -> bool:
    """Whether ``weight`` is packed by bitsandbytes, or is a frozen wrapper of one-byte values, as torchao's are."""
    if getattr(weight, "quant_state", None) is not None:
        return True
    if weight.requires_grad or not hasattr(weight, "__tensor_flatten__"):  # torchao has trainable kinds too
        return False
    return any(each.itemsize == 1 or not is_inexact(each) or is_quantised(each) for each in inner_tensors(weight))


def inner_tensors(wrapper: Any) -> list[Tensor]:
    """Return the tensors that a wrapper subclass is made of."""
    names, _ = wrapper.__tensor_flatten__()
    return [tensor for name in names if isinstance(tensor := getattr(wrapper, name), Tensor)]


def can_dequantise(layer: nn.Module, key: str) -> bool:
    """Whether ``layer`` computes ``F.linear`` with the dequantised values of its weight ``key``, and nothing else."""
    weight: Any = layer._parameters.get(key)
    if key != "weight" or weight is None or is_dtensor(weight):
        return False
    if getattr(weight, "quant_state", None) is not None:
        return type(layer).forward.__qualname__ == "Linear4bit.forward"
    is_weight_only = (
        type(weight).__name__ == "Int8Tensor" and weight.act_quant_kwargs is None and weight.act_pre_scale is None
    )
    return is_weight_only and type(layer).forward is nn.Linear.forward


def dense_shape(weight: Tensor) -> torch.Size:
    state = getattr(weight, "quant_state", None)
    return weight.shape if state is None else torch.Size(state.shape)


def dense_dtype(weight: Tensor) -> torch.dtype:
    state = getattr(weight, "quant_state", None)
    return weight.dtype if state is None else state.dtype


def dequantise(weight: Any) -> Tensor:
    """Return a new dense tensor with the values of a weight for which ``can_dequantise`` holds."""
    if not hasattr(weight, "quant_state"):
        return weight.dequantize()
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)


def packed_values(weight: Any) -> Tensor:
    """Return the integers in which ``weight`` is stored. A conversion keeps those, and only changes their scales."""
    return weight.data if hasattr(weight, "quant_state") else weight.qdata


def check_not_repacked(name: str, weight: Tensor) -> None:
    if getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
        raise RuntimeError(
            f"bitsandbytes has repacked {name!r} for inference on this CPU. That has rounded its scales, and passes no "
            "gradient. Load the model again, and call fp.split or fp.load_delta before you first run it."
        )


def forbid_repacking(layer: nn.Module) -> None:
    """On some CPUs, a 4-bit layer repacks its weight for good at its first call in evaluation mode."""
    if "support_avx512bf16_for_cpu" in vars(layer):
        vars(layer)["support_avx512bf16_for_cpu"] = False
