import copy
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    Tied,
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
from tests.parallel.devices import data_parallel, stand_in
from tests.zoo import Checkpointed, First, legacy

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=no_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        stand_in(monkeypatch)
    return request.param


def wrap(module, device, count=3):
    if device == "cpu":
        return data_parallel(module, count)
    return nn.DataParallel(module.cuda(), [i % torch.cuda.device_count() for i in range(count)])


MODELS = {
    "tied": (Tied, lambda n: torch.randint(7, (n, 2))),
    "checkpoint": (Checkpointed, lambda n: randn(n, 3)),
    "lstm": (lambda: First(nn.LSTM(3, 2, batch_first=True)).double(), lambda n: randn(n, 2, 3)),
    "attention": (
        lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True).double(),
        lambda n: randn(n, 3, 4),
    ),
    "weight norm": (lambda: legacy(nn.utils.weight_norm), lambda n: randn(n, 3)),
}


def derivatives(net, model, x):
    """The output, gradient and meta-gradient through ``model``."""
    torch.manual_seed(1)
    leaves, vector = [p for p in net.parameters() if p.requires_grad], elsewhere(net)

    def loss(w, x):
        return probe(fp.call(model, w, x).sin())

    meta = loss(fp.unroll(loss, vector, [x, x], fp.sgd(0.05)).vector, x)
    with torch.no_grad():
        outputs = model(x), fp.call(model, vector, x)
    return (
        outputs,
        torch.autograd.grad(probe(model(x)), leaves),
        gradient(loss(vector, x), vector),
        gradient(meta, vector),
    )


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("batch", [7, 2])
@pytest.mark.parametrize("name", MODELS)
def test_equals_one_device(name, batch, device):
    make, feed = MODELS[name]
    net, x = fp.flatten(make()).to(device), feed(batch).to(device)
    assert_close(derivatives(net, wrap(net, device), x), derivatives(net, net, x))


@pytest.mark.parametrize("kind", [fp.flatten, fp.compat.ReparamModule])
@pytest.mark.parametrize(
    "change",
    [
        lambda net: None,
        lambda net: net.split(fp.select("0.weight")[1:3], fp.select("2.weight")[:, ::2]),
        fp.feedback_alignment,
        lambda net: fp.direct_feedback(net, "1"),
        lambda net: fp.substitute(net, "2", forward=torch.sign),
    ],
    ids=["plain", "split", "feedback", "direct", "forward"],
)
def test_equals_one_device_after(change, kind, device):
    net, x = kind(mlp()).to(device), randn(5, 3).to(device)
    change(net)
    assert_close(derivatives(net, wrap(net, device), x), derivatives(net, net, x))


def test_keywords_methods_and_a_parent_module(device):
    net, twin = pair(Tied().to(device))
    vector, tokens, scale = elsewhere(net), torch.randint(7, (2, 2), device=device), randn(2, 1, 1).to(device)
    parallel = wrap(net, device)
    assert_close(wrap(nn.Sequential(net), device)(tokens), twin(tokens))
    assert_close(fp.call(parallel, vector, tokens, {"scale": scale}), load(twin, vector)(tokens, scale))
    assert_close(fp.call(parallel, vector, tokens, method="embed.forward"), twin.embed(tokens))


def test_batch_norm_behaves_as_in_the_plain_model(device):
    if device == "cuda" and torch.cuda.device_count() < 3:
        pytest.skip("replicas of the plain model that share a GPU share their buffers too, and each updates them")
    net, twin = pair(normed().to(device))
    parallel, plain, x = wrap(net, device), wrap(twin, device), randn(9, 3).to(device)
    assert_close(gradient(probe(parallel(x)), net.flat_param), plain_gradient(twin, probe(plain(x))))
    assert_same_state(net, twin)
    before, vector = copy.deepcopy(twin), elsewhere(net)
    buffers = {name: buffer.clone() for name, buffer in twin.named_buffers()}
    load(twin, vector)
    fp.call(parallel, vector, x)
    assert_close(fp.call(parallel, vector, x, buffers=buffers), plain(x))
    assert_close(buffers, dict(twin.named_buffers()))
    assert_same_state(net, before)


def test_one_row_per_device(device):
    net = fp.compat.ReparamModule(mlp()).to(device)
    vector, x, parallel = elsewhere(net), randn(6, 3).to(device), wrap(net, device)
    found, expected = parallel(x, flat_param=vector.expand(3, -1)), net(x, flat_param=vector)
    assert_close((found, gradient(probe(found), vector)), (expected, gradient(probe(expected), vector)))
    with pytest.raises(ValueError, match=r"fp\.call"):
        parallel(x[:2], flat_param=vector.expand(3, -1))


def test_recompute_is_refused(device):
    net = fp.flatten(mlp()).to(device)
    parallel, x = wrap(net, device), randn(4, 3).to(device)
    with pytest.raises(RuntimeError, match="mode='full'"):
        fp.unroll(lambda w, x: fp.call(parallel, w, x).sum(), net.flat_param, [x], fp.sgd(), mode="recompute")


@pytest.mark.parametrize("share_a_module", [False, True])
def test_replicas_run_side_by_side_each_with_its_own_weights(monkeypatch, share_a_module):
    stand_in(monkeypatch, scale=lambda device: device + 1)
    barrier = threading.Barrier(3, timeout=20)

    class Meeting(nn.Linear):
        def forward(self, x):
            barrier.wait()  # times out unless all three are in here at once
            output = super().forward(x)
            barrier.wait()
            return output

    net = fp.flatten(Meeting(1, 1, bias=False))
    parallel = data_parallel(net, 3)
    if share_a_module:  # ReparamModule's fault, to show that this test sees it

        def replicate(module, devices):
            replicas = nn.DataParallel.replicate(parallel, module, devices)
            for replica in replicas:
                replica._modules["module"] = replicas[0]._modules["module"]
            return replicas

        parallel.replicate = replicate
    found = fp.call(parallel, torch.tensor([2.0]), torch.ones(3, 1)).flatten().tolist()
    assert (found == [2, 4, 6]) != share_a_module
    assert_identical(net.flat_param, net.module.weight[0])
