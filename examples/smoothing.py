"""Let a meta-gradient see ReLU units and max pooling switch.

Both take a maximum, whose second derivative is zero wherever it exists. So the exact meta-gradient does not know that
moving an image can switch a unit on, although that makes the inner gradient jump. These hooks lend each maximum the
second derivative of a soft one, ``T * logsumexp(x / T)``. They add a term that is zero and has a zero gradient, so the
network's values and its training stay exactly as they are. The meta-gradient is then biased, on purpose.
"""

from contextlib import ExitStack, contextmanager
from functools import partial

import torch.nn.functional as F
from torch import nn


def relu_hook(width, layer, args, output):
    (x,) = args
    temperature = width * x.detach().std()
    share = (x.detach() / temperature).sigmoid()
    return output + share * (1 - share) * (x - x.detach()).square() / (2 * temperature)


def max_pool_hook(width, layer, args, output):
    """For windows that tile the image. Dimension 2 of ``x`` runs over one window."""
    x = F.pixel_unshuffle(args[0].unsqueeze(2), layer.kernel_size)
    temperature = width * x.detach().std()
    shares, zero = (x.detach() / temperature).softmax(2), x - x.detach()
    variance = (shares * zero.square()).sum(2) - (shares * zero).sum(2).square()
    return output + variance / (2 * temperature)


HOOKS = {nn.ReLU: relu_hook, nn.MaxPool2d: max_pool_hook}


@contextmanager
def smoothed(model, width):
    """``width`` is the temperature, in standard deviations of a layer's input. With 0, nothing changes."""
    with ExitStack() as stack:
        for layer in model.modules():
            if width and type(layer) in HOOKS:
                stack.enter_context(layer.register_forward_hook(partial(HOOKS[type(layer)], width)))
        yield
