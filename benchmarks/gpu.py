"""The headline benchmarks on the device that ``FLATPARAM_DEVICE`` names, as one table.

On the simulated device the sizes are tiny and the times mean nothing. That run shows only that this code works.
"""

import copy
import os
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import flatparam as fp
from tests.device.chosen import DEVICE, NAME, synchronize

from . import compiled, fine_tuning, launches
from .backward import Block, convolution, resnet18
from .measure import Race, Row, peak_tensor_bytes, training_step
from .meta_gradients import batch_norm, by_hand, check, conv4, ours

IS_REAL = NAME == "cuda"


def real_or_sim(real, simulated):
    return real if IS_REAL else simulated


def race(case, contenders, rounds=11):
    def until_done(run):
        run()
        synchronize()

    timed = {name: partial(until_done, run) for name, run in contenders.items()}
    return Race(case, timed, rounds=real_or_sim(rounds, 1), calls=real_or_sim(None, 1), warmups=real_or_sim(2, 0))


def peak_bytes(run):
    if not IS_REAL:
        return peak_tensor_bytes(run)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def memory(case, runs, contender, baseline):
    first, second = peak_bytes(runs[contender]) / 1e6, peak_bytes(runs[baseline]) / 1e6
    return Row(f"{case}: {contender}", baseline, [first / second], "the memory", f"{first:,.1f} vs {second:,.1f} MB")


def gpt2_and_tokens(batch, length=128):
    tiny = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **real_or_sim({}, tiny)))
    return model.to(DEVICE), torch.randint(model.config.vocab_size, (batch, real_or_sim(length, 4))).to(DEVICE)


def language_step(model, tokens):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=IS_REAL)
    return training_step(model, optimizer, lambda m: launches.losses(m(input_ids=tokens).logits, tokens).mean())


def training():
    model, tokens = gpt2_and_tokens(8)
    steps = {"flat": language_step(fp.flatten(copy.deepcopy(model)), tokens), "plain": language_step(model, tokens)}
    yield race("Step, GPT-2", steps).cost(*steps)


def attribution():
    model, tokens = gpt2_and_tokens(2)
    net, steps = fp.flatten(model), real_or_sim(8, 2)

    def loss(w, weight):
        return weight * launches.losses(fp.call(net, w, tokens).logits, tokens).mean()

    def scores(**options):
        torch.manual_seed(0)
        weights = torch.ones(steps, device=DEVICE, requires_grad=True)
        result = fp.unroll(loss, net.flat_param.detach(), weights.unbind(), launches.adam(net), **options)
        return torch.autograd.grad(loss(result.vector, 1), weights)[0]

    recompute = partial(scores, mode="recompute")
    runs = {"recompute": recompute, "full": scores, 'offload="cpu"': partial(recompute, offload="cpu")}
    check(runs["recompute"](), runs["full"]())
    times = race(f"Attribution, GPT-2, {steps} steps", runs, rounds=3)
    for contender, baseline in (("recompute", "full"), ('offload="cpu"', "recompute")):
        yield times.cost(contender, baseline)
        yield memory(times.case, runs, contender, baseline)


def meta_gradients():
    convnet = conv4(batch_norm, width=real_or_sim(64, 2))
    cases = [("ConvNet with batch norm, 3 steps", convnet, (1, 28, 28), real_or_sim(3, 1))]
    if IS_REAL:
        config = transformers.MobileNetV2Config(num_labels=5, classifier_dropout_prob=0.0)
        cases.append(("MobileNetV2, one step", transformers.MobileNetV2ForImageClassification(config), (3, 64, 64), 1))
    batch = real_or_sim(25, 5)
    for case, model, shape, steps in cases:
        images, labels = torch.randn(batch, *shape).to(DEVICE), (torch.arange(batch) % 5).to(DEVICE)
        in_float64 = copy.deepcopy(model).to(DEVICE).double(), (images.double(), labels), steps
        check(ours(*in_float64)(), by_hand(*in_float64)(), 1e-6)
        problem = model.to(DEVICE), (images, labels), steps
        yield race(case, {"unroll": ours(*problem), "by hand": by_hand(*problem)}).faster("unroll", "by hand")


@contextmanager
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def graphed_loops():
    """Against JAX, whose default is TF32, or against the loop without graphs where JAX is missing."""
    block, tables = [(128, 384), (128, 128), (128, 512), (512, 128)], [torch.randn(256, 128), torch.randn(64, 128)]
    count = real_or_sim(101, 3)
    mlp = compiled.Model(compiled.mlp, [(32, 64), (64, 64), (64, 8)])
    problems = {"Small MLP, 100 steps": (mlp, torch.randn(count, 32, 32), torch.randint(8, (count, 32)))}
    if IS_REAL:
        transformer = compiled.Model(compiled.transformer, [*block, *block, (128, 256)], tables)
        problems["Transformer, 20 steps"] = transformer, *torch.randint(256, (2, 21, 8, 64))
    for case, problem in problems.items():
        baseline = {"JAX": compiled.in_jax(*problem)} if IS_REAL and find_spec("jax") else {}
        run = partial(compiled.ours(*[each.to(DEVICE) for each in problem]), mode="recompute")
        baseline = baseline or {"no graphs": run}
        contenders = {"CUDA graphs": partial(run, cuda_graph=True)}
        if IS_REAL:
            contenders["compiled CUDA graphs"] = partial(run, cuda_graph=True, compile=True)
        with tf32():
            for contender in contenders.values():
                check(contender(), run(), 1e-2)
            times = race(case, baseline | contenders)
        yield from (times.cost(name, *baseline) for name in contenders)


def distillation():
    width, steps, rate = real_or_sim(128, 2), real_or_sim(20, 2), 1e-3
    blocks = [
        (nn.Conv2d(n, width, 3, padding=1), nn.GroupNorm(width, width), nn.ReLU(), nn.AvgPool2d(2))
        for n in (3, width, width)
    ]
    model = nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(16 * width, 10)).to(DEVICE)
    net, labels = fp.flatten(copy.deepcopy(model)), torch.arange(10, device=DEVICE)
    images, real = torch.randn(10, 3, 32, 32).to(DEVICE).requires_grad_(), torch.randn(10, 3, 32, 32).to(DEVICE)

    def loss(w, x):
        return F.cross_entropy(fp.call(net, w, x), labels)

    def graphed():
        vector = fp.unroll(loss, net.flat_param.detach(), [images] * steps, fp.sgd(rate), cuda_graph=True).vector
        return torch.autograd.grad(loss(vector, real), images)[0]

    def loop_by_hand():
        weights = dict(model.named_parameters())
        for _ in range(steps):
            inner = F.cross_entropy(torch.func.functional_call(model, weights, images), labels)
            grads = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {name: weight - rate * grad for (name, weight), grad in zip(weights.items(), grads, strict=True)}
        return torch.autograd.grad(F.cross_entropy(torch.func.functional_call(model, weights, real), labels), images)[0]

    check(graphed(), loop_by_hand(), 0.05)  # cuDNN's default is TF32
    runs = {"CUDA graphs": graphed, "by hand": loop_by_hand}
    yield race(f"Distillation ConvNet, {steps} steps on 10 images", runs).faster(*runs)


def attention():
    for length in real_or_sim((1024, 8192), (256,)):
        shape = real_or_sim(16384 // length, 1), real_or_sim(16, 1), length, 64
        grad, *inputs = (torch.randn(shape).to(DEVICE, torch.bfloat16).requires_grad_() for _ in range(4))

        def first(grad=grad, inputs=inputs, **options):
            return torch.autograd.grad(F.scaled_dot_product_attention(*inputs, is_causal=True), inputs, grad, **options)

        def second(grad=grad, inputs=inputs, first=first):
            with fp.higher_order():
                grads = first(create_graph=True)
            return torch.autograd.grad(grads, [grad, *inputs], [grad] * 3)

        runs = {"to second order": second, "forward and backward": first}
        times = race(f"Attention, bfloat16, {length:,} tokens", runs)
        yield times.cost(*runs)
        yield memory(times.case, runs, *runs)


def long_attribution():
    model, tokens = gpt2_and_tokens(8, 1024)
    net, steps = fp.flatten(copy.deepcopy(model.eval())), real_or_sim(6, 1)
    step = language_step(model, tokens)

    def loss(w, weight):
        return weight * launches.losses(fp.call(net, w, tokens).logits, tokens).mean()

    def scores():
        weights = torch.ones(steps, device=DEVICE, requires_grad=True)
        result = fp.unroll(loss, net.flat_param.detach(), weights.unbind(), launches.adam(net), mode="recompute")
        return torch.autograd.grad(loss(result.vector, 1), weights)

    runs = {"attribution": scores, "plain training": lambda: [step() for _ in range(steps)]}
    with tf32():
        times = race("GPT-2, 8 x 1,024 tokens, TF32", runs, rounds=3)
    yield times.cost(*runs)


def slices():
    sizes = {
        "hidden_size": real_or_sim(1024, 32),
        "intermediate_size": real_or_sim(2816, 32),
        "num_hidden_layers": real_or_sim(8, 1),
    }
    config = transformers.LlamaConfig(vocab_size=real_or_sim(8000, 16), num_attention_heads=8, use_cache=False, **sizes)
    base = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (4, real_or_sim(512, 4))).to(DEVICE)
    methods = ("16 columns", "0.5% of the entries", "LoRA")
    steps = {name: language_step(fine_tuning.METHODS[name](copy.deepcopy(base)), tokens) for name in methods}
    times = race("Llama, bfloat16", steps)
    for method in methods[:2]:
        yield times.cost(method, "LoRA")
        yield memory(times.case, steps, method, "LoRA")


def feedback_alignment():
    model = (resnet18() if IS_REAL else nn.Sequential(convolution(3, 2, 3, 1), Block(2, 4))).to(DEVICE)
    net, images = copy.deepcopy(model), torch.randn(real_or_sim(128, 2), 3, 32, 32).to(DEVICE)
    fp.feedback_alignment(net)
    steps = {
        name: training_step(each, torch.optim.SGD(each.parameters(), 1e-4), lambda m: m(images).square().mean())
        for name, each in {"feedback alignment": net, "backprop": model}.items()
    }
    yield race("ResNet-18", steps).cost(*steps)


def timed_rows():
    loops = attribution, long_attribution, meta_gradients, graphed_loops, distillation
    for case in (training, *loops, attention, slices, feedback_alignment):
        torch.manual_seed(0)
        yield from case()


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX would take most of the GPU's memory
    if NAME == "cpu":
        raise SystemExit("Set FLATPARAM_DEVICE to cuda or sim. For the CPU, run python -m benchmarks.")
    name = torch.cuda.get_device_name() if IS_REAL else "The simulated device, whose times mean nothing"
    print(f"{name}; torch {torch.__version__}, transformers {transformers.__version__}.\n\n{Row.HEADER}")
    for rows in (timed_rows(), launches.counted_rows()):
        for row in rows:
            print(row, flush=True)


if __name__ == "__main__":
    main()
