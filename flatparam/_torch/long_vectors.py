"""Work on vectors as long as a model, with few passes through memory, few allocations and few graph nodes.

They are worked through in chunks that fit in the cache, and the results are written with ``out=``.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling

from .autograd import accumulated_tensor, function_of, has_gradient_hooks, in_plain_backward, without_overrides
from .memory import has_views, with_sliced_storage
from .transforms import backward_is_transformed, compiling_or_transformed, in_forward_mode, is_legacy_batched
from .types import Context, Gradients

MIN_NUMEL = 2**15  # below it, each operation's overhead counts for more than the memory traffic
_DEVICE_MIN_NUMEL = 2**22  # the same on a GPU. It is an estimate, and has not been timed
_CPU_CHUNK = 2**16  # entries per thread
_DEVICE_CHUNK = 2**24


def chunks(*tensors: Tensor | None) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching chunks of the detached ``tensors``. An argument that is None gives None in each tuple."""
    first = next(tensor for tensor in tensors if tensor is not None)
    size = _CPU_CHUNK * torch.get_num_threads() if first.is_cpu else _DEVICE_CHUNK
    count = max(1, -(-first.numel() // size))
    return zip(*[[None] * count if t is None else t.detach().reshape(-1).split(size) for t in tensors], strict=True)


def is_launch_bound(tensor: Tensor) -> bool:
    """Whether launching a few dozen elementwise operations on ``tensor`` costs more than copying it a few times."""
    return tensor.numel() < (MIN_NUMEL if tensor.is_cpu else _DEVICE_MIN_NUMEL)


def are_long_and_plain(vector: Tensor, *others: Tensor) -> bool:
    """Whether these are ordinary long tensors of one shape and one full precision, in eager reverse mode."""
    if compiling_or_transformed() or in_forward_mode() or vector.numel() < MIN_NUMEL:
        return False
    if vector.dtype not in (torch.float32, torch.float64):
        return False
    spec = vector.shape, vector.dtype, vector.device
    return all(_is_plain(t) and (t.shape, t.dtype, t.device) == spec for t in (vector, *others))


def can_use_out(gradients: list[Tensor]) -> bool:
    """Whether a ``backward`` may use ``out=`` with ``gradients``: they are not batched, and get no derivative."""
    return not (torch.is_grad_enabled() or in_forward_mode()) and all(map(_is_plain, gradients))


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return dense and not backward_is_transformed(tensor) and tensor.is_contiguous()


# Reuse the memory of long CPU vectors, as torch's caching allocator does on a GPU.
#
# malloc takes each block of over 32 MB from the system and gives it straight back. Writing a new vector then costs a
# page fault for every 4 KB, which is many times the cost of the arithmetic. No upstream request for a cache is known.


Pool = dict[tuple[torch.Size, torch.dtype], list[Tensor]]

_MIN_BYTES = 2**20


class _Active(threading.local):
    pool: Pool | None = None


_active = _Active()


@contextmanager
def pooling(pool: Pool) -> Iterator[None]:
    """Let ``empty`` take from ``pool`` and add to it. Clearing the pool frees the blocks that no tensor uses."""
    outer = _active.pool
    _active.pool = pool
    try:
        yield
    finally:
        _active.pool = outer


def is_pooled(numel: int, dtype: torch.dtype, device: torch.device) -> bool:
    if is_dynamo_compiling():  # first, or the compiler would make one graph for a pool and another for none
        return False
    return _active.pool is not None and device.type == "cpu" and numel * dtype.itemsize >= _MIN_BYTES


def empty(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``torch.empty``, from the active pool if the tensor is large."""
    if _active.pool is None or not is_pooled(shape.numel(), dtype, device):
        return torch.empty(shape, dtype=dtype, device=device)
    blocks = _active.pool.setdefault((shape, dtype), [])
    for block in reversed(blocks):
        if not has_views(block):  # the tensor that was last made from it has gone
            return with_sliced_storage(block)
    blocks.append(torch.empty(shape, dtype=dtype, device=device))
    return with_sliced_storage(blocks[-1])


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)


def fork(vector: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``vector`` twice, for two uses. autograd would add their gradients in memory that is not the pool's."""
    if is_pooled(vector.numel(), vector.dtype, vector.device) and vector.requires_grad and are_long_and_plain(vector):
        return _Fork.apply(vector)
    return vector, vector


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, vector: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return vector.detach(), vector.detach()

    @staticmethod
    def backward(ctx: Context, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        if first is None or second is None:
            return second if first is None else first
        return torch.add(first, second, out=empty_like(first)) if can_use_out([first, second]) else first + second


# Cut a vector into shaped views with one autograd node. ``split`` and ``view`` would make a node for each tensor.
# Upstream: pytorch/pytorch#66923.


def unpack_views(vector: Tensor, templates: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return consecutive views of the 1-D ``vector``, with the shapes of ``templates``. For eager reverse mode only."""
    with without_overrides():  # a function mode has nothing to do here, and would look at every view
        return _Unpack.apply(vector, templates)


def is_unpacking(node: Node) -> bool:
    """Whether ``node`` is that of ``unpack_views``, and so has its ``templates``."""
    return function_of(node) is _Unpack


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, vector: Tensor, templates: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.shape = vector.shape
        ctx.templates = templates
        return tuple(torch._utils._unflatten_dense_tensors(vector, templates))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        example = next((grad for grad in grads if grad is not None), None)
        if example is None:
            return None, None  # zeros would make work for every node upstream
        parts = [
            example.new_zeros(template.shape) if grad is None else grad
            for grad, template in zip(grads, ctx.templates, strict=True)
        ]
        if compiling_or_transformed() or any(map(is_legacy_batched, parts)):
            return torch.cat([part.reshape(-1) for part in parts]), None
        vector_node, _ = ctx.next_functions[0]
        leaf = accumulated_tensor(vector_node)
        if leaf is not None and _can_accumulate_in_place(leaf):
            # Concatenating the parts would hold the gradient a third time. The expanded zero takes no memory, and
            # lets the hooks that follow accumulation run, DDP's among them.
            torch._foreach_add_(torch._utils._unflatten_dense_tensors(leaf.grad, parts), parts)
            return leaf.new_zeros(()).expand_as(leaf), None
        if is_pooled(ctx.shape.numel(), example.dtype, example.device):
            return _Pack.apply(ctx.shape, ctx.templates, *parts), None
        return torch._utils._flatten_dense_tensors(parts), None


class _Pack(torch.autograd.Function):
    """The inverse of ``_Unpack``, which writes into memory from the pool."""

    @staticmethod
    def forward(ctx: Context, shape: torch.Size, templates: Sequence[Tensor], *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.templates = templates
        vector = empty(shape, parts[0].dtype, parts[0].device)
        torch._foreach_copy_(torch._utils._unflatten_dense_tensors(vector, templates), parts)
        return vector

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return None, None, *[None] * len(ctx.templates)
        if backward_is_transformed(grad):  # _unflatten_dense_tensors has no rule for that
            parts = grad.split_with_sizes([template.numel() for template in ctx.templates])
            return None, None, *[part.view(like.shape) for part, like in zip(parts, ctx.templates, strict=True)]
        return None, None, *torch._utils._unflatten_dense_tensors(grad, ctx.templates)


def _can_accumulate_in_place(leaf: Tensor) -> bool:
    """Return whether this backward pass is about to add to ``leaf.grad``, and nothing would notice an early add."""
    grad = leaf.grad
    if grad is None or not leaf.requires_grad or not in_plain_backward() or has_gradient_hooks(leaf):
        return False
    if grad.layout != torch.strided or not grad.is_contiguous():
        return False
    # The leaf and the Python object hold one reference each. A third may be a node that has saved the gradient.
    is_held_elsewhere = grad._use_count() > 2  # type: ignore[attr-defined]
    return not (is_held_elsewhere or grad.requires_grad or has_views(grad))
