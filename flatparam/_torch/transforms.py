"""Which ``torch.func`` transforms surround the running code. torch has no public way to ask."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.eager_transforms import enable_inplace_requires_grad
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .types import Args, Gradients, Kwargs

_FunctionT = TypeVar("_FunctionT", bound=torch.autograd.Function)

_Transform = _functorch.TransformType


def under_transform() -> bool:
    """Whether any ``torch.func`` transform is active. The compiler can trace this."""
    return torch._C._are_functorch_transforms_active()


def compiling_or_transformed() -> bool:
    """Whether a transform or the compiler is active, so that tensors may have no memory of their own."""
    return is_dynamo_compiling() or under_transform()


def in_vmap_or_forward_mode() -> bool:
    """Whether operations are batched by ``vmap`` or carry forward-mode tangents."""
    if is_dynamo_compiling():
        return under_transform()  # the compiler does not tell the transforms apart
    return in_forward_mode() or any(kind != _Transform.Grad for kind in _active_transforms())


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which ``no_grad`` does not stop."""
    return forward_ad._current_level >= 0


def functionalized() -> bool:
    return under_transform() and _Transform.Functionalize in _active_transforms()


def _active_transforms() -> list[_Transform]:
    return [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]


def batch_levels(tensor: Tensor) -> set[int]:
    """Return the levels of the ``vmap`` calls over which ``tensor`` varies."""
    return {_functorch.maybe_get_level(t) for t in _wrappers(tensor) if _functorch.is_batchedtensor(t)}


def _wrappers(tensor: Tensor) -> Iterator[Tensor]:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        yield tensor
        tensor = _functorch.get_unwrapped(tensor)


def with_unwrapped(tensor: Tensor) -> list[Tensor]:
    """Return ``tensor``, and each tensor that the transforms have wrapped to make it, from the outside in."""
    return [tensor, *map(_functorch.get_unwrapped, _wrappers(tensor))]


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the storage under the transforms' wrappers, or None for a tensor that has none, such as a sparse one."""
    plain = with_unwrapped(tensor)[-1]
    return plain.untyped_storage() if torch._C._has_storage(plain) else None


def are_constant(tensors: list[Tensor]) -> bool:
    """Whether nothing differentiates through ``tensors`` or maps over them, under any of the active transforms."""
    if is_dynamo_compiling() or any(tensor.requires_grad for tensor in tensors):
        return False
    if not under_transform():
        return not any(map(_has_tangent, tensors))
    # Ask the innermost transform, then unwrap its tensors and ask the ones around it.
    innermost = retrieve_current_functorch_interpreter()
    kind = innermost.key()
    level = innermost.level()
    wrapped = [tensor for tensor in tensors if _functorch.maybe_get_level(tensor) == level]
    # grad and jvp wrap constants too. vmap wraps only what it maps over.
    if wrapped and kind != _Transform.Grad and (kind != _Transform.Jvp or any(map(_has_tangent, wrapped))):
        return False
    unwrapped = [_functorch.get_unwrapped(t) if _functorch.maybe_get_level(t) == level else t for t in tensors]
    if kind == _Transform.Jvp and not any(map(_functorch.is_functorch_wrapped_tensor, unwrapped)):
        return not any(tensor.requires_grad for tensor in unwrapped)  # torch allows no other forward mode around it
    with innermost.lower():
        return are_constant(unwrapped)


def _has_tangent(tensor: Tensor) -> bool:
    return in_forward_mode() and torch._unpack_dual(tensor, forward_ad._current_level)[1] is not None


# Whether a tensor comes from ``autograd.grad(is_grads_batched=True)``, which uses an older ``vmap``.
is_legacy_batched: Callable[[Tensor], bool] = _functorch.is_legacy_batchedtensor
_BATCH_LEVELS = 64  # torch's kVmapNumLevels


def map_batched_gradient(function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
    """Apply ``function`` to an ordinary tensor that has the batch of such a ``gradient`` as its first dimension."""
    level = _batch_level([gradient])
    return torch._add_batch_dim(function(_unbatched(gradient, level)), 0, level)


def for_each_batched_gradient(function: Callable[..., Gradients], gradients: Gradients) -> Gradients:
    """Return ``function(*gradients)``. If any is batched, it runs once for each row, on ordinary tensors."""
    batched = {i: each for i, each in enumerate(gradients) if each is not None and is_legacy_batched(each)}
    if not batched:
        return function(*gradients)
    level = _batch_level(list(batched.values()))
    rows = {i: _unbatched(each, level) for i, each in batched.items()}
    count = len(next(iter(rows.values())))
    results = [function(*[rows[i][n] if i in rows else g for i, g in enumerate(gradients)]) for n in range(count)]
    return tuple(
        None if column[0] is None else torch._add_batch_dim(torch.stack(column), 0, level)
        for column in zip(*results, strict=True)
    )


def _batch_level(gradients: list[Tensor]) -> int:
    """Return the one level at which all of ``gradients`` are batched."""
    # A tensor does not tell its level, and torch's count of levels does not reach a GPU's backward thread.
    for level in range(1, _BATCH_LEVELS):
        if not any(is_legacy_batched(_unbatched(gradient, level)) for gradient in gradients):
            return level
    raise RuntimeError("this backward pass cannot take batches of batched gradients. Join them into one batch.")


def _unbatched(gradient: Tensor, level: int) -> Tensor:
    return torch._remove_batch_dim(gradient, level, 1, 0)


def outside_batched_gradients() -> AbstractContextManager[object]:
    """Return a context that lifts that ``vmap``'s ban on random numbers, for code that sees none of its tensors."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode")))


def backward_is_transformed(gradient: Tensor) -> bool:
    """Whether a backward pass that was recorded outside any transform is running under one."""
    return not is_dynamo_compiling() and (under_transform() or is_legacy_batched(gradient))


def outside_grad(tensor: Tensor) -> Tensor:
    """Return ``tensor`` without the wrappers of the innermost ``grad`` calls, which ``vmap`` cannot see through."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def untransformed() -> AbstractContextManager[object]:
    """Return a context that makes ordinary tensors, which may outlive the active transforms."""
    return torch._C._DisableFuncTorch()


def constant_copy(tensor: Tensor) -> Tensor:
    """Return a copy that the active transforms do not wrap, unless they have wrapped ``tensor``."""
    if is_dynamo_compiling() or not under_transform() or _functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.clone()
    with untransformed():
        return tensor.clone()


def with_cached_signature(function: type[_FunctionT]) -> type[_FunctionT]:
    """Speed up a Function that has ``setup_context``, whose ``forward`` torch inspects and binds in every ``apply``.

    That is only to fill in defaults, so ``forward`` must have none.
    """
    parameters = inspect.signature(function.forward).parameters.values()
    assert all(parameter.default is parameter.empty for parameter in parameters)
    vars(function.forward)["__signature__"] = _SignatureWithoutDefaults(list(parameters))
    return function


class _SignatureWithoutDefaults(inspect.Signature):
    def bind(self, /, *args: object, **kwargs: object) -> Any:
        return _BoundArguments(args, kwargs)


class _BoundArguments(NamedTuple):
    args: Args
    kwargs: Kwargs

    def apply_defaults(self) -> None:
        pass


def version(tensor: Tensor) -> int:
    """Return a counter that rises with each in-place write, or 0 where torch keeps none."""
    return 0 if is_dynamo_compiling() or tensor.is_inference() else tensor._version


def is_in_innermost_grad(tensor: Tensor) -> bool:
    """Whether ``tensor`` belongs to the graph of the innermost transform, as all do that were computed under it."""
    return _functorch.maybe_get_level(tensor) == retrieve_current_functorch_interpreter().level()


def requiring_grad_allowed() -> AbstractContextManager[object]:
    """Return a context in which ``requires_grad_`` works under ``torch.func.grad``."""
    return enable_inplace_requires_grad(True)


def after_grad(tensor: Tensor) -> Tensor:
    """Return ``tensor`` without the wrapper of a ``torch.func.grad`` that has ended, which a tracer cannot follow."""
    return torch._C._functorch.unwrap_if_dead(tensor)


def set_versions(tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    """Set the counters by which a backward pass tells whether a tensor that it has saved has changed."""
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))
