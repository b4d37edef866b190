"""Which ``torch.func`` transforms surround the running code.

Upstream: pytorch/pytorch#65761 (pytrees are private). No request to detect transforms is known.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

FunctionT = TypeVar("FunctionT", bound=torch.autograd.Function)

_Kind = _functorch.TransformType
tree_map, tree_map_only, tree_flatten = _pytree.tree_map, _pytree.tree_map_only, _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def transformed() -> bool:
    """Whether any transform is active. The compiler can trace this."""
    return torch._C._are_functorch_transforms_active()


def traced() -> bool:
    """Whether tensors here are stand-ins, of a transform or of the compiler."""
    return is_dynamo_compiling() or transformed()


def compiling() -> bool:
    """Whether the compiler is tracing, or is looking at real tensors to make its stand-ins."""
    return is_dynamo_compiling() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def for_real() -> AbstractContextManager[Any]:
    """A context in which operations run on real tensors while the compiler is looking."""
    return torch._C._DisableTorchDispatch() if compiling() and not is_dynamo_compiling() else nullcontext()


# Sets the compiler that this thread hands new frames to, or None, and gives the one before.
set_compiler = torch._C._dynamo.eval_frame.set_eval_frame


def run_while_compiling(function: Callable[[], str]) -> Callable[[], str]:
    """``torch.compiler.assume_constant_result``, without the seconds that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled(function: Callable[..., Any], *, nor_callees: bool) -> Any:
    """``torch.compiler.disable``, likewise, for a function that torch calls after a graph break."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if nor_callees else usual))
    return function


def with_cached_signature(function: type[FunctionT]) -> type[FunctionT]:
    """For a Function with ``setup_context``, torch inspects ``forward`` anew in every ``apply``."""
    vars(function.forward)["__signature__"] = inspect.signature(function.forward)
    return function


def beyond_reverse_mode() -> bool:
    """Whether operations are batched by ``vmap`` or carry forward-mode tangents."""
    if is_dynamo_compiling():
        return transformed()  # the compiler does not tell the transforms apart
    return forward_ad._current_level >= 0 or any(kind != _Kind.Grad for kind in _kinds())


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which ``no_grad`` does not stop."""
    return forward_ad._current_level >= 0


def functionalized() -> bool:
    return transformed() and _Kind.Functionalize in _kinds()


def _kinds() -> list[Any]:
    return [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]


def batch_levels(tensor: Tensor) -> set[int]:
    """The ``vmap`` calls over which ``tensor`` varies."""
    return {_functorch.maybe_get_level(t) for t in _wrappers(tensor) if _functorch.is_batchedtensor(t)}


def _wrappers(tensor: Tensor) -> Iterator[Tensor]:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        yield tensor
        tensor = _functorch.get_unwrapped(tensor)


def are_constant(tensors: list[Tensor]) -> bool:
    """Whether nothing differentiates through ``tensors`` or maps over them, under any of the active transforms."""
    if is_dynamo_compiling() or any(tensor.requires_grad for tensor in tensors):
        return False
    if not transformed():
        return not any(map(_has_tangent, tensors))
    innermost = retrieve_current_functorch_interpreter()
    kind, level = innermost.key(), innermost.level()
    own = [tensor for tensor in tensors if _functorch.maybe_get_level(tensor) == level]
    if own and kind != _Kind.Grad and (kind != _Kind.Jvp or any(map(_has_tangent, own))):
        return False
    below = [_functorch.get_unwrapped(t) if _functorch.maybe_get_level(t) == level else t for t in tensors]
    if kind == _Kind.Jvp and not any(map(_functorch.is_functorch_wrapped_tensor, below)):
        return not any(tensor.requires_grad for tensor in below)  # torch allows no other forward mode around it
    with innermost.lower():
        return are_constant(below)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and torch._unpack_dual(tensor, forward_ad._current_level)[1] is not None


def is_batched_gradient(tensor: Tensor) -> bool:
    """Whether ``tensor`` comes from ``autograd.grad(is_grads_batched=True)``, which has a ``vmap`` of its own."""
    return _functorch.is_legacy_batchedtensor(tensor)


def outside_batched_gradients() -> Any:
    """A context that lifts that ``vmap``'s ban on random numbers, for code that sees none of its tensors."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode")))


def is_batched(gradient: Tensor) -> bool:
    """Whether a backward pass that was recorded outside any transform is running under one."""
    return not is_dynamo_compiling() and (transformed() or is_batched_gradient(gradient))


def outside_grad(tensor: Tensor) -> Tensor:
    """``tensor`` in a form that outlives the innermost ``grad`` calls. ``vmap`` cannot see through their wrappers."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def untransformed() -> AbstractContextManager[Any]:
    """A context that makes ordinary tensors, which may outlive the active transforms."""
    return torch._C._DisableFuncTorch()


def constant_copy(tensor: Tensor) -> Tensor:
    """A copy that the active transforms need not follow, unless they follow ``tensor``."""
    if is_dynamo_compiling() or not transformed() or _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.clone()
    with untransformed():
        return tensor.clone()


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists, dicts and registered containers."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def register_container(cls: Any, fields: tuple[str, ...]) -> None:
    """Let transforms take and return instances of the dataclass ``cls``. They take no None, so that is left out."""

    def flatten(instance: Any) -> tuple[list[Any], tuple[str, ...]]:
        present = tuple(field for field in fields if getattr(instance, field) is not None)
        return [getattr(instance, field) for field in present], present

    def unflatten(values: Any, present: tuple[str, ...]) -> Any:
        return cls(**dict.fromkeys(fields) | dict(zip(present, values, strict=True)))

    _pytree.register_pytree_node(cls, flatten, unflatten)


def version(tensor: Tensor) -> int:
    """A counter that rises with each in-place write, or 0 where torch keeps none."""
    return 0 if is_dynamo_compiling() or tensor.is_inference() else tensor._version
