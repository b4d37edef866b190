"""The backward pass of a ``StoredRun``, for one query or for several, from the outer loss or through one stretch."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..._call.call import higher_order
from ..._errors import describe
from ..._torch.types import Context, Gradients
from ..carry import copy_carry
from ..step import LoopState
from .files import Backward
from .stretches import with_new_leaves


def check_inputs(inputs: object) -> list[Tensor]:
    tensors = [inputs] if isinstance(inputs, Tensor) else inputs
    if not isinstance(tensors, Iterable) or not (tensors := list(tensors)):
        raise TypeError(f"inputs must be a list of tensors, and not empty, got {describe(inputs)}.")
    for index, tensor in enumerate(tensors):
        if not (isinstance(tensor, Tensor) and tensor.requires_grad):
            raise ValueError(
                f"inputs[{index}] must be a tensor that requires grad, got {describe(tensor)}. Call requires_grad_() "
                "on it before you make the batches and the StoredRun."
            )
    return tensors


def start_backward(
    outer: Callable[..., Tensor], end: LoopState, inputs: Sequence[Tensor]
) -> tuple[Backward, torch.Size]:
    """Return the gradients of ``outer`` at the ``end`` of the run, and the shape of its result."""
    end, leaves = with_new_leaves(end)
    with higher_order():  # torch's own chunked loss allows only one backward pass, and each query takes one
        try:
            queries = outer(end.vector) if end.carry is None else outer(end.vector, copy_carry(end.carry))
        except TypeError as error:
            if end.carry is not None:
                error.add_note("This run has a carry, so grad calls outer(vector, carry).")
            raise
    if not isinstance(queries, Tensor) or queries.dim() > 1 or not queries.numel():
        raise ValueError(f"outer must return a scalar or a 1-D tensor of queries, got {describe(queries)}.")
    grad = partial(torch.autograd.grad, inputs=[*leaves, *inputs], retain_graph=True, allow_unused=True)
    rows = queries.reshape(-1)
    # Iterating would unbind the rows, whose backward makes a zero for every other query, each time.
    found = _stack([grad(rows[index]) for index in range(len(rows))]) if queries.requires_grad else []
    cotangents = found[: len(leaves)]
    if all(cotangent is None for cotangent in cotangents):
        raise ValueError(
            "outer's result does not depend on the vector that it is given. Compute it with fp.call(net, vector, ...), "
            "and not under no_grad."
        )
    return Backward(cotangents=cotangents, gradients=found[len(leaves) :], graphs=[]), queries.shape


def continue_backward(
    backward: Backward, ends: Sequence[Tensor], starts: Sequence[Tensor], inputs: Sequence[Tensor], *, batched: bool
) -> Backward:
    """Take ``backward`` from the tensors ``ends`` to the ``starts`` that they were computed from. It is used up."""
    found = _vjp(ends, [*starts, *inputs], backward["cotangents"], batched=batched)
    pairs = zip(backward["gradients"], found[len(starts) :], strict=True)
    gradients = [new if old is None else old if new is None else old + new for old, new in pairs]
    return Backward(cotangents=found[: len(starts)], gradients=gradients, graphs=backward["graphs"])


def _vjp(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: list[Tensor | None], *, batched: bool
) -> list[Tensor | None]:
    """``autograd.grad`` for each query. If ``batched``, they share one pass, and so the steps that run again."""
    used = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if dy is not None and y.requires_grad]
    cotangents.clear()
    if not used:
        return [None] * len(inputs)
    outputs = [output for output, _ in used]
    # The graph is kept, because all stretches share the part that leads from the inputs to the batches.
    grad = partial(torch.autograd.grad, inputs=inputs, retain_graph=True, allow_unused=True)
    if batched and len(used[0][1]) > 1:
        return list(grad(outputs, grad_outputs=[cotangent for _, cotangent in used], is_grads_batched=True))
    by_query = [[cotangent[query] for _, cotangent in used] for query in range(len(used[0][1]))]
    del used
    return _stack([grad(_SendCotangents.apply(query, *outputs)) for query in by_query])


class _SendCotangents(torch.autograd.Function):
    """A scalar whose backward gives the ``cotangents`` away. autograd would hold ``grad_outputs`` until it ends."""

    @staticmethod
    def forward(ctx: Context, cotangents: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.cotangents = cotangents
        return outputs[0].real.new_zeros(())

    @staticmethod
    def backward(ctx: Context, _: Tensor) -> Gradients:
        cotangents = tuple(ctx.cotangents)
        ctx.cotangents.clear()
        return None, *cotangents


def _stack(by_query: Sequence[Gradients]) -> list[Tensor | None]:
    """Return each tensor's gradients with a first dimension for the queries. A single query's are not copied."""
    stacked: list[Tensor | None] = []
    for gradients in zip(*by_query, strict=True):
        some = next((gradient for gradient in gradients if gradient is not None), None)
        if some is None or len(gradients) == 1:
            stacked.append(None if some is None else some[None])
        else:
            stacked.append(torch.stack([torch.zeros_like(some) if each is None else each for each in gradients]))
    return stacked
