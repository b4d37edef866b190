"""``unroll(cuda_graph=True)`` against the same loop without it."""

import gc
import random
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import distill
import distill_convnet
import mnist
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from benchmarks import launches
from flatparam._unroll.graphed import cuda_graphs, eager, inductor
from tests.device.chosen import DEVICE, cost, simulator
from tests.device.test_features import Signs, mixed, moved, small
from tests.helpers import compilers_warnings, gradient, mlp, probe, slow_case

close = partial(assert_close, rtol=1e-3, atol=1e-5)


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    """A list that gets an entry for each CUDA graph."""
    made, capture = [], cuda_graphs.capture
    monkeypatch.setattr(cuda_graphs, "capture", lambda *args: made.append(None) or capture(*args))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    cuda_graphs._recent_graphs.clear()
    return made


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def both(run):
    """``run(cuda_graph=...)`` with and without graphs, and the generator's next number after each."""
    results = []
    for cuda_graph in (True, False):
        torch.manual_seed(1)
        results.append((run(cuda_graph=cuda_graph), torch.rand(1, device=DEVICE)))
    return results


def from_optimizer(kind):
    def make(net, rate):
        optimizer = kind([{"params": net.module[1].parameters()}, {"params": net.module[3].parameters()}], 0.01)
        rule, state = fp.from_optimizer(net, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer), eps_root=1e-4)
        return {"rule": rule, "state": state}

    return make


OPTIONS = {
    "a schedule": lambda net, rate: {"rule": fp.clip(fp.adamw(lambda step: 0.01 * step, eps_root=1e-4), 0.5)},
    "learned rates": lambda net, rate: {"rule": [fp.sgd(rate * i, 0.9) for i in range(6)], "mode": "recompute"},
    "a rate on the host": lambda net, rate: {"rule": fp.sgd(rate.cpu())},
    "snapshots": lambda net, rate: {"rule": Signs(), "mode": "recompute", "snapshots": 2, "offload": "cpu"},
    "accumulate": lambda net, rate: {"rule": fp.sgd(rate), "accumulate": 3, "weight": lambda x: x.detach().abs().sum()},
    "a mask": lambda net, rate: {"rule": fp.rmsprop(rate / 10, eps_root=1e-4), "mask": net.mask("1.*")},
    "first order": lambda net, rate: {"rule": fp.sgd(rate), "mode": "first_order"},
    "groups": lambda net, rate: {
        "rule": fp.grouped(net, [("*.weight", fp.muon(0.01)), ("*.bias", fp.adam(rate / 10))])
    },
    **{
        name: from_optimizer(getattr(torch.optim, name))
        for name in ("AdamW", "NAdam", "RAdam", "ASGD", "Adagrad", "Rprop")
    },
}


@pytest.mark.parametrize("name", [name if i < 10 else slow_case(name) for i, name in enumerate(OPTIONS)])
def test_a_loop_with_dropout_and_captured_tensors(name):
    net = fp.flatten(nn.Sequential(nn.Dropout(0.2), *mlp(dtype=torch.float32)).to(DEVICE))
    start, data, scale = moved(net), randn(6, 4, 3).requires_grad_(), randn(2).requires_grad_()
    rate = torch.full((), 0.05, device=DEVICE, requires_grad=True)

    def run(**options):
        derived = scale.exp()

        def loss(w, x):
            value = (fp.call(net, w, x) * derived + scale).sin().mean()
            return value, {"loss": value, "number": 1}

        result = fp.unroll(loss, start, data, has_aux=True, **OPTIONS[name](net, rate), **options)
        outer = probe(result.vector) + result.aux["loss"].sum()
        inputs = [start, data, scale, rate]
        grads = [
            torch.autograd.grad(outer, inputs, retain_graph=keep, materialize_grads=True) for keep in (True, False)
        ]
        return result.vector, result.losses, result.aux, grads

    close(*both(run))


def test_a_carry_and_a_stored_run(tmp_path):
    model, tokens = mixed(DEVICE)
    net, weights = fp.flatten(model), torch.ones(5, device=DEVICE, requires_grad=True)

    def loss(w, weight, buffers):
        return weight * F.cross_entropy(
            fp.call(net, w, tokens, buffers=buffers).flatten(0, 1), tokens.flatten()
        ), buffers

    def outer(vector, buffers):
        return fp.call(net, vector, tokens).sum((0, 1))[:2] + buffers["norm.running_var"].sum()

    def run(**options):
        arguments, carry = (loss, net.flat_param, weights, fp.adam(0.01, eps_root=1e-4)), dict(model.named_buffers())
        result = fp.unroll(*arguments, carry=carry, **options)
        stored = fp.StoredRun(tmp_path / str(options["cuda_graph"]), *arguments, carry=carry, every=2, **options)
        return result.carry, gradient(outer(result.vector, result.carry)[0], weights), stored.grad(outer, [weights])

    close(*both(run))


def test_a_language_model_a_penalty_and_backward_rules():
    model, tokens = launches.gpt2(1)
    language, (net, x) = fp.flatten(model), small(DEVICE)
    fp.feedback_alignment(net)

    def penalised(w, x):
        x = x.to(DEVICE).requires_grad_()
        output = fp.call(net, w, x)
        return gradient(output.sum(), x, create_graph=True).square().sum()

    def predicts(w, x):
        return fp.call(language, w, x, {"attention_mask": x > 5, "labels": x}).loss

    def run(**options):
        problems = [
            (predicts, language.flat_param, [tokens, tokens.flip(1)]),
            (penalised, net.flat_param, [x.cpu()] * 2),
        ]
        return [gradient(probe(fp.unroll(*each, fp.sgd(0.1), **options).vector), each[1]) for each in problems]

    close(*both(run))


def simple(w, x):
    return (w * x).sin().sum()


def test_a_step_costs_a_few_launches_no_wait_and_no_python(monkeypatch):
    start, calls, run_microstep = randn(3).requires_grad_(), [], eager.run_microstep
    monkeypatch.setattr(eager, "run_microstep", lambda *args: calls.append(None) or run_microstep(*args))
    rule = fp.adam(lambda step: 0.01 / (1 + step), eps_root=1e-4)

    def loss(w, x):
        for _ in range(20):
            w = w.sin()
        return simple(w, x)

    def total(steps):
        data = randn(steps, 3).unbind()
        calls.clear()
        return cost(lambda: gradient(fp.unroll(loss, start, data, rule, cuda_graph=True).vector.sum(), start)), len(
            calls
        )

    total(2)
    (short, short_calls), (long, long_calls) = total(3), total(13)
    assert short_calls == long_calls == 2
    assert (long - short).waits == 0
    assert (long - short).launches <= 10 * 25


def test_later_loops_use_the_graphs_only_if_they_run_the_same_kernels(captures):
    start, data, table = randn(3).requires_grad_(), randn(4, 3), torch.ones(2, device=DEVICE, requires_grad=True)

    def run(power, row, **options):
        vector = fp.unroll(lambda w, x: table[row] * simple(w, x) ** power, start, data, fp.sgd(0.01), **options).vector
        return torch.autograd.grad(probe(vector), [start, table])

    for power, row, count in [(2, 0, 2), (2, 0, 2), (2, 1, 4), (3, 1, 6), (3, 1, 6)]:
        with torch.no_grad():
            start.mul_(1.1)
        close(*both(partial(run, power, row)))
        assert len(captures) == count


def test_two_loops_with_the_same_graphs_before_their_backward_passes():
    start, first, second = randn(3).requires_grad_(), randn(3, 3), randn(3, 3)

    def run(**options):
        with torch.no_grad():
            early = fp.unroll(simple, start, first, fp.adam(0.1), **options)
        ends = [fp.unroll(simple, start, x, fp.adam(0.1), state=early.state, **options).vector for x in (first, second)]
        return ends, gradient(probe(ends[0] * ends[1]), start)

    close(*both(run))


def test_the_graphs_keep_no_tensor_of_the_users_alive():
    captured = randn(3).requires_grad_()
    reference = weakref.ref(captured)
    fp.unroll(
        partial(lambda scale, w, x: simple(w * scale, x), captured), randn(3), randn(2, 3), fp.sgd(), cuda_graph=True
    )
    del captured
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("what", ["a number", "an index into equal values", "a tensor", "a scalar on the host"])
@pytest.mark.parametrize("last_size", [2, 1])
def test_a_change_that_the_replays_missed_is_reported(what, last_size):
    table, now = torch.ones(2, device=DEVICE, requires_grad=True), {"number": 1.0, "index": 0}
    now |= {"tensor": torch.ones(3, device=DEVICE), "host": torch.ones(())}
    change = {
        "a number": lambda: now.update(number=1.000001),
        "an index into equal values": lambda: now.update(index=1),
        "a tensor": lambda: now.update(tensor=now["tensor"].clone()),
        "a scalar on the host": lambda: now["host"].add_(1),
    }[what]

    def loss(w, x):
        return simple(w * now["tensor"], x) * now["number"] * table[now["index"]] * now["host"]

    with pytest.raises(RuntimeError, match=r"replayed step \d, but the loss or the rule now does something else"):
        fp.unroll(
            loss,
            randn(3),
            [*randn(2, 2, 3), randn(last_size, 3)],
            fp.sgd(0.1),
            on_step=lambda s: s.index or change() or None,
            cuda_graph=True,
        )


def test_a_captured_scalar_that_changes_before_the_backward_pass_is_reported():
    scale, start = torch.ones((), device=DEVICE), randn(3).requires_grad_()
    vector = fp.unroll(lambda w, x: simple(w * scale, x), start, randn(2, 3), fp.sgd(0.1), cuda_graph=True).vector
    scale.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        gradient(vector.sum(), start)


def test_what_a_graph_cannot_hold_is_named_and_changes_nothing():
    counter, norm, calls = torch.zeros((), device=DEVICE), nn.BatchNorm1d(3).to(DEVICE), iter(range(1, 100))
    on_host, log, count = torch.ones((), requires_grad=True), [], 0

    def counting(w):
        nonlocal count
        count += 1
        return w.sum() * (count < 50)

    class Counting(nn.Module):
        steps = 0

        def forward(self, w):
            self.steps += 1
            return w.sum()

    layer = Counting()
    layer.steps = 0
    losses = {
        "reads a tensor's values": [lambda w: w.sum() * w[0].item(), lambda w: w[w > 0].sum(), lambda w: w.cpu().sum()],
        "copies between": [lambda w: w[[0, 1]].sum(), lambda w: (w * torch.ones(3).to(DEVICE)).sum()],
        "in place": [lambda w: (w * counter.add_(1)).sum(), lambda w: norm(w.expand(2, 3)).sum()],
        "random numbers on the host": [lambda w: w.sum() * random.random(), lambda w: w.sum() * torch.rand(())],
        "something else each time": [lambda w: w.sum() * next(calls)],
        "changes '(log|count|steps)' each time": [lambda w: log.append(1) or w.sum(), counting, layer],
        "activation checkpoint": [lambda w: checkpoint(torch.sin, w, use_reentrant=False).sum()],
        "captures a tensor on cpu": [lambda w: w.sum() * on_host],
    }
    for message, functions in losses.items():
        for loss in functions:
            with pytest.raises(RuntimeError, match=f"cannot capture step 0, because .*{message}"):
                fp.unroll(partial(lambda loss, w, _: loss(w), loss), randn(3), [None], fp.sgd(0.1), cuda_graph=True)
    assert counter == norm.num_batches_tracked == 0
    with pytest.raises(RuntimeError, match=r"new graph for step 3.*\[None\] \* steps"):
        fp.unroll(lambda w, _: w.sum(), randn(3), range(5), fp.sgd(0.1), cuda_graph=True)
    close(*both(lambda **options: fp.unroll(simple, randn(3), randn(2, 3), fp.sgd(0.1), **options).vector))


class Storing(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


def test_what_a_layer_stores_has_its_last_value_and_refuses_a_gradient():
    net, data = fp.flatten(nn.Sequential(Storing(3, 3), nn.BatchNorm1d(3)).to(DEVICE)), randn(3, 4, 3)
    start, layer = moved(net), net.module[0]

    def run(**options):
        result = fp.unroll(
            lambda w, x: fp.call(net, w, x).sin().sum() + layer.last.mean(), start, data, fp.sgd(0.1), **options
        )
        return result.vector, layer.last

    found, expected = both(run)
    close(found, expected)
    with pytest.raises(RuntimeError, match="put aside"):
        gradient(sum(tensor.sum() for tensor in found[0]), start)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


def test_a_number_that_only_the_outer_pass_reads_gets_a_new_graph():
    start, data = randn(3), randn(2, 3).requires_grad_()

    def run(factor, **options):
        vector = fp.unroll(
            lambda w, x: simple(w, Reversed.apply(x, factor)), start, data, fp.sgd(0.1), **options
        ).vector
        return gradient(probe(vector), data)

    for factor in 1.0, 0.1:
        close(*both(partial(run, factor)))


def test_ordinary_code_is_not_refused():
    (net, x), indices = small(DEVICE), torch.arange(2, device=DEVICE)
    model, tokens = launches.gpt2(1)
    language = fp.flatten(model)

    def loss(w, x):
        with torch.no_grad():
            target = (
                fp.call(net, w, 2 * x)
                + fp.call(language, language.flat_param, tokens, {"use_cache": True}).logits.mean()
            )
        target[indices] = 1.0
        return (
            (fp.call(net, w, x) * temperature - target).repeat_interleave(indices + 1, 1, output_size=3).square().sum()
        )

    def run(**options):
        temperature.fill_(1)
        with torch.no_grad():
            cooling = {"on_step": lambda _: temperature.mul_(0.5).abs()}
            return fp.unroll(loss, net.flat_param, [x] * 3, fp.sgd(0.01), **cooling, **options).vector

    temperature = torch.ones((), device=DEVICE)
    close(*both(run))


def test_on_the_cpu_it_changes_nothing(captures):
    run = partial(fp.unroll, lambda w, i: w.sin().sum() * i, torch.randn(3), range(5), fp.sgd(0.1))
    assert torch.equal(run(cuda_graph=True).vector, run().vector)
    assert not captures
    with pytest.raises(TypeError, match="cuda_graph must be True or False"):
        run(cuda_graph="yes")


@compilers_warnings
def test_with_the_compiler(captures, monkeypatch):
    if simulator is not None:  # Inductor has no kernels for it
        monkeypatch.setattr(inductor, "compile_with_inductor", lambda module, _: module)
    start, data, scale = randn(3).requires_grad_(), randn(4, 3).requires_grad_(), randn(3).requires_grad_()

    def run(cuda_graph):
        def loss(w, x):
            return simple(w * scale, x * torch.rand_like(x))

        rule = fp.adam(lambda step: 0.1 / (1 + step), eps_root=1e-4)
        vector = fp.unroll(loss, start, data.unbind(), rule, cuda_graph=cuda_graph, compile=cuda_graph).vector
        return torch.autograd.grad(probe(vector), [start, data, scale])

    for _ in range(2):
        close(*both(run))
        assert len(captures) == 2


@pytest.mark.parametrize("example", ["LeNet", "ConvNet"])
def test_the_distillation_examples_capture_once(example, captures, monkeypatch):
    shape = (1, 28, 28) if example == "LeNet" else (3, 8, 8)
    model = distill.lenet("relu", pool_first=True) if example == "LeNet" else distill_convnet.convnet(shape, 4)
    net, log_rates = fp.flatten(model.to(DEVICE)), torch.full((3,), -3.0, device=DEVICE, requires_grad=True)
    images = randn(2, *shape).requires_grad_()
    synthetic = real = mnist.Part(images, torch.arange(2, device=DEVICE))
    arguments = SimpleNamespace(augment=0.1, rate=1e-4, width=4, window=3)

    def meta_gradient():
        torch.manual_seed(1)
        start = net.flat_param.detach().clone()
        if example == "LeNet":
            return gradient(distill.real_loss(net, start, synthetic, log_rates.exp(), real, 0.1), images)
        return gradient(distill_convnet.real_loss(net, start, synthetic, real, 2, arguments), images)

    found = [meta_gradient() for _ in range(3)]
    assert len(captures) == (2 if example == "LeNet" else 3)
    monkeypatch.setattr(sys.modules["flatparam._unroll.unroll"], "can_capture", lambda device: False)
    close(found, [meta_gradient()] * 3)
