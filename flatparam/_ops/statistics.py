"""Running statistics that have a gradient. torch's kernels update them outside the graph, and refuse such tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.modes import FunctionMode
from .._torch.types import Args, Kwargs, TorchFunction
from .norms import channel_norm, moments, observed_statistics

_FUNCTIONAL = ("input", "running_mean", "running_var", "weight", "bias")
_ATEN = ("input", "weight", "bias", "running_mean", "running_var")
_SIGNATURES: dict[TorchFunction, tuple[str, ...]] = {
    F.batch_norm: (*_FUNCTIONAL, "training", "momentum", "eps"),
    F.instance_norm: (*_FUNCTIONAL, "use_input_stats", "momentum", "eps"),
    torch.batch_norm: (*_ATEN, "training", "momentum", "eps", "cudnn_enabled"),
    torch.instance_norm: (*_ATEN, "use_input_stats", "momentum", "eps", "cudnn_enabled"),
}
_DEFAULTS = {**dict.fromkeys(_FUNCTIONAL), "training": False, "use_input_stats": True, "momentum": 0.1, "eps": 1e-5}


class StatisticsMode(FunctionMode):
    """Has batch and instance norm read and update those of their statistics that are among ``buffers`` in the graph."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        super().__init__()
        self._buffers = buffers

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if func not in _SIGNATURES:
            return func(*args, **kwargs)
        is_batch_norm = "training" in _SIGNATURES[func]
        given: dict[str, Any] = {**_DEFAULTS, **dict(zip(_SIGNATURES[func], args, strict=False)), **kwargs}
        input, mean, var, weight, bias = [given[name] for name in _FUNCTIONAL]
        if not any(buffer is mean or buffer is var for buffer in self._buffers):
            return func(*args, **kwargs)
        momentum, eps = given["momentum"], given["eps"]
        if not given["training" if is_batch_norm else "use_input_stats"]:
            return channel_norm(input, None, mean, var, weight, bias, momentum, eps)
        output = (F.batch_norm if is_batch_norm else F.instance_norm)(input, None, None, weight, bias, True, 0.0, eps)
        dims = [0] * is_batch_norm + list(range(2, input.dim()))
        for running, observed in zip((mean, var), observed_statistics(input, *moments(input, dims)), strict=True):
            running.copy_((1 - momentum) * running + momentum * observed)
        return output
