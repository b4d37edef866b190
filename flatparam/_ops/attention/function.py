"""The replacement of ``scaled_dot_product_attention``, and its choice of a kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch.autograd import without_saved_tensor_hooks
from ..._torch.compiler import one_node
from ..._torch.modes import autocast_dtype
from ..._torch.settings import deterministic_attention
from ..._torch.transforms import with_unwrapped
from ..._torch.types import Gradients
from ..blockwise import blockwise_kernel, can_run_blockwise, run_blockwise
from .blocks import AttentionProblem, additive
from .triton_checked import own_kernels

MIN_KEYS = 256  # with fewer, the math backend is as fast, and its scores are no larger than the other activations
_LARGEST_MASK_VALUE = 2e4  # it lets BERT's -1e4 through


@one_node
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    query, key, value = (tensor.to(autocast_dtype(tensor)) for tensor in (query, key, value))
    if attn_mask is not None and attn_mask.is_floating_point():
        # torch allows a float32 mask with float64 queries, but its fused CPU kernel reads that as float64.
        attn_mask = attn_mask.to(torch.promote_types(autocast_dtype(attn_mask), query.dtype))
    if attn_mask is not None and is_causal:  # only some kernels take both
        is_earlier = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
        attn_mask = additive(attn_mask, query.dtype).where(is_earlier, -torch.inf)
        is_causal = False
    if not dropout_p and _can_run_blockwise(query, key, value, attn_mask):
        if enable_gqa:  # not every fused kernel takes groups
            key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
        return _blockwise_attention(query, key, value, attn_mask, is_causal, scale)
    mask = None if attn_mask is None else additive(attn_mask, query.dtype)
    with torch.autocast(query.device.type, enabled=False):
        return torch._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]


def _can_run_blockwise(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if key.shape[-2] < MIN_KEYS or not can_run_blockwise(query, key, value, mask):
        return False
    if mask is not None and (mask.dim() > 4 or any(each.requires_grad for each in with_unwrapped(mask))):
        return False
    is_valid = query.shape[-1] == key.shape[-1] and all(tensor.numel() for tensor in (query, key, value))
    return is_valid and max(query.dim(), key.dim(), value.dim()) <= 4


def _blockwise_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Bring the inputs into the form that the fused kernels need. For any other, torch would hold every score."""
    leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    batch_and_heads = (1, 1, *leading)[-2:]
    width = max(query.shape[-1], value.shape[-1])
    inputs = [_dense_rows(t, width).expand(*batch_and_heads, -1, -1) for t in (query, key, value)]
    if mask is not None:
        inputs.append(mask[(None,) * (4 - mask.dim())])
    output = run_blockwise(_AttentionKernel(is_causal, query.shape[-1] ** -0.5 if scale is None else scale), *inputs)
    output = output.view(*leading, *output.shape[-2:])
    return output if value.shape[-1] == width else output[..., : value.shape[-1]]


def _dense_rows(tensor: Tensor, width: int) -> Tensor:
    """Return ``tensor`` with adjacent entries in each row, and with zeros up to ``width``, which change no score."""
    if tensor.shape[-1] < width:
        tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@blockwise_kernel
class _AttentionKernel(NamedTuple):
    """The inputs are the query, the key, the value, and the mask if there is one."""

    is_causal: bool
    scale: float

    def _problem(self, inputs: Sequence[Tensor]) -> AttentionProblem:
        query, key, value, *masks = inputs
        return AttentionProblem(query, key, value, masks[0] if masks else None, self.is_causal, self.scale)

    def reference(self, *inputs: Tensor) -> Tensor:
        query, key, value, mask, is_causal, scale = self._problem(inputs)
        mask = None if mask is None else additive(mask, query.dtype)
        return torch._scaled_dot_product_attention_math(query, key, value, mask, is_causal=is_causal, scale=scale)[0]

    def empty_output(self, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(inputs[0].shape)

    def forward(self, *inputs: Tensor) -> Tensor:
        problem = self._problem(inputs)
        if _suits_torch(problem):
            return _with_torch(problem)
        return own_kernels(problem).forward(problem)

    def backward(self, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients:
        """Run the forward kernel again. Each of torch's backward kernels is private, and needs that run's logsumexp."""
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        problem = self._problem([*leaves, *inputs[3:]])
        with deterministic_attention():
            if _suits_torch(problem):
                with torch.enable_grad(), without_saved_tensor_hooks():
                    grads: Sequence[Tensor] = torch.autograd.grad(_with_torch(problem), leaves, grad)
            else:
                grads = own_kernels(problem).backward(problem, grad)
        return tuple(each if need else None for each, need in zip((*grads, None), needs, strict=False))

    def double_backward(self, needs: Sequence[bool], tangents: Gradients, grad: Tensor, *inputs: Tensor) -> Gradients:
        problem = self._problem(inputs)
        given = [torch.zeros_like(x) if t is None else t for x, t in zip(inputs[:3], tangents, strict=False)]
        return *own_kernels(problem).double_backward(problem, grad, given), *[None] * (len(inputs) - 3)


def _with_torch(problem: AttentionProblem) -> Tensor:
    query, key, value, mask, is_causal, scale = problem
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


def _suits_torch(problem: AttentionProblem) -> bool:
    """Whether torch has a kernel for ``problem`` that holds no scores, and is right."""
    query, key, value, mask, is_causal, _ = problem
    if query.is_cpu:
        return mask is None or not _has_row_of_huge_values(mask)
    # With a mask, CUDA's kernels can give NaN, or fail on a misaligned address and leave the device unusable. And
    # looking at the mask's values would make the host wait.
    if mask is not None or not query.is_cuda:
        return mask is None
    # cuDNN's kernel does not count, because it has no deterministic form. torch may still choose it where it can.
    parameters = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, is_causal, False)
    return torch.backends.cuda.can_use_flash_attention(parameters) or torch.backends.cuda.can_use_efficient_attention(
        parameters
    )


def _has_row_of_huge_values(mask: Tensor) -> bool:
    """The fused kernels' gradient is wrong for a row that is masked whole with a finite number, such as -1e9."""
    if mask.dtype == torch.bool:
        return False
    largest = mask.amax(-1).abs()
    return bool(((largest > _LARGEST_MASK_VALUE) & largest.isfinite()).any())
