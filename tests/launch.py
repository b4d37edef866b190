import importlib
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def torchrun(*arguments, cwd=None):
    """The output of a script on two CPU ranks that talk over loopback."""
    environment = LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, "-m", *launcher.split(), "--local-addr", "127.0.0.1", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_module(module, *arguments):
    """The output of ``python -m`` in a process that may fork, which autograd's threads for a GPU would forbid."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def on_ranks(module, count, folder):
    """What ``main(folder)`` of ``module`` returns on each of ``count`` gloo ranks."""
    command = [sys.executable, "-m", "tests.launch", module, str(count), str(folder)]
    root, environment = Path(__file__).parents[1], os.environ | LOOPBACK
    processes = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(count)]
    try:
        assert [process.wait(600) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(count)]


if __name__ == "__main__":
    _, module, count, folder, rank = sys.argv
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), timedelta(seconds=60), int(count), int(rank))
    torch.save(importlib.import_module(module).main(Path(folder)), Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2)  # gloo's threads abort the process if they free a tensor while Python exits
