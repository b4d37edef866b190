"""Keep a graph's nodes but not its activations, and get those back when backward asks for one."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class Shelf:
    """The tensors that one run has saved for backward. It lives as long as any node that has one.

    ``refill`` runs the same code again, and gives what that saves, in order.
    """

    def __init__(self, refill: Callable[[], list[Tensor]]) -> None:
        self.refill = refill
        self.cpu_bytes = 0
        self.log: list[Tensor] | None = None  # if it is a list, it gets all that is saved
        self._saved: list[weakref.ref[_Saved]] = []

    def __len__(self) -> int:
        return len(self._saved)

    def storing(self) -> Any:
        return saved_tensors_hooks(self.pack, _Saved.unpack)

    def fill(self, tensors: list[Tensor] | list[None]) -> None:
        for reference, tensor in zip(self._saved, tensors, strict=True):
            if (saved := reference()) is not None:
                saved.tensor = tensor

    def empty(self) -> None:
        self.fill([None] * len(self))

    def pack(self, tensor: Tensor) -> "_Saved":
        tensor = tensor.detach()
        saved = _Saved(self, len(self._saved), tensor)
        self._saved.append(weakref.ref(saved))
        self.cpu_bytes += tensor.numel() * tensor.element_size() if tensor.is_cpu else 0
        if self.log is not None:
            self.log.append(tensor)
        return saved


def held_by(packed: object) -> Any:
    """The tensor that a shelf has put ``packed`` in the place of. Any other thing is given back."""
    return packed.tensor if isinstance(packed, _Saved) else packed


class _Saved:
    """Stands in the graph for a saved tensor."""

    __slots__ = ("__weakref__", "index", "shelf", "tensor")

    def __init__(self, shelf: Shelf, index: int, tensor: Tensor | None) -> None:
        self.shelf, self.index, self.tensor = shelf, index, tensor

    def unpack(self) -> Tensor:
        tensor = self.tensor
        return self.shelf.refill()[self.index] if tensor is None else tensor
