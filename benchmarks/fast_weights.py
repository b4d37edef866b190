"""Adapt one matrix of distilgpt2 to several texts under ``vmap``, with the meta-gradient going to all weights."""

import torch
import torch.nn.functional as F
import transformers
from torch.func import functional_call

import flatparam as fp

from .measure import Race, Row, peak_tensor_bytes

FAST, TASKS, STEPS, TOKENS, RATE = "transformer.h.5.mlp.c_proj.weight", 4, 2, 32, 0.01


def load():
    options = {"use_cache": False, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **options)


def text_loss(output, tokens):
    return F.cross_entropy(output.logits[0, :-1], tokens[0, 1:])


def rows():
    model, net = load(), fp.flatten(load(), only=[FAST])
    texts = torch.randint(50_000, (TASKS, STEPS + 1, 1, TOKENS))

    def by_hand(text):
        def loss(fast, tokens):
            return text_loss(functional_call(model, {FAST: fast}, tokens), tokens)

        fast = model.get_parameter(FAST)
        for tokens in text[:-1]:
            fast = fast - RATE * torch.func.grad(loss)(fast, tokens)
        return loss(fast, text[-1])

    def ours(text):
        def loss(fast, tokens):
            return text_loss(fp.call(net, fast, tokens), tokens)

        return loss(fp.unroll(loss, net.flat_param, text[:-1], fp.sgd(RATE)).vector, text[-1])

    contenders = {
        "flatten(only=)": lambda: torch.autograd.grad(torch.vmap(ours)(texts).mean(), list(net.parameters())),
        "torch.func": lambda: torch.autograd.grad(torch.vmap(by_hand)(texts).mean(), list(model.parameters())),
    }
    norms = [torch.stack([grad.norm() for grad in run()]).sort().values for run in contenders.values()]
    torch.testing.assert_close(*norms, rtol=1e-3, atol=1e-6)
    case = "distilgpt2, one fast matrix, 4 tasks"
    yield Race(case, contenders, rounds=9, calls=1, warmups=0).cost(*contenders)
    found, expected = (peak_tensor_bytes(run) / 1e6 for run in contenders.values())
    detail = f"{found:,.0f} vs {expected:,.0f} MB"
    yield Row(f"{case}: flatten(only=)", "torch.func", [found / expected], "the memory", detail)
