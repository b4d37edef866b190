"""Two real gloo processes run every scenario once; the tests compare what they saved."""

from itertools import cycle, product

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import assert_identical, slow_case
from tests.launch import on_ranks
from tests.parallel import scenarios

RUNS = list(product(scenarios.SCENARIOS, scenarios.OPTIONS))
# Every scenario with one of DDP's options, in turn.
SAMPLED_RUNS = list(zip(scenarios.SCENARIOS, cycle(scenarios.OPTIONS)))
CHANGES = list(product(scenarios.LATE_CHANGES, [False, True]))
if torch.__version__ < "2.12":  # whose compiled code misses requires_grad_() in a plain model too
    CHANGES.remove(("unfreeze", True))
pytestmark = pytest.mark.xdist_group("ddp")


def main(folder):
    results = {run: scenarios.run(*run, folder) for run in (RUNS if (folder / "slow").exists() else SAMPLED_RUNS)}
    results |= {change: scenarios.late_change(*change) for change in CHANGES}
    results["drifting"] = scenarios.drifting()
    results["norm"] = scenarios.synchronised_norm()
    results["sharding"] = scenarios.sharding()
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, slow):
    folder = tmp_path_factory.mktemp("ddp")
    if slow:
        (folder / "slow").touch()
    return on_ranks("tests.parallel.test_ddp", 2, folder)


@pytest.mark.parametrize(("name", "option"), [run if run in SAMPLED_RUNS else slow_case(*run) for run in RUNS])
def test_ranks_equal_each_other_and_one_process(ranks, name, option, tmp_path):
    assert_identical(ranks[0][name, option], ranks[1][name, option])
    assert_close(ranks[0][name, option], scenarios.run(name, option, tmp_path))


@pytest.mark.parametrize(("name", "compiled"), CHANGES)
def test_a_change_after_wrapping_raises(ranks, name, compiled):
    assert all("would drift apart" in rank[name, compiled] for rank in ranks)


def test_sync_batch_norm_is_refused_at_second_order(ranks):
    assert "'1' is a SyncBatchNorm" in ranks[0]["norm"]


def test_fully_shard_takes_frozen_submodules_and_is_refused_the_vector(ranks):
    gradients, refusals = ranks[0]["sharding"]
    assert_close(*gradients)
    assert all("cannot be replaced or sharded" in refusal for refusal in refusals)


def test_programs_that_would_drift_apart_raise(ranks):
    causes = "called only inside unroll", "different selections", "got no gradient on this rank"
    assert all(cause in message for rank in ranks for cause, message in zip(causes, rank["drifting"], strict=True))
