"""The one owner of a flat model's memory."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from .._call.caches import take_back
from .._messages import describe
from .._slices import optimizer_hooks
from .._slices.layout import Layout, start_of, whole
from .._slices.leaves import LinkedTensors
from .._slices.split_parameter import ParameterSplit
from .._torch.memory import anchor, carve, has_views
from .._torch.modules import with_values
from .._torch.overrides import hidden_in
from .._torch.transforms import untransformed, version
from .._undo import UndoStack, run_to_completion
from .grad_mask import GradMask
from .specs import WeightSpecs
from .split import VectorSplit
from .weight import adopt, attributes, owner_of, release


class VectorStorage:
    """The vector, and everything that shows part of it: the layers' weights, and the leaves of a split.

    Any of them may be written to, or be given other memory by ``.data = ...``. After ``sync`` they all agree again.
    It holds registries and never modules, so that the layers can hold it.
    """

    def __init__(
        self, registry: dict[str, Any], layout: Layout, specs: WeightSpecs, weights: Mapping[str, Tensor]
    ) -> None:
        self.key = object()  # stands for the model where a reference would keep it alive
        self.layout, self.specs, self.weights = layout, specs, dict(weights)
        self.frozen = {name for name, weight in weights.items() if not weight.requires_grad}
        self.split: VectorSplit | None = None
        self.grad_mask: GradMask | None = None
        self.released = False
        # The FlatModule's parameters and, by name, the slots that hold each weight.
        self._registry = registry
        self.places: dict[str, list[tuple[dict[str, Any], str]]] = {}
        # What the user has set on weights, where the compiler can read it without taking them for inputs.
        self.attributes = {name: own for name, weight in weights.items() if (own := attributes(weight))}
        # If the module was split before it was flattened: the slices, whose leaves are among the weights.
        self.slices: list[ParameterSplit] = []
        # Whether a weight has been assigned since the last sync. Compiled code can test nothing else.
        self.behind = False
        self._handed_out: Tensor | None = None
        self._converting = False
        self._pickling: Callable[[], Any] = _nothing

    def link(self, vector: nn.Parameter, *, private: bool = True) -> None:
        """Make everything show ``vector``. Memory that is not ``private`` could be freed, so it is not carved."""
        self.vector, self._address = vector, -1
        self._anchor = anchor(vector) if private else None
        self._memory = vector.data
        pieces = {name: whole(self.layout, name) for name in self.weights}
        # Each shares the vector's version counter, so that a write to it invalidates the graphs that saved it.
        aliases = {name: vector.detach() for name in pieces}
        self._aliases = LinkedTensors(vector, pieces, aliases, self._anchor, pieces)
        for name in pieces:
            self._show(name)
        if self.split is not None:
            self.split.link(vector, self._anchor)
        if self.grad_mask is not None:
            self.grad_mask.attach(vector)
        self._registry.update({"flat_param": vector} if self.split is None else self.split.parameters)
        self._follow_optimizers()
        self._handed_out, self._version, self._address = None, version(vector), vector.data_ptr()

    def _follow_optimizers(self) -> None:
        optimizer_hooks.follow(
            self, [self.vector, *self.weights.values(), *(self.split.parameters.values() if self.split else ())]
        )

    def _show(self, name: str) -> None:
        old = self.weights[name]
        new = adopt(old, name, self, self._aliases.tensors[name].data)
        for registry, key in () if new is old else self.places.get(name, ()):
            if registry.get(key) is old:
                registry[key] = new
        self.weights[name] = new

    def sync(self, *, invalidate: bool = True) -> None:
        """Graphs that have saved values which an assignment overwrites raise afterwards, if ``invalidate``."""
        if not (is_dynamo_compiling() or self.released or self.vector.is_meta):
            self._follow_vector()
            owners = [self._aliases] if self.split is None else [self._aliases, self.split.leaves]
            if moved := [(leaves, key) for leaves in owners for key in leaves.moved()]:
                _in_the_open(self._fetch, moved)
                increment_version([self.vector] * invalidate)
            self.behind = False
            if self.split is not None:
                self._merge(self.split.leaves.shared)
            for slices in self.slices:
                _in_the_open(slices.sync)

    before_step = after_step = sync

    def _follow_vector(self) -> None:
        if self._handed_out is not None and self._handed_out.data_ptr() != self._address:
            self.vector.data, self._handed_out = self._handed_out.data, None  # net.flat_param.data = ...
        if self.vector.data_ptr() != self._address:
            _in_the_open(self._relink)

    def _relink(self) -> None:
        vector = self.vector
        if vector.shape != (self.layout.numel,):
            found, vector.data = describe(vector), self._memory
            self.link(vector, private=False)
            raise ValueError(
                f"flat_param.data was given {found}, but must have shape ({self.layout.numel},). The earlier "
                "weights are back. To change the architecture, call net.unflatten() first."
            )
        if vector.dtype != self.specs.dtype:
            self.specs = self.specs.after(lambda tensor: tensor.to(vector.dtype), self.weights, vector.device)
        vector.data = vector.data.contiguous()
        self.link(vector, private=(vector.is_cpu and vector.is_shared()) or not has_views(vector))

    def _fetch(self, moved: list[tuple[LinkedTensors, str]]) -> None:
        for leaves, key in moved:
            if (found := leaves.tensors[key]).shape != (piece := leaves.pieces[key]).shape:
                found, leaves.tensors[key].data = found.data, piece.read(self._memory)
                raise ValueError(
                    f"a leaf of {piece.name!r} was given {describe(found)}, but must have shape {tuple(piece.shape)}. "
                    "Its earlier values are back. Select other entries with net.split(...)."
                )
        if all(leaves.vacate(key) for leaves, key in moved):
            for leaves, key in moved:
                run_to_completion(partial(self._fetch_in_place, leaves, key))
            return
        # Old values may have been kept, as in a backup of ``p.data``, and cannot leave. So the vector does.
        if self.split is not None:
            self._merge(self.split.leaves.shared)
        values = self._memory.clone()
        for leaves, key in moved:
            leaves.pieces[key].write(values, leaves.tensors[key].data)
        self.vector.data = values
        self.link(self.vector)

    def _fetch_in_place(self, leaves: LinkedTensors, key: str) -> None:
        leaves.fetch(key)
        if leaves is self._aliases:
            self._show(key)

    def _merge(self, keys: Collection[str]) -> None:
        assert self.split is not None
        if keys and not self.vector.is_meta:
            _in_the_open(self.split.leaves.merge, keys)
        if version(self.vector) != self._version:  # the leaves have counters of their own
            increment_version(self.split.parameters.values())
            self._version = version(self.vector)

    def whole(self) -> Tensor:
        """The vector of a split model, as a function of its leaves."""
        assert self.split is not None
        vector = self.split.whole(self.vector)
        self._handed_out = None if vector is self.vector else vector
        return vector

    def set_split(self, split: VectorSplit | None) -> None:
        self.sync()
        old = self.split

        def commit() -> None:
            self.split = split
            self.vector.requires_grad_(split is None and (old.was_trainable if old else self.vector.requires_grad))
            if old is not None:
                old.retire()
                for key in old.parameters:
                    self._registry.pop(key, None)
            if split is not None:
                split.link(self.vector, self._anchor)
                self.vector.grad = self._registry["flat_param"] = None
            self._registry.update({"flat_param": self.vector} if split is None else split.parameters)
            self._handed_out = None
            self._follow_optimizers()

        if old is not None and split is not None:
            split.was_trainable = old.was_trainable
        run_to_completion(commit)

    def release(self) -> None:
        """Give each weight memory of its own, as an ordinary parameter."""
        self.released = True
        for name, weight in self.weights.items():
            release(weight)
            weight.data = self.specs.by_name[name].copy_of(weight.detach())
            weight.requires_grad_(name not in self.frozen)

    # What a weight asks.

    def current(self, name: str) -> Tensor:
        self._follow_vector()
        if self.split is not None:
            keys = self.split.keys.get(name, ())
            if self.split.leaves.moved(keys):
                self.sync()
            self._merge(keys)
        return self._aliases.tensors[name]

    def assign(self, name: str, values: Tensor) -> None:
        """``weight.data = values``. The vector follows at the next sync, so that a loop over all weights is linear."""
        alias, spec = self.current(name), self.specs.by_name[name]
        if not isinstance(values, Tensor) or (values.shape, values.device) != (alias.shape, alias.device):
            raise ValueError(
                f"{name!r} is part of net.flat_param, so its data must stay a tensor of shape {tuple(alias.shape)} on "
                f"{alias.device}, got {describe(values)}. Resize layers before flatten, or between net.unflatten() "
                "and a new fp.flatten(...). Move them with net.to(...)."
            )
        if values.dtype not in (spec.dtype, alias.dtype):
            self._convert([name], lambda tensor: tensor.to(values.dtype))
        self.behind = True
        self._aliases.tensors[name].data = values.detach().to(self.vector.dtype).contiguous()
        self._show(name)

    def sources(self, name: str) -> list[Tensor]:
        """The trainable parameters that the weight's gradient belongs to."""
        if self.split is None:
            return [self.vector] if self.vector.requires_grad else []
        return [self.split.parameters[key] for key in self.split.training(self.split.keys.get(name, ()))]

    def gradient(self, name: str) -> Tensor | None:
        if self.split is not None:
            return None if (leaf := self._only_leaf(name)) is None else leaf.grad
        return None if self.vector.grad is None else self._aliases.pieces[name].read(self.vector.grad)

    def _only_leaf(self, name: str, *, needed: bool = False) -> Tensor | None:
        assert self.split is not None
        keys = self.split.keys.get(name, [])
        if keys and self.split.is_whole(name):
            return self.split.parameters[keys[0]]
        if needed or any(self.split.parameters[key].grad is not None for key in keys):
            raise RuntimeError(
                f"{name!r} has no grad of its own, because the model is split and its leaves get the gradients. Give "
                "net.parameters() to the optimizer, to zero_grad and to clipping."
            )
        return None

    def set_gradient(self, name: str, gradient: Tensor | None) -> None:
        vector, piece = self.vector, self._aliases.pieces[name]
        if gradient is not None and gradient.shape != piece.shape:
            raise ValueError(f"the grad of {name!r} must have shape {tuple(piece.shape)}, got {describe(gradient)}.")
        if self.split is not None and (leaf := self._only_leaf(name, needed=gradient is not None)) is not None:
            leaf.grad = gradient
        if self.split is not None or (gradient is None and vector.grad is None):
            return
        if vector.grad is None:
            vector.grad = torch.zeros_like(vector)
        elif gradient is not None and gradient.is_set_to(piece.read(vector.grad)):  # as after -=
            return
        elif vector.grad.requires_grad or has_views(vector.grad):  # a gradient that was put aside stays as it is
            vector.grad = vector.grad.clone()
        place = piece.read(vector.grad)
        place.zero_() if gradient is None else place.copy_(gradient)

    def for_pickle(self, name: str) -> tuple[Tensor, int]:
        """Memory that holds the weight, and where. Within a whole model's pickle that is the vector, stored once."""
        if self._pickling() is not None:
            return self.vector, start_of(self.layout, name)
        return self.specs.by_name[name].copy_of(self.current(name).detach()), 0

    def start_pickling(self) -> set[Any]:
        """A token for the pickle, which keeps it alive until it is written."""
        self._pickling = weakref.ref(token := set[Any]())
        return token

    # What a layer asks.

    def saved(self, parameter: Any) -> Tensor:
        name, owner = owner_of(parameter)
        values = owner.current(name).detach()
        return (carve(values) if self._anchor is None else values).to(owner.specs.by_name[name].dtype)

    def check_assignable(self, layer: nn.Module, state: dict[str, Any], prefix: str) -> None:
        for path, part in layer.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
            for key, weight in hidden_in(part).items():
                found = state.get(label := f"{path}.{key}".removeprefix("."))
                kind = self.specs.by_name[owner_of(weight)[0]].dtype, weight.device
                if isinstance(found, Tensor) and (found.dtype, found.device) != kind:
                    raise RuntimeError(
                        f"assign=True cannot make {label!r} {found.dtype} on {found.device}, because it is part of a "
                        f"vector of {kind[0]} on {kind[1]}. Load before flatten, or first call net.to(...) or "
                        "net.to_empty(device=...)."
                    )

    def tidy(self, layer: nn.Module) -> None:
        take_back(layer)

    def convert(self, undo: UndoStack, parameters: Iterable[Any], convert: Callable[[Tensor], Tensor]) -> None:
        if not self._converting and (names := {owner_of(weight)[0] for weight in parameters}):
            self._convert(names, convert)
            undo.set([(vars(self), "_converting", True)])  # the layers below ask too

    def _convert(self, names: Collection[str], convert: Callable[[Tensor], Tensor]) -> None:
        self.sync()
        vector, split = self.vector, self.split
        specs = self.specs.after(convert, names, vector.device)
        rounded = []
        if len(names) < len(self.weights):
            device = convert(vector.new_zeros(1)).device
            if device.type == "meta" and not vector.is_meta:
                raise RuntimeError(
                    f"{min(names)!r} cannot go to the meta device without the rest of net.flat_param. Move all of "
                    "net, or call net.unflatten() first."
                )
            rounded = [name for name in names if specs.by_name[name].dtype != self.specs.by_name[name].dtype]
            convert = partial(Tensor.to, device=device, dtype=specs.dtype)
        parameters = {"": vector} | (split.parameters if split else {})
        values = convert(vector.data)
        grads = {key: None if p.grad is None else convert(p.grad.data) for key, p in parameters.items()}

        def commit() -> None:
            self.specs = specs
            for name in rounded:
                place = whole(self.layout, name).read(values)
                place.copy_(place.to(specs.by_name[name].dtype))
            if values.data_ptr() == self._address and (values.dtype, values.device) == (vector.dtype, vector.device):
                return
            for key, piece in split.pieces.items() if split else ():
                assert split is not None
                split.parameters[key] = with_values(parameters[key], piece.to(values.device).read(values), grads[key])
            self.link(with_values(vector, values, grads[""]))

        run_to_completion(commit)


def _in_the_open(function: Callable[..., Any], *args: Any) -> None:
    """Run ``function`` so that what it makes may outlive the caller's transforms and inference mode."""
    with untransformed(), torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        function(*args)


def _nothing() -> None:
    return None
