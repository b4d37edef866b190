"""What a backward rule means when its result is differentiated.

In ``unroll`` the rule gives the inner gradient, and nothing else. Backward passes that come later are
differentiating that step, so they use the layer's true derivative. Anywhere else there is no telling the two
kinds of pass apart, and the second derivative is refused.
"""

import torch
from torch import Tensor

from .._call.scope import StepContext
from .._layers.refusal import refuse_backward

_MESSAGE = (
    "a gradient made by a backward rule is being differentiated, which is defined only inside fp.unroll. Take "
    "the inner steps with fp.unroll, or remove the rule's handle."
)


def rule_applies(step: StepContext | None) -> bool:
    """Whether the running backward pass should use the rule of a call made in ``step``."""
    return step is None or step.open


def guarded(gradient: Tensor | None, step: StepContext | None, *sources: Tensor) -> Tensor | None:
    """``gradient``, which a rule made from ``sources``."""
    if gradient is None or step is not None or not torch.is_grad_enabled():
        return gradient
    return refuse_backward(gradient, _MESSAGE, *sources)
