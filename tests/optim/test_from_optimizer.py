"""``from_optimizer`` against the optimizer itself, and against finite differences."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

import flatparam as fp
from flatparam._optim.chunked_adam import AdamStep
from tests.helpers import assert_derivative, assert_identical, gradient, join, mlp, probe, randn

DECAY = {"weight_decay": 0.1, "maximize": True}
OPTIMIZERS = {
    optim.Adadelta: [{}, {"rho": 0.5, "eps": 0.01} | DECAY],
    optim.Adagrad: [{}, {"lr_decay": 0.3, "initial_accumulator_value": 0.2, "eps": 0.1} | DECAY],
    optim.Adam: [{}, {"betas": (0.7, 0.5), "amsgrad": True} | DECAY],
    optim.AdamW: [{}, {"betas": (0.7, 0.5), "eps": 0.1, "fused": True} | DECAY],
    optim.Adamax: [{}, {"betas": (0.7, 0.5), "eps": 0.1} | DECAY],
    optim.ASGD: [{}, {"lambd": 0.3, "alpha": 0.5, "t0": 2} | DECAY],
    optim.NAdam: [{}, {"momentum_decay": 0.5} | DECAY, {"decoupled_weight_decay": True, "eps": 0.1} | DECAY],
    optim.RAdam: [{}, {"betas": (0.7, 0.9), "eps": 0.1} | DECAY, {"decoupled_weight_decay": True} | DECAY],
    optim.RMSprop: [{}, {"momentum": 0.5, "centered": True, "alpha": 0.7} | DECAY],
    optim.Rprop: [{}, {"etas": (0.3, 1.5), "step_sizes": (0.01, 0.1), "maximize": True}],
    optim.SGD: [{}, {"momentum": 0.5, "dampening": 0.2} | DECAY, {"momentum": 0.5, "nesterov": True}],
}
CASES = [
    pytest.param(kind, each, id=f"{kind.__name__}{i}")
    for kind, cases in OPTIMIZERS.items()
    for i, each in enumerate(cases)
]
BATCHES = torch.randn(10, 4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
BATCHES[..., 0] = 0  # so that a column of the first weight has a gradient of exactly zero


def train(model, optimizers, schedulers, batches):
    for x in batches:
        model.zero_grad()
        probe(model(x).sin()).backward()
        for each in (*optimizers, *schedulers):
            each.step()


def loss_of(net):
    return lambda w, x: probe(fp.call(net, w, x).sin())


def assert_follows(model, optimizers, schedulers=(), before=3, **tolerances):
    train(model, optimizers, schedulers, BATCHES[:before])
    twin, *twins_tools = copy.deepcopy((model, optimizers, schedulers))
    untouched = copy.deepcopy([each.state_dict() for each in (*optimizers, *schedulers)])
    net = fp.flatten(model)
    rule, state = fp.from_optimizer(net, optimizers, schedulers)
    half = fp.unroll(loss_of(net), net.flat_param, BATCHES[before:7], rule, state=state)
    found = fp.unroll(loss_of(net), half.vector, BATCHES[7:], rule, state=half.state).vector
    train(twin, *twins_tools, BATCHES[before:])
    assert_close(found, join(p for p in twin.parameters() if p.requires_grad), **tolerances)
    assert repr([each.state_dict() for each in (*optimizers, *schedulers)]) == repr(untouched)
    return half.state, twins_tools


def two_groups(model):
    return [{"params": [model[0].weight, model[2].weight]}, {"params": [model[2].bias], "lr": 0.02}]


@pytest.mark.filterwarnings("ignore:Seems like")  # a deep copy of an optimizer loses its scheduler's wrapper
@pytest.mark.parametrize(("kind", "options"), CASES)
@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("elaborate", [False, True], ids=["plain", "groups and scheduler"])
def test_trajectories(kind, options, before, elaborate):
    model = mlp()
    optimizer = kind(two_groups(model) if elaborate else model.parameters(), lr=0.05, **options)
    schedulers = [lr_scheduler.CosineAnnealingLR(optimizer, 12)] if elaborate else []
    assert_follows(model, [optimizer], schedulers, before)


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_the_state_is_torchs(kind, options):
    twin = mlp()
    net, twin = fp.flatten(copy.deepcopy(twin)), fp.flatten(twin)
    rule, state = fp.from_optimizer(net, kind([net.flat_param], lr=0.05, **options))
    train(twin, [optimizer := kind([twin.flat_param], lr=0.05, **options)], [], BATCHES)
    state = fp.unroll(loss_of(net), net.flat_param, BATCHES, rule, state=state).state
    expected = dict(optimizer.state[twin.flat_param])
    if kind in (optim.Adadelta, optim.RMSprop, optim.Rprop):  # which count their steps, but never use the count
        del expected["step"]
    assert_close(state, expected, check_dtype=False, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("kind", "options"), CASES)
@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_meta_gradients_with_entries_whose_gradient_is_zero(kind, options, mode):
    model = mlp()
    options = options | {"weight_decay": 0} if "weight_decay" in options else options
    optimizer = kind(two_groups(model), lr=0.05, **options)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    net = fp.flatten(model)
    rule, state = fp.from_optimizer(net, optimizer, scheduler)
    assert not gradient(loss_of(net)(net.flat_param, BATCHES[0]), net.flat_param)[0]

    def outer(w):
        return probe(fp.unroll(loss_of(net), w, BATCHES[:7], rule, state=state, mode=mode).vector.sin())

    assert_derivative(outer, net.flat_param)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_rate_that_requires_grad_is_learned(kind):
    net = fp.flatten(mlp())

    def outer(lr):
        optimizer = kind([net.flat_param])
        optimizer.param_groups[0]["lr"] = lr
        rule, state = fp.from_optimizer(net, optimizer)
        return probe(fp.unroll(loss_of(net), net.flat_param, BATCHES[:3], rule, state=state).vector)

    assert_derivative(outer, torch.tensor(0.05, dtype=torch.float64))


class Decays(lr_scheduler.LRScheduler):
    """A user's own, which sets another option too."""

    def get_lr(self):
        for group in self.optimizer.param_groups:
            group["weight_decay"] = 0.1 * self.last_epoch
        return self.base_lrs


SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2),
    "lambda for each group": lambda o: lr_scheduler.LambdaLR(o, [lambda i: i / 10, lambda i: 1 / (1 + i)]),
    "multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda i: 0.9),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 11),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.PolynomialLR(o)], [5]),
    "chained": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ConstantLR(o), lr_scheduler.StepLR(o, 4)]),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.01, 5),
    "own": Decays,
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name):
    model = mlp()
    optimizer = optim.AdamW(two_groups(model), lr=0.05)
    scheduler = SCHEDULERS[name](optimizer)
    train(model, [optimizer], [scheduler], BATCHES[:3])
    net = fp.flatten(model)
    rule, state = fp.from_optimizer(net, optimizer, scheduler)
    found = fp.unroll(loss_of(net), net.flat_param.detach().clone(), BATCHES[3:], rule, state=state).vector
    train(net, [optimizer], [scheduler], BATCHES[3:])
    assert_close(found, net.flat_param)


@pytest.mark.filterwarnings("ignore:Seems like")
def test_muon_beside_adamw():
    """torch's iteration runs in bfloat16."""
    model = mlp()
    muon = optim.Muon([model[0].weight, model[2].weight], 0.01, 0.2, 0.8, False, adjust_lr_fn="match_rms_adamw")
    optimizers = [muon, optim.AdamW([model[0].bias], 0.01)]
    assert_follows(model, optimizers, [lr_scheduler.ExponentialLR(muon, 0.9)], rtol=0, atol=5e-4)


def test_muon_takes_a_filter_as_a_row():
    convolution, linear = fp.flatten(nn.Conv2d(2, 3, 2).double()), fp.flatten(nn.Linear(8, 3).double())
    start = randn(27)

    def outer(net, w):
        rule = fp.grouped(net, [("weight", fp.muon(0.1))])
        return fp.unroll(lambda w, _: probe(w.sin()), w, range(3), rule).vector

    assert_close(outer(convolution, start), outer(linear, start))
    assert_derivative(lambda w: probe(outer(convolution, w)), start)


def test_tensors_with_different_counts_frozen_ones_and_a_tensor_rate():
    model = mlp(3, 5, 4, 2)
    optimizer = optim.Adam(model.parameters(), torch.tensor(0.0625))
    model[2].requires_grad_(False)
    train(model, [optimizer], [], BATCHES[:2])
    model[2].requires_grad_()
    model[4].bias.requires_grad_(False)
    state, _ = assert_follows(model, [optimizer], before=1, rtol=1e-6, atol=1e-6)
    assert [int(part["step"]) for part in state["parts"].values()] == [9, 7, 9]


@pytest.mark.parametrize("groups", [1, 2])
def test_adam_keeps_its_fast_path(groups, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 2**14), nn.Linear(2**14, 2))
    optimizer = optim.AdamW([{"params": each.parameters()} for each in ([model] if groups == 1 else model)])
    net, sizes, apply = fp.flatten(model), [], AdamStep.apply
    monkeypatch.setattr(AdamStep, "apply", lambda vector, *rest: sizes.append(len(vector)) or apply(vector, *rest))
    rule, state = fp.from_optimizer(net, optimizer, lr_scheduler.StepLR(optimizer, 1), eps_root=1e-8)
    fp.unroll(loss_of(net), net.flat_param, BATCHES[:1].float(), rule, state=state)
    assert (len(sizes), sum(sizes)) == (groups, net.layout.numel)


@pytest.mark.parametrize("kind", [optim.Adam, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad])
def test_eps_root_goes_under_the_root(kind):
    """Where it outweighs the squared gradient, it acts as an ``eps`` of its root."""
    net = fp.flatten(mlp())

    def trained(eps, eps_root):
        optimizer = kind([net.flat_param], lr=1e3, eps=eps, **({"betas": (0.5, 0.8)} if kind is optim.RAdam else {}))
        rule, state = fp.from_optimizer(net, optimizer, eps_root=eps_root)
        steps = 60 if kind is optim.RAdam else 1  # its eps has no bias correction, so wait for that to vanish
        for _ in range(steps):
            moved, state = rule.step(torch.zeros(32).double(), torch.ones(32).double(), state)
        return moved

    assert_close(trained(0, 1e12), trained(1e6, 0), rtol=1e-4, atol=0)


class OwnAdam(optim.Adam):
    pass


def with_hook(parameters):
    optimizer = optim.SGD(parameters)
    optimizer.register_step_pre_hook(print)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[(kind, f"got .*{kind.__name__}") for kind in (optim.Adafactor, optim.LBFGS, optim.SparseAdam, OwnAdam)],
        (with_hook, "step hook"),
        (lambda p: (o := optim.SGD(p), lr_scheduler.ReduceLROnPlateau(o)), "ReduceLROnPlateau depends on more"),
        (lambda p: (optim.SGD(p), lambda step: 0.1), "write it as a LambdaLR"),
        (lambda p: (optim.SGD(p), lr_scheduler.StepLR(optim.SGD(p), 1)), "another optimizer"),
        (lambda p: optim.SGD(mlp().parameters()), "that is not net's"),
        (lambda p: optim.SGD(mlp().requires_grad_(False).parameters()), "none of net's weights"),
        (lambda p: [optim.SGD(p), optim.Adam(p[:1])], "'0.weight' would be stepped twice"),
    ],
)
def test_anything_else_is_refused_by_name(make, message):
    model = mlp()
    made = make(list(model.parameters()))
    with pytest.raises((TypeError, ValueError), match=message):
        fp.from_optimizer(fp.flatten(model), *(made if isinstance(made, tuple) else [made]))


def test_a_parameter_outside_the_vector_and_a_forgotten_scheduler_are_named():
    model = mlp()
    net = fp.flatten(model, only="0")
    with pytest.raises(ValueError, match=r"trains 'module\.2\.weight', but unroll trains only the vector"):
        fp.from_optimizer(net, optim.SGD(model.parameters()))
    scheduler = lr_scheduler.LinearLR(optimizer := optim.SGD([net.flat_param], 3.0))
    with pytest.warns(UserWarning, match="its lr stays 1.0"):
        fp.from_optimizer(net, optimizer)
    with pytest.raises(TypeError, match="call from_optimizer again"):
        pickle.dumps(fp.from_optimizer(net, optimizer, scheduler))


def test_sgd_tells_a_foreign_state_from_a_new_one():
    run = partial(fp.unroll, lambda w, _: w.square().sum(), torch.ones(2), range(2))
    adams = run(fp.adam()).state
    with pytest.raises(ValueError, match=r"use fp\.from_optimizer"):
        run(fp.sgd(0.1, 0.9), state=optim.SGD([torch.ones(2)]).state_dict())
    with pytest.warns(UserWarning, match="starts a new momentum"):
        assert_identical(run(fp.sgd(0.1, 0.9), state=adams).vector, run(fp.sgd(0.1, 0.9)).vector)
    assert_identical(run(fp.sgd(0.1), state=adams).vector, run(fp.sgd(0.1)).vector)
