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


def test_torch_still_faults_large_blocks_in_page_by_page():
    """When this fails, huge_pages.py may go."""
    import resource

    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(huge_pages._THRESHOLD, dtype=torch.int16)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    if faults < 1000:
        pytest.skip("this system already hands out huge pages, or reused a block")
    assert faults > huge_pages._THRESHOLD / resource.getpagesize()
