"""Hooks, edits of the weights and half precision in an inner loop: the meta-gradient is exact, or it raises."""

import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import assert_derivative, assert_identical, gradient, mlp, pair, probe, randn, train


def scaled(grads):
    return tuple(None if grad is None else -2 * grad for grad in grads)


def on_output(register):
    return lambda layer: layer.register_forward_hook(lambda layer, args, output: (register(output), None)[1])


HOOKS = {
    "tensor": on_output(lambda output: output.register_hook(torch.neg)),
    "node": on_output(lambda output: output.grad_fn.register_hook(lambda grads, _: scaled(grads))),
    "before a node": on_output(lambda output: output.grad_fn.register_prehook(scaled)),
    "module": lambda layer: layer.register_full_backward_hook(lambda layer, grads, _: scaled(grads)),
    "before a module": lambda layer: layer.register_full_backward_pre_hook(lambda layer, grads: scaled(grads)),
    "legacy": lambda layer: layer.register_backward_hook(lambda layer, grads, _: scaled(grads)),
}


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[2](checkpoint(lambda hidden: self[1](hidden).sin(), self[0](x), use_reentrant=False))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("way", ["full", "recompute", "checkpoint", "vmap", "split"])
def test_a_gradient_hook_changes_the_inner_gradient_alone(name, way):
    if way == "vmap" and "module" in name:
        pytest.skip("torch.func refuses a module's full backward hook")
    net, twin = pair(Checkpointed(*mlp()) if way == "checkpoint" else mlp())
    x, start = randn(4, 3), net.flat_param.detach().clone()
    for model in (net.module, twin):
        HOOKS[name](model[1])
    if way == "split":
        net.split("0")

    def trained(w):
        mode = "recompute" if way == "recompute" else "full"
        return fp.unroll(lambda w, x: probe(fp.call(net, w, x).sin()), w, [x] * 3, fp.sgd(0.1), mode=mode).vector

    run = (lambda w: torch.vmap(trained)(w[None])[0]) if way == "vmap" else trained
    assert_close(run(start), net.layout.pack(train(twin, x)))
    assert_derivative(lambda w: probe(run(w)), start)


def test_hooks_from_outside_the_loop_stay():
    start, seen = randn(3).requires_grad_(), []
    scale = start.exp()
    scale.register_hook(seen.append)
    fp.unroll(lambda w, _: (w * scale).sin().sum(), start, range(2), fp.sgd(0.1)).vector.sum().backward()
    assert len(seen) == 1


def test_implicit_is_exact_with_a_hook():
    def loss(w, target):
        error = w - target
        error.register_hook(lambda grad: 3 * grad)
        return error.square().sum() + w.square().sum()

    target = randn(2).requires_grad_()
    found = fp.implicit(loss, 0.75 * target.detach(), target)
    assert_close(gradient(found.sum(), target), torch.full_like(target, 0.75))


EDITS = {
    "assign": lambda weight: setattr(weight, "data", weight.data.clamp(-0.1, 0.1)),
    "in place": lambda weight: weight.data.clamp_(-0.1, 0.1),
    "through a view": lambda weight: weight[0].data.zero_(),
    "a row": lambda weight: weight.data[0].zero_(),
}


@pytest.mark.parametrize(("name", "mode"), [*((name, "full") for name in EDITS), ("assign", "first_order")])
def test_an_edit_of_a_weight_through_data_is_refused(name, mode):
    net = fp.flatten(mlp())
    before = net.flat_param.detach().clone()
    net.module[0].register_forward_pre_hook(lambda layer, _: (EDITS[name](layer.weight), None)[1])
    with pytest.raises(RuntimeError, match=r"edits a weight through \.data"):
        fp.unroll(lambda w, x: fp.call(net, w, x).sum(), net.flat_param, [randn(3)], fp.sgd(), mode=mode)
    assert_identical(net.flat_param, before)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_the_vector_through_data_is_refused(name):
    with pytest.raises(RuntimeError, match=r"edits a weight through \.data"):
        fp.unroll(lambda w, _: (EDITS[name](w), w.sum())[1], randn(3), [0], fp.sgd())


def test_reading_a_weights_data_and_editing_an_activations_are_allowed():
    def clamp_output(layer, args, output):
        output.data.add_(layer.weight.data.new_ones(()))

    net, twin = pair(mlp())
    for model in (net.module, twin):
        model[0].register_forward_hook(clamp_output)
    x = randn(4, 3)
    found = fp.unroll(lambda w, x: probe(fp.call(net, w, x).sin()), net.flat_param, [x] * 3, fp.sgd(0.1))
    assert_close(found.vector, net.layout.pack(train(twin, x)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_vector_is_not_differentiated(dtype):
    start = torch.ones(2, dtype=dtype)
    run = partial(fp.unroll, lambda w, _: w.square().sum(), start, [0], fp.sgd(0.25))
    for refused in (run, partial(run, mode="recompute"), partial(fp.implicit, lambda w, _: w.square().sum(), start)):
        with pytest.raises(ValueError, match=f"vector is {dtype}"):
            refused()
    assert_identical([run(mode="first_order").vector, torch.no_grad()(run)().vector], [start / 2] * 2)


class HalfInside(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.second = kind, nn.Linear(3, 3), nn.Linear(3, 3)
        if kind.startswith("frozen"):
            (self.first if kind == "frozen below" else self.second).bfloat16().requires_grad_(False)

    def forward(self, x):
        with torch.autocast("cpu", enabled=self.kind == "autocast"):
            return self.second(self.first(x.to(self.first.weight)).to(self.second.weight)).float()


@pytest.mark.parametrize(
    ("kind", "transform"),
    [*((kind, lambda run: run) for kind in ("autocast", "frozen above", "frozen below")), ("frozen above", torch.vmap)],
)
def test_an_adaptive_rule_over_half_precision_layers_needs_an_eps_root(kind, transform):
    net = fp.flatten(HalfInside(kind))

    def run(rule):
        loop = partial(fp.unroll, lambda w, x: fp.call(net, w, x).sin().sum(), net.flat_param, rule=rule)
        return transform(lambda batches: loop(batches).vector)(torch.randn(2, 2, 3))

    for rule in (fp.adam(), fp.clip(fp.grouped(net, [("*", fp.rmsprop())]), 1), [fp.sgd(), fp.adam()]):
        with pytest.raises(ValueError, match="Pass eps_root"):
            run(rule)
    with pytest.raises(ValueError, match="Choose a rule that has an eps_root"):
        run(fp.grouped(net, [("*.weight", fp.muon())]))
    with pytest.warns(RuntimeWarning, match=r"% off") as caught:
        run(fp.adam(eps_root=1e-8))
    assert [warning.filename for warning in caught] == [__file__]
    assert run(fp.sgd()).requires_grad
    assert torch.no_grad()(run)(fp.adam()).isfinite().all()


def test_data_that_is_only_stored_in_half_precision_is_allowed():
    data, start = randn(4, 3).half(), randn(3).requires_grad_()
    assert_derivative(
        lambda w: probe(fp.unroll(lambda w, i: (data[i].double() @ w).sin(), w, range(4), fp.adam(0.1)).vector), start
    )


def test_a_recomputed_loss_may_read_and_pickle_the_warning_filters():
    """scikit-learn does both."""

    def loss(w, _):
        for _, pattern, *_ in pickle.loads(pickle.dumps(warnings.filters[:1])) + warnings.filters[:1]:
            assert "deterministic" in pattern.pattern
        return w.sin().sum()

    assert_derivative(lambda w: probe(fp.unroll(loss, w, range(2), fp.sgd(0.1), mode="recompute").vector), randn(3))
