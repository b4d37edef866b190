import threading
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from flatparam._torch.transforms import are_constant
from tests.helpers import assert_same_state, elsewhere, gradient, load, mlp, pair, plain_gradient, probe, randn
from tests.zoo import Checkpointed


def fused():
    x = torch.randn(1, 1, 2, 4, requires_grad=True)
    return "Flash" in F.scaled_dot_product_attention(x, x, x).grad_fn.name()


def test_higher_order_ends_with_its_block_and_stays_in_its_thread():
    seen = []

    def fail_inside():
        with fp.higher_order():
            with fp.higher_order():
                seen.append(fused())
            thread = threading.Thread(target=lambda: seen.append(fused()))
            thread.start()
            thread.join()
            seen.append(fused())
            raise KeyError

    with pytest.raises(KeyError):
        fail_inside()
    assert [*seen, fused()] == [False, True, False, True]


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.tensor([[True, False, True], [False] * 3, [True] * 3])},
        {"attn_mask": torch.randn(3, 3)},
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_unfused_attention_gives_torchs_values(options, autocast):
    query, key = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8)
    with torch.autocast("cpu", enabled=autocast):
        expected = F.scaled_dot_product_attention(query, key, key, enable_gqa=True, **options)
        with fp.higher_order():
            found = F.scaled_dot_product_attention(query, key, key, enable_gqa=True, **options)
    assert_close(found, expected, **({"rtol": 0.02, "atol": 0.02} if autocast else {}))


def test_checkpoints_whose_results_leave_by_any_road():
    @dataclass
    class Output:
        value: torch.Tensor

    class Model(Checkpointed):
        def forward(self, x):
            self.side = checkpoint(self.block, x, use_reentrant=False)
            return Output(super().forward(x))

    net, twin = pair(Model())
    vector, x = elsewhere(net), randn(2, 3)
    loss = probe(fp.call(net, vector, x).value * net.module.side)
    assert_close(gradient(loss, vector), plain_gradient(twin, probe(load(twin, vector)(x).value * twin.side)))


def test_a_checkpoint_around_the_call_and_a_gradient_inside_it():
    class Forces(Checkpointed):
        def forward(self, x):
            return gradient(super().forward(x).sum(), x, create_graph=True)

    net, twin = pair(Forces())
    vector, x = elsewhere(net), randn(2, 3).requires_grad_()
    output = checkpoint(fp.call, net, vector, x, use_reentrant=False)
    assert_close(gradient(probe(output), vector), plain_gradient(twin, probe(load(twin, vector)(x))))


def test_recomputation_leaves_the_model_alone_even_when_it_fails():
    net, twin = pair(Checkpointed(nn.Sequential(nn.BatchNorm1d(3), mlp(3, 3))))
    loss = probe(fp.call(net, elsewhere(net), randn(4, 3)))
    loss.backward(retain_graph=True)
    net.module.block[0].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert_same_state(net, twin)


def test_reentrant_checkpoints_are_refused_only_where_they_matter():
    net, twin = pair(Checkpointed(reentrant=True))
    x = randn(2, 3)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        net(x)
    twin(x).sum().backward()
    assert twin.block[0].weight.grad.any()


def by_hand(function):
    def with_a_tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).primal

    return with_a_tangent


TRANSFORMS = [
    lambda f: func.grad(lambda x: f(x).sum()),
    lambda f: lambda x: func.jvp(f, (x,), (x,))[0],
    lambda f: lambda x: torch.vmap(f)(x[None])[0],
]


@pytest.mark.parametrize("outer", [*TRANSFORMS, by_hand])
@pytest.mark.parametrize("inner", [*TRANSFORMS, lambda f: f])
def test_only_what_no_transform_follows_keeps_the_fused_kernels(outer, inner):
    if outer is by_hand and inner is TRANSFORMS[1]:
        pytest.skip("torch cannot nest these")
    fixed, other, found = randn(2), randn(2), []

    def outside(a):
        def inside(b):
            found.extend(are_constant([fixed, 2 * tensor]) for tensor in (fixed, a, b))
            return a * b

        return inner(inside)(other)

    outer(outside)(randn(2))
    assert found == [True, False, inner not in TRANSFORMS]
