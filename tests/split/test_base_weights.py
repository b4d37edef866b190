"""``fp.base_weights``, against a copy of the model from before its first split."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from benchmarks.measure import peak_tensor_bytes
from tests.helpers import assert_identical, assert_same_state, mlp, normed, probe, through_torch_save, train, trainable
from tests.split.test_split import ROWS, X

WEIGHT = fp.select("0.weight")
SELECTORS = [WEIGHT[1:3], WEIGHT[[4, 2]], WEIGHT[:, 1], WEIGHT[[0, 2], [1, 2]], WEIGHT[1:3, :2], "0", "1", "3.bias"]


@given(
    st.lists(st.sampled_from(SELECTORS), min_size=1, max_size=6),
    st.sampled_from([torch.float64, torch.bfloat16]),
    st.sampled_from([lambda model: model, copy.deepcopy, through_torch_save]),
)
def test_it_gives_the_base_after_any_selections_and_then_the_trained_model(selectors, dtype, between):
    base, x = normed(dtype), X.to(dtype)
    model = copy.deepcopy(base)
    for selector in selectors:
        fp.split(model := between(model), selector)
        train(model, x)
    state, leaves = copy.deepcopy(model.state_dict()), copy.deepcopy(trainable(model))
    with fp.base_weights(model), fp.base_weights(model):
        assert_identical(dict(model.state_dict()), dict(base.state_dict()))
        assert_identical(model(x), base(x))
    assert_identical(trainable(model), leaves)
    assert_identical(dict(model.state_dict()), dict(state))


@pytest.mark.parametrize("how", ["plain", "checkpoint", "compiled"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_between_a_forward_pass_and_its_backward_pass(how, context):
    base = normed()
    model, twin = copy.deepcopy(base), copy.deepcopy(base)
    torch.compiler.reset()
    runs = {
        "plain": model,
        "checkpoint": lambda x: checkpoint(model, x, use_reentrant=False),
        "compiled": torch.compile(model, backend="aot_eager", fullgraph=True),
    }
    optimizers = [
        torch.optim.SGD(fp.split(each, ROWS, "1", fp.select("3.weight")[:, :2]), 0.5) for each in (model, twin)
    ]
    for _ in range(2):
        output = runs[how](X)
        with context(), fp.base_weights(model):
            reference = runs[how](X)
        assert_close(reference, base(X))
        model(X)
        probe(output * reference.clone()).backward()
        probe(twin(X) * base(X).detach()).backward()
        assert_close([p.grad for p in trainable(model)], [p.grad for p in trainable(twin)])
        for optimizer in optimizers:
            optimizer.step()


def test_a_gradient_through_the_base_is_right_in_the_block_and_refused_after_it():
    base, x = mlp(), X.clone().requires_grad_()
    fp.split(model := copy.deepcopy(base), ROWS, "2")
    train(model, X)
    before = model(x).sum()
    with fp.base_weights(model):
        assert_close(torch.autograd.grad(probe(model(x)), x), torch.autograd.grad(probe(base(x)), x))
        with pytest.raises(RuntimeError, match="inplace"):
            before.backward()
        whole, part = model(x).sum(), model[2](model[0](x)).sum()
    with pytest.raises(RuntimeError, match="after that block"):
        whole.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        part.backward()


def test_after_a_loaded_delta_a_merge_and_a_resumed_optimizer():
    base = mlp()
    model, loaded = copy.deepcopy(base), copy.deepcopy(base)
    optimizer = fp.MaskedOptimizer(model, torch.optim.SGD, [ROWS], lr=0.1)
    for selector in SELECTORS[:4]:
        optimizer.reselect([selector])
        train(model, X, optimizer)
    fp.load_delta(loaded, fp.delta(model))
    (resumed := mlp()).load_state_dict(model.state_dict())
    fp.MaskedOptimizer(resumed, torch.optim.SGD, ["2"]).load_state_dict(through_torch_save(optimizer.state_dict()))
    fp.merge(model)
    for each in (model, loaded, resumed):
        with fp.base_weights(each):
            assert_same_state(each, base)
        assert not torch.equal(each(X), base(X))


def test_it_holds_no_second_model():
    model = nn.Linear(512, 512)
    fp.split(model, fp.select("weight")[:4])

    def enter():
        with fp.base_weights(model):
            model(torch.ones(512))

    enter()  # the first time, it checks the base
    assert peak_tensor_bytes(enter) < model.weight.nbytes / 10


def test_an_error_in_the_block_leaves_the_trained_model():
    fp.split(model := mlp(), ROWS, "2.bias")
    optimizer = torch.optim.SGD(trainable(model), 0.1)
    state, delta = copy.deepcopy(train(model, X, optimizer)), fp.delta(model)
    changes = [optimizer.step, lambda: fp.split(model, "0"), lambda: fp.merge(model), lambda: fp.delta(model)]
    for change in (*changes, lambda: fp.load_delta(model, delta)):
        with pytest.raises(RuntimeError, match="End that block"), fp.base_weights(model):
            change()
    assert_identical(dict(model.state_dict()), state)
    assert len(trainable(model)) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.load_state_dict(mlp().state_dict()), "base is lost"),
        (lambda model: model[0].weight.mul_(2), "base is lost"),
        (lambda model: model[2].bias.add_(1), "base is lost"),
        (lambda model: model.append(nn.Linear(2, 2)), "added after the first split"),
    ],
)
def test_a_base_that_is_not_known_is_refused(change, message):
    model = mlp()
    with pytest.raises(ValueError, match="not been split"), fp.base_weights(model):
        pass
    fp.split(model, ROWS)
    with fp.base_weights(model):
        pass
    with torch.no_grad():
        change(model)
    with pytest.raises(RuntimeError, match=message), fp.base_weights(model):
        pass
