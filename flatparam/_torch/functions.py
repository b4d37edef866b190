"""``Function.apply`` has no hook, and does not ask a tensor subclass as every other operation does.

No upstream report is known.
"""

import inspect
import threading
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction

from .modes import in_autograd_function
from .transforms import never_compiled, run_while_compiling, tensors_in

_observers: list[Callable[[Any], None]] = []
_latest = threading.local()


def on_each_node(observer: Callable[[Any], None]) -> None:
    """Run ``observer(ctx)`` whenever a custom Function is about to run its ``forward``."""

    def start_node(node: Any) -> None:
        for each in _observers:
            each(node)

    _observers.append(observer)
    BackwardCFunction.__init__ = never_compiled(start_node, nor_callees=True)  # type: ignore[method-assign]


@cache
def substitute_inputs(kind: type, substitute: Callable[[Any], Tensor]) -> None:
    """Have every custom Function take ``substitute(tensor)`` for an input of this ``kind``."""
    # Until torch 2.14, apply has a second level, which references that were taken earlier reach too.
    owner: Any = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
    original = inspect.getattr_static(owner, "apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if kind in map(type, args):
            args = tuple(substitute(value) if type(value) is kind else value for value in args)
        return original.__get__(None, cls)(*args, **kwargs)

    owner.apply = classmethod(never_compiled(apply, nor_callees=False))
    on_each_node(lambda node: setattr(_latest, "function", node._forward_cls if torch.is_grad_enabled() else None))


def function_that_took(tensor: Tensor) -> str:
    """The name of the running Function, if it is to be differentiated and got ``tensor`` with no substitute."""
    if (function := getattr(_latest, "function", None)) is None or not in_autograd_function():
        return ""
    code = inspect.unwrap(function.forward).__code__
    frames = [inspect.getargvalues(frame) for frame, _ in traceback.walk_stack(None) if frame.f_code is code]
    inputs = [[found.locals.get(name) for name in (*found.args, found.varargs) if name] for found in frames]
    return function.__name__ if any(given is tensor for given in tensors_in(inputs)) else ""


@run_while_compiling
def _in_function() -> str:
    return next((f.f_code.co_name for f, _ in traceback.walk_stack(None) if f.f_code.co_name == "call_apply"), "")


def tracing_function() -> None:
    """If the compiler is tracing a custom Function's ``forward``, have it leave that Function to ``apply``."""
    if _in_function():
        torch._dynamo.graph_break("a custom autograd Function takes a weight that fp.split has sliced")
