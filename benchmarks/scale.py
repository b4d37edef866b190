"""Peak memory against the model's size, and whether set-up time grows as the model does."""

import sys

import torch
from torch import nn

import flatparam as fp

from .measure import Race, Row, in_new_process, peak_resident_megabytes, peak_tensor_bytes
from .step import deep

# By name: how many layers, and how wide.
MODELS = {"24 x Linear(2048)": (24, 2048), "1,500 x Linear(256)": (1500, 256)}


def wide(layers, width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def megabytes(tensors):
    return [tensor.nbytes / 1e6 for tensor in tensors]


def flatten_peak(name):
    """The model and the most that flattening adds to it, and the model and its largest tensor, in megabytes."""
    fp.flatten(wide(2, 2))  # torch's own first-time set-up is not what is measured
    model = wide(*MODELS[name])
    sizes = megabytes(model.parameters())
    return sum(sizes) + peak_resident_megabytes(lambda: fp.flatten(model)), sum(sizes) + max(sizes)


def accumulation_peak(model):
    size, x = sum(megabytes(model.parameters())), torch.randn(4, 1024)
    return 1 + peak_tensor_bytes(lambda: [model(x).sum().backward() for _ in range(3)]) / 1e6 / size


def set_ups(tensors):
    net = fp.flatten(deep(tensors // 2))
    selectors = [fp.select(name)[:1] for name in net.layout.shapes]
    optimizer = fp.MaskedOptimizer(net, torch.optim.Adam, selectors)
    net(torch.ones(32)).sum().backward()
    optimizer.step()
    return {
        "One selector per tensor": lambda: net.mask(*selectors),
        "feedback_alignment": lambda: fp.feedback_alignment(net).remove(),
        "reselect": lambda: optimizer.reselect(selectors),
    }


def rows():
    for name in MODELS:
        peak, limit = map(float, in_new_process("benchmarks.scale", name).split())
        detail = f"{peak:.1f} vs {limit:.1f} MB"
        yield Row(f"Flatten, {name}", "the model and its largest tensor", [peak / limit], "the memory", detail)
    for name, model in (("flat", fp.flatten(wide(12, 1024))), ("plain", wide(12, 1024))):
        yield Row(f"Accumulating gradients: {name}", "its weights", [accumulation_peak(model)], "the memory")
    small, large = set_ups(100), set_ups(1000)
    for name in small:
        race = Race(name, {"1,000 tensors": large[name], "100 tensors": small[name]}, rounds=11)
        yield race.cost("1,000 tensors", "100 tensors")


if __name__ == "__main__":
    print(*flatten_peak(sys.argv[1]))
