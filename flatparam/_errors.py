"""Phrases that error messages share, warnings, and explanations for errors of torch's that name no way out."""

import sys
import warnings
from collections.abc import Iterable
from difflib import get_close_matches

from torch import Tensor


def describe(value: object) -> str:
    """What came, in a few words."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return repr(value) if value is None or isinstance(value, str | int | float) else f"a {type(value).__name__}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests close names, with a space before it, or nothing."""
    close = get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line: the innermost one on the stack that is not in flatparam, torch or contextlib."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "flatparam",
        "torch",
        "contextlib",
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


# By a phrase of torch's message: what to say instead. None of these contains such a phrase itself.
_EXPLANATIONS = {
    "Inference tensors cannot be saved for backward": (
        "the loss uses a tensor that was made under torch.inference_mode(), which autograd cannot differentiate "
        "through. Use torch.no_grad() instead, or give unroll that tensor in batches, which it copies."
    ),
    "must override the setup_context": (
        "the model applies an autograd Function that has no setup_context, which vmap and torch.func cannot run. If "
        "that is a reentrant checkpoint, pass use_reentrant=False. Otherwise give the Function a setup_context, or "
        "loop over the tasks and use torch.autograd.grad."
    ),
    "attempting to call Tensor.requires_grad_()": (
        "the model calls requires_grad_() inside vmap or torch.func, which forbid that. A Hugging Face model does so "
        "with activation checkpointing: call model.disable_input_require_grads(). Otherwise take that gradient with "
        "torch.func.grad."
    ),
    "don't yet support saved tensor hooks": (
        "vmap or torch.func is taking a gradient inside an activation checkpoint, or under other saved-tensor hooks, "
        "which they forbid. Move the checkpoint inside the model, or loop over the tasks."
    ),
}


def raise_with_explanation(error: RuntimeError) -> None:
    """Raise an error that names the way out, from ``error``, if that is a known one."""
    for phrase, explanation in _EXPLANATIONS.items():
        if phrase in str(error):
            raise RuntimeError(explanation) from error
