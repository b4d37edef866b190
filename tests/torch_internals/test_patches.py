"""flatparam's changes to torch last for the process, so each case has a forked one in which none has been made."""

import functools
import importlib
import subprocess
import sys
import traceback
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint as checkpointing
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.testing import assert_close

import flatparam as fp

pytestmark = pytest.mark.xdist_group("patches")
NEW_TORCH = torch.__version__ >= "2.14"


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


class Model(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return Double.apply(
            checkpointing.checkpoint(lambda x: nn.Linear.forward(self, x).sin(), x, use_reentrant=False)
        )


def use_every_patch():
    net = fp.flatten(Model())
    result = fp.unroll(lambda w, x: fp.call(net, w, x).sum(), net.flat_param, [torch.ones(2)], fp.sgd(0.1))
    result.vector.sum().backward()
    fp.split(nn.Linear(2, 2), fp.select("weight")[0])


def earlier_patches_still_run():
    seen = set()

    def spy_on_constructor(cls):
        original = cls.__init__
        cls.__init__ = lambda self, *args, **kwargs: seen.add(cls) or original(self, *args, **kwargs)

    classes = {BackwardCFunction, checkpointing._CheckpointFrame, checkpointing._checkpoint_hook}
    classes -= {BackwardCFunction} if NEW_TORCH else set()  # it is not patched there
    for cls in classes:
        spy_on_constructor(cls)
    use_every_patch()
    seen.clear()
    Model()(torch.ones(2))
    assert seen == classes


def other_models_are_unchanged():
    model, x = Model(), torch.randn(3, 2)

    def gradients():
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    expected = gradients()
    use_every_patch()
    assert_close(gradients(), expected, rtol=0, atol=0)
    if NEW_TORCH:
        assert checkpointing.checkpoint(use_reentrant=False)(torch.exp)(torch.zeros(1)) == 1


def checkpoint_may_be_a_partial():
    checkpointing.checkpoint = functools.partial(checkpointing.checkpoint, use_reentrant=False)
    use_every_patch()


def checkpoint_may_be_a_function_of_the_user():
    original = checkpointing.checkpoint
    checkpointing.checkpoint = lambda *args, **kwargs: original(*args, **kwargs)
    use_every_patch()


def a_torch_that_skips_the_frame_constructor_is_refused():
    class Frame(checkpointing._CheckpointFrame):
        __init__ = checkpointing._CheckpointFrame.__init__

    checkpointing._CheckpointFrame = type(
        "Unused", (), {"__new__": lambda cls, *args, **kwargs: Frame(*args, **kwargs)}
    )
    net = fp.flatten(Model())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"relies on .*_CheckpointFrame"):
            net(torch.ones(2))


def a_torch_that_skips_the_node_constructor_is_refused():
    """As pytorch/pytorch#189898 proposed. From torch 2.14, a call uses a public hook, and does not need it."""
    from flatparam._torch.patches import _Identity

    _Identity._backward_cls.__init__ = lambda self: None
    with nullcontext() if NEW_TORCH else pytest.raises(RuntimeError, match=r"relies on .*BackwardCFunction"):
        fp.flatten(Model())(torch.ones(2))


def a_torch_that_skips_function_apply_is_refused():
    from flatparam._torch.patches import _Identity

    _Identity.apply = vars(torch._C._FunctionBase)["apply"].__get__(None, _Identity)
    model = Model()
    with pytest.raises(RuntimeError, match=r"relies on .*Function\.apply"):
        fp.split(model, fp.select("weight")[0])
    assert type(model.weight) is nn.Parameter
    assert model.weight.requires_grad


def a_torch_without_a_patched_name_is_refused():
    del checkpointing._CheckpointFrame
    with pytest.raises(RuntimeError, match="relies on _CheckpointFrame"):
        fp.flatten(nn.Linear(2, 2))(torch.ones(2))


CASES = [
    earlier_patches_still_run,
    other_models_are_unchanged,
    checkpoint_may_be_a_partial,
    checkpoint_may_be_a_function_of_the_user,
    a_torch_that_skips_the_frame_constructor_is_refused,
    a_torch_that_skips_the_node_constructor_is_refused,
    a_torch_that_skips_function_apply_is_refused,
    a_torch_without_a_patched_name_is_refused,
]


def run_case(case):
    try:
        case()
    except BaseException:
        print(traceback.format_exc(), flush=True)
    else:
        print("passed", case.__name__, flush=True)


@pytest.fixture(scope="module")
def report():
    command = [sys.executable, "-m", "tests.torch_internals.test_patches"]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("case", CASES)
def test_in_a_fresh_process(report, case):
    assert f"passed {case.__name__}\n" in report, report


if __name__ == "__main__":
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # once, and not in each child
    for each in CASES:
        (child := get_context("fork").Process(target=run_case, args=[each])).start()
        child.join()
