"""The headline benchmarks on the device that ``FLATPARAM_DEVICE`` names, as one table.

On the simulated device the sizes are tiny and the times mean nothing. That run shows only that this code works.
"""

import copy
from functools import partial

import torch
import transformers
from torch import nn

import flatparam as fp
from tests.device.chosen import DEVICE, NAME, synchronize

from . import fine_tuning, launches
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


def gpt2_and_tokens(batch):
    tiny = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **real_or_sim({}, tiny)))
    return model.to(DEVICE), torch.randint(model.config.vocab_size, (batch, real_or_sim(128, 4))).to(DEVICE)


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


def slices():
    sizes = {
        "hidden_size": real_or_sim(1024, 32),
        "intermediate_size": real_or_sim(2816, 32),
        "num_hidden_layers": real_or_sim(8, 1),
    }
    config = transformers.LlamaConfig(vocab_size=real_or_sim(8000, 16), num_attention_heads=8, use_cache=False, **sizes)
    base = transformers.LlamaForCausalLM(config).to(DEVICE)
    tokens = torch.randint(config.vocab_size, (4, real_or_sim(512, 4))).to(DEVICE)
    methods = ("16 columns", "LoRA")
    steps = {name: language_step(fine_tuning.METHODS[name](copy.deepcopy(base)), tokens) for name in methods}
    yield race("Llama", steps).faster(*steps)
    yield memory("Llama", steps, *steps)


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
    for case in (training, attribution, meta_gradients, slices, feedback_alignment):
        torch.manual_seed(0)
        yield from case()


def main():
    if NAME == "cpu":
        raise SystemExit("Set FLATPARAM_DEVICE to cuda or sim. For the CPU, run python -m benchmarks.")
    name = torch.cuda.get_device_name() if IS_REAL else "The simulated device, whose times mean nothing"
    print(f"{name}; torch {torch.__version__}, transformers {transformers.__version__}.\n\n{Row.HEADER}")
    for rows in (timed_rows(), launches.counted_rows()):
        for row in rows:
            print(row, flush=True)


if __name__ == "__main__":
    main()
