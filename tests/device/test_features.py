"""Every public feature gives the same numbers on the chosen device as on the CPU."""

import copy
import inspect
import io
import re
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.device.chosen import DEVICE, NAME, simulator
from tests.helpers import gradient, mlp, probe, through_torch_save, trainable
from tests.launch import LOOPBACK

FEATURES = {}


def feature(function=None, /, **variants):
    """Register ``function(device)``, or ``function(device, variant)`` for each variant. It returns tensors."""
    if function is None:
        return lambda function: feature(function, **variants)
    for name, variant in variants.items():
        FEATURES[f"{function.__name__}: {name}"] = lambda device, variant=variant: function(device, variant)
    if not variants:
        FEATURES[function.__name__] = function
    return function


def assert_same_on_both(function):
    """Everything random is drawn on the CPU, so that both runs get the same numbers."""
    torch.manual_seed(0)
    expected = tree_leaves(function(torch.device("cpu")))
    torch.manual_seed(0)
    found = tree_leaves(function(DEVICE))
    assert found
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.device == DEVICE
        assert ours.dtype == theirs.dtype
        assert (ours.cpu() - theirs).norm() <= 2e-4 * theirs.norm() + 1e-6  # some are 0 but for rounding


class Mixed(nn.Module):
    """An embedding, a convolution, two norms and attention."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.embed = nn.Embedding(7, 4)
        self.conv = nn.Conv1d(4, 4, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm1d(4)
        self.block = nn.TransformerEncoderLayer(4, 2, 12, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(4, 7)

    def forward(self, tokens):
        hidden = self.norm(self.conv(self.embed(tokens).mT)).mT
        hidden = checkpoint(self.block, hidden, use_reentrant=False) if self.checkpointed else self.block(hidden)
        return self.head(hidden)


def mixed(device, **options):
    return Mixed(**options).to(device), torch.randint(7, (3, 5)).to(device)


def small(device):
    return fp.flatten(mlp(dtype=torch.float32).to(device)), torch.randn(4, 3).to(device)


def moved(net):
    vector = net.flat_param.detach()
    return (vector + 0.1 * torch.randn(vector.shape).to(vector)).requires_grad_()


def trained(model, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(trainable(model), 0.01, momentum=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        probe(model(x).sin()).backward()
        optimizer.step()
    return [value.clone() for value in model.state_dict().values() if value.is_floating_point()]


def meta_gradients(net, x, rule, steps=3, **options):
    start, weights = moved(net), torch.ones(steps, device=x.device, requires_grad=True)

    def loss(w, weight):
        return weight * fp.call(net, w, x).sin().square().mean()

    result = fp.unroll(loss, start, weights.unbind(), rule, **options)
    return result.vector, result.losses, torch.autograd.grad(probe(result.vector), [start, weights])


@feature(moved_first=True, flattened_first=False)
def training(device, is_moved_first):
    model, tokens = Mixed(), torch.randint(7, (3, 5)).to(device)
    net = fp.flatten(model.to(device)) if is_moved_first else fp.FlatModule(model).to(device)
    return trained(net, tokens), list(net.unflatten().parameters())


@feature
def calling(device):
    model, tokens = mixed(device, checkpointed=True)
    net = fp.flatten(model)
    vector, buffers = moved(net), {name: buffer.clone() for name, buffer in model.named_buffers()}
    output = fp.call(net, vector, tokens, buffers=buffers)
    layout = fp.Layout(net.layout.shapes)
    return output, gradient(probe(output), vector), buffers["norm.running_var"], layout.pack(layout.unpack(vector))


@feature
def transforms(device):
    net, x = small(device)
    vectors = torch.stack([moved(net), moved(net)]).detach()
    slope = torch.func.grad(lambda w: probe(fp.call(net, w, x)))
    return torch.vmap(slope)(vectors), torch.func.jvp(slope, (vectors[0],), (vectors[1],))


@feature(attention=lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu"), lstm=lambda: nn.LSTM(4, 3))
def second_order(device, make):
    net, x = fp.flatten(make().to(device)), torch.randn(3, 2, 4).to(device)
    with fp.higher_order():
        loss = probe(tree_leaves(net(x))[0])
    return gradient(probe(gradient(loss, net.flat_param, create_graph=True)), net.flat_param)


@feature(causal=False, padded=True)
def long_attention(device, is_padded):
    x = torch.randn(1, 2, 256, 4).to(device)
    options = {"attn_mask": (torch.arange(256) < 200)[None].to(device)} if is_padded else {"is_causal": True}
    start = torch.randn(3, 4, 4).to(device).requires_grad_()

    def loss(w, x):
        return F.scaled_dot_product_attention(*(x @ each for each in w), **options).sin().mean()

    return gradient(probe(fp.unroll(loss, start, [x, x], fp.sgd(1.0), mode="recompute").vector), start)


@feature
def storing(device):
    net, x = small(device)
    net.split(fp.select("0.weight")[:, :2])
    other = fp.flatten(mlp(dtype=torch.float32).to(device))
    torch.save(net.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return [trained(each, x) for each in (copy.deepcopy(net), through_torch_save(net), other)]


@feature
def editing_weights(device):
    net, x = small(device)
    layer = net.module[0]
    backup = layer.weight.data
    layer.weight.data = 2 * backup
    net.state_dict()["2.bias"].add_(1)
    return net(x), backup


SLICES = [
    fp.select("embed.weight")[[1, 4]],
    fp.select("conv.weight")[:2],
    fp.select("block.self_attn.in_proj_weight")[:, 1:3],
    fp.select("block.linear1.weight")[[0, 5, 9], [3, 0, 1]],
    "head.bias",
]


@feature(ordinary=lambda model: model, flat=fp.flatten)
def slices(device, prepare):
    model, tokens = mixed(device)
    base, model = copy.deepcopy(model), prepare(model)
    fp.split(model, *SLICES)
    state = trained(model, tokens)
    fp.load_delta(base, fp.delta(model))
    fp.merge(model)
    return state, list(base.parameters()), model(tokens)


@feature
def comparing_with_the_base(device):
    model, tokens = mixed(device)
    fp.split(model, *SLICES)
    trained(model, tokens)
    with torch.no_grad(), fp.base_weights(model):
        reference = model(tokens)
    return reference, model(tokens)


@feature
def slices_moved_later(device):
    model = Mixed()
    fp.split(model, *SLICES)
    return trained(model.to(device), torch.randint(7, (3, 5)).to(device))


@feature
def masked_gradients(device):
    net, x = small(device)
    net.mask_grad(fp.select("0.weight")[:, 1])
    return trained(net, x)


@feature
def masked_optimizer(device):
    net, x = small(device)
    optimizer = fp.MaskedOptimizer(net, torch.optim.AdamW, [fp.select("0.weight")[:, :2]], lr=0.01)
    trained(net, x, optimizer)
    optimizer.reselect([fp.select("0.weight")[:, 1:], "2.bias"])
    optimizer.load_state_dict(through_torch_save(optimizer.state_dict()))
    return trained(net, x, optimizer)


class Signs:
    def init(self, vector):
        return torch.zeros_like(vector)

    def step(self, vector, grad, state):
        return vector - 0.1 * (grad + state).tanh(), grad


def learned(value, net):
    return torch.tensor(value).to(net.flat_param.device).requires_grad_()


@feature(
    sgd=lambda net: fp.sgd(lambda step: 0.1 / (1 + step), momentum=0.9, nesterov=True),
    adam=lambda net: fp.adam(learned(0.01, net), (learned(0.9, net), learned(0.999, net)), eps_root=1e-4),
    adamw=lambda net: fp.clip(fp.adamw(0.01, amsgrad=True, eps_root=1e-4), 0.1),
    rmsprop=lambda net: fp.rmsprop(0.01, centered=True, eps_root=1e-4),
    grouped=lambda net: fp.grouped(
        net, [("2.weight", fp.muon(0.01)), (["*.bias", fp.select("0.weight")[:, 0]], fp.adam(0.01, eps_root=1e-4))]
    ),
    own=lambda net: Signs(),
)
def rules(device, make_rule):
    assert isinstance(Signs(), fp.Rule)
    net, x = small(device)
    return [meta_gradients(net, x, make_rule(net), mode=mode) for mode in ("full", "recompute")]


@feature(
    full={},
    first_order={"mode": "first_order"},
    recompute={"mode": "recompute", "snapshots": 2, "accumulate": 2, "offload": "cpu"},
)
def loops(device, options):
    model, tokens = mixed(device, checkpointed=True)
    net = fp.flatten(model)
    start, rate = moved(net), learned(0.1, net)

    def loss(w, batch):
        logits = fp.call(net, w, batch)
        return F.cross_entropy(logits.mT, batch), logits.mean()

    result = fp.unroll(loss, start, [tokens, tokens.flip(0), tokens.flip(1)], fp.sgd(rate), has_aux=True, **options)
    assert isinstance(result, fp.Unrolled)
    return result.vector, result.aux, torch.autograd.grad(probe(result.vector) + result.aux.sum(), [start, rate])


@feature
def masked_loop(device):
    net, x = small(device)
    return meta_gradients(net, x, fp.adam(0.01, eps_root=1e-4), mask=net.mask("2.*"), mode="recompute")


@feature(full="full", recompute="recompute")
def carried_statistics(device, mode):
    net, x = fp.flatten(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to(device)), torch.randn(3, 5, 3).to(device)

    def loss(w, x, buffers):
        return fp.call(net, w, x, buffers=buffers).sin().mean(), buffers

    result = fp.unroll(loss, net.flat_param, x, fp.sgd(0.1), carry=dict(net.module.named_buffers()), mode=mode)
    output = fp.call(net.eval(), result.vector, x[0], buffers=result.carry)
    return output, gradient(probe(output), net.flat_param)


@feature
def long_vector_in_a_folder(device):
    net, x = fp.flatten(mlp(200, 200, dtype=torch.float32).to(device)), torch.randn(2, 200).to(device)
    with tempfile.TemporaryDirectory() as folder:
        return meta_gradients(net, x, fp.adamw(0.01, eps_root=1e-4), mode="recompute", offload=folder)


@feature
def tasks_under_vmap(device):
    net, x = small(device)
    rule = fp.grouped(net, [("*", fp.adam(0.01, eps_root=1e-4))])

    def task(x):
        return fp.unroll(lambda w, _: fp.call(net, w, x).square().sum(), net.flat_param, range(2), rule).vector

    return gradient(probe(torch.vmap(task)(x)), net.flat_param)


@feature(cg={}, neumann={"solver": "neumann", "lr": 0.2})
def implicit(device, options):
    target = torch.randn(5).to(device).requires_grad_()

    def loss(w, target):
        return (w - target).square().sum() + w.square().sum()

    return gradient(probe(fp.implicit(loss, target.detach() / 2, target, tolerance=1e-4, **options)), target)


@feature(adamw=torch.optim.AdamW, nadam=torch.optim.NAdam, rprop=torch.optim.Rprop, asgd=torch.optim.ASGD)
def from_optimizer(device, kind):
    net, x = small(device)
    optimizer = kind([{"params": net.module[0].parameters()}, {"params": net.module[2].parameters()}], 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    rule, state = fp.from_optimizer(net, optimizer, scheduler, eps_root=1e-4)
    return meta_gradients(net, x, rule, state=state, accumulate=[1, 2], weight=torch.Tensor.detach)


@feature
def stored_run(device):
    net, x = small(device)
    batches = torch.randn(5, 4, 3).to(device).requires_grad_()
    arguments = lambda w, x: fp.call(net, w, x).sin().mean(), moved(net), batches, fp.adam(0.01, eps_root=1e-4)
    with tempfile.TemporaryDirectory() as folder:
        fp.StoredRun(folder, *arguments, every=2)
        run = fp.StoredRun(folder, *arguments, every=2)
        return run.vector, run.losses, run.grad(lambda w: fp.call(net, w, x).sum(0), [batches])


def clipped(native, grad_output, input, weight):
    return native(grad_output.clamp(-0.1, 0.1), input, weight)


@feature(
    feedback_alignment=lambda net: fp.feedback_alignment(
        net, "conv.weight", "head.weight", generator=torch.Generator()
    ),
    direct_feedback=lambda net: fp.direct_feedback(net, "block", generator=torch.Generator()),
    substitute=lambda net: fp.substitute(net, "conv.weight", forward=lambda w: fp.straight_through(w.sign(), w)),
    custom_backward=lambda net: fp.custom_backward(net, "conv.weight", "head.weight", rule=clipped),
)
def backward_rules(device, install):
    model, tokens = mixed(device)
    install(ordinary := copy.deepcopy(model))
    install(net := fp.flatten(model))
    return trained(net, tokens), trained(ordinary, tokens)


@feature
def a_handle_that_is_entered_after_a_move(device):
    model, tokens = mixed("cpu")
    with fp.feedback_alignment(model, "conv", "head") as handle:
        model(tokens)
    model.to(device)
    with handle:
        return trained(model, tokens.to(device))


@feature
def reparam_module(device):
    net, x = fp.compat.ReparamModule(mlp(dtype=torch.float32)).to(device), torch.randn(4, 3).to(device)
    vector = moved(net)
    with net.unflattened_param(vector):
        inside = net.module(x)
    return inside, gradient(probe(net(x, flat_param=vector)), vector)


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", FEATURES)
def test_it_equals_the_cpu(name, monkeypatch):
    def refuse_float64(operator, tensors):  # as MPS does
        assert not any(tensor.dtype == torch.float64 and not tensor.is_cpu for tensor in tensors), operator

    if simulator is not None:
        monkeypatch.setattr(simulator, "observers", [refuse_float64])
    assert_same_on_both(FEATURES[name])


@pytest.fixture
def group(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    backend = "cpu:gloo,cuda:nccl" if NAME == "cuda" else "cpu:gloo"
    dist.init_process_group(backend, (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_a_loop_with_a_group_equals_the_cpu(group, mode):
    def run(device):
        net, x = small(device)
        return meta_gradients(net, x, fp.clip(fp.adam(0.01, eps_root=1e-4), 0.1), mode=mode, group=group)

    assert_same_on_both(run)


def test_every_public_name_is_used_here():
    used = set(re.findall(r"\bfp\.(\w+)", inspect.getsource(sys.modules[__name__])))
    assert set(fp.__all__) <= used


def test_a_planted_cpu_tensor_is_caught():
    def forgets_the_device(device):
        net, x = small(device)
        return net(x) + torch.ones(2)

    with pytest.raises(RuntimeError, match="same device"):
        assert_same_on_both(forgets_the_device)
    with pytest.raises(AssertionError):
        assert_same_on_both(lambda device: small(device)[1].cpu())
