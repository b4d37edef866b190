"""A feedback-alignment step, against backpropagation in the plain model."""

import copy

import torch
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


def resnet18():
    """The form for 32 x 32 images: 11 million parameters."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Block, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(convolution(3, 64, 3, 1), nn.ReLU(), *blocks, *head)


def compare(case, model, x):
    net = fp.flatten(copy.deepcopy(model))
    fp.feedback_alignment(net)
    steps = {
        name: training_step(m, torch.optim.SGD(m.parameters(), 1e-4), lambda m: m(x).square().mean())
        for name, m in {"feedback alignment": net, "backprop": model}.items()
    }
    ours, theirs = (peak_tensor_bytes(step) for step in steps.values())
    yield Race(case, steps).cost("feedback alignment", "backprop", at_most=1.1)
    detail = f"{ours / 1e6:.1f} vs {theirs / 1e6:.1f} MB"
    yield Row(f"{case}: feedback alignment", "backprop", [ours / theirs], "the memory", detail, at_most=1.1)


def rows():
    layers = (module for _ in range(4) for module in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()))
    yield from compare("4 x Conv2d(64)", nn.Sequential(*layers), torch.randn(16, 64, 16, 16))
    yield from compare("ResNet-18", resnet18(), torch.randn(16, 3, 32, 32))
