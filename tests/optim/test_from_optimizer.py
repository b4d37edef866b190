"""``from_optimizer`` against the optimizer itself, and against finite differences."""

import copy
import pickle
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from types import MethodType

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

import flatparam as fp
from flatparam._optim.chunked_adam import AdamStep
from tests.helpers import Heads, assert_derivative, assert_identical, gradient, join, mlp, pair, probe, randn, slow_case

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
    rule, _ = fp.from_optimizer(net, optimizers, schedulers)
    half = fp.unroll(loss_of(net), net.flat_param, BATCHES[before:7], rule)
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


def changed(optimizer, change):
    change(optimizer)
    return optimizer


def with_option(**options):
    return lambda p: changed(optim.Adam(p), lambda optimizer: optimizer.param_groups[0].update(options))


def with_wrapped_step(parameters):
    optimizer = changed(optim.SGD(parameters), lambda o: setattr(o, "step", MethodType(lambda self: None, o)))
    return optimizer, lr_scheduler.StepLR(optimizer, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[(kind, f"got .*{kind.__name__}") for kind in (optim.Adafactor, optim.LBFGS, optim.SparseAdam, OwnAdam)],
        (with_hook, "step hook"),
        (with_wrapped_step, "step method was replaced"),
        (with_option(cautious=True), "the option 'cautious'"),
        (with_option(lr=Decimal("0.1")), "lr must be a number"),
        (with_option(lr=np.ones(2)), "lr must be a number"),
        (lambda p: changed(optim.SGD(p), lambda o: o.state[p[0]].update(trace=p[0])), "'trace' in its state"),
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
    with pytest.raises(ValueError, match=r"its lr would stay 1\.0"):
        fp.from_optimizer(net, optimizer)
    constant, _ = fp.from_optimizer(net, optimizer, [])
    assert (fp.unroll(lambda w, _: w.sum(), torch.zeros(20), range(2), constant).vector == -2).all()
    with pytest.raises(TypeError, match="call from_optimizer again"):
        pickle.dumps(fp.from_optimizer(net, optimizer, scheduler))


def test_sgd_tells_a_foreign_state_from_a_new_one():
    run = partial(fp.unroll, lambda w, _: w.square().sum(), torch.ones(2), range(2))
    adams = run(fp.adam()).state
    with pytest.raises(ValueError, match=r"use fp\.from_optimizer"):
        run(fp.sgd(0.1, 0.9), state=optim.SGD([torch.ones(2)]).state_dict())
    for state in (adams, run(fp.rmsprop(momentum=0.5)).state):
        with pytest.raises(ValueError, match="Leave it out to start a new momentum"):
            run(fp.sgd(0.1, 0.9), state=state)
    assert_identical(run(fp.sgd(0.1), state=adams).vector, run(fp.sgd(0.1)).vector)


NUMBERS = st.sampled_from([float, np.float64, np.float32, np.array, partial(torch.tensor, dtype=torch.float64)])


@pytest.mark.filterwarnings("ignore:Seems like", "ignore:Detected call")
@settings(max_examples=60)
@given(st.data())
def test_random_optimizers_groups_and_schedulers(data):
    def draw(values):
        return data.draw(st.sampled_from(list(values)))

    torch.manual_seed(0)
    model, kind = mlp(), draw(OPTIMIZERS)
    number = data.draw(NUMBERS)
    places = [draw([0, 1, None]) for _ in range(3)]  # each tensor's group, or none
    members = [[p for p, place in zip(model.parameters(), [0, *places], strict=True) if place == i] for i in range(2)]
    groups = [{"params": each, "lr": number(0.0625 / (1 + i)), "name": f"group {i}"} for i, each in enumerate(members)]
    for group in groups:  # the rules' options, and not the kernels'
        group.update({key: value for key, value in draw(OPTIMIZERS[kind]).items() if key != "fused"})
    optimizer = kind(groups)
    cycles_momentum = "betas" in optimizer.defaults or "momentum" in optimizer.defaults
    names = [name for name in SCHEDULERS if cycles_momentum or "cycl" not in name]
    schedulers = [SCHEDULERS[name](optimizer) for name in [draw([None, *names])] if name is not None]
    if draw([False, True]):
        schedulers.append(lr_scheduler.MultiplicativeLR(optimizer, lambda step: number(0.75)))
    before, mode = draw([0, 1, 4]), draw(["full", "recompute", "first_order"])
    train(model, [optimizer], schedulers, BATCHES[:before])
    net = fp.flatten(model)
    rule, _ = fp.from_optimizer(net, optimizer, schedulers)
    found = fp.unroll(loss_of(net), net.flat_param.detach().clone(), BATCHES[before:], rule, mode=mode).vector
    twin = net.unflatten()
    train(twin, [optimizer], schedulers, BATCHES[before:])
    assert_close(found, join(twin.parameters()), rtol=1e-5, atol=1e-6)


def test_a_rule_starts_from_its_optimizers_state_every_time():
    model = nn.Linear(3, 2**16, dtype=torch.float64)  # long enough for Adam to work in place
    train(model, [optimizer := optim.Adam(model.parameters())], [], BATCHES[:2])
    net = fp.flatten(model)
    rule, state = fp.from_optimizer(net, optimizer)
    run = partial(fp.unroll, loss_of(net), net.flat_param, BATCHES[:3], mode="recompute", snapshots=1)
    expected = run(rule, state=state).vector
    for each in (rule, rule, fp.clip(rule, torch.inf), pickle.loads(pickle.dumps(rule))):
        assert_close(run(each).vector, expected)
    mask = net.mask("bias")
    assert_close(run(rule, mask=mask).vector, run(rule, mask=mask, state=state).vector)
    with pytest.raises(ValueError, match="for its net's whole vector"):
        run(fp.grouped(net, [("bias", rule)]))


def test_the_scheduler_does_not_copy_the_owner_of_its_function():
    class Experiment:
        last_loss = None

        def factor(self, step, base=0.8):
            return base**step

    model, experiment = mlp(), Experiment()
    experiment.last_loss = 2 * torch.ones((), requires_grad=True)  # which cannot be copied
    optimizer = optim.SGD(two_groups(model), 0.1)
    inner = lr_scheduler.LambdaLR(optimizer, [experiment.factor, partial(experiment.factor, base=0.5)])
    scheduler, net = lr_scheduler.ChainedScheduler([inner]), fp.flatten(model)
    rule, _ = fp.from_optimizer(net, optimizer, scheduler)
    found = fp.unroll(loss_of(net), net.flat_param.detach().clone(), BATCHES, rule).vector
    train(net, [optimizer], [scheduler], BATCHES)
    assert_close(found, net.flat_param)


def test_a_linear_decay_may_round_to_below_zero_and_no_scheduler_may_change_a_flag():
    net = fp.flatten(mlp())
    run = partial(fp.unroll, lambda w, _: w.sum(), torch.zeros(32, dtype=torch.float64))
    for total in range(2, 12):
        optimizer = optim.SGD(net.parameters(), 0.1)
        rule, _ = fp.from_optimizer(net, optimizer, lr_scheduler.LinearLR(optimizer, 0.1, 0.0, total))
        assert_close(run(range(total + 2), rule).vector[0].item(), -0.005 * (total + 1))

    class Flipping(lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.param_groups[0]["maximize"] = self.last_epoch > 0
            return self.base_lrs

    with pytest.raises(ValueError, match="scheduler changes 'maximize'"):
        run(range(2), fp.from_optimizer(net, optimizer, Flipping(optimizer))[0])


@pytest.mark.parametrize("before", [0, 2])
def test_an_adaptive_optimizer_on_complex_weights_is_refused(before):
    model = nn.Linear(1, 1, dtype=torch.complex64)
    optimizer = optim.RMSprop(model.parameters())
    for _ in range(before):
        model.weight.abs().sum().backward(), model.bias.abs().sum().backward(), optimizer.step()
    net = fp.flatten(model)
    with pytest.raises(TypeError, match="real vector"):
        fp.unroll(lambda w, _: w.abs().sum(), net.flat_param, [0], fp.from_optimizer(net, optimizer)[0])


def unrolled(way, net, heads, rule, **options):
    def run(w, **more):
        loss = lambda w, head: probe(fp.call(net, w, (BATCHES[0], head)).sin())  # noqa: E731
        return fp.unroll(loss, w, heads, rule, **options, **more)

    if way == "vmap":
        return torch.vmap(lambda w: run(w).vector)(net.flat_param[None])[0]
    if way == "compiled":
        torch.compiler.reset()
        return torch.compile(lambda w: run(w).vector, backend="eager")(net.flat_param)
    return run(net.flat_param, mode=way).vector


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it at a graph break
@pytest.mark.parametrize("way", ["full", "recompute", "first_order", "vmap", slow_case("compiled")])
@pytest.mark.parametrize(
    ("kind", "options", "heads", "is_refused"),
    [
        (optim.Adam, {}, [0, 0, 0], False),
        (optim.Adagrad, {}, [1, 1], False),
        (optim.SGD, {}, [0, 1, 0], False),
        (optim.AdamW, {}, [0, 0], True),
        (optim.Adam, {}, [0, 0, 1], True),
        (optim.SGD, {"momentum": 0.5}, [1, 0], True),
    ],
)
def test_a_weight_without_a_gradient_is_skipped_as_torch_does_or_refused(way, kind, options, heads, is_refused):
    net, twin = pair(Heads())
    rule, _ = fp.from_optimizer(net, kind(net.module.parameters(), 0.1, **options))
    optimizer = kind(twin.parameters(), 0.1, **options)
    for head in heads:
        optimizer.zero_grad()
        probe(twin(BATCHES[0], head).sin()).backward()
        optimizer.step()
    with pytest.raises(ValueError, match=r"'heads\.\d\.weight' got no gradient") if is_refused else nullcontext():
        assert_close(unrolled(way, net, heads, rule), join(twin.parameters()))


def test_what_counts_as_a_use_of_a_weight():
    net = fp.flatten(Heads())
    rule, _ = fp.from_optimizer(net, optim.AdamW(net.module.parameters()))
    twin_rule, _ = fp.from_optimizer(net, optim.AdamW(net.parameters()))  # on the vector, it skips nothing
    for heads, options in (([0, 1], {"accumulate": 2}), ([0, 0], {"mask": net.mask("body", "heads.0")})):
        assert_close(unrolled("full", net, heads, rule, **options), unrolled("full", net, heads, twin_rule, **options))

    def penalised(w, x):
        return probe(fp.call(net, w, x)) + w.square().sum()

    with pytest.raises(ValueError, match="got no gradient"):
        fp.unroll(lambda w, x: probe(fp.call(net, w * (w > 0) + 0.1, x)), net.flat_param, BATCHES[:1], rule)
    assert_close(*[fp.unroll(penalised, net.flat_param, BATCHES[:2], each).vector for each in (rule, twin_rule)])


def test_a_state_remembers_which_weights_it_has_stepped():
    net = fp.flatten(Heads())
    rule, state = fp.from_optimizer(net, optim.Adam(net.module.parameters()))
    first = fp.unroll(lambda w, x: probe(fp.call(net, w, x)), net.flat_param, BATCHES[:1], rule)
    assert_close(unrolled("full", net, [1], rule), unrolled("full", net, [1], rule, state=state))
    with pytest.raises(ValueError, match="got no gradient"):
        unrolled("full", net, [1], rule, state=first.state)
