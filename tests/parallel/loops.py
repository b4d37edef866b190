"""Loops that must give the same on several ranks as in one process on the joined batches."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import flatparam as fp
from flatparam import _ranks as ranks
from tests.helpers import elsewhere, mlp, probe, randn


class Team:
    """The ranks of ``group``, or with None one process that does all their work."""

    def __init__(self, group, folder):
        self.group, self.folder = group, folder
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())
        self.unroll = partial(fp.unroll, group=group)
        torch.manual_seed(0)
        model = mlp()
        model.register_parameter("scale", nn.Parameter(torch.tensor(1.5).double()))
        model.register_parameter("shift", nn.Parameter(randn(2)))
        model.register_forward_hook(lambda model, _, output: model.scale * output + model.shift)
        self.net = fp.flatten(model)  # 35 weights, which neither two nor three ranks divide
        self.start, self.query = elsewhere(self.net), randn(6, 3)
        self.x, self.rates, self.captured = (randn(*shape).requires_grad_() for shape in ((5, 6, 3), (35,), (2,)))
        self.leaves = self.start, self.x, self.rates, self.captured

    def share(self, rows):
        return rows[..., self.rank :: self.count, :]

    def loss(self, w, x):
        return (fp.call(self.net, w, x) * self.captured).sin().square().mean()

    def outer(self, vector):
        return self.loss(vector, self.share(self.query))

    def mean(self, tensor):
        tensor = tensor.detach() / self.count
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gradients(self, loss, **options):
        grads = torch.autograd.grad(loss, self.leaves, allow_unused=True, **options)
        return [self.mean(torch.zeros_like(t) if g is None else g) for g, t in zip(grads, self.leaves, strict=True)]


def whole(state):
    state = tree_map_only(DTensor, lambda t: t.detach().full_tensor(), state)
    return tree_map_only(torch.Tensor, lambda t: t.detach() if t.numel() or t.dim() < 2 else len(t), state)


class Normalised:
    def __init__(self, rate):
        self.rate = rate

    def init(self, vector):
        return (vector.norm() * vector,)

    def step(self, vector, grad, state):
        mean = 0.1 * state[0] + grad
        return vector - self.rate * mean / mean.norm(), (mean,)


def rules(team):
    each, one = team.rates.sigmoid() / 10, team.rates[0].sigmoid() / 10
    groups = [
        ("0.weight", fp.muon(each[:5, None], momentum=0.8)),
        (fp.select("2.weight")[:, ::2], fp.clip(fp.adamw(each[:3], eps_root=1e-6), 0.01)),
        (fp.select("2.weight")[:, 1::2], fp.muon(one)),
        ("0.bias", Normalised(one)),
        ("scale", fp.rmsprop(one, eps_root=1e-6)),
        ("shift", fp.sgd(one)),
    ]
    return {
        "sgd": fp.sgd(each, momentum=0.9, weight_decay=0.1, nesterov=True),
        "adam": fp.adam(each, eps=0, amsgrad=True, eps_root=1e-6),
        "adamw": fp.adamw(lambda step: each / (step + 1), eps_root=1e-6),
        "rmsprop": fp.rmsprop(one, momentum=0.5, centered=True, eps_root=1e-4),
        "clip": fp.clip(fp.sgd(0.5, momentum=0.5), lambda step: one),
        "own": fp.clip(Normalised(one), 0.1),
        "grouped": fp.clip(fp.grouped(team.net, groups), 0.2),
        "list": [fp.adam(one, eps_root=1e-6)] * 2 + [fp.sgd(each, momentum=0.9)] * 3,
    }


RULES = "sgd", "adam", "adamw", "rmsprop", "clip", "own", "grouped", "list"
MODES = "full", "first_order", "recompute"


def plain(team, rule, mode):
    options = {"mode": mode, "snapshots": 2 if mode == "recompute" else None}
    result = team.unroll(team.loss, team.start, team.share(team.x)[:3], rules(team)[rule], **options)
    return result.vector.detach(), result.losses, whole(result.state), team.gradients(team.outer(result.vector))


def every_option(team, mode):
    derived, seen, steps = team.captured.exp(), [], []

    def loss(w, x):
        return team.loss(w, x) * derived.sum(), {"outer": team.outer(w)}

    options = {"mask": team.net.mask("0"), "has_aux": True, "accumulate": 2, "mode": mode}
    options |= {"on_step": seen.append if team.rank == 0 else None}
    if mode == "recompute":
        options |= {"snapshots": 2, "offload": team.folder, "on_backward": steps.append}
    batches = (x for x in team.share(team.x)) if team.rank else team.share(team.x)
    result = team.unroll(loss, team.start, batches, rules(team)["adamw"], **options)
    gradients = team.gradients(team.outer(result.vector) + probe(result.aux["outer"]))
    return team.mean(result.aux["outer"]), gradients, steps, result.losses


def third_order(team, mode):
    vector = team.unroll(team.loss, team.start, team.share(team.x)[:3], rules(team)["grouped"], mode=mode).vector
    total = team.outer(vector)
    for _ in range(2):  # a linear function of each rank's gradient adds up as the gradients do
        total = probe(torch.autograd.grad(total, team.start, create_graph=True)[0])
    return team.gradients(total, retain_graph=True), team.gradients(team.outer(vector))


def going_on(team, mode):
    rule, x = rules(team)["adamw"], team.share(team.x)
    given = rule.init(team.start) | {"exp_avg": team.rates.sin(), "exp_avg_sq": team.rates.exp()}
    first = team.unroll(team.loss, team.start, x[:2], rule, state=given, mode=mode)
    empty = team.unroll(team.loss, first.vector, [], rule, state=first.state, mode=mode)
    second = team.unroll(team.loss, empty.vector, x[2:], rule, state=empty.state, mode=mode)
    return whole(second.state), team.gradients(team.outer(second.vector))


def stopping(team):
    seen = []

    def on_step(step):
        seen.append(tuple(step))
        if team.rank == team.count - 1 and step.index == 2:
            step.stop()

    result = team.unroll(team.loss, team.start, team.share(team.x), fp.adam(0.1), on_step=on_step)
    return seen, result.vector.detach()


def carrying(team, mode):
    """Each row has a hidden state, which stays on the rank that has the row."""

    def loss(w, x, hidden):
        hidden = (fp.call(team.net, w, x) + hidden).tanh()
        return (hidden * team.captured).square().mean(), hidden

    options = {"mode": mode, "accumulate": 2, "snapshots": 2 if mode == "recompute" else None}
    first = team.share(team.x[0, :, :2])
    result = team.unroll(loss, team.start, team.share(team.x), rules(team)["adamw"], carry=first, **options)
    return team.mean(result.carry.mean()), team.gradients(team.outer(result.vector) + result.carry.sin().mean())


def without_history(team):
    run = partial(team.unroll, team.loss, team.start, team.share(team.x), fp.adam(0.1), mode="recompute")
    with torch.no_grad():
        first = run()
    with torch.inference_mode():
        second = run(state=first.state)
    return first.vector, second.vector.clone()


def more_ranks_than_entries(team, mode):
    start = team.start[:2] * (1 + 1j)
    mesh = team.group and DeviceMesh.from_group(team.group, "cpu")

    def loss(w, x):
        return (w * x[:, :2]).sin().abs().square().mean()

    rule = fp.clip(fp.sgd(0.1, momentum=0.9), 0.3)
    return team.gradients(probe(fp.unroll(loss, start, team.share(team.x), rule, mode=mode, group=mesh).vector.abs()))


def one_rank_asks(team, mode):
    """Only the first rank's batches need a gradient."""
    x = team.share(team.x) if team.rank == 0 else team.share(team.x).detach()
    team.outer(team.unroll(team.loss, team.start.detach(), x, fp.adam(0.1), mode=mode).vector).backward()
    return team.mean(torch.zeros_like(team.x) if team.x.grad is None else team.x.grad)[:, 0]


def inside_ddp(team, mode):
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.start, self.x, self.rates, self.captured = (nn.Parameter(t.detach()) for t in team.leaves)

        def forward(self):
            team.rates, team.captured = self.rates, self.captured
            result = team.unroll(team.loss, self.start, team.share(self.x), rules(team)["adam"], mode=mode)
            return team.outer(result.vector)

    learner = Learner()
    options = {"process_group": team.group, "bucket_cap_mb": 1e-4}
    wrapped = learner if team.group is None else DistributedDataParallel(learner, **options)
    optimizer = torch.optim.SGD(learner.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        wrapped().backward()
        optimizer.step()
    return dict(learner.state_dict())


def implicit(team, solver):
    def loss(w, x):
        return team.loss(w, x) + 10 * (w - team.start).square().sum()

    x, options = team.share(team.x)[0], {"solver": solver, "lr": 0.04 if solver == "neumann" else None}
    with torch.no_grad():
        best = team.unroll(loss, team.start, [x] * 12, fp.sgd(0.04)).vector
    return team.gradients(team.outer(fp.implicit(loss, best, x, tolerance=1e-13, group=team.group, **options)))


def torch_optimizer(team, kind, mode):
    """Two groups, a scheduler and a state. The ranks' shares are unequal, and ``weight=`` makes up for that."""
    model = team.net.module
    groups = [{"params": [model[0].weight, model[2].weight]}, {"params": [model[0].bias, model.scale], "lr": 0.1}]
    optimizer = getattr(torch.optim, kind)(groups, 0.02, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    team.net(team.query).square().sum().backward()
    optimizer.step(), scheduler.step()
    rule, state = fp.from_optimizer(team.net, optimizer, scheduler, eps_root=1e-6)
    batches = [team.share(x[: 5 - i % 2]) for i, x in enumerate(team.x)]
    options = {"state": state, "mode": mode, "accumulate": [2, 1, 2], "weight": len}
    result = team.unroll(team.loss, team.start, batches, fp.clip(rule, 0.1), **options)
    return result.vector.detach(), result.losses, team.gradients(team.outer(result.vector))


def own_state(team):
    """With no ``state=``, each rank starts from its rows of the optimizer's."""
    model = team.net.module
    optimizer = torch.optim.Adam([{"params": model[0].parameters()}, {"params": [model[2].weight], "lr": 0.1}], 0.02)
    team.net(team.query).square().sum().backward()
    optimizer.step()
    rule, state = fp.from_optimizer(team.net, optimizer)
    run = partial(team.unroll, team.loss, team.start, team.share(team.x)[:2], rule)
    found = run().vector.detach()
    torch.testing.assert_close(found, run(state=state).vector.detach())
    return found


def implicit_over_batches(team):
    def loss(w, x):
        return team.loss(w, x) + 10 * (w - team.start).square().sum()

    options = {"batches": team.share(team.x)[:2], "tolerance": 1e-13, "group": team.group, "exact": False}
    return team.gradients(team.outer(fp.implicit(loss, team.start.detach(), **options)))


CASES = [
    *[(plain, rule, mode) for rule in RULES for mode in MODES],
    *[(case, mode) for case in (every_option, going_on, carrying, more_ranks_than_entries) for mode in MODES],
    *[(case, mode) for case in (third_order, one_rank_asks, inside_ddp) for mode in ("full", "recompute")],
    *[(torch_optimizer, kind, mode) for kind in ("Adam", "AdamW", "NAdam") for mode in MODES],
    (implicit_over_batches,),
    (implicit, "cg"),
    (implicit, "neumann"),
    (stopping,),
    (without_history,),
    (own_state,),
]


@torch.no_grad()
def resumed(saver, loader, rule):
    """Two steps on one team and a checkpoint, then three steps on the other."""

    def run(team, w, x, **options):
        return team.unroll(team.loss, w, team.share(x), rules(team)[rule], **options)

    folder, first = saver.folder / f"{rule}-{max(saver.count, 2)}", run(saver, saver.start, saver.x[:2])
    if saver.count > 1:
        dcp.save({"vector": first.vector, "state": first.state}, checkpoint_id=folder, process_group=saver.group)
    dist.barrier()
    template = run(loader, loader.start, loader.x[:1])
    saved = {"vector": template.vector, "state": template.state}
    dcp.load(saved, checkpoint_id=folder, process_group=loader.group)
    return run(loader, saved["vector"], loader.x[2:], state=saved["state"]).vector


def exchanges(team):
    """By mode: how many whole vectors five steps and their backward pass hand to collectives."""
    counts = dict.fromkeys(MODES, 0)

    def counted(collective, mode):
        def run(first, second, group):
            counts[mode] += max(len(first), len(second)) // 35 if first.is_floating_point() else 0
            collective(first, second, group)

        return run

    for mode in MODES:
        ways = {name: counted(getattr(ranks, name), mode) for name in ("all_gather_into", "reduce_scatter_into")}
        with mock.patch.multiple(ranks, **ways):
            team.outer(team.unroll(team.loss, team.start, team.share(team.x), fp.adam(), mode=mode).vector).backward()
    return counts


def mistakes(team):
    """By name: a mistake of the last rank's, and what every rank's error must say."""
    odd, x, start = team.rank == team.count - 1, team.share(team.x), team.start

    def run(loss=team.loss, vector=start, batches=x, rule=None, **options):
        return team.unroll(loss, vector, batches, rule or fp.adam(0.1), **options)

    def failing(at):
        runs = iter(range(100))
        return lambda w, x: team.loss(w, x) * (1 / (next(runs) - at) and 1) if odd else team.loss(w, x)

    def other_inputs(mode):
        batches = [batch.detach().requires_grad_() for batch in x]
        torch.autograd.grad(run(batches=batches, mode=mode).vector.sum(), batches[3 * odd])

    def from_the_first_rank():
        with torch.no_grad():
            states = [run().state]
        dist.broadcast_object_list(states, 0)
        run(state=states[0])

    def skipping_backward():
        result = run()
        return run() if odd else result.vector.sum().backward()

    return {
        "vector": (lambda: run(vector=start + 1e-15 * odd), "vector must be the same on all ranks"),
        "length": (lambda: run(vector=start[odd:]), "has a vector of shape (34,)"),
        "history": (lambda: run(vector=start.detach() if odd else start), "without history"),
        "mask": (lambda: run(mask=team.net.mask("0" if odd else "2")), "mask must be the same on all ranks"),
        "fewer batches": (lambda: run(batches=iter(x[odd:])), "has no batch for step 4"),
        "no batches": (lambda: run(batches=[] if odd else x), "has no batch for step 0"),
        "a short step": (lambda: run(batches=x[: 4 - odd], accumulate=2), "has 1 more of its batches for step 1"),
        "rate": (lambda: run(rule=fp.sgd(torch.tensor(0.1 + odd))), "rule must be the same on all ranks"),
        "schedule": (lambda: run(rule=fp.sgd(lambda step: 0.1 + odd * step)), "differs at step 1"),
        "no minimiser": (
            lambda: fp.implicit(lambda w, x: (w - x.sum()).square().sum(), start, x[0], group=team.group),
            "not a minimiser",
        ),
        "own rate": (lambda: run(rule=Normalised(0.1 + odd)), "rule must be the same on all ranks"),
        "learned rate": (lambda: run(rule=fp.sgd(torch.ones((), requires_grad=odd))), "rule must be the same"),
        "whole state": (lambda: run(state=run(group=None).state), "what is not sharded in state must be the same"),
        "the first rank's state": (from_the_first_rank, "another rank's rows"),
        "mode": (lambda: run(mode="recompute" if odd else "full"), "has mode='recompute'"),
        "an option": (lambda: run(accumulate=1 - odd), "accumulate must be"),
        "an error": (lambda: run(failing(2)), "division by zero"),
        "an error in a replay": (lambda: run(failing(7), mode="recompute").vector.sum().backward(), "division by zero"),
        "other inputs": (partial(other_inputs, "full"), "out of step"),
        "other inputs in a replay": (partial(other_inputs, "recompute"), "out of step"),
        "another loop": (lambda: [run(), run()][odd].vector.sum().backward(), "out of step"),
        "no backward": (skipping_backward, "starts a loop"),
        "a shard's worth": (lambda: run(rule=fp.sgd(torch.ones(12))), "lr must broadcast to the whole shape"),
        "state in a loss": (lambda: run().state["exp_avg"].full_tensor().sum().backward(), "Detach it"),
        "state with no group": (lambda: run(state=run().state, group=None), "Pass its group= too"),
        "a sharded vector": (lambda: run(vector=run().state["exp_avg"]), "must be a plain tensor"),
        "vmap": (lambda: torch.vmap(lambda w: run(vector=w).vector)(start[None]), "needs plain autograd"),
        "jvp": (lambda: torch.func.jvp(lambda w: run(vector=w).vector, (start,), (start,)), "needs plain autograd"),
        "batched": (lambda: torch.autograd.grad(run().vector, start, start[None], is_grads_batched=True), "one at a"),
        "implicit": (lambda: fp.implicit(team.loss, start + odd, x[0], group=team.group), "must be the same"),
    }


def message_of(mistake):
    with pytest.raises((RuntimeError, ValueError, ZeroDivisionError)) as raised:
        mistake()
    return str(raised.value)
