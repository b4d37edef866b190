import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, gradient, mlp, probe, randn


class Ridge:
    def __init__(self):
        self.x, self.y = randn(12, 4).requires_grad_(), randn(12).requires_grad_()
        self.penalty = (1 + torch.rand(4, dtype=torch.float64)).requires_grad_()

    def loss(self, w, batch):
        return ((batch[0] @ w - batch[1]).square().sum() + (self.penalty * w * w).sum()) / 2

    def solve(self, extra=0.0):
        return torch.linalg.solve(self.x.T @ self.x + torch.diag(self.penalty + extra), self.x.T @ self.y)

    def implicit(self, **options):
        return fp.implicit(self.loss, self.solve(), (self.x, self.y), **options)

    def gradients(self, w):
        return torch.autograd.grad(probe(w), (self.x, self.y, self.penalty))


@pytest.mark.parametrize("options", [{}, {"solver": "neumann", "lr": 0.03, "max_steps": 1000}])
def test_equals_closed_form_ridge_regression(options):
    ridge = Ridge()
    found = ridge.implicit(tolerance=1e-12, **options)
    assert_identical(found, ridge.solve())
    assert_close(ridge.gradients(found), ridge.gradients(ridge.solve()))


def test_damping_adds_to_the_hessian():
    ridge = Ridge()
    assert_close(ridge.gradients(ridge.implicit(damping=2.0, tolerance=1e-12))[1], ridge.gradients(ridge.solve(2.0))[1])


def test_equals_a_long_unroll():
    net, x = fp.flatten(mlp()), randn(5, 3)

    def loss(w, x):
        return fp.call(net, w, x).square().mean() + (w - net.flat_param).square().sum()

    unrolled = fp.unroll(loss, net.flat_param, [x] * 80, fp.sgd(0.2)).vector
    found = fp.implicit(loss, unrolled, x, tolerance=1e-10)
    assert_close(gradient(probe(found), net.flat_param), gradient(probe(unrolled), net.flat_param))


def test_failures_are_loud():
    ridge = Ridge()
    with pytest.warns(RuntimeWarning, match="did not converge"):
        ridge.gradients(ridge.implicit(max_steps=1))
    with pytest.raises(RuntimeError, match="diverges"):
        ridge.gradients(ridge.implicit(solver="neumann", lr=10.0))
    with pytest.raises(RuntimeError, match="not a strict minimiser"):
        fp.implicit(lambda w, y: -(w - y).square().sum(), ridge.y, ridge.y).sum().backward()
    first = gradient(probe(ridge.implicit()), ridge.penalty, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient(first.sum(), ridge.penalty)
    with pytest.raises(RuntimeError, match="plain autograd"):
        torch.vmap(lambda _: ridge.implicit())(randn(2))


def test_a_zero_gradient_and_no_grad():
    ridge = Ridge()
    assert not gradient(0 * ridge.implicit().sum(), ridge.penalty).any()
    with torch.no_grad():
        assert not ridge.implicit().requires_grad


@pytest.mark.parametrize("options", [{"solver": "lu"}, {"solver": "neumann"}, {"lr": 0.1}, {"damping": -1}])
def test_bad_input(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Ridge().implicit(**options)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it at a graph break
def test_runs_eagerly_inside_compiled_code():
    ridge = Ridge()
    found = torch.compile(ridge.implicit, backend="aot_eager")(tolerance=1e-12)
    assert_close(ridge.gradients(found), ridge.gradients(ridge.solve()))


@pytest.mark.parametrize(("name", "value"), [("damping", None), ("tolerance", "1e-5"), ("max_steps", 10.5)])
def test_an_option_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"{name} must be a"):
        fp.implicit(lambda w, _: w.square().sum(), torch.zeros(2), None, **{name: value})
