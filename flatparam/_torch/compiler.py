"""Steering ``torch.compile`` without importing it, which takes seconds.

No upstream request for public forms of these is known.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])

_eval_frame: Any = torch._C._dynamo.eval_frame
# Set the callback to which this thread hands each new frame for compilation, or None. Return the one before.
set_compiler: Callable[[object], object] = _eval_frame.set_eval_frame


def compiling() -> bool:
    """Whether the compiler is tracing, or is reading real tensors to make fake ones from them."""
    return is_dynamo_compiling() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def outside_fake_mode() -> AbstractContextManager[object]:
    """Return a context in which operations give real tensors, even while the compiler is making fake ones."""
    return torch._C._DisableTorchDispatch() if compiling() and not is_dynamo_compiling() else nullcontext()


def run_while_compiling(function: Callable[[], str]) -> Callable[[], str]:
    """Have the compiler run ``function`` as it traces, as ``torch.compiler.assume_constant_result`` does."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled(function: FunctionT, *, including_callees: bool) -> FunctionT:
    """Keep the compiler from taking on ``function`` after a graph break, as ``torch.compiler.disable`` does."""
    actions = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if including_callees else actions.DEFAULT)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


# The state of torch.jit.trace in this thread, or None.
get_jit_trace: Callable[[], object] = torch._C._get_tracing_state
set_jit_trace: Callable[[object], None] = torch._C._set_tracing_state  # type: ignore[attr-defined]
