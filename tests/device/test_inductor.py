"""Inductor's code for a GPU, as far as it can be tested without one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.device.chosen import simulator


@pytest.mark.slow
@pytest.mark.skipif(simulator is None or torch.version.cuda is None, reason="needs a CUDA build of torch, and sim")
@pytest.mark.parametrize("name", ["large instance norm", "batch norm"])
def test_it_writes_the_code_of_a_step_and_of_its_vjp(name):
    command = [sys.executable, "-m", "tests.device.inductor_program", name]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
