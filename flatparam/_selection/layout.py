"""Where each parameter lies in the flat vector, and selected entries by their positions there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._errors import describe
from .._torch.long_vectors import unpack_views
from .._torch.transforms import compiling_or_transformed, in_vmap_or_forward_mode


class Piece(NamedTuple):
    """What one selector picks from one parameter."""

    name: str  # of the parameter
    shape: torch.Size  # of the selected entries
    # The entries' positions in the vector, in row-major order: a slice if they are adjacent, else a 1-D index.
    where: slice | Tensor

    def read(self, vector: Tensor) -> Tensor:
        """Return the entries, contiguous: as a view if they are adjacent, else as a copy."""
        if isinstance(self.where, slice):
            return vector[self.where].view(self.shape)
        return vector.index_select(0, self.where).view(self.shape)

    def write(self, vector: Tensor, values: Tensor) -> None:
        vector[self.where] = values.reshape(-1).to(vector.dtype)

    def positions(self) -> Tensor:
        """Return ``where`` as a 1-D index on the CPU."""
        if isinstance(self.where, slice):
            return torch.arange(self.where.start, self.where.stop, device="cpu")
        return self.where.cpu()

    def to(self, device: torch.device) -> "Piece":
        return self if isinstance(self.where, slice) else self._replace(where=self.where.to(device))

    def relative_to(self, start: int) -> "Piece":
        """Return the same entries, with their positions counted from ``start``."""
        if isinstance(self.where, slice):
            return self._replace(where=slice(self.where.start - start, self.where.stop - start))
        return self._replace(where=self.where - start)


def piece_at(name: str, positions: Tensor) -> Piece:
    """Return the piece that holds ``vector[positions]``."""
    flat = positions.flatten()
    if (flat.diff() == 1).all():
        return Piece(name, positions.shape, slice(int(flat[0]), int(flat[-1]) + 1))
    return Piece(name, positions.shape, flat)


def check_disjoint(pieces: Iterable[Piece]) -> None:
    """Raise if an entry is selected twice, by two pieces or within one."""
    by_name = defaultdict(list)
    for piece in pieces:
        by_name[piece.name].append(piece)
    for name, group in by_name.items():
        if len(group) == 1 and isinstance(group[0].where, slice):
            continue
        positions = torch.cat([piece.positions() for piece in group])
        if repeats := len(positions) - len(positions.unique()):
            raise ValueError(
                f"the selectors overlap: {repeats} entries of {name!r} are selected twice. Select each entry "
                "once; net.mask(a) & ~net.mask(b) takes b out of a."
            )


class Layout:
    """The names and shapes behind a flat vector, in order. Immutable; get one from ``net.layout``.

    Args:
        shapes: Each tensor's shape by name, in the vector's order.

    >>> layout = fp.flatten(nn.Linear(2, 3)).layout
    >>> layout.numel, list(layout.shapes)
    (9, ['weight', 'bias'])
    >>> layout.unpack(torch.arange(9.0))["bias"]
    tensor([6., 7., 8.])
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]], *, _aliases: Mapping[str, str] | None = None) -> None:
        self._shapes = {name: torch.Size(shape) for name, shape in shapes.items()}
        self._sizes = [shape.numel() for shape in self._shapes.values()]
        # Tensors without memory, from which the fast path of ``unpack`` takes the shapes.
        self._templates = [torch.empty(shape, device="meta") for shape in self._shapes.values()]
        self._starts = dict(zip(shapes, accumulate(self._sizes, initial=0), strict=False))
        self._numel = sum(self._sizes)
        self._aliases = dict(_aliases or {name: name for name in shapes})

    @property
    def numel(self) -> int:
        """The length of the vector."""
        return self._numel

    @property
    def shapes(self) -> Mapping[str, torch.Size]:
        """Each parameter's shape, by name. A tied parameter appears once, under its first name."""
        return MappingProxyType(self._shapes)

    def unpack(self, vector: Tensor) -> dict[str, Tensor]:
        """Return differentiable views of ``vector``, by name. Leading dimensions are kept as batch dimensions.

        >>> layout = fp.Layout({"weight": (1, 2), "bias": (1,)})
        >>> layout.unpack(torch.arange(3))
        {'weight': tensor([[0, 1]]), 'bias': tensor([2])}
        """
        if not isinstance(vector, Tensor):
            raise TypeError(f"vector must be a tensor, got {describe(vector)}. layout.pack makes one.")
        size = vector.shape
        if not size or size[-1] != self._numel:
            raise ValueError(f"vector must have {self._numel} entries in its last dimension, got {describe(vector)}.")
        batch = size[:-1]
        if not (batch or compiling_or_transformed() or in_vmap_or_forward_mode()):  # the fast path
            return dict(zip(self._shapes, unpack_views(vector, self._templates), strict=True))
        # The backward pass of one split is one cat. That of each slice would allocate a whole vector.
        chunks = vector.split_with_sizes(self._sizes, -1)
        return {
            name: chunk if len(shape) == 1 else chunk.view((*batch, *shape))
            for (name, shape), chunk in zip(self._shapes.items(), chunks, strict=True)
        }

    def pack(self, tensors: Mapping[str, Tensor] | Iterable[Tensor]) -> Tensor:
        """Return a new, differentiable vector, in the widest dtype among ``tensors``. The inverse of ``unpack``.

        A mapping may hold other keys too, as a ``state_dict`` does. A sequence follows the order of ``shapes``.

        >>> layout = fp.Layout({"weight": (1, 2), "bias": (1,)})
        >>> layout.pack({"bias": torch.zeros(1), "weight": torch.ones(1, 2)})
        tensor([1., 1., 0.])
        """
        ordered = self._in_order(tensors) if isinstance(tensors, Mapping) else list(tensors)
        if len(ordered) != len(self._shapes):
            raise ValueError(
                f"tensors must hold {len(self._shapes)} tensors, in the order of layout.shapes, got {len(ordered)}."
            )
        batch = None  # the leading dimensions, which the first tensor decides
        chunks = []
        for (name, shape), tensor in zip(self._shapes.items(), ordered, strict=True):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"tensors must hold a tensor for {name!r}, got {describe(tensor)}.")
            if batch is None:
                batch = tensor.shape[: max(tensor.dim() - len(shape), 0)]
            if tensor.shape != (*batch, *shape):
                raise ValueError(f"tensors must give {name!r} the shape {(*batch, *shape)}, got {describe(tensor)}.")
            chunks.append(tensor.reshape((*batch, shape.numel())))
        return torch.cat(chunks, -1)

    def _in_order(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Return each parameter's tensor, in the vector's order. A tied parameter may come under any of its names."""
        found: dict[str, Tensor] = {}
        for alias, name in self._aliases.items():
            if alias not in tensors:
                continue
            first = found.setdefault(name, tensors[alias])
            if _are_known_to_differ(first, tensors[alias]):
                raise ValueError(
                    f"tensors has different values for {name!r} and {alias!r}, which are one weight in this layout. "
                    "Untie them before flatten, or leave one key out."
                )
        if missing := [name for name in self._shapes if name not in found]:
            raise ValueError(
                f"tensors lacks {missing[0]!r} ({len(missing)} missing in all). Its keys start with "
                f"{list(tensors)[:3]}; layout.shapes lists the names needed."
            )
        return [found[name] for name in self._shapes]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and list(self._shapes.items()) == list(other._shapes.items())

    def __hash__(self) -> int:
        return hash(tuple(self._shapes.items()))

    def __repr__(self) -> str:
        return f"Layout({len(self._shapes)} tensors, {self._numel} entries)"


def layout_of(
    module: nn.Module, parameters: Mapping[str, Tensor], shape_of: Callable[[Tensor], torch.Size] = attrgetter("shape")
) -> Layout:
    """Return the layout of these ``parameters``. It also records the other names that ``module`` has for them."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    named = module.named_parameters(remove_duplicate=False)
    first_names = {alias: names[id(parameter)] for alias, parameter in named if id(parameter) in names}
    return Layout({name: shape_of(parameter) for name, parameter in parameters.items()}, _aliases=first_names)


# These are functions and not methods, because the methods of Layout are public.


def aliases(layout: Layout) -> Mapping[str, str]:
    """Return a mapping from every name of a parameter, tied ones too, to the name that it has in ``layout``."""
    return layout._aliases


def start_of(layout: Layout, name: str) -> int:
    """Return the position in the vector at which the parameter ``name`` starts."""
    return layout._starts[name]


def whole_piece(layout: Layout, name: str) -> Piece:
    """Return the piece that has all the entries of the parameter ``name``."""
    start = layout._starts[name]
    shape = layout._shapes[name]
    return Piece(name, shape, slice(start, start + shape.numel()))


def _are_known_to_differ(a: object, b: object) -> bool:
    """Return whether two tensors have different values, or False where their values cannot be read."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    if a is b or compiling_or_transformed() or a.is_meta or b.is_meta:
        return False
    return a.shape != b.shape or not (a.is_set_to(b) or torch.allclose(a, b.to(a), rtol=0, atol=0, equal_nan=True))
