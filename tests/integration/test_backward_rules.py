"""Backward rules on ``transformers`` models and in Trainer, against autograd on the plain model."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import func, nn
from torch.testing import assert_close

import flatparam as fp
from tests.backward.oracles import direct_matrix, gradients, halved, seeded
from tests.helpers import assert_derivative, assert_identical, elsewhere, probe, slow_case
from tests.integration.test_fine_tuning import FAST, TOKENS, assert_same_training, build, trainer

pytestmark = pytest.mark.filterwarnings("ignore")  # these libraries advise on workers, pinning and deprecations
BLOCKS = "model.layers.0", "model.layers.1"


class OtherBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, used, backward_weight):
        ctx.save_for_backward(x, backward_weight)
        return F.linear(x, used)

    @staticmethod
    def backward(ctx, grad):
        x, backward_weight = ctx.saved_tensors
        return grad @ backward_weight, grad.flatten(0, 1).T @ x.flatten(0, 1), None, None


def by_hand(rule, model, state):
    """Write ``rule`` into the layers of the plain ``model``, with the matrices in ``state``."""
    if rule == "direct":
        return direct_by_hand(model, state, BLOCKS)
    for path, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, nn.Linear):

            def forward(x, layer=layer, feedback=state.get(f"{path}.weight_backward")):  # noqa: B008
                weight = layer.weight.detach()
                used = scaled_sign(weight) if rule == "binary" else weight
                backward_weight = {"feedback": feedback, "binary": weight, "custom": weight / 2}[rule]
                return OtherBackward.apply(x, layer.weight, used, backward_weight)

            layer.forward = forward
    return model


def direct_by_hand(model, state, names):
    """The head's gradient is noted, and replaces the gradient of each block's output after a projection."""
    errors = []

    def note(module, args, output):
        if output.logits.requires_grad:
            output.logits.register_hook(errors.append)

    def replace(name, output):
        def projected(grad):
            error = errors[-1] if errors[-1].dim() == 3 else errors[-1][:, None]
            matrix = direct_matrix(state[f"{name}.feedback_seed"], error.shape[-1], grad.shape[-1])
            has_part = grad.ne(0).any(-1, keepdim=True) if errors[-1].dim() == 2 else 1
            return (error @ matrix.to(error)).expand_as(grad) * has_part

        output = output[0] if isinstance(output, tuple) else output
        if output.requires_grad:
            output.register_hook(projected)

    model.register_forward_hook(note)
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda module, args, output, name=name: replace(name, output))
    return model


def scaled_sign(weight):
    return weight.sign() * 0.02


RULES = {
    "feedback": lambda model: fp.feedback_alignment(model, "model.layers", generator=seeded()),
    "binary": lambda model: fp.substitute(model, "*_proj", forward=scaled_sign, backward=torch.clone),
    "custom": lambda model: fp.custom_backward(model, "model.layers", rule=halved),
    "direct": lambda model: fp.direct_feedback(model, *BLOCKS, generator=seeded()),
}


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        *[(rule, {"gradient_checkpointing": True}) for rule in RULES],
        *[slow_case(rule, {"gradient_accumulation_steps": 3}) for rule in RULES],
    ],
)
def test_trainer(rule, options, tmp_path):
    model, _ = build("llama")
    RULES[rule](model)
    twin = by_hand(rule, build("llama")[0], copy.deepcopy(model.state_dict()))
    losses = []
    for each, more in ((model, options), (twin, options | {"gradient_checkpointing": False})):
        run = trainer(each, tmp_path, optim="sgd", save_strategy="no", **FAST | more)
        losses.append([run.train().training_loss, run.evaluate()["eval_loss"]])
    assert_close(*losses, rtol=1e-6, atol=0)
    plain, _ = build("llama")
    plain.load_state_dict(model.state_dict(), strict=False)
    assert_same_training(plain, twin, "llama")


@pytest.mark.parametrize("rule", ["feedback", slow_case("direct")])
def test_trainer_resumes_with_the_saved_matrices(rule, tmp_path):
    models = [build("llama")[0], build("llama")[0]]
    for model, start in zip(models, [None, tmp_path / "checkpoint-3"], strict=True):
        RULES[rule](model)
        for name, buffer in model.named_buffers():
            if start and name.endswith(("_backward", "_seed")):
                buffer.zero_()
        trainer(model, tmp_path, save_steps=3, **FAST).train(start and str(start))
    assert_close(*(model.state_dict() for model in models))


def test_a_model_that_trainer_has_wrapped_in_autocast(tmp_path):
    model, _ = build("llama")
    parameters = list(inspect.signature(model.forward).parameters)
    handle = RULES["binary"](model)
    trainer(model, tmp_path, bf16=True, max_steps=1, save_strategy="no").train()
    assert list(inspect.signature(model.forward).parameters) == parameters
    other = copy.deepcopy(model)
    before = model(TOKENS).logits
    handle.remove()
    assert_identical(other(TOKENS).logits, before)
    plain, _ = build("llama")
    plain.load_state_dict(model.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        assert_identical(model(TOKENS).logits, plain(TOKENS).logits.float())


def test_generate_and_lora():
    import peft

    model, _ = build("llama")
    twin = by_hand("binary", copy.deepcopy(model), {})
    RULES["binary"](model)
    assert_identical(*(each.generate(TOKENS[:1], max_new_tokens=3) for each in (model, twin)))
    found = []
    for each in (model, twin):
        torch.manual_seed(0)
        each = peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        found.append(gradients(each, each(TOKENS, labels=TOKENS).loss))
    assert_close(*found)


@pytest.mark.parametrize("names", [BLOCKS, ["model.layers.1.self_attn"]], ids=["blocks", "a tuple"])
@pytest.mark.parametrize("head", ["language model", "own loss", "classifier"])
def test_direct_feedback(head, names):
    model, _ = build("llama")
    if head == "classifier":
        model.config.pad_token_id = 0
        model = transformers.LlamaForSequenceClassification(model.config)
    twin = copy.deepcopy(model.double())
    fp.direct_feedback(model, *names)
    direct_by_hand(twin, model.state_dict(), names)

    def loss(each, tokens):
        if head == "own loss":
            return probe(each(tokens).logits)
        return each(tokens, labels=tokens[:, 0] % 2 if head == "classifier" else tokens).loss

    for tokens in (TOKENS, TOKENS[:3, :4]):  # the same matrices serve any length
        assert_close(*(gradients(each, loss(each, tokens)) for each in (model, twin)))


def test_direct_feedback_gives_per_example_gradients():
    model, _ = build("llama")
    model.set_attn_implementation("eager")
    RULES["direct"](model)

    def loss(weights, tokens):
        return probe(func.functional_call(model, weights, tokens[None]).logits)

    found = torch.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), TOKENS[:2])
    assert_close({name: each[1] for name, each in found.items()}, gradients(model, loss({}, TOKENS[1])))


class ReturnsItsLoss(nn.Sequential):
    checkpoints = False

    def forward(self, x):
        hidden = (
            torch.utils.checkpoint.checkpoint(self.body, x, use_reentrant=False) if self.checkpoints else self.body(x)
        )
        logits = self[3](hidden)
        return {"loss": probe(logits.sin()), "logits": logits}

    def body(self, x):
        return self[2](self[1](self[0](x))).tanh()


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("mode", ["full", "recompute"])
def test_the_meta_gradient_with_direct_feedback_from_logits(mode, checkpoints):
    model = ReturnsItsLoss(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.Linear(4, 2)).double()
    model.checkpoints = checkpoints
    fp.direct_feedback(model, "1")
    x = torch.randn(4, 3, 3, dtype=torch.float64)
    inner = gradients(model, model(x)["loss"])
    net = fp.flatten(model)

    def adapted(w, steps):
        return fp.unroll(lambda v, x: fp.call(net, v, x)["loss"], w, [x, -x][:steps], fp.sgd(0.1), mode=mode).vector

    assert_close(adapted(net.flat_param, 1), net.flat_param - 0.1 * net.layout.pack(inner))
    assert_derivative(lambda w: probe(adapted(w, 2)), elsewhere(net))
    (grad,) = torch.autograd.grad(net(x)["loss"], net.flat_param, create_graph=True)
    with pytest.raises(RuntimeError, match=r"only inside fp\.unroll"):
        grad.sum().backward()


def test_direct_feedback_names_what_it_cannot_connect():
    model, _ = build("llama")
    RULES["direct"](model)
    with pytest.raises(TypeError, match="return_dict=True"):
        model(TOKENS, return_dict=False)
    with pytest.raises(ValueError, match="each token's error to the same token"):
        model(TOKENS, logits_to_keep=2)
