"""``flatten(only=)``: the other parameters stay ordinary ones."""

import copy

import pytest
import torch
from torch import func
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import Tied, assert_same_state, elsewhere, mlp, probe, randn, through_torch_save, train
from tests.parallel.devices import data_parallel, stand_in
from tests.zoo import Checkpointed


def test_it_trains_saves_and_comes_back_as_the_plain_model():
    model, tokens = Tied(), torch.tensor([1, 2, 4])
    twin = copy.deepcopy(model)
    net = fp.flatten(model, only=["head.weight", fp.select("mix.bias")])
    assert list(net.layout.shapes) == ["embed.weight", "mix.bias"]
    assert list(dict(net.named_parameters())) == ["flat_param", "module.mix.weight", "module.head.bias"]
    for copier in (lambda net: net, copy.deepcopy, through_torch_save, lambda net: net.float().double()):
        net, twin = copier(net), copier(twin)
        assert_close(train(net, tokens), train(twin, tokens))
    assert_same_state(model := net.unflatten(), twin)
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("how", ["full", "recompute", "vmap", "data parallel"])
@pytest.mark.parametrize("build", [lambda: mlp(3, 5, 4, 2), Checkpointed])
def test_meta_gradients_reach_every_parameter(how, build, monkeypatch):
    stand_in(monkeypatch)
    model, tasks = build(), randn(2, 4, 3)
    twin, name = copy.deepcopy(model), list(dict(model.named_parameters()))[2]
    net = fp.flatten(model, only=name)
    runner, start = data_parallel(net, 2) if how == "data parallel" else net, elsewhere(net)

    def loss(w, x):
        return probe(fp.call(runner, w, x).sin())

    def ours(x):
        mode = how if how == "recompute" else "full"
        return loss(fp.unroll(loss, start, [x, -x], fp.sgd(0.1), mode=mode).vector, 2 * x)

    def by_hand(x):
        def loss(w, x):
            return probe(func.functional_call(twin, {name: w.view(net.layout.shapes[name])}, x).sin())

        w = start
        for batch in (x, -x):
            w = w - 0.1 * func.grad(loss)(w, batch)
        return loss(w, 2 * x)

    found = torch.vmap(ours)(tasks).sum() if how == "vmap" else sum(map(ours, tasks))
    found = torch.autograd.grad(found, [start, *list(net.parameters())[1:]])
    monkeypatch.setattr("tests.zoo.checkpoint", lambda function, *args, **options: function(*args))
    others = [p for key, p in twin.named_parameters() if key != name]
    expected = torch.autograd.grad(sum(map(by_hand, tasks)), [start, *others])
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ([], "only is empty"),
        ("0.wieght", "Did you mean"),
        ("2.bias", "only frozen parameters"),
        (fp.select("0.weight")[:2], "only takes whole tensors.*fp.split"),
    ],
)
def test_bad_input_changes_nothing(only, message):
    model = mlp()
    model[2].bias.requires_grad_(False)
    with pytest.raises(ValueError, match=message):
        fp.flatten(model, only=only)
    assert fp.flatten(model).layout.numel == 30
