"""``grouped`` steps many tensors as one vector. The oracle is each tensor stepped alone."""

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from flatparam._optim import joined
from tests.helpers import elsewhere, mlp, probe, randn

SHARED_ADAM = fp.adam(0.01, amsgrad=True)
# Each gives the rule for tensor number ``i`` of four, and the sizes of the sets that are stepped together.
CASES = {
    "one rule": (lambda i, rates: SHARED_ADAM, [4]),
    "equal rules": (lambda i, rates: fp.sgd(0.1, momentum=0.9, weight_decay=0.1), [4]),
    "two rates": (lambda i, rates: fp.rmsprop(0.01 * (1 + i % 2), centered=True), [2, 2]),
    "a learned rate each": (lambda i, rates: fp.adamw(rates[i]), [4]),
    "learned schedules": (lambda i, rates: fp.adam(lambda step: rates[i] / (1 + step)), [4]),
    "a rate for each column": (lambda i, rates: fp.sgd(rates[i] * torch.arange(1, [4, 6, 6, 3][i])), [4]),
    "a learned momentum each": (lambda i, rates: fp.sgd(0.1, momentum=rates[i]), [1] * 4),
    "clipped alone": (lambda i, rates: fp.clip(fp.sgd(0.1), 0.01), [1] * 4),
}


@pytest.mark.parametrize("mode", ["full", "recompute"])
@pytest.mark.parametrize("case", CASES)
def test_it_equals_each_tensor_alone(case, mode, monkeypatch):
    make_rule, expected_sizes = CASES[case]
    net, x = fp.flatten(mlp()), randn(4, 3)
    start, rates = elsewhere(net), torch.tensor([0.01, 0.02, 0.03, 0.04], dtype=torch.float64, requires_grad=True)

    def loss(w, _):
        return probe(fp.call(net, w, x).sin())

    def results(vector, states):
        moments = [value for state in states for value in state.values() if value.requires_grad]
        outer = probe(vector) + sum(map(probe, moments))
        return vector, states, torch.autograd.grad(outer, [start, rates], materialize_grads=True)

    def alone():
        rules = [make_rule(i, rates) for i in range(4)]
        vector, states = start, [r.init(w) for r, w in zip(rules, net.layout.unpack(start).values(), strict=True)]
        for _ in range(3):
            (grad,) = torch.autograd.grad(loss(vector, None), vector, create_graph=True)
            inputs = zip(rules, *(net.layout.unpack(each).values() for each in (vector, grad)), states, strict=True)
            moved, states = zip(*[rule.step(*arguments) for rule, *arguments in inputs], strict=True)
            vector = torch.cat([each.flatten() for each in moved])
        return results(vector, list(states))

    sizes, step_as_one = [], joined._update_as_one
    monkeypatch.setattr(
        joined, "_update_as_one", lambda steps, *rest: sizes.append(len(steps)) or step_as_one(steps, *rest)
    )
    rule = fp.grouped(net, [(name, make_rule(i, rates)) for i, name in enumerate(net.layout.shapes)])
    result = fp.unroll(loss, start, range(3), rule, mode=mode)
    assert sizes == 3 * expected_sizes
    assert_close(results(result.vector, list(result.state["parts"].values())), alone())


def test_tensors_whose_states_are_of_different_ages_keep_their_own_counts():
    net, adam = fp.flatten(mlp(3, 2)), fp.adam(0.1)
    rule, vector, grad = fp.grouped(net, [("*", adam)]), randn(8), randn(8)
    state = rule.step(vector, randn(8), rule.init(vector))[1]
    state["parts"]["0.bias@6"] = adam.init(vector[6:])
    moved, state = rule.step(vector, grad, state)
    assert_close(moved[6:], adam.step(vector[6:], grad[6:], adam.init(vector[6:]))[0])
    assert [float(part["step"]) for part in state["parts"].values()] == [2, 1]


@pytest.mark.parametrize("snapshots", [2, 4])
def test_a_joined_vector_that_is_long_enough_for_chunks(snapshots):
    net, x = fp.flatten(mlp(150, 150, 150)), randn(2, 150)
    start, adam = elsewhere(net), fp.adamw(0.01, eps_root=1e-6)

    def run(rule, **options):
        end = fp.unroll(lambda w, _: probe(fp.call(net, w, x)), start, range(4), rule, **options).vector
        return end, torch.autograd.grad(probe(end), start)

    assert_close(run(fp.grouped(net, [("*", adam)]), mode="recompute", snapshots=snapshots), run(adam))


def test_only_so_many_entries_are_joined_at_a_time(monkeypatch):
    sizes, update_as_one = [], joined._update_as_one
    monkeypatch.setattr(joined, "_MAX_JOINED_NUMEL", 20)
    monkeypatch.setattr(
        joined, "_update_as_one", lambda each, *rest: sizes.append(len(each)) or update_as_one(each, *rest)
    )
    adam, vector, grad = fp.adam(0.1), randn(32), randn(32)
    rule = fp.grouped(fp.flatten(mlp()), [("*", adam)])
    assert_close(rule.step(vector, grad, rule.init(vector))[0], adam.step(vector, grad, adam.init(vector))[0])
    assert sizes == [2, 2]
