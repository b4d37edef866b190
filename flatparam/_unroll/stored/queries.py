"""Carry the gradients of several queries from the end of a stretch to its start."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from ..._call.scope import higher_order
from ..._messages import describe
from .folder import Backward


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
    outer: Callable[[Tensor], Tensor], vector: Tensor, inputs: Sequence[Tensor]
) -> tuple[Backward, torch.Size]:
    """Return the gradients of ``outer`` at the end of the run, and the shape of its result."""
    vector = vector.detach().requires_grad_()
    with higher_order():  # torch's own chunked loss allows only one backward pass, and each query takes one
        queries = outer(vector)
    if not isinstance(queries, Tensor) or queries.dim() > 1 or not queries.numel():
        raise ValueError(f"outer must return a scalar or a 1-D tensor of queries, got {describe(queries)}.")
    rows = queries.reshape(-1)
    one_hot = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    cotangent, *gradients = _vjp([rows], [vector, *inputs], [one_hot], batched=False)
    if cotangent is None:
        raise ValueError(
            "outer's result does not depend on the vector that it is given. Compute it with fp.call(net, vector, ...), "
            "and not under no_grad."
        )
    return Backward(cotangents=[cotangent], gradients=gradients), queries.shape


def continue_backward(
    backward: Backward, ends: Sequence[Tensor], starts: Sequence[Tensor], inputs: Sequence[Tensor], *, batched: bool
) -> Backward:
    """Take ``backward`` from the tensors ``ends`` to the ``starts`` that they were computed from."""
    found = _vjp(ends, [*starts, *inputs], backward["cotangents"], batched=batched)
    pairs = zip(backward["gradients"], found[len(starts) :], strict=True)
    gradients = [new if old is None else old if new is None else old + new for old, new in pairs]
    return Backward(cotangents=found[: len(starts)], gradients=gradients)


def _vjp(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], *, batched: bool
) -> list[Tensor | None]:
    """``autograd.grad`` for each query. If ``batched``, they share one pass, and so the steps that run again."""
    pairs = [(y, dy) for y, dy in zip_longest(outputs, cotangents) if dy is not None and y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    used_outputs, used_cotangents = zip(*pairs, strict=True)
    # The graph is kept, because all stretches share the part that leads from the inputs to the batches.
    grad = partial(torch.autograd.grad, used_outputs, inputs, retain_graph=True, allow_unused=True)
    if batched and len(used_cotangents[0]) > 1:
        return list(grad(used_cotangents, is_grads_batched=True))
    by_query = [grad(query) for query in zip(*used_cotangents, strict=True)]
    return [None if each[0] is None else _stack(each) for each in zip(*by_query, strict=True)]


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))  # one may be as long as the vector
