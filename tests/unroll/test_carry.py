"""``carry=``, against loops by hand and finite differences."""

import copy
import gc
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import assert_derivative, assert_identical, probe, randn

MODES = {
    "full": {},
    "recompute": {"mode": "recompute"},
    "few snapshots": {"mode": "recompute", "snapshots": 2},
    "on the host": {"mode": "recompute", "snapshots": 3, "offload": "cpu"},
}
in_each_mode = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


class Recurrent:
    """The carry has a hidden state, a history that starts as None and grows, and a count."""

    def __init__(self, steps=6):
        self.net = fp.flatten(nn.GRUCell(3, 4).double())
        self.x, self.hidden = randn(steps, 2, 3).requires_grad_(), randn(2, 4).requires_grad_()
        self.inputs = [self.net.flat_param, self.x, self.hidden]
        self.carry = {"hidden": self.hidden, "history": None, "count": 0}

    def loss(self, w, x, carry):
        hidden = fp.call(self.net, w, (x, carry["hidden"]))
        history = hidden[None] if carry["history"] is None else torch.cat([carry["history"], hidden[None]])
        loss = (history.mean(0) - 1).square().mean() / (1 + carry["count"])
        return loss, {"hidden": hidden, "history": history, "count": carry["count"] + 1}

    def by_hand(self, accumulate=1, mask=1, create_graph=True):
        w, carry = self.net.flat_param, self.carry
        for batches in self.x.split(accumulate):
            total = 0
            for x in batches:
                alias = w.clone()
                loss, carry = self.loss(alias, x, carry)
                total = total + torch.autograd.grad(loss, alias, create_graph=create_graph, retain_graph=True)[0]
            w = w - 0.3 * mask * total / len(batches)
        return self.outcome(w, carry)

    def unrolled(self, **options):
        result = fp.unroll(self.loss, self.net.flat_param, self.x, fp.sgd(0.3), carry=self.carry, **options)
        return self.outcome(result.vector, result.carry)

    def outcome(self, w, carry):
        return w, carry, torch.autograd.grad(probe(w) + probe(carry["history"]), self.inputs)


@given(st.integers(1, 7), st.integers(1, 3), st.sampled_from(list(MODES)), st.booleans())
def test_equals_a_loop_by_hand(steps, accumulate, mode, is_masked):
    run = Recurrent(steps)
    mask = run.net.mask("weight_hh") if is_masked else None
    found = run.unrolled(accumulate=accumulate, mask=mask, **MODES[mode])
    assert_close(found, run.by_hand(accumulate, 1 if mask is None else mask.double()))


def test_first_order_keeps_the_gradient_through_the_carry():
    run = Recurrent()
    assert_close(run.unrolled(mode="first_order"), run.by_hand(create_graph=False))


def test_snapshots_of_growing_size_in_a_file(tmp_path):
    run = Recurrent(12)
    assert_close(run.unrolled(mode="recompute", snapshots=3, offload=tmp_path), run.by_hand())


def decaying(w, x, hidden):
    hidden = (0.5 * hidden + w * x).tanh()
    return (hidden - 0.3).square().sum(), hidden


def outcome(x, **options):
    result = fp.unroll(decaying, torch.ones_like(x[0]), x, fp.adam(0.1, eps_root=1e-4), carry=x[0].cos(), **options)
    return probe(result.vector) + probe(result.carry)


@in_each_mode
def test_third_derivatives(options):
    assert torch.autograd.gradgradcheck(partial(outcome, accumulate=2, **options), randn(4, 2).requires_grad_())


def test_vmap_grad_and_forward_mode():
    x = randn(3, 5, 2).requires_grad_()
    expected = torch.stack([outcome(task) for task in x])
    (slopes,) = torch.autograd.grad(expected.sum(), x)
    assert_close(torch.autograd.grad(torch.vmap(outcome)(x).sum(), x)[0], slopes)
    assert_close(torch.vmap(torch.func.grad(outcome))(x), slopes)
    assert_close(torch.func.jacfwd(outcome)(x[0]), slopes[0])
    with torch.autograd.forward_ad.dual_level():
        dual = outcome(torch.autograd.forward_ad.make_dual(x[0].detach(), torch.ones_like(x[0])), mode="recompute")
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, slopes[0].sum())


def test_numbers_and_none_under_vmap():
    run = Recurrent()

    def history(x):
        return fp.unroll(run.loss, run.net.flat_param, x, fp.sgd(0.3), carry=run.carry).carry["history"]

    assert_close(torch.vmap(history)(run.x[None])[0], run.by_hand()[1]["history"])


@in_each_mode
def test_aux_comes_third_and_a_loop_goes_on_from_its_result(options):
    def loss(w, x, hidden):
        value, hidden = decaying(w, x, hidden)
        return value, hidden, hidden.sum()

    x, run = randn(6, 2).requires_grad_(), partial(fp.unroll, loss, rule=fp.sgd(0.1), has_aux=True)
    whole = run(x[0], x, carry=x[1])
    first = run(x[0], x[:2], carry=x[1], **options)
    second = run(first.vector, x[2:], carry=first.carry, **options)
    found, expected = (torch.autograd.grad(probe(aux), x) for aux in (torch.cat([first.aux, second.aux]), whole.aux))
    assert_close((second.carry, found), (whole.carry, expected))


@in_each_mode
def test_the_loss_may_change_its_carry_in_place(options):
    def loss(w, x, carry):
        carry["teacher"].lerp_(w, 0.5)
        carry["count"] += 1
        return (w * x - carry["teacher"].sin()).square().sum(), carry

    def outer(x):
        result = fp.unroll(loss, x[0], x, fp.sgd(0.1), carry=carry, **options)
        assert result.carry["count"] == 5
        return probe(result.carry["teacher"])

    x, carry = randn(5, 2).requires_grad_(), {"teacher": randn(2), "count": torch.tensor(0)}
    before = copy.deepcopy(carry)
    assert_derivative(outer, x, torch.autograd.grad(outer(x), x)[0])
    assert_identical(carry, before)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients_and_without_steps(context):
    x = randn(4, 2).requires_grad_()
    expected = fp.unroll(decaying, x[0], x, fp.sgd(0.1), carry=x[1]).carry
    with context():
        found = fp.unroll(decaying, x[0], x, fp.sgd(0.1), carry=x[1].clone()).carry
    assert_close(found, expected)
    assert not found.requires_grad
    assert_identical(fp.unroll(decaying, x[0], [], fp.sgd(0.1), carry=x[1]).carry, x[1])


def live_tensors_of(numel):
    gc.collect()
    return sum(type(each) is torch.Tensor and each.numel() == numel for each in gc.get_objects())


def test_recompute_keeps_no_carry_but_the_snapshots():
    def kept(steps):
        before, x = live_tensors_of(1237), randn(steps, 1).requires_grad_()
        result = fp.unroll(decaying, x[0], x, fp.sgd(0.1), carry=randn(1237), mode="recompute", snapshots=3)
        return live_tensors_of(1237) - before, result

    assert kept(40)[0] <= kept(10)[0] <= 5


def test_a_growing_carry_gets_fewer_snapshots_by_default(monkeypatch):
    monkeypatch.setattr("flatparam._recompute.snapshots._DEFAULT_BYTES", 20_000)

    def loss(w, x, past):
        past = torch.cat([past, (w * x).sin()])
        return past.square().mean(), past

    x = randn(60, 11).requires_grad_()
    run = partial(fp.unroll, loss, x[0], x, fp.sgd(0.1), carry=x.new_zeros(0))
    found = run(mode="recompute").vector
    assert len(found.grad_fn.tape.replayer.snapshots._snapshots) < 16
    assert_close(torch.autograd.grad(probe(found), x), torch.autograd.grad(probe(run().vector), x))


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda w, x, c: w.sum(), {}, r"with carry=, loss_fn must return \(loss, carry\)"),
        (lambda w, x, c: (w.sum(), c, c), {}, "give unroll has_aux=True"),
        (lambda w, x, c: (w.sum(), c), {"has_aux": True}, r"\(loss, carry, aux\)"),
        (lambda w, x, c: (w.sum(), None), {}, "got None"),
        (lambda w, x, c: (w.sum(), [nn.Tanh()]), {}, "the carry that loss_fn returns must hold tensors"),
        (lambda w, x, c: (w.sum(), c), {"carry": object()}, "carry must hold tensors"),
        (lambda w, x: (w.sum(), w), {"carry": None}, "has_aux=True or carry="),
    ],
)
def test_bad_carries(loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.unroll(loss, randn(2), range(2), fp.sgd(), **{"carry": ()} | options)


# Running statistics.


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.var = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.ones(4))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.var, training=self.training)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.count.data.add_(1)  # which changes no version
        return x / self.count


def used_twice():
    norm = nn.BatchNorm1d(4)
    return nn.Sequential(norm, nn.Tanh(), norm)


NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "cumulative": lambda: nn.BatchNorm1d(4, momentum=None, affine=False),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "twice": used_twice,
    "checkpointed": lambda: Checkpointed(nn.BatchNorm1d(4), nn.Tanh()),
}


class Normalised:
    def __init__(self, norm=NORMS["batch"]):
        self.plain = nn.Sequential(nn.Conv1d(2, 4, 1), norm(), nn.Tanh(), nn.Conv1d(4, 1, 1)).double()
        self.net, self.test = fp.flatten(copy.deepcopy(self.plain)), randn(3, 2, 5)
        self.buffers = dict(self.net.module.named_buffers())

    def loss(self, w, x, buffers):
        return fp.call(self.net, w, x, buffers=buffers).sin().mean(), buffers

    def outer(self, w, buffers):
        return probe(fp.call(self.net.eval(), w, self.test, buffers=buffers))

    def unrolled(self, x, **options):
        result = fp.unroll(self.loss, self.net.train().flat_param, x, fp.sgd(0.2), carry=self.buffers, **options)
        return self.outer(result.vector, result.carry)

    def in_plain_torch(self, x):
        model = copy.deepcopy(self.plain)
        for batch in x.detach():
            model.zero_grad()
            with torch.enable_grad():
                loss = model(batch).sin().mean()
                buffers = copy.deepcopy(dict(model.named_buffers()))
                loss.backward()
            model.load_state_dict(buffers, strict=False)  # torch's checkpoint updates them a second time
            torch.optim.SGD(model.parameters(), 0.2).step()
        return probe(model.eval()(self.test))


@pytest.mark.parametrize("mode", ["full", "recompute", "vmap", "func", "stored"])
@pytest.mark.parametrize("norm", NORMS)
def test_running_statistics_have_their_meta_gradient(norm, mode, tmp_path):
    run, x = Normalised(NORMS[norm]), randn(5, 3, 2, 5).requires_grad_()
    before = copy.deepcopy(run.buffers)
    if mode == "stored":
        stored = fp.StoredRun(tmp_path, run.loss, run.net.flat_param, x, fp.sgd(0.2), carry=run.buffers, every=2)
        value, (found,) = run.outer(stored.vector, stored.carry), stored.grad(run.outer, [x])
    elif mode == "func":
        found, value = torch.func.grad_and_value(run.unrolled)(x)
    else:
        value = torch.vmap(run.unrolled)(x[None])[0] if mode == "vmap" else run.unrolled(x, mode=mode)
        (found,) = torch.autograd.grad(value, x)
    assert_close(value, run.in_plain_torch(x))
    assert_derivative(run.in_plain_torch, x, found)
    assert_identical(run.buffers, before)


@pytest.mark.parametrize("is_cloned", [False, True])
@pytest.mark.parametrize("layer", [NORMS["batch"], OwnNorm, Counting])
def test_any_layers_buffers_from_the_carry_or_made_from_it(layer, is_cloned):
    run, x = Normalised(layer), randn(4, 3, 2, 5).requires_grad_()
    if is_cloned:
        run.loss = lambda w, x, buffers, loss=run.loss: loss(w, x, {name: t.clone() for name, t in buffers.items()})
    value = run.unrolled(x, mode="recompute")
    assert_close(value, run.in_plain_torch(x))
    assert_derivative(run.in_plain_torch, x, torch.autograd.grad(value, x)[0])


@pytest.mark.parametrize("kind", ["no carry", "another carry", "recompute", "stored"])
def test_statistics_that_go_around_the_carry_are_refused(kind, tmp_path):
    run, x = Normalised(), randn(4, 3, 2, 5).requires_grad_()
    buffers = copy.deepcopy(run.buffers)

    def loss(w, x, *carry):
        value, _ = run.loss(w, x, buffers)
        return (value, *carry) if carry else value

    options = {"another carry": {"carry": ()}, "recompute": {"carry": (), "mode": "recompute"}}.get(kind, {})
    loop = partial(fp.StoredRun, tmp_path) if kind == "stored" else fp.unroll
    with pytest.raises(RuntimeError, match="carry="):
        run.outer(loop(loss, run.net.flat_param, x, fp.sgd(0.2), **options).vector, buffers).backward()


def test_constant_buffers_may_stay_outside_the_carry():
    run, x = Normalised(), randn(4, 3, 2, 5).requires_grad_()
    run.net.eval()

    def outer(x):
        def loss(w, x, total):
            return (total := total + run.loss(w, x, run.buffers)[0]).square(), total

        return fp.unroll(loss, run.net.flat_param, x, fp.sgd(0.2), carry=x.new_zeros(()), mode="recompute").carry

    assert_derivative(outer, x, torch.autograd.grad(outer(x), x)[0])


# State that goes behind the loop's back.


@pytest.mark.parametrize("keeps", ["the last", "all"])
@pytest.mark.parametrize("loop", ["full", "recompute", "stored", "stored full"])
def test_a_hidden_state_outside_the_carry_is_exact_or_names_the_carry(loop, keeps, tmp_path):
    x, states = randn(6, 2).requires_grad_(), {}
    start, first = randn(2), randn(2)

    def loss(w, index):
        key = (lambda i: i) if keeps == "all" else (lambda i: 0)
        value, states[key(index + 1)] = decaying(w, x[index], states[key(index)] if index else first)
        return value

    def gradient():
        if loop.startswith("stored"):
            mode = "full" if loop.endswith("full") else "recompute"
            return fp.StoredRun(tmp_path, loss, start, range(6), fp.sgd(0.3), every=2, mode=mode).grad(probe, [x])
        return torch.autograd.grad(probe(fp.unroll(loss, start, range(6), fp.sgd(0.3), mode=loop).vector), x)

    if loop == "full" or (loop, keeps) == ("recompute", "all"):
        expected = torch.autograd.grad(probe(fp.unroll(decaying, start, x, fp.sgd(0.3), carry=first).vector), x)
        assert_close(gradient(), expected)
    else:
        with pytest.raises(RuntimeError, match="carry="):
            gradient()


@pytest.mark.parametrize("mode", ["full", "recompute", "vmap"])
def test_calls_may_get_copies_of_the_dict(mode):
    run, x = Normalised(), randn(3, 2, 3, 2, 5).requires_grad_()

    def outcome(x, give):
        def loss(w, pair, carry):
            return sum(fp.call(run.net, w, each, buffers=give(carry)).sin().mean() for each in pair), carry

        result = fp.unroll(loss, run.net.train().flat_param, x, fp.sgd(0.2), carry=run.buffers, **MODES.get(mode, {}))
        return run.outer(result.vector, result.carry)

    found = torch.vmap(partial(outcome, give=dict))(x[None])[0] if mode == "vmap" else outcome(x, dict)
    expected = outcome(x, lambda carry: carry)
    assert_close(*[(value, torch.autograd.grad(value, x)) for value in (found, expected)])
    with pytest.raises(RuntimeError, match="carry="):
        outcome(x, lambda carry: dict(run.buffers))


def test_a_loop_inside_the_loss_has_buffers_of_its_own():
    run, x = Normalised(), randn(2, 2, 3, 2, 5).requires_grad_()

    def loss(w, batches, carry, is_shared=False):
        buffers = carry if is_shared else copy.deepcopy(run.buffers)
        adapted = fp.unroll(lambda v, x: run.loss(v, x, buffers)[0], w, batches, fp.sgd(0.1)).vector
        return adapted.sin().sum(), carry

    def outer(x, loss=loss):
        return probe(fp.unroll(loss, run.net.flat_param, x, fp.sgd(0.1), carry=run.buffers).vector)

    assert_derivative(outer, x, torch.autograd.grad(outer(x), x)[0])
    with pytest.raises(RuntimeError, match="carry= too"):
        outer(x, partial(loss, is_shared=True))


def test_at_first_order_a_tensor_that_is_put_aside_leads_to_the_start():
    start, total = randn(2).requires_grad_(), [0]

    def loss(w, _):
        total[0] = total[0] + w
        return total[0].square().sum() / 4

    fp.unroll(loss, start, range(4), fp.sgd(0.1), mode="first_order")
    assert_close(torch.autograd.grad(total[0].sum(), start)[0], torch.full_like(start, 4))


def test_a_wrong_number_of_arguments_is_explained(tmp_path):
    with pytest.raises(TypeError, match="because carry is None"):
        fp.unroll(decaying, randn(2), randn(2, 2), fp.sgd(), carry=None)
    run = fp.StoredRun(tmp_path, decaying, start := randn(2).requires_grad_(), randn(2, 2), fp.sgd(), carry=randn(2))
    with pytest.raises(TypeError, match=r"outer\(vector, carry\)"):
        run.grad(lambda w: w.sum(), [start])


def test_a_result_keeps_its_carry_in_a_pickle():
    result = fp.unroll(decaying, randn(2), randn(2, 2), fp.sgd(), carry=randn(2))
    assert_identical(pickle.loads(pickle.dumps(result)).carry, result.carry)
