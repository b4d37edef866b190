"""Real models on a device with torch's default settings, against a float64 loop by hand on the CPU."""

import copy
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import flatparam as fp
from flatparam._selection.regions import define_sampled_product
from tests.device.chosen import DEVICE, simulator
from tests.helpers import compilers_warnings, fp32_precision, gradient, join, needs_cuda, relative_error, slow_case

LENGTH, RATE = 272, 0.1


class Around(nn.Module):
    def __init__(self, inner, run=lambda inner, x: inner(x)[0]):
        super().__init__()
        self.inner, self.run = inner, run

    def forward(self, x):
        return self.run(self.inner, x)


def convnet(norm, depth=2):
    blocks = [(nn.Conv2d(32 if i else 3, 32, 3, padding=1), norm(), nn.GELU(), nn.AvgPool2d(2)) for i in range(depth)]
    return nn.Sequential(*chain(*blocks), nn.Flatten(), nn.Linear(512, 10))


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
    "large instance norm": (partial(convnet, instance_norm, 3), partial(torch.randn, 8, 3, 32, 32)),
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
    "vit": (partial(from_config, "vit", intermediate_size=32, image_size=16, patch_size=1), images),
    "convnext": (
        partial(from_config, "convnext", hidden_sizes=[16], depths=[2], num_stages=1, layer_scale_init_value=0.5),
        images,
    ),
    "mixtral": (
        partial(from_config, "mixtral", intermediate_size=32, num_key_value_heads=1, num_local_experts=2),
        tokens,
    ),
}
# The simulated device has no fused cells, and no histogram of integers. ``make test`` takes the first two as a sample.
NEEDS_CUDA = {"gru", "lstm cell", "gru cell", "mixtral"}


def cases(*names):
    marks = {name: [needs_cuda] * (name in NEEDS_CUDA) for name in names}
    return [
        pytest.param(name, marks=marks[name] + [pytest.mark.slow] * (name not in list(MODELS)[:2])) for name in names
    ]


def error_of(output):
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    return (output - torch.arange(output.shape[-1], device=output.device).sin()).square().mean()


def loss_of(net, w, x):
    return error_of(fp.call(net, w, x))


def problem(name, steps=2):
    torch.manual_seed(0)
    make_model, make_batch = MODELS[name]
    return make_model(), [make_batch() for _ in range(steps + 1)]


@cache
def by_hand(name):
    model, batches = problem(name)
    held_out, *batches = (x.double() if x.is_floating_point() else x for x in batches)
    if name == "mixtral":  # the grouped product has no float64 kernel
        model.inner.set_experts_implementation("eager")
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
            return loss_of(net, w, x)

    def outer(batches):
        vector = fp.unroll(loss, net.flat_param, batches[1:].unbind(), rule or fp.sgd(RATE), **options).vector
        with nullcontext() if simulator is None else fp.higher_order():  # its LSTM has no backward pass
            return loss(vector, batches[0])

    value = outer(batches) if tasks is None else torch.vmap(outer)(torch.stack([batches] * tasks)).mean()
    return gradient(value, net.flat_param)


@pytest.mark.parametrize("options", [{}, {"mode": "recompute"}, {"cuda_graph": True}], ids=str)
@pytest.mark.parametrize("name", cases(*MODELS))
def test_the_meta_gradient(name, options):
    if name == "mixtral" and "cuda_graph" in options:
        pytest.skip("in float32, its experts read their counts on the host")
    assert relative_error(ours(name, **options), by_hand(name)) < 1e-2  # cuDNN's default is TF32


@pytest.mark.slow
def test_a_stored_run_and_its_files(tmp_path):
    model, batches = problem("gpt2")
    net, (held_out, *batches) = fp.flatten(model.to(DEVICE)), torch.stack(batches).to(DEVICE)
    loss = partial(loss_of, net)
    for _ in range(2):
        run = fp.StoredRun(tmp_path, loss, net.flat_param, batches, fp.sgd(RATE), every=1)
        (found,) = run.grad(lambda w: loss(w, held_out), [net.flat_param])
        assert relative_error(found, by_hand("gpt2")) < 1e-2


@pytest.mark.slow
def test_images_get_their_gradient_through_an_augmentation():
    def for_images(device, dtype, **options):
        model, batches = problem("augmented")
        net, (held_out, x, _) = fp.flatten(model.to(device, dtype)), torch.stack(batches).to(device, dtype)
        vector = fp.unroll(
            partial(loss_of, net), net.flat_param, [x.requires_grad_()] * 5, fp.sgd(RATE), **options
        ).vector
        return gradient(loss_of(net, vector, held_out), x)

    assert relative_error(for_images(DEVICE, torch.float32, mode="recompute"), for_images("cpu", torch.float64)) < 2e-2


@needs_cuda
def test_tf32_may_be_switched_off_before_the_backward_pass():
    model, batches = problem("gpt2")
    net, (held_out, *batches) = fp.flatten(model.to(DEVICE)), torch.stack(batches).to(DEVICE)
    with fp32_precision(torch.backends.cuda.matmul, "tf32"):
        end = fp.unroll(partial(loss_of, net), net.flat_param, batches, fp.sgd(RATE), mode="recompute", snapshots=1)
    assert relative_error(gradient(loss_of(net, end.vector, held_out), net.flat_param), by_hand("gpt2")) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch norm", "gpt2", "llama", "padded bert", "lstm"])
def test_under_autocast(name):
    assert relative_error(ours(name, is_half=True, mode="recompute"), by_hand(name)) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch norm", "lstm", "encoder", "norms"])
def test_tasks_under_vmap(name):
    assert relative_error(ours(name, tasks=2), by_hand(name)) < 1e-2


@needs_cuda
@pytest.mark.parametrize(
    "name", ["batch norm", "augmented", "bilinear", "reflected", "gpt2", "llama", "mixtral", "lstm"]
)
def test_sixty_steps_of_adam_replay(name):
    run = partial(ours, name, 60, fp.adam(1e-3, eps_root=1e-6), mode="recompute")
    assert relative_error(run(snapshots=4, offload="cpu"), run(snapshots=60)) < 1e-2


@needs_cuda
@compilers_warnings
@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores")
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("name", ["large instance norm", "bilinear", "encoder", "norms", "lstm"])
def test_compiled(name, cuda_graph):
    assert relative_error(ours(name, mode="recompute", compile=True, cuda_graph=cuda_graph), by_hand(name)) < 1e-2


def on_lstm(is_trained):
    lstm = nn.LSTM(16, 8, 2, dropout=0.5).requires_grad_(is_trained)
    return nn.Sequential(Around(lstm), nn.Linear(8, 3), nn.Tanh()), torch.randn(4, 5, 2, 16)


WITH_DROPOUT = {
    "frozen lstm": partial(on_lstm, False),
    "lstm": partial(on_lstm, True),
    "gpt2": lambda: (from_config("gpt2").train(), torch.randint(50, (4, 2, 40))),
}


@pytest.mark.parametrize("way", ["recompute", "cuda_graph", slow_case("stored")])
@pytest.mark.parametrize("name", ["frozen lstm", slow_case("lstm"), slow_case("gpt2")])
def test_dropout_replays(name, way, tmp_path):
    def meta_gradient(way):
        torch.manual_seed(0)
        model, batches = WITH_DROPOUT[name]()
        net = fp.flatten(model.to(DEVICE))
        loop = partial(loss_of, net), net.flat_param, batches.to(DEVICE), fp.sgd(1.0)
        if way == "stored":
            return fp.StoredRun(tmp_path, *loop, every=2).grad(torch.sum, [net.flat_param])[0] - 1
        options = {"full": {}, "recompute": {"mode": way, "snapshots": 2}, "cuda_graph": {"cuda_graph": True}}[way]
        return gradient(fp.unroll(*loop, **options).vector.sum(), net.flat_param) - 1

    assert relative_error(meta_gradient(way), meta_gradient("full")) < 1e-3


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
