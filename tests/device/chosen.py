"""The device that ``FLATPARAM_DEVICE`` names, which is "cpu", "cuda" or "sim", and what a run costs on it."""

import os
from collections import Counter
from typing import NamedTuple

import torch

NAME = os.environ.get("FLATPARAM_DEVICE", "cpu")
if NAME not in ("cpu", "cuda", "sim"):
    raise ValueError(f"FLATPARAM_DEVICE must be cpu, cuda or sim, got {NAME!r}.")
if NAME == "cuda" and not torch.cuda.is_available():
    raise RuntimeError("FLATPARAM_DEVICE is cuda, but torch finds no GPU. To simulate one, set it to sim.")
if NAME != "cuda":  # the other tests are for the CPU, also in the programs that they start
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if NAME == "sim":
    from . import simulator
else:
    simulator = None

DEVICE = torch.device("cpu") if NAME == "cpu" else torch.device(NAME, 0)


class Cost(NamedTuple):
    launches: float
    waits: float  # of the host for the device

    def __sub__(self, other):
        return Cost(self.launches - other.launches, self.waits - other.waits)


def cost(run):
    """Count the simulated device's operators, or the profiler's calls to CUDA."""
    if simulator is not None:
        simulator.counts.clear()
        run()
        return Cost(simulator.counts["launch"], simulator.counts.total() - simulator.counts["launch"])
    with torch.profiler.profile(acc_events=True) as profile:
        run()
    calls = Counter(event.name() for event in profile.profiler.kineto_results.events())
    launches = sum(count for name, count in calls.items() if "LaunchKernel" in name or name == "cudaMemcpyAsync")
    assert launches, "the profiler saw no CUDA calls, so it cannot count waits either. Is CUPTI installed?"
    return Cost(launches, calls["cudaStreamSynchronize"] + calls["cudaEventSynchronize"])  # it syncs the device itself


def synchronize():
    torch.get_device_module(DEVICE).synchronize()
