"""What one ``split`` has selected in a model, and the checks that need the whole model and not one weight."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from .._call.call import running_calls
from .._call.ddp import check_known_to_ddp, check_same_selection, check_same_selection_in_ddp, watch_ddp
from .._selection.regions import Region, selection_checksum
from .._torch import patches
from .._torch.copying import LayerHook, drop_layer_hooks, watch_custom_copies
from .._torch.distributed import is_dtensor
from .._torch.memory import address_of
from .._torch.modes import no_subclasses
from .._torch.modules import is_hiding, prepend_forward_pre_hook, unwrapped_path, unwrapped_place
from .._torch.optimizers import SharedGradOptimizer
from .._torch.transforms import compiling_or_transformed, in_forward_mode
from .._torch.types import PyTree, TorchFunction
from .base import check_outside_base_weights, note_what_trains, share_base
from .fsdp import ShardingObserver
from .layer_hooks import check_not_replaced, install_slices, remove_slices
from .model_tensors import ModelTensor, tensors_of
from .optimizer_hooks import ids_in, listen_to_steps, mark_leaf_of_peft_model
from .quantised_layer import refuse_save_pretrained
from .sliced_weight import SlicedParameter, SlicedWeight, sliced_weight_of

# The attribute in which a module keeps its Split.
_SPLIT_ATTRIBUTE = "_flatparam_split"
_all_splits: weakref.WeakSet["Split"] = weakref.WeakSet()
# By model: the optimizers that have stepped it, under this split or an earlier one.
_optimizers: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[torch.optim.Optimizer]] = weakref.WeakKeyDictionary()


class RegionChange(NamedTuple):
    """Other entries of the same weight for the leaves of ``sliced``."""

    sliced: SlicedWeight
    regions: list[Region]
    values: list[Tensor]


class Split:
    """What trains in ``model``. It hooks the model's forward pass, and listens to its optimizers.

    Args:
        model: The module that is split.
        was_trainable: Each weight's ``requires_grad`` before the split, by name.
        dtype: That of the leaves, if the user has chosen one.
    """

    def __init__(self, model: nn.Module, was_trainable: dict[str, bool], dtype: torch.dtype | None) -> None:
        self._model = weakref.ref(model)  # the model holds this object, and a cycle would delay freeing it
        self.was_trainable = was_trainable
        self.dtype = dtype
        self.whole: list[str] = []  # the names of the weights that are selected whole, and so are their own leaves
        self.sliced_weights: list[SlicedWeight] = []  # the other selected weights
        self.selection_version = 0  # it rises with each new selection, so that a MaskedOptimizer notices another's
        self.sharding = ShardingObserver(weakref.WeakMethod(self._meet_sharded_ranks))
        self._is_sharded = False
        self._has_changed_regions = False  # whether a leaf has come to hold other entries than at first
        self._has_run = False
        # Under ``net.split``: copies the user's writes to ``flat_param`` into the weights.
        self.sync_vector: weakref.WeakMethod[Callable[[], None]] | None = None
        self._checked_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # The slot of each selected weight; and by the weight's id, where its memory was after the last forward pass.
        self._selected: list[tuple[weakref.ref[nn.Module], str]] = []
        self._addresses: dict[int, int] = {}
        # During a forward pass: the weights whose leaves ``functional_call`` has replaced.
        self._substituted: list[tuple[SlicedWeight, Tensor]] = []
        _all_splits.add(self)
        watch_ddp(self)
        patches.hook_ddp_construction(_share_base_in_ddp)

    @property
    def module(self) -> nn.Module:
        return self._model()  # type: ignore[return-value]  # the model outlives its split

    def select(
        self,
        weights: Mapping[str, Tensor],
        whole: list[str],
        sliced_weights: list[SlicedWeight],
        changes: Sequence[RegionChange],
    ) -> None:
        """From now on, train the ``whole`` ones among ``weights``, and the ``sliced_weights``. It is safe to repeat."""
        for sliced in set(self.sliced_weights) - set(sliced_weights):
            remove_slices(sliced)
        self._has_changed_regions |= bool(changes)
        for change in changes:
            change.sliced.set_regions(change.regions, change.values)
        trainable = set(whole)
        for name, weight in weights.items():
            weight.requires_grad_(name in trainable)
            if name not in trainable:
                weight.grad = None
        is_peft_model = any(hasattr(module, "peft_config") for module in self.module.modules())
        for sliced in sliced_weights:
            if sliced.shards is None:
                install_slices(sliced)
            for leaf in sliced.leaves if is_peft_model else ():
                mark_leaf_of_peft_model(leaf)
        self.take_effect(whole, sliced_weights)
        note_what_trains(tensors_of(self.module))

    def take_effect(self, whole: list[str], sliced_weights: list[SlicedWeight]) -> None:
        """Put this split on the model, whose parameters are set up for this selection already."""
        model = self.module
        self.whole = whole
        self.sliced_weights = sliced_weights
        self.selection_version += 1
        for sliced in sliced_weights:
            self.sharding.watch(sliced)
        parameters = dict(model.named_parameters())
        present = set(map(unwrapped_path, parameters))
        places = [unwrapped_place(model, name) for name in whole if unwrapped_path(name) in present]
        places += [(sliced.layer(), sliced.key) for sliced in sliced_weights]
        self._selected = [(weakref.ref(layer), key) for layer, key in places]
        self._addresses = {}
        self._checked_optimizers.clear()
        listen_to_steps(self, parameters.values())
        vars(model)[_SPLIT_ATTRIBUTE] = self
        watch_custom_copies(model)
        refuse_save_pretrained(model)
        drop_layer_hooks(model, self.before_forward, self.after_forward)
        prepend_forward_pre_hook(model, LayerHook(model, self.before_forward))
        model.register_forward_hook(LayerHook(model, self.after_forward), always_call=True)

    def before_change(self) -> None:
        """Keep what the present selection has trained, and note what the user has unfrozen beside it."""
        note_what_trains(tensors_of(self.module))
        for sliced in self.sliced_weights:
            if sliced.layer() is not None:
                sliced.keep_values()

    def remove(self) -> None:
        """Write the leaves back, and undo ``select``. This is safe to repeat."""
        model = self.module
        for sliced in self.sliced_weights:
            remove_slices(sliced)
        was_trainable = {unwrapped_path(name): flag for name, flag in self.was_trainable.items()}
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(was_trainable.get(unwrapped_path(name), parameter.requires_grad))
        drop_layer_hooks(model, self.before_forward, self.after_forward)
        vars(model).pop(_SPLIT_ATTRIBUTE, None)
        watch_custom_copies(model)
        listen_to_steps(self, [])
        self.whole, self.sliced_weights = [], []
        _all_splits.discard(self)

    # Around each forward pass.

    def before_forward(self, model: nn.Module, *_: object) -> None:
        # A layer's own hook is not enough: it does not run if the layer has been replaced or is never called.
        for sliced in self.sliced_weights:
            check_not_replaced(sliced, sliced.layer())
        check_known_to_ddp(self)
        if compiling_or_transformed() or model is not self.module:  # the second is a DataParallel replica
            return
        if not self._has_run and (sharded := next(filter(is_dtensor, model.parameters()), None)) is not None:
            self._meet_sharded_ranks(sharded)
        self._has_run = True
        if self.sync_vector is not None and not running_calls() and (sync := self.sync_vector()) is not None:
            sync()
        self._invalidate_assigned()
        for sliced in self.sliced_weights:
            sliced.reconcile_if_stale()
        if torch.is_grad_enabled() and not in_forward_mode():
            self._attach_weights()

    def after_forward(self, model: nn.Module, *_: object) -> None:
        if compiling_or_transformed() or model is not self.module:
            return
        self._update_addresses()  # so that the forward pass itself may assign to .data
        while self._substituted:  # or the weights would keep this pass's graph alive
            sliced, weight = self._substituted.pop()
            sliced.attach(weight, sliced.leaves)

    def run_as_forward(self, model: nn.Module, function: TorchFunction, /, *args: object, **kwargs: object) -> PyTree:
        """Return ``function(*args, **kwargs)``, which runs the model's layers but not the model's own hooks."""
        self.before_forward(model)
        try:
            return function(*args, **kwargs)
        finally:
            self.after_forward(model)

    def _attach_weights(self) -> None:
        """Make each sliced weight a function of the leaves as they are now, which may have been frozen or replaced."""
        for sliced in self.sliced_weights:
            if (weight := sliced.weight()) is not None and not sliced.attach(weight):
                self._substituted.append((sliced, weight))

    def _update_addresses(self) -> list[Tensor]:
        """Note where the selected weights' memory is, and return the weights for which that has changed."""
        if self._is_sharded:  # FSDP2 keeps moving the memory
            return []
        moved: list[Tensor] = []
        with no_subclasses():
            for reference, key in self._selected:
                weight = None if (layer := reference()) is None else layer._parameters.get(key)
                if isinstance(weight, nn.Parameter):  # any other tensor is there for just one call
                    address = address_of(weight)
                    if self._addresses.get(id(weight), address) != address:
                        moved.append(weight)
                    self._addresses[id(weight)] = address
        return moved

    def _invalidate_assigned(self) -> None:
        """Have earlier graphs raise if ``weight.data = ...`` has changed a weight since. torch does not count that."""
        for weight in self._update_addresses():
            leaves = sliced_weight_of(weight).leaves if type(weight) is SlicedParameter else []
            with no_subclasses():
                increment_version([weight, *leaves])

    # Ranks.

    def selection_checksum(self) -> int:
        if not (self.whole or self.sliced_weights):  # it has ended
            return 0
        return selection_checksum(self.whole, {sliced.name: sliced.regions for sliced in self.sliced_weights})

    def check_ranks_agree(self, checksum: int) -> None:
        """Raise unless every rank that shares the model under DDP or FSDP2 calls this with the same ``checksum``."""
        check_same_selection_in_ddp(self, checksum)
        if (sharded := next(filter(is_dtensor, self.module.parameters()), None)) is not None:
            _compare_sharded_ranks(sharded, checksum)

    def _meet_sharded_ranks(self, sharded: Any) -> None:
        """Compare the selections of the ranks that share the DTensor ``sharded``, and give them one history. Once."""
        if not self._is_sharded:
            _compare_sharded_ranks(sharded, self.selection_checksum())
            share_base(self.module, sharded.device_mesh.get_all_groups(), torch.device(sharded.device_mesh.device_type))
            self._is_sharded = True

    @property
    def registry(self) -> dict[str, nn.Parameter]:
        """The parameters that DDP must know of. If the model has been flattened since, the FlatModule checks them."""
        if any(map(is_hiding, self.module.modules())):
            return {}
        return {name: p for name, p in self.module.named_parameters() if isinstance(p, nn.Parameter)}

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Raise if ``optimizer`` does not follow the selection. It is checked once for each selection."""
        if self._model() is None:
            return
        check_outside_base_weights(self.module, "an optimizer's step")
        if optimizer in self._checked_optimizers:
            return
        stepped = ids_in(optimizer)
        holds_leaf = any(id(leaf) in stepped for sliced in self.sliced_weights for leaf in sliced.leaves)
        if holds_leaf and self._has_changed_regions and not isinstance(optimizer, SharedGradOptimizer):
            raise RuntimeError(
                "a MaskedOptimizer has changed the selection, but another optimizer steps on it, and would use the old "
                "entries' state. Step the MaskedOptimizer. In Trainer, pass optimizers=(optimizer, None)."
            )
        if name := self._first_left_out(optimizer, holds_leaf):
            raise RuntimeError(
                f"the optimizer lacks {name!r}, which fp.split has selected, so that would not train. Make it after "
                "the split. If you have several, give each only parameters that require grad. To change the selection "
                "during training, use fp.MaskedOptimizer and its reselect."
            )
        self._checked_optimizers.add(optimizer)
        _optimizers.setdefault(self.module, weakref.WeakSet()).add(optimizer)

    def _first_left_out(self, optimizer: torch.optim.Optimizer, holds_leaf: bool) -> str | None:
        """If ``optimizer`` was made for another selection, return the name of something that trains and that it lacks.

        Lacking something is no sign of that by itself, because a second optimizer may have it.
        """
        parameters, stepped = self.registry, ids_in(optimizer)
        held = [parameter for parameter in parameters.values() if id(parameter) in stepped]
        holds_sliced_weight = any(
            id(sliced.layer()._parameters.get(sliced.key)) in stepped for sliced in self.sliced_weights
        )
        earlier = _optimizers.get(self.module, ())
        predates_split = holds_sliced_weight and not holds_leaf
        holds_only_frozen = bool(held) and not any(each.requires_grad for each in held)
        if held and optimizer in earlier:
            stepped = stepped.union(*map(ids_in, earlier))
        elif not (predates_split or holds_only_frozen):
            return None
        return next((name for name, each in parameters.items() if each.requires_grad and id(each) not in stepped), None)

    def after_step(self) -> None:
        pass


def _compare_sharded_ranks(sharded: Any, checksum: int) -> None:
    mesh = sharded.device_mesh
    check_same_selection(checksum, mesh.get_all_groups(), torch.device(mesh.device_type))


def _share_base_in_ddp(ddp: nn.parallel.DistributedDataParallel, module: nn.Module) -> None:
    if splits_in(module):
        share_base(module, [ddp.process_group], next(module.parameters()).device)


def split_on(module: nn.Module) -> Split | None:
    """Return the split that was made on ``module`` itself."""
    return vars(module).get(_SPLIT_ATTRIBUTE)


def splits_in(model: nn.Module) -> list[Split]:
    """Return the splits that were made on ``model`` or on its submodules."""
    return [split for module in model.modules() if (split := split_on(module)) is not None]


def added_parameters(model: nn.Module, tensors: Sequence[ModelTensor]) -> set[ModelTensor]:
    """Return those of ``tensors`` that a module in ``model`` has been given since its split, and so have no base."""
    layers = {layer for split in splits_in(model) for layer in split.module.modules()}
    return {
        each
        for each in tensors
        if each.record is None and each.layer in layers and each.is_dense and not each.is_buffer
    }


def owner_of(sliced: SlicedWeight) -> Split | None:
    """Return the ``Split`` that has ``sliced``, or None if the module that it was made on has been dropped."""
    return next(
        (owner for owner in list(_all_splits) if sliced in owner.sliced_weights and owner.module is not None), None
    )
