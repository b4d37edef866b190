"""What a pickle holds, and the loaders of older files. ``copy.deepcopy`` takes the same way.

A pickle holds no part of the package's own structure. It names one function, ``flatparam._restore``, and calls it with
a *kind* from this file. So any class can move or change its fields, as long as this file follows.

- A value, such as an update rule or a layout, is stored as its constructor's arguments.
- A model is stored as the plain module and a *recipe*: the arguments of ``split``, of the backward rules and of
  ``flatten``. Each layer has its own part of the recipe, so that a layer can be copied alone. The hooks and methods
  that flatparam has put on the layers are left out. Loading applies the recipe, once the module is complete.

Kinds and keys are in users' files, and never change, so some have older words: ``forms`` for weight specs, ``released``
for unflattened, ``overlays`` and ``hook`` for backward rules, ``flat`` for ``ends_with_unflatten``, and ``Body`` for a
``LayerContainer``. ``tests/stored`` has files of each format:

| Format | Release | A model was stored as |
|---|---|---|
| 1 | 0.1.0 | Its objects, under their classes' own modules and names |
| 2, 3 | 0.2.0, 0.3.0 | Its objects, by kind |
| 4 | 0.4.0 | A recipe |
| 5 | 0.8.0 | A recipe, whose history has the base's values, with quantised layers and uncovered matrices |
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm

from ._backward.attachments import Attachment, attachments_of, make_attachments
from ._backward.direct import DirectFeedback
from ._backward.forward_override import ForwardOverride, attach, set_attachments
from ._backward.handle import Handle, handle_recipe, restore_handle
from ._backward.weight_rules import BackwardWeights, CustomBackward, ForwardWeights, Uncovered, WeightRule
from ._errors import warn
from ._flat.module import FlatModule
from ._flat.runner import Runner
from ._flat.specs import WeightSpec, WeightSpecs
from ._flat.split import SplitVector, checksums_by_name
from ._flat.vector import GradMask, Vector, WeightView, name_and_vector, user_attributes
from ._optim.base import Rule, as_given, as_update_rule
from ._optim.grouped import Grouped, GroupedPart
from ._optim.optimizer_rule import HeldWeight, OptimizerRule
from ._optim.optimizers import SGD, Adam, Muon, RMSprop
from ._optim.other_optimizers import ASGD, Adadelta, Adagrad, Adamax, NAdam, RAdam, Rprop
from ._optim.schedules import Hyperparameter
from ._optim.wrappers import Clip
from ._selection.layout import Layout, Piece, aliases, start_of
from ._selection.regions import region_of
from ._selection.selectors import Selection
from ._split import history
from ._split.copies import CopyLink
from ._split.layer_hooks import install_slices, sliced_weights_in, sliced_weights_of
from ._split.masked_optimizer import MaskedOptimizer, optimizer_recipe, rebuild_optimizer
from ._split.model_split import Split, splits_in
from ._split.model_tensors import tensors_of
from ._split.quantised import can_dequantise, dense_shape
from ._split.quantised_layer import QuantisedLayer, QuantisedSlices, SavingRefused, refuse_save_pretrained
from ._split.sliced_weight import SlicedParameter, SlicedWeight
from ._torch.copying import Addition, Leftover, drop_leftovers, when_complete
from ._torch.modules import drop_hooks, place_of
from ._torch.types import Args, TorchFunction
from ._unroll.loop import StepReport, Unrolled
from .compat import LayerContainer, ReparamModule

_FORMAT = 5
State = dict[str, Any]

# By kind: a class, of which pickle gets a blank instance to fill, or a function of the stored arguments.
KINDS: dict[str, Callable[..., object]] = {}


def _restore(kind: str, *args: object) -> object:
    if kind not in KINDS:
        raise ValueError(f"the pickle holds a {kind!r}, which this release does not know. Upgrade flatparam.")
    target = KINDS[kind]
    return object.__new__(target) if isinstance(target, type) and not args else target(*args)


_restore.__module__ = "flatparam"


def _set_methods(cls: type, **methods: object) -> None:
    for name, method in methods.items():
        setattr(cls, name, method)


def _store_as_call(cls: type, kind: str, load: Callable[..., object], arguments: Callable[[Any], Args]) -> None:
    """Store an instance of ``cls``, or of a subclass, as ``load(*arguments(instance))``."""
    KINDS[kind] = load
    _set_methods(cls, __reduce_ex__=lambda self, protocol: (_restore, (kind, *arguments(self))))


def _store_as_state(cls: type, kind: str, dump: Callable[[Any], State], load: Callable[[Any, State], None]) -> None:
    """Store an instance of ``cls`` as ``dump(instance)``. Unlike a call's arguments, that may refer back to it."""

    def reduce(self: Any, protocol: int) -> object:
        if type(self) is not cls:  # a user's subclass is pickled under its own name
            return object.__reduce_ex__(self, protocol)
        return _restore, (kind,), self.__getstate__()

    KINDS[kind] = cls
    _set_methods(cls, __reduce_ex__=reduce, __getstate__=dump, __setstate__=load)


# Values.


def _store_value(
    cls: type,
    kind: str,
    keys: str,
    arguments: Callable[[Any], Args] | None = None,
    load: Callable[..., None] | None = None,
) -> None:
    """Store an instance of ``cls`` as its ``arguments``, under these ``keys``. They default to a dataclass's fields."""

    def dump(value: Any) -> State:
        # Only the loop makes a rule that has a shard, and no user gets hold of one.
        values = arguments(value) if arguments else [getattr(value, f.name) for f in fields(value) if f.name != "shard"]
        return dict(zip(keys.split(), values, strict=True))

    def fill(value: Any, state: State) -> None:
        state = _ADDED_LATER.get(kind, {}) | state
        (load or cls.__init__)(value, *[state[key] for key in keys.split()])  # type: ignore[misc]

    _store_as_state(cls, kind, dump, fill)


# By kind: the keys that older files lack, with the values that they stand for.
_ADDED_LATER: dict[str, State] = {
    "adam": {"eps_root": 0},
    "rmsprop": {"eps_root": 0},
    "Unrolled": {"aux": None, "carry": None},
    "Handle": {"_open_blocks": 0, "_removed_attachments": (), "_removed_buffers": {}},
    **{kind: {"flat": False} for kind in ("forward weights", "backward weights", "custom backward", "direct feedback")},
}

_store_value(SGD, "sgd", "lr momentum dampening weight_decay nesterov maximize")
_store_value(Adam, "adam", "lr beta1 beta2 eps weight_decay decoupled maximize eps_root amsgrad")
_store_value(RMSprop, "rmsprop", "lr alpha eps weight_decay momentum centered maximize eps_root")
_store_value(Muon, "muon", "lr weight_decay momentum nesterov linear cubic quintic eps ns_steps adjust_lr_fn")
_store_value(Adadelta, "adadelta", "lr rho eps weight_decay maximize")
_store_value(Adagrad, "adagrad", "lr lr_decay weight_decay initial_accumulator_value eps maximize eps_root")
_store_value(Adamax, "adamax", "lr beta1 beta2 eps weight_decay maximize")
_store_value(ASGD, "asgd", "lr lambd alpha t0 weight_decay maximize")
_store_value(NAdam, "nadam", "lr beta1 beta2 eps weight_decay decoupled maximize eps_root momentum_decay")
_store_value(RAdam, "radam", "lr beta1 beta2 eps weight_decay decoupled maximize eps_root")
_store_value(Rprop, "rprop", "lr shrink grow smallest largest maximize")
_store_value(Unrolled, "Unrolled", "vector state losses aux carry")
_store_value(Selection, "Selection", "_pattern _indices", lambda selection: (selection.pattern, selection.indices))
_store_as_call(StepReport, "Progress", StepReport, tuple)


def _load_clip(clip: Clip, rule: Rule, max_norm: Hyperparameter) -> None:
    Clip.__init__(clip, as_update_rule(rule), max_norm)


def _grouped_arguments(grouped: Grouped) -> Args:
    return grouped.numel, [(part.label, part.shape, part.where, as_given(part.rule)) for part in grouped.parts]


def _load_grouped(grouped: Grouped, numel: int, parts: list[tuple[str, torch.Size, slice | Tensor, Rule]]) -> None:
    loaded = [GroupedPart(label, shape, where, as_update_rule(rule)) for label, shape, where, rule in parts]
    Grouped.__init__(grouped, numel, loaded)


def _optimizer_rule_arguments(rule: OptimizerRule) -> Args:
    return rule.rule, rule.initial_state, rule.shape, list(map(tuple, rule.weights))


def _load_optimizer_rule(blank: OptimizerRule, rule: Rule, start: object, shape: Any, weights: list[Any]) -> None:
    OptimizerRule.__init__(blank, as_update_rule(rule), start, shape, [HeldWeight(*each) for each in weights])


def _load_layout(layout: Layout, shapes: dict[str, torch.Size], first_names: dict[str, str]) -> None:
    Layout.__init__(layout, shapes, _aliases=first_names)


_store_value(Clip, "clip", "rule max_norm", lambda clip: (as_given(clip.rule), clip.max_norm), _load_clip)
_store_value(
    OptimizerRule, "optimizer rule", "rule start shape weights", _optimizer_rule_arguments, _load_optimizer_rule
)
_store_value(Grouped, "grouped", "numel parts", _grouped_arguments, _load_grouped)
_store_value(Layout, "Layout", "_shapes _aliases", lambda each: (dict(each.shapes), aliases(each)), _load_layout)

# Models. A recipe is applied in the order in which a user would have made the calls.

_LEFTOVERS, _QUANTISED, _SLICES, _SPLIT, _RULES, _FLATTEN, _OPTIMIZER = range(7)


def _leftover(layer: nn.Module | None) -> Leftover:
    """Return what stands in the copy of ``layer`` for something of flatparam's, until that copy is complete."""
    if layer is not None:
        when_complete(layer, partial(drop_leftovers, layer), _LEFTOVERS, with_descendants=False)
    return Leftover()


_store_as_call(Addition, "leftover", _leftover, lambda addition: (addition.layer(),))
_store_as_call(Attachment, "leftover", _leftover, lambda attachment: (None,))


def _dump_quantised(quantised: QuantisedLayer) -> Args:
    shape = dense_shape(quantised.layer().weight)
    cpu = torch.device("cpu")
    return quantised.layer(), [(region.to(cpu).positions(shape), values) for region, values in quantised.patches]


def _load_quantised(layer: nn.Module, patches: list[tuple[Tensor, Tensor]]) -> Leftover:
    def apply() -> None:
        regions = [region_of(positions, dense_shape(layer.get_parameter("weight"))) for positions, _ in patches]
        pairs = zip(regions, patches, strict=True)
        QuantisedLayer(
            layer, [(each.to(values.device), values.view(each.shape)) for each, (_, values) in pairs]
        ).install()

    leftover = _leftover(layer)
    when_complete(layer, apply, _QUANTISED, with_descendants=False)
    return leftover


def _load_refusal(model: nn.Module) -> Leftover:
    leftover = _leftover(model)
    when_complete(model, partial(refuse_save_pretrained, model), _SPLIT, with_descendants=True)
    return leftover


_store_as_call(QuantisedLayer, "quantised layer", _load_quantised, _dump_quantised)
_store_as_call(SavingRefused, "saving refused", _load_refusal, lambda refusal: (refusal.layer(),))


def _dump_slices(sliced: SlicedWeight) -> Args:
    sliced.reconcile_in_layer()
    regions = zip(sliced.leaf_keys, sliced.regions, strict=True)
    positions = {key: region.positions(sliced.shape) for key, region in regions}
    return sliced.layer(), sliced.key, sliced.name, positions, sliced.copies.link


def _load_slices(
    layer: nn.Module, key: str, name: str, positions: Mapping[str, slice | Tensor], link: object = None
) -> Leftover:
    """Slice the weight ``key`` of ``layer``. Its leaves are in the layer, and ``positions`` has them by their keys."""

    def apply() -> None:
        weight = getattr(layer, key)
        if type(weight) is SlicedParameter:  # a shallow copy of the layer has brought the recipe a second time
            return
        regions = [region_of(where, dense_shape(weight)) for where in positions.values()]
        kind = QuantisedSlices if can_dequantise(layer, key) else SlicedWeight
        sliced = kind(layer, key, name, weight, regions, {each: getattr(layer, each) for each in positions})
        if isinstance(link, CopyLink):  # as in a deep copy, and not in a pickle
            sliced.copies.link = link
        install_slices(sliced)

    leftover = _leftover(layer)
    when_complete(layer, apply, _SLICES, with_descendants=False)
    return leftover


_store_as_call(SlicedWeight, "sliced weight", _load_slices, _dump_slices)


def _dump_split(split: Split) -> Args:
    places = [(sliced.layer(), sliced.key) for sliced in split.sliced_weights]
    return split.module, split.whole, places, split.was_trainable, split.dtype, history.by_layer(split.module)


def _load_split(
    model: nn.Module,
    whole: list[str],
    places: Iterable[tuple[nn.Module, str]],
    was_trainable: dict[str, bool],
    dtype: torch.dtype | None,
    histories: Iterable[tuple[nn.Module, history.LayerHistory]],
) -> Leftover:
    """Split ``model``. The weights at ``places``, each a layer and a key, are sliced by their own recipes."""

    def apply() -> None:
        history.restore(histories)
        sliced_weights = [each for layer, key in places for each in sliced_weights_of(layer) if each.key == key]
        Split(model, was_trainable, dtype).take_effect(whole, sliced_weights)
        if not any("tensors" in each for _, each in histories):  # before format 5, a history had no base
            for each in tensors_of(model):
                if each.record is None and not each.is_buffer:
                    history.start_record(each.layer, each.key, each.shape, None)

    leftover = _leftover(model)
    when_complete(model, apply, _SPLIT, with_descendants=True)
    return leftover


_store_as_call(Split, "model split", _load_split, _dump_split)


def _load_rule(rule: Any, *arguments: Any) -> None:
    type(rule).__init__(rule, *arguments[:-1])
    rule.ends_with_unflatten = arguments[-1]


def _weight_rule_arguments(rule: WeightRule) -> Args:
    return rule.paths, rule.source, rule.ends_with_unflatten


_store_value(ForwardWeights, "forward weights", "paths source flat", _weight_rule_arguments, _load_rule)
_store_value(BackwardWeights, "backward weights", "paths source flat", _weight_rule_arguments, _load_rule)
_store_value(Uncovered, "uncovered", "paths source flat", _weight_rule_arguments, _load_rule)
_store_value(CustomBackward, "custom backward", "paths source flat", _weight_rule_arguments, _load_rule)
_store_value(
    DirectFeedback, "direct feedback", "names flat", lambda rule: (rule.names, rule.ends_with_unflatten), _load_rule
)


def _dump_rules(forward: ForwardOverride) -> Args:
    layer = forward.__self__
    return layer, forward.previous, [attachment.arguments() for attachment in attachments_of(layer)]


def _load_rules(layer: nn.Module, previous: TorchFunction | None, attachments: list[Args]) -> ForwardOverride:
    """Give ``layer`` its backward rules. Return its ``forward``, which may lie inside another library's wrapper."""
    _leftover(layer)
    if attachments:
        apply = partial(set_attachments, layer, tuple(Attachment(*each) for each in attachments))
        when_complete(layer, apply, _RULES, with_descendants=False)
    return ForwardOverride(layer, previous)


_store_as_call(ForwardOverride, "backward rules", _load_rules, _dump_rules)


def _load_handle(
    handle: Handle, net: nn.Module, rules: list[Any], blocks: int, removed: list[Any], buffers: dict[str, Tensor]
) -> None:
    removed = [(layer, each.arguments if isinstance(each, _OldAttachment) else each) for layer, each in removed]
    restore_handle(handle, net, rules, blocks, removed, buffers)


_store_value(
    Handle, "Handle", "_net _overlays _open_blocks _removed_attachments _removed_buffers", handle_recipe, _load_handle
)


def _dump_weight(weight: WeightView) -> Args:
    name, vector = name_and_vector(weight)
    return *vector.for_pickle(name), weight.shape, user_attributes(weight)


def _load_weight(memory: Tensor, start: int, shape: torch.Size, attributes: State) -> nn.Parameter:
    """Return the copy of a flat model's weight, which is an ordinary parameter until a recipe flattens it again."""
    values = memory.data
    if values.shape != shape:
        values = values[start : start + shape.numel()].view(shape)
    parameter = nn.Parameter(values)
    vars(parameter).update(attributes)
    return parameter


_store_as_call(WeightView, "weight", _load_weight, _dump_weight)
_set_methods(WeightView, __deepcopy__=None)  # Parameter's own would not go through __reduce_ex__


def _dump_flat_model(net: FlatModule) -> State:
    state = nn.Module.__getstate__(net)
    runner = state.pop("_runner", None)
    if runner is None:  # a subclass of ReparamModule that is still building its layers
        return state
    with runner.synced():
        if runner.split is not None:  # otherwise each layer does this as it is copied
            runner.layers.caches.revert_supplied()
        vector = runner.vector
        recipe = {
            "format": _FORMAT,
            "token": vector.start_pickling(),
            "vector": vector.parameter,
            "layout": vector.layout,
            "forms": {name: tuple(spec) for name, spec in vector.specs.by_name.items()},
            "frozen": sorted(vector.frozen),
            "grad_mask": None if vector.grad_mask is None else vector.grad_mask.frozen,
            "released": runner.is_unflattened,
            "is_own_split": None if runner.split is None else runner.split.is_made_by_net,
            "leaves": {} if runner.split is None else runner.split.leaf_checksums,
            "history": [] if runner.is_unflattened else history.by_layer(runner.module),
        }
    # The recipe comes first, so that the layers' weights can refer to the vector and are not stored again.
    return {"_flat_recipe": recipe} | state


def _load_flat_model(net: FlatModule, state: State) -> None:
    nn.Module.__setstate__(net, state)
    attributes = vars(net)
    if "_flat_recipe" in attributes:
        apply = partial(_flatten, net, attributes.pop("_flat_recipe"))
    elif "_flat_core" in attributes:
        apply = partial(_flatten_format_2, net, attributes.pop("_flat_core").state)
    elif "_slots" in attributes:
        apply = partial(_flatten_format_1, net)
    else:
        return
    when_complete(net, apply, _FLATTEN, with_descendants=True)


def _flatten(net: FlatModule, recipe: State) -> None:
    if recipe["format"] > _FORMAT:
        raise ValueError(f"the model has format {recipe['format']}, newer than {_FORMAT}. Upgrade flatparam.")
    history.restore(recipe["history"])
    layout = recipe["layout"]
    specs = WeightSpecs(layout, {name: WeightSpec(*form) for name, form in recipe["forms"].items()})
    runner = vars(net)["_runner"] = Runner(net._modules, net._parameters)
    vector = runner.vector = Vector(runner.registry, layout, specs)
    vector.parameter = recipe["vector"]
    vector.grad_mask = None if recipe["grad_mask"] is None else GradMask(recipe["grad_mask"])
    runner.is_unflattened = recipe["released"]
    if runner.is_unflattened:
        return
    if recipe["is_own_split"] is None:
        vector.take({name: runner.module.get_parameter(name) for name in layout.shapes})
        vector.link(vector.parameter)
    vector.frozen = set(recipe["frozen"])
    runner.index_module()
    if recipe["is_own_split"] is not None:
        runner.split = SplitVector(vector, runner.layers, recipe["is_own_split"])
        runner.split.leaf_checksums = dict(recipe["leaves"])


def _shallow_copy(net: FlatModule) -> FlatModule:
    """``copy.copy`` shares the runner. A recipe would flatten the same weights a second time."""
    copied = object.__new__(type(net))
    vars(copied).update(vars(net))
    return copied


_store_as_state(FlatModule, "FlatModule", _dump_flat_model, _load_flat_model)
_store_as_state(ReparamModule, "ReparamModule", _dump_flat_model, _load_flat_model)
_store_as_state(LayerContainer, "Body", nn.Module.__getstate__, nn.Module.__setstate__)
_set_methods(FlatModule, __copy__=_shallow_copy)


def _load_optimizer(optimizer: MaskedOptimizer, net: nn.Module, *arguments: Any) -> None:
    when_complete(net, partial(rebuild_optimizer, optimizer, net, *arguments), _OPTIMIZER, with_descendants=True)


_store_value(MaskedOptimizer, "MaskedOptimizer", "net make_inner state_dict", optimizer_recipe, _load_optimizer)

# Formats 2 and 3. Each object loads as a record of its state, which is then turned into a recipe.


class _OldObject(Leftover):
    def __setstate__(self, state: Any) -> None:
        self.state = state


class _OldSlices(_OldObject):
    def __setstate__(self, state: State) -> None:
        self.layer, self.key, name, _, positions = state["place"]
        _load_slices(self.layer, self.key, name, positions)


class _OldSplit(_OldObject):
    def __setstate__(self, state: State) -> None:
        places = ((each.layer, each.key) for each in state["slices"])  # read later: in a cycle, they are still blank
        dtype, histories = state.get("dtype"), state.get("history", ())
        _load_split(state["model"], state["whole"], places, state["was_trainable"], dtype, histories)


class _OldOverrides(_OldObject):
    def __setstate__(self, state: State) -> None:
        _leftover(state["layer"])


class _OldAttachment(_OldObject):
    def __setstate__(self, state: State) -> None:
        self.arguments = state["hook"], state["path"], state["own_buffers"], state["other_buffers"]


def _load_old_forward(forward: ForwardOverride, state: tuple[nn.Module, TorchFunction | None]) -> None:
    layer, previous = state
    ForwardOverride.__init__(forward, layer, previous)

    def apply() -> None:
        old = vars(layer).pop("_flatparam_hooks", ())
        drop_leftovers(layer)
        if old:
            set_attachments(layer, tuple(Attachment(*each.arguments) for each in old))

    when_complete(layer, apply, _LEFTOVERS - 1, with_descendants=False)


_set_methods(ForwardOverride, __setstate__=_load_old_forward)


def _flatten_format_2(net: FlatModule, state: State) -> None:
    module: Any = net._modules["module"]
    recipe = state["weights"] | {"format": state["format"], "released": state["released"], "is_own_split": None}
    recipe["history"] = state.get("history", ())
    # Before release 0.3.0, only the flat model kept its backward rules, and the layers had just their buffers.
    buffers = dict(module.named_buffers(remove_duplicate=False))
    for rule in state["overlays"]:
        rule.ends_with_unflatten = True
        if rule not in [attachment.rule for attachment in attachments_of(module)]:
            for layer, attachment in make_attachments(module, rule):
                attach(layer, attachment, buffers)
    if recipe["split"] is not None:
        _split_as_today(net, recipe)
    _flatten(net, recipe)


def _split_as_today(net: FlatModule, recipe: State) -> None:
    """Turn the old ``net.split``, whose leaves lay on the FlatModule, into a split of the module with those leaves.

    They stay the same objects, because an optimizer in the same pickle may hold them.
    """
    module: Any = net._modules["module"]
    layout, (pieces, was_trainable) = recipe["layout"], recipe["split"]
    leaves: dict[str, list[tuple[Piece, Any]]] = {}
    selected: dict[Any, Piece] = {}  # by leaf, in the order of the selectors
    for key, stored in pieces.items():
        piece, tensor = Piece(*stored), net._parameters.pop(key)
        if key.startswith("leaf"):  # the others were frozen views of the rest of the vector
            selected[tensor] = piece
            leaves.setdefault(piece.name, []).append((piece.relative_to(start_of(layout, piece.name)), tensor))
    for name in layout.shapes:
        weight = module.get_parameter(name).requires_grad_(name not in recipe["frozen"])
        weight.data = WeightSpec(*recipe["forms"][name]).copy_of(weight.data)
    recipe["vector"].requires_grad_(was_trainable).data = recipe["vector"].data.new_empty(0)
    recipe["is_own_split"] = is_made_by_net = not (splits_in(module) or any(sliced_weights_in(module)))
    trainable_before = {name: weight.requires_grad for name, weight in module.named_parameters()}
    for name in layout.shapes:
        module.get_parameter(name).requires_grad_(False)
    whole, places = [], []
    for name, group in leaves.items():
        weight = module.get_parameter(name)
        layer, key = place_of(module, name)
        (piece, first), *_ = group
        if piece.shape == weight.shape and isinstance(piece.where, slice) and first.dtype == weight.dtype:
            first.data = weight.data
            vars(first).update(vars(weight))
            for alias in [alias for alias, first_name in aliases(layout).items() if first_name == name]:
                setattr(*place_of(module, alias), first)
            whole.append(name)
        elif is_made_by_net:
            positions = {}
            for number, (piece, leaf) in enumerate(group):
                leaf.data = leaf.data.clone()
                layer.register_parameter(f"{key}_slice{number}", leaf)
                positions[f"{key}_slice{number}"] = piece.where
            _load_slices(layer, key, name, positions)
            places.append((layer, key))
        else:
            warn(
                f"the model has its saved values, but a part of the leaf {name!r} can no longer train, so that is "
                "frozen. Select those entries with fp.split itself."
            )
    recipe["leaves"] = checksums_by_name(module, layout, selected)
    if is_made_by_net:
        _load_split(module, whole, places, trainable_before, None, ())
    else:
        for _, sliced in sliced_weights_in(module):
            sliced.adopt_from_layer()


KINDS |= {
    "Core": _OldObject,
    "Slices": _OldSlices,
    "split": _OldSplit,
    "split hook": _OldObject,
    "observed slots": lambda slots: slots,
    "layer methods": _OldOverrides,
    "hook attachment": _OldAttachment,
    "forward override": ForwardOverride,
    "redirect copies": _OldObject,
}

# Format 1.


class _RetiredHook:
    """Replaces the hooks with which release 0.1.0 hid the weights.

    It stays on a wrapped module that was pickled without its FlatModule, so it can run, and can be pickled again.
    """

    def __call__(self, *args: object) -> None:
        pass


_store_as_call(_RetiredHook, "retired hook", _RetiredHook, lambda hook: ())


def _flatten_format_1(net: FlatModule) -> None:
    attributes = vars(net)
    slots, split = attributes.pop("_slots"), attributes.pop("_split")
    del attributes["_gate"]
    for layer in (net, *attributes["_modules"]["module"].modules()):
        drop_hooks(layer, lambda hook: isinstance(hook, _RetiredHook))
        if getattr(vars(layer).get("parameters"), "func", None) is nn.Module.parameters:
            del vars(layer)["parameters"]
    weights = {
        "vector": net._parameters["flat_param"] if split is None else split.vector,
        "layout": slots.layout,
        "forms": slots.forms,
        "frozen": slots.frozen,
        "grad_mask": attributes.pop("_grad_mask"),
        "split": None if split is None else (split.pieces, split.was_trainable),
    }
    overlays, released = attributes.pop("_overlays"), attributes.pop("_released")
    _flatten_format_2(net, {"format": 2, "weights": weights, "overlays": overlays, "released": released})


def _load_format_1_weight(name: str, vector: Tensor, start: int, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(vector.data[start : start + shape.numel()].view(shape).to(dtype))


# The modules that older files name.

# By module of an older release: the private names in it, and what to load in their place.
_OLD_PRIVATE_NAMES: dict[str, Mapping[str, object]] = {
    "_backward.direct": {"_DirectFeedback": DirectFeedback},
    "_backward.overlays": {each.__name__: each for each in (BackwardWeights, CustomBackward, ForwardWeights)},
    "_core.gate": {"Gate": SimpleNamespace},
    "_core.grad_mask": {"GradMask": lambda frozen: frozen},
    "_core.pieces": {"Piece": Piece},
    "_core.selectors": {"Selection": Selection},
    "_core.slots": {"Slots": SimpleNamespace, "Form": WeightSpec},
    "_core.split": {"Split": SimpleNamespace},
    "_inner.rules": {"_SGD": SGD, "_Adam": Adam, "_RMSprop": RMSprop},
    "_inner.unroll": {"Progress": StepReport},
    "_torch.hiding": {
        "HidingSlots": dict,
        "_parameters_with_resting": nn.Module.parameters,
        **dict.fromkeys(["_show", "_conceal", "_finish_saving", "_show_for_loading"], _RetiredHook()),
        "_refuse_wider_dtype": _RetiredHook(),
    },
    "_torch.overrides": {"_leave_in_place": Leftover()},
    "_torch.resting": {"_rebuild": _load_format_1_weight},
    "_torch.weight_norm": {"PlainWeightNorm": _WeightNorm, "PlainWeightNormHook": WeightNorm},
    "_torch.wrapper": dict.fromkeys(["_drop_inner_prefix", "_finish_loading"], _RetiredHook()),
}
# By module of an older release: the public names that it defined, as ``partial(fp.adam, 0.1)`` refers to one.
_OLD_PUBLIC_NAMES = {
    "_backward.direct": "direct_feedback",
    "_backward.straight_through": "straight_through",
    "_backward.weights": "custom_backward feedback_alignment substitute",
    "_call.scope": "higher_order",
    "_core.call": "call",
    "_core.flat_module": "FlatModule flatten",
    "_core.layout": "Layout",
    "_core.scope": "higher_order",
    "_core.selectors": "select",
    "_inner.composed": "clip grouped",
    "_inner.implicit": "implicit",
    "_inner.muon": "muon",
    "_inner.rules": "Rule adam adamw rmsprop sgd",
    "_inner.unroll": "Unrolled unroll",
    "_model.call": "call",
    "_model.flat_module": "FlatModule flatten",
    "_partial.delta": "delta load_delta",
    "_partial.masked_optimizer": "MaskedOptimizer",
    "_partial.split": "merge split",
    "_rules.base": "Rule",
    "_rules.clip": "clip",
    "_rules.from_optimizer": "from_optimizer",
    "_rules.grouped": "grouped",
    "_rules.muon": "muon",
    "_rules.optimizers": "adam adamw rmsprop sgd",
    "_slices.layout": "Layout",
    "_slices.selectors": "select",
    "_unroll.implicit": "implicit",
    "_unroll.loop": "Unrolled unroll",
    "_unroll.stored_run": "StoredRun",
    "compat.reparam_module": "ReparamModule",
}


def register_names(public: Mapping[str, Any]) -> None:
    """Have new pickles know the ``public`` functions as ``flatparam.<name>``, and old pickles find their modules."""
    for value in filter(inspect.isfunction, public.values()):
        value.__module__ = "flatparam"
    known = {**public, "ReparamModule": ReparamModule}
    moved = [(path, {name: known[name] for name in names.split()}) for path, names in _OLD_PUBLIC_NAMES.items()]
    for path, members in (*moved, *_OLD_PRIVATE_NAMES.items()):
        name = f"flatparam.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
