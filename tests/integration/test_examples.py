"""Each example, briefly. The full runs' results are in docs/examples.md."""

import gzip
import importlib
import io
import re
import struct
import zipfile

import distill
import mnist
import numpy as np
import omniglot
import pytest
import smoothing
import torch
from PIL import Image
from torch.testing import assert_close

from tests.helpers import assert_identical, slow_case
from tests.launch import torchrun

pytestmark = pytest.mark.xdist_group("examples")  # so that MNIST is parsed once


@pytest.fixture
def run(tmp_path, capsys):
    def run(name, options):
        importlib.import_module(name).main([*options.split(), "--out", str(tmp_path)])
        return capsys.readouterr().out

    return run


def accuracy(output):
    return float(re.fullmatch(r"test accuracy: (\d+\.\d)%", output.splitlines()[-1])[1])


@pytest.mark.parametrize(
    ("name", "options", "at_least"),
    [
        ("distill", "--iterations 50", 60),
        slow_case("distill", "--iterations 30 --init random --images-per-class 2 --batch 32", 20),
        slow_case("distill", "--iterations 150 --net relu", 55),
        ("trajectory_matching", "--iterations 2 --steps 3 --experts 1", 30),
        ("subnetwork", "--iterations 100 --interval 30", 60),
        ("binary_network", "--iterations 40", 60),
    ],
)
def test_learns_and_plots(run, tmp_path, name, options, at_least):
    assert accuracy(run(name, options)) > at_least
    (plot,) = tmp_path.glob("*.png")
    with Image.open(plot) as image:
        assert image.width == 900


def test_alignment(run):
    accuracies = re.findall(r": (\d+\.\d)%", run("alignment", "--iterations 30"))
    assert len(accuracies) == 5
    assert min(map(float, accuracies)) > 50


def test_smoothing_changes_only_the_second_derivative_to_that_of_a_soft_maximum():
    x = torch.randn(1, 1, 2, 2, dtype=torch.float64)
    temperature = 0.5 * x.std()
    soft = {
        torch.nn.ReLU(): lambda x: temperature * torch.nn.functional.softplus(x / temperature).sum(),
        torch.nn.MaxPool2d(2): lambda x: temperature * (x / temperature).flatten().logsumexp(0),
    }
    for layer, soft_maximum in soft.items():
        plain = torch.func.grad_and_value(lambda x, layer=layer: layer(x).sum())
        with smoothing.smoothed(layer, 0.5):
            found, hessian = plain(x), torch.autograd.functional.hessian(lambda x, layer=layer: layer(x).sum(), x)
        assert_identical(found, plain(x))
        assert_close(hessian, torch.autograd.functional.hessian(soft_maximum, x))


def test_an_interrupted_distillation_resumes_bit_for_bit(run, tmp_path, monkeypatch):
    monkeypatch.setattr(distill, "EVALUATE_EVERY", 2)
    options = "--iterations 6 --batch 16"
    with pytest.raises(SystemExit, match="there is no"):
        run("distill", f"{options} --resume")
    run("distill", options)
    expected = torch.load(tmp_path / "checkpoint.pt")
    draws, sample = iter(range(3)), mnist.Part.sample
    with monkeypatch.context() as patch:
        patch.setattr(mnist.Part, "sample", lambda *args: (next(draws), sample(*args))[1])
        with pytest.raises(StopIteration):
            run("distill", options)
    with pytest.raises(SystemExit, match="had --batch 16, not 128"):
        run("distill", "--iterations 6 --resume")
    run("distill", f"{options} --resume")
    found = torch.load(tmp_path / "checkpoint.pt")
    assert_identical(
        [found[key] for key in ("model", "best", "curve")], [expected[key] for key in ("model", "best", "curve")]
    )


@pytest.mark.slow
def test_distillation_on_two_ranks_equals_one(run, tmp_path):
    options = "--iterations 3 --batch 16 --lr 0.001"
    alone = run("distill", options)
    assert accuracy(torchrun(distill.__file__, *options.split(), "--out", tmp_path / "two")) == pytest.approx(
        accuracy(alone), abs=0.2
    )
    assert_close(*(torch.load(folder / "distilled.pt") for folder in (tmp_path, tmp_path / "two")), rtol=0, atol=1e-4)


def test_sinusoids_learn_to_adapt(run):
    one, ten = map(float, re.findall(r"(\d+\.\d+) after", run("sinusoid_maml", "--iterations 500")))
    assert ten < one < 2.5  # no single function does better than about 3


@pytest.mark.slow
def test_sinusoids_on_two_ranks_equal_one(run, tmp_path):
    outputs = (
        run("sinusoid_maml", "--iterations 20"),
        torchrun(importlib.import_module("sinusoid_maml").__file__, "--iterations", 20, "--out", tmp_path),
    )
    alone, together = ([float(error) for error in re.findall(r"(\d+\.\d+) after", output)] for output in outputs)
    assert len(alone) == 2
    assert together == pytest.approx(alone, abs=0.01)


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("tiny")
    letters = ["<|endoftext|>", "Ġ", *map(chr, range(33, 127))]
    transformers.GPT2Tokenizer(vocab={letter: i for i, letter in enumerate(letters)}, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=96, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore")  # Trainer's and peft's own
def test_fine_tuning_lowers_the_loss_of_a_fresh_base(run, tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("fine_tune.in_new_process", lambda function, *args: function(*args))
    (text := tmp_path / "text.txt").write_text("the cat sat on the mat. " * 30, "utf-8-sig")
    table = run("fine_tune", f"--model {tiny_gpt2} --data {text} --length 16 --iterations 10 --lr 0.05 --every 3")
    base, *tuned = (float(line.split()[2]) for line in table.splitlines()[-5:])
    assert max(tuned) < base
    sizes = [(tmp_path / method / "delta.safetensors").stat().st_size for method in ("fixed", "changing")]
    assert sizes[0] < sizes[1]  # the entries that were dropped are saved too
    with pytest.raises(SystemExit, match="tokens, and 6144 are needed"):
        run("fine_tune", f"--model {tiny_gpt2} --data {text} --length 512")


def test_attribution_predicts_retraining(run, tmp_path):
    output = run("data_attribution", "--iterations 35 --subsets 12")
    assert float(re.search(r"\(LDS\): (.*)", output)[1]) > 0.9
    assert int(re.search(r"highest score: (.*)", output)[1]) > 30  # 9 by chance
    assert torch.load(tmp_path / "scores.pt").count_nonzero() == 3500


@pytest.mark.slow
def test_attribution_is_the_same_on_two_ranks(run, tmp_path):
    run("data_attribution", "--iterations 35 --subsets 2")
    script = importlib.import_module("data_attribution").__file__
    torchrun(script, "--iterations", 35, "--subsets", 2, "--out", tmp_path / "two")
    assert_close(*(torch.load(folder / "scores.pt") for folder in (tmp_path, tmp_path / "two")), rtol=1e-3, atol=1e-7)


def test_attribution_finds_the_passage_of_a_query(run, tiny_gpt2, tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(2 * word for word in ["abcd", "efgh", "ijkl", "mnop", "qrst"]))
    options = f"--model {tiny_gpt2} --data {text} --length 8 --query ijklij --iterations 10 --lr 0.01 --eps-root 1e-4"
    *_, best, _, _, nudged, _ = run("data_attribution", options).splitlines()
    assert best.endswith("passage 2: ijklijkl")
    predicted, actual = map(float, re.findall(r"\+\d\.\d+", nudged))
    assert predicted == pytest.approx(actual, rel=0.15)

    written = {file: file.stat().st_mtime_ns for file in (tmp_path / "run").iterdir()}
    *_, best, _, _ = run("data_attribution", f"{options} --resume --query efghef").splitlines()
    assert best.endswith("passage 1: efghefgh")
    assert written == {file: file.stat().st_mtime_ns for file in (tmp_path / "run").iterdir()}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this torch has no chunked loss")
def test_attribution_is_the_same_with_the_chunked_loss(run, tiny_gpt2, tmp_path):
    options, scores = f"--model {tiny_gpt2} --length 8 --query ijklij --iterations 3", []
    for flag in ("", "--chunked"):
        run("data_attribution", f"{options} {flag}")
        scores.append(torch.load(tmp_path / "scores.pt"))
    assert_close(*scores, rtol=1e-3, atol=1e-7)


def test_new_tokens_change_no_other_row(run, tiny_gpt2):
    changes = run("new_tokens", f"--model {tiny_gpt2} --iterations 3").splitlines()[1:]
    assert changes == [f"{name}.weight: rows [96, 97, 98, 99] changed" for name in ("transformer.wte", "lm_head")]


@pytest.fixture
def drawings(tmp_path):
    """A zip file shaped like Omniglot's, in which each character is a noisy pattern of its own."""
    random = np.random.default_rng(0)
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("__MACOSX/images/A/character00/._00.png", "not a picture")
        archive.writestr("one-shot-classification/run01/test/item01.png", "not a character's drawing")
        for alphabet, character in ((a, c) for a in "AB" for c in range(6)):
            pattern = random.random((7, 7)).repeat(15, 0).repeat(15, 1)
            for drawing in range(3):
                file = io.BytesIO()
                Image.fromarray(pattern + 0.1 * random.random((105, 105)) > 0.5).save(file, "png")
                archive.writestr(f"images/{alphabet}/character{character:02}/{drawing:02}.png", file.getvalue())
    return tmp_path / "images.zip"


def test_omniglot(run, drawings):
    output = run("omniglot_maml", f"--data {drawings} --iterations 3 --tasks 2 --test-tasks 10")
    assert "6 test characters from A;" in output
    assert accuracy(output) > 50


def test_omniglot_loads_alike_from_archives_folders_and_both(drawings, tmp_path):
    expected = omniglot.load([drawings])
    with zipfile.ZipFile(drawings) as archive:
        archive.extractall(tmp_path / "unpacked")
    for path in (tmp_path / "unpacked", tmp_path):
        assert_identical(omniglot.load([path]), expected)
    with pytest.raises(SystemExit, match="found no drawing"):
        omniglot.load([tmp_path / "nowhere"])


@pytest.mark.parametrize("name", ["{}-idx{}-ubyte", "{}.idx{}-ubyte", "MNIST/raw/{}-idx{}-ubyte.gz", "mnist.npz"])
def test_full_mnist_files(name, tmp_path):
    pixels, labels = (
        np.random.default_rng(0).integers(256, size=(16, 28, 28), dtype=np.uint8),
        np.arange(16, dtype=np.uint8),
    )
    np.savez(tmp_path / "mnist.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    for part in ("train", "t10k") if "idx" in name else ():
        for kind, values in (("images", pixels), ("labels", labels)):
            path = tmp_path / name.format(f"{part}-{kind}", values.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            data = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape) + values.tobytes()
            path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    (other := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    (other / "train-images-idx3-ubyte").write_bytes(b"shoes")
    train, validation, test = mnist.load(tmp_path if "idx" in name else tmp_path / name)
    assert sorted([*train.labels.tolist(), *validation.labels.tolist()]) == test.labels.tolist() == list(range(16))
    assert_close(test.images[:, 0] * mnist.STD + mnist.MEAN, torch.tensor(pixels) / 255)
    if "idx" in name:
        path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(SystemExit, match="cut short" if "idx" in name else "has no train-images"):
        mnist.load.__wrapped__(tmp_path)


@pytest.mark.parametrize("form", ["from 0 to 1", "floats to 255", "flat", "one-hot", "normalised", "colour"])
def test_mnist_arrays_as_people_save_them(form, tmp_path):
    pixels, labels = np.random.default_rng(0).integers(256, size=(10, 28, 28)), np.arange(10)
    forms = {"from 0 to 1": pixels[..., None] / 255, "floats to 255": 1.0 * pixels, "flat": pixels.reshape(10, -1)}
    x = (forms | {"normalised": pixels / 128 - 1, "colour": np.stack([pixels] * 3, -1)}).get(form, pixels)
    y = np.eye(10) if form == "one-hot" else labels
    np.savez(path := tmp_path / "mnist.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    if form in ("normalised", "colour"):
        with pytest.raises(SystemExit, match="must have"):
            mnist.load(path)
    else:
        images, found = mnist.load(path)[2]
        assert_close((images[:, 0] * mnist.STD + mnist.MEAN, found), (torch.tensor(pixels) / 255, torch.tensor(labels)))
