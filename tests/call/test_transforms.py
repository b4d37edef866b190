"""``call`` under torch.func and the compiler, on models that are in training mode."""

import copy

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    assert_same_state,
    difference,
    elsewhere,
    gradient,
    load,
    normed,
    pair,
    plain_gradient,
    probe,
    randn,
    slow_case,
)
from tests.zoo import Checkpointed, First, weight_normed


def after_convolution(norm):
    return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 4, 1), nn.Tanh(), norm)


MODELS = {
    "batch": normed,
    "layer": lambda: after_convolution(nn.LayerNorm(3)),
    "instance": lambda: after_convolution(nn.InstanceNorm1d(4, affine=True, track_running_stats=True)),
    "group": lambda: after_convolution(nn.GroupNorm(2, 4)),
    "rms": lambda: after_convolution(nn.RMSNorm(3)),
    "attention": lambda: nn.TransformerEncoderLayer(3, 1, 4, dropout=0.0, activation="gelu"),
    "lstm": lambda: First(nn.LSTM(3, 2)),
    "weight norm": weight_normed,
    "checkpoint": Checkpointed,
}


@pytest.fixture(params=MODELS)
def case(request):
    net, twin = pair(MODELS[request.param]().double())
    before, x = copy.deepcopy(twin), randn(5, 3)

    def plain(vector):
        return plain_gradient(twin, probe(load(twin, vector)(x).sin()))

    yield net, lambda vector: probe(fp.call(net, vector, x).sin()), plain, elsewhere(net).detach()
    assert_same_state(net, before)


def test_first_order(case):
    _, loss, plain, vector = case
    direction = torch.randn_like(vector)
    assert_close(func.grad(loss)(vector), plain(vector))
    assert_close(func.jacrev(loss)(vector), plain(vector))
    assert_close(func.jvp(loss, (vector,), (direction,))[1], plain(vector) @ direction)


def test_second_order(case):
    _, loss, plain, vector = case
    direction = torch.randn_like(vector)
    expected = difference(plain, vector, direction)
    for product in (
        func.hessian(loss)(vector) @ direction,
        func.grad(lambda v: func.grad(loss)(v) @ direction)(vector),
        func.grad(lambda v: func.jvp(loss, (v,), (direction,))[1])(vector),
    ):
        assert_close(product, expected, rtol=1e-5, atol=1e-6)


def test_vmap_equals_a_loop(case):
    _, loss, plain, vector = case
    vectors = (vector + 0.1 * randn(3, len(vector))).requires_grad_()
    expected = torch.stack([plain(v) for v in vectors])
    assert_close(torch.vmap(func.grad(loss))(vectors), expected)
    assert_close(gradient(torch.vmap(loss)(vectors).sum(), vectors), expected)


SAMPLE = "batch", "attention", "checkpoint"


@pytest.mark.parametrize("case", [name if name in SAMPLE else slow_case(name) for name in MODELS], indirect=True)
def test_compiles_whole(case):
    _, loss, plain, vector = case
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        for point in (vector.requires_grad_(), (vector * 0.9).detach().requires_grad_()):
            assert_close(gradient(compiled(point), point), plain(point))


def test_the_model_itself_compiles():
    net, twin = pair(normed())
    x = randn(5, 3)
    output = torch.compile(net, fullgraph=True, backend="aot_eager")(x)
    assert_close(gradient(probe(output), net.flat_param), plain_gradient(twin, probe(twin(x))))
    assert_same_state(net, twin)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it at a graph break
def test_a_graph_break_beside_a_checkpoint():
    model = Checkpointed()
    model.block[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    net, twin = pair(model)
    x, vector = randn(5, 3), elsewhere(net)
    output = torch.compile(lambda v: fp.call(net, v, x), backend="aot_eager")(vector)
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(load(twin, vector)(x))))


@pytest.mark.parametrize("through_grad", [False, True])
def test_buffers_under_transforms(through_grad):
    net, twin = pair(normed())
    vector, xs = elsewhere(net).detach(), randn(3, 5, 3)
    twins = [load(copy.deepcopy(twin), vector) for _ in xs]
    for model, x in zip(twins, xs, strict=True):
        model(x)
    expected = func.stack_module_state(twins)[1]

    def run(buffers, x):
        def loss(v):
            return fp.call(net, v, x, buffers=buffers).sum()

        (func.grad(loss) if through_grad else loss)(vector)
        return buffers

    stacked = func.stack_module_state([twin] * 3)[1]
    torch.vmap(run)(stacked, xs)
    assert_close(stacked, expected)
    assert_close(torch.vmap(lambda x: run({n: b.clone() for n, b in twin.named_buffers()}, x))(xs), expected)
    assert_close(run(dict(twin.named_buffers()), xs[0]), dict(twins[0].named_buffers()))
