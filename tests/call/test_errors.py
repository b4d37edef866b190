"""Errors of torch's that name no way out are replaced by ones that do."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.helpers import elsewhere, mlp, randn


class Around(nn.Linear):
    def __init__(self, run):
        super().__init__(3, 3, dtype=torch.float64)
        self.run = run

    def forward(self, x):
        return self.run(super().forward, x)


def test_a_captured_inference_tensor():
    with torch.inference_mode():
        x = randn(4)
        with pytest.raises(RuntimeError, match=r"made under torch.inference_mode\(\).*in batches"):
            fp.unroll(lambda w, _: (w * x).sin().sum(), randn(4), [None], fp.sgd())


def test_a_mapping_of_inference_tensors_is_a_batch_like_any_other():
    """A tokenizer's BatchEncoding is a UserDict."""
    w, x = randn(4), randn(4)
    with torch.inference_mode():
        result = fp.unroll(lambda w, batch: (w * batch["x"]).sum(), w, [UserDict(x=x.clone())], fp.sgd(1.0))
    assert_close(result.vector, w - x)


@pytest.mark.parametrize(
    ("run", "advice"),
    [
        (lambda layer, x: checkpoint(layer, layer(x), use_reentrant=True), "use_reentrant=False"),
        (lambda layer, x: layer(x.clone().requires_grad_()), "disable_input_require_grads"),
    ],
)
def test_what_torch_func_forbids_in_a_model(run, advice):
    net = fp.flatten(Around(run))
    with pytest.raises(RuntimeError, match=advice):
        torch.func.grad(lambda w: fp.call(net, w, randn(2, 3)).sum())(elsewhere(net))


def test_a_vmapped_unroll_inside_a_checkpoint():
    net = fp.flatten(mlp())

    def adapt(x):
        return fp.unroll(lambda w, x: fp.call(net, w, x).sum(), net.flat_param, x, fp.sgd()).vector

    with pytest.raises(RuntimeError, match="Move the checkpoint inside the model"):
        checkpoint(torch.vmap(adapt), randn(2, 4, 3).requires_grad_(), use_reentrant=False)


def test_common_slips_get_the_right_advice():
    net = fp.flatten(torch.nn.Linear(1, 1))
    result = fp.unroll(lambda w, _: w.sum(), net.flat_param, [None], fp.sgd())
    with pytest.raises(TypeError, match=r"Pass its \.vector"):
        fp.call(net, result, torch.ones(1))
    with pytest.raises(ValueError, match=r"Leave out \.item\(\)"):
        fp.unroll(lambda w, _: w.sum().item(), net.flat_param, [None], fp.sgd())
