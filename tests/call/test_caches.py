"""What a call leaves in plain attributes never reaches a run with other weights."""

import copy
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_derivative, elsewhere, gradient, load, pair, plain_gradient, probe, randn, train


class Growing(nn.Linear):
    """A table in a buffer and its length in a number, as in dynamic RoPE."""

    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)
        self.longest, self.scale = 2, nn.Buffer(torch.ones(()), persistent=False)

    def forward(self, x):
        if len(x) > self.longest:
            self.longest, self.scale = len(x), torch.tensor(2 / len(x))
        return super().forward(x * self.scale)


class InADict(nn.Linear):
    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)
        self.store = {}

    def forward(self, x):
        if "folded" not in self.store:
            self.store["folded"] = self.weight.tanh()
        return x @ self.store["folded"].T + self.bias


class InAnAttribute(nn.Linear):
    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)
        self.folded = None

    def forward(self, x):
        if self.folded is None:
            self.folded = self.weight.tanh()
        return x @ self.folded.T + self.bias


class BehindAFlag(nn.Linear):
    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.ready, self.folded = True, self.weight.tanh()
        return x @ self.folded.T + self.bias


KINDS = [Growing, InADict, InAnAttribute, BehindAFlag]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("then", [lambda net: net, lambda net: net.module, copy.deepcopy, fp.FlatModule.unflatten])
@torch.no_grad()
def test_the_models_own_run_is_unaffected(kind, then):
    net, twin, x = *pair(kind()), randn(5, 3)
    fp.call(net, elsewhere(net), x)
    assert_close(then(net)(x), twin(x))


@pytest.mark.parametrize("kind", KINDS)
def test_each_vector_gets_its_own_value_and_gradient(kind):
    net, twin, x = *pair(kind()), randn(5, 3)
    with torch.no_grad():
        own = net(x)
    for vector in [elsewhere(net)] * 2 + [elsewhere(net)]:
        fresh = load(copy.deepcopy(twin), vector)
        assert_close(gradient(probe(fp.call(net, vector, x)), vector), plain_gradient(fresh, probe(fresh(x))))
    assert_close(net(x), own)


def test_a_cache_filled_before_flatten():
    model, twin, x = InADict(), InADict(), randn(5, 3)
    model.store = model.bias_cache = {}
    with torch.no_grad():
        model(x)
    net = fp.flatten(model)
    vector = elsewhere(net)
    assert_close(fp.call(net, vector, x), load(twin, vector)(x))


def test_a_failed_call_leaves_nothing_either():
    net, twin, x = *pair(InAnAttribute()), randn(5, 3)
    with pytest.raises(RuntimeError, match="shapes"):
        fp.call(net, elsewhere(net), randn(5, 4))
    assert_close(net(x), twin(x))


def test_what_a_call_leaves_can_be_read_and_differentiated():
    class Penalised(nn.Linear):
        runs = 0

        def forward(self, x):
            self.penalty, self.runs = self.weight.square().sum(), self.runs + 1
            return super().forward(x)

    net = fp.flatten(Penalised(3, 2, bias=False).double())
    for _ in range(3):
        fp.call(net, vector := elsewhere(net), randn(3))
        assert_close(gradient(net.module.penalty, vector), 2 * vector)
    assert net.module.runs == 3


def test_state_is_carried_between_calls_with_one_vector():
    class Leaky(nn.Linear):
        potential = None

        def forward(self, x):
            self.potential = super().forward(x) + (0 if self.potential is None else self.potential / 2)
            return self.potential

    net, twin = pair(Leaky(3, 2).double())
    vector, xs = elsewhere(net), randn(3, 3)
    load(twin, vector)
    assert_close([fp.call(net, vector, x) for x in xs], [twin(x) for x in xs])


def test_dynamic_rope():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    config = transformers.LlamaConfig(vocab_size=9, max_position_embeddings=4, rope_parameters=rope, **sizes)
    net, twin = pair(transformers.LlamaModel(config).double())
    tokens = torch.randint(9, (1, 12))
    fp.call(net, elsewhere(net), tokens)
    assert_close(net(tokens).last_hidden_state, twin(tokens).last_hidden_state, rtol=0, atol=0)


@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
def test_a_random_constant_is_drawn_once(context):
    class Projecting(nn.Linear):
        projection = None

        def forward(self, x):
            if self.projection is None:
                self.projection = randn(3, 3)
            return super().forward(x @ self.projection)

    net, x = fp.flatten(Projecting(3, 2).double()), randn(3)
    with context():
        first = net(x)
    assert_close([fp.call(net, net.flat_param.clone(), x) for _ in range(2)], [first] * 2)


def test_statistics_go_on_through_an_unroll():
    def count(layer, args, output):
        layer.total = getattr(layer, "total", 0) + args[0].detach()

    net, x = fp.flatten(nn.Linear(3, 2).double()), randn(3)
    net.module.register_forward_hook(count)
    fp.unroll(lambda w, x: fp.call(net, w, x).sum(), net.flat_param, [x] * 3, fp.sgd(0.1))
    assert_close(net.module.total, 3 * x)


@pytest.mark.parametrize("default", [lambda cache: 1, lambda cache: cache.setdefault("scale", torch.rand(()))])
def test_a_constant_that_was_put_into_a_cache_before_flatten_is_refused(default):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale_cache.get("scale", default(self.scale_cache))

    model = Scaled(3, 2).double()
    model.scale_cache = {"scale": torch.tensor(5.0)}
    net = fp.flatten(model)
    with pytest.raises(RuntimeError, match=r"Scaled\.scale_cache may be a cache.*make it a buffer"):
        fp.call(net, elsewhere(net), randn(2, 3))
    assert_close(net(x := randn(3)), 5 * nn.Linear.forward(model, x))


class Noisy(nn.Linear):
    """Draws a constant at its first run, and keeps it under ``name``."""

    def __init__(self, name, draw):
        super().__init__(3, 2, dtype=torch.float64)
        self.name, self.draw = name, draw
        setattr(self, name, None)

    def forward(self, x):
        if getattr(self, self.name) is None:
            setattr(self, self.name, torch.tensor(float(self.draw())))
        return super().forward(x) + getattr(self, self.name)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, random.random])
def test_a_random_constant_is_drawn_once_whatever_its_generator(draw):
    net, x = fp.flatten(Noisy("noise", draw)), randn(2, 3)
    w = elsewhere(net)
    with torch.no_grad():
        assert_close(fp.call(net, w, x), fp.call(net, w.clone(), x))


class NoisyInADict(nn.Linear):
    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)
        self.cache = {}

    def forward(self, x):
        return super().forward(x) + self.cache.setdefault("noise", torch.rand(()))


@pytest.mark.parametrize("make", [lambda: Noisy("noise_cache", np.random.rand), NoisyInADict])
@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
def test_a_name_makes_no_cache_of_a_random_constant(make, context):
    net, x = fp.flatten(make()), randn(2, 3)
    with context():
        first = net(x)
    assert_close([fp.call(net, net.flat_param.clone(), x) for _ in range(2)], [first] * 2)


class Neuron(nn.Linear):
    def __init__(self, start, update):
        super().__init__(3, 2, dtype=torch.float64)
        self.potential, self.update = start, update

    def forward(self, x):
        current = super().forward(x)
        self.potential = current if self.potential is None else self.update(self.potential, current)
        return self.potential


@pytest.mark.parametrize(
    ("context", "update"),
    [
        (torch.enable_grad, lambda old, new: old.detach() / 2 + new),
        (torch.enable_grad, lambda old, new: new * (old > 0)),
        (torch.no_grad, lambda old, new: old.add_(new)),
    ],
)
@pytest.mark.parametrize("first", [lambda net, x: net(x), lambda net, x: fp.call(net, elsewhere(net), x)])
def test_state_that_other_weights_would_lose_is_refused(first, context, update):
    net, x = fp.flatten(Neuron(None, update)), randn(3)
    with context():
        first(net, x)
        with pytest.raises(RuntimeError, match=r"Neuron\.potential holds state.*zeros"):
            fp.call(net, elsewhere(net), x)


def test_state_that_starts_as_zeros_or_is_cleared_goes_through_an_unroll():
    def leak(old, new):
        return old.detach() / 2 + new

    for start, clear in ((torch.zeros(2), lambda layer: None), (None, lambda layer: setattr(layer, "potential", None))):
        (net, twin), x = pair(Neuron(start, leak)), randn(3)
        for layer in (net.module, twin):
            layer.register_forward_pre_hook(lambda layer, _, clear=clear: clear(layer))
        found = fp.unroll(lambda w, x, net=net: probe(fp.call(net, w, x).sin()), net.flat_param, [x] * 3, fp.sgd(0.1))
        assert_close(found.vector, net.layout.pack(train(twin, x)))


def test_the_second_run_that_finds_a_cache_leaves_no_trace():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3, dtype=torch.float64), InAnAttribute())
    model.runs = 0
    model.register_forward_pre_hook(lambda layer, _: setattr(layer, "runs", layer.runs + 1))
    (net, twin), x = pair(model), randn(5, 3)
    fp.call(net, elsewhere(net), x)
    vector, buffers = elsewhere(net), copy.deepcopy(dict(twin.named_buffers()))
    torch.manual_seed(1)
    found = fp.call(net, vector, x, buffers=buffers), torch.rand(1)
    torch.manual_seed(1)
    assert_close(found, (load(twin, vector)(x), torch.rand(1)))
    assert_close(buffers, dict(twin.named_buffers()))
    assert model.runs == 2


def test_a_call_that_changes_its_arguments_is_not_run_twice():
    class Appending(InAnAttribute):
        def forward(self, x, past):
            past.append(x)
            return super().forward(sum(past))

    net, x = fp.flatten(Appending()), randn(3)
    fp.call(net, elsewhere(net), (x, []))
    with pytest.raises(RuntimeError, match="changed its arguments"):
        fp.call(net, elsewhere(net), (x, []))


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("way", ["full", "recompute", "vmap"])
def test_a_cache_goes_through_an_unroll(kind, way):
    net, x = fp.flatten(kind()), randn(5, 3)

    def trained(w, **options):
        return fp.unroll(lambda w, x: probe(fp.call(net, w, x).sin()), w, [x] * 3, fp.sgd(0.1), **options).vector

    outcome = (lambda w: torch.vmap(trained)(w[None])) if way == "vmap" else partial(trained, mode=way)
    assert_derivative(lambda w: probe(outcome(w)), elsewhere(net))


def test_parametrize_cached_does_not_carry_a_weight_to_another_vector():
    net, twin = pair(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2).double()))
    vectors, x = [elsewhere(net) for _ in range(2)], randn(2, 3)
    with nn.utils.parametrize.cached():
        own = net(x)
        found = [fp.call(net, w, x) for w in vectors]
        assert_close(net(x), own)
    assert_close(found, [load(twin, w)(x) for w in vectors])


def test_a_cache_without_a_graph_is_not_used_once_the_vector_requires_grad():
    class Doubling(nn.Linear):
        doubled = None

        def forward(self, x):
            if self.doubled is None:
                self.doubled = 2 * self.weight
            return self.doubled @ x + self.bias

    net, w = fp.flatten(Doubling(1, 1)), torch.ones(2)
    fp.call(net, w, torch.ones(1))
    fp.call(net, w.requires_grad_(), torch.ones(1)).backward()
    assert w.grad.tolist() == [2, 1]


def test_a_layer_with_a_cache_and_a_hook_of_its_own_can_be_copied():
    class Caching(nn.Linear):
        table = None

        def forward(self, x):
            self.table = self.weight.sin() if self.table is None else self.table
            return x @ self.table.T

    net, x = fp.flatten(Caching(3, 2)), torch.ones(3)
    net.module.register_forward_pre_hook(lambda layer, args: None)
    fp.call(net, 2 * net.flat_param, x)
    assert_close(copy.deepcopy(net)(x), x @ net.module.weight.detach().sin().T)


def multiply(a: torch.Tensor, b: torch.Tensor):
    return a * b


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [torch.vmap, getattr(torch.jit, "script", None)])
def test_a_cache_that_goes_into_a_transformed_function(wrap):
    if wrap is None:
        pytest.skip("this torch has no TorchScript")

    class Caching(nn.Linear):
        doubled = None

        def forward(self, x):
            self.doubled = 2 * self.weight if self.doubled is None else self.doubled
            return wrap(multiply)(self.doubled, x)

    net, x = fp.flatten(Caching(1, 1, bias=False)), torch.ones(1, 1)
    assert [fp.call(net, torch.tensor([w]), x).item() for w in (1.0, 2.0, 3.0)] == [2, 4, 6]


def test_state_that_is_sometimes_reset_is_refused_when_it_is_not():
    class Recurrent(nn.Linear):
        hidden = None

        def forward(self, x, reset):
            self.hidden = super().forward(x) + (0 if reset or self.hidden is None else self.hidden.detach())
            return self.hidden

    net, x = fp.flatten(Recurrent(3, 2).double()), randn(3)
    for _ in range(3):
        fp.call(net, elsewhere(net), (x, True))
    with pytest.raises(RuntimeError, match="holds state"):
        fp.call(net, elsewhere(net), (x, False))


@pytest.mark.parametrize("transform", [lambda run: run, torch.vmap])
def test_a_leftover_neither_repeats_a_call_nor_keeps_its_graph_during_the_next(transform):
    class Marker:
        pass

    def keep(layer, args, output):
        counts.append(len(alive))
        layer.output = output
        if output.grad_fn is not None:
            alive.add(output.grad_fn.metadata.setdefault("marker", Marker()))

    net, alive, counts = fp.flatten(nn.Linear(3, 2).double()), weakref.WeakSet(), []
    net.module.register_forward_hook(keep)
    for vector in [elsewhere(net) for _ in range(3)]:
        transform(partial(fp.call, net, vector))(randn(2, 3))
    assert counts == [0] * 3


def test_a_cache_beside_a_leftover_repeats_one_call_alone():
    def keep(layer, args, output):
        runs.append(None)
        layer.output = output

    net, twin = pair(BehindAFlag())
    runs, x = [], randn(2, 3)
    net.module.register_forward_hook(keep)
    for vector in [elsewhere(net) for _ in range(4)]:
        assert_close(fp.call(net, vector, x), load(copy.deepcopy(twin), vector)(x))
    assert len(runs) == 5
