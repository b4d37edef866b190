"""The vector that owns a flat model's memory, and the parameters that its layers hold between calls.

Each of those is still the user's own Parameter object. But its class is now ``WeightView``, and its memory is a part of
the vector's. So code that reads or edits a layer's weight works on the vector, with nothing to copy.

Only ``.data = ...`` breaks that, on a weight or on the vector, because it gives a tensor other memory. ``Vector.sync``
notices by the addresses, copies the new values in, and points the weights at the vector again. It runs before each
call, save and optimizer step.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self, SupportsIndex, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._call.call import bypasses_call
from .._changes import run_to_completion
from .._errors import describe
from .._ops.handlers import is_metadata_access, operation_name, refuse_backward, replaced, uses_values
from .._ops.layer_calls import PARSERS
from .._ops.ruled import LAYER_FUNCTIONS, RULES_ATTRIBUTE, has_rules, reset_class, run_with_rules
from .._selection.layout import Layout, start_of, whole_piece
from .._split.optimizer_hooks import ids_in, listen_to_steps
from .._split.sliced_weight import SlicedWeight
from .._torch.autograd import register_post_accumulate_hook, remove_gradient_hooks
from .._torch.compiler import compiling, outside_fake_mode
from .._torch.memory import (
    Trimmer,
    can_assign_data,
    can_slice_storage,
    has_views,
    move_users_to_copy,
    protect_allocation,
    with_sliced_storage,
)
from .._torch.modes import is_multi_head_attention, no_subclasses, no_torch_function
from .._torch.modules import HiddenParameter, ParameterSlots, replace_values
from .._torch.optimizers import SharedGradOptimizer
from .._torch.transforms import untransformed
from .._torch.types import Args, Kwargs, TorchFunction
from .reached import ReachedWeights
from .specs import WeightSpecs, aligned


class Vector:
    """``flat_param``, and the layers' weights that share its memory.

    The layers hold this object, so to avoid a cycle it holds their parameter dicts and never a module.

    Args:
        registry: The FlatModule's dict of parameters, in which it registers ``flat_param``.
    """

    parameter: nn.Parameter  # flat_param

    def __init__(self, registry: ParameterSlots, layout: Layout, specs: WeightSpecs) -> None:
        self.key = object()  # identifies the model where a reference would keep it alive
        self.layout = layout
        self.specs = specs
        self.grad_mask: GradMask | None = None
        self.weights: dict[str, Tensor] = {}  # by name; empty while the module has them back
        self.frozen: set[str] = set()  # the weights that did not require grad, which ``release`` freezes again
        # The slots that hold each weight, by name. A tied weight has several.
        self.places: dict[str, list[tuple[ParameterSlots, str]]] = {}
        # The attributes that the user has set on each weight. The compiler can read them here without making the
        # weights inputs of its graph.
        self.attributes: dict[str, dict[str, object]] = {}
        # The weights that fp.split sliced before flatten. The vector holds their leaves, and not these weights.
        self.sliced_weights: list[SlicedWeight] = []
        # Whether a weight's data has been assigned since the last sync. Compiled code cannot compare addresses.
        self.needs_sync = False
        self.is_converting = False  # whether ``to()`` has converted it, and is now recursing into the layers
        self._registry = registry
        self._pieces = {name: whole_piece(layout, name) for name in layout.shapes}
        self.reached = ReachedWeights(layout.shapes)
        self._stepped: set[str] = set()  # the weights that the running optimizer holds
        self._pickle_token: weakref.ref[set[object]] | None = None

    # Taking the weights over, and handing them back.

    def take(self, weights: Mapping[str, Tensor]) -> None:
        """Note the module's ``weights``, which ``link`` then makes views of a vector that holds their values."""
        self.weights = dict(weights)
        self.frozen = {name for name, weight in weights.items() if not weight.requires_grad}
        self.attributes = {name: user_attributes(weight) for name, weight in weights.items() if user_attributes(weight)}

    def link(self, parameter: nn.Parameter, *, exclusively_owned: bool = True) -> None:
        """Make ``parameter`` the model's memory, and point the weights at it.

        If no other tensor uses that memory, it is ``exclusively_owned``, and each weight gets a storage of its own
        over its part of it (a *storage slice*, see ``_torch/memory.py``). If another tensor does, it could free the
        memory under those storages, so the weights are ordinary views.
        """
        self._address = -1  # after an interrupt, the next sync links again
        self.parameter = parameter
        allocation = protect_allocation(parameter) if exclusively_owned else None
        self._allocation = allocation if allocation is not None and can_slice_storage(allocation) else None
        self._memory = parameter.data  # it outlasts an assignment to parameter.data
        # For each weight, a plain tensor on the same memory, on which operations run. It shares the vector's version
        # counter, so a write to a weight invalidates the graphs that have saved the vector.
        self._aliases = {name: parameter.detach() for name in self.weights}
        self._addresses: dict[str, int] = {}  # where each alias belongs
        self._storages: dict[str, StorageWeakRef] = {}  # its storage there
        for name in self.weights:
            self._point_at_vector(name)
        if self.grad_mask is not None:
            self.grad_mask.attach(parameter)
        self._registry["flat_param"] = parameter
        listen_to_steps(self, [parameter, *self.weights.values()])
        self._address = parameter.data_ptr()

    def _point_at_vector(self, name: str) -> None:
        piece = self._pieces[name]
        values = (
            piece.read(self._memory) if self._allocation is None else with_sliced_storage(piece.read(self._allocation))
        )
        self._storages[name] = StorageWeakRef(values.untyped_storage())
        self._aliases[name].data = values
        self._addresses[name] = values.data_ptr()
        self._point_at_alias(name)

    def _point_at_alias(self, name: str) -> None:
        old = self.weights[name]
        new = _to_weight_view(old, name, self, self._aliases[name].data)
        if new is not old:
            for slots, key in self.places.get(name, ()):
                if slots.get(key) is old:
                    slots[key] = new
        self.weights[name] = new

    def release(self, *, for_split: bool = False) -> None:
        """Make each weight an ordinary parameter with memory of its own. This is safe to repeat.

        With ``for_split``, the vector gives its memory up, so a weight that has a storage slice of it needs no copy.
        """
        can_stay = for_split and self._allocation is not None
        to_copy = self.specs.names_to_copy(self._memory) if can_stay else self.weights
        for name, weight in self.weights.items():
            _to_plain_parameter(weight)
            if name in to_copy:
                weight.data = self.specs.by_name[name].copy_of(weight.detach())
            weight.requires_grad_(name not in self.frozen)
        self.weights = {}
        listen_to_steps(self, [])
        if for_split:
            self._registry["flat_param"] = self.parameter.grad = None
            self.parameter.data = self._memory = self.parameter.data.new_empty(0)
            self._aliases, self._allocation = {}, None

    # Syncing.

    def sync(self, *, invalidate: bool = True) -> None:
        """Make the vector and the weights agree.

        If an assignment to ``.data`` overwrites values that a graph has saved, that graph's backward pass raises
        afterwards, unless ``invalidate`` is False.
        """
        if is_dynamo_compiling() or not self.weights or self.parameter.is_meta:
            return
        self._follow_parameter()
        # Every call of the model comes here, so the usual answer is found without a Python loop.
        if list(map(Tensor.data_ptr, self._aliases.values())) != list(self._addresses.values()):
            tied = self._tied_by_assignment()
            with _for_lasting_tensors():
                self._copy_assigned()
            if invalidate:
                increment_version(self.parameter)
            if tied:
                raise RuntimeError(
                    f"{tied[0]!r} and {tied[1]!r} were given the same .data, but each has its own part of the "
                    "vector, so they are not tied. Tie them before flatten. To copy the values alone, assign a clone."
                )
        self.needs_sync = False
        if self.sliced_weights:
            with _for_lasting_tensors():
                for sliced in self.sliced_weights:
                    sliced.reconcile_in_layer()

    def _follow_parameter(self) -> None:
        """Link again if the vector has other memory, as after ``net.flat_param.data = ...``."""
        parameter = self.parameter
        if parameter.data_ptr() == self._address:
            return
        with _for_lasting_tensors():
            if parameter.shape != (self.layout.numel,):
                found = describe(parameter)
                parameter.data = self._memory
                self.link(parameter, exclusively_owned=False)
                raise ValueError(
                    f"flat_param.data was given {found}, but must have shape ({self.layout.numel},). The earlier "
                    "weights are back. To change the architecture, call net.unflatten() first."
                )
            if parameter.dtype != self.specs.dtype:
                self.specs = self.specs.converted(lambda t: t.to(parameter.dtype), self.weights, parameter.device)
            parameter.data = parameter.data.contiguous()
            in_shared_memory = parameter.is_cpu and parameter.is_shared()  # so share_memory_() will not move it again
            self.link(parameter, exclusively_owned=in_shared_memory or not has_views(parameter))

    def _tied_by_assignment(self) -> list[str]:
        """Return the names of some weights that now lie at one address, if there are any."""
        by_address: dict[int, list[str]] = {}
        for name, alias in self._aliases.items():
            if alias.numel():
                by_address.setdefault(alias.data_ptr(), []).append(name)
        return next((names for names in by_address.values() if len(names) > 1), [])

    def _copy_assigned(self) -> None:
        """Copy the weights whose data was assigned into the vector, and point them at the vector again."""
        assigned = [name for name, alias in self._aliases.items() if alias.data_ptr() != self._addresses[name]]
        # The user may have kept the old values, as in backup = p.data. Those lie in the vector, and must not be
        # overwritten. So either they move out of it or, where torch cannot do that, the vector moves.
        if self._allocation is not None and all(move_users_to_copy(self._storages[name]) for name in assigned):
            for name in assigned:
                run_to_completion(self._copy_in_place, name)
            return
        values = self._memory.clone()
        for name in assigned:
            self._pieces[name].write(values, self._aliases[name].data)
        self.parameter.data = values
        self.link(self.parameter)

    def _copy_in_place(self, name: str) -> None:
        self._pieces[name].write(self._memory, self._aliases[name].data)
        self._point_at_vector(name)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.sync()
        self._stepped = self.weights_held_by(optimizer)
        for name in self._stepped.intersection(self.reached.missed_under_ddp()):
            if self.gradient(name) is None:
                raise RuntimeError(
                    f"{name!r} got no gradient on this rank, and DDP does not tell whether another rank used it. "
                    "Freeze it before flatten, or call net.split('*') and then wrap with find_unused_parameters=True."
                )

    def weights_held_by(self, optimizer: torch.optim.Optimizer) -> set[str]:
        """Return the names of its weights. Raise if it holds the vector, but has groups that were meant for those."""
        held = ids_in(optimizer)
        has_only_vector = held == {id(self.parameter)}
        names = set() if has_only_vector else {name for name, weight in self.weights.items() if id(weight) in held}
        if id(self.parameter) not in held or isinstance(optimizer, SharedGradOptimizer):
            return names
        if names:
            raise ValueError(
                f"the optimizer holds {min(names)!r} twice: as a layer's weight, and within net.flat_param. "
                "Give it either net.parameters() or net.module.parameters()."
            )
        if not all(group["params"] for group in optimizer.param_groups):
            raise ValueError(
                "the optimizer has an empty group, and net.flat_param in another. That is one 1-D tensor, which groups "
                "by name or ndim cannot divide. Make them from net.module.named_parameters(), or drop the empty one."
            )
        return names

    def after_step(self) -> None:
        self.reached.after_step(self._stepped)
        self.sync()

    # Converting.

    def convert(self, names: Collection[str], fn: Callable[[Tensor], Tensor]) -> None:
        """Convert the weights ``names`` as ``Module._apply(fn)`` would.

        If those are not all the weights, the whole vector follows them to their device, and gets the widest dtype.
        """
        self.sync()
        parameter = self.parameter
        specs = self.specs.converted(fn, names, parameter.device)
        to_round = []
        if len(names) < len(self.weights):
            to_round = [name for name in names if specs.by_name[name].dtype != self.specs.by_name[name].dtype]
            fn = partial(Tensor.to, device=self._target_device(names, fn), dtype=specs.dtype)
        # Everything that can fail comes before the first change.
        values = fn(parameter.data)
        grad = None if parameter.grad is None else fn(parameter.grad.data)
        is_same = (values.data_ptr(), values.dtype, values.device) == (self._address, parameter.dtype, parameter.device)

        def commit() -> None:
            self.specs = specs
            for name in to_round:  # the vector may be wider, but the weight loses precision as in a plain model
                weight = self._pieces[name].read(values)
                weight.copy_(weight.to(specs.by_name[name].dtype))
            if not is_same:
                self.link(replace_values(parameter, values, grad))

        run_to_completion(commit)

    def _target_device(self, names: Collection[str], fn: Callable[[Tensor], Tensor]) -> torch.device:
        """Return the device to which ``fn`` moves the weights ``names``. Raise if the others would be lost there."""
        device = fn(self.parameter.new_zeros(1)).device
        if device.type == "meta" and not self.parameter.is_meta:
            raise RuntimeError(
                f"{min(names)!r} cannot go to the meta device without the rest of net.flat_param. Move all of "
                "net, or call net.unflatten() first."
            )
        return device

    # One weight at a time, for WeightView.

    def current(self, name: str) -> Tensor:
        """Return a plain tensor on the present memory of the weight ``name``."""
        self._follow_parameter()
        return self._aliases[name]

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
        self._aliases[name].data = values.detach().to(self.parameter.dtype).contiguous()
        self._point_at_alias(name)

    def gradient(self, name: str) -> Tensor | None:
        """Return ``weight.grad``: a view of the vector's, or None if that weight has got no gradient."""
        if self.parameter.grad is None:
            return None
        grad = self._pieces[name].read(self.parameter.grad)
        # A gradient may also come by another way than a call, as from a penalty on the vector or from another rank.
        if name not in self.reached:
            if not (grad.is_meta or grad.any()):
                return None
            self.reached.add(name)
        return grad

    def set_gradient(self, name: str, gradient: Tensor | None) -> None:
        """Do ``weight.grad = gradient``. The vector has one gradient, so None zeroes the weight's part of it."""
        parameter, piece = self.parameter, self._pieces[name]
        if gradient is not None and gradient.shape != piece.shape:
            raise ValueError(f"the grad of {name!r} must have shape {tuple(piece.shape)}, got {describe(gradient)}.")
        if parameter.grad is None:
            if gradient is None:
                return
            parameter.grad = torch.zeros_like(parameter)
            self.reached.clear()
        elif gradient is not None and gradient.is_set_to(piece.read(parameter.grad)):  # as after weight.grad -= x
            return
        elif parameter.grad.requires_grad or has_views(parameter.grad):
            parameter.grad = parameter.grad.clone()  # an assignment must not change a gradient that the user has kept
        if gradient is None:
            self.reached.discard(name)
            piece.read(parameter.grad).zero_()
        else:
            self.reached.add(name)
            piece.read(parameter.grad).copy_(gradient)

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
            return self.parameter, start_of(self.layout, name)
        return self.specs.by_name[name].copy_of(self.current(name).detach()), 0

    def start_pickling(self) -> set[object]:
        """Return a token to put into the whole model's pickle. The pickler's memo keeps it alive until it is done."""
        token: set[object] = set()  # a built-in type that allows weak references
        self._pickle_token = weakref.ref(token)
        return token


def _for_lasting_tensors() -> AbstractContextManager[object]:
    """Return a context outside the caller's transforms and inference mode, so that its tensors may outlive them."""
    stack = ExitStack()
    stack.enter_context(untransformed())
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
    return stack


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
            parameter.data = whole_piece(layout, name).read(vector).copy_(parameter.detach())
            parameter.grad = None
            trimmer.add(nbytes)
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


# The attribute in which a WeightView keeps its _Link.
_LINK = "_flatparam_link"


class _Link(NamedTuple):
    name: str
    vector: weakref.ref[Vector]  # a cycle would keep a dropped model alive until the next garbage collection


class WeightView(HiddenParameter):
    """A layer's parameter whose values, gradient and ``requires_grad`` are those of its part of the vector.

    A call puts other tensors into the layers, so a use of this one lies outside any call. It may read and write, but a
    gradient that reaches it would be lost, and raises. Its copies are ordinary Parameters (``_formats.py``).
    """

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if compiling() or is_metadata_access(func):
            with no_subclasses():
                return func(*args, **(kwargs or {}))
        if func in LAYER_FUNCTIONS and has_rules((*args, *(kwargs or {}).values())):
            return run_with_rules(func, args, kwargs or {})
        return _run_on_aliases(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach().data

    @data.setter
    def data(self, values: Tensor) -> None:
        name, vector = name_and_vector(self)
        vector.assign(name, values)

    @property
    def grad(self) -> Tensor | None:
        name, vector = name_and_vector(self)
        with outside_fake_mode():  # the compiler reads grad while its fake mode is on
            gradient = vector.gradient(name)
            return None if gradient is None else gradient.as_subclass(_GradientView)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        name, vector = name_and_vector(self)
        vector.set_gradient(name, gradient)

    _grad = grad

    @property
    def requires_grad(self) -> bool:
        _, vector = name_and_vector(self)
        return vector.parameter.requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        if bool(mode) != self.requires_grad:
            name, _ = name_and_vector(self)
            raise RuntimeError(
                f"{name!r} is part of net.flat_param and cannot be frozen or unfrozen on its own. "
                "Freeze it before flatten, or choose what trains with net.split(...)."
            )

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def set_(self, *args: Any, **kwargs: Any) -> Self:
        # torch does not send set_ through __torch_function__.
        self.data = self.data.set_(*args, **kwargs)
        return self

    def register_hook(self, hook: object) -> NoReturn:
        name, _ = name_and_vector(self)
        raise RuntimeError(
            f"a gradient hook on {name!r} would never run. Register it on net.flat_param, or on a leaf "
            "from net.split(...)."
        )

    register_post_accumulate_grad_hook = register_hook

    def __setattr__(self, key: str, value: object) -> None:
        super().__setattr__(key, value)
        _record_user_attributes(self)

    def __delattr__(self, key: str) -> None:
        super().__delattr__(key)
        _record_user_attributes(self)

    def __repr__(self) -> str:  # type: ignore[override]
        name, vector = name_and_vector(self)
        return repr(nn.Parameter(vector.current(name), self.requires_grad))


class _GradientView(Tensor):
    """A weight's ``grad``: a view of the real gradient, which stays a view when its ``.data`` is assigned."""

    __torch_function__ = no_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self.detach().copy_(values)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()


def _to_weight_view(parameter: Tensor, name: str, vector: Vector, values: Tensor) -> WeightView:
    """Make ``parameter`` a WeightView on the memory of ``values``, and return it.

    Wherever torch allows it, the result is the same object, so that references to it stay valid.
    """
    with no_subclasses():
        if not can_assign_data(parameter, values):
            old = parameter
            parameter = nn.Parameter(values)
            vars(parameter).update(user_attributes(old))
            _to_plain_parameter(old)
        Tensor.data.__set__(parameter, values)  # type: ignore[attr-defined]  # bypasses WeightView's setter
    if not isinstance(parameter, WeightView):
        parameter.grad = None
        # For a gradient that __torch_function__ cannot see coming, such as one from an extension's kernel.
        parameter.requires_grad_().register_hook(unserializable_hook(partial(_refuse_gradient, name)))
        on_collected = partial(_on_vector_collected, weakref.ref(parameter))
        vars(parameter)[_LINK] = _Link(name, weakref.ref(vector, on_collected))
        parameter.__class__ = WeightView
    return cast(WeightView, parameter)


def _to_plain_parameter(weight: Tensor) -> None:
    """Make ``weight`` an ordinary parameter again, in place. It keeps the memory that it has."""
    reset_class(weight)
    vars(weight).pop(_LINK, None)
    remove_gradient_hooks(weight)


def _on_vector_collected(
    weight_ref: weakref.ref[Tensor], vector_ref: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    """Make a weight that outlives its model an ordinary parameter."""
    # is_finalizing is a default argument because this module's globals may be gone when the interpreter exits.
    weight = weight_ref()
    if weight is not None and not is_finalizing():
        _to_plain_parameter(weight)


def name_and_vector(weight: Tensor) -> tuple[str, Vector]:
    """Return the name of a WeightView in the vector's layout, and that vector."""
    link = vars(weight)[_LINK]
    return link.name, link.vector()


def user_attributes(weight: Tensor) -> dict[str, object]:
    """Return the attributes that the user has set on ``weight``."""
    return {
        key: value for key, value in vars(weight).items() if not key.startswith((_LINK, RULES_ATTRIBUTE, "_dynamo"))
    }


def _record_user_attributes(weight: Tensor) -> None:
    if type(weight) is not WeightView:  # the attribute that has just been set may be __class__
        return
    name, vector = name_and_vector(weight)
    attributes = user_attributes(weight)
    if attributes or name in vector.attributes:
        vector.attributes[name] = attributes


def _run_on_aliases(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Call ``func`` with a plain, up-to-date alias in place of each WeightView, and pass its writes on."""
    used: list[tuple[WeightView, Tensor]] = []

    def make_alias(weight: WeightView) -> Tensor:
        alias = _guarded_alias(weight)
        used.append((weight, alias))
        return aligned(alias) if _only_reads_weights(func) else alias

    args, kwargs = replaced((args, kwargs), WeightView, make_alias)
    for weight, _ in used:
        _check_operation(weight, func)
    # If none was found, it is in another kind of container, and would send func here again.
    with nullcontext() if used else no_subclasses():
        result = func(*args, **kwargs)

    operation = operation_name(func)
    for weight, alias in used:
        name, vector = name_and_vector(weight)
        if bypasses_call(vector.key) and uses_values(alias, operation, args, result):
            raise RuntimeError(read_outside_call_message(name))
        if alias.shape != weight.shape:
            vector.assign(name, alias)  # raises, because func has changed the shape in place
    # An in-place operation returns the weight, and not its alias.
    return next((weight for weight, alias in used if result is alias), result)


def _only_reads_weights(func: TorchFunction) -> bool:
    """Whether ``func`` multiplies by its weights, and so neither writes to them nor returns a view of them."""
    return (func in PARSERS and func is not F.embedding) or is_multi_head_attention(func)


def _guarded_alias(weight: WeightView) -> Tensor:
    """Return a plain tensor on the memory of ``weight``, which raises if a gradient reaches it."""
    name, vector = name_and_vector(weight)
    alias = vector.current(name).detach()
    if not (torch.is_grad_enabled() and vector.parameter.requires_grad):
        return alias
    # The node has an edge to the vector, so that autograd.grad runs it too.
    return refuse_backward(alias, _lost_gradient_message(name), vector.parameter)


def _check_operation(weight: WeightView, func: TorchFunction) -> None:
    name, vector = name_and_vector(weight)
    if func in (torch.autograd.grad, torch.autograd.backward):
        raise RuntimeError(_lost_gradient_message(name))
    layer_dtype = vector.specs.by_name[name].dtype
    if func in PARSERS and layer_dtype != weight.dtype:
        raise RuntimeError(
            f"{name!r} is stored as {weight.dtype} and becomes {layer_dtype} only in a call. Run the model as "
            "net(...) or fp.call(net, ...), not through net.module."
        )


def read_outside_call_message(name: str) -> str:
    return (
        f"{name!r} was read outside net.flat_param, and so missed this call's weights. In forward, take it from its "
        "layer each time, as self.weight, and not from a closure or a saved reference. For a backward hook, keep the "
        "one that forward had. For a checkpoint, pass the layer as an argument."
    )


def _lost_gradient_message(name: str) -> str:
    return (
        f"a gradient reached {name!r} outside net.flat_param, where it would be lost. Run the model as "
        "net(...) or fp.call(net, ...), not through net.module or a saved reference to the parameter. For a "
        "penalty, take a weight from net.layout.unpack(net.flat_param). For autograd.grad, pass net.flat_param, and "
        "unpack the result."
    )


def _refuse_gradient(name: str, grad: Tensor) -> NoReturn:
    raise RuntimeError(_lost_gradient_message(name))
