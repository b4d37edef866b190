import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func, nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import flatparam as fp
from tests.helpers import (
    Tied,
    assert_derivative,
    assert_identical,
    assert_same_state,
    elsewhere,
    gradient,
    load,
    mlp,
    normed,
    pair,
    plain_gradient,
    probe,
    randn,
    trainable,
)
from tests.layer_cases import layers
from tests.zoo import Checkpointed

ROWS, COLUMNS = fp.select("0.weight")[1:3], fp.select("2.weight")[:, ::2]
same_padding = pytest.mark.filterwarnings("ignore:Using padding='same'")


def derivatives(output, x, weights, read=lambda g: g):
    """Gradients of the first and second order, of the input and the weights that train."""
    first = torch.autograd.grad(probe(output.sin()), [x, weights], create_graph=True)
    second = torch.autograd.grad(probe(first[0]) + probe(read(first[1])), [x, weights])
    return first[0], read(first[1]), second[0], read(second[1])


@same_padding
@given(layers(), st.sampled_from([slice(0, 1), slice(1, None), [1, 0], 1, (slice(None), 1), slice(None, None, 2)]))
def test_gradients_equal_the_plain_layers_to_second_order(case, index):
    (net, twin), x = pair(case[0]), case[1]
    (leaf,) = net.split(fp.select("weight")[index])
    assert_close(derivatives(net(x).mul_(2), x, leaf), derivatives(twin(x) * 2, x, twin.weight, lambda g: g[index]))


@pytest.mark.parametrize("index", [slice(4, 7), [5, 0, 2]])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 5}, {"scale_grad_by_freq": True}])
def test_rows_of_a_tied_embedding(index, options):
    model = Tied()
    vars(model.embed).update(options)
    net, twin = pair(model)
    tokens = torch.tensor([[5, 5, 1], [6, 0, 2]])
    leaves = net.split(fp.select("head.weight")[index], "head.bias", fp.select("embed")[3])
    for m in (net, twin):
        probe(m(tokens)).backward()
    assert_close(
        [p.grad for p in leaves], [twin.embed.weight.grad[index], twin.head.bias.grad, twin.embed.weight.grad[3]]
    )
    assert {id(p) for p in trainable(net)} == {id(p) for p in leaves}


@pytest.mark.parametrize("index", [slice(0, 2), [7, 30]])
@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(64, 64), (8, 64)), (lambda: nn.Conv2d(64, 64, 3), (2, 64, 5, 5))],
)
def test_only_the_selected_rows_are_paid_for(make, shape, index):
    net, x = fp.flatten(make()), torch.randn(shape)

    def backward_flops():
        loss = net(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    whole = backward_flops()
    net.split(fp.select("weight")[index])
    assert 0 < backward_flops() == whole * 2 // 64


def test_no_step_allocates_a_whole_embedding():
    net = fp.flatten(nn.Embedding(1000, 100))
    net.split(fp.select("weight")[[3, 900]])
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        net(torch.tensor([3, 4])).sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < net.flat_param.nbytes / 10


def test_other_uses_of_a_weight_take_the_general_path():
    class Model(Checkpointed):
        def forward(self, x):
            return super().forward(x) @ self.block[0].weight.T

    net, twin = pair(Model())
    (leaf,), x = net.split(fp.select("block.0.weight")[1:3]), randn(2, 3).requires_grad_()
    assert_close(derivatives(net(x), x, leaf), derivatives(twin(x), x, twin.block[0].weight, lambda g: g[1:3]))


def test_autocast():
    net, twin = pair(mlp(dtype=torch.float32))
    (leaf,), x = net.split(ROWS), torch.randn(4, 3)
    with torch.autocast("cpu"):
        output, expected = net(x), twin(x)
    assert_identical(output, expected)
    assert_close(gradient(probe(output), leaf), gradient(probe(expected), twin[0].weight)[1:3])


def step(model, parameters):
    optimizer = torch.optim.AdamW(parameters, lr=0.1, fused=True)
    optimizer.zero_grad()
    probe(model(torch.ones(2, 3).to(parameters[0]))).backward()
    optimizer.step()


@pytest.mark.parametrize(
    "after", [lambda n: n, copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n)), lambda n: n.float()]
)
def test_leaves_and_vector_stay_one(after):
    net = fp.flatten(mlp())
    net.split(ROWS, COLUMNS)
    net = after(net)
    rows, columns = trainable(net)
    before, model = net.flat_param.detach().clone(), net.module
    step(net, [rows, columns])
    assert_identical([model[0].weight[1:3], model[2].weight[:, ::2]], [rows, columns])
    assert_identical(net.flat_param != before, net.mask(ROWS, COLUMNS))


def edit_in_place(net, leaves, target):
    with torch.no_grad():
        net.flat_param.copy_(net.layout.pack(target))


def edit_data(net, leaves, target):
    net.flat_param.data = net.layout.pack(target)


def edit_leaves(net, leaves, target):
    edit_in_place(net, leaves, target | {"0.weight": target["0.weight"].index_fill(0, torch.tensor([1, 2]), 9)})
    net.state_dict()
    leaves[0].data = target["0.weight"][1:3].clone()
    leaves[1].data.fill_(torch.nan)
    net.state_dict()
    leaves[1].data.copy_(target["2.weight"][:, ::2])


@pytest.mark.parametrize("edit", [edit_in_place, edit_data, edit_leaves, lambda net, _, t: net.load_state_dict(t)])
def test_weights_loaded_or_edited_are_respected(edit):
    net, twin, x = fp.flatten(mlp()), mlp(), randn(2, 3)
    leaves = net.split(ROWS, COLUMNS)
    step(net, leaves)
    edit(net, leaves, twin.state_dict())
    assert_identical(net(x), twin(x))
    assert_identical(leaves, [twin[0].weight[1:3], twin[2].weight[:, ::2]])
    assert_same_state(net, twin)


def test_each_leaf_switches_at_any_time():
    net, twin = pair(mlp())
    leaves, x = net.split(ROWS, fp.select("0.weight")[4:], "2.bias"), randn(2, 3)
    expected = gradient(probe(twin(x)), twin[0].weight)
    for frozen in (0, 1):
        net.zero_grad()
        leaves[frozen].requires_grad_(False), leaves[1 - frozen].requires_grad_()
        probe(net(x)).backward()
        assert leaves[frozen].grad is None
        assert_close(leaves[1 - frozen].grad, expected[1:3] if frozen else expected[4:])


def test_a_new_split_or_merge_retires_the_old_leaves():
    net, twin = pair(normed())
    parameter, old = net.flat_param, net.split(ROWS)
    with pytest.raises(ValueError, match="no parameter"):
        net.split("nothing")
    assert old[0].requires_grad
    assert_identical(net.split("*"), list(twin.parameters()))
    old[0].data.zero_()
    net.merge()
    assert [id(p) for p in net.parameters()] == [id(parameter)]
    x = randn(4, 3)
    assert_close(gradient(probe(net(x)), parameter), plain_gradient(twin, probe(twin(x))))


def test_a_step_between_forward_and_backward_is_loud():
    net = fp.flatten(mlp())
    leaves = net.split(COLUMNS)
    loss = net(randn(3)).sum()
    with torch.no_grad():
        leaves[0].add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_composes_with_call_and_unroll():
    net, twin = pair(mlp())
    leaves, x = net.split(ROWS, COLUMNS), randn(4, 3)
    vector = elsewhere(net)
    assert_identical(fp.call(net, vector, x), load(twin, vector)(x))

    def loss(w, x):
        return probe(fp.call(net, w, x).sin())

    def outer(w):
        return loss(fp.unroll(loss, w, [x, x], fp.sgd(0.1)).vector, x)

    outer(net.flat_param).backward()
    start = net.flat_param.detach().requires_grad_()
    expected = net.layout.unpack(gradient(outer(start), start))
    assert_derivative(outer, start)
    assert_close([leaf.grad for leaf in leaves], [expected["0.weight"][1:3], expected["2.weight"][:, ::2]])


@pytest.mark.parametrize(
    "transform",
    [torch.vmap, lambda net: torch.compile(net, fullgraph=True, backend="aot_eager")],
    ids=["vmap", "compile"],
)
def test_transforms(transform):
    net, twin = pair(mlp())
    leaves, x = net.split(ROWS, COLUMNS), randn(4, 3)
    probe(transform(net)(x)).backward(), probe(twin(x)).backward()
    assert_close([leaf.grad for leaf in leaves], [twin[0].weight.grad[1:3], twin[2].weight.grad[:, ::2]])


def test_functional_call_with_other_leaves():
    net, twin = pair(mlp())
    net.split(COLUMNS)
    name, x = next(name for name, p in net.named_parameters() if p.requires_grad), randn(3)
    twin[2].weight.data[:, ::2] = values = randn(2, 3)
    assert_close(func.functional_call(net, {name: values}, x), twin(x), rtol=1e-14, atol=1e-14)


def test_a_step_on_one_leaf_spares_a_graph_that_does_not_use_it():
    net, twin = pair(mlp())
    (columns, rows), x = net.split(fp.select("0.weight")[:, ::2], fp.select("2.weight")[:1]), randn(2, 3)
    loss, columns.grad = probe(net(x)), torch.ones_like(columns)
    torch.optim.SGD([columns], 0.1).step()
    assert_close(gradient(loss, rows), gradient(probe(twin(x)), twin[2].weight)[:1])


def test_freezing_and_unfreezing_keeps_the_selection():
    net = fp.flatten(mlp())
    leaves = net.split("2.bias", fp.select("0.weight")[:2])
    assert not trainable(net.requires_grad_(False))
    assert set(trainable(net.requires_grad_())) == set(leaves)


def test_parameters_outside_the_vector_go_on_training():
    net = fp.flatten(mlp(), only="0")
    for _ in range(2):
        leaves = net.split(fp.select("0.weight")[:2])
        assert list(map(id, trainable(net))) == list(map(id, [*leaves, *net.module[2].parameters()]))


def test_changing_a_leaf_and_its_entries_of_flat_param_raises():
    net = fp.flatten(mlp())
    (leaf,) = net.split(fp.select("0.weight")[:2])
    expected = net.flat_param.detach() + net.mask(fp.select("0.weight")[:2])
    with torch.no_grad():
        net.flat_param.mul_(0.5)
        leaf.add_(1)
    with pytest.raises(RuntimeError, match="the write to flat_param has been dropped"):
        net.state_dict()
    assert_close(net.flat_param, expected)


def test_assigning_to_the_data_of_a_kept_flat_param():
    net = fp.flatten(mlp())
    net.split(fp.select("0.weight")[:2])
    kept = net.flat_param
    for _ in range(2):
        net(randn(2, 3))
        kept.data = (values := randn(net.layout.numel)).clone()
        assert_close(net.layout.pack(net.state_dict()), values)


def test_a_write_to_flat_param_reaches_a_call_of_the_module():
    net = fp.flatten(module := nn.Linear(2, 2))
    net.split(fp.select("weight")[0])
    net.flat_param.data.fill_(1)
    assert module(torch.ones(2)).tolist() == [3, 3]
