"""``delta_3.safetensors``, ``whole_5.pt`` and ``rules_2.pt`` are from release 0.8.0."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, trainable
from tests.split.test_quantised import X
from tests.stored.test_formats import STORED, model, step


@pytest.fixture
def stored():
    return torch.load(STORED / "whole_5.pt", weights_only=False)


def base_of(stored):
    (base := model()).load_state_dict(stored["base"])
    return base


def test_a_delta_in_format_3(stored):
    base, delta = base_of(stored), load_file(STORED / "delta_3.safetensors")
    fp.load_delta(copy.deepcopy(base).bfloat16(), delta)
    fp.load_delta(base, delta, trainable=True)
    assert_identical(dict(base.state_dict()), stored["tuned"])
    assert_identical(trainable(base), trainable(stored["run"][0]))
    with pytest.raises(ValueError, match="another base"):
        fp.load_delta(model(), delta)


@pytest.mark.parametrize("source", ["pickle", "state_dict"])
def test_a_run_goes_on_and_knows_its_base(stored, source):
    tuned, optimizer = stored["run"]
    if source == "state_dict":
        (tuned := model()).load_state_dict(stored["tuned"])
        optimizer = fp.MaskedOptimizer(tuned, torch.optim.AdamW, ["*"])
        optimizer.load_state_dict(stored["optimizer"])
    step(tuned, optimizer, stored["x"])
    assert_close(dict(tuned.state_dict()), stored["after_a_step"])
    with fp.base_weights(tuned):
        assert_identical(dict(tuned.state_dict()), stored["base"])


def test_a_quantised_model(stored):
    quantised, tuned_output, base_output = stored["quantised"]
    assert_close(quantised(X), tuned_output)
    with fp.base_weights(quantised):
        assert_close(quantised(X), base_output)
    with pytest.raises(RuntimeError, match=r"Save fp\.delta"):
        quantised.save_pretrained("unused")


def test_a_matrix_without_feedback_is_still_watched():
    module = torch.load(STORED / "rules_2.pt", weights_only=False)
    hidden = module(torch.tensor([1, 2]))
    assert_close(torch.autograd.grad(hidden.sum(), module[0].weight)[0][1], module[1].weight_backward.sum(0))
    with pytest.raises(RuntimeError, match="used as a layer's weight"):
        torch.nn.functional.linear(hidden, module[0].weight)
