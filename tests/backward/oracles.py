"""Each kind of rule for an MLP with three linear layers, and its gradient written out in matrices."""

import torch
import torch.nn.functional as F

import flatparam as fp
from tests.helpers import mlp, probe
from tests.stored.models import halved

WEIGHTS = "0.weight", "2.weight", "4.weight"


def model():
    torch.manual_seed(0)
    return mlp(3, 5, 4, 2)


def seeded():
    return torch.Generator().manual_seed(1)


RULES = {
    "feedback": lambda net: fp.feedback_alignment(net, generator=seeded()),
    "binary": lambda net: fp.substitute(net, *WEIGHTS, forward=torch.sign, backward=torch.clone),
    "custom": lambda net: fp.custom_backward(net, "*", rule=halved),
    "direct": lambda net: fp.direct_feedback(net, "1", "3", generator=seeded()),
}


def direct_matrix(seed, outputs, hidden):
    """The matrix that a saved seed stands for. Checkpoints rely on this formula."""
    integers = torch.randint(2**24, (outputs, hidden), generator=torch.Generator().manual_seed(int(seed)))
    return ((integers.double() + 0.5) / 2**23 - 1) * (3 / outputs) ** 0.5


def expected(rule, state, x):
    """The gradient of ``probe(model(x))`` under ``rule`` for each parameter, from a ``state_dict``."""
    used = {name: state[name].sign() if rule == "binary" else state[name] for name in WEIGHTS}
    inputs = [x]
    for name in WEIGHTS:
        output = F.linear(inputs[-1], used[name], state[name.replace("weight", "bias")])
        inputs.append(output.tanh())
    delta = error = torch.func.grad(probe)(output)
    gradients = {}
    for index in (2, 1, 0):
        name, input = WEIGHTS[index], inputs[index]
        gradients |= {name: delta.T @ input, name.replace("weight", "bias"): delta.sum(0)}
        if rule == "direct" and index:
            delta = error @ direct_matrix(state[f"{2 * index - 1}.feedback_seed"], 2, input.shape[1])
        else:
            delta = delta @ state.get(f"{name}_backward", state[name] / 2 if rule == "custom" else state[name])
        delta = delta * (1 - input**2)
    return gradients


def gradients(module, loss):
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    return dict(zip(trainable, torch.autograd.grad(loss, list(trainable.values())), strict=True))
