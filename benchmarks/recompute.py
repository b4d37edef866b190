"""A long unroll of a ConvNet (three blocks, 128 channels, GroupNorm) on ten 32 x 32 images.

Each run has a process of its own, because peak resident memory cannot be reset.
"""

import json
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import flatparam as fp

from .measure import Row, in_new_process, peak_resident_megabytes

RATE = 0.001


def convnet():
    def block(channels):
        return nn.Conv2d(channels, 128, 3, padding=1), nn.GroupNorm(128, 128), nn.ReLU(), nn.AvgPool2d(2)

    return nn.Sequential(*block(3), *block(128), *block(128), nn.Flatten(), nn.Linear(2048, 10))


def measure(method, steps):
    torch.manual_seed(0)
    model, images, labels = convnet(), torch.randn(10, 3, 32, 32, requires_grad=True), torch.arange(10)
    net = fp.flatten(model) if method == "recompute" else None

    def recompute(steps):
        def loss(w, x):
            return F.cross_entropy(fp.call(net, w, x), labels)

        return [fp.unroll(loss, net.flat_param, [images] * steps, fp.sgd(RATE), mode="recompute").vector]

    def by_hand(steps):
        weights = dict(model.named_parameters())
        for _ in range(steps):
            loss = F.cross_entropy(torch.func.functional_call(model, weights, images), labels)
            grads = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {name: w - RATE * grad for (name, w), grad in zip(weights.items(), grads, strict=True)}
        return weights.values()

    def run(steps):
        weights = (by_hand if net is None else recompute)(steps)
        (images.grad,) = torch.autograd.grad(sum(w.square().sum() for w in weights), images)

    # Loads the kernels without leaving a full step's memory with the allocator.
    F.cross_entropy(model(images[:1]) if net is None else net(images[:1]), labels[:1]).backward()
    start = time.perf_counter()
    megabytes = peak_resident_megabytes(lambda: run(steps))
    return {"seconds": time.perf_counter() - start, "megabytes": megabytes, "gradient": images.grad.flatten().tolist()}


def rows():
    def run(method, steps):
        return json.loads(in_new_process("benchmarks.recompute", method, steps))

    pairs = [(run("recompute", 100), run("by hand", 100)) for _ in range(3)]
    ours, theirs = (torch.tensor(result["gradient"]) for result in pairs[0])
    # In float32, rounding flips a few ReLUs over 100 steps.
    assert_close((ours - theirs).norm() / theirs.norm(), torch.tensor(0.0), rtol=0, atol=0.02)
    for key, meaning, unit in (("megabytes", "the memory", "MB"), ("seconds", "the time", "s")):
        detail = f"{pairs[1][0][key]:,.1f} vs {pairs[1][1][key]:,.1f} {unit}"
        ratios = [a[key] / b[key] for a, b in pairs]
        yield Row("ConvNet, 100 steps: recompute", "create_graph loop", ratios, meaning, detail)
    short, long = pairs[1][0], run("recompute", 1000)
    detail = f"{long['megabytes']:,.0f} vs {short['megabytes']:,.0f} MB"
    yield Row("ConvNet, 1,000 steps", "100 steps", [long["megabytes"] / short["megabytes"]], "the memory", detail)
    per_step = long["seconds"] / 10 / short["seconds"]
    yield Row("ConvNet, a step of 1,000", "a step of 100", [per_step], "the time", f"{long['seconds']:.0f} s in all")


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
