"""``compile=True`` against the eager loop."""

import logging
import random
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.call.test_caches import InAnAttribute
from tests.helpers import (
    Heads,
    assert_derivative,
    compilers_warnings,
    elsewhere,
    gradient,
    mlp,
    normed,
    probe,
    randn,
    slow_case,
)
from tests.unroll.test_carry import Normalised
from tests.zoo import First

pytestmark = compilers_warnings


class Problem:
    def __init__(self, model=None):
        self.net = fp.flatten(model or mlp())
        self.start, self.x = elsewhere(self.net), randn(7, 4, 3).requires_grad_()
        self.rates, self.scale = (randn(7).sigmoid() / 10).requires_grad_(), randn(2).requires_grad_()

    def loss(self, w, x):
        return (fp.call(self.net, w, x) * self.derived).sin().mean()

    def results(self, arguments, **options):
        torch.manual_seed(1)
        self.derived = self.scale.exp()
        given = {"loss_fn": self.loss, "vector": self.start, "batches": list(self.x)} | arguments(self)
        result = fp.unroll(**given, **options)
        outer = probe(result.vector) + (0 if result.aux is None else probe(result.aux["loss"]))
        self.net.eval()
        grads = torch.autograd.grad(outer, [self.start, self.x, self.rates, self.scale], allow_unused=True)
        self.net.train()
        return result.vector, result.state, result.losses, result.aux, grads, torch.rand(1)


def with_aux(p):
    def loss(w, x):
        value = p.loss(w, x)
        return value, {"loss": value, "captured": p.scale, "number": 1}

    return {"loss_fn": loss, "rule": fp.sgd(0.1), "has_aux": True}


def from_optimizer(p, kind=torch.optim.AdamW):
    model = p.net.module
    optimizer = kind([{"params": model[0].parameters()}, {"params": [model[2].weight], "weight_decay": 0}])
    rule, state = fp.from_optimizer(p.net, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer), eps_root=1e-6)
    return {"rule": fp.clip(rule, lambda step: 0.1 / (1 + step)), "state": state}


class Anchored:
    def init(self, vector):
        return vector

    def step(self, vector, grad, state):
        return vector - 0.1 * grad - 0.5 * (vector - state), state


# The arguments, and the number of graphs that they need.
CASES = {
    "warm-up from 0": (lambda p: {"rule": fp.adamw(lambda step: 0.01 * step, eps_root=1e-6)}, 1),
    "a list, momentum": (lambda p: {"rule": [fp.sgd(0.1 / (1 + i), 0.9) for i in range(7)]}, 2),
    "mask, learned rates": (lambda p: {"rule": fp.rmsprop(p.rates.__getitem__), "mask": p.net.mask("0")}, 1),
    "aux": (with_aux, 1),
    "a short batch": (lambda p: {"rule": fp.sgd(0.1), "batches": [*p.x[:-1], p.x[-1, :2]]}, 2),
    "accumulate": (lambda p: {"rule": fp.sgd(0.1), "accumulate": 2, "weight": lambda x: x.abs().sum().item()}, 3),
    "from_optimizer": (from_optimizer, 1),
    "a state made from the vector": (lambda p: {"rule": Anchored()}, 1),
    "muon, mask": (lambda p: {"rule": fp.grouped(p.net, [("*.weight", fp.muon(0.1))]), "mask": p.net.mask("0")}, 1),
    **{
        name: (partial(from_optimizer, kind=getattr(torch.optim, name)), count)
        for name, count in {"Adadelta": 1, "Adagrad": 1, "Adamax": 1, "ASGD": 2, "NAdam": 3, "RAdam": 1}.items()
    },
}


@pytest.mark.parametrize("name", [name if i < 8 else slow_case(name) for i, name in enumerate(CASES)])
def test_equals_the_eager_loop_with_no_compilation_per_step(name, graphs):
    (arguments, count), problem = CASES[name], Problem()
    expected = problem.results(arguments)
    for options in ({}, {"mode": "recompute"}, {"mode": "recompute", "snapshots": 2}):
        assert_close(problem.results(arguments, compile=True, **options), expected)
    assert len(graphs) == count


def test_dropout_and_batch_norm(graphs):
    problem = Problem(nn.Sequential(nn.Dropout(0.3), normed(), nn.Dropout(0.2)))
    results = partial(problem.results, lambda p: {"rule": fp.sgd(0.1)})
    for options in ({}, {"mode": "recompute", "snapshots": 2}):
        assert_close(results(compile=True, **options), results())
    assert len(graphs) == 1


RECURRENT = {
    "lstm": lambda: First(nn.LSTM(3, 2)),
    "gru with dropout": lambda: First(nn.GRU(3, 2, 2, dropout=0.3)),
    "frozen": lambda: nn.Sequential(First(nn.LSTM(3, 2, bidirectional=True)).requires_grad_(False), nn.Linear(4, 2)),
}


@pytest.mark.parametrize("name", ["lstm", slow_case("gru with dropout"), slow_case("frozen")])
def test_a_recurrent_layer(name, graphs):
    problem = Problem(RECURRENT[name]().double())
    results = partial(problem.results, lambda p: {"rule": fp.sgd(0.1)})
    for _ in range(2):
        problem.start = elsewhere(problem.net)
        assert_close(results(compile=True), results())
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", ["gpt2", slow_case("llama")])
def test_a_language_model(kind, graphs, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "propagate", True)
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, intermediate_size=8, **sizes)
    net = fp.flatten(transformers.AutoModelForCausalLM.from_config(config).double())
    start, tokens = elsewhere(net), torch.randint(1, 11, (5, 2, 6))
    tokens[1:, 0, -2:] = 0

    def loss(w, x):
        return fp.call(net, w, x, {"attention_mask": x != 0, "labels": x}).loss

    def meta_gradient(**options):
        torch.manual_seed(1)
        return gradient(probe(fp.unroll(loss, start, tokens, fp.sgd(0.1), mode="recompute", **options).vector), start)

    assert_close(meta_gradient(compile=True), meta_gradient(), rtol=1e-5, atol=1e-5)
    assert len(graphs) == 1
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def simple(w, x):
    return (w * x).sum().sin()


def test_finite_differences_a_second_pass_and_other_modes(tmp_path):
    data, start = randn(5, 3), nn.Parameter(randn(3))
    run = partial(fp.unroll, simple, batches=data, rule=fp.adam(0.1, eps_root=0.1))
    outer = probe(run(start, compile=True, mode="recompute").vector)
    for _ in range(2):
        assert_derivative(lambda w: probe(run(w).vector), start, gradient(outer, start, retain_graph=True))
    stored = fp.StoredRun(tmp_path, simple, start, data, fp.adam(0.1, eps_root=0.1), every=2, compile=True)
    assert_close(stored.grad(torch.sin, [start])[0], torch.func.jacrev(lambda w: run(w).vector.sin())(start))
    first_order = [gradient(probe(run(start, mode="first_order", compile=c).vector), start) for c in (True, False)]
    assert_close(*first_order)
    with torch.no_grad():
        assert_close(run(start, compile=True).vector, run(start).vector)


def test_a_stored_run_keeps_the_training_mode_of_its_model(tmp_path):
    net, data = fp.flatten(nn.Sequential(nn.Dropout(0.3), mlp())), randn(4, 2, 3).requires_grad_()
    arguments, grads = (lambda w, x: fp.call(net, w, x).sin().sum(), elsewhere(net), data, fp.sgd(0.1)), []
    for compile in (True, False):
        torch.manual_seed(1)
        net.train()
        run = fp.StoredRun(tmp_path / str(compile), *arguments, every=2, compile=compile)
        net.eval()
        grads.append(run.grad(probe, [data]))
    assert_close(*grads)


@pytest.mark.parametrize("accumulate", [1, slow_case(2)])
def test_a_carry_with_running_statistics(accumulate, graphs, tmp_path):
    run, x = Normalised(), randn(5, 3, 2, 5).requires_grad_()
    expected = gradient(run.unrolled(x, accumulate=accumulate), x)
    for options in ({}, {"mode": "recompute", "snapshots": 2}):
        assert_close(gradient(run.unrolled(x, compile=True, accumulate=accumulate, **options), x), expected)
    assert len(graphs) == 2 * accumulate - 1
    options = {"carry": run.buffers, "every": 2, "compile": True, "accumulate": accumulate}
    stored = fp.StoredRun(tmp_path, run.loss, run.net.train().flat_param, x, fp.sgd(0.2), **options)
    assert_close(stored.grad(run.outer, [x]), (expected,))


def test_a_loop_with_a_carry_inside_torch_compile():
    run, x = Normalised(), randn(2, 3, 2, 5).requires_grad_()

    def outer(x):
        result = fp.unroll(run.loss, run.net.flat_param, x.unbind(), fp.sgd(0.2), carry=run.buffers)
        return probe(result.vector) + probe(result.carry["1.running_var"])

    assert_close(gradient(torch.compile(outer, fullgraph=True, backend="aot_eager")(x), x), gradient(outer(x), x))


def test_a_growing_carry_and_buffers_outside_the_carry_are_refused():
    with pytest.raises(RuntimeError, match="the carry to one shape"):
        fp.unroll(
            lambda w, _, c: (w.sum(), torch.cat([c, w])), randn(2), [0] * 5, fp.sgd(), carry=randn(1), compile=True
        )
    run, x = Normalised(), randn(3, 3, 2, 5)
    with pytest.raises(RuntimeError, match="carry="):
        fp.unroll(
            lambda w, x, c: (run.loss(w, x, run.buffers)[0], c), run.net.flat_param, x, fp.sgd(), carry=(), compile=True
        )
    assert_close(run.buffers, dict(run.plain.named_buffers()))


def test_a_loss_that_has_moved_on_is_still_exact():
    data, start, scales = randn(3, 3), randn(3), torch.ones(2, dtype=torch.float64, requires_grad=True)
    epoch = 0
    run = partial(fp.unroll, lambda w, x: scales[epoch] * simple(w, x), start, data, fp.sgd(0.1))
    vectors = run(compile=True, mode="recompute").vector, run().vector
    epoch = 1
    assert_close(*[gradient(probe(vector), scales) for vector in vectors])


@pytest.mark.parametrize("change", [lambda data: data.add_(1), lambda data: data.data.add_(1)])
def test_a_batch_that_changes_before_backward_raises(change):
    data, start = randn(3, 3), randn(3).requires_grad_()
    vector = fp.unroll(simple, start, data, fp.sgd(0.1), compile=True, mode="recompute").vector
    change(data)
    with pytest.raises(RuntimeError, match=r"step 2 ran again.*changed in place"):
        vector.sum().backward()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda w, i: w.sin().sum() * i, "compile again for step 3.*make it a tensor"),
        (lambda w, i: w.sum() if w[0] > 0 else w.sin().sum(), "cannot compile step 0.*torch.where"),
        (lambda w, i: w.sin()[w.argmax()], "cannot compile step 0.*0-D index"),
        (lambda w, i: w.sum() if torch.rand(()).item() < 0.5 else -w.sum(), "augment outside the loss"),
        # torch 2.16 compiles the number in, as it does any other.
        (lambda w, i: w.sum() * random.uniform(1, 2), "torch's functions|Python number that changes"),
        (lambda w, i: print(w) or w.sum(), "has_aux=True"),
        (lambda w, i: checkpoint(torch.sin, w, use_reentrant=False).sum(), "activation checkpoints"),
        (lambda w, i: Cube.apply(w).sum(), "custom autograd Function"),
    ],
)
def test_what_cannot_be_compiled_is_named(loss, message):
    with pytest.raises(RuntimeError, match=message):
        fp.unroll(loss, randn(3), range(5), fp.sgd(0.1), compile=True)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_custom_function_is_refused_only_within_a_loop_that_is_compiled_whole(fullgraph):
    def outer(loss, w):
        return fp.unroll(loss, Cube.apply(w * 2), [2.0], fp.sgd(0.1)).vector.sin().sum()

    start, compiled = randn(3).requires_grad_(), torch.compile(outer, backend="aot_eager", fullgraph=fullgraph)
    assert_close(gradient(compiled(simple, start), start), gradient(outer(simple, start), start))
    with pytest.raises(RuntimeError, match="custom autograd Function"):
        compiled(lambda w, x: Cube.apply(w * x).sum(), start)


def test_other_refusals():
    run, start = partial(fp.unroll, simple, batches=randn(2, 3), rule=fp.sgd(0.1), compile=True), randn(3)
    with pytest.raises(RuntimeError, match="cannot run under vmap"):
        torch.vmap(run)(start[None])
    with pytest.raises(TypeError, match="compile must be True or False"):
        run(start, compile="max-autotune")
    for mode in ("full", "recompute"):
        with pytest.raises(RuntimeError, match="neither create_graph"):
            gradient(run(start.requires_grad_(), mode=mode).vector.sum(), start, create_graph=True)
    with torch.autocast("cpu"), pytest.raises(ValueError, match="without an eps_root"):
        fp.unroll(lambda w, x: (x @ w).sum(), torch.ones(2, 2), torch.ones(1, 2, 2), fp.adam(), compile=True)


def test_a_model_that_was_split_and_then_flattened():
    model = mlp()
    fp.split(model, fp.select("0.weight")[:2])
    net, x = fp.flatten(model), randn(4, 3)
    w = elsewhere(net)

    def meta_gradient(**options):
        result = fp.unroll(lambda w, x: fp.call(net, w, x).sin().sum(), w, [x, x], fp.sgd(0.1), **options)
        return result.vector, gradient(probe(result.vector), w)

    assert_close(meta_gradient(compile=True), meta_gradient())


@pytest.mark.parametrize("where", ["after", "before", "every module"])
def test_a_model_with_a_hook_does_not_get_the_graph_of_one_without(where):
    def train(net, **options):
        return fp.unroll(
            lambda w, x: fp.call(net, w, x).sin().sum(), net.flat_param, [x], fp.sgd(0.1), **options
        ).vector

    def double_tanh(layer, args, output):
        return 2 * output if isinstance(layer, nn.Tanh) else None

    x, net = randn(2, 3), fp.flatten(mlp())
    train(fp.flatten(mlp()), compile=True)
    register = {
        "after": partial(net.module[1].register_forward_hook, double_tanh),
        "before": partial(net.module[1].register_forward_pre_hook, lambda layer, args: 2 * args[0]),
        "every module": partial(nn.modules.module.register_module_forward_hook, double_tanh),
    }
    with register[where]():
        assert_close(train(net, compile=True), train(net))


@pytest.mark.parametrize("stance", ["force_eager", "eager_then_compile", "eager_on_recompile"])
def test_an_eager_stance_gives_the_eager_loop(stance, graphs):
    run = partial(fp.unroll, simple, randn(3).requires_grad_(), randn(2, 3), fp.sgd(0.1), mode="recompute")
    with torch.compiler.set_stance(stance):
        assert_close(run(compile=True).vector, run().vector)
    assert not graphs


def test_a_captured_numpy_number_is_named():
    scale = np.sqrt(3)
    with pytest.raises(RuntimeError, match="NumPy number"):
        fp.unroll(lambda w, x: (w * x * scale).sin().sum(), randn(3), randn(1, 3), fp.sgd(0.1), compile=True)


@pytest.mark.parametrize("filled", ["by a compiled step", "by the model's own run"])
def test_a_layers_cache_is_refused(filled):
    net, x = fp.flatten(InAnAttribute()), randn(2, 3)
    if filled == "by the model's own run":
        torch.no_grad()(net)(x)
    with pytest.raises(RuntimeError, match="left behind"):
        fp.unroll(lambda w, x: fp.call(net, w, x).sin().sum(), net.flat_param, [x] * 2, fp.sgd(0.1), compile=True)


def test_a_weight_without_a_gradient_is_noticed():
    net, x = fp.flatten(Heads()), randn(2, 3)
    rule, _ = fp.from_optimizer(net, torch.optim.Adam(net.module.parameters()))

    def loss(w, head):
        return fp.call(net, w, (x, head)).sin().sum()

    run = partial(fp.unroll, loss, net.flat_param, rule=rule)
    assert_close(run([0, 0], compile=True).vector, run([0, 0]).vector)
    with pytest.raises(ValueError, match="got no gradient"):
        run([0, 1], compile=True)


def test_what_the_loss_ignores_of_a_batch_needs_no_graph(graphs):
    batches = [{"x": randn(3), "id": str(i), "words": ["a"] * i} for i in range(5)]
    run = partial(fp.unroll, lambda w, batch: simple(w, batch["x"]), randn(3), batches, fp.sgd(0.1))
    assert_close(run(compile=True).vector, run().vector)
    assert len(graphs) == 1
