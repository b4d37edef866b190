"""``unroll(compile=True)`` beside eager mode, and beside JAX's ``scan`` with ``checkpoint``, on one core.

Each takes the gradient of a held-out loss for the starting weights, through steps of Adam. The gradients are checked.
It runs in a process of its own, with an empty compiler cache, because JAX takes every core that the process may use.
"""

import os
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp

from .measure import Race, in_new_process

RATE, EPS_ROOT, HEADS = 1e-3, 1e-6, 4


class Torch:
    """The few operations in which the models are written, so that both libraries run the same one."""

    tanh, linear = torch.tanh, F.linear

    def gelu(x):
        return F.gelu(x, approximate="tanh")

    def norm(x):
        return F.layer_norm(x, x.shape[-1:])

    def attention(*qkv):
        return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in qkv), is_causal=True).transpose(1, 2)

    def embed(table, tokens):
        return F.embedding(tokens, table)

    def cross_entropy(logits, labels):
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def jax_operations():
    import jax
    import jax.numpy as jnp

    class Jax:
        tanh, gelu = jnp.tanh, jax.nn.gelu

        def linear(x, weight, bias):
            return x @ weight.T + bias

        def norm(x):
            return jax.nn.standardize(x, epsilon=1e-5)

        def attention(*qkv):
            return jax.nn.dot_product_attention(*qkv, is_causal=True)

        def embed(table, tokens):
            return table[tokens]

        def cross_entropy(logits, labels):
            return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()

    return Jax


def mlp(ops, weights, x):
    for i in range(0, len(weights), 2):
        x = ops.linear(ops.tanh(x) if i else x, *weights[i : i + 2])
    return x


def transformer(ops, weights, tokens):
    x = ops.embed(weights[0], tokens) + weights[1]
    for i in range(2, len(weights) - 2, 8):
        qkv = ops.linear(ops.norm(x), *weights[i : i + 2]).reshape(*tokens.shape, 3, HEADS, -1)
        x = x + ops.linear(ops.attention(*(qkv[:, :, j] for j in range(3))).reshape(x.shape), *weights[i + 2 : i + 4])
        x = x + ops.linear(ops.gelu(ops.linear(ops.norm(x), *weights[i + 4 : i + 6])), *weights[i + 6 : i + 8])
    return ops.linear(ops.norm(x), *weights[-2:])


class Model(nn.Module):
    def __init__(self, function, layers, tables=()):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList([*tables, *(p for sizes in layers for p in nn.Linear(*sizes).parameters())])

    def forward(self, x):
        return self.function(Torch, list(self.weights), x)


def ours(model, inputs, labels):
    net, batches = fp.flatten(model), list(zip(inputs, labels, strict=True))

    def loss(w, batch):
        return Torch.cross_entropy(fp.call(net, w, batch[0]), batch[1])

    def run(**options):
        vector = fp.unroll(loss, net.flat_param, batches[1:], fp.adam(RATE, eps_root=EPS_ROOT), **options).vector
        return torch.autograd.grad(loss(vector, batches[0]), net.flat_param)[0]

    return run


def in_jax(model, inputs, labels):
    import jax
    import jax.numpy as jnp

    ops = jax_operations()
    start, inputs, labels = jax.tree.map(lambda t: jnp.array(t.detach().numpy()), (list(model.weights), inputs, labels))

    def loss(weights, x, y):
        return ops.cross_entropy(model.function(ops, weights, x), y)

    @jax.checkpoint
    def step(carry, batch):
        (weights, means, squares), (count, x, y) = carry, batch
        grads = jax.grad(loss)(weights, x, y)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)

        def move(w, m, v):
            return w - RATE * m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count) + EPS_ROOT) + 1e-8)

        return (jax.tree.map(move, weights, means, squares), means, squares), None

    @jax.jit
    @jax.grad
    def meta_gradient(weights, inputs, labels):
        zeros, counts = jax.tree.map(jnp.zeros_like, weights), jnp.arange(1.0, len(inputs))
        (trained, _, _), _ = jax.lax.scan(step, (weights, zeros, zeros), (counts, inputs[1:], labels[1:]))
        return loss(trained, inputs[0], labels[0])

    return lambda: torch.cat([torch.from_dlpack(grad).flatten() for grad in meta_gradient(start, inputs, labels)])


def compare(case, model, inputs, labels):
    jax_run = in_jax(model, inputs, labels)
    run = ours(model, inputs, labels)
    runs = {
        "compiled recompute": lambda: run(mode="recompute", compile=True),
        "compiled full": lambda: run(compile=True),
        "eager recompute": lambda: run(mode="recompute"),
        "eager full": run,
        "JAX": jax_run,
    }
    expected, first_calls = run(), {}
    for name, each in runs.items():
        start = time.perf_counter()
        assert (each() - expected).norm() < 2e-3 * expected.norm(), name
        first_calls[name] = time.perf_counter() - start
    race = Race(case, runs, rounds=11, calls=1, warmups=0)
    against_jax = race.cost("compiled recompute", "JAX")
    against_jax.detail += f"; first call {first_calls['compiled recompute']:.0f} vs {first_calls['JAX']:.1f} s"
    return against_jax, race.faster("compiled recompute", "eager recompute"), race.faster("compiled full", "eager full")


def measured_rows():
    model = Model(mlp, [(32, 64), (64, 64), (64, 8)])
    yield from compare("Small MLP, 100 steps", model, torch.randn(101, 32, 32), torch.randint(8, (101, 32)))
    model = Model(mlp, [(784, 128), (128, 10)])
    yield from compare("MNIST MLP, 100 steps", model, torch.randn(101, 128, 784), torch.randint(10, (101, 128)))
    block, tables = [(128, 384), (128, 128), (128, 512), (512, 128)], [torch.randn(256, 128), torch.randn(64, 128)]
    model = Model(transformer, [*block, *block, (128, 256)], tables)
    yield from compare("Transformer, 20 steps", model, *torch.randint(256, (2, 21, 8, 64)))


def rows():
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process("benchmarks.compiled", env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}).splitlines()


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for row in measured_rows():
        print(row, flush=True)
