"""Facts about custom autograd Functions that torch keeps in private places.

No upstream report is known.
"""

import traceback

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.utils.checkpoint import CheckpointFunction

from .compiler import run_while_compiling
from .transforms import tensors_in
from .types import Context


def function_of(node: Context) -> type[Function]:
    return node._forward_cls


def is_users_function(function: type[Function]) -> bool:
    """Whether the ``backward`` of ``function`` comes from neither torch nor flatparam."""
    is_custom_op = function.backward.__module__ == "torch._library.autograd"  # torch's wrapper of the user's formula
    return is_custom_op or not function.__module__.startswith(("torch.", "flatparam."))


def is_reentrant_checkpoint(function: type[Function]) -> bool:
    return issubclass(function, CheckpointFunction) and torch.is_grad_enabled()


def is_declared_once_differentiable(function: object) -> bool:
    code = getattr(getattr(function, "backward", None), "__code__", None)
    return code is once_differentiable(print).__code__  # every such wrapper has the same code object


def transformed_once_differentiable(function: type[Function]) -> str | None:
    """If ``torch.func`` has generated ``function`` from one that is ``once_differentiable``, return that one's name."""
    if function.__module__.startswith("torch._functorch"):
        for cell in function.backward.__closure__ or ():
            if is_declared_once_differentiable(cell.cell_contents):
                return cell.cell_contents.__name__
    return None


def tensors_kept_by(node: Context) -> list[Tensor]:
    """Return what ``forward`` saved or left on ``ctx``. Those behind saved-tensor hooks cannot be read twice."""
    has_hooks = any(saved is not None and saved.unpack_hook is not None for saved in node._raw_saved_tensors)
    return tensors_in([() if has_hooks else node.saved_tensors, vars(node)])


@run_while_compiling
def _compiler_frame_for_functions() -> str:
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return "call_apply" if "call_apply" in names else ""


def break_graph_in_custom_function() -> None:
    """If the compiler is tracing a custom Function's ``forward``, have it leave that Function to ``apply``."""
    if _compiler_frame_for_functions():
        torch._dynamo.graph_break("a custom autograd Function takes a weight that fp.split has sliced")
