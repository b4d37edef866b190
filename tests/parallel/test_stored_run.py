"""``StoredRun`` on two ranks, with dropout. One rank gets SIGKILL, which the other does not survive."""

import os
import shutil
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor
from torch.testing import assert_close

from tests.helpers import assert_identical
from tests.launch import run_module
from tests.unroll.stored_program import Program, kill_at

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs SIGKILL")


def on_two_ranks(folder, function):
    """Fork two ranks, which saves importing torch again. Each saves its result. Return their exit codes."""
    store, children = folder / f"store-{time.monotonic_ns()}", []
    for rank in range(2):
        if child := os.fork():
            children.append(child)
            continue
        try:
            dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=60), 2, rank)
            torch.save(function(rank), folder / f"{rank}.pt")
            dist.barrier()
            os._exit(0)
        finally:
            os._exit(1)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def main(folder, events):
    def results(function):
        assert on_two_ranks(folder, function) == [0, 0]
        return [torch.load(folder / f"{rank}.pt") for rank in range(2)]

    def program(on_loss=lambda: None):
        return Program(on_loss, dist.group.WORLD)

    def message(_):
        with pytest.raises(RuntimeError) as raised:
            program().results(folder / "damaged")
        return str(raised.value)

    Program().results(folder / "warm")  # torch imports much at first use
    found = {"unroll": results(lambda _: program().expected())}
    found["whole"] = results(lambda _: program().results(folder / "whole"))
    for event in events:
        run = folder / str(event)

        def killed(rank, event=event, run=run):
            return (program(kill_at(event)) if rank == event % 2 else program()).results(run)

        found[event] = on_two_ranks(folder, killed), results(lambda _, run=run: program().results(run))
    shutil.copytree(folder / "whole", folder / "damaged")
    (folder / "damaged" / "start-000001.rank1.pt").write_bytes(b"")
    torch.save(found | {"damaged": results(message)}, folder / "found.pt")


def test_it_equals_one_unroll_and_goes_on_after_sigkill(tmp_path, slow):
    events = range(100) if slow else (7, 20, 37, 56)
    run_module("tests.parallel.test_stored_run", tmp_path, *events)
    found = torch.load(tmp_path / "found.pt")
    assert_close(found["whole"], found["unroll"])
    for event in events:
        codes, results = found[event]
        assert codes[event % 2] == -signal.SIGKILL or event > 60
        assert_identical(results, found["whole"])
    assert all("start-000001.rank1.pt" in message for message in found["damaged"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), map(int, sys.argv[2:]))
