"""Training a few rows, against masking the plain model's gradient. Both use fused AdamW."""

import copy
from functools import partial

import peft
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import flatparam as fp

from .measure import Race, Row, training_step

# Without weight decay, masking the gradient is correct, and the contenders' losses can be compared.
adamw = partial(torch.optim.AdamW, lr=1e-4, weight_decay=0, fused=True)


def state_bytes(optimizer):
    return sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())


def compare(case, model, x, rows, with_limit=False):
    def loss(model):
        return model(x).square().mean()

    split, whole = fp.flatten(copy.deepcopy(model)), fp.flatten(copy.deepcopy(model))
    selection = fp.select("*weight")[:rows]
    weights = [p for name, p in model.requires_grad_(False).named_parameters() if name.endswith("weight")]
    for weight in weights:

        def mask(weight):
            weight.grad[rows:] = 0

        weight.requires_grad_().register_post_accumulate_grad_hook(mask)
    optimizers = adamw(split.split(selection)), fp.MaskedOptimizer(whole, adamw, [selection]), adamw(weights)
    names = "split", "MaskedOptimizer", "masked gradient"
    steps = [training_step(m, o, loss) for m, o in zip((split, whole, model), optimizers, strict=True)]
    for _ in range(3):
        assert_close([step() for step in steps[:2]], [steps[2]()] * 2)
    contenders = dict(zip(names, steps, strict=True))
    if with_limit:  # errors reach the first layer, and no weight gets a gradient
        frozen = copy.deepcopy(model).requires_grad_(False)
        contenders["no weight gradient"] = training_step(frozen, adamw([frozen[0].bias.requires_grad_()]), loss)
    race = Race(case, contenders)
    yield race.faster("split", "masked gradient")
    for name in [*list(contenders)[3:], "MaskedOptimizer"]:
        yield race.faster(name, "masked gradient")
    ours, theirs = state_bytes(optimizers[1]), state_bytes(optimizers[2])
    yield Row(f"{case}: optimizer state", names[2], [ours / theirs], "the memory", f"{ours:,} vs {theirs:,} B")


def after_reselects():
    def stepper(growing):
        net = fp.flatten(nn.Linear(256, 256))
        optimizer, x = fp.MaskedOptimizer(net, adamw, [fp.select("weight")[:1]]), torch.randn(32, 256)
        step = training_step(net, optimizer, lambda m: m(x).square().mean())
        for rows in range(2, 101) if growing else [100]:
            optimizer.reselect([fp.select("weight")[:rows]])
            step()
        return step

    race = Race("100 rows of Linear(256)", {"100 cohorts": stepper(True), "one cohort": stepper(False)})
    return race.cost("100 cohorts", "one cohort")


def new_tokens(sequences):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    new = list(range(model.config.vocab_size, model.config.vocab_size + 8))
    model.resize_token_embeddings(new[-1] + 1, mean_resizing=False)
    tokens = torch.randint(new[0], (sequences, 32))
    tokens[:, ::4] = torch.tensor(new)
    net = fp.flatten(copy.deepcopy(model))
    theirs = peft.get_peft_model(model, peft.TrainableTokensConfig(target_modules=["wte"], token_indices=new)).eval()

    def loss(model):
        return model(input_ids=tokens, labels=tokens).loss

    steps = {
        "split": training_step(net, adamw(net.split(fp.select("lm_head.weight")[new]), lr=1e-2), loss),
        "peft": training_step(theirs, adamw([p for p in theirs.parameters() if p.requires_grad], lr=1e-2), loss),
    }
    for _ in range(5):
        assert_close(steps["split"](), steps["peft"](), rtol=1e-4, atol=0)
    return Race(f"8 new tokens of distilgpt2, batch {sequences} x 32", steps, rounds=15).faster("split", "peft")


def rows():
    def stack(make, depth):
        return nn.Sequential(*(module for _ in range(depth) for module in (make(), nn.ReLU())))

    linears = stack(lambda: nn.Linear(1024, 1024), 6)
    yield from compare("16 rows of 6 x Linear(1024)", linears, torch.randn(128, 1024), 16, with_limit=True)
    tokens = torch.randint(50257, (512,))
    tokens[:8] = torch.arange(8)
    yield from compare("8 rows of Embedding(50257, 768)", nn.Embedding(50257, 768), tokens, 8)
    convolutions = stack(lambda: nn.Conv2d(128, 128, 3, padding=1), 4)
    yield from compare("8 filters of 4 x Conv2d(128)", convolutions, torch.randn(16, 128, 16, 16), 8)
    yield after_reselects()
    yield from map(new_tokens, (1, 4))
