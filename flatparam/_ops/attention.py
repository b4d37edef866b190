"""``scaled_dot_product_attention`` with a second derivative, which its fused kernels lack.

Short sequences run on the math backend, which keeps every score. Long ones run on whichever fused kernel the device
has, and their second derivative computes the scores again, a block of queries at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.autograd import without_saved_tensor_hooks
from .._torch.compiler import one_node
from .._torch.modes import autocast_dtype
from .._torch.settings import deterministic_attention
from .._torch.transforms import with_unwrapped
from .._torch.types import Gradients
from .blockwise import blockwise_kernel, can_run_blockwise, run_blockwise

MIN_KEYS = 256  # with fewer, the math backend is as fast, and its scores are no larger than the other activations
_MIN_ROWS = 64
_CPU_BLOCK_SCORES = 2**18  # so that the cache holds them
_DEVICE_BLOCK_SCORES = 2**26  # so that there are few launches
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
        attn_mask = _additive(attn_mask, query.dtype).where(is_earlier, -torch.inf)
        is_causal = False
    if not dropout_p and _can_run_blockwise(query, key, value, attn_mask):
        if enable_gqa:  # not every fused kernel takes groups
            key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
        return _blockwise_attention(query, key, value, attn_mask, is_causal, scale)
    mask = None if attn_mask is None else _additive(attn_mask, query.dtype)
    with torch.autocast(query.device.type, enabled=False):
        return torch._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, -torch.inf).to(dtype) if mask.dtype == torch.bool else mask


def _can_run_blockwise(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if key.shape[-2] < MIN_KEYS or not can_run_blockwise(query, key, value, mask):
        return False
    if mask is not None and (mask.dim() > 4 or any(each.requires_grad for each in with_unwrapped(mask))):
        return False
    return max(query.dim(), key.dim(), value.dim()) <= 4


def _has_row_of_huge_values(mask: Tensor) -> bool:
    """The fused kernels' gradient is wrong for a row that is masked whole with a finite number, such as -1e9."""
    if mask.dtype == torch.bool:
        return False
    largest = mask.amax(-1).abs()
    return bool(((largest > _LARGEST_MASK_VALUE) & largest.isfinite()).any())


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

    def reference(self, *inputs: Tensor) -> Tensor:
        query, key, value, *masks = inputs
        mask = _additive(masks[0], query.dtype) if masks else None
        return torch._scaled_dot_product_attention_math(
            query, key, value, mask, is_causal=self.is_causal, scale=self.scale
        )[0]

    def empty_output(self, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(inputs[0].shape)

    def forward(self, *inputs: Tensor) -> Tensor:
        query, key, value, *masks = inputs
        mask = masks[0] if masks else None
        if mask is not None and _has_row_of_huge_values(mask):
            return self.reference(*inputs)
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=self.is_causal, scale=self.scale)

    def backward(self, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients:
        """Run the forward kernel again. Each device's backward kernel is private, and needs that run's logsumexp."""
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        with torch.enable_grad(), without_saved_tensor_hooks(), deterministic_attention():
            grads = torch.autograd.grad(self.forward(*leaves, *inputs[3:]), leaves, grad)
        return tuple(each if need else None for each, need in zip((*grads, None), needs, strict=False))

    def double_backward(self, needs: Sequence[bool], tangents: Gradients, grad: Tensor, *inputs: Tensor) -> Gradients:
        """With ``p = softmax(q kᵀ)``, differentiate ``<grad, p' v + p v'>``, where a prime marks a tangent.

        That sum is the tangents' product with ``backward``'s results. ``g_x`` is its gradient for ``x``.
        """
        dtype = torch.promote_types(grad.dtype, torch.float32)
        batch_and_heads = grad.shape[:2]
        mask = inputs[3].expand(-1, -1, grad.shape[2], inputs[1].shape[2]) if len(inputs) > 3 else None
        given = [torch.zeros_like(x) if t is None else t for x, t in zip(inputs[:3], tangents, strict=False)]
        g, q, k, v, q_tan, k_tan, v_tan = (t.to(dtype).flatten(0, 1).contiguous() for t in (grad, *inputs[:3], *given))
        q, q_tan = q * self.scale, q_tan * self.scale
        g_grad, g_q, g_k, g_v = torch.empty_like(g), torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)

        block = max(_MIN_ROWS, (_CPU_BLOCK_SCORES if q.is_cpu else _DEVICE_BLOCK_SCORES) // (len(k) * k.shape[1]))
        for start in range(0, q.shape[1], block):
            rows = slice(None), slice(start, start + block)
            keys = slice(None), slice(start + block if self.is_causal else None)  # later ones have no probability
            scores = (q[rows] @ k[keys].mT).unflatten(0, batch_and_heads)
            p = self._probabilities(scores, mask, start).flatten(0, 1)
            p_tan = _through_softmax_((q_tan[rows] @ k[keys].mT).baddbmm_(q[rows], k_tan[keys].mT).mul_(p), p)
            g_grad[rows] = (p_tan @ v[keys]).baddbmm_(p, v_tan[keys])
            g_v[keys] += p_tan.mT @ g[rows]

            centred = g[rows] @ v[keys].mT  # the first gradient of p, less its mean under p
            centred -= (g[rows] * (p @ v[keys])).sum(-1, keepdim=True)
            g_scores = _through_softmax_(p_tan.mul_(centred).addcmul_(p, g[rows] @ v_tan[keys].mT), p)
            g_scores_tan = centred.mul_(p)
            g_q[rows] = (g_scores @ k[keys]).baddbmm_(g_scores_tan, k_tan[keys]).mul_(self.scale)
            g_k[keys] += (g_scores.mT @ q[rows]).baddbmm_(g_scores_tan.mT, q_tan[rows])

        results = [each.unflatten(0, batch_and_heads).to(grad.dtype) for each in (g_grad, g_q, g_k, g_v)]
        return *results, *[None] * (len(inputs) - 3)

    def _probabilities(self, scores: Tensor, mask: Tensor | None, first_row: int) -> Tensor:
        row_count = scores.shape[2]
        if mask is not None:  # for a row that is masked whole, this softmax gives zeros, as attention does
            return torch._safe_softmax(
                scores.add_(_additive(mask[:, :, first_row : first_row + row_count], scores.dtype)), -1
            )
        if self.is_causal:
            on_diagonal = scores[..., first_row:]
            on_diagonal += scores.new_full(on_diagonal.shape[2:], -torch.inf).triu_(1)
        return scores.softmax(-1)


def _through_softmax_(product: Tensor, p: Tensor) -> Tensor:
    """Turn ``product``, which is ``p * x``, into the softmax's Jacobian times ``x``, in place."""
    return product.addcmul_(p, product.sum(-1, keepdim=True), value=-1)
