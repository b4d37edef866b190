"""Let a meta-gradient see ReLU units and max pooling switch.

ReLU and max pooling take a maximum, whose second derivative is zero wherever it exists. So the exact meta-gradient does
not know that moving an image can switch a unit on, although that makes the inner gradient jump. Each hook here adds
``c * (x - x.detach())**2 / 2``. The value and the gradient of that are zero, so the network and its training stay as
they are. Its second derivative ``c`` is that of a soft maximum, ``T * logsumexp(x / T)``. The meta-gradient is then
biased, on purpose.
"""

from contextlib import ExitStack, contextmanager
from functools import partial

import torch.nn.functional as F
from torch import nn


def temperature_of(x, width):
    return width * x.detach().std().clamp(min=1e-6)


def relu_hook(width, layer, args, output):
    if layer.inplace:
        raise ValueError("smoothing needs the ReLU's input, which inplace=True has overwritten.")
    (x,) = args
    temperature = temperature_of(x, width)
    p_on = (x.detach() / temperature).sigmoid()
    return output + p_on * (1 - p_on) * (x - x.detach()).square() / (2 * temperature)


def max_pool_hook(width, layer, args, output):
    """The stride must be the kernel's size, which must divide the image's. Dimension 2 of ``x`` is one window."""
    x = F.pixel_unshuffle(args[0].unsqueeze(2), layer.kernel_size)
    temperature = temperature_of(x, width)
    p_largest = (x.detach() / temperature).softmax(2)
    dx = x - x.detach()  # zero, but differentiable
    variance = (p_largest * dx.square()).sum(2) - (p_largest * dx).sum(2).square()
    return output + variance / (2 * temperature)


HOOKS = {nn.ReLU: relu_hook, nn.MaxPool2d: max_pool_hook}


@contextmanager
def smoothed(model, width):
    """``width`` is the temperature, in standard deviations of a layer's input. With 0, nothing changes.

    With ``mode="recompute"``, ``backward()`` runs the model again, and so must be inside the block too.
    """
    with ExitStack() as stack:
        for layer in model.modules():
            if width and type(layer) in HOOKS:
                stack.enter_context(layer.register_forward_hook(partial(HOOKS[type(layer)], width)))
        yield
