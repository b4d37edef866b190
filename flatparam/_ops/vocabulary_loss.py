"""The chunked form of ``F.linear_cross_entropy``, with a second derivative. torch's own silently has none."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.compiler import one_node
from .._torch.types import Gradients, TorchFunction
from .blockwise import blockwise_kernel, can_run_blockwise, run_blockwise

# torch 2.11 has no such function.
LINEAR_CROSS_ENTROPY: TorchFunction = getattr(F, "linear_cross_entropy", None)  # type: ignore[assignment]


_MIN_TOKENS = 128
_CPU_BLOCK_LOGITS = 2**22
_DEVICE_BLOCK_LOGITS = 2**26


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, options: Any = None, **arguments: Any
) -> Tensor:
    """Without ``options``, torch's reference form holds all the logits, and has every derivative."""
    is_usual = input.dim() == linear_weight.dim() == 2 and target.dim() == 1 and not arguments.get("label_smoothing")
    if options is None or not is_usual or target.dtype != torch.long:
        return LINEAR_CROSS_ENTROPY(input, linear_weight, target, **arguments)
    return _in_chunks(input, linear_weight, target, options.batch_chunk_size, **arguments)


@one_node
def _in_chunks(
    input: Tensor, linear_weight: Tensor, target: Tensor, chunk_size: int | None, **arguments: Any
) -> Tensor:
    if not can_run_blockwise(input, linear_weight, target):
        return LINEAR_CROSS_ENTROPY(input, linear_weight, target, **arguments)

    if (bias := arguments.get("linear_bias")) is not None:  # it is the weight of a feature that is always 1
        input = F.pad(input, (0, 1), value=1.0)
        # A bias of -inf bans a token. That feature's tangent is 0, and the product of the two would be NaN.
        linear_weight = torch.cat([linear_weight, bias.clamp(min=torch.finfo(bias.dtype).min / 2)[:, None]], 1)
    ignore_index = arguments.get("ignore_index")
    is_counted = target != (-100 if ignore_index is None else ignore_index)
    target = target.where(is_counted, 0)
    by_default = max(_MIN_TOKENS, (_CPU_BLOCK_LOGITS if input.is_cpu else _DEVICE_BLOCK_LOGITS) // len(linear_weight))
    kernel = _VocabularyLossKernel(chunk_size or by_default)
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


@blockwise_kernel
class _VocabularyLossKernel(NamedTuple):
    """Each token's cross-entropy. The inputs are the hidden states ``h``, the head's weight ``w`` and the targets."""

    tokens_per_block: int

    def reference(self, *inputs: Tensor) -> Tensor:
        h, w, target = inputs
        return F.cross_entropy(h @ w.T, target, reduction="none")

    def empty_output(self, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(len(inputs[0]))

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
