"""Selectors name part of a model: by name, glob or class, by ``select(...)[index]``, or by masks. They give pieces."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .._errors import describe, did_you_mean
from .layout import Layout, Piece, aliases, piece_at, start_of, whole_piece


class NameIndex:
    """A sorted index of parameter names, so that a pattern is tested only against those that start as it does.

    ``aliases`` maps every name of a selectable parameter of ``module`` to its first name; they differ for tied weights.
    ``listing`` is the expression that error messages recommend for listing the names.
    """

    def __init__(self, aliases: Mapping[str, str], module: nn.Module, listing: str = "net.layout.shapes") -> None:
        self._aliases = aliases
        self._module = module
        self._listing = listing
        self._sorted = sorted(aliases)
        self._order = {name: index for index, name in enumerate(dict.fromkeys(aliases.values()))}

    def matching(self, pattern: str) -> list[str]:
        """Return the first names of the parameters that ``pattern`` matches, in order. Raise if there are none."""
        prefix = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        is_glob = prefix != pattern
        start = bisect_left(self._sorted, prefix)
        stop = bisect_left(self._sorted, prefix + chr(sys.maxunicode))
        found = {self._aliases[alias] for alias in self._sorted[start:stop] if _matches(alias, pattern, is_glob)}
        if not found:
            raise ValueError(self._explain_no_match(pattern))
        return sorted(found, key=self._order.__getitem__)

    def named(self, name: str) -> str:
        """Return the first name of the parameter ``name``, which is no pattern."""
        if name not in self._aliases:
            raise ValueError(
                f"a dict of masks has the key {name!r}, which is not the name of a parameter that can train here."
                f"{did_you_mean(str(name), self._aliases)} {self._listing} lists all {len(self._order)} names."
            )
        return self._aliases[name]

    def within(self, kind: type[nn.Module]) -> list[str]:
        """Return the first names of the parameters in all layers of this class, in order. Raise if there are none."""
        found = {
            self._aliases[name]
            for path, layer in self._module.named_modules()
            if isinstance(layer, kind)
            for name, _ in layer.named_parameters(path, remove_duplicate=False)
            if name in self._aliases
        }
        if not found:
            raise ValueError(f"the model has no {kind.__name__} with a parameter that can be selected here.")
        return sorted(found, key=self._order.__getitem__)

    def _explain_no_match(self, pattern: str) -> str:
        for name, _ in self._module.named_parameters(remove_duplicate=False):
            if _matches(name, pattern, is_glob=True):
                return (
                    f"{pattern!r} matches only frozen parameters, or ones that flatten's only= has left out, such as "
                    f"{name!r}, which cannot train here. Unfreeze them before flatten. Integer parameters and the "
                    "leaves of a split cannot be selected."
                )
        if any(_matches(name, f"*.{pattern}", is_glob=True) for name in self._aliases):
            return f"no parameter matches {pattern!r}, because a name starts at the model. Write '*.{pattern}'."
        submodules = [path for path, _ in self._module.named_modules() if path and path != pattern]
        return (
            f"no parameter matches {pattern!r}.{did_you_mean(pattern, [*self._aliases, *submodules])} "
            f"{self._listing} lists all {len(self._order)} names."
        )


def _matches(name: str, pattern: str, is_glob: bool) -> bool:
    """Return whether ``pattern`` matches all of ``name``, or the path of a module that contains it."""
    if (name + ".").startswith(pattern + "."):
        return True
    return is_glob and (fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*"))


# Whatever a tensor can be indexed with. torch checks it, when the selection is resolved.
_Index = Any


class Selection:
    """The result of ``select``: a pattern, and the indices to apply in turn to each parameter that it matches."""

    __iter__ = None  # or Python would iterate by indexing, for ever

    def __init__(self, pattern: str, indices: tuple[_Index, ...] = ()) -> None:
        self.pattern = pattern
        self.indices = indices

    def __getitem__(self, index: _Index) -> "Selection":
        return Selection(self.pattern, (*self.indices, index))

    def __repr__(self) -> str:
        return f"select({self.pattern!r})" + "".join(f"[{_format_index(index)}]" for index in self.indices)


def _format_index(index: object) -> str:
    if isinstance(index, tuple):
        return ", ".join(map(_format_index, index))
    if isinstance(index, slice):
        parts = ["" if part is None else str(part) for part in (index.start, index.stop, index.step)]
        return ":".join(parts).removesuffix(":")
    if isinstance(index, Tensor):
        return f"<{describe(index)}>"
    return "..." if index is ... else repr(index)


Selector = str | type[nn.Module] | Selection | Tensor | Mapping[str, Tensor]


def is_layer_class(selector: object) -> TypeGuard[type[nn.Module]]:
    return isinstance(selector, type) and issubclass(selector, nn.Module)


def select(pattern: str) -> Selection:
    """Select the parameters that a name, a submodule's name or a glob matches. Index the result as you would a tensor.

    Args:
        pattern: Such as ``"fc.weight"``, ``"fc"`` or ``"*.bias"``.

    >>> net = fp.flatten(nn.Linear(2, 3))
    >>> net.mask(fp.select("weight")[:, 0], "bias").int()
    tensor([1, 0, 1, 0, 1, 0, 1, 1, 1], dtype=torch.int32)
    """
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a parameter's name, a submodule's name or a glob, got {describe(pattern)}.")
    return Selection(pattern)


def resolve(selectors: Sequence[object], layout: Layout, module: nn.Module) -> list[Piece]:
    """Return one piece for each selector and each parameter that it matches."""
    return Resolver(layout, module).pieces(selectors)


class Resolver:
    """Indexes a model's names once, so that each selector then costs only as much as it matches."""

    def __init__(self, layout: Layout, module: nn.Module, listing: str = "net.layout.shapes") -> None:
        self._layout = layout
        self._names = NameIndex(aliases(layout), module, listing)

    def pieces(self, selectors: Sequence[object]) -> list[Piece]:
        """Return one piece for each selector and each parameter of which it selects something. Raise for none."""
        if not selectors:
            raise ValueError("selectors is empty. Give at least one; '*' selects everything.")
        return check_not_empty(list(self.each_piece(selectors)), selectors)

    def each_piece(self, selector: object) -> Iterator[Piece]:
        """Yield the pieces of a selector, or of nested lists of them. There may be none."""
        if isinstance(selector, list | tuple):
            for each in selector:
                yield from self.each_piece(each)
        elif isinstance(selector, str | Selection):
            selection = select(selector) if isinstance(selector, str) else selector
            yield from _pieces_of_selection(selection, self._layout, self._names)
        elif is_layer_class(selector):
            yield from (whole_piece(self._layout, name) for name in self._names.within(selector))
        elif isinstance(selector, Tensor):
            _check_vector_mask(selector, self._layout)
            yield from self.each_piece(self._layout.unpack(selector.cpu()))
        elif isinstance(selector, Mapping):
            for name, mask in selector.items():
                yield from _pieces_of_mask(self._names.named(name), mask, self._layout)
        else:
            raise TypeError(
                "a selector must be a name, a glob, a layer's class, fp.select(...)[...], a bool mask or a dict of "
                f"those by name, got {describe(selector)}."
            )


def check_not_empty(pieces: list[Piece], selectors: Sequence[object]) -> list[Piece]:
    if not pieces:
        first = selectors[0]
        shown = repr(first) if isinstance(first, Selection) else describe(first)
        others = ", and nor does any other selector" if len(selectors) > 1 else ""
        raise ValueError(f"{shown} selects no entry{others}. In a mask, True means train.")
    return pieces


def _pieces_of_selection(selection: Selection, layout: Layout, names: NameIndex) -> Iterator[Piece]:
    for name in names.matching(selection.pattern):
        if not selection.indices:
            yield whole_piece(layout, name)
            continue
        shape = layout.shapes[name]
        try:
            positions = _positions(shape, selection.indices)
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise IndexError(f"{selection!r} does not fit {name!r}, of shape {tuple(shape)}: {error}") from None
        if positions.numel():
            yield piece_at(name, positions + start_of(layout, name))


def _positions(shape: torch.Size, indices: tuple[_Index, ...]) -> Tensor:
    """Return ``arange(numel).view(shape)[indices[0]][indices[1]]...``, at the cost of the selection alone.

    A position is a sum of one offset for each dimension. Each dimension's offsets are expanded to ``shape``, which
    takes no memory, and indexed apart from the others.
    """
    positions = torch.zeros((), dtype=torch.long, device="cpu")
    if not shape:
        return _apply_indices(positions, indices)
    for dim, size in enumerate(shape):
        offsets = torch.arange(size, device="cpu") * shape[dim + 1 :].numel()
        expanded = offsets.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape)
        positions = positions + _apply_indices(expanded, indices)
    return positions


def _apply_indices(tensor: Tensor, indices: tuple[_Index, ...]) -> Tensor:
    for index in indices:
        tensor = tensor[_on_cpu(index)]
    return tensor


def _on_cpu(index: _Index) -> _Index:
    if isinstance(index, tuple):
        return tuple(map(_on_cpu, index))
    return index.cpu() if isinstance(index, Tensor) else index


def check_mask(mask: object, numel: int, argument: str) -> None:
    """Raise unless ``mask`` is a mask for a vector of ``numel`` entries. The message calls it ``argument``."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"{argument} must be a bool tensor, got {describe(mask)}. net.mask(...) makes one.")
    if mask.shape != (numel,):
        raise ValueError(
            f"{argument} must be as long as the vector, shape ({numel},), got {describe(mask)}. For a mask of "
            "one tensor, use fp.select(name)[mask]."
        )


def _check_vector_mask(mask: Tensor, layout: Layout) -> None:
    if mask.is_floating_point() and mask.shape != (layout.numel,):
        raise TypeError(
            f"a selector must be a bool tensor or name its entries, got {describe(mask)}. In place of "
            "model.fc.weight[:10], write fp.select('fc.weight')[:10]."
        )
    check_mask(mask, layout.numel, "a mask")


def _pieces_of_mask(name: str, mask: object, layout: Layout) -> Iterator[Piece]:
    shape = layout.shapes[name]
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"the mask for {name!r} must be a bool tensor, as score > threshold is, got {describe(mask)}.")
    if mask.shape != shape:
        raise ValueError(
            f"the mask for {name!r} must have that parameter's shape, {tuple(shape)}, got {describe(mask)}."
        )
    if mask.any():
        yield piece_at(name, mask.flatten().nonzero()[:, 0].cpu() + start_of(layout, name))


def as_mask(pieces: Iterable[Piece], numel: int, device: torch.device) -> Tensor:
    """Return the mask that is True at the entries of ``pieces``."""
    mask = torch.zeros(numel, dtype=torch.bool, device=device)
    for piece in pieces:
        mask[piece.to(device).where] = True
    return mask
