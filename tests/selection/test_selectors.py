import pytest
import torch

import flatparam as fp
from tests.helpers import Tied, assert_identical, assert_same_state, mlp, pair, probe, randn


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("mix.bias", ["mix.bias"]),
        ("head.weight", ["embed.weight"]),
        ("head", ["embed.weight", "head.bias"]),
        ("*.bias", ["mix.bias", "head.bias"]),
        ("m?x", ["mix.weight", "mix.bias"]),
        (fp.select("*"), ["embed.weight", "mix.weight", "mix.bias", "head.bias"]),
    ],
)
def test_names(selector, names):
    net = fp.flatten(Tied())
    expected = {name: torch.full(shape, name in names) for name, shape in net.layout.shapes.items()}
    assert_identical(net.layout.unpack(net.mask(selector)), expected)


@pytest.mark.parametrize(
    "index",
    [2, -1, slice(1, 4), slice(None, None, 2), [4, 0], (..., 1), ([0, 2], [1, 2]), (1, 2), None, torch.eye(5, 3) > 0],
    ids=str,
)
def test_indexing_is_torchs(index):
    net, twin = pair(mlp(3, 5, 2))
    expected = torch.zeros(32, dtype=torch.bool)
    expected[:15].view(5, 3)[index] = True
    assert_identical(net.mask(fp.select("0.weight")[index]), expected)
    (leaf,) = net.split(fp.select("0.weight")[index])
    assert leaf.is_contiguous()
    assert_identical(leaf, twin[0].weight[index])


def test_indices_chain_and_a_mask_gives_one_flat_leaf_per_tensor():
    net, twin = pair(mlp())
    assert_identical(net.split(fp.select("2.weight")[1][2:])[0], twin[2].weight[1][2:])
    leaves = net.split(net.mask("*.weight") & ~net.mask(fp.select("*.weight")[0]))
    assert_identical(leaves, [twin[0].weight[1:].flatten(), twin[2].weight[1]])


USES = {
    "mask": lambda net, s: net.mask(*s),
    "mask_grad": lambda net, s: net.mask_grad(*s),
    "split": lambda net, s: net.split(*s),
    "optimizer": lambda net, s: fp.MaskedOptimizer(net, torch.optim.SGD, s),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("selectors", "message"),
    [
        (["0.wieght"], "no parameter matches '0.wieght'. Did you mean '0.weight'"),
        (["1"], "no parameter matches '1'"),
        (["2.bias"], "frozen"),
        (["0", fp.select("0.weight")[5]], r"select\('0.weight'\)\[5\] does not fit '0.weight', of shape \(5, 3\)"),
        ([fp.select("0.weight")[7:9]], r"\[7:9\] selects no entry"),
        ([torch.ones(29, dtype=torch.bool)], r"\(30,\), got .*\(29,\)"),
        ([torch.ones(30)], "must be a bool tensor"),
        ([torch.zeros(30, dtype=torch.bool)], "selects no entry"),
        ([3], "a selector must be"),
        ([], "is empty"),
    ],
)
def test_bad_selectors_change_nothing(use, selectors, message):
    model = mlp()
    model[2].bias.requires_grad_(False)
    net, twin = pair(model)
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        USES[use](net, selectors)
    assert_same_state(net, twin)
    probe(net(randn(3))).backward()
    assert net.flat_param.grad.all()


@pytest.mark.parametrize("use", ["split", "optimizer"])
@pytest.mark.parametrize("selectors", [["embed", "head.weight"], [fp.select("mix.bias")[[1, 1]]]])
def test_overlaps_are_refused(use, selectors):
    with pytest.raises(ValueError, match="overlap"):
        USES[use](fp.flatten(Tied()), selectors)
