"""torch's process-wide settings within a step that runs twice, and after it."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import gradient, probe


def settings():
    cudnn, fills = torch.backends.cudnn, torch.utils.deterministic.fill_uninitialized_memory
    return torch.get_deterministic_debug_mode(), fills, cudnn.benchmark, cudnn.deterministic


def meta_gradient(function, replay="recompute", around_forward=lambda run: run()):
    def loss(w, _):
        return (checkpoint(function, w, use_reentrant=False) if replay == "checkpoint" else function(w)).sum()

    start = torch.tensor([0.3, 0.7], dtype=torch.float64, requires_grad=True)
    mode = "recompute" if replay == "recompute" else "full"
    end = around_forward(lambda: fp.unroll(loss, start, range(2), fp.sgd(0.1), mode=mode).vector)
    return gradient(probe(end), start)


@pytest.fixture(autouse=True)
def _benchmarking(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    yield
    torch.set_deterministic_debug_mode(0)


@pytest.mark.parametrize("replay", ["recompute", "checkpoint", None])
@pytest.mark.parametrize("users_mode", [0, 2])
def test_only_what_runs_twice_gets_deterministic_kernels(replay, users_mode):
    torch.set_deterministic_debug_mode(users_mode)
    before, filters, seen = settings(), list(warnings.filters), set()
    meta_gradient(lambda w: seen.add(settings()) or w.sin(), replay)
    assert seen == {(users_mode or 1, users_mode > 0, False, True) if replay else before}
    assert (settings(), warnings.filters) == (before, filters)


def test_the_settings_come_back_after_an_error():
    before = settings()
    with pytest.raises(ZeroDivisionError):
        meta_gradient(lambda w: 1 / 0)
    assert settings() == before


def test_the_settings_hold_until_the_last_thread_is_done():
    before, seen = settings(), set()
    second_has_begun, first_is_done, first_has_begun = threading.Event(), threading.Event(), threading.Event()

    def first(w):
        first_has_begun.set()
        assert second_has_begun.wait(60)
        return w.sin()

    def second(w):
        second_has_begun.set()
        assert first_is_done.wait(60)
        seen.add(torch.backends.cudnn.deterministic)
        return w.sin()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(meta_gradient, first)
        future.add_done_callback(lambda _: first_is_done.set())
        assert first_has_begun.wait(60)
        assert_close(meta_gradient(second), future.result())
    assert (seen, settings()) == ({True}, before)


def unpooled(w):
    """``max_unpool`` has no deterministic kernel, even on the CPU."""
    return F.max_unpool1d(w.sin()[None], torch.tensor([[0, 3]]), 2)


@pytest.mark.parametrize("replay", ["recompute", "checkpoint"])
def test_an_operation_without_a_deterministic_kernel_is_named_only_if_the_step_differs(replay):
    assert_close(meta_gradient(unpooled, replay), meta_gradient(unpooled, None))  # a warning would raise
    generator = torch.Generator()
    with pytest.raises(RuntimeError, match="no deterministic kernel on this device for max_unpool"):
        meta_gradient(lambda w: unpooled(w) * torch.rand(4, generator=generator), replay)


def test_a_user_who_asked_for_torchs_warning_gets_it():
    torch.set_deterministic_debug_mode("warn")
    with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
        meta_gradient(unpooled)


def test_the_users_own_warning_is_still_shown_once():
    with warnings.catch_warnings(record=True, action="default") as shown:
        meta_gradient(lambda w: warnings.warn("mine", stacklevel=1) or w.sin())
    assert len(shown) == 1


@pytest.mark.parametrize("replay", ["recompute", "checkpoint"])
def test_a_replay_has_the_defaults_of_the_first_run(replay):
    seen = set()

    def with_other_defaults(run):
        torch.set_default_dtype(torch.float64)
        try:
            with torch.backends.cudnn.flags(enabled=False, allow_tf32=None):
                return run()
        finally:
            torch.set_default_dtype(torch.float32)

    def noting(w):
        seen.add((torch.get_default_dtype(), torch.backends.cudnn.enabled))
        return w.sin()

    meta_gradient(noting, replay, with_other_defaults)
    assert seen == {(torch.float64, False)}
    assert (torch.get_default_dtype(), torch.backends.cudnn.enabled) == (torch.float32, True)


def test_a_backward_pass_in_a_new_thread_loses_no_gradient():
    """The first node that a thread makes has the number 0, as a GPU's thread may well find."""

    def run(wrap):
        start = torch.tensor([0.3, 0.7], dtype=torch.float64, requires_grad=True)

        def loss(w, _):
            return w.square().sum(), wrap(lambda a: a.exp() * a.sin() * a.cos(), w)

        outer = probe(fp.unroll(loss, start, range(1), fp.sgd(0.1), has_aux=True).aux)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(gradient, outer, start).result()

    assert_close(run(lambda block, w: checkpoint(block, w, use_reentrant=False)), run(lambda block, w: block(w)))


def test_a_learned_rule_whose_fused_kernel_saves_uninitialised_memory():
    lstm, start = torch.nn.LSTM(1, 5), torch.randn(7)

    class Learned:
        def init(self, vector):
            return {}

        def step(self, vector, grad, state):
            litter = [torch.rand(2**size) for size in range(6, 16)]  # the workspace then starts with other bytes
            del litter
            return vector - lstm(grad[None, :, None].contiguous())[0].sum((0, 2)), state

    def meta_gradient(mode):
        end = fp.unroll(lambda w, _: w.sin().sum(), start, range(4), Learned(), mode=mode).vector
        return torch.autograd.grad(end.square().sum(), list(lstm.parameters()))

    torch.testing.assert_close(meta_gradient("recompute"), meta_gradient("full"))
