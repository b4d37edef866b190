"""Everyday code that touches a layer's parameters, run on a flat model and on its plain twin."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    Tied,
    assert_identical,
    assert_same_state,
    elsewhere,
    gradient,
    join,
    load,
    mlp,
    normed,
    pair,
    plain_gradient,
    probe,
    randn,
    through_torch_save,
    train,
)

X = torch.linspace(-2, 2, 12, dtype=torch.float64).view(4, 3).sin()


def assign_data(model):
    model[0].weight.data = randn(5, 3)


def assign_every_weight(model):
    vector_to_parameters(2 * parameters_to_vector(model.parameters()).detach(), model.parameters())


def assign_a_strided_tensor(model):
    model[0].weight.data = randn(3, 5).T


def assign_then_edit(model):
    model[3].bias.data = values = randn(2)
    values.mul_(3)
    model[3].bias.data.add_(1)


def swap_in_and_out(model):
    backup = {}
    for p in model.parameters():
        backup[p], p.data = p.data, torch.randn_like(p)
    model.state_dict(), list(model.parameters())
    for p, old in backup.items():
        p.data = old + 1


def exchange(model):
    model[1].weight.data, model[1].bias.data = model[1].bias.data, model[1].weight.data


def reset(model):
    model.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())


def initialise(model):
    for name in [name for name, _ in model.named_parameters() if "_slice" not in name]:
        p = model.get_parameter(name)
        nn.init.orthogonal_(p) if p.dim() > 1 else nn.init.normal_(p, len(name))


@torch.no_grad()
def edit_in_place(model):
    model[0].weight[1:3] *= 2
    model[0].weight -= 1
    model[0].bias.set_(randn(5))
    torch._foreach_lerp_(list(model[3].parameters()), [randn(2, 5), randn(2)], 0.5)


def load_one_layer(model):
    model[0].load_state_dict(nn.Linear(3, 5).double().state_dict(), assign=True)


EDITS = [
    assign_data,
    assign_every_weight,
    assign_a_strided_tensor,
    assign_then_edit,
    swap_in_and_out,
    exchange,
    reset,
    initialise,
    edit_in_place,
    load_one_layer,
]
RUNS = {
    "eager": lambda net: net,
    "vmap": lambda net: lambda x: torch.vmap(net)(x[None])[0],
    "compiled": lambda net: torch.compile(net, backend="eager"),
}


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_the_vector(edit, split):
    net, twin = pair(normed())
    model = net.module
    if split:
        net.split(fp.select("0.weight")[[2, 0]], fp.select("0.weight")[[4, 1, 3]], "0.bias", "1", "3")
    for target in (model, twin):
        torch.manual_seed(1)
        edit(target)
    assert_same_state(model, twin)
    assert_close(train(net, X), train(twin, X))
    assert_close(net.flat_param, join(twin.parameters()))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("run", RUNS)
def test_an_edit_is_seen_however_the_model_runs(run, split):
    torch.compiler.reset()
    net, twin = pair(mlp())
    model, forward = net.module, RUNS[run](net)
    if split:
        net.split(fp.select("0.weight")[[2, 0]])
    forward(X)
    with torch.no_grad():
        net.flat_param.mul_(2)
    assert_close(forward(X), load(twin, 2 * join(twin.parameters()))(X))
    model[2].bias.data, twin[2].bias.data = X[0, :2].clone(), X[0, :2].clone()
    assert_close(forward(X), twin(X))


def test_values_that_were_put_aside_outlast_a_call():
    net, twin = pair(mlp())
    layer = net.module[0]
    backup, layer.weight.data = layer.weight.data, randn(5, 3)
    net(X)
    layer.weight.data = backup
    assert_identical(net(X), twin(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m[0].weight, "data", randn(6, 3)), r"shape \(5, 3\)"),
        (lambda m: setattr(m[0].weight, "data", randn(5, 3).to("meta")), "on cpu"),
        (lambda m: m[0].requires_grad_(False), "cannot be frozen"),
        (lambda m: m.requires_grad_(False), "cannot be frozen"),
        (lambda m: m[0].bias.register_hook(print), "would never run"),
        (lambda m: m[0].bias.register_post_accumulate_grad_hook(print), "would never run"),
        (lambda m: m[0].to("meta"), "meta device"),
        (lambda m: m.load_state_dict(normed(torch.float32).state_dict(), assign=True), "assign=True"),
        (lambda m: torch.autograd.grad(m[0](X).sum(), m[0].weight), "outside net.flat_param"),
    ],
)
def test_what_cannot_reach_the_vector_is_refused(change, message):
    net, twin = pair(normed())
    with pytest.raises((RuntimeError, ValueError), match=message):
        change(net.module)
    assert_close(train(net, X), train(twin, X))


@pytest.mark.parametrize("use", [lambda net: net(X), lambda net: net.state_dict(), copy.deepcopy, nn.Module.float])
def test_a_replaced_parameter_is_put_back(use):
    net, twin = pair(mlp())
    net.module[0].weight = nn.Parameter(randn(5, 3))
    with pytest.raises(RuntimeError, match="is back now"):
        use(net)
    assert_close(train(net, X), train(twin, X))


def test_surgery_and_then_unflatten():
    net, twin = pair(mlp())
    net.module[2] = twin[2] = nn.Linear(5, 7).double()
    with pytest.raises(RuntimeError, match="replaced after flatten"):
        net.state_dict()
    assert_same_state(fp.flatten(net.unflatten()), twin)


def test_a_layer_added_later_trains_beside_the_vector():
    net, twin = pair(mlp())
    twin.append(copy.deepcopy(net.module.append(nn.Linear(2, 2).double())[3]))
    assert_close(train(net, X), train(twin, X))


def test_who_sees_which_parameters():
    net, twin = pair(Tied())
    assert list(dict(net.module.named_parameters())) == list(dict(twin.named_parameters()))
    assert list(dict(net.module.head.named_parameters(recurse=False))) == ["weight", "bias"]
    assert list(dict(nn.Sequential(net).named_parameters())) == ["0.flat_param"]
    assert repr(net.module.mix.bias) == repr(twin.mix.bias)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("split", [False, True])
def test_an_optimizer_on_the_layers_parameters(options, set_to_none, split):
    def groups(model):
        return [{"params": model[0].parameters(), "lr": 0.1}, {"params": [model[3].weight], "weight_decay": 0.5}]

    model = normed()
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(groups(m), **options) for m in (model, twin)]
    net = fp.flatten(model)
    if split:
        net.split("*")
    for run, layers, optimizer in zip((net, twin), (model, twin), optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad(set_to_none)
            probe(run(X).sin()).backward()
            clip_grad_norm_(layers.parameters(), 0.5)
            layers[0].bias.grad.data = layers[0].bias.grad.data + 1
            layers[0].weight.grad /= 2
            optimizer.step()
    assert_same_state(model, twin)


def test_an_optimizer_steps_no_weight_twice_and_none_in_vain():
    net, twin = pair(mlp())
    optimizer = torch.optim.SGD([*net.parameters(), *net.module.parameters()], 0.1)
    with pytest.raises(ValueError, match="twice"):
        train(net, X, optimizer)
    assert_same_state(net, twin)
    net.split(fp.select("0.weight")[0])
    fp.split(twin, fp.select("0.weight")[0])
    assert_close(train(net, X, torch.optim.SGD(net.module.parameters(), 0.1)), train(twin, X))


def test_gradients_that_were_put_aside_outlast_zero_grad():
    net, twin = pair(mlp())
    probe(net(X)).backward()
    kept = [p.grad.detach() for p in net.module.parameters()]
    net.module.zero_grad()
    assert not net.flat_param.grad.any()
    assert_close(join(kept), plain_gradient(twin, probe(twin(X))))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_of_the_wrapped_module_is_an_ordinary_one(duplicate):
    net, twin = pair(normed())
    before, other = copy.deepcopy(twin), duplicate(net.module)
    assert_close(train(other, X), train(twin, X))
    assert b"flatparam" not in pickle.dumps(other)
    assert_same_state(net, before)


def test_pickling_may_begin_at_a_layer_that_refers_to_the_model():
    net, twin = pair(mlp())
    vars(net.module[0])["owner"] = net
    assert_close(train(vars(copy.deepcopy(net.module)[0])["owner"], X), train(twin, X))


@pytest.mark.parametrize("split", [False, True])
def test_files_are_as_large_as_their_content(split):
    def size(content):
        torch.save(content, file := io.BytesIO())
        return file.tell()

    net = fp.flatten(mlp(200, 200, 200))
    address = net.flat_param.data_ptr()
    if split:
        net.split("0.bias")
    assert size(net.state_dict()["0.bias"]) + size(net.module[0].bias) < 10_000
    assert size(net) < 1.1 * net.flat_param.nbytes
    assert net.state_dict()["0.weight"].data_ptr() == address


def test_a_weight_that_outlives_its_model_is_an_ordinary_parameter():
    net, twin = pair(mlp())
    bias = net.module[0].bias
    del net
    gc.collect()
    bias.square().sum().backward()
    assert_identical(bias.grad, 2 * twin[0].bias)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.2, 0.2)
        self.bias.data.mul_(0.9)
        return super().forward(x)


class Binarising(nn.Linear):
    def forward(self, x):
        if not hasattr(self.weight, "real_valued"):
            self.weight.real_valued = self.weight.data.clone()
        self.weight.real_valued -= 0.2
        self.weight.data = self.weight.real_valued.sign()
        return super().forward(x)


class Narrow(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.first, self.second = nn.Linear(*sizes, dtype=torch.float64), Clamping(2, 2)

    def forward(self, x):
        return self.second(self.first(x).float())


@pytest.mark.parametrize(
    "make", [lambda: Clamping(3, 2).double(), lambda: Binarising(3, 2).double(), lambda: Narrow(3, 2)]
)
def test_a_forward_pass_that_edits_its_weights(make):
    net, twin = pair(make())
    assert_close(train(net, X), train(twin, X))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda layer: layer.weight.clamp_(-0.1, 0.1), "wrote into"),
        (lambda layer: setattr(layer, "bias", nn.Parameter(randn(5))), "replaced '0.bias'"),
    ],
)
def test_an_edit_in_forward_that_cannot_be_kept(edit, message):
    net = fp.flatten(mlp())
    handle = net.module[0].register_forward_pre_hook(torch.no_grad()(lambda layer, _: (edit(layer), None)[1]))
    with pytest.raises(RuntimeError, match=message):
        net(X)
    handle.remove()
    assert_identical(net(X), load(mlp(), net.layout.pack(net.state_dict()))(X))


@pytest.mark.parametrize("run", [lambda net: net, lambda net: torch.compile(net, fullgraph=True, backend="eager")])
def test_attributes_of_a_parameter_reach_the_forward_pass(run):
    class Scaled(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias * getattr(self.bias, "scale", 1))

    torch.compiler.reset()
    net, twin = pair(Scaled(3, 2).double())
    net.module.bias.scale = twin.bias.scale = 7
    assert_close(run(net)(X), twin(X))
    assert_close(fp.call(copy.deepcopy(net), net.flat_param, X), twin(X))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a * b


@pytest.mark.parametrize("multiply", [torch.mul, Product.apply])
@pytest.mark.parametrize(
    "differentiate",
    [
        lambda net: net(X).sum().backward(),
        lambda net: gradient(net(X).sum(), net.flat_param),
        lambda net: fp.call(net, elsewhere(net), X),
        lambda net: fp.unroll(lambda w, x: fp.call(net, w, x).sum(), net.flat_param, [X], fp.sgd()),
    ],
)
def test_a_saved_reference_is_loud_on_every_path(differentiate, multiply):
    model = mlp()
    bias = model[2].bias
    model.register_forward_hook(lambda module, args, output: multiply(output, bias))
    with pytest.raises(RuntimeError, match=r"'2\.bias'.*outside net\.flat_param"):
        differentiate(fp.flatten(model))


def test_a_saved_reference_under_torch_func():
    model = mlp()
    bias = model[2].bias
    model.register_forward_hook(lambda module, args, output: output * bias)
    net, twin = fp.flatten(model), load(mlp(), join(model.parameters()).detach())
    for transform in (func.grad, func.jacfwd):
        with pytest.raises(RuntimeError, match=r"'2\.bias'"):
            transform(lambda w: fp.call(net, w, X).sum())(net.flat_param)
    assert_close(func.grad(lambda x: net(x).sum())(X), func.grad(lambda x: (twin(x) * twin[2].bias).sum())(X))


def test_a_saved_reference_may_tell_its_dtype_and_shape():
    net, twin = pair(mlp())
    bias, vector = net.module[2].bias, elsewhere(net)
    net.module.register_forward_hook(lambda m, args, output: output.to(bias) + bias.new_zeros(bias.shape))
    assert_identical(fp.call(net, vector, X), load(twin, vector)(X))


@pytest.mark.parametrize("selector", [None, "2", fp.select("2.weight")[:, ::2]])
@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.load_state_dict(mlp().state_dict()),
        lambda net: nn.init.zeros_(net.module[2].weight),
        lambda net: (setattr(net.module[2].weight, "data", randn(2, 5)), net(X)),
    ],
)
def test_a_change_between_forward_and_backward_is_loud(change, selector):
    net = fp.flatten(mlp())
    if selector is not None:
        net.split(selector, "0")
    loss = probe(net(X))
    change(net)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_the_wrapped_module_compiles_for_inference():
    torch.compiler.reset()
    net, twin = pair(mlp())
    with torch.no_grad():
        assert_close(torch.compile(net.module, backend="aot_eager")(X), twin(X))


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="the vector has to move there")
def test_an_assignment_leaves_the_aliases_of_other_weights_alone():
    net, twin = pair(mlp())
    states = [net.state_dict(), twin.state_dict()]
    net.module[2].bias.data, twin[2].bias.data = X[0, :2].clone(), X[0, :2].clone()
    train(net, X), train(twin, X)
    assert_close(*states)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_whole_step_compiles():
    torch.compiler.reset()
    net, twin = pair(mlp())
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    @torch.compile(backend="aot_eager")
    def step():
        optimizer.zero_grad()
        probe(net(X).sin()).backward()
        optimizer.step()

    step(), step(), step()
    assert_close(dict(net.state_dict()), train(twin, X))


def test_an_assignment_reaches_a_call_with_the_vector_that_was_taken_earlier():
    net, twin = pair(mlp())
    vector, layer = net.flat_param, net.module[2]
    layer.bias.data, twin[2].bias.data = X[0, :2].clone(), X[0, :2].clone()
    assert_identical(fp.call(net, vector, X), twin(X))


def test_a_tie_through_data_is_refused():
    net = fp.flatten(mlp(3, 3, 3))
    model = net.module
    model[2].weight.data = model[0].weight.data
    with pytest.raises(RuntimeError, match=r"'0\.weight' and '2\.weight' were given the same \.data"):
        net(X)
