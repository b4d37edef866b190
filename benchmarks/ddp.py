"""A step on two gloo ranks with one thread each, beside the plain model under DDP."""

import copy
import pickle
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import flatparam as fp

from .measure import Race, Row, training_step


def contenders(model):
    flat, split = fp.flatten(copy.deepcopy(model)), fp.flatten(copy.deepcopy(model))
    split.split("*")
    return {"flat": flat, 'split("*")': split, "plain": copy.deepcopy(model)}


def overlap(name, module, x):
    """The share of the backward pass that is still to run when the first all-reduce starts."""
    model, starts, shares = DistributedDataParallel(module, bucket_cap_mb=4), [], []

    def hook(state, bucket):
        starts.append(time.perf_counter())
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, hook)
    for _ in range(9):
        model.zero_grad()
        starts.clear()
        loss = model(x).square().mean()
        begin = time.perf_counter()
        loss.backward()
        shares.append((starts[-1] - starts[0]) / (starts[-1] - begin))
    detail = f"{len(starts)} all-reduces"
    return Row(f"Two ranks, overlap: {name}", "its backward pass", shares[2:], "overlapped", detail)


def rank_main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    model = nn.Sequential(*(module for _ in range(8) for module in (nn.Linear(1024, 1024), nn.ReLU())))
    x = torch.randn(128, 1024)
    steps = {
        name: training_step(
            DistributedDataParallel(module),
            torch.optim.Adam(module.parameters(), 1e-5, fused=True),
            lambda m: m(x).square().mean(),
        )
        for name, module in contenders(model).items()
    }
    race = Race("Two ranks, 8 x Linear(1024)", steps, calls=1)  # the ranks must take equally many steps
    found = [race.cost("flat", "plain"), race.cost('split("*")', "plain")]
    found += [overlap(name, module, x) for name, module in contenders(model).items()]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))
    dist.destroy_process_group()
    time.sleep(0.2)  # gloo's threads abort the process if they free a tensor while Python exits


def rows():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (Path(folder),), nprocs=2)
        return pickle.loads((Path(folder) / "0.pickle").read_bytes())
