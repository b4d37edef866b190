import io

import pytest
import torch
from torch import nn

import flatparam as fp
from tests.helpers import Tied, assert_identical, assert_same_state, join, mlp, normed, pair, randn


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def get_extra_state(self):
        return torch.tensor(3)

    def set_extra_state(self, state):
        self.extra = state


def awkward():
    return nn.ModuleDict({"module": nn.ModuleDict({"module": normed()}), "flat_param": Versioned(2, 2).double()})


@pytest.mark.parametrize("make", [normed, Tied, awkward])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_checkpoints_go_both_ways(make, nested, assign):
    def place(model):
        return nn.ModuleDict({"a": mlp(), "net": model, "net2": mlp()}) if nested else model

    net, source, target = fp.flatten(make()), place(make()), place(make())
    flat = place(net)
    flat.load_state_dict(source.state_dict(), assign=assign)
    assert_identical(net.flat_param, join((source["net"] if nested else source).parameters()))
    file = io.BytesIO()
    torch.save(flat.state_dict(), file)
    assert b"flatparam" not in file.getvalue()
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_state(target, source)
    assert_same_state(flat, source)


def test_layer_versions_and_extra_state_travel():
    net, twin = pair(nn.Sequential(Versioned(2, 2)))
    parent = nn.Sequential(fp.flatten(nn.Sequential(Versioned(2, 2))))
    net.load_state_dict(twin.state_dict())
    twin.load_state_dict(net.state_dict())
    parent.load_state_dict(parent.state_dict())
    for layer in (net.module[0], twin[0], parent[0].module[0]):
        assert (layer.loaded_version, layer.extra) == (7, 3)


def test_another_architecture_of_equal_size_gets_torchs_errors():
    net, twin = pair(nn.Sequential(nn.Linear(2, 6, bias=False)))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        net.load_state_dict(nn.Sequential(nn.Linear(3, 4, bias=False)).state_dict())
    other = {"weight": torch.zeros(6, 2)}
    assert net.load_state_dict(other, strict=False) == twin.load_state_dict(other, strict=False)
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "0\.0\.weight"'):
        nn.Sequential(net).load_state_dict({})
    assert_same_state(net, twin)
    assert len(list(net.parameters())) == 1


def test_the_state_dict_is_live_as_torchs_is():
    net = fp.flatten(mlp())
    bias = randn(2)
    net.state_dict()["2.bias"].copy_(bias)
    assert_identical(net.flat_param[-2:], bias)


def test_tensors_on_the_flat_module_itself_are_saved():
    net, other = fp.flatten(mlp()), fp.flatten(mlp())
    for value, model in enumerate((net, other)):
        model.rate, model.count = nn.Parameter(torch.tensor(value + 0.5)), nn.Buffer(torch.tensor(value))
    other.load_state_dict(net.state_dict())
    assert (other.rate, other.count) == (0.5, 0)
    other.load_state_dict(mlp().state_dict())


def test_a_tensor_on_the_flat_model_does_not_load_from_another_shape():
    net = fp.flatten(nn.Linear(1, 1))
    net.register_buffer("scales", torch.ones(3))
    with pytest.raises(RuntimeError, match=r"size mismatch for scales.*\(1,\).*\(3,\)"):
        net.load_state_dict(net.state_dict() | {"scales": torch.zeros(1)})
