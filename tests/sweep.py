"""Real architectures at tiny random sizes, each against its plain twin. Run by ``make sweep``, and not ``make test``.

``SWEEP_SEED`` picks other sizes.
"""

import copy
import os
import random

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    assert_compiled_loop_is_exact,
    gradient,
    load,
    plain_gradient,
    probe,
    through_torch_save,
    trainable,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # these libraries warn of their own deprecations
SEED = os.environ.get("SWEEP_SEED", "0")


def draw_sizes(draw):
    heads = draw.choice([2, 4])
    return heads, heads * draw.choice([4, 8]), draw.choice([1, 2])


def text(kind, inputs=("input_ids",), **special):
    def build(draw):
        heads, width, layers = draw_sizes(draw)
        options = {
            "vocab_size": 31,
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        config = transformers.AutoConfig.for_model(kind, **options | special)
        tokens = torch.randint(3, 31, (2, draw.randint(6, 9)))
        return transformers.AutoModel.from_config(config), dict.fromkeys(inputs, tokens)

    return build


def pictures(kind, **special):
    def build(draw):
        heads, width, layers = draw_sizes(draw)
        sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
        options = sizes | {"intermediate_size": 2 * width, "image_size": 32, "patch_size": 8}
        config = transformers.AutoConfig.for_model(kind, **(special or options))
        return transformers.AutoModel.from_config(config), {"pixel_values": torch.randn(2, 3, 32, 32).double()}

    return build


def from_timm(name, size=32, **special):
    def build(draw):
        options = {key: value(draw) if callable(value) else value for key, value in special.items()}
        model = timm.create_model(name, num_classes=draw.randint(2, 5), **options)
        return model, {"x": torch.randn(draw.randint(3, 4), 3, size, size).double()}

    return build


def width(draw):
    return draw.choice([12, 24])


PAIRED = "input_ids", "decoder_input_ids"
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
MOE = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
TOKENS = {"img_size": 32, "patch_size": 8, "embed_dim": width, "depth": 2}
STAGES = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}
ARCHITECTURES = {
    **{kind: text(kind) for kind in ["bert", "roberta", "electra", "gpt2", "gpt_neox", "llama", "mistral", "qwen2"]},
    **{kind: text(kind) for kind in ["bloom", "falcon", "phi", "olmo", "deberta-v2", "starcoder2", "mpnet"]},
    "llama, dynamic RoPE": text("llama", max_position_embeddings=4, rope_parameters=DYNAMIC),
    "albert": text("albert", embedding_size=8),
    "distilbert": text("distilbert", hidden_dim=16),
    "opt": text("opt", ffn_dim=16),
    "gemma2": text("gemma2", head_dim=8),
    "qwen3": text("qwen3", head_dim=8),
    "mixtral": text("mixtral", num_local_experts=3, **MOE),
    "mamba": text("mamba", state_size=4),
    "t5": text("t5", PAIRED, d_kv=4, d_ff=16, num_decoder_layers=1),
    "bart": text("bart", PAIRED, **BART),
    **{kind: pictures(kind) for kind in ["vit", "deit", "beit", "dinov2"]},
    "convnext": pictures("convnext", hidden_sizes=[8, 8, 8, 8], depths=[1, 1, 1, 1]),
    "timm resnet": from_timm("resnet10t", 64, channels=(8, 8, 16, 16)),
    "timm mobilenetv2": from_timm("mobilenetv2_035", 64),
    "timm mobilenetv3": from_timm("mobilenetv3_small_050", 64),
    "timm efficientnet": from_timm("test_efficientnet", 64),
    "timm convnext": from_timm("convnextv2_atto", **STAGES),
    "timm nfnet": from_timm("test_nfnet"),
    "timm vit": from_timm("vit_tiny_patch16_224", **TOKENS),
    "timm beit": from_timm("beit_base_patch16_224", num_heads=2, **TOKENS),
    "timm eva": from_timm("eva02_tiny_patch14_224", 28, img_size=28, embed_dim=24, depth=2),
    "timm mixer": from_timm("gmlp_ti16_224", img_size=32),
    "timm swin": from_timm(
        "swin_tiny_patch4_window7_224", img_size=32, embed_dim=width, depths=(2, 1), num_heads=(2, 2), window_size=4
    ),
    "timm levit": from_timm("levit_128s", 64, img_size=64, embed_dim=(16, 16, 32), depth=(1, 1, 1), key_dim=4),
    "timm tiny_vit": from_timm(
        "tiny_vit_5m_224", 64, embed_dims=[8, 8, 16, 16], depths=[1] * 4, num_heads=[2] * 4, window_sizes=[2] * 4
    ),
}


def run(forward, inputs):
    torch.manual_seed(1)
    output = forward(**inputs)
    return output if isinstance(output, torch.Tensor) else output[0]


class Case:
    def __init__(self, name):
        torch.manual_seed(0)
        model, self.inputs = ARCHITECTURES[name](random.Random(name + SEED))
        for parameter in model.double().parameters():  # weights that start at zero hide whole branches
            parameter.data += 0.05 * torch.randn_like(parameter)
        self.plain = copy.deepcopy(model)
        self.net = fp.flatten(model)
        self.vector = (self.net.flat_param.detach() * (1 + 0.1 * torch.randn(self.net.layout.numel))).requires_grad_()

    def output(self, vector):
        return run(lambda **inputs: fp.call(self.net, vector, (), inputs), self.inputs)

    def twin(self, vector):
        return load(copy.deepcopy(self.plain), vector).train(self.net.training)

    def plain_gradient(self, vector):
        twin = self.twin(vector)
        return plain_gradient(twin, probe(run(twin, self.inputs).sin()))


@pytest.fixture(params=ARCHITECTURES)
def case(request):
    return Case(request.param)


def test_training_copying_and_saving(case):
    for model in (case.net.train(), case.plain.train()):
        optimizer = torch.optim.SGD(trainable(model), 1e-3)
        for _ in range(2):
            optimizer.zero_grad()
            probe(run(model, case.inputs).sin()).backward()
            optimizer.step()
    for net in (case.net, copy.deepcopy(case.net), through_torch_save(case.net), case.net.unflatten()):
        assert_close(dict(net.state_dict()), dict(case.plain.state_dict()))


def test_calls_in_eval_mode_leave_nothing_behind(case):
    case.net.eval()
    own = run(case.twin(case.net.flat_param), case.inputs)
    for vector in (case.vector, 0.9 * case.vector):
        with torch.no_grad():
            assert_close(case.output(vector), run(case.twin(vector), case.inputs))
            assert_close(run(case.net, case.inputs), own)
        assert_close(gradient(probe(case.output(vector).sin()), vector), case.plain_gradient(vector))
    assert_close(run(case.net.module, case.inputs), own)


def test_rows_of_every_matrix(case):
    names = [name for name, shape in case.net.layout.shapes.items() if len(shape) > 1]
    leaves = case.net.split(*(fp.select(name)[-1:] for name in names))
    found = torch.autograd.grad(probe(run(case.net, case.inputs).sin()), leaves, materialize_grads=True)
    expected = case.net.layout.unpack(case.plain_gradient(case.net.flat_param))
    assert_close(found, [expected[name][-1:] for name in names])


def test_second_order(case):
    with fp.higher_order():
        loss = probe(case.output(case.vector).sin())
    direction = nn.functional.normalize(torch.randn_like(case.vector), dim=0)
    found = gradient(gradient(loss, case.vector, create_graph=True) @ direction, case.vector)
    # Some models round to float32 inside and need a long step. Those with ReLU need one that crosses no kink.
    errors = []
    for step in (1e-2, 1e-3, 1e-5, 1e-7):
        ahead, behind = (case.plain_gradient(case.vector + sign * step * direction) for sign in (1, -1))
        errors.append(((ahead - behind) / (2 * step) - found).norm() / found.norm())
    assert min(errors) < 1e-3


NOT_COMPILED = {
    "bloom": "custom autograd Function",
    "llama, dynamic RoPE": "cannot read a tensor's value",
    "mixtral": "cannot read a tensor's value",
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_compiled_loop(name, monkeypatch):
    torch.compiler.reset()
    case = Case(name)
    assert_compiled_loop_is_exact(case.net, case.vector, (), case.inputs, monkeypatch, NOT_COMPILED.get(name))


def test_mup():
    import mup

    def build(width):
        return nn.Sequential(nn.Linear(3, width), nn.Tanh(), mup.MuReadout(width, 2)).double()

    models, x = [], torch.randn(4, 3).double()
    for _ in range(2):
        torch.manual_seed(0)
        models.append(mup.set_base_shapes(build(32), build(4), delta=build(8)))
    for forward, model in zip((fp.flatten(models[0]), models[1]), models, strict=True):
        optimizer = mup.MuAdam(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            probe(forward(x)).backward()
            optimizer.step()
    assert_close(models[0].state_dict(), models[1].state_dict())
