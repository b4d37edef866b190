import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    assert_derivative,
    assert_identical,
    difference,
    elsewhere,
    gradient,
    load,
    plain_gradient,
    probe,
    randn,
)
from tests.zoo import ZOO, hugging_face


class Case:
    def __init__(self, name):
        models = []
        for _ in range(2):  # built twice, because some of these cannot be copied
            torch.manual_seed(0)
            model, self.args, self.kwargs = ZOO[name]()
            models.append(model.double())
        self.net, self.twin = fp.flatten(models[0]), models[1]
        self.vector = elsewhere(self.net)

    def loss(self, vector, batch=None):
        with torch.random.fork_rng():
            torch.manual_seed(2)
            return probe(fp.call(self.net, vector, self.args, self.kwargs).sin())

    def plain_gradient(self, vector):
        with torch.random.fork_rng():
            torch.manual_seed(2)
            return plain_gradient(self.twin, probe(load(self.twin, vector)(*self.args, **self.kwargs).sin()))


@pytest.fixture(params=ZOO)
def case(request):
    return Case(request.param)


def test_first_order_with_two_vectors_before_one_backward(case):
    other = elsewhere(case.net)
    (case.loss(case.vector) + case.loss(other)).backward()
    assert_close(case.vector.grad, case.plain_gradient(case.vector))
    assert_close(other.grad, case.plain_gradient(other))


def test_second_order(case):
    direction = torch.randn_like(case.vector)
    with fp.higher_order():
        loss = case.loss(case.vector)
    grad = gradient(loss, case.vector, create_graph=True)
    assert_close(grad, case.plain_gradient(case.vector))
    expected = difference(case.plain_gradient, case.vector, direction, step=1e-7)
    assert_close(gradient(grad @ direction, case.vector), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", ["full", "recompute"])
@pytest.mark.parametrize("name", ["ResNet", "LSTM", "Transformer", "gpt2", "gpt2, checkpointing", "vit, checkpointing"])
def test_maml_needs_no_flag(name, mode):
    case = Case(name)
    assert_derivative(
        lambda v: case.loss(fp.unroll(case.loss, v, [0, 1], fp.sgd(0.002), mode=mode).vector), case.vector
    )


def test_weight_norm_is_exact_without_the_context():
    case = Case("weight_norm")
    assert_identical(case.net(*case.args), case.twin(*case.args))
    assert_derivative(lambda v: probe(gradient(case.loss(v.requires_grad_()), v, create_graph=True)), case.vector)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_in_training_mode_follows_torch(wrap):
    twin, net = wrap(nn.Linear(3, 4).double()), fp.flatten(wrap(nn.Linear(3, 4).double()))
    net.load_state_dict(twin.state_dict())
    vector, x = elsewhere(net), randn(2, 3)
    expected = plain_gradient(twin, probe(load(twin, vector)(x)))
    for _ in range(2):
        assert_close(gradient(probe(fp.call(net, vector, x)), vector), expected)


def test_a_layer_without_a_second_derivative_is_loud():
    net = fp.flatten(nn.EmbeddingBag(4, 2))
    adapted = fp.unroll(lambda v, x: fp.call(net, v, x).sin().sum(), net.flat_param, [torch.tensor([[0, 1]])], fp.sgd())
    with pytest.raises(RuntimeError, match="not implemented"):
        adapted.vector.sum().backward()


def test_generate():
    twin, model = (hugging_face("gpt2", False)[0].inner.eval() for _ in range(2))
    net = fp.flatten(model)
    prompt, options = torch.tensor([[1, 2]]), {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}
    vector, own = net.layout.pack(twin.state_dict()), net.module.generate(prompt, **options)
    assert_identical(fp.call(net, vector, prompt, options, method="generate"), twin.generate(prompt, **options))
    assert_identical(own, load(twin, net.flat_param).generate(prompt, **options))
