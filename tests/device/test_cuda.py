"""What the simulated device does not have: the user's own captures, streams, fused optimizers, TF32 and NCCL."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.testing import assert_close

import flatparam as fp
from flatparam._torch.cuda_graphs import capture
from tests.device.chosen import DEVICE
from tests.device.test_features import group  # noqa: F401
from tests.helpers import compilers_warnings, gradient, mlp, needs_cuda, relative_error, trainable

pytestmark = needs_cuda
close = partial(assert_close, rtol=1e-3, atol=1e-5)


def model_and_batches(*first):
    torch.manual_seed(0)
    return nn.Sequential(*first, *mlp(16, 32, 4, dtype=torch.float32)).to(DEVICE), torch.randn(10, 8, 16).to(DEVICE)


def take_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def meta_gradient(net, batches, **options):
    start = net.flat_param.detach().requires_grad_()
    rule = fp.adam(0.01, eps_root=1e-6)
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


@compilers_warnings
@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores")
@pytest.mark.parametrize("setting", ["tf32", "inductor's graphs"])
def test_a_compiled_loop_with_dropout_under(setting, monkeypatch):
    import torch._inductor.config

    if setting == "tf32":
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    else:
        monkeypatch.setattr(torch._inductor.config.triton, "cudagraphs", True)
    model, batches = model_and_batches(nn.Dropout(0.3))
    net, results = fp.flatten(model), []
    for options in {"mode": "recompute", "snapshots": 3, "compile": True}, {}:
        torch.manual_seed(1)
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


@pytest.mark.parametrize("kind", ["host", "folder", "graphs"])
def test_a_loop_on_a_side_stream_with_its_backward_pass_on_another(kind, tmp_path):
    start, weights = torch.randn(2**23, device=DEVICE), torch.ones(12, device=DEVICE, requires_grad=True)
    options = {"host": {"offload": "cpu"}, "folder": {"offload": tmp_path}, "graphs": {"cuda_graph": True}}[kind]

    def loss(w, weight):
        torch.cuda._sleep(5_000_000)  # so that the host runs far ahead
        return (weight * w).sin().sum()

    run = partial(fp.unroll, loss, start, weights, fp.adam(0.05, eps_root=1e-6))
    expected, stream = gradient(run().vector.square().sum(), weights), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        vector = run(mode="recompute", snapshots=3, **options).vector
    torch.cuda.current_stream().wait_stream(stream)
    assert relative_error(gradient(vector.square().sum(), weights), expected) < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch remarks that capturable is slower without a graph
@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "capturable") for name in ("Adam", "AdamW", "Adamax", "Adadelta", "ASGD", "NAdam", "RAdam", "RMSprop")]
    + [(name, "fused") for name in ("Adam", "AdamW", "SGD")],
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
@pytest.mark.parametrize("kind", ["DDP", "FSDP2", "FSDP2 with offloading"])
def test_slices_on_one_rank_of_nccl(kind):
    plain, batches = model_and_batches()
    model = wrapped = copy.deepcopy(plain)
    for each in plain, model:
        fp.split(each, *columns(1, 5))
    if kind == "DDP":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        policy = CPUOffloadPolicy() if "offloading" in kind else OffloadPolicy()
        for module in model[0], model[2], model:
            fully_shard(module, mesh=init_device_mesh("cuda", (1,)), offload_policy=policy)
    for each in plain, wrapped:
        optimizer = torch.optim.Adam(trainable(each), 0.05)
        for x in batches:
            take_step(each, optimizer, x)
    close(wrapped(batches[0]), plain(batches[0]))
