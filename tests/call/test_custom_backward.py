"""Model code that runs in the backward pass gets the weights of its call."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torchdiffeq
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import (
    assert_derivative,
    elsewhere,
    gradient,
    load,
    mlp,
    pair,
    plain_gradient,
    probe,
    randn,
    slow_case,
)


class Rerun(torch.autograd.Function):
    """A hand-written checkpoint. Without ``weights`` it sends their gradients by a backward pass of its own."""

    @staticmethod
    def forward(ctx, block, x, *weights):
        ctx.block, ctx.weights = block, weights
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.block(x)
        if ctx.weights:
            return None, *torch.autograd.grad(output, (x, *ctx.weights), grad)
        output.backward(grad)
        return None, x.grad


class Field(nn.Linear):
    def forward(self, time, x):
        return super().forward(x).tanh()


def integrate(solver, block, x):
    return solver(block, x, torch.tensor([0.0, 1.0]).double(), method="rk4", options={"step_size": 0.5})[-1]


def in_a_thread(block, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(checkpoint, block, x, use_reentrant=False).result()


class Model(nn.Module):
    def __init__(self, block, run):
        super().__init__()
        self.first, self.block, self.run = nn.Linear(3, 3), block, run
        self.double()

    def forward(self, x):
        return self.run(self.block, self.first(x))


MODELS = {
    "with weights": lambda: Model(mlp(), lambda block, x: Rerun.apply(block, x, *block.parameters())),
    "adjoint": lambda: Model(Field(3, 3), lambda block, x: integrate(torchdiffeq.odeint_adjoint, block, x)),
    "thread": lambda: Model(mlp(), in_a_thread),
    "nested backward": lambda: Model(mlp(), Rerun.apply),
}


@pytest.mark.parametrize("name", MODELS)
def test_backward_equals_the_plain_models(name):
    (net, twin), x = pair(MODELS[name]()), randn(4, 3)
    vectors = [elsewhere(net), elsewhere(net)]
    (probe(net(x)) + sum(probe(fp.call(net, vector, x)) for vector in vectors)).backward()
    for vector in (net.flat_param, *vectors):
        load(twin, vector).zero_grad()
        probe(twin(x)).backward()
        assert_close(vector.grad, net.layout.pack([p.grad for p in twin.parameters()]))


@pytest.mark.parametrize("name", ["with weights", "adjoint", "thread"])
def test_autograd_grad_and_a_split(name):
    (net, twin), x = pair(MODELS[name]()), randn(4, 3)
    leaves = net.split(fp.select("*")[:1])
    expected = torch.autograd.grad(probe(twin(x)), list(twin.parameters()))
    assert_close(torch.autograd.grad(probe(net(x)), leaves), [grad[:1] for grad in expected])
    vector = elsewhere(net)
    assert_close(gradient(probe(fp.call(net, vector, x)), vector), plain_gradient(twin, probe(load(twin, vector)(x))))


def test_a_forward_pass_that_differentiates_by_a_split_weight():
    def saliency(block, x):
        return torch.autograd.grad(block(x).sum(), block.weight, materialize_grads=True)[0]

    net = fp.flatten(Model(nn.Linear(3, 3), saliency))
    net.split(fp.select("block.weight")[:1])
    with pytest.raises(RuntimeError, match="only a slice"):
        net(randn(3))


def meta_loss(net):
    def loss(w, x):
        return probe(fp.call(net, w, x).sin())

    x = randn(4, 3)
    return lambda w: loss(fp.unroll(loss, w, [x], fp.sgd(0.1)).vector, x)


@pytest.mark.parametrize(
    ("name", "message"),
    [("with weights", "no graph"), ("adjoint", "no graph"), ("nested backward", r"calls \.backward")],
)
def test_a_second_derivative_that_would_lack_terms_is_refused(name, message):
    net = fp.flatten(MODELS[name]())
    with pytest.raises(RuntimeError, match=message):
        gradient(meta_loss(net)(net.flat_param), net.flat_param)


def test_an_ode_without_the_adjoint_has_one():
    net = fp.flatten(Model(Field(3, 3), lambda block, x: integrate(torchdiffeq.odeint, block, x)))
    assert_derivative(meta_loss(net), elsewhere(net))


def test_a_backward_hook_that_reads_the_layers_weight_is_loud():
    net = fp.flatten(mlp())
    net.module[2].register_full_backward_hook(lambda layer, _, grads: (grads[0] @ layer.weight.sign(),))
    with pytest.raises(RuntimeError, match=r"'2\.weight'"):
        fp.call(net, elsewhere(net), randn(4, 3)).sum().backward()


@pytest.mark.filterwarnings("ignore")  # the compiler's own, at each graph break
@pytest.mark.parametrize("name", ["with weights", slow_case("adjoint")])
def test_under_the_compiler(name):
    torch.compiler.reset()
    (net, twin), x = pair(MODELS[name]()), randn(4, 3)
    output = torch.compile(net, backend="eager")(x)
    assert_close(gradient(probe(output), net.flat_param), plain_gradient(twin, probe(twin(x))))
    output = torch.compile(lambda w: fp.call(net, w, x), backend="eager")(vector := elsewhere(net))
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(load(twin, vector)(x))))


def test_an_error_in_a_custom_backward_names_the_function():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad[99])

    net = fp.flatten(Model(mlp(3, 3), lambda block, x: Broken.apply(block(x))))
    with pytest.raises(IndexError, match=r"Broken\.backward"):
        net(randn(2, 3)).sum().backward()


def test_a_hand_written_checkpoint_of_weights_that_a_split_has_frozen():
    net = fp.flatten(Model(mlp(3, 3), lambda block, x: Rerun.apply(block, x, *block.parameters())))
    net.split(fp.select("block.0.weight")[0])
    with pytest.raises(RuntimeError, match=r"Rerun\.backward .* a split has frozen.*use_reentrant=False"):
        net(randn(2, 3)).sum().backward()


def check_meta_gradient(square):
    net, x = fp.flatten(Model(mlp(3, 3), lambda block, x: square(block(x)))), randn(2, 3)

    def loss(w, x):
        return fp.call(net, w, x).sum()

    assert_derivative(lambda w: probe(fp.unroll(loss, w, [x] * 2, fp.sgd(0.1)).vector), elsewhere(net))


@pytest.mark.parametrize("has_graph", [False, True])
def test_the_second_derivative_of_a_custom_op(has_graph):
    schema = "(Tensor x) -> Tensor"
    square = torch.library.custom_op(f"tests::square_{has_graph}", lambda x: x * x, mutates_args=(), schema=schema)

    def backward(ctx, grad):
        with torch.set_grad_enabled(has_graph and torch.is_grad_enabled()):
            return 2 * grad * ctx.saved_tensors[0]

    square.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    with nullcontext() if has_graph else pytest.raises(RuntimeError, match="have no graph"):
        check_meta_gradient(lambda x: square(x).sin())
    with nullcontext() if has_graph else pytest.raises(RuntimeError, match="has no graph"):  # under a linear loss
        check_meta_gradient(square)


@pytest.mark.parametrize("saves_input", [True, False])
def test_a_function_without_a_second_derivative_outside_any_call(saves_input):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x if saves_input else x.clone())
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    def loss(w, target):
        return Square.apply(w).sum() + (w - target).square().sum()

    target = torch.tensor([3.0], requires_grad=True)
    with pytest.raises(RuntimeError, match=r"Square\.backward gives gradients that have no graph"):
        fp.implicit(loss, torch.tensor([1.5]), target).backward()


def test_a_backward_hook_that_reads_a_weight_is_refused_however_many_calls_come_between():
    class Hooked(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            output.register_hook(lambda grad: grad * self.weight.detach().sum())
            return output

    net, other, x = fp.flatten(Hooked(2, 1)), fp.flatten(nn.Linear(2, 1)), torch.ones(2)
    loss = fp.call(net, elsewhere(net), x).sum()
    for _ in range(4100):
        fp.call(other, other.flat_param, x)
    with pytest.raises(RuntimeError, match="read outside"):
        loss.backward()
