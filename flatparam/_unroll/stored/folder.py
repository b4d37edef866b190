"""The files of a ``StoredRun``. This is a stored format, so their names and keys are fixed.

Each is a dict from ``torch.save``. Each rank has its own files, so the folder need not be shared.

- ``start-<stretch>.rank<rank>.pt`` has a ``Start``. The last one is the end of the run.
- ``grad-<query>-<stretch>.rank<rank>.pt`` has the ``Backward`` of a ``grad`` call that has not finished.
"""

import os
import zipfile
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.utils.serialization import config

from ..._messages import describe
from ..._torch.rng import RandomData
from ..._torch.transforms import map_tensors
from ..._torch.types import PyTree

FORMAT = 1

# What a run was given, by argument: a number, or a checksum. A folder serves only the run that has the same.
Identity = dict[str, int | str | None]


class Start(TypedDict):
    """What a stretch begins from."""

    vector: Tensor
    state: PyTree  # with group=, this rank's rows
    random: RandomData
    losses: Tensor  # of all the steps before it
    is_end: bool
    # The fingerprint of the first few steps of the stretch before, with which a later process checks its loss and rule.
    probe: Tensor | None


class Backward(TypedDict):
    """A backward pass that has come to the start of a stretch. Each tensor has a first dimension for the queries."""

    cotangents: list[Tensor | None]  # for the vector, and then for each differentiable tensor of the state
    gradients: list[Tensor | None]  # for each input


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

    def write(self, prefix: str, stretch: int, content: Start | Backward) -> None:
        """Write under another name, and then rename. So the file is whole or absent, whenever the process ends."""
        file = self.file(prefix, stretch)
        partial = file.with_suffix(".partial")
        saved = {"format": FORMAT, "name": file.name, "identity": self._identity, "content": _compact(content)}
        try:
            with open(partial, "wb") as stream, config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
                torch.save(saved, stream)
            if unknown := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                raise TypeError(
                    f"the rule's state holds a {unknown[0]}, which cannot be loaded safely. Keep it in plain tuples, "
                    "lists and dicts, or allow the class with torch.serialization.add_safe_globals."
                )
            partial.replace(file)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
            raise OSError(f"cannot write {file}. Free some disk space, and start again from the last file.") from error
        finally:
            partial.unlink(missing_ok=True)

    def read(self, prefix: str, stretch: int) -> Any:
        file = self.file(prefix, stretch)
        advice = "Delete it, and make the StoredRun again: it goes on from the file before."
        try:
            with zipfile.ZipFile(file) as archive:  # torch.load does not look at the checksums
                if (member := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"{member} has the wrong checksum")
        except FileNotFoundError:
            raise RuntimeError(f"{file} has gone. Make the StoredRun again, which writes it anew.") from None
        except (zipfile.BadZipFile, ValueError, NotImplementedError, EOFError) as error:
            raise RuntimeError(f"{file} is damaged. {advice}") from error
        saved = torch.load(file, self._restore_location, weights_only=True)
        if not (isinstance(saved, dict) and "format" in saved):
            raise RuntimeError(f"{file} is not a StoredRun's file. {advice}")
        if saved["format"] > FORMAT:
            raise ValueError(f"{file} has format {saved['format']}, newer than {FORMAT}. Upgrade flatparam.")
        for name, value in self._identity.items():
            if saved["identity"][name] != value:
                raise ValueError(self.other_run_message(f"{file.name} was written with other values for {name}"))
        if saved["name"] != file.name:
            raise RuntimeError(f"{file} was written as {saved['name']}. Give it that name back, or delete it.")
        return saved["content"]

    def _restore_location(self, storage: Any, location: str) -> Any:
        """Counters and random states belong on the CPU. A tensor from any other device goes to this run's."""
        return storage if location == "cpu" else storage.to(device=self._device)

    def other_run_message(self, evidence: str) -> str:
        return (
            f"the folder {self.path} holds another run: {evidence}. Give each run a folder of its own, or delete this "
            "one. To go on with that run, make the model, the batches and the rule as you did, with the same seeds."
        )


def _compact(content: PyTree) -> PyTree:
    """``torch.save`` writes all of a tensor's storage, of which a view may use little."""

    def compact(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor.detach()

    return map_tensors(compact, content)
