"""``fp.split`` on an ordinary model, against the plain model's gradient at the selected entries."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import flatparam as fp
from tests.helpers import (
    Tied,
    assert_derivative,
    assert_identical,
    assert_same_state,
    elsewhere,
    gradient,
    mlp,
    normed,
    probe,
    randn,
    slow_case,
    through_torch_save,
    train,
    trainable,
)
from tests.layer_cases import layers
from tests.parallel.devices import data_parallel, stand_in
from tests.zoo import First

EVERY = slice(None)
INDICES = [
    slice(1, None),
    [1, 0],
    1,
    (EVERY, 0),
    (EVERY, slice(None, None, 2)),
    (slice(1, 2), slice(0, 1)),
    (torch.tensor([[1], [0]]), [0]),
    ([1, 0], [0, -1]),
    (..., 0),
]
SCATTERED = [9, 2, 2, 7], [3, 11, 0, 3]
ROWS, COLUMNS = fp.select("0.weight")[1:3], fp.select("2.weight")[:, ::2]
X = torch.linspace(-2, 2, 12, dtype=torch.float64).view(4, 3).sin()


def twins(model, *selectors, **options):
    twin = copy.deepcopy(model)
    return model, twin, fp.split(model, *selectors, **options)


def derivatives(output, inputs, read=lambda g: g):
    """To the second order. The last of ``inputs`` is the weight."""
    first = torch.autograd.grad(probe(output.sin()), inputs, create_graph=True)
    first = [*first[:-1], read(first[-1])]
    second = torch.autograd.grad(sum(map(probe, first)), inputs)
    return output, first, second[:-1], read(second[-1])


def check_every_way(model, x, name, index):
    """The leaf as it is, a stand-in for it with other values, and that under torch.func."""
    model, twin, (leaf,) = twins(model, fp.select(name)[index])
    weight, inputs = twin.get_parameter(name), [x] if x.requires_grad else []
    key = next(key for key, p in model.named_parameters() if p is leaf)
    assert_close(gradient(probe(model(x)), leaf), gradient(probe(twin(x)), weight)[index])
    expected = derivatives(twin(x) * 2, [*inputs, weight], lambda g: g[index])
    assert_close(derivatives(model(x).mul_(2), [*inputs, leaf]), expected)
    weight.data[index] = (other := torch.randn_like(leaf).requires_grad_()).detach()
    expected = derivatives(twin(x), [*inputs, weight], lambda g: g[index])
    assert_close(derivatives(func.functional_call(model, {key: other}, x), [*inputs, other]), expected)
    assert_close(func.grad(lambda w: probe(func.functional_call(model, {key: w}, x).sin()))(other), expected[1][-1])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(layers(), st.sampled_from(INDICES))
def test_any_slice_of_any_layer_to_second_order(case, index):
    check_every_way(*case, "weight", index)


@pytest.mark.parametrize("index", [*INDICES, SCATTERED])
@pytest.mark.parametrize("make", [lambda: nn.Linear(12, 10), lambda: Conv1D(12, 12)])
def test_matrices(make, index):
    check_every_way(make().double(), randn(2, 3, 12).requires_grad_(), "weight", index)


@pytest.mark.parametrize("index", [*INDICES, ([5, 1, 5, 3], [0, 2, 3, 3])])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"scale_grad_by_freq": True}])
def test_a_tied_embedding(index, options):
    vars((model := Tied()).embed).update(options)
    check_every_way(model, torch.tensor([[5, 5, 1], [6, 0, 2]]), "head.weight", index)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.layer, self.use = nn.Linear(3, 3), nn.Linear(3, 3), use
        self.double()

    def forward(self, x):
        return self.use(self.layer, self.first(x))


# As a reference to apply that was taken before any split is, from torch 2.14 on.
SAVED_APPLY = vars(torch._C._FunctionBase)["apply"].__get__(None, Opaque)
USES = {
    "product": lambda layer, x: layer(x) @ layer.weight.T,
    "in a list": lambda layer, x: x @ torch.cat([layer.weight, layer.weight], 1),
    "by keyword": lambda layer, x: torch.matmul(x, other=layer.weight),
    "as the input": lambda layer, x: x @ F.linear(layer.weight, layer.weight),
    "custom Function": lambda layer, x: Opaque.apply(x, layer.weight),
    "saved apply": lambda layer, x: SAVED_APPLY(x, layer.weight),
    "vmap": lambda layer, x: torch.vmap(lambda row: layer(x) @ row, out_dims=1)(layer.weight),
    "func.grad": lambda layer, x: func.grad(lambda a, b: (a @ b).sin().sum())(x, layer.weight),
    "as_tensor": lambda layer, x: x @ torch.as_tensor(layer.weight, dtype=torch.float32).double(),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
}
RUNS = {
    "eager": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*should not be instantiated")
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")  # a saved apply, in torch 2.11
def test_any_other_use_of_the_weight(use, run):
    torch.compiler.reset()
    model, twin, leaves = twins(Using(USES[use]), fp.select("layer.weight")[:, 1:], "first.bias")
    probe(RUNS[run](model)(X)).backward(), probe(twin(X)).backward()
    assert_close([leaf.grad for leaf in leaves], [twin.layer.weight.grad[:, 1:], twin.first.bias.grad])


@pytest.mark.parametrize(
    "make",
    [
        lambda: First(nn.LSTM(4, 4)),
        lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0),
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.LayerNorm(4)),
    ],
)
def test_the_first_row_of_every_parameter(make):
    (model, twin, leaves), x = twins(make().double(), fp.select("*")[:1]), randn(3, 2, 4)
    expected = torch.autograd.grad(probe(twin(x)), trainable(twin))
    assert_close(torch.autograd.grad(probe(model(x)), leaves), [grad[:1] for grad in expected])


@pytest.mark.parametrize(
    ("make", "shape", "index", "share"),
    [
        (lambda: nn.Linear(64, 64), (8, 64), (EVERY, [3, 9]), 2 / 64),
        (lambda: Conv1D(64, 64), (8, 64), (slice(4), slice(8)), 32 / 64**2),
        (lambda: nn.Linear(64, 64), (8, 64), SCATTERED, 0),
        (lambda: nn.Conv2d(64, 64, 3), (2, 64, 5, 5), (EVERY, slice(2)), 2 / 64),
        (lambda: nn.ConvTranspose1d(64, 64, 3), (2, 64, 5), [7, 30], 2 / 64),
    ],
)
@pytest.mark.parametrize("flat", [False, True])
def test_no_dense_product(make, shape, index, share, flat):
    model, x = fp.flatten(make()) if flat else make(), torch.randn(shape)

    def backward_flops():
        loss = model(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    whole = backward_flops()
    fp.split(model, fp.select("weight")[index])
    assert whole > 0
    assert backward_flops() == whole * share


def test_columns_keep_only_their_inputs():
    model, x, saved = nn.Linear(64, 8), torch.randn(32, 64), []
    fp.split(model, fp.select("weight")[:, :2])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage().nbytes()) or t, id):
        model(x)
    assert max(saved) == model.weight.nbytes < x.nbytes


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(300, 12), nn.Linear(12, 300, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens).tanh())


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize("index", [slice(2, 4), slow_case([9, 2]), slow_case((EVERY, [0, 5])), SCATTERED])
@pytest.mark.parametrize("flat", [False, True])
def test_the_compiled_backward_pass_makes_no_whole_gradient(index, flat):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def record(graph, _):
        made = [
            node
            for node in graph.graph.nodes
            if node.op == "call_function" and not getattr(node.target, "is_view", True)
        ]
        shapes.extend(sorted(node.meta["val"].shape) for node in made)
        return make_boxed_func(graph)

    torch.compiler.reset()
    shapes, tokens, twin = [], torch.tensor([9, 2, 2, 5]), Head().double()
    model = fp.flatten(copy.deepcopy(twin)) if flat else copy.deepcopy(twin)
    (leaf,) = fp.split(model, fp.select("embed.weight")[index])
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=record)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for _ in range(2):
        assert_close(gradient(probe(compiled(tokens)), leaf), gradient(probe(twin(tokens)), twin.embed.weight)[index])
        leaf.data += 0.5
        twin.embed.weight.data[index] += 0.5
    assert shapes
    assert [12, 300] not in shapes


def test_the_model_stays_itself():
    model = normed()
    model[1].bias.requires_grad_(False)
    before, addresses = pickle.dumps(model), [p.data_ptr() for p in model.parameters()]
    originals, signature = list(model.parameters()), inspect.signature(model[0].forward)
    model, twin, leaves = twins(model, ROWS, "1.bias", fp.select("0.weight")[4, 1])
    assert (type(model[0]), inspect.signature(model[0].forward)) == (nn.Linear, signature)
    assert [tuple(leaf.shape) for leaf in leaves] == [(2, 3), (5,), ()]
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    assert names == ["0.weight_slice0", "0.weight_slice1", "1.bias"]
    assert_same_state(model, twin)
    fp.split(model, "3")
    assert not leaves[0].requires_grad
    fp.merge(model)
    assert [id(p) for p in model.parameters()] == [id(p) for p in originals]
    assert [p.data_ptr() for p in originals] == addresses
    assert [p.requires_grad for p in originals] == [p.requires_grad for p in twin.parameters()]
    assert len(pickle.dumps(model)) == pytest.approx(len(before), abs=50)
    assert b"flatparam" not in pickle.dumps(model)


def train_masked(twin, x=X):
    """The plain model, with the gradient kept at ROWS and COLUMNS."""
    masks = {p: torch.zeros_like(p) for p in twin.parameters()}
    masks[twin[0].weight][1:3] = masks[twin[2].weight][:, ::2] = 1

    def mask(*_):
        for p, kept in masks.items():
            p.grad *= kept

    (optimizer := torch.optim.SGD(twin.parameters(), 0.1)).register_step_pre_hook(mask)
    return train(twin, x, optimizer)


def load_fresh(model, **options):
    model.load_state_dict(mlp().state_dict(), **options)


def load_by_swapping(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        load_fresh(model)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize(
    "change",
    [
        load_fresh,
        load_by_swapping,
        lambda m: load_fresh(m, assign=True),
        lambda m: m[0].reset_parameters(),
        lambda m: m[2].weight.data.mul_(2).sum().item() * 0,
        lambda m: setattr(m[2].weight, "data", randn(5, 2).T),
        lambda m: m.float().double(),
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        through_torch_save,
    ],
)
def test_training_goes_on_after(change):
    model, twin, _ = twins(mlp(), ROWS, COLUMNS)
    train(model, X), train_masked(twin)
    torch.manual_seed(1)
    model = change(model) or model
    torch.manual_seed(1)
    twin = change(twin) or twin
    assert_close(train(model, X), train_masked(twin))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("run", [lambda m: m, torch.vmap])
def test_an_edited_leaf_counts_at_once(context, run):
    model, twin, leaves = twins(mlp(), ROWS, COLUMNS)
    leaves[1].data, twin[2].weight.data[:, ::2] = torch.ones(2, 3).double(), 1
    with context():
        assert_close(run(model)(X), twin(X))
    assert_close(train(model, X), train_masked(twin))


def test_a_change_between_forward_and_backward_is_loud():
    for change in (lambda leaf, model: leaf.add_(1), lambda leaf, model: load_fresh(model)):
        model, _, (leaf,) = twins(mlp(), COLUMNS)
        loss = model(X).sum()
        with torch.no_grad():
            change(leaf, model)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_autocast():
    (model, twin, leaves), x = twins(mlp(12, 10, 2, dtype=torch.float32), fp.select("0.weight")[SCATTERED], COLUMNS), X
    x = torch.randn(4, 12)
    with torch.autocast("cpu"):
        output, expected = model(x), twin(x)
    assert_identical(output, expected)
    probe(output).backward(), probe(expected).backward()
    assert_close([leaf.grad for leaf in leaves], [twin[0].weight.grad[SCATTERED], twin[2].weight.grad[:, ::2]])


def test_weights_of_several_dtypes_devices_and_memory_formats():
    def make():
        conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return nn.ModuleList([conv, nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2, device="meta")])

    (model, twin, leaves), x = twins(make(), fp.select("*.weight")[:, 1]), torch.randn(1, 3, 3, 3)
    assert [(p.dtype, p.device) for p in leaves] == [(torch.float32, m.weight.device) for m in twin]
    assert_close(gradient(probe(model[0](x)), leaves[0]), gradient(probe(twin[0](x)), twin[0].weight)[:, 1])


def test_float32_leaves_take_steps_that_bfloat16_would_lose():
    model, twin, leaves = twins(nn.Linear(8, 8).bfloat16(), fp.select("weight")[:, :4], "bias", dtype=torch.float32)
    masters = [twin.weight.detach()[:, :4].float().requires_grad_(), twin.bias.detach().float().requires_grad_()]
    optimizers, x = [torch.optim.Adam(p, 1e-5) for p in (leaves, masters)], torch.randn(4, 8).bfloat16()
    start = twin.weight.detach().clone()
    for _ in range(300):
        leaves[0].grad, leaves[1].grad = (g.float() for g in torch.autograd.grad(probe(model(x)), leaves))
        weight, bias = torch.autograd.grad(probe(twin(x)), [twin.weight, twin.bias])
        masters[0].grad, masters[1].grad = weight[:, :4].float(), bias.float()
        optimizers[0].step(), optimizers[1].step()
        twin.weight.data[:, :4], twin.bias.data[:] = masters
    assert_identical(leaves, masters)
    assert_identical(dict(model.state_dict()), dict(twin.state_dict()))
    assert (model.weight != start)[:, :4].all()


def test_data_parallel(monkeypatch):
    stand_in(monkeypatch)
    model, twin, _ = twins(mlp(), ROWS, COLUMNS)
    train(data_parallel(model, 2), X), train_masked(twin)
    assert_same_state(model, twin)
    with pytest.raises(RuntimeError, match="flattened after"):
        data_parallel(fp.flatten(model), 2)(X)


def test_a_dropped_model_is_freed_without_the_collector():
    gc.disable()
    try:
        model = mlp()
        fp.split(model, COLUMNS)
        model(X).sum().backward()
        reference = weakref.ref(model[2].weight)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_a_vector_of_the_selection():
    model, twin, _ = twins(mlp(), ROWS, COLUMNS, "2.bias")
    net = fp.flatten(model)
    assert net.layout.numel == 6 + 6 + 2
    vector = elsewhere(net)

    def loss(w, x):
        return probe(fp.call(net, w, x).sin())

    assert_derivative(lambda w: loss(fp.unroll(loss, w, [X, X], fp.sgd(0.1)).vector, X), vector)
    assert_same_state(net, twin)
    parts = net.layout.unpack(vector.detach())
    twin[0].weight.data[1:3], twin[2].bias.data[:], twin[2].weight.data[:, ::2] = parts.values()
    assert_close(fp.call(net, vector, X), twin(X))
    net.load_state_dict(twin.state_dict())
    assert_identical(net.flat_param, vector)
    net = copy.deepcopy(net)
    trained = train(net, X)
    fp.merge(model := net.unflatten())
    assert_identical(dict(model.state_dict()), trained)
    assert_identical(model[0].weight != twin[0].weight, torch.tensor([0, 1, 1, 0, 0]).bool()[:, None].expand(5, 3))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m: fp.split(m, "0.wieght"), r"Did you mean '0\.weight'.*named_parameters"),
        (lambda m: fp.split(m, "0", ROWS), "overlap"),
        (lambda m: fp.split(m), "empty"),
        (lambda m: fp.split(m, ROWS, dtype=torch.float16), "cannot hold"),
        (lambda m: fp.split(m, ROWS, dtype="float32"), "floating-point dtype"),
        (lambda m: fp.split(m[0], "weight"), "larger model"),
        (lambda m: fp.split(m.state_dict(), ROWS), r"nn\.Module"),
        (lambda m: m[0].weight.requires_grad_(), "only its leaves"),
        (lambda m: m[0].weight.register_hook(print), "Use it on the leaf"),
        (lambda m: fp.split(m, m[0].weight[:2]), r"write fp\.select"),
        (lambda m: setattr(m[0].weight, "data", randn(6, 3)), "keep the shape"),
        (lambda m: func.functional_call(m, m.state_dict(), X), "pass only the parameters that require grad"),
    ],
)
def test_bad_input_changes_nothing(action, message):
    model, twin, _ = twins(mlp(), ROWS, COLUMNS)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        action(model)
    assert_close(train(model, X), train_masked(twin))


@pytest.mark.parametrize("run", [fp.flatten, lambda model: torch.compile(model, backend="eager")])
def test_an_unseen_edit_of_the_weight_does_not_stop_training(run):
    torch.compiler.reset()
    model, twin, _ = twins(mlp(), ROWS, COLUMNS)
    forward = run(model)
    model[2].weight.data.mul_(2), twin[2].weight.data.mul_(2)
    train(forward, X), train_masked(twin)
    assert_same_state(model, twin)


@pytest.mark.filterwarnings("ignore")  # the compiler's own
@pytest.mark.slow
@pytest.mark.xdist_group("inductor")  # so that its C++ headers are compiled once
@pytest.mark.parametrize("with_an_optimizer", [True, False])
def test_inductor_over_several_steps(with_an_optimizer):
    torch.compiler.reset()
    model, twin, leaves = twins(mlp(), ROWS, COLUMNS)
    compiled = torch.compile(model)
    if with_an_optimizer:
        train(compiled, X)
    for _ in range(0 if with_an_optimizer else 3):
        for leaf, grad in zip(leaves, torch.autograd.grad(probe(compiled(X).sin()), leaves), strict=True):
            leaf.data -= 0.1 * grad
    assert_close(dict(model.state_dict()), train_masked(twin))


def test_merging_under_a_graph_that_added_the_difference_is_loud():
    net = fp.flatten(twins(mlp(), ROWS, COLUMNS)[0])
    loss = fp.call(net, elsewhere(net), X).sum()
    net.flat_param.data += 1
    net.state_dict()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_loop_over_all_parameters_edits_each_entry_once():
    model, twin, _ = twins(mlp(), ROWS, COLUMNS)
    with torch.no_grad():
        for parameter in (*model.parameters(), *twin.parameters()):
            parameter.mul_(0.5)
    assert_same_state(model, twin)


def test_an_optimizer_from_an_earlier_split_raises():
    model, _, leaves = twins(mlp(), ROWS)
    fp.split(model, COLUMNS)
    with pytest.raises(RuntimeError, match="a split that has ended"):
        torch.optim.SGD(leaves).step()


@pytest.mark.parametrize("prepare", [lambda model: model, fp.flatten])
def test_an_optimizer_from_before_the_split_is_loud(prepare):
    model = prepare(mlp())
    optimizer = torch.optim.SGD(model.parameters())
    fp.split(model, ROWS, "2.bias")
    with pytest.raises(RuntimeError, match="after the split"):
        optimizer.step()


def test_an_optimizer_of_an_earlier_selection_of_whole_tensors_raises():
    optimizer = torch.optim.SGD(fp.split(model := mlp(), "0"))
    optimizer.step()
    fp.split(model, "2")
    with pytest.raises(RuntimeError, match="MaskedOptimizer"):
        optimizer.step()


@pytest.mark.parametrize("prepare", [lambda model: model, fp.flatten])
def test_the_saved_state_of_another_selection_is_refused(prepare):
    def start(selector, state=None):
        optimizer = torch.optim.Adam(fp.split(model := prepare(mlp()), selector))
        optimizer.load_state_dict(state or optimizer.state_dict())
        train(model, X, optimizer)
        return optimizer.state_dict()

    state = start(ROWS, start(ROWS))
    with pytest.raises(RuntimeError, match="another selection"):
        start(fp.select("0.weight")[2:4], state)
    with pytest.raises(RuntimeError, match="another selection"):
        start(fp.select("2.bias")[:1], start(fp.select("0.bias")[:1]))
    del state["param_groups"][0]["flatparam_selection"]  # as a checkpoint of release 0.2.0 is
    start(fp.select("0.weight")[2:4], state)


@pytest.mark.parametrize("keep_wrapper", [False, True])
def test_a_split_can_be_ended_on_the_module_inside_its_wrapper(keep_wrapper):
    model, twin = mlp(), mlp()
    twin.load_state_dict(model.state_dict())
    wrapper = nn.Sequential(model)
    fp.split(wrapper, fp.select("0.0.weight")[1:3], fp.select("0.2.weight")[:, ::2])
    if not keep_wrapper:
        del wrapper  # as after model = model.merge_and_unload()
    train(model, X), train_masked(twin)
    assert [key for key in fp.delta(model) if key.endswith("values")] == ["0.weight/0/values", "2.weight/0/values"]
    fp.merge(model)
    assert b"flatparam" not in pickle.dumps(model)
    assert_close(dict(model.named_parameters()), dict(twin.named_parameters()))


class Int8Weight(torch.Tensor):
    """Shaped as torchao's quantised weights are."""

    def __new__(cls, values):
        return cls._make_wrapper_subclass(cls, values.shape, dtype=torch.float64)

    def __init__(self, values):
        self.qdata = values

    def __tensor_flatten__(self):
        return ["qdata"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        assert func is torch.ops.aten.detach.default
        return cls(args[0].qdata)


@pytest.mark.parametrize("selector", ["0", ROWS])
def test_quantised_and_offloaded_weights_are_refused_by_name(selector, tmp_path):
    from accelerate import dispatch_model

    quantised = mlp()
    quantised[0].weight = nn.Parameter(Int8Weight(torch.ones(5, 3, dtype=torch.int8)), requires_grad=False)
    with pytest.raises(TypeError, match=r"'0\.weight' is quantised"):
        fp.split(quantised, selector)
    fp.split(quantised, "2")
    assert "2.weight/0/values" in fp.delta(quantised)
    offloaded = dispatch_model(mlp(), {"0": "disk", "1": "cpu", "2": "cpu"}, offload_dir=tmp_path)
    with pytest.raises(ValueError, match=r"'0\.weight' is offloaded"):
        fp.split(offloaded, selector)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("prepare", [lambda model: model, fp.flatten])
def test_what_trains_of_half_precision_is_float32_unless_chosen_otherwise(prepare, dtype):
    model = prepare(nn.Linear(4, 64).to(dtype))
    leaves = fp.split(model, fp.select("weight")[:32], "bias")
    expected, optimizer = [leaf.detach() - 100 * 5e-5 for leaf in leaves], torch.optim.Adam(leaves, 5e-5)
    for _ in range(100):
        optimizer.zero_grad()
        model(torch.ones(4, dtype=dtype)).sum().backward()
        optimizer.step()
    assert_close(leaves, expected)
    assert_identical(model.state_dict()["bias"], leaves[1].to(dtype))
    assert {leaf.dtype for leaf in fp.split(model, fp.select("weight")[:32], "bias", dtype=dtype)} == {dtype}


def test_a_class_and_masks_by_name_are_selectors():
    model = normed()
    masks = {"0.weight": model[0].weight > 0, "0.bias": torch.zeros(5, dtype=torch.bool)}
    model, twin, leaves = twins(model, masks, nn.BatchNorm1d, fp.select("3.bias")[torch.zeros(2, dtype=torch.bool)])
    weight, *norm = torch.autograd.grad(probe(twin(X)), [twin[0].weight, *twin[1].parameters()])
    assert_close(torch.autograd.grad(probe(model(X)), leaves), (weight[masks["0.weight"]], *norm))
    assert fp.flatten(twin).mask(masks, nn.BatchNorm1d).sum() == sum(map(torch.numel, leaves))


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ({"0.wieght": torch.ones(5, 3) > 0}, r"Did you mean '0\.weight'"),
        ({"0.weight": torch.ones(3, 5) > 0}, r"shape, \(5, 3\)"),
        ({"0.weight": torch.ones(5, 3)}, "bool tensor"),
        ({"0.weight": torch.ones(5, 3) < 0}, "selects no entry"),
        (nn.Conv2d, "no Conv2d"),
        (nn.Tanh, "no Tanh with a parameter"),
    ],
)
def test_wrong_masks_and_classes(selector, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.split(mlp(), selector)
