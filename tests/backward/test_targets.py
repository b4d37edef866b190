"""By default, feedback alignment covers every weight that a layer call uses, or raises."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.backward.oracles import gradients
from tests.helpers import Tied, gradient, probe, through_torch_save


class Own(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.kernel, self.use = nn.Parameter(torch.randn(3, 3)), use

    def forward(self, x):
        return self.use(x, self.kernel)


def with_feedback(module):
    return {name.removesuffix("_backward") for name in module.state_dict() if name.endswith("_backward")}


def gpt2():
    config = transformers.GPT2Config(vocab_size=19, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), [torch.tensor([[1, 2]])]


def vit():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=4, patch_size=2, **sizes)
    return transformers.ViTForImageClassification(config), [torch.randn(2, 3, 4, 4)]


@pytest.mark.parametrize("kind", [lambda module: module, fp.flatten], ids=["ordinary", "flat"])
@pytest.mark.parametrize(
    ("build", "count"),
    [
        (gpt2, 9),
        (vit, 8),
        (lambda: (nn.TransformerEncoderLayer(4, 2, 4), [torch.randn(3, 1, 4)]), 4),
        (lambda: (nn.TransformerDecoderLayer(4, 2, 4), [torch.randn(3, 1, 4), torch.randn(2, 1, 4)]), 6),
        (lambda: (nn.MultiheadAttention(4, 2, kdim=3, vdim=5), [torch.randn(2, 1, size) for size in (4, 3, 5)]), 4),
    ],
)
def test_every_matrix_gets_feedback_and_nothing_else_changes(build, count, kind):
    module, inputs = build()
    twin = copy.deepcopy(net := kind(module.eval()))
    fp.feedback_alignment(net)
    assert len(with_feedback(net)) == count
    expected = gradients(twin, probe(twin(*inputs)[0]))
    state = net.state_dict()
    for name in with_feedback(net):
        state[f"{name}_backward"].copy_(state[name])
    assert_close(gradients(net, probe(net(*inputs)[0])), expected)


def test_cross_attention_sends_each_error_through_its_own_part_of_the_feedback():
    layer, (query, memory) = nn.MultiheadAttention(4, 2), torch.randn(2, 3, 1, 4, requires_grad=True)
    fp.feedback_alignment(layer)
    layer.in_proj_weight_backward[:4] = 0
    for values in (memory, memory + 1):
        loss = probe(layer(query, memory, values)[0])
        assert [grad.any() for grad in torch.autograd.grad(loss, [query, memory])] == [False, True]


@pytest.mark.parametrize("kind", [lambda module: module, fp.flatten, copy.deepcopy], ids=["ordinary", "flat", "copy"])
@pytest.mark.parametrize(
    "use",
    [
        F.linear,
        lambda x, w: F.conv1d(x.T, 0.1 * w.to(x)[..., None]),
        lambda x, w: F.linear(x, w.chunk(3)[0]),
        lambda x, w: x @ w.T,
        lambda x, w: torch.einsum("oi,bi->bo", w, x),
        lambda x, w: F.linear(x, w * torch.eye(3)),
    ],
)
def test_any_other_matrix_that_a_layer_call_uses_is_named(use, kind):
    module = nn.Sequential(nn.Linear(3, 3), Own(use))
    fp.feedback_alignment(module)
    with pytest.raises(RuntimeError, match=r"'1\.kernel' is used as a layer's weight"):
        kind(module)(torch.ones(2, 3))


def test_an_embedding_that_is_also_a_head_is_named_and_can_be_selected():
    module, tokens = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3)), torch.tensor([1, 2])
    handle = fp.feedback_alignment(module)
    module, handle = through_torch_save((module, handle))
    with pytest.raises(RuntimeError, match=r"'0\.weight' is used as a layer's weight"):
        F.linear(module(tokens), module[0].weight)
    handle.remove()
    fp.feedback_alignment(module, nn.Linear, nn.Embedding)
    module[0].weight_backward.zero_()
    assert not gradient(F.linear(module(tokens), module[0].weight).sum(), module[1].weight).any()


def test_a_model_with_no_usual_layer_and_a_recurrent_layer_are_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"no linear or convolution module.*\(model, '0\.kernel'\)"):
        fp.feedback_alignment(nn.Sequential(Own(F.linear)))
    module = nn.Sequential(nn.GRU(2, 2), nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"'0\.weight_ih_l0' cannot get feedback.*\(model, nn\.Linear\)"):
        fp.feedback_alignment(module)
    fp.feedback_alignment(module, nn.Linear)
    assert with_feedback(module) == {"1.weight"}


def test_embeddings_norms_leaves_and_matrices_with_a_rule_pass():
    module = nn.Sequential(Tied(), nn.Linear(7, 3), nn.LayerNorm((2, 3)), Own(F.linear), Own(lambda x, w: x + w[:2]))
    fp.split(module.double(), fp.select("0.mix.weight")[:2])
    fp.substitute(module, "3", backward=torch.sign)
    fp.feedback_alignment(module)
    assert with_feedback(module) == {"0.embed.weight", "0.mix.weight", "1.weight"}
    module(torch.tensor([1, 2])).sum().backward()
