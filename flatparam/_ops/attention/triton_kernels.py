"""Attention and its two derivatives in Triton. The package's docstring has the formulas, and their names.

There are three kernels. ``_rows_kernel`` goes over the keys once, for the output and the sums of each row. With those,
``_query_kernel`` and ``_key_kernel`` each compute the scores again. Each result has one writer, so no kernel adds
atomically, and a second run gives the same bits.

A row keeps its largest score and its sum apart. Their usual combination, the logarithm of the sum of exponentials,
loses the sum in a row that is masked whole with a finite number such as -1e9.
"""

# Triton reads an argument's annotation, and most of these arguments are blocks or pointers, which have no Python type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._torch.cuda_graphs import note_in_trace
from .blocks import AttentionProblem

# The rows of the table that ``_rows_kernel`` writes for each head, with an entry for each query.
_LARGEST = tl.constexpr(0)
_ONE_OVER_SUM = tl.constexpr(1)
_A = tl.constexpr(2)
_B = tl.constexpr(3)
_D = tl.constexpr(4)
_TABLE_ROWS = tl.constexpr(5)


@triton.jit
def _load(matrices, head, positions, count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Return rows of this ``head``'s matrix, which has ``count`` of them. They are padded to ``COLUMNS`` with 0."""
    columns = tl.arange(0, COLUMNS)[None, :]
    pointers = matrices + head * count * WIDTH + (positions[:, None] * WIDTH + columns)
    return tl.load(pointers, (positions[:, None] < count) & (columns < WIDTH), 0.0)


@triton.jit
def _store(matrices, head, positions, count, block, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    pointers = matrices + head * count * WIDTH + (positions[:, None] * WIDTH + columns)
    tl.store(pointers, block.to(matrices.dtype.element_ty), (positions[:, None] < count) & (columns < WIDTH))


@triton.jit
def _entries(table, head, row: tl.constexpr, queries, query_count):
    return table + (head * _TABLE_ROWS + row) * query_count + queries


@triton.jit
def _read(table, head, row: tl.constexpr, queries, query_count):
    return tl.load(_entries(table, head, row, queries, query_count), queries < query_count, 0.0)


@triton.jit
def _masked(scores, mask, strides, head, heads, queries, keys, query_count, key_count, CAUSAL: tl.constexpr):
    """``queries`` and ``keys`` are the positions of the ``scores``: one is a column, and the other a row."""
    is_allowed = (queries < query_count) & (keys < key_count)
    if mask is not None:
        matrix = mask + head // heads * strides[0] + head % heads * strides[1]
        entries = tl.load(matrix + queries.to(tl.int64) * strides[2] + keys.to(tl.int64) * strides[3], is_allowed, 0)
        if entries.dtype == tl.uint8:
            is_allowed &= entries != 0
        else:
            scores += entries.to(tl.float32)
    if CAUSAL:
        is_allowed &= keys <= queries
    return tl.where(is_allowed, scores, float("-inf"))


@triton.jit
def _product(left, right, PRECISION: tl.constexpr, total=None):
    """Return ``total + left @ right``, in single precision. ``left`` is rounded to the dtype of ``right`` first."""
    return tl.dot(left.to(right.dtype), right, total, input_precision=PRECISION)


@triton.jit
def _rows_kernel(
    inputs, output, table, mask, strides, scale, heads, query_count, key_count,
    ORDER: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """At order 0 the ``output`` is ``o``, and at order 2 it is ``o'``. Both derivatives also get the ``table``."""
    block_count = tl.cdiv(query_count, OUTER)
    head = (tl.program_id(0) // block_count).to(tl.int64)
    first = (block_count - 1 - tl.program_id(0) % block_count) * OUTER  # the longest causal rows start first
    queries = first + tl.arange(0, OUTER)
    q = _load(inputs[0], head, queries, query_count, WIDTH, COLUMNS)
    if ORDER == 2:
        q_tan = _load(inputs[4], head, queries, query_count, WIDTH, COLUMNS)

    # All these sums are still to be divided by ``total``.
    largest = tl.full([OUTER], float("-inf"), tl.float32)
    total, a = tl.zeros([OUTER], tl.float32), tl.zeros([OUTER], tl.float32)
    o, o_tan = tl.zeros([OUTER, COLUMNS], tl.float32), tl.zeros([OUTER, COLUMNS], tl.float32)
    for start in range(0, tl.minimum(first + OUTER, key_count) if CAUSAL else key_count, INNER):
        keys = start + tl.arange(0, INNER)
        k = _load(inputs[1], head, keys, key_count, WIDTH, COLUMNS)
        v = _load(inputs[2], head, keys, key_count, WIDTH, COLUMNS)
        s = _product(q, k.T, PRECISION) * scale
        s = _masked(s, mask, strides, head, heads, queries[:, None], keys[None, :], query_count, key_count, CAUSAL)
        new_largest = tl.maximum(largest, tl.max(s, 1))
        shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
        p, shrink = tl.exp(s - shift[:, None]), tl.exp(largest - shift)
        largest, total = new_largest, total * shrink + tl.sum(p, 1)
        o = _product(p, v, PRECISION, o * shrink[:, None])
        if ORDER == 2:
            k_tan = _load(inputs[5], head, keys, key_count, WIDTH, COLUMNS)
            v_tan = _load(inputs[6], head, keys, key_count, WIDTH, COLUMNS)
            weighted = p * _product(q_tan, k.T, PRECISION, _product(q, k_tan.T, PRECISION)) * scale
            a = a * shrink + tl.sum(weighted, 1)
            o_tan = _product(weighted, v, PRECISION, _product(p, v_tan, PRECISION, o_tan * shrink[:, None]))

    one_over_sum = 1 / tl.where(total == 0, 1.0, total)  # in a row that is masked whole, every p is 0
    o *= one_over_sum[:, None]
    if ORDER == 0:
        _store(output, head, queries, query_count, o, WIDTH, COLUMNS)
    else:
        g = _load(inputs[3], head, queries, query_count, WIDTH, COLUMNS).to(tl.float32)
        exists = queries < query_count
        tl.store(_entries(table, head, _LARGEST, queries, query_count), tl.where(total == 0, 0.0, largest), exists)
        tl.store(_entries(table, head, _ONE_OVER_SUM, queries, query_count), one_over_sum, exists)
        tl.store(_entries(table, head, _D, queries, query_count), tl.sum(g * o, 1), exists)
        if ORDER == 2:
            a *= one_over_sum
            o_tan = o_tan * one_over_sum[:, None] - a[:, None] * o
            _store(output, head, queries, query_count, o_tan, WIDTH, COLUMNS)
            tl.store(_entries(table, head, _A, queries, query_count), a, exists)
            tl.store(_entries(table, head, _B, queries, query_count), tl.sum(g * o_tan, 1), exists)


@triton.jit
def _query_kernel(
    inputs, output, table, mask, strides, scale, heads, query_count, key_count,
    ORDER: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    block_count = tl.cdiv(query_count, OUTER)
    head = (tl.program_id(0) // block_count).to(tl.int64)
    first = (block_count - 1 - tl.program_id(0) % block_count) * OUTER
    queries = first + tl.arange(0, OUTER)
    q = _load(inputs[0], head, queries, query_count, WIDTH, COLUMNS)
    g = _load(inputs[3], head, queries, query_count, WIDTH, COLUMNS)
    largest = _read(table, head, _LARGEST, queries, query_count)[:, None]
    one_over_sum = _read(table, head, _ONE_OVER_SUM, queries, query_count)[:, None]
    d = _read(table, head, _D, queries, query_count)[:, None]
    if ORDER == 2:
        q_tan = _load(inputs[4], head, queries, query_count, WIDTH, COLUMNS)
        a = _read(table, head, _A, queries, query_count)[:, None]
        b = _read(table, head, _B, queries, query_count)[:, None]

    for_q = tl.zeros([OUTER, COLUMNS], tl.float32)
    for start in range(0, tl.minimum(first + OUTER, key_count) if CAUSAL else key_count, INNER):
        keys = start + tl.arange(0, INNER)
        k = _load(inputs[1], head, keys, key_count, WIDTH, COLUMNS)
        v = _load(inputs[2], head, keys, key_count, WIDTH, COLUMNS)
        s = _product(q, k.T, PRECISION) * scale
        s = _masked(s, mask, strides, head, heads, queries[:, None], keys[None, :], query_count, key_count, CAUSAL)
        p = tl.exp(s - largest) * one_over_sum
        ds = p * (_product(g, v.T, PRECISION) - d)
        if ORDER == 1:
            for_q = _product(ds, k, PRECISION, for_q)
        else:
            k_tan = _load(inputs[5], head, keys, key_count, WIDTH, COLUMNS)
            v_tan = _load(inputs[6], head, keys, key_count, WIDTH, COLUMNS)
            centred = _product(q_tan, k.T, PRECISION, _product(q, k_tan.T, PRECISION)) * scale - a
            gs = ds * centred + p * (_product(g, v_tan.T, PRECISION) - b)
            for_q = _product(gs, k, PRECISION, _product(ds, k_tan, PRECISION, for_q))
    _store(output, head, queries, query_count, for_q * scale, WIDTH, COLUMNS)


@triton.jit
def _key_kernel(
    inputs, outputs, table, mask, strides, scale, heads, query_count, key_count,
    ORDER: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """Its blocks of scores are transposed: they have a row for each key."""
    block_count = tl.cdiv(key_count, OUTER)
    head = (tl.program_id(0) // block_count).to(tl.int64)
    first = tl.program_id(0) % block_count * OUTER
    keys = first + tl.arange(0, OUTER)
    k = _load(inputs[1], head, keys, key_count, WIDTH, COLUMNS)
    v = _load(inputs[2], head, keys, key_count, WIDTH, COLUMNS)
    if ORDER == 2:
        k_tan = _load(inputs[5], head, keys, key_count, WIDTH, COLUMNS)
        v_tan = _load(inputs[6], head, keys, key_count, WIDTH, COLUMNS)

    for_k, for_v = tl.zeros([OUTER, COLUMNS], tl.float32), tl.zeros([OUTER, COLUMNS], tl.float32)
    for start in range(first if CAUSAL else 0, query_count, INNER):
        queries = start + tl.arange(0, INNER)
        q = _load(inputs[0], head, queries, query_count, WIDTH, COLUMNS)
        g = _load(inputs[3], head, queries, query_count, WIDTH, COLUMNS)
        s = _product(k, q.T, PRECISION) * scale
        s = _masked(s, mask, strides, head, heads, queries[None, :], keys[:, None], query_count, key_count, CAUSAL)
        p = tl.exp(s - _read(table, head, _LARGEST, queries, query_count)[None, :])
        p *= _read(table, head, _ONE_OVER_SUM, queries, query_count)[None, :]
        ds = p * (_product(v, g.T, PRECISION) - _read(table, head, _D, queries, query_count)[None, :])
        if ORDER == 1:
            for_k = _product(ds, q, PRECISION, for_k)
            for_v = _product(p, g, PRECISION, for_v)
        else:
            q_tan = _load(inputs[4], head, queries, query_count, WIDTH, COLUMNS)
            a = _read(table, head, _A, queries, query_count)[None, :]
            b = _read(table, head, _B, queries, query_count)[None, :]
            centred = _product(k, q_tan.T, PRECISION, _product(k_tan, q.T, PRECISION)) * scale - a
            gs = ds * centred + p * (_product(v_tan, g.T, PRECISION) - b)
            for_k = _product(gs, q, PRECISION, _product(ds, q_tan, PRECISION, for_k))
            for_v = _product(p * centred, g, PRECISION, for_v)
    _store(outputs[0], head, keys, key_count, for_k * scale, WIDTH, COLUMNS)
    _store(outputs[1], head, keys, key_count, for_v, WIDTH, COLUMNS)


class Tiling(NamedTuple):
    """A program keeps ``outer`` queries or keys, and loops over the other kind, ``inner`` at a time."""

    outer: int
    inner: int
    stages: int  # of the loop's pipeline. Each holds the inner blocks once more


# By the bytes in a row of a block. Each fits the 99 kB of shared memory that sm_86 has. None has been tuned on a card.
_TILINGS = {128: Tiling(64, 64, 2), 256: Tiling(64, 32, 1), 512: Tiling(32, 16, 1), 1024: Tiling(16, 16, 1)}


def precision_for(dtype: torch.dtype) -> str:
    """Return tf32x3, which is as accurate as float32, unless the user allows TF32. Half precision ignores it."""
    is_exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if is_exact else "tf32"


def tiling_for(query: Tensor) -> Tiling | None:
    """Return None if the kernels cannot take such a ``query``."""
    if query.dtype not in (torch.float32, torch.bfloat16, torch.float16) or query.shape[-1] > 256:
        return None
    row_bytes = _columns(query) * query.element_size()
    if precision_for(query.dtype) == "tf32x3":  # each factor is held as two
        row_bytes *= 2
    if _shared_memory(query.device) >= 2 * 99 * 1024:
        row_bytes //= 2
    elif _columns(query) * query.element_size() > 512:  # even the smallest blocks do not fit
        return None
    return _TILINGS.get(max(128, row_bytes))


def _columns(query: Tensor) -> int:
    return max(16, triton.next_power_of_2(query.shape[-1]))


@cache
def _shared_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def forward(problem: AttentionProblem) -> Tensor:
    output = problem.query.new_empty(problem.query.shape)
    _launch(_rows_kernel, 0, problem, _contiguous(*problem[:3]), output, None)
    return output


def backward(problem: AttentionProblem, grad: Tensor) -> Sequence[Tensor]:
    return _derivative(1, problem, _contiguous(*problem[:3], grad), None)


def double_backward(problem: AttentionProblem, grad: Tensor, tangents: Sequence[Tensor]) -> Sequence[Tensor]:
    for_grad = grad.new_empty(grad.shape)
    return for_grad, *_derivative(2, problem, _contiguous(*problem[:3], grad, *tangents), for_grad)


def _contiguous(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in tensors)


def _derivative(
    order: int, problem: AttentionProblem, inputs: Sequence[Tensor], for_grad: Tensor | None
) -> Sequence[Tensor]:
    batch, heads, query_count, _ = problem.query.shape
    table = problem.query.new_empty(batch * heads, _TABLE_ROWS.value, query_count, dtype=torch.float32)
    for_query, for_key, for_value = (tensor.new_empty(tensor.shape) for tensor in problem[:3])
    _launch(_rows_kernel, order, problem, inputs, for_grad, table)
    _launch(_query_kernel, order, problem, inputs, for_query, table)
    _launch(_key_kernel, order, problem, inputs, (for_key, for_value), table)
    return for_query, for_key, for_value


def _launch(
    kernel: Any, order: int, problem: AttentionProblem, inputs: Sequence[Tensor], outputs: object, table: Tensor | None
) -> None:
    """The ``inputs`` are as many as this ``order`` needs of ``q``, ``k``, ``v``, ``g``, ``q'``, ``k'`` and ``v'``."""
    query, key, _, mask, is_causal, scale = problem
    batch, heads, query_count, width = query.shape
    key_count = key.shape[2]
    strides = None
    if mask is not None:
        mask = (mask.view(torch.uint8) if mask.dtype == torch.bool else mask).expand(
            batch, heads, query_count, key_count
        )
        strides = mask.stride()
    tiling = tiling_for(query)
    assert tiling is not None
    programs = batch * heads * triton.cdiv(key_count if kernel is _key_kernel else query_count, tiling.outer)
    note_in_trace(order, is_causal, scale)
    with torch.cuda.device_of(query):  # Triton launches on the current device
        kernel[(programs,)](
            inputs, outputs, table, mask, strides, scale, heads, query_count, key_count,
            order, is_causal, precision_for(query.dtype), width, _columns(query), tiling.outer, tiling.inner,
            num_warps=4, num_stages=tiling.stages, enable_fp_fusion=True,
        )  # fmt: skip
