import copy

import pytest
import torch
from torch import func
from torch.testing import assert_close

import flatparam as fp
from tests.call.test_transforms import MODELS
from tests.helpers import (
    assert_derivative,
    assert_identical,
    assert_same_state,
    elsewhere,
    gradient,
    join,
    mlp,
    normed,
    pair,
    probe,
    randn,
    slow_case,
)

MODES = ["full", "recompute"]


def parabola(w, batch):
    return (w - 1).square().sum()


def loss_of(net):
    return lambda w, x: probe(fp.call(net, w, x).sin())


class Normalised:
    """A user's own rule, with a state that is not a dict."""

    def init(self, vector):
        return (torch.zeros_like(vector),)

    def step(self, vector, grad, state):
        direction = 0.5 * state[0] + grad / grad.norm()
        return vector - 0.1 * direction, (direction,)


@pytest.mark.parametrize(("mode", "expected"), [("full", -0.64), ("recompute", -0.64), ("first_order", -0.8)])
def test_the_textbook_case(mode, expected):
    w = torch.tensor([0.5], requires_grad=True)
    result = fp.unroll(parabola, w, [None], fp.sgd(0.1), mode=mode)
    assert_close(gradient(parabola(result.vector, None), w), torch.tensor([expected]))
    assert_identical(result.losses, torch.tensor([0.25]))
    assert not result.losses.requires_grad


def test_follows_the_plain_model_and_carries_running_statistics():
    net, twin = pair(normed())
    before, batches = copy.deepcopy(twin), randn(4, 6, 3)
    buffers = {name: buffer.clone() for name, buffer in twin.named_buffers()}
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for x in batches:
        optimizer.zero_grad()
        probe(twin(x)).backward()
        optimizer.step()
    result = fp.unroll(
        lambda w, x: probe(fp.call(net, w, x, buffers=buffers)), net.flat_param, iter(batches), fp.sgd(0.1)
    )
    assert_close(result.vector, join(twin.parameters()))
    assert_close(buffers, dict(twin.named_buffers()))
    assert_same_state(net, before)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rule", [fp.sgd(0.05, 0.5), Normalised()])
def test_gradients_reach_the_vector_batches_and_captured_tensors(mode, rule):
    net = fp.flatten(mlp())

    def outer(packed):
        start, batches, rare = packed.split([32, 20 * 6, 1])
        scale = rare.exp()  # a captured tensor that depends on another one, and is used in some steps only

        def loss(w, batch):
            step, x = batch
            pull = (w - start).square().sum()  # the start, captured as well as passed
            return loss_of(net)(w, x) * (scale[0] + rare[0] if step % 7 == 3 else 1) + pull

        return probe(fp.unroll(loss, start, enumerate(batches.view(20, 2, 3)), rule, mode=mode).vector)

    assert_derivative(outer, 0.5 * randn(153))


@pytest.mark.parametrize("mode", MODES)
def test_gradients_reach_the_state(mode):
    start = randn(3)

    def outer(buffer):
        state = {"momentum_buffer": buffer}
        return probe(
            fp.unroll(parabola, start, [0, 1], fp.sgd(0.1, 0.9), state=state, mode=mode).state["momentum_buffer"]
        )

    assert_derivative(outer, randn(3))


@pytest.mark.parametrize("mode", MODES)
def test_masked_entries_stay_and_get_their_meta_gradient(mode):
    net, batches = fp.flatten(mlp()), randn(3, 4, 3)
    mask, start = net.mask("2"), elsewhere(net)

    def adapt(w):
        return fp.unroll(loss_of(net), w, batches, fp.adamw(0.05, weight_decay=0.5), mask=mask, mode=mode).vector

    assert_identical(adapt(start) != start, mask)
    assert_derivative(lambda w: probe(adapt(w)), start)


def test_first_order_still_learns_the_step_size():
    lr = torch.tensor(0.1, requires_grad=True)
    adapted = fp.unroll(parabola, torch.tensor([0.5]), [None], fp.sgd(lr), mode="first_order").vector
    assert_close(gradient(adapted.sum(), lr), torch.tensor(1.0))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode", [*MODES, "first_order"])
def test_adapts_without_history(context, mode):
    net, batches = fp.flatten(normed()), randn(3, 4, 3)
    rule = fp.adam(torch.tensor(0.1, dtype=torch.float64, requires_grad=True))
    expected = fp.unroll(loss_of(net), net.flat_param, batches, rule).vector
    with context():
        result = fp.unroll(loss_of(net), net.flat_param + 0, batches + 0, rule, mode=mode)
    assert_close(result.vector, expected)
    assert not any(t.requires_grad for t in (result.vector, *result.state.values()))


def test_no_batches():
    w = torch.ones(2)
    result = fp.unroll(parabola, w, [], fp.sgd())
    assert result.vector is w
    assert result.losses.shape == (0,)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", MODES)
def test_a_loss_that_takes_a_gradient_of_its_own(name, mode):
    net, x = fp.flatten(MODELS[name]().double()), randn(5, 3).requires_grad_()

    def penalty(w, x):
        return gradient(loss_of(net)(w, x), x, create_graph=True).square().mean()

    assert_derivative(lambda w: probe(fp.unroll(penalty, w, [x], fp.sgd(0.05), mode=mode).vector), elsewhere(net))


@pytest.mark.parametrize("mode", MODES)
def test_an_unroll_inside_an_unroll(mode):
    net, x = fp.flatten(normed()), randn(5, 3)
    task = maml(net, fp.sgd(0.02), mode=mode)
    assert_derivative(lambda w: probe(fp.unroll(task, w, [x, -x], fp.sgd(0.02), mode=mode).vector), elsewhere(net))


def maml(net, rule, **options):
    def task(w, x):
        return loss_of(net)(fp.unroll(loss_of(net), w, [x, 2 * x], rule, **options).vector, -x)

    return task


@pytest.mark.parametrize("name", MODELS)
def test_vmap_over_tasks_with_the_gradient_inside_or_outside(name):
    net, tasks = fp.flatten(MODELS[name]().double()), randn(3, 5, 3)
    task, start = maml(net, fp.sgd(0.02)), elsewhere(net)
    outside = gradient(torch.vmap(task, (None, 0))(start, tasks).sum(), start)
    assert_derivative(lambda w: sum(task(w, x) for x in tasks), start, outside)
    assert_close(torch.vmap(func.grad(task), (None, 0))(start, tasks).sum(0), outside)
    assert_close(func.grad(lambda w: torch.vmap(task, (None, 0))(w, tasks).sum())(start), outside)


@pytest.mark.parametrize("rule", [fp.adam(0.01), Normalised()])
@pytest.mark.parametrize("mode", ["full", "first_order"])
def test_results_and_states_pass_through_vmap(rule, mode):
    net, tasks = fp.flatten(mlp()), randn(3, 5, 3)
    start, mask = elsewhere(net), net.mask("2")

    def adapt(w, state, x):
        return fp.unroll(loss_of(net), w, [x], rule, state=state, mask=mask, mode=mode)

    first = torch.vmap(adapt, (None, None, 0))(start, None, tasks)
    found = torch.vmap(adapt)(first.vector, first.state, tasks).vector
    expected = torch.stack([fp.unroll(loss_of(net), start, [x, x], rule, mask=mask, mode=mode).vector for x in tasks])
    assert_close(found, expected)
    assert_close(gradient(probe(found), start), gradient(probe(expected), start))


@pytest.mark.parametrize(
    ("name", "rule", "options"),
    [
        slow_case("batch", fp.sgd(0.02), {}),
        slow_case("attention", fp.sgd(0.02), {}),
        slow_case("instance", fp.sgd(0.02), {}),
        slow_case("group", fp.sgd(0.02), {}),
        slow_case("weight norm", Normalised(), {}),
        ("layer", fp.adam(0.02), {"mask": torch.arange(14) > 3}),
        slow_case("layer", fp.sgd(0.02), {"mode": "first_order"}),
    ],
)
def test_the_whole_loop_compiles(name, rule, options):
    net, tasks = fp.flatten(MODELS[name]().double()), randn(2, 5, 3)
    task, start = maml(net, rule, **options), elsewhere(net)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda w, xs: torch.vmap(task, (None, 0))(w, xs).sum(), fullgraph=True, backend="aot_eager"
    )
    assert_close(gradient(compiled(start, tasks), start), gradient(sum(task(start, x) for x in tasks), start))


@pytest.mark.parametrize("name", ["batch", slow_case("weight norm")])
def test_one_task_compiles_with_its_outer_gradient(name):
    net, twin = pair(MODELS[name]().double())
    task, start, x = maml(net, fp.sgd(0.02)), elsewhere(net), randn(5, 3)
    expected = gradient(task(start, x), start)
    torch.compiler.reset()
    assert_close(gradient(torch.compile(task, fullgraph=True, backend="aot_eager")(start, x), start), expected)
    assert_close(torch.compile(func.grad(task), fullgraph=True, backend="aot_eager")(start.detach(), x), expected)
    assert_same_state(net, twin)


WEIGHTS = torch.ones(2, requires_grad=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "recompte"}, "Did you mean 'recompute'"),
        ({"loss_fn": lambda w, b: w * 2}, r"scalar tensor, got a torch.float32 tensor of shape \(2,\)"),
        ({"loss_fn": lambda w, b: 1.0}, "scalar tensor"),
        ({"loss_fn": lambda w, b: w.detach().sum()}, "does not depend"),
        ({"loss_fn": lambda w, b: WEIGHTS.sum()}, "does not depend"),
        ({"loss_fn": None}, "loss_fn must be"),
        ({"rule": [fp.sgd()]}, "more batches than the 1 rules"),
        ({"rule": [fp.sgd()], "batches": iter([0, 1])}, "more batches"),
        ({"rule": fp.sgd}, r"fp\.sgd\(0\.1\)"),
        ({"rule": torch.optim.SGD([WEIGHTS])}, "got a SGD"),
        ({"rule": fp.sgd(torch.ones(3, 1))}, "broadcasts"),
        ({"batches": 5}, r"\[batch\] \* steps"),
        ({"mask": torch.ones(2)}, "mask must be a bool"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, "as long as the vector"),
        ({"vector": [WEIGHTS]}, "vector must be"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.unroll(**{"loss_fn": parabola, "vector": WEIGHTS, "batches": [0, 1], "rule": fp.sgd()} | arguments)


def test_a_loss_that_ignores_the_vector_is_refused_under_vmap():
    with pytest.raises(ValueError, match="does not depend"):
        torch.vmap(lambda x: fp.unroll(lambda w, b: (WEIGHTS * b).sum(), WEIGHTS, [x], fp.sgd()).vector)(torch.ones(3))
