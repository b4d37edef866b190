"""``net.split``: the vector hands the weights back to the module, which is split as any other (``_split``).

The ``Vector`` is then empty. ``net.flat_param`` is put together from the weights when it is read, as a function of the
leaves. Writes to it are copied back into the weights at the next use of ``net``.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from itertools import count
from operator import is_
from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict
from torch.utils.weak import WeakTensorKeyDictionary

from .._call.call import bind_to_scope, running_calls
from .._changes import temporarily
from .._errors import describe
from .._ops.handlers import operation_name, uses_values
from .._selection.layout import Layout, Piece, start_of, whole_piece
from .._selection.regions import region_of
from .._split.copies import are_identical, same_entries
from .._split.gradients import Attach
from .._split.model_split import split_on
from .._split.model_tensors import tensors_of
from .._split.optimizer_hooks import (
    SELECTION_KEY,
    checksum_of,
    drop_checksums,
    group_checksum,
    ids_in,
    leaf_checksum,
    listen_to_steps,
)
from .._split.sliced_weight import SlicedParameter, as_function_of_leaves, sliced_weight_of
from .._split.split import SplitPlan, end_splits
from .._torch import patches
from .._torch.autograd import without_overrides
from .._torch.distributed import is_dtensor
from .._torch.memory import address_of, has_views, is_alias_of
from .._torch.modes import FunctionMode, in_autograd_function, mode_on_top, no_subclasses, plain_alias
from .._torch.modules import replace_values, wrapped_backward_hooks
from .._torch.optimizers import Options, SharedGradOptimizer
from .._torch.transforms import in_vmap_or_forward_mode, under_transform, untransformed, version
from .._torch.trees import tensors_in
from .._torch.types import Args, Kwargs, PyTree, TorchFunction
from .layers import Layers
from .specs import WeightSpecs
from .vector import Vector, read_outside_call_message


def split_module(
    module: nn.Module, vector: Vector, pieces: Sequence[Piece], dtype: torch.dtype | None
) -> list[nn.Parameter]:
    """Split ``module`` so that, of the vector's entries, only ``pieces`` train. Return their leaves."""
    if dtype is None and any(spec.dtype != vector.specs.dtype for spec in vector.specs.by_name.values()):
        dtype = vector.specs.dtype
    plan = SplitPlan(module, vector.layout, pieces, dtype, keep_leaves=False)
    # Parameters that flatten(only=...) has left out are no part of the vector, and go on training.
    others = [each.tensor for each in tensors_of(module) if each.name not in vector.layout.shapes]
    outside = [tensor for tensor in others if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
    plan.apply()
    for parameter in outside:
        parameter.requires_grad_()
    return cast(list[nn.Parameter], plan.leaves)


def check_whole_tensors(layout: Layout, pieces: Sequence[Piece]) -> None:
    """Raise unless ``pieces`` can be selected in a module that was split before ``flatten``."""
    for piece in pieces:
        if piece.shape != layout.shapes[piece.name] or not isinstance(piece.where, slice):
            raise ValueError(
                f"the model was split before flatten, so net.split can only select whole tensors, and not a part of "
                f"{piece.name!r}. Select those entries in fp.split itself, or use net.mask_grad."
            )


class SplitVector:
    """Stands in for ``vector`` while the module has the weights, which ``layers`` finds.

    Args:
        is_made_by_net: Whether ``net.split`` has made the module's split. It is False if the module was split before
            ``flatten``. Then ``net.split`` only freezes tensors.
    """

    def __init__(self, vector: Vector, layers: Layers, is_made_by_net: bool) -> None:
        self._vector = vector
        self._layers = layers
        self.is_made_by_net = is_made_by_net
        # The weights by name. They stay here while a call with a supplied vector has put others into the layers.
        self.weights: dict[str, Tensor] = {}
        self._addresses: list[int] = []
        # While the user holds a flat_param: its memory, and the values and version that ``_fill`` last gave that.
        self._memory: Tensor | None = None
        self._filled: Tensor
        self._filled_version = 0
        # The tensors that ``flat_param`` has returned, to whose .data the user may assign. The last is kept until the
        # next sync, since ``net.flat_param.data = ...`` would drop it at once.
        self._results = WeakTensorKeyDictionary()
        self._last_result: Tensor | None = None
        # By the leaf's name in the module, in the order of the selectors: the checksum that older releases gave it.
        self.leaf_checksums: dict[str, int] = {}
        self.sync()
        _split_vectors.add(self)
        patches.translate_optimizer_states(_translate_saved_optimizer)

    def note_leaves(self, pieces: Sequence[Piece], leaves: Sequence[Tensor]) -> None:
        selected = dict(zip(leaves, pieces, strict=True))
        self.leaf_checksums = checksums_by_name(self._layers.slots.module, self._vector.layout, selected)
        self._addresses = []  # so that the next sync listens to the new leaves

    def leaves(self) -> list[Tensor]:
        """Return the leaves, in the order of the selectors."""
        return [self._layers.slots.read(name) for name in self.leaf_checksums]

    def module_parameters(self) -> Iterator[Tensor]:
        return self._layers.slots.module.parameters()

    def freeze_all_but(self, names: Collection[str]) -> list[nn.Parameter]:
        """Have only the weights ``names`` train, and return them."""
        for name, weight in self.weights.items():
            weight.requires_grad_(name in names)
        return [cast(nn.Parameter, self.weights[name]) for name in names]

    def end(self) -> None:
        """Leave the module with plain weights that have the present values, and that train as they did before."""
        self.sync()
        if self.is_made_by_net:
            end_splits(self._layers.slots.module)
        else:
            self.freeze_all_but(self.weights.keys() - self._vector.frozen)
        _split_vectors.discard(self)

    @property
    def needs_sync(self) -> bool:
        """Whether the user may have written to a ``flat_param`` since the last sync. Compiled code cannot compare."""
        return self._memory is not None

    def flat_param(self) -> Tensor:
        """Return the weights as one vector, which is a function of the leaves."""
        layout = self._vector.layout
        if under_transform() or in_vmap_or_forward_mode() or not self._has_own_tensors():
            return layout.pack(self._tensors_in_layers())
        with _for_writing():
            if self._memory is None:
                self._memory = self._vector.parameter.new_empty(layout.numel)
            self._fill(self._memory)
        with without_overrides():  # or an OwnWeightGuard would refuse this read
            sources = {
                name: as_function_of_leaves(weight) if type(weight) is SlicedParameter else weight
                for name, weight in self.weights.items()
            }
        training = [name for name, source in sources.items() if source.requires_grad]
        places = [whole_piece(layout, name) for name in training]
        self._last_result = Attach.apply(self._memory, places, *[sources[name] for name in training])
        self._results[self._last_result] = None
        return self._last_result

    def is_flat_param(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and self._memory is not None and is_alias_of(tensor, self._memory)

    def _tensors_in_layers(self) -> dict[str, Tensor]:
        if not self._is_supplied():
            return dict(zip(self._layers.paths.values(), self._layers.read_slots(), strict=True))
        return self.weights

    def _is_supplied(self) -> bool:
        return any(call.key is self._vector.key and call.vector is not None for call in running_calls())

    def _has_own_tensors(self) -> bool:
        """Whether no ``functional_call`` around the model has put plain tensors in place of its parameters."""
        slots = self._layers.slots
        tensors = [*self._layers.read_slots(), *map(slots.read, self._layers.leaf_paths)]
        return self._is_supplied() or all(isinstance(tensor, nn.Parameter) for tensor in tensors)

    def sync(self) -> None:
        """Copy the writes to ``flat_param`` into the weights, and follow a conversion of those."""
        if self._memory is not None:
            with _for_writing():
                self._write_back(self._memory)
        self.follow_weights()

    def follow_weights(self) -> None:
        """Give the vector the dtype and device that the weights have now. ``to()`` does not come here."""
        tensors = self._layers.read_slots()
        if not all(isinstance(tensor, nn.Parameter) for tensor in tensors):
            return  # they are there only for a while
        with no_subclasses():
            addresses = [*map(id, tensors), *map(address_of, tensors)]
        if addresses == self._addresses:
            return
        vector = self._vector
        weights = dict(zip(self._layers.paths.values(), tensors, strict=True))
        for name, weight in weights.items():
            if is_dtensor(weight):
                raise ValueError(
                    f"{name!r} is part of net.flat_param, so it cannot be sharded. For FSDP2, use fp.split on the "
                    "ordinary model."
                )
            if weight.shape != vector.layout.shapes[name]:
                raise ValueError(
                    f"{name!r} is part of net.flat_param, so it must keep its shape, got {describe(weight)}. Resize "
                    "layers between net.unflatten() and a new fp.flatten(...)."
                )
        self.weights = {name: weights[name] for name in vector.layout.shapes}
        vector.specs = WeightSpecs.of(vector.layout, self.weights)
        empty = torch.empty(0, dtype=vector.specs.dtype, device=tensors[0].device)
        if (empty.dtype, empty.device) != (vector.parameter.dtype, vector.parameter.device):
            vector.parameter = replace_values(vector.parameter, empty, None)
            self._memory = self._last_result = None
            self._results.clear()
        leaves = map(self._layers.slots.read, self._layers.leaf_paths)
        listen_to_steps(self, [vector.parameter, *tensors, *leaves])
        if (split := split_on(self._layers.slots.module)) is not None:
            split.sync_vector = weakref.WeakMethod(self.sync)
        self._addresses = addresses

    def _fill(self, memory: Tensor) -> None:
        for name, part in self._vector.layout.unpack(memory.data).items():
            part.copy_(_reconciled(self.weights[name]))
        self._filled = memory.clone()
        self._filled_version = version(memory)

    def _write_back(self, memory: Tensor) -> None:
        """Give the weights the entries of ``memory`` that have changed since ``_fill``. The others keep their own."""
        self._take_assigned_data(memory)
        was_written = version(memory) != self._filled_version
        # Only the CPU compares values to skip the work. A GPU would make the host wait.
        is_unchanged = memory.is_meta or (memory.is_cpu and are_identical(memory, self._filled))
        conflict = None if is_unchanged or not (memory.is_cpu or was_written) else self._first_conflict(memory)
        if not is_unchanged and conflict is None:
            self._copy_changes(memory)
        if was_written:  # the graphs that have saved a weight must raise
            increment_version(list(self.weights.values()))
        if has_views(memory):
            self._fill(memory)
        else:  # nobody holds it any more
            self._memory = None
            del self._filled
        if conflict is not None:
            raise RuntimeError(
                f"{conflict!r} or its leaf was changed, and so were the same entries of net.flat_param, which during a "
                "split is a copy. Their order is unknown, so the write to flat_param has been dropped. Use net between "
                "the two changes, as in net.parameters(), or make both through the leaves."
            )

    def _take_assigned_data(self, memory: Tensor) -> None:
        """Copy into ``memory`` what ``flat_param.data = ...`` has assigned, and point that tensor at it again."""
        results, self._last_result = list(self._results), None
        for result in results:
            if result.data_ptr() != memory.data_ptr():
                values, result.data = result.data, memory
                if values.shape != memory.shape:
                    raise ValueError(
                        f"flat_param.data was given {describe(values)}, but must have shape ({len(memory)},)."
                    )
                memory.copy_(values)

    def _first_conflict(self, memory: Tensor) -> str | None:
        """Return the name of a weight with an entry that has changed since ``_fill``, and differently in ``memory``."""
        layout = self._vector.layout
        before = layout.unpack(self._filled)
        for name, in_memory in layout.unpack(memory.data).items():
            in_weight = _reconciled(self.weights[name]).to(memory.dtype)
            agree = same_entries(in_memory, before[name]) | same_entries(in_weight, before[name])
            if not (agree | same_entries(in_memory, in_weight)).all():
                return name
        return None

    def _copy_changes(self, memory: Tensor) -> None:
        layout = self._vector.layout
        is_unchanged = layout.unpack(same_entries(memory, self._filled))
        for name, part in layout.unpack(memory.data).items():
            weight = self.weights[name]
            _overwrite(weight, torch.where(is_unchanged[name], _reconciled(weight), part))

    def before_step(self, optimizer: Optimizer) -> None:
        self.sync()
        stepped = ids_in(optimizer)
        # A MaskedOptimizer has an error of its own.
        if id(self._vector.parameter) in stepped and not isinstance(optimizer, SharedGradOptimizer):
            raise RuntimeError(
                "the optimizer holds flat_param, but after net.split the leaves train in its place. Make the optimizer "
                "after the split, or use fp.MaskedOptimizer to change the selection during training."
            )

    def after_step(self) -> None:
        self.sync()


def _reconciled(weight: Tensor) -> Tensor:
    """Return a plain alias of ``weight`` that has its leaves' values, if it is sliced."""
    if type(weight) is SlicedParameter:
        sliced_weight_of(weight).reconcile(weight)
    return plain_alias(weight)


def _overwrite(weight: Tensor, values: Tensor) -> None:
    """Give ``weight``, which is reconciled, and its leaves the ``values``. Graphs that have saved it stay valid."""
    if type(weight) is SlicedParameter:
        sliced_weight_of(weight).copies.expect_edits(weight.dtype)
    plain_alias(weight).data.copy_(values)
    _reconciled(weight)


def _for_writing() -> AbstractContextManager[object]:
    stack = ExitStack()
    stack.enter_context(untransformed())
    stack.enter_context(torch.inference_mode(False))  # or the memory could not be written to outside that mode
    stack.enter_context(torch.no_grad())
    return stack


class OwnWeightGuard(FunctionMode):
    """During ``fp.call`` on a split model, refuses a use of its own ``weights`` in the place of the vector's."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self._started_with_grad = torch.is_grad_enabled()

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        if torch.is_grad_enabled() or (self._started_with_grad and in_autograd_function()):
            for tensor in tensors_in((args, kwargs)):
                if id(tensor) in self._names and uses_values(tensor, operation_name(func), args, result):
                    raise RuntimeError(read_outside_call_message(self._names[id(tensor)]))
        return result


def with_bound_hooks(layers: Iterable[nn.Module], forward: Callable[[], PyTree]) -> PyTree:
    """Return ``forward()``, whose backward hooks then run with the weights of the present call.

    During a split the layers hold ordinary Parameters. Unlike a ``WeightView``, those could not raise if a hook read
    them in the place of a supplied vector's.
    """
    with temporarily(wrapped_backward_hooks(layers, _bind_hook)), mode_on_top(_TensorHookMode()):
        return forward()


def _bind_hook(hook: TorchFunction) -> TorchFunction:
    return wraps(hook)(bind_to_scope(hook, is_recomputation=False))


class _TensorHookMode(FunctionMode):
    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if func is not Tensor.register_hook:
            return func(*args, **kwargs)
        tensor, hook = (*args, *kwargs.values())
        return func(tensor, _bind_hook(hook))


# Optimizer states from releases before 0.4.0.

_split_vectors: weakref.WeakSet[SplitVector] = weakref.WeakSet()


def checksums_by_name(module: nn.Module, layout: Layout, selected: Mapping[Tensor, Piece]) -> dict[str, int]:
    """Return ``SplitVector.leaf_checksums`` for those of the ``selected`` leaves that ``module`` holds."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    checksums = {}
    for leaf, piece in selected.items():
        region = region_of(piece.relative_to(start_of(layout, piece.name)).where, layout.shapes[piece.name])
        if leaf in names:
            checksums[names[leaf]] = checksum_of(leaf) or leaf_checksum(piece.name, region)
    return checksums


def _translate_saved_optimizer(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    """Return ``state_dict`` with each group's tensors in today's order, if an older release saved it for a net.split.

    torch matches a saved state to tensors by their order. Before 0.4.0, ``net.parameters()`` listed the leaves
    in the selectors' order, then some frozen views of the vector, and then the parameters outside the vector.
    """
    if not _split_vectors or "param_groups" not in state_dict:
        return state_dict
    groups = list(state_dict["param_groups"])
    # Numbers for the tensors that the saved optimizer did not have.
    unused = count(max((index for group in groups for index in group["params"]), default=0) + 1)
    for split in list(_split_vectors):
        for position, (group, saved) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
            order = _saved_order(split, group["params"], saved)
            if order is not None:
                indices = {id(tensor): index for tensor, index in zip(order, saved["params"], strict=True)}
                params = [indices[id(p)] if id(p) in indices else next(unused) for p in group["params"]]
                groups[position] = {key: value for key, value in saved.items() if key != "param_names"}
                groups[position]["params"] = params
                drop_checksums(groups[position])
    return {**state_dict, "param_groups": groups}


def _saved_order(split: SplitVector, tensors: list[Tensor], saved: Options) -> Sequence[Tensor | None] | None:
    """Return the tensors that the ``saved`` group had, with None for a frozen view; or None if it is not old."""
    checksums = dict(zip(split.leaves(), split.leaf_checksums.values(), strict=True))
    held = set(tensors)
    leaves = [leaf for leaf in checksums if leaf in held]
    if not leaves:
        return None
    of_module = [parameter for parameter in split.module_parameters() if parameter in held]
    start = next(position for position, tensor in enumerate(tensors) if tensor is of_module[0])
    in_vector = {*split.weights.values(), *leaves}
    after = [tensor for tensor in tensors[start:] if tensor not in in_vector]
    views = [None] * (len(saved["params"]) - start - len(leaves) - len(after))
    listed = [*tensors[:start], *leaves, *views, *after]
    if SELECTION_KEY not in saved:  # release 0.2.0 wrote no checksum. Today, only a selection of whole tensors has none
        is_old = not set(leaves) <= set(split.weights.values()) or len(saved["params"]) != len(tensors)
        is_as_listed = all(map(is_, of_module, tensors[start:]))  # as from net.parameters()
        return listed if is_old and is_as_listed and len(listed) == len(saved["params"]) else None
    for order in (tensors, listed):
        if group_checksum([None if each is None else checksums.get(each) for each in order]) == saved[SELECTION_KEY]:
            return order
    if all(checksum_of(tensor) is None for tensor in tensors):  # otherwise the next step compares them
        raise ValueError(
            "state_dict has a group for another selection, or for the same tensors in another order. Split as the "
            "saved run did, and make the groups from the leaves that net.split returns."
        )
    return None
