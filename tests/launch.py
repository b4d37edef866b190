import os
import subprocess
import sys


def torchrun(*arguments, cwd=None):
    """The output of a script on two CPU ranks that talk over loopback."""
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, "-m", *launcher.split(), "--local-addr", "127.0.0.1", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=os.environ | environment, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout
