"""The places in a module that the vector fills."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._torch import caches, hiding, resting, weight_norm
from .._torch.modules import attribute_at, child_slots, join, parameter_slots, place_of
from .layout import Layout

_NOWHERE = nn.Module()


class Form(NamedTuple):
    """How a layer wants a weight, whatever the vector's dtype and order."""

    dtype: torch.dtype
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        if tensor.dim() not in (4, 5):
            return cls(tensor.dtype, False)
        usual = torch.empty(tensor.shape, device="meta")
        permuted = torch.empty(tensor.shape, device="meta", memory_format=_channels_last(tensor))
        return cls(tensor.dtype, tensor.stride() == permuted.stride() != usual.stride())

    def give(self, tensor: Tensor) -> Tensor:
        if self.channels_last:
            return tensor.to(self.dtype, memory_format=_channels_last(tensor))
        return tensor.to(self.dtype)


def _channels_last(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d


class Census:
    """What some registries held. Looking again is far quicker than walking the module tree."""

    def __init__(self, entries: Sequence[tuple[dict[str, Any], str]]) -> None:
        self._registries, self._keys = zip(*entries, strict=True)
        self._held = list(map(dict.get, self._registries, self._keys))

    def holds(self) -> bool:
        return all(map(operator.is_, map(dict.get, self._registries, self._keys), self._held))


class Slots:
    """Records paths, never modules, so that copies and DataParallel replicas can share the record.

    A slot is a (module object, key) pair. A tied weight has several; a reused module has its slots once.
    """

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        names = {id(parameter): name for name, parameter in parameters.items()}
        everywhere = module.named_parameters(remove_duplicate=False)
        aliases = {alias: names[id(p)] for alias, p in everywhere if id(p) in names}
        self.layout = Layout({name: p.shape for name, p in parameters.items()}, _aliases=aliases)
        self.frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
        self.owners: list[tuple[list[str], dict[str, str]]] = []
        self.paths: dict[str, str] = {}
        for path, owner in module.named_modules():
            if keys := {key: names[id(p)] for key, p in parameter_slots(owner).items() if id(p) in names}:
                self.owners.append((path.split(".") if path else [], keys))
                self.paths.update({join(path, key): name for key, name in keys.items()})
        self.computed = caches.computed_attributes(module)
        self.recurrent = caches.recurrent_layers(module)
        self._set_forms({name: Form.of(parameter) for name, parameter in parameters.items()})
        self._address = 0

    def _set_forms(self, forms: dict[str, Form]) -> None:
        self.forms = forms
        usual = Form(reduce(torch.promote_types, {form.dtype for form in forms.values()}), False)
        self.unusual = {name: form for name, form in forms.items() if form != usual}

    def in_form(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert, among views of a vector, those whose layers want another dtype or memory format."""
        for name, form in self.unusual.items():
            weights[name] = form.give(weights[name])
        return weights

    def convert_forms(self, convert: Callable[[Tensor], Tensor], device: torch.device) -> None:
        """Find out what ``.to()`` would have made of each weight, by trying it on a tiny one."""
        kinds = {name: (form, len(self.layout.shapes[name])) for name, form in self.forms.items()}
        converted = {
            (form, dims): Form.of(convert(form.give(torch.zeros((2,) * min(dims, 6), device=device))))
            for form, dims in set(kinds.values())
        }
        self._set_forms({name: converted[kind] for name, kind in kinds.items()})

    def take_over(self, module: nn.Module, vector: Tensor) -> None:
        self.link(module, vector)
        hiding.hide(module)
        weight_norm.unfuse(module)
        self.keep_computed(module, {path: t.detach() for path, t in self.computed_weights(module).items()})

    def link(self, module: nn.Module, vector: Tensor) -> None:
        """Make the module's parameters views of ``vector``."""
        linked: dict[str, Tensor] = {}
        for route, keys in self.owners:
            slots = parameter_slots(module.get_submodule(".".join(route)))
            for key, name in keys.items():
                if name not in linked:
                    start = self.layout._starts[name]
                    linked[name] = resting.rest(slots[key], name, vector, start, self.forms[name].dtype)
                slots[key] = linked[name]
        for path in self.recurrent:
            caches.refresh_recurrent_weights(module.get_submodule(path))
        self._address = vector.data_ptr()

    def follow(self, module: nn.Module, vector: Tensor) -> None:
        """Link again if the vector has moved, as it does after ``vector.data = ...``."""
        if vector.data_ptr() != self._address:
            self.check_intact(module)
            self.link(module, vector)

    def release(self, module: nn.Module) -> None:
        """Give each parameter its own memory back."""
        hiding.reveal(module)
        weight_norm.fuse(module)
        for name, form in self.forms.items():
            parameter = module.get_parameter(name)
            resting.wake(parameter, form.give(parameter.detach()).clone())
            parameter.requires_grad_(name not in self.frozen)

    def check_intact(self, module: nn.Module) -> Census:
        """A layer or parameter put in after ``flatten`` would be silently overridden by the vector."""
        entries = []
        for route, keys in self.owners:
            owner = module
            for step in route:
                entries.append((child_slots(owner), step))
                owner = _NOWHERE if child_slots(owner).get(step) is None else child_slots(owner)[step]
            slots = parameter_slots(owner)
            for key, name in keys.items():
                if not isinstance(slots.get(key), resting.RestingParameter) or type(slots) is not hiding.HidingSlots:
                    raise RuntimeError(
                        f"{name!r} or its layer was replaced after flatten. Change the architecture first, "
                        "or between net.unflatten() and a new fp.flatten(...)."
                    )
                entries.append((slots, key))
        return Census(entries)

    def computed_weights(self, module: nn.Module) -> dict[str, Tensor]:
        return {path: attribute_at(module, path) for path in self.computed}

    def keep_computed(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        """Store the computed weights among ``tensors`` on their layers."""
        for path in self.computed:
            setattr(*place_of(module, path), tensors[path])
