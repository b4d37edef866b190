"""``StoredRun`` against one ``unroll``."""

import collections
import itertools
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_derivative, assert_identical, probe, randn
from tests.launch import run_module
from tests.unroll.stored_program import EVERY, STEPS, Program


@pytest.mark.parametrize(
    "options",
    [{}, {"every": 1}, {"every": None}, {"mode": "full"}, {"snapshots": 1}, {"mask": torch.arange(32) % 3 > 0}],
    ids=str,
)
def test_equals_one_unroll(options, tmp_path):
    program = Program()
    run = program.stored(tmp_path, **options)
    after = torch.rand(1)
    found = run.vector, run.losses, run.grad(program.queries, program.inputs)
    program = Program()
    assert_close(found, program.expected(mask=options.get("mask")))
    assert_identical(torch.rand(1), after)
    assert not list(tmp_path.glob("grad*"))


def loss(w, x):
    return (x * w).sum().sin()


def test_a_scalar_query_a_given_state_and_a_list_of_rules(tmp_path):
    data, start, folders = randn(7, 4), randn(4), (tmp_path / str(i) for i in itertools.count())

    def arguments(rate):
        first = fp.unroll(loss, start, data[:1], fp.sgd(rate, 0.9))
        rules = [fp.sgd(rate, 0.9)] * 2 + [fp.adam(rate, eps_root=0.1)] * 3 + [fp.rmsprop(rate, eps_root=0.1)]
        return (loss, first.vector, data[1:], rules), first.state

    def outer(rate):
        args, state = arguments(rate)
        return probe(fp.unroll(*args, state=state).vector)

    rate = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    args, state = arguments(rate)
    with torch.no_grad():
        run = fp.StoredRun(next(folders), *args, state=state, every=2)
        (found,) = run.grad(probe, [rate])
    assert_derivative(outer, rate, found)
    assert_close(run.state, fp.unroll(*args, state=state).state)


@pytest.mark.parametrize("size", [4, 2**19])  # Adam steps the long one in place
def test_training_gives_the_bits_of_a_recorded_run_and_leaves_the_state_alone(size, tmp_path):
    def loss(w, x):
        return torch.nn.functional.silu(x * w).sum()  # its gradient rounds otherwise without a graph

    arguments = loss, torch.randn(size), torch.randn(5, size), fp.adam(0.1)
    state = fp.unroll(*arguments).state
    expected = fp.unroll(*arguments, state=state, mode="recompute")
    run = fp.StoredRun(tmp_path, *arguments, state=state, every=3)
    assert_identical((run.vector, run.state, state), (expected.vector, expected.state, fp.unroll(*arguments).state))


@pytest.mark.parametrize("verify", [True, False])
def test_a_finished_run_answers_without_training(verify, tmp_path):
    first, calls = Program().results(tmp_path), []
    program = Program(lambda: calls.append(None))
    run = program.stored(tmp_path, verify=verify)
    assert len(calls) == 1  # the first batch, to find the modules and the tensors that the loss uses
    program.net.flat_param.detach().zero_()
    assert_identical(run.grad(program.queries, program.inputs), first[2])
    calls.clear()
    assert_identical((run.vector, run.losses), first[:2])
    assert not calls, "grad has checked every stretch"
    run.vector.zero_()
    assert_identical(run.grad(program.queries, program.inputs), first[2])


@pytest.mark.parametrize("name", ["vector", "state", "carry", "losses"])
@pytest.mark.parametrize("verify", [True, False])
def test_reading_a_result_first_runs_the_stored_steps_once(name, verify, tmp_path):
    expected, calls = getattr(Program().stored(tmp_path), name), []
    program = Program(lambda: calls.append(None))
    run = program.stored(tmp_path, verify=verify)
    program.net.eval()
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert_identical((getattr(run, name), len(run.losses)), (expected, STEPS))
    assert len(calls) == 1 + verify * 2 * STEPS
    assert_identical(torch.get_rng_state(), before)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("verify", [False, True])
def test_after_an_interruption_at_most_one_stretch_is_repeated(verify, tmp_path):
    def run(folder, limit):
        calls = itertools.count(1)

        def count():
            if next(calls) == limit:
                raise Killed

        try:
            return Program(count).results(folder, verify=verify), next(calls) - 1
        except Killed:
            return None, limit

    expected, total = run(tmp_path / "whole", None)
    for limit in (7, 13, 14, 26, total):
        _, before = run(tmp_path / str(limit), limit)
        found, after = run(tmp_path / str(limit), None)
        assert_identical(found, expected)
        # A step has two batches. Its backward pass runs them again, and one twice.
        # To verify, the stored steps run forward: once for the vector, and again if a backward pass has finished them.
        checks = 1 + verify * 2 * (STEPS + (STEPS - EVERY) * (limit > 2 * STEPS + 1))
        assert before + after - total <= EVERY * (2 if limit <= 2 * STEPS + 1 else 5) + checks


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs SIGKILL")
def test_sigkill_at_any_moment(tmp_path, slow):
    events = range(0, 120, 1 if slow else 7)
    codes = list(map(int, run_module("tests.unroll.stored_program", tmp_path, *events).split()))
    assert set(codes[:10]) == {-signal.SIGKILL}
    assert codes[-1] == 0, "the events go beyond the program's end"
    expected = Program().results(tmp_path / "whole")
    for event in events:
        assert_identical(Program().results(tmp_path / str(event)), expected)
        # A kill right after the last file leaves the empty lock, which readers of a finished run do not touch.
        assert set(os.listdir(tmp_path / str(event))) - {".start.rank0.pt.lock"} == set(os.listdir(tmp_path / "whole"))


def other_loss(program):
    program.decay.data += 1


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda program: program.net.flat_param.data.add_(1), {}, "for vector"),
        (lambda program: program.batches[4][0].add_(1), {}, "for batches"),
        (lambda program: program.batches.pop(), {}, r"for len\(batches\)"),
        (lambda program: None, {"every": 2}, "for every"),
        (lambda program: None, {"accumulate": 1}, "for accumulate"),
        (lambda program: program.net.eval(), {}, "steps 0 to 2 do not end at start-000001"),
        (lambda program: torch.manual_seed(1), {}, "state of torch's random generator"),
        (lambda program: random.seed(1), {}, "state of Python's random generator"),
        (lambda program: np.random.seed(1), {}, "state of NumPy's random generator"),
        (other_loss, {}, "steps 0 to 2 do not end at start-000001"),
    ],
)
def test_a_folder_from_another_run_is_named_and_left_alone(change, options, message, tmp_path):
    Program().stored(tmp_path)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    change(program := Program())
    with pytest.raises(ValueError, match=f"{tmp_path} holds another run.*{message}"):
        program.results(tmp_path, **options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_another_rate_is_noticed_despite_a_warm_up_from_zero(tmp_path):
    Program().stored(tmp_path, every=10)
    with pytest.raises(ValueError, match="holds another run"):
        Program(lr=0.06).results(tmp_path, every=10)


def test_a_late_change_of_a_schedule_or_of_an_indexed_tensor_is_noticed(tmp_path):
    data, kept, seen = randn(8, 4), torch.ones(8), torch.zeros(8)

    def looking_up(w, index):
        seen[index] += 1
        return kept[index] * loss(w.sin()[:4], data[index])

    def run(late_rate=0.1):
        rule = fp.clip(fp.sgd(lambda step: 0.1 if step < 6 else late_rate), 1.0)
        return fp.StoredRun(tmp_path, looking_up, data[0], range(8), rule, every=4).vector

    assert_identical(run(), run())
    with pytest.raises(ValueError, match="steps 4 to 7"):
        run(0.2)
    kept[7] = 0
    with pytest.raises(ValueError, match="steps 4 to 7"):
        run()


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("verify", [False, True])
def test_progress_for_one_input_is_not_used_for_an_equal_one(is_captured, verify, tmp_path):
    first, second = (torch.ones(4, 2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    data, interruptions = first + 3 * second, [Killed]
    arguments = ((lambda w, i: loss(w, data[i])), randn(2), range(4)) if is_captured else (loss, randn(2), list(data))

    def interrupt(step):
        if step == 1 and interruptions:
            raise interruptions.pop()

    run = fp.StoredRun(tmp_path, *arguments, fp.sgd(0.1), every=2, on_backward=interrupt, verify=verify)
    with pytest.raises(Killed):
        run.grad(probe, [first])
    assert_close(
        run.grad(probe, [second]), torch.autograd.grad(probe(fp.unroll(*arguments, fp.sgd(0.1)).vector), second)
    )


def test_a_change_after_training_raises_in_grad(tmp_path):
    run = (program := Program()).stored(tmp_path)
    program.batches[1][0].add_(1)
    with pytest.raises(RuntimeError, match=r"steps 0 to 2 do not end at .*start-000001"):
        run.grad(program.queries, program.inputs)


def flip_a_weight(file):
    data = bytearray(file.read_bytes())
    data[data.index(torch.load(file)["content"]["vector"].numpy().tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_weight,
        lambda file: file.write_bytes(file.read_bytes()[:-100]),
        lambda file: file.write_bytes(b""),
        lambda file: torch.save(torch.ones(1), file),
        lambda file: shutil.copy(file.with_name("start-000002.rank0.pt"), file),
    ],
)
def test_a_damaged_file_is_named_and_can_be_deleted(damage, tmp_path):
    expected = Program().results(tmp_path)
    damage(file := tmp_path / "start-000001.rank0.pt")
    with pytest.raises(RuntimeError, match=f"{file}.*elete it"):
        Program().results(tmp_path)
    file.unlink()
    assert_identical(Program().results(tmp_path), expected)


def stop_at_4(step):
    if step.index == 4:
        step.stop()


def test_callbacks_count_over_the_whole_run_and_may_stop_it(tmp_path):
    program, forward, backward = Program(), [], []
    options = {"on_step": lambda step: forward.append(step.index) or stop_at_4(step), "on_backward": backward.append}
    program.stored(tmp_path, **options)
    run = (program := Program()).stored(tmp_path, **options)
    found = run.vector, run.losses, run.grad(program.queries, program.inputs)
    assert (forward, backward) == ([0, 1, 2, 3, 4], [4, 3, 2, 1, 0])
    assert_close(found, Program().expected(on_step=stop_at_4))


def test_a_folder_of_format_1_goes_on(tmp_path):
    """It was interrupted in its backward pass. Nothing in it is random, so it suits any version of torch."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "run_1", tmp_path, dirs_exist_ok=True)
    steps, reversed_steps = [], []
    arguments, data = format_1_arguments()
    run = fp.StoredRun(tmp_path, *arguments, every=2, on_step=steps.append, on_backward=reversed_steps.append)
    expected = fp.unroll(*arguments)
    assert_close(
        (run.vector, run.state, run.grad(torch.sum, [data])),
        (expected.vector, expected.state, torch.autograd.grad(expected.vector.sum(), data)),
    )
    assert (steps, reversed_steps) == ([], [3, 2, 1, 0])


def format_1_arguments():
    data = (torch.arange(20.0, dtype=torch.float64) / 8 - 1).view(5, 4).requires_grad_()
    return (loss, torch.ones(4, dtype=torch.float64), data, fp.adam(lambda step: 0.1 / (step + 1))), data


def format_2_run(folder, **options):
    def carrying(w, x, total):
        return loss(w, x) * total.cos(), total + (w * x).sum().tanh()

    (_, *arguments), data = format_1_arguments()
    options |= {"carry": torch.zeros((), dtype=torch.float64)}
    return (
        fp.StoredRun(folder, carrying, *arguments, every=2, **options)
        if folder
        else fp.unroll(carrying, *arguments, **options)
    ), data


def test_a_folder_of_format_2_goes_on(tmp_path):
    """It has a carry, and was interrupted in its backward pass."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "run_2", tmp_path, dirs_exist_ok=True)
    steps = []
    (run, data), (expected, same_data) = format_2_run(tmp_path, on_step=steps.append), format_2_run(None)
    assert_close(
        (run.grad(lambda w, total: w.sum() + total, [data]), run.vector, run.state, run.carry),
        (
            torch.autograd.grad(expected.vector.sum() + expected.carry, same_data),
            expected.vector,
            expected.state,
            expected.carry,
        ),
    )
    assert not steps
    assert not list(tmp_path.glob("grad*"))


Moment = collections.namedtuple("Moment", "value")


class OwnState:
    def init(self, vector):
        return Moment(torch.zeros_like(vector))

    def step(self, vector, grad, state):
        return vector - state.value, Moment(state.value + grad)


def test_a_state_of_the_users_own_class_must_be_allowed(tmp_path):
    start, data = randn(4).requires_grad_(), randn(4, 4)
    with pytest.raises(TypeError, match=r"Moment.*add_safe_globals"):
        fp.StoredRun(tmp_path, loss, start, data, OwnState(), every=2)
    with torch.serialization.safe_globals([Moment]):
        found = fp.StoredRun(tmp_path, loss, start, data, OwnState(), every=2).grad(probe, [start])
    assert_close(found, torch.autograd.grad(probe(fp.unroll(loss, start, data, OwnState()).vector), start))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"folder": 3}, "folder must be a path"),
        ({"batches": iter([1])}, "batches must be a sequence"),
        ({"batches": []}, "batches is empty"),
        ({"every": 0}, "every must be"),
        ({"rule": [fp.sgd()]}, "more batches than"),
        ({"verify": 1}, "verify must be"),
        ({"on_step": 1}, "on_step must be"),
        ({"mode": "full", "on_backward": print}, "on_backward only applies"),
        ({"snapshot": 3}, "snapshot"),
    ],
)
def test_bad_arguments_leave_no_run(changes, message, tmp_path):
    arguments = {"folder": tmp_path, "loss_fn": loss, "vector": randn(4), "batches": randn(2, 4), "rule": fp.sgd()}
    with pytest.raises((TypeError, ValueError), match=message):
        fp.StoredRun(**arguments | changes)
    assert not list(tmp_path.iterdir())


def test_bad_queries(tmp_path):
    start = randn(4).requires_grad_()
    run = fp.StoredRun(tmp_path, loss, start, randn(2, 4), fp.sgd())
    for outer, inputs, message in [
        (probe, [], "inputs must be a list"),
        (probe, [start.detach()], r"inputs\[0\] must be a tensor that requires grad"),
        (probe, [start, randn(2).requires_grad_()], r"depends on inputs\[1\]"),
        (probe(start), [start], "outer must be a function"),
        (lambda w: w.view(2, 2), [start], "a scalar or a 1-D tensor"),
        (lambda w: probe(start), [start], "does not depend on the vector"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            run.grad(outer, inputs)


def test_the_state_within_a_rule_from_an_optimizer_tells_two_runs_apart(tmp_path):
    net, start = fp.flatten(torch.nn.Linear(2, 1)), torch.ones(3)
    optimizer = torch.optim.Adam(net.parameters())

    def arguments_after_a_step():
        net.flat_param.grad = torch.randn(3)
        optimizer.step()
        return lambda w, _: w.sin().sum(), start, range(4), fp.from_optimizer(net, optimizer)[0]

    arguments = arguments_after_a_step()
    assert_close(fp.StoredRun(tmp_path, *arguments, every=2).vector, fp.unroll(*arguments).vector)
    with pytest.raises(ValueError, match="state"):
        fp.StoredRun(tmp_path, *arguments_after_a_step(), every=2)
