"""What makes ``unroll`` a whole training loop: aux, accumulation, early stops, schedules, clipping and groups."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import flatparam as fp
from tests.helpers import (
    assert_derivative,
    assert_identical,
    elsewhere,
    gradient,
    join,
    mlp,
    normed,
    pair,
    probe,
    randn,
    through_torch_save,
)
from tests.unroll.test_unroll import Normalised, loss_of, parabola

EXACT = ["full", "recompute"]
MODES = [*EXACT, "first_order"]


def warm_up(step):
    return 0.05 * min(1, (step + 1) / 3)


def cosine(step):
    return 1 + math.cos(step / 2)


def whole_rule(net, lr=warm_up, max_norm=cosine):
    columns = [fp.select("2.weight")[:, ::2], fp.select("2.weight")[:, 1]]
    adamw = fp.adamw(lr, (0.8, lambda step: 0.9 + 0.01 * step), eps_root=1e-6)
    return fp.clip(
        fp.grouped(net, [("0.weight", fp.muon(lr)), (columns, fp.sgd(lr, 0.5)), ("0.bias", adamw)]), max_norm
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_loop_with_everything_follows_torch_optim(mode):
    (net, twin), batches = pair(mlp()), randn(9, 4, 3)
    optimizers = [
        torch.optim.AdamW([twin[0].weight], betas=(0.8, 0.999)),
        torch.optim.SGD(twin[2].parameters(), 1, 0.5),
    ]
    losses, vectors, seen = [], [], []
    for step, group in enumerate(batches.split(2)):
        twin.zero_grad()
        losses.append(sum(probe(twin(x).sin()) for x in group) / len(group))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(twin.parameters(), cosine(step))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = warm_up(step)
            optimizer.step()
        vectors.append(join(twin.parameters()).detach())
    rule = fp.clip(
        fp.grouped(net, [("0.weight", fp.adamw(warm_up, (0.8, 0.999))), ("2", fp.sgd(warm_up, 0.5))]), cosine
    )
    run = partial(fp.unroll, loss_of(net), mode=mode, accumulate=2, on_step=seen.append)
    first = run(net.flat_param, iter(batches[:4]), rule)
    second = run(first.vector, iter(batches[4:]), through_torch_save(rule), state=first.state)
    second.vector.sum().backward()
    assert [step.index for step in seen] == [0, 1, 0, 1, 2]
    assert_close([step.vector for step in seen], vectors)
    assert_close([[step.loss for step in seen], [*first.losses, *second.losses]], [losses] * 2)
    assert not any(step.vector.requires_grad or step.loss.requires_grad for step in seen)


class NoBfloat16(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return args[0].clone() if getattr(result, "dtype", None) == torch.bfloat16 else result


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "momentum": 0.5}, {"adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_torchs(options):
    (net, twin), batches = pair(mlp()), randn(4, 4, 3)
    optimizer = torch.optim.Muon([twin[0].weight, twin[2].weight], 0.1, **options)
    for x in batches:
        twin.zero_grad()
        probe(twin(x).sin()).backward()
        with NoBfloat16():  # so that torch's iteration rounds no more than ours
            optimizer.step()
    result = fp.unroll(loss_of(net), net.flat_param, batches, fp.grouped(net, [("*.weight", fp.muon(0.1, **options))]))
    assert_close(result.vector, join(twin.parameters()))
    assert sum(part["momentum_buffer"].numel() for part in result.state["parts"].values()) == 25


@pytest.mark.parametrize(
    ("rule", "second_moment"), [(partial(fp.adam, betas=(0.5, 0.9)), 4.0), (partial(fp.rmsprop, alpha=0.75), 1.0)]
)
def test_eps_root_goes_under_the_root(rule, second_moment):
    moved = fp.unroll(lambda w, _: 2 * w.sum(), torch.zeros(1), [0], rule(1.0, eps=0.5, eps_root=5.0)).vector
    assert_close(moved.item(), -2 / (math.sqrt(second_moment + 5) + 0.5), rtol=1e-6, atol=0)


def objective(net, batches, mode, packed):
    """Depends on the start, on a rate for each step, on the limit of the norm, and on each batch's loss."""
    start, rates, limit = packed.split([32, 3, 1])

    def loss(w, x):
        value = loss_of(net)(w, x)
        return value, {"loss": value, "more": (w[:2] * value, 3)}

    rule = whole_rule(net, lambda step: 0.1 * rates[step], limit[0])
    result = fp.unroll(loss, start, batches, rule, mode=mode, has_aux=True, accumulate=2)
    assert result.aux["more"][0].shape == (len(batches), 2)
    return probe(result.vector) + probe(result.aux["loss"]) + probe(result.aux["more"][0])


def packed_start(net):
    return torch.cat([elsewhere(net).detach(), torch.tensor([0.5, 0.3, 0.4, 1.0])]).requires_grad_()


@pytest.mark.parametrize("mode", EXACT)
def test_meta_gradients_of_everything(mode):
    net = fp.flatten(mlp())
    assert_derivative(partial(objective, net, randn(5, 4, 3), mode), packed_start(net))


@pytest.mark.parametrize("mode", ["full", "first_order"])
def test_everything_under_vmap(mode):
    net, tasks = fp.flatten(mlp()), randn(2, 5, 4, 3)
    packed = packed_start(net)
    found = torch.vmap(lambda batches: objective(net, batches, mode, packed))(tasks)
    expected = torch.stack([objective(net, batches, mode, packed) for batches in tasks])
    assert_close([found, gradient(probe(found), packed)], [expected, gradient(probe(expected), packed)])


@pytest.mark.slow
def test_everything_compiles():
    net, batches = fp.flatten(mlp()), list(randn(5, 4, 3))
    start, rule = elsewhere(net), whole_rule(net)

    def stop_at_1(step):
        if step.index == 1:
            step.stop()

    def outer(w):
        def loss(w, x):
            return loss_of(net)(w, x), w[0]

        result = fp.unroll(loss, w, batches, rule, has_aux=True, accumulate=2, on_step=stop_at_1)
        return probe(result.vector) + probe(result.aux)

    torch.compiler.reset()
    compiled = torch.compile(outer, fullgraph=True, backend="aot_eager")
    assert_close(gradient(compiled(start), start), gradient(outer(start), start))


def test_first_order_losses_reach_the_start():
    w = torch.tensor([0.5], requires_grad=True)
    aux = fp.unroll(lambda v, b: (parabola(v, b),) * 2, w, [0, 1], fp.sgd(0.1), mode="first_order", has_aux=True).aux
    assert_close(gradient(aux.sum(), w), torch.tensor([-1 - 0.8]))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode", MODES)
def test_an_endless_loop_stops_and_reads_no_further(mode, context):
    batches, w = itertools.count(), torch.zeros(1, requires_grad=True)
    with context():
        result = fp.unroll(
            lambda v, b: (parabola(v, b), v),
            w,
            batches,
            fp.sgd(0.25),
            mode=mode,
            has_aux=True,
            on_step=lambda s: s.loss < 0.1 and s.stop(),
        )
    assert (next(batches), result.aux.flatten().tolist()) == (3, [0, 0.5, 0.75])
    assert result.aux.requires_grad == (context is torch.enable_grad)


def test_a_schedule_goes_on_through_vmap_and_from_a_clipped_rule():
    rule, start = fp.sgd(lambda step: [1.0, 0.5, 0.25][step]), torch.zeros(2, 1)
    first = torch.vmap(lambda w: fp.unroll(lambda v, _: v.sum(), w, [0, 1], [fp.clip(rule, 9), rule]))(start)
    second = torch.vmap(lambda w, s: fp.unroll(lambda v, _: v.sum(), w, [0], rule, state=s))(first.vector, first.state)
    assert_close(second.vector, start - 1.75)


def test_clipping_a_zero_gradient_keeps_the_meta_gradient_finite():
    w = torch.ones(2, requires_grad=True)
    assert_close(gradient(fp.unroll(parabola, w, [0], fp.clip(fp.sgd(0.1), 1)).vector.sum(), w), torch.full((2,), 0.8))


def test_a_list_of_rules_does_not_drop_a_state_that_the_next_rule_may_want():
    net = fp.flatten(mlp())
    for rules in ([Normalised(), fp.adam()], [fp.adam(), fp.grouped(net, [("*", fp.adam())])]):
        with pytest.raises(ValueError, match="step 1 cannot go on"):
            fp.unroll(parabola, elsewhere(net), [0, 1], rules)


@pytest.mark.parametrize("mode", EXACT)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_exact_with_or_without_gradients(context, mode):
    net, batches = fp.flatten(normed()), randn(2, 4, 3)
    start, direction = elsewhere(net), randn(42)

    def outer(w, mode="full"):
        return probe(fp.unroll(loss_of(net), w, batches, fp.sgd(0.1), mode=mode).vector)

    expected = gradient(outer(start), start) @ direction
    with context():
        assert_close(func.jvp(outer, (start.detach(),), (direction,))[1], expected)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(start.detach(), direction)
            assert_close(forward_ad.unpack_dual(outer(dual, mode)).tangent, expected)
            with pytest.raises(RuntimeError, match="forward mode"):
                fp.implicit(parabola, dual, None)


@pytest.mark.parametrize("mode", EXACT)
@pytest.mark.parametrize("captured", [False, True])
def test_a_gradient_penalty_sees_the_present_weights_as_constants(captured, mode):
    (net, twin), x = pair(mlp()), randn(4, 3).requires_grad_()

    def penalty(model, x):
        return gradient(probe(model(x)), x, create_graph=True).square().mean()

    def adapt(x):
        def loss(w, batch):
            return penalty(lambda x: fp.call(net, w, x), x if captured else batch)

        return fp.unroll(loss, net.flat_param, [x.requires_grad_()] * 3, fp.sgd(0.3), mode=mode).vector

    optimizer = torch.optim.SGD(twin.parameters(), 0.3)
    for _ in range(3):
        optimizer.zero_grad()
        penalty(twin, x).backward()
        optimizer.step()
    assert_close(adapt(x), join(twin.parameters()))
    assert_derivative(lambda x: probe(adapt(x)), x)


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@pytest.mark.parametrize("loss", [lambda w, _: Cube.apply(w).sum(), lambda w, _: Cube.apply(w).sin().sum()])
@pytest.mark.parametrize("run", [lambda f: f, torch.vmap])
def test_a_backward_that_is_differentiable_once_is_refused(run, loss):
    w = randn(2, 3).requires_grad_()
    with pytest.raises(RuntimeError, match=r"Cube\.backward"):
        gradient(run(lambda w: fp.unroll(loss, w, [0], fp.sgd(0.1)).vector)(w).sum(), w)
    assert run(lambda w: fp.unroll(loss, w, [0], fp.sgd(0.1), mode="first_order").vector)(w).isfinite().all()


def test_a_gradient_through_adapted_statistics_is_refused():
    net, x = fp.flatten(normed()), randn(4, 3)
    buffers = copy.deepcopy(dict(net.module.named_buffers()))
    adapted = fp.unroll(lambda w, x: probe(fp.call(net, w, x, buffers=buffers)), net.flat_param, [x], fp.sgd()).vector
    output = fp.call(net.eval(), adapted, x, buffers=buffers)
    with pytest.raises(RuntimeError, match=r"'1\.running_mean' holds running statistics"):
        output.sum().backward()
    on_purpose = fp.call(net, adapted, x, buffers=copy.deepcopy(buffers))
    assert_identical(on_purpose, output)
    assert gradient(on_purpose.sum(), net.flat_param).any()


def test_adam_copies_nothing_to_the_device():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            copies.extend(
                [operation] * (operation is torch.ops.aten._to_copy.default and args[0].device != result.device)
            )
            return result

    copies, vector, rule = [], torch.ones(3, device="meta"), fp.adamw(warm_up)
    with Watching():
        assert rule.step(vector, vector, rule.init(vector))[0].is_meta
        assert not copies
        torch.ones(()).to(vector)
    assert copies


def test_state_follows_its_tensor_in_any_order_of_the_groups():
    net, batches = fp.flatten(mlp()), randn(2, 4, 3)
    groups = [("0.bias", fp.adam(0.1)), (fp.select("2.weight")[0], fp.adam(0.1))]
    first = fp.unroll(loss_of(net), net.flat_param, batches, fp.grouped(net, groups))
    resume = partial(fp.unroll, loss_of(net), first.vector, batches, state=first.state)
    assert_identical(resume(fp.grouped(net, groups[::-1])).vector, resume(fp.grouped(net, groups)).vector)


def test_a_schedule_after_a_rule_that_did_not_count():
    run = partial(fp.unroll, parabola, randn(2), range(4))
    with pytest.raises(ValueError, match="counts no steps"):
        run([fp.sgd(0.1)] * 2 + [fp.sgd(cosine)] * 2)
    assert_close(run(fp.sgd(cosine), state={"steps_taken": 1}).vector, run(fp.sgd(lambda i: cosine(i + 1))).vector)
    expected = run(fp.adam(lambda step: 0.1 if step < 2 else cosine(step))).vector
    assert_close(run([fp.adam(0.1)] * 2 + [fp.adam(cosine)] * 2).vector, expected)


def test_a_replay_checks_aux_too():
    w, query = randn(3).requires_grad_(), randn(3)
    result = fp.unroll(
        lambda v, b: (parabola(v, b), (v * query).sin()), w, [0], fp.sgd(), mode="recompute", has_aux=True
    )
    query = -query
    with pytest.raises(RuntimeError, match="got another result"):
        result.aux.sum().backward()


@pytest.mark.parametrize("mode", ["full", "first_order"])
def test_forward_mode_through_mse_loss(mode):
    start, target, lr = randn(3), randn(3), torch.tensor(0.1, dtype=torch.float64, requires_grad=True)

    def outer(lr):
        return probe(
            fp.unroll(lambda w, y: nn.MSELoss()(w.sin(), y), start, [target] * 2, fp.sgd(lr), mode=mode).vector
        )

    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(outer(forward_ad.make_dual(lr.detach(), torch.ones_like(lr)))).tangent
    assert_close(found, gradient(outer(lr), lr))


NET = fp.flatten(nn.Linear(1, 2))


def unrolling(**options):
    arguments = {"loss_fn": parabola, "vector": torch.zeros(4), "batches": [1, 2], "rule": fp.sgd()} | options
    return lambda: fp.unroll(**arguments)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (unrolling(has_aux=True), r"must return \(loss, aux\)"),
        (unrolling(loss_fn=lambda w, b: (w.sum(), w)), "has_aux=True"),
        (unrolling(loss_fn=lambda w, b: (w.sum(), "text"), has_aux=True), "tensors or numbers"),
        (unrolling(loss_fn=lambda w, b: (w.sum(), w[:b]), has_aux=True), r"\[\(2,\)\] for number 1"),
        (unrolling(accumulate=0), "at least 1"),
        (unrolling(on_step=True), "on_step must be a function"),
        (unrolling(rule=fp.sgd(lambda step: 0.5 - step)), "got -0.5 at step 1"),
        (unrolling(rule=fp.muon()), r"fp\.grouped"),
        (unrolling(rule=fp.clip(Normalised(), cosine)), "a dict as its state"),
        (unrolling(rule=fp.grouped(NET, [("*", fp.sgd())]), vector=torch.zeros(5)), "4 entries"),
        (
            unrolling(rule=fp.grouped(NET, [("*", fp.sgd(lambda step: torch.ones(4)))])),
            "the rule for 'weight@0' turned",
        ),
        (lambda: fp.grouped(NET, [("*", fp.sgd(torch.ones(4)))]), "lr must broadcast against 'weight'"),
        (lambda: fp.adam(betas=cosine), "betas must be a pair"),
        (unrolling(rule=fp.adam(), state={"square_avg": 0}), "another kind of rule"),
        (lambda: fp.grouped(NET, [("*", fp.muon())]), "gives it 'bias'"),
        (lambda: fp.grouped(NET, [("*", fp.sgd()), ("bias", fp.sgd())]), "overlap"),
        (lambda: fp.grouped(NET, {"*": fp.sgd()}), "pairs"),
        (lambda: fp.clip(1.0, fp.sgd()), "rule must be a rule"),
        (lambda: fp.muon(adjust_lr_fn="rms"), "adjust_lr_fn must be"),
        (lambda: torch.vmap(lambda w: unrolling(vector=w, on_step=lambda s: s.loss < 1)())(randn(2, 4)), "stop"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        action()
