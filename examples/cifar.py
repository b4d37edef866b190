"""CIFAR-10 (Krizhevsky, 2009), from its Python or binary version, packed or not."""

import io
import pickle
import re
import tarfile
import zlib

import mnist
import numpy as np
import torch

MEAN, STD = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]]).view(2, 3, 1, 1)
BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def find(path):
    """The archive or the folder of batches that ``path`` is or holds, or None. torchvision's folder has both."""
    if path.is_file():
        if path.name.removesuffix(".bin") in BATCHES:
            return path.parent
        return path if re.search(r"\.(tar|tgz)", path.name) else None
    folders = [file.parent for pattern in ("data_batch_1*", "cifar*/data_batch_1*") for file in path.glob(pattern)]
    return next(iter(folders + sorted(path.glob("cifar-10-*.tar*"))), None)


def load(path):
    """The training, validation and test parts of what ``find`` has returned."""
    files = {name.removesuffix(".bin"): (name, data) for name, data in _files(path)}
    if missing := [name for name in BATCHES if name not in files]:
        raise SystemExit(f"--data: {path} has no {missing[0]}. Download CIFAR-10 again.")
    *rest, test = (_batch(*files[name]) for name in BATCHES)
    rest = mnist.Part(*map(torch.cat, zip(*rest, strict=True)))
    return *mnist.with_validation(rest), test


def _files(path):
    def is_batch(name):
        return name.removesuffix(".bin") in BATCHES

    if path.is_dir():
        return [(file.name, file.read_bytes()) for file in path.iterdir() if is_batch(file.name)]
    try:
        with tarfile.open(path) as archive:
            members = ((member.name.rpartition("/")[2], member) for member in archive if member.isfile())
            return [(name, archive.extractfile(member).read()) for name, member in members if is_batch(name)]
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise SystemExit(f"--data: {path} is cut short or is not a tar file. Download it again.") from error


class _ArrayUnpickler(pickle.Unpickler):
    """A pickle can run any code, so this one may only make arrays."""

    def find_class(self, module, name):
        if (module, name) == ("_codecs", "encode") or (module == "numpy" and name in ("ndarray", "dtype")):
            return super().find_class(module, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _batch(name, data):
    try:
        if name.endswith(".bin"):
            rows = np.frombuffer(data, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            pixels, labels = rows[:, 1:], rows[:, 0]
        else:
            batch = _ArrayUnpickler(io.BytesIO(data), encoding="bytes").load()
            pixels, labels = (batch.get(key, batch.get(key.encode())) for key in ("data", "labels"))
        images = torch.tensor(pixels).view(len(labels), 3, 32, 32)
    except (ValueError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise SystemExit(f"--data: {name} is cut short or is no batch of CIFAR-10. Download it again.") from error
    return mnist.Part((images / 255 - MEAN) / STD, torch.tensor(labels, dtype=torch.int64))
