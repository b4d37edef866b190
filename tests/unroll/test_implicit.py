import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import flatparam as fp
from tests.device_thread import device_thread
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
    with pytest.raises(RuntimeError, match=r"did not converge.*exact=False"):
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


@pytest.mark.parametrize(
    ("name", "value"), [("damping", None), ("tolerance", "1e-5"), ("max_steps", 10.5), ("exact", "no")]
)
def test_an_option_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"{name} must be"):
        fp.implicit(lambda w, _: w.square().sum(), torch.zeros(2), None, **{name: value})


def ridge(data):
    """A loss over rows of features and a target, a captured penalty, and the minimiser in closed form."""
    penalty = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)

    def loss(w, rows):
        return (rows[:, 1:] @ w - rows[:, 0]).square().mean() + penalty * w.square().sum()

    x, y = data[:, 1:], data[:, 0]
    return loss, penalty, torch.linalg.solve(x.T @ x / len(x) + penalty * torch.eye(4).double(), x.T @ y / len(x))


@pytest.mark.parametrize("options", [{}, {"solver": "neumann", "lr": 0.2, "max_steps": 500}], ids=["cg", "neumann"])
@pytest.mark.parametrize("many_batches", [False, True])
def test_several_queries_and_many_batches(options, many_batches):
    data = randn(12, 5).requires_grad_()
    loss, penalty, exact = ridge(data)
    given = {"batches": iter(data.split(4))} if many_batches else {"batch": data}
    found = fp.implicit(loss, exact.detach(), tolerance=1e-10, **given, **options)
    # The first query is an eigenvector, so it converges before the others. The second is zero.
    eigenvector = torch.linalg.eigh(data[:, 1:].T @ data[:, 1:]).eigenvectors[:, 0].detach()
    queries = torch.stack([eigenvector, torch.zeros(4), 1e3 * randn(4), randn(4)])
    for query, is_batched in ((queries, True), (queries[3], False)):
        grad = partial(torch.autograd.grad, grad_outputs=query, retain_graph=True, is_grads_batched=is_batched)
        assert_close(grad(found, [data, penalty]), grad(exact, [data, penalty]))


def test_several_queries_on_the_backward_thread_of_a_gpu():
    data = randn(12, 5).requires_grad_()
    loss, penalty, exact = ridge(data)
    found = fp.implicit(loss, exact.detach(), batch=data, tolerance=1e-10)
    grad = partial(torch.autograd.grad, grad_outputs=randn(3, 4), retain_graph=True, is_grads_batched=True)
    with device_thread():
        assert_close(grad(found, [data, penalty]), grad(exact, [data, penalty]))


def test_batches_of_several_queries_are_refused():
    data = randn(12, 5).requires_grad_()
    loss, penalty, exact = ridge(data)
    found = fp.implicit(loss, exact.detach(), batch=data)
    grad = partial(torch.autograd.grad, found, penalty, is_grads_batched=True)
    with pytest.raises(RuntimeError, match="batches of batched gradients"):
        torch._vmap_internals._vmap(grad)(randn(2, 3, 4))


def test_many_batches_hold_the_activations_of_one():
    alive, most = weakref.WeakSet(), []

    class Marker:
        pass

    def loss(w, target):
        error = w - target
        error.grad_fn.metadata["marker"] = marker = Marker()
        alive.add(marker)
        most.append(len(alive))
        return error.square().sum()

    targets = randn(6, 3).requires_grad_()
    fp.implicit(loss, targets.detach().mean(0), batches=targets).sum().backward()
    assert_close(targets.grad, torch.full_like(targets, 1 / 6))
    assert max(most) == 1


def test_batches_and_vmap_are_checked():
    target = randn(2).requires_grad_()
    run = partial(fp.implicit, lambda w, t: (w - t).square().sum(), target.detach())
    with pytest.raises(TypeError, match="both batch and batches"):
        run(target, batches=[target])
    with pytest.raises(ValueError, match="batches is empty"):
        run(batches=[])
    best = run(target)
    with pytest.raises(RuntimeError, match="is_grads_batched=True"):
        torch.vmap(lambda query: torch.autograd.grad(best, target, query))(torch.eye(2).double())


def test_a_random_loss_is_refused():
    target = torch.ones(2, requires_grad=True)
    run = partial(fp.implicit, lambda w, t: (torch.rand(2) * (w - t)).square().sum(), torch.ones(2), target)
    with pytest.raises(RuntimeError, match="draws random numbers"):
        run()
    assert_close(gradient(run(exact=False).sum(), target), torch.ones(2))


@pytest.mark.parametrize("options", [{}, {"solver": "neumann", "lr": 0.1, "max_steps": 2000}], ids=["cg", "neumann"])
@pytest.mark.parametrize("many_batches", [False, True])
def test_a_vector_that_is_accepted_gives_the_minimisers_gradient(options, many_batches):
    data = randn(12, 5).requires_grad_()
    loss, penalty, exact = ridge(data)
    expected, direction, accepted = gradient(exact.square().sum(), penalty), randn(4), []
    given = {"batches": data.split(6)} if many_batches else {"batch": data}
    for distance in (1e-1, 1e-3, 1e-5):
        vector = exact.detach() + distance * exact.detach().norm() * direction / direction.norm()
        try:
            found = fp.implicit(loss, vector, **given, **options)
        except RuntimeError as error:
            assert "is not a minimiser" in str(error)  # noqa: PT017
        else:
            accepted.append(distance)
            assert_close(gradient(found.square().sum(), penalty), expected, rtol=1e-3, atol=0)
    assert accepted == [1e-5]


def test_a_minimiser_in_single_precision_and_one_at_zero_are_accepted():
    for target in (torch.randn(50, requires_grad=True), torch.zeros(50, requires_grad=True)):
        with torch.no_grad():
            best = fp.unroll(lambda w, t: (w - t).cosh().sum(), torch.ones(50), [target] * 60, fp.sgd(0.3)).vector
        found = fp.implicit(lambda w, t: (w - t).cosh().sum(), best, target)
        assert_close(gradient(found.sum(), target), torch.ones(50))


def test_exact_false_gives_a_truncated_series_at_any_vector():
    target = randn(3).requires_grad_()
    options = {"solver": "neumann", "lr": 0.1, "max_steps": 3, "exact": False}
    found = fp.implicit(lambda w, t: (w - t).square().sum() / 2, randn(3), target, **options)
    assert_close(gradient(found.sum(), target), torch.full_like(target, 1 - 0.9**3))


def test_a_distance_that_the_solver_has_not_found_is_not_trusted():
    curvature, target = torch.logspace(0, -8, 50, dtype=torch.float64), randn(50).requires_grad_()
    vector = target.detach() + 1e-8 / curvature
    with pytest.raises(RuntimeError, match="did not converge"):
        fp.implicit(lambda w, t: curvature @ (w - t).square(), vector, target, max_steps=5)


@pytest.mark.parametrize("largest", [3, 5, 6])
def test_features_of_very_different_scales(largest):
    (x, test), y = randn(2, 60, 10) * torch.logspace(0, largest, 10), randn(60)
    penalty = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    exact = torch.linalg.solve(x.T @ x / 60 + penalty * torch.eye(10), x.T @ y / 60)
    found = fp.implicit(lambda w, p: (x @ w - y).square().mean() + p * w.square().sum(), exact.detach(), penalty)
    assert_close(*[gradient((test @ w - y).square().mean(), penalty) for w in (found, exact)], rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("steps", [120, 400])
@pytest.mark.parametrize("seed", range(3))
def test_softmax_with_free_biases_which_has_a_direction_without_curvature(seed, steps, dtype):
    torch.manual_seed(seed)
    (x, test), y = torch.randn(2, 40, 4, dtype=dtype), torch.arange(40) % 3
    penalty = torch.tensor(0.1, dtype=dtype, requires_grad=True)

    def error(w, x):
        return F.cross_entropy(x @ w[3:].view(4, 3) + w[:3], y)

    def loss(w, penalty):
        return error(w, x) + penalty * w[3:].square().sum()

    unrolled = fp.unroll(loss, torch.zeros(15, dtype=dtype), [penalty] * steps, fp.sgd(1.0)).vector
    found = fp.implicit(loss, unrolled, penalty)
    assert_close(*[gradient(error(w, test), penalty, retain_graph=True) for w in (found, unrolled)], rtol=1e-3, atol=0)
    with pytest.raises(RuntimeError, match="no curvature"):
        found[:3].sum().backward()


def test_a_slope_without_curvature_is_no_minimum():
    with pytest.raises(RuntimeError, match="not a minimiser"):
        fp.implicit(lambda w, t: (w[0] - t).square() + 1e-3 * w[1], torch.ones(2), torch.ones((), requires_grad=True))
