"""A penalty on a split model has the plain model's gradient at the selected entries, or is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import gradient, mlp, probe, through_torch_save, trainable
from tests.split.test_split import ROWS, Using, X, twins

PENALTIES = {
    "squares": lambda tensors: sum(p.square().sum() for p in tensors),
    "powers": lambda tensors: sum([(p**2).sum() for p in list(tensors) if p.ndim > 1]),
    "distances": lambda tensors: sum((1 - p).abs().sum() for p in tensors),
    "one vector": lambda tensors: nn.utils.parameters_to_vector(tensors).square().sum(),
    "one call": lambda tensors: sum(torch._foreach_norm(list(tensors), 1)),
}


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
def test_a_penalty_over_all_parameters_is_refused_and_one_over_either_copy_is_right(penalty):
    model, twin, (leaf,) = twins(mlp(), ROWS)
    penalty(model.parameters()).item()  # logging it is fine
    with pytest.raises(RuntimeError, match="twice"):
        (probe(model(X)) + penalty(model.parameters())).backward()
    expected = gradient(probe(twin(X)) + penalty(twin.parameters()), twin[0].weight)[1:3]
    weights = [p for name, p in model.named_parameters() if "slice" not in name]
    for tensors in (trainable(model), weights):
        assert_close(gradient(probe(model(X)) + penalty(tensors), leaf), expected)


def test_the_same_operation_in_two_places_is_no_mistake():
    model, twin, (leaf,) = twins(Using(lambda layer, x: x @ layer.weight.square()), fp.select("layer.weight")[:2])
    found = gradient(probe(model(X)) + leaf.square().sum(), leaf)
    assert_close(found, gradient(probe(twin(X)) + twin.layer.weight[:2].square().sum(), twin.layer.weight)[:2])


def test_a_leaf_is_a_plain_parameter_in_copies_and_once_the_graph_is_gone():
    model, _, (leaf,) = twins(mlp(), ROWS)
    for duplicate in (copy.deepcopy, through_torch_save):
        norm = model[0].weight.norm()
        assert type(duplicate(model)[0].weight_slice0) is nn.Parameter
    del norm
    assert type(leaf) is nn.Parameter
