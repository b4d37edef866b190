"""torch's own layers under ``compile=True``, against the eager loop."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.flat.test_zoo import Case
from tests.helpers import assert_compiled_loop_is_exact, compilers_warnings, difference, elsewhere, randn, slow_case
from tests.zoo import ZOO

pytestmark = compilers_warnings
REFUSED = {
    "LSTM, packed": "Pad the sequences",
    "GRU, packed": "Pad the sequences",
    "AdaptiveLogSoftmax": "cannot read a tensor's value",
}
NAMES = [
    name if name in ("MultiheadAttention", "Hardsigmoid") else slow_case(name)
    for name in ZOO
    if "checkpoint" not in name
]


@pytest.mark.parametrize("name", NAMES)
def test_it_is_exact_or_names_the_way_out(name, monkeypatch):
    if name == "AdaptiveLogSoftmax" and torch.__version__ < "2.12":
        pytest.skip("that compiler fails an assertion of its own")
    case = Case(name)
    assert_compiled_loop_is_exact(case.net, case.vector, case.args, case.kwargs, monkeypatch, REFUSED.get(name))


def test_a_depthwise_convolution_takes_no_operation_for_each_group(monkeypatch):
    convolutions = []

    def count(module, *_):
        convolutions.append(sum("convolution" in str(node.target) for node in module.graph.nodes))
        return module

    net = fp.flatten(nn.Sequential(nn.Conv1d(2, 16, 1), nn.Tanh(), nn.Conv1d(16, 16, 3, 2, 1, groups=16)).double())
    assert_compiled_loop_is_exact(net, elsewhere(net), randn(2, 2, 6), {}, monkeypatch, in_place_of_inductor=count)
    assert 0 < max(convolutions) < 16


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grouped convolution", "long attention"])
def test_forward_mode_through_a_loop_that_is_compiled_whole(name):
    layer = nn.Conv1d(4, 4, 1, groups=2) if name == "grouped convolution" else nn.TransformerEncoderLayer(2, 1, 2, 0.0)
    net = fp.flatten(layer.double())
    x, start = randn(1, 4, 3) if name == "grouped convolution" else randn(260, 1, 2), elsewhere(net).detach()

    def end(w):
        return fp.unroll(lambda w, x: fp.call(net, w, x).sin().mean(), w, [x], fp.sgd(0.1)).vector

    compiled = torch.compile(lambda w: torch.func.jvp(end, (w,), (start,))[1], backend="aot_eager", fullgraph=True)
    assert_close(compiled(start.clone()), difference(end, start, start), rtol=1e-5, atol=1e-7)
