import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import (
    Tied,
    assert_derivative,
    assert_identical,
    assert_same_state,
    compilers_warnings,
    elsewhere,
    gradient,
    join,
    load,
    mlp,
    pair,
    plain_gradient,
    probe,
    randn,
)
from tests.layer_cases import layers

same_padding = pytest.mark.filterwarnings("ignore:Using padding='same'")


def all_gradients(model, x):
    output = model(x).mul_(2)
    grad_x, *rest = torch.autograd.grad(probe(output), [x, *model.parameters()])
    return output, grad_x, join(rest)


@same_padding
@given(layers())
def test_the_forward_weight_gives_torchs_gradients(case):
    (net, twin), x = pair(case[0]), case[1]
    expected = all_gradients(twin, x)
    with fp.substitute(net, "weight", backward=lambda w: w):
        assert_close(all_gradients(net, x), expected)
    with fp.custom_backward(net, "weight", rule=lambda native, *args: native(*args)):
        assert_close(all_gradients(net, x), expected)


@same_padding
@given(layers())
def test_another_weight_changes_the_input_gradient_alone(case):
    (net, twin), x = pair(case[0]), case[1]
    output, _, grad_weights = all_gradients(twin, x)
    twin.weight.data = torch.randn_like(twin.weight)
    fp.substitute(net, "*", backward=twin.weight)
    assert_close(all_gradients(net, x), (output, all_gradients(twin, x)[1], grad_weights))


def by_hand(net, vector, x, feedback):
    """The feedback-alignment gradient of ``probe(mlp(x))``, in matrices."""
    w = net.layout.unpack(vector.detach())
    hidden = F.linear(x, w["0.weight"], w["0.bias"]).tanh()
    error = func.grad(probe)(F.linear(hidden, w["2.weight"]))
    delta = error @ feedback * (1 - hidden**2)
    return join([delta.T @ x, delta.sum(0), error.T @ hidden, error.sum(0)])


@pytest.fixture
def aligned():
    net, x = fp.flatten(mlp()), randn(4, 3)
    fp.feedback_alignment(net)
    return net, x, lambda vector: by_hand(net, vector, x, net.state_dict()["2.weight_backward"])


@compilers_warnings
@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, w: gradient(f(w), w),
        lambda f, w: func.grad(f)(w),
        lambda f, w: torch.vmap(func.grad(f))(torch.stack([2 * w, w]))[1],
        lambda f, w: gradient(torch.vmap(f)(torch.stack([2 * w, w]))[1], w),
        lambda f, w: gradient(checkpoint(f, w, use_reentrant=False), w),
        lambda f, w: gradient(torch.compile(f, backend="aot_eager")(w), w),
        lambda f, w: w - fp.unroll(lambda v, _: f(v), w, [0], fp.sgd(1)).vector,
    ],
    ids=["call", "grad", "vmap of grad", "vmap", "checkpoint", "compile", "unroll"],
)
def test_holds_under(aligned, differentiate):
    net, x, expected = aligned
    vector = elsewhere(net)
    assert_close(differentiate(lambda w: probe(fp.call(net, w, x)), vector), expected(vector))


def reloaded(net):
    other = fp.flatten(mlp())
    fp.feedback_alignment(other)
    other.load_state_dict(net.state_dict())
    return other


@pytest.mark.parametrize(
    "after", [copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n)), reloaded, lambda n: n.float().double()]
)
def test_holds_after(aligned, after):
    net, x, expected = aligned
    other = after(net)
    assert_close(gradient(probe(other(x)), other.flat_param), expected(net.flat_param))


@pytest.mark.parametrize("split", [False, True])
def test_holds_for_partial_training(aligned, split):
    net, x, expected = aligned
    rows = fp.select("*.weight")[:1]
    wanted = net.flat_param - expected(net.flat_param) * net.mask(rows)
    optimizer = torch.optim.SGD(net.split(rows), 1) if split else fp.MaskedOptimizer(net, torch.optim.SGD, [rows], lr=1)
    probe(net(x)).backward()
    optimizer.step()
    assert_close(net.flat_param, wanted)


def test_holds_under_autocast(aligned):
    net, x, expected = aligned
    wanted = expected(net.flat_param).float()
    with torch.autocast("cpu"):
        output = net.float()(x.float())
    assert output.dtype == torch.bfloat16
    assert_close(gradient(probe(output), net.flat_param), wanted, rtol=0.03, atol=0.03)


def test_holds_inside_a_checkpoint_and_for_a_frozen_functional_layer():
    class Model(nn.Sequential):
        def forward(self, x):
            def last(hidden):
                return F.linear(input=hidden.tanh(), bias=self[2].bias, weight=self[2].weight.to(x.dtype))

            return checkpoint(last, self[0](x), use_reentrant=False)

    whole, x = fp.flatten(mlp()), randn(4, 3)
    model = Model(*copy.deepcopy(whole).unflatten())
    model[2].requires_grad_(False)
    net = fp.flatten(model)
    fp.feedback_alignment(net)
    expected = by_hand(whole, whole.flat_param, x, net.state_dict()["2.weight_backward"])
    assert_close(gradient(probe(net(x)), net.flat_param), expected[:20])


def test_a_tied_head_and_attention_projections():
    net, twin = pair(Tied())
    tokens = torch.tensor([1, 2])
    fp.substitute(net, "head", backward=torch.zeros_like)
    found = net.layout.unpack(gradient(probe(net(tokens)), net.flat_param))
    assert not found["mix.weight"].any()
    assert_close(found["embed.weight"][3:], gradient(probe(twin(tokens)), twin.head.weight)[3:])
    net, x = fp.flatten(nn.MultiheadAttention(4, 2).double()), randn(3, 1, 4).requires_grad_()
    fp.substitute(net, "in_proj_weight", backward=torch.zeros_like)
    assert not gradient(probe(net(x, x, x)[0]), x).any()


def test_binary_forward_with_real_backward():
    net, twin = pair(mlp())
    x, real = randn(4, 3), twin[2].weight.detach().clone()
    with fp.substitute(net, "*", forward=torch.sign):
        load(twin, net.flat_param.sign())
        assert_identical(net(x), twin(x))
        assert_close(gradient(probe(net(x)), net.flat_param), plain_gradient(twin, probe(twin(x))))
        with fp.substitute(net, "2", backward=lambda w: w):
            assert_close(gradient(probe(net(x)), net.flat_param), by_hand(net, net.flat_param.sign(), x, real))


def test_a_custom_rule_sets_each_gradient():
    def rule(native, grad_output, input, weight):
        grad_input, grad_weight, grad_bias = native(grad_output, input.sign(), weight)
        return None if grad_input is None else -grad_input, grad_weight, 3 * grad_bias

    net, twin = pair(nn.Conv2d(2, 4, 3, 2, 1, groups=2).double())
    x = randn(2, 2, 5, 5).requires_grad_()
    fp.custom_backward(net, "weight", rule=rule)
    _, grad_x, grads = all_gradients(twin, x.detach().sign().requires_grad_())
    assert_close(all_gradients(net, x)[1:], (-grad_x, join([grads[:-4], 3 * grads[-4:]])))


def test_remove_and_unflatten_restore_backpropagation():
    net, twin = pair(mlp())
    x, feedback = randn(4, 3), []
    for _ in range(2):
        handle = fp.feedback_alignment(net, generator=torch.Generator().manual_seed(5))
        feedback.append(net.state_dict()["0.weight_backward"])
        handle.remove(), handle.remove()
    assert_identical(*feedback)
    assert_close(gradient(probe(net(x)), net.flat_param), plain_gradient(twin, probe(twin(x))))
    fp.feedback_alignment(net), fp.direct_feedback(net, "1")
    assert_same_state(net.unflatten(), twin)


RULES = {
    "feedback": fp.feedback_alignment,
    "function": lambda net: fp.substitute(net, "*", backward=torch.sin),
    "custom": lambda net: fp.custom_backward(net, "2", rule=lambda native, g, x, w: native(g.tanh(), x, w * w)),
    "direct": lambda net: fp.direct_feedback(net, "1"),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("how", ["full", "recompute", "vmap"])
def test_the_meta_gradient_is_the_true_derivative_of_the_ruled_steps(rule, how):
    net, x = fp.flatten(mlp()), randn(4, 3)
    RULES[rule](net)

    def outer(w):
        def adapt(x):
            mode = "full" if how == "vmap" else how
            return fp.unroll(lambda v, x: probe(fp.call(net, v, x).sin()), w, [x, -x], fp.sgd(0.1), mode=mode).vector

        return probe(torch.vmap(adapt)(torch.stack([x, 2 * x])) if how == "vmap" else adapt(x))

    assert_derivative(outer, elsewhere(net))


@pytest.mark.parametrize("rule", RULES)
def test_a_second_derivative_outside_unroll_is_refused(rule):
    net = fp.flatten(mlp())
    RULES[rule](net)
    grad = gradient(probe(net(randn(4, 3))), net.flat_param, create_graph=True)
    with pytest.raises(RuntimeError, match=r"only inside fp\.unroll"):
        gradient(grad.sum(), net.flat_param)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return torch.ones(2), torch.ones(2, 2)


@pytest.mark.parametrize(
    "use",
    [lambda x, w: x @ w.T, lambda x, w: torch.einsum("i,oi", x, w), lambda x, w: F.linear(w, w), Opaque.apply],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_use_that_cannot_be_intercepted_is_named(use, frozen):
    class Model(nn.Linear):
        def forward(self, x):
            x = x.type_as(self.weight) + self.weight.new_zeros(self.weight.shape[1]) + self.weight.detach().norm()
            return use(x, self.weight) if self.training else super().forward(x)

    model = nn.Sequential(Model(2, 2))
    model[0].weight.requires_grad_(not frozen)
    net = fp.flatten(model)
    fp.feedback_alignment(net)
    net.eval()(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match=r"'0\.weight' has a backward rule"):
        net.train()(torch.ones(2)).sum().backward()


def run(net, handle):
    with handle:
        net(randn(3)).sum().backward()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda net: fp.feedback_alignment(net.flat_param), "net must be an nn.Module"),
        (lambda net: fp.feedback_alignment(nn.DataParallel(net)), "before wrapping"),
        (lambda net: fp.feedback_alignment(nn.Sequential(net)), "submodule '0' is a FlatModule"),
        (lambda net: fp.direct_feedback(nn.Sequential(net), "0.module.1"), "is a FlatModule, or is in one"),
        (lambda net: fp.feedback_alignment(net, "0.wieght"), "Did you mean"),
        (lambda net: fp.feedback_alignment(net, "0.bias"), "no real linear or convolution weight"),
        (lambda net: fp.feedback_alignment(net, fp.select("0.weight")[:1]), "whole parameters"),
        (lambda net: fp.substitute(net, "0"), "both None"),
        (lambda net: fp.substitute(net, forward=torch.sign), "selectors is empty"),
        (lambda net: fp.substitute(net, "0", forward="sign"), "forward must be"),
        (lambda net: fp.substitute(net, "*", forward=torch.sign, backward=randn(5, 3)), r"\(2, 5\), as '2.weight'"),
        (lambda net: run(net, fp.substitute(net, "0", backward=torch.t)), "the result of backward"),
        (lambda net: fp.custom_backward(net, "0", rule=None), "rule must be"),
        (lambda net: run(net, fp.custom_backward(net, "0", rule=lambda n, *a: n(*a)[:2])), "rule must return"),
        (lambda net: run(net, fp.custom_backward(net, "0", rule=lambda n, g, x, w: (x, w.T, g))), "grad_weight"),
    ],
)
def test_bad_input_changes_nothing(attempt, message):
    net, twin = pair(mlp())
    with pytest.raises((TypeError, ValueError), match=message):
        attempt(net)
    assert_same_state(net, twin)
    assert_identical(net(torch.ones(3).double()), twin(torch.ones(3).double()))


def test_two_rules_on_one_weight_and_computed_weights_are_refused():
    net = fp.flatten(mlp())
    fp.substitute(net, "0", backward=torch.sign)
    with pytest.raises(ValueError, match="already has a backward rule"):
        fp.feedback_alignment(net)
    with pytest.raises(ValueError, match="computed from other parameters"):
        fp.feedback_alignment(fp.flatten(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))))


def test_a_transposed_layer_as_in_gpt2():
    from transformers.pytorch_utils import Conv1D

    net, x, feedback, error = fp.flatten(Conv1D(2, 3).double()), randn(4, 3).requires_grad_(), randn(3, 2), randn(4, 2)
    fp.substitute(net, "weight", backward=feedback)
    net(x).backward(error)
    assert_close([x.grad, net.flat_param.grad], [error @ feedback.T, join([x.T @ error, error.sum(0)])])
