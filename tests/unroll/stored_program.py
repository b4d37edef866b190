"""A user's program with a ``StoredRun``."""

import itertools
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import flatparam as fp
from tests.helpers import probe, randn

STEPS, EVERY = 7, 3


class Program:
    """Dropout, three generators, a schedule, a state, and gradients for a batch, a captured tensor and the start."""

    def __init__(self, on_loss=lambda: None, group=None, lr=0.05):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        self.on_loss = on_loss
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Dropout(0.3), nn.Linear(5, 2)).double()
        self.net, self.query = fp.flatten(model), randn(4, 3)
        self.weights, self.decay = torch.ones(STEPS * 2, 4).double().requires_grad_(), randn(1).requires_grad_()
        self.inputs = [self.weights, self.decay, self.net.flat_param]
        self.batches = list(zip(randn(STEPS * 2, 4, 3), self.weights.square(), strict=True))
        self.options = {"accumulate": 2, "weight": lambda batch: len(batch[0])}
        if group is not None:
            own = slice(1) if dist.get_rank() == 0 else slice(1, None)
            self.batches = [(x[own], weights[own]) for x, weights in self.batches]
            self.options["group"] = group
            torch.manual_seed(1 + dist.get_rank())
        rule = fp.clip(fp.adam(lambda step: lr * min(step / 2, 1), eps_root=1e-6), 1.0)
        self.arguments = self.loss, self.net.flat_param, self.batches, rule

    def loss(self, w, batch):
        self.on_loss()
        output = fp.call(self.net, w, batch[0] + 0.1 * (random.random() + np.random.rand()))
        return (batch[1][:, None] * output.sin()).mean() + 0.01 * (self.decay * w.square()).sum()

    def queries(self, w):
        self.net.eval()
        output = fp.call(self.net, w, self.query)
        return torch.stack([probe(output), output.square().sum() + self.decay.sum()])

    def stored(self, folder, **options):
        return fp.StoredRun(folder, *self.arguments, **{"every": EVERY} | self.options | options)

    def results(self, folder, **options):
        run = self.stored(folder, **options)
        return run.vector, run.losses, run.grad(self.queries, self.inputs)

    def expected(self, **options):
        result = fp.unroll(*self.arguments, **self.options | options)
        rows = [torch.autograd.grad(query, self.inputs, retain_graph=True) for query in self.queries(result.vector)]
        return result.vector.detach(), result.losses, tuple(map(torch.stack, zip(*rows, strict=True)))


def kill_at(event):
    """Have SIGKILL come at this one among all losses, and the moments around each write and deletion of a file."""
    events = itertools.count()

    def tick():
        if next(events) == event:
            os.kill(os.getpid(), signal.SIGKILL)

    def watched(function):
        return lambda *args, **kwargs: (tick(), function(*args, **kwargs), tick())[1]

    def half_saved(content, stream, save=torch.save):
        stream.write(b"PK")
        stream.flush()
        tick()
        stream.seek(0)
        save(content, stream)

    torch.save, Path.replace, Path.unlink = half_saved, watched(Path.replace), watched(Path.unlink)
    return tick


if __name__ == "__main__":  # with a folder and events: print the exit code of a run that is killed at each
    torch.set_num_threads(1)
    Program().results(f"{sys.argv[1]}/warm")
    for event in map(int, sys.argv[2:]):
        if not (child := os.fork()):
            Program(kill_at(event)).results(f"{sys.argv[1]}/{event}")
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
