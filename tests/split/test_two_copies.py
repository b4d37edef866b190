"""A sliced weight and its leaves hold the same entries. Each use and edit is compared with the plain model's."""

import contextlib
import copy
import inspect
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func, nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, assert_same_state, elsewhere, gradient, mlp, probe, randn, train, trainable
from tests.split.test_split import COLUMNS, ROWS, SAVED_APPLY, Using, X, twins

UNSEEN_USES = {
    "vmap": lambda layer, x: torch.vmap(lambda row: x @ row, out_dims=1)(layer.weight),
    "traced": lambda layer, x: torch.jit.trace(torch.matmul, (X, X[:3]))(x, layer.weight),
    "saved apply": lambda layer, x: SAVED_APPLY(x, layer.weight),
}
needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
unseen_uses = pytest.mark.parametrize("use", ["vmap", pytest.param("traced", marks=needs_trace), "saved apply"])
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@unseen_uses
@pytest.mark.parametrize("convert", [lambda m: m, lambda m: m.float().double(), copy.deepcopy])
def test_a_use_that_torch_function_misses_trains_with_updates_by_hand(use, convert):
    model, twin, _ = twins(Using(UNSEEN_USES[use]), fp.select("layer.weight")[:, 1:])
    model, twin = convert(model), convert(twin)
    (leaf,) = trainable(model)
    for _ in range(3):
        found, expected = (
            gradient(probe(m(X).sin()), p, create_graph=True) for m, p in ((model, leaf), (twin, twin.layer.weight))
        )
        assert_close(found, expected[:, 1:])
        assert_close(gradient(probe(found), leaf), gradient(probe(expected[:, 1:]), twin.layer.weight)[:, 1:])
        leaf.data -= found.detach()
        twin.layer.weight.data[:, 1:] -= expected.detach()[:, 1:]


@pytest.mark.filterwarnings("ignore:volatile was removed")
def test_a_sliced_weight_has_every_attribute_of_a_frozen_parameter():
    def readable(weight):
        for name, attribute in vars(torch._C.TensorBase).items():
            if inspect.isgetsetdescriptor(attribute):
                with contextlib.suppress(RuntimeError, TypeError):
                    getattr(weight, name)
                    yield name

    layer, twin, _ = twins(nn.Linear(3, 3).double(), fp.select("weight")[:2])
    assert set(readable(layer.weight)) == set(readable(twin.weight.requires_grad_(False))) > {"shape", "grad"}


@unseen_uses
def test_such_a_use_outside_any_forward_pass(use):
    layer, twin, (leaf,) = twins(nn.Linear(3, 3).double(), fp.select("weight")[:2])
    found, expected = (probe(UNSEEN_USES[use](each, X).sin()) for each in (layer, twin))
    assert_close(gradient(found, leaf), gradient(expected, twin.weight)[:2])
    weight = layer.weight
    assert (weight.requires_grad, weight.is_leaf, weight.grad_fn, weight.grad) == (False, True, None, None)
    fp.merge(layer)
    assert (weight.requires_grad, weight.is_leaf) == (True, True)


@pytest.mark.parametrize("use", ["vmap", pytest.param("traced", marks=needs_trace)])
def test_vmap_and_torchscript_get_the_tensors_that_replace_the_leaves(use):
    model, twin, (leaf,) = twins(Using(UNSEEN_USES[use]), fp.select("layer.weight")[:2])
    other = torch.randn_like(leaf).requires_grad_()
    twin.layer.weight.data[:2] = other
    found, expected = func.functional_call(model, {"layer.weight_slice0": other}, X), twin(X)
    assert_close(found, expected)
    assert_close(gradient(probe(found), other), gradient(probe(expected), twin.layer.weight)[:2])
    leaf.data.copy_(other)
    assert_close(UNSEEN_USES[use](model.layer, X), UNSEEN_USES[use](twin.layer, X))


def test_any_other_such_use_is_refused_while_other_tensors_replace_the_leaves():
    model, twin, (leaf,) = twins(Using(UNSEEN_USES["saved apply"]), fp.select("layer.weight")[:2])
    other = torch.randn_like(leaf).requires_grad_()
    with pytest.raises(RuntimeError, match=r"weight\.clone"):
        gradient(func.functional_call(model, {"layer.weight_slice0": other}, X).sum(), other)
    assert_close(gradient(probe(model(X)), leaf), gradient(probe(twin(X)), twin.layer.weight)[:2])
    net = fp.flatten(model)
    with pytest.raises(RuntimeError, match=r"weight\.clone"):
        gradient(fp.call(net, vector := elsewhere(net), X).sum(), vector)


def chained(model):
    for p in model.parameters():
        p.mul_(0.5).clamp_(-0.2, 0.2)


def through_data(model):
    for p in model.parameters():
        p.data.add_(0.1)
        p.data.mul_(2)


def through_the_state_dict(model):
    for value in model.state_dict().values():
        value.data.mul_(-1)


def assigned(model):
    for p in model.parameters():
        p.data = p.data * 0.9


WEIGHT_EDITS = [
    through_the_state_dict,
    lambda model: model[2].weight.T[1:].add_(1),
    lambda model: model[0].weight.__setitem__(1, 0.3),
]
EDITS = [
    *WEIGHT_EDITS,
    chained,
    through_data,
    assigned,
    lambda model: torch._foreach_mul_(list(model.parameters()), 1.5),
    lambda model: model(X),
    lambda model: model.state_dict(),
]


def step(model, by_hand):
    """The plain model's gradient is masked to the selection."""
    with torch.enable_grad():
        model.zero_grad()
        probe(model(X).sin()).backward()
    if model[0].bias.requires_grad:
        model[0].bias.grad = model[2].bias.grad = None
        model[0].weight.grad[[0, 3, 4]] = model[2].weight.grad[:, 1::2] = 0
    if not by_hand:
        torch.optim.SGD(trainable(model), 0.1).step()
    for p in trainable(model) if by_hand else ():
        p.data -= 0 if p.grad is None else 0.1 * p.grad


@given(st.lists(st.sampled_from([*EDITS, lambda m: step(m, True), lambda m: step(m, False)]), min_size=1, max_size=6))
def test_edits_and_steps_in_any_order(actions):
    model, twin, leaves = twins(mlp(), ROWS, COLUMNS)
    with torch.no_grad():
        for action in actions:
            action(model), action(twin)
            if action in WEIGHT_EDITS:  # they reach the leaves at a forward pass, and a later edit of those needs that
                model(X)
    assert_same_state(model, twin)
    assert_close(leaves, [twin[0].weight[1:3], twin[2].weight[:, ::2]])


def test_an_alias_of_the_weight_that_is_kept_across_steps():
    model, twin = mlp(), mlp()
    twin.load_state_dict(model.state_dict())
    aliases = [model[2].weight.data, twin[2].weight.data]
    fp.split(model, ROWS, COLUMNS)
    for _ in range(3):
        for each, alias in zip((model, twin), aliases, strict=True):
            step(each, by_hand=False)
            alias.clamp_(-0.2, 0.2)
    assert_same_state(model, twin)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("at_once", [False, True])
def test_an_average_that_skips_frozen_parameters(dtype, at_once):
    """As diffusers' EMAModel copies its average into a model."""
    model = nn.Linear(4, 6).to(dtype)
    (leaf,) = fp.split(model, fp.select("weight")[:2], dtype=torch.float32)
    target, average = copy.deepcopy(model), leaf.detach() + 1e-4
    leaf.data += 1
    with torch.no_grad():
        sources = [average if p.requires_grad else p.clone() for p in model.parameters()]
        if at_once:
            torch._foreach_copy_(list(target.parameters()), sources)
        for out, source in () if at_once else zip(target.parameters(), sources, strict=True):
            out.data.copy_(source)
    assert_identical(target.state_dict()["weight"][:2], average.to(dtype))
    assert_identical(target.weight_slice0, average)


def test_loading_repairs_leaves_that_have_diverged():
    model, twin, leaves = twins(mlp(), ROWS, COLUMNS)
    train(model, X)
    leaves[0].data.fill_(torch.nan)
    model(X)
    model.load_state_dict(twin.state_dict())
    assert_identical(leaves[0], twin[0].weight[1:3])


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_of_the_trainable_parameters(assign):
    model, fresh, _ = twins(mlp(), ROWS, COLUMNS, "2.bias")
    fp.split(fresh, ROWS, COLUMNS, "2.bias")
    train(model, X)
    torch.save({name: p for name, p in model.named_parameters() if p.requires_grad}, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert not fresh.load_state_dict(saved, strict=False, assign=assign).unexpected_keys
    assert_same_state(fresh, model)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight_slice0"):
        fresh.load_state_dict({"0.weight_slice0": randn(3, 3)}, strict=False)


def test_swapping_data_in_and_out_of_a_split_flat_model():
    net = fp.flatten(mlp())
    net.split(COLUMNS)
    before, backup = copy.deepcopy(net.state_dict()), [p.data for p in net.parameters()]
    for p in net.parameters():
        p.data = torch.zeros_like(p)
    assert not net(X).any()
    for p, old in zip(net.parameters(), backup, strict=True):
        p.data = old
    assert_identical(dict(net.state_dict()), dict(before))


def test_an_unseen_use_is_loud_if_the_weight_did_not_have_the_leaves_values():
    def as_in_an_extension(layer, x):
        with torch._C.DisableTorchFunctionSubclass():
            return x + layer.weight.sum(0)

    model = Using(as_in_an_extension)
    optimizer = fp.MaskedOptimizer(model, torch.optim.SGD, [fp.select("layer.weight")[:2]])
    loss = model(X).sum()
    optimizer.reselect([fp.select("layer.weight")[1:]])
    with pytest.raises(RuntimeError, match="reselected"):
        loss.backward()
    model.layer.weight_slice0.detach().add_(1)
    with pytest.raises(RuntimeError, match="update by hand"):
        model.forward(X).sum().backward()
