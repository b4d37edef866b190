import copy
import gc
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    assert_identical,
    assert_same_state,
    elsewhere,
    gradient,
    load,
    mlp,
    normed,
    pair,
    plain_gradient,
    probe,
    randn,
)


def own_buffers(net):
    return {name: buffer.clone() for name, buffer in net.module.named_buffers()}


def test_forward_sees_views_of_the_supplied_vector():
    class Curious(nn.Linear):
        def forward(self):
            return list(self.parameters())

    net = fp.flatten(Curious(2, 2))
    vector = elsewhere(net)
    assert [p.data_ptr() for p in fp.call(net, vector)] == [vector.data_ptr(), vector[4:].data_ptr()]


def test_a_lambda_that_closes_over_self_and_python_state():
    class Closing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)
            self.run = lambda x: self.layer(x)
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return self.run(x)

    net = fp.flatten(Closing())
    assert fp.call(net, torch.tensor([2.0, 3.0]), torch.ones(1)) == 5
    assert net.module.calls == 1


def test_methods_keywords_and_hooks():
    class Model(nn.Linear):
        def twice(self, x, *, shift):
            return self(self(x)) + shift

    net, twin = pair(Model(2, 2))
    vector, x = elsewhere(net), torch.ones(2)
    net.register_forward_hook(lambda module, args, output: -output)
    assert_identical(fp.call(net, vector, x, {"shift": 1}, method="twice"), load(twin, vector).twice(x, shift=1))
    assert_identical(fp.call(net, vector, (), {"input": x}), -twin(x))


def test_call_is_pure_and_updates_only_the_buffers_given():
    net, twin = pair(normed())
    vector, x, buffers = elsewhere(net), randn(6, 3), own_buffers(net)
    before = copy.deepcopy(twin)
    mean = buffers["1.running_mean"]
    load(twin, vector)
    fp.call(net, vector, x)
    for _ in range(2):
        assert_identical(fp.call(net, vector, x, buffers=buffers), twin(x))
    assert_identical(buffers, dict(twin.named_buffers()))
    assert buffers["1.running_mean"] is mean
    assert_same_state(net, before)
    assert_identical(fp.call(net.eval(), vector, x, buffers=buffers), twin.eval()(x))


def test_buffers_that_are_rebound_tied_or_empty():
    class Counter(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.a = self.b = nn.Buffer(torch.zeros(()))
            self.total = nn.Buffer(torch.zeros(()))
            self.register_buffer("last", None)

        def forward(self):
            self.a.add_(1)
            self.total = self.last = self.total + self.b
            return self.total

    net = fp.flatten(Counter())
    buffers = own_buffers(net)
    assert [fp.call(net, elsewhere(net), buffers=buffers).item() for _ in range(3)] == [1, 3, 6]
    assert (net.module.b, net.module.total, net.module.last) == (0, 0, None)


def test_threads_each_get_their_own_weights():
    model = mlp()
    model[1].register_forward_hook(lambda *_: time.sleep(0.001))
    net, twin = pair(model)
    x, vectors = randn(2, 3), [elsewhere(net) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda v: net(x) if v is None else fp.call(net, v, x), [*vectors, None, *vectors]))
    own = twin(x)
    expected = [load(twin, vector)(x) for vector in vectors]
    assert_identical(outputs, [*expected, own, *expected])


def test_a_checkpoint_taken_during_another_threads_call_has_the_models_weights():
    model, inside = mlp(), threading.Event()
    net, twin = pair(model)
    model[1].register_forward_hook(lambda *_: inside.set() or time.sleep(0.05))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fp.call, net, elsewhere(net), randn(3))
        assert inside.wait(10)
        assert_same_state(net, twin)


def test_a_call_nested_in_a_call():
    net, twin = pair(mlp())
    x, inner, outer, seen = randn(3), elsewhere(net), elsewhere(net), []

    def hook(*_):
        handle.remove()
        seen.extend([fp.call(net, inner, x), net(x)])

    handle = net.module[1].register_forward_hook(hook)
    seen.append(fp.call(net, outer, x))
    own = twin(x)
    assert_identical(seen, [load(twin, inner)(x), own, load(twin, outer)(x)])


def legacy_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(3, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 3),
        lambda: nn.utils.parametrizations.weight_norm(nn.GRU(3, 3), "weight_hh_l0"),
        legacy_weight_norm,
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: prune.random_unstructured(nn.Linear(3, 3), "weight", 0.3),
    ],
)
def test_layer_caches_follow_the_call_and_let_go_of_it(make):
    net = fp.flatten(make()).double().eval()
    x, vector = randn(2, 3), elsewhere(net)
    net(x)
    output = fp.call(net, vector, x)[0]
    twin = load(copy.deepcopy(net).unflatten(), vector)
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(twin(x)[0])))
    reference = weakref.ref(vector)
    del vector, output
    assert reference() is None


def test_a_forward_that_writes_into_the_vector_is_reported():
    class Renorming(nn.Embedding):
        def forward(self, tokens):
            return F.embedding(tokens, self.weight, max_norm=0.1)

    net = fp.flatten(Renorming(3, 2))
    with pytest.raises(RuntimeError, match="wrote into"):
        fp.call(net, torch.ones(6), torch.tensor([0]))


def test_autocast():
    net, twin = pair(mlp(dtype=torch.float32))
    vector, x = elsewhere(net), torch.randn(4, 3)
    load(twin, vector)
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = fp.call(net, vector, x), twin(x)
    assert_identical(output, expected)
    assert_identical(gradient(probe(output), vector), plain_gradient(twin, probe(expected)))


def test_inference_mode():
    net, twin = pair(normed())
    with torch.inference_mode():
        vector, x = net.flat_param + 1, randn(4, 3)
        assert_identical(fp.call(net, vector, x), load(twin, vector)(x))


def test_a_dropped_model_is_freed_without_the_collector():
    gc.disable()
    try:
        net = fp.flatten(normed())
        net(randn(4, 3)).sum().backward()
        net.load_state_dict(net.state_dict())
        reference = weakref.ref(net.flat_param)
        del net
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vector": randn(41)}, r"\(42,\), got \(41,\)"),
        ({"vector": randn(2, 42)}, "vmap"),
        ({"vector": torch.zeros(42)}, "float32 but the model is torch.float64"),
        ({"vector": randn(42).to("meta")}, "on meta but the model is on cpu"),
        ({"vector": {}}, "layout.pack"),
        ({"model": mlp()}, "fp.flatten"),
        ({"kwargs": randn(2)}, "one tuple"),
        ({"buffers": {"module.1.running_mean": randn(5)}}, "Did you mean '1.running_mean'"),
        ({"buffers": {"1.running_mean": None}}, "got None"),
        ({"buffers": [randn(5)]}, "must be a dict"),
        ({"method": "forwrd"}, "Did you mean 'forward'"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.call(**{"model": fp.flatten(normed()), "vector": randn(42), "args": randn(4, 3)} | arguments)


def test_a_hook_that_calls_the_model_gets_its_own_weights():
    net, twin = pair(mlp())
    x, vector, seen = randn(3), elsewhere(net), []

    def hook(*_):
        handle.remove()
        seen.append(net(x))

    handle = net.register_forward_pre_hook(hook)
    seen.append(fp.call(net, vector, x))
    assert_identical(seen, [twin(x), load(twin, vector)(x)])


def test_a_subclass_with_a_forward_of_its_own():
    class Doubled(fp.FlatModule):
        def forward(self, x):
            return super().forward(x) + super().forward(x)

    net, x = Doubled(mlp()), randn(3)
    vector = elsewhere(net)
    assert_identical(fp.call(net, vector, x), 2 * load(mlp(), vector)(x))
