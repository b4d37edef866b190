"""What the running DistributedDataParallel keeps in sync. It decides once, when it wraps the model.

Upstream: pytorch/pytorch#12603 (parameters are fixed at construction) and #43690 (ignoring some).
"""

from collections.abc import Iterable, Mapping

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .overrides import hidden_in
from .transforms import under_transform


def running_ddp() -> DistributedDataParallel | None:
    """Return the wrapper whose forward is running, if any."""
    return DistributedDataParallel._active_ddp_module


def unaffected_by_broadcast(buffer: Tensor) -> Tensor:
    """Return ``buffer``, safe to save for backward. torch 2.11 counts each forward pass's broadcast as a change."""
    distributed = dist.is_available() and dist.is_initialized()
    return buffer.data if distributed and not under_transform() else buffer


def unknown_parameters(ddp: DistributedDataParallel, parameters: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the ``parameters`` that ``ddp`` neither reduces nor was told to ignore."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    known = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
    known.update(id(parameter) for name, parameter in ddp.module.named_parameters() if name in ddp.parameters_to_ignore)
    return [name for name, parameter in parameters.items() if id(parameter) not in known]


def unknown_buffers(ddp: DistributedDataParallel, paths: Iterable[str]) -> list[str]:
    """Return the ``paths``, within the wrapped module, of buffers that ``ddp`` neither has nor was told to ignore."""
    return [path for path in paths if path not in ddp.named_module_buffers and path not in ddp.parameters_to_ignore]


def ignore_hidden_parameters(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """DDP asks each layer for its parameters, and would wait for gradients that go to the vector instead."""
    ddp.parameters_to_ignore.update(
        f"{path}.{key}" for path, layer in module.named_modules() for key in hidden_in(layer)
    )
