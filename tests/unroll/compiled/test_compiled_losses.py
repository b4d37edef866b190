"""Losses that take a gradient, and long sequences, under ``compile=True``."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from flatparam._ops.attention import function as attention
from flatparam._torch.trees import tensors_in
from flatparam._unroll.graphed import inductor as compiled_graph
from tests.helpers import assert_derivative, compilers_warnings, elsewhere, gradient, mlp, probe, randn, slow_case
from tests.ops.test_blockwise import needs_chunked_loss

pytestmark = compilers_warnings


def penalty(prepare):
    def loss(net, w, x):
        y = fp.call(net, w, x := prepare(x))
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y.sin().mean() + (slope.norm(dim=1) - 1).square().mean()

    return loss


def on_the_vector(net, w, x):
    value = fp.call(net, w, x).sin().mean()
    return value + torch.autograd.grad(value, inputs=[w], create_graph=True)[0].square().sum()


def adversarial(net, w, x):
    """This gradient has no graph, and so is a constant."""
    y = fp.call(net, w, x)
    return fp.call(net, w, x + torch.autograd.grad(y, x, torch.ones_like(y))[0]).sin().mean()


@pytest.mark.parametrize(
    "loss",
    [
        penalty(lambda x: x),
        penalty(lambda x: (x.detach() * torch.rand(4, 1)).requires_grad_()),
        slow_case(on_the_vector),
        adversarial,
    ],
)
def test_a_gradient_inside_the_loss(loss):
    net, data = fp.flatten(mlp()), randn(3, 4, 3).requires_grad_()
    start = elsewhere(net)

    def outer(w, **options):
        torch.manual_seed(1)
        return probe(fp.unroll(partial(loss, net), w, list(data), fp.sgd(0.1), **options).vector)

    found = torch.autograd.grad(outer(start, compile=True), [start, data], allow_unused=True, materialize_grads=True)
    assert_close(found, torch.autograd.grad(outer(start), [start, data], allow_unused=True, materialize_grads=True))
    if loss is not adversarial:
        assert_derivative(outer, start, found[0])


def test_a_gradient_by_a_batch_that_is_data_and_by_the_carry():
    def loss(w, x, hidden):
        energy = (w * x.requires_grad_() * hidden).sin().sum()
        by_x, by_hidden = torch.autograd.grad(energy, [x, hidden], create_graph=True)
        return by_x.square().sum(), hidden - 0.1 * by_hidden

    start, hidden, data = randn(3).requires_grad_(), randn(3).requires_grad_(), randn(3, 3)
    results = [fp.unroll(loss, start, data.clone(), fp.sgd(0.1), carry=hidden, compile=c) for c in (True, False)]
    assert_close(*[torch.autograd.grad(probe(each.vector) + probe(each.carry), [start, hidden]) for each in results])


@pytest.mark.parametrize("allow_unused", [False, True])
def test_a_gradient_by_a_captured_tensor_is_refused(allow_unused):
    captured = randn(3).requires_grad_()

    def loss(w, _):
        (grad,) = torch.autograd.grad(
            (w * captured).sin().sum(), captured, create_graph=True, allow_unused=allow_unused
        )
        return w.sum() if grad is None else grad.sum()

    with pytest.raises(RuntimeError, match="in batches"):
        fp.unroll(loss, randn(3), [None], fp.sgd(0.1), compile=True)


@pytest.mark.parametrize("split_first", [True, False])
@pytest.mark.parametrize("index", [(slice(None), [0, 2]), slow_case(slice(2))])
def test_a_split_model(split_first, index):
    model, selectors, data = mlp(), (fp.select("0.weight")[index], "0.bias"), randn(3, 4, 3).requires_grad_()
    if split_first:
        fp.split(model, *selectors)
    net = fp.flatten(model)
    leaves = [net.flat_param] if split_first else net.split(*selectors)

    def meta_gradient(**options):
        result = fp.unroll(
            lambda w, x: fp.call(net, w, x).sin().sum(), 1.1 * net.flat_param, data, fp.sgd(0.1), **options
        )
        return torch.autograd.grad(probe(result.vector), [*leaves, data])

    assert_close(meta_gradient(compile=True), meta_gradient())


LENGTH = 13


def causal(w, x):
    return F.scaled_dot_product_attention(x * w[0], x * w[1], x * w[2], is_causal=True).sin().sum()


def padded_and_grouped(w, x):
    mask = torch.where(torch.arange(LENGTH) < 2, -1e9, 0.0)[None]
    keys = x[:, :1]
    return F.scaled_dot_product_attention(x * w[0], keys * w[1], keys * w[2], mask, enable_gqa=True).sin().sum()


def with_learned_keys_alone(w, x):
    """The inner gradient needs none for the queries and the values, but the meta-gradient does."""
    return F.scaled_dot_product_attention(x, x * w[1], x).sin().sum()


def vocabulary(w, x):
    head = w.repeat(5, 1)[:LENGTH]
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=4)
    return F.linear_cross_entropy(x[0, 0] * w[0], head, torch.arange(LENGTH), options=options)


@pytest.mark.parametrize(
    "loss", [causal, padded_and_grouped, with_learned_keys_alone, pytest.param(vocabulary, marks=needs_chunked_loss)]
)
def test_long_sequences_stay_blockwise(loss, monkeypatch):
    monkeypatch.setattr(attention, "MIN_KEYS", 1)
    shapes, compile_graph = set(), compiled_graph.compile_with_inductor

    def note_shapes(module, arguments):
        shapes.update(value.shape[-2:] for value in tensors_in([node.meta.get("val") for node in module.graph.nodes]))
        return compile_graph(module, arguments)

    monkeypatch.setattr(compiled_graph, "compile_with_inductor", note_shapes)
    start, data = randn(3, 4).requires_grad_(), randn(2, 1, 2, LENGTH, 4).requires_grad_()

    def outer(w, x, **options):
        return probe(fp.unroll(loss, w, x, fp.sgd(0.05), **options).vector)

    by_start, by_data = torch.autograd.grad(outer(start, data, compile=True), [start, data])
    assert (LENGTH, 4) in shapes
    assert (LENGTH, LENGTH) not in shapes
    assert_derivative(lambda w: outer(w, data), start, by_start)
    assert_derivative(lambda x: outer(start, x), data, by_data)


def test_a_loop_under_torch_compile_stays_blockwise(monkeypatch):
    monkeypatch.setattr(attention, "MIN_KEYS", 1)
    start, data = randn(3, 4).requires_grad_(), randn(1, 2, LENGTH, 4)

    def outer(w):
        return fp.unroll(causal, w, [data], fp.sgd(0.05)).vector.sin().sum()

    compiled = torch.compile(outer, fullgraph=True, backend="aot_eager")
    with torch.profiler.profile(acc_events=True) as profile:
        found = gradient(compiled(start), start)
    assert "flatparam::blockwise" in {event.name for event in profile.events()}
    assert_derivative(outer, start, found)


@pytest.mark.parametrize("way", ["compile=True", "torch.compile", "torch.func"])
def test_data_cuts_the_meta_gradient_as_in_the_plain_loop(way):
    start, data = randn(3), randn(2, 3).requires_grad_()

    def outer(data, **options):
        def loss(w, x):
            y = (w * x).sin()
            return (y * y.data * x.cos().data).sum()

        return fp.unroll(loss, start, data.unbind(), fp.sgd(0.1), **options).vector.sin().sum()

    ways = {
        "compile=True": lambda: gradient(outer(data, compile=True), data),
        "torch.compile": lambda: gradient(torch.compile(outer, fullgraph=True, backend="aot_eager")(data), data),
        "torch.func": lambda: torch.func.grad(outer)(data),
    }
    assert_close(ways[way](), gradient(outer(data), data))
