"""Choose the kernels for a problem. Each Triton variant must first agree with ``blocks.py`` on its device."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from ..._errors import warn
from ..._torch.cuda_graphs import untraced
from . import blocks
from .blocks import AttentionProblem

_FIRST_CAPABILITY = 8, 0  # earlier cards have neither TF32 nor bfloat16
_QUERIES, _KEYS = 80, 144  # several blocks and a part of one
_TOLERANCES = {"tf32x3": 1e-4, "tf32": 0.03}  # relative to a result's norm. Half precision counts as TF32


def own_kernels(problem: AttentionProblem) -> ModuleType:
    """Return ``triton_kernels`` if it can compute ``problem``, and else ``blocks``, which has the same functions."""
    query, mask = problem.query, problem.mask
    if not _has_triton(query.device):
        return blocks
    from . import triton_kernels

    width, precision = query.shape[-1], triton_kernels.precision_for(query.dtype)
    if triton_kernels.tiling_for(query) is None:
        return blocks
    # Triton makes other kernels for lengths that are multiples of 16.
    lengths = _QUERIES + bool(query.shape[2] % 16), _KEYS + bool(problem.key.shape[2] % 16)
    variant = (
        query.device,
        query.dtype,
        *lengths,
        width,
        None if mask is None else mask.dtype,
        problem.is_causal,
        precision,
    )
    return triton_kernels if _works(triton_kernels, *variant) else blocks


@cache
def _has_triton(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return (
        is_nvidia and find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= _FIRST_CAPABILITY
    )


@cache
def _works(
    kernels: ModuleType,
    device: torch.device,
    dtype: torch.dtype,
    queries: int,
    keys: int,
    width: int,
    mask_dtype: torch.dtype | None,
    is_causal: bool,
    precision: str,
) -> bool:
    with untraced(), torch.no_grad():
        generator = torch.Generator("cpu").manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

        lengths = queries, keys, keys, queries, queries, keys, keys
        tensors = [draw(2, 2, length, width).to(device, dtype) for length in lengths]
        mask = None
        if mask_dtype is not None:
            mask = draw(2, 1, queries, keys)
            mask[:, :, 0] = -torch.inf
            mask = (mask > 0 if mask_dtype == torch.bool else mask).to(device, mask_dtype)
        expected = _all_orders(blocks, [tensor.double() for tensor in tensors], mask, is_causal)
        try:
            found = _all_orders(kernels, tensors, mask, is_causal)
        except torch.OutOfMemoryError:  # that says nothing about the kernels
            raise
        except Exception as error:  # Triton has no base class for all of a compiler's, a launcher's and a driver's
            problem = f"cannot run here ({type(error).__name__}: {error})"
        else:
            if all((x - y).norm() <= _TOLERANCES[precision] * y.norm() for x, y in zip(found, expected, strict=True)):
                return True
            problem = "give wrong results here"
    warn(f"flatparam's Triton kernels for {dtype} attention {problem}. Slower, exact operations take their place.")
    return False


def _all_orders(kernels: ModuleType, tensors: Sequence[Tensor], mask: Tensor | None, is_causal: bool) -> list[Tensor]:
    query, key, value, grad, *tangents = tensors
    problem = AttentionProblem(query, key, value, mask, is_causal, query.shape[-1] ** -0.5)
    return [
        kernels.forward(problem),
        *kernels.backward(problem, grad),
        *kernels.double_backward(problem, grad, tangents),
    ]
