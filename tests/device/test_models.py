"""Real models on a device with torch's default settings, against a float64 loop by hand on the CPU."""

import copy
from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import flatparam as fp
from flatparam._selection.regions import define_sampled_product
from tests.device.chosen import DEVICE, simulator
from tests.helpers import compilers_warnings, gradient, join, needs_cuda, relative_error, slow_case

LENGTH, RATE = 272, 0.1


class Around(nn.Module):
    def __init__(self, inner, run=lambda inner, x: inner(x)[0]):
        super().__init__()
        self.inner, self.run = inner, run

    def forward(self, x):
        return self.run(self.inner, x)


def convnet(norm):
    blocks = [(nn.Conv2d(n, 32, 3, padding=1), norm(), nn.GELU(), nn.AvgPool2d(2)) for n in (3, 32)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(512, 10))


def between_convolutions(layer):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), layer, nn.Conv2d(8, 8, 3, groups=8), nn.Tanh())


def sheared(inner, images):
    matrix = torch.eye(2, 3, dtype=images.dtype, device=images.device) + 0.05
    grid = F.affine_grid(matrix.expand(len(images), 2, 3), images.shape, align_corners=True)
    return inner(F.grid_sample(images, grid, align_corners=True))


def from_config(kind, run=None, **options):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes, **options
    )
    model = transformers.AutoModel.from_config(config).eval()
    return Around(model) if run is None else Around(model, run)


def padded(inner, tokens):
    return inner(tokens, attention_mask=tokens.cumsum(1) < 5000)[0][:, :100]


def twice(cell, x):
    state = cell(x[:, 1], cell(x[:, 0]))
    return state if torch.is_tensor(state) else state[0]


images, series = partial(torch.randn, 4, 3, 16, 16), partial(torch.randn, 4, 6, 16)
tokens, instance_norm = partial(torch.randint, 50, (2, LENGTH)), partial(nn.GroupNorm, 32, 32)
MODELS = {
    "instance norm": (partial(convnet, instance_norm), images),
    "llama": (partial(from_config, "llama", intermediate_size=32, num_key_value_heads=1), tokens),
    "batch norm": (lambda: convnet(partial(nn.BatchNorm2d, 32)), images),
    "channels last": (lambda: convnet(partial(nn.BatchNorm2d, 32)).to(memory_format=torch.channels_last), images),
    "augmented": (lambda: Around(convnet(instance_norm), sheared), images),
    "bilinear": (lambda: between_convolutions(nn.Upsample(scale_factor=1.5, mode="bilinear")), images),
    "bicubic": (lambda: between_convolutions(nn.Upsample(scale_factor=1.5, mode="bicubic")), images),
    "replicated": (lambda: between_convolutions(nn.ReplicationPad2d(2)), images),
    "reflected": (lambda: between_convolutions(nn.ReflectionPad2d(2)), images),
    "adaptive": (lambda: between_convolutions(nn.AdaptiveAvgPool2d(5)), images),
    "transposed": (lambda: between_convolutions(nn.ConvTranspose2d(8, 8, 4, 2)), images),
    "lstm": (lambda: Around(nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True)), series),
    "gru": (lambda: Around(nn.GRU(16, 8, batch_first=True)), series),
    "lstm cell": (lambda: Around(nn.LSTMCell(16, 8), twice), series),
    "gru cell": (lambda: Around(nn.GRUCell(16, 8), twice), series),
    "norms": (lambda: nn.Sequential(nn.Linear(16, 8), nn.RMSNorm(8, 1e-6), nn.Tanh(), nn.LayerNorm(8)), series),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(32, 2, 32, 0.0, "gelu", batch_first=True),
        partial(torch.randn, 2, LENGTH, 32),
    ),
    "gpt2": (partial(from_config, "gpt2"), tokens),
    "padded bert": (partial(from_config, "bert", padded, intermediate_size=32), tokens),
}
# The simulated device has no fused cells. The sample that ``make test`` takes is the first two.
NEEDS_CUDA = {"gru", "lstm cell", "gru cell"}


def cases(*names):
    marks = {name: [needs_cuda] * (name in NEEDS_CUDA) for name in names}
    return [
        pytest.param(name, marks=marks[name] + [pytest.mark.slow] * (name not in list(MODELS)[:2])) for name in names
    ]


def error_of(output):
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    return (output - torch.arange(output.shape[-1], device=output.device).sin()).square().mean()


def problem(name, steps=2):
    torch.manual_seed(0)
    make_model, make_batch = MODELS[name]
    return make_model(), [make_batch() for _ in range(steps + 1)]


@cache
def by_hand(name):
    model, batches = problem(name)
    held_out, *batches = (x.double() if x.is_floating_point() else x for x in batches)
    weights = start = dict(model.double().named_parameters())

    def gradients(weights, x, inputs, **options):
        loss = error_of(torch.func.functional_call(model, weights, x))
        return torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True, **options)

    with sdpa_kernel(SDPBackend.MATH):
        for x in batches:
            grads = gradients(weights, x, weights, create_graph=True)
            weights = {name: weight - RATE * grad for (name, weight), grad in zip(weights.items(), grads, strict=True)}
        return join(gradients(weights, held_out, start))


def ours(name, steps=2, rule=None, is_half=False, tasks=None, **options):
    model, batches = problem(name, steps)
    net, batches = fp.flatten(model.to(DEVICE)), torch.stack(batches).to(DEVICE)

    def loss(w, x):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_half):
            return error_of(fp.call(net, w, x))

    def outer(batches):
        vector = fp.unroll(loss, net.flat_param, batches[1:].unbind(), rule or fp.sgd(RATE), **options).vector
        with nullcontext() if simulator is None else fp.higher_order():  # its LSTM has no backward pass
            return loss(vector, batches[0])

    value = outer(batches) if tasks is None else torch.vmap(outer)(torch.stack([batches] * tasks)).mean()
    return gradient(value, net.flat_param)


@pytest.mark.parametrize("options", [{}, {"mode": "recompute"}, {"cuda_graph": True}], ids=str)
@pytest.mark.parametrize("name", cases(*MODELS))
def test_the_meta_gradient(name, options):
    assert relative_error(ours(name, **options), by_hand(name)) < 1e-2  # cuDNN's default is TF32


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch norm", "gpt2", "llama", "padded bert", "lstm"])
def test_under_autocast(name):
    assert relative_error(ours(name, is_half=True, mode="recompute"), by_hand(name)) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch norm", "lstm", "encoder", "norms"])
def test_tasks_under_vmap(name):
    assert relative_error(ours(name, tasks=2), by_hand(name)) < 1e-2


@needs_cuda
@pytest.mark.parametrize("name", ["batch norm", "augmented", "bilinear", "reflected", "gpt2", "llama", "lstm"])
def test_sixty_steps_of_adam_replay(name):
    run = partial(ours, name, 60, fp.adam(1e-3, eps_root=1e-6), mode="recompute")
    assert relative_error(run(snapshots=4, offload="cpu"), run(snapshots=60)) < 1e-2


@needs_cuda
@compilers_warnings
@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores")
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("name", ["instance norm", "encoder", "norms", "lstm"])
def test_compiled(name, cuda_graph):
    assert relative_error(ours(name, mode="recompute", compile=True, cuda_graph=cuda_graph), by_hand(name)) < 1e-2


@pytest.mark.parametrize("options", [{"mode": "recompute", "snapshots": 2}, {"cuda_graph": True}], ids=str)
def test_a_frozen_lstm_with_dropout_replays(options):
    def meta_gradient(**options):
        torch.manual_seed(0)
        model = nn.Sequential(Around(nn.LSTM(16, 8, 2, dropout=0.5).requires_grad_(False)), nn.Linear(8, 3), nn.Tanh())
        net, batches = fp.flatten(model.to(DEVICE)), torch.randn(4, 5, 2, 16).to(DEVICE)
        vector = fp.unroll(
            lambda w, x: error_of(fp.call(net, w, x)), net.flat_param, batches, fp.sgd(1.0), **options
        ).vector
        return gradient(vector.sum(), net.flat_param) - 1

    assert relative_error(meta_gradient(**options), meta_gradient()) < 1e-3


@pytest.mark.parametrize("precision", ["float32", *map(slow_case, ["autocast", "bfloat16", "float16"])])
@pytest.mark.parametrize("kind", [slow_case("rows"), slow_case("columns"), "scattered"])
def test_slices_with_the_device_as_the_default(kind, precision):
    twin, (x, *_) = problem("llama")
    twin = twin.to(DEVICE, torch.float32 if precision == "autocast" else getattr(torch, precision))
    model, name = copy.deepcopy(twin), "inner.layers.0.mlp.up_proj.weight"
    index = {"rows": slice(8), "columns": (slice(None), [1, 5, 9]), "scattered": torch.rand(32, 32) < 0.02}[kind]
    define_sampled_product.cache_clear()
    with DEVICE:
        (leaf,) = fp.split(model, fp.select(name)[index])
    for each in twin, model:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "autocast"):
            loss = 100 * error_of(each(x.to(DEVICE)))
        loss.backward()
    assert relative_error(leaf.grad.flatten(), twin.get_parameter(name).grad.cpu()[index].flatten()) < 3e-2
