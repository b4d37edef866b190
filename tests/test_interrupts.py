"""Ctrl-C before the lines that an action runs, in turn: every eleventh, or with ``--slow`` every one."""

import copy
import itertools
import linecache
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import _named_member_accessor, stateless
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import probe, randn

# flatparam, and the parts of torch that functional_call is made of.
TRACED = str(Path(fp.__file__).parent), stateless.__file__, _named_member_accessor.__file__
X = torch.linspace(-1, 2, 8, dtype=torch.float64).view(4, 2)


def interrupted(action, lines):
    """Whether ``action`` was still running after that many of the traced lines."""
    count = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        # A signal cannot come between a block and the __exit__ of one of torch's C++ guards, as a trace function can.
        leaving = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
        if event == "line" and not leaving and next(count) == lines:
            raise KeyboardInterrupt
        return trace

    try:
        sys.settrace(trace)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return next(count) > lines  # it may have been swallowed in a generator that was being closed


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)).double()


def check(net):
    """It runs in any thread, with the weights that it saves, and gives their gradient."""
    assert not torch.overrides.has_torch_function((X,))
    assert torch.is_grad_enabled()
    assert torch._C._is_torch_function_enabled()
    (thread := threading.Thread(target=net.merge, daemon=True)).start()
    thread.join(5)
    assert not thread.is_alive()
    assert list(dict(net.named_parameters())) == ["flat_param"]
    twin = model().to(net.flat_param.dtype)
    twin.load_state_dict(net.state_dict())
    for m in (net, twin):
        m.zero_grad()
        probe(m(X.to(net.flat_param.dtype))).backward()
    assert torch.allclose(net.flat_param.grad, net.layout.pack([p.grad for p in twin.parameters()]), atol=1e-5)


def assign(net):
    net.module[0].bias.data = randn(2)
    net(X)


def assign_with_a_backup(net):
    backup, net.module[0].bias.data = net.module[0].bias.data, randn(2)
    net.state_dict()
    net.module[0].bias.data = backup


def checkpointed(net):
    """The recomputation stops early, by an exception that is on its way out while the call leaves the module."""
    layer = net.module[0]
    layer.forward = lambda x: checkpoint(lambda x: nn.Linear.forward(layer, x).exp() + 1, x, use_reentrant=False)
    try:
        fp.call(net, net.flat_param * 2, X).sum().backward()
    finally:
        del layer.forward


ACTIONS = {
    "checkpoint": checkpointed,
    "forward": lambda net: net(X).sum().backward(),
    "unroll": lambda net: fp.unroll(lambda w, x: fp.call(net, w, x).sin().sum(), net.flat_param * 2, [X], fp.sgd()),
    "save and load": lambda net: net.load_state_dict(net.state_dict(), assign=True),
    "convert": lambda net: net.float(),
    "split": lambda net: (net.split(fp.select("0.weight")[:, 0]), net.merge()),
    "assign": assign,
    "assign with a backup": assign_with_a_backup,
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ACTIONS)
def test_the_model_survives(name, slow):
    for lines in itertools.count(step=1 if slow else 29):
        net = fp.flatten(model())
        if not interrupted(lambda net=net: ACTIONS[name](net), lines):
            break
        if name == "convert":
            net.float()  # the plain model too may be left with buffers of the old dtype
        check(net)
    assert lines > 100


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_flatten_and_unflatten_lose_no_weight(slow):
    twin = model()
    for lines in itertools.count(step=1 if slow else 29):
        module, nets = copy.deepcopy(twin), []
        if not interrupted(lambda: nets.append(fp.flatten(module)) or nets[0].unflatten(), lines):  # noqa: B023
            break
        assert_close(module.state_dict(), twin.state_dict())
        if type(module[0].weight) is nn.Parameter:
            check(fp.flatten(module))
        elif nets:
            check(nets[0])
    assert lines > 100


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_ordinary_model_with_a_rule_survives(slow):
    twin = model()
    twin[0].weight.data.sign_()
    for lines in itertools.count(step=1 if slow else 29):
        module = model()
        parameters = list(module.parameters())
        handle = fp.substitute(module, "0.weight", forward=torch.sign, backward=torch.ones(2, 2))

        def action(module=module, handle=handle):
            module(X).sum().backward()
            handle.remove()
            handle.__enter__()

        if not interrupted(action, lines):
            break
        assert not torch.overrides.has_torch_function((X,))
        assert list(map(id, module.parameters())) == list(map(id, parameters))
        with handle, ThreadPoolExecutor() as pool:
            assert_close(pool.submit(module, X).result(5), twin(X))
        handle.remove()
        assert "forward" not in vars(module)
    assert lines > 100


REAL_SIGNALS = """
import copy, random, signal
import torch
import flatparam as fp
from tests.test_interrupts import ACTIONS, model

random.seed(0)
signal.signal(signal.SIGALRM, signal.default_int_handler)
net = fp.flatten(model())
expected, weights = copy.deepcopy(net.state_dict()), list(net.module.parameters())
ACTIONS["unroll"](net)
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            ACTIONS["unroll"](net).vector.sum().backward()
        sum(range(100))  # the signal is on its way
    except KeyboardInterrupt:
        pass
    assert list(map(id, net.module.parameters())) == list(map(id, weights))
    torch.testing.assert_close(net.state_dict(), expected, rtol=0, atol=0)
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer that sends a signal")
def test_real_signals_leave_the_weights_and_the_buffers():
    """In a process of its own, because a signal can leave one of torch's own modes on."""
    subprocess.run([sys.executable, "-c", REAL_SIGNALS], check=True, cwd=Path(__file__).parents[1], timeout=120)
