"""Slices of bitsandbytes' and torchao's layers, against a dense twin that has the dequantised weights."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, compilers_warnings, mlp, probe, through_torch_save, trainable

with warnings.catch_warnings(action="ignore"):  # about torch's deprecations
    import bitsandbytes as bnb
    from torchao import quantization

X = torch.linspace(-9, 9, 6 * 64).view(2, 3, 64).sin()
FIRST, LAST = fp.select("0.weight"), fp.select("2.weight")
SELECTIONS = {
    "rows": [FIRST[1:3], LAST[[7, 2]]],
    "other rows": [FIRST[2:4], LAST[[7, 3]]],
    "columns": [fp.select("*.weight")[:, ::16], "2.bias"],
    "scattered": [FIRST[[9, 2, 2], [3, 11, 0]], LAST[[2, 5], [16, 1]]],
    "many scattered": [{"2.weight": (torch.arange(32 * 64) % 3 == 0).view(32, 64)}],
    "two blocks": [FIRST[:2, :4], FIRST[5, 2:9]],
    "whole": ["0"],
}
kinds = pytest.mark.parametrize("kind", ["nf4", "int8"])


def pair(kind, dtype=torch.float32):
    """A quantised model and its twin."""
    torch.manual_seed(0)
    twin = mlp(64, 64, 32, dtype=dtype)
    model = copy.deepcopy(twin)
    if kind == "int8":
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    for index in (0, 2):
        if kind == "nf4":
            layer = bnb.nn.Linear4bit(64, twin[index].out_features, compute_dtype=dtype, quant_type="nf4").to(dtype)
            layer.weight = bnb.nn.Params4bit(twin[index].weight.data.clone(), quant_type="nf4", module=layer)
            layer.bias.data = twin[index].bias.data.clone()
            model[index] = layer.to("cpu")
        vars(model[index]).pop("extra_repr", None)  # torchao's own cannot be pickled
        twin[index].weight.data = dequantised(model[index].weight)
    return model, twin


def dequantised(weight):
    return (
        bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        if hasattr(weight, "quant_state")
        else weight.dequantize()
    )


def train(model, optimizer, x=X):
    for _ in range(2):
        optimizer.zero_grad()
        probe(model(x).sin()).backward()
        optimizer.step()


def tuned(kind, *names):
    models = pair(kind)
    for model in models:
        for name in names:
            train(model, torch.optim.SGD(fp.split(model, SELECTIONS[name]), 0.1))
    return models


@kinds
@pytest.mark.parametrize("name", SELECTIONS)
def test_gradients_are_the_plain_twins_to_second_order(kind, name):
    model, twin = pair(kind)
    mask = fp.flatten(copy.deepcopy(twin)).mask(SELECTIONS[name])
    leaves, net, x = fp.split(model, SELECTIONS[name]), fp.flatten(twin), X.clone().requires_grad_()
    results = []
    for each, parameters in ((model, leaves), (net, [net.flat_param])):
        output = each(x)
        (first,) = torch.autograd.grad(probe(output.sin()), x, create_graph=True)
        found = torch.cat([g.flatten() for g in torch.autograd.grad(probe(first) + probe(output), parameters)])
        results.append([output, first, (found[mask] if each is net else found).sort().values])
    assert_close(*results, rtol=1e-4, atol=1e-5)


@kinds
@settings(max_examples=8)
@given(
    st.lists(st.sampled_from(list(SELECTIONS)), min_size=2, max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_changing_selection_its_delta_and_its_base(kind, names, dtype):
    models, x = pair(kind, dtype), X.to(dtype)
    stored = models[0][0].weight
    for model in models:
        optimizer = fp.MaskedOptimizer(model, torch.optim.SGD, [SELECTIONS[names[0]]], lr=0.01, momentum=0.9)
        for name in names:
            optimizer.reselect([SELECTIONS[name]])
            train(model, optimizer, x)
    model, twin = models
    assert_close(trainable(model), trainable(twin))
    assert_close(model(x), twin(x))
    fresh, fresh_twin = pair(kind, dtype)
    assert model[0].weight is stored
    assert_identical(dequantised(stored), fresh_twin[0].weight)
    with fp.base_weights(model):
        assert_close(model(x), fresh_twin(x), rtol=0.02, atol=1e-5 if dtype == torch.float32 else 0.02)
    for target in (fresh, fresh_twin):
        fp.load_delta(target, load(save(fp.delta(model))))
        assert_close(target(x), model(x))


@kinds
def test_a_delta_goes_on_training_is_undone_and_needs_the_same_quantisation(kind):
    (model, _), (fresh, twin) = tuned(kind, "rows", "scattered"), pair(kind)
    delta = fp.delta(model)
    undo = fp.load_delta(fresh, delta, trainable=True)
    for each in (model, fresh):
        train(each, torch.optim.SGD(trainable(each), 0.1))
    assert_identical(fresh(X), model(X))
    fp.load_delta(fresh, undo)
    assert_close(fresh(X), twin(X))
    torch.manual_seed(0)
    with pytest.raises(ValueError, match="quantised alike"):
        fp.load_delta(mlp(64, 64, 32, dtype=torch.float32), delta)


@kinds
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save, lambda model: model.to("cpu").float()])
def test_a_copy_trains_on(kind, duplicate):
    model, twin = tuned(kind, "rows", "columns")
    copied = duplicate(model)
    for each in (copied, twin):
        train(each, torch.optim.SGD(trainable(each), 0.1))
    assert_close(copied(X), twin(X))
    fp.load_delta(fresh := pair(kind)[0], fp.delta(copied))
    assert_close(duplicate(fresh)(X), twin(X))


@kinds
def test_a_state_dict_has_the_trained_entries(kind):
    (model, twin), (resumed, base) = tuned(kind, "rows", "columns"), pair(kind)
    untrained = copy.deepcopy(resumed.state_dict())
    fp.split(resumed, SELECTIONS["columns"])
    # bitsandbytes itself does not load the keys of its scales.
    assert not resumed.load_state_dict(model.state_dict(), strict=kind == "int8").missing_keys
    assert_identical(trainable(resumed), trainable(model))
    assert_close(resumed(X), twin(X))
    assert_identical(fp.delta(resumed), fp.delta(model))
    resumed.load_state_dict(untrained, strict=kind == "int8")
    assert_close(resumed(X), base(X))


@kinds
@compilers_warnings
@pytest.mark.parametrize("name", ["columns", "scattered"])
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_no_dense_weight_is_kept_for_the_backward_pass(kind, name, how):
    (model, twin), shapes = tuned(kind, "rows", name), []
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else model
    run(X)

    def pack(tensor):
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_floating_point():
            shapes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = run(X)
    assert 0 < max(shapes) < 32 * 64
    assert_close(*(torch.autograd.grad(probe(y), trainable(m)) for y, m in ((output, model), (twin(X), twin))))


@kinds
def test_autocast_and_a_flat_model(kind):
    results = []
    for model in tuned(kind, "rows", "columns"):
        with torch.autocast("cpu"):
            gradients = torch.autograd.grad(probe(model(X).float()), trainable(model))
        net = fp.flatten(model)
        rate = torch.tensor(0.01, requires_grad=True)
        inner = fp.unroll(lambda w, x: probe(fp.call(net, w, x).sin()), net.flat_param, [X] * 2, fp.sgd(rate))  # noqa: B023
        outer = torch.autograd.grad(probe(fp.call(net, inner.vector, X)), rate)
        per_example = torch.func.grad(lambda w: probe(fp.call(net, w, X)))(net.flat_param)  # noqa: B023
        results.append((gradients, outer, per_example))
    assert_close(results[0][0], results[1][0], rtol=0.05, atol=0.05)
    assert_close(results[0][1:], results[1][1:], rtol=1e-4, atol=1e-4)


def test_evaluating_does_not_repack_any_layer():
    model, twin = pair("nf4")
    for each in (model, twin):
        fp.split(each, FIRST[:2])
        with torch.no_grad():
            each.eval()(X)
        train(each.train(), torch.optim.SGD(trainable(each), 0.1))
    assert_close(model(X), twin(X))


def test_refusals():
    model, _ = tuned("int8", "rows")
    with pytest.raises(TypeError, match=r"fp\.merge cannot.*'0\.weight'"):
        fp.merge(model)
    for use in (partial(F.linear, X), lambda weight: X @ weight.T, partial(torch.einsum, "bi,oi->bo", X)):
        with pytest.raises(RuntimeError, match="outside its layer"):
            use(model[0].weight)
    for other in (nn.Parameter(torch.zeros(32, 64)), copy.deepcopy(model[0].weight)):
        model[2].weight = other
        with pytest.raises(RuntimeError, match="replaced"):
            model(X)

    model = mlp(64, 64, 32, dtype=torch.float32)
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    with pytest.raises(TypeError, match="weight-only int8"):
        fp.split(model, FIRST[:2])

    model, _ = pair("nf4")
    model[2].weight.quant_state.packing_format_for_cpu = True  # as after a call in evaluation mode, on some CPUs
    with pytest.raises(RuntimeError, match=r"repacked '2\.weight'"):
        fp.split(model, FIRST[:2])
