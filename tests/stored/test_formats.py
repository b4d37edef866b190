"""Files that released versions wrote. They are never regenerated: a new format adds a new file."""

from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical

STORED = Path(__file__).parent


def model():
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)
    return nn.Sequential(*layers).double()


def with_rules(net):
    fp.feedback_alignment(net, "5")
    fp.direct_feedback(net, "2")
    return net


def step(net, optimizer, x):
    optimizer.zero_grad()
    net(x).sin().sum().backward()
    optimizer.step()


def test_format_1():
    stored = torch.load(STORED / "format_1.pt", weights_only=True)
    net = with_rules(fp.flatten(model()))
    optimizer = fp.MaskedOptimizer(net, torch.optim.AdamW, ["*"])
    net.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_identical(net.flat_param, stored["vector"])
    assert_identical(net.mask(fp.select("0.weight")[:3], fp.select("3.weight")[:, ::2]), stored["mask"])
    assert optimizer.state_dict()["param_groups"][1]["lr"] == 0.02
    step(net, optimizer, stored["batch"])
    assert_close(net.flat_param, stored["vector_after_a_step"])
    assert_identical(net.flat_param != stored["vector"], stored["mask"])
