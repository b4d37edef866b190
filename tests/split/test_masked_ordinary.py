"""``MaskedOptimizer`` on an ordinary model. The oracles are one optimizer for each entry, and the flat model's."""

import copy
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import flatparam as fp
from tests.helpers import assert_identical, assert_same_state, join, load, mlp, through_torch_save, trainable
from tests.split.test_masked_optimizer import COLUMNS, ELEMENTWISE, ROWS, SELECTORS, SHAPE_AWARE, X

OTHER_ROWS, OTHER_COLUMNS = fp.select("0.weight")[[4, 2, 3]], fp.select("2.weight")[:, :3]


def loss(model):
    return model(X.to(next(model.parameters()))).sub(1).square().mean()


def train(model, optimizer, steps=2):
    def closure():
        optimizer.zero_grad()
        (value := loss(model)).backward()
        return value

    for _ in range(steps):
        optimizer.step(closure)


@given(st.sampled_from(ELEMENTWISE), st.lists(st.tuples(SELECTORS, st.integers(0, 2)), min_size=2, max_size=5))
def test_any_change_of_selection_equals_one_optimizer_per_entry(choice, phases):
    (kind, options), model = choice, mlp()
    twin, base, masks = copy.deepcopy(model), copy.deepcopy(model), fp.flatten(mlp())
    optimizer = fp.MaskedOptimizer(model, kind, [phases[0][0]], lr=0.05, **options)
    entries, own = [value.clone().requires_grad_() for value in join(twin.parameters()).detach()], {}
    for selector, steps in phases:
        optimizer.reselect([selector])
        selected = masks.mask(selector).nonzero()[:, 0].tolist()
        own = {i: own.get(i) or kind([entries[i]], lr=0.05, **options) for i in selected}
        for _ in range(steps):
            grads = join(torch.autograd.grad(loss(load(twin, torch.stack(entries))), trainable(twin)))
            for i in own:
                entries[i].grad = grads[i].clone()
                own[i].step()
        train(model, optimizer, steps)
        assert_close(join(model.state_dict().values()), torch.stack(entries))
    fp.load_delta(base, fp.delta(model))
    assert_same_state(base, model)


@pytest.mark.parametrize(("kind", "options"), SHAPE_AWARE)
def test_it_equals_the_flat_models(kind, options):
    model = mlp()
    net = fp.flatten(copy.deepcopy(model))
    for each in (model, net):
        optimizer = fp.MaskedOptimizer(each, kind, [[ROWS, COLUMNS]], lr=0.05, **options)
        train(each, optimizer)
        optimizer.reselect([[OTHER_ROWS, OTHER_COLUMNS]])
        train(each, optimizer)
    assert_same_state(model, net)


def test_it_computes_no_dense_gradient_and_keeps_leaves_of_the_same_shape():
    model = nn.Linear(64, 64)
    optimizer = fp.MaskedOptimizer(model, optim.Adam, [fp.select("weight")[:, :2]])
    (leaf,) = trainable(model)
    optimizer.reselect([fp.select("weight")[:, [9, 1]]])
    assert optimizer.param_groups[0]["params"][0] is trainable(model)[0] is leaf
    output = model(torch.randn(8, 64)).sum()
    with FlopCounterMode(display=False) as counter:
        output.backward()
    assert counter.get_total_flops() == 2 * 8 * 64 * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["state_dict", "optimizer first", "pickle"])
def test_it_resumes_bit_for_bit_and_its_last_delta_is_complete(dtype, how):
    def start():
        fp.split(model := copy.deepcopy(base), ROWS, dtype=torch.float32)
        return model, fp.MaskedOptimizer(model, optim.AdamW, [ROWS, {"params": "0.bias", "lr": 0.01}], lr=1e-3)

    base = mlp(dtype=dtype)
    model, optimizer = start()
    train(model, optimizer)
    optimizer.reselect([OTHER_ROWS, {"params": COLUMNS, "lr": 0.01}])
    train(model, optimizer)
    if how == "pickle":
        resumed, resumed_optimizer = through_torch_save((model, optimizer))
    else:
        resumed, resumed_optimizer = start()
        loads = [(resumed, model), (resumed_optimizer, optimizer)]
        for target, source in loads[:: -1 if how == "optimizer first" else 1]:
            target.load_state_dict(through_torch_save(source.state_dict()))
        fp.split(narrow := copy.deepcopy(base).bfloat16(), ROWS, dtype=torch.bfloat16)
        with pytest.raises(ValueError, match=r"dtype=torch\.float32") if dtype == torch.bfloat16 else nullcontext():
            fp.MaskedOptimizer(narrow, optim.AdamW, [ROWS]).load_state_dict(optimizer.state_dict())
    for pair in ((model, optimizer), (resumed, resumed_optimizer)):
        train(*pair)
        pair[1].reselect([ROWS, OTHER_COLUMNS])
        train(*pair)
    assert {leaf.dtype for leaf in trainable(resumed)} == {torch.float32}
    assert_identical(trainable(resumed), trainable(model))
    fp.load_delta(base, fp.delta(resumed))
    assert_identical(dict(base.state_dict()), dict(model.state_dict()))


def test_a_scaler_clipping_and_a_scheduler_see_the_selection():
    models = [mlp(dtype=torch.float32)]
    models.append(copy.deepcopy(models[0]))
    plain = optim.Adam(fp.split(models[1], ROWS, COLUMNS), 0.1)
    for model, optimizer in zip(
        models, (fp.MaskedOptimizer(models[0], optim.Adam, [ROWS, COLUMNS], lr=0.1), plain), strict=True
    ):
        scaler, scheduler = torch.amp.GradScaler("cpu"), optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss(model)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer), scaler.update(), scheduler.step()
    assert_identical(*(dict(model.state_dict()) for model in models))


def test_a_compiled_model_follows_the_selection():
    torch.compiler.reset()
    model = mlp()
    twin = copy.deepcopy(model)
    for each, run in ((model, torch.compile(model, backend="aot_eager")), (twin, twin)):
        optimizer = fp.MaskedOptimizer(each, optim.Adam, [ROWS], lr=0.05)
        for rows in (OTHER_ROWS, fp.select("0.weight")[[0, 2, 1]]):
            train(run, optimizer)
            optimizer.reselect([rows])
        train(run, optimizer)
    assert_same_state(model, twin)


@pytest.mark.parametrize("passes_after", [0, 1])
@pytest.mark.parametrize("selector", [OTHER_ROWS, COLUMNS, "0.bias"])
def test_a_reselect_between_a_backward_pass_and_its_step_is_refused(selector, passes_after):
    model = mlp()
    before, optimizer = copy.deepcopy(model), fp.MaskedOptimizer(model, optim.SGD, [ROWS])
    loss(model).backward()
    optimizer.reselect([selector])
    for _ in range(passes_after):
        loss(model).backward()
    with pytest.raises(RuntimeError, match="after the step"):
        optimizer.step()
    assert_same_state(model, before)


@pytest.mark.parametrize(("owner", "set_to_none", "steps"), [(0, True, 0), (1, True, 0), (1, False, 0), (0, False, 1)])
def test_a_gradient_that_was_used_or_cleared_is_not_missed(owner, set_to_none, steps):
    twin = copy.deepcopy(model := mlp())
    optimizer = fp.MaskedOptimizer(model, optim.SGD, [{"params": ROWS, "lr": 0}])
    loss(model).backward()
    for _ in range(steps):
        optimizer.step()
    optimizer.reselect([{"params": OTHER_ROWS, "lr": 0.1}])
    (model, optimizer)[owner].zero_grad(set_to_none)
    loss(model).backward()
    optimizer.step()
    train(twin, optim.SGD(fp.split(twin, OTHER_ROWS), 0.1), steps=1)
    assert_same_state(model, twin)


@pytest.mark.parametrize("kind", [lambda model: model, fp.flatten], ids=["ordinary", "flat"])
def test_small_steps_add_up_in_half_precision_across_a_change_and_a_resume(kind):
    base = nn.Linear(3, 4).bfloat16()
    nn.init.ones_(base.weight)

    def run(model, optimizer):  # each step is a twentieth of the distance to the next bfloat16 number
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.ones(3).bfloat16()).sum().backward()
            optimizer.step()

    model, resumed, rows = kind(copy.deepcopy(base)), kind(copy.deepcopy(base)), fp.select("weight")
    optimizer, again = (fp.MaskedOptimizer(each, optim.SGD, [rows[:2]], lr=2**-8 / 20) for each in (model, resumed))
    run(model, optimizer)
    optimizer.reselect([rows[1:3]])
    again.load_state_dict(through_torch_save(optimizer.state_dict()))
    resumed.load_state_dict(model.state_dict())
    run(resumed, again)
    again.param_groups[0]["lr"] /= 5
    run(resumed, again)
    assert resumed.state_dict()["weight"][:, 0].tolist() == [1, 1 - 2**-8, 1, 1]  # after 5, 11, 6 and 0 twentieths


def test_masks_by_name_are_a_group_and_may_leave_it_empty():
    model = mlp()
    masks = {name: weight.abs() > 0.3 for name, weight in model.named_parameters()}
    before, nothing = copy.deepcopy(model.state_dict()), {"0.bias": torch.zeros(5, dtype=torch.bool)}
    train(model, fp.MaskedOptimizer(model, optim.AdamW, [masks, nothing], lr=0.1))
    assert_identical({name: value != before[name] for name, value in model.state_dict().items()}, masks)
    with pytest.raises(ValueError, match="selects no entry"):
        fp.MaskedOptimizer(model, optim.AdamW, nothing)


def test_an_optimizer_that_lacks_a_tensor_which_has_joined_is_refused():
    model = mlp()
    both = [optim.SGD([leaf]) for leaf in fp.split(model, "0.bias", "2.bias")]
    for selectors in (["0.bias", "2.bias"], ["2.bias", "0.bias"]):
        fp.split(model, selectors)
        for optimizer in both:
            optimizer.step()
    fp.split(model, "0.bias", "2")
    with pytest.raises(RuntimeError, match=r"lacks '2\.weight'"):
        both[0].step()


def test_bad_input_changes_nothing():
    model = mlp()
    optimizer = fp.MaskedOptimizer(model, optim.Adam, [ROWS], lr=0.1)
    runner = fp.MaskedOptimizer(fp.flatten(mlp()), optim.Adam, [ROWS]).state_dict()
    for attempt, message in [
        (lambda: optimizer.reselect(["0.wieght"]), "named_parameters"),
        (lambda: optimizer.load_state_dict(runner), "flat model's"),
        (lambda: fp.MaskedOptimizer(model, optim.Adam, [COLUMNS], lr=-1), "learning rate"),
        (lambda: fp.MaskedOptimizer(nn.DataParallel(model), optim.Adam, "*"), r"\.module"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer)
    assert [int((value != before[key]).sum()) for key, value in model.state_dict().items()] == [9, 0, 0, 0]


@pytest.mark.parametrize("change", [fp.merge, lambda model: fp.MaskedOptimizer(model, optim.SGD, [OTHER_ROWS])])
def test_another_selection_of_the_same_model_is_loud(change):
    optimizer = fp.MaskedOptimizer(model := mlp(), optim.SGD, [ROWS])
    change(model)
    with pytest.raises(RuntimeError, match="split"):
        optimizer.step()


def test_an_average_of_parameters_is_refused_after_a_change_and_one_of_state_dicts_is_right():
    model = mlp()
    optimizer = fp.MaskedOptimizer(model, optim.SGD, [ROWS], lr=0.1)
    paired, (merged, expected) = optim.swa_utils.AveragedModel(model), (copy.deepcopy(model), [])
    fp.merge(merged)
    for count, selector in enumerate((ROWS, OTHER_ROWS), 1):
        optimizer.reselect([selector])
        train(model, optimizer)
        paired(X)
        paired.update_parameters(model)
        torch._foreach_lerp_(list(merged.state_dict().values()), list(model.state_dict().values()), 1 / count)
        expected.append(model[0].weight.detach().clone())
    assert_close(merged[0].weight, sum(expected) / 2)
    with pytest.raises(RuntimeError, match="selection has changed since"):
        paired(X)


def test_another_optimizer_or_a_scheduler_that_cannot_follow_is_refused():
    model = mlp()
    optimizer = fp.MaskedOptimizer(model, optim.SGD, [ROWS])
    other, _ = optim.Adam(trainable(model)), optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.reselect([OTHER_ROWS])
    with pytest.raises(RuntimeError, match=r"optimizers=\(optimizer"):
        other.step()
    optimizer.reselect([ROWS, COLUMNS])
    with pytest.raises(RuntimeError, match=r"\[\[a, b\]\]"):
        optimizer.step()
    optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()


def test_selecting_under_inference_mode():
    models = [mlp()]
    models.append(copy.deepcopy(models[0]))
    for model, context in zip(models, (torch.inference_mode, torch.enable_grad), strict=True):
        with context():
            fp.split(model, ROWS)
        train(model, optimizer := fp.MaskedOptimizer(model, optim.Adam, [ROWS]))
        with context():
            optimizer.reselect([fp.select("0.weight")[torch.tensor([4, 2, 3])], COLUMNS])
        train(model, optimizer)
    assert_same_state(*models)
