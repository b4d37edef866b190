import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import (
    Tied,
    assert_identical,
    assert_same_state,
    mlp,
    normed,
    randn,
    through_torch_save,
    train,
    trainable,
)

SELECTORS = [
    "1.bias",
    fp.select("0.weight")[[2, 0]],
    fp.select("0.weight")[1, :, 0],
    fp.select("1.weight")[:, 1:3],
    fp.select("1.weight")[[4, 1], [0, 3]],
    fp.select("0.bias")[::2],
    "2.0",
]


def model():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Conv1d(2, 3, 2), nn.Linear(4, 5), nn.ParameterList([torch.tensor(1.0)])])


def tuned(source, *selectors, **options):
    for leaf in fp.split(source, *selectors, **options):
        leaf.data += torch.rand_like(leaf) + 1
    return source


def split_elsewhere(target):
    fp.split(target, fp.select("*.weight")[:, 1])
    return target


KINDS = [lambda m: m, fp.flatten]


@given(
    st.lists(st.sampled_from(SELECTORS), min_size=1, unique_by=id),
    st.sampled_from(KINDS),
    st.sampled_from([*KINDS, split_elsewhere, lambda m: split_elsewhere(fp.flatten(m))]),
)
def test_a_delta_turns_the_base_into_the_tuned_model(selectors, source_kind, target_kind):
    source, target = tuned(source_kind(model()), *selectors), target_kind(model())
    undo = fp.load_delta(target, load(save(fp.delta(source))))
    assert_same_state(target, source)
    assert not torch.equal(*(fp.flatten(model()).layout.pack(m.state_dict()) for m in (target, model())))
    fp.load_delta(target, load(save(undo)))
    assert_identical(dict(target.state_dict()), dict(model().state_dict()))


def test_a_flattened_split_a_tied_weight_and_another_dtype():
    base = Tied()
    source = fp.flatten(tuned(copy.deepcopy(base), fp.select("head.weight")[2]))
    source.flat_param.data += 1
    fp.load_delta(base.float(), fp.delta(source))
    assert_same_state(base, source.float())


def test_float32_leaves_come_back_whole():
    selection = fp.select("1.weight")[:, 1:3], "1.bias"
    source, target = tuned(model().bfloat16(), *selection, dtype=torch.float32), model().bfloat16()
    leaves = fp.split(target, *selection, dtype=torch.float32)
    fp.load_delta(target, fp.delta(source))
    assert_same_state(target, source)
    assert_identical(leaves, [p for p in source.parameters() if p.requires_grad])


@pytest.mark.parametrize(("index", "most"), [((slice(None), slice(0, 512, 8)), 1.01), ("scattered", 1.6)])
def test_a_file_is_about_the_size_of_the_selection(index, most):
    layer = nn.Linear(512, 1024)
    (leaf,) = fp.split(layer, fp.select("weight")[torch.rand(1024, 512) < 0.005 if index == "scattered" else index])
    assert len(save(fp.delta(layer))) < most * leaf.nbytes


HUGE = torch.zeros(1, dtype=torch.int8).expand(2**40)  # one byte in a file from torch.save


def without(delta, key):
    return {name: value for name, value in delta.items() if name != key}


def renamed(delta, old, new):
    return {name.replace(old, new): value for name, value in delta.items()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: renamed(d, "2.weight", "2.wieght"), r"Did you mean '2\.weight'"),
        (lambda d: d | {"2.weight/0/shape": torch.tensor([2, 6])}, r"shape \[2, 6\], but the model's has \[2, 5\]"),
        (lambda d: d | {"2.weight/0/columns": torch.tensor([0, 2, 3])}, "columns from 0 to 4"),
        (lambda d: d | {"2.weight/0/columns": torch.tensor([-1, 2, 2])}, "columns from 0 to 4"),
        (lambda d: d | {"2.weight/0/columns": torch.tensor([1, 0, 1])}, "distinct"),
        (lambda d: d | {"2.weight/0/columns": torch.ones(3)}, "integer"),
        (lambda d: d | {"2.weight/0/values": randn(3, 2)}, r"values of shape \(2, 3\)"),
        (lambda d: without(d, "2.weight/0/columns"), "was saved with"),
        (lambda d: renamed(d, "columns", "colours"), "did not put there"),
        (lambda d: d | {"flatparam_delta": torch.tensor([4, 0])}, "Upgrade"),
        (lambda d: d | {"2.weight/0/values": d["2.weight/0/values"].view(torch.long)}, "floating-point"),
        (lambda d: d | {"2.weight/0/leaf": torch.tensor([0, -1, 4])}, "does not fit"),
        (lambda d: d | {"2.weight/parameter": torch.tensor([0])}, "no fingerprint"),
        (
            lambda d: (
                d | {"2.weight/0/values": d["2.weight/0/values"].half(), "2.weight/0/columns": torch.tensor([0, 1, 3])}
            ),
            "checksum",
        ),
        (lambda d: d | {"2.weight/0/values": d["2.weight/0/values"].nextafter(torch.tensor(9.0))}, "checksum"),
        (lambda d: d | {"2.weight/0/columns": torch.tensor([0, 1, 3], dtype=torch.int8)}, "checksum"),
        (lambda d: d | {"flatparam_delta": d["flatparam_delta"][:-1]}, "checksum"),
        (lambda d: d | {"2.weight/0/columns": HUGE}, "lacks that much data"),
        (lambda d: d | {"2.weight/0/shape": HUGE}, "lacks that much data"),
        (lambda d: d | {"flatparam_delta": HUGE}, "lacks that much data"),
        (lambda d: mlp().state_dict(), "load_state_dict"),
        (lambda d: "delta.safetensors", "load_file"),
    ],
)
def test_a_wrong_delta_writes_nothing(damage, message):
    target = mlp()
    delta = fp.delta(tuned(copy.deepcopy(target), "0.bias", fp.select("2.weight")[:, ::2]))
    before = copy.deepcopy(target)
    with pytest.raises((TypeError, ValueError), match=message):
        fp.load_delta(target, damage(delta))
    assert_same_state(target, before)


def test_a_file_that_was_cut_off_does_not_open():
    with pytest.raises(SafetensorError):
        load(save(fp.delta(tuned(mlp(), "0")))[:-8])


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_is_not_split(kind):
    with pytest.raises(ValueError, match="not split"):
        fp.delta(kind(mlp()))


def test_what_was_unfrozen_after_the_split_is_saved_too():
    source, target = tuned(model(), "1.bias"), model()
    source[0].bias.requires_grad_().data += 1
    fp.load_delta(target, fp.delta(source))
    assert_same_state(target, source)


@given(
    st.lists(st.sampled_from(SELECTORS), min_size=2, max_size=4),
    st.sampled_from(KINDS),
    st.sampled_from([lambda m: m, lambda m: fp.merge(m) or m, copy.deepcopy, through_torch_save]),
)
def test_it_has_what_earlier_splits_trained(selectors, kind, between):
    source, target = kind(model()), model()
    for selector in selectors[:-1]:
        source = between(tuned(source, selector))
    fp.load_delta(target, fp.delta(tuned(source, selectors[-1])))
    assert_same_state(target, source)


def test_an_entry_that_is_selected_again_is_saved_once():
    layer = nn.Linear(4, 6)
    for rows in ([0, 1], [1, 2], [2, 5]):
        tuned(layer, fp.select("weight")[rows])
    assert sum(len(value) for key, value in fp.delta(layer).items() if key.endswith("values")) == 4


def test_a_run_that_resumes_from_a_delta_saves_its_entries_again():
    first, resumed, target = tuned(model(), "1.bias"), model(), model()
    fp.load_delta(resumed, fp.delta(first))
    fp.load_delta(target, fp.delta(tuned(resumed, "0.bias")))
    assert_same_state(target, resumed)


def test_the_present_float32_leaves_count_over_an_earlier_selection():
    source, target = tuned(model().bfloat16(), fp.select("1.weight")[:2], dtype=torch.float32), model().bfloat16()
    earlier = source[1].weight_slice0.detach().clone()
    (leaf,), (loaded,) = (fp.split(m, fp.select("1.weight")[:, 1:3], dtype=torch.float32) for m in (source, target))
    assert_identical(leaf[:2], earlier[:, 1:3])
    leaf.data += 1e-4
    before = loaded.detach().clone()
    undo = fp.load_delta(target, fp.delta(source))
    assert_identical(loaded, leaf)
    fp.load_delta(target, undo)
    assert_identical(loaded, before)


@pytest.mark.parametrize("kind", KINDS)
def test_it_has_the_buffers_that_moved(kind):
    base = normed()
    base.register_buffer("constant", torch.ones(3))
    source = tuned(kind(copy.deepcopy(base)), fp.select("0.weight")[:2])
    source(randn(4, 3))
    delta, before = fp.delta(source), copy.deepcopy(base)
    assert "constant/0/values" not in delta
    undo = fp.load_delta(base, delta)
    assert_same_state(base, source)
    fp.load_delta(base, undo)
    assert_same_state(base, before)


DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_same_base_in_another_dtype_is_taken(dtype):
    base = mlp(dtype=dtype)
    source = tuned(copy.deepcopy(base), fp.select("2.weight")[:1])
    for other in DTYPES:
        fp.load_delta(target := copy.deepcopy(base).to(other), fp.delta(source))
        assert_close(target[2].weight.double(), source[2].weight.double(), rtol=2**-7, atol=1e-4)


@given(st.sampled_from(DTYPES), st.integers(0, 4999), st.integers(0, 3))
def test_a_base_that_differs_in_one_bit_of_one_entry_is_refused(dtype, column, row):
    base = nn.Linear(5000, 5).to(dtype)
    delta = fp.delta(tuned(copy.deepcopy(base), fp.select("weight")[4]))
    base.weight.data.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])[row, column] ^= 1
    before = copy.deepcopy(base)
    with pytest.raises(ValueError, match=r"another base.*'weight'.*strict=False"):
        fp.load_delta(base, delta)
    assert_same_state(base, before)
    fp.load_delta(base, delta, strict=False)
    assert_identical(base.weight[4], delta["weight/0/values"][0].to(dtype))


def test_a_delta_loads_over_itself_and_over_another_task_only_after_the_undo():
    base = mlp(3, 64, 2)
    sources = [tuned(copy.deepcopy(base), fp.select("0.weight")[rows]) for rows in ([0, 1], [2, 3])]
    undo = fp.load_delta(base, fp.delta(sources[0]))
    fp.load_delta(base, fp.delta(sources[0]))
    with pytest.raises(ValueError, match="first undo"):
        fp.load_delta(base, fp.delta(sources[1]))
    fp.load_delta(base, undo)
    fp.load_delta(base, fp.delta(sources[1]))
    assert_same_state(base, sources[1])


def test_a_model_with_fewer_layers_or_other_statistics_is_refused():
    base = normed()
    delta = fp.delta(tuned(copy.deepcopy(base), "0.bias"))
    with pytest.raises(ValueError, match=r"lacks '3\.bias'"):
        fp.load_delta(base[:2], delta)
    base(randn(4, 3))
    with pytest.raises(ValueError, match=r"another base.*'1\."):
        fp.load_delta(base, delta)


@pytest.mark.parametrize(
    "selectors", [["embed.weight"], [fp.select("embed.weight")[2]], [fp.select("[eh]*.weight")[2]]]
)
def test_weights_must_be_tied_as_they_were(selectors):
    tied = Tied()
    untied = copy.deepcopy(tied)
    untied.head.weight = nn.Parameter(untied.head.weight.detach().clone())
    for source, target in ((tied, untied), (untied, tied)):
        with pytest.raises(ValueError, match=r"head\.weight"):
            fp.load_delta(target, fp.delta(tuned(copy.deepcopy(source), *selectors)))


def test_changes_that_no_split_has_listed_are_saved_too():
    base = mlp(3, 64, 2)
    checkpoint = tuned(tuned(copy.deepcopy(base), "2.bias", fp.select("0.weight")[:2]), fp.select("0.weight")[2:4])
    fp.split(resumed := copy.deepcopy(base), fp.select("0.weight")[2:4])
    resumed.load_state_dict(checkpoint.state_dict())
    with pytest.warns(UserWarning, match="larger than the selection: it has all of 2 parameters"):
        delta = fp.delta(resumed)
    assert "2.weight/0/values" not in delta
    fp.load_delta(base, delta)
    assert_same_state(base, checkpoint)


@given(
    st.lists(st.sampled_from(SELECTORS), min_size=1, unique_by=id),
    st.sampled_from([None, torch.float64]),
    st.sampled_from(KINDS),
)
def test_a_trainable_delta_brings_its_selection_back(selectors, dtype, kind):
    source, target = tuned(tuned(kind(model().bfloat16()), "0.bias"), *selectors, dtype=dtype), kind(model().bfloat16())
    fp.load_delta(target, load(save(fp.delta(source))), trainable=True)
    assert_identical(*({name: p for name, p in m.named_parameters() if p.requires_grad} for m in (target, source)))
    assert_identical(trainable(target), trainable(source))
    assert_identical(fp.delta(target), fp.delta(source))


def test_training_goes_on_from_a_trainable_delta_and_an_optimizers_state():
    base, x = mlp(), randn(4, 3)
    source = tuned(copy.deepcopy(base), fp.select("0.bias")[1:], fp.select("0.weight")[[3, 1]], "2")
    train(source, x, optimizer := torch.optim.Adam(source.parameters()))
    undo = fp.load_delta(base, fp.delta(source), trainable=True)
    (resumed := torch.optim.Adam(base.parameters())).load_state_dict(through_torch_save(optimizer.state_dict()))
    assert_identical(train(base, x, resumed), train(source, x, optimizer))
    with pytest.raises(ValueError, match="has its selection"):
        fp.load_delta(base, undo, trainable=True)


def test_wrappers_leave_no_trace_in_the_names():
    base, x = mlp(), randn(4, 3)
    source, rows = copy.deepcopy(base), fp.select("0.weight")
    optimizer = fp.MaskedOptimizer(source, torch.optim.SGD, [rows[:2], "2.bias"], lr=0.1)
    source[0], source[2] = checkpoint_wrapper(source[0]), checkpoint_wrapper(source[2])
    for selector in (rows[1:3], rows[:, 0]):
        train(source, x, optimizer)
        optimizer.reselect([selector, "2.bias"])
    train(source, x, optimizer)
    wrapped = nn.Sequential(checkpoint_wrapper(copy.deepcopy(base[0])), *copy.deepcopy(base[1:]))
    for target in (base, wrapped):
        fp.load_delta(torch.compile(target), fp.delta(nn.DataParallel(source)), trainable=True)
        assert_same_state(target, source)


def test_a_delta_may_be_renamed_converted_or_marked_as_edited():
    source = tuned(model(), fp.select("1.weight")[:2])
    delta = fp.delta(source)
    fp.load_delta(nn.Sequential(target := model()), renamed(delta, "1.weight", "0.1.weight"))
    assert_same_state(target, source)
    fp.load_delta(target, delta | {"1.weight/0/values": delta["1.weight/0/values"].half()})
    assert_identical(target[1].weight[:2], source[1].weight[:2].half().float())
    in_bfloat16 = fp.delta(source.bfloat16())
    fp.load_delta(target, {key: t.half() if t.is_floating_point() else t for key, t in in_bfloat16.items()})
    delta["1.weight/0/values"].zero_()
    delta["flatparam_delta"][0] = 1
    fp.load_delta(target, delta)
    assert not target[1].weight[:2].any()


def test_loading_many_slices_of_one_weight_takes_linear_work():
    def operations(count):
        layer = tuned(nn.Linear(3, count), *[fp.select("weight")[i] for i in range(count)])
        delta = fp.delta(layer)
        with torch.profiler.profile(acc_events=True) as profile:
            fp.load_delta(layer, delta)
        return len(profile.profiler.kineto_results.events())

    assert operations(40) < 5 * operations(10)


def test_heads_beside_the_split_module_or_added_to_it_are_saved():
    def with_head(module):
        module[0].append(nn.Linear(2, 2).double())
        return module

    base = nn.Sequential(mlp(), nn.Linear(2, 2).double())
    tuned((source := copy.deepcopy(base))[0], fp.select("0.weight")[:2])
    source[1].weight.data += 1
    with_head(source)[0][3].requires_grad_(False)
    with pytest.warns(UserWarning, match="larger than the selection"):
        fp.load_delta(with_head(base), fp.delta(source))
    assert_same_state(base, source)
