"""A compiled loop is one node, and skips the compiler's guards only where they cannot fail."""

import gc
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import flatparam as fp
from flatparam._torch.autograd import walk
from flatparam._unroll.graphed.compiler import CompilingTracer
from tests.helpers import compilers_warnings, elsewhere, gradient, normed, probe, randn
from tests.unroll.compiled.test_compiled import Anchored, simple

pytestmark = compilers_warnings


@pytest.fixture
def guarded(monkeypatch):
    """The steps that have gone through the compiler's guards."""
    steps, run = [], CompilingTracer.trace
    monkeypatch.setattr(
        CompilingTracer, "trace", lambda self, step, *args: steps.append(step) or run(self, step, *args)
    )
    return steps


@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_the_graph_does_not_grow_and_the_guards_run_once(mode, guarded):
    net = fp.flatten(normed())

    def node_count(steps):
        result = fp.unroll(
            lambda w, x: fp.call(net, w, x).sin().sum(),
            elsewhere(net),
            randn(steps, 4, 3),
            fp.adam(),
            mode=mode,
            compile=True,
        )
        return len(walk([result.vector.grad_fn], lambda edge: True).nodes)

    assert node_count(2) == node_count(20)
    assert guarded == [0, 0]


def agrees_with_eager(make_arguments):
    """``make_arguments`` gives the loss, the batches, the rule and any options afresh."""
    start, results = randn(3).requires_grad_(), []
    for compile in (True, False):
        loss, batches, rule, options = make_arguments()
        vector = fp.unroll(loss, start, batches, rule, compile=compile, **options).vector
        results.append((vector, gradient(probe(vector), start)))
    assert_close(*results)


@pytest.mark.parametrize("where", ["on_step", "batches", "weight"])
def test_the_users_code_between_the_steps_may_change_the_loss(where):
    data, scales = randn(5, 3), randn(5)

    def arguments():
        now = {"scale": scales[0], "calls": 0}

        def change(result):
            now["calls"] += 1
            now["scale"] = scales[now["calls"] // 3]
            return result

        batches = map(change, data) if where == "batches" else data
        options = {"on_step": {"on_step": lambda _: change(None)}, "weight": {"weight": lambda _: change(1)}}
        return lambda w, x: simple(w, x) * now["scale"], batches, fp.sgd(0.1), options.get(where, {})

    agrees_with_eager(arguments)


def test_a_schedule_is_the_users_code_too(guarded):
    fp.unroll(simple, randn(3), randn(3, 3), fp.clip(fp.sgd(lambda step: 0.1), 1.0), compile=True)
    assert guarded == [0, 1, 2]


def test_a_loss_that_changes_pythons_objects_runs_at_every_step():
    data, first, second = randn(6, 3), randn(3), randn(3)

    def rotating():
        queue = [first, first, first, second]

        def loss(w, x):
            queue.append(queue.pop(0))
            return simple(w, x * queue[0])

        return loss, data, fp.sgd(0.1), {}

    def swapping():
        held = {"now": first, "next": second}

        def loss(w, x):
            held["now"], held["next"] = held["next"], held["now"]
            return simple(w, x * held["now"])

        return loss, data, fp.sgd(0.1), {}

    agrees_with_eager(rotating)
    agrees_with_eager(swapping)


@dataclass
class Batch:
    x: torch.Tensor


def test_batches_that_a_binding_could_mistake():
    x, y, rates = randn(3), randn(3), list(randn(2).sigmoid())
    agrees_with_eager(lambda: (lambda w, batch: simple(w, batch) + simple(w, 2 * x), [x, x, y], fp.sgd(0.1), {}))
    agrees_with_eager(lambda: (lambda w, pair: simple(w, pair[0] - 2 * pair[1]), [(x, x), (x, y)], fp.sgd(0.1), {}))
    agrees_with_eager(lambda: (lambda w, batch: simple(w, batch.x), [Batch(x), Batch(y)], fp.sgd(0.1), {}))
    agrees_with_eager(lambda: (lambda w, b: simple(w, x) * (1 + (b is True)), [1, True, 1], fp.sgd(0.1), {}))
    agrees_with_eager(lambda: (lambda w, b: simple(w, b) * rates[0], [x, y], [fp.sgd(rate) for rate in rates], {}))


def test_a_later_rule_that_makes_its_state_from_the_vector():
    data = randn(4, 3)
    agrees_with_eager(lambda: (simple, data, [fp.sgd(0.1)] * 2 + [Anchored()] * 2, {}))


def recurrent(w, x, hidden):
    hidden = (w * x + hidden * torch.rand(3)).tanh()
    return hidden.square().sum(), hidden, hidden.sum()


def test_any_schedule_of_steps_and_snapshots(tmp_path):
    @given(
        st.lists(st.sampled_from([1, 3]), min_size=1, max_size=6),
        st.sampled_from([{}, {"mode": "recompute", "snapshots": 2}, {"mode": "recompute", "offload": tmp_path}]),
        st.sets(st.sampled_from(["vector", "carry", "aux", "state"]), min_size=1),
        st.sets(st.integers(0, 3), min_size=1),
    )
    def check(counts, options, used, wanted):
        start, hidden, rate = randn(3).requires_grad_(), randn(3).requires_grad_(), torch.tensor(0.1).requires_grad_()
        batches = [x.requires_grad_() for x in randn(sum(counts), 3)]
        inputs = [[start, hidden, rate, batches[-1]][i] for i in sorted(wanted)]

        def grads(**options):
            torch.manual_seed(1)
            rule = fp.adam(rate, eps_root=0.1)
            result = fp.unroll(
                recurrent, start, batches, rule, carry=hidden, has_aux=True, accumulate=counts, **options
            )
            outer = sum(probe(result.state["exp_avg"] if name == "state" else getattr(result, name)) for name in used)
            twice = [
                torch.autograd.grad(outer, inputs, retain_graph=keep, materialize_grads=True) for keep in (True, False)
            ]
            return twice, torch.rand(1)

        assert_close(grads(compile=True, **options), grads())

    check()


def test_callbacks_and_bars_follow_the_backward_pass(capsys):
    start, seen = randn(3).requires_grad_(), []
    options = {"mode": "recompute", "on_backward": seen.append, "progress": True, "compile": True}
    vector = fp.unroll(simple, start, randn(4, 3), fp.sgd(0.1), **options).vector
    vector.sum().backward()
    assert seen == [3, 2, 1, 0]
    assert "backward: 100%" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="second time"):
        vector.sum().backward()


def test_a_change_to_an_early_batch_is_found():
    data, start = randn(70, 3), randn(3).requires_grad_()
    vector = fp.unroll(simple, start, [x.clone() for x in data[:2]] + list(data[2:]), fp.sgd(0.01), compile=True).vector
    data.data[3] += 1
    with pytest.raises(RuntimeError, match="step 3 ran again"):
        vector.sum().backward()


@pytest.mark.parametrize("what", ["an activation", "the batch"])
def test_a_tensor_that_is_put_aside_has_its_value_and_refuses_a_gradient(what):
    kept, start, data = {}, randn(3).requires_grad_(), randn(3, 3).requires_grad_()

    def loss(w, x):
        kept["tensor"] = w * x if what == "an activation" else x
        return simple(w, x)

    run = partial(fp.unroll, loss, start, list(data), fp.sgd(0.1))
    expected, value = gradient(probe(run().vector), data), kept["tensor"].detach()
    outer = probe(run(compile=True).vector)
    assert_close(kept["tensor"], value)
    assert_close(gradient(outer, data, retain_graph=True), expected)
    with pytest.raises(RuntimeError, match=r"put aside.*has_aux"):
        gradient(outer + kept["tensor"].sum(), start)


def test_results_that_their_callback_holds_are_collected():
    class Experiment:
        def report(self, step):
            pass

    fp.unroll(simple, randn(3).requires_grad_(), randn(1, 3), fp.adam(), compile=True)  # compiling keeps its frames
    experiment, batch = Experiment(), randn(3)
    options = {"mode": "recompute", "on_backward": experiment.report, "compile": True}
    experiment.result = fp.unroll(simple, randn(3).requires_grad_(), [batch] * 2, fp.adam(), **options)
    references = weakref.ref(experiment), weakref.ref(batch)
    del experiment, options, batch
    gc.collect()
    assert [reference() for reference in references] == [None, None]


class Counting:
    def init(self, vector):
        return {"step": torch.zeros(())}

    def step(self, vector, grad, state):
        state["step"] += 1
        return vector - 0.1 * grad / (1 + state["step"]), state


def test_a_rule_may_write_to_its_state_but_not_to_its_own_tensors():
    data = randn(4, 3)
    agrees_with_eager(lambda: (simple, data, Counting(), {}))

    class Forgetful(Counting):
        own = {"step": torch.zeros(())}  # noqa: RUF012

        def step(self, vector, grad, state):
            return Counting.step(self, vector, grad, self.own)[0], state

    with pytest.raises(RuntimeError, match="in the rule's state"):
        fp.unroll(simple, randn(3), data, Forgetful(), compile=True)


def test_a_state_inside_an_object_is_refused():
    class Momentum:
        def init(self, vector):
            return Batch(torch.zeros_like(vector))

        def step(self, vector, grad, state):
            return vector - state.x, Batch(grad)

    with pytest.raises(TypeError, match="inside an object"):
        fp.unroll(simple, randn(3), randn(2, 3), Momentum(), compile=True)
