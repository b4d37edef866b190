"""Long attention on a device, against the math backend in float64."""

from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention

import flatparam as fp
from flatparam._ops.attention import blocks, triton_checked
from tests.device.chosen import DEVICE, cost, simulator
from tests.helpers import compilers_warnings, gradient, needs_cuda, relative_error, slow_case

KEYS = 272


def three_orders(attend, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = attend(*inputs)
    first = torch.autograd.grad(output.float().sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(each.float().square().sum() for each in first), inputs)
    return output, *first, *second


def ours(*inputs, **options):
    with fp.higher_order():
        return F.scaled_dot_product_attention(*inputs, **options)


def left_padded():
    allowed = torch.ones(2, 1, KEYS, KEYS, dtype=torch.bool).tril()
    allowed[0, ..., :70] = False
    return allowed


def filled(value, dtype):
    return torch.zeros((), dtype=dtype).where(left_padded(), value)


# The options, and then the numbers of queries, keys and key heads, and the width.
USUAL = KEYS, KEYS, 4, 16
CASES = {
    "left padding": (lambda dtype: {"attn_mask": left_padded()}, *USUAL),
    "a float32 mask": (lambda dtype: {"attn_mask": torch.randn(KEYS, KEYS)}, *USUAL),
    "a mask of queries": (lambda dtype: {"attn_mask": left_padded().any(-1, keepdim=True)}, *USUAL),
    "groups": (lambda dtype: {"is_causal": True, "enable_gqa": True}, KEYS, KEYS, 2, 16),
    "a mask of keys": (lambda dtype: {"attn_mask": left_padded()[:, :, -1:]}, *USUAL),
    "-inf": (lambda dtype: {"attn_mask": filled(-torch.inf, dtype)}, *USUAL),
    "BERT's -1e4": (lambda dtype: {"attn_mask": filled(-1e4, dtype)}, *USUAL),
    "the lowest number": (lambda dtype: {"attn_mask": filled(torch.finfo(dtype).min, dtype)[1:]}, *USUAL),
    "odd sizes": (lambda dtype: {"is_causal": True}, 333, 333, 4, 10),
    "more queries": (lambda dtype: {"is_causal": True}, 500, KEYS, 1, 64),
    "one query": (lambda dtype: {}, 1, KEYS, 4, 128),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow_case(torch.float32), slow_case(torch.float16)], ids=str)
@pytest.mark.parametrize("name", [name if i < 4 else slow_case(name) for i, name in enumerate(CASES)])
def test_three_orders(name, dtype):
    make_options, queries, keys, key_heads, width = CASES[name]
    options = make_options(dtype)
    inputs = [torch.randn(2, 4, queries, width).to(dtype), *torch.randn(2, 2, key_heads, keys, width).to(dtype)]
    wide = {k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in options.items()}
    with sdpa_kernel(SDPBackend.MATH):
        expected = three_orders(partial(F.scaled_dot_product_attention, **wide), [tensor.double() for tensor in inputs])
    options = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in options.items()}
    found = three_orders(partial(ours, **options), [tensor.to(DEVICE) for tensor in inputs])
    for result, exact in zip(found, expected, strict=True):
        assert relative_error(result, exact) < (2e-3 if dtype == torch.float32 else 4e-2)


def test_no_mask_reaches_torchs_kernels_and_nobody_waits(monkeypatch):
    inputs, mask = torch.randn(3, 2, 1, KEYS, 16).to(DEVICE).unbind(), filled(-1e9, torch.float32).to(DEVICE)

    def refuse_masks(operator, tensors):
        assert "attention" not in str(operator) or all(tensor.shape[-1] != KEYS for tensor in tensors)

    if simulator is not None:
        monkeypatch.setattr(simulator, "observers", [refuse_masks])
    run = partial(three_orders, partial(ours, attn_mask=mask), inputs)
    run()
    assert cost(run).waits == 0


def unrolled(attend, data, **options):
    """Return the start and the end of a loop that learns to scale the queries, the keys and the values."""
    start = torch.ones(3, data.shape[-1], device=data.device, requires_grad=True)

    def loss(w, x):
        return attend(*(x.mul(row).to(x.dtype) for row in w)).float().sin().mean()

    return start, fp.unroll(loss, start, data, fp.sgd(10.0), **options).vector


def meta_gradient(attend, data, **options):
    start, end = unrolled(attend, data, **options)
    return gradient(end.sum(), start) - 1


causal = partial(F.scaled_dot_product_attention, is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_it_replays_with_no_warning_about_determinism(dtype):
    data = torch.randn(4, 2, 2, 1024, 16).to(DEVICE, dtype)
    found = meta_gradient(causal, data, mode="recompute", snapshots=2)
    assert relative_error(found, meta_gradient(causal, data)) < (1e-2 if dtype == torch.bfloat16 else 1e-3)


@needs_cuda
@compilers_warnings
@pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores")
def test_its_dropout_is_the_same_when_compiled():
    data, results = torch.randn(3, 2, 2, 32, 16).to(DEVICE), []
    for options in {"mode": "recompute", "compile": True}, {}:
        torch.manual_seed(1)
        results.append(meta_gradient(partial(causal, dropout_p=0.2), data, **options))
    assert relative_error(*results) < 1e-3


@needs_cuda
@pytest.mark.filterwarnings("ignore")  # it asks to be compiled
def test_flex_attention_is_exact_or_refused():
    data = torch.randn(2, 1, 2, 128, 64).to(DEVICE)
    expected = meta_gradient(F.scaled_dot_product_attention, data)
    with suppress(RuntimeError):
        assert relative_error(meta_gradient(flex_attention, data), expected) < 1e-2


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_triton_serves_this_card(dtype):
    x = torch.zeros(1, 1, KEYS, 64, device=DEVICE, dtype=dtype)
    assert triton_checked.own_kernels(blocks.AttentionProblem(x, x, x, None, True, 1.0)) is not blocks


@needs_cuda
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 10), (torch.float64, 64), (torch.bfloat16, 10)], ids=str)
def test_it_never_holds_all_scores(dtype, width):
    length = 2**15
    inputs = torch.randn(3, 1, 1, length, width, device=DEVICE, dtype=dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    three_orders(partial(ours, is_causal=True), inputs)
    assert torch.cuda.max_memory_allocated() - before < 0.75 * length**2 * max(4, dtype.itemsize)


@needs_cuda
@pytest.mark.filterwarnings("ignore::UserWarning")  # torch says why it leaves each other backend out
@pytest.mark.parametrize("backend", [None, "CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_a_backend_that_the_user_has_chosen_replays_after_its_block(backend):
    data = torch.randn(3, 2, 2, 512, 64, device=DEVICE, dtype=torch.bfloat16)

    def run(mode):
        with nullcontext() if backend is None else sdpa_kernel(getattr(SDPBackend, backend)):
            start, end = unrolled(causal, data, mode=mode)
        return gradient(end.sum(), start) - 1

    assert relative_error(run("recompute"), run("full")) < 0.1


@needs_cuda
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_causal_bias_under_the_flash_backend():
    inputs = [
        torch.randn(1, 2, n, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True) for n in (128, 512, 512)
    ]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        expected = F.scaled_dot_product_attention(*inputs, causal_lower_right(128, 512))
        assert relative_error(ours(*inputs, causal_lower_right(128, 512)), expected) < 0.02
