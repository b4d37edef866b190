"""The files of a ``StoredRun``. This is a stored format, so their names and keys are fixed.

Each is a dict from ``torch.save``. Each rank has its own files, so the folder need not be shared.

- ``start-<stretch>.rank<rank>.pt`` has a ``Start``. The last one is the end of the run.
- ``grad-<query>-<stretch>.rank<rank>.pt`` has the ``Backward`` of a ``grad`` call that has not finished.

Format 1, of release 0.3.0, lacks the keys in ``_ADDED_IN_FORMAT_2``. Keys that only it has are ignored.
"""

import os
import zipfile
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypedDict

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.utils._pytree import tree_flatten
from torch.utils.serialization import config

from ..._errors import describe
from ..._torch.distributed import unsharded
from ..._torch.memory import crc32
from ..._torch.settings import RandomData
from ..._torch.trees import copy_batch, map_tensors
from ..._torch.types import PyTree

_FORMAT = 2
_ADDED_IN_FORMAT_2: dict[str, object] = {
    "carry": None,
    "machine": None,
    "drawn": None,
    "after_on_step": {},
    "graphs": None,
}

# What a run was given, by argument: a number, or a checksum. A folder serves only the run that has the same.
Identity = dict[str, int | str | None]


class Start(TypedDict):
    """What a stretch begins from."""

    vector: Tensor
    state: PyTree  # with group=, this rank's rows
    carry: PyTree
    random: RandomData
    losses: Tensor  # of all the steps before it
    is_end: bool
    machine: str | None  # what decides the rounding, where the stretch before it ran
    drawn: list[str] | None  # the generators from which the steps before it have drawn
    # By step of the stretch before it: the generators from which on_step drew, as it left them.
    after_on_step: dict[int, dict[str, object]]


class Backward(TypedDict):
    """A backward pass that has come to the start of a stretch. Each tensor has a first dimension for the queries."""

    cotangents: list[Tensor | None]  # for the vector, and the differentiable tensors of the state and the carry
    gradients: list[Tensor | None]  # for each input
    graphs: list[int] | None  # a checksum of the graph of each stretch that it has gone through, in their order


class Folder:
    def __init__(self, path: object, identity: Identity, rank: int, device: torch.device) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"folder must be a path, got {describe(path)}.")
        self.path = Path(path).expanduser().absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        self._identity = identity
        self._suffix = f".rank{rank}.pt"
        self._device = device

    def file(self, prefix: str, stretch: int) -> Path:
        return self.path / f"{prefix}-{stretch:06}{self._suffix}"

    def stretches(self, prefix: str) -> list[int]:
        """Return the stretches that have a file with this ``prefix``, in order."""
        files = self.path.glob(f"{prefix}-{'[0-9]' * 6}{self._suffix}")
        return sorted(int(file.name.removesuffix(self._suffix)[-6:]) for file in files)

    def count_starts(self) -> int:
        """Return how many ``Start`` files there are before the first that is missing."""
        stored = self.stretches("start")
        return next((position for position, stretch in enumerate(stored) if position != stretch), len(stored))

    @contextmanager
    def locked(self, prefix: str) -> Iterator[None]:
        """A context in which no other ``StoredRun`` writes files with this ``prefix``. A kill frees the lock too."""
        file = self.path / f".{prefix}{self._suffix}.lock"
        lock = FileLock(file)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise RuntimeError(
                f"another StoredRun is writing the {prefix} files in {self.path}. Wait for it or end its process, or "
                "give this run a folder of its own."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes no open file
                file.unlink()
            lock.release()

    def write(self, prefix: str, stretch: int, content: Start | Backward) -> None:
        """Write under another name, sync, and rename. So the file is whole or absent, even after a power cut."""
        file = self.file(prefix, stretch)
        partial = file.with_suffix(".partial")
        saved = {"format": _FORMAT, "name": file.name, "identity": self._identity, "content": _compact(content)}
        try:
            with open(partial, "wb") as stream, config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
                torch.save(saved, stream)
                stream.flush()
                os.fsync(stream.fileno())
            if unknown := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                raise TypeError(
                    f"the rule's state or the carry holds a {unknown[0]}, which cannot be loaded safely. Keep it "
                    "in plain tuples, lists and dicts, or allow the class with torch.serialization.add_safe_globals."
                )
            partial.replace(file)
            self._sync_names()
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
            advice = "Free some disk space or mend the cause above, and start again from the last file."
            raise OSError(f"cannot write {file}. {advice}") from error
        finally:
            partial.unlink(missing_ok=True)

    def _sync_names(self) -> None:
        """Put a renaming on the disk, before the file that it replaces is deleted."""
        with suppress(OSError):  # Windows and some network file systems cannot sync a folder
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self, prefix: str, *, keep: Container[int] = ()) -> None:
        for stretch in self.stretches(prefix):
            if stretch not in keep:
                self.file(prefix, stretch).unlink(missing_ok=True)

    def read(self, prefix: str, stretch: int, *, mmap: bool = False) -> Any:
        file = self.file(prefix, stretch)
        advice = "Delete it, and make the StoredRun again: it goes on from the file before."
        try:
            _check_archive(file)
            saved = torch.load(file, "cpu" if mmap else self._restore_location, weights_only=True, mmap=mmap)
        except FileNotFoundError:
            raise RuntimeError(f"{file} has gone. Make the StoredRun again, which writes it anew.") from None
        except (PermissionError, MemoryError, torch.OutOfMemoryError, UnpicklingError):  # the file is not at fault
            raise
        except Exception as error:  # each of the two readers has its own for each kind of damage
            raise RuntimeError(f"{file} is damaged. {advice}") from error
        if not (isinstance(saved, dict) and "format" in saved):
            raise RuntimeError(f"{file} is not a StoredRun's file. {advice}")
        if saved["format"] > _FORMAT:
            raise ValueError(f"{file} has format {saved['format']}, newer than {_FORMAT}. Upgrade flatparam.")
        for name, value in self._identity.items():
            if saved["identity"].get(name) != value:
                raise ValueError(self.other_run_message(f"{file.name} was written with other values for {name}"))
        if saved["name"] != file.name:
            raise RuntimeError(f"{file} was written as {saved['name']}. Give it that name back, or delete it.")
        return _ADDED_IN_FORMAT_2 | saved["content"]

    def _restore_location(self, storage: Any, location: str) -> Any:
        """Counters and random states belong on the CPU. A tensor from any other device goes to this run's."""
        return storage if location == "cpu" else storage.to(device=self._device)

    def other_run_message(self, evidence: str) -> str:
        return (
            f"the folder {self.path} holds another run: {evidence}. Give each run a folder of its own, or delete this "
            "one. To go on with that run, make the model, the batches and the rule as you did, with the same seeds."
        )


def _check_archive(file: Path) -> None:
    """Raise if ``file`` is damaged in a way that ``torch.load`` would not notice."""
    with zipfile.ZipFile(file) as archive:
        if (name := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"{name} has the wrong checksum")
        # torch.save sets no attributes. With one flipped bit, torch takes a member for a folder and leaves it unread.
        if any(member.external_attr for member in archive.infolist()):
            raise zipfile.BadZipFile("a member has attributes")


def _compact(content: PyTree) -> PyTree:
    """``torch.save`` writes all of a tensor's storage, of which a view may use little."""

    def compact(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor.detach()

    return map_tensors(compact, content)


def checksum(tree: PyTree) -> int:
    """Return a checksum of the tensors, numbers and strings in ``tree``. Other objects do not count."""
    by_id: dict[int, tuple[Tensor, int]] = {}  # a run often has the same batch many times

    def of_tensor(tensor: Tensor) -> int:
        if id(tensor) not in by_id:
            values = unsharded(tensor).to_dense()
            description = repr((tuple(values.shape), str(values.dtype), crc32(values)))
            by_id[id(tensor)] = tensor, zlib.crc32(description.encode())
        return by_id[id(tensor)][1]

    return zlib.crc32(repr(_plain_leaves(copy_batch(tree, of_tensor))).encode())  # type: ignore[arg-type]


def _plain_leaves(tree: PyTree) -> list[object]:
    leaves: list[object] = []
    for leaf in tree_flatten(tree)[0]:
        if isinstance(leaf, int | float | str):
            leaves.append(leaf)
        elif hasattr(leaf, "items"):  # a mapping that torch does not know, such as a BatchEncoding
            leaves += _plain_leaves(dict(leaf.items()))
        elif hasattr(leaf, "tolist"):  # NumPy's arrays and numbers
            leaves += _plain_leaves(leaf.tolist())
    return leaves
