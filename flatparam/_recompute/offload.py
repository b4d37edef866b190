"""The places where a snapshot can be kept: where its tensors are, in the host's memory, or in a file."""

import os
import tempfile
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BufferedRandom
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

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
    return partial(InFile, SnapshotFile(folder))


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


class SnapshotFile:
    """One file in ``folder`` for all of a loop's snapshots, because a process may open only about a thousand.

    It has no name, so the system frees it however the process ends.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sizes: dict[int, int] = {}  # of the parts that are in use, by their offsets
        self._stream: IO[bytes] | None = None

    def allocate(self, size: int) -> int:
        """Return the offset of the first gap that has ``size`` bytes."""
        offset = 0
        for used in sorted(self._sizes):
            if used - offset >= max(size, 1):
                break
            offset = used + self._sizes[used]
        self._sizes[offset] = max(size, 1)
        return offset

    def at(self, offset: int) -> Any:
        """Return the open file, positioned at ``offset``."""
        if self._stream is None:
            self._stream = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            self._close = weakref.finalize(self, _close, self._stream)
        self._stream.seek(offset)
        return self._stream

    def free(self, offset: int) -> None:
        del self._sizes[offset]
        if not self._sizes and self._stream is not None:
            self._stream = None
            self._close()


def _close(stream: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        stream.close()


class InFile:
    """Holds the dense tensors' bytes end to end in a part of ``file``. All else stays in memory.

    ``torch.save`` takes longer than a training step, and ``torch.load`` does not notice damaged values.
    """

    shares_memory = False

    def __init__(self, file: SnapshotFile, tree: PyTree) -> None:
        leaves, self._structure = tree_flatten(tree)
        self._file = file
        self._offset = file.allocate(sum(leaf.nbytes for leaf in leaves if _is_dense(leaf)))
        self._is_discarded = False
        try:
            stream = file.at(self._offset)
            self._leaves = [_write(stream, leaf) if _is_dense(leaf) else _copy(leaf) for leaf in leaves]
            stream.flush()
        except BaseException as error:
            self.discard()
            if not isinstance(error, OSError):
                raise
            problem = f"cannot write a snapshot ({error.strerror})"
            advice = "Make room, choose another offload folder, or lower snapshots"
            raise OSError(error.errno, f"{problem}. {advice}", str(file.folder)) from None

    def load(self) -> PyTree:
        stream = self._file.at(self._offset)
        leaves = [self._read(stream, t) if isinstance(t, _WrittenTensor) else _copy(t) for t in self._leaves]
        return tree_unflatten(leaves, self._structure)

    def discard(self) -> None:
        if not self._is_discarded:
            self._is_discarded = True
            self._file.free(self._offset)

    def _read(self, stream: BufferedRandom, written: _WrittenTensor) -> Tensor:
        tensor = empty(written.shape, written.dtype, torch.device("cpu"))
        is_whole = not self._is_discarded and stream.readinto(bytes_of(tensor)) == tensor.nbytes
        if not is_whole or zlib.crc32(bytes_of(tensor)) != written.checksum:
            raise RuntimeError(
                f"a snapshot in {self._file.folder} is not what was written, so the gradient would be wrong. Check "
                "that disk."
            )
        return tensor.to(written.device)


def _write(file: BufferedRandom, tensor: Tensor) -> _WrittenTensor:
    values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    file.write(bytes_of(values))
    return _WrittenTensor(tensor.shape, tensor.dtype, tensor.device, zlib.crc32(bytes_of(values)))


def _is_dense(leaf: object) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and leaf.numel() > 0


def _copy(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
