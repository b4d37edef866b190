"""Backward rules under ``torch.compile``, against their gradients written out in matrices."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.backward.oracles import RULES, expected, gradients, model
from tests.backward.test_ordinary import X, assert_follows, by_layer_calls, cloned_by_hand, ruled, weight_rules
from tests.backward.test_targets import gpt2, vit
from tests.helpers import compilers_warnings, elsewhere, gradient, probe, slow_case

pytestmark = compilers_warnings
after_torch_2_11 = pytest.mark.skipif(torch.__version__ < "2.12", reason="it cannot guard a thread-local module")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


@weight_rules
@pytest.mark.parametrize(
    "what", ["module", "layers", "layer calls", "checkpoint", pytest.param("shallow copy", marks=after_torch_2_11)]
)
def test_a_rule_compiles_to_one_graph(rule, what):
    RULES[rule](module := Checkpointing(*model()) if what == "checkpoint" else model())
    if what == "shallow copy":
        module = cloned_by_hand(original := module)
        original[2].weight.data.neg_()
    run = {
        "layers": lambda x: module[4](module[3](module[2](module[1](module[0](x))))),
        "layer calls": lambda x: by_layer_calls(module, x),
    }.get(what, module)
    assert_follows(rule, module, whole(run))


@weight_rules
def test_a_flat_model(rule):
    net = fp.flatten(ruled(rule))
    vector = elsewhere(net)
    wanted = net.layout.pack(expected(rule, net.state_dict() | net.layout.unpack(vector.detach()), X))
    assert_close(gradient(probe(whole(lambda w: fp.call(net, w, X))(vector)), vector), wanted)
    assert_close(whole(torch.func.grad(lambda w: probe(fp.call(net, w, X))))(vector), wanted)


@weight_rules
@pytest.mark.parametrize("rule_first", [False, True])
def test_a_split_model(rule, rule_first):
    module = ruled(rule) if rule_first else model()
    (leaf,) = fp.split(module, fp.select("0.weight")[:2])
    if not rule_first:
        RULES[rule](module)
    assert_close(gradient(probe(whole(module)(X)), leaf), expected(rule, module.state_dict(), X)["0.weight"][:2])


def test_adding_changing_and_removing_a_rule_takes_effect():
    module, plain = model(), model()
    compiled = whole(module)
    for rule in (None, "feedback", "custom", None, "binary"):
        if rule is None:
            assert_close(gradients(module, probe(compiled(X))), gradients(plain, probe(plain(X))))
            continue
        with RULES[rule](module):
            for _ in range(2):
                assert_follows(rule, module, compiled)
                for buffer in module.buffers():
                    buffer.neg_()


def test_a_rule_on_one_layer_adds_no_graph():
    def graphs(module):
        found = []
        torch.compiler.reset()
        compiled = torch.compile(module, backend=lambda graph, _: found.append(graph) or graph.forward)
        for _ in range(3):
            compiled(X).sum().backward()
        return len(found)

    fp.feedback_alignment(module := model(), "4")
    assert graphs(module) == graphs(model()) == 1


class Checkpointing(nn.Sequential):
    def forward(self, x):
        return self[4](checkpoint(lambda x: self[3](self[2](self[1](self[0](x)))), x, use_reentrant=False))


def test_a_graph_break_and_direct_feedback_stay_right():
    module = ruled("feedback")
    around = torch.compile(lambda x: checkpoint(module, x, use_reentrant=False), backend="aot_eager")
    assert_follows("feedback", module, around)
    module[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    assert_follows("feedback", module, torch.compile(module, backend="aot_eager"))
    module = ruled("direct")
    assert_follows("direct", module, torch.compile(module, backend="aot_eager"))


def convnet():
    layers = nn.Conv2d(2, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.ReLU(True), nn.ConvTranspose2d(4, 2, 2, groups=2)
    return nn.Sequential(*layers), [torch.randn(3, 2, 4, 4)]


def decoder():
    is_padding = torch.tensor([[False, False, True]])
    return nn.TransformerDecoderLayer(4, 2, 4), [torch.randn(3, 1, 4), torch.randn(2, 1, 4), None, None, is_padding]


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (convnet, "aot_eager"),
        (decoder, "aot_eager"),
        (gpt2, "aot_eager"),
        slow_case(vit, "aot_eager"),
        slow_case(convnet, "inductor"),
    ],
)
def test_real_layers_equal_eager_mode(build, backend):
    module, inputs = build()
    fp.feedback_alignment(module.eval())
    twin = copy.deepcopy(module)
    found = gradients(module, probe(whole(module, backend)(*inputs)[0]))
    assert_close(found, gradients(twin, probe(twin(*inputs)[0])), rtol=1e-4, atol=1e-5)


def adapted(net, **options):
    return fp.unroll(
        lambda w, x: probe(fp.call(net, w, x).sin()), net.flat_param, [X, -X], fp.sgd(0.1), **options
    ).vector


@pytest.mark.parametrize(
    ("rule", "message"), [("feedback", r"backward rule of '0\.weight'"), ("direct", "direct_feedback")]
)
def test_a_compiled_loop_names_a_rule_that_it_cannot_follow(rule, message):
    with pytest.raises(RuntimeError, match=message):
        adapted(fp.flatten(ruled(rule)), compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full", "first_order"])
def test_a_compiled_loop_follows_a_substitute_and_at_first_order_any_weight_rule(mode):
    net = fp.flatten(ruled("feedback") if mode == "first_order" else model())
    fp.substitute(net, nn.Linear, forward=torch.tanh)
    vectors = [adapted(net, mode=mode, compile=compiles) for compiles in (True, False)]
    assert_close(*([vector, gradient(probe(vector), net.flat_param)] for vector in vectors))


def test_a_penalty_on_the_real_weights_compiles_beside_the_model():
    module = ruled("binary")

    def loss(x):
        weight = module[2].weight
        return probe(module(x)) + weight.norm() + (weight @ weight.T).square().sum()

    assert_close(*(gradients(module, each(X)) for each in (whole(loss), loss)))


def test_deeply_nested_modules():
    module, limit = model(), sys.getrecursionlimit()
    for _ in range(16):
        module = nn.Sequential(module)
    fp.feedback_alignment(module)
    assert_close(gradients(module, probe(whole(module)(X))), gradients(module, probe(module(X))))
    assert sys.getrecursionlimit() == limit
