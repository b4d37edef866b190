"""The places where a snapshot can be kept: where its tensors are, in the host's memory, or in a file."""

import os
import tempfile
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from .._torch.long_vectors import empty
from .._torch.memory import bytes_of
from .._torch.trees import map_tensors
from .._torch.types import PyTree

Offload = str | os.PathLike[str] | torch.device | None


class Snapshot(Protocol):
    shares_memory: bool  # with the tensors that it was given, and with those that it returns

    def load(self) -> PyTree: ...

    def discard(self) -> None: ...


def snapshot_class(offload: Offload) -> Callable[[PyTree], Snapshot]:
    """Return what makes a snapshot in the place that ``unroll``'s ``offload`` names."""
    if offload is None:
        return InMemory
    if offload == "cpu" or isinstance(offload, torch.device):
        return OnHost
    folder = Path(offload).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"offload must be a folder that can be written ({error.strerror})", folder) from None
    return partial(InFile, folder)


class InMemory:
    """Holds the tensors themselves, on their device."""

    shares_memory = True

    def __init__(self, tree: PyTree) -> None:
        self._tree = tree

    def load(self) -> PyTree:
        return map_tensors(Tensor.detach, self._tree)  # in new containers, which a rule may write to

    def discard(self) -> None:
        self._tree = None


class _HostCopy(NamedTuple):
    values: Tensor
    device: torch.device


def _to_host(tensor: Tensor) -> _HostCopy:
    return _HostCopy(tensor.to("cpu", copy=True, non_blocking=_can_copy_async(tensor.device)), tensor.device)


def _to_device(copy: _HostCopy) -> Tensor:
    return copy.values.to(copy.device, copy=True, non_blocking=_can_copy_async(copy.device))


def _can_copy_async(device: torch.device) -> bool:
    """Whether ``non_blocking`` is safe: torch pins the host's memory, and keeps it until the copy is done."""
    return device.type != "mps"


class OnHost:
    """Holds copies of the tensors on the CPU.

    The host does not wait for the copies, and torch pins their memory for that. It is safe because the host never reads
    them. Each goes back on the stream that wrote it, because autograd runs a backward on its forward's stream.
    """

    shares_memory = False

    def __init__(self, tree: PyTree) -> None:
        leaves, self._structure = tree_flatten(tree)
        self._leaves = [_to_host(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def load(self) -> PyTree:
        leaves = [_to_device(leaf) if isinstance(leaf, _HostCopy) else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._structure)

    def discard(self) -> None:
        self._leaves = []


class _WrittenTensor(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    checksum: int


class InFile:
    """Holds the dense tensors' bytes end to end in a file. All else stays in memory, so the file alone means nothing.

    ``torch.save`` takes longer than a training step, and ``torch.load`` does not notice damaged values.
    """

    shares_memory = False

    def __init__(self, folder: Path, tree: PyTree) -> None:
        leaves, self._structure = tree_flatten(tree)
        self._path = str(folder)
        try:
            descriptor, self._path = tempfile.mkstemp(".snapshot", "flatparam-", folder)
            self._remove = weakref.finalize(self, _remove, self._path, os.getpid())
            try:
                with open(descriptor, "wb") as file:
                    self._leaves = [_write(file, leaf) if _is_dense(leaf) else _copy(leaf) for leaf in leaves]
            except BaseException:
                self.discard()
                raise
        except OSError as error:
            advice = "Make room, choose another offload folder, or lower snapshots"
            raise OSError(error.errno, f"cannot write a snapshot ({error.strerror}). {advice}", self._path) from None

    def load(self) -> PyTree:
        try:
            with open(self._path, "rb") as file:
                leaves = [self._read(file, t) if isinstance(t, _WrittenTensor) else _copy(t) for t in self._leaves]
        except OSError as error:
            advice = "Leave the offload folder alone until backward() is done"
            raise OSError(error.errno, f"cannot read a snapshot ({error.strerror}). {advice}", self._path) from None
        return tree_unflatten(leaves, self._structure)

    def discard(self) -> None:
        self._remove()

    def _read(self, file: BufferedReader, written: _WrittenTensor) -> Tensor:
        tensor = empty(written.shape, written.dtype, torch.device("cpu"))
        if file.readinto(bytes_of(tensor)) != tensor.nbytes or zlib.crc32(bytes_of(tensor)) != written.checksum:
            raise RuntimeError(
                f"the snapshot {self._path} is not what was written to it, so the gradient would be wrong. Check the "
                "disk, and leave the offload folder alone until backward() is done."
            )
        return tensor.to(written.device)


def _write(file: BufferedWriter, tensor: Tensor) -> _WrittenTensor:
    values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    file.write(bytes_of(values))
    return _WrittenTensor(tensor.shape, tensor.dtype, tensor.device, zlib.crc32(bytes_of(values)))


def _remove(path: str, process: int) -> None:
    if os.getpid() == process:  # and not a forked worker of a DataLoader
        Path(path).unlink(missing_ok=True)


def _is_dense(leaf: object) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and leaf.numel() > 0


def _copy(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
