"""The random matrices stay fixed however the handle is used."""

import copy

import pytest
import torch
from torch.testing import assert_close

import flatparam as fp
from tests.backward.oracles import RULES, expected, gradients, model, seeded
from tests.helpers import assert_identical, assert_same_state, mlp, probe, randn, through_torch_save

DRAWS = {"feedback": fp.feedback_alignment, "direct": lambda net, **options: fp.direct_feedback(net, "1", **options)}
both_kinds = pytest.mark.parametrize("kind", [lambda module: module, fp.flatten], ids=["ordinary", "flat"])


@both_kinds
@pytest.mark.parametrize("rule", RULES)
def test_a_handle_can_be_entered_again(rule, kind):
    net, x = kind(model()), randn(4, 3)
    plain = gradients(net, probe(net(x)))
    handle = RULES[rule](net)
    state, first = copy.deepcopy(net.state_dict()), gradients(net, probe(net(x)))
    for _ in range(2):
        with handle:
            with handle:
                assert_identical(net.state_dict(), state)
            assert_identical(gradients(net, probe(net(x))), first)
        assert_identical(gradients(net, probe(net(x))), plain)
        net, handle = through_torch_save((net, handle))


def test_it_keeps_loaded_matrices_and_follows_a_conversion():
    module, x = model().float(), randn(4, 3)
    with fp.feedback_alignment(module) as handle:
        state = {name: torch.randn_like(each) for name, each in module.state_dict().items()}
        module.load_state_dict(state, assign=True)
    module.double()
    with handle:
        assert module[0].weight_backward.dtype == torch.float64
        wanted = expected("feedback", {name: each.double() for name, each in state.items()}, x)
        assert_close(gradients(module, probe(module(x))), wanted)


def test_entering_it_again_is_refused_where_another_rule_has_come():
    net = fp.flatten(model())
    with fp.feedback_alignment(net) as handle:
        pass
    with RULES["custom"](net), pytest.raises(ValueError, match="already has a backward rule"):
        handle.__enter__()
    handle.__enter__()
    assert_same_state(net.unflatten(), model())
    handle.remove()
    with pytest.raises(RuntimeError, match="unflatten"):
        handle.__enter__()


@both_kinds
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("generator", [lambda: None, seeded], ids=["global", "own"])
def test_drawing_again_in_a_loop_gives_the_same_feedback(draw, generator, kind):
    net, generator, states = kind(model()), generator(), []
    for _ in range(3):
        with DRAWS[draw](net, generator=generator):
            states.append([buffer.tolist() for buffer in net.buffers()])
        torch.rand(3)
    assert states[0] == states[1] == states[2]


@pytest.mark.parametrize("draw", DRAWS)
def test_feedback_depends_on_the_seed_and_not_on_what_was_drawn_before(draw):
    states = []
    for seed, count in ((1, 0), (1, 5), (2, 0)):
        torch.manual_seed(seed)
        torch.rand(count)
        DRAWS[draw](module := mlp(4, 4, 4))
        states.append([buffer.tolist() for buffer in module.buffers()])
    assert states[0] == states[1] != states[2]
    assert len(set(map(str, states[0]))) == len(states[0])  # each layer has its own


@pytest.mark.parametrize("draw", DRAWS)
def test_a_generator_with_another_seed_draws_anew(draw):
    module, states = model(), []
    for seed in (1, 1, 2):
        with DRAWS[draw](module, generator=torch.Generator().manual_seed(seed)):
            states.append([buffer.tolist() for buffer in module.buffers()])
    assert states[0] == states[1] != states[2]


def test_a_refused_call_is_no_draw():
    module = model()
    with RULES["custom"](module), pytest.raises(ValueError, match="already"):
        fp.feedback_alignment(module)
    fp.feedback_alignment(module)
    assert len(list(module.buffers())) == 3


def test_a_layer_that_was_replaced_in_the_meantime_is_named():
    module = model()
    (handle := fp.feedback_alignment(module)).remove()
    module[2] = torch.nn.Linear(5, 4)
    with pytest.raises(RuntimeError, match="'2' has been replaced"):
        handle.__enter__()
    assert not list(module.buffers())


def test_a_flat_model_notices_other_buffers_in_the_same_number():
    net, x = fp.flatten(model()), randn(4, 3)
    with fp.feedback_alignment(net, "4"):
        fp.call(net, net.flat_param, x)
    fp.substitute(net, "4.weight", forward=torch.zeros(2, 4))
    assert_close(fp.call(net, net.flat_param, x), net.module[4].bias.expand(4, 2))
