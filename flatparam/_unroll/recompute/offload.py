"""The places where a snapshot can wait: where it is, in the host's memory, or in a file."""

import ctypes
import os
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._torch.pool import empty
from ..._torch.transforms import tree_flatten, tree_map_only, tree_unflatten

Offload = str | os.PathLike[str] | torch.device | None
_BLOCK = 4096  # bytes


class Snapshot(Protocol):
    shares_memory: bool  # with what it was given, and with what it gives

    def load(self) -> Any: ...

    def discard(self) -> None: ...


def place_for(offload: Offload) -> Callable[[Any], Snapshot]:
    if offload is None:
        return InPlace
    if offload == "cpu" or isinstance(offload, torch.device):
        return OnHost
    folder = Path(offload).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"offload must be a folder that can be written ({error.strerror})", folder) from None
    return partial(InFile, folder)


class InPlace:
    shares_memory = True

    def __init__(self, tree: Any) -> None:
        self._tree = tree

    def load(self) -> Any:
        return tree_map_only(Tensor, Tensor.detach, self._tree)  # new containers, which a rule may write to

    def discard(self) -> None:
        self._tree = None


class _Copy(NamedTuple):
    values: Tensor
    device: torch.device


class OnHost:
    shares_memory = False

    def __init__(self, tree: Any) -> None:
        leaves, self._nest = tree_flatten(tree)
        self._leaves = [_Copy(t.to("cpu", copy=True), t.device) if isinstance(t, Tensor) else t for t in leaves]

    def load(self) -> Any:
        leaves = [t.values.to(t.device, copy=True) if isinstance(t, _Copy) else t for t in self._leaves]
        return tree_unflatten(leaves, self._nest)

    def discard(self) -> None:
        self._leaves = []


class _Written(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    checksum: int


class InFile:
    """The tensors' bytes, end to end. All else stays in memory, so a file means nothing without its process.

    ``torch.save`` takes longer than a training step, and ``torch.load`` does not notice damaged values.
    """

    shares_memory = False

    def __init__(self, folder: Path, tree: Any) -> None:
        leaves, self._nest = tree_flatten(tree)
        self._path = str(folder)
        try:
            descriptor, self._path = tempfile.mkstemp(".snapshot", "flatparam-", folder)
            self._remove = weakref.finalize(self, _remove, self._path, os.getpid())
            try:
                with open(descriptor, "wb") as file:
                    self._leaves = [_write(file, leaf) if _is_dense(leaf) else _own(leaf) for leaf in leaves]
            except BaseException:
                self.discard()
                raise
        except OSError as error:
            advice = "Make room, choose another offload folder, or lower snapshots"
            raise OSError(error.errno, f"cannot write a snapshot ({error.strerror}). {advice}", self._path) from None

    def load(self) -> Any:
        try:
            with open(self._path, "rb") as file:
                leaves = [self._read(file, t) if isinstance(t, _Written) else _own(t) for t in self._leaves]
        except OSError as error:
            advice = "Leave the offload folder alone until backward() is done"
            raise OSError(error.errno, f"cannot read a snapshot ({error.strerror}). {advice}", self._path) from None
        return tree_unflatten(leaves, self._nest)

    def discard(self) -> None:
        self._remove()

    def _read(self, file: Any, written: _Written) -> Tensor:
        tensor = empty(written.shape, written.dtype, torch.device("cpu"))
        if file.readinto(_memory(tensor)) != tensor.nbytes or _checksum(tensor) != written.checksum:
            raise RuntimeError(
                f"the snapshot {self._path} is not what was written to it, so the gradient would be wrong. Check the "
                "disk, and leave the offload folder alone until backward() is done."
            )
        return tensor.to(written.device)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker of a DataLoader
        Path(path).unlink(missing_ok=True)


def _is_dense(leaf: Any) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and leaf.numel() > 0


def _own(leaf: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, leaf)


def _write(file: Any, tensor: Tensor) -> _Written:
    values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    file.write(_memory(values))
    return _Written(tensor.shape, tensor.dtype, tensor.device, _checksum(values))


def _memory(tensor: Tensor) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def _checksum(tensor: Tensor) -> int:
    """Sums that wrap around, weighted by the block's place. It runs at the memory's speed, as a CRC does not."""
    memory, blocks = _memory(tensor), tensor.nbytes // _BLOCK
    tail = hash(memory[blocks * _BLOCK :])
    if not blocks:
        return tail
    sums = torch.frombuffer(memory, dtype=torch.int64, count=blocks * _BLOCK // 8).view(blocks, -1).sum(1)
    return tail ^ int((sums * torch.arange(1, 2 * blocks, 2, device="cpu")).sum())
