"""Meta-gradients of real models on one thread, beside loops written by hand. The gradients are checked first."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

import flatparam as fp

from .measure import Race, Row, peak_tensor_bytes

RATE = 0.01


def classified(output, labels):
    return F.cross_entropy(getattr(output, "logits", output), labels)


def ours(model, batch, steps, head=None, **options):
    net = fp.flatten(copy.deepcopy(model))
    mask = None if head is None else net.mask(head)

    def loss(w, batch):
        return classified(fp.call(net, w, batch[0]), batch[1])

    def run():
        adapted = fp.unroll(loss, net.flat_param, [batch] * steps, fp.sgd(RATE), mask=mask, **options).vector
        return torch.autograd.grad(loss(adapted, batch), net.flat_param)[0]

    return run


def by_hand(model, batch, steps, head=""):
    def loss(weights):
        return classified(functional_call(model, weights, batch[0]), batch[1])

    def run():
        weights = dict(model.named_parameters())
        names = [name for name in weights if name.startswith(head)]
        for _ in range(steps):
            grads = torch.autograd.grad(loss(weights), [weights[name] for name in names], create_graph=True)
            weights |= {name: weights[name] - RATE * grad for name, grad in zip(names, grads, strict=True)}
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss(weights), list(model.parameters()))])

    return run


def check(found, expected, tolerance=0.02):
    """In float32, rounding flips a few ReLUs. The tests compare exactly."""
    assert (found - expected).norm() < tolerance * expected.norm(), (found - expected).norm() / expected.norm()


def conv4(norm, classes=5, width=32):
    def block(channels, size):
        return nn.Conv2d(channels, width, 3, padding=1), norm(width, size), nn.ReLU(), nn.MaxPool2d(2)

    blocks = [
        layer for channels, size in ((1, 28), (width, 14), (width, 7), (width, 3)) for layer in block(channels, size)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(width, classes))


def batch_norm(channels, size=None):
    return nn.BatchNorm2d(channels, track_running_stats=False)


def memory(case, against, first, second):
    sizes = [peak_tensor_bytes(run) / 1e6 for run in (first, second)]
    return Row(case, against, [sizes[0] / sizes[1]], "the memory", f"{sizes[0]:.1f} vs {sizes[1]:.1f} MB")


def norms():
    batch = torch.randn(25, 1, 28, 28), torch.arange(25) % 5
    for name, norm in (("batch", batch_norm), ("layer", lambda channels, size: nn.LayerNorm([channels, size, size]))):
        model, case = conv4(norm), f"ConvNet with {name} norm, 3 steps"
        runs = {"unroll": ours(model, batch, 3), "by hand": by_hand(model, batch, 3)}
        check(*(run() for run in runs.values()))
        yield Race(case, runs, rounds=21).faster(*runs)
        yield memory(f"{case}: unroll", "by hand", *runs.values())


def mobilenet():
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=8, classifier_dropout_prob=0.0))
    batch = torch.randn(8, 3, 64, 64), torch.arange(8)
    exact = copy.deepcopy(model).double(), (batch[0].double(), batch[1]), 1  # fresh, it is chaotic in float32
    check(ours(*exact)(), by_hand(*exact)(), 1e-6)
    runs = {"unroll": ours(model, batch, 1), "by hand": by_hand(model, batch, 1)}
    yield Race("MobileNetV2, one step", runs, rounds=7).faster(*runs)


def head_only():
    model, batch = conv4(batch_norm), (torch.randn(25, 1, 28, 28), torch.arange(25) % 5)
    runs = {"mask": ours(model, batch, 5, "17"), "no mask": ours(model, batch, 5)}
    runs["by hand"] = by_hand(model, batch, 5, "17")
    check(runs["mask"](), runs["by hand"]())
    race = Race("ConvNet's head, 5 steps", runs, rounds=15)
    yield race.faster("mask", "no mask")
    yield race.faster("mask", "by hand")


def tasks():
    strided = [(nn.Conv2d(channels, 64, 3, 2, 1), batch_norm(64), nn.ReLU()) for channels in (1, 64, 64, 64)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5)
    yield many_tasks("Conv4 MAML, with strides", nn.Sequential(*(layer for block in strided for layer in block), *head))
    yield many_tasks("Conv4 MAML, with pooling", conv4(batch_norm, width=64))


def many_tasks(case, model):
    import higher  # the GPU benchmarks use this file without it

    labels = torch.arange(5)
    net, (support, query) = fp.flatten(copy.deepcopy(model)), torch.randn(2, 8, 5, 1, 28, 28)

    def loss(w, x):
        return F.cross_entropy(fp.call(net, w, x), labels)

    def task(support, query):
        return loss(fp.unroll(loss, net.flat_param, [support] * 3, fp.sgd(RATE)).vector, query)

    def with_higher():
        model.zero_grad()
        for x, y in zip(support, query, strict=True):
            optimizer = torch.optim.SGD(model.parameters(), RATE)
            with higher.innerloop_ctx(model, optimizer, copy_initial_weights=False) as (adapted, inner):
                for _ in range(3):
                    inner.step(F.cross_entropy(adapted(x), labels))
                F.cross_entropy(adapted(y), labels).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    runs = {"vmap": lambda: torch.autograd.grad(torch.vmap(task)(support, query).sum(), net.flat_param)[0]}
    runs["higher"] = with_higher
    check(*(run() for run in runs.values()), tolerance=0.05)
    return Race(case, runs, rounds=11).faster(*runs)


def small_recompute():
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))
    batch = torch.randn(32, 32), torch.arange(32) % 8
    runs = {"recompute": ours(model, batch, 100, mode="recompute"), "by hand": by_hand(model, batch, 100)}
    runs["full"] = ours(model, batch, 100)
    check(runs["recompute"](), runs["by hand"]())
    race = Race("Small MLP, 100 steps", runs, rounds=21)
    yield race.faster("recompute", "by hand")
    yield race.faster("full", "by hand")


class Transformer(nn.Module):
    checkpointed = False

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(8))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x.mean(1)


def checkpoints():
    model, batch = Transformer(), (torch.randn(8, 128, 128), torch.arange(8))
    plain, model.checkpointed = ours(model, batch, 1), True
    runs = {"checkpointed": ours(model, batch, 1), "without": plain}
    check(*(run() for run in runs.values()), tolerance=1e-5)
    yield memory("Transformer, 8 blocks: checkpointed", "without", *runs.values())
    yield Race("Transformer, 8 blocks", runs, rounds=7).cost(*runs)


def rows():
    torch.set_num_threads(1)
    for case in (norms, mobilenet, head_only, tasks, small_recompute, checkpoints):
        yield from case()
