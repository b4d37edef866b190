"""The classes and functions of a user's own that the stored pickles name. They cannot move or change."""

from torch import nn

import flatparam as fp


class Net(fp.compat.ReparamModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.second(self.first(x).tanh())


class CopiesItsAttributes(nn.Linear):
    """It pickles all that is in its ``vars``, the methods that flatparam has put there too."""

    def __reduce_ex__(self, protocol):
        return object.__new__, (type(self),), dict(vars(self))


def clamped(native, grad_output, input, weight):
    return native(grad_output.clamp(-0.1, 0.1), input, weight)


def halved(native, grad_output, input, weight):
    return native(grad_output, input, weight / 2)


def warm_up(step):
    return 0.05 * min(1, (step + 1) / 3)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class KnowsItsParent(nn.Linear):
    """A pickle that begins at this layer reaches the whole model before it has finished the layer."""

    def adopt(self, parent):
        self.parents = [parent]


class Pretrained(nn.Sequential):
    def save_pretrained(self, folder):
        raise NotImplementedError
