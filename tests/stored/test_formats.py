"""Files that released versions wrote. They are never regenerated: a new format adds a new file."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.backward import oracles
from tests.helpers import assert_identical, probe, through_torch_save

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


def with_todays_names(net, grads):
    """``net.split`` kept its leaves on the flat model, as ``leaf0_0_weight``, beside views such as ``frozen0``."""
    if not any(key.startswith("leaf") for key in grads):
        return grads
    leaves = {key.split("_", 1)[1]: grad for key, grad in grads.items() if key.startswith("leaf") and grad is not None}
    trained = [key for key, p in net.named_parameters() if p.requires_grad]
    assert len(trained) == len(leaves)
    renamed = {key: leaves[key.removeprefix("module.").removesuffix("_slice0").replace(".", "_")] for key in trained}
    return dict.fromkeys(dict(net.named_parameters())) | renamed if "frozen0" in grads else renamed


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


@pytest.fixture(params=["as released", "saved again"])
def whole(request):
    stored = torch.load(STORED / "whole_1.pt", weights_only=False)
    return stored if request.param == "as released" else through_torch_save(stored)


@pytest.mark.parametrize("name", ["plain", "tied", "split", "masked", "weight_norm", "recurrent", "compat", "parent"])
def test_a_whole_model_in_format_1(whole, name):
    net, expected = whole["nets"][name], whole["expected"][name]
    assert_identical(dict(net.state_dict()), dict(expected["state"]))
    output = net(whole["x"])
    output = output[0] if name == "recurrent" else output
    assert_close(output, expected["output"])
    output.sin().sum().backward()
    assert_close({key: p.grad for key, p in net.named_parameters()}, with_todays_names(net, expected["grads"]))


@pytest.mark.parametrize(("name", "optimizer"), [("split", "adam"), ("masked", "masked_optimizer")])
def test_an_optimizer_pickled_with_its_model(whole, name, optimizer):
    step(whole["nets"][name], whole[optimizer], whole["x"])
    assert_close(dict(whole["nets"][name].state_dict()), dict(whole["expected"][optimizer]))


def test_the_other_objects_in_format_1(whole):
    for name in ("mixed", "inner"):
        assert_identical(dict(whole[name].state_dict()), dict(whole["expected"][name]))
    assert len(list(whole["inner"].parameters())) == 5
    with pytest.raises(RuntimeError, match="unflatten"):
        whole["unflattened"](whole["x"])
    assert whole["layout"] == whole["nets"]["tied"].layout
    net = whole["nets"]["split"]
    assert_identical(net.mask(whole["selection"]), net.mask(fp.select("0.weight")[1:3]))
    assert whole["rules"][0].step(torch.ones(1), torch.ones(1), whole["rules"][0].init(torch.ones(1)))[0] == 0.9
    whole["handle"].remove()
    assert "5.weight_backward" not in net.state_dict()
    assert b"flatparam" not in pickle.dumps(net.unflatten())


def test_a_new_pickle_names_nothing_private(whole):
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(whole))).load()
    assert {name for name in names if "flatparam" in name[0]} == {("flatparam", "_restore")}


@pytest.mark.parametrize("name", ["fp.split", "net.split"])
def test_a_whole_model_in_format_2(name):
    stored = torch.load(STORED / "whole_2.pt", weights_only=False)
    step(*stored["runs"][name], stored["x"])
    assert_close(dict(stored["runs"][name][0].state_dict()), stored["after_a_step"][name])


def test_a_delta_in_format_1():
    stored, base = torch.load(STORED / "whole_2.pt", weights_only=False), model()
    base.load_state_dict(stored["base"], strict=False)
    fp.load_delta(base, load_file(STORED / "delta_1.safetensors"))
    assert_identical(dict(base.named_parameters()), stored["tuned"])


@pytest.fixture
def release_3():
    stored, base = torch.load(STORED / "whole_3.pt", weights_only=False), model()
    base.load_state_dict(stored["base"])
    return stored, base


@pytest.mark.parametrize("rule", oracles.RULES)
def test_an_ordinary_model_with_a_backward_rule(rule):
    """The file has each model with its handle, which has been removed for feedback alignment."""
    stored = torch.load(STORED / "rules_1.pt", weights_only=False)
    (module, handle), x = stored["models"][rule], stored["x"]
    with handle:
        assert_identical(dict(module.state_dict()), stored["states"][rule])
        assert_close(oracles.gradients(module, probe(module(x))), oracles.expected(rule, stored["states"][rule], x))
    assert_identical(module(x), oracles.model()(x))


def test_a_delta_in_format_2(release_3):
    """It has two selections and BatchNorm's statistics."""
    (stored, base), delta = release_3, load_file(STORED / "delta_2.safetensors")
    fp.load_delta(base, delta)
    assert_identical(dict(base.state_dict()), dict(stored["tuned"]))
    with pytest.raises(ValueError, match="another base"):
        fp.load_delta(model(), delta)


@pytest.mark.parametrize("source", ["pickle", "state_dict"])
def test_a_masked_optimizer_of_an_ordinary_model_goes_on(release_3, source):
    stored, base = release_3
    tuned, optimizer = stored["run"]
    if source == "state_dict":
        (tuned := model()).load_state_dict(stored["tuned"])
        optimizer = fp.MaskedOptimizer(tuned, torch.optim.AdamW, ["*"])
        optimizer.load_state_dict(stored["optimizer"])
    step(tuned, optimizer, stored["x"])
    fp.load_delta(base, fp.delta(tuned))
    assert_close(dict(base.state_dict()), stored["after_a_step"])


def test_an_optimizers_checksum_of_its_selection_still_matches(release_3):
    stored, base = release_3
    selectors = fp.select("0.weight")[[2, 0]], fp.select("3.weight")[[0, 3], [1, 2]], fp.select("5.weight")[:, 1:3]
    optimizer = torch.optim.Adam(fp.split(base, *selectors))
    optimizer.load_state_dict(stored["adam"])
    assert "flatparam_selection" in optimizer.param_groups[0]
    step(base, optimizer, stored["x"])
    assert "flatparam_selection" not in optimizer.param_groups[0]


def test_a_rule_from_an_optimizer_starts_from_its_stored_state():
    """The file has a rule from Adam after two steps, in two groups, and where Adam itself was three steps later."""
    stored = torch.load(STORED / "optimizer_rule_1.pt", weights_only=False)
    found = fp.unroll(lambda w, _: w.sin().sum(), stored["start"], range(3), stored["rule"]).vector
    assert_close(found, stored["end"])
