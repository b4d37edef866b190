"""The function mode of ``higher_order()``. It replaces fused kernels, and notes what spoils a second derivative."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from .._ops.higher_order import HigherOrderMode
from .._torch.compiler import example_of, name_of, run_while_compiling, traced_nodes
from .._torch.modes import in_function_with_or_without_grad
from .._torch.transforms import under_transform
from .._torch.types import Args, Kwargs, TorchFunction
from .lost_graphs import ForwardTracker
from .step_context import StepContext

_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_HALVES = torch.float16, torch.bfloat16
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d"}


class SecondOrderMode(HigherOrderMode):
    """Reports to ``current_step()``. ``is_weight`` tells the loop's vector, and the weights that are cut from it."""

    def __init__(self, current_step: Callable[[], StepContext | None], is_weight: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.forward_tracker = ForwardTracker()
        self._current_step = current_step
        self._is_weight = is_weight

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = HigherOrderMode.handle(self, func, args, kwargs)
        if is_dynamo_compiling():
            return result
        if in_function_with_or_without_grad():
            self.forward_tracker.note(func, args, kwargs, result)
        else:
            self.forward_tracker.first_number = None
        # Every operation comes here, so the usual ones leave after three comparisons.
        is_half = type(result) is Tensor and result.dtype in _HALVES
        if (is_half or func is Tensor.register_hook or func == _GET_DATA) and (step := self._current_step()):
            return self._report(step, func, args, kwargs, result)
        return result

    def _report(self, step: StepContext, func: TorchFunction, args: Args, kwargs: Kwargs, result: Any) -> object:
        if func == _GET_DATA and under_transform():  # it has left only the innermost transform's graph
            result = result.detach()
        if func is Tensor.register_hook:
            tensor, hook = (*args, *kwargs.values())
            if not tensor.is_leaf:
                note_hook(step, hook, result)
        elif func != _GET_DATA:
            step.half_precision |= _is_half_layer(getattr(func, "__name__", ""), result)
        elif self._is_weight(args[0]):  # a write to the real one would change the caller's vector, unseen
            step.data_copies.append(result := result.clone())
        return result


def note_hook(step: StepContext, hook: TorchFunction, handle: RemovableHandle) -> None:
    """Have ``step`` remove a gradient hook after its inner pass, unless the hook is flatparam's own."""
    function = inspect.unwrap(hook.func if isinstance(hook, partial) else hook)
    if not (getattr(function, "__module__", None) or "").startswith("flatparam."):
        step.hooks.append(handle)


def _is_half_layer(operation: str, result: object) -> bool:
    """Whether a layer has computed ``result`` in half precision. Loading half-precision data is no layer."""
    return isinstance(result, Tensor) and result.dtype in _HALVES and (result.requires_grad or operation in _PRODUCTS)


@run_while_compiling
def has_traced_half_layer(node_count: int) -> bool:
    return any(_is_half_layer(name_of(node), example_of(node)) for node in traced_nodes()[node_count:])
