"""Chosen entries of a matrix product, at the cost of those entries alone. It gives a scattered slice its gradient."""

import warnings
from functools import cache

import torch
from torch import Tensor

from .._torch import patches

_ROWS_IN_CACHE = 256


@cache
def define_sampled_product() -> None:
    """Define ``torch.ops.flatparam.sampled_product``. The compiler can trace an operator, but not sparse tensors."""
    schema = "sampled_product(Tensor left, Tensor right, Tensor starts, Tensor columns) -> Tensor"
    patches.define_operator(schema, _sampled_product, _empty_result)
    with warnings.catch_warnings(action="ignore"):  # torch remarks once on sparse tensors, which the user never sees
        one = torch.ones(1, 1, device="cpu")
        starts = torch.arange(2, device="cpu")
        _sampled_product(one, one, starts, starts[:1])


def _empty_result(left: Tensor, right: Tensor, starts: Tensor, columns: Tensor) -> Tensor:
    return left.new_empty(columns.shape)


def _sampled_product(left: Tensor, right: Tensor, starts: Tensor, columns: Tensor) -> Tensor:
    """Return the entries of ``left.T @ right`` that the CSR indices ``starts`` and ``columns`` name."""
    dtype = torch.promote_types(left.dtype, torch.float32)  # sampled_addmm has no half-precision kernel
    zeros = left.new_zeros(columns.shape, dtype=dtype)
    total = torch.sparse_csr_tensor(starts, columns, zeros, (left.shape[1], right.shape[1]), check_invariants=False)
    # The kernel wants both factors transposed in memory. On a CPU, doing that here in chunks that fit the cache is
    # three times as fast as leaving it to the kernel.
    chunk_size = _ROWS_IN_CACHE if left.is_cpu else max(len(left), 1)
    for a, b in zip(left.split(chunk_size), right.split(chunk_size), strict=True):
        total = torch.sparse.sampled_addmm(total, a.to(dtype).T.contiguous(), b.to(dtype).T.contiguous().T)
    return total.values().to(left.dtype)
