"""Where a MaskedOptimizer's cohorts live: in a flat model's vector, or in the leaves of an ordinary model.

The inner optimizer has one tensor for each cohort. ``gather`` gives those tensors the model's present values and
gradients, and ``scatter`` writes their values back. ``VectorCohorts`` and ``LeafCohorts`` have the same methods.
"""

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from .._selection.layout import Layout, Piece, start_of
from .._selection.selectors import Resolver
from .._torch.distributed import all_unsharded, copy_into, is_dtensor, reshard, unsharded
from .._torch.memory import crc32
from .._torch.modules import unwrapped_path, unwrapped_place
from .._torch.optimizers import Options
from .._torch.transforms import version
from .._torch.wrapper import ModuleWrapper, check_usable, note_selection
from . import history
from .history import LayerHistory
from .model_split import Split, split_on
from .model_tensors import ExactValues
from .quantised import dense_dtype
from .sliced_weight import SlicedWeight
from .split import SplitPlan, check_ordinary_module, leaf_dtype, selectable_layout

# The selection as a ``state_dict`` holds it, in values that ``weights_only`` can load.


_FORMAT = 2  # the history of format 1 has no values of the base


class StoredPiece(TypedDict):
    """A ``Piece``, with row-major positions counted within its parameter. Checkpoints hold these keys."""

    name: str
    of: list[int]  # the parameter's shape
    shape: list[int]
    start: NotRequired[int]  # if the entries are contiguous
    index: NotRequired[Tensor]  # otherwise


class StoredSelection(TypedDict):
    format: int
    pieces: list[StoredPiece]
    declared: list[Options]  # each group's options as the user gave them, before any scheduler
    unrounded: NotRequired[
        list[Tensor]
    ]  # each leaf's or a vector's cohort's values, if they are wider than the weights
    # The rest is only for an ordinary model, where ``pieces`` are the cohorts within these leaves.
    leaves: NotRequired[list[list[StoredPiece]]]  # by group
    history: NotRequired[dict[str, LayerHistory]]  # by the layer's path


def store_selection(pieces: Sequence[Piece], declared: list[Options], layout: Layout) -> StoredSelection:
    return {"format": _FORMAT, "pieces": [store_piece(piece, layout) for piece in pieces], "declared": declared}


def restore_pieces(selection: StoredSelection, layout: Layout) -> list[Piece]:
    """Return the pieces of ``selection`` in a vector with this ``layout``. Raise if they do not fit it."""
    if selection["format"] > _FORMAT:
        raise ValueError(
            f"state_dict has format {selection['format']}, and this release reads {_FORMAT}. Upgrade flatparam."
        )
    return [restore_piece(stored, layout) for stored in selection["pieces"]]


def store_piece(piece: Piece, layout: Layout) -> StoredPiece:
    stored: StoredPiece = {"name": piece.name, "of": list(layout.shapes[piece.name]), "shape": list(piece.shape)}
    where = piece.relative_to(start_of(layout, piece.name)).where
    if isinstance(where, slice):
        stored["start"] = where.start
    else:
        stored["index"] = where
    return stored


def restore_piece(stored: StoredPiece, layout: Layout) -> Piece:
    name = stored["name"]
    if layout.shapes.get(name) != tuple(stored["of"]):
        raise ValueError(
            f"state_dict trains {name!r}, of shape {tuple(stored['of'])}, which this model lacks. "
            "Build the model with the architecture that saved it."
        )
    shape = torch.Size(stored["shape"])
    where = stored["index"] if "index" in stored else slice(stored["start"], stored["start"] + shape.numel())
    return Piece(name, shape, where).relative_to(-start_of(layout, name))


# The pieces that each parameter group selects.
PiecesByGroup = list[list[Piece]]
# By tensor of the inner optimizer, in its order: the cohort's entries.
Cohorts = dict[Tensor, Piece]


class Prepared(NamedTuple):
    tensors: list[Tensor]  # for a new inner optimizer: one for each cohort, with its present values
    switch: Callable[[], None]  # makes the change


class VectorCohorts:
    """The cohorts of a flat model. Its vector has the whole gradient, so a new selection changes nothing in it."""

    def __init__(self, net: Any) -> None:
        self.model: ModuleWrapper = net
        self.layout: Layout = net.layout
        self.cohorts: Cohorts = {}
        self.check_usable()
        self._vector: Tensor = net.flat_param

    @property
    def vector(self) -> Tensor:
        registered = self.model._parameters["flat_param"]  # a conversion may replace it, and a split takes it away
        self._vector = self._vector if registered is None else registered
        return self._vector

    def check_usable(self) -> None:
        check_usable(self.model, "MaskedOptimizer", allow_split=False)

    def resolver(self) -> Resolver:
        return Resolver(self.layout, self.model.module)

    def _is_wider(self) -> bool:
        """Whether the cohorts hold their entries more exactly than the vector can."""
        return leaf_dtype(self.vector.dtype) != self.vector.dtype

    def prepare(self, selection: PiecesByGroup, pieces: list[Piece]) -> Prepared:
        """Check ``selection``, which is divided into the cohorts ``pieces``, and change nothing yet."""
        vector = self.vector.data
        note_selection(self.model, self, _checksum(selection))
        values = [piece.to(vector.device).read(vector).to(leaf_dtype(vector.dtype)) for piece in pieces]
        if self._is_wider() and self.cohorts:
            exact = ExactValues.of(
                [piece.positions() for piece in self.cohorts.values()], [each.data for each in self.cohorts]
            )
            values = [exact.overwrite(piece.positions(), each) for piece, each in zip(pieces, values, strict=True)]
        cohorts: Cohorts = dict(zip(map(nn.Parameter, values), pieces, strict=True))
        return Prepared(list(cohorts), partial(setattr, self, "cohorts", cohorts))

    def parameters(self, group_count: int) -> list[list[Tensor]]:
        """Return the tensors that have each group's gradients. No tensor comes twice."""
        return [[self.vector], *([] for _ in range(group_count - 1))]

    def gather(self) -> None:
        """Read the gradients, and the values too: they may have changed since the last step."""
        vector = self.vector
        for tensor, piece in self.cohorts.items():
            piece = self.cohorts[tensor] = piece.to(vector.device)
            values = piece.read(vector.data)
            tensor.data = _unrounded(values, tensor.data, vector.dtype) if self._is_wider() else values
            tensor.grad = None if vector.grad is None else piece.read(vector.grad.detach()).to(tensor.dtype)

    def scatter(self) -> None:
        vector = self.vector
        for tensor, piece in self.cohorts.items():
            is_view = isinstance(piece.where, slice) and tensor.data_ptr() == piece.read(vector.data).data_ptr()
            if not is_view:
                piece.write(vector.data, tensor.data)
        increment_version(vector)  # autograd does not see writes through .data

    def check_gradients(self) -> None:
        """Before a step, raise if the latest change of selection has cost it a gradient."""

    def note_gradients_used(self) -> None:
        """Note that a step has used the present gradients, or that they are being cleared."""

    def save(self, stored: StoredSelection) -> None:
        """Add what ``restore`` needs beside the cohorts."""
        if self._is_wider():
            stored["unrounded"] = [tensor.data.clone() for tensor in self.cohorts]

    def saved_selection(self, stored: StoredSelection, cohorts: PiecesByGroup) -> PiecesByGroup:
        """Return the selection that was saved. ``cohorts`` has each group's saved cohorts."""
        return cohorts

    def restore(self, stored: StoredSelection) -> None:
        """Finish loading, after the switch to the saved selection."""
        if self._is_wider() and "leaves" not in stored:
            for tensor, exact in zip(self.cohorts, stored.get("unrounded", ()), strict=False):
                tensor.data.copy_(exact)


def _unrounded(present: Tensor, exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the ``exact`` values where they round to the ``present`` ones in ``dtype``, and those elsewhere."""
    exact = exact.to(present.device, leaf_dtype(present.dtype))
    return torch.where(exact.to(dtype) == present.to(dtype), exact, present)


def _checksum(selection: PiecesByGroup) -> int:
    places = [piece.where for piece in chain.from_iterable(selection)]
    return zlib.crc32(repr([each if isinstance(each, slice) else crc32(each) for each in places]).encode())


class _LeafRecord(NamedTuple):
    """One leaf of the split, and the inner optimizer's tensors for it."""

    name: str  # of its weight
    find: Callable[[], Tensor]  # gives the leaf, which fully_shard may have replaced
    tensors: list[Tensor]
    order: Tensor | None  # the leaf's entries, cohort after cohort; None if it is one cohort


class LeafCohorts:
    """The cohorts of an ordinary model, which is split by the selection so that it computes no other gradient."""

    vector = None

    def __init__(self, model: nn.Module) -> None:
        check_ordinary_module(model)
        reshard(model)
        self.model = model
        self.layout = selectable_layout(model)
        self.cohorts: Cohorts = {}
        self._selection: PiecesByGroup = []
        self._records: list[_LeafRecord] = []
        self._leaves: list[Tensor] = []  # one for each record
        self._unrounded: list[Tensor] = []  # the leaves' loaded values, until the next step
        self._split: Split | None = None
        self._selection_version = 0  # that split's, when this object last changed it
        self._used_grads: list[tuple[weakref.ref[Tensor], int]] = []  # those of the last step, with their versions
        # The zeros that leaves have been given in place of a gradient that no step had used. Any zero_grad drops them.
        self._partial_grads: list[tuple[Tensor, Tensor]] = []

    def check_usable(self) -> None:
        split = self._split
        if split is None:
            return
        if split_on(self.model) is not split or split.selection_version != self._selection_version:
            raise RuntimeError(
                "the model has been merged or split again since this MaskedOptimizer selected its entries. Change the "
                "selection with its reselect, and use one MaskedOptimizer, with several groups, for one model."
            )

    def resolver(self) -> Resolver:
        return Resolver(self.layout, self.model, "model.named_parameters()")

    def prepare(self, selection: PiecesByGroup, pieces: list[Piece]) -> Prepared:
        selected = [piece for group in selection for piece in group]
        split = split_on(self.model)
        plan = SplitPlan(self.model, self.layout, selected, None if split is None else split.dtype, keep_leaves=True)
        records = [
            _new_record(piece, cohorts, values, _finder(self.model, piece.name, parameter, plan.sliced_weights))
            for piece, cohorts, values, parameter in zip(
                selected, _cohorts_by_leaf(selected, pieces), plan.leaf_values(), plan.leaves, strict=True
            )
        ]
        tensors = [tensor for record in records for tensor in record.tensors]

        def switch() -> None:
            had_gradients = self._has_unused_gradients()
            unchanged = set(self._present_leaves()).difference(*(change.sliced.leaves for change in plan.changes))
            self._split = plan.apply()
            self._unrounded = []
            self._selection_version = self._split.selection_version
            for leaf in [leaf for leaf in plan.leaves if had_gradients and leaf not in unchanged]:
                leaf.grad = torch.zeros_like(leaf)
                self._partial_grads.append((leaf, leaf.grad))
            self.cohorts = dict(zip(tensors, pieces, strict=True))
            self._selection = selection
            self._records = records
            self._leaves = list(plan.leaves)

        return Prepared(tensors, switch)

    def parameters(self, group_count: int) -> list[list[Tensor]]:
        parameters = iter(self._present_leaves())
        return [[next(parameters) for _ in group] for group in self._selection]

    def _present_leaves(self) -> list[Tensor]:
        """``fully_shard`` replaces the parameters with DTensors, and those with gathered copies during a pass."""
        for index, record in enumerate(self._records):
            found = record.find()
            if is_dtensor(found) or not is_dtensor(self._leaves[index]):
                self._leaves[index] = found
        return self._leaves

    def gather(self) -> None:
        parameters = self._present_leaves()
        self._set_unrounded()  # again, because the model may have been loaded after the optimizer
        self._unrounded = []
        values = all_unsharded([parameter.data for parameter in parameters])
        grads = iter(all_unsharded([p.grad for p in parameters if p.grad is not None]))
        for index, (parameter, whole) in enumerate(zip(parameters, values, strict=True)):
            record = self._records[index]
            if record.order is not None and record.order.device != whole.device:
                record = self._records[index] = record._replace(order=record.order.to(whole.device))
            shapes = [tensor.shape for tensor in record.tensors]
            for tensor, part in zip(record.tensors, _by_cohort(whole, record.order, shapes), strict=True):
                tensor.grad = None
                tensor.data = part
            if parameter.grad is not None:
                for tensor, part in zip(record.tensors, _by_cohort(next(grads), record.order, shapes), strict=True):
                    tensor.grad = part

    def scatter(self) -> None:
        for record, parameter in zip(self._records, self._leaves, strict=True):
            values = record.tensors[0].data
            if record.order is not None:
                in_order = torch.cat([tensor.data.reshape(-1) for tensor in record.tensors])
                values = torch.empty_like(in_order).index_copy_(0, record.order, in_order).view(parameter.shape)
            if is_dtensor(parameter) or values.data_ptr() != parameter.data_ptr():
                copy_into(parameter, values)
        increment_version(self._leaves)  # autograd does not see writes through .data

    def _has_unused_gradients(self) -> bool:
        used = {(id(grad()), number) for grad, number in self._used_grads}
        grads = [leaf.grad for leaf in self._present_leaves() if leaf.grad is not None]
        return any(unsharded(grad).any() for grad in grads if (id(grad), version(grad)) not in used)

    def check_gradients(self) -> None:
        if any(leaf.grad is grad for leaf, grad in self._partial_grads):
            raise RuntimeError(
                "reselect came between a backward pass and its step, so the entries that joined lack that pass's "
                "gradient. Call reselect after the step. If that pass was only for scores, call optimizer.zero_grad() "
                "after it."
            )

    def note_gradients_used(self) -> None:
        self._partial_grads = []
        self._used_grads = [
            (weakref.ref(leaf.grad), version(leaf.grad)) for leaf in self._leaves if leaf.grad is not None
        ]

    def save(self, stored: StoredSelection) -> None:
        stored["leaves"] = [[store_piece(piece, self.layout) for piece in group] for group in self._selection]
        paths = {layer: unwrapped_path(path) for path, layer in self.model.named_modules()}
        stored["history"] = {paths[layer]: each for layer, each in history.by_layer(self.model)}
        # The model's state_dict has only the rounded values.
        if any(
            leaf.dtype != self._dtype_of(record.name) for record, leaf in zip(self._records, self._leaves, strict=True)
        ):
            stored["unrounded"] = [each.clone() for each in all_unsharded(self._present_leaves())]

    def _dtype_of(self, name: str) -> torch.dtype:
        return dense_dtype(getattr(*unwrapped_place(self.model, name)))

    def saved_selection(self, stored: StoredSelection, cohorts: PiecesByGroup) -> PiecesByGroup:
        if "leaves" not in stored:
            raise ValueError(
                "state_dict is from a flat model's MaskedOptimizer. Load it into one on fp.flatten(model)."
            )
        split = split_on(self.model)
        selection = [[restore_piece(piece, self.layout) for piece in group] for group in stored["leaves"]]
        for piece, saved in zip(chain.from_iterable(selection), stored.get("unrounded", ()), strict=False):
            if saved.itemsize > leaf_dtype(self._dtype_of(piece.name), None if split is None else split.dtype).itemsize:
                raise ValueError(
                    f"state_dict is for leaves of {saved.dtype}. Call fp.split(model, ..., dtype={saved.dtype}) before "
                    "you make the optimizer, as the saved run did."
                )
        return selection

    def restore(self, stored: StoredSelection) -> None:
        layers = {unwrapped_path(path): layer for path, layer in self.model.named_modules()}  # the innermost of each
        saved = {unwrapped_path(path): each for path, each in stored["history"].items()}
        history.restore((layers[path], each) for path, each in saved.items() if path in layers)
        self._unrounded = list(stored.get("unrounded", ()))
        self._set_unrounded()

    def _set_unrounded(self) -> None:
        """Set them only where the model has the saved weights: loading an optimizer must not change those."""
        for record, parameter, exact in zip(self._records, self._leaves, self._unrounded, strict=False):
            copy_into(parameter, _unrounded(unsharded(parameter), exact, self._dtype_of(record.name)))


def _cohorts_by_leaf(selected: Sequence[Piece], cohorts: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Yield the cohorts of each ``selected`` piece. They come one after the other, and together have its entries."""
    remaining = iter(cohorts)
    for piece in selected:
        own = [next(remaining)]
        missing = piece.shape.numel() - own[0].shape.numel()
        while missing > 0:
            own.append(next(remaining))
            missing -= own[-1].shape.numel()
        yield own


def _new_record(piece: Piece, cohorts: list[Piece], values: Tensor, find: Callable[[], Tensor]) -> _LeafRecord:
    order = None
    if len(cohorts) > 1:
        positions, index = piece.positions().sort()
        order = index[torch.searchsorted(positions, torch.cat([cohort.positions() for cohort in cohorts]))]
        order = order.to(values.device)
    parts = _by_cohort(values, order, [cohort.shape for cohort in cohorts])
    return _LeafRecord(piece.name, find, [nn.Parameter(part) for part in parts], order)


def _finder(
    model: nn.Module, name: str, parameter: Tensor, sliced_weights: Mapping[str, SlicedWeight]
) -> Callable[[], Tensor]:
    """Return a function that gives the tensor which has taken the place of ``parameter``."""
    if name not in sliced_weights:
        return partial(getattr, *unwrapped_place(model, name))
    sliced = sliced_weights[name]
    index = next(index for index, leaf in enumerate(sliced.leaves) if leaf is parameter)
    return lambda: sliced.leaves[index]


def _by_cohort(values: Tensor, order: Tensor | None, shapes: list[torch.Size]) -> list[Tensor]:
    if order is None:
        return [values]
    parts = values.reshape(-1).index_select(0, order).split([shape.numel() for shape in shapes])
    return [part if len(shape) == 1 else part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
