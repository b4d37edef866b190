"""A recomputed step or block stands for just its own part of the graph, and has the effects of one run."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import assert_derivative, gradient, probe, randn

EXACT = ["full", "recompute"]


def wavy(w, batch):
    return (w * batch).sin().sum()


class AttachLoss(torch.autograd.Function):
    """The identity, which also sends a gradient of one to ``loss`` each time that its backward runs."""

    forward = staticmethod(lambda ctx, x, loss: x.clone())
    backward = staticmethod(lambda ctx, grad: (grad, grad.new_ones(())))


@pytest.mark.parametrize("mode", EXACT)
@pytest.mark.parametrize("container", ["list", "dict by keyword", "closure"])
def test_what_a_checkpointed_block_puts_into_a_container_counts_once(container, mode):
    def loss(w, _):
        found = {} if container == "dict by keyword" else []

        def block(w, into=found):
            into.update(penalty=w.pow(4).sum()) if isinstance(into, dict) else into.append(w.pow(4).sum())
            return w.sin()

        args = (found,) if container == "list" else ()
        kwargs = {"into": found} if container == "dict by keyword" else {}
        output = checkpoint(block, w, *args, use_reentrant=False, **kwargs)
        return output.sum() + sum(found.values() if isinstance(found, dict) else found)

    def step(w):
        return fp.unroll(loss, w, [None], fp.sgd(0.1), mode=mode).vector

    w = randn(4).requires_grad_()
    assert_close(step(w), w - 0.1 * (w.cos() + 4 * w**3))
    assert_derivative(lambda w: probe(step(w)), w)


@pytest.mark.parametrize("mode", EXACT)
def test_a_checkpoint_does_not_run_the_backward_of_what_it_captures(mode):
    def loss(w, _):
        memory = AttachLoss.apply(w.exp(), w.square().sum())
        return checkpoint(lambda h: h * memory * w, w.sin(), use_reentrant=False).sum()

    w = randn(4).requires_grad_()
    expected = w - 0.1 * gradient((w.sin() * w.exp() * w).sum() + w.square().sum(), w)
    assert_close(fp.unroll(loss, w, [None], fp.sgd(0.1), mode=mode).vector, expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("between", ["function", "hook"])
def test_a_step_does_not_run_the_backward_of_what_it_captures(between, create_graph):
    """The loss captures a leaf, and a tensor that was computed from it."""
    w, leaf = randn(4), randn(1).requires_grad_()

    def run(mode):
        if between == "hook":
            (middle := leaf * 2).register_hook(lambda grad: grad * 3)
        else:
            middle = AttachLoss.apply(leaf.exp(), leaf.square().sum())
        derived = middle.tanh()
        result = fp.unroll(lambda w, b: wavy(w, b * leaf) * derived.sum(), w, [1.0] * 4, fp.sgd(0.1), mode=mode)
        return gradient(probe(result.vector), leaf, create_graph=create_graph)

    assert_close(run("recompute"), run("full"))


@pytest.mark.parametrize("where", ["a long tensor", "a float argument"])
def test_a_loop_variable_that_only_the_gradient_depends_on_is_noticed(where):
    delta, scale = torch.zeros(2**16 + 1, requires_grad=True), 0.5

    def loss(w, _):
        zeros = torch.zeros_like(delta)
        change = delta * (zeros + scale) if where == "a long tensor" else torch.add(zeros, delta, alpha=scale)
        return wavy(w, 1 + change.sum())

    result = fp.unroll(loss, torch.ones(4), range(3), fp.sgd(0.1), mode="recompute")
    scale = 2.5
    with pytest.raises(RuntimeError, match="a loop variable"):
        result.vector.sum().backward()


def test_a_long_strided_start_is_no_mismatch():
    matrix, batches = torch.randn(40_000, 2, requires_grad=True), torch.randn(3, 40_000)
    found, expected = (
        gradient(fp.unroll(wavy, matrix[:, 0], batches, fp.adam(0.1, eps_root=1e-3), mode=mode).vector.sum(), matrix)
        for mode in EXACT
    )
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_loss_that_makes_its_batch_require_grad_is_no_mismatch():
    def loss(w, x):
        return gradient(wavy(w, x.requires_grad_()), x, create_graph=True).square().sum()

    batches = randn(3, 4)
    assert_derivative(
        lambda w: probe(fp.unroll(loss, w, [x.clone() for x in batches], fp.sgd(0.1), mode="recompute").vector),
        randn(4),
    )


def test_a_step_that_cannot_be_replaced_keeps_its_graph_and_says_so():
    data = randn(4).requires_grad_()

    def loss(w, _):
        return wavy(w, checkpoint(torch.cos, data, use_reentrant=True))

    def run(mode):
        data.grad = None
        probe(fp.unroll(loss, torch.ones(4).double(), range(3), fp.adam(0.1), mode=mode).vector).backward()
        return data.grad

    with pytest.warns(RuntimeWarning, match="keeps the activations"):
        assert_close(run("recompute"), run("full"))


def test_batched_queries_with_a_vector_from_the_pool():
    net, x = fp.flatten(nn.Sequential(nn.Linear(400, 400), nn.Tanh()).double()), randn(4, 400)
    start = (1.5 * net.flat_param.detach()).requires_grad_()
    end = fp.unroll(lambda w, x: probe(fp.call(net, w, x)), start, [x] * 2, fp.sgd(0.1), mode="recompute").vector
    queries = randn(2, len(start))
    expected = torch.stack([gradient(end, start, grad_outputs=query, retain_graph=True) for query in queries])
    assert_close(gradient(end, start, grad_outputs=queries, is_grads_batched=True), expected)


@pytest.mark.parametrize("first_use", [0, 1, 2, 4])
def test_a_computed_tensor_may_be_captured_from_any_step_on(first_use):
    start, logits, runs = randn(3).requires_grad_(), randn(3).requires_grad_(), []

    def meta_gradient(mode):
        scales = logits.softmax(0)

        def loss(w, index):
            runs.append(index)
            return (w.sin() * (scales if index >= first_use else 1)).sum()

        vector = fp.unroll(loss, start, range(7), fp.adam(0.1), mode=mode).vector
        runs.clear()
        return torch.autograd.grad(probe(vector), [start, logits])

    assert_close(meta_gradient("full"), meta_gradient("recompute"))
    assert len(set(runs)) >= 6  # at most one step has kept its graph


@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_a_checkpointed_block_that_reads_another_entry_of_equal_value_is_refused(mode):
    scales, epoch = torch.ones(2, requires_grad=True), 0

    def loss(w, _):
        return checkpoint(lambda w: w.square().sum() * scales[epoch], w, use_reentrant=False)

    vector = fp.unroll(loss, torch.ones(2), range(2), fp.sgd(0.1), mode=mode).vector
    epoch = 1
    with pytest.raises(RuntimeError, match="another result"):
        vector.sum().backward()


def test_a_replay_that_differentiates_the_other_operand_is_refused():
    a, b, first = torch.tensor(2.0, requires_grad=True), torch.tensor(1.0, requires_grad=True), True

    def loss(w, _):
        return ((a - b.detach() if first else a.detach() - b) * w * w).sum()

    vector = fp.unroll(loss, torch.ones(2), range(2), fp.sgd(0.1), mode="recompute").vector
    first = False
    with pytest.raises(RuntimeError, match="another result"):
        vector.sum().backward()


@pytest.mark.parametrize("steps", [1, 3])
def test_a_captured_tensor_may_be_replaced_by_one_of_equal_value(steps):
    scales, start = torch.ones(2, dtype=torch.float64, requires_grad=True), randn(3)

    def meta_gradient(mode):
        vector = start
        for scale in scales.unbind():
            loss = lambda w, _: scale * w.sin().sum()  # noqa: B023, E731
            vector = fp.unroll(loss, vector, range(steps), fp.sgd(0.1), mode=mode).vector
        return torch.autograd.grad(probe(vector), scales)

    assert_close(meta_gradient("recompute"), meta_gradient("full"))
