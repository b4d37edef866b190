import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn

import flatparam as fp
from tests.helpers import Tied, assert_identical, assert_same_state, mlp, randn

SELECTORS = [
    "1.bias",
    fp.select("0.weight")[[2, 0]],
    fp.select("0.weight")[1, :, 0],
    fp.select("1.weight")[:, 1:3],
    fp.select("1.weight")[[4, 1], [0, 3]],
    fp.select("0.bias")[::2],
    "2.0",
]


def model():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Conv1d(2, 3, 2), nn.Linear(4, 5), nn.ParameterList([torch.tensor(1.0)])])


def tuned(source, *selectors, **options):
    for leaf in fp.split(source, *selectors, **options):
        leaf.data += torch.rand_like(leaf) + 1
    return source


def split_elsewhere(target):
    fp.split(target, fp.select("*.weight")[:, 1])
    return target


KINDS = [lambda m: m, fp.flatten]


@given(
    st.lists(st.sampled_from(SELECTORS), min_size=1, unique_by=id),
    st.sampled_from(KINDS),
    st.sampled_from([*KINDS, split_elsewhere, lambda m: split_elsewhere(fp.flatten(m))]),
)
def test_a_delta_turns_the_base_into_the_tuned_model(selectors, source_kind, target_kind):
    source, target = tuned(source_kind(model()), *selectors), target_kind(model())
    fp.load_delta(target, load(save(fp.delta(source))))
    assert_same_state(target, source)
    assert not torch.equal(*(fp.flatten(model()).layout.pack(m.state_dict()) for m in (target, model())))


def test_a_flattened_split_a_tied_weight_and_another_dtype():
    base = Tied()
    source = fp.flatten(tuned(copy.deepcopy(base), fp.select("head.weight")[2]))
    source.flat_param.data += 1
    fp.load_delta(base.float(), fp.delta(source))
    assert_same_state(base, source.float())


def test_float32_leaves_come_back_whole():
    selection = fp.select("1.weight")[:, 1:3], "1.bias"
    source, target = tuned(model().bfloat16(), *selection, dtype=torch.float32), model().bfloat16()
    leaves = fp.split(target, *selection, dtype=torch.float32)
    fp.load_delta(target, fp.delta(source))
    assert_same_state(target, source)
    assert_identical(leaves, [p for p in source.parameters() if p.requires_grad])


@pytest.mark.parametrize(("index", "most"), [((slice(None), slice(0, 512, 8)), 1.01), ("scattered", 1.6)])
def test_a_file_is_about_the_size_of_the_selection(index, most):
    layer = nn.Linear(512, 1024)
    (leaf,) = fp.split(layer, fp.select("weight")[torch.rand(1024, 512) < 0.005 if index == "scattered" else index])
    assert len(save(fp.delta(layer))) < most * leaf.nbytes


def without(delta, key):
    return {name: value for name, value in delta.items() if name != key}


def renamed(delta, old, new):
    return {name.replace(old, new): value for name, value in delta.items()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: renamed(d, "2.weight", "2.wieght"), r"Did you mean '2\.weight'"),
        (lambda d: d | {"2.weight/0/shape": torch.tensor([2, 6])}, r"shape \[2, 6\], but the model's has \[2, 5\]"),
        (lambda d: d | {"2.weight/0/columns": torch.tensor([0, 2, 3])}, "columns from 0 to 4"),
        (lambda d: d | {"2.weight/0/columns": torch.tensor([-1, 2, 2])}, "columns from 0 to 4"),
        (lambda d: d | {"2.weight/0/columns": torch.tensor([1, 0, 1])}, "distinct"),
        (lambda d: d | {"2.weight/0/columns": torch.ones(3)}, "integer"),
        (lambda d: d | {"2.weight/0/values": randn(3, 2)}, r"values of shape \(2, 3\)"),
        (lambda d: without(d, "2.weight/0/columns"), "was saved with"),
        (lambda d: renamed(d, "columns", "colours"), "did not put there"),
        (lambda d: d | {"flatparam_delta": torch.tensor([2, 0])}, "Upgrade"),
        (lambda d: mlp().state_dict(), "load_state_dict"),
        (lambda d: "delta.safetensors", "load_file"),
    ],
)
def test_a_wrong_delta_writes_nothing(damage, message):
    delta, target = fp.delta(tuned(mlp(), "0.bias", fp.select("2.weight")[:, ::2])), mlp()
    before = copy.deepcopy(target)
    with pytest.raises((TypeError, ValueError), match=message):
        fp.load_delta(target, damage(delta))
    assert_same_state(target, before)


def test_a_file_that_was_cut_off_does_not_open():
    with pytest.raises(SafetensorError):
        load(save(fp.delta(tuned(mlp(), "0")))[:-8])


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_is_not_split(kind):
    with pytest.raises(ValueError, match="not split"):
        fp.delta(kind(mlp()))


def test_what_was_unfrozen_after_the_split_is_saved_too():
    source, target = tuned(model(), "1.bias"), model()
    source[0].bias.requires_grad_().data += 1
    fp.load_delta(target, fp.delta(source))
    assert_same_state(target, source)
