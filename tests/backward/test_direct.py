import copy

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import flatparam as fp
from tests.backward.oracles import gradients
from tests.helpers import assert_identical, elsewhere, gradient, join, load, mlp, pair, probe, randn


def feedback_matrix(net, name):
    """Read off the matrix by sending one unit error at a time."""
    seen = []
    handle = net.module.get_submodule(name).register_forward_hook(lambda m, args, output: seen.append(output))
    output = net(randn(2, 3))
    handle.remove()
    return torch.autograd.grad(output, seen[0], torch.eye(2).double())[0]


class Checkpointing(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("kind", [nn.Sequential, Checkpointing])
def test_each_layer_gets_the_output_error_through_its_own_matrix(kind):
    net, twin = pair(kind(*mlp(3, 5, 4, 2)))
    fp.direct_feedback(net, "1", "3")
    vector, x = elsewhere(net), randn(6, 3)
    layers = list(load(twin, vector))
    first = layers[1](layers[0](x))
    second = layers[3](layers[2](first.detach()))
    output = layers[4](second.detach())
    error = func.grad(probe)(output.detach())
    torch.autograd.backward([output, first, second], [error, *(error @ feedback_matrix(net, name) for name in "13")])
    expected = join(p.grad for p in twin.parameters())
    assert_identical(fp.call(net, vector, x), output)
    assert_close(gradient(probe(fp.call(net, vector, x)), vector), expected)
    fresh = copy.deepcopy(net)
    assert_close(torch.vmap(func.grad(lambda w: probe(fp.call(fresh, w, x))))(vector[None])[0], expected)


def test_a_checkpoint_restores_the_matrices():
    net, other = fp.flatten(mlp()), fp.flatten(mlp())
    fp.direct_feedback(net, "1"), fp.direct_feedback(other, "1", generator=torch.Generator())
    assert not torch.equal(feedback_matrix(other, "1"), feedback_matrix(net, "1"))
    other.load_state_dict(net.state_dict())
    assert_identical(feedback_matrix(other, "1"), feedback_matrix(net, "1"))


def test_convolutions_before_an_in_place_activation():
    net = fp.flatten(nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8, 2)))
    fp.direct_feedback(net, "0")
    net.module[3].weight.data.zero_()  # so that backpropagation would give the convolution nothing
    assert gradient(probe(net(torch.randn(3, 1, 4, 4))), net.flat_param)[:20].all()


class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head, self.spare = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 2), nn.ModuleList([nn.Tanh()])

    def forward(self, x):
        return self.head(self.lstm(x)[1][0][-1])


def test_no_item_of_a_tuple_lets_backpropagation_through():
    model, x = LastState(), torch.randn(3, 4, 2)
    fp.direct_feedback(model, "lstm")
    first = gradient(probe(model(x)), model.lstm.weight_ih_l0)
    model.head.reset_parameters()
    assert first.any()
    assert_identical(gradient(probe(model(x)), model.lstm.weight_ih_l0), first)


def test_a_submodule_without_an_output_is_named():
    model = LastState()
    with pytest.raises(ValueError, match="'spare' is a container"):
        fp.direct_feedback(model, "spare")
    fp.direct_feedback(model, "spare.0")
    model(torch.randn(3, 4, 2)).sum().backward()  # a layer that is skipped has no gradient to replace


@pytest.mark.parametrize("kind", [lambda module: module, fp.flatten], ids=["ordinary", "flat"])
def test_a_layer_whose_parent_uses_its_weights_is_refused(kind):
    net = kind(nn.TransformerEncoderLayer(3, 1, 4, batch_first=True))
    fp.direct_feedback(net, "self_attn.out_proj")
    with pytest.raises(RuntimeError, match=r"'self_attn\.out_proj' was not called"):
        net(torch.randn(2, 4, 3))


class Classifier(nn.Sequential):
    def forward(self, x, mask, detaches=False):
        hidden = self[3](self[2](self[1](self[0](x))))
        return {"logits": self[4](((hidden.detach() if detaches else hidden) * mask[..., None]).sum(1))}


def test_padding_gets_no_feedback():
    model, x, mask = Classifier(*mlp(3, 5, 4, 2)), randn(2, 9, 3), (torch.arange(9) < 4).expand(2, 9)
    fp.direct_feedback(model, nn.Tanh)
    assert [name for name, _ in model.named_buffers()] == ["1.feedback_seed", "3.feedback_seed"]
    short, padded = (gradients(model, probe(model(x[:, :n], mask[:, :n])["logits"])) for n in (4, 9))
    assert short["0.weight"].all()
    assert_close(padded, short)


def test_a_detach_below_the_logits_is_refused_and_a_pass_for_the_head_alone_is_not():
    model, x, mask = Classifier(*mlp(3, 5, 4, 2)), randn(2, 9, 3), torch.ones(2, 9)
    fp.direct_feedback(model, "1")
    assert gradient(probe(model(x, mask)["logits"]), model[4].weight).any()
    with pytest.raises(RuntimeError, match="'1' is detached from the logits"):
        probe(model(x, mask, detaches=True)["logits"]).backward()


def test_bad_input():
    net = fp.flatten(nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2)))
    for names, message in [((), "is empty"), (("0", "2"), "no submodule is named '2'")]:
        with pytest.raises(ValueError, match=message):
            fp.direct_feedback(net, *names)
    fp.direct_feedback(net, "0")
    with pytest.raises(ValueError, match="already"):
        fp.direct_feedback(net, "0")
    with pytest.raises(TypeError, match="the model to return one tensor"):
        net(torch.ones(3, 2))


@pytest.mark.parametrize(
    "install", [fp.feedback_alignment, lambda net, **options: fp.direct_feedback(net, "1", **options)]
)
def test_a_seed_in_place_of_a_generator(install):
    net = fp.flatten(mlp())
    with pytest.raises(TypeError, match=r"generator must be a torch.Generator, got 3\. .*manual_seed"):
        install(net, generator=3)
    assert list(net.state_dict()) == list(mlp().state_dict())


def test_a_detach_below_the_logits_is_refused_in_a_loop_too():
    net, x = fp.flatten(Classifier(*mlp(3, 5, 4, 2))), randn(2, 9, 3)
    fp.direct_feedback(net, "1")
    with pytest.raises(RuntimeError, match="'1' is detached from the logits"):
        fp.unroll(
            lambda w, x: probe(fp.call(net, w, (x, torch.ones(2, 9), True))["logits"]), net.flat_param, [x], fp.sgd(1)
        )
