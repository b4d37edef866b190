"""Steps and checkpointed blocks that run again, on a device that has its own thread, generator and arithmetic."""

import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from flatparam._torch.autograd import next_node_number
from tests.device.chosen import DEVICE, simulator
from tests.helpers import gradient, probe

aten = torch.ops.aten
needs_simulator = pytest.mark.skipif(simulator is None, reason="it replaces the device's kernels")


class TwoLayers(nn.Module):
    def __init__(self, between, checkpointed):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.between, self.checkpointed = between, checkpointed

    def block(self, hidden):
        return self.second(self.between(hidden)).tanh()

    def forward(self, x):
        hidden = self.first(x)
        return checkpoint(self.block, hidden, use_reentrant=False) if self.checkpointed else self.block(hidden)


def unrolled(between=torch.sin, checkpointed=False, device=DEVICE, steps=2, **options):
    """Return the start and the end of a loop."""
    torch.manual_seed(0)
    with torch.device("cpu"):
        net, x = fp.flatten(TwoLayers(between, checkpointed).to(device)), torch.randn(2, 3).to(device)
    start = (2 * net.flat_param).detach().requires_grad_()
    result = fp.unroll(lambda w, x: fp.call(net, w, x).square().sum(), start, [x] * steps, fp.sgd(0.1), **options)
    return start, result.vector


def meta_gradient(*args, **options):
    start, end = unrolled(*args, **options)
    return gradient(probe(end), start).cpu()


REPLAYS = pytest.mark.parametrize(
    "options",
    [{"checkpointed": True}, {"mode": "recompute"}, {"checkpointed": True, "mode": "recompute"}],
    ids=["checkpoint", "recompute", "both"],
)


def on_device_thread(function):
    results, leaf = [], torch.ones(1, device=DEVICE, requires_grad=True)
    leaf.register_hook(lambda _: results.append(function()))
    leaf.sum().backward()
    return results[0]


def advance_to(number):
    leaf = torch.ones(1, device="cpu", requires_grad=True)
    with torch.enable_grad():
        while next_node_number() < number:
            leaf.view(1)


def put_device_thread_ahead(by):
    """Each thread numbers its graph nodes by itself, so two nodes can have the same number."""
    goal = max(next_node_number(), on_device_thread(next_node_number)) + 1000
    on_device_thread(lambda: advance_to(goal + by))
    advance_to(goal)


def test_backward_passes_run_in_another_thread():
    assert on_device_thread(threading.get_ident) != threading.get_ident()


@REPLAYS
def test_the_threads_node_numbers_do_not_matter(options, slow):
    expected = meta_gradient(device="cpu")
    for lead in range(-90, 90, 3 if slow else 59):
        put_device_thread_ahead(lead)
        assert_close(meta_gradient(**options), expected)


def test_a_loss_may_capture_a_gradient_that_the_device_thread_made(slow):
    def run(mode, lead=0):
        leaf = torch.tensor([0.5, 1.0, 1.5]).to(DEVICE).requires_grad_()
        put_device_thread_ahead(lead)
        slope = gradient(leaf.exp().sin().sum(), leaf, create_graph=True)
        return gradient(probe(unrolled(lambda hidden: hidden * slope, steps=3, mode=mode)[1]), leaf)

    expected = run("full")
    for lead in range(0, 200, 5 if slow else 65):
        assert_close(run("recompute", lead), expected)


@REPLAYS
def test_a_replay_has_the_default_device(options):
    def shifted(hidden):
        return hidden + torch.arange(3.0)

    with DEVICE:
        start, end = unrolled(shifted, **options)
    assert_close(gradient(probe(end), start).cpu(), meta_gradient(shifted, device="cpu"))
    torch.set_default_device(DEVICE)
    try:
        start, end = unrolled(shifted, **options)
        found = gradient(end.square().sum(), start)
    finally:
        torch.set_default_device(None)
    start, end = unrolled(shifted, device="cpu")
    assert_close(found.cpu(), gradient(end.square().sum(), start))


@REPLAYS
def test_a_replay_has_the_devices_random_numbers_and_autocast(options):
    def run(**options):
        with torch.autocast(DEVICE.type, torch.bfloat16, cache_enabled=False):
            start, end = unrolled(nn.Dropout(0.5), **options)
        return gradient(probe(end), start)

    found, expected = run(**options), run()
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_a_block_without_arguments_on_the_device_has_its_random_numbers():
    def run(wrap):
        torch.manual_seed(0)
        start = torch.ones(8, device=DEVICE, requires_grad=True)
        result = fp.unroll(lambda w, _: wrap(lambda: F.dropout(w).sin().sum()), start, range(2), fp.sgd(0.1))
        return gradient(probe(result.vector), start)

    assert_close(run(lambda block: checkpoint(block, use_reentrant=False)), run(lambda block: block()))


@REPLAYS
def test_a_change_before_the_backward_pass_is_reported(options):
    scale = [1.0]
    start, end = unrolled(lambda hidden: hidden * torch.full_like(hidden, scale[0]), **options)
    scale[0] = 1.5
    with pytest.raises(RuntimeError, match="another result"):
        gradient(probe(end), start)


def test_a_block_that_changes_within_a_step_is_reported_by_unroll():
    scales = iter(range(1, 100))
    with pytest.raises(RuntimeError, match="checkpointed block gave another result"):
        unrolled(lambda hidden: hidden * torch.full_like(hidden, next(scales)), checkpointed=True)


def test_a_change_in_a_loop_within_a_loop_is_reported():
    scale, rate = [1.0], torch.tensor(0.1).to(DEVICE).requires_grad_()

    def inner_loss(w, _):
        return checkpoint(lambda w: (w * torch.full_like(w, scale[0])).sin().sum(), w, use_reentrant=False)

    def loss(w, _):
        return fp.unroll(inner_loss, w, range(1), fp.sgd(rate)).vector.square().sum()

    end = fp.unroll(loss, torch.ones(3, device=DEVICE), range(2), fp.sgd(0.1)).vector
    scale[0] = 1.5
    with pytest.raises(RuntimeError, match="another result"):
        gradient(end.sum(), rate)


def imitate_cudnn(monkeypatch, is_deterministic):
    """Round convolutions' factors to TF32, and sum the weight gradient over the batch in any order."""
    order = random.Random(0)

    def tf32(tensor):
        return ((tensor.contiguous().view(torch.int32) + 2**12) >> 13 << 13).view(torch.float32)

    def backward(grad, input, weight, *options):
        rows = torch.tensor(range(len(input)) if is_deterministic() else order.sample(range(len(input)), len(input)))
        for_input, *others = aten.convolution_backward(tf32(grad)[rows], tf32(input)[rows], tf32(weight), *options)
        return None if for_input is None else for_input[rows.argsort()], *others

    def forward(input, weight, *options):
        return aten.convolution(tf32(input), tf32(weight), *options)

    kernels = {aten.convolution.default: forward, aten.convolution_backward.default: backward}
    monkeypatch.setattr(simulator, "replaced_kernels", kernels)


def convnet_gradient(snapshots=2):
    torch.manual_seed(0)
    layers = [layer for n in (3, 16) for layer in (nn.Conv2d(n, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    net = fp.flatten(nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, 10)).to(DEVICE))
    batches = list(zip(torch.randn(8, 16, 3, 8, 8).to(DEVICE), torch.randint(10, (8, 16)).to(DEVICE), strict=True))

    def loss(w, batch):
        return F.cross_entropy(fp.call(net, w, batch[0]), batch[1])

    result = fp.unroll(loss, net.flat_param, batches, fp.adam(0.01), mode="recompute", snapshots=snapshots)
    return gradient(result.vector.square().sum(), net.flat_param)


def test_recompute_works_with_cudnns_defaults(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    if simulator is not None:
        imitate_cudnn(monkeypatch, lambda: torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark)
    assert convnet_gradient().isfinite().all()
    assert torch.backends.cudnn.benchmark
    assert not torch.backends.cudnn.deterministic


@needs_simulator
def test_a_kernel_that_cannot_repeat_itself_is_named(monkeypatch):
    def has_no_deterministic_kernel():
        if torch.are_deterministic_algorithms_enabled():
            warnings.warn("some_backward_sim does not have a deterministic implementation, but you set", stacklevel=1)
        return False

    imitate_cudnn(monkeypatch, has_no_deterministic_kernel)
    with pytest.raises(
        RuntimeError, match=r"no deterministic kernel on this device for some_backward_sim.*mode='full'"
    ):
        convnet_gradient()
