"""Attention's Triton kernels, as far as they can be tested without a GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is for Linux alone")
@pytest.mark.parametrize("task", ["interpret", "compile"])
def test_the_kernels(task, slow):
    command = [sys.executable, "-m", "tests.ops.triton_program", task, *["--slow"] * slow]
    environment = os.environ | {"TRITON_INTERPRET": str(int(task == "interpret"))}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-3000:]
