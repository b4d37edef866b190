"""The result of one ``fp.split``, which is kept on the model that it was made on."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from .._call.ddp import check_known_to_ddp, check_same_selection_in_ddp, watch_ddp
from .._selection.regions import Region, selection_checksum, whole_region
from .._stored.names import stored
from .._torch.distributed import is_dtensor
from .._torch.modules import ParameterSlots, drop_hooks, place_of
from .._torch.optimizers import SharedGradOptimizer
from .._torch.overrides import is_hiding
from .._torch.transforms import compiling_or_transformed, in_forward_mode
from .._torch.types import Args
from . import history
from .fsdp import ShardingObserver
from .layer_hooks import check_not_replaced, install_slices, remove_slices
from .optimizer_hooks import ids_in, listen_to_steps, mark_leaf_of_peft_model
from .sliced_weight import SlicedWeight

# The attribute in which a module keeps its ModuleSplit. Pickles hold this name.
_SPLIT_ATTRIBUTE = "_flatparam_split"

_all_splits: weakref.WeakSet["ModuleSplit"] = weakref.WeakSet()


class RegionChange(NamedTuple):
    """Other entries of the same weight for the leaves of ``split``."""

    split: SlicedWeight
    regions: list[Region]
    values: list[Tensor]


class _PickledState(TypedDict):
    """Users' pickles have these keys, so they must not change. Release 0.2.0 wrote only the first four."""

    model: nn.Module
    whole: list[str]
    slices: list[SlicedWeight]
    was_trainable: dict[str, bool]
    dtype: NotRequired[torch.dtype | None]
    slots: NotRequired[list[tuple[ParameterSlots, list[str]]]]  # in a cycle, the slices may still be empty objects
    history: NotRequired[list[tuple[nn.Module, history.LayerHistory]]]


@stored("split")
class ModuleSplit:
    """What trains in ``model``. It is also the model's forward pre-hook, and listens to its optimizers.

    Args:
        model: The module that is split.
        was_trainable: Each weight's ``requires_grad`` before the split, by name.
        dtype: That of the leaves, if it is not their weights'.
    """

    def __init__(self, model: nn.Module, was_trainable: dict[str, bool], dtype: torch.dtype | None) -> None:
        self._model = weakref.ref(model)  # the model holds this object, and a cycle would delay freeing it
        self.was_trainable = was_trainable
        self.dtype = dtype
        self.whole: list[str] = []  # the names of the weights that are selected whole, and so are their own leaves
        self.sliced_weights: list[SlicedWeight] = []  # one for each of the other selected weights
        self.selection_version = 0  # it rises with each call of ``select``
        self._has_changed_regions = False
        self.sharding = ShardingObserver(weakref.WeakMethod(self.selection_checksum))
        self._has_run = False
        self._checked_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        _all_splits.add(self)
        watch_ddp(self)

    @property
    def module(self) -> nn.Module:
        return self._model()  # type: ignore[return-value]  # the model outlives its split

    def select(
        self,
        weights: Mapping[str, Tensor],
        whole: list[str],
        splits: list[SlicedWeight],
        changes: Sequence[RegionChange],
    ) -> None:
        """Train the ``whole`` ones among ``weights``, and the ``splits``, from now on. This is safe to repeat."""
        model = self.module
        for split in set(self.sliced_weights) - set(splits):
            remove_slices(split)
        self._has_changed_regions |= bool(changes)
        for change in changes:
            change.split.set_regions(change.regions, change.values)
        trainable = set(whole)
        for name, weight in weights.items():
            weight.requires_grad_(name in trainable)
            if name not in trainable:
                weight.grad = None
        is_peft_model = any(hasattr(module, "peft_config") for module in model.modules())
        for split in splits:
            if split.shards is None:
                install_slices(split)
                self.sharding.watch(split, *_place_of_split(split))
            for leaf in split.leaves if is_peft_model else ():
                mark_leaf_of_peft_model(leaf)
        self.whole = whole
        self.sliced_weights = splits
        self.selection_version += 1
        self._checked_optimizers.clear()
        listen_to_steps(self, [*weights.values(), *(leaf for split in splits for leaf in split.leaves)])
        vars(model)[_SPLIT_ATTRIBUTE] = self
        drop_hooks(model, self)
        model.register_forward_pre_hook(self, prepend=True)

    def remember_selection(self) -> None:
        """Add what trains now to the history, from which later deltas take it."""
        leaf_ids = {id(leaf) for split in self.sliced_weights for leaf in split.leaves}
        whole = set(self.whole)
        for name, weight in self.module.named_parameters():
            if (name in whole or weight.requires_grad) and id(weight) not in leaf_ids:
                history.remember(*place_of(self.module, name), weight.shape, [whole_region(weight.shape)])
        for split in self.sliced_weights:
            if (layer := split.layer()) is not None:
                history.remember(layer, split.key, split.shape, split.regions)

    def remove(self) -> None:
        """Write the leaves back, and undo ``select``. This is safe to repeat."""
        for split in self.sliced_weights:
            remove_slices(split)
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(self.was_trainable.get(name, parameter.requires_grad))
        drop_hooks(self.module, self)
        vars(self.module).pop(_SPLIT_ATTRIBUTE, None)
        listen_to_steps(self, [])
        self.whole, self.sliced_weights = [], []
        _all_splits.discard(self)

    # The forward pre-hook.

    def __call__(self, model: nn.Module, args: Args) -> None:
        # A layer's own hook is not enough: it does not run if the layer has been replaced or is never called.
        for split in self.sliced_weights:
            check_not_replaced(split, split.layer())
        check_known_to_ddp(self)
        if compiling_or_transformed() or model is not self.module:  # the second is a DataParallel replica
            return
        if not self._has_run and not self.sharding.has_compared_ranks:
            self._compare_sharded_ranks(self.selection_checksum())
        self._has_run = True
        for split in self.sliced_weights:
            split.reconcile_if_stale()
        if torch.is_grad_enabled() and not in_forward_mode():
            self._attach_weights(model)

    def _attach_weights(self, model: nn.Module) -> None:
        """Make each sliced weight a function of the leaves as they are now, which may have been frozen or replaced."""
        weights = [(split, weight) for split in self.sliced_weights if (weight := split.weight()) is not None]
        substituted = [(split, weight) for split, weight in weights if not split.attach(weight)]
        if not substituted:
            return

        def attach_own_leaves(*_: object) -> None:  # or the weights would keep this pass's graph alive
            handle.remove()
            for split, weight in substituted:
                split.attach(weight, split.leaves)

        handle = model.register_forward_hook(attach_own_leaves, always_call=True)

    # Ranks.

    def selection_checksum(self) -> int:
        if not (self.whole or self.sliced_weights):  # it has ended
            return 0
        return selection_checksum(self.whole, {split.name: split.regions for split in self.sliced_weights})

    def check_ranks_agree(self, checksum: int) -> None:
        """Raise unless every rank that shares the model under DDP or FSDP2 calls this with the same ``checksum``."""
        check_same_selection_in_ddp(self, checksum)
        self._compare_sharded_ranks(checksum)

    def _compare_sharded_ranks(self, checksum: int) -> None:
        sharded = next(filter(is_dtensor, self.module.parameters()), None)
        if sharded is not None:
            self.sharding.compare_ranks(sharded, checksum)

    @property
    def registry(self) -> dict[str, nn.Parameter]:
        """The parameters that DDP must know of. If the model has been flattened since, the FlatModule checks them."""
        if any(map(is_hiding, self.module.modules())):
            return {}
        return dict(self.module.named_parameters())

    # Optimizers.

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Warn, once, if ``optimizer`` does not follow the selection."""
        if optimizer in self._checked_optimizers or self._model() is None:
            return
        self._checked_optimizers.add(optimizer)
        stepped = ids_in(optimizer)
        held = [parameter for parameter in self.registry.values() if id(parameter) in stepped]
        holds_sliced_weight = any(id(split.weight()) in stepped for split in self.sliced_weights)
        holds_leaf = any(id(leaf) in stepped for split in self.sliced_weights for leaf in split.leaves)
        if holds_leaf and self._has_changed_regions and not isinstance(optimizer, SharedGradOptimizer):
            warnings.warn(
                "a MaskedOptimizer has changed the selection, but another optimizer steps on it, and would use the old "
                "entries' state. Step the MaskedOptimizer. In Trainer, pass optimizers=(optimizer, None).",
                stacklevel=4,
            )
        elif held and ((holds_sliced_weight and not holds_leaf) or not any(p.requires_grad for p in held)):
            warnings.warn(
                "the optimizer lacks parameters that fp.split has selected, so they do not train. Make it after the "
                "split. To change the selection during training, use fp.MaskedOptimizer and its reselect.",
                stacklevel=4,
            )

    def after_step(self) -> None:
        pass

    def __getstate__(self) -> _PickledState:
        return {
            "model": self.module,
            "whole": self.whole,
            "slices": self.sliced_weights,
            "was_trainable": self.was_trainable,
            "dtype": self.dtype,
            "slots": [_place_of_split(split) for split in self.sliced_weights],
            "history": history.by_layer(self.module),
        }

    def __setstate__(self, state: _PickledState) -> None:
        ModuleSplit.__init__(self, state["model"], state["was_trainable"], state.get("dtype"))
        self.whole = state["whole"]
        self.sliced_weights = state["slices"]
        for split, place in zip(self.sliced_weights, state.get("slots", ()), strict=False):
            self.sharding.watch(split, *place)
        history.restore(state.get("history", ()))


def _place_of_split(split: SlicedWeight) -> tuple[ParameterSlots, list[str]]:
    """Return the dict that holds the weight and its leaves, and their keys."""
    return split.layer()._parameters, [split.key, *split.keys]


def module_split_on(module: nn.Module) -> ModuleSplit | None:
    """Return the split that was made on ``module`` itself."""
    return vars(module).get(_SPLIT_ATTRIBUTE)


def module_splits_in(model: nn.Module) -> list[ModuleSplit]:
    """Return the splits that were made on ``model`` or on its submodules."""
    return [split for module in model.modules() if (split := module_split_on(module)) is not None]


def owner_of(split: SlicedWeight) -> ModuleSplit | None:
    """Return the ``ModuleSplit`` that has ``split``, or None if the module that it was made on has been dropped."""
    return next(
        (owner for owner in list(_all_splits) if split in owner.sliced_weights and owner.module is not None), None
    )
