"""Backward rules on a module that has not been flattened."""

import copy
import functools
import gc
import inspect
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.backward.oracles import RULES, expected, gradients, model
from tests.helpers import (
    Tied,
    assert_identical,
    compilers_warnings,
    elsewhere,
    gradient,
    probe,
    randn,
    through_torch_save,
    train,
)
from tests.parallel.devices import data_parallel, stand_in

X = torch.linspace(-1, 2, 12, dtype=torch.float64).view(4, 3).sin()
every_rule = pytest.mark.parametrize("rule", RULES)
weight_rules = pytest.mark.parametrize("rule", ["feedback", "binary", "custom"])


def ruled(rule):
    RULES[rule](module := model())
    return module


def assert_follows(rule, module, run=None):
    assert_close(gradients(module, probe((run or module)(X))), expected(rule, module.state_dict(), X))


@every_rule
@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m(x),
        lambda m, x: m(input=x),
        lambda m, x: m.forward(x),
        lambda m, x: nn.Sequential(m)(x),
        lambda m, x: checkpoint(m, x, use_reentrant=False),
        lambda m, x: torch.vmap(m)(torch.stack([2 * x, x]))[1],
    ],
    ids=["call", "keyword", "forward", "new parent", "checkpoint", "vmap"],
)
def test_holds_for(rule, run):
    module = ruled(rule)
    assert_follows(rule, module, functools.partial(run, module))


@every_rule
def test_holds_under_functional_call(rule):
    module = ruled(rule)
    weights = {name: p.detach() + 0.1 * torch.randn_like(p) for name, p in module.named_parameters()}
    found = func.grad(lambda w: probe(func.functional_call(module, w, X)))(weights)
    assert_close(found, expected(rule, module.state_dict() | weights, X))


@weight_rules
def test_holds_when_the_layers_are_called_one_by_one(rule):
    """As in a LightningModule's training_step."""
    module = ruled(rule)
    assert_follows(rule, module, lambda x: module[2:](module[1](module[0].forward(x))))


def test_direct_feedback_refuses_a_backward_pass_through_a_part():
    module = ruled("direct")
    features = module[:2](X)
    assert_identical(features, model()[:2](X))
    with pytest.raises(RuntimeError, match="only a part of that module was called"):
        features.sum().backward()


def test_direct_feedback_on_a_part_of_a_model_with_other_rules():
    inner = ruled("direct")
    outer = nn.Sequential(inner, nn.Linear(2, 2, bias=False).double())
    fp.substitute(outer, "1", backward=torch.eye(2))
    found = gradients(inner, probe(outer(X)) + probe(outer(X)))
    assert_close(found, {name: 2 * each for name, each in expected("direct", inner.state_dict(), X).items()})


def reloaded(module, rule):
    other = ruled(rule)
    for buffer in other.buffers():
        buffer.zero_()
    other.load_state_dict(module.state_dict())
    return other


def cloned_by_hand(module):
    """As learn2learn's ``clone_module`` makes it."""
    clone = copy.copy(module)
    clone._parameters = {key: nn.Parameter(p.detach().clone()) for key, p in module._parameters.items()}
    clone._modules = {key: cloned_by_hand(child) for key, child in module._modules.items()}
    return clone


@every_rule
@pytest.mark.parametrize("copier", [copy.deepcopy, through_torch_save, cloned_by_hand, reloaded])
def test_a_copy_follows_the_rule_with_its_own_weights(rule, copier):
    module = ruled(rule)
    other = copier(module, rule) if copier is reloaded else copier(module)
    with torch.no_grad():
        other[2].weight.neg_()
    assert_follows(rule, other)
    assert_follows(rule, module)


def test_a_copy_whose_call_failed_does_not_replace_the_original():
    module = ruled("binary")
    clone = cloned_by_hand(module)
    clone[0].weight.data.neg_()
    with clone.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        clone(X)
    assert_follows("binary", module)


def test_a_copy_of_one_layer_keeps_its_rule():
    module, x, error = ruled("feedback"), randn(3, 5).requires_grad_(), randn(3, 4)
    layer = through_torch_save(module[2])
    assert_close(torch.autograd.grad(layer(x), x, error)[0], error @ module[2].weight_backward)


def test_a_tied_head_that_is_called_alone():
    module, hidden, error = Tied(), randn(3, 4).requires_grad_(), randn(3, 7)
    fp.feedback_alignment(module)
    for each in (module, copy.deepcopy(module).float().double()):
        assert_close(torch.autograd.grad(each.head(hidden), hidden, error)[0], error @ each.embed.weight_backward)


def test_a_layer_that_is_wrapped_afterwards_keeps_its_rule():
    """As peft wraps it."""
    module = ruled("feedback")
    wanted = expected("feedback", module.state_dict(), X)["0.weight"]
    module[2] = nn.Sequential(module[2])
    assert_close(gradient(probe(module(X)), module[0].weight), wanted)


def test_a_weight_that_its_parent_uses():
    layer, x = nn.TransformerEncoderLayer(4, 2, 4, 0.0).double(), randn(3, 1, 4)
    fp.substitute(layer, "self_attn.out_proj", backward=torch.zeros_like)
    assert not gradient(probe(layer(x)), layer.self_attn.in_proj_weight).any()


@every_rule
def test_holds_under_data_parallel(rule, monkeypatch):
    stand_in(monkeypatch)
    module = ruled(rule)
    assert_follows(rule, module, data_parallel(module, 2))


def test_each_replica_computes_with_its_own_weights(monkeypatch):
    class CallsForward(nn.Sequential):
        def forward(self, x):
            return self[0].forward(x)

    stand_in(monkeypatch, scale=lambda device: device + 1)
    module = CallsForward(nn.Linear(3, 2).double())
    wanted = data_parallel(module, 2)(X)
    fp.feedback_alignment(module)
    assert_identical(data_parallel(module, 2)(X), wanted)


@weight_rules
def test_a_part_that_is_under_data_parallel(rule, monkeypatch):
    stand_in(monkeypatch)
    module = ruled(rule)
    wanted = expected(rule, module.state_dict(), X)["0.weight"]
    module[2] = data_parallel(module[2], 2)
    assert_close(gradient(probe(module(X)), module[0].weight), wanted)


@every_rule
@pytest.mark.parametrize("order", ["rule, split", "split, rule", "split, flatten, rule", "rule, split, flatten"])
def test_holds_with_a_split(rule, order):
    net = module = model()
    for action in order.split(", "):
        if action == "split":
            fp.split(module, fp.select("0.weight")[:2], fp.select("2.weight")[:, [0, 3]])
        elif action == "flatten":
            net = fp.flatten(module)
        else:
            RULES[rule](net)
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 1)
    for _ in range(2):
        wanted = copy.deepcopy(net.state_dict())
        dense = expected(rule, wanted, X)
        wanted["0.weight"][:2] -= dense["0.weight"][:2]
        wanted["2.weight"][:, [0, 3]] -= dense["2.weight"][:, [0, 3]]
        optimizer.zero_grad()
        probe(net(X)).backward()
        optimizer.step()
        assert_close(net.state_dict(), wanted)


def test_a_split_and_flattened_model_with_a_supplied_vector():
    module = model()
    fp.split(module, fp.select("2.weight")[:1])
    net = fp.flatten(module)
    RULES["binary"](net)
    vector, state = elsewhere(net, 1), copy.deepcopy(net.state_dict())
    state["2.weight"][0] = vector.detach()
    assert_close(gradient(probe(fp.call(net, vector, X)), vector), expected("binary", state, X)["2.weight"][0])


@every_rule
def test_a_rule_outlasts_flatten_and_unflatten(rule):
    module = ruled(rule)
    net = fp.flatten(module)
    vector = elsewhere(net)
    wanted = expected(rule, net.state_dict() | net.layout.unpack(vector.detach()), X)
    assert_close(net.layout.unpack(gradient(probe(fp.call(net, vector, X)), vector)), wanted)
    assert_follows(rule, net.unflatten())


def test_the_module_inside_a_flat_model_computes_with_the_substitute():
    module = model()
    net = fp.flatten(module)
    RULES["binary"](net)
    with torch.no_grad():
        assert_identical(module(X), net(X))
    with pytest.raises(RuntimeError, match=r"outside net\.flat_param"):
        module(X).sum().backward()


@compilers_warnings
@pytest.mark.parametrize("what", ["module", "function", "flat"])
def test_a_rule_that_comes_after_compiling(what):
    torch.compiler.reset()
    module = model()
    net = fp.flatten(module) if what == "flat" else module
    compiled = torch.compile(net if what == "module" else lambda x: net(x) + 1, backend="aot_eager")
    leaf = net.flat_param if what == "flat" else module[0].weight
    plain = gradient(probe(compiled(X)), leaf)
    with RULES["feedback"](net):
        wanted = expected("feedback", net.state_dict(), X)["0.weight"]
        assert_close(gradient(probe(compiled(X)), leaf).flatten()[:15], wanted.flatten())
    assert_close(gradient(probe(compiled(X)), leaf), plain)


class Checkpointing(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@every_rule
@pytest.mark.parametrize("where", ["around", "inside", "flat"])
def test_a_checkpoint_keeps_the_rules_of_its_forward_pass(rule, where):
    module = model() if where == "around" else Checkpointing(*model())
    net = fp.flatten(module) if where == "flat" else module
    run = {
        "around": lambda: checkpoint(module, X, use_reentrant=False),
        "inside": lambda: module(X),
        "flat": lambda: fp.call(net, net.flat_param, X),
    }[where]
    plain = gradients(net, probe(run()))
    with RULES[rule](net) as handle:
        wanted, with_rule = gradients(net, probe(run())), probe(run())
    without_rule = probe(run())
    assert_identical(gradients(net, with_rule), wanted)
    assert not list(net.buffers())
    with handle:
        assert_identical(gradients(net, without_rule), plain)
        assert_identical(gradients(net, probe(run())), wanted)


FIRST_RULE_AFTER_A_CHECKPOINT = """
import torch, torch.utils.checkpoint, flatparam as fp
model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1)), torch.randn(4, 3)
wanted = torch.autograd.grad(model(x).sum(), model[0].weight)
loss = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum()
fp.substitute(model, "*.weight", forward=torch.neg)
torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight), wanted)
"""


def test_a_checkpoint_from_before_the_first_rule_of_a_process_runs_again_without_it():
    subprocess.run([sys.executable, "-c", FIRST_RULE_AFTER_A_CHECKPOINT], check=True, cwd=Path(__file__).parents[2])


def test_export_says_to_remove_the_rule():
    with pytest.raises(AttributeError, match=r"first call remove\(\)"):
        torch.export.export(ruled("binary"), (X,))


def attributes(module):
    return [{key: copy.copy(v) if isinstance(v, dict) else v for key, v in vars(m).items()} for m in module.modules()]


def test_remove_leaves_no_trace():
    module = model()
    module[2].forward = functools.partial(nn.Linear.forward, module[2])  # as Accelerate's hooks do
    before, signature = attributes(module), inspect.signature(module.forward)
    handles = [RULES["binary"](module), RULES["direct"](module), fp.substitute(module[2], "bias", forward=randn(4))]
    assert type(module) is nn.Sequential
    assert inspect.signature(module.forward) == signature
    module(X).sum().backward()
    for handle in handles:
        handle.remove()
    assert attributes(module) == before
    assert all(type(p) is nn.Parameter and not vars(p) for p in module.parameters())


@every_rule
def test_a_dropped_model_is_freed_at_once(rule):
    module = ruled(rule)
    gc.disable()
    try:
        module(X).sum().backward()
        references = [weakref.ref(each) for each in (*module.modules(), *module.parameters())]
        del module
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_an_error_in_the_forward_pass_puts_the_weights_back():
    module = ruled("binary")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        module(randn(4, 7))
    assert all(isinstance(p, nn.Parameter) for p in module.parameters())
    assert_follows("binary", module)


def test_two_threads_wait_for_each_other():
    module, inside, seen = ruled("binary"), threading.Event(), []

    def pause(*_):
        if not inside.is_set():
            inside.set()
            seen.append(other := pool.submit(module, X))
            with pytest.raises(TimeoutError):
                other.result(0.05)

    module[1].register_forward_hook(pause)
    with ThreadPoolExecutor() as pool:
        first = module(X)
    for output in (first, seen[0].result()):
        assert_close(gradients(module, probe(output)), expected("binary", module.state_dict(), X))


def test_a_thread_that_the_forward_pass_starts_gets_the_substitute_once():
    class Threaded(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor() as pool:
                return pool.submit(self[0], x).result()

    module = Threaded(nn.Linear(3, 2, bias=False).double())
    fp.substitute(module, "0", forward=torch.neg)
    assert_close(module(X), -X @ module[0].weight.T)


def test_a_forward_substitute_in_a_recurrent_layer():
    layer, x = nn.GRU(3, 2).double(), randn(4, 1, 3)
    twin = copy.deepcopy(layer)
    twin.weight_hh_l0.data.sign_()
    with fp.substitute(layer, "weight_hh_l0", forward=torch.sign):
        assert_close(*(gradients(each, probe(each(x)[0])) for each in (layer, twin)))
    assert all(type(weight) is nn.Parameter for weight in layer._flat_weights)


def test_batch_norm_keeps_its_statistics():
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    twin = copy.deepcopy(module)
    with fp.feedback_alignment(module):
        assert_identical(module(X), twin(X))
    assert_identical(module.state_dict(), twin.state_dict())


class AssignsData(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.sign()
        return super().forward(x)


class CallsWithOtherWeights(nn.Sequential):
    def forward(self, x):
        return func.functional_call(self[0], {"weight": torch.ones(2, 3)}, x)


class Reentrant(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x.requires_grad_(), use_reentrant=True)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(AssignsData(3, 2)), r"'0\.weight' .* was replaced during the forward pass"),
        (CallsWithOtherWeights(nn.Linear(3, 2)), "If functional_call replaced it"),
        (Reentrant(nn.Linear(3, 2)), "use_reentrant=False"),
    ],
)
def test_a_forward_pass_that_would_lose_the_rule_is_refused(module, message):
    fp.feedback_alignment(module)
    with pytest.raises(RuntimeError, match=message):
        module(torch.ones(3))


def test_an_edit_in_place_during_the_forward_pass_is_kept():
    class Masked(nn.Linear):
        def forward(self, x):
            self.weight.data *= torch.eye(2)  # as in PixelCNN
            return super().forward(x)

    layer = Masked(2, 2)
    fp.feedback_alignment(layer)
    output = layer(torch.ones(2))
    assert layer.weight[0, 1] == 0
    assert_close(output, F.linear(torch.ones(2), layer.weight, layer.bias))


def test_a_weight_that_is_parametrized_or_resized_afterwards_is_named():
    module = ruled("feedback")
    module[4].weight = nn.Parameter(randn(3, 4))
    with pytest.raises(ValueError, match=r"'4\.weight' has the shape \(3, 4\) now"):
        module(X)
    nn.utils.parametrizations.weight_norm(module[0])
    with pytest.raises(RuntimeError, match=r"'0\.weight' .* is no longer a parameter"):
        module(X)


def test_lazy_layers_are_refused():
    with pytest.raises(ValueError, match=r"'0\.weight' is lazy"):
        fp.feedback_alignment(nn.Sequential(nn.LazyLinear(2)))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_cannot_drop_a_rule():
    with pytest.raises(TypeError, match="'0' is TorchScript"):
        fp.substitute(nn.Sequential(torch.jit.script(nn.Linear(2, 2))), "0", forward=torch.sign)
    with pytest.raises((RuntimeError, TypeError, AttributeError)):
        torch.jit.script(ruled("binary"))


def test_a_layer_that_is_replaced_afterwards_is_named():
    module = ruled("feedback")
    module[2] = nn.Linear(5, 4).double()
    with pytest.raises(RuntimeError, match=r"layer of '2\.weight' has been replaced"):
        module(X)


def by_layer_calls(module, x):
    """What ``forward`` computes, without calling any module."""
    for layer in module:
        x = F.linear(x, layer.weight, layer.bias) if isinstance(layer, nn.Linear) else x.tanh()
    return x


@weight_rules
@pytest.mark.parametrize("state", ["plain", "copied", "loaded", "merged", "unflattened", "checkpoint"])
def test_holds_for_layer_calls_outside_forward(rule, state):
    module = copy.deepcopy(ruled(rule)) if state == "copied" else ruled(rule)
    run = functools.partial(by_layer_calls, module)
    if state == "loaded":
        module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    elif state == "merged":
        (leaf,) = fp.split(module, fp.select("2.weight")[:2])
        assert_close(gradient(probe(run(X)), leaf), expected(rule, module.state_dict(), X)["2.weight"][:2])
        fp.merge(module)
    elif state == "unflattened":
        net = fp.flatten(module)
        with torch.no_grad():
            assert_close(run(X), net(X))
        net.unflatten()
    elif state == "checkpoint":
        run = functools.partial(checkpoint, run, use_reentrant=False)
    assert_follows(rule, module, run)


class WithMethods(nn.Sequential):
    def normed(self, x):
        return F.layer_norm(x, (3,), self[0].weight)

    def product(self, x):
        return x @ self[1].weight.T

    def derived(self, x):
        return F.linear(x, F.normalize(self[1].weight)[:1])

    def penalty(self):
        return self[1].weight @ self[1].weight.T


def test_other_methods_get_the_substitute_in_a_norm_an_error_in_a_product_and_the_real_weight_in_a_penalty():
    module = WithMethods(nn.LayerNorm(3), nn.Linear(3, 2)).double()
    twin = copy.deepcopy(module)
    fp.substitute(module, "*.weight", forward=torch.neg)
    assert_close(module.normed(X), -twin.normed(X))
    assert_close(*(gradient(probe(each.penalty()), each[1].weight) for each in (module, twin)))
    assert_close(nn.Parameter(module[1].weight) + 0, twin[1].weight)
    for method in (module.product, module.derived, torch.no_grad()(module.product)):
        with pytest.raises(RuntimeError, match="method other than forward"):
            method(X)
    fp.feedback_alignment(twin)
    with torch.no_grad():  # feedback changes no value
        assert_close(twin.product(X), X @ twin[1].weight.T)


def test_a_cast_weight_keeps_its_rule_and_a_sparse_embedding_its_gradient():
    class Casting(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.to(x.dtype))

    module = nn.Sequential(nn.Embedding(4, 3, sparse=True).double(), Casting(3, 2))
    fp.feedback_alignment(module, "*.weight")
    grad = gradient(module(torch.tensor([1])).sum(), module[0].weight)
    assert grad.is_sparse
    assert_close(grad.to_dense()[1], module[1].weight_backward.double().sum(0))


@weight_rules
def test_a_method_may_put_tensors_made_from_the_weights_into_their_slots(rule):
    class Adapting(nn.Sequential):
        def shifted(self, x):
            return torch.func.functional_call(self, {name: p + 0 for name, p in self.named_parameters()}, x)

    module = Adapting(ruled(rule))
    wanted = expected(rule, module[0].state_dict(), X)["0.weight"]
    assert_close(gradient(probe(module.shifted(X)), module[0][0].weight), wanted)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_takes_a_weight_with_a_rule_for_a_plain_one(options):
    module, twin = model(), model()
    fp.substitute(module, nn.Linear, backward=lambda w: w)
    assert_close(*(train(each, X, torch.optim.AdamW(each.parameters(), **options)) for each in (module, twin)))


@compilers_warnings
@pytest.mark.parametrize("compiled", [False, True])
def test_a_learned_scale_in_a_substitute_gets_its_gradient(compiled):
    layer, twin, scale = nn.Linear(3, 2).double(), nn.Linear(3, 2).double(), randn(2, 1).requires_grad_()
    fp.substitute(layer, "weight", forward=lambda w: scale * w.sign(), backward=lambda w: w)
    twin.load_state_dict(layer.state_dict() | {"weight": scale * layer.weight.sign()})
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    expected_weight = gradient(probe(twin(X).sin()), twin.weight)
    expected_scale = (expected_weight * layer.weight.sign()).sum(1, keepdim=True)
    assert_close(torch.autograd.grad(probe(run(X).sin()), [layer.weight, scale]), (expected_weight, expected_scale))


def test_a_norms_scale_cannot_have_another_weight_backward():
    module = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"'0\.weight' is selected but is no matrix"):
        fp.substitute(module, "*.weight", forward=torch.sign, backward=lambda w: w)
    fp.substitute(module, nn.Linear, forward=torch.sign, backward=lambda w: w)
