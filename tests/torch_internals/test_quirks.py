"""Each test shows, on plain torch, the fault that a file in ``_torch`` or ``_layers`` works around.

A failure here is good news: torch has changed, and the workaround that the test names may go once the oldest
supported torch has the change too.
"""

import pickle
import platform
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.overrides import TorchFunctionMode

from tests.helpers import difference, gradient, probe, randn
from tests.zoo import Checkpointed, legacy

glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's allocator")


def differ(a, b):
    return not torch.allclose(a, b, rtol=1e-3, atol=1e-6)


def test_scope_py_recomputation_misses_functional_calls_weights():
    model, x = Checkpointed(), randn(2, 3)
    weight = randn(3, 4).requires_grad_()

    def loss(x):
        return probe(func.functional_call(model, {"block.2.weight": weight}, x))

    direction = randn(2, 3)
    assert differ((gradient(loss(x.requires_grad_()), x) * direction).sum(), difference(loss, x, direction))


def test_unfused_py_attention_has_no_double_backward():
    x = torch.randn(1, 1, 2, 4, requires_grad=True)
    grad = gradient(F.scaled_dot_product_attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        grad.sum().backward()


def test_weight_norm_py_the_second_derivative_is_wrong():
    v, g, direction = randn(3, 4).requires_grad_(), randn(3, 1), randn(3, 4)

    def first(v):
        return gradient(probe(torch._weight_norm(v.requires_grad_(), g, 0)), v, create_graph=True)

    assert differ(gradient((first(v) * direction).sum(), v), difference(first, v, direction))


def test_norms_py_reverse_over_forward_is_wrong():
    x, direction = randn(4, 3), randn(4, 3)

    def loss(x):
        return probe(F.batch_norm(x, None, None, training=True).sin())

    found = func.grad(lambda x: func.jvp(loss, (x,), (direction,))[1])(x)
    assert differ(found, difference(func.grad(loss), x, direction))


def test_norms_py_the_third_derivative_is_wrong():
    x, direction = randn(4, 3).requires_grad_(), randn(4, 3)

    def second(x):
        first = gradient(probe(F.layer_norm(x.requires_grad_(), [3]).sin()), x, create_graph=True)
        return probe(gradient(probe(first), x, create_graph=True))

    assert differ((gradient(second(x), x) * direction).sum(), difference(second, x, direction))


def test_recurrent_py_vmap_has_no_rule():
    with pytest.raises((RuntimeError, UserWarning), match=r"(?i)batching rule|vmap"):
        torch.vmap(nn.LSTM(2, 2))(torch.randn(3, 4, 1, 2))


def test_computed_weights_py_layers_keep_a_calls_weights():
    layer, weight = nn.RNN(2, 2), torch.randn(2, 2)
    func.functional_call(layer, {"weight_ih_l0": weight}, torch.randn(1, 2))
    reference = weakref.ref(weight)
    del weight
    assert reference() is not None
    layer = legacy(nn.utils.weight_norm)
    func.functional_call(layer, {"weight_g": torch.zeros_like(layer.weight_g)}, randn(3))
    assert not layer.weight.any()


def test_modes_py_a_mode_cannot_see_into_attention():
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    layer, x = nn.MultiheadAttention(2, 1), torch.randn(3, 2)
    with Watching():
        layer(x, x, x)
    assert F.multi_head_attention_forward in seen
    assert F.linear not in seen


def test_optimizers_py_fused_sgd_cannot_take_a_new_tensor():
    old, new = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([old, new], momentum=0.9, fused=True)
    old.grad = torch.ones(1)
    optimizer.step()
    new.grad = torch.ones(1)
    with pytest.raises(TypeError):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_optimizers_py_loading_changes_the_dtype_of_scalars():
    parameter = nn.Parameter(randn(1))
    parameter.grad = randn(1)
    optimizer = torch.optim.NAdam([parameter])
    optimizer.step()
    before = optimizer.state[parameter]["mu_product"].dtype
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[parameter]["mu_product"].dtype != before


def test_memory_py_a_pickled_view_holds_its_whole_storage():
    vector = torch.zeros(10_000)
    assert len(pickle.dumps([vector[:1], vector[1:2]])) > 2 * vector.nbytes


HEAP = """
import torch
from flatparam._torch.memory import trim_heap

def resident():
    return int(open("/proc/self/statm").read().split()[1]) // 256

torch.ones(2**22)  # freeing this makes glibc serve smaller blocks from its heap
blocks = [torch.ones(2**18) for _ in range(200)]
full = resident()
del blocks[::2]
freed = resident()
trim_heap()
print(full - freed, full - resident())
"""


@glibc
def test_heap_py_blocks_freed_between_survivors_stay_resident():
    output = subprocess.run([sys.executable, "-c", HEAP], capture_output=True, text=True, check=True).stdout
    by_freeing, by_trimming = map(int, output.split())
    assert by_freeing < 20 < 80 < by_trimming  # of 100 MB
