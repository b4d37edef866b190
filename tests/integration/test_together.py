"""The features in any order, against a plain twin."""

import copy
import gc
import io
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    assert_same_state,
    elsewhere,
    join,
    load,
    mlp,
    normed,
    pair,
    plain_gradient,
    probe,
    randn,
    through_torch_save,
    trainable,
)
from tests.zoo import Checkpointed, First

SELECTORS = st.sampled_from(
    ["*", "3", "*.bias", fp.select("0.weight")[1:3], fp.select("*.weight")[[1, 0]], fp.select("3.weight")[:, ::2]]
)
LAYERS, KEYS = st.sampled_from([0, 1, 3]), st.sampled_from(["weight", "bias"])
# What people do to one parameter. Each takes its layer and its key.
EDITS = [
    lambda layer, key: setattr(getattr(layer, key), "data", torch.randn_like(getattr(layer, key))),
    lambda layer, key: setattr(getattr(layer, key), "data", getattr(layer, key).data.flip(0)),
    lambda layer, key: getattr(layer, key).data.clamp_(-0.2, 0.2),
    lambda layer, key: nn.init.uniform_(getattr(layer, key)[1:].detach()),
    lambda layer, key: nn.init.normal_(getattr(layer, key)),
    lambda layer, key: layer.reset_parameters(),
    lambda layer, key: layer.load_state_dict({key: torch.randn_like(getattr(layer, key))}, False, True),
    lambda layer, key: layer.half().to(layer.kind),
]
REFUSED = [
    lambda layer, key: setattr(getattr(layer, key), "data", torch.ones(9)),
    lambda layer, key: getattr(layer, key).requires_grad_(not getattr(layer, key).requires_grad),
    lambda layer, key: getattr(layer, key).register_hook(print),
    lambda layer, key: setattr(layer, key, nn.Parameter(getattr(layer, key) + 1)),
    lambda layer, key: layer.load_state_dict({key: getattr(layer, key).bfloat16()}, False, True),
    lambda layer, key: layer.to("meta"),
]


def double_output(layer, args, output):
    return 2 * output


def fail(*_):
    raise KeyboardInterrupt


class Together(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.twin = pair(normed())
        self.layers = self.net.module  # kept, because asking for it again brings everything up to date
        self.backup = None
        self.optimizer, self.handle = None, None
        self.split_mask = self.optimizer_mask = self.grad_mask = None

    @initialize(watched=st.booleans())
    def start(self, watched):
        self.watched = watched  # looking brings everything up to date, which could hide a fault

    def batch(self):
        return randn(6, 3).to(self.twin[0].weight)

    def output_of(self, twin, x):
        if self.handle is None:
            return twin(x)
        hidden, last = twin[:3](x), twin[3]
        through_signs = hidden @ last.weight.detach().sign().T
        return last(hidden.detach()) + (through_signs - through_signs.detach())

    @rule()
    def flatten_again(self):
        self.net = fp.flatten(self.net.unflatten())
        self.optimizer = self.handle = self.split_mask = self.grad_mask = None

    @rule(selector=SELECTORS)
    def split(self, selector):
        self.net.split(selector)
        self.split_mask = self.net.mask(selector)

    @rule()
    def merge(self):
        self.net.merge()
        self.split_mask = None

    @precondition(lambda self: self.split_mask is None)
    @rule(selector=SELECTORS)
    def mask_grad(self, selector):
        self.net.mask_grad(selector)
        self.grad_mask = self.net.mask(selector)

    @precondition(lambda self: self.split_mask is None)
    @rule(selector=SELECTORS)
    def reselect(self, selector):
        self.optimizer = self.optimizer or fp.MaskedOptimizer(self.net, torch.optim.SGD, ["*"], lr=0.1)
        self.optimizer.reselect([selector])
        self.optimizer_mask = self.net.mask(selector)

    @rule()
    def toggle_substitute(self):
        self.handle = self.handle.remove() if self.handle else fp.substitute(self.net, "3", backward=torch.sign)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]), inner=st.booleans())
    def to(self, dtype, inner):
        (self.layers if inner else self.net).to(dtype), self.twin.to(dtype)
        self.backup = None

    @rule(
        edits=st.lists(st.tuples(st.sampled_from(EDITS), LAYERS, KEYS), min_size=1, max_size=3), seed=st.integers(0, 9)
    )
    def edit(self, edits, seed):
        for model in (self.layers, self.twin):
            torch.manual_seed(seed)
            for edit, index, key in edits:
                model[index].kind = model[index].weight.dtype
                edit(model[index], key)

    @precondition(lambda self: self.split_mask is None)  # during a split, the layers have ordinary parameters
    @rule(change=st.sampled_from(REFUSED), index=LAYERS, key=KEYS)
    def be_refused(self, change, index, key):
        with pytest.raises((RuntimeError, ValueError), match="flat"):
            change(self.layers[index], key), self.net.state_dict()

    @rule(index=LAYERS)
    def swap_weights_in_or_out(self, index):
        if self.backup is None:
            self.backup = index, [model[index].weight.data for model in (self.layers, self.twin)]
            values = [torch.full_like(self.twin[index].weight, 0.3) for _ in range(2)]
        else:
            (index, values), self.backup = self.backup, None
        self.layers[index].weight.data, self.twin[index].weight.data = values

    @rule(assign=st.booleans())
    def edit_the_vector(self, assign):
        values = 0.9 * join(self.twin.parameters()).detach()
        load(self.twin, values)
        if assign:
            self.net.flat_param.data = values
        else:
            self.net.flat_param.detach().copy_(values)
        if self.split_mask is not None:  # the vector is then a copy, and the layers get its values at a use of net
            list(self.net.parameters())

    @rule()
    def edit_what_trains(self):
        if self.split_mask is not None:  # a leaf is a plain Parameter, which does not see an edit of its weight at once
            self.net.state_dict()
        for parameter in trainable(self.net):
            parameter.data = parameter.data + 0.25
        load(self.twin, join(self.twin.parameters()) + 0.25 * (1 if self.split_mask is None else self.split_mask))

    @rule(mode=st.booleans())
    def switch_mode(self, mode):
        self.net.train(mode), self.twin.train(mode)

    @precondition(lambda self: not self.twin[2]._forward_hooks)
    @rule()
    def hook(self):
        self.layers[2].register_forward_hook(double_output), self.twin[2].register_forward_hook(double_output)

    @rule()
    def copy_the_layers(self):
        other, twin = copy.deepcopy(self.layers), copy.deepcopy(self.twin)
        if self.split_mask is not None:
            fp.merge(other)
        x = self.batch()  # the copy keeps the backward rule
        assert_close(plain_gradient(other, probe(other(x))), plain_gradient(twin, probe(self.output_of(twin, x))))

    @rule(index=LAYERS, supplied=st.booleans())
    def fail_halfway(self, index, supplied):
        x = self.batch()
        with self.layers[index].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
            fp.call(self.net, elsewhere(self.net), x) if supplied else self.net(x)
        with self.twin[index].register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
            fail() if supplied else self.twin(x)

    @rule(index=LAYERS)
    def fail_halfway_through_loading(self, index):
        state = normed().state_dict()
        for model, layers in ((self.net, self.layers), (self.twin, self.twin)):
            with layers[index].register_load_state_dict_post_hook(fail), pytest.raises(KeyboardInterrupt):
                model.load_state_dict(state, strict=False)

    @rule(duplicate=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save]))
    def copy(self, duplicate):
        if self.optimizer and self.split_mask is not None:
            with pytest.raises(RuntimeError, match="this model is split"):
                pickle.dumps(self.optimizer)
            self.optimizer = None
        original = self.net
        self.net, self.optimizer, self.handle = duplicate((self.net, self.optimizer, self.handle))
        original.flat_param.data.zero_()
        self.layers = self.net.module

    @rule()
    def save_and_load(self):
        file = io.BytesIO()
        torch.save(self.net.state_dict(), file)
        self.net.load_state_dict(normed().state_dict(), strict=False)
        self.net.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    @rule()
    def call(self):
        vector, x = elsewhere(self.net), self.batch()
        assert_close(fp.call(self.net, vector, x), load(copy.deepcopy(self.twin), vector)(x))

    @rule()
    def fail(self):
        with pytest.raises(RuntimeError):
            self.net(randn(2, 9))
        with pytest.raises(ValueError, match="overlap"):
            self.net.split("0", "*")

    @rule()
    def step(self):
        x, masks = self.batch(), [self.split_mask]
        optimizer = torch.optim.SGD(trainable(self.net), lr=0.1)
        if self.split_mask is None:
            masks = [self.grad_mask, self.optimizer_mask if self.optimizer else None]
            optimizer = self.optimizer or optimizer
        optimizer.zero_grad()
        probe(self.net(x)).backward()
        optimizer.step()
        grad = plain_gradient(self.twin, probe(self.output_of(self.twin, x)))
        for mask in masks:
            grad = grad if mask is None else grad * mask
        load(self.twin, join(self.twin.parameters()) - 0.1 * grad)
        assert_close(self.net.state_dict(), self.twin.state_dict(), rtol=1e-4, atol=1e-5)
        self.twin.load_state_dict(self.net.state_dict())  # so that rounding does not build up

    @invariant()
    def after_each_action(self):
        if self.watched:
            self.equals_the_twin()

    def teardown(self):
        self.equals_the_twin()

    def equals_the_twin(self):
        assert_same_state(self.net, self.twin)
        assert_close(self.net.flat_param, join(self.twin.parameters()))
        weights = dict(self.layers.named_parameters())
        assert_close([weights[name] for name in self.net.layout.shapes], list(self.twin.parameters()))
        shared = {id(p) for p in weights.values()} & {id(p) for p in self.net.parameters()}
        assert len(shared) == (0 if self.split_mask is None else len(weights))


TestTogether = Together.TestCase
TestTogether.settings = settings(stateful_step_count=40)


def test_unflatten_keeps_what_was_just_assigned_to_the_vector():
    net = fp.flatten(mlp())
    values = elsewhere(net).detach()
    nn.utils.vector_to_parameters(values, net.parameters())
    assert_close(join(net.unflatten().parameters()), values)


def test_a_split_that_has_ended_is_no_concern_of_other_optimizers():
    net = fp.flatten(mlp())
    net.split(fp.select("0.weight")[:1])
    ended = net._runner.split  # as a traceback would keep it
    net.merge()
    optimizer = torch.optim.SGD(mlp().parameters(), 0.5)
    optimizer.load_state_dict(torch.optim.SGD(mlp().parameters(), 0.25).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.25, ended


def calling(net, x):
    return lambda: torch.autograd.grad(fp.call(net, net.flat_param * 2, x).sum(), trainable(net))


def unrolling(net, x, backward=True, **options):
    def run():
        adapted = fp.unroll(lambda w, x: fp.call(net, w, x).sin().sum(), net.flat_param, [x, x], fp.sgd(), **options)
        return backward and torch.autograd.grad(adapted.vector.sum(), trainable(net))

    return run


def prepared(change):
    net = fp.flatten(mlp())
    change(net)
    return lambda: torch.autograd.grad(net(randn(2, 3)).sum(), trainable(net))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: calling(fp.flatten(normed()), x),
        lambda x: calling(fp.flatten(First(torch.nn.GRU(3, 2).double())), x),
        lambda x: calling(fp.flatten(Checkpointed()), x),
        lambda x: unrolling(fp.flatten(mlp()), x),
        lambda x: unrolling(fp.flatten(mlp()), x, mode="recompute"),
        lambda x: unrolling(fp.flatten(mlp()), x, mode="recompute", backward=False),
        lambda x: prepared(lambda net: net.split(fp.select("*.weight")[[1, 0]])),
        lambda x: prepared(fp.feedback_alignment),
        lambda x: prepared(lambda net: fp.direct_feedback(net, "1")),
    ],
    ids=["call", "rnn", "checkpoint", "unroll", "recompute", "abandoned", "split", "feedback", "direct"],
)
def test_nothing_leaks_with_the_collector_off(make, slow):
    def alive():
        return sum(
            issubclass(type(o), torch.Tensor) or "flatparam" in str(type(o).__module__) for o in gc.get_objects()
        )

    run = make(randn(4, 3))
    run()
    gc.disable()
    try:
        before = alive()
        for _ in range(1000 if slow else 30):
            run()
        assert alive() <= before
    finally:
        gc.enable()
