"""Attention and the vocabulary loss in blocks, against torch's plain forms and finite differences."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from flatparam._ops.attention import blocks
from flatparam._ops.attention import function as attention_module
from flatparam._torch.trees import tensors_in
from tests.helpers import assert_derivative, elsewhere, gradient, probe, randn

needs_chunked_loss = pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="torch 2.11 has none")


@pytest.fixture(autouse=True, scope="module")
def _tiny_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_module, "MIN_KEYS", 1)
        patch.setattr(blocks, "_MIN_ROWS", 3)
        patch.setattr(blocks, "_CPU_BLOCK_SCORES", 1)
        yield


def derivatives(function, inputs, order=2):
    """The output and its gradients up to this order. The last pass builds no graph, as in a meta-gradient."""
    wanted = [each for each in inputs if each.requires_grad]
    results = [(function(*inputs),)]
    for step in range(order):
        total = sum(probe(each.sin()) for each in results[-1])
        results.append(torch.autograd.grad(total, wanted, create_graph=step < order - 1, materialize_grads=True))
    return results


def ours(function, *args, **kwargs):
    with fp.higher_order():
        return function(*args, **kwargs)


def math(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def masks(queries, keys):
    allowed = torch.rand(2, 1, queries, keys) > 0.3
    allowed[0, :, 0] = False  # a row of padding
    return {
        "none": {},
        "causal": {"is_causal": True},
        "scale": {"scale": 0.3},
        "bool": {"attn_mask": allowed},
        "padding": {"attn_mask": allowed[:, :, -1:]},
        "bias": {"attn_mask": randn(queries, keys).masked_fill(~allowed[0, 0], -torch.inf)},
        "lowest": {"attn_mask": (~allowed).double() * torch.finfo(torch.float64).min},
        "learned": {"attn_mask": randn(queries, keys).requires_grad_()},
    }


@pytest.mark.parametrize("kind", masks(1, 1))
@given(st.integers(1, 8), st.integers(1, 8), st.sampled_from([1, 2, 4]), st.sets(st.integers(0, 2), min_size=1))
def test_attention_equals_the_math_backend(kind, queries, keys, groups, learned):
    shapes = (2, 4, queries, 3), (2, groups, keys, 3), (2, groups, keys, 3)
    inputs = [randn(*shape).requires_grad_(i in learned) for i, shape in enumerate(shapes)]
    options = masks(queries, keys)[kind] | {"enable_gqa": groups > 1}
    found = derivatives(partial(ours, F.scaled_dot_product_attention, **options), inputs)
    assert_close(found, derivatives(partial(math, **options), inputs))


@pytest.mark.parametrize("shape", [(7, 3), (2, 7, 3), (1, 2, 2, 7, 3)])
def test_other_ranks_one_tensor_as_all_inputs_and_a_causal_bias(shape):
    x = randn(*shape).requires_grad_()
    bias = causal_lower_right(5, 7)
    found = derivatives(lambda x: ours(F.scaled_dot_product_attention, x[..., 2:, :], x, x, bias), [x], 3)
    assert_close(found, derivatives(lambda x: math(x[..., 2:, :], x, x, torch.ones(5, 7).tril(2).bool()), [x], 3))


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="from 2.14, torch refuses both together")
def test_a_mask_together_with_is_causal():
    x, allowed = randn(1, 2, 7, 3).requires_grad_(), torch.arange(7)[None] != 3
    found = derivatives(lambda x: ours(F.scaled_dot_product_attention, x, x, x, allowed, is_causal=True), [x])
    assert_close(found, derivatives(lambda x: math(x, x, x, allowed.expand(7, 7).tril()), [x]))


@needs_chunked_loss
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_manuals_chunked_loss_has_the_meta_gradient_of_the_models_own(kind):
    page = (Path(__file__).parents[2] / "docs" / "long-runs.md").read_text()
    exec(re.search(r"^class ChunkedLoss.*?\n\n\n", page, re.DOTALL | re.MULTILINE)[0], names := {"nn": nn, "F": F})
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, intermediate_size=8, **sizes)
    net = fp.flatten(names["ChunkedLoss"](transformers.AutoModelForCausalLM.from_config(config)).eval())
    start, texts = elsewhere(net), torch.randint(1, 11, (2, 2, 6))
    texts[:, 0, -2:] = 0

    def chunked(w, x):
        return fp.call(net, w, (x, x.where(x != 0, -100), x != 0))

    def own(w, x):
        return fp.call(net, w, x, {"labels": x.where(x != 0, -100), "attention_mask": x != 0}, method="model").loss

    found, expected = (gradient(probe(fp.unroll(f, start, texts, fp.sgd(0.3)).vector), start) for f in (chunked, own))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


@needs_chunked_loss
def test_several_queries_of_a_stored_run_may_use_the_chunked_loss(tmp_path):
    hidden, targets, weights = randn(2, 5, 4), torch.randint(7, (2, 5)), randn(3).requires_grad_()

    def loss(w, i, options=None):
        return F.linear_cross_entropy(hidden[i], w.view(7, 4), targets[i], options=options)

    run = fp.StoredRun(tmp_path, lambda w, weight: weight * loss(w, 0), randn(28), weights, fp.sgd(0.1))
    found, expected = (
        run.grad(lambda w, options=options: torch.stack([loss(w, i, options) for i in range(2)]), [weights])
        for options in (nn.LinearCrossEntropyOptions(), None)
    )
    assert_close(found, expected)


def test_attention_under_autocast():
    inputs = [torch.randn(2, 2, 7, 8, requires_grad=True) for _ in range(3)]
    with torch.autocast("cpu"):
        found = derivatives(partial(ours, F.scaled_dot_product_attention, is_causal=True), inputs)
    for low, full in zip(found[2], derivatives(partial(math, is_causal=True), inputs)[2], strict=True):
        assert (low - full).norm() < 0.05 * full.norm()


def language_model(kind):
    """The flat model, and its hidden states as a function of the vector and padded tokens."""
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4, "use_cache": False}
    if kind == "torch":
        net = fp.flatten(nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True).double())
        table = randn(11, 8)
        return net, lambda w, x: fp.call(net, w, table[x], {"src_key_padding_mask": x == 0})
    sizes |= {"initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    if kind == "llama":
        model = transformers.LlamaModel(transformers.LlamaConfig(num_key_value_heads=2, intermediate_size=8, **sizes))
    else:
        model = transformers.GPT2Model(transformers.GPT2Config(n_positions=9, **sizes))
    net = fp.flatten(model.double().eval())
    return net, lambda w, x: fp.call(net, w, x, {"attention_mask": x != 0}).last_hidden_state


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("kind", ["torch", "gpt2", "llama"])
def test_models_get_the_meta_gradient_of_the_math_backend(kind, padding, monkeypatch):
    net, hidden = language_model(kind)
    start, tokens, calls = elsewhere(net), torch.randint(1, 11, (3, 2, 9)), []
    tokens[:, 0, :padding] = 0
    run_blockwise = attention_module.run_blockwise
    monkeypatch.setattr(attention_module, "run_blockwise", lambda *args: calls.append(1) or run_blockwise(*args))

    def outer(w, mode="recompute"):
        return probe(fp.unroll(lambda w, x: probe(hidden(w, x)), w, tokens, fp.sgd(1e-3), mode=mode).vector)

    found = gradient(outer(start), start)
    assert calls
    if kind != "llama":  # its norm rounds to float32
        assert_derivative(outer, start, found)
    monkeypatch.setattr(attention_module, "MIN_KEYS", 100)
    assert_close(found, gradient(outer(start, "full"), start), rtol=1e-4, atol=1e-5)


def attention_loss(run, w, x):
    return probe(run(x * w[0], x * w[1], x * w[2], is_causal=True))


def head_loss(options, w, x):
    return F.linear_cross_entropy(x.flatten(0, 2) * w[0], w[1:], torch.arange(14) % 2, options=options)


@pytest.mark.parametrize("use", ["checkpoint", "penalty", "queries", "vmap", "vmap of grad", "jvp", "second"])
@pytest.mark.parametrize("layer", ["attention", pytest.param("loss", marks=needs_chunked_loss)])
def test_every_other_use_agrees_with_the_plain_form(layer, use, monkeypatch):
    start, data, directions = randn(3, 4).requires_grad_(), randn(2, 1, 2, 7, 4), randn(2, 3, 4)

    def result(loss):
        def penalised(w, x):
            return gradient(loss(w, x), w, create_graph=True).square().sum()

        def train(w):
            inner = {"checkpoint": partial(checkpoint, loss, use_reentrant=False), "penalty": penalised}.get(use, loss)
            return fp.unroll(inner, w, data, fp.sgd(0.01)).vector

        if use == "queries":
            return gradient(train(start), start, grad_outputs=directions, is_grads_batched=True)
        if use == "vmap":
            return gradient(probe(torch.vmap(train)(start + directions)), start)
        if use == "vmap of grad":
            vector = train(start)
            return torch.vmap(lambda v: gradient(vector, start, grad_outputs=v, retain_graph=True))(directions)
        if use == "jvp":
            return torch.func.jvp(train, (start,), (directions[0],))
        return derivatives(train, [start], 2 if use == "second" else 1)

    if layer == "loss":
        found = result(partial(head_loss, nn.LinearCrossEntropyOptions(batch_chunk_size=4)))
        assert_close(found, result(partial(head_loss, None)))
    else:
        found = result(partial(attention_loss, F.scaled_dot_product_attention))
        monkeypatch.setattr(attention_module, "MIN_KEYS", 100)
        assert_close(found, result(partial(attention_loss, F.scaled_dot_product_attention)))


@needs_chunked_loss
@given(
    st.sampled_from(["mean", "sum", "none"]),
    st.sets(st.sampled_from(["bias", "weight", "ignore"])),
    st.sets(st.integers(0, 1), min_size=1),
    st.integers(1, 9),
)
def test_the_chunked_loss_equals_cross_entropy(reduction, extras, learned, chunk):
    inputs = [randn(*shape).requires_grad_(i in learned) for i, shape in enumerate([(7, 4), (5, 4)])]
    inputs += [randn(5).requires_grad_()] * ("bias" in extras)
    target, arguments = torch.tensor([0, 4, 2, -100, 1, 2, 3]), {"reduction": reduction}
    if "weight" in extras:
        arguments["weight"] = randn(5).exp()
    if "ignore" in extras:
        target[3], arguments["ignore_index"] = 2, 2

    def chunked(h, w, bias=None):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
        return ours(F.linear_cross_entropy, h, w, target, linear_bias=bias, options=options, **arguments)

    expected = derivatives(lambda *each: F.cross_entropy(F.linear(*each), target, **arguments), inputs)
    assert_close(derivatives(chunked, inputs), expected)


@needs_chunked_loss
def test_the_loss_as_a_module_against_finite_differences():
    net = fp.flatten(nn.LinearCrossEntropyLoss(4, 9, options=nn.LinearCrossEntropyOptions()).double())
    batches = [(randn(7, 4), torch.randint(9, (7,)))] * 3
    assert_derivative(lambda w: probe(fp.unroll(partial(fp.call, net), w, batches, fp.sgd(0.5)).vector), elsewhere(net))


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.numel = max([self.numel, *(t.untyped_storage().nbytes() // t.element_size() for t in tensors_in(result))])
        return result


@pytest.mark.parametrize("layer", ["attention", pytest.param("loss", marks=needs_chunked_loss)])
def test_nothing_has_all_the_scores_or_logits(layer):
    x, start = randn(100, 2), randn(100, 2).requires_grad_()

    def loss(w, _):
        if layer == "attention":
            return probe(F.scaled_dot_product_attention(x[None, None], *[w[None, None]] * 2, is_causal=True))
        return F.linear_cross_entropy(x, w, torch.arange(100), options=nn.LinearCrossEntropyOptions(batch_chunk_size=3))

    with Largest() as largest:
        vector = fp.unroll(loss, start, range(2), fp.sgd(0.1)).vector
        gradient(vector, start, grad_outputs=randn(2, 100, 2), is_grads_batched=True)
    assert 300 <= largest.numel < 1000


def hessian_product(function, inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    first = torch.autograd.grad(probe(function(*inputs).sin()), inputs, create_graph=True)
    return torch.autograd.grad(sum(map(probe, first)), inputs)


@pytest.mark.parametrize("kind", ["narrow values", "wide values", "strided keys", "float32 mask", "lower", "upper"])
def test_unusual_attention_is_exact_and_holds_few_scores(kind):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    length = 1100
    q, k, v = randn(3, 1, 1, length, 6)
    v = randn(1, 1, length, {"narrow values": 3, "wide values": 9}.get(kind, 6))
    k = k.mT.contiguous().mT if kind == "strided keys" else k
    biases = {"lower": causal_lower_right(length, length), "upper": causal_upper_left(length, length)}
    mask = torch.randn(1, length) if kind == "float32 mask" else biases.get(kind)
    plain_mask = torch.ones(length, length).tril().bool() if kind in biases else mask
    with sdpa_kernel(SDPBackend.MATH):
        expected = hessian_product(lambda *x: F.scaled_dot_product_attention(*x, plain_mask), (q, k, v))
    with Largest() as largest:
        found = hessian_product(fp.higher_order()(lambda *x: F.scaled_dot_product_attention(*x, mask)), (q, k, v))
    assert_close(found, expected)
    assert largest.numel < length**2 / 4


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="torch 2.13 has it")
def test_the_chunked_loss_with_banned_tokens_and_for_each_example():
    head, bias, targets = randn(5, 3), randn(5).index_fill(0, torch.tensor([4]), -torch.inf), torch.tensor([0, 1, 3])

    def loss(hidden, targets=targets, options=None):
        return F.linear_cross_entropy(hidden, head, targets, linear_bias=bias, options=options)

    chunked, hidden = fp.higher_order()(partial(loss, options=nn.LinearCrossEntropyOptions())), randn(3, 3)
    assert_close(hessian_product(chunked, [hidden]), hessian_product(loss, [hidden]))
    assert chunked(hidden.requires_grad_(), targets + 1).isposinf()
    per_example = [torch.vmap(torch.func.grad(each))(hidden[:, None], targets[:, None]) for each in (chunked, loss)]
    assert_close(*per_example)


def test_the_output_may_be_changed_in_place_and_other_widths_are_refused():
    x, mask = randn(1, 1, 5, 4).requires_grad_(), torch.full((5, 5), -1e9, dtype=torch.float64)
    assert_close(attention_module.attention(x, x, x, mask).mul_(2), 2 * F.scaled_dot_product_attention(x, x, x, mask))
    with pytest.raises(RuntimeError):
        attention_module.attention(x, x[..., :2], x)
