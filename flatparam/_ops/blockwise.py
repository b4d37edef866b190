"""Attention and the vocabulary loss, twice differentiable, without holding their largest intermediate.

A ``BlockwiseKernel`` computes an operation and its first two derivatives, a block of rows at a time. The two Functions
here give those to autograd. Any higher derivative comes from the kernel's ``reference``, which holds everything.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from .._torch.autograd import without_overrides, without_saved_tensor_hooks
from .._torch.compiler import compiling
from .._torch.modes import autocast_dtype
from .._torch.settings import deterministic_attention
from .._torch.transforms import for_each_batched_gradient, in_forward_mode, is_legacy_batched, under_transform
from .._torch.types import Context, Gradients, TorchFunction


class BlockwiseKernel(Protocol):
    """``needs`` says which of the ``inputs`` want a gradient. For the others, a method may return None."""

    def reference(self, *inputs: Tensor) -> Tensor:
        """Return the output, in plain operations that have every derivative."""

    def forward(self, *inputs: Tensor) -> Tensor: ...

    def backward(self, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients: ...

    def double_backward(self, needs: Sequence[bool], tangents: Gradients, grad: Tensor, *inputs: Tensor) -> Gradients:
        """Return the gradients of ``grad`` and of the inputs.

        The ``tangents`` are the incoming gradients of ``backward``'s results. They act as tangents of the inputs.
        """


def run_blockwise(kernel: BlockwiseKernel, *inputs: Tensor) -> Tensor:
    """This is for plain autograd, and not for ``torch.func`` or the compiler."""
    return _Forward.apply(kernel, *inputs)


def _run_kernel(function: Callable[..., Gradients], gradients: Gradients, like: Tensor) -> Gradients:
    """Return ``function(*gradients)``, run without autocast, and once for each row if they are batched."""
    with without_overrides(), torch.autocast(like.device.type, enabled=False):
        return for_each_batched_gradient(function, gradients)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, kernel: BlockwiseKernel, *inputs: Tensor) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(*inputs)
        with without_overrides(), torch.autocast(inputs[0].device.type, enabled=False):
            return kernel.forward(*inputs)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        needs = ctx.needs_input_grad[1:]
        inputs = ctx.saved_tensors
        # A Function loses the history of a batched gradient.
        if under_transform() or in_forward_mode() or (is_legacy_batched(grad) and torch.is_grad_enabled()):
            return None, *_reference_backward(ctx.kernel, needs, grad, *inputs)
        return None, *_Backward.apply(ctx.kernel, needs, grad, *inputs)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, kernel: BlockwiseKernel, needs: Sequence[bool], grad: Tensor, *inputs: Tensor
    ) -> Gradients:
        ctx.kernel = kernel
        ctx.needs = needs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, *inputs)
        return _run_kernel(lambda grad: kernel.backward(needs, grad, *inputs), (grad,), grad)

    @staticmethod
    def backward(ctx: Context, *tangents: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors
        if all(tangent is None for tangent in tangents):
            return (None,) * (2 + len(saved))
        if torch.is_grad_enabled() or under_transform() or in_forward_mode():
            first_derivative = partial(_reference_backward, ctx.kernel, ctx.needs)
            return None, None, *_vjp(first_derivative, (True, *ctx.needs), tangents, saved)
        gradients = _run_kernel(lambda *each: ctx.kernel.double_backward(ctx.needs, each, *saved), tangents, saved[0])
        return None, None, *gradients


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


MIN_KEYS = 256  # with fewer, the math backend is as fast, and its scores are no larger than the other activations
# ``scaled_dot_product_attention`` with a second derivative, which its fused kernels lack.
#
# Short sequences run on the math backend, which keeps every score. Long ones run on whichever fused kernel the device
# has, and their second derivative computes the scores again, a block of queries at a time.


_MIN_ROWS = 64
_CPU_BLOCK_SCORES = 2**18  # so that the cache holds them
_DEVICE_BLOCK_SCORES = 2**26  # so that there are few launches
_LARGEST_MASK_VALUE = 2e4  # it lets BERT's -1e4 through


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
    if compiling() or under_transform() or in_forward_mode() or key.shape[-2] < MIN_KEYS:
        return False
    if not all(type(t) in (Tensor, Parameter) and t.dim() <= 4 for t in (query, key, value, mask) if t is not None):
        return False
    return mask is None or not (mask.requires_grad or _has_row_of_huge_values(mask))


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

    def forward(self, *inputs: Tensor) -> Tensor:
        query, key, value, *masks = inputs
        mask = masks[0] if masks else None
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


# torch 2.11 has no such function.
LINEAR_CROSS_ENTROPY: TorchFunction = getattr(F, "linear_cross_entropy", None)  # type: ignore[assignment]
# The chunked form of ``F.linear_cross_entropy``, with a second derivative. torch's own silently has none.


_MIN_TOKENS = 128
_CPU_BLOCK_LOGITS = 2**22
_DEVICE_BLOCK_LOGITS = 2**26


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, options: Any = None, **arguments: Any
) -> Tensor:
    """Without ``options``, torch's reference form holds all the logits, and has every derivative."""
    is_usual = input.dim() == linear_weight.dim() == 2 and target.dim() == 1 and not arguments.get("label_smoothing")
    is_transformed = compiling() or under_transform() or in_forward_mode()
    if options is None or not is_usual or target.dtype != torch.long or is_transformed:
        return LINEAR_CROSS_ENTROPY(input, linear_weight, target, **arguments)

    if (bias := arguments.get("linear_bias")) is not None:  # it is the weight of a feature that is always 1
        input = F.pad(input, (0, 1), value=1.0)
        # A bias of -inf bans a token. That feature's tangent is 0, and the product of the two would be NaN.
        linear_weight = torch.cat([linear_weight, bias.clamp(min=torch.finfo(bias.dtype).min / 2)[:, None]], 1)
    ignore_index = arguments.get("ignore_index")
    is_counted = target != (-100 if ignore_index is None else ignore_index)
    target = target.where(is_counted, 0)
    by_default = max(_MIN_TOKENS, (_CPU_BLOCK_LOGITS if input.is_cpu else _DEVICE_BLOCK_LOGITS) // len(linear_weight))
    kernel = _VocabularyLossKernel(options.batch_chunk_size or by_default)
    dtype = torch.promote_types(input.dtype, torch.float32)  # whatever precision the options ask for
    losses = run_blockwise(kernel, input.to(dtype), linear_weight.to(dtype), target)
    if bias is not None:
        losses = losses + torch.where(is_counted & bias[target].isneginf(), torch.inf, 0)

    class_weights = arguments.get("weight")
    weights = is_counted if class_weights is None else class_weights[target] * is_counted
    losses = losses * weights
    reduction = arguments.get("reduction", "mean")
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


class _VocabularyLossKernel(NamedTuple):
    """Each token's cross-entropy. The inputs are the hidden states ``h``, the head's weight ``w`` and the targets."""

    tokens_per_block: int

    def reference(self, *inputs: Tensor) -> Tensor:
        h, w, target = inputs
        return F.cross_entropy(h @ w.T, target, reduction="none")

    def _blocks(self, h: Tensor, w: Tensor, target: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each block's rows, its targets as a column, and its logits. The next block overwrites those."""
        logits = h.new_empty(min(self.tokens_per_block, len(h)), len(w))
        for start in range(0, len(h), self.tokens_per_block):
            rows = slice(start, start + self.tokens_per_block)
            yield rows, target[rows, None], torch.mm(h[rows], w.T, out=logits[: len(h) - start])

    def forward(self, *inputs: Tensor) -> Tensor:
        blocks = self._blocks(*inputs)
        return torch.cat([-torch.log_softmax(z, 1, out=z).gather(1, target)[:, 0] for _, target, z in blocks])

    def backward(self, needs: Sequence[bool], grad: Tensor, *inputs: Tensor) -> Gradients:
        h, w, _ = inputs
        g_h = torch.empty_like(h) if needs[0] else None
        g_w = torch.zeros_like(w) if needs[1] else None
        for rows, target, logits in self._blocks(*inputs):
            error = _minus_one_hot_(torch.softmax(logits, 1, out=logits), target)
            if g_h is not None:
                g_h[rows] = (error @ w).mul_(grad[rows, None])
            if g_w is not None:
                g_w.addmm_(error.T, h[rows] * grad[rows, None])
        return g_h, g_w, None

    def double_backward(self, needs: Sequence[bool], tangents: Gradients, grad: Tensor, *inputs: Tensor) -> Gradients:
        """With ``error = softmax(z) - one_hot``, differentiate ``grad * <error, z'>``, where ``z' = h' wᵀ + h w'ᵀ``.

        That sum is the tangents' product with ``backward``'s results. ``g_x`` is its gradient for ``x``.
        """
        h, w, _ = inputs
        h_tan = torch.zeros_like(h) if tangents[0] is None else tangents[0]
        w_tan = tangents[1]
        g_grad = torch.empty_like(grad)
        g_h = torch.empty_like(h)
        g_w = torch.zeros_like(w) if needs[1] else None
        for (rows, target, z), (_, _, z_tan) in zip(
            self._blocks(*inputs), self._blocks(h_tan, *inputs[1:]), strict=True
        ):
            if w_tan is not None:
                z_tan.addmm_(h[rows], w_tan.T)
            p = torch.softmax(z, 1, out=z)
            at_target = z_tan.gather(1, target)
            mean = z_tan.mul_(p).sum(1, keepdim=True)
            g_grad[rows] = (mean - at_target)[:, 0]
            p_tan = z_tan.addcmul_(p, mean, value=-1)
            error = _minus_one_hot_(p, target)
            unscaled = p_tan @ w if w_tan is None else (p_tan @ w).addmm_(error, w_tan)
            g_h[rows] = unscaled.mul_(grad[rows, None])
            if g_w is not None:
                g_w.addmm_(p_tan.T, h[rows] * grad[rows, None]).addmm_(error.T, h_tan[rows] * grad[rows, None])
        return g_grad, g_h, g_w, None


def _minus_one_hot_(p: Tensor, target: Tensor) -> Tensor:
    return p.scatter_(1, target, p.gather(1, target) - 1)
