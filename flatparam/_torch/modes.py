"""Torch function modes that also see the operations inside multi-head attention, and tensor subclasses.

Upstream: pytorch/pytorch#131947 (modes). No request to make ``Tensor._make_wrapper_subclass`` public is known.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only

from .compiler import run_while_compiling
from .types import Args, Kwargs, TorchFunction


def _copy_attention_without_dispatch() -> FunctionType:
    """Return a copy of ``F.multi_head_attention_forward`` that never hands itself to ``__torch_function__``.

    A mode is off while it handles a function, so it would miss every projection inside this one, and the attention
    itself. The copy can run with the mode on. Its code comes from the module's file, because a profiler or another
    library may have put a wrapper under the function's name.
    """
    loader: Any = F.__loader__
    constants = loader.get_code(F.__name__).co_consts
    code = next(each for each in constants if getattr(each, "co_name", "") == "multi_head_attention_forward")
    defaults = getattr(inspect.unwrap(F.multi_head_attention_forward), "__defaults__", None)
    replaced = {"has_torch_function": lambda _: False, "_check_key_padding_mask": _check_key_padding_mask}
    return FunctionType(code, vars(F) | replaced, argdefs=defaults)


def _check_key_padding_mask(mask: Tensor, keys: int, batch: int) -> None:
    """The compiler cannot trace torch's own check, whose message is a closure over the mask."""
    if mask.shape[:2] != (batch, keys):
        raise AssertionError(f"key_padding_mask must have the shape {(batch, keys)}, got {tuple(mask.shape)}.")


attention_without_dispatch = _copy_attention_without_dispatch()


def is_multi_head_attention(func: TorchFunction) -> bool:
    return func is F.multi_head_attention_forward


class SeenBeforeModes:
    """A base class for tensors that get a call before any ``FunctionMode``, and then pass it on with plain tensors."""


class FunctionMode(TorchFunctionMode):
    """Sends each torch call of this thread to ``handle``, including those inside multi-head attention."""

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        raise NotImplementedError

    def __torch_function__(
        self, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if types and any(issubclass(kind, SeenBeforeModes) for kind in types) and torch._C._is_torch_function_enabled():
            return NotImplemented
        if is_multi_head_attention(func):
            with self:
                return attention_without_dispatch(*args, **(kwargs or {}))
        return self.handle(func, args, kwargs or {})


def traceable(func: TorchFunction) -> TorchFunction:
    """The compiler cannot trace the method ``unflatten`` under a mode."""
    return torch.unflatten if getattr(func, "__name__", None) == "unflatten" else func


@run_while_compiling
def looked_up_method(func: Any) -> str:
    """Of a method in Python, the compiler hands a class the lookup and not the call. Return the method's name."""
    owner = getattr(func, "__self__", None)
    return owner.__name__ if isinstance(owner, FunctionType) else ""


ModeT = TypeVar("ModeT", bound=FunctionMode)


@contextmanager
def mode_on_top(mode: TorchFunctionMode) -> Iterator[None]:
    """``with mode:``, which also switches off any mode that Ctrl-C has left above this one."""
    depth = torch._C._len_torch_function_stack()
    try:
        try:
            torch._C._push_on_torch_function_stack(mode)
            yield
        finally:
            _pop_modes_above(depth)
    except BaseException:  # as in ``temporarily``
        _pop_modes_above(depth)
        raise


def _pop_modes_above(depth: int) -> None:
    while torch._C._len_torch_function_stack() > depth:
        torch._C._pop_torch_function_stack()


def active_mode(kind: type[ModeT]) -> ModeT | None:
    """Return the mode of exactly this class that is on, if there is one."""
    return next((active for active in _get_current_function_mode_stack() if type(active) is kind), None)


# A context in which tensor subclasses act as plain tensors.
no_subclasses = torch._C.DisableTorchFunctionSubclass
# The ``__torch_function__`` for a subclass that always acts as a plain tensor.
no_torch_function: Any = torch._C._disabled_torch_function_impl


def plain_alias(tensor: Tensor) -> Tensor:
    """Return ``tensor.detach()``, without asking the ``__torch_function__`` of its class."""
    with no_subclasses():
        return tensor.detach()


def in_autograd_function() -> bool:
    """Return whether a custom Function's ``forward`` is running. Unlike ``no_grad``, it turns forward mode off too."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_function_with_or_without_grad() -> bool:
    """As ``in_autograd_function``, but also True in a part of that ``forward`` which has turned grad mode on."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which autocast would pass ``tensor`` to a matrix product."""
    if not is_dynamo_compiling() and not torch._C._is_any_autocast_enabled():
        return tensor.dtype
    device = tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    is_available = device != "meta" if is_dynamo_compiling() else torch.amp.is_autocast_available(device)
    if is_eligible and is_available and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


class LazyTensor(Tensor):
    """Stands for ``compute()``, which has the shape, dtype and device of ``like``. It has no memory of its own."""

    _compute: Callable[[], Tensor] | None
    _value: Tensor

    def __new__(cls, like: Tensor, compute: Callable[[], Tensor]) -> Self:
        tensor: Any = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        tensor._compute = compute
        return tensor

    def materialize(self) -> Tensor:
        if self._compute is not None:
            with torch.no_grad():
                self._value = self._compute()
            self._compute = None
        return self._value

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    # For the uses that ``__torch_function__`` does not see, such as ``torch.as_tensor`` and TorchScript.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def is_causal_bias(mask: object) -> bool:
    return type(mask).__name__ == "CausalBias"  # importing the class would import the compiler


def mask_of_causal_bias(bias: Any, device: torch.device) -> Tensor | None:
    """Return the bool mask that ``bias`` stands for, or None if it says the same as ``is_causal=True``."""
    starts_at_corner = bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv
    return None if starts_at_corner else bias._materialize(device)
