"""Each faster way to a meta-gradient, against finite differences and the plain way."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from benchmarks.measure import peak_tensor_bytes
from tests.helpers import assert_derivative, elsewhere, gradient, mlp, probe, randn

LAYERS = {
    "batch norm": lambda: nn.BatchNorm2d(4),
    "bare batch norm": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "layer norm": lambda: nn.LayerNorm([4, 3]),
    "layer norm with no bias": lambda: nn.LayerNorm(3, bias=False),
    "depthwise": lambda: nn.Conv2d(4, 8, 3, 2, 1, groups=4),
    "grouped": lambda: nn.Conv2d(4, 2, (2, 1), padding=(1, 0), dilation=2, groups=2, bias=False),
    "pointwise": lambda: nn.Conv2d(4, 3, 1),
}


@pytest.fixture(params=LAYERS)
def problem(request):
    net = fp.flatten(nn.Sequential(nn.Conv2d(2, 4, 2), nn.Tanh(), LAYERS[request.param]()).double())
    return lambda w, x: probe(fp.call(net, w, x).sin()) / 10, elsewhere(net), randn(3, 2, 5, 4)


def test_layers_to_the_fourth_derivative(problem):
    loss, start, x = problem

    def derivative(order):
        def function(w):
            w = w if w.requires_grad else w.requires_grad_()
            if order == 0:
                with fp.higher_order():
                    return loss(w, x)
            return probe(gradient(derivative(order - 1)(w), w, create_graph=True))

        return function

    for order in range(4):
        assert_derivative(derivative(order), start)


def test_layers_under_transforms(problem):
    (loss, start, _), tasks = problem, randn(2, 2, 3, 2, 5, 4)

    def adapted(w, x):
        return fp.unroll(loss, w, [x] * 2, fp.sgd(0.05)).vector

    def mapped(w):
        return probe(torch.vmap(torch.vmap(lambda x: adapted(w, x)))(tasks))

    expected = gradient(probe(torch.stack([adapted(start, x) for x in tasks.flatten(0, 1)])), start)
    assert_close(gradient(mapped(start), start), expected)
    assert_close(torch.func.grad(mapped)(start), expected)
    assert_derivative(lambda w: probe(torch.func.grad(mapped)(w)), start)

    vector, rows = adapted(start, tasks[0, 0]), randn(2, len(start))
    expected = torch.stack([gradient(vector @ row, start, retain_graph=True) for row in rows])
    assert_close(gradient(vector, start, grad_outputs=rows, is_grads_batched=True, retain_graph=True), expected)
    assert_close(torch.vmap(lambda row: gradient(vector, start, grad_outputs=row, retain_graph=True))(rows), expected)
    assert_close(torch.func.jacrev(lambda w: rows @ adapted(w, tasks[0, 0]))(start), expected)


class Everywhere:
    """A rule of the user's own, which gets no compact state."""

    def __init__(self, rule):
        self.init, self.step = rule.init, rule.step


@pytest.mark.parametrize("mode", ["full", "recompute", "first_order"])
@pytest.mark.parametrize("use", ["one call", "two calls", "proximal", "penalty", "hook", "checkpoint"])
def test_a_mask_that_skips_the_body(use, mode):
    net, x, rates = fp.flatten(mlp(3, 4, 4, 2)), randn(3, 5, 3), randn(46).requires_grad_()
    mask, start = net.mask("4.bias", fp.select("4.weight")[0]), elsewhere(net)

    def loss(w, x):
        if use == "hook":
            w.register_hook(lambda grad: grad.sin())
        if use == "checkpoint":
            return checkpoint(lambda x: fp.call(net, w, x).sin().sum(), x, use_reentrant=False)
        value = fp.call(net, w, x).sin().sum()
        if use == "penalty":
            return value + gradient(value, w, create_graph=True).square().sum()
        return value + (
            w.square().sum() if use == "proximal" else probe(fp.call(net, w, -x)) if use == "two calls" else 0
        )

    def run(loss, wrap):
        rule = wrap(fp.clip(fp.adamw(rates.sigmoid() / 10, eps_root=1e-4), 0.5))
        result = fp.unroll(loss, start, x, rule, mask=mask, mode=mode)
        return result.vector, torch.autograd.grad(probe(result.vector), (start, rates)), result.state["exp_avg"]

    (*found, compact), (*expected, whole) = run(loss, lambda r: r), run(lambda w, x: loss(1 * w, x), Everywhere)
    assert_close((found, compact), (expected, whole[mask]))


def test_the_inner_gradient_does_not_enter_the_body():
    net, passes = fp.flatten(mlp()), []
    net.module[1].register_forward_hook(lambda _, __, output: output.register_hook(passes.append) and None)
    fp.unroll(lambda w, x: probe(fp.call(net, w, x)), net.flat_param, randn(2, 4, 3), fp.sgd(), mask=net.mask("2"))
    assert not passes
    fp.unroll(lambda w, x: probe(fp.call(net, w, x)), net.flat_param, randn(2, 4, 3), fp.sgd(), mask=net.mask("0"))
    assert len(passes) == 2


@pytest.mark.parametrize("rule", [fp.adam(0.1), fp.sgd(lambda step: 0.1 / (step + 1), momentum=0.9)])
@pytest.mark.parametrize("masks", ["2 2 2", "2 0 2", "2 * 0", "* 2 2"])
def test_a_masked_state_goes_on_under_any_mask(masks, rule):
    """``Everywhere`` keeps the whole state, as the first release did."""
    net, x = fp.flatten(mlp()), randn(2, 4, 3)

    def run(*rules):
        vector, state = net.flat_param, None
        for name, rule in zip(masks.split(), rules, strict=True):
            mask = None if name == "*" else net.mask(name)
            result = fp.unroll(lambda w, x: probe(fp.call(net, w, x).sin()), vector, x, rule, mask=mask, state=state)
            vector, state = result.vector, result.state
        return vector, gradient(probe(vector), net.flat_param)

    expected = run(*[Everywhere(rule)] * 3)
    assert_close([run(rule, rule, rule), run(Everywhere(rule), rule, rule)], [expected] * 2)


def test_a_whole_state_and_a_compact_one_agree_under_weight_decay():
    w, mask, rule = randn(4), torch.tensor([True, False, True, False]), fp.sgd(0.1, momentum=0.9, weight_decay=0.5)

    def run(w):
        first = fp.unroll(lambda w, _: w.sin().sum(), w, range(2), rule, mask=mask)
        return fp.unroll(lambda w, _: w.sin().sum(), first.vector, range(2), rule, mask=~mask, state=first.state).vector

    assert_close(torch.vmap(run)(w[None])[0], run(w))


def test_a_channels_last_model_takes_a_batch_of_vectors():
    net, x = fp.flatten(nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)), randn(2, 2, 3, 3)
    vectors = randn(2, net.layout.numel)
    assert_close(torch.vmap(lambda w: fp.call(net, w, x))(vectors), torch.stack([fp.call(net, w, x) for w in vectors]))


def test_a_checkpoint_whose_result_changes_raises():
    def loss(w, _):
        for scale in (1.0, 2.0):
            w = checkpoint(lambda w: (scale * w).sin(), w, use_reentrant=False)  # noqa: B023
        return w.sum()

    with pytest.raises(RuntimeError, match="checkpointed block gave another result"):
        fp.unroll(loss, randn(3), [None], fp.sgd())


class Blocks(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(mlp(width, 4 * width, width), nn.Dropout(0.1)) for _ in range(count))
        self.wrap = lambda function, *args, **kwargs: function(*args, **kwargs)

    def checkpointed(self):
        other = copy.deepcopy(self)
        other.wrap = lambda function, *args, **kwargs: checkpoint(function, *args, use_reentrant=False, **kwargs)
        return other

    def forward(self, x):
        first, aside = x.sin(), []

        def run(block, x, *, scale):
            aside.append((inner := self.wrap(block, x * first)).mean())
            return {"x": x + scale * F.layer_norm(inner, x.shape[-1:]), "same": x, "count": 3}

        for block in self.blocks:
            output = self.wrap(run, block, x, scale=self.blocks[0][0][2].bias)
            x = output["x"] + output["same"] / output["count"]
        return x + aside[-1]


@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_checkpoints_nested_with_captured_tensors_and_tensors_put_aside(mode):
    model, x = Blocks(2, 3), randn(2, 4, 3).requires_grad_()

    def run(net):
        torch.manual_seed(0)
        result = fp.unroll(lambda w, x: probe(fp.call(net, w, x)), net.flat_param, x, fp.sgd(0.05), mode=mode)
        inputs = net.flat_param, x
        first = torch.autograd.grad(probe(result.vector), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(map(probe, first)), inputs)

    assert_close(run(fp.flatten(model.checkpointed())), run(fp.flatten(model)))


def test_checkpoints_halve_the_memory_at_second_order():
    class Stack(nn.Sequential):
        def forward(self, x, saving):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False) if saving else block(x)
            return x

    net, x = fp.flatten(Stack(*(mlp(4, 32, 32, 4) for _ in range(6)))), randn(500, 4)

    def run(saving):
        result = fp.unroll(lambda w, x: fp.call(net, w, (x, saving)).sum(), net.flat_param, [x], fp.sgd())
        result.vector.sum().backward()

    assert peak_tensor_bytes(lambda: run(True)) < peak_tensor_bytes(lambda: run(False)) / 2
