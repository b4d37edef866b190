"""The memory of a recomputed loop that carries an LSTM's state and BatchNorm's statistics, as the steps grow."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp

from .measure import Row, in_new_process, peak_resident_megabytes

BATCH, LENGTH, WIDTH, SNAPSHOTS = 32, 8, 128, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm, self.head = nn.LSTM(1, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x, hidden):
        y, hidden = self.lstm(x, hidden)
        return self.head(self.norm(y.flatten(0, 1))).view_as(x), hidden


def measure(mode, steps):
    torch.manual_seed(0)
    net, chunks = fp.flatten(Model()), torch.randn(steps, LENGTH + 1, BATCH, 1)

    def loss(w, chunk, carry):
        hidden, buffers = carry
        prediction, hidden = fp.call(net, w, (chunk[:-1], hidden), buffers=buffers)
        return F.mse_loss(prediction, chunk[1:]), (hidden, buffers)

    def meta_gradient(chunks):
        carry = (torch.zeros(1, BATCH, WIDTH),) * 2, dict(net.module.named_buffers())
        options = {"mode": mode, "snapshots": SNAPSHOTS if mode == "recompute" else None}
        result = fp.unroll(loss, net.train().flat_param, chunks, fp.sgd(0.01), carry=carry, **options)
        net.eval()
        loss(result.vector, chunks[0], result.carry)[0].backward()

    return peak_resident_megabytes(lambda: meta_gradient(chunks))


def rows():
    short, long, full = (
        float(in_new_process("benchmarks.carry", *case))
        for case in (("recompute", 50), ("recompute", 400), ("full", 400))
    )
    case = "LSTM with a carry, 400 recomputed steps"
    yield Row(case, "50 steps", [long / short], "the memory", f"{long:.0f} vs {short:.0f} MB")
    yield Row(case, 'mode="full"', [long / full], "the memory", f"{long:.0f} vs {full:.0f} MB")


if __name__ == "__main__":
    print(measure(sys.argv[1], int(sys.argv[2])))
