"""Few snapshots give the gradients of ``mode="full"``, wherever they go."""

import copy
import gc
import weakref
from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from benchmarks.measure import peak_tensor_bytes
from tests.helpers import assert_derivative, elsewhere, gradient, mlp, normed, probe, randn


@pytest.fixture(params=["one", "three", "host", "folder"])
def agrees(request, tmp_path):
    options = {"snapshots": 1 if request.param == "one" else 3}
    options["offload"] = {"host": "cpu", "folder": tmp_path}.get(request.param)

    def check(run):
        torch.manual_seed(3)
        expected = run({})
        torch.manual_seed(3)
        assert_close(run({"mode": "recompute"} | options), expected, rtol=1e-9, atol=1e-12)

    return check


def wavy(w, batch):
    return (w * batch).sin().square().sum()


def leaves(*shapes):
    return [randn(*shape).requires_grad_() for shape in shapes]


class Averaging:
    """A state that is not a dict, holds a number, and has an integer tensor."""

    def __init__(self, rate):
        self.rate = rate

    def init(self, vector):
        return [0, torch.tensor(1), vector * 0.1]

    def step(self, vector, grad, state):
        mean = (state[2] * state[1] + grad) / (state[1] + 1)
        return vector - self.rate * mean / (mean.norm() + state[0]), [state[0] + 1, state[1] + 1, mean]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_gradients_reach_everything(agrees, accumulate):
    net = fp.flatten(nn.Sequential(normed(), nn.Dropout(0.3)))

    def run(options):
        start, (x, rate, scale, mean) = elsewhere(net), leaves((10, 4, 3), (1,), (2,), (net.layout.numel,))
        buffers, derived = copy.deepcopy(dict(net.module.named_buffers())), scale.exp()
        state = fp.adam().init(start) | {"exp_avg": mean, "exp_avg_sq": mean.square()}

        def loss(w, x):
            output = fp.call(net, w, x, buffers=buffers)
            return (output * derived + scale).square().mean(), {"output": output}

        options |= {"mask": net.mask("0.0"), "state": state, "has_aux": True, "accumulate": accumulate}
        result = fp.unroll(loss, start, (batch for batch in x), fp.adamw(rate.sigmoid() / 10), **options)
        total = probe(result.vector) + probe(result.aux["output"]) + probe(result.state["exp_avg"]) + probe(derived)
        return torch.autograd.grad(total, (start, x, rate, scale, derived, mean)), buffers, result.losses, randn(1)

    agrees(run)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", ["own", "list", "schedule", "clip", "grouped"])
def test_rules(agrees, kind, accumulate):
    net = fp.flatten(mlp())

    def run(options):
        start, (x, rates) = elsewhere(net), leaves((8, 4, 3), (8,))
        small = rates.sigmoid() / 10
        rule = {
            "own": Averaging(small[0]),
            "list": [*[fp.adam(rate) for rate in small[:3]], *[fp.sgd(rate, momentum=0.9) for rate in small[3:]]],
            "schedule": fp.rmsprop(lambda step: small[step], eps_root=1e-4),
            "clip": fp.clip(fp.adam(small[0]), 0.1),
            "grouped": fp.grouped(net, [("0.weight", fp.muon(small[0])), ("2", fp.adam(small[1]))]),
        }[kind]
        options |= {"accumulate": accumulate}
        result = fp.unroll(lambda w, x: fp.call(net, w, x).square().mean(), start, x, rule, **options)
        return torch.autograd.grad(probe(result.vector), (start, x, rates))

    agrees(run)


def test_hooks_and_retained_gradients_see_the_whole_gradient_once(agrees):
    def run(options):
        (start, scale), seen = leaves((4,), (4,)), []
        derived = scale.exp()
        derived.retain_grad()
        for tensor in (scale, derived, start):
            tensor.register_hook(lambda grad: seen.append(grad) or 2 * grad)
        result = fp.unroll(lambda w, x: wavy(w * derived, x * scale), start, randn(7, 4), fp.sgd(0.01), **options)
        probe(result.vector).backward()
        return sorted(seen, key=torch.sum), derived.grad, scale.grad, start.grad

    agrees(run)


def test_a_second_pass_and_higher_orders(agrees):
    def run(options):
        start, x, scale = leaves((4,), (6, 4), (4,))
        derived, rule = scale.tanh(), fp.adam(0.05, eps_root=1e-3)
        vector = fp.unroll(lambda w, x: wavy(w * derived, x), start, x, rule, **options).vector
        found = [gradient(vector[0], x, retain_graph=True), gradient(vector[1], scale, retain_graph=True)]
        total = probe(vector)
        for _ in range(3):
            found += torch.autograd.grad(total, (start, x, scale), create_graph=True)
            total = sum(probe(grad.sin()) for grad in found[-3:])
        return found

    agrees(run)


def test_a_loop_in_a_loop_and_a_loop_after_it(agrees):
    def run(options):
        start, x = leaves((4,), (4, 3, 4))

        def adapted(w, x):
            return wavy(fp.unroll(wavy, w, x, fp.sgd(0.05), **options).vector, x[0])

        first = fp.unroll(adapted, start, x, fp.sgd(0.05, momentum=0.5), **options)
        second = fp.unroll(wavy, first.vector, x[0], fp.sgd(0.05, momentum=0.5), state=first.state, **options)
        return torch.autograd.grad(probe(second.vector), (start, x))

    agrees(run)


def test_a_checkpoint_and_a_penalty_in_the_loss(agrees):
    def loss(w, x):
        value = checkpoint(wavy, w, x, use_reentrant=False)
        return value + 0.1 * gradient(wavy(w, x), x, create_graph=True).square().sum()

    def run(options):
        start, x = leaves((4,), (6, 4))
        return torch.autograd.grad(probe(fp.unroll(loss, start, x, fp.sgd(0.01), **options).vector), (start, x))

    agrees(run)


def test_a_batch_of_gradients(agrees):
    def run(options):
        start, x = leaves((4,), (6, 4))
        vector = fp.unroll(lambda w, x: wavy(torch.dropout(w, 0.2, True), x), start, x, fp.adam(0.05), **options).vector
        return torch.autograd.grad(vector, (start, x), torch.eye(4).double(), is_grads_batched=True)

    agrees(run)


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_the_loss_may_take_things_out_of_its_batch(agrees, kind):
    def run(options):
        start, x = leaves((4,), (6, 4))
        result = fp.unroll(lambda w, b: wavy(w, b.pop("x")), start, [kind(x=row) for row in x], fp.sgd(0.1), **options)
        return torch.autograd.grad(probe(result.vector), (start, x))

    agrees(run)


def test_a_run_that_diverges_gives_a_gradient_that_is_not_finite():
    (start,) = leaves((4,))
    vector = fp.unroll(lambda w, _: w.exp().exp().sum(), start, range(6), fp.sgd(1, maximize=True), mode="recompute")
    assert not gradient(vector.vector.sum(), start).isfinite().all()


@dataclass
class Velocity:
    value: torch.Tensor


class Momentum:
    def init(self, vector):
        return Velocity(torch.zeros_like(vector))

    def step(self, vector, grad, state):
        return vector - 0.001 * state.value, Velocity(0.9 * state.value + grad)


def test_a_state_that_hides_its_tensors_keeps_every_snapshot():
    start, x = leaves((4,), (140, 4))
    with pytest.warns(RuntimeWarning, match="inside a Velocity"):
        found = fp.unroll(wavy, start, x, Momentum(), mode="recompute").vector
    assert_close(*(gradient(probe(vector), x) for vector in (found, fp.unroll(wavy, start, x, Momentum()).vector)))
    with pytest.raises(TypeError, match="snapshots=3 cannot be met"):
        fp.unroll(wavy, start, x, Momentum(), mode="recompute", snapshots=3)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("use", ["item", "slice", "index", "one hot", "batch", "rate", "zero"])
def test_an_index_that_has_moved_on_never_sends_the_gradient_elsewhere(use, steps):
    """All weights are equal, so the values of a replay cannot tell."""
    start, x, weights = randn(4), randn(3, 4), torch.ones(3).double().requires_grad_()
    uses = {
        "item": lambda w, b, k: weights[k] * wavy(w, x[0]),
        "slice": lambda w, b, k: weights[k : k + 1] * wavy(w, x[0]),
        "index": lambda w, b, k: weights[torch.tensor([k])] * wavy(w, x[0]),
        "one hot": lambda w, b, k: weights @ torch.eye(3).double()[k] * wavy(w, x[0]),
        "batch": lambda w, b, k: b[k] * wavy(w, x[0]),
        "rate": lambda w, b, k: wavy(w, x[0]),
        "zero": lambda w, b, k: wavy(w, x[0]) + (weights[0] - 1) * wavy(w, x[k]),
    }

    def run(mode):
        epoch = 0
        rule = fp.sgd(lambda _: weights[epoch] / 10 if use == "rate" else 0.1)
        vector = fp.unroll(lambda w, b: uses[use](w, b, epoch), start, [weights] * steps, rule, mode=mode).vector
        epoch = 2
        return gradient(probe(vector), weights)

    if steps == 1 and use != "zero":  # the first step keeps the graph of what does not depend on the vector
        assert_close(run("recompute"), run("full"))
    else:
        with pytest.raises(RuntimeError, match="a loop variable"):
            run("recompute")


@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_a_checkpoint_runs_again_in_the_mode_that_it_had(mode):
    class Block(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    net, x = fp.flatten(Block(normed(), nn.Dropout(0.3))), randn(3, 6, 3)

    def run(training):
        torch.manual_seed(0)
        result = fp.unroll(lambda w, x: probe(fp.call(net, w, x)), net.train().flat_param, x, fp.sgd(0.1), mode=mode)
        return gradient(probe(result.vector), net.train(training).flat_param)

    assert_close(run(True), run(False))
    assert not any(layer.training for layer in net.modules())


def test_the_start_may_change_in_place_afterwards(agrees):
    def run(options):
        start, (x,) = randn(4), leaves((6, 4))
        vector = fp.unroll(wavy, start if options else start.clone(), x, fp.adam(0.05), **options).vector
        start.zero_()
        return gradient(probe(vector), x)

    agrees(run)


@given(st.integers(1, 14), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_any_schedule_matches_finite_differences(count, snapshots, accumulate, sized):
    torch.manual_seed(count)
    start, options = randn(4), {"mode": "recompute", "snapshots": snapshots, "accumulate": accumulate}

    def run(x):
        batches = x if sized else (batch for batch in x)
        return probe(fp.unroll(wavy, start, batches, fp.adam(0.05, eps_root=1e-3), **options).vector)

    assert_derivative(run, randn(count, 4))


@pytest.mark.parametrize("captured", [False, True])
def test_memory_does_not_grow_with_the_steps(captured):
    start, (scale,) = randn(50_000), leaves((1,))

    def peak(steps):
        def run():
            factor = scale.exp() if captured else scale
            options = {"mode": "recompute", "snapshots": 3}
            result = fp.unroll(lambda w, _: wavy(w, factor), start, range(steps), fp.adamw(), **options)
            result.vector.sum().backward()

        return peak_tensor_bytes(run)

    assert peak(14) < peak(6) + start.nbytes


def test_the_graph_has_a_few_nodes_for_each_step():
    net = fp.flatten(mlp(3, 4, 4, 4, 4, 2))

    def nodes(steps):
        batches, seen = [randn(4, 3)] * steps, set()
        result = fp.unroll(lambda w, x: probe(fp.call(net, w, x)), net.flat_param, batches, fp.adam(), mode="recompute")
        pending = [result.vector.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [below for below, _ in node.next_functions]
        return len(seen)

    assert nodes(20) - nodes(10) == 10


def test_a_result_that_is_dropped_frees_its_batches():
    batches = [randn(4) for _ in range(5)]
    references = [weakref.ref(batch) for batch in batches]
    gc.disable()
    try:
        result = fp.unroll(wavy, *leaves((4,)), batches, fp.adam(), mode="recompute")
        del batches, result
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_on_backward_counts_down_once_in_each_pass(accumulate):
    (start,), seen = leaves((4,)), []
    options = {"mode": "recompute", "snapshots": 2, "accumulate": accumulate, "on_backward": seen.append}
    total = probe(fp.unroll(wavy, start, randn(5 * accumulate, 4), fp.adam(), **options).vector)
    assert not seen
    total.backward(retain_graph=True)
    total.backward()
    assert seen == [4, 3, 2, 1, 0] * 2


@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"snapshots": 0}, ValueError, "snapshots must be a whole number, at least 1, got"),
        ({"snapshots": 2.0}, ValueError, "snapshots must be a whole number"),
        ({"offload": True}, TypeError, "offload must be 'cpu' or the path of a folder"),
        ({"offload": "cuda:0"}, TypeError, "offload must be 'cpu' or the path of a folder"),
        ({"offload": "mps"}, TypeError, "offload must be 'cpu' or the path of a folder"),
        ({"on_backward": 3}, TypeError, "on_backward must be a function"),
        ({"mode": "full", "snapshots": 3}, ValueError, "snapshots only applies to mode='recompute'"),
        ({"mode": "first_order", "offload": "cpu"}, ValueError, "offload only applies"),
    ],
)
def test_bad_options(options, error, message, grad_mode):
    with torch.set_grad_enabled(grad_mode), pytest.raises(error, match=message):
        fp.unroll(wavy, randn(4), randn(2, 4), fp.sgd(0.1), **{"mode": "recompute"} | options)


def test_the_heap_is_trimmed_as_often_in_the_backward_pass(monkeypatch):
    events = []
    monkeypatch.setattr("flatparam._torch.memory.trim_heap", lambda: events.append("trim"))

    def loss(w, batch):
        events.append("run")
        return wavy(w, batch)

    start, batches = leaves((3,), (70, 3))
    fp.unroll(loss, start, batches, fp.sgd(0.01), mode="recompute", snapshots=4).vector.sum().backward()
    assert events.count("run") > 3 * 70
    assert events.count("trim") == events.count("run") // 32
