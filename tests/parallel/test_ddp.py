"""Two real gloo processes run every scenario once; the tests compare what they saved."""

import os
import subprocess
import sys
from datetime import timedelta
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.helpers import assert_identical
from tests.parallel import scenarios

RUNS = list(product(scenarios.SCENARIOS, scenarios.OPTIONS))
CHANGES = list(product(scenarios.LATE_CHANGES, [False, True]))
if torch.__version__ < "2.12":  # whose compiled code misses requires_grad_() in a plain model too
    CHANGES.remove(("unfreeze", True))
pytestmark = pytest.mark.xdist_group("ddp")


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=60), 2, rank)
    results = {run: scenarios.run(*run, folder) for run in RUNS}
    results |= {change: scenarios.late_change(*change) for change in CHANGES}
    results["norm"] = scenarios.synchronised_norm()
    results["sharding"] = scenarios.sharding()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.parallel.test_ddp", str(folder)]
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(2)]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(("name", "option"), RUNS)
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


if __name__ == "__main__":
    main(int(sys.argv[2]), Path(sys.argv[1]))
