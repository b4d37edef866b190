"""``progress=``, and how ``on_step`` ends a loop."""

import io
import itertools
import re
import sys

import numpy as np
import pytest
import torch
import tqdm
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import gradient, probe, randn


def loss(w, x):
    return (w * x).sin().sum()


def finished_bars(text):
    """The title and the last count of each bar."""
    return [
        re.match(r"(\w+):.*?(\d+(/\d+)?)(step)? \[", line.split("\r")[-1]).group(1, 2) for line in text.split("\n")[:-1]
    ]


@pytest.mark.parametrize("mode", ["full", "recompute", "first_order"])
def test_each_pass_has_a_bar(mode, capsys):
    start, data = randn(3).requires_grad_(), randn(9, 3)
    expected = gradient(probe(fp.unroll(loss, start, data, fp.sgd(0.1), mode=mode, accumulate=2).vector), start)
    assert not capsys.readouterr().err
    vector = fp.unroll(loss, start, data, fp.sgd(0.1), mode=mode, accumulate=2, progress=True).vector
    for _ in range(2):
        assert_close(gradient(probe(vector), start, retain_graph=True), expected)
    assert finished_bars(capsys.readouterr().err) == [("training", "5/5"), *[("backward", "5/5")] * 2]


def test_bars_of_an_endless_loop_under_vmap(capsys):
    def run(w):
        options = {"progress": True, "on_step": lambda step: step.index == 2 and step.stop()}
        return fp.unroll(loss, w, itertools.count(), fp.sgd(0.1), **options).vector

    torch.vmap(run)(randn(2, 3).requires_grad_()).sum().backward()
    assert finished_bars(capsys.readouterr().err) == [("training", "3"), ("backward", "3/3")]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_a_stored_run_shows_its_bars_on_a_terminal(mode, tmp_path, monkeypatch):
    start, data = randn(3).requires_grad_(), randn(5, 3)

    def bars(stream, folder, **options):
        monkeypatch.setattr(sys, "stderr", stream)
        run = fp.StoredRun(tmp_path / folder, loss, start, data, fp.sgd(0.1), every=2, mode=mode, **options)
        assert len(run.losses) == 5
        run.grad(probe, [start])
        return finished_bars(stream.getvalue())

    assert bars(Terminal(), "a") == [("training", "5/5"), ("backward", "5/5")]
    assert bars(Terminal(), "a") == [("checking", "5/5"), ("backward", "5/5")]
    assert bars(io.StringIO(), "b") == bars(Terminal(), "c", progress=False) == []


@pytest.mark.parametrize("answer", [True, np.True_, torch.tensor(True), "tqdm"])
def test_returning_true_raises(answer):
    bar = tqdm.tqdm(total=5, mininterval=0, file=io.StringIO())
    on_step = (lambda _: bar.update()) if isinstance(answer, str) else (lambda _: answer)
    with pytest.raises(ValueError, match=r"stop\(\).*progress=True"):
        fp.unroll(loss, randn(1), range(5), fp.sgd(1), on_step=on_step)


@pytest.mark.parametrize("answer", [None, False, 1, "logged", torch.ones(2)])
def test_no_other_answer_ends_the_loop(answer):
    assert len(fp.unroll(loss, randn(1), range(5), fp.sgd(1), on_step=lambda _: answer).losses) == 5


def test_progress_must_be_a_bool():
    with pytest.raises(TypeError, match="progress must be True, False"):
        fp.unroll(loss, randn(1), range(5), fp.sgd(1), progress="training")
