"""Decide what happens when a gradient that a backward rule made is differentiated again.

In ``unroll``, the rule computes only the inner step's gradient. Any later backward pass differentiates that step, so
it uses the layer's true derivative. Outside ``unroll`` the two kinds of pass cannot be told apart, so the second
derivative raises an error.
"""

import torch
from torch import Tensor

from .._call.step_context import StepContext
from .._layers.refusal import refuse_backward

_MESSAGE = (
    "a gradient made by a backward rule is being differentiated, which is defined only inside fp.unroll. Take "
    "the inner steps with fp.unroll, or remove the rule's handle."
)


def backward_rule_applies(step_context: StepContext | None) -> bool:
    """Return whether the running backward pass should use the rule of a call made in ``step_context``."""
    return step_context is None or step_context.is_inner_pass


def refuse_second_derivative(
    gradient: Tensor | None, step_context: StepContext | None, *sources: Tensor
) -> Tensor | None:
    """Return ``gradient``, which a rule made from ``sources``. Outside ``unroll``, differentiating it will raise."""
    if gradient is None or step_context is not None or not torch.is_grad_enabled():
        return gradient
    return refuse_backward(gradient, _MESSAGE, *sources)
