"""``examples/distill_convnet.py``, briefly, and the files that it reads."""

import io
import pickle
import tarfile

import cifar
import distill_convnet
import mnist
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import flatparam as fp
from tests.helpers import assert_identical, randn
from tests.integration.test_examples import accuracy
from tests.launch import torchrun

pytestmark = pytest.mark.xdist_group("examples")  # so that MNIST is parsed once
SMALL = "--width 8 --steps 3 --window 2 --batch 8 --networks 1"


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(distill_convnet, "TESTED_WIDTH", 16)
    monkeypatch.setattr(distill_convnet, "TESTED_STEPS", 20)

    def run(options, folder="out"):
        distill_convnet.main([*f"{SMALL} --rate 0.01 {options}".split(), "--out", str(tmp_path / folder)])
        return capsys.readouterr().out, torch.load(tmp_path / folder / "distilled.pt")

    return run


def test_the_meta_gradient_of_a_window_is_its_slope():
    args = distill_convnet.parse(SMALL.split())
    net = fp.flatten(distill_convnet.convnet((3, 8, 8), 2).double())
    labels, real = torch.eye(10).double()[:3], mnist.Part(randn(4, 3, 8, 8), torch.arange(4))

    def outcome(images, labels):
        torch.manual_seed(1)
        return distill_convnet.real_loss(net, net.flat_param.detach(), mnist.Part(images, labels), real, 0, args)

    assert torch.autograd.gradcheck(
        outcome, (randn(3, 3, 8, 8).requires_grad_(), labels.requires_grad_()), fast_mode=True
    )


def test_a_killed_run_goes_on_bit_for_bit_and_refuses_other_options(run, monkeypatch):
    monkeypatch.setattr(distill_convnet, "SAVE_EVERY", 2)
    options = "--iterations 4 --learn-labels"
    with pytest.raises(SystemExit, match="there is no"):
        run(f"{options} --resume")
    output, expected = run(options, "whole")
    assert accuracy(output) > 40
    assert not torch.equal(expected["labels"], torch.eye(10))
    draws, sample = iter(range(3)), mnist.Part.sample
    monkeypatch.setattr(mnist.Part, "sample", lambda *args: (next(draws), sample(*args))[1])
    with pytest.raises(StopIteration):
        run(options)
    with pytest.raises(SystemExit, match="another --iterations"):
        run("--iterations 5 --learn-labels")
    draws = iter(range(2))
    assert_identical(run(options)[1], expected)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    output = torchrun(distill_convnet.__file__, *SMALL.split(), "--iterations", 3, "--out", tmp_path)
    assert accuracy(output) > 50


PIXELS, LABELS = np.random.default_rng(0).integers(256, size=(10, 3072), dtype=np.uint8), np.arange(10, dtype=np.uint8)


def write_cifar(folder, version, is_packed):
    if version == "binary":
        inner, suffix, data = "cifar-10-batches-bin", ".bin", np.column_stack([LABELS, PIXELS]).tobytes()
    else:
        inner, suffix, data = "cifar-10-batches-py", "", pickle.dumps({b"data": PIXELS, b"labels": LABELS.tolist()}, 2)
    (folder / inner).mkdir()
    for name in cifar.BATCHES:
        (folder / inner / f"{name}{suffix}").write_bytes(data)
    if not is_packed:
        return folder / inner
    with tarfile.open(path := folder / f"cifar-10-{version}.tar.gz", "w:gz") as archive:
        archive.add(folder / inner, inner)
    return path


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("version", ["python", "binary"])
def test_cifar_files(version, is_packed, tmp_path):
    path = write_cifar(tmp_path, version, is_packed)
    for given in (path, tmp_path):
        train, validation, test = distill_convnet.load(given)
        assert sorted([*train.labels.tolist(), *validation.labels.tolist()]) == sorted(LABELS.tolist() * 5)
        assert_close(test.images * cifar.STD + cifar.MEAN, torch.tensor(PIXELS).view(10, 3, 32, 32) / 255)
    file = path if is_packed else next(path.glob("test_batch*"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 3])
    with pytest.raises(SystemExit, match="cut short"):
        distill_convnet.load(path)


def test_a_pickle_that_is_no_batch_is_not_run_and_two_data_sets_are_not_guessed_between(tmp_path):
    (write_cifar(tmp_path, "python", False) / "test_batch").write_bytes(pickle.dumps(io.StringIO))
    with pytest.raises(SystemExit, match="no batch of CIFAR-10"):
        distill_convnet.load(tmp_path)
    (tmp_path / "FashionMNIST").mkdir()
    with pytest.raises(SystemExit, match="several data sets"):
        distill_convnet.load(tmp_path)


def test_colour_images_are_distilled_and_drawn(run, tmp_path):
    _, result = run(f"--iterations 1 --images-per-class 2 --data {write_cifar(tmp_path, 'python', False)}")
    assert result["images"].shape == (20, 3, 32, 32)
    assert_identical(result["labels"].argmax(1), torch.arange(10).repeat_interleave(2))
    with Image.open(tmp_path / "out" / "distilled.png") as image:
        assert image.width == 900
