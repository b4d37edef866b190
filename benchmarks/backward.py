"""A step with a backward rule, against backpropagation in the plain model and against a hand-written Function."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp

from .measure import Race, Row, peak_tensor_bytes, training_step


def convolution(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu()


def resnet18(width=64):
    """The form for 32 x 32 images: 11 million parameters at the usual width."""
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    blocks = map(Block, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 10)
    return nn.Sequential(convolution(3, width, 3, 1), nn.ReLU(), *blocks, *head)


class ClippedConvolution(torch.autograd.Function):
    """The usual way to write a convolution's backward pass. It skips the gradients that are not needed."""

    @staticmethod
    def forward(ctx, x, weight, bias, options):
        ctx.save_for_backward(x, weight)
        ctx.options = options
        return F.conv2d(x, weight, bias, *options)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), needs, grad = ctx.saved_tensors, ctx.needs_input_grad, grad.clamp(-1, 1)
        grad_x = torch.nn.grad.conv2d_input(x.shape, weight, grad, *ctx.options) if needs[0] else None
        grad_weight = torch.nn.grad.conv2d_weight(x, weight.shape, grad, *ctx.options) if needs[1] else None
        return grad_x, grad_weight, grad.sum((0, 2, 3)) if needs[2] else None, None


class ClippedConv2d(nn.Conv2d):
    def forward(self, x):
        options = self.stride, self.padding, self.dilation, self.groups
        return ClippedConvolution.apply(x, self.weight, self.bias, options)


def clipped(native, grad_output, input, weight):
    return native(grad_output.clamp(-1, 1), input, weight)


def contenders(model):
    aligned, flat, custom, by_hand = (copy.deepcopy(model) for _ in range(4))
    fp.feedback_alignment(aligned)
    fp.feedback_alignment(flat := fp.flatten(flat))
    convolutions = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]
    fp.custom_backward(custom, *convolutions, rule=clipped)
    for name in convolutions:
        by_hand.get_submodule(name).__class__ = ClippedConv2d
    return {
        "feedback alignment, flat": flat,
        "backprop": model,
        "feedback alignment": aligned,
        "custom_backward": custom,
        "a hand-written Function": by_hand,
    }


def compare(case, model, x):
    models = contenders(model)
    steps = {
        name: training_step(m, torch.optim.SGD(m.parameters(), 1e-4), lambda m: m(x).square().mean())
        for name, m in models.items()
    }
    for name in ("custom_backward", "a hand-written Function"):
        steps[name]()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in list(models.values())[-2:]))
    race = Race(case, steps, rounds=61)
    yield race.cost("feedback alignment", "backprop")
    yield race.cost("feedback alignment, flat", "backprop")
    yield race.cost("custom_backward", "backprop")
    yield race.cost("a hand-written Function", "backprop")
    yield race.faster("custom_backward", "a hand-written Function")
    ours, theirs = (peak_tensor_bytes(steps[name]) for name in ("feedback alignment", "backprop"))
    detail = f"{ours / 1e6:.1f} vs {theirs / 1e6:.1f} MB"
    yield Row(f"{case}: feedback alignment", "backprop", [ours / theirs], "the memory", detail)


def beside_backprop(case, model, x, prepare):
    fp.feedback_alignment(aligned := copy.deepcopy(model))
    steps = {
        name: training_step(prepare(m), torch.optim.SGD(m.parameters(), 1e-4), lambda m: m(x).square().mean())
        for name, m in {"backprop": model, "feedback alignment": aligned}.items()
    }
    return Race(case, steps, rounds=61).cost("feedback alignment", "backprop")


def lenet():
    features = nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()
    return nn.Sequential(*features, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 10))


def rows():
    layers = (module for _ in range(4) for module in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()))
    yield from compare("LeNet", lenet(), torch.randn(64, 1, 28, 28))
    yield from compare("4 x Conv2d(64)", nn.Sequential(*layers), torch.randn(16, 64, 16, 16))
    yield from compare("ResNet-18", resnet18(), torch.randn(16, 3, 32, 32))
    compiled = partial(torch.compile, fullgraph=True)
    yield beside_backprop("ResNet-18, compiled", resnet18(), torch.randn(16, 3, 32, 32), compiled)
    # With next to no arithmetic, the time is the host's, as on a fast GPU.
    yield from compare("ResNet-18 of width 2, two 8 x 8 images", resnet18(2), torch.randn(2, 3, 8, 8))
    yield beside_backprop("ResNet-18 of width 2, compiled", resnet18(2), torch.randn(2, 3, 8, 8), compiled)
