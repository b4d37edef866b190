"""The owner of a flat model's memory, which keeps the vector, the layers' weights and the leaves of a split in sync.

Move parameters into one vector without ever holding the model twice.

Keep a parameter's gradient at zero outside a mask.

Read and write one weight's ``grad``, which is really part of the vector's gradient or a leaf's gradient.
"""

import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import ParamSpec

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from .._changes import run_to_completion
from .._errors import describe
from .._selection.layout import Layout, Piece, start_of, whole
from .._split.optimizer_hooks import ids_in, listen_to_steps
from .._split.sliced_weight import SlicedWeight
from .._torch.autograd import register_post_accumulate_hook
from .._torch.memory import Trimmer, can_assign_data, has_views, protect_allocation, with_sliced_storage
from .._torch.modules import ParameterSlots, replace_values
from .._torch.optimizers import SharedGradOptimizer
from .._torch.transforms import untransformed, version
from .links import LinkedTensors
from .specs import WeightSpecs
from .vector_split import VectorSplit
from .weight_view import to_plain_parameter, to_weight_view, user_attributes

P = ParamSpec("P")


class Vector:
    """The vector, and every tensor that holds part of it: the layers' weights, and the leaves of a split.

    The user may write to any of them, or give it other memory with ``.data = ...``. After ``sync`` they all agree
    again. The layers hold the storage, so to avoid a cycle it holds their parameter dicts and never a module.
    """

    def __init__(
        self, registry: ParameterSlots, layout: Layout, specs: WeightSpecs, weights: Mapping[str, Tensor]
    ) -> None:
        """Make a storage for ``weights``. It has no vector until ``link`` is called."""
        self.key = object()  # identifies the model where a reference would keep it alive
        self.layout = layout
        self.specs = specs
        self.weights = dict(weights)
        # The weights that did not require grad, which release freezes again.
        self.frozen = {name for name, weight in weights.items() if not weight.requires_grad}
        self.split: VectorSplit | None = None
        self.grad_mask: GradMask | None = None
        self.released = False
        # The slots that hold each weight, by name. A tied weight has several.
        self.places: dict[str, list[tuple[ParameterSlots, str]]] = {}
        # The attributes that the user has set on each weight. The compiler can read them here without making the
        # weights inputs of its graph.
        self.attributes = {name: user_attributes(weight) for name, weight in weights.items() if user_attributes(weight)}
        # The splits that fp.split made before flatten. Their leaves are among the weights.
        self.sliced_weights: list[SlicedWeight] = []
        # Whether a weight's data has been assigned since the last sync. Compiled code cannot compare addresses.
        self.needs_sync = False
        # The FlatModule's own parameters.
        self._registry = registry
        # What net.flat_param last returned during a split. The user may assign its data too.
        self._attached_vector: Tensor | None = None
        self._duplicates_in_step: set[str] = set()
        self._has_warned_of_duplicates = False
        self._pickle_token: weakref.ref[set[object]] | None = None

    def link(self, vector: nn.Parameter, *, exclusively_owned: bool = True) -> None:
        """Make ``vector`` the model's memory, and point the weights and the leaves at it.

        If no other tensor uses that memory, it is ``exclusively_owned``, and each gets a storage object that covers
        just its own entries (``_torch/memory.py``). Otherwise that other tensor could free the memory under them.
        """
        self._address = -1  # after an interrupt, the next sync links again
        self.vector = vector
        self._allocation = protect_allocation(vector) if exclusively_owned else None
        self._memory = vector.data  # outlasts an assignment to vector.data
        pieces = {name: whole(self.layout, name) for name in self.weights}
        # Each alias shares the vector's version counter, so a write to it invalidates the graphs that saved the vector.
        aliases = {name: vector.detach() for name in pieces}
        self._aliases = LinkedTensors(vector, pieces, aliases, self._allocation, pieces)
        for name in pieces:
            self._link_weight(name)
        if self.split is not None:
            self.split.link(vector, self._allocation)
        if self.grad_mask is not None:
            self.grad_mask.attach(vector)
        self._register_parameters()
        self._version = version(vector)
        self._address = vector.data_ptr()

    def _link_weight(self, name: str) -> None:
        """Point the weight ``name`` at the memory of its alias."""
        old = self.weights[name]
        new = to_weight_view(old, name, self, self._aliases.tensors[name].data)
        if new is not old:
            for slots, key in self.places.get(name, ()):
                if slots.get(key) is old:
                    slots[key] = new
        self.weights[name] = new

    def _register_parameters(self) -> None:
        """Register the vector, or the parameters of the split, with the FlatModule and with the optimizer hooks."""
        parameters = {"flat_param": self.vector} if self.split is None else self.split.parameters
        self._registry.update(parameters)
        self._attached_vector = None
        listen_to_steps(self, [self.vector, *self.weights.values(), *parameters.values()])

    def release(self) -> None:
        """Make each weight an ordinary parameter with memory of its own."""
        self.released = True
        for name, weight in self.weights.items():
            to_plain_parameter(weight)
            weight.data = self.specs.by_name[name].copy_of(weight.detach())
            weight.requires_grad_(name not in self.frozen)

    # Syncing.

    def sync(self, *, invalidate: bool = True) -> None:
        """Make the vector, the weights and the leaves agree.

        If an assignment to ``.data`` overwrites values that a graph has saved, that graph's backward pass raises
        afterwards, unless ``invalidate`` is False.
        """
        if is_dynamo_compiling() or self.released or self.vector.is_meta:
            return
        self._sync_vector()
        groups = [self._aliases] if self.split is None else [self._aliases, self.split.leaves]
        assigned = [(group, key) for group in groups for key in group.moved()]
        if assigned:
            _run_untransformed(self._copy_assigned, assigned)
            if invalidate:
                increment_version(self.vector)
        self.needs_sync = False
        if self.split is not None:
            self._sync_leaves(self.split, self.split.leaves.last_synced)
        for sliced in self.sliced_weights:
            _run_untransformed(sliced.reconcile_in_layer)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.sync()
        stepped = ids_in(optimizer)
        lacks_leaves = self.split is not None and stepped.isdisjoint(map(id, self.split.parameters.values()))
        if lacks_leaves and id(self.vector) in stepped and not isinstance(optimizer, SharedGradOptimizer):  # it raises
            warnings.warn(
                "the optimizer holds flat_param, but after net.split the leaves train in its place. Make the optimizer "
                "after the split, or use fp.MaskedOptimizer to change the selection during training.",
                stacklevel=4,
            )
        # An optimizer that holds a weight and the vector too would step those entries twice. It skips a parameter
        # whose grad is None, so that is what such weights report during its step.
        names = [name for name, weight in self.weights.items() if id(weight) in stepped]
        duplicates = [name for name in names if not stepped.isdisjoint(map(id, self.trainable_parameters_of(name)))]
        if duplicates and not self._has_warned_of_duplicates:
            self._has_warned_of_duplicates = True
            warnings.warn(
                f"the optimizer holds {duplicates[0]!r} twice: as a layer's weight, and within net.parameters(). "
                "Only the second is stepped. Pass net.parameters() alone.",
                stacklevel=4,
            )
        self._duplicates_in_step = set(duplicates)

    def after_step(self) -> None:
        self._duplicates_in_step = set()
        self.sync()

    def _sync_vector(self) -> None:
        """Link again if the vector has other memory, as after ``net.flat_param.data = ...``."""
        if self._attached_vector is not None and self._attached_vector.data_ptr() != self._address:
            self.vector.data = self._attached_vector.data
            self._attached_vector = None
        if self.vector.data_ptr() != self._address:
            _run_untransformed(self._relink)

    def _relink(self) -> None:
        vector = self.vector
        if vector.shape != (self.layout.numel,):
            found = describe(vector)
            vector.data = self._memory
            self.link(vector, exclusively_owned=False)
            raise ValueError(
                f"flat_param.data was given {found}, but must have shape ({self.layout.numel},). The earlier "
                "weights are back. To change the architecture, call net.unflatten() first."
            )
        if vector.dtype != self.specs.dtype:
            self.specs = self.specs.converted(lambda tensor: tensor.to(vector.dtype), self.weights, vector.device)
        vector.data = vector.data.contiguous()
        in_shared_memory = vector.is_cpu and vector.is_shared()  # so share_memory_() will not move it again
        self.link(vector, exclusively_owned=in_shared_memory or not has_views(vector))

    def _copy_assigned(self, assigned: list[tuple[LinkedTensors, str]]) -> None:
        """Copy weights and leaves whose data was assigned into the vector, and point them at the vector again."""
        for group, key in assigned:
            self._check_assigned_shape(group, key)
        # The user may have kept the old values, as in backup = p.data, and those must not be overwritten.
        if all(group.copy_out_old_aliases(key) for group, key in assigned):
            for group, key in assigned:
                run_to_completion(partial(self._copy_in_place, group, key))
            return
        # The old values cannot be moved out of the vector's memory, so the vector moves.
        values = self._memory.clone()
        if self.split is not None:
            self.split.leaves.reconcile(self.split.leaves.last_synced, values)
        for group, key in assigned:
            group.pieces[key].write(values, group.tensors[key].data)
        self.vector.data = values
        self.link(self.vector)

    def _check_assigned_shape(self, group: LinkedTensors, key: str) -> None:
        tensor = group.tensors[key]
        piece = group.pieces[key]
        if tensor.shape != piece.shape:
            found = describe(tensor)
            tensor.data = piece.read(self._memory)
            raise ValueError(
                f"a leaf of {piece.name!r} was given {found}, but must have shape {tuple(piece.shape)}. "
                "Its earlier values are back. Select other entries with net.split(...)."
            )

    def _copy_in_place(self, group: LinkedTensors, key: str) -> None:
        group.fetch(key)
        if group is self._aliases:
            self._link_weight(key)

    def _sync_leaves(self, split: VectorSplit, keys: Collection[str]) -> None:
        """Exchange changes between the vector and those of the leaves ``keys`` that have a copy of their entries."""
        if keys and not self.vector.is_meta:
            _run_untransformed(split.leaves.reconcile, keys)
        # The leaves have version counters of their own, which a write to the vector does not advance.
        if version(self.vector) != self._version:
            increment_version(split.parameters.values())
            self._version = version(self.vector)

    # Splitting.

    def attached_vector(self) -> Tensor:
        """Return the vector of a split model, as a function of its leaves."""
        assert self.split is not None
        vector = self.split.attach_leaves(self.vector)
        self._attached_vector = None if vector is self.vector else vector
        return vector

    def set_split(self, split: VectorSplit | None) -> None:
        """Replace the present split, if there is one, with ``split``. With None, the vector trains again."""
        self.sync()
        old = self.split
        was_trainable = self.vector.requires_grad if old is None else old.was_trainable

        def commit() -> None:
            self.split = split
            self.vector.requires_grad_(split is None and was_trainable)
            if old is not None:
                old.unlink()
                for key in old.parameters:
                    self._registry.pop(key, None)
            if split is not None:
                split.was_trainable = was_trainable
                split.link(self.vector, self._allocation)
                self.vector.grad = None
                self._registry["flat_param"] = None
            self._register_parameters()

        run_to_completion(commit)

    # Converting.

    def convert(self, names: Collection[str], fn: Callable[[Tensor], Tensor]) -> None:
        """Convert the weights ``names`` as ``Module._apply(fn)`` would.

        If those are not all the weights, the whole vector follows them to their device, and gets the widest dtype.
        """
        self.sync()
        vector = self.vector
        split = self.split
        specs = self.specs.converted(fn, names, vector.device)
        to_round = []
        if len(names) < len(self.weights):
            to_round = [name for name in names if specs.by_name[name].dtype != self.specs.by_name[name].dtype]
            fn = partial(Tensor.to, device=self._target_device(names, fn), dtype=specs.dtype)

        # Everything that can fail comes before the first change.
        values = fn(vector.data)
        vector_grad = _converted_grad(vector, fn)
        split_parameters = {} if split is None else dict(split.parameters)
        split_grads = {key: _converted_grad(parameter, fn) for key, parameter in split_parameters.items()}

        def commit() -> None:
            self.specs = specs
            for name in to_round:  # the vector may be wider, but the weight loses precision as in a plain model
                weight = whole(self.layout, name).read(values)
                weight.copy_(weight.to(specs.by_name[name].dtype))
            if values.data_ptr() == self._address and values.dtype == vector.dtype and values.device == vector.device:
                return
            if split is not None:
                for key, piece in split.pieces.items():
                    part = piece.to(values.device).read(values)
                    split.parameters[key] = replace_values(split_parameters[key], part, split_grads[key])
            self.link(replace_values(vector, values, vector_grad))

        run_to_completion(commit)

    def _target_device(self, names: Collection[str], fn: Callable[[Tensor], Tensor]) -> torch.device:
        """Return the device to which ``fn`` moves the weights ``names``. Raise if the others would be lost there."""
        device = fn(self.vector.new_zeros(1)).device
        if device.type == "meta" and not self.vector.is_meta:
            raise RuntimeError(
                f"{min(names)!r} cannot go to the meta device without the rest of net.flat_param. Move all of "
                "net, or call net.unflatten() first."
            )
        return device

    # One weight at a time, for WeightView.

    def current(self, name: str) -> Tensor:
        """Sync just the weight ``name``, and return a plain tensor on its memory."""
        self._sync_vector()
        if self.split is not None:
            keys = self.split.keys.get(name, ())
            if self.split.leaves.moved(keys):
                self.sync()
            self._sync_leaves(self.split, keys)
        return self._aliases.tensors[name]

    def assign(self, name: str, values: Tensor) -> None:
        """Do ``weight.data = values``. The vector follows at the next sync, so a loop over all weights is linear."""
        alias = self.current(name)
        if not isinstance(values, Tensor) or values.shape != alias.shape or values.device != alias.device:
            raise ValueError(
                f"{name!r} is part of net.flat_param, so its data must stay a tensor of shape {tuple(alias.shape)} on "
                f"{alias.device}, got {describe(values)}. Resize layers before flatten, or between net.unflatten() "
                "and a new fp.flatten(...). Move them with net.to(...)."
            )
        if values.dtype not in (self.specs.by_name[name].dtype, alias.dtype):
            self.convert([name], lambda tensor: tensor.to(values.dtype))  # may replace the aliases
        self.needs_sync = True
        self._aliases.tensors[name].data = values.detach().to(self.vector.dtype).contiguous()
        self._link_weight(name)

    def trainable_parameters_of(self, name: str) -> list[Tensor]:
        """Return the trainable parameters that get the gradient of the weight ``name``: the vector, or its leaves."""
        if self.split is None:
            return [self.vector] if self.vector.requires_grad else []
        return [self.split.parameters[key] for key in self.split.trainable(self.split.keys.get(name, ()))]

    def gradient(self, name: str) -> Tensor | None:
        """Return ``weight.grad``."""
        if name in self._duplicates_in_step:
            return None
        if self.split is None:
            return read_vector_grad(self.vector, self._aliases.pieces[name])
        return read_leaf_grad(self.split, name)

    def set_gradient(self, name: str, gradient: Tensor | None) -> None:
        """Do ``weight.grad = gradient``."""
        piece = self._aliases.pieces[name]
        if gradient is not None and gradient.shape != piece.shape:
            raise ValueError(f"the grad of {name!r} must have shape {tuple(piece.shape)}, got {describe(gradient)}.")
        if self.split is None:
            write_vector_grad(self.vector, piece, gradient)
        else:
            write_leaf_grad(self.split, name, gradient)

    def for_state_dict(self, name: str) -> Tensor:
        """Return the weight ``name`` in its layer's dtype, with a storage that covers just that weight."""
        values = self.current(name).detach()
        if self._allocation is None:  # otherwise the alias has a storage slice already
            values = with_sliced_storage(values)
        return values.to(self.specs.by_name[name].dtype)

    def for_pickle(self, name: str) -> tuple[Tensor, int]:
        """Return a tensor that holds the weight ``name``, and the index at which the weight starts in it.

        While the whole model is being pickled, that is the vector, so that the values are stored only once.
        """
        if self._pickle_token is not None and self._pickle_token() is not None:
            return self.vector, start_of(self.layout, name)
        return self.specs.by_name[name].copy_of(self.current(name).detach()), 0

    def start_pickling(self) -> set[object]:
        """Return a token to put into the whole model's pickle. The pickler's memo keeps it alive until it is done."""
        token: set[object] = set()  # a built-in type that allows weak references
        self._pickle_token = weakref.ref(token)
        return token


def _converted_grad(parameter: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor | None:
    return None if parameter.grad is None else fn(parameter.grad.data)


def _run_untransformed(function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    """Run ``function`` outside the caller's transforms and inference mode, so that its tensors may outlive them."""
    with untransformed(), torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        function(*args, **kwargs)


def gather(parameters: Mapping[str, Tensor], layout: Layout, dtype: torch.dtype) -> Tensor:
    """Return a vector with the values of ``parameters``, and free each one's memory as soon as it has been copied.

    The operating system allocates pages only as they are written, but a GPU allocates all at once. So the vector is
    always built on the CPU, and moves to the parameters' device once their memory there is free.
    """
    first = next(iter(parameters.values()))
    device = first.device
    can_use_cpu = can_assign_data(first, torch.empty(0, dtype=dtype, device="cpu"))
    vector = torch.empty(layout.numel, dtype=dtype, device="cpu" if can_use_cpu else device)
    largest = max(parameter.nbytes for parameter in parameters.values())
    trimmer = Trimmer(max(2**20, largest // 32))
    try:
        for name, parameter in parameters.items():
            nbytes = parameter.nbytes
            parameter.data = whole(layout, name).read(vector).copy_(parameter.detach())
            parameter.grad = None
            trimmer.freed(nbytes)
        return vector.to(device)
    except BaseException:
        for parameter in parameters.values():
            parameter.data = parameter.data.to(device)
        raise


class GradMask:
    """Zeroes ``.grad`` where ``frozen`` is True, after accumulation and before DDP reads it.

    The results of ``torch.autograd.grad`` are not masked.
    """

    def __init__(self, frozen: Tensor) -> None:
        self.frozen = frozen
        self._handle: RemovableHandle | None = None

    def attach(self, parameter: Tensor) -> None:
        """Mask the present and future gradients of ``parameter``, and no longer those of an earlier one."""
        self.detach()
        self.frozen = self.frozen.to(parameter.device)
        self._handle = register_post_accumulate_hook(parameter, self._zero_frozen)
        self._zero_frozen(parameter)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def _zero_frozen(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            parameter.grad.masked_fill_(self.frozen, 0)  # multiplying by the mask would turn inf into NaN


def read_vector_grad(vector: Tensor, piece: Piece) -> Tensor | None:
    """Return a view of ``piece`` of the vector's gradient, or None if the vector has none."""
    return None if vector.grad is None else piece.read(vector.grad)


def write_vector_grad(vector: Tensor, piece: Piece, gradient: Tensor | None) -> None:
    """Copy ``gradient`` into ``piece`` of the vector's gradient. None zeroes that piece."""
    if vector.grad is None:
        if gradient is None:
            return
        vector.grad = torch.zeros_like(vector)
    elif gradient is not None and gradient.is_set_to(piece.read(vector.grad)):  # as after weight.grad -= x
        return
    elif vector.grad.requires_grad or has_views(vector.grad):
        vector.grad = vector.grad.clone()  # assigning to grad must not change a gradient that the user has kept
    if gradient is None:
        piece.read(vector.grad).zero_()
    else:
        piece.read(vector.grad).copy_(gradient)


def read_leaf_grad(split: VectorSplit, name: str) -> Tensor | None:
    """Return the gradient of the leaf that is the whole weight ``name``. Raise if only parts of it have gradients."""
    keys = split.keys.get(name, [])
    if keys and split.is_whole(name):
        return split.parameters[keys[0]].grad
    if any(split.parameters[key].grad is not None for key in keys):
        raise _no_grad_error(name)
    return None


def write_leaf_grad(split: VectorSplit, name: str, gradient: Tensor | None) -> None:
    """Set the gradient of the leaf that is the whole weight ``name``. Raise if that needs a leaf and there is none."""
    keys = split.keys.get(name, [])
    if keys and split.is_whole(name):
        split.parameters[keys[0]].grad = gradient
    elif gradient is not None or any(split.parameters[key].grad is not None for key in keys):
        raise _no_grad_error(name)


def _no_grad_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name!r} has no grad of its own, because the model is split and its leaves get the gradients. Give "
        "net.parameters() to the optimizer, to zero_grad and to clipping."
    )
