"""Ways to name part of a model, and the entries of the vector that they stand for."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._messages import describe
from .._stored.names import stored
from .layout import Layout, aliases, start_of, whole
from .names import NameIndex
from .pieces import Piece, piece_at


@stored("Selection")
class Selection:
    """The result of ``select``."""

    __iter__ = None  # or Python would iterate by indexing, for ever

    def __init__(self, pattern: str, indices: tuple[Any, ...] = ()) -> None:
        self._pattern = pattern
        self._indices = indices

    def __getitem__(self, index: Any) -> "Selection":
        return Selection(self._pattern, (*self._indices, index))

    def __repr__(self) -> str:
        return f"select({self._pattern!r})" + "".join(f"[{_spell(index)}]" for index in self._indices)


def _spell(index: Any) -> str:
    if isinstance(index, tuple):
        return ", ".join(map(_spell, index))
    if isinstance(index, slice):
        return ":".join("" if x is None else str(x) for x in (index.start, index.stop, index.step)).removesuffix(":")
    return f"<{describe(index)}>" if isinstance(index, Tensor) else "..." if index is ... else repr(index)


Selector = str | Selection | Tensor


def select(pattern: str) -> Selection:
    """The parameters that a name, a submodule's name or a glob matches, ready to be indexed as tensors are.

    Args:
        pattern: Such as ``"fc.weight"``, ``"fc"`` or ``"*.bias"``.

    >>> net = fp.flatten(nn.Linear(2, 3))
    >>> net.mask(fp.select("weight")[:, 0], "bias").int()
    tensor([1, 0, 1, 0, 1, 0, 1, 1, 1], dtype=torch.int32)
    """
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a parameter's name, a submodule's name or a glob, got {describe(pattern)}.")
    return Selection(pattern)


def resolve(selectors: Sequence[Any], layout: Layout, module: nn.Module) -> list[Piece]:
    """One piece per selector and tensor matched."""
    return Resolver(layout, module).pieces(selectors)


class Resolver:
    """Resolves any number of selectors, each at the cost of what it matches."""

    def __init__(self, layout: Layout, module: nn.Module, listing: str = "net.layout.shapes") -> None:
        self._layout = layout
        self._names = NameIndex(aliases(layout), module, listing)

    def pieces(self, selectors: Sequence[Any]) -> list[Piece]:
        if not selectors:
            raise ValueError("selectors is empty. Give at least one; '*' selects everything.")
        pieces = []
        for selector in selectors:
            if isinstance(selector, list | tuple):
                pieces += self.pieces(selector)
            elif isinstance(selector, str | Selection):
                selection = select(selector) if isinstance(selector, str) else selector
                pieces += _indexed(selection, self._layout, self._names)
            elif isinstance(selector, Tensor):
                pieces += _masked(selector, self._layout)
            else:
                raise TypeError(
                    f"a selector must be a name, a glob, fp.select(...)[...] or a bool mask, got {describe(selector)}."
                )
        return pieces


def _indexed(selection: Selection, layout: Layout, names: NameIndex) -> Iterator[Piece]:
    for name in names.matching(selection._pattern):
        if not selection._indices:
            yield whole(layout, name)
            continue
        shape = layout.shapes[name]
        try:
            positions = _positions(shape, selection._indices)
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise IndexError(f"{selection!r} does not fit {name!r}, of shape {tuple(shape)}: {error}") from None
        if not positions.numel():
            raise ValueError(f"{selection!r} selects no entry of {name!r}, of shape {tuple(shape)}.")
        yield piece_at(name, positions + start_of(layout, name))


def _positions(shape: torch.Size, indices: tuple[Any, ...]) -> Tensor:
    """Index each coordinate's stride-0 grid in turn: the cost follows the selection, not the tensor."""
    positions: Any = 0
    for dim in range(max(len(shape), 1)):
        steps = torch.arange(shape[dim] if shape else 1, device="cpu") * shape[dim + 1 :].numel()
        grid = steps.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape) if shape else steps[0]
        for index in indices:
            grid = grid[_on_cpu(index)]
        positions = positions + grid
    return positions


def _on_cpu(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_on_cpu, index))
    return index.cpu() if isinstance(index, Tensor) else index


def check_mask(mask: object, numel: int, argument: str) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"{argument} must be a bool tensor, got {describe(mask)}. net.mask(...) makes one.")
    if mask.shape != (numel,):
        raise ValueError(
            f"{argument} must be as long as the vector, shape ({numel},), got {describe(mask)}. For a mask of "
            "one tensor, use fp.select(name)[mask]."
        )


def _masked(mask: Tensor, layout: Layout) -> Iterator[Piece]:
    check_mask(mask, layout.numel, "a mask")
    if not mask.any():
        raise ValueError("a mask selects no entry: it is False everywhere. True means train.")
    for name, part in layout.unpack(mask.cpu()).items():
        if part.any():
            yield piece_at(name, part.flatten().nonzero()[:, 0] + start_of(layout, name))


def as_mask(pieces: Iterable[Piece], numel: int, device: torch.device) -> Tensor:
    mask = torch.zeros(numel, dtype=torch.bool, device=device)
    for piece in pieces:
        mask[piece.to(device).where] = True
    return mask
