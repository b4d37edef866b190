"""One meta-gradient of sinusoid MAML: a 1-40-40-1 MLP, 25 tasks of 10 points, 5 inner steps, one thread."""

import copy
import os
import tempfile
import time
from unittest import mock

import higher
import torch
import torch.nn.functional as F
import torchopt
from torch import func, nn
from torch.testing import assert_close

import flatparam as fp

from .measure import Race

STEPS, RATE = 5, 0.01


def with_flatparam(model):
    net = fp.flatten(copy.deepcopy(model))

    def loss(w, batch):
        return F.mse_loss(fp.call(net, w, batch[0]), batch[1])

    def task(w, x, y, query_x, query_y):
        return loss(fp.unroll(loss, w, [(x, y)] * STEPS, fp.sgd(RATE)).vector, (query_x, query_y))

    return task, net.flat_param


def by_hand(model):
    def loss(weights, x, y):
        return F.mse_loss(func.functional_call(model, weights, x), y)

    def task(weights, x, y, query_x, query_y):
        for _ in range(STEPS):
            grads = func.grad(loss)(weights, x, y)
            weights = {name: weights[name] - RATE * grads[name] for name in weights}
        return loss(weights, query_x, query_y)

    return task, dict(model.named_parameters())


def with_higher(model, x, y, query_x, query_y):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    with higher.innerloop_ctx(model, optimizer, copy_initial_weights=False) as (adapted, inner):
        for _ in range(STEPS):
            inner.step(F.mse_loss(adapted(x), y))
        return F.mse_loss(adapted(query_x), query_y)


def with_torchopt(model, x, y, query_x, query_y):
    start, inner = torchopt.extract_state_dict(model), torchopt.MetaSGD(model, RATE)
    for _ in range(STEPS):
        inner.step(F.mse_loss(model(x), y))
    loss = F.mse_loss(model(query_x), query_y)
    torchopt.recover_state_dict(model, start)
    return loss


def rows():
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
    x, query_x = torch.rand(2, 25, 10, 1) * 10 - 5
    amplitude, phase = torch.rand(2, 25, 1, 1)
    tasks = x, amplitude * (x + 3 * phase).sin(), query_x, amplitude * (query_x + 3 * phase).sin()

    def looped(task, subject, parameters):
        return lambda: torch.autograd.grad(
            sum(task(subject, *one) for one in zip(*tasks, strict=True)) / 25, parameters
        )

    def outer(task):
        return lambda w: torch.vmap(task, (None, 0, 0, 0, 0))(w, *tasks).mean()

    def batched(task, weights):
        parameters = list(weights.values()) if isinstance(weights, dict) else weights
        return lambda: torch.autograd.grad(outer(task)(weights), parameters)

    def compiled(task, weights):
        """With the outer gradient inside, the compiler sees one graph."""
        gradient = torch.no_grad()(torch.compile(func.grad(outer(task)), fullgraph=True))
        return lambda: gradient(weights)

    def flat(gradients):
        gradients = gradients.values() if isinstance(gradients, dict) else gradients
        return torch.cat([g.flatten() for g in gradients])

    task, vector = with_flatparam(model)
    contenders = {
        "higher": looped(with_higher, model, list(model.parameters())),
        "TorchOpt": looped(with_torchopt, model, list(model.parameters())),
        "loop": looped(task, vector, vector),
        "vmap": batched(task, vector),
        "compiled": compiled(task, vector),
        "torch.func, vmap": batched(*by_hand(model)),
        "torch.func, compiled": compiled(*by_hand(model)),
    }
    expected, first_call = flat(contenders["higher"]()), {}
    for name, run in contenders.items():
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=empty):
            start = time.perf_counter()
            assert_close(flat(run()), expected, rtol=1e-3, atol=1e-5)
            first_call[name] = time.perf_counter() - start
    race = Race("Sinusoid MAML", contenders)
    yield race.faster("loop", "higher")
    yield race.faster("vmap", "higher")
    row = race.faster("compiled", "higher")
    row.detail += f"; {first_call['compiled']:.0f} s to compile"
    yield row
    yield race.faster("vmap", "TorchOpt")
    yield race.faster("vmap", "torch.func, vmap")
    yield race.faster("compiled", "torch.func, compiled")
