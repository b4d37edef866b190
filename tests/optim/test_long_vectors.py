"""Adam in chunks and the pool of vectors, which only long vectors get. Here the lengths are lowered."""

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from flatparam._torch import long_vectors
from tests.helpers import Tied, assert_derivative, elsewhere, gradient, probe, randn


@pytest.fixture(autouse=True)
def all_vectors_are_long(monkeypatch):
    monkeypatch.setattr(long_vectors, "MIN_NUMEL", 1)
    monkeypatch.setattr(long_vectors, "_CPU_CHUNK", 7)
    monkeypatch.setattr(long_vectors, "_MIN_BYTES", 1)


def wavy(w, batch):
    return (w * batch).sin().square().sum()


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.3, "maximize": True}, {"betas": (0.5, 0.7), "eps": 0.1}])
@pytest.mark.parametrize(("ours", "theirs"), [(fp.adam, torch.optim.Adam), (fp.adamw, torch.optim.AdamW)])
def test_steps_as_torch_does(ours, theirs, options):
    w, batches = randn(40).requires_grad_(), randn(5, 40)
    found = fp.unroll(wavy, w, batches, ours(0.1, **options)).vector
    assert "AdamStep" in found.grad_fn.name()
    optimizer = theirs([w], 0.1, **options)
    for batch in batches:
        w.grad = gradient(wavy(w, batch), w)
        optimizer.step()
    assert_close(found, w)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("where", ["full", "memory", "few", "host", "folder"])
def test_derivatives(where, learned, order, tmp_path):
    net, tokens = fp.flatten(Tied()), torch.randint(7, (6, 3))
    offload = {"host": "cpu", "folder": tmp_path}.get(where)
    options = {} if where == "full" else {"mode": "recompute", "offload": offload}
    options |= {"snapshots": 2} if where in ("few", "folder") else {}

    def run(start):
        rule = fp.adamw(start[0].sigmoid() / 10 if learned else 0.05, weight_decay=0.5, eps_root=1e-3)
        result = fp.unroll(lambda w, x: probe(fp.call(net, w, x).sin()), start, tokens, rule, **options)
        return probe(result.vector) + probe(result.state["exp_avg"]) + probe(result.state["exp_avg_sq"])

    def slope(start):
        start = start if start.requires_grad else start.requires_grad_()
        return probe(gradient(run(start), start, create_graph=True))

    assert_derivative(run if order == 1 else slope, elsewhere(net))


@pytest.mark.parametrize("offload", [None, "cpu"])
def test_nothing_that_the_user_holds_is_written_over(offload):
    w, seen, upstream = randn(40).requires_grad_(), [], randn(3, 40).unbind()
    state = fp.unroll(wavy, w.detach(), randn(1, 40), fp.adam()).state
    options = {"mode": "recompute", "offload": offload, "snapshots": 2, "state": state}
    held = [(t, t.clone()) for t in (w, *state.values(), *upstream)]
    result = fp.unroll(wavy, w, randn(6, 40), fp.adamw(), on_step=lambda s: seen.append(s.vector), **options)
    outputs = result.vector, result.state["exp_avg"], result.state["exp_avg_sq"]
    held += [(t, t.clone()) for t in outputs]
    assert len({vector.data_ptr() for vector in seen}) == 6
    first = torch.autograd.grad(outputs, w, upstream, retain_graph=True)[0]
    held.append((first, first.clone()))
    assert_close(torch.autograd.grad(outputs, w, upstream)[0], first)
    assert all(torch.equal(*pair) for pair in held)


def test_entries_with_no_gradient_keep_a_finite_meta_gradient():
    w, batches = randn(40).requires_grad_(), randn(3, 40) * (torch.arange(40) % 2)
    found = gradient(fp.unroll(wavy, w, batches, fp.adam(), mode="recompute").vector.sum(), w)
    assert_close(found[::2], torch.ones(20).double())


def test_the_pool_hands_out_a_block_again_only_when_its_views_have_gone():
    like = randn(5)
    with long_vectors.pooling({}):
        view = long_vectors.empty_like(like)[1:]
        address = long_vectors.empty_like(like).data_ptr()
        assert long_vectors.empty_like(like).data_ptr() == address != view.data_ptr() - 8
