"""DataParallel without GPUs. torch's own replicate and parallel_apply run; only copies are stood in for."""

import importlib
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn


def data_parallel(module, devices):
    wrapper = nn.DataParallel(nn.Identity())
    wrapper.module = module
    vars(wrapper).update(device_ids=list(range(devices)), output_device=0, dim=0, src_device_obj=torch.device("cpu"))
    return wrapper


def stand_in(monkeypatch, scale=lambda device: 1):
    """``scale`` lets a test give each device other weights."""

    def broadcast(devices, *tensors):
        return [t * scale(device) if t.is_floating_point() else t.clone() for device in devices for t in tensors]

    def broadcast_coalesced(tensors, devices):
        return [
            [t.detach().clone() if device else t for t in tensors] for device in devices
        ]  # the source keeps its own

    for target, value in {
        "_functions.Broadcast": SimpleNamespace(apply=broadcast),
        "scatter_gather.Scatter": SimpleNamespace(apply=lambda devices, _, dim, x: x.chunk(len(devices), dim)),
        "scatter_gather.Gather": SimpleNamespace(apply=lambda device, dim, *parts: torch.cat(parts, dim)),
        "comm.broadcast_coalesced": broadcast_coalesced,
    }.items():
        module, name = target.split(".")
        monkeypatch.setattr(importlib.import_module(f"torch.nn.parallel.{module}"), name, value)
    accelerator = SimpleNamespace(
        is_available=lambda: True,
        current_accelerator=lambda: torch.device("cpu"),
        current_stream=lambda device: nullcontext(),
        device_index=lambda device: nullcontext(),
    )

    class TorchWithAccelerator:
        def __getattr__(self, name):
            return accelerator if name == "accelerator" else getattr(torch, name)

    monkeypatch.setattr(importlib.import_module("torch.nn.parallel.parallel_apply"), "torch", TorchWithAccelerator())
