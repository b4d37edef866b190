"""Training runs that must end alike in one process and on two DDP ranks.

Each takes a ``World`` and returns tensors. Losses are means over equal shares, so the average of the ranks'
gradients is the joined batch's.
"""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import flatparam as fp
from tests.helpers import Heads, mlp, randn

ROWS, COLUMNS = fp.select("0.weight")[1:3], fp.select("2.weight")[:, ::2]


class World:
    def __init__(self, folder, **options):
        self.distributed = dist.is_initialized()
        self.rank = dist.get_rank() if self.distributed else 0
        self.folder, self.options = folder, options
        self.data = torch.Generator().manual_seed(9)
        torch.manual_seed(self.rank)  # ranks start apart, and DDP must bring them together

    def wrap(self, module):
        return DistributedDataParallel(module, **self.options) if self.distributed else module

    def share(self, *shape):
        joined = torch.randn(4, *shape, generator=self.data, dtype=torch.float64)
        return joined.chunk(2)[self.rank] if self.distributed else joined

    def train(self, optimizer, loss, steps=3):
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    def fit(self, model, optimizer, steps=3):
        self.train(optimizer, lambda: model(self.share(3)).sin().mean(), steps)


def ordinary(world, prepare):
    net = fp.flatten(mlp())
    prepare(net)
    world.fit(world.wrap(net), torch.optim.AdamW(net.parameters(), 0.05))
    return net.state_dict()


def in_place(world, flat):
    model = mlp()
    fp.split(model, ROWS, COLUMNS, "2.bias")
    model = fp.flatten(model) if flat else model
    world.fit(world.wrap(model), torch.optim.AdamW(model.parameters(), 0.05))
    return model.state_dict()


def rules_in_place(world):
    model = mlp(3, 5, 4, 2)
    fp.feedback_alignment(model)
    fp.direct_feedback(model, "3")
    fp.substitute(model, "2.weight", forward=torch.sign)
    fp.split(model, ROWS, COLUMNS, "4")
    world.fit(world.wrap(model), torch.optim.AdamW(model.parameters(), 0.05))
    return model.state_dict()


def reselect_and_resume(world):
    def start():
        net = fp.flatten(mlp())
        return net, world.wrap(net), fp.MaskedOptimizer(net, torch.optim.AdamW, [ROWS], lr=0.05)

    net, model, optimizer = start()
    world.fit(model, optimizer)
    optimizer.reselect([fp.select("0.weight")[2:], COLUMNS])
    world.fit(model, optimizer)
    if world.distributed:  # the single process goes on without a pause
        if world.rank == 0:
            torch.save([net.state_dict(), optimizer.state_dict()], world.folder / "checkpoint.pt")
        dist.barrier()
        net, model, optimizer = start()
        weights, state = torch.load(world.folder / "checkpoint.pt")
        net.load_state_dict(weights), optimizer.load_state_dict(state)
    world.fit(model, optimizer)
    return net.flat_param


def reselect_in_place(world):
    """The wrapper stays, because the slices keep their shapes."""
    model = mlp()
    optimizer = fp.MaskedOptimizer(model, torch.optim.AdamW, [ROWS, COLUMNS, "2.bias"], lr=0.05)
    wrapped = world.wrap(model)
    world.fit(wrapped, optimizer)
    optimizer.reselect([fp.select("0.weight")[[4, 2]], fp.select("2.weight")[:, 1:4], "2.bias"])
    world.fit(wrapped, optimizer)
    return model.state_dict()


def accumulation(world):
    net = fp.flatten(mlp())
    model = world.wrap(net)
    net.mask_grad(ROWS, COLUMNS)

    def loss():
        with model.no_sync() if world.distributed else nullcontext():
            fp.call(model, net.flat_param * 0.9, world.share(3)).sin().mean().backward()
        return model(world.share(3)).cos().mean()

    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    world.fit(model, optimizer, 1)  # static_graph cannot start with no_sync
    world.train(optimizer, loss)
    return net.flat_param


def maml(world, mode="full", inner_through_ddp=False, prepare=lambda net: None):
    net = fp.flatten(mlp())
    prepare(net)
    model = world.wrap(net)

    def loss(model, w, x):
        return fp.call(model, w, x).sin().mean()

    def outer():
        inner, tasks = partial(loss, model if inner_through_ddp else net), world.share(2, 5, 3)
        adapted = [fp.unroll(inner, net.flat_param, [task[0]] * 2, fp.sgd(0.3), mode=mode).vector for task in tasks]
        return sum(loss(model, w, task[1]) for w, task in zip(adapted, tasks, strict=True)) / len(tasks)

    world.train(torch.optim.Adam(net.parameters(), 0.05), outer)
    return net.flat_param


class Distillation(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.net, self.mode = fp.flatten(mlp()).requires_grad_(False), mode
        self.images, self.rates = nn.Parameter(randn(3, 3)), nn.Parameter(randn(2).abs())

    def loss(self, w, x):
        return fp.call(self.net, w, x).sin().mean()

    def forward(self, real):
        rules = [fp.sgd(rate) for rate in self.rates]
        return self.loss(
            fp.unroll(self.loss, self.net.flat_param, [self.images] * 2, rules, mode=self.mode).vector, real
        )


def distillation(world, mode):
    module = Distillation(mode)
    model = world.wrap(module)
    world.train(torch.optim.Adam(module.parameters(), 0.05), lambda: model(world.share(3)))
    return module.state_dict()


def heads_by_rank(world):
    """Each rank uses one head, so each head has a gradient."""
    net = fp.flatten(Heads())
    model, optimizer = world.wrap(net), torch.optim.AdamW(net.module.parameters(), 0.05)

    def loss():
        x = world.share(3)
        if world.distributed:
            return model(x, world.rank).sin().mean()
        return sum(model(part, head).sin().mean() for head, part in enumerate(x.chunk(2))) / 2

    world.train(optimizer, loss)
    return net.flat_param


SCENARIOS = {
    "fp.split": partial(in_place, flat=False),
    "fp.split, flattened": partial(in_place, flat=True),
    "plain": partial(ordinary, prepare=lambda net: None),
    "split": partial(ordinary, prepare=lambda net: net.split(ROWS, COLUMNS)),
    "split all": partial(ordinary, prepare=lambda net: net.split("*")),
    "mask_grad": partial(ordinary, prepare=lambda net: net.mask_grad(ROWS)),
    "feedback": partial(ordinary, prepare=fp.feedback_alignment),
    "direct feedback": partial(ordinary, prepare=lambda net: fp.direct_feedback(net, "1")),
    "rules on an ordinary model": rules_in_place,
    "reselect and resume": reselect_and_resume,
    "reselect an ordinary model": reselect_in_place,
    "no_sync": accumulation,
    "maml": maml,
    "maml, recompute": partial(maml, mode="recompute"),
    "maml, split": partial(maml, prepare=lambda net: net.split(ROWS, COLUMNS)),
    "maml, feedback": partial(maml, prepare=fp.feedback_alignment),
    "maml, inner calls through DDP": partial(maml, inner_through_ddp=True),
    "distillation": partial(distillation, mode="full"),
    "distillation, recompute": partial(distillation, mode="recompute"),
    "heads by rank": heads_by_rank,
}
OPTIONS = ["", "static_graph", "gradient_as_bucket_view", "find_unused_parameters"]


def run(name, option, folder):
    return SCENARIOS[name](World(folder, **({option: True} if option else {})))


def unfreeze(net):
    for leaf in net.parameters():
        leaf.requires_grad_()


LATE_CHANGES = {
    "split": (lambda net: None, lambda net: net.split(ROWS)),
    "merge": (lambda net: net.split(ROWS), lambda net: net.merge()),
    "unfreeze": (lambda net: net.split("*")[0].requires_grad_(False), unfreeze),
    "feedback": (lambda net: None, fp.feedback_alignment),
    "ordinary feedback": (lambda model: None, fp.feedback_alignment),
    "fp.split": (lambda model: None, lambda model: fp.split(model, COLUMNS)),
}


def late_change(name, compiled):
    """The error after a change that DDP has not seen. Wrapping again must clear it."""
    before, after = LATE_CHANGES[name]
    net = mlp() if name in ("fp.split", "ordinary feedback") else fp.flatten(mlp())
    before(net)
    torch.compiler.reset()
    model = DistributedDataParallel(net)
    model = torch.compile(model, backend="eager") if compiled else model
    model(randn(4, 3)).sum().backward()
    after(net)
    with pytest.raises(RuntimeError) as caught:
        model(randn(4, 3))
    del model
    DistributedDataParallel(net)(randn(4, 3)).sum().backward()
    return str(caught.value)


def drifting():
    """The errors of three programs whose ranks would drift apart."""
    x, messages = randn(4, 3), []

    def refused(action):
        with pytest.raises(RuntimeError) as caught:
            action()
        messages.append(str(caught.value))

    net = fp.flatten(mlp())
    ddp = DistributedDataParallel(net)
    result = fp.unroll(lambda w, x: (fp.call(ddp, w, x).sum(),) * 2, net.flat_param, [x], fp.sgd(), has_aux=True)
    torch.autograd.grad(result.aux.sum(), net.flat_param, retain_graph=True)
    refused(result.aux.sum().backward)
    refused(lambda: fp.MaskedOptimizer(net, torch.optim.SGD, [fp.select("0.weight")[dist.get_rank()]]))

    net = fp.flatten(Heads())
    DistributedDataParallel(net)(x).sum().backward()
    refused(torch.optim.AdamW(net.module.parameters()).step)
    return messages


def synchronised_norm():
    net = fp.flatten(nn.Sequential(mlp(), nn.SyncBatchNorm(2).double()))
    run = partial(fp.unroll, lambda w, x: fp.call(net, w, x).sum(), net.flat_param, [randn(4, 3)], fp.sgd())
    with pytest.raises(RuntimeError) as caught:
        run()
    net.eval(), run()
    return str(caught.value)


def sharding():
    """What ``fully_shard`` can do: the gradients through a sharded frozen backbone, and its refusals."""
    mesh, x = init_device_mesh("cpu", (2,)), torch.ones(4, 3).double()
    gradients, refusals = [], []
    for sharded in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(mlp(3, 3), mlp().requires_grad_(False), mlp(2, 2))
        if sharded:
            fully_shard(model[1], mesh=mesh)
        net = fp.flatten(model)
        fp.call(net, 2 * net.flat_param, x).sin().sum().backward()
        gradients.append(net.flat_param.grad)
    whole, split = fp.flatten(mlp()), fp.flatten(mlp())
    split.split("*")
    for net in (whole, split):
        with pytest.raises(AttributeError) as caught:
            fully_shard(net, mesh=mesh)
        refusals.append(str(caught.value))
    net = fp.flatten(mlp())
    net.split("*")
    fully_shard(net.module[0], mesh=mesh)
    with pytest.raises(ValueError, match="so it cannot be sharded"):
        net(x)
    return gradients, refusals
