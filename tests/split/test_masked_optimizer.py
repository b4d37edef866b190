import copy
import io
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, mlp, probe, randn

ELEMENTWISE = [
    (optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    (optim.SGD, {"momentum": 0.9, "fused": True}),
    (optim.Adam, {"amsgrad": True}),
    (optim.AdamW, {"fused": True}),
    (optim.Adagrad, {"initial_accumulator_value": 0.5, "lr_decay": 0.1}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    *((kind, {}) for kind in (optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam)),
]
ELEMENTWISE = [(kind, options | {"weight_decay": 0.1}) for kind, options in ELEMENTWISE] + [(optim.Rprop, {})]
SHAPE_AWARE = [
    (optim.Muon, {}),
    (optim.Adafactor, {}),
    (optim.LBFGS, {"max_iter": 3, "line_search_fn": "strong_wolfe"}),
]
ROWS, COLUMNS = fp.select("0.weight")[1:4], fp.select("2.weight")[:, [4, 0, 2]]
X = torch.linspace(-1, 2, 12, dtype=torch.float64).view(4, 3)


def loss(net, vector):
    return fp.call(net, vector, X.to(vector)).sub(1).square().mean()


def train(net, optimizer, steps=1):
    def closure():
        optimizer.zero_grad()
        value = loss(net, net.flat_param)
        value.backward()
        return value

    for _ in range(steps):
        optimizer.step(closure)


class Compact:
    """The oracle: tensors that hold only the rows and the columns."""

    def __init__(self, net):
        self.net, self.base = net, net.flat_param.detach().clone()
        places = net.layout.unpack(torch.arange(len(self.base)))
        self.places = [places["0.weight"][1:4], places["2.weight"][:, [4, 0, 2]]]
        self.tensors = [self.base[places].requires_grad_() for places in self.places]

    @property
    def flat_param(self):
        vector = self.base
        for places, tensor in zip(self.places, self.tensors, strict=True):
            vector = vector.index_put((places,), tensor)
        return vector

    def train(self, optimizer, steps=1):
        def closure():
            optimizer.zero_grad()
            value = loss(self.net, self.flat_param)
            value.backward()
            return value

        for _ in range(steps):
            optimizer.step(closure)


@pytest.mark.parametrize(("kind", "options"), ELEMENTWISE + SHAPE_AWARE)
@pytest.mark.parametrize("through", ["MaskedOptimizer", "split"])
def test_equals_the_optimizer_on_compact_tensors(kind, options, through):
    net = fp.flatten(mlp())
    compact = Compact(net)
    if through == "split":
        optimizer = kind(net.split(ROWS, COLUMNS), lr=0.05, **options)
    else:
        optimizer = fp.MaskedOptimizer(net, kind, [[ROWS, COLUMNS]], lr=0.05, **options)
    train(net, optimizer, 5)
    compact.train(kind(compact.tensors, lr=0.05, **options), 5)
    assert_close(net.flat_param, compact.flat_param)
    assert_identical(net.flat_param != compact.base, net.mask(ROWS, COLUMNS))


SELECTORS = st.one_of(
    st.sampled_from(["*", "0", "*.bias", ROWS, COLUMNS, fp.select("*.weight")[:, 1], fp.select("0.bias")[2]]),
    st.builds(lambda a, n, s: fp.select("0.*")[a : a + n : s], st.integers(0, 4), st.integers(1, 5), st.integers(1, 2)),
    st.lists(st.integers(0, 31), min_size=1).map(lambda chosen: torch.isin(torch.arange(32), torch.tensor(chosen))),
)


@given(st.sampled_from(ELEMENTWISE), st.lists(st.tuples(SELECTORS, st.integers(0, 2)), min_size=2, max_size=5))
def test_any_change_of_selection_equals_one_optimizer_per_entry(choice, phases):
    (kind, options), net = choice, fp.flatten(mlp())
    optimizer = fp.MaskedOptimizer(net, kind, [phases[0][0]], lr=0.05, **options)
    entries, own = [value.clone().requires_grad_() for value in net.flat_param.detach()], {}
    for selector, steps in phases:
        optimizer.reselect([selector])
        mask, before = net.mask(selector), net.flat_param.detach().clone()
        own = {i: own.get(i) or kind([entries[i]], lr=0.05, **options) for i in mask.nonzero()[:, 0].tolist()}
        for _ in range(steps):
            grads = torch.autograd.grad(loss(net, torch.stack(entries)), entries)
            for i in own:
                entries[i].grad = grads[i].clone()
                own[i].step()
        train(net, optimizer, steps)
        assert_identical(net.flat_param[~mask], before[~mask])
        assert_close(net.flat_param, torch.stack(entries))


def test_state_follows_the_selection_and_equal_cohorts_merge():
    net = fp.flatten(mlp())
    optimizer = fp.MaskedOptimizer(net, optim.Adam, [fp.select("0.weight")[:1], fp.select("0.weight")[1:2]])
    train(net, optimizer, 3)
    optimizer.reselect([fp.select("0.weight")[:3]])
    train(net, optimizer)
    assert [(s["step"], s["exp_avg"].shape) for s in optimizer.state.values()] == [(4, (2, 3)), (1, (1, 3))]


def test_reselect_with_shape_aware_optimizers():
    net, wider = fp.flatten(mlp()), fp.select("0.weight")[2:]
    muon, adafactor, lbfgs = (fp.MaskedOptimizer(net, kind, [ROWS], **options) for kind, options in SHAPE_AWARE)
    before = []
    for optimizer in (muon, adafactor, lbfgs):
        train(net, optimizer, 2)
        before += copy.deepcopy(list(optimizer.state.values()))
        optimizer.reselect([wider])
    (state,) = muon.state.values()
    assert_identical(state["momentum_buffer"], torch.cat([before[0]["momentum_buffer"][1:], torch.zeros(1, 3)]))
    (state,) = adafactor.state.values()
    assert_identical(state, before[1] | {"row_var": before[1]["row_var"][1:]})
    assert not lbfgs.state
    with pytest.raises(ValueError, match="cannot follow"):
        adafactor.reselect([fp.select("0.weight")[[2, 3], [0, 1]]])
    for optimizer in (muon, adafactor, lbfgs):
        start = net.flat_param.detach().clone()
        train(net, optimizer)
        assert_identical(net.flat_param != start, net.mask(wider))


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_groups_scheduler_scaler_clipping_and_accumulation(unscale, fused):
    net = fp.flatten(mlp(dtype=torch.float32))
    compact = Compact(net)
    net.mask_grad(ROWS, COLUMNS)
    masked = fp.MaskedOptimizer(net, optim.AdamW, [ROWS, {"params": COLUMNS, "lr": 0.2}], lr=0.1, eps=0.1, fused=fused)
    plain = optim.AdamW([{"params": compact.tensors[0]}, {"params": compact.tensors[1], "lr": 0.2}], lr=0.1, eps=0.1)
    for model, parameters, optimizer in ((net, [net.flat_param], masked), (compact, compact.tensors, plain)):
        scaler, scheduler = torch.amp.GradScaler("cpu"), optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], 9)
        for step in range(5):
            optimizer.zero_grad()
            for weight in (1, torch.inf if step == 2 else 2):
                scaler.scale(weight * loss(net, model.flat_param)).backward()
            if unscale:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(parameters, 0.1)
            scaler.step(optimizer), scaler.update(), scheduler.step()
    assert_close(net.flat_param, compact.flat_param)


@pytest.mark.parametrize("unscaled", ["neither", "first", "second", "both"])
def test_two_optimizers_under_one_scaler(unscaled):
    net, scaler = fp.flatten(mlp(dtype=torch.float32)), torch.amp.GradScaler("cpu")
    first, second = (fp.MaskedOptimizer(net, optim.SGD, [layer], lr=1) for layer in "02")
    expected = net.flat_param - torch.autograd.grad(loss(net, net.flat_param), net.flat_param)[0]
    scaler.scale(loss(net, net.flat_param)).backward()
    for optimizer in {"neither": [], "first": [first], "second": [second], "both": [first, second]}[unscaled]:
        scaler.unscale_(optimizer)
    scaler.step(first)
    if unscaled in ("second", "both"):
        with pytest.raises(RuntimeError, match="divided twice"):
            scaler.step(second)
    else:
        scaler.step(second)
        assert_close(net.flat_param, expected)


@pytest.mark.parametrize("clear", ["optimizer", "model", "in place"])
def test_two_optimizers_under_one_scaler_for_several_steps(clear):
    nets = [fp.flatten(mlp(dtype=torch.float32)) for _ in range(2)]
    nets[1].load_state_dict(nets[0].state_dict())
    for net, scaler in zip(
        nets, (torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False)), strict=True
    ):
        optimizers = [fp.MaskedOptimizer(net, optim.SGD, [layer], lr=0.1) for layer in "02"]
        for step in range(4):
            optimizers[0].zero_grad() if clear == "optimizer" else net.zero_grad(set_to_none=clear == "model")
            scaler.scale(loss(net, net.flat_param)).backward()
            for optimizer in optimizers[step % 2 :] if step < 2 else optimizers[:: (-1) ** step]:
                scaler.step(optimizer)
            scaler.update()
    assert_close(nets[0].flat_param, nets[1].flat_param)


def test_reselect_keeps_a_schedule_unless_the_group_changes_it():
    net = fp.flatten(mlp())
    optimizer = fp.MaskedOptimizer(net, optim.SGD, ["0.bias", {"params": "2.bias", "lr": 4.0}], lr=1.0)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(net, optimizer), scheduler.step()
    optimizer.reselect([ROWS, {"params": COLUMNS, "lr": 8.0}])
    train(net, optimizer), scheduler.step()
    optimizer.add_param_group({"params": "2.bias"})
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 4.0, 1.0]
    before = net.flat_param.detach().clone()
    train(net, optimizer)
    assert_identical(net.flat_param != before, net.mask(ROWS, COLUMNS, "2.bias"))


@pytest.mark.parametrize(("kind", "options"), ELEMENTWISE + SHAPE_AWARE)
def test_resume_continues_bit_for_bit(kind, options):
    net, file = fp.flatten(mlp()), io.BytesIO()
    optimizer = fp.MaskedOptimizer(net, kind, [ROWS], lr=0.05, **options)
    train(net, optimizer, 2)
    optimizer.reselect([[fp.select("0.weight")[2:], COLUMNS]])
    train(net, optimizer)
    torch.save([net.state_dict(), optimizer.state_dict()], file)
    copied = copy.deepcopy((net, optimizer))
    other = fp.flatten(mlp())
    resumed = fp.MaskedOptimizer(other, kind, [ROWS], lr=0.5, **options)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(state), other.load_state_dict(weights)
    for pair in ((net, optimizer), (other, resumed), copied):
        train(*pair, steps=3)
        assert_identical(pair[0].flat_param, net.flat_param)


def test_weights_edited_between_steps_are_respected():
    net = fp.flatten(mlp())
    optimizer = fp.MaskedOptimizer(net, optim.SGD, [ROWS, COLUMNS], lr=0.1)
    train(net, optimizer)
    net.flat_param.data = randn(32)
    start = net.flat_param.detach().clone()
    train(net, optimizer)
    assert_close(net.flat_param, start - 0.1 * net.flat_param.grad * net.mask(ROWS, COLUMNS))


def test_a_step_between_forward_and_backward_is_loud():
    net = fp.flatten(mlp())
    stale = probe(net(X))
    train(net, fp.MaskedOptimizer(net, optim.SGD, [COLUMNS]))
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_bad_input_changes_nothing():
    net = fp.flatten(mlp())
    optimizer = fp.MaskedOptimizer(net, optim.Muon, [ROWS])
    for attempt, message in [
        (lambda: fp.MaskedOptimizer(mlp().parameters(), optim.SGD, ["*"]), "net must be"),
        (lambda: fp.MaskedOptimizer(net, optimizer, ["*"]), "optimizer_class must be"),
        (lambda: optimizer.reselect([{"lr": 1}]), "under 'params'"),
        (lambda: optimizer.reselect(["0.bias"]), "2D"),
        (lambda: optimizer.add_param_group({"params": "0.weight"}), "overlap"),
        (lambda: optimizer.load_state_dict(optim.SGD(net.parameters()).state_dict()), "no 'selection'"),
        (
            lambda: fp.MaskedOptimizer(fp.flatten(mlp(2, 2)), optim.SGD, "*").load_state_dict(optimizer.state_dict()),
            "lacks",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()
    before = net.flat_param.detach().clone()
    train(net, optimizer)
    assert_identical(net.flat_param != before, net.mask(ROWS))
    net.split("*")
    with pytest.raises(RuntimeError, match="merge"):
        optimizer.step()


def test_global_hooks_run_once_and_the_state_can_be_looked_at():
    net, steps = fp.flatten(mlp()), []
    optimizer = fp.MaskedOptimizer(net, torch.optim.Adam, ["0"])
    net(randn(3)).sum().backward()
    with register_optimizer_step_post_hook(lambda stepped, *_: steps.append(stepped)):
        optimizer.step()
    assert steps == [optimizer]
    assert optimizer.state[net.flat_param] == {}
    assert len(optimizer.state_dict()["state"]) == 2


def test_a_partial_keeps_its_positional_arguments():
    def make(lr, groups):
        return torch.optim.SGD(groups, lr)

    net = fp.flatten(torch.nn.Linear(1, 1))
    before = net.flat_param.detach().clone()
    optimizer = fp.MaskedOptimizer(net, partial(make, 0.5), ["bias"])
    net(torch.ones(1)).backward()
    optimizer.step()
    assert_close(net.flat_param.detach(), before - torch.tensor([0, 0.5]))
