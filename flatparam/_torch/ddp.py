"""What the running DistributedDataParallel keeps in sync. It decides once, when it wraps the model.

Upstream: pytorch/pytorch#12603 (parameters are fixed at construction) and #43690 (ignoring some).
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .overrides import hidden_in
from .transforms import transformed


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is running, if any."""
    return DistributedDataParallel._active_ddp_module


def unaffected_by_broadcast(buffer: Tensor) -> Tensor:
    """``buffer``, safe to save for backward. torch 2.11 counts each forward pass's broadcast as a change to it."""
    distributed = dist.is_available() and dist.is_initialized()
    return buffer.data if distributed and not transformed() else buffer


def unsynchronised(ddp: Any, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> list[str]:
    """The names of those of ``ddp``'s tensors that it did not know of when it was built."""
    reduced = {id(p) for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()}
    known = reduced | {id(buffer) for buffer in ddp.modules_buffers}
    ignored = {id(p) for name, p in ddp.module.named_parameters() if name in ddp.parameters_to_ignore}
    known |= ignored
    return [name for name, tensor in {**parameters, **buffers}.items() if id(tensor) not in known]


@cache
def keep_hidden_parameters_from_ddp() -> None:
    """DDP asks each layer for its parameters, and would wait for gradients that go to the vector."""

    def ignore_hidden(parent: nn.Module, name: str, module: nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            hidden = (f"{path}.{key}" for path, layer in module.named_modules() for key in hidden_in(layer))
            parent.parameters_to_ignore.update(hidden)

    register_module_module_registration_hook(ignore_hidden)
