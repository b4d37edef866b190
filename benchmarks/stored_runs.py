"""``StoredRun`` and ``from_optimizer``, on data attribution through 140 steps of an MLP of MNIST's size."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp

from .measure import Race

STEPS, BATCH, QUERIES = 140, 100, 8


def rows():
    model = nn.Sequential(nn.Linear(784, 128), nn.GELU(), nn.Linear(128, 10))
    net = fp.flatten(model)
    images, labels = torch.randn(STEPS + 1, BATCH, 784), torch.randint(10, (STEPS + 1, BATCH))
    weights = torch.ones(STEPS, BATCH, requires_grad=True)

    def losses(w, index):
        return F.cross_entropy(fp.call(net, w, images[index]), labels[index], reduction="none")

    def queries(w):
        return losses(w, STEPS)[:QUERIES]

    def arguments(rule):
        batches = list(enumerate(weights))
        return lambda w, batch: (losses(w, batch[0]) * batch[1]).mean(), net.flat_param.detach(), batches, rule

    adamw = fp.adamw(lambda step: 0.002 * (1 - step / STEPS), eps_root=1e-6)

    def unrolled(rule=adamw, state=None):
        vector = fp.unroll(*arguments(rule), state=state, mode="recompute").vector
        return torch.autograd.grad(queries(vector)[0], weights)

    def stored():
        with tempfile.TemporaryDirectory() as folder:
            return fp.StoredRun(folder, *arguments(adamw)).grad(lambda w: queries(w)[0], [weights])

    def from_optimizer(groups):
        optimizer = torch.optim.AdamW(groups, 0.002)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
        return unrolled(*fp.from_optimizer(net, optimizer, scheduler, eps_root=1e-6))

    matrices, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    contenders = {
        "unroll": unrolled,
        "StoredRun": stored,
        "from_optimizer": lambda: from_optimizer(model.parameters()),
        "from_optimizer, two groups": lambda: from_optimizer([{"params": matrices}, {"params": biases}]),
    }
    for contender in contenders.values():
        torch.testing.assert_close(contender(), unrolled(), rtol=1e-3, atol=1e-7)
    race = Race("MNIST MLP, 140 steps", contenders, rounds=9, calls=1, warmups=0)
    yield race.cost("StoredRun", "unroll")
    yield race.cost("from_optimizer", "unroll")
    yield race.cost("from_optimizer, two groups", "unroll")

    with tempfile.TemporaryDirectory() as folder:
        run = fp.StoredRun(folder, *arguments(adamw))
        contenders = {
            "8 queries at once": lambda: run.grad(queries, [weights])[0],
            "8 passes": lambda: torch.stack(
                [run.grad(lambda w, i=i: queries(w)[i], [weights])[0] for i in range(QUERIES)]
            ),
        }
        torch.testing.assert_close(*(each() for each in contenders.values()), rtol=1e-3, atol=1e-7)
        race = Race("MNIST MLP, 140 steps", contenders, rounds=3, calls=1, warmups=0)
        yield race.cost("8 queries at once", "8 passes")
