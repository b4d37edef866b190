"""The files of a ``StoredRun``. This is a stored format, so their names and keys are fixed.

Each is a dict from ``torch.save``. Each rank has its own files, so the folder need not be shared.

- ``start-<stretch>.rank<rank>.pt`` has a ``Start``. The last one is the end of the run.
- ``grad-<query>-<stretch>.rank<rank>.pt`` has the ``Backward`` of a ``grad`` call that has not finished.

Tell one run from another, by checksums of its arguments and by the steps that it takes.

Find the tensors that a loss function reads beside its arguments, by running it once.
"""

import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten
from torch.utils.serialization import config
from torch.utils.weak import WeakTensorKeyDictionary

from .._call.call import Scope, current_scope
from .._call.step_context import DeferredChecks, StepContext
from .._errors import describe
from .._optim.base import UpdateRule
from .._recompute.forward_context import on_copies_of_buffers
from .._torch.autograd import Edge, next_node_number, node_number, walk
from .._torch.distributed import unsharded
from .._torch.memory import crc32
from .._torch.settings import RandomData, RandomState
from .._torch.transforms import version
from .._torch.trees import copy_batch, map_tensors, tensors_in
from .._torch.types import Args, Kwargs, PyTree, TorchFunction
from .gradient import LossFunction

_FORMAT = 1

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
        saved = {"format": _FORMAT, "name": file.name, "identity": self._identity, "content": _compact(content)}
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
        if saved["format"] > _FORMAT:
            raise ValueError(f"{file} has format {saved['format']}, newer than {_FORMAT}. Upgrade flatparam.")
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


def rule_checksum(rule_at: Callable[[int], UpdateRule], steps: int) -> int:
    """Return a checksum of the built-in rules' hyperparameters, with each schedule's value at every step."""
    total = 0
    for step in range(steps):
        is_new = step == 0 or rule_at(step) is not rule_at(step - 1)
        values = [
            each(step) if callable(each) else each
            for each in rule_at(step).all_hyperparameter_values()
            if is_new or callable(each)
        ]
        # Another machine's cosine may differ in its last bit.
        rounded = [f"{value:.6g}" if isinstance(value, float) else value for value in values]
        total = zlib.crc32(repr(checksum(rounded)).encode(), total)
    return total


def steps_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compare the fingerprints of two changes of the vector. Entry 0 of each is its norm.

    The same machine gives the same bits. The tolerance is for another one, or for another number of threads.
    """
    found, expected = found.cpu(), expected.cpu()
    tolerance = min(10 * torch.finfo(dtype).eps ** 0.5, 0.05)
    both_diverged = not (found[0].isfinite() or expected[0].isfinite())
    return both_diverged or bool(((found - expected).abs() <= tolerance * expected[0].abs()).all())


class LossReads(NamedTuple):
    tables: list[Tensor]  # those that it indexes outside the model, as in ``images[batch]``
    captured: list[Edge]  # those that get a gradient from it


def loss_reads(loss_fn: LossFunction, vector: Tensor, batch: PyTree) -> LossReads:
    """The random generators and the buffers stay as they are."""
    random_state = RandomState(vector.device)
    first_number = next_node_number()
    as_replay = Scope(True, StepContext(True, DeferredChecks(), replaying=True))
    try:
        with on_copies_of_buffers(), _TableFinder() as finder, as_replay.entered():
            result = loss_fn(vector.detach().requires_grad_(), copy_batch(batch, torch.clone))
    finally:
        random_state.restore()
    new_numbers = range(first_number, next_node_number())
    roots = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None]
    captured = walk(roots, lambda edge: node_number(edge[0]) in new_numbers).exits
    return LossReads([table for table, before in finder.versions.items() if version(table) == before], captured)


class _TableFinder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.versions: dict[Tensor, int] = {}  # by table. One that the loss writes to is a log, and does not count
        self._made = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        is_lookup = getattr(func, "__name__", None) in ("__getitem__", "index_select", "gather") and args
        if is_lookup and not current_scope().calls and args[0] not in self._made:
            self.versions.setdefault(args[0], version(args[0]))
        result = func(*args, **(kwargs or {}))
        self._made.update((tensor, None) for tensor in tensors_in(result))
        return result


def edge_of(tensor: Tensor) -> Edge:
    node, output_number, *_ = get_gradient_edge(tensor)
    return node, output_number


def positions_in_graph(inputs: Sequence[Tensor], roots: Sequence[Edge]) -> list[int]:
    """Return where a walk from the ``roots`` meets each input, or -1. It tells apart inputs that have equal values."""
    order = {edge: position for position, edge in enumerate(dict.fromkeys(roots))}

    def note(edge: Edge) -> bool:
        order.setdefault(edge, len(order))
        return True

    walk([node for node, _ in roots], note)
    return [order.get(edge_of(tensor), -1) for tensor in inputs]
