"""Attention and its two derivatives in plain operations, a block of queries at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MIN_ROWS = 64
_CPU_BLOCK_SCORES = 2**18  # so that the cache holds them
_DEVICE_BLOCK_SCORES = 2**26  # so that there are few launches

_Index = tuple[slice, slice]


class AttentionProblem(NamedTuple):
    """The tensors have the dimensions batch, head, position and width. The mask's may each be 1."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, -torch.inf).to(dtype) if mask.dtype == torch.bool else mask


def forward(problem: AttentionProblem) -> Tensor:
    q, k, v = _as_matrices(*problem[:3])
    output = problem.query.new_empty(problem.query.shape)  # no view, so that the model may change it in place
    for rows, keys, p in _probabilities(problem, q * problem.scale, k):
        output.flatten(0, 1)[rows] = p @ v[keys]
    return output


def backward(problem: AttentionProblem, grad: Tensor) -> Sequence[Tensor]:
    """Return the gradients of the query, the key and the value."""
    g, q, k, v = _as_matrices(grad, *problem[:3])
    q = q * problem.scale
    g_q, g_k, g_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, keys, p in _probabilities(problem, q, k):
        g_v[keys] += p.mT @ g[rows]
        g_scores = _through_softmax_((g[rows] @ v[keys].mT).mul_(p), p)
        g_q[rows] = (g_scores @ k[keys]).mul_(problem.scale)
        g_k[keys] += g_scores.mT @ q[rows]
    return _as_results(problem, g_q, g_k, g_v)


def double_backward(problem: AttentionProblem, grad: Tensor, tangents: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the gradients of ``grad``, the query, the key and the value. ``g_x`` is the one for ``x``."""
    g, q, k, v, q_tan, k_tan, v_tan = _as_matrices(grad, *problem[:3], *tangents)
    q, q_tan = q * problem.scale, q_tan * problem.scale
    g_grad, g_q, g_k, g_v = torch.empty_like(g), torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, keys, p in _probabilities(problem, q, k):
        p_tan = _through_softmax_((q_tan[rows] @ k[keys].mT).baddbmm_(q[rows], k_tan[keys].mT).mul_(p), p)
        g_grad[rows] = (p_tan @ v[keys]).baddbmm_(p, v_tan[keys])
        g_v[keys] += p_tan.mT @ g[rows]

        centred = g[rows] @ v[keys].mT  # the first gradient of p, less its mean under p
        centred -= (g[rows] * (p @ v[keys])).sum(-1, keepdim=True)
        g_scores = _through_softmax_(p_tan.mul_(centred).addcmul_(p, g[rows] @ v_tan[keys].mT), p)
        g_scores_tan = centred.mul_(p)
        g_q[rows] = (g_scores @ k[keys]).baddbmm_(g_scores_tan, k_tan[keys]).mul_(problem.scale)
        g_k[keys] += (g_scores.mT @ q[rows]).baddbmm_(g_scores_tan.mT, q_tan[rows])
    return _as_results(problem, g_grad, g_q, g_k, g_v)


def _as_matrices(*tensors: Tensor) -> list[Tensor]:
    """Return a matrix for each head of each example, in single precision at least."""
    return [each.to(torch.promote_types(each.dtype, torch.float32)).flatten(0, 1).contiguous() for each in tensors]


def _as_results(problem: AttentionProblem, *matrices: Tensor) -> list[Tensor]:
    return [each.unflatten(0, problem.query.shape[:2]).to(problem.query.dtype) for each in matrices]


def _probabilities(problem: AttentionProblem, scaled_q: Tensor, k: Tensor) -> Iterator[tuple[_Index, _Index, Tensor]]:
    """For each block, yield the index of its queries, that of the keys which they can see, and the softmax."""
    query_count, key_count = scaled_q.shape[1], k.shape[1]
    mask = None if problem.mask is None else problem.mask.expand(-1, -1, query_count, key_count)
    size = max(_MIN_ROWS, (_CPU_BLOCK_SCORES if k.is_cpu else _DEVICE_BLOCK_SCORES) // (len(k) * key_count))
    for start in range(0, query_count, size):
        rows = slice(None), slice(start, start + size)
        keys = slice(None), slice(start + size if problem.is_causal else None)
        scores = (scaled_q[rows] @ k[keys].mT).unflatten(0, problem.query.shape[:2])
        if mask is not None:  # for a row that is masked whole, this softmax gives zeros, as attention does
            scores.add_(additive(mask[:, :, start : start + size], scores.dtype))
            yield rows, keys, torch._safe_softmax(scores, -1).flatten(0, 1)
            continue
        if problem.is_causal:
            on_diagonal = scores[..., start:]
            on_diagonal += scores.new_full(on_diagonal.shape[2:], -torch.inf).triu_(1)
        yield rows, keys, scores.softmax(-1).flatten(0, 1)


def _through_softmax_(product: Tensor, p: Tensor) -> Tensor:
    """Turn ``product``, which is ``p * x``, into the softmax's Jacobian times ``x``, in place."""
    return product.addcmul_(p, product.sum(-1, keepdim=True), value=-1)
