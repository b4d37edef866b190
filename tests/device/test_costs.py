"""What a step pays in launches and in waits of the host. These are counts, so they do not depend on the machine."""

import pytest
import torch

import flatparam as fp
from benchmarks import gpu, launches
from flatparam._recompute.offload import OnHost
from tests.device.chosen import DEVICE, cost, simulator
from tests.helpers import mlp


def waits_per_step(rule, make_loss=lambda loss: loss, prepare=lambda net: {}, **options):
    net, x = fp.flatten(mlp(dtype=torch.float32).to(DEVICE)), torch.randn(4, 3).to(DEVICE)
    options |= prepare(net)
    loss = make_loss(lambda w, weight: 0.5 * weight * fp.call(net, w, x).square().mean())

    def total(steps):
        weights = torch.ones(steps * options.get("accumulate", 1), device=DEVICE, requires_grad=True).unbind()
        return cost(lambda: fp.unroll(loss, net.flat_param, weights, rule, **options).vector.sum().backward())

    total(1)
    return (total(3) - total(2)).waits


def test_a_planted_wait_is_counted():
    def logging(loss):
        return lambda w, batch: (value := loss(w, batch)) + 0 * value.item()

    def with_host_constant(loss):
        return lambda w, batch: loss(w, batch) * torch.ones(1).to(DEVICE)

    assert waits_per_step(fp.sgd(0.1)) == 0
    assert waits_per_step(fp.sgd(0.1), logging) == 1
    assert waits_per_step(fp.sgd(0.1), with_host_constant) == 1


def with_feedback(net):
    fp.feedback_alignment(net)
    fp.direct_feedback(net, "1")
    return {}


@pytest.mark.parametrize("prepare", [lambda net: {"mask": net.mask("2.*")}, with_feedback], ids=["mask", "feedback"])
@pytest.mark.parametrize(
    ("options", "limit"),
    [({}, 0), ({"mode": "recompute", "accumulate": 2}, 1), ({"mode": "recompute", "offload": "cpu"}, 1)],
)
def test_waits_with_a_loops_options(prepare, options, limit):
    rule = fp.clip(fp.adamw(lambda step: 0.01 / (1 + step), eps_root=1e-6), 1.0)
    assert waits_per_step(rule, prepare=prepare, **options) == limit


@pytest.mark.parametrize(("mode", "limit"), [("full", 0), ("recompute", 1)])
def test_waits_of_gpt2_with_checkpoints(mode, limit):
    assert launches.unrolling(1, checkpoints=True, mode=mode).waits == limit


@pytest.mark.parametrize("prepare", [fp.flatten, launches.split_columns])
def test_a_training_step_waits_only_for_the_model(prepare):
    assert launches.training(1, prepare).waits == launches.training(1).waits


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("*.c_fc.weight", slice(4)),
        ("*.c_fc.weight", (..., [5, 1])),
        ("*.c_fc.weight", ([0, 3], [5, 1])),
        ("*.c_fc.bias", slice(4)),
        ("*.ln_1.weight", slice(4)),
        ("*.wte.weight", [3, 9]),
    ],
)
def test_a_forward_pass_launches_at_most_two_more_kernels_for_each_slice(name, index):
    def prepare(model):
        fp.split(model, fp.select(name)[index])
        return model

    extra = launches.forward(1, prepare) - launches.forward(1)
    assert extra.waits == 0
    assert extra.launches <= 2


def test_grouped_adam_launches_little_more_than_adam():
    grouped = launches.unrolling(3, launches.grouped_adam)
    assert grouped.launches <= 1.2 * launches.unrolling(3).launches
    assert grouped.waits == 0


def test_a_snapshot_on_the_host_is_pinned_and_nobody_waits_for_it():
    vector, results = torch.randn(100).to(DEVICE), []
    assert cost(lambda: results.extend([snapshot := OnHost([vector]), snapshot.load()])).waits == 0
    snapshot, (loaded,) = results
    host_copy = snapshot._leaves[0].values
    assert host_copy.is_cpu
    assert host_copy.is_pinned() if simulator is None else simulator.is_pinned(host_copy)
    assert torch.equal(loaded, vector)


@pytest.mark.skipif(simulator is None, reason="make gpu runs them at full size")
def test_the_gpu_benchmarks_run():
    rows = list(gpu.timed_rows())
    assert len(rows) == 16
    assert all(ratio > 0 for row in rows for ratio in row.ratios)
