"""The layers in plain operations against torch's own, and every stock layer at second order."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import flatparam as fp
from flatparam._torch.trees import tensors_in
from tests.helpers import difference, gradient, probe, randn


@st.composite
def calls(draw):
    """A function and a maker of its arguments, which are sometimes wrong."""
    dtype = draw(st.sampled_from([torch.float64, torch.float32, torch.bfloat16]))
    sizes = [draw(st.sampled_from([0, 1, 2, 3, 3, 3])), 4, *draw(st.lists(st.integers(1, 3), max_size=2))]
    order, fits = draw(st.permutations(range(len(sizes)))), draw(st.sampled_from([0, 0, 0, 0, 1]))
    other = draw(st.sampled_from([dtype, dtype, torch.float32]))
    affine, flag, eps = draw(st.booleans()), draw(st.booleans()), draw(st.sampled_from([1e-5, 0.1]))

    def x(*shape):
        if shape:
            return torch.randn(shape).to(dtype).requires_grad_()
        return torch.empty_permuted(sizes, order, dtype=dtype).copy_(torch.randn(sizes)).requires_grad_()

    def weight(size, given=affine):
        return (torch.rand(size + fits) + 0.5).to(other) if given else None

    def recurrent(kind):
        layer = kind(4, 3, 2, bias=affine, batch_first=flag, bidirectional=eps < 0.1, dtype=dtype)
        return layer(x(3, sizes[0], 4 + fits))

    def attention():
        masks = [None, torch.rand(3, 2 + fits) < 0.7, torch.randn(3, 2).to(other), causal_upper_left(3, 2)]
        query = x(sizes[0], 3, 2, 4).transpose(1, 2) if affine else x(sizes[0], 2, 3, 4)
        return F.scaled_dot_product_attention(
            query, x(sizes[0], 2, 2, 4), x(sizes[0], 2, 2, 4), masks[len(sizes) - 1 - flag]
        )

    last, running = sizes[-1], lambda: weight(4, eps < 0.1)
    return draw(
        st.sampled_from(
            [
                lambda: F.layer_norm(x(), [last], weight(last), weight(last), eps),
                lambda: F.rms_norm(x(), [last], weight(last), eps if flag else None),
                lambda: F.group_norm(x(), 2 + fits, weight(4), weight(4), eps),
                lambda: (F.batch_norm(x(), m := running(), v := running(), weight(4), weight(4), flag, 0.3, eps), m, v),
                lambda: (F.instance_norm(x(), m := running(), v := running(), weight(4), None, flag, 0.3, eps), m, v),
                lambda: F.conv1d(x(2, 4, 5), x(6, 2 + fits, 3), weight(6), last, [sizes[0]], 1 + flag, groups=2),
                lambda: F.conv2d(x(), weight=x(3, 4 + fits, 1, 1), bias=weight(3), stride=1 + flag),
                lambda: F.hardsigmoid(4 * x(), flag),
                attention,
                *(lambda kind=kind: recurrent(kind) for kind in (nn.RNN, nn.GRU, nn.LSTM)),
                *(
                    lambda kind=kind: kind(4, 3, affine, dtype=dtype)(x(2, 4 + fits))
                    for kind in (nn.GRUCell, nn.LSTMCell)
                ),
            ]
        )
    ), dtype


def outcome(run, autocast):
    torch.manual_seed(0)
    try:
        with torch.autocast("cpu", enabled=autocast):
            return tensors_in(run())
    except (RuntimeError, ValueError, IndexError) as error:
        return type(error)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@settings(max_examples=15 * settings().max_examples)
@given(calls(), st.booleans())
def test_a_replacement_equals_its_original(call, autocast):
    run, dtype = call
    expected = outcome(run, autocast)
    with fp.higher_order():
        found = outcome(run, autocast)
    if isinstance(expected, type) or isinstance(found, type):
        assert found is expected
        return
    tolerance = 0.06 if dtype == torch.bfloat16 or autocast else 2e-3 if dtype == torch.float32 else 1e-6
    assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)

    def strides(tensors):
        return [
            [step for step, size in zip(t.stride(), t.shape, strict=True) if size > 1] for t in tensors if t.numel()
        ]

    assert strides(found) == strides(expected)


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_object_has_a_second_derivative(bias):
    query, keys = randn(1, 1, 2, 4).requires_grad_(), randn(1, 1, 3, 4)

    def first(query):
        return gradient(
            probe(F.scaled_dot_product_attention(query.requires_grad_(), keys, keys, bias(2, 3))),
            query,
            create_graph=True,
        )

    with fp.higher_order():
        found = gradient((first(query) * keys[..., :2, :]).sum(), query)
    assert_close(found, difference(first, query, keys[..., :2, :]))


# For each name pattern, first match first: the constructor's arguments, and the inputs made from x, of shape (2, 4).
def picture(dims):
    return lambda x: [(x[..., None] * torch.linspace(1, 2, 4**dims)).sin().view(2, 4, *[4] * dims)]


def unpooling(dims):
    return lambda x: getattr(F, f"max_pool{dims}d")(*picture(dims)(x), 2, return_indices=True)


LABELS, SIGNS = torch.tensor([1, 3]), torch.tensor([1.0, -1.0])
RECIPES = {
    "MaxUnpool": lambda d: ([2], unpooling(d)),
    "Conv": lambda d: ([4, 4, 2], picture(d)),
    "(Batch|Instance)Norm": lambda d: ([4], picture(d or 1)),
    "FractionalMaxPool": lambda d: ([2, 2], picture(d)),
    "LPPool": lambda d: ([2, 2], picture(d)),
    "ConstantPad": lambda d: ([1, 0.5], picture(d)),
    "Pool|Pad|PixelShuffle|PixelUnshuffle|ChannelShuffle|Unfold|LocalResponseNorm|LRN": lambda d: (
        [2],
        picture(d or 2),
    ),
    "Upsampl": lambda d: ([None, 2], picture(2)),
    r"Dropout\d|Softmax2d": lambda d: ([], picture(d)),
    "Fold": lambda d: ([3, 2], picture(1)),
    "GroupNorm": lambda d: ([2, 4], picture(1)),
    "LayerNorm|RMSNorm": lambda d: ([4], lambda x: [x]),
    "AdaptiveLogSoftmax": lambda d: ([4, 4, [2], 2], lambda x: [x, LABELS]),
    "^Linear$|RNN|GRU|LSTM": lambda d: ([4, 4], lambda x: [x]),
    "Bilinear": lambda d: ([4, 4, 4], lambda x: [x, x.sin()]),
    "Embedding(Bag)?$": lambda d: ([4, 4], lambda x: [LABELS[None]]),
    "MultiheadAttention": lambda d: ([4, 2], lambda x: [x, x, x]),
    "TransformerEncoderLayer": lambda d: ([4, 2, 4], lambda x: [x]),
    "TransformerDecoderLayer": lambda d: ([4, 2, 4], lambda x: [x, x.sin()]),
    "Transformer$": lambda d: ([4, 2, 1, 1, 4], lambda x: [x, x.sin()]),
    "Threshold": lambda d: ([0.1, 2.0], lambda x: [x]),
    "Unflatten": lambda d: ([1, (2, 2)], lambda x: [x]),
    "Softmax|Softmin": lambda d: ([1], lambda x: [x]),
    "CTCLoss": lambda d: ([], lambda x: [x[:, None].log_softmax(2), LABELS[None, :1], [2], [1]]),
    "LinearCrossEntropyLoss": lambda d: ([4, 4], lambda x: [x, LABELS]),
    "^NLLLoss|CrossEntropy|MultiMargin": lambda d: ([], lambda x: [x, LABELS]),
    "MultiLabelMargin": lambda d: ([], lambda x: [x, torch.tensor([[1, -1, 0, 0]] * 2)]),
    "CosineEmbedding": lambda d: ([], lambda x: [x, x.cos(), SIGNS]),
    "MarginRanking": lambda d: ([], lambda x: [x[:, 0], x[:, 1], SIGNS]),
    "Triplet|GaussianNLL": lambda d: ([], lambda x: [x, x.sin(), x.exp()]),
    "Loss|Distance|Similarity": lambda d: ([], lambda x: [x.sigmoid(), torch.full_like(x, 0.3).cumsum(1) / 2]),
    "": lambda d: ([], lambda x: [x]),
}
# Containers, base classes, and forms of the layers above.
LEFT_OUT = r"Lazy|Module|Parameter|Container|Sequential|Base$|DataParallel|Transformer(En|De)coder$|NLLLoss2d|Options"
STOCK = [name for name in nn.modules.__all__ if not re.search(LEFT_OUT, name)]


def has_second_derivative(name):
    recipe = next(recipe for pattern, recipe in RECIPES.items() if re.search(pattern, name))
    arguments, inputs = recipe(int(match[1]) if (match := re.search(r"(\d)d$", name)) else 0)
    layer = getattr(nn, name)(*arguments).double()

    def first(point):
        torch.manual_seed(0)
        x, *weights = point.requires_grad_().split([8, *(p.numel() for p in layer.parameters())])
        weights = {key: w.view_as(p) for (key, p), w in zip(layer.named_parameters(), weights, strict=True)}
        output = torch.func.functional_call(layer, weights, tuple(inputs(x.view(2, 4))))
        return gradient(probe(tensors_in(output)[0].sin()), point, create_graph=True)

    point = randn(8 + sum(p.numel() for p in layer.parameters()))
    direction = torch.randn_like(point)
    try:
        with fp.higher_order():
            grad = first(point)
        found = gradient(grad @ direction, point)
    except RuntimeError as error:
        if not re.search("not implemented|no graph|automatic differentiation", str(error)):
            raise
        return False
    assert_close(found, difference(first, point, direction, 1e-7), rtol=1e-4, atol=1e-5, msg=lambda m: f"{name}: {m}")
    return True


@pytest.mark.filterwarnings("ignore")  # some of these layers are deprecated
def test_the_manual_lists_the_stock_layers_that_have_no_second_derivative():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    listed = re.findall(r"`nn\.(\w+)`", page.split("## No second derivative")[1].split("\n\n")[1])
    assert len(STOCK) > 120
    assert sorted(name for name in STOCK if not has_second_derivative(name)) == sorted(listed)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(4), nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.RMSNorm(4)], ids=str)
@pytest.mark.parametrize("mode", ["full", "first_order"])
def test_a_column_of_a_matrix_as_the_vector(norm, mode):
    net = fp.flatten(nn.Sequential(nn.Linear(3, 4), copy.deepcopy(norm), nn.Tanh(), nn.Linear(4, 1)).double())
    matrix, x = torch.randn(net.layout.numel, 2, dtype=torch.float64, requires_grad=True), torch.randn(8, 3).double()

    def run(vector):
        moved = fp.unroll(lambda w, x: fp.call(net, w, x).square().mean(), vector, [x], fp.sgd(0.1), mode=mode).vector
        return moved, torch.autograd.grad(moved.sin().sum(), matrix)

    assert_close(run(matrix[:, 0]), run(matrix[:, 0].clone()))
