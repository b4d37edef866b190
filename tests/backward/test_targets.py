"""No matrix is left out of feedback alignment in silence."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import flatparam as fp
from tests.helpers import Tied


class OwnConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(2, 2, 3))

    def forward(self, x):
        return F.conv1d(x, self.kernel, padding=1)


def with_feedback(module):
    return {name.removesuffix("_backward") for name in module.state_dict() if name.endswith("_backward")}


def follow_advice(message, module):
    exec(re.search(r"fp\.feedback_alignment\(model, .*?\)", message)[0], {"fp": fp, "model": module})


def gpt2():
    config = transformers.GPT2Config(vocab_size=19, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), torch.tensor([[1, 2]])


@pytest.mark.parametrize(
    ("build", "named", "count"),
    [
        (gpt2, "'transformer.h.*.attn.c_attn.weight'", 9),
        (lambda: (nn.Sequential(OwnConvolution(), nn.Linear(3, 2)), torch.ones(1, 2, 3)), "'0.kernel'", 2),
        (lambda: (nn.TransformerEncoderLayer(4, 2, 4), torch.ones(3, 1, 4)), "'self_attn.in_proj_weight'", 4),
    ],
)
def test_the_warning_has_a_call_that_covers_every_matrix(build, named, count):
    module, x = build()
    with pytest.warns(UserWarning, match=f"travel back through {re.escape(named)}") as caught:
        fp.feedback_alignment(module)
    assert caught[0].filename == __file__
    module, _ = build()
    follow_advice(str(caught[0].message), module)
    assert len(with_feedback(module)) == count
    module(x)[0].sum().backward()


def test_a_glob_is_given_only_where_it_matches_no_more():
    module = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 2), nn.Linear(2, 2), OwnConvolution(), OwnConvolution())
    with pytest.warns(UserWarning, match=re.escape("(model, '1.weight', '2.weight', '*.kernel')")):
        fp.feedback_alignment(module)


def test_a_model_with_no_usual_layer_gets_the_advice_in_its_error():
    module = nn.Sequential(OwnConvolution())
    with pytest.raises(ValueError, match="no linear or convolution module") as caught:
        fp.feedback_alignment(module)
    follow_advice(str(caught.value), module)
    assert with_feedback(module) == {"0.kernel"}


def test_what_cannot_be_included_is_named_too():
    with pytest.warns(UserWarning, match="'0.weight_ih_l0', '0.weight_hh_l0' as usual, and no selector"):
        fp.feedback_alignment(nn.Sequential(nn.GRU(2, 2), nn.Linear(2, 2)))


def test_embeddings_norms_leaves_and_matrices_with_a_rule_give_no_warning():
    module = nn.Sequential(Tied(), nn.Embedding(3, 2), nn.LayerNorm((2, 2)), OwnConvolution())
    fp.split(module, fp.select("0.mix.weight")[:2])
    fp.substitute(module, "3", backward=torch.sign)
    fp.feedback_alignment(module)
    assert with_feedback(module) == {"0.embed.weight", "0.mix.weight"}
