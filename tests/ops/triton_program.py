"""Runs the Triton kernels without a GPU. Triton reads its mode when it is imported, so this is a process of its own.

``interpret`` compares them with the math backend in Triton's interpreter, and ``compile`` builds them for real cards.
"""

import itertools
import sys
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flatparam._ops.attention import blocks, triton_checked
from flatparam._ops.attention import triton_kernels as kernels
from flatparam._ops.attention.blocks import AttentionProblem

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # the most that one block of threads may have


def by_autograd(problem, grad, tangents):
    inputs = [tensor.double().requires_grad_() for tensor in (grad, *problem[:3])]
    mask = problem.mask if problem.mask is None or problem.mask.dtype == torch.bool else problem.mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        output = torch.nn.functional.scaled_dot_product_attention(
            *inputs[1:], mask, is_causal=problem.is_causal, scale=problem.scale
        )
    first = torch.autograd.grad(output, inputs[1:], inputs[0], create_graph=True)
    return [output, *first, *torch.autograd.grad(first, inputs, [tangent.double() for tangent in tangents])]


def masks(queries, keys, dtype):
    allowed = torch.rand(2, 1, queries, keys) < 0.6
    allowed[0, :, :3] = False
    allowed[1, ..., : keys - 2] = False  # whole blocks have no key
    yield "left padding", allowed
    yield "keys alone", allowed[:, :, -1:]
    yield "queries alone", allowed.any(-1, keepdim=True)
    yield "-inf", torch.randn(2, 2, queries, keys).masked_fill(~allowed, -torch.inf)
    yield "transposed", torch.randn(1, 1, keys, queries).to(dtype).mT
    if dtype == torch.float32:  # the scores of such a row vanish in the sum, also in float64
        yield "the lowest number", torch.zeros(2, 1, queries, keys).masked_fill(~allowed, torch.finfo(dtype).min)


def interpret(everything):
    kernels._shared_memory = lambda device: SHARED_MEMORY[86]
    shapes = [(torch.float32, 70, 37, 10), (torch.float16, 33, 81, 24)]
    if everything:
        shapes += [(torch.float32, 1, 65, 64), (torch.float32, 49, 49, 100), (torch.float16, 128, 128, 128)]
    for dtype, queries, keys, width in shapes:
        tensors = [torch.randn(2, n, 2, width).to(dtype).transpose(1, 2) for n in (queries, keys, keys, queries)]
        query, key, value, grad = tensors
        tangents = [torch.randn_like(tensor) for tensor in (query, key, value)]
        for name, mask in [("none", None), ("causal", None), *masks(queries, keys, dtype)]:
            problem = AttentionProblem(query, key, value, mask, name == "causal", 0.3)
            found = [kernels.forward(problem), *kernels.backward(problem, grad)]
            found += kernels.double_backward(problem, grad, tangents)
            tolerance = 2e-5 if dtype == torch.float32 else 5e-3
            for i, (ours, exact) in enumerate(zip(found, by_autograd(problem, grad, tangents), strict=True)):
                assert (ours - exact).norm() <= tolerance * (exact.norm() + 1), (dtype, queries, name, i)
    first_use(AttentionProblem(query, key, value, torch.ones(1, 1, 1, keys, dtype=torch.bool), False, 0.3))


def first_use(problem):
    triton_checked._has_triton = lambda device: True
    state = torch.get_rng_state()
    assert triton_checked.own_kernels(problem) is kernels
    assert torch.equal(torch.get_rng_state(), state)
    assert triton_checked.own_kernels(problem._replace(query=problem.query.double())) is blocks
    for fault, message in [(lambda problem: problem.query, "wrong results"), (lambda problem: 1 / 0, "cannot run")]:
        kernels.forward = fault
        kernels.backward, kernels.double_backward = blocks.backward, blocks.double_backward
        triton_checked._works.cache_clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert triton_checked.own_kernels(problem) is triton_checked.own_kernels(problem) is blocks
        assert [message in str(each.message) for each in caught] == [True]


class Compiling:
    """Takes a kernel's place. A launch compiles that for one card, specialised as a real launch would be."""

    def __init__(self, kernel, capability):
        self.kernel, self.capability = kernel, capability

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, make_backend
        from triton.runtime.jit import create_function_from_signature

        target = GPUTarget("cuda", self.capability, 32)
        backend = make_backend(target)
        bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        parsed, *source = self.kernel._pack_args(backend, options, *bind(*arguments, **options))
        built = triton.compile(ASTSource(self.kernel, *source), target, vars(parsed))
        assert built.asm["cubin"]
        print(self.kernel.__name__, self.capability, arguments[0][0].dtype, arguments[9:], built.metadata.shared)
        assert built.metadata.shared <= SHARED_MEMORY[self.capability]


def compile_for_cards(everything):
    originals = {name: getattr(kernels, name) for name in ("_rows_kernel", "_query_kernel", "_key_kernel")}
    variants = [(80, torch.float16, 64, "ieee", torch.bool), (86, torch.float32, 64, "ieee", torch.float32)]
    variants += [(90, torch.bfloat16, 64, "ieee", None)]
    if everything:
        kinds = [(torch.bfloat16, "ieee"), (torch.float32, "ieee"), (torch.float32, "tf32")]
        combinations = itertools.product(SHARED_MEMORY, kinds, [32, 64, 128, 256])
        variants += [(card, dtype, width, precision, torch.float32) for card, (dtype, precision), width in combinations]
    for capability, dtype, width, precision, mask_dtype in variants:
        for name, kernel in originals.items():
            setattr(kernels, name, Compiling(kernel, capability))
        torch.backends.cuda.matmul.fp32_precision = precision
        x = torch.zeros(2, 2, 256, width, dtype=dtype)
        mask = None if mask_dtype is None else torch.zeros(2, 1, 256, 256, dtype=mask_dtype)
        problem = AttentionProblem(x, x, x, mask, mask is None, 0.3)
        kernels._shared_memory = lambda device, capability=capability: SHARED_MEMORY[capability]
        if kernels.tiling_for(x) is None:
            assert (width, dtype) == (256, torch.float32)
            continue
        kernels.double_backward(problem, x, [x] * 3)  # it needs the most memory
        if capability == 80 and width == 64:
            kernels.forward(problem)
            kernels.backward(problem, x)


if __name__ == "__main__":
    torch.manual_seed(0)
    {"interpret": interpret, "compile": compile_for_cards}[sys.argv[1]](everything="--slow" in sys.argv)
