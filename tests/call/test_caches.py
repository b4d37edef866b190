"""What a call leaves in plain attributes never reaches a run with other weights."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import elsewhere, gradient, load, pair, plain_gradient, probe, randn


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


def test_a_constant_in_a_dict_that_is_named_as_a_cache_gets_a_warning():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale_cache.get("scale", 1)

    model = Scaled(3, 2).double()
    model.scale_cache = {"scale": torch.tensor(5.0)}
    net = fp.flatten(model)
    with pytest.warns(RuntimeWarning, match=r"Scaled\.scale_cache is named as a cache"):
        fp.call(net, elsewhere(net), randn(2, 3))
    assert model.scale_cache["scale"] == 5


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


def test_a_random_constant_that_is_named_as_a_cache_gets_a_warning():
    net, x = fp.flatten(Noisy("noise_cache", np.random.rand)), randn(2, 3)
    fp.call(net, elsewhere(net), x)
    with pytest.warns(RuntimeWarning, match=r"Noisy\.noise_cache is named as a cache"):
        fp.call(net, elsewhere(net), x)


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
