"""``kinds_3.pt`` and ``kinds_4.pt`` have the models of releases 0.3.0 and 0.4.0, and what each computed there."""

import copy
import pickle
from pathlib import Path
from pickletools import genops

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, through_torch_save, trainable
from tests.stored.test_formats import model, step

SELECTORS = (
    fp.select("5.weight")[:, ::2],
    "1",
    fp.select("0.weight")[1:3],
    fp.select("3.weight")[[0, 3], [1, 2]],
    fp.select("0.weight")[0],
)
COPIES = {"as released": lambda stored: stored, "saved again": through_torch_save, "copied": copy.deepcopy}


@pytest.fixture(params=["kinds_3.pt", "kinds_4.pt"])
def file(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture(params=COPIES)
def stored(request, file):
    return COPIES[request.param](torch.load(file, weights_only=False))


def test_a_new_pickle_names_no_module_of_the_package():
    stored = torch.load(Path(__file__).with_name("kinds_4.pt"), weights_only=False)
    del stored["public"]  # the classes themselves
    strings = {argument for _, argument, _ in genops(pickle.dumps(stored, protocol=2)) if isinstance(argument, str)}
    assert {string for string in strings if string.startswith("flatparam") and " " in string} == {"flatparam _restore"}


def test_models(stored, file):
    for name, net in stored["models"].items():
        found = {"state": copy.deepcopy(dict(net.state_dict())), "output": net(stored["x"]), "delta": None}
        found["output"].sin().sum().backward()
        torch.optim.SGD(trainable(net), 1).step()
        found["after_a_step"] = dict(net.state_dict())
        expected = stored["expected"][name]
        if name == "split, flat and split" and file.name == "kinds_3.pt":  # that release's delta lacked the slices
            assert expected.pop("delta").keys() < fp.delta(net).keys()
            del found["delta"]
        elif expected["delta"] is not None:  # the header has a checksum of the exact bits
            parts = {key: t for key, t in fp.delta(net).items() if not key.endswith(("/leaf", "/parameter", "/buffer"))}
            found["delta"] = parts | {"flatparam_delta": expected["delta"]["flatparam_delta"]}
        assert_close({name: found}, {name: expected})


def test_a_pickle_that_begins_at_a_layer(stored):
    assert stored["layer"].parents == [stored["models"]["cyclic"]]
    assert stored["layer"] is stored["models"]["cyclic"].module[0]


def test_handles(stored):
    for name, handle in stored["handles"].items():
        net, state = stored["models"][name], stored["expected"][name]["state"]
        handle.remove()
        assert not [key for key in net.state_dict() if key.endswith(("ward", "seed"))]
        with handle:
            assert_identical(dict(net.state_dict()), state)
            assert_close(net(stored["x"]), stored["expected"][name]["output"])
    net, handle, state = stored["removed"]
    with handle:
        assert_identical(net.state_dict(), state)


def test_unflatten_removes_the_rules_that_were_added_to_the_flat_model(stored):
    assert "2.feedback_seed" not in stored["models"]["direct feedback, flat"].unflatten().state_dict()
    assert "forward" in vars(stored["models"]["a rule inside a flat model"].unflatten())


@pytest.mark.parametrize("source", ["pickle", "state_dict"])
@pytest.mark.parametrize("held", ["leaves", "parameters", "trainable", "all"])
def test_an_optimizer_of_a_split_flat_model_goes_on(stored, held, source):
    net, optimizer = stored["runs"][held]
    if source == "state_dict":
        net = fp.flatten(model())
        leaves = net.split("*" if held == "all" else SELECTORS)
        optimizer = torch.optim.Adam({"leaves": leaves, "trainable": trainable(net)}.get(held, net.parameters()))
        for target, saved in zip((net, optimizer), stored["checkpoints"][held], strict=True):
            target.load_state_dict(saved)
    step(net, optimizer, stored["x"])
    assert_close(dict(net.state_dict()), stored["after_a_step"][held])


def test_the_other_objects(stored):
    assert_identical(tuple(stored["progress"]), (1, torch.tensor(-2.0), torch.full((2,), -2.0)))
    for name, value in stored["public"].items():
        assert value is getattr(fp.compat if name == "ReparamModule" else fp, name)


def test_a_pickled_split_model_takes_its_saved_optimizer_state(stored):
    net, _ = stored["runs"]["parameters"]
    optimizer = torch.optim.Adam(net.parameters())
    optimizer.load_state_dict(stored["checkpoints"]["parameters"][1])
    step(net, optimizer, stored["x"])
    assert_close(dict(net.state_dict()), stored["after_a_step"]["parameters"])


def test_an_old_state_of_whole_tensors_in_another_order_is_refused():
    saved = torch.load(Path(__file__).with_name("kinds_3.pt"), weights_only=False)["checkpoints"]["all"][1]
    net = fp.flatten(model())
    leaves = net.split(*reversed(net.layout.shapes))
    with pytest.raises(ValueError, match="in another order"):
        torch.optim.Adam(leaves).load_state_dict(saved)
