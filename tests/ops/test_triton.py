"""Attention's Triton kernels, as far as they can be tested without a GPU."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.version import Version


@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is for Linux alone")
@pytest.mark.parametrize("task", ["interpret", "compile"])
def test_the_kernels(task, slow):
    if (
        task == "interpret"
        and Version(version("triton")) < Version("3.7")
        and Version(version("numpy")) >= Version("2.4")
    ):
        pytest.skip("that interpreter needs an older NumPy")
    command = [sys.executable, "-m", "tests.ops.triton_program", task, *["--slow"] * slow]
    environment = os.environ | {"TRITON_INTERPRET": str(int(task == "interpret"))}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-3000:]
