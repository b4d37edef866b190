"""A ``StoredRun`` gives this program's result or raises, whatever its folder holds."""

import contextlib
import itertools
import os
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import flatparam as fp
from flatparam._unroll.stored.files import Folder
from tests.helpers import assert_identical, probe, randn
from tests.unroll.test_stored_run import Killed, loss

STEPS = 8


def kill_at(index):
    def callback(step):
        if getattr(step, "index", step) == index:
            raise Killed

    return callback


class Attribution:
    """Nothing that can change here is an argument of the run: the loss captures it all."""

    def __init__(self, dtype=torch.float64):
        torch.manual_seed(0)
        self.data, self.start = torch.randn(STEPS, 5, 30, dtype=dtype), torch.randn(30, dtype=dtype)
        self.weights, self.others = (torch.ones(STEPS, 5, dtype=dtype, requires_grad=True) for _ in range(2))
        self.rates, self.seeds = [0.1] * STEPS, list(range(STEPS))
        self.factors = lambda step: self.weights[step]

    def loss(self, w, step):
        noise = torch.randn(30, generator=torch.Generator().manual_seed(self.seeds[step])).to(w)
        return (self.factors(step) * ((self.data[step] + noise) @ w / 5).sin()).mean()

    def arguments(self):
        return self.loss, self.start, range(STEPS), fp.sgd(lambda step: self.rates[step], 0.9)

    def stored(self, folder, **options):
        return fp.StoredRun(folder, *self.arguments(), every=2, **options)

    def expected(self, inputs):
        return torch.autograd.grad(probe(fp.unroll(*self.arguments()).vector), inputs)


CHANGES = {
    "one entry": lambda p, step: p.data[step, 2, 7].add_(0.01),
    "one weight": lambda p, step: p.weights.data[step, 1].mul_(0.999),
    "one rate": lambda p, step: p.rates.__setitem__(step, 0.10001),
    "one seed": lambda p, step: p.seeds.__setitem__(step, 99),
}
KILLS = {"finished": {}, "in training": {"on_step": kill_at(6)}, "in grad": {"on_backward": kill_at(1)}}


@given(
    st.sampled_from(list(CHANGES)),
    st.integers(0, 5),
    st.sampled_from(list(KILLS)),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
def test_any_change_to_a_stored_step_raises(tmp_path_factory, change, step, kill, dtype, reads_vector):
    folder, program = tmp_path_factory.mktemp("run"), Attribution(dtype)
    with contextlib.suppress(Killed):
        program.stored(folder, **KILLS[kill]).grad(probe, [program.weights])
    starts = {file: file.read_bytes() for file in folder.glob("start*")}
    CHANGES[change](program := Attribution(dtype), step)
    with pytest.raises(ValueError, match=f"holds another run: steps {step // 2 * 2} to"):
        program.stored(folder).vector if reads_vector else program.stored(folder).grad(probe, [program.weights])
    assert {file: file.read_bytes() for file in starts} == starts
    assert_close((program := Attribution(dtype)).stored(folder).vector, fp.unroll(*program.arguments()).vector)


# Each gives the values of ``weights[step]``. With ``differs``, its graph has the same nodes and another gradient.
SAME_VALUES = {
    "another row": lambda p, step, differs: p.weights[step ^ differs],
    "another order": lambda p, step, differs: p.weights[step, torch.arange(5).roll(int(differs))],
    "another tensor": lambda p, step, differs: (p.others if differs else p.weights)[step],
    "another slope": lambda p, step, differs: 1 + (p.weights[step] - 1) * torch.full((5,), 1.0 + differs),
    "another of many": lambda p, step, differs: p.rows[step ^ differs],
}


@pytest.mark.parametrize("mode", ["recompute", "full"])
@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("change", SAME_VALUES)
def test_a_stored_backward_pass_is_used_only_for_the_same_graph(change, is_changed, mode, tmp_path, monkeypatch):
    before, after = Attribution(), Attribution()
    before.rows, after.rows = ([program.weights[step] for step in range(STEPS)] for program in (before, after))
    before.factors = lambda step: SAME_VALUES[change](before, step, False)
    after.factors = lambda step: SAME_VALUES[change](after, step, is_changed and step >= 6)
    written, write = [], Folder.write

    def write_twice(folder, prefix, stretch, content):
        if written == [3, 2]:
            written.append("killed")
            raise Killed
        write(folder, prefix, stretch, content)
        written.append(stretch)

    run = before.stored(tmp_path, mode=mode)
    monkeypatch.setattr(Folder, "write", write_twice)
    with pytest.raises(Killed):
        run.grad(probe, [before.weights])
    assert_close(after.stored(tmp_path, mode=mode).grad(probe, [after.weights]), after.expected([after.weights]))
    assert written[3:] == ([3, 2, 1, 0] if is_changed else [1, 0])


def test_verify_false_trusts_the_folder(tmp_path):
    expected = Attribution().stored(tmp_path).vector
    CHANGES["one seed"](program := Attribution(), 3)
    assert_identical(program.stored(tmp_path, verify=False).vector, expected)


def test_another_number_of_threads_may_round_differently(tmp_path, monkeypatch):
    expected = Attribution(torch.float32).stored(tmp_path).vector
    monkeypatch.setattr(torch, "get_num_threads", lambda: 77)
    CHANGES["one rate"](program := Attribution(torch.float32), 3)
    assert_identical(program.stored(tmp_path).vector, expected)
    CHANGES["one seed"](program, 3)
    with pytest.raises(ValueError, match=r"Rounding may be the cause.*77 threads"):
        program.stored(tmp_path).grad(probe, [program.weights])


def test_a_generator_that_the_run_does_not_use_may_differ_and_is_left_alone(tmp_path):
    expected = Attribution().stored(tmp_path).vector
    program = Attribution()
    before = torch.manual_seed(5).get_state()
    assert_identical((program.stored(tmp_path).vector, torch.get_rng_state()), (expected, before))


def test_a_dataset_that_draws_and_a_loss_that_counts_are_read_as_by_unroll(tmp_path):
    class Augmented:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return range(4)[index] + randn(3)

    def result(loop):
        torch.manual_seed(0)
        counts = itertools.count(1)
        return loop(lambda w, x: loss(w, x) / next(counts), torch.ones(3).double(), Augmented(), fp.sgd(0.1)).vector

    assert_close(result(partial(fp.StoredRun, tmp_path, every=3)), result(fp.unroll))


def test_training_that_goes_on_without_the_losses_own_state_raises(tmp_path):
    def run(**options):
        total = torch.zeros(())

        def summing(w, step):
            total.copy_(total * (step > 0) + w.detach().sum())
            return (w * total.clone()).sin().sum()

        return fp.StoredRun(tmp_path, summing, torch.ones(2), range(6), fp.sgd(0.1), every=2, **options).vector

    with pytest.raises(Killed):
        run(on_step=kill_at(4))
    with pytest.raises(ValueError, match=r"steps 2 to 3.*carry="):
        run()


def test_a_second_writer_is_refused_and_readers_are_not(tmp_path):
    program, others = Attribution(), []

    def train_again(step):
        with pytest.raises(RuntimeError, match=f"another StoredRun is writing the start files in {tmp_path}"):
            program.stored(tmp_path)
        others.append(step.index)

    def query_again(step):
        if step == 3:
            run = program.stored(tmp_path)
            others.append(run.grad(torch.sum, [program.weights]))
            with pytest.raises(RuntimeError, match="another StoredRun is writing the grad-"):
                run.grad(probe, [program.weights])

    found = program.stored(tmp_path, on_step=train_again, on_backward=query_again).grad(probe, [program.weights])
    assert_close(found, program.expected([program.weights]))
    assert len(others) == STEPS + 1


def test_each_file_is_synced_before_it_gets_its_name_and_before_another_goes(tmp_path, monkeypatch):
    events = []

    def noting(letter, function):
        def noted(target, *args, **kwargs):
            is_temporary = letter == "d" and not str(target).endswith(".pt")
            events.append("" if is_temporary else letter)
            return function(target, *args, **kwargs)

        return noted

    for owner, name, letter in (os, "fsync", "s"), (Path, "replace", "r"), (Path, "unlink", "d"):
        monkeypatch.setattr(owner, name, noting(letter, getattr(owner, name)))
    (program := Attribution()).stored(tmp_path).grad(probe, [program.weights])
    assert "".join(events) == "srs" * 6 + "srsd" * 3 + "d"


def test_no_flipped_bit_in_the_archives_directory_gives_other_values(tmp_path, slow):
    arguments = tmp_path, lambda w, _: (w - 1).square().sum(), randn(1000), range(2), fp.sgd(0.1)
    expected, file = fp.StoredRun(*arguments).vector, tmp_path / "start-000001.rank0.pt"
    data = file.read_bytes()
    entry = data.rindex(b"archive/data/0") - 46
    bits = range(8 * data.index(b"PK\1\2"), 8 * len(data)) if slow else range(8 * entry + 4, 8 * (entry + 46), 8)
    for bit in bits:
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        file.write_bytes(damaged)
        try:
            found = fp.StoredRun(*arguments, verify=False).vector
        except RuntimeError as error:
            found = str(error)
        assert f"{file} is damaged" in found if isinstance(found, str) else torch.equal(found, expected)


def test_queries_take_memory_in_proportion_to_their_number(tmp_path):
    target = torch.ones(2, requires_grad=True)
    run = fp.StoredRun(tmp_path, lambda w, t: (w - t).square().sum(), torch.zeros(1), target, fp.sgd(0.1))
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        (found,) = run.grad(lambda w: w * torch.arange(40.0), [target])
    assert max(event.cpu_memory_usage for event in profile.events() if event.name.startswith("aten")) < 40 * 40
    assert_close(found, torch.arange(40.0)[:, None] * torch.tensor([0.16, 0.2]))


@pytest.mark.parametrize("threads", [None, 77])
@pytest.mark.parametrize("changed", ["average", "count", "name"])
def test_a_change_that_only_the_carry_shows_raises(changed, threads, tmp_path, monkeypatch):
    def stored(average=0.1, count=1, name="a"):
        def averaging(w, x, carry):
            return loss(w, x), (carry[0].lerp(w, average), carry[1] + count, name)

        return fp.StoredRun(tmp_path, averaging, data[0], data, fp.sgd(0.1), carry=(data[1], 0, ""), every=2)

    data = randn(4, 3)
    assert_identical(stored().carry[:2], stored().carry[:2])
    if threads:
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with pytest.raises(ValueError, match="holds another run"):
        assert stored(**{changed: {"average": 0.2, "count": 2, "name": "b"}[changed]}).carry


def test_on_step_may_draw_random_numbers(tmp_path):
    data = randn(5, 6).requires_grad_()

    def evaluate(step):
        list(torch.utils.data.DataLoader(range(2)))
        random.random()

    def run(loop):
        torch.manual_seed(0), random.seed()  # the steps do not use Python's generator, so it needs no seed
        return loop(lambda w, x: loss(F.dropout(w), x), data[0].detach(), data, fp.sgd(0.1), on_step=evaluate)

    expected = torch.autograd.grad(probe(run(fp.unroll).vector), data)
    for _ in range(2):
        assert_close(run(partial(fp.StoredRun, tmp_path, every=3)).grad(probe, [data]), expected)


def test_a_changed_program_adds_nothing_to_an_unfinished_run(tmp_path):
    with pytest.raises(Killed):
        Attribution().stored(tmp_path, on_step=kill_at(5))
    files, program = sorted(tmp_path.iterdir()), Attribution()
    program.rates = [0.2] * STEPS
    with pytest.raises(ValueError, match="holds another run"):
        program.stored(tmp_path)
    assert sorted(tmp_path.iterdir()) == files


def test_a_run_from_inference_mode_whose_results_are_edited_still_has_its_gradient(tmp_path):
    program = Attribution()
    with torch.inference_mode():
        run = program.stored(tmp_path)
        run.state["momentum_buffer"].zero_(), run.losses.zero_()
    assert_close(run.grad(probe, [program.weights]), program.expected([program.weights]))
