"""The weights of ``fp.split``: frozen parameters of an ordinary module, parts of which train as leaves.

Such a weight gets the class ``SplitParameter``, whose ``__torch_function__`` sees every use of it, from any module,
thread or checkpoint. So the model needs no wrapper. The weight's leaves and their state are in its ``ParameterSplit``.
"""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import nullcontext
from typing import Any, SupportsIndex, TypedDict

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from .._layers.intercept import is_metadata_access, operation_name, replaced, run_handler
from .._layers.parsers import PARSERS
from .._layers.regions import Region, region_of
from .._messages import describe
from .._stored.names import stored
from .._torch import patches
from .._torch.compiler import compiling
from .._torch.engine import running_node_number
from .._torch.functions import break_graph_in_custom_function, function_that_took, note_function_call
from .._torch.modes import attention_without_dispatch, is_multi_head_attention, no_subclasses
from .._torch.modules import parameter_slots
from .._torch.transforms import compiling_or_transformed, in_vmap_or_forward_mode
from .._torch.types import Args, Kwargs, TorchFunction
from . import optimizer_hooks
from .gradients import SliceHandler
from .leaves import newest, reconcile_leaf

# The attribute in which a SplitParameter keeps its ParameterSplit.
_SPLIT_ATTRIBUTE = "_flatparam_slices"

# By the key that a leaf has in its layer: the row-major positions of its entries in the weight.
_Positions = Mapping[str, slice | Tensor]


class _PickledSplit(TypedDict):
    """The state of a ``ParameterSplit``. Users' pickles have these keys, so they must not change."""

    place: tuple[nn.Module, str, str, torch.Size, _Positions]  # the arguments of ``_locate``
    weight: Tensor
    leaves: list[nn.Parameter]


@stored("Slices")  # the name that pickles know this class by
class ParameterSplit:
    """The leaves of one weight, which is the parameter ``key`` of ``layer``, and is called ``name`` in the model.

    Each leaf is a copy of its entries, in ``dtype`` if that is given. The two are reconciled when the weight is used.
    """

    # The weight, while ``load_state_dict`` may be replacing it.
    before_loading: Tensor | None = None
    # Whether an optimizer step may skip reconciling: a layer call has done it since the last step, and no alias
    # through which the weight could be edited has been handed out since.
    just_reconciled = False

    def __init__(self, layer: nn.Module, key: str, name: str, positions: _Positions, dtype: torch.dtype | None) -> None:
        weight = parameter_slots(layer)[key].detach()
        self._locate(layer, key, name, weight.shape, positions)
        # For each leaf: its values when it last agreed with the weight.
        self._last_synced = self._copy_regions(weight)
        dtype = dtype or weight.dtype
        self.leaves = [nn.Parameter(values.to(dtype, copy=True).contiguous()) for values in self._last_synced]

    def _locate(self, layer: nn.Module, key: str, name: str, shape: torch.Size, positions: _Positions) -> None:
        # Weak, or a dropped model would wait for the garbage collector.
        self.layer: Callable[[], Any] = weakref.ref(layer)
        self.key = key
        self.name = name
        self.shape = shape
        self.keys = list(positions)
        self.regions = [region_of(where, shape) for where in positions.values()]
        self._regions_by_device = {torch.device("cpu"): self.regions}

    def _regions_on(self, device: torch.device) -> list[Region]:
        if device not in self._regions_by_device:
            self._regions_by_device[device] = [region.to(device) for region in self.regions]
        return self._regions_by_device[device]

    def _copy_regions(self, weight: Tensor) -> list[Tensor]:
        return [region.read(weight).clone() for region in self._regions_on(weight.device)]

    def adopt(self, weight: Tensor) -> None:
        """Freeze ``weight`` and turn it, in place, into the ``SplitParameter`` of these leaves."""
        patch_custom_functions()
        optimizer_hooks.listen_to_steps(self, self.leaves)
        weight.requires_grad_(False)
        vars(weight)[_SPLIT_ATTRIBUTE] = self
        weight.__class__ = SplitParameter

    def reconcile(self, weight: Tensor) -> None:
        """Carry changes between ``weight`` and the leaves. Where both have changed, the weight wins."""
        base = _plain_alias(weight).data
        self.just_reconciled = False
        if base.is_meta:
            return
        for i, (region, leaf) in enumerate(zip(self._regions_on(base.device), self.leaves, strict=True)):
            if (self._last_synced[i].dtype, self._last_synced[i].device) != (base.dtype, base.device):
                with torch.inference_mode(False):
                    self._last_synced[i] = self._last_synced[i].to(base)
            if leaf.device != base.device:  # halfway through model.to()
                continue
            leaf_changed = reconcile_leaf(base, region, _plain_alias(leaf), self._last_synced[i])
            if leaf_changed:
                increment_version(_plain_alias(weight))

    def sync(self) -> None:
        """Reconcile with the layer's weight. Its uses in compiled code and in a flat model's calls do not do that."""
        layer = self.layer()
        weight = None if layer is None else parameter_slots(layer).get(self.key)
        if type(weight) is SplitParameter:
            self.reconcile(weight)

    def before_step(self, stepped: Set[int]) -> None:
        if not self.just_reconciled:
            self.sync()

    def after_step(self) -> None:
        if not self.just_reconciled:
            self.sync()
        self.just_reconciled = False

    def write(self, weight: Tensor, region: Region, values: Tensor) -> None:
        """Set ``region`` of ``weight``. Leaves of a wider dtype get their share of ``values`` without its rounding."""
        self.reconcile(weight)
        leaves = list(zip(self._regions_on(weight.device), self.leaves, strict=True))
        unrounded = _plain_alias(weight).to(self.leaves[0].dtype, copy=True)
        for leaf_region, leaf in leaves:
            leaf_region.write(unrounded, leaf.detach().view(leaf_region.shape))
        region.write(unrounded, values.to(unrounded.dtype))
        _plain_alias(weight).copy_(unrounded)
        for leaf_region, leaf in leaves:
            leaf.detach().view(leaf_region.shape).copy_(leaf_region.read(unrounded))
        self.reconcile(weight)

    def handler(self, weight: Tensor) -> SliceHandler | None:
        """Return the handler for one use of ``weight``, or None if no leaf needs a gradient and its values will do."""
        self._check_function_input(weight)
        base = _plain_alias(weight)
        layer = self.layer()
        slots = {} if layer is None else parameter_slots(layer)
        # In functional_call, and in a flat model's call, the layer holds other tensors in place of the leaves.
        leaves = [slots.get(key, own) for key, own in zip(self.keys, self.leaves, strict=True)]
        is_substituted = any(leaf is not own for leaf, own in zip(leaves, self.leaves, strict=True))
        if is_substituted or compiling_or_transformed() or in_vmap_or_forward_mode():
            return self._handler_without_writing(base, leaves)

        training = [i for i, leaf in enumerate(leaves) if leaf.requires_grad and torch.is_grad_enabled()]
        # A compiled backward pass comes here too, and needs the weight as its forward pass saw it.
        if training or (running_node_number() is None and self._leaves_may_have_changed(base)):
            self.reconcile(weight)
            self.just_reconciled = True
        if not training:
            return None
        regions = self._regions_on(base.device)
        return SliceHandler(base, [regions[i] for i in training], [leaves[i] for i in training], is_reconciled=True)

    def _handler_without_writing(self, base: Tensor, leaves: Sequence[Tensor]) -> SliceHandler:
        """Write nothing, but use each of the split's own leaves with the values that reconciling would give it."""
        regions = self._regions_on(base.device)
        values = [
            newest(region.read(base), leaf.reshape(region.shape), last_synced.to(base)) if leaf is own else leaf
            for region, leaf, own, last_synced in zip(regions, leaves, self.leaves, self._last_synced, strict=True)
        ]
        return SliceHandler(base, regions, values, is_reconciled=False)

    def _check_function_input(self, weight: Tensor) -> None:
        if not is_dynamo_compiling() and (function := function_that_took(weight)):
            raise RuntimeError(
                f"{self.name!r} is split, and went into {function} by a reference to its apply that was taken before "
                f"fp.split, so the gradient would be lost. Write {function}.apply(...), or select the weight whole."
            )

    def _leaves_may_have_changed(self, base: Tensor) -> bool:
        if not all(
            t.is_cpu for t in (base, *self.leaves, *self._last_synced)
        ):  # a GPU would have to synchronise to compare
            return True
        pairs = zip(self.leaves, self._last_synced, strict=True)
        return not all(torch.equal(leaf.data.view(old.shape).to(old.dtype), old) for leaf, old in pairs)

    def __getstate__(self) -> _PickledSplit:
        layer = self.layer()
        weight = parameter_slots(layer)[self.key]
        self.reconcile(weight)
        positions = {key: region.positions(self.shape) for key, region in zip(self.keys, self.regions, strict=True)}
        return {"place": (layer, self.key, self.name, self.shape, positions), "weight": weight, "leaves": self.leaves}

    def __setstate__(self, state: _PickledSplit) -> None:
        self._locate(*state["place"])
        self.leaves = state["leaves"]
        self._last_synced = self._copy_regions(state["weight"].detach())
        self.adopt(state["weight"])


class SplitParameter(nn.Parameter):
    """The class that a weight has while it is split. Its copies are plain Parameters until a split adopts them."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        # Some libraries make a parameter with type(p)(values). That one has no leaves.
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if is_multi_head_attention(func):
            return attention_without_dispatch(*args, **kwargs)
        if is_dynamo_compiling():
            break_graph_in_custom_function()
        elif compiling() or is_metadata_access(func) or func is Tensor.requires_grad_:
            return _run_on_parameter(func, args, kwargs)
        layer_call = PARSERS[func](*args, **kwargs) if func in PARSERS else None
        if layer_call is not None and type(layer_call.weight) is SplitParameter:
            handler = split_of(layer_call.weight).handler(layer_call.weight)
            if handler is not None:
                # The input and the bias may be split parameters too.
                input = replaced(layer_call.input, SplitParameter, _as_function_of_leaves)
                bias = replaced(layer_call.bias, SplitParameter, _as_function_of_leaves)
                return run_handler(handler, layer_call._replace(input=input, bias=bias))
        return _run_on_whole_weights(func, args, kwargs)

    def _as_parameter(self) -> nn.Parameter:
        split_of(self).reconcile(self)
        parameter = nn.Parameter(_plain_alias(self), requires_grad=False)
        vars(parameter).update({key: value for key, value in vars(self).items() if key != _SPLIT_ATTRIBUTE})
        return parameter

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self._as_parameter().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Parameter:
        return copy.deepcopy(self._as_parameter())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_parameter())


def patch_custom_functions() -> None:
    """Have custom Functions take a ``SplitParameter`` as a function of its leaves. Raise if this torch cannot."""
    patches.substitute_function_inputs(SplitParameter, _as_function_of_leaves)
    patches.observe_functions_globally(note_function_call)


def split_of(weight: Tensor) -> ParameterSplit:
    """Return the split that a ``SplitParameter`` belongs to."""
    return getattr(weight, _SPLIT_ATTRIBUTE)


def to_ordinary_parameter(weight: Tensor) -> None:
    """Turn a ``SplitParameter``, in place, into an ordinary Parameter again."""
    weight.__class__ = nn.Parameter
    vars(weight).pop(_SPLIT_ATTRIBUTE, None)


def _plain_alias(weight: Tensor) -> Tensor:
    with no_subclasses():
        return weight.detach()


def _as_function_of_leaves(weight: Tensor) -> Tensor:
    """Return a plain tensor with the values of a split ``weight``, whose gradient goes to the leaves."""
    split = split_of(weight)
    handler = split.handler(weight)
    if not is_dynamo_compiling():
        split.just_reconciled = False  # the result is an alias, through which the weight could be edited
    return _plain_alias(weight) if handler is None else handler.whole()


def _run_on_whole_weights(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run any operation, with a plain tensor in place of each ``SplitParameter``."""
    first = next(iter((*args, *kwargs.values())))
    writes_to_first = not is_dynamo_compiling() and type(first) is SplitParameter and _is_inplace(func)
    substitutions: list[tuple[Tensor, Tensor]] = []

    def substitute(weight: Tensor) -> Tensor:
        if writes_to_first and weight is first:
            # The leaves get this edit only at the next use, or a loop over all parameters would apply it to them twice.
            split_of(weight).reconcile(weight)
            plain = _plain_alias(weight)
        else:
            plain = _as_function_of_leaves(weight)
        substitutions.append((weight, plain))
        return plain

    plain_args = replaced(args, SplitParameter, substitute)
    plain_kwargs = {key: replaced(value, SplitParameter, substitute) for key, value in kwargs.items()}
    # A weight in a container other than a tuple or list was not replaced, and would bring the call back here.
    with nullcontext() if substitutions else no_subclasses():
        result = func(*plain_args, **plain_kwargs)
    # An operation that returns its argument, as the in-place ones do, must return the parameter itself.
    return next((weight for weight, plain in substitutions if result is plain), result)


def _is_inplace(func: TorchFunction) -> bool:
    name = operation_name(func)
    return name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _run_on_parameter(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run an operation that concerns the Parameter object and not its values, such as setting an attribute."""
    if func is Tensor.requires_grad_ or getattr(func, "__name__", "") == "__set__":
        weight, *values = (*args, *kwargs.values())
        value = values[0] if values else True  # the default of requires_grad_()
        split = split_of(weight)
        _check_assignment(split, operation_name(func), value)
        split.reconcile(weight)
    with no_subclasses():
        return func(*args, **kwargs)


def _check_assignment(split: ParameterSplit, attribute: str, value: object) -> None:
    if attribute in ("requires_grad", "requires_grad_") and value:
        raise RuntimeError(
            f"{split.name!r} is split, so only its leaves can train. To train all of it, select it whole in "
            "fp.split(...), or call fp.merge(model)."
        )
    if attribute == "data" and isinstance(value, Tensor) and value.shape != split.shape:
        raise ValueError(
            f"{split.name!r} is split, so its data must keep the shape {tuple(split.shape)}, got "
            f"{describe(value)}. Resize layers before fp.split, or after fp.merge(model)."
        )
