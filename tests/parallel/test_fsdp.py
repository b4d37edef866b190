"""A split model under FSDP2 on two and three gloo ranks, against one process. DDP's selections are checked here too."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flatparam as fp
from tests.helpers import assert_identical, trainable
from tests.launch import on_ranks

pytestmark = pytest.mark.xdist_group("fsdp")
BATCHES = torch.randint(11, (8, 6, 4), generator=torch.Generator().manual_seed(0))
# Each pair has the same shapes, so that reselect can go from one to the other.
INDICES = {
    "rows": (slice(1, 5), [6, 0, 2, 3]),
    "columns": ((..., slice(2, 4)), (..., [3, 6])),
    "scattered": (([6, 0, 3], [1, 5, 5]), ([3, 2, 6], [5, 0, 0])),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(7), nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x):
        # The second layer is never called, and __torch_function__ does not see this use of its weight.
        hidden = self.first(self.norm(x)).tanh()
        return x + torch.vmap(lambda row: hidden @ row, out_dims=-1)(self.second.weight)


class Model(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks, self.head = nn.Embedding(11, 7), nn.ModuleList([Block(), Block()]), nn.Linear(7, 11)
        self.head.weight = self.embed.weight
        self.to(dtype)

    def forward(self, tokens):
        x = self.blocks[0](self.embed(tokens))
        return self.head(checkpoint(self.blocks[1], x, use_reentrant=False)).sin().mean()


def selectors(index):
    return [fp.select(name)[index] for name in ("embed.weight", "*.first.weight", "*.second.weight")] + [
        fp.select("*.norm.weight")[2:5],
        "*.first.bias",
    ]


def shard(model, **options):
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*getattr(model, "blocks", ()), model):
            fully_shard(module, mesh=mesh, **options)
    return model


def split(index=INDICES["columns"][1], **options):
    fp.split(model := Model(), *selectors(index))
    return shard(model, **options)


def share(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else batch


def train(model, optimizer, batches=BATCHES[:3]):
    for batch in batches:
        optimizer.zero_grad()
        model(share(batch)).backward()
        optimizer.step()
        with torch.no_grad():
            model(share(batch))  # the root then holds gathered copies
    return whole(model.state_dict())


def whole(tensors):
    return {key: t.full_tensor() if isinstance(t, DTensor) else t.clone() for key, t in tensors.items()}


def adam(model):
    return torch.optim.Adam(trainable(model), 0.05)


def training(folder, kind, **options):
    model = split(INDICES[kind][0], **options)
    return train(model, adam(model))


def updates_by_hand(folder):
    model = split()
    leaves = trainable(model)
    for batch in BATCHES[:3]:
        model.zero_grad()
        model(share(batch)).backward()
        for leaf in leaves:
            leaf.data.sub_(leaf.grad)
    return whole(model.state_dict())


def reselecting(folder, kind):
    def start():
        optimizer = fp.MaskedOptimizer(model := Model(), torch.optim.Adam, selectors(INDICES[kind][0]), lr=0.05)
        shard(model)
        leaves = {p for name, p in model.named_parameters() if "_slice" in name}
        assert leaves <= {p for group in optimizer.param_groups for p in group["params"]}
        return model, optimizer

    model, optimizer = start()
    train(model, optimizer)
    optimizer.reselect(selectors(INDICES[kind][1]))
    train(model, optimizer, BATCHES[3:5])
    resumed, resumed_optimizer = start()
    fp.load_delta(resumed, fp.delta(model))
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    end = train(model, optimizer, BATCHES[5:])
    assert_identical(train(resumed, resumed_optimizer, BATCHES[5:]), end)
    return end


def checkpointing(folder, in_place):
    """With its helpers, and by loading into the tensors of a ``state_dict`` alone."""
    model, resumed = split(), split()
    optimizer, resumed_optimizer = adam(model), adam(resumed)
    train(model, optimizer)
    path = folder / f"checkpoint {in_place}"
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    loaded = dict(zip("mo", get_state_dict(resumed, resumed_optimizer), strict=True))
    dcp.load(loaded, checkpoint_id=path)
    if in_place:
        resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    else:
        set_state_dict(resumed, resumed_optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    end = train(model, optimizer, BATCHES[3:])
    assert_identical(train(resumed, resumed_optimizer, BATCHES[3:]), end)
    return end


def deltas(folder):
    model = split(INDICES["scattered"][0])
    end = train(model, adam(model))
    model(share(BATCHES[0]))
    delta = fp.delta(model)
    assert {type(value) for value in delta.values()} == {torch.Tensor}
    for target in (Model(), shard(Model()), split()):
        with torch.no_grad():
            target(share(BATCHES[0]))
        undo = fp.load_delta(target, delta)
        assert_identical(whole(target.state_dict()), end)
        fp.load_delta(target, undo)
        assert_identical(whole(target.state_dict()), whole(Model().state_dict()))
    return {key: value for key, value in delta.items() if key != "flatparam_delta"}


def with_ignored_weights(folder, kind):
    optimizer = fp.MaskedOptimizer(model := Model(), torch.optim.Adam, selectors(INDICES[kind][0]), lr=0.05)
    shard(model, ignored_params={p for p in model.parameters() if not p.requires_grad})
    train(model, optimizer)
    optimizer.reselect(selectors(INDICES[kind][1]))
    end = train(model, optimizer, BATCHES[3:5])
    fp.load_delta(base := Model(), fp.delta(model))
    assert_identical(whole(base.state_dict()), end)
    return end


def base_weights(folder, context):
    model = split()
    optimizer = adam(model)
    for batch in BATCHES[:3]:
        optimizer.zero_grad()
        output = model(share(batch))
        with context(), fp.base_weights(model):
            assert_close(model(share(batch)), Model()(share(batch)).detach())
        output.backward()
        optimizer.step()
    return whole(model.state_dict())


def quantised(folder):
    from tests.split.test_quantised import FIRST, X, pair

    model, _ = pair("nf4")
    optimizer = fp.MaskedOptimizer(model, torch.optim.SGD, [FIRST[:3], "2.bias"], lr=0.1)
    shard(model, ignored_params={p for p in model.parameters() if not p.requires_grad})
    for first in (1, 2):
        optimizer.zero_grad()
        model(share(X.flatten(0, 1))).sin().mean().backward()
        optimizer.step()
        optimizer.reselect([FIRST[first : first + 3], "2.bias"])
    return {key: value for key, value in fp.delta(model).items() if key.endswith("values")}


def backward_rules(folder, is_split):
    model = Model()
    if is_split:
        fp.split(model, *selectors(INDICES["rows"][0]))
    fp.feedback_alignment(model, "*.first", "head", generator=torch.Generator())
    fp.substitute(model, "*.second.weight", forward=torch.tanh)
    return train(shard(model), adam(model))


SCENARIOS = {
    **{kind: partial(training, kind=kind) for kind in INDICES},
    **{f"reselecting {kind}": partial(reselecting, kind=kind) for kind in INDICES},
    "no resharding": partial(training, kind="rows", reshard_after_forward=False),
    "updates by hand": updates_by_hand,
    "checkpoint": partial(checkpointing, in_place=False),
    "checkpoint, in place": partial(checkpointing, in_place=True),
    "deltas": deltas,
    **{f"ignored weights, {kind}": partial(with_ignored_weights, kind=kind) for kind in INDICES},
    "base weights": partial(base_weights, context=torch.no_grad),
    "base weights, with grad": partial(base_weights, context=torch.enable_grad),
    "quantised": quantised,
    "backward rules": partial(backward_rules, is_split=False),
    "backward rules, split": partial(backward_rules, is_split=True),
}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(120, 120) for _ in range(4)))


def from_meta():
    """Split and sharded with no memory, and then loaded."""
    with torch.device("meta"):
        model = layers()
    results = []
    for each in (model, layers()):
        fp.split(each, fp.select("*.weight")[:, :3])
        shard(each)
        if each is model:
            model.to_empty(device="cpu").load_state_dict(shard(layers()).state_dict())
        optimizer = adam(each)
        each(torch.ones(120)).square().sum().backward()
        optimizer.step()
        results.append(whole(each.state_dict()))
    return results


def in_mixed_precision():
    """The oracle is the plain model, sharded alike, with its gradient masked."""
    results = []
    for is_split in (True, False):
        model = layers()
        fp.split(model, fp.select("*.weight")[:, :3] if is_split else "*.weight")
        shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer = torch.optim.SGD(trainable(model), 1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(1, 120)).square().sum().backward()
            for weight in () if is_split else trainable(model):
                weight.grad.to_local()[:, 3:] = 0
            optimizer.step()
        results.append({key: value - layers().state_dict()[key] for key, value in whole(model.state_dict()).items()})
    return results


def costs():
    """The backward pass's operations, and the share of the weights' memory that this rank keeps."""

    def tensor_bytes():
        gc.collect()
        tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor) and type(t) is not DTensor]
        with torch._C.DisableTorchFunctionSubclass():
            storages = [t.untyped_storage() for t in tensors if t.is_cpu and t.layout == torch.strided]
        return sum({storage._cdata: storage.nbytes() for storage in storages}.values())

    before, model = tensor_bytes(), layers()
    size = sum(p.nbytes for p in model.parameters())
    fp.split(model, fp.select("*.weight")[:, :1])
    for layer in model:
        shard(layer)
    optimizer = adam(shard(model))
    loss = model(torch.ones(2, 120)).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    optimizer.step()
    return counter.get_total_flops(), (tensor_bytes() - before) / size


def message_of(action):
    try:
        action()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return "no error"


def refusals():
    rank = dist.get_rank()

    def differing(index, prepare=lambda model: model):
        fp.split(model := prepare(layers()), index)
        return model

    def reselect(wrap, selector):
        optimizer = fp.MaskedOptimizer(model := layers(), torch.optim.SGD, [fp.select("0.weight")[:3]])
        wrapper = wrap(model)
        optimizer.reselect([selector])
        wrapper(torch.ones(120))

    def whole_tensors():
        model = differing(f"{rank}.weight")
        for layer in model:
            shard(layer)
        shard(model)(torch.ones(120))

    def with_stale_leaves():
        optimizer = torch.optim.SGD(fp.split(model := layers(), fp.select("0.weight")[:3]))
        shard(model)
        optimizer.step()

    own_rows = fp.select("0.weight")[rank : rank + 3]
    actions = {
        "different selections": [
            lambda: shard(differing(own_rows)),
            lambda: shard(differing(fp.select("0.weight")[: rank + 1])),
            whole_tensors,
            lambda: DistributedDataParallel(differing(own_rows)),
            lambda: DistributedDataParallel(differing(own_rows, fp.flatten)),
            lambda: DistributedDataParallel(differing(f"{rank}.weight")),
            lambda: reselect(shard, own_rows),
            lambda: reselect(DistributedDataParallel, own_rows),
        ],
        "before fully_shard": [
            lambda: fp.split(shard(layers()), fp.select("0.weight")[:3]),
            lambda: reselect(shard, fp.select("0.weight")[:4]),
            with_stale_leaves,
        ],
        "wrap the model again": [lambda: reselect(DistributedDataParallel, fp.select("0.weight")[:4])],
        "load one into a new model": [lambda: fp.merge(split()), lambda: reselect(shard, "1.weight")],
        "only by rows": [
            lambda: shard(differing(fp.select("0.weight")[:6]), shard_placement_fn=lambda p: Shard(p.dim() - 1))
        ],
    }
    return {expected: list(map(message_of, each)) for expected, each in actions.items()}


def base_under_ddp():
    """Each rank starts with other weights, and gets the first rank's."""
    torch.manual_seed(dist.get_rank())
    model, x = nn.Linear(3, 4), torch.ones(3)
    before = model(x).detach()
    optimizer = torch.optim.SGD(fp.split(model, fp.select("weight")[:2]), 0.1)
    wrapper = DistributedDataParallel(model)
    wrapper(x).sum().backward()
    optimizer.step()
    with torch.no_grad(), fp.base_weights(wrapper):
        reference = wrapper(x)
    return before, reference, fp.delta(wrapper)


def main(folder):
    results = {"costs": costs(), "ddp": base_under_ddp()} | {
        name: scenario(folder) for name, scenario in SCENARIOS.items()
    }
    return results | {"meta": from_meta(), "mixed precision": in_mixed_precision(), "refusals": refusals()}


@pytest.fixture(scope="module", params=[pytest.param(2, marks=pytest.mark.slow), 3])  # three give uneven shards
def ranks(request, tmp_path_factory):
    return on_ranks("tests.parallel.test_fsdp", request.param, tmp_path_factory.mktemp("fsdp"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")  # DCP's, in one process
@pytest.mark.parametrize("name", SCENARIOS)
def test_ranks_equal_each_other_and_one_process(ranks, name, tmp_path):
    assert_identical(ranks[0][name], ranks[-1][name])
    assert_close(ranks[0][name], SCENARIOS[name](tmp_path))


def test_a_model_that_starts_on_the_meta_device(ranks):
    assert_identical(*ranks[0]["meta"])


def test_mixed_precision_keeps_small_steps(ranks):
    found, expected = ranks[0]["mixed precision"]
    assert expected["3.weight"][:, :3].abs().mean() > 1e-7
    assert_close(found, expected, rtol=0.02, atol=2e-8)


def test_no_dense_gradient_and_a_share_of_the_memory(ranks):
    for rank in ranks:
        flops, share_of_memory = rank["costs"]
        assert flops == 3 * 2 * 2 * 120 * 120 + 4 * 2 * 2 * 120  # the inputs' gradients, and the columns'
        assert 1 / len(ranks) <= share_of_memory <= 1 / len(ranks) + 0.1


def test_refusals(ranks):
    for rank in ranks:
        for expected, messages in rank["refusals"].items():
            assert [message for message in messages if expected not in message] == []


def test_under_ddp_all_ranks_have_the_first_ranks_base(ranks):
    first, _, delta = ranks[0]["ddp"]
    assert_identical(ranks[-1]["ddp"][1:], (first, delta))
