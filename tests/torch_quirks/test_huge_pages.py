import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from flatparam._torch import huge_pages
from tests.helpers import (
    assert_derivative,
    assert_identical,
    elsewhere,
    gradient,
    mlp,
    pair,
    plain_gradient,
    probe,
    randn,
)

pytestmark = pytest.mark.skipif(not huge_pages._AVAILABLE, reason="needs Linux's transparent huge pages")


def test_large_gradients_are_exact(monkeypatch):
    monkeypatch.setattr(huge_pages, "_THRESHOLD", 0)
    net, twin = pair(mlp())
    x = randn(4, 3)
    for _ in range(2):
        probe(net(x)).backward()
    assert not net.flat_param.grad.untyped_storage().resizable()
    assert_close(net.flat_param.grad, 2 * plain_gradient(twin, probe(twin(x))))
    assert_identical(
        gradient(net.layout.unpack(net.flat_param)["0.bias"].sum(), net.flat_param) > 0, net.mask("0.bias")
    )
    vector = elsewhere(net)
    assert_derivative(
        lambda w: probe(gradient(probe(fp.call(net, w.requires_grad_(), x)), w, create_graph=True)), vector
    )
    jacobians = [
        torch.autograd.functional.jacobian(lambda w: fp.call(net, w, x), vector, vectorize=v) for v in (True, False)
    ]
    assert_close(*jacobians)


FAULTS = """
import resource, torch
torch.ones(2**24)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
torch.ones(2**24)
print((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * resource.getpagesize() / 2**26)
"""


def test_torch_still_faults_each_large_block_in_page_by_page():
    """When this fails, huge_pages.py may go."""
    if "[always]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        pytest.skip("this system hands out huge pages unasked")
    share = subprocess.run([sys.executable, "-c", FAULTS], capture_output=True, text=True, check=True).stdout
    assert float(share) > 0.5
