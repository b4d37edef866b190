import pytest
import torch
from torch import func
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, gradient, probe, randn


def test_the_value_is_exact_whatever_the_surrogate():
    value = torch.tensor([1e-8, -1.0, 3.0])
    surrogate = torch.tensor([1e8, torch.inf, torch.nan], requires_grad=True)
    found = fp.straight_through(value, surrogate)
    assert_identical(found, value)
    assert_identical(gradient((found * value).sum(), surrogate), value)


@pytest.mark.parametrize(
    "differentiate",
    [
        func.grad,
        func.jacfwd,
        lambda f: lambda w: torch.vmap(func.grad(f))(w[None])[0],
        lambda f: torch.compile(func.grad(f), fullgraph=True, backend="aot_eager"),
    ],
)
def test_a_binary_gram_matrix_with_the_real_ones_gradient(differentiate):
    w = randn(3, 4)
    upstream = func.grad(probe)(randn(3, 3))
    found = differentiate(lambda w: probe(fp.straight_through(w.sign() @ w.sign().T, w @ w.T)))(w)
    assert_close(found, (upstream + upstream.T) @ w)


def test_shapes_must_agree():
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        fp.straight_through(torch.ones(2), torch.ones(3))
