"""``Function.apply`` does not ask a tensor subclass, as every other operation does.

No upstream report is known.
"""

import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction

from .transforms import never_compiled, run_while_compiling


@cache
def substitute_inputs(kind: type, substitute: Callable[[Any], Tensor]) -> None:
    """Have every custom Function take ``substitute(tensor)`` for an input of this ``kind``."""

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if kind in map(type, args):
            args = tuple(substitute(value) if type(value) is kind else value for value in args)
        return super(_SingleLevelFunction, cls).apply(*args, **kwargs)

    # Below Function.apply, so that it is reached through references that were taken earlier too.
    _SingleLevelFunction.apply = classmethod(never_compiled(apply, nor_callees=False))  # type: ignore[attr-defined]


@run_while_compiling
def _in_function() -> str:
    return next((f.f_code.co_name for f, _ in traceback.walk_stack(None) if f.f_code.co_name == "call_apply"), "")


def tracing_function() -> None:
    """If the compiler is tracing a custom Function's ``forward``, have it leave that Function to ``apply``."""
    if _in_function():
        torch._dynamo.graph_break("a custom autograd Function takes a weight that fp.split has sliced")
