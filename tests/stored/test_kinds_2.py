"""``kinds_2.pt`` has every kind of object that release 0.2.0 can put into a pickle, and what each computed there."""

import zipfile
from pathlib import Path
from pickletools import genops

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from flatparam._formats import KINDS
from tests.helpers import assert_identical, through_torch_save
from tests.stored.test_formats import step, with_todays_names

FILE = Path(__file__).with_name("kinds_2.pt")


@pytest.fixture(params=["as released", "saved again"])
def stored(request):
    stored = torch.load(FILE, weights_only=False)
    return stored if request.param == "as released" else through_torch_save(stored)


def test_every_kind_is_in_a_stored_file():
    strings = set()
    for path in FILE.parent.glob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            (pickled,) = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
        for opcode, argument, _ in genops(pickled):
            if isinstance(argument, str):
                strings.add(argument.split()[-1] if opcode.name == "GLOBAL" else argument)
    assert set(KINDS) - strings == set()


def test_models(stored):
    for name, model in stored["models"].items():
        output = model(stored["x"])
        output.sin().sum().backward()
        grads = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
        found = {"state": dict(model.state_dict()), "output": output, "grads": grads}
        expected = stored["expected"][name]
        assert_close({name: found}, {name: expected | {"grads": with_todays_names(model, expected["grads"])}})


def test_handles_still_remove_their_rules(stored):
    for name, handle in stored["handles"].items():
        handle.remove()
        net = stored["models"][name]
        plain = stored["net"]
        plain.load_state_dict(net.state_dict())
        assert_close(*[torch.autograd.grad(m(stored["x"]).sin().sum(), m.flat_param) for m in (net, plain)])


def test_handles_can_be_entered_again(stored):
    for name, handle in stored["handles"].items():
        handle.remove()
        with handle:
            assert_close(dict(stored["models"][name].state_dict()), stored["expected"][name]["state"])


@pytest.mark.parametrize("source", ["pickle", "state_dict"])
def test_a_masked_optimizer_goes_on(stored, source):
    net, optimizer = stored["models"]["masked"], stored["masked_optimizer"]
    if source == "state_dict":
        optimizer = fp.MaskedOptimizer(net, torch.optim.AdamW, ["*"])
        optimizer.load_state_dict(stored["masked_optimizer_state"])
    step(net, optimizer, stored["x"])
    assert_close(net.flat_param, stored["after_a_step"])


def test_rules_go_on_from_their_results(stored):
    def loss(w, x):
        return fp.call(stored["net"], w, x).sin().sum()

    for (name, masked), (first, expected) in stored["runs"].items():
        assert_identical(first.aux[0], stored["net"].flat_param[:2])
        options = {"state": first.state, "mask": stored["mask"] if masked else None}
        found = fp.unroll(loss, first.vector, [stored["x"]] * 2, stored["rules"][name], **options).vector
        assert_close({name: found}, {name: expected})


def test_rules_from_torch_optimizers_go_on():
    for name, (rule, first, expected) in torch.load(FILE.with_name("optimizers_1.pt"), weights_only=False).items():
        found = fp.unroll(lambda w, _: w.sin().sum(), first.vector, range(2), rule, state=first.state).vector
        assert_close({name: found}, {name: expected})


def test_the_other_objects(stored):
    net, (last, _) = stored["net"], stored["runs"]["grouped", True]
    progress = stored["progress"]
    assert_identical((progress.index, progress.loss, progress.vector), (1, last.losses[-1], last.vector))
    assert stored["layout"] == net.layout
    assert_identical(net.mask(stored["selection"]), net.mask(fp.select("0.weight")[1:3, ::2]))
    assert len(stored["retired_hooks"].state_dict()) >= 5


def test_public_functions_and_classes(stored):
    """As in ``partial(fp.adam, 0.1)`` among a checkpoint's hyperparameters."""
    for name, value in stored["public"].items():
        assert value is getattr(fp.compat if name == "ReparamModule" else fp, name)
