"""Phrases that error messages share."""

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
