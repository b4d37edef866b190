"""The state of one weight that ``fp.split`` has sliced: its place in the model, and its leaves.

The weight reports ``requires_grad=False``, but has a ``grad_fn`` that leads to the leaves (see ``attach``). So
any use of it gives them their gradient, also one that ``__torch_function__`` does not see, such as ``vmap`` or
TorchScript. The uses that it does see go through ``handler``, which can skip the gradient of the other entries.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._layers.regions import Region, region_of
from .._stored.names import stored
from .._torch import dtensors
from .._torch.engine import running_node_number
from .._torch.graph import run_as_soon_as_ready
from .._torch.memory import has_views
from .._torch.modes import no_subclasses, plain_alias
from .._torch.modules import parameter_slots
from .._torch.transforms import compiling_or_transformed, in_vmap_or_forward_mode
from .._torch.types import Context, Gradients
from . import optimizer_hooks
from .copies import LeafCopies, SharedSelection
from .gradients import SliceHandler, gradients_of_places
from .resume_check import mark_leaf
from .shards import WeightShards, reconcile_shards
from .split_parameter import SplitParameter, to_split_parameter

# By the key that a leaf has in its layer: the row-major positions of its entries in the weight.
_Positions = Mapping[str, slice | Tensor]

_attaching = threading.Lock()  # torch does not guard a tensor's history against two threads


class _PickledSplit(TypedDict):
    """The state of a ``ParameterSplit``. Users' pickles have these keys, so they must not change."""

    place: tuple[nn.Module, str, str, torch.Size, _Positions]  # the layer, key, name and shape, and the positions
    weight: Tensor
    leaves: list[Tensor]
    selection: NotRequired[object]  # a SharedSelection in a deep copy, and nothing of use in a pickle


@stored("Slices")  # the name that pickles know this class by
class ParameterSplit:
    """The leaves of the parameter ``key`` of ``layer``, which is called ``name`` in the model.

    ``leaves`` has them by their keys in the layer, in the order of their ``regions`` of the ``weight``.
    """

    # While ``load_state_dict`` runs: the weight, which it may replace, and the values that it has for leaves, by key.
    before_loading: Tensor | None = None
    loaded_leaves: dict[str, Tensor]
    # Whether a gradient has come from a use that ``__torch_function__`` did not see.
    has_unseen_use = False
    # Whether each leaf required grad when the weight was last attached, or None if that was to other tensors.
    _attached: list[bool] | None = None
    # Set under FSDP2, where the leaves are DTensors. A gathered weight has another split, of the gathered leaves.
    shards: WeightShards | None = None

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
        self.keys = list(leaves)
        self.copies = LeafCopies(regions, list(leaves.values()), weight.dtype)

    @property
    def leaves(self) -> list[Tensor]:
        return self.copies.leaves

    @property
    def regions(self) -> list[Region]:
        return self.copies.regions

    def weight(self) -> Tensor | None:
        """Return the weight, unless it is sharded, or it or its layer has been replaced."""
        layer = self.layer()
        weight = None if layer is None else parameter_slots(layer).get(self.key)
        return weight if type(weight) is SplitParameter and self.shards is None else None

    def adopt(self, weight: Tensor) -> None:
        """Freeze ``weight`` and turn it, in place, into the ``SplitParameter`` of these leaves."""
        to_split_parameter(weight, self)
        self._mark_leaves()
        optimizer_hooks.listen_to_steps(self, self.leaves)
        self.attach(weight, self.leaves)

    def adopt_shards(self, weight: Tensor, leaves: list[Tensor]) -> None:
        """Go on with these DTensors in place of the weight and the leaves."""
        self.copies.leaves = leaves
        self.shards = WeightShards(weight, self.copies)
        self._mark_leaves()

    def _mark_leaves(self) -> None:
        for leaf, region in zip(self.leaves, self.regions, strict=True):
            mark_leaf(leaf, self.name, region)

    def set_regions(self, regions: list[Region], values: list[Tensor]) -> None:
        """Have the same leaves hold other ``regions``, whose present ``values`` are given. This is safe to repeat."""
        for leaf, each in zip(self.leaves, values, strict=True):
            dtensors.assign(leaf, each)
            leaf.grad = None
        self.copies.set_regions(regions, values)
        if self.shards is not None:
            self.adopt_shards(self.shards.weight, self.leaves)

    # Keeping the weight and the leaves equal.

    def reconcile(self, weight: Tensor) -> None:
        """Make ``weight`` and the leaves agree. The caller must hold no alias of it."""
        copies = self.copies
        with no_subclasses():
            has_aliases = copies.may_be_edited and has_views(weight)
        if copies.write(plain_alias(weight), read_back=True) and not has_aliases:
            copies.expect_no_edits()

    def reconcile_in_layer(self) -> None:
        """Reconcile with the layer's weight. Its uses in compiled code and in a flat model's calls do not do that."""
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
        may_be_edited = self.copies.may_be_edited
        if may_be_edited or self.has_unseen_use or self.copies.leaves_were_written():
            self.reconcile(weight)
        if may_be_edited:  # model.to() may have changed its dtype or device too
            self.attach(weight, self.leaves)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.copies.may_be_edited:
            self.reconcile_if_stale()

    def after_step(self) -> None:
        if self.shards is None and any(leaf.grad is not None for leaf in self.leaves):
            self.copies.mark_written()
        self.reconcile_in_layer()

    # Gradients.

    def attach(self, weight: Tensor, leaves: Sequence[Tensor] | None = None) -> bool:
        """Make ``weight``, in place, a function of ``leaves``. Return whether those are the split's own.

        They default to what the layer holds now, which in ``functional_call`` are other tensors.
        """
        is_routine = leaves is None
        leaves = self._leaves_in_layer() if leaves is None else leaves
        are_own = self._are_own(leaves)
        attached = [leaf.requires_grad for leaf in leaves] if are_own else None
        if is_routine and are_own and attached == self._attached and leaves[0].is_cpu:  # which has no streams
            return True
        with _attaching, no_subclasses(), torch.inference_mode(False), torch.enable_grad():
            if not (weight.is_inference() or weight.is_meta):
                weight.detach_()  # frees the leaves' old accumulators, which belong to the stream that made them
                matches_leaves = are_own and all(type(leaf) is nn.Parameter for leaf in leaves)
                _AttachInPlace.apply([weight], self, matches_leaves, *leaves)
                if are_own and weight.grad_fn is not None:
                    run_as_soon_as_ready(weight.grad_fn)  # FSDP2 collects a layer's gradients when its backward ends
        self._attached = attached
        return are_own

    def _leaves_in_layer(self) -> list[Tensor]:
        layer = self.layer()
        slots = {} if layer is None else parameter_slots(layer)
        return [slots.get(key, own) for key, own in zip(self.keys, self.leaves, strict=True)]

    def _are_own(self, leaves: Sequence[Tensor]) -> bool:
        return all(leaf is own for leaf, own in zip(leaves, self.leaves, strict=True))

    def _weight_can_hold(self, leaves: Sequence[Tensor]) -> bool:
        return not (compiling_or_transformed() or in_vmap_or_forward_mode()) and self._are_own(leaves)

    def can_write(self) -> bool:
        """Whether a use may write the leaves into the weight now."""
        if not self._weight_can_hold(self._leaves_in_layer()):
            return False
        # A compiled backward pass comes here too, and needs the weight as its forward pass saw it.
        return running_node_number() is None or torch.is_grad_enabled()

    def handler(self, weight: Tensor) -> SliceHandler | None:
        """Return the handler for one use of ``weight``, or None if no leaf needs a gradient and its values will do.

        If ``can_write``, the caller must have written the leaves.
        """
        base = plain_alias(weight)
        regions = self.copies.regions_on(base.device)
        leaves = self._leaves_in_layer()
        if not self._weight_can_hold(leaves):
            # Nothing is written, and each of the split's own leaves has the values that reconciling would give it.
            needs_latest = is_dynamo_compiling() or self.copies.may_be_edited
            for index, own in enumerate(self.leaves):
                if needs_latest and leaves[index] is own:
                    leaves[index] = self.copies.latest(index, regions[index].read(base), own)
            return SliceHandler(base, regions, leaves, is_reconciled=False)
        training = [index for index, leaf in enumerate(leaves) if leaf.requires_grad and torch.is_grad_enabled()]
        if not training:
            return None
        return SliceHandler(base, [regions[i] for i in training], [leaves[i] for i in training], is_reconciled=True)

    def __getstate__(self) -> _PickledSplit:
        layer = self.layer()
        self.reconcile_in_layer()
        positions = {key: region.positions(self.shape) for key, region in zip(self.keys, self.regions, strict=True)}
        place = layer, self.key, self.name, self.shape, positions
        weight = parameter_slots(layer)[self.key]
        return {"place": place, "weight": weight, "leaves": self.leaves, "selection": self.copies.selection}

    def __setstate__(self, state: _PickledSplit) -> None:
        layer, key, name, shape, positions = state["place"]
        regions = [region_of(where, shape) for where in positions.values()]
        leaves = dict(zip(positions, state["leaves"], strict=True))
        ParameterSplit.__init__(self, layer, key, name, state["weight"], regions, leaves)
        if isinstance(selection := state.get("selection"), SharedSelection):
            self.copies.selection = selection
        self.adopt(state["weight"])


class _AttachInPlace(torch.autograd.Function):
    """Becomes the ``grad_fn`` of the weight itself. It saves no tensor, so any number of passes can go through it."""

    @staticmethod
    def forward(
        ctx: Context, weight: list[Tensor], split: ParameterSplit, matches_leaves: bool, *leaves: Tensor
    ) -> Tensor:
        """The weight is in a list, because torch would return a view of an input, and leave the input as it was."""
        ctx.split = weakref.ref(split)
        ctx.name = split.name
        ctx.matches_leaves = matches_leaves
        ctx.selection = split.copies.selection
        ctx.regions = split.copies.regions_on(weight[0].device)
        ctx.shapes = [leaf.shape for leaf in leaves]
        ctx.set_materialize_grads(False)
        return weight[0]

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
        if grad is None:
            return None, None, None, *[None] * len(ctx.shapes)
        use = f"{ctx.name!r} is split, and went into vmap, TorchScript or an alias of a Function's apply"
        if not ctx.matches_leaves:
            raise RuntimeError(
                f"{use} while other tensors took the place of its leaves, as in functional_call or a flat model. That "
                "use did not get their values. Pass weight.clone() there, or select the weight whole."
            )
        if (split := ctx.split()) is not None:
            split.has_unseen_use = True
            if ctx.selection is not split.copies.selection or split.copies.leaves_were_written():
                raise RuntimeError(
                    f"{use}, but its leaves have been changed inplace, or reselected, since it last got their values. "
                    "Make such changes after the backward pass. If you update by hand, pass weight.clone() there."
                )
        return None, None, None, *gradients_of_places(grad, ctx.regions, ctx.shapes)
