"""The checks that keep a meta-gradient from being lost in the rounding errors of half precision."""

from collections.abc import Iterable

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._errors import warn
from .._optim.base import UpdateRule
from .._optim.schedules import is_used

_OR_NO_GRAD = "If you need no meta-gradient, use torch.no_grad()."


def refuse_half_vector(vector: Tensor) -> None:
    if vector.dtype.itemsize <= 2:
        raise ValueError(
            f"vector is {vector.dtype}, which rounds small steps away, so its meta-gradient would be mostly noise. "
            f"Call float() on the model, and use bfloat16 autocast for speed. {_OR_NO_GRAD}"
        )


def check_rules_over_half_layers(rules: Iterable[UpdateRule]) -> None:
    """A rule that divides by the gradient's size magnifies the rounding errors of entries that are nearly zero."""
    adaptive = [inner for rule in rules for inner in rule.innermost_rules() if inner.is_adaptive]
    for rule in adaptive:
        eps_root = rule.hyperparameters().get("eps_root")
        if eps_root is None or not is_used(eps_root):
            way_out = (
                "Choose a rule that has an eps_root"
                if eps_root is None
                else "Pass eps_root=1e-8 to the rule, or to from_optimizer"
            )
            raise ValueError(
                f"the loss runs layers in half precision, and {type(rule).__name__} without an eps_root magnifies "
                f"their rounding errors until the meta-gradient is mostly noise. {way_out}, or run the model in "
                f"float32, without autocast. {_OR_NO_GRAD}"
            )
    if adaptive and not is_dynamo_compiling():
        warn(
            "the loss runs layers in half precision, whose rounding errors an adaptive rule magnifies. For LoRA on "
            "distilgpt2, with 16 steps of AdamW and eps_root=1e-8, the meta-gradient was 3% to 6% off float32's.",
            RuntimeWarning,
        )
