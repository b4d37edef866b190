"""What the simulated device does not have: the user's own captures, streams, fused optimizers, TF32 and NCCL."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from flatparam._torch.cuda_graphs import capture
from tests.device.chosen import DEVICE
from tests.device.test_features import group  # noqa: F401
from tests.helpers import compilers_warnings, fp32_precision, gradient, mlp, needs_cuda, relative_error, trainable

pytestmark = needs_cuda
close = partial(assert_close, rtol=1e-3, atol=1e-5)


def model_and_batches(*first):
    torch.manual_seed(0)
    return nn.Sequential(*first, *mlp(16, 32, 4, dtype=torch.float32)).to(DEVICE), torch.randn(10, 8, 16).to(DEVICE)


def take_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def meta_gradient(net, batches, rate=0.01, **options):
    start = net.flat_param.detach().requires_grad_()
    rule = fp.adam(rate, eps_root=1e-6)
    vector = fp.unroll(lambda w, x: fp.call(net, w, x).square().mean(), start, batches, rule, **options).vector
    return gradient(vector.sum(), start) - 1


def columns(*which):
    return [fp.select("*.weight")[:, list(which)]]


@pytest.mark.parametrize("kind", ["flat", "split", "masked", "feedback"])
def test_a_training_step_in_the_users_graph(kind):
    def make():
        model, batches = model_and_batches()
        model = fp.flatten(model) if kind == "flat" else model
        if kind == "masked":
            optimizer = fp.MaskedOptimizer(model, torch.optim.Adam, columns(1, 5), lr=0.01, capturable=True)
        else:
            fp.split(model, *columns(1, 5)) if kind == "split" else fp.feedback_alignment(model)
            optimizer = torch.optim.Adam(trainable(model), 0.01, capturable=True)
        return model, partial(take_step, model, optimizer, batches[0])

    (plain, plain_step), (model, step) = make(), make()
    plain_step(), plain_step(), step()
    graph, _ = capture(step, DEVICE)
    for _ in range(3):
        plain_step()
        graph.replay()
        close(model.state_dict(), plain.state_dict())


def test_a_whole_loop_with_dropout_in_the_users_graph():
    model, batches = model_and_batches(nn.Dropout(0.5))
    run = partial(meta_gradient, fp.flatten(model), batches[:3])
    graph, found = capture(run, DEVICE)
    torch.manual_seed(5)
    graph.replay()
    torch.manual_seed(5)
    assert relative_error(found, run()) < 1e-3


CAPTURED_REPLAY = """
import os, sys, torch
from tests.device.test_cuda import *

model, batches = model_and_batches(Checkpointed(nn.Dropout(0.5)) if sys.argv[1] == "checkpoint" else nn.Dropout(0.5))
run = partial(meta_gradient, fp.flatten(model), batches[:3].requires_grad_())
try:
    graph, found = capture(partial(run, mode="full" if sys.argv[1] == "checkpoint" else "recompute"), DEVICE)
except RuntimeError:
    os._exit(0)
torch.manual_seed(5)
graph.replay()
torch.manual_seed(5)
assert relative_error(found, run()) < 1e-3
"""


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("kind", ["checkpoint", "recompute"])
def test_dropout_that_runs_twice_in_the_users_graph_is_exact_or_refused(kind):
    """It has a process of its own, because a failed capture can leave CUDA unusable."""
    done = subprocess.run([sys.executable, "-c", CAPTURED_REPLAY, kind], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@compilers_warnings
@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_thirty_steps_of_a_convnet_in_cudnns_precision(precision, compile):
    norm, larger = nn.GroupNorm(64, 64), nn.Upsample(scale_factor=2, mode="bilinear")
    model = nn.Sequential(nn.Conv2d(8, 64, 3, padding=1), nn.GELU(), norm, larger, nn.Conv2d(64, 8, 3))
    batches = torch.randn(30, 2, 8, 8, 8)
    expected = meta_gradient(fp.flatten(copy.deepcopy(model).double()), batches.double(), 1e-3)
    net, options = fp.flatten(model.to(DEVICE)), {"mode": "recompute", "snapshots": 3, "compile": compile}
    with fp32_precision(torch.backends.cudnn.conv, precision):
        assert relative_error(meta_gradient(net, batches.to(DEVICE), 1e-3, **options), expected) < 0.02


@compilers_warnings
@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores")
@pytest.mark.parametrize("setting", ["tf32", "inductor's graphs"])
def test_a_compiled_loop_with_dropout_under(setting):
    from torch._inductor import config

    is_tf32 = setting == "tf32"
    model, batches = model_and_batches(nn.Dropout(0.3))
    net, results = fp.flatten(model), []
    for options in {"mode": "recompute", "snapshots": 3, "compile": True}, {}:
        torch.manual_seed(1)
        with fp32_precision(torch.backends.cuda.matmul, "tf32") if is_tf32 else config.patch("triton.cudagraphs", True):
            results.append(meta_gradient(net, batches, **options))
    assert relative_error(*results) < 0.02


@compilers_warnings
@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores")
def test_a_split_model_with_reduced_overhead():
    ends = []
    for wrap in lambda model: model, partial(torch.compile, mode="reduce-overhead"):
        model, batches = model_and_batches()
        optimizer, wrapped = torch.optim.Adam(fp.split(model, *columns(1, 5)), 0.05, fused=True), wrap(model)
        for x in batches:
            take_step(wrapped, optimizer, x)
        ends.append(model.state_dict())
    assert_close(*ends, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["host", "folder", "graphs", "stored"])
def test_a_loop_on_a_side_stream_with_its_backward_pass_on_another(kind, tmp_path):
    start, weights = torch.randn(2**23, device=DEVICE), torch.ones(12, device=DEVICE, requires_grad=True)
    options = {"folder": {"offload": tmp_path}, "graphs": {"cuda_graph": True}}.get(kind, {"offload": "cpu"})

    def loss(w, weight):
        torch.cuda._sleep(5_000_000)  # so that the host runs far ahead
        return (weight * w).sin().sum()

    def outer(vector):
        return vector.square().sum()

    loop = loss, start, weights, fp.adam(0.05, eps_root=1e-6)
    expected, stream = gradient(outer(fp.unroll(*loop).vector), weights), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        if kind == "stored":
            run = fp.StoredRun(tmp_path, *loop, every=6, snapshots=2, **options)
        else:
            run = fp.unroll(*loop, mode="recompute", snapshots=3, **options)
    torch.cuda.current_stream().wait_stream(stream)
    found = run.grad(outer, [weights])[0] if kind == "stored" else gradient(outer(run.vector), weights)
    assert relative_error(found, expected) < 1e-3


CAPTURABLE = "Adam", "AdamW", "Adamax", "Adadelta", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch remarks that capturable is slower without a graph
@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "capturable") for name in CAPTURABLE] + [(name, "fused") for name in ("Adam", "AdamW", "SGD")],
)
def test_from_an_optimizer_with_its_scalars_on_the_device(name, option):
    def train(steps):
        model, batches = model_and_batches()
        optimizer = getattr(torch.optim, name)(model.parameters(), torch.tensor(0.01, device=DEVICE), **{option: True})
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        for x in batches[:steps]:
            take_step(model, optimizer, x)
            scheduler.step()
        return fp.flatten(model), optimizer, scheduler, batches[steps:]

    net, optimizer, scheduler, rest = train(3)
    rule, state = fp.from_optimizer(net, optimizer, scheduler)
    vector = fp.unroll(lambda w, x: fp.call(net, w, x).square().mean(), net.flat_param, rest, rule, state=state).vector
    assert relative_error(vector - net.flat_param, train(10)[0].flat_param - net.flat_param) < 1e-2


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("kind", ["DDP", "FSDP2", "FSDP2 with offloading"])
def test_slices_on_one_rank_of_nccl(kind, is_masked):
    def trained(kind):
        model, batches = model_and_batches()
        optimizer = fp.MaskedOptimizer(model, torch.optim.Adam, columns(1, 5), lr=0.05) if is_masked else None
        if optimizer is None:
            fp.split(model, *columns(1, 5))
        if kind.startswith("FSDP2"):
            policy = CPUOffloadPolicy() if "offloading" in kind else OffloadPolicy()
            for module in model[0], model[2], model:
                fully_shard(module, mesh=init_device_mesh(DEVICE.type, (1,)), offload_policy=policy)
        wrapped = nn.parallel.DistributedDataParallel(model) if kind == "DDP" else model
        optimizer = optimizer or torch.optim.Adam(trainable(model), 0.05)
        for step, x in enumerate(batches):
            take_step(wrapped, optimizer, x)
            if is_masked and step == 1:
                optimizer.reselect(columns(5, 7))
        return wrapped(batches[0]), fp.delta(model)

    close(trained(kind), trained("one device"))
