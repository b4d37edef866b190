"""A weight of which only some entries train, and how each use of it finds the leaves that hold them.

``SlicedWeight`` is the state. The weight stays the user's own Parameter object, but its class becomes
``SlicedParameter``, whose ``__torch_function__`` sees its uses from any module, thread or checkpoint. So the model
needs no wrapper. A use takes one of four ways:

| Use | Gets |
|---|---|
| A linear, convolution or embedding call | A ``SliceHandler``, which computes only the leaves' gradients |
| Any other operation, Function, ``vmap`` or TorchScript | A plain tensor that is a function of the leaves |
| Reading or setting an attribute | The answers of a frozen Parameter |
| One that nothing sees, as in a C++ extension | The weight itself, whose hidden ``grad_fn`` leads to the leaves |
"""

import copy
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn, SupportsIndex

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import describe
from .._ops.handlers import is_metadata_access, operation_name, replaced, run_handler
from .._ops.layer_calls import PARSERS
from .._ops.ruled import LAYER_FUNCTIONS, RULES_ATTRIBUTE, has_rules, reset_class, run_with_rules
from .._selection.regions import Region
from .._torch import patches
from .._torch.autograd import (
    accumulated_tensor,
    break_graph_in_custom_function,
    has_saved_tensor_hooks,
    nodes_below_running_node,
    run_as_soon_as_ready,
    running_node_number,
)
from .._torch.compiler import compiling
from .._torch.distributed import copy_into
from .._torch.memory import has_views, is_alias_of
from .._torch.modes import attention_without_dispatch, is_multi_head_attention, no_subclasses, plain_alias
from .._torch.transforms import compiling_or_transformed, in_vmap_or_forward_mode, version
from .._torch.trees import tensors_in
from .._torch.types import Args, Context, Gradients, Kwargs, TorchFunction
from .copies import LeafCopies, WeightShards, reconcile_shards
from .gradients import SliceHandler, gradients_of_places
from .optimizer_hooks import listen_to_steps, mark_leaf
from .penalties import stop_watching, watch_leaves

# The attribute in which a SlicedParameter keeps its SlicedWeight.
_STATE_ATTRIBUTE = "_flatparam_sliced"

_attaching = threading.Lock()  # torch does not guard a tensor's history against two threads


class SlicedWeight:
    """The leaves of the parameter ``key`` of ``layer``, which is called ``name`` in the model.

    ``leaves`` has them by their keys in the layer, in the order of their ``regions`` of the ``weight``.
    """

    def __init__(
        self,
        layer: nn.Module,
        key: str,
        name: str,
        weight: Tensor,
        regions: Sequence[Region],
        leaves: Mapping[str, Tensor],
    ) -> None:
        # Weak, or a dropped model would wait for the garbage collector.
        self.layer: Callable[[], Any] = weakref.ref(layer)
        self.key = key
        self.name = name
        self.shape = weight.shape
        self.leaf_keys = list(leaves)
        self.copies = LeafCopies(regions, list(leaves.values()), weight.dtype)
        # Set under FSDP2, where the leaves are DTensors. A gathered copy of the weight has a SlicedWeight of its own.
        self.shards: WeightShards | None = None
        # Whether a gradient has come from a use that ``__torch_function__`` did not see. Such a use does not reconcile
        # the weight, so from then on each forward pass does.
        self.has_unseen_use = False
        # Whether each leaf required grad when the weight was last attached, or None if that was to other tensors.
        self._attached: list[bool] | None = None
        # The plain tensors that custom Functions have been given in place of the weight. It is used as a set.
        self.function_inputs = WeakTensorKeyDictionary()
        # While ``load_state_dict`` runs: the weight, which it may replace, and the values that it has for leaves.
        self.before_loading: Tensor | None = None
        self.loaded_leaves: dict[str, Tensor] = {}

    @property
    def leaves(self) -> list[Tensor]:
        return self.copies.leaves

    @property
    def regions(self) -> list[Region]:
        return self.copies.regions

    def weight(self) -> Tensor | None:
        """Return the weight, unless it is sharded, or it or its layer has been replaced."""
        layer = self.layer()
        weight = None if layer is None else layer._parameters.get(self.key)
        return weight if type(weight) is SlicedParameter and self.shards is None else None

    def is_in_place(self) -> bool:
        """Whether the layer still has the weight that these leaves are for."""
        return self.shards is not None or self.weight() is not None

    def adopt(self, weight: Tensor) -> None:
        """Freeze ``weight`` and turn it, in place, into the ``SlicedParameter`` of these leaves."""
        to_sliced_parameter(weight, self)
        self.mark_leaves()
        listen_to_steps(self, self.leaves)
        self.attach(weight, self.leaves)

    def release(self) -> None:
        """Write the leaves into the weight, and undo ``adopt``. This is safe to repeat."""
        if (weight := self.weight()) is not None:
            self.reconcile(weight)
            to_ordinary_parameter(weight)

    def keep_values(self) -> None:
        """Make sure that the trained values stay when the leaves go. A dense weight gets them at each use anyway."""

    def adopt_from_layer(self) -> None:
        """Go on with the weight and the leaves that the layer holds now. Where they differ, the weight wins."""
        weight = getattr(self.layer(), self.key)
        self.copies.leaves = self._leaves_in_layer()
        self.copies.expect_edits(weight.dtype)
        self.adopt(weight)

    def adopt_shards(self, weight: Tensor, leaves: list[Tensor]) -> None:
        """Go on with these DTensors in place of the weight and the leaves."""
        self.copies.leaves = leaves
        self.shards = WeightShards(weight, self.copies)
        self.mark_leaves()

    def mark_leaves(self) -> None:
        for leaf, region in zip(self.leaves, self.regions, strict=True):
            mark_leaf(leaf, self.name, region)

    def set_regions(self, regions: list[Region], values: list[Tensor]) -> None:
        """Have the same leaves hold other ``regions``, whose present ``values`` are given. This is safe to repeat."""
        for leaf, each in zip(self.leaves, values, strict=True):
            copy_into(leaf, each)
            leaf.grad = None
        self.copies.set_regions(regions, values)
        if self.shards is not None:
            self.adopt_shards(self.shards.weight, self.leaves)

    # Keeping the weight and the leaves equal. ``reconcile`` does the work, and the next three methods choose the weight
    # for it, or decide that it can be skipped.

    def reconcile(self, weight: Tensor) -> None:
        """Make ``weight`` and the leaves agree. The caller must hold no alias of it.

        Any alias is then the user's, who may edit the weight through it. Without one, later uses need not compare.
        """
        copies = self.copies
        with no_subclasses():
            has_aliases = copies.may_be_edited and has_views(weight)
        if copies.write(plain_alias(weight), read_back=True) and not has_aliases:
            copies.expect_no_edits()

    def reconcile_in_layer(self) -> None:
        """Reconcile with the layer's weight, if that is still there."""
        if (weight := self.weight()) is not None:
            self.reconcile(weight)

    def reconcile_on_all_ranks(self) -> None:
        """Do ``reconcile_in_layer``, or under FSDP2 its counterpart, which every rank must call."""
        if self.shards is None:
            self.reconcile_in_layer()
        else:
            reconcile_shards([self.shards])

    def reconcile_if_stale(self) -> None:
        """Prepare the weight for uses that will not reconcile it themselves. In ordinary training it does nothing."""
        weight = None if compiling_or_transformed() else self.weight()
        if weight is None or not self._are_own(self._leaves_in_layer()):
            return
        stop_watching(self.leaves)
        may_be_edited = self.copies.may_be_edited
        if may_be_edited or self.has_unseen_use or self.copies.leaves_have_changed():
            self.reconcile(weight)
        if may_be_edited:  # model.to() may have changed its dtype or device too
            self.attach(weight, self.leaves)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        stop_watching(self.leaves)
        if self.copies.may_be_edited:  # the step must start from the edited values
            self.reconcile_if_stale()

    def after_step(self) -> None:
        if self.shards is None and any(leaf.grad is not None for leaf in self.leaves):
            self.copies.note_leaf_change()
        self.reconcile_in_layer()  # for compiled code and for aliases, whose reads do not reconcile

    # Gradients.

    def attach(self, weight: Tensor, leaves: Sequence[Tensor] | None = None) -> bool:
        """Give ``weight`` itself a ``grad_fn`` that leads to ``leaves``. Return whether those are its own.

        They default to what the layer holds now, which in ``functional_call`` are other tensors.
        """
        stop_watching(self.leaves)
        may_skip = leaves is None  # as before each forward pass, when usually nothing has changed
        leaves = self._leaves_in_layer() if leaves is None else leaves
        are_own = self._are_own(leaves)
        attached = [leaf.requires_grad for leaf in leaves] if are_own else None
        # On a GPU it is done for every pass, because a leaf's accumulator node belongs to the stream that made it.
        if may_skip and are_own and attached == self._attached and leaves[0].is_cpu:
            return True
        with _attaching, no_subclasses(), torch.inference_mode(False), torch.enable_grad():
            if not (weight.is_inference() or weight.is_meta):
                weight.detach_()  # this drops the old grad_fn, and with it the leaves' old accumulator nodes
                holds_leaves = are_own and all(type(leaf) is nn.Parameter for leaf in leaves)
                _AttachInPlace.apply([weight], self, holds_leaves, *leaves)
                if are_own and weight.grad_fn is not None:
                    run_as_soon_as_ready(weight.grad_fn)  # FSDP2 collects a layer's gradients when its backward ends
        self._attached = attached
        return are_own

    def _leaves_in_layer(self) -> list[Tensor]:
        """A call may have put other tensors into the leaves' slots. If it has emptied them, the own leaves count."""
        layer = self.layer()
        slots = {} if layer is None else layer._parameters
        found = [slots.get(key) for key in self.leaf_keys]
        return [own if leaf is None else leaf for leaf, own in zip(found, self.leaves, strict=True)]

    def _are_own(self, leaves: Sequence[Tensor]) -> bool:
        return all(leaf is own for leaf, own in zip(leaves, self.leaves, strict=True))

    def _weight_can_hold(self, leaves: Sequence[Tensor]) -> bool:
        """Whether ``leaves`` may be copied into the weight: they are the split's own, and not traced or batched."""
        return not (compiling_or_transformed() or in_vmap_or_forward_mode()) and self._are_own(leaves)

    def can_write(self) -> bool:
        """Whether a use may write the leaves into the weight now."""
        if not self._weight_can_hold(self._leaves_in_layer()):
            return False
        # A compiled backward pass comes here too, and needs the weight as its forward pass saw it.
        return running_node_number() is None or torch.is_grad_enabled()

    def handler(self, weight: Tensor) -> SliceHandler | None:
        """Return the handler for one use of ``weight``, or None if no leaf needs a gradient and its values will do.

        If ``can_write``, the caller must have copied the leaves into the weight.
        """
        base = plain_alias(weight)
        regions = self.copies.regions_on(base.device)
        leaves = self._leaves_in_layer()
        if not self._weight_can_hold(leaves):
            # The weight and the leaves must stay as they are. So the handler gets, for each of the split's own leaves,
            # a new tensor with the values that reconciling would have given that leaf.
            needs_latest = is_dynamo_compiling() or self.copies.may_be_edited
            for index, own in enumerate(self.leaves):
                if needs_latest and leaves[index] is own:
                    leaves[index] = self.copies.latest(index, regions[index].read(base), own)
            return SliceHandler(base, regions, leaves, is_reconciled=False)
        training = [index for index, leaf in enumerate(leaves) if leaf.requires_grad and torch.is_grad_enabled()]
        if not training:
            return None
        return SliceHandler(base, [regions[i] for i in training], [leaves[i] for i in training], is_reconciled=True)

    def input_of_running_function(self) -> Tensor | None:
        """If the running ``backward`` is that of a Function which was given this weight, return what it must use.

        A hand-written checkpoint runs its block again there, and asks ``autograd.grad`` for its inputs' gradients.
        The block must use that very input, and not the weight, or its gradient would be None.
        """
        next_nodes = nodes_below_running_node()
        given = next((tensor for tensor in self.function_inputs if tensor.grad_fn in next_nodes), None)
        if given is None or not any(accumulated_tensor(node) is leaf for node in next_nodes for leaf in self.leaves):
            return given
        # The leaves are inputs too. Their entries then come from them, or they would get their gradient twice.
        return SliceHandler(given, self.copies.regions_on(given.device), self.leaves, is_reconciled=False).whole()


class _AttachInPlace(torch.autograd.Function):
    """Becomes the ``grad_fn`` of the weight itself. It saves no tensor, so any number of passes can go through it."""

    @staticmethod
    def forward(
        ctx: Context, weight: list[Tensor], sliced: SlicedWeight, holds_leaves: bool, *leaves: Tensor
    ) -> Tensor:
        """The weight is in a list, because torch would return a view of an input, and leave the input as it was."""
        ctx.sliced = weakref.ref(sliced)
        ctx.name = sliced.name
        ctx.holds_leaves = holds_leaves
        ctx.link = sliced.copies.link
        ctx.regions = sliced.copies.regions_on(weight[0].device)
        ctx.shapes = [leaf.shape for leaf in leaves]
        ctx.set_materialize_grads(False)
        return weight[0]

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return None, None, None, *[None] * len(ctx.shapes)
        use = f"{ctx.name!r} is split, and went into an extension, or into an apply that was bound before the split"
        if not ctx.holds_leaves:
            raise RuntimeError(
                f"{use} while other tensors took the place of its leaves, as in functional_call or a flat model. That "
                "use did not get their values. Pass weight.clone() there, or select the weight whole."
            )
        if (sliced := ctx.sliced()) is not None:
            sliced.has_unseen_use = True
            if ctx.link is not sliced.copies.link or sliced.copies.leaves_have_changed():
                raise RuntimeError(
                    f"{use}, but its leaves have been changed inplace, or reselected, since it last got their values. "
                    "Make such changes after the backward pass. If you update by hand, pass weight.clone() there."
                )
        return None, None, None, *gradients_of_places(grad, ctx.regions, ctx.shapes)


# To autograd, the weight is a function of its leaves. To Python, it is a frozen parameter.
_AS_IF_FROZEN = {
    "requires_grad": False,
    "is_leaf": True,
    "grad_fn": None,
    "grad": None,
    "_grad": None,
    "_has_grad_dtype_override": False,  # FSDP2 reads it from torch 2.16 on
}


_GRADIENT_HOOKS = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad


class SlicedParameter(nn.Parameter):
    """The class that a weight has while it is sliced. Its copies are plain Parameters until a split adopts them."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        # Some libraries make a parameter with type(p)(values). That one has no leaves.
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if is_multi_head_attention(func):  # its projections then come here one by one
            return attention_without_dispatch(*args, **kwargs)
        if func is torch.autograd.grad:
            _refuse_gradient(tensors_in((args, kwargs)))
        if is_dynamo_compiling():
            break_graph_in_custom_function()
        elif compiling() or is_metadata_access(func) or func is Tensor.requires_grad_ or func in _GRADIENT_HOOKS:
            return _run_on_parameter(func, args, kwargs)
        if func in LAYER_FUNCTIONS and has_rules((*args, *kwargs.values())):
            return run_with_rules(func, args, kwargs)
        layer_call = PARSERS[func](*args, **kwargs) if func in PARSERS else None
        if layer_call is None or type(layer_call.weight) is not SlicedParameter:
            return _run_on_whole_weights(func, args, kwargs)
        weight = layer_call.weight
        given = _input_of_running_function(weight)
        handler = _reconciled_handler(weight) if given is None else None
        if handler is None:
            plain = plain_alias(weight) if given is None else given
            args = tuple(plain if value is weight else value for value in args)
            return func(*args, **{key: plain if value is weight else value for key, value in kwargs.items()})
        # The input and the bias may be sliced too.
        input = replaced(layer_call.input, SlicedParameter, as_function_of_leaves)
        bias = replaced(layer_call.bias, SlicedParameter, as_function_of_leaves)
        return run_handler(handler.apply, layer_call._replace(input=input, bias=bias))

    def _as_parameter(self) -> nn.Parameter:
        sliced_weight_of(self).reconcile(self)
        parameter = nn.Parameter(plain_alias(self), requires_grad=False)
        vars(parameter).update(
            {key: value for key, value in vars(self).items() if key not in (_STATE_ATTRIBUTE, RULES_ATTRIBUTE)}
        )
        return parameter

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self._as_parameter().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Parameter:
        return copy.deepcopy(self._as_parameter())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_parameter())


def patch_custom_functions() -> None:
    """Have custom Functions, ``vmap`` and TorchScript take a ``SlicedParameter`` with its leaves' present values."""
    patches.substitute_function_inputs(SlicedParameter, _as_function_input)
    patches.substitute_unseen_inputs(SlicedParameter, as_function_of_leaves)


def sliced_weight_of(weight: Tensor) -> SlicedWeight:
    return getattr(weight, _STATE_ATTRIBUTE)


def to_sliced_parameter(weight: Tensor, sliced: SlicedWeight) -> None:
    """Turn a Parameter, in place, into the ``SlicedParameter`` of ``sliced``."""
    patch_custom_functions()
    weight.requires_grad_(False)
    vars(weight)[_STATE_ATTRIBUTE] = sliced
    weight.__class__ = SlicedParameter


def to_ordinary_parameter(weight: Tensor) -> None:
    """Turn a ``SlicedParameter``, in place, into a frozen Parameter again."""
    with no_subclasses():
        if weight.grad_fn is not None:
            weight.detach_()
    reset_class(weight)
    vars(weight).pop(_STATE_ATTRIBUTE, None)


def leaf_keys_of(layer: nn.Module, key: str) -> list[str]:
    """Return the keys of the leaves that ``layer`` holds for its weight ``key``, if it is sliced."""
    slots = layer._parameters
    weight = slots.get(key)
    keys = sliced_weight_of(weight).leaf_keys if type(weight) is SlicedParameter else []
    return [key for key in keys if key in slots]  # those of a tied weight are on just one of its layers


def _refuse_gradient(arguments: list[Tensor]) -> NoReturn:
    name = next(sliced_weight_of(tensor).name for tensor in arguments if type(tensor) is SlicedParameter)
    raise RuntimeError(
        f"{name!r} is split, and only a slice of it has a gradient, so autograd.grad cannot take it. Pass its leaf, "
        "select the weight whole, or use a flat model's mask_grad in place of split."
    )


def _input_of_running_function(weight: Tensor) -> Tensor | None:
    if is_dynamo_compiling() or running_node_number() is None or not torch.is_grad_enabled():
        return None
    # torch's own checkpoint recomputes under saved-tensor hooks, and must repeat the first run's operations.
    return None if has_saved_tensor_hooks() else sliced_weight_of(weight).input_of_running_function()


def _reconciled_handler(weight: Tensor) -> SliceHandler | None:
    sliced = sliced_weight_of(weight)
    if sliced.can_write():
        sliced.reconcile(weight)
    return sliced.handler(weight)


def as_function_of_leaves(weight: Tensor, *, is_function_input: bool = False) -> Tensor:
    """Return a plain tensor with the values of a sliced ``weight``, whose gradient goes to the leaves."""
    if (given := _input_of_running_function(weight)) is not None:
        return given
    handler = _reconciled_handler(weight)
    return plain_alias(weight) if handler is None else handler.whole(is_function_input=is_function_input)


def _as_function_input(weight: Tensor) -> Tensor:
    plain = as_function_of_leaves(weight, is_function_input=True)
    sliced = sliced_weight_of(weight)
    sliced.function_inputs[plain] = None
    if sliced.can_write():  # the Function may edit it, or keep it
        sliced.copies.expect_edits(plain.dtype)
    return plain


class _Use(NamedTuple):
    """A ``SlicedParameter`` that has gone into an operation, as it was before."""

    weight: Tensor
    plain: Tensor  # what the operation got in its place
    leaf_values: list[Tensor] | None  # None if the leaves could not be written into the weight
    version: int


def _run_on_whole_weights(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run any operation, with a plain tensor in place of each ``SlicedParameter``. Note if it may lead to edits."""
    uses: list[_Use] = []
    target = None if is_dynamo_compiling() or not _is_inplace(func) else next(iter((*args, *kwargs.values())))

    def substitute(weight: Tensor) -> Tensor:
        sliced = sliced_weight_of(weight)
        if (given := _input_of_running_function(weight)) is not None:
            uses.append(_Use(weight, given, None, version(given)))
            return given
        # An edit must reach the weight itself, even while other tensors have taken the place of the leaves.
        may_write = weight is target or sliced.can_write()
        holds_leaves = may_write and sliced.copies.write(plain_alias(weight), read_back=False)
        handler = None if weight is target else sliced.handler(weight)
        plain = plain_alias(weight) if handler is None else handler.whole()
        uses.append(_Use(weight, plain, sliced.copies.copy_leaves() if holds_leaves else None, version(plain)))
        return plain

    plain_args, plain_kwargs = replaced((args, kwargs), SlicedParameter, substitute)
    # A weight in any other kind of container was not replaced, and would bring the call back here.
    with nullcontext() if uses else no_subclasses():
        result = func(*plain_args, **plain_kwargs)
    for use in uses:
        if use.leaf_values is not None and _may_have_exposed(use, result):
            sliced_weight_of(use.weight).copies.expect_edits(use.plain.dtype, use.leaf_values)
        if use.leaf_values is not None and use.plain.requires_grad:
            sliced = sliced_weight_of(use.weight)
            watch_leaves(sliced.name, sliced.layer(), sliced.leaves, func, (args, kwargs), use.plain)
    # An operation that returns its argument, as the in-place ones do, must return the parameter itself.
    return next((use.weight for use in uses if result is use.plain), result)


def _is_inplace(func: TorchFunction) -> bool:
    name = operation_name(func)
    if not name.endswith("__"):
        return name.endswith("_")
    is_augmented_assignment = name.startswith("__i") and hasattr(Tensor, name.replace("__i", "__", 1))  # as __iadd__
    return is_augmented_assignment or name == "__setitem__"


def _may_have_exposed(use: _Use, result: object) -> bool:
    """Whether the operation that gave ``result`` has edited the weight, or may have handed out its memory."""
    if not isinstance(result, Tensor) or version(use.plain) != use.version:
        return True
    return is_alias_of(result, use.plain)


def _run_on_parameter(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run an operation that concerns the Parameter object and not its values, such as setting an attribute."""
    name = operation_name(func)
    kind = getattr(func, "__name__", "")
    # The compiler must know that the weight needs a gradient, or it would drop that of a use which it hides from us.
    if kind == "__get__" and name in _AS_IF_FROZEN and not (name == "requires_grad" and compiling()):
        return _AS_IF_FROZEN[name]
    if name == "grad_dtype":  # torch allows it only on a leaf
        return args[0].dtype if kind == "__get__" else None
    if kind == "__set__" or func is Tensor.requires_grad_ or func in _GRADIENT_HOOKS:
        weight, *values = (*args, *kwargs.values())
        sliced = sliced_weight_of(weight)
        _check_change(sliced, func, values[0] if values else True)  # the default of requires_grad_()
        if name in ("requires_grad", "requires_grad_"):
            return None if kind == "__set__" else weight
        if name == "data" and sliced.copies.write(plain_alias(weight), read_back=False):
            sliced.copies.expect_edits(weight.dtype)
    with no_subclasses():
        return func(*args, **kwargs)


def _check_change(sliced: SlicedWeight, func: TorchFunction, value: object) -> None:
    name = operation_name(func)
    if func in _GRADIENT_HOOKS:
        raise RuntimeError(
            f"{sliced.name!r} is split, so its whole gradient is not computed, and {name} would do nothing. Use it on "
            "the leaf. To score the other entries, hook the layer's output."
        )
    if name in ("requires_grad", "requires_grad_") and value:
        raise RuntimeError(
            f"{sliced.name!r} is split, so only its leaves can train. To train all of it, select it whole in "
            "fp.split(...) or net.split(...), or merge the model."
        )
    if name == "data" and isinstance(value, Tensor) and value.shape != sliced.shape:
        raise ValueError(
            f"{sliced.name!r} is split, so its data must keep the shape {tuple(sliced.shape)}, got "
            f"{describe(value)}. Resize layers before fp.split, or after fp.merge(model)."
        )
