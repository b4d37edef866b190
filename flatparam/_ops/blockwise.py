"""Operations that are twice differentiable without holding their largest intermediate: attention, the vocabulary loss.

A ``BlockwiseKernel`` computes an operation and its first two derivatives, a block of rows at a time. The two Functions
here give those to autograd. Any higher derivative comes from the kernel's ``reference``, which holds everything.

A compiler would unroll the loop over the blocks, and could then hold them all. So it gets each of the three methods as
an operator of our own, into which it does not look.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from .._torch.autograd import autograd_in_operator, without_overrides
from .._torch.compiler import compiling
from .._torch.patches import define_operator
from .._torch.transforms import (
    for_each_batched_gradient,
    in_forward_mode,
    in_vmap_or_forward_mode,
    is_legacy_batched,
    under_transform,
    with_cached_signature,
)
from .._torch.types import Args, Context, Gradients


class BlockwiseKernel(Protocol):
    """A named tuple of numbers, which are the operation's settings.

    ``needs`` says which of the ``inputs`` want a gradient. For the others, a method may return None.
    """

    def __iter__(self) -> Iterator[float]: ...

    def empty_output(self, *inputs: Tensor) -> Tensor: ...

    def reference(self, *inputs: Tensor) -> Tensor:
        """Return the output, in plain operations that have every derivative."""

    def forward(self, *inputs: Tensor) -> Tensor: ...

    def backward(self, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients: ...

    def double_backward(self, needs: Sequence[bool], tangents: Gradients, grad: Tensor, *inputs: Tensor) -> Gradients:
        """Return the gradients of ``grad`` and of the inputs.

        The ``tangents`` are the incoming gradients of ``backward``'s results. They act as tangents of the inputs.
        """


KernelT = TypeVar("KernelT", bound=type[BlockwiseKernel])
_kernels: dict[str, Callable[..., BlockwiseKernel]] = {}  # by the name that an operator gets


def blockwise_kernel(kernel_class: KernelT) -> KernelT:
    _kernels[kernel_class.__name__] = kernel_class
    return kernel_class


def can_run_blockwise(*inputs: Tensor | None) -> bool:
    """Whether this is reverse mode on ordinary tensors, or on those that the compiler has made for such."""
    if in_vmap_or_forward_mode():
        return False
    if compiling():
        return not any(hasattr(tensor, "__tensor_flatten__") for tensor in inputs)
    return all(tensor is None or type(tensor) in (Tensor, Parameter) for tensor in inputs)


def run_blockwise(kernel: BlockwiseKernel, *inputs: Tensor) -> Tensor:
    """Call this from a ``one_node`` function, or the compiler would take the gradient for a constant."""
    return _Forward.apply(kernel, *inputs)


def _compute(kernel: BlockwiseKernel, needs: Sequence[bool], given: Gradients, inputs: Sequence[Tensor]) -> Gradients:
    """Run the kernel's ``forward`` if nothing is ``given``, its ``backward`` for a gradient, or its ``double_backward``
    for a gradient and the tangents. Return the results that ``needs`` asks for, and None for the others.
    """
    with without_overrides(), torch.autocast(inputs[0].device.type, enabled=False):
        if not compiling():
            return for_each_batched_gradient(lambda *each: _run_method(kernel, needs, each, inputs), given)
        define_operator(_SCHEMA, _run_operator, _fake_operator)
        name, settings = type(kernel).__name__, [float(each) for each in kernel]
        results = iter(torch.ops.flatparam.blockwise(name, settings, needs, given, inputs))
    return tuple(next(results) if is_wanted else None for is_wanted in _wanted(needs, given))


def _run_method(
    kernel: BlockwiseKernel, needs: Sequence[bool], given: Gradients, inputs: Sequence[Tensor]
) -> Gradients:
    if not given:
        return (kernel.forward(*inputs),)
    grad, *tangents = given
    assert grad is not None
    if not tangents:
        return kernel.backward(needs, grad, *inputs)
    return kernel.double_backward(needs, tuple(tangents), grad, *inputs)


def _wanted(needs: Sequence[bool], given: Gradients) -> Sequence[bool]:
    """Return, for each result of the method, whether it is needed."""
    return [True] if not given else needs if len(given) == 1 else [True, *needs]


_SCHEMA = "blockwise(str kernel, float[] settings, bool[] needs, Tensor?[] given, Tensor[] inputs) -> Tensor[]"


def _kernel_from(name: str, settings: Sequence[float]) -> BlockwiseKernel:
    kinds = _kernels[name].__annotations__.values()
    return _kernels[name](*[kind(setting) for kind, setting in zip(kinds, settings, strict=True)])


def _run_operator(
    name: str, settings: Sequence[float], needs: Sequence[bool], given: Gradients, inputs: Sequence[Tensor]
) -> list[Tensor]:
    with autograd_in_operator(), torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        results = _run_method(_kernel_from(name, settings), needs, given, inputs)
    return [result.contiguous() for result in compress(results, _wanted(needs, given)) if result is not None]


def _fake_operator(
    name: str, settings: Sequence[float], needs: Sequence[bool], given: Gradients, inputs: Sequence[Tensor]
) -> list[Tensor]:
    output = _kernel_from(name, settings).empty_output(*inputs)
    results = [output] if not given else inputs if len(given) == 1 else [output, *inputs]
    return [like.new_empty(like.shape) for like in compress(results, _wanted(needs, given))]


@with_cached_signature
class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(kernel: BlockwiseKernel, *inputs: Tensor) -> Tensor | None:
        return _compute(kernel, (), (), inputs)[0]

    @staticmethod
    def setup_context(ctx: Context, inputs: Args, output: Tensor) -> None:
        ctx.kernel, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        needs = ctx.needs_input_grad[1:]
        inputs = ctx.saved_tensors
        # A Function loses the history of a batched gradient.
        if in_vmap_or_forward_mode() or (is_legacy_batched(grad) and torch.is_grad_enabled()):
            return None, *_reference_backward(ctx.kernel, needs, grad, *inputs)
        return None, *_Backward.apply(ctx.kernel, needs, grad, *inputs)


@with_cached_signature
class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(kernel: BlockwiseKernel, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients:
        return _compute(kernel, needs, (grad,), inputs)

    @staticmethod
    def setup_context(ctx: Context, inputs: Args, output: Gradients) -> None:
        ctx.kernel, ctx.needs, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Context, *tangents: Tensor | None) -> Gradients:
        grad, *inputs = saved = ctx.saved_tensors
        if all(tangent is None for tangent in tangents):
            return (None,) * (2 + len(saved))
        # An outer autograd may need an input's gradient, although the inner torch.func.grad did not.
        needs = ctx.needs_input_grad[3:]
        if torch.is_grad_enabled() or under_transform() or in_forward_mode():
            first_derivative = partial(_reference_backward, ctx.kernel, ctx.needs)
            return None, None, *_vjp(first_derivative, (True, *needs), tangents, saved)
        return None, None, *_compute(ctx.kernel, needs, (grad, *tangents), inputs)


def _reference_backward(kernel: BlockwiseKernel, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients:
    return _vjp(lambda *each: (kernel.reference(*each),), needs, (grad,), inputs)


def _vjp(
    function: Callable[..., Gradients], needs: Sequence[bool], grads: Gradients, inputs: Sequence[Tensor]
) -> Gradients:
    """Return the VJP of ``function`` for the ``inputs`` that need one. An output whose grad is None does not count."""

    def of_needed(*needed: Tensor) -> list[Tensor | None]:
        given = iter(needed)
        outputs = function(*[next(given) if need else tensor for tensor, need in zip(inputs, needs, strict=True)])
        return [output for output, grad in zip(outputs, grads, strict=True) if grad is not None]

    with without_overrides(), torch.autocast(inputs[0].device.type, enabled=False):
        vjp = torch.func.vjp(of_needed, *[tensor for tensor, need in zip(inputs, needs, strict=True) if need])[1]
        found = iter(vjp([grad for grad in grads if grad is not None]))
    return tuple(next(found) if need else None for need in needs)
