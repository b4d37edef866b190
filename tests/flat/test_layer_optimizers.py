"""An optimizer, or any other code, that goes through a flat model's layers does what it does on the plain model."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from flatparam.compat import ReparamModule
from tests.helpers import Heads, assert_same_state, mlp, pair, probe, through_torch_save, train

X = torch.linspace(-2, 2, 12, dtype=torch.float64).view(4, 3).sin()


def missing_gradients(model):
    return [name for name, parameter in model.named_parameters() if parameter.grad is None]


def bias_of(model):
    is_flat = isinstance(model, fp.FlatModule)
    return model.layout.unpack(model.flat_param)["body.bias"] if is_flat else model.body.bias


ACTIONS = {
    "head 0": lambda run, layers, optimizer: probe(run(X, 0)).backward(),
    "head 1": lambda run, layers, optimizer: probe(run(X, 1)).backward(),
    "both": lambda run, layers, optimizer: probe(run(X, 0) * run(X, 1)).backward(),
    "a gradient of zero": lambda run, layers, optimizer: (0 * run(X, 1)).sum().backward(),
    "forward alone": lambda run, layers, optimizer: run(X, 1),
    "autograd.grad": lambda run, *_: torch.autograd.grad(probe(run(X, 1)), [*run.parameters()], allow_unused=True),
    "backward with inputs": lambda run, *_: (0 * run(X, 0)).sum().backward(inputs=list(run.parameters())),
    "a penalty": lambda run, layers, optimizer: bias_of(run).square().sum().backward(),
    "step": lambda run, layers, optimizer: optimizer.step(),
    "zero_grad": lambda run, layers, optimizer: optimizer.zero_grad(),
    "zero_grad to zeros": lambda run, layers, optimizer: optimizer.zero_grad(set_to_none=False),
    "the model's zero_grad": lambda run, layers, optimizer: run.zero_grad(),
    "drop one": lambda run, layers, optimizer: setattr(layers.body.bias, "grad", None),
    "set one": lambda run, layers, optimizer: setattr(layers.heads[1].bias, "grad", torch.zeros(2).double()),
}


@given(st.lists(st.sampled_from(list(ACTIONS)), min_size=4, max_size=14))
def test_any_program_leaves_the_same_gradients_and_weights(actions):
    net, twin = pair(Heads())
    models = [(run, each, torch.optim.AdamW(each.parameters(), 0.1)) for run, each in ((net, net.module), (twin, twin))]
    for action in [*actions, "step"]:
        for model in models:
            ACTIONS[action](*model)
        assert missing_gradients(net.module) == missing_gradients(twin)
    assert_same_state(net, twin)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("way", ["compiled", "vmap", "call"])
def test_unused_heads_are_left_alone_however_the_model_runs(way):
    torch.compiler.reset()
    model = Heads()
    nn.init.zeros_(model.heads[0].weight)  # so that the body is used, with a gradient of zero
    net, twin = pair(model)
    run = {
        "compiled": torch.compile(net, backend="aot_eager", fullgraph=True),
        "vmap": torch.vmap(net, (0, None)),
        "call": lambda x, head: fp.call(net, 1 * net.flat_param, (x, head)),
    }[way]
    for forward, layers in ((run, model), (twin, twin)):
        optimizer = torch.optim.AdamW(layers.parameters(), 0.1)
        for head in (0, 0, 1, 0):
            loss = probe(forward(X, head))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert_same_state(net, twin)


def test_a_penalty_on_the_vector_and_a_meta_gradient_reach_the_weights_that_they_use():
    net = fp.flatten(Heads())
    adapted = fp.unroll(lambda w, x: probe(fp.call(net, w, (x, 0))), net.flat_param, [X], fp.sgd(0.1)).vector
    probe(fp.call(net, adapted, (X, 0))).backward()
    assert missing_gradients(net.module) == ["heads.1.weight", "heads.1.bias"]
    net.flat_param.square().sum().backward()
    assert_close(net.module.heads[1].bias.grad, 2 * net.module.heads[1].bias.detach())


@pytest.mark.parametrize("is_decayed", [lambda name, p: p.ndim > 1, lambda name, p: "bias" not in name])
def test_groups_that_were_meant_for_the_layers_are_refused(is_decayed):
    def optimizer_for(model):
        groups = [[p for name, p in model.named_parameters() if is_decayed(name, p) == kind] for kind in (True, False)]
        return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}])

    net, twin = pair(mlp())
    for use in (lambda optimizer: train(net, X, optimizer), lambda optimizer: fp.from_optimizer(net, optimizer)):
        with pytest.raises(ValueError, match=r"empty group.*net\.module\.named_parameters"):
            use(optimizer_for(net))
    assert_close(train(net, X, optimizer_for(net.module)), train(twin, X, optimizer_for(twin)))


class Subclassed(ReparamModule):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("wrap", [lambda: fp.flatten(mlp()), lambda: nn.Sequential(fp.flatten(mlp())), Subclassed])
def test_apply_meets_each_weight_once(wrap):
    def initialise(layer):
        met.append(layer)
        for parameter in layer.parameters(recurse=False):
            nn.init.constant_(parameter, parameter.ndim)

    met, model = [], wrap()
    assert model.apply(initialise) is model
    assert [tensor.unique().tolist() for tensor in model.state_dict().values()] == [[2], [1], [2], [1]]
    assert (model in met) == (type(model) is not fp.FlatModule)


PARENTS = {
    "slice": lambda model: model[:2],
    "list": lambda model: nn.ModuleList([model[2], nn.Linear(2, 2)]),
    "nested": lambda model: nn.ModuleDict({"part": nn.Sequential(model[0]), "whole": model}),
}


@pytest.mark.parametrize("name", PARENTS)
def test_a_new_parent_lists_the_layers_weights(name):
    net, twin = pair(mlp())
    parent, expected = PARENTS[name](net.module), list(dict(PARENTS[name](twin).named_parameters()))
    for each in (parent, copy.deepcopy(parent), through_torch_save(parent)):
        assert list(dict(each.named_parameters())) == expected
    assert b"flatparam" not in pickle.dumps(copy.deepcopy(parent))
    with pytest.raises(RuntimeError, match="cannot be frozen"):
        parent.requires_grad_(False)
    net.unflatten()
    assert list(dict(parent.named_parameters())) == expected


@pytest.mark.parametrize("order", [1, -1])
def test_a_parent_of_the_flat_model_and_its_layer_lists_the_vector_alone(order):
    net = fp.flatten(mlp())
    parent = nn.ModuleDict([("net", net), ("first", net.module[0])][::order])
    for each in (parent, copy.deepcopy(parent)):
        assert list(dict(each.named_parameters())) == ["net.flat_param"]
    assert parent.float().net.flat_param.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("use", [lambda y: 0, torch.Tensor.detach, torch.Tensor.argmax])
def test_a_compiled_layer_that_runs_but_gets_no_gradient(use):
    class WithTeacher(Heads):
        def forward(self, x):
            return {"logits": super().forward(x, 0) + use(super().forward(x, 1))}

    torch.compiler.reset()
    net = fp.flatten(WithTeacher())
    (0 * torch.compile(net, backend="aot_eager", fullgraph=True)(X)["logits"]).sum().backward()
    assert missing_gradients(net.module) == ["heads.1.weight", "heads.1.bias"]
