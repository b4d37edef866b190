"""Slices of an ordinary model: a Llama beside peft, compiled embedding rows, and a last-layer Hessian."""

import copy
import tempfile
import time
from functools import partial

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import func, nn
from torch.testing import assert_close

import flatparam as fp

from .measure import Race, Row, peak_tensor_bytes, training_step

adamw = partial(torch.optim.AdamW, lr=1e-4, fused=True)


def llama():
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 6}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, use_cache=False, **sizes))


def projections(model):
    return {name: weight for name, weight in model.named_parameters() if name.endswith("_proj.weight")}


def columns(model):
    fp.split(model, fp.select("*_proj.weight")[:, :16])
    return model


def random_orders(model):
    return {name: torch.randperm(weight.numel()) for name, weight in projections(model).items()}


def entries(model, orders, changes=0):
    """0.5% of each projection. Each change replaces another twentieth of them."""
    selectors = []
    for name, order in orders.items():
        count = len(order) // 200
        positions = order[changes * (count // 20) :][:count].sort().values
        selectors.append(fp.select(name)[torch.unravel_index(positions, model.get_parameter(name).shape)])
    return selectors


def scattered(model):
    fp.split(model, entries(model, random_orders(model)))
    return model


def with_peft(kind, rank, model):
    return peft.get_peft_model(model, kind(r=rank, target_modules=r".*_proj"))


METHODS = {
    "16 columns": columns,
    "0.5% of the entries": scattered,
    "LoRA": partial(with_peft, peft.LoraConfig, 8),
    "PaCA": partial(with_peft, peft.PacaConfig, 16),
    "SHiRA": partial(with_peft, peft.ShiraConfig, 1),
}


def in_bfloat16():
    return llama().bfloat16()


def in_nf4():
    with tempfile.TemporaryDirectory() as folder:
        in_bfloat16().save_pretrained(folder)
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).train()


def beside_peft(case, base, pairs):
    """``pairs`` has each of our methods with a method of peft's."""
    tokens, methods = torch.randint(8000, (4, 64)), dict.fromkeys(method for pair in pairs for method in pair)

    def start(method, model):
        model = METHODS[method](model)
        optimizer = adamw([p for p in model.parameters() if p.requires_grad])
        step = training_step(model, optimizer, lambda m: m(input_ids=tokens, labels=tokens).loss)
        assert_close(step(), base_loss, **({} if base.dtype == torch.float32 else {"rtol": 1e-3, "atol": 0}))
        step()
        return step

    with torch.no_grad():
        base_loss = base(input_ids=tokens, labels=tokens).loss
    peaks = {method: peak_tensor_bytes(partial(start, method, copy.deepcopy(base))) / 1e6 for method in methods}
    race = Race(case, {method: start(method, copy.deepcopy(base)) for method in methods})
    for method, peer in pairs:
        yield race.faster(method, peer)
        detail = f"{peaks[method]:.1f} vs {peaks[peer]:.1f} MB"
        yield Row(f"{race.case}: {method}", peer, [peaks[method] / peaks[peer]], "the memory", detail)


def changing_selection():
    """A step between changes, after so many that each tensor's entries have eleven different step counts."""
    base, tokens = llama(), torch.randint(8000, (4, 64))
    orders = random_orders(base)
    selections = {
        "16 columns": lambda changes: [fp.select("*_proj.weight")[:, changes : changes + 16]],
        "0.5% of the entries": partial(entries, base, orders),
    }

    def step_of(model, optimizer):
        return training_step(model, optimizer, lambda m: m(input_ids=tokens, labels=tokens).loss)

    for case, selection in selections.items():
        model = copy.deepcopy(base)
        steps = {"fp.split": step_of(model, adamw(fp.split(model, selection(0))))}
        for changes in (0, 10):
            model = copy.deepcopy(base)
            optimizer = fp.MaskedOptimizer(model, adamw, [selection(0)])
            step = steps[f"MaskedOptimizer after {changes} changes"] = step_of(model, optimizer)
            for change in range(changes):
                step()
                optimizer.reselect([selection(change + 1)])
        race = Race(f"Llama, {case}", steps)
        yield from (race.cost(name, "fp.split") for name in list(steps)[1:])


def many_changes():
    """The time of all ``reselect`` calls. Each replaces a twentieth of 0.5% of the entries, after one step."""

    def seconds(count):
        model, order = nn.Sequential(nn.Linear(1024, 1024)), torch.randperm(1024**2)
        selectors = (entries(model, {"0.weight": order}, change) for change in range(count + 1))
        optimizer = fp.MaskedOptimizer(model, adamw, [next(selectors)])
        step, total = training_step(model, optimizer, lambda m: m(torch.ones(1024)).sum()), 0
        for selector in selectors:
            step()
            start = time.perf_counter()
            optimizer.reselect([selector])
            total += time.perf_counter() - start
        return total

    pairs = [(seconds(2000), seconds(200)) for _ in range(3)]
    detail = "{:.1f} vs {:.2f} s".format(*pairs[0])
    return Row("2,000 calls of reselect", "200 calls", [many / few for many, few in pairs], "the time", detail)


def compiled_rows():
    tokens = torch.randint(50257, (512,))
    tokens[:8] = torch.arange(8)
    for name, prepare in (("fp.split", lambda model: model), ("net.split", fp.flatten)):
        model = prepare(nn.Embedding(50257, 768))
        optimizer = adamw(fp.split(model, fp.select("weight")[:8]))
        steps = {
            kind: training_step(run, optimizer, lambda m: m(tokens).square().mean())
            for kind, run in (("compiled", torch.compile(model, fullgraph=True)), ("eager", model))
        }
        yield Race(f"8 rows of Embedding(50257, 768), {name}", steps).cost("compiled", "eager")


def last_layer_hessian(case, model, head, loss):
    plain = copy.deepcopy(model).requires_grad_(False)
    fp.split(model, head)
    net = fp.flatten(model)
    vector = net.flat_param.detach()
    direction = torch.randn_like(vector)
    weights, directions = net.layout.unpack(vector), net.layout.unpack(direction)

    def ours():
        return func.jvp(func.grad(lambda w: loss(lambda x: fp.call(net, w, x))), (vector,), (direction,))[1]

    def by_hand():
        gradient = func.grad(lambda w: loss(lambda x: func.functional_call(plain, w, x)))
        return func.jvp(gradient, (weights,), (directions,))[1]

    assert_close(ours(), net.layout.pack(by_hand()), rtol=1e-3, atol=1e-4)
    race = Race(f"Last-layer Hessian product, {case}", {"flatten after split": ours, "torch.func": by_hand})
    return race.cost("flatten after split", "torch.func")


def hessians():
    x, labels = torch.randn(128, 512), torch.randint(10, (128,))
    mlp = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(512, 512), nn.Tanh())), nn.Linear(512, 10))
    yield last_layer_hessian("MLP", mlp, "16", lambda run: F.cross_entropy(run(x), labels))
    images = torch.randn(32, 3, 32, 32)
    config = transformers.ResNetConfig(layer_type="basic", hidden_sizes=[32, 64, 128], depths=[2] * 3, num_labels=10)
    resnet = transformers.ResNetForImageClassification(config).eval()
    yield last_layer_hessian(
        "ResNet", resnet, "classifier", lambda run: F.cross_entropy(run(images).logits, labels[:32])
    )
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=4, **sizes)).eval()
    yield last_layer_hessian("ViT", vit, "classifier", lambda run: F.cross_entropy(run(images).logits, labels[:32] % 2))


def rows():
    columns, scattered = "16 columns", "0.5% of the entries"
    pairs = [(columns, "LoRA"), (scattered, "LoRA"), (columns, "PaCA"), (scattered, "SHiRA")]
    yield from beside_peft("Llama, 13M weights", llama(), pairs)
    yield from beside_peft("Llama in bfloat16", in_bfloat16(), pairs[:1])
    yield from beside_peft("Llama in NF4", in_nf4(), pairs[:1])
    yield many_changes()
    yield from changing_selection()
    yield from compiled_rows()
    yield from hessians()
