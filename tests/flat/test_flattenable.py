import pytest
import torch
from torch import nn

import flatparam as fp
from tests.helpers import assert_identical


def layer_with(**attributes):
    layer = nn.Linear(2, 2)
    for name, make in attributes.items():
        setattr(layer, name, make(layer))
    return layer


def hooked(register):
    layer = nn.Linear(2, 2)
    getattr(layer.bias, register)(lambda _: None)
    return layer


def already_flat():
    return fp.flatten(nn.Linear(2, 2))


class Special(nn.Parameter):
    pass


OTHER = already_flat()
REFUSED = {
    "twice": (already_flat, "already flattened"),
    "its module": (lambda: already_flat().module, "already flattened"),
    "its parent": (lambda: nn.Sequential(already_flat()), "'0' is already flattened"),
    "a shared weight": (lambda: layer_with(weight=lambda _: OTHER.module.weight), "another FlatModule"),
    "a view": (lambda: layer_with(row=lambda m: m.weight.data[1]), "'weight' and 'row'.*share"),
    "DataParallel": (lambda: nn.DataParallel(nn.Linear(2, 2)), "wrap second"),
    "TorchScript": (lambda: nn.Sequential(torch.jit.script(nn.Linear(2, 2))), "'0' is TorchScript"),
    "no parameters": (nn.Tanh, "no parameter"),
    "all frozen": (lambda: nn.Linear(2, 2).requires_grad_(False), "no parameter"),
    "complex": (lambda: layer_with(z=lambda _: nn.Parameter(torch.zeros(1) * 1j)), "'z' is torch.complex64"),
    "two devices": (lambda: layer_with(m=lambda _: nn.Parameter(torch.zeros(1, device="meta"))), "'m' is on meta"),
    "storage": (lambda: layer_with(row=lambda m: nn.Parameter(m.weight.data[1])), "'weight' and 'row'.*share"),
    "a buffer": (lambda: layer_with(b=lambda m: nn.Buffer(m.bias.data)), "share memory"),
    "a list": (lambda: layer_with(all=lambda m: [m.weight]), "'all' keeps 'weight' in a plain list"),
    "a dict": (lambda: layer_with(all=lambda _: {0: [nn.Parameter(torch.ones(1))]}), "unregistered"),
    "a hook": (lambda: hooked("register_hook"), "'bias' has a gradient hook"),
    "a late hook": (lambda: hooked("register_post_accumulate_grad_hook"), "'bias' has a gradient hook"),
    "a subclass": (lambda: layer_with(s=lambda _: Special(torch.ones(1))), "'s' is a Special"),
    "sparse": (lambda: nn.Embedding(3, 2, sparse=True), "'weight' has sparse=True"),
    "max_norm": (lambda: nn.EmbeddingBag(3, 2, max_norm=1.0), "'weight' has max_norm"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_module_is_untouched(case):
    if case == "TorchScript" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    make, message = REFUSED[case]
    module = make()
    before = [(name, id(p), type(p), p.data_ptr()) for name, p in module.named_parameters()]
    with pytest.raises((TypeError, ValueError), match=message):
        fp.flatten(module)
    assert before == [(name, id(p), type(p), p.data_ptr()) for name, p in module.named_parameters()]


def test_a_lazy_module_must_run_first():
    layer = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="'weight' is lazy"):
        fp.flatten(layer)
    expected = layer(torch.ones(3))
    assert_identical(fp.flatten(layer)(torch.ones(3)), expected)


def test_not_a_module():
    with pytest.raises(TypeError, match=r"nn\.Module instance"):
        fp.flatten(nn.Linear)
