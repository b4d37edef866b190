import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, elsewhere, gradient, mlp, normed, probe, randn, slow_case


def both_modes(run):
    results = []
    for mode in ("full", "recompute"):
        torch.manual_seed(3)
        results.append(run(mode))
    return results


@pytest.mark.parametrize("steps", [3, slow_case(300)])
def test_replay_draws_the_same_numbers_and_leaves_the_generator_alone(steps):
    net = fp.flatten(nn.Sequential(mlp(), nn.Dropout(0.5)))

    def run(mode):
        def loss(w, _):
            return fp.call(net, w, randn(4, 3)).square().mean()

        adapted = fp.unroll(loss, net.flat_param, range(steps), fp.adam(0.001), mode=mode).vector
        return randn(1), gradient(probe(adapted), net.flat_param), randn(1)

    assert_identical(*both_modes(run))


@pytest.mark.parametrize("inside", [False, True])
def test_replay_keeps_autocast(inside):
    net, x = fp.flatten(mlp(dtype=torch.float32)), torch.randn(4, 3)

    def loss(w, x):
        with torch.autocast("cpu", enabled=True) if inside else torch.enable_grad():
            return fp.call(net, w, x).float().square().sum()

    def run(mode):
        with torch.autocast("cpu", enabled=not inside):
            adapted = fp.unroll(loss, net.flat_param, [x] * 3, fp.sgd(0.1), mode=mode).vector
        return gradient(probe(adapted), net.flat_param)

    assert_identical(*both_modes(run))


def test_no_buffer_is_updated_twice():
    def run(mode):
        net = fp.flatten(nn.Sequential(normed(), nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2).double())))
        bystander, buffers = normed(), copy.deepcopy(dict(net.module.named_buffers()))

        def loss(w, x):
            return probe(fp.call(net, w, x, buffers=buffers) * bystander(x) * net(x))

        adapted = fp.unroll(loss, elsewhere(net), randn(3, 6, 3), fp.sgd(0.1), mode=mode).vector
        probe(adapted).backward()
        return bystander[0].weight.grad, net.flat_param.grad, buffers, bystander.state_dict(), net.state_dict()

    assert_close(*both_modes(run))


def test_backward_twice_and_third_order():
    def run(mode):
        w = randn(3).requires_grad_()
        adapted = fp.unroll(lambda v, b: (v * b).sin().prod(), w, randn(4, 3), fp.sgd(0.3), mode=mode).vector
        grad = gradient(probe(adapted), w, create_graph=True)
        return gradient(probe(grad), w, retain_graph=True), gradient(adapted.prod(), w)

    assert_close(*both_modes(run))


def test_one_steps_activations_are_alive_at_a_time():
    activations, most = [], 0

    def alive():
        return sum(storage() is not None for storage in activations)

    def loss(w, batch):
        nonlocal most
        most = max(most, alive())
        hidden = (w * batch).tanh()
        activations.append(weakref.ref(hidden.untyped_storage()))
        return hidden.square().sum()

    w = randn(3).requires_grad_()
    kept = fp.unroll(loss, w, randn(10, 3), fp.sgd(0.1))
    assert alive() == 10
    del kept
    most = 0
    fp.unroll(loss, w, randn(10, 3), fp.sgd(0.1), mode="recompute").vector.sum().backward(retain_graph=True)
    assert (most, alive()) == (0, 0)


@pytest.mark.parametrize("change", ["a loop variable", "a tensor", "the rate", "an iterator"])
def test_a_step_that_cannot_be_replayed_raises(change):
    w, scale, lr, offset = randn(3).requires_grad_(), randn(3), torch.tensor(0.1), 1.0
    numbers = iter(range(1, 9))

    def loss(v, _):
        return (v * scale + offset + (next(numbers) if change == "an iterator" else 0)).sin().sum()

    adapted = fp.unroll(loss, w, range(2), fp.sgd(lr), mode="recompute").vector
    offset += change == "a loop variable"
    scale += change == "a tensor"
    lr += change == "the rate"
    with pytest.raises(RuntimeError, match="got another result"):
        adapted.sum().backward()


def test_refused_under_transforms():
    with pytest.raises(RuntimeError, match="mode='full'"):
        torch.vmap(lambda w: fp.unroll(lambda v, _: v.sum(), w, [0], fp.sgd(), mode="recompute").vector)(randn(2, 2))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it at a graph break
def test_runs_eagerly_inside_compiled_code():
    w = randn(3).requires_grad_()

    def outer(w, mode):
        return probe(fp.unroll(lambda v, _: v.sin().prod(), w, range(3), fp.sgd(0.3), mode=mode).vector)

    assert_close(gradient(torch.compile(outer, backend="aot_eager")(w, "recompute"), w), gradient(outer(w, "full"), w))


def test_replay_puts_back_pythons_and_numpys_generators():
    def run(mode):
        random.seed(1), np.random.seed(1)
        w = randn(3).requires_grad_()
        adapted = fp.unroll(
            lambda v, _: (v * random.random() + np.random.randn()).sin().prod(), w, range(3), fp.sgd(0.3), mode=mode
        )
        return random.random(), gradient(probe(adapted.vector), w), random.random(), np.random.randn()

    assert_identical(*both_modes(run))


def test_replay_puts_back_modes_and_backward_rules():
    def run(mode):
        net, teacher = fp.flatten(nn.Sequential(mlp(), nn.Dropout())), nn.Dropout()

        def loss(w, x):
            return probe(fp.call(net, w, teacher(x)).sin())

        with fp.feedback_alignment(net), fp.direct_feedback(net, "0.1"):
            adapted = fp.unroll(loss, net.flat_param, randn(3, 4, 3), fp.sgd(0.1), mode=mode).vector
        net.eval(), teacher.eval(), fp.substitute(net, "0.0", forward=torch.sign)
        found = gradient(probe(adapted), net.flat_param)
        assert not any(layer.training for layer in (teacher, *net.modules()))
        return found

    assert_close(*both_modes(run))


def test_a_replay_that_differs_only_in_direction_raises():
    w, order = torch.zeros(200, requires_grad=True), torch.arange(200)
    slopes = randn(200).float()
    adapted = fp.unroll(lambda v, _: (v * slopes[order]).sin().sum(), w, [0], fp.adam(0.1), mode="recompute").vector
    order = order.flip(0)
    with pytest.raises(RuntimeError, match="got another result"):
        adapted.sum().backward()


def test_accumulation_holds_one_batchs_activations():
    activations, most = [], 0

    def loss(w, batch):
        nonlocal most
        most = max(most, sum(storage() is not None for storage in activations))
        hidden = (w * batch).tanh()
        activations.append(weakref.ref(hidden.untyped_storage()))
        return hidden.square().sum()

    w = randn(3).requires_grad_()
    fp.unroll(loss, w, randn(8, 3), fp.sgd(0.1), mode="recompute", accumulate=4).vector.sum().backward()
    assert (most, len(activations) > 8) == (0, True)


def test_an_object_that_holds_its_own_result_is_collected():
    class Task:
        def loss(self, w, x):
            return (w * x).sin().sum(), w

    task = Task()
    task.result = fp.unroll(
        task.loss, randn(3).requires_grad_(), randn(2, 3), fp.adam(), mode="recompute", has_aux=True
    )
    reference = weakref.ref(task)
    del task
    gc.collect()
    assert reference() is None


def test_losses_that_were_put_aside_outlive_the_result():
    def run(mode):
        w, losses = randn(3).requires_grad_(), []
        fp.unroll(lambda v, x: losses.append((v * x).sin().sum()) or losses[-1], w, randn(3, 3), fp.sgd(0.1), mode=mode)
        gc.collect()
        return gradient(sum(losses), w)

    assert_close(*both_modes(run))


def test_a_method_is_replayed_in_the_mode_that_it_ran_in():
    class Model(nn.Linear):
        def loss(self, x):
            return nn.functional.dropout(x @ self.weight, 0.5, self.training).square().sum()

    net, x, found = fp.flatten(Model(4, 4, bias=False)), torch.randn(4, 4), []
    for mode in ("full", "recompute"):
        torch.manual_seed(1)
        net.train()
        options = {"rule": fp.sgd(0.01), "mode": mode}
        vector = fp.unroll(lambda w, x: fp.call(net, w, x, method="loss"), net.flat_param, [x] * 3, **options).vector
        net.eval()
        found.append(torch.autograd.grad(vector.square().sum(), net.flat_param))
        assert not net.module.training
    assert_close(*found)


def test_a_constant_gradient_is_accumulated_without_a_warning():
    start = torch.zeros(1, requires_grad=True)
    vector = fp.unroll(lambda w, _: w.sum(), start, range(2), fp.sgd(1.0), mode="recompute", accumulate=2).vector
    assert (vector.item(), torch.autograd.grad(vector, start)[0].item()) == (-1, 1)


def test_a_rule_may_detach_the_vector():
    class Detaching:
        def init(self, vector):
            return ()

        def step(self, vector, grad, state):
            return (vector - grad / 4).detach(), state

    start = torch.ones(1, requires_grad=True)
    assert fp.unroll(lambda w, _: w.square().sum(), start, range(3), Detaching(), mode="recompute").vector == 1 / 8
